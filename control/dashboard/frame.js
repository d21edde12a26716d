// The layout around every view: the navigation, the tenant, the key, and a banner for outages.

/** @import { Key, SystemStatus, Tenant } from "./model.js" */

import { DEFAULT_TENANT, connection, credentials, get } from "./api.js";
import { html, update } from "./dom.js";
import { SELDOM_MS, repeat } from "./live.js";
import { badge, button, muted, select, toasts } from "./widgets.js";

const TENANTS_PERIOD_MS = 30_000;
const ROLES_IN_BANNER = 6;

/**
 * @param {Key} key
 * @param {Map<string, {title: string}>} sections
 * @param {AbortSignal} signal
 * @param {{signOut: () => void, changeTenant: (tenant: string) => void}} actions
 */
export function frame(key, sections, signal, { signOut, changeTenant }) {
  const navigation = html("nav", { "aria-label": "Sections" });
  const main = html("main", { tabindex: -1 });
  const header = html(
    "header",
    {},
    html(
      "a",
      { class: "brand", href: "#/sandboxes" },
      html("img", { src: "/dashboard/icon.svg", alt: "" }),
      "Porthole",
    ),
    navigation,
    html(
      "div",
      { class: "account" },
      key.tenant ? html("span", {}, muted("Tenant "), key.tenant) : tenantChooser(signal, changeTenant),
      html("span", { class: "key" }, muted("Key "), `${key.name} `, key.name !== key.role && badge("plain", key.role)),
      button({}, signOut, "Sign out"),
    ),
  );
  toasts.replaceChildren();

  return {
    elements: [header, outageBanner(signal), main, toasts],
    /**
     * @param {string} current
     * @param {Node[]} view
     */
    show(current, view) {
      const links = [...sections].map(([section, { title }]) =>
        html("a", { href: `#/${section}`, "aria-current": section === current && "page" }, title),
      );
      update(navigation, ...links);
      main.replaceChildren(...view);
      // Keep the focus in the tenant selector, so that the arrow keys can go on changing the tenant.
      if (!(document.activeElement instanceof HTMLSelectElement)) main.focus({ preventScroll: true });
      scrollTo(0, 0);
    },
  };
}

/**
 * @param {AbortSignal} lifetime
 * @param {(tenant: string) => void} onChange
 */
function tenantChooser(lifetime, onChange) {
  const chooser = select("Tenant", [], "", onChange);
  const errors = html("span");
  repeat(lifetime, TENANTS_PERIOD_MS, errors, async (signal) => {
    /** @type {Tenant[]} */
    const tenants = await get("/v1/tenants", signal);
    const chosen = credentials.tenant() ?? DEFAULT_TENANT;
    const names = new Set([DEFAULT_TENANT, ...tenants.map(({ name }) => name), chosen]);
    update(chooser, ...[...names].map((name) => html("option", { "data-key": name }, name)));
    chooser.value = chosen;
  });
  return html("label", {}, muted("Tenant "), chooser, errors);
}

/** @param {AbortSignal} lifetime */
function outageBanner(lifetime) {
  const banner = html("div", { class: "banner", role: "status" });
  let rolesNote = "";

  /** @param {boolean} isOffline */
  function show(isOffline) {
    document.body.classList.toggle("offline", isOffline);
    update(banner, isOffline ? "Porthole does not answer. This is what it last said; trying again…" : rolesNote);
  }

  connection.addEventListener("unreachable", () => show(true), { signal: lifetime });
  connection.addEventListener("answered", () => show(false), { signal: lifetime });
  // The views already show API errors, so this poll's errors are not shown.
  repeat(lifetime, SELDOM_MS, html("div"), async (signal) => {
    /** @type {SystemStatus} */
    const { roles } = await get("/v1/status", signal);
    const away = roles.filter(({ ready }) => !ready).map(({ role, host }) => (host ? `${role} on ${host}` : role));
    const more = away.length > ROLES_IN_BANNER ? ` and ${away.length - ROLES_IN_BANNER} more` : "";
    const named = away.slice(0, ROLES_IN_BANNER).join(", ");
    rolesNote = away.length ? `Not ready: ${named}${more}. What is shown may be out of date.` : "";
    show(false);
  });
  return banner;
}
