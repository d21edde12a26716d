// Starts the dashboard: signs in, and shows the view that the URL's fragment names.

/** @import { Key, SystemStatus } from "./model.js" */

import { address, inTenant, tenantInAddress } from "./address.js";
import { ANSWER_DEADLINE_MS, Refusal, connection, credentials, get } from "./api.js";
import { approvalsView } from "./approvals.js";
import { guardClicks } from "./clicks.js";
import { html } from "./dom.js";
import { egressView } from "./egress.js";
import { frame } from "./frame.js";
import { pluginsView, secretsView } from "./inventory.js";
import { policiesView } from "./policies.js";
import { sandboxView } from "./sandbox.js";
import { sandboxesView } from "./sandboxes.js";
import { signInView } from "./sign-in.js";
import { usageView } from "./usage.js";
import { card, empty } from "./widgets.js";

/**
 * @typedef {object} Context What a view is given.
 * @property {Key} key
 * @property {boolean} isCluster
 * @property {string} name The name after the section in the URL's fragment, if any.
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal Aborted when the view is left.
 */

/** @type {Map<string, {title: string, view: (context: Context) => Node[]}>} */
const SECTIONS = new Map([
  ["sandboxes", { title: "Sandboxes", view: (context) => (context.name ? sandboxView : sandboxesView)(context) }],
  ["egress", { title: "Egress", view: egressView }],
  ["approvals", { title: "Approvals", view: approvalsView }],
  ["usage", { title: "Usage", view: usageView }],
  ["policies", { title: "Policies", view: policiesView }],
  ["plugins", { title: "Plugins", view: pluginsView }],
  ["secrets", { title: "Secrets", view: secretsView }],
]);

/** The lifetime of the signed-in page, or of the attempt to sign in. */
let visit = new AbortController();

connection.addEventListener("unauthorized", () => signOut(new Error("This key is unknown, or has been revoked")));
// Unlike `hashchange`, `popstate` also fires when only the tenant differs.
addEventListener("popstate", () => takeKeyFromAddress() && start());
guardClicks();
takeKeyFromAddress();
start();

function takeKeyFromAddress() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key === null) return false;
  history.replaceState(null, "", location.pathname + location.search);
  credentials.keep(key);
  return true;
}

async function start() {
  if (!credentials.key()) return signOut();
  visit.abort();
  const { signal } = (visit = new AbortController());
  const waiting = html("main", { role: "status" }, empty("Porthole does not answer", "Still trying…"));
  const overdue = setTimeout(() => document.body.replaceChildren(waiting), ANSWER_DEADLINE_MS);
  try {
    const key = await get("/v1/key", signal);
    /** @type {SystemStatus} */
    const { roles } = await get("/v1/status", signal);
    const isCluster = roles.some(({ host }) => host);
    enter(key, isCluster, signal);
  } catch (error) {
    // Only an error response shows that the key is wrong. After an outage, the form offers the same key again.
    if (!signal.aborted) signOut(error, error instanceof Refusal ? null : credentials.key());
  } finally {
    clearTimeout(overdue);
  }
}

/**
 * @param {unknown} [error]
 * @param {string | null} [offeredKey]
 */
function signOut(error, offeredKey) {
  visit.abort();
  credentials.forget();
  document.title = "Porthole";
  document.body.replaceChildren(signInView(error, offeredKey, start));
  document.querySelector("input")?.focus();
}

/**
 * @param {Key} key
 * @param {boolean} isCluster
 * @param {AbortSignal} signal
 */
function enter(key, isCluster, signal) {
  const page = frame(key, SECTIONS, signal, { signOut: () => signOut(), changeTenant });
  let shown = new AbortController();

  function show() {
    const { section, name, query } = address();
    const found = SECTIONS.get(section);
    if (!found) return location.replace("#/sandboxes");
    shown.abort();
    shown = new AbortController();
    document.title = `${name || found.title} · Porthole`;
    if (key.tenant && !tenantInAddress()) history.replaceState(history.state, "", inTenant(key.tenant, location.hash));
    const context = { key, isCluster, name, query, signal: AbortSignal.any([signal, shown.signal]) };
    page.show(section, key.tenant && key.tenant !== tenantInAddress() ? wrongTenant(key.tenant) : found.view(context));
  }

  /** @param {string} tenant */
  function changeTenant(tenant) {
    history.pushState(null, "", inTenant(tenant, `#/${address().section}`));
    show();
  }

  document.body.replaceChildren(...page.elements);
  addEventListener("popstate", show, { signal });
  show();
}

/** @param {string} own */
function wrongTenant(own) {
  const link = html("a", { href: inTenant(own, "#/sandboxes") }, own);
  return [card(empty(`This link is for the tenant ${tenantInAddress()}`, "This key is confined to ", link, "."))];
}
