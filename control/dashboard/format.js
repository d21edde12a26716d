// Formats numbers and times for display.

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];
/** @type {[string, number][]} */
const TIME_UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
];

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dayOfYear = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const dayAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

/** @param {string} text */
export const capitalised = (text) => text.replace(/^./, (first) => first.toUpperCase());

/** @param {number} number */
export const count = (number) => whole.format(number);

/**
 * @param {number} number
 * @param {string} one
 * @param {string} many
 */
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

/**
 * Enough of a sandbox's id to tell apart the sandboxes that have had one name.
 *
 * @param {string} id
 */
export const shortId = (id) => `…${id.slice(-6)}`;

/** @param {string | number} time */
export const clock = (time) => timeOfDay.format(new Date(time));

/** @param {string} time */
export const moment = (time) => dayAndTime.format(new Date(time));

/** @param {string} time */
export function dayUnlessToday(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? "" : dayOfYear.format(date);
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(Number(size.toPrecision(3)), 1)) / 3), BYTE_UNITS.length - 1);
  return `${rounded.format(size / 1000 ** power)} ${BYTE_UNITS[power]}`;
}

/** @param {number} seconds */
export function latency(seconds) {
  return seconds < 1 ? `${rounded.format(seconds * 1000)} ms` : `${rounded.format(seconds)} s`;
}

/** @param {string} time */
export const ago = (time) => `${span(Date.now() - Date.parse(time))} ago`;

/** @param {string} time */
export const until = (time) => `in ${span(Date.parse(time) - Date.now())}`;

/** @param {number} milliseconds */
function span(milliseconds) {
  const seconds = Math.max(milliseconds / 1000, 0);
  const [unit, length] = TIME_UNITS.find(([, least]) => seconds >= least) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${unit}`;
}
