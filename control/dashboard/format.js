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

/** @param {number} number */
export const count = (number) => whole.format(number);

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
