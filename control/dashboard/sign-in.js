// Asks for an API key, and offers the company's sign-in if there is one.

import { credentials } from "./api.js";
import { html } from "./dom.js";
import { code, errorNote } from "./widgets.js";

/**
 * @param {unknown} error Why the last attempt failed, if it did.
 * @param {string | null | undefined} offeredKey
 * @param {() => void} onKey
 */
export function signInView(error, offeredKey, onKey) {
  const input = html("input", { type: "password", required: true, autocomplete: "off" });
  input.value = offeredKey ?? "";
  const form = html(
    "form",
    { class: "card" },
    html("img", { src: "/dashboard/icon.svg", alt: "", width: 48, height: 48 }),
    html("h1", {}, "Sign in to Porthole"),
    html("label", {}, "API key", input),
    Boolean(error) && errorNote(error),
    html("button", { class: "primary" }, "Sign in"),
    html(
      "p",
      { class: "muted" },
      "The key stays in this tab until you close it. On the host, ",
      code("porthole dashboard"),
      " prints one.",
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    credentials.keep(input.value.trim());
    onKey();
  };
  offerProvider(form).catch(() => {});
  return html("main", { class: "sign-in" }, form);
}

/** @param {HTMLFormElement} form */
async function offerProvider(form) {
  /** @type {string | null} */
  const href = await (await fetch("/dashboard/sign-in.json")).json();
  if (href) form.querySelector("h1")?.after(html("a", { href }, "Continue with your company's sign-in"));
}
