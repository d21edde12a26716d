// Keeps the rows of a live list in place while the user aims at the list.

/** A mouse that has rested this long, and not on a link or a button, is not aiming. */
const RESTING_MS = 2000;

let mouse = { isInUse: false, movedAt: 0 };

for (const type of /** @type {const} */ (["pointermove", "pointerdown"])) {
  addEventListener(type, ({ pointerType }) => {
    // After a touch, `:hover` stays on the touched element.
    mouse = { isInUse: pointerType !== "touch", movedAt: performance.now() };
  });
}

/** @param {Element} list */
export function isAimedAt(list) {
  if (list.querySelector(":is(a, button):focus-visible")) return true;
  if (!mouse.isInUse || !list.matches(":hover")) return false;
  return performance.now() - mouse.movedAt < RESTING_MS || Boolean(list.querySelector(":is(a, button):hover"));
}

/**
 * @template {{id: string | number}} Item
 * @param {Element} list
 */
export function steadyRows(list) {
  /** @type {Item[]} */
  let pinned = [];
  return {
    /**
     * While the user aims at the list, an item that has left keeps its place, and new items go last.
     *
     * @param {Item[]} items
     * @returns {(Item & {isGone?: boolean})[]}
     */
    arrange(items) {
      if (!pinned.length || !isAimedAt(list)) return (pinned = items);
      const fresh = new Map(items.map((item) => [item.id, item]));
      const kept = pinned.map((item) => fresh.get(item.id) ?? { ...item, isGone: true });
      pinned.forEach(({ id }) => fresh.delete(id));
      return [...kept, ...fresh.values()];
    },
    /** For when the user has asked for other rows. */
    release() {
      pinned = [];
    },
  };
}
