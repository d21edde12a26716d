// Makes and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/** Invisible and bidirectional characters, which could hide or reorder the surrounding text. */
const INVISIBLE = /((?![\t\n])[\p{Control}\p{Format}\p{Default_Ignorable_Code_Point}\u2028\u2029])/gu;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * The text with each invisible character escaped and marked, so that an escape differs from text that resembles one.
 *
 * @param {string} content
 * @returns {Child[]}
 */
export function verbatim(content) {
  return content.split(INVISIBLE).map((part, index) => (index % 2 ? html("mark", {}, escaped(part)) : part));
}

/**
 * Patches the children of `parent` to match `children`. Only differences change, so focus and selection survive a
 * refresh. Elements are matched by `data-key`, or else by their order among elements of their kind. The only
 * handlers copied are `onclick` and `onchange`.
 *
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, ...children) {
  const wanted = byKey(nodes(children));
  const present = byKey([...parent.childNodes]);
  const focused = [...present.values()].find((node) => node.contains(document.activeElement));
  const place = [...parent.children].findIndex((child) => child === focused);
  for (const [key, node] of present) {
    if (!wanted.has(key)) node.remove();
  }
  let next = parent.firstChild;
  for (const [key, model] of wanted) {
    const kept = present.get(key);
    if (kept && kept !== model) imitate(kept, model);
    // Moving an element would blur it, so take out the elements in its way. They return in their turn.
    while (kept && kept === focused && next && next !== kept) {
      const obstacle = next;
      next = next.nextSibling;
      obstacle.remove();
    }
    if (kept === next) next = kept.nextSibling;
    else parent.insertBefore(kept ?? model, next);
  }
  if (focused && !focused.isConnected) keepFocusNear(parent, place);
}

/**
 * Focuses what has taken the place of a removed element, but never a control: the next key was not meant for it.
 *
 * @param {Element} parent
 * @param {number} place
 */
function keepFocusNear(parent, place) {
  const successor = parent.children[place] ?? parent.lastElementChild;
  const isControl = successor?.matches("a, button, input, select");
  const heir = parent.closest("tr") ?? (successor && !isControl ? successor : parent);
  if (!(heir instanceof HTMLElement)) return;
  heir.tabIndex = -1;
  heir.focus({ preventScroll: true });
}

/**
 * @param {Node} node
 * @param {Node} model
 */
function imitate(node, model) {
  if (node.nodeValue !== model.nodeValue) node.nodeValue = model.nodeValue;
  if (node instanceof HTMLElement && model instanceof HTMLElement) {
    [node.onclick, node.onchange] = [model.onclick, model.onchange];
  }
  if (!(node instanceof Element && model instanceof Element)) return;
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && !isTransient(node, name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, ...model.childNodes);
}

/**
 * Whether an attribute holds a passing state of the element, which a refresh must not clear.
 *
 * @param {Element} element
 * @param {string} name
 */
function isTransient(element, name) {
  if (name === "tabindex") return element === document.activeElement;
  if (name === "aria-disabled") return element.hasAttribute("data-settling");
  return name === "aria-busy" || name === "data-settling";
}

/**
 * @template {Node} Kind
 * @param {Kind[]} siblings
 */
function byKey(siblings) {
  /** @type {Record<string, number>} */
  const seen = {};
  return new Map(
    siblings.map((node) => {
      const kind = `${node.nodeName}#${(node instanceof Element && node.getAttribute("data-key")) || ""}`;
      seen[kind] = (seen[kind] ?? 0) + 1;
      return [`${seen[kind]} ${kind}`, node];
    }),
  );
}

/**
 * @template {Element} Kind
 * @param {Kind} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === true) element.setAttribute(name, "");
    else if (value || value === 0) element.setAttribute(name, String(value));
  }
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children */
function nodes(children) {
  return children.flatMap((child) => (child ? [typeof child === "string" ? text(child) : child] : []));
}

/** @param {string} content */
function text(content) {
  return new Text(content.replaceAll("\r\n", "\n").replace(INVISIBLE, escaped));
}

/** @param {string} character */
function escaped(character) {
  const digits = (character.codePointAt(0) ?? 0).toString(16);
  return digits.length > 4 ? `\\u{${digits}}` : `\\u${digits.padStart(4, "0")}`;
}
