// A sandbox's state, the reason for it, and the button that changes it.

/** @import { Key, Sandbox } from "./model.js" */

import { path } from "./address.js";
import { send } from "./api.js";
import { html } from "./dom.js";
import { until } from "./format.js";
import { isHostAway } from "./health.js";
import { mayOperate } from "./roles.js";
import { actionButton, badge, button, muted } from "./widgets.js";

/** @type {Record<string, {tone: Parameters<typeof badge>[0], order: string, goal: string}>} */
export const SETTLED_STATES = {
  running: { tone: "good", order: "Pause", goal: "paused" },
  paused: { tone: "warn", order: "Resume", goal: "running" },
  hibernated: { tone: "cool", order: "Resume", goal: "running" },
  archived: { tone: "cool", order: "Resume", goal: "running" },
  stopped: { tone: "plain", order: "Start", goal: "running" },
  failed: { tone: "bad", order: "Start", goal: "running" },
};

/** @type {Record<string, string>} */
const USES = {
  request: "requests",
  stream: "a stream",
  exec: "exec",
  outbound: "egress",
  waiting: "an upstream call",
  cpu: "CPU",
  lease: "a lease",
};

/** @type {Record<string, string>} */
const CAUSES = {
  order: "Asked for through the API",
  traffic: "Woken by traffic",
  idleness: "It was idle",
  lifetime: "Its lifetime is over",
  crash: "The guest ended",
  platform: "Its platform said so",
};

/** @param {Sandbox} sandbox */
export function stateBadges({ state, quarantined }) {
  return [badge(SETTLED_STATES[state]?.tone ?? "plain", state), quarantined && badge("bad", "quarantined")];
}

/** @param {Sandbox} sandbox */
export function reasonForState({ state, cause, failure, awake_because: uses, sleeps_at: sleepsAt }) {
  const failed = failure && html("div", { class: "failure" }, failure);
  if (state === "moving") return [muted("On its way to another host, or to the archive")];
  if (state !== "running") return [failed || muted(CAUSES[cause] ?? cause)];
  const timer = sleepsAt ? `Sleeps ${until(sleepsAt)}` : uses.includes("lease") ? "" : "No timer is running";
  const work = uses.filter((use) => use !== "start").map((use) => USES[use] ?? use);
  const awake = work.length ? `Awake for ${work.join(", ")}` : "Not used since it started or woke";
  return [uses.length > 0 && html("div", {}, awake), muted(timer), failed];
}

/**
 * @param {Key} key
 * @param {Sandbox} sandbox
 * @param {() => Promise<void>} refresh
 */
export function stateButton(key, sandbox, refresh) {
  const { name, state } = sandbox;
  if (!mayOperate(key) || obstacleToOrders(sandbox)) return null;
  const settled = SETTLED_STATES[state];
  // The button stays in the page during a transition, so that it keeps the focus.
  if (!settled) return button({ "aria-disabled": "true", "aria-label": `${name} is ${state}` }, refresh, "…");
  const change = () => send("PUT", path`/v1/sandboxes/${name}/state`, { state: settled.goal }).finally(refresh);
  return actionButton({ "aria-label": `${settled.order} ${name}` }, change, settled.order);
}

/**
 * Why the sandbox cannot be paused, resumed or started, if it cannot.
 *
 * @param {Sandbox} sandbox
 */
export function obstacleToOrders({ quarantined, driver, hook, host }) {
  if (quarantined) return "It is in quarantine, which blocks all its traffic and keeps it as it is.";
  if (driver === "external" && !hook) return "It has no hook, so only its platform can pause or wake it.";
  return host && isHostAway(host) ? "Its host is not ready." : null;
}

/**
 * Why a visit to a preview would fail now, if it would.
 *
 * @param {Sandbox} sandbox
 */
export function obstacleToVisits(sandbox) {
  const { state, quarantined, host, sleep } = sandbox;
  if (quarantined || (host && isHostAway(host))) return obstacleToOrders(sandbox);
  if (state === "running") return null;
  return sleep.wake ? obstacleToOrders(sandbox) : "It is not running, and traffic does not wake it.";
}

/** @param {[string, string][]} labels */
export function labelChips(labels) {
  return labels.map(([name, value]) => html("span", { class: "chip" }, `${name}=${value}`));
}
