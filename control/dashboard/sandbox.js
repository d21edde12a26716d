// One sandbox: its state, settings, ports and egress.

/** @import { Child } from "./dom.js" */
/** @import { Context } from "./main.js" */
/** @import { Sandbox } from "./model.js" */

import { Refusal, get, path } from "./api.js";
import { html, update } from "./dom.js";
import { egressRecord } from "./egress.js";
import { bytes, count, until } from "./format.js";
import { labelChips, reasonForState, stateBadges, stateButton } from "./lifecycle.js";
import { OFTEN_MS, repeat } from "./live.js";
import { portsCard } from "./ports.js";
import { age, card, code, empty, loading, muted, policyLink, toolbar } from "./widgets.js";

/** @param {Context} context */
export function sandboxView({ key, isCluster, name, signal: lifetime }) {
  const [heading, errors, body, facts] = [toolbar(html("h1", {}, name)), html("div"), loading(), html("dl")];
  /** @type {{id: string, parts: AbortController} | null} The id shows when a new sandbox takes the name. */
  let shown = null;

  const refresh = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    const sandbox = await find(name, signal);
    if (shown?.id !== sandbox?.id) shown?.parts.abort();
    if (!sandbox) {
      shown = null;
      update(heading, html("h1", {}, name));
      body.replaceChildren(card(empty("No such sandbox", "It has been deleted, or is in another tenant.")));
      return;
    }
    update(heading, html("h1", {}, name), ...stateBadges(sandbox), stateButton(key, sandbox, refresh));
    update(facts, ...factsOf(sandbox, isCluster));
    if (shown?.id === sandbox.id) return;
    shown = { id: sandbox.id, parts: new AbortController() };
    const whileShown = AbortSignal.any([lifetime, shown.parts.signal]);
    body.replaceChildren(
      html(
        "div",
        { class: "halves" },
        card(toolbar(html("h2", {}, "Details")), facts),
        portsCard(key, name, whileShown),
      ),
      egressRecord(key, whileShown, [html("h2", {}, "Egress")], () => ({ sandbox: name })).element,
    );
  });

  return [html("a", { class: "back", href: "#/sandboxes" }, "← Sandboxes"), heading, errors, body];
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
  /** @type {[string, Child[]][]} */
  const facts = [
    ["Why", reasonForState(sandbox)],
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
  ];
  return facts
    .filter(([, content]) => content.length)
    .map(([term, content]) => html("div", { "data-key": term }, html("dt", {}, term), html("dd", {}, ...content)));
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
