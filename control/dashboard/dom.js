// Makes and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/** Invisible and bidirectional characters, which could hide or reorder the surrounding text. */
const DECEPTIVE = /(?![\t\n\r])[\p{Control}\p{Bidi_Control}]/gu;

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
 * Patches the children of `parent` to match `children`. Only differences change, so focus and selection survive a
 * refresh. Elements are matched by `data-key`, or else by position. The only handler copied is `onclick`.
 *
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, ...children) {
  const wanted = byKey(nodes(children));
  const present = byKey([...parent.childNodes]);
  for (const [key, node] of present) {
    if (!wanted.has(key)) node.remove();
  }
  let next = parent.firstChild;
  for (const [key, model] of wanted) {
    const kept = present.get(key);
    if (kept && kept !== model) imitate(kept, model);
    if (kept === next) next = kept.nextSibling;
    else parent.insertBefore(kept ?? model, next);
  }
}

/**
 * @param {Node} node
 * @param {Node} model
 */
function imitate(node, model) {
  if (node.nodeValue !== model.nodeValue) node.nodeValue = model.nodeValue;
  if (node instanceof HTMLElement && model instanceof HTMLElement) node.onclick = model.onclick;
  if (!(node instanceof Element && model instanceof Element)) return;
  for (const name of node.getAttributeNames()) {
    // Keep a button's busy state, which only the button's own click handler may clear.
    if (!model.hasAttribute(name) && name !== "aria-busy") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, ...model.childNodes);
}

/**
 * @template {Node} Kind
 * @param {Kind[]} siblings
 */
function byKey(siblings) {
  return new Map(
    siblings.map((node, position) => {
      const key = node instanceof Element && node.getAttribute("data-key");
      return [key ? `${node.nodeName}#${key}` : `${node.nodeName}@${position}`, node];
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
  return new Text(content.replace(DECEPTIVE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`));
}
