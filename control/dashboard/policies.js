// The policies, and the text of one of them.

/** @import { Context } from "./main.js" */
/** @import { Policy } from "./model.js" */

import { get, path } from "./api.js";
import { html, update } from "./dom.js";
import { SELDOM_MS, repeat } from "./live.js";
import { age, badge, card, code, empty, loading, muted, toolbar } from "./widgets.js";

/** @param {Context} context */
export function policiesView({ name, signal: lifetime }) {
  const [errors, body] = [html("div"), loading()];
  repeat(lifetime, SELDOM_MS, errors, async (signal) => {
    /** @type {Policy[]} */
    const policies = await get("/v1/policies", signal);
    if (!policies.length) {
      const advice = ["Without one, a sandbox reaches nothing. Add one with ", code("porthole policy apply FILE"), "."];
      return update(body, card(empty("No policies yet", ...advice)));
    }
    const chosen = name ? policies.find((policy) => policy.name === name) : policies[0];
    const links = policies.map((policy) =>
      html(
        "a",
        { href: path`#/policies/${policy.name}`, "data-key": policy.name, "aria-current": policy === chosen && "true" },
        policy.name,
        policy.mode === "audit" && badge("warn", "audit"),
      ),
    );
    const shown = chosen ? policyCard(chosen) : card(empty("No such policy", "It may have been deleted."));
    const list = html("nav", { class: "card", "aria-label": "Policies" }, ...links);
    update(body, html("div", { class: "list-and-item" }, list, shown));
  });
  return [toolbar(html("h1", {}, "Policies")), errors, body];
}

/** @param {Policy} policy */
function policyCard({ name, mode, revision, file, created_at: appliedAt, warnings, text }) {
  // Lines are numbered, because the egress log names a rule by its line.
  const lines = text.trimEnd().split("\n");
  return card(
    toolbar(
      html("h2", {}, name),
      badge(mode === "audit" ? "warn" : "good", mode),
      muted(`${file} · revision ${revision} · `, age(appliedAt)),
    ),
    ...warnings.map((warning) => html("p", { class: "note warn" }, warning)),
    html("ol", { class: "source" }, ...lines.map((line) => html("li", { class: kindOf(line) }, line))),
  );
}

/** @param {string} line */
function kindOf(line) {
  if (/^\s*#/.test(line)) return "muted";
  return /^\s*\[+[a-z.]+\]/.test(line) && "heading";
}
