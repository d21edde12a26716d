// Four charts of the installation's recent activity.

/** @import { Bar, Measure } from "./chart.js" */
/** @import { Counter, Counts, Interval } from "./model.js" */

import { get } from "./api.js";
import { chart } from "./chart.js";
import { html, update } from "./dom.js";
import { bytes, clock, count, latency } from "./format.js";
import { SELDOM_MS, repeat } from "./live.js";
import { muted, select, toolbar } from "./widgets.js";

const BARS = 60;
/** @type {[seconds: string, text: string][]} */
const RANGES = [
  ["300", "Last 5 minutes"],
  ["900", "Last 15 minutes"],
  ["3600", "Last hour"],
];
/** @type {Counter[]} */
const COUNTERS = ["requests", "failures", "wakes", "wake_seconds", "preview_bytes", "egress_bytes", "denials"];

/** @param {Counts} counts */
const meanWake = ({ wakes, wake_seconds: seconds }) => (wakes ? seconds / wakes : 0);

/** @type {Measure[]} */
const MEASURES = [
  {
    title: "Preview requests",
    format: count,
    layers: (counts) => [
      ["accent", Math.max(counts.requests - counts.failures, 0)],
      ["bad", counts.failures],
    ],
    headline: (counts) => count(counts.requests),
    legend: (counts) => [["bad", `${count(counts.failures)} failed`]],
  },
  {
    title: "Mean wake time",
    format: latency,
    layers: (counts) => [["warn", meanWake(counts)]],
    headline: (counts) => (counts.wakes ? latency(meanWake(counts)) : "–"),
    legend: (counts) => [["", `${count(counts.wakes)} ${counts.wakes === 1 ? "wake" : "wakes"}`]],
  },
  {
    title: "Bytes",
    format: bytes,
    layers: (counts) => [
      ["accent", counts.preview_bytes],
      ["cool", counts.egress_bytes],
    ],
    headline: (counts) => bytes(counts.preview_bytes + counts.egress_bytes),
    legend: (counts) => [
      ["accent", `${bytes(counts.preview_bytes)} previews`],
      ["cool", `${bytes(counts.egress_bytes)} egress`],
    ],
  },
  {
    title: "Denied egress",
    format: count,
    layers: (counts) => [["bad", counts.denials]],
    headline: (counts) => count(counts.denials),
    legend: () => [],
  },
];

/** Kept outside the view, so that the chosen time range survives navigation. */
let range = RANGES[0][0];

/** @param {AbortSignal} lifetime */
export function activity(lifetime) {
  const [errors, scope, charts] = [html("div"), muted(), MEASURES.map(chart)];
  /** @type {Interval[]} */
  let intervals = [];

  function draw() {
    const bars = barsOf(intervals, Number(range));
    const total = sum(bars.flatMap(({ counts }) => counts ?? []));
    charts.forEach(({ show }) => show(bars, intervals.length ? total : null));
    const [first] = intervals;
    const start = first && !bars[0].counts ? Date.parse(first.time) - first.seconds * 1000 : null;
    update(scope, "All tenants", start !== null && `, since control started at ${clock(start)}`);
  }

  repeat(lifetime, SELDOM_MS, errors, async (signal) => {
    intervals = await get("/v1/stats", signal);
    draw();
  });
  const chooser = select("Period", RANGES, range, (chosen) => {
    range = chosen;
    draw();
  });
  draw();
  return html(
    "section",
    { class: "activity" },
    toolbar(html("h2", {}, "Activity"), scope, chooser),
    errors,
    html("div", { class: "charts" }, ...charts.map(({ element }) => element)),
  );
}

/**
 * The last bar ends at the latest interval, because the browser's clock may differ from the server's.
 * Control keeps its counts in memory, so the time before it started is unknown, and not zero.
 *
 * @param {Interval[]} intervals
 * @param {number} seconds
 * @returns {Bar[]}
 */
function barsOf(intervals, seconds) {
  const width = (seconds * 1000) / BARS;
  const slots = Map.groupBy(intervals, ({ time }) => Math.floor(Date.parse(time) / width));
  const last = slots.size ? Math.max(...slots.keys()) : Math.floor(Date.now() / width);
  const first = Math.min(...slots.keys());
  return Array.from({ length: BARS }, (_, index) => {
    const slot = last - BARS + 1 + index;
    return { time: slot * width, counts: slot < first ? null : sum(slots.get(slot) ?? []) };
  });
}

/** @param {Counts[]} parts */
function sum(parts) {
  const totals = COUNTERS.map((name) => [name, parts.reduce((total, part) => total + part[name], 0)]);
  return /** @type {Counts} */ (Object.fromEntries(totals));
}
