// Compares two texts line by line.

import { html } from "./dom.js";
import { count } from "./format.js";

/** @typedef {{sign: " " | "+" | "-", text: string}} Line */

const CONTEXT_LINES = 3;
const MAX_LINES_SHOWN = 5000;
/** Bounds time and memory. A larger change is shown as one removal and one addition. */
const MAX_TABLE_CELLS = 16_000_000;

/**
 * Lines have their numbers in the new text.
 *
 * @param {string} before
 * @param {string} after
 */
export function diffView(before, after) {
  const lines = compare(linesOf(before), linesOf(after));
  /** @param {Line} line */
  const isChange = ({ sign }) => sign !== " ";
  if (!lines.some(isChange)) return html("p", { class: "empty" }, "The text is the same.");

  const rows = [];
  let [number, isInGap] = [0, false];
  for (const [index, { sign, text }] of lines.entries()) {
    if (sign !== "-") number += 1;
    const isShown = lines.slice(Math.max(index - CONTEXT_LINES, 0), index + CONTEXT_LINES + 1).some(isChange);
    const tag = sign === "+" ? "ins" : sign === "-" ? "del" : "div";
    if (isShown) rows.push(html(tag, { "data-line": sign !== "-" && number, "data-sign": sign }, text));
    else if (!isInGap) rows.push(html("div", { class: "muted" }, "⋯"));
    isInGap = !isShown;
    if (rows.length === MAX_LINES_SHOWN) {
      const left = lines.slice(index + 1).filter(isChange).length;
      if (left) rows.push(html("p", { class: "note warn" }, `${count(left)} more changed lines are not shown.`));
      break;
    }
  }
  return html("div", { class: "diff", role: "group", "aria-label": "Changes" }, ...rows);
}

/** @param {string} text */
const linesOf = (text) => (text ? text.trimEnd().split("\n") : []);

/**
 * @param {Line["sign"]} sign
 * @param {string[]} texts
 * @returns {Line[]}
 */
const signed = (sign, texts) => texts.map((text) => ({ sign, text }));

/**
 * @param {string[]} old
 * @param {string[]} now
 */
function compare(old, now) {
  const shorter = Math.min(old.length, now.length);
  let [head, tail] = [0, 0];
  while (head < shorter && old[head] === now[head]) head += 1;
  while (head + tail < shorter && old.at(-1 - tail) === now.at(-1 - tail)) tail += 1;
  return [
    ...signed(" ", now.slice(0, head)),
    ...align(old.slice(head, old.length - tail), now.slice(head, now.length - tail)),
    ...signed(" ", now.slice(now.length - tail)),
  ];
}

/**
 * Keeps a longest common subsequence.
 *
 * @param {string[]} old
 * @param {string[]} now
 */
function align(old, now) {
  if (old.length * now.length > MAX_TABLE_CELLS) return [...signed("-", old), ...signed("+", now)];
  const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(now.length + 1));
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = now.length - 1; j >= 0; j--) {
      common[i][j] = old[i] === now[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  /** @type {Line[]} */
  const lines = [];
  let [i, j] = [0, 0];
  while (i < old.length && j < now.length) {
    const sign = old[i] === now[j] ? " " : common[i + 1][j] >= common[i][j + 1] ? "-" : "+";
    lines.push({ sign, text: sign === "-" ? old[i] : now[j] });
    if (sign !== "+") i += 1;
    if (sign !== "-") j += 1;
  }
  return [...lines, ...signed("-", old.slice(i)), ...signed("+", now.slice(j))];
}
