// The lists of plugins and of secrets. No route gives a secret's value.

/** @import { Context } from "./main.js" */
/** @import { Plugin, Secret } from "./model.js" */

import { withQuery } from "./address.js";
import { get } from "./api.js";
import { html, update } from "./dom.js";
import { bytes } from "./format.js";
import { SELDOM_MS, repeat } from "./live.js";
import { age, badge, card, code, empty, loading, muted, table, toolbar } from "./widgets.js";

/** @param {Context} context */
export function pluginsView({ signal }) {
  return listing("Plugins", "For policies and ports to use", "/v1/plugins", pluginTable, signal);
}

/** @param {Context} context */
export function secretsView({ signal }) {
  return listing("Secrets", "Their values are never shown", "/v1/secrets", secretTable, signal);
}

/**
 * @template Item
 * @param {string} title
 * @param {string} remark
 * @param {string} route
 * @param {(items: Item[]) => Element} render
 * @param {AbortSignal} lifetime
 */
function listing(title, remark, route, render, lifetime) {
  const [errors, list] = [html("div"), loading()];
  repeat(lifetime, SELDOM_MS, errors, async (signal) => update(list, render(await get(route, signal))));
  return [toolbar(html("h1", {}, title), muted(remark)), card(errors, list)];
}

/** @param {Plugin[]} plugins */
function pluginTable(plugins) {
  return table(
    "Plugins",
    [
      ["Name", "name full"],
      ["Added", ""],
      ["Digest", "digest wide-only"],
      ["Size", "number"],
    ],
    plugins.map(({ name, current, added_at: addedAt, digest, size }) => ({
      key: `${name} ${digest} ${addedAt}`,
      cells: [
        [html("b", {}, `${name} `), !current && badge("plain", "superseded")],
        addedAt ? age(addedAt) : muted("shipped"),
        html("span", { class: "address muted" }, digest),
        bytes(size),
      ],
    })),
  );
}

/** @param {Secret[]} secrets */
function secretTable(secrets) {
  if (!secrets.length) return empty("No secrets yet", "Store one with ", code("porthole secret set NAME"), ".");
  return table(
    "Secrets",
    [
      ["Name", "name full"],
      ["Pinned to", "full"],
      ["Source", ""],
      ["Updated", "number wide-only"],
      ["", "action"],
    ],
    secrets.map(({ name, hosts, source, failure, updated_at: updatedAt }) => ({
      key: name,
      cells: [
        html("b", {}, name),
        hosts.length ? hosts.map((host) => html("div", { class: "address" }, host)) : muted("not pinned"),
        [
          source ? (source.file ? "a file" : "a command") : "stored",
          failure && html("div", { class: "failure" }, failure),
        ],
        age(updatedAt),
        html("a", { href: withQuery("#/egress", { secret: name }), "aria-label": `Uses of ${name}` }, "Uses"),
      ],
    })),
  );
}
