// One sandbox: its state, settings, ports, requests and egress.

/** @import { Context } from "./main.js" */
/** @import { Sandbox } from "./model.js" */

import { path, withQuery } from "./address.js";
import { Refusal, get } from "./api.js";
import { html, update } from "./dom.js";
import { egressLog } from "./egress-log.js";
import { bytes, count, until } from "./format.js";
import { labelChips, obstacleToOrders, reasonForState, stateBadges, stateButton } from "./lifecycle.js";
import { OFTEN_MS, repeat } from "./live.js";
import { portsCard } from "./ports.js";
import { requestsCard } from "./requests.js";
import { age, card, code, empty, facts, loading, muted, policyLink, sandboxLink, toolbar } from "./widgets.js";

/** @param {Context} context */
export function sandboxView({ key, isCluster, name, query, signal: lifetime }) {
  const [heading, errors, body, details] = [toolbar(html("h1", {}, name)), html("div"), loading(), html("dl")];
  /** The view keeps to one sandbox, even if another takes its name. */
  let id = query.get("id");
  /** @type {ReturnType<typeof portsCard> | null} */
  let ports = null;
  const deletion = new AbortController();

  const refresh = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    const sandbox = await find(name, signal);
    id ??= sandbox?.id ?? null;
    if (sandbox?.id !== id) {
      if (id) deletion.abort();
      update(heading, html("h1", {}, name));
      return update(body, missing(name, id, sandbox));
    }
    update(heading, html("h1", {}, name), ...stateBadges(sandbox), stateButton(key, sandbox, refresh));
    update(details, ...factsOf(sandbox, isCluster));
    ports ??= showParts(sandbox);
    ports.show(sandbox);
  });

  /** @param {Sandbox} sandbox */
  function showParts(sandbox) {
    const whileAlive = AbortSignal.any([lifetime, deletion.signal]);
    const [shownPorts, only] = [portsCard(key, sandbox, whileAlive), { sandbox_id: sandbox.id }];
    const controls = [html("h2", {}, "Egress"), html("a", { href: withQuery("#/egress", only) }, "Search")];
    body.replaceChildren(
      html("div", { class: "halves" }, card(toolbar(html("h2", {}, "Details")), details), shownPorts.element),
      requestsCard(sandbox, whileAlive),
      egressLog(key, whileAlive, { controls, parameters: () => only }).element,
    );
    return shownPorts;
  }

  return [html("a", { class: "back", href: "#/sandboxes" }, "← Sandboxes"), heading, errors, body];
}

/**
 * @param {string} name
 * @param {string | null} id
 * @param {Sandbox | null} namesake
 */
function missing(name, id, namesake) {
  const href = withQuery("#/egress", id ? { sandbox_id: id } : { sandbox: name });
  const note = empty(
    "No such sandbox",
    "It has been deleted, or is in another tenant. ",
    html("a", { href }, "Search its egress"),
    ".",
    ...(namesake ? [" Another sandbox is now named ", sandboxLink(name, namesake.id), "."] : []),
  );
  return html("section", { class: "card", "data-key": "missing" }, note);
}

/**
 * @param {string} name
 * @param {AbortSignal} signal
 * @returns {Promise<Sandbox | null>}
 */
async function find(name, signal) {
  try {
    return await get(path`/v1/sandboxes/${name}`, signal);
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) return null;
    throw error;
  }
}

/**
 * @param {Sandbox} sandbox
 * @param {boolean} isCluster
 */
function factsOf(sandbox, isCluster) {
  const { leases, command = [], policy } = sandbox;
  const [labels, hostLabels] = [Object.entries(sandbox.labels), Object.entries(sandbox.host_labels)];
  const obstacle = obstacleToOrders(sandbox);
  return facts([
    ["Why", [...reasonForState(sandbox), obstacle && html("div", {}, obstacle)]],
    ["Leases", leases.map((lease) => html("div", {}, lease.name, muted(` ends ${until(lease.expires_at)}`)))],
    ["Timers", [timersOf(sandbox)]],
    ["Wakes", [count(sandbox.wakes), !sandbox.sleep.wake && muted(" · traffic does not wake it")]],
    ["Policy", [policy ? policyLink(policy) : muted("None, so it reaches nothing")]],
    ["Egress", [`${bytes(sandbox.bytes_in)} in, ${bytes(sandbox.bytes_out)} out`]],
    ["Driver", [sandbox.driver]],
    ["Host", isCluster ? [sandbox.host ?? muted("None until it wakes")] : []],
    ["Host labels", hostLabels.length ? [html("div", { class: "chips" }, ...labelChips(hostLabels))] : []],
    ["Command", command.length ? [html("pre", { class: "command" }, command.map(quoted).join(" "))] : []],
    ["Labels", labels.length ? [html("div", { class: "chips" }, ...labelChips(labels))] : []],
    ["Created", [age(sandbox.created_at)]],
    ["Id", [code(sandbox.id)]],
  ]);
}

/** @param {string} word */
function quoted(word) {
  return /^[\w./:=@%+,-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** @param {Sandbox} sandbox */
function timersOf({ sleep }) {
  const timers = [
    ["pause after", sleep.pause_after],
    ["hibernate after", sleep.hibernate_after],
    ["archive after", sleep.archive_after],
    ["stop after", sleep.stop_after],
    ["delete after", sleep.delete_after],
    ["lifetime of", sleep.lifetime],
  ];
  const set = timers.filter(([, period]) => period !== "never").map((timer) => timer.join(" "));
  return set.length ? set.join(", ") : muted("None");
}
