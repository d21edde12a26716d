// A table of entries of the egress log.

/** @import { Proposal } from "./dialog.js" */
/** @import { Key, LogEntry } from "./model.js" */

import { path, withQuery } from "./address.js";
import { get, send } from "./api.js";
import { destination } from "./destination.js";
import { propose } from "./dialog.js";
import { html } from "./dom.js";
import { clock, dayUnlessToday } from "./format.js";
import { revisionOutcome, ruleProposal } from "./rule.js";
import { badge, button, egressLink, muted, sandboxLink, table } from "./widgets.js";

const TONES = /** @type {const} */ ({ allowed: "good", audited: "warn", asked: "cool", denied: "bad" });

/**
 * @param {Key} key
 * @param {LogEntry[]} entries
 */
export function entryTable(key, entries) {
  return table(
    "Egress",
    [
      ["Time", "time"],
      ["Verdict", "verdict"],
      ["Sandbox", "sandbox"],
      ["Destination", "destination"],
      ["Why", "why"],
      ["", "action"],
    ],
    entries.map((entry) => ({
      key: entry.id,
      cells: [
        html("time", { datetime: entry.time }, html("div", {}, dayUnlessToday(entry.time)), clock(entry.time)),
        badge(TONES[entry.verdict], entry.verdict),
        [sandboxLink(entry.sandbox, entry.sandbox_id), " ", egressLink(entry.sandbox_id)],
        destination(entry),
        explanation(entry),
        entry.verdict === "denied" && button({}, () => propose(suggest(key, entry)), "Find rule"),
      ],
    })),
  );
}

/** @param {LogEntry} entry */
function explanation({ verdict, reason, rule, secrets = [], plugin, approval }) {
  const notes = [rule !== "default" && rule, secrets.length > 0 && `given ${secrets.join(", ")}`];
  return [
    reason && html("div", {}, reason),
    muted([...notes, plugin && `called by ${plugin}`].filter(Boolean).join(" · ")),
    verdict === "asked" && " ",
    verdict === "asked" && html("a", { href: withQuery("#/approvals", { id: approval }) }, "approval"),
  ];
}

/**
 * @param {Key} key
 * @param {LogEntry} entry
 * @returns {Promise<Proposal>}
 */
async function suggest(key, entry) {
  const subject = html("div", {}, muted(`${entry.sandbox} was denied`), destination(entry));
  return ruleProposal(key, await get(path`/v1/log/${entry.id}/rule`), subject, async (policy, text) =>
    revisionOutcome(`Added to ${policy}`, await send("POST", path`/v1/policies/${policy}/rules`, { text })),
  );
}
