// The grants: approvals that last for a while.

/** @import { Grant, Key } from "./model.js" */

import { path } from "./address.js";
import { get, send } from "./api.js";
import { html, update } from "./dom.js";
import { until } from "./format.js";
import { OFTEN_MS, repeat } from "./live.js";
import { mayEditPolicies } from "./roles.js";
import { steadyRows } from "./steady.js";
import { actionButton, card, empty, loading, muted, sandboxLink, table, toolbar } from "./widgets.js";

/**
 * @param {Key} key
 * @param {AbortSignal} lifetime
 */
export function grantsCard(key, lifetime) {
  const [errors, list] = [html("div"), loading()];
  /** @type {ReturnType<typeof steadyRows<Grant>>} */
  const rows = steadyRows(list);

  const refresh = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    const grants = rows.arrange(await get("/v1/grants", signal));
    if (!grants.length) return update(list, empty("No grants", "What you allow for a while is listed here."));
    /** @type {[string, string][]} */
    const columns = [
      ["Sandbox", "sandbox"],
      ["Allows", "full"],
      ["Ends", "number"],
      ["", "action"],
    ];
    update(list, table("Grants", columns, grants.map(row)));
  });

  /** @param {Grant & {isGone?: boolean}} grant */
  function row({ id, sandbox, summary, expires_at: expiresAt, isGone }) {
    const revoke = () => send("DELETE", path`/v1/grants/${id}`).finally(refresh);
    return {
      key: id,
      isGone,
      cells: [
        sandboxLink(sandbox),
        html("div", { class: "address" }, summary),
        muted(isGone ? "ended" : until(expiresAt)),
        mayEditPolicies(key) && !isGone && actionButton({}, revoke, "Revoke"),
      ],
    };
  }

  return { element: card(toolbar(html("h2", {}, "Grants")), errors, list), refresh };
}
