// One page of the egress log, newest entry first. The first page is live.

/** @import { Child } from "./dom.js" */
/** @import { Key, LogEntry } from "./model.js" */

import { withQuery } from "./address.js";
import { follow } from "./api.js";
import { html, update } from "./dom.js";
import { entryTable } from "./egress-table.js";
import { OFTEN_MS, repeat } from "./live.js";
import { isAimedAt } from "./steady.js";
import { badge, button, card, empty, loading, pageButton, toolbar } from "./widgets.js";

const PAGE_SIZE = 200;
/** One entry more than a page shows whether there is an older page. */
const ENTRIES_KEPT = PAGE_SIZE + 1;
/** The shortest time between two redraws, however fast guests fill the log. */
const DRAW_PERIOD_MS = 250;

/**
 * @typedef {object} Search
 * @property {Node[]} controls
 * @property {() => Record<string, string>} parameters For the API.
 * @property {() => Child} [whyEmpty]
 * @property {number} [before] Start with the page of the entries before this id.
 * @property {(before: number | undefined) => void} [onTurn]
 */

/**
 * @param {Key} key
 * @param {AbortSignal} lifetime
 * @param {Search} search
 */
export function egressLog(key, lifetime, search) {
  const [status, pager] = ["following", "pager"].map((name) => html("div", { class: name }));
  const [errors, list] = [html("div"), loading()];
  /** @type {number[]} The `before` of each page from the second to this one. */
  let trail = search.before ? [search.before] : [];
  /** @type {LogEntry[]} */
  let entries = [];
  let [isOpen, isComplete, isHeld, isDrawDue, hasRows] = [false, false, false, false, false];

  const reconnect = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    if (isComplete) return;
    const before = trail.at(-1);
    // Send `last` with `after`, so that a reconnect after a long gap fetches no more entries than the page keeps.
    const position = { follow: !before, last: ENTRIES_KEPT, after: entries[0]?.id, before };
    try {
      for await (const batch of follow(withQuery("/v1/log", { ...search.parameters(), ...position }), signal)) {
        if (signal.aborted) return;
        entries = [...batch.reverse(), ...entries].slice(0, ENTRIES_KEPT);
        isOpen = !before;
        update(errors);
        drawSoon();
      }
      isComplete = Boolean(before) && !signal.aborted;
      drawSoon();
    } finally {
      isOpen = false;
      drawStatus();
    }
  });

  function drawSoon() {
    if (isDrawDue || lifetime.aborted) return;
    isDrawDue = true;
    setTimeout(() => {
      isDrawDue = false;
      draw();
    }, DRAW_PERIOD_MS);
  }

  /** New entries push every row down, so they wait while the user aims at a row. */
  const isHeldForAim = () => hasRows && !trail.length && isAimedAt(list);

  function draw() {
    drawStatus();
    if (isHeld) return;
    if (isHeldForAim()) return drawSoon();
    const page = entries.slice(0, PAGE_SIZE);
    hasRows = page.length > 0;
    update(list, hasRows ? entryTable(key, page) : (isOpen || isComplete) && nothingFound());
    const older = entries.length > PAGE_SIZE ? [...trail, page[PAGE_SIZE - 1].id] : null;
    if (!older && !trail.length) return update(pager);
    update(pager, turnButton("Newer", trail.length ? trail.slice(0, -1) : null), turnButton("Older", older));
  }

  function nothingFound() {
    if (trail.length) return empty("No older entries", "The log keeps none before this point.");
    const advice = "Look-ups, connections and requests show here as they happen.";
    return search.whyEmpty?.() || empty("Nothing on record", advice);
  }

  function drawStatus() {
    if (trail.length) {
      const toLatest = button({}, () => turnTo([]), "Latest");
      return update(status, badge("plain", "older entries"), toLatest);
    }
    const flow = isOpen ? badge("good", "live") : badge("plain", "not connected");
    const hold = button({ "aria-pressed": String(isHeld) }, toggleHold, "Hold");
    update(status, isHeld || isHeldForAim() ? badge("warn", "held") : flow, hold);
  }

  function toggleHold() {
    isHeld = !isHeld;
    draw();
  }

  /**
   * @param {string} label
   * @param {number[] | null} newTrail
   */
  function turnButton(label, newTrail) {
    /** @param {number[]} to */
    function turn(to) {
      // A second click, before the page has come, would be for the page that has gone.
      if (to === trail) return;
      turnTo(to);
      status.scrollIntoView({ block: "nearest" });
    }
    return pageButton(label, newTrail && (() => turn(newTrail)));
  }

  /** @param {number[]} newTrail */
  function turnTo(newTrail) {
    [trail, entries, isOpen, isComplete, isHeld, hasRows] = [newTrail, [], false, false, false, false];
    search.onTurn?.(trail.at(-1));
    update(list);
    reconnect();
  }

  return {
    element: card(toolbar(...search.controls, status), errors, list, pager),
    redraw: drawSoon,
    startOver() {
      update(pager);
      turnTo([]);
    },
  };
}
