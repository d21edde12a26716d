// Works out what a rollback would change and deny, and whether this key can make it.

/** @import { Proposal } from "./dialog.js" */
/** @import { DryRun, Policy, PolicyFile } from "./model.js" */

import { path } from "./address.js";
import { Refusal, get, send } from "./api.js";
import { destination } from "./destination.js";
import { diffView } from "./diff.js";
import { html } from "./dom.js";
import { count } from "./format.js";
import { revisionOutcome } from "./rule.js";
import { errorNote, muted } from "./widgets.js";

const DENIALS_SHOWN = 10;

/**
 * @param {string} name
 * @param {number} revision
 * @param {() => Promise<void>} onChange
 * @returns {Promise<Proposal>}
 */
export async function rollbackProposal(name, revision, onChange) {
  const route = path`/v1/policies/${name}`;
  /** @type {[Policy, PolicyFile]} */
  const [current, earlier] = await Promise.all([get(route), get(`${route}/revisions/${revision}`)]);
  const [title, changes] = [`Roll ${name} back to revision ${revision}`, diffView(current.text, earlier.text)];

  async function run() {
    /** @type {Policy} */
    const latest = await get(route);
    if (latest.revision !== current.revision) {
      throw new Error("The policy has changed since this comparison was made. Close it, and look again.");
    }
    /** @type {Policy} */
    const applied = await send("POST", `${route}/rollback`, { revision });
    await onChange();
    return revisionOutcome(`Rolled ${name} back to revision ${revision}`, applied);
  }

  try {
    /** @type {DryRun} */
    const dryRun = await send("POST", "/v1/policy-dry-runs", earlier);
    if (dryRun.obstacle) return { title, content: [changes, html("p", { class: "note warn" }, dryRun.obstacle)] };
    return { title, content: [changes, ...effectsOf(dryRun)], action: { label: "Roll back", run } };
  } catch (error) {
    // The revision may name a plugin or a policy that has since been deleted.
    if (error instanceof Refusal) return { title, content: [changes, errorNote(error)] };
    throw error;
  }
}

/** @param {DryRun} dryRun */
function effectsOf({ denied, asked, complete, unknown, warnings }) {
  const traffic = complete ? "recorded traffic" : "latest recorded traffic";
  return [
    html("p", {}, denied.length ? `Of the ${traffic} that passed, it forbids:` : `It forbids none of the ${traffic}.`),
    ...denied.slice(0, DENIALS_SHOWN).map(destination),
    denied.length > DENIALS_SHOWN && html("p", {}, muted(`and ${count(denied.length - DENIALS_SHOWN)} more`)),
    asked.length > 0 && html("p", {}, "It would ask about:"),
    ...asked.slice(0, DENIALS_SHOWN).map(destination),
    unknown > 0 && html("p", {}, muted(`Connections whose requests are unknown: ${count(unknown)}.`)),
    ...warnings.map((warning) => html("p", { class: "note warn" }, warning)),
  ];
}
