// The recent requests to a sandbox's previews.

/** @import { RecentRequest, Sandbox } from "./model.js" */

import { path } from "./address.js";
import { get } from "./api.js";
import { html, update } from "./dom.js";
import { OFTEN_MS, repeat } from "./live.js";
import { age, badge, card, code, empty, loading, muted, table, toolbar } from "./widgets.js";

const MAX_ROWS = 50;
/** @type {[string, string][]} */
const COLUMNS = [
  ["When", ""],
  ["Status", ""],
  ["Request", "full"],
  ["Took", ""],
];

/**
 * @param {Sandbox} sandbox
 * @param {AbortSignal} lifetime
 */
export function requestsCard(sandbox, lifetime) {
  const [errors, list] = [html("div"), loading()];
  repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    /** @type {RecentRequest[]} */
    const requests = await get(path`/v1/sandboxes/${sandbox.name}/requests`, signal);
    const rows = requests.slice(-MAX_ROWS).reverse().map(row);
    update(list, rows.length ? table("Requests", COLUMNS, rows) : empty("No requests", "Nobody has visited lately."));
  });
  return card(toolbar(html("h2", {}, "Preview requests")), errors, list);
}

/** @param {RecentRequest} request */
function row({ time, port, method, path: target, status, duration_ms, woke, visitor, error, reason }) {
  const line = [
    code(`${method} :${port}${target}`),
    visitor && muted(` by ${visitor}`),
    error && html("div", { class: "muted" }, `${error}: ${reason}`),
  ];
  const took = [`${duration_ms} ms`, woke && muted(" with a wake")];
  return { key: time, cells: [age(time), badge(status < 400 ? "plain" : "warn", String(status)), line, took] };
}
