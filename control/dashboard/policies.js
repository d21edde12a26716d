// The policies, and the text and history of one of them.

/** @import { Context } from "./main.js" */
/** @import { Policy } from "./model.js" */

import { path } from "./address.js";
import { get } from "./api.js";
import { html, update } from "./dom.js";
import { SELDOM_MS, repeat } from "./live.js";
import { policyHistory } from "./policy-history.js";
import { age, badge, card, code, empty, loading, muted, toolbar } from "./widgets.js";

const TONES = /** @type {const} */ ({ enforce: "good", ask: "cool", audit: "warn" });

/** @param {Context} context */
export function policiesView({ key, name, query, signal: lifetime }) {
  const [errors, text] = [html("div"), loading()];
  const list = html("nav", { class: "card choices", "aria-label": "Policies" });

  const refresh = repeat(lifetime, SELDOM_MS, errors, async (signal) => {
    /** @type {Policy[]} */
    const policies = await get("/v1/policies", signal);
    // Keep to one policy, even if a new one comes first.
    name ||= policies[0]?.name ?? "";
    const chosen = policies.find((policy) => policy.name === name);
    const links = policies.map((policy) =>
      html(
        "a",
        { href: path`#/policies/${policy.name}`, "data-key": policy.name, "aria-current": policy === chosen && "true" },
        html("span", {}, `${policy.name} `, policy.mode !== "enforce" && badge(TONES[policy.mode], policy.mode)),
      ),
    );
    update(list, ...links);
    update(text, chosen ? policyCard(chosen) : card(nothingChosen(name)));
    revisions.show(chosen);
  });
  const revisions = policyHistory(key, Number(query.get("revision")) || null, lifetime, refresh);

  const item = html("div", { class: "stack" }, text, revisions.element);
  return [toolbar(html("h1", {}, "Policies")), errors, html("div", { class: "list-and-item" }, list, item)];
}

/** @param {string} name */
function nothingChosen(name) {
  if (name) return empty("No such policy", "It may have been deleted.");
  const advice = ["Without one, a sandbox reaches nothing. Add one with ", code("porthole policy apply FILE"), "."];
  return empty("No policies yet", ...advice);
}

/** @param {Policy} policy */
function policyCard({ name, mode, revision, file, created_at: appliedAt, warnings, text }) {
  // Lines are numbered, because the egress log names a rule by its line.
  const lines = text.trimEnd().split("\n");
  return card(
    toolbar(
      html("h2", {}, name),
      badge(TONES[mode], mode),
      muted(`${file} · revision ${revision} · `, age(appliedAt)),
    ),
    ...warnings.map((warning) => html("p", { class: "note warn" }, warning)),
    html("ol", { class: "source", tabindex: 0 }, ...lines.map((line) => html("li", { class: kindOf(line) }, line))),
  );
}

/** @param {string} line */
function kindOf(line) {
  if (/^\s*#/.test(line)) return "muted";
  return /^\s*\[+[a-z.]+\]/.test(line) && "heading";
}
