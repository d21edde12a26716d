// The UI components that the views share.

/** @import { Attributes, Child } from "./dom.js" */

import { path } from "./api.js";
import { html } from "./dom.js";
import { ago, moment } from "./format.js";

const TOAST_MS = 6000;
const TYPING_PAUSE_MS = 250;

export const toasts = html("div", { class: "toasts", role: "status" });

/** @param {Child} content */
export function toast(content) {
  toasts.replaceChildren(html("div", {}, content));
  const shown = toasts.firstChild;
  setTimeout(() => shown?.remove(), TOAST_MS);
}

/** @param {unknown} error */
export function errorNote(error) {
  return html("p", { class: "note bad", role: "alert" }, error instanceof Error ? error.message : String(error));
}

/**
 * A button that runs `work`. It ignores clicks until `work` has ended, and shows any error.
 *
 * @param {Attributes} attributes
 * @param {() => unknown} work
 * @param {Child[]} content
 */
export function button(attributes, work, ...content) {
  const element = html("button", { type: "button", ...attributes }, ...content);
  element.onclick = async ({ currentTarget: clicked }) => {
    if (!(clicked instanceof Element) || clicked.ariaBusy) return;
    clicked.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      toast(errorNote(error));
    } finally {
      clicked.ariaBusy = null;
    }
  };
  return element;
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} chosen
 * @param {(value: string) => void} [onChange]
 */
export function select(label, options, chosen, onChange) {
  const choices = options.map(([value, text]) => Object.assign(html("option", {}, text), { value }));
  const element = html("select", { "aria-label": label }, ...choices);
  element.value = chosen;
  element.onchange = () => onChange?.(element.value);
  return element;
}

/**
 * @param {string} label
 * @param {string} placeholder
 * @param {string | null} value
 * @param {() => void} onPause Called when the typing pauses.
 */
export function searchBox(label, placeholder, value, onPause) {
  const attributes = { type: "search", "aria-label": label, placeholder, value };
  const element = html("input", { ...attributes, spellcheck: "false", autocapitalize: "none" });
  let timer = 0;
  element.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => element.isConnected && onPause(), TYPING_PAUSE_MS);
  };
  return element;
}

/**
 * @param {string} name
 * @param {[heading: string, classes: string][]} columns
 * @param {{key: string | number, cells: (Child | Child[])[]}[]} rows
 */
export function table(name, columns, rows) {
  const headings = columns.map(([heading, classes]) => html("th", { scope: "col", class: classes }, heading));
  const body = rows.map(({ key, cells }) =>
    html(
      "tr",
      { "data-key": key },
      ...cells.map((cell, index) => html("td", { class: columns[index][1] }, ...[cell].flat())),
    ),
  );
  return html(
    "table",
    { "aria-label": name, class: name.toLowerCase() },
    html("thead", {}, html("tr", {}, ...headings)),
    html("tbody", {}, ...body),
  );
}

/**
 * @param {string} title
 * @param {Child[]} advice
 */
export function empty(title, ...advice) {
  return html("div", { class: "empty" }, html("strong", {}, title), html("p", {}, ...advice));
}

/** The placeholder that a view shows until its first response. */
export const loading = () => html("div", {}, html("p", { class: "empty loading" }, "Loading…"));

/** @param {Child[]} content */
export const toolbar = (...content) => html("div", { class: "toolbar" }, ...content);

/** @param {Child[]} content */
export const card = (...content) => html("section", { class: "card" }, ...content);

/** @param {Child[]} content */
export const muted = (...content) => html("span", { class: "muted" }, ...content);

/** @param {string} text */
export const code = (text) => html("code", {}, text);

/**
 * @param {"good" | "warn" | "bad" | "cool" | "plain"} tone
 * @param {string} text
 */
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

/** @param {string} time */
export const age = (time) => html("time", { datetime: time, title: moment(time) }, ago(time));

/** @param {string} name */
export const sandboxLink = (name) => html("a", { href: path`#/sandboxes/${name}` }, name);

/** @param {string} name */
export const policyLink = (name) => html("a", { href: path`#/policies/${name}` }, name);
