// Tokens and bytes, summed by sandbox, by model or by the values of a label.

/** @import { Child } from "./dom.js" */
/** @import { Context } from "./main.js" */
/** @import { ModelUsage, Usage } from "./model.js" */

import { withQuery } from "./address.js";
import { get } from "./api.js";
import { html, update } from "./dom.js";
import { bytes, capitalised, count, counted } from "./format.js";
import { RARELY_MS, repeat } from "./live.js";
import { quotaCard } from "./quota.js";
import { button, card, egressLink, empty, loading, muted, pageButton, sandboxLink, table, toolbar } from "./widgets.js";

const PAGE_SIZE = 50;
/** @type {Record<string, (usage: Usage[], label: string) => Group[]>} */
const GROUPINGS = { sandbox: bySandbox, model: byModel, label: byLabel };

/** @typedef {{key: string, title: Child[], models: ModelUsage[], sandboxes: Usage[]}} Group */

/** @param {Context} context */
export function usageView({ query, signal: lifetime }) {
  const groupings = html("div", { class: "filters", role: "group", "aria-label": "Grouping" });
  const labels = html("select", { "aria-label": "Label", hidden: true });
  const [errors, list, pager, total] = [html("div"), loading(), html("div", { class: "pager" }), muted()];
  let by = Object.keys(GROUPINGS).find((name) => name === query.get("by")) ?? "sandbox";
  let [label, page] = [query.get("label") ?? "", 0];
  /** @type {Usage[]} */
  let usage = [];

  repeat(lifetime, RARELY_MS, errors, async (signal) => {
    usage = await get("/v1/usage", signal);
    draw();
  });
  labels.onchange = () => go(by, labels.value, 0);

  /**
   * @param {string} newBy
   * @param {string} newLabel
   * @param {number} newPage
   */
  function go(newBy, newLabel, newPage) {
    [by, label, page] = [newBy, newLabel, newPage];
    draw();
    history.replaceState(null, "", withQuery("#/usage", { by, label: by === "label" && label }));
    groupings.scrollIntoView({ block: "nearest" });
  }

  function draw() {
    /** @param {string} name */
    const choice = (name) => button({ "aria-pressed": String(name === by) }, () => go(name, label, 0), `By ${name}`);
    update(groupings, ...Object.keys(GROUPINGS).map(choice));
    const names = [...new Set([label, ...usage.flatMap((each) => Object.keys(each.labels))])].filter(Boolean).sort();
    label ||= names[0] ?? "";
    update(labels, ...names.map((name) => html("option", { "data-key": name, value: name }, name)));
    [labels.value, labels.hidden] = [label, by !== "label" || !label];
    const [tokens, received, sent] = [sum(usage, "tokens"), sum(usage, "bytes_in"), sum(usage, "bytes_out")];
    update(total, `${counted(tokens, "token")}, ${bytes(received)} in, ${bytes(sent)} out`);

    const groups = largestFirst(GROUPINGS[by](usage, label));
    const first = page * PAGE_SIZE;
    const shown = groups.slice(first, first + PAGE_SIZE);
    update(list, shown.length ? usageTable(by, shown) : nothingUsed(by));
    if (groups.length <= PAGE_SIZE && !page) return update(pager);
    update(
      pager,
      muted(`${count(first + 1)}–${count(first + shown.length)} of ${count(groups.length)}`),
      pageButton("Previous", page > 0 ? () => go(by, label, page - 1) : null),
      pageButton("Next", first + PAGE_SIZE < groups.length ? () => go(by, label, page + 1) : null),
    );
  }

  return [
    toolbar(html("h1", {}, "Usage"), total),
    quotaCard(lifetime),
    card(toolbar(groupings, labels), errors, list, pager),
    html("p", { class: "footnote muted" }, "Totals over each sandbox's life. A deleted sandbox counts for 90 days."),
  ];
}

/**
 * @param {Usage[]} usage
 * @returns {Group[]}
 */
function bySandbox(usage) {
  return usage.map((each) => ({
    key: each.id,
    // Made on demand, because only one page of many thousands is shown.
    get title() {
      const name = each.deleted_at ? [each.name, muted(" deleted")] : [sandboxLink(each.name, each.id)];
      return [...name, " ", egressLink(each.id)];
    },
    models: each.models,
    sandboxes: [each],
  }));
}

/**
 * @param {Usage[]} usage
 * @returns {Group[]}
 */
function byModel(usage) {
  const all = usage.flatMap(({ models }) => models);
  const groups = Map.groupBy(all, ({ model }) => model);
  return [...groups].map(([model, models]) => ({ key: `=${model}`, title: [model], models, sandboxes: [] }));
}

/**
 * @param {Usage[]} usage
 * @param {string} label
 * @returns {Group[]}
 */
function byLabel(usage, label) {
  if (!label) return [];
  const groups = Map.groupBy(usage, ({ labels }) => (Object.hasOwn(labels, label) ? `${label}=${labels[label]}` : ""));
  return [...groups].map(([pair, sandboxes]) => ({
    key: pair || "none",
    title: [pair || muted(`No ${label}`), muted(` · ${counted(sandboxes.length, "sandbox", "sandboxes")}`)],
    models: sandboxes.flatMap(({ models }) => models),
    sandboxes,
  }));
}

/** @param {Group[]} groups */
function largestFirst(groups) {
  /** @param {Group} group */
  const tokens = ({ models }) => sum(models, "input") + sum(models, "output");
  /** @param {Group} group */
  const traffic = ({ sandboxes }) => sum(sandboxes, "bytes_in") + sum(sandboxes, "bytes_out");
  return groups.sort((one, other) => tokens(other) - tokens(one) || traffic(other) - traffic(one));
}

/**
 * @param {string} by
 * @param {Group[]} groups
 */
function usageTable(by, groups) {
  /** @type {[heading: string, cell: (group: Group) => string][]} */
  const figures = [
    ["Tokens", ({ models }) => count(sum(models, "input") + sum(models, "output"))],
    ["Input", ({ models }) => count(sum(models, "input"))],
    ["Output", ({ models }) => count(sum(models, "output"))],
    ["Estimated", ({ models }) => count(sum(models, "estimated"))],
    ["Calls", ({ models }) => count(sum(models, "calls"))],
  ];
  // Bytes are counted for a sandbox, and not for a model.
  if (by !== "model") {
    figures.push(["Bytes in", ({ sandboxes }) => bytes(sum(sandboxes, "bytes_in"))]);
    figures.push(["Bytes out", ({ sandboxes }) => bytes(sum(sandboxes, "bytes_out"))]);
  }
  /** @type {[string, string][]} */
  const columns = figures.map(([heading]) => [heading, "number"]);
  return table(
    "Usage",
    [[capitalised(by), "name full"], ...columns],
    groups.map((group) => ({ key: group.key, cells: [group.title, ...figures.map(([, cell]) => cell(group))] })),
  );
}

/** @param {string} by */
function nothingUsed(by) {
  if (by === "model") return empty("No tokens yet", "Tokens are counted for a policy's model services.");
  if (by === "label") return empty("No labels", "No sandbox that has used anything has a label.");
  return empty("No usage yet", "A sandbox is listed once it has reached the outside.");
}

/**
 * @template {string} Field
 * @param {Record<Field, number>[]} items
 * @param {Field} field
 */
function sum(items, field) {
  return items.reduce((total, item) => total + item[field], 0);
}
