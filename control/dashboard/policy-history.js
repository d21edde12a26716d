// A policy's revisions, and what one of them changed.

/** @import { Key, Policy, PolicyFile, Revision } from "./model.js" */

import { path, withQuery } from "./address.js";
import { get } from "./api.js";
import { propose } from "./dialog.js";
import { diffView } from "./diff.js";
import { html, update } from "./dom.js";
import { moment } from "./format.js";
import { repeat } from "./live.js";
import { mayEditPolicies } from "./roles.js";
import { rollbackProposal } from "./rollback.js";
import { badge, button, card, empty, loading, muted, toolbar } from "./widgets.js";

/** Only a fallback: the policies' view calls `show` when the policy has a new revision. */
const PERIOD_MS = 60_000;

/**
 * @param {Key} key
 * @param {number | null} chosen The revision to show. The default is the current revision.
 * @param {AbortSignal} lifetime
 * @param {() => Promise<void>} onChange
 */
export function policyHistory(key, chosen, lifetime, onChange) {
  const [errors, list, changes] = [html("div"), html("div", { class: "choices revisions" }), loading()];
  /** @type {Policy | undefined} */
  let policy;

  const refresh = repeat(lifetime, PERIOD_MS, errors, async (signal) => {
    if (!policy) return;
    const [current, route] = [policy, path`/v1/policies/${policy.name}/revisions`];
    const number = chosen ?? current.revision;
    /** @type {Revision[]} */
    const revisions = await get(route, signal);
    update(list, ...revisions.toReversed().map((each) => choice(current, each, number)));

    /** @type {(wanted: number) => Promise<PolicyFile> | null} */
    const fetchKept = (wanted) =>
      revisions.some(({ revision }) => revision === wanted) ? get(`${route}/${wanted}`, signal) : null;
    const [before, after] = await Promise.all([fetchKept(number - 1), fetchKept(number)]);
    if (!after) return update(changes, empty("No such revision", "Only the latest revisions are kept."));
    const title = before ? `What revision ${number} changed` : `Revision ${number}, the oldest that is kept`;
    const offer = () => propose(rollbackProposal(current.name, number, onChange));
    const mayRollBack = mayEditPolicies(key) && after.text !== current.text;
    update(
      changes,
      toolbar(html("h3", {}, title), mayRollBack && button({}, offer, `Roll back to revision ${number}…`)),
      diffView(before?.text ?? "", after.text),
    );
  });

  /**
   * @param {Policy} current
   * @param {Revision} revision
   * @param {number} shown
   */
  function choice(current, { revision, file, created_at: appliedAt }, shown) {
    function choose() {
      chosen = revision;
      history.replaceState(null, "", withQuery(path`#/policies/${current.name}`, { revision }));
      return refresh();
    }
    return button(
      { "data-key": revision, "aria-current": revision === shown && "true" },
      choose,
      html("span", {}, `Revision ${revision} `, revision === current.revision && badge("good", "current")),
      muted(` ${moment(appliedAt)} · ${file}`),
    );
  }

  changes.className = "changes";
  const element = card(toolbar(html("h2", {}, "History")), errors, list, changes);
  element.hidden = true;
  return {
    element,
    /** @param {Policy | undefined} latest */
    show(latest) {
      const hasChanged = latest?.name !== policy?.name || latest?.revision !== policy?.revision;
      policy = latest;
      element.hidden = !policy;
      if (hasChanged) refresh();
    },
  };
}
