// Ignores a click that cannot have been meant for the button that it hits.

import { health } from "./health.js";
import { toast } from "./widgets.js";

/** About as long as a person needs to notice a change and hold back a click. */
const SETTLING_MS = 500;

/** @type {WeakMap<Element, {meaning: string, x: number, y: number, timer: number}>} */
const lastSeen = new WeakMap();

export function guardClicks() {
  addEventListener("click", screen, { capture: true });
  addEventListener("keydown", ignoreHeldEnter, { capture: true });
  new MutationObserver(() => survey(true)).observe(document.body, {
    subtree: true,
    childList: true,
    characterData: true,
  });
  // These move buttons too, but by the user's own hand.
  for (const type of ["scroll", "resize"]) addEventListener(type, () => survey(false), { capture: true });
}

/** @param {MouseEvent} event */
function screen(event) {
  const target = event.target instanceof Element && event.target.closest("a, button");
  if (!target) return;
  // The first click of a double click may have changed the button, or put another in its place.
  const isRepeated = event.detail > 1 && !target.hasAttribute("data-repeatable");
  const objection = objectionTo(target);
  if (!isRepeated && !objection) return;
  event.preventDefault();
  event.stopPropagation();
  if (!isRepeated) toast(objection);
}

/** @param {Element} target */
function objectionTo(target) {
  if (!target.hasAttribute("data-action")) return null;
  // A hung control would carry the action out much later.
  if (health.isOffline) return "Nothing was done, because Porthole does not answer.";
  if (target.hasAttribute("data-settling")) return "Nothing was done, because that button had just moved or changed.";
  return null;
}

/** @param {KeyboardEvent} event */
function ignoreHeldEnter(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault();
}

/**
 * Notes the place and the meaning of each action button.
 *
 * @param {boolean} isByPage Whether to disable, for a moment, the buttons that are new, moved or changed.
 */
function survey(isByPage) {
  const buttons = [...document.querySelectorAll("[data-action]")];
  const boxes = buttons.map((button) => button.getBoundingClientRect());
  buttons.forEach((button, index) => {
    const [{ x, y }, before] = [boxes[index], lastSeen.get(button)];
    const meaning = `${button.ariaLabel} ${button.textContent}`;
    const isSame = before?.meaning === meaning && Math.hypot(x - before.x, y - before.y) < 2;
    const timer = isByPage && !isSame ? settle(button, before?.timer) : (before?.timer ?? 0);
    lastSeen.set(button, { meaning, x, y, timer });
  });
}

/**
 * @param {Element} button
 * @param {number | undefined} earlierTimer
 */
function settle(button, earlierTimer) {
  clearTimeout(earlierTimer);
  button.toggleAttribute("data-settling", true);
  button.ariaDisabled = "true";
  return setTimeout(() => {
    button.removeAttribute("data-settling");
    button.ariaDisabled = null;
  }, SETTLING_MS);
}
