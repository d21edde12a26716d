// Watches whether control answers and its roles are ready, and says so in a banner.

/** @import { SystemStatus } from "./model.js" */

import { ANSWER_DEADLINE_MS, connection, get } from "./api.js";
import { html, update } from "./dom.js";
import { OFTEN_MS, repeat } from "./live.js";

const ROLES_IN_BANNER = 6;

/** @type {{isOffline: boolean, unready: SystemStatus["roles"]}} */
export const health = { isOffline: false, unready: [] };

/** @param {string | null} host */
export function isHostAway(host) {
  return health.unready.some((each) => each.role === "host" && (!each.host || each.host === host));
}

/** @param {AbortSignal} lifetime */
export function outageBanner(lifetime) {
  const banner = html("div", { class: "banner", role: "status" });

  /** @param {boolean} isOffline */
  function show(isOffline) {
    health.isOffline = isOffline;
    document.body.classList.toggle("offline", isOffline);
    update(banner, isOffline ? "Porthole does not answer. This is what it last said; trying again…" : rolesNote());
  }

  connection.addEventListener("unreachable", () => show(true), { signal: lifetime });
  connection.addEventListener("answered", () => show(false), { signal: lifetime });
  // The views already show API errors, so this poll's errors are not shown.
  repeat(lifetime, OFTEN_MS, html("div"), async (signal) => {
    // A hung control still accepts connections, so only the time tells.
    const overdue = setTimeout(() => show(true), ANSWER_DEADLINE_MS);
    /** @type {SystemStatus} */
    const { roles } = await get("/v1/status", signal).finally(() => clearTimeout(overdue));
    health.unready = roles.filter(({ ready }) => !ready);
    show(false);
  });
  return banner;
}

function rolesNote() {
  const away = health.unready.map(({ role, host }) => (host ? `${role} on ${host}` : role));
  const more = away.length > ROLES_IN_BANNER ? ` and ${away.length - ROLES_IN_BANNER} more` : "";
  const named = away.slice(0, ROLES_IN_BANNER).join(", ");
  return away.length > 0 && `Not ready: ${named}${more}. What is shown may be out of date.`;
}
