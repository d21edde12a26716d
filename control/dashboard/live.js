// Keeps a part of the page up to date, for as long as it is shown.

import { Refusal, Unreachable } from "./api.js";
import { update } from "./dom.js";
import { errorNote } from "./widgets.js";

export const OFTEN_MS = 2000;
export const SELDOM_MS = 5000;
export const RARELY_MS = 15_000;

/**
 * Runs `work` now, and again `period` after each run. A hidden tab pauses, and so holds none of the few connections
 * that a browser allows to one host.
 *
 * @param {AbortSignal} lifetime
 * @param {number} period In milliseconds.
 * @param {Element} errors Shows why `work` last failed.
 * @param {(signal: AbortSignal) => Promise<void>} work
 * @returns {() => Promise<void>} Abandons the current run, and starts another.
 */
export function repeat(lifetime, period, errors, work) {
  let current = new AbortController();
  let timer = 0;

  function stop() {
    current.abort();
    clearTimeout(timer);
  }

  async function run() {
    stop();
    if (lifetime.aborted) return;
    const { signal } = (current = new AbortController());
    try {
      await work(signal);
      update(errors);
    } catch (error) {
      if (signal.aborted) return;
      // An outage is not shown here, because the banner shows it once for the whole page.
      if (!(error instanceof Unreachable)) update(errors, errorNote(error));
      if (error instanceof Refusal && [400, 403].includes(error.status)) return;
    }
    if (!signal.aborted && !document.hidden) timer = setTimeout(run, period);
  }

  lifetime.addEventListener("abort", stop);
  document.addEventListener("visibilitychange", () => (document.hidden ? stop() : run()), { signal: lifetime });
  // Defer the first run, so that `work` may use what this function returns.
  queueMicrotask(run);
  return run;
}
