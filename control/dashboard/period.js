// The controls that choose the time which a search covers.

import { html } from "./dom.js";
import { select } from "./widgets.js";

const BETWEEN = "between";
/** @type {[since: string, text: string][]} */
const PERIODS = [
  ["", "Any time"],
  ["15m", "Last 15 minutes"],
  ["1h", "Last hour"],
  ["1d", "Last day"],
  ["7d", "Last week"],
  [BETWEEN, "Between…"],
];

/**
 * The fields show local time, as the log does. The URL has UTC, so that a link means the same to everyone.
 *
 * @param {URLSearchParams} query
 * @param {() => void} onChange
 */
export function periodChooser(query, onChange) {
  const [since, until] = [query.get("since") ?? "", query.get("until") ?? ""];
  const isListed = !until && PERIODS.some(([value]) => value === since);
  const [from, to] = [since, until].map((time) => {
    const field = html("input", { type: "datetime-local", step: 1, max: "9999-12-31T23:59:59", value: local(time) });
    field.onchange = onChange;
    return field;
  });
  const bounds = html("div", { class: "bounds" }, html("label", {}, "From", from), html("label", {}, "To", to));
  const period = select("Period", PERIODS, isListed ? since : BETWEEN, (chosen) => {
    bounds.hidden = chosen !== BETWEEN;
    onChange();
  });
  bounds.hidden = period.value !== BETWEEN;

  return {
    controls: [period, bounds],
    chosen() {
      if (period.value !== BETWEEN) return { since: period.value, until: "" };
      // The last second counts in full.
      return { since: universal(from.value, 0), until: universal(to.value, 999) };
    },
  };
}

/** @param {string} time */
function local(time) {
  if (!/^\d{4}-/.test(time) || Number.isNaN(Date.parse(time))) return "";
  const date = new Date(time);
  return new Date(date.getTime() - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

/**
 * @param {string} time
 * @param {number} milliseconds
 */
function universal(time, milliseconds) {
  const instant = Date.parse(time) + milliseconds;
  return Number.isNaN(instant) ? "" : new Date(instant).toISOString();
}
