// The list of sandboxes. The API does the searching and paging, so the list works for any number of sandboxes.

/** @import { Context } from "./main.js" */
/** @import { StateCounts, Key, Sandbox } from "./model.js" */

import { activity } from "./activity.js";
import { withQuery } from "./address.js";
import { get, getPage } from "./api.js";
import { html, update } from "./dom.js";
import { bytes, count } from "./format.js";
import { SETTLED_STATES, labelChips, reasonForState, stateBadges, stateButton } from "./lifecycle.js";
import { OFTEN_MS, repeat } from "./live.js";
import { steadyRows } from "./steady.js";
import {
  button,
  card,
  code,
  empty,
  loading,
  muted,
  pageButton,
  policyLink,
  sandboxLink,
  searchBox,
  table,
  toolbar,
} from "./widgets.js";

const PAGE_SIZE = 50;
const LABELS_IN_A_ROW = 3;

/** @param {Context} context */
export function sandboxesView({ key, isCluster, query, signal: lifetime }) {
  let state = query.get("state") ?? "";
  /** @type {string[]} The last name of each page before this one. */
  let trail = history.state?.trail ?? [];

  const search = searchBox("Search sandboxes", "Name, or label=value", query.get("search"), () => go(state, []));
  const states = html("div", { class: "filters states", role: "group", "aria-label": "State" });
  const [errors, list, pager] = [html("div"), loading(), html("div", { class: "pager" })];
  /** @type {ReturnType<typeof steadyRows<Sandbox>>} */
  const rows = steadyRows(list);

  const refresh = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    const text = search.value.trim();
    const filter = text.includes("=") ? { label: text } : { search: text.toLowerCase() };
    const route = withQuery("/v1/sandboxes", { ...filter, state, after: trail.at(-1), limit: PAGE_SIZE });
    /** @type {[{items: Sandbox[], hasNext: boolean}, StateCounts]} */
    const [{ items, hasNext }, counts] = await Promise.all([getPage(route, signal), get("/v1/census", signal)]);

    const all = Object.values(counts).reduce((sum, number) => sum + number, 0);
    const each = Object.keys(SETTLED_STATES).map((name) => filterButton(name, counts[name] ?? 0));
    update(states, filterButton("", all), ...each);
    const shown = rows.arrange(items);
    update(list, shown.length ? sandboxTable(key, isCluster, shown, refresh) : nothingFound(all, trail.length));
    showPager(items, hasNext, text ? null : state ? (counts[state] ?? 0) : all);
  });

  /**
   * @param {string} newState
   * @param {string[]} newTrail
   */
  function go(newState, newTrail) {
    [state, trail] = [newState, newTrail];
    history.replaceState({ trail }, "", withQuery("#/sandboxes", { search: search.value, state }));
    rows.release();
    return refresh();
  }

  /**
   * @param {string} name
   * @param {number} number
   */
  function filterButton(name, number) {
    const attributes = { class: SETTLED_STATES[name]?.tone, "aria-pressed": String(name === state) };
    return button(attributes, () => go(name, []), `${name || "all"} `, html("b", {}, count(number)));
  }

  /**
   * @param {Sandbox[]} items
   * @param {boolean} hasNext
   * @param {number | null} total Unknown in a search.
   */
  function showPager(items, hasNext, total) {
    if (!hasNext && !trail.length) return update(pager);
    const before = trail.length * PAGE_SIZE;
    const range = items.length > 0 && `${count(before + 1)}–${count(before + items.length)}`;
    update(
      pager,
      muted(range, range && total !== null && ` of ${count(total)}`),
      turnButton("Previous", trail.length ? trail.slice(0, -1) : null),
      turnButton("Next", hasNext ? [...trail, items[items.length - 1].name] : null),
    );
  }

  /**
   * @param {string} label
   * @param {string[] | null} newTrail
   */
  function turnButton(label, newTrail) {
    const toTop = () => search.scrollIntoView({ block: "nearest" });
    return pageButton(label, newTrail && (() => go(state, newTrail).then(toTop)));
  }

  return [
    ...(key.tenant ? [] : [activity(lifetime)]),
    toolbar(html("h1", {}, "Sandboxes")),
    card(toolbar(states, search), errors, list, pager),
  ];
}

/**
 * @param {Key} key
 * @param {boolean} isCluster
 * @param {(Sandbox & {isGone?: boolean})[]} sandboxes
 * @param {() => Promise<void>} refresh
 */
function sandboxTable(key, isCluster, sandboxes, refresh) {
  /** @type {[string, string][]} */
  const hostColumn = isCluster ? [["Host", "host wide-only"]] : [];
  return table(
    "Sandboxes",
    [
      ["Name", "name"],
      ["State", "state"],
      ["Why", "why"],
      ...hostColumn,
      ["Policy", "policy wide-only"],
      ["Wakes", "number wakes wide-only"],
      ["Egress in / out", "number traffic wide-only"],
      ["", "action"],
    ],
    sandboxes.map((sandbox) => ({
      key: sandbox.id,
      isGone: sandbox.isGone,
      cells: [
        [sandboxLink(sandbox.name), firstLabels(Object.entries(sandbox.labels))],
        !sandbox.isGone && stateBadges(sandbox),
        sandbox.isGone ? "No longer in this list" : reasonForState(sandbox),
        ...(isCluster ? [sandbox.host ?? muted("none")] : []),
        sandbox.policy ? policyLink(sandbox.policy) : muted("none"),
        count(sandbox.wakes),
        [bytes(sandbox.bytes_in), muted(" / "), bytes(sandbox.bytes_out)],
        !sandbox.isGone && stateButton(key, sandbox, refresh),
      ],
    })),
  );
}

/** @param {[string, string][]} labels */
function firstLabels(labels) {
  const more = labels.length > LABELS_IN_A_ROW && muted(`+${labels.length - LABELS_IN_A_ROW}`);
  return labels.length > 0 && html("div", { class: "chips" }, ...labelChips(labels.slice(0, LABELS_IN_A_ROW)), more);
}

/**
 * @param {number} all
 * @param {number} pagesBefore
 */
function nothingFound(all, pagesBefore) {
  if (!all) return empty("No sandboxes yet", "Make one with ", code("porthole sandbox create NAME"), ".");
  if (pagesBefore) return empty("No more sandboxes", "The page before was the last.");
  return empty("No sandbox matches", "Try another state, a part of a name, or a whole ", code("label=value"), ".");
}
