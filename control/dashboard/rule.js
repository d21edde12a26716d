// Presents the rule that the API suggests for a denied entry or a held request.

/** @import { Proposal } from "./dialog.js" */
/** @import { Child } from "./dom.js" */
/** @import { Key, Policy, Suggestion } from "./model.js" */

import { html } from "./dom.js";
import { mayEditPolicies } from "./roles.js";
import { sentence } from "./widgets.js";

/**
 * @param {Key} key
 * @param {Suggestion} suggestion
 * @param {Child} subject What the rule is for.
 * @param {(policy: string, rule: string) => Promise<string>} add
 * @returns {Proposal}
 */
export function ruleProposal(key, { policy, rule, reason, obstacle }, subject, add) {
  if (!policy || !rule) return { title: "No rule to add", content: [subject, sentence(reason)] };
  const objection = mayEditPolicies(key) ? obstacle : "a policy or admin key can add it";
  return {
    title: "This rule would allow it",
    content: [
      subject,
      html("pre", {}, rule.trim()),
      reason && sentence(reason),
      html("p", {}, "It would hold for every sandbox under the policy ", html("b", {}, policy), "."),
      objection && html("div", { class: "note warn" }, sentence(objection)),
    ],
    action: objection ? null : { label: `Add to ${policy}`, run: () => add(policy, rule) },
  };
}

/**
 * @param {string} done
 * @param {Policy} policy
 */
export function revisionOutcome(done, { revision, unconfirmed = [], warnings }) {
  const pending = unconfirmed.length ? ` Not yet confirmed by: ${unconfirmed.join(", ")}.` : "";
  return [`${done}, as revision ${revision}.${pending}`, ...warnings].join(" ");
}
