// A chart of stacked bars. The legend shows the totals, or the bar that the pointer or the arrow keys select.

/** @import { Counts } from "./model.js" */

import { html, svg, update } from "./dom.js";
import { clock } from "./format.js";
import { muted } from "./widgets.js";

/** @typedef {{time: number, counts: Counts | null}} Bar Null counts are unknown. Such bars come first. */

/**
 * @typedef {object} Measure
 * @property {string} title
 * @property {(value: number) => string} format
 * @property {(counts: Counts) => [tone: string, value: number][]} layers From the bottom up.
 * @property {(counts: Counts) => string} headline
 * @property {(counts: Counts) => [tone: string, text: string][]} legend
 */

/** In SVG user units, in which a bar and its gap together are 1 wide. */
const HEIGHT = 100;
const GAP = 0.25;
/** A minimum height, so that one failure among thousands of requests still shows. */
const LEAST_HEIGHT = 2;

/** @param {Measure} measure */
export function chart(measure) {
  const [figures, scale, axis] = ["figures", "scale", "axis"].map((name) => html("div", { class: name }));
  const label = `${measure.title} over time. The arrow keys pick a bar.`;
  const plot = svg("svg", { preserveAspectRatio: "none", role: "img", "aria-label": label, tabindex: 0 });
  /** @type {{bars: Bar[], total: Counts | null}} */
  let data;
  /** @type {number | null} */
  let picked = null;

  function draw() {
    const { bars, total } = data;
    const bar = picked === null ? null : bars[picked];
    const counts = bar ? bar.counts : total;
    const legend = (counts ? measure.legend(counts) : []).map(([tone, text]) => html("span", { class: tone }, text));
    const headline = counts ? html("strong", {}, measure.headline(counts)) : muted("No data");
    update(figures, headline, html("div", { class: "legend" }, ...legend));

    const stacks = bars.map((each) => (each.counts ? measure.layers(each.counts) : []));
    const peak = Math.max(...stacks.map((layers) => layers.reduce((sum, [, value]) => sum + value, 0)));
    const cursor = bar && svg("rect", { class: "cursor", x: picked, width: 1, height: HEIGHT });
    plot.setAttribute("viewBox", `0 0 ${bars.length} ${HEIGHT}`);
    const width = bars.filter((each) => !each.counts).length;
    const unknown = width > 0 && svg("rect", { class: "unknown", width, height: HEIGHT });
    update(plot, svg("g", {}, unknown, cursor), ...stacks.flatMap((layers, index) => stack(layers, index, peak)));
    const none = !total ? "Nothing recorded yet" : width ? "None since control started" : "None in this period";
    update(scale, peak ? `Peak ${measure.format(peak)}` : none);
    const times = bar ? [`At ${clock(bar.time)}`] : [bars[0], bars[bars.length - 1]].map(({ time }) => clock(time));
    update(axis, ...times.map((time) => html("span", {}, time)));
  }

  /** @param {number | null} index */
  function pick(index) {
    picked = index === null ? null : Math.min(Math.max(index, 0), data.bars.length - 1);
    draw();
  }

  plot.onpointermove = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    pick(Math.floor(((clientX - left) / width) * data.bars.length));
  };
  plot.onkeydown = (event) => {
    if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
    event.preventDefault();
    pick((picked ?? data.bars.length) + (event.key === "ArrowLeft" ? -1 : 1));
  };
  plot.onpointerleave = plot.onblur = () => pick(null);

  return {
    element: html("figure", { class: "card" }, html("figcaption", {}, measure.title), figures, scale, plot, axis),
    /**
     * @param {Bar[]} bars
     * @param {Counts | null} total
     */
    show(bars, total) {
      data = { bars, total };
      draw();
    },
  };
}

/**
 * @param {[tone: string, value: number][]} layers
 * @param {number} index
 * @param {number} peak
 */
function stack(layers, index, peak) {
  let top = HEIGHT;
  return layers
    .filter(([, value]) => value > 0)
    .map(([tone, value]) => {
      const height = Math.max((value / peak) * HEIGHT, LEAST_HEIGHT);
      top -= height;
      return svg("rect", { class: `bar ${tone}`, x: index + GAP / 2, y: top, width: 1 - GAP, height });
    });
}
