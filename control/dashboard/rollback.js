// Works out what a rollback would change and deny, and whether this key can make it.

/** @import { Proposal } from "./dialog.js" */
/** @import { DryRun, Key, Policy, PolicyFile } from "./model.js" */

import { path } from "./address.js";
import { Refusal, get, send } from "./api.js";
import { destination } from "./destination.js";
import { diffView } from "./diff.js";
import { html } from "./dom.js";
import { count } from "./format.js";
import { isOperator } from "./roles.js";
import { revisionOutcome } from "./rule.js";
import { errorNote, muted } from "./widgets.js";

const DENIALS_SHOWN = 10;

/**
 * @param {Key} key
 * @param {string} name
 * @param {number} revision
 * @param {() => Promise<void>} onChange
 * @returns {Promise<Proposal>}
 */
export async function rollbackProposal(key, name, revision, onChange) {
  const route = path`/v1/policies/${name}`;
  /** @type {[Policy, PolicyFile]} */
  const [current, earlier] = await Promise.all([get(route), get(`${route}/revisions/${revision}`)]);
  const [title, changes] = [`Roll ${name} back to revision ${revision}`, diffView(current.text, earlier.text)];
  if (!isOperator(key) && (await isPartOfCeiling(name))) {
    const obstacle = "This would change the ceiling, which takes an admin key that is not confined to a tenant.";
    return { title, content: [changes, html("p", { class: "note warn" }, obstacle)] };
  }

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
    const effects = effectsOf(await send("POST", "/v1/policy-dry-runs", earlier));
    return { title, content: [changes, ...effects], action: { label: "Roll back", run } };
  } catch (error) {
    // The revision may name a plugin or a policy that has since been deleted.
    if (error instanceof Refusal) return { title, content: [changes, errorNote(error)] };
    throw error;
  }
}

/** @param {DryRun} dryRun */
function effectsOf({ denied, complete, unknown, warnings }) {
  const traffic = complete ? "recorded traffic" : "latest recorded traffic";
  return [
    html("p", {}, denied.length ? `Of the ${traffic} that passed, it forbids:` : `It forbids none of the ${traffic}.`),
    ...denied.slice(0, DENIALS_SHOWN).map(destination),
    denied.length > DENIALS_SHOWN && html("p", {}, muted(`and ${count(denied.length - DENIALS_SHOWN)} more`)),
    unknown > 0 && html("p", {}, muted(`Connections whose requests are unknown: ${count(unknown)}.`)),
    ...warnings.map((warning) => html("p", { class: "note warn" }, warning)),
  ];
}

/**
 * Whether the policy is the ceiling, or the ceiling includes the policy.
 *
 * @param {string} name
 */
async function isPartOfCeiling(name) {
  /** @type {[{policy: string | null}, Policy[]]} */
  const [ceiling, policies] = await Promise.all([get("/v1/ceiling"), get("/v1/policies")]);
  const parts = new Set([ceiling.policy]);
  for (const part of parts) {
    const text = policies.find((policy) => policy.name === part)?.text.replace(/#.*/g, "");
    const included = text?.match(/^\s*include\s*=\s*\[([^\]]*)/m)?.[1].match(/[a-z0-9-]+/g);
    included?.forEach((each) => parts.add(each));
  }
  return parts.has(name);
}
