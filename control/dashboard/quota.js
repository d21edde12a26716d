// The tenant's quota, and how much of it is used. A tenant without a quota shows nothing.

/** @import { Tenant } from "./model.js" */

import { DEFAULT_TENANT, tenantInAddress } from "./address.js";
import { get } from "./api.js";
import { html, update } from "./dom.js";
import { count } from "./format.js";
import { RARELY_MS, repeat } from "./live.js";
import { card, muted, table } from "./widgets.js";

/** @param {AbortSignal} lifetime */
export function quotaCard(lifetime) {
  const place = html("div");
  // The view's own poll already shows API errors.
  repeat(lifetime, RARELY_MS, html("div"), async (signal) => {
    /** @type {Tenant[]} */
    const tenants = await get("/v1/tenants", signal);
    const tenant = tenants.find(({ name }) => name === (tenantInAddress() ?? DEFAULT_TENANT));
    update(place, tenant?.allocation ? card(quotaTable(tenant, tenant.allocation)) : null);
  });
  return place;
}

/**
 * @param {Tenant} tenant
 * @param {NonNullable<Tenant["allocation"]>} allocation
 */
function quotaTable({ quota, images, snapshots }, { sandboxes, memory, disk }) {
  /** @type {[string, string, string | number | null][]} */
  const rows = [
    ["Sandboxes", count(sandboxes), quota.sandboxes],
    ["Memory", gibibytes(memory), quota.memory],
    ["Disk", gibibytes(disk), quota.disk],
    ["Images", count(images), quota.images],
    ["Snapshots", count(snapshots), quota.snapshots],
    ["Calls a second", "", quota.calls_per_second],
  ];
  return table(
    "Quota",
    [
      ["Quota", "name full"],
      ["Used", "number"],
      ["Limit", "number"],
    ],
    rows.map(([what, used, limit]) => ({ key: what, cells: [what, used, limit === null ? muted("none") : String(limit)] })),
  );
}

/** @param {number} size */
const gibibytes = (size) => `${count(size / 2 ** 30)}GiB`;
