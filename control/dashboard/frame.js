// The layout around every view: the navigation, the tenant, the key, and a banner for outages.

/** @import { Key, Tenant } from "./model.js" */

import { DEFAULT_TENANT, tenantInAddress } from "./address.js";
import { get } from "./api.js";
import { approvalCount } from "./approvals.js";
import { html, update } from "./dom.js";
import { outageBanner } from "./health.js";
import { RARELY_MS, repeat } from "./live.js";
import { badge, button, muted, select, toasts } from "./widgets.js";

/**
 * @param {Key} key
 * @param {Map<string, {title: string}>} sections
 * @param {AbortSignal} signal
 * @param {{signOut: () => void, changeTenant: (tenant: string) => void}} actions
 */
export function frame(key, sections, signal, { signOut, changeTenant }) {
  const links = new Map([...sections].map(([name, { title }]) => [name, html("a", { href: `#/${name}` }, title)]));
  const navigation = html("nav", { "aria-label": "Sections" }, ...links.values());
  const chooser = key.tenant ? null : tenantChooser(signal, changeTenant);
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
      chooser?.element ?? html("span", {}, muted("Tenant "), key.tenant),
      html("span", { class: "key" }, muted("Key "), `${key.name} `, key.name !== key.role && badge("plain", key.role)),
      button({}, signOut, "Sign out"),
    ),
  );
  toasts.replaceChildren();
  /** @type {{tenant: string | null, polling: AbortController} | null} */
  let counted = null;

  function countApprovals() {
    if (counted?.tenant === tenantInAddress()) return;
    counted?.polling.abort();
    counted = { tenant: tenantInAddress(), polling: new AbortController() };
    const count = approvalCount(AbortSignal.any([signal, counted.polling.signal]));
    links.get("approvals")?.replaceChildren("Approvals ", count);
  }

  return {
    elements: [header, outageBanner(signal), main, toasts],
    /**
     * @param {string} current
     * @param {Node[]} view
     */
    show(current, view) {
      links.forEach((link, section) => (link.ariaCurrent = section === current ? "page" : null));
      chooser?.show();
      countApprovals();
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
  /** @type {Tenant[]} */
  let tenants = [];

  function show() {
    const chosen = tenantInAddress() ?? DEFAULT_TENANT;
    const names = new Set([DEFAULT_TENANT, ...tenants.map(({ name }) => name), chosen]);
    update(chooser, ...[...names].map((name) => html("option", { "data-key": name }, name)));
    chooser.value = chosen;
  }

  repeat(lifetime, RARELY_MS, errors, async (signal) => {
    tenants = await get("/v1/tenants", signal);
    show();
  });
  return { element: html("label", {}, muted("Tenant "), chooser, errors), show };
}
