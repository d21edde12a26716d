// The UI components that the views share.

/** @import { Attributes, Child } from "./dom.js" */

import { path, withQuery } from "./address.js";
import { html } from "./dom.js";
import { ago, moment, shortId } from "./format.js";

const TOAST_MS = 6000;
const TYPING_PAUSE_MS = 250;

export const toasts = html("div", { class: "toasts", role: "status" });

/** @param {Child} content */
export function toast(content) {
  toasts.replaceChildren(html("div", {}, content));
  const shown = toasts.firstChild;
  setTimeout(() => shown?.remove(), TOAST_MS);
}

/** @param {unknown} error */
export function errorNote(error) {
  return html("p", { class: "note bad", role: "alert" }, error instanceof Error ? error.message : String(error));
}

/**
 * A button that runs `work`. It ignores clicks until `work` has ended, and shows any error.
 *
 * @param {Attributes} attributes
 * @param {() => unknown} work
 * @param {Child[]} content
 */
export function button(attributes, work, ...content) {
  const element = html("button", { type: "button", ...attributes }, ...content);
  element.onclick = async ({ currentTarget: clicked }) => {
    if (!(clicked instanceof Element) || clicked.ariaBusy) return;
    clicked.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      toast(errorNote(error));
    } finally {
      clicked.ariaBusy = null;
    }
  };
  return element;
}

/**
 * A button that changes something. clicks.js disables it for a moment when it appears, moves or changes its meaning.
 *
 * @param {Attributes} attributes
 * @param {() => unknown} work
 * @param {string} label
 */
export const actionButton = (attributes, work, label) => button({ ...attributes, "data-action": true }, work, label);

/**
 * @param {string} label
 * @param {(() => unknown) | null} turn Null if there is no such page.
 */
export function pageButton(label, turn) {
  return button({ "aria-disabled": String(!turn), "data-repeatable": true }, () => turn?.(), label);
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} chosen
 * @param {(value: string) => void} [onChange]
 */
export function select(label, options, chosen, onChange) {
  const choices = options.map(([value, text]) => Object.assign(html("option", {}, text), { value }));
  const element = html("select", { "aria-label": label, "data-key": label }, ...choices);
  element.value = chosen;
  element.onchange = ({ target }) => target instanceof HTMLSelectElement && onChange?.(target.value);
  return element;
}

/**
 * @param {string} label
 * @param {string} placeholder
 * @param {string | null} value
 * @param {() => void} onPause Called when the typing pauses.
 */
export function searchBox(label, placeholder, value, onPause) {
  const attributes = { type: "search", "aria-label": label, placeholder, value };
  const element = html("input", { ...attributes, spellcheck: "false", autocapitalize: "none" });
  let timer = 0;
  element.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => element.isConnected && onPause(), TYPING_PAUSE_MS);
  };
  return element;
}

/**
 * @param {string} name
 * @param {[heading: string, classes: string][]} columns
 * @param {{key: string | number, isGone?: boolean, cells: (Child | Child[])[]}[]} rows
 */
export function table(name, columns, rows) {
  const headings = columns.map(([heading, classes]) => html("th", { scope: "col", class: classes }, heading));
  /** @type {(content: Child | Child[], index: number) => Element} */
  const cell = (content, index) =>
    html("td", { class: columns[index][1], "data-heading": columns[index][0] }, ...[content].flat());
  const body = rows.map(({ key, isGone, cells }) =>
    html("tr", { "data-key": key, class: isGone && "gone" }, ...cells.map(cell)),
  );
  return html(
    "table",
    { "aria-label": name, class: name.toLowerCase() },
    html("thead", {}, html("tr", {}, ...headings)),
    html("tbody", {}, ...body),
  );
}

/**
 * The items of a description list, without those that have no content.
 *
 * @param {[term: string, content: Child[]][]} items
 */
export function facts(items) {
  return items
    .filter(([, content]) => content.length)
    .map(([term, content]) => html("div", { "data-key": term }, html("dt", {}, term), html("dd", {}, ...content)));
}

/**
 * @param {string} title
 * @param {Child[]} advice
 */
export function empty(title, ...advice) {
  return html("div", { class: "empty" }, html("strong", {}, title), html("p", {}, ...advice));
}

/** The placeholder that a view shows until its first response. */
export const loading = () => html("div", {}, html("p", { class: "empty loading" }, "Loading…"));

/** @param {Child[]} content */
export const toolbar = (...content) => html("div", { class: "toolbar" }, ...content);

/** @param {Child[]} content */
export const card = (...content) => html("section", { class: "card" }, ...content);

/** @param {Child[]} content */
export const muted = (...content) => html("span", { class: "muted" }, ...content);

/** @param {string | null} text From the API, which begins its messages in lower case. */
export const sentence = (text) => html("p", { class: "sentence" }, text);

/** @param {string} text */
export const code = (text) => html("code", {}, text);

/**
 * @param {"good" | "warn" | "bad" | "cool" | "plain"} tone
 * @param {string} text
 */
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

/** @param {string} time */
export const age = (time) => html("time", { datetime: time, title: moment(time) }, ago(time));

/**
 * @param {string} name
 * @param {string} [id] Keeps the link from leading to a later sandbox of the same name.
 */
export const sandboxLink = (name, id) => html("a", { href: withQuery(path`#/sandboxes/${name}`, { id }) }, name);

/** @param {string} id */
export function egressLink(id) {
  const href = withQuery("#/egress", { sandbox_id: id });
  return html("a", { href, class: "id", title: `The egress of the sandbox ${id}` }, shortId(id));
}

/** @param {string} name */
export const policyLink = (name) => html("a", { href: path`#/policies/${name}` }, name);
