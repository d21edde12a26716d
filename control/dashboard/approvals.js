// The requests that wait for a person. One request is open at a time, and only the user opens the next, so a
// decision can never fall on a request that has taken another's place.

/** @import { Context } from "./main.js" */
/** @import { Approval } from "./model.js" */

import { withQuery } from "./address.js";
import { get } from "./api.js";
import { decisions } from "./decisions.js";
import { destination } from "./destination.js";
import { html, update } from "./dom.js";
import { count } from "./format.js";
import { grantsCard } from "./grants.js";
import { heldRequest } from "./held-request.js";
import { OFTEN_MS, repeat } from "./live.js";
import { steadyRows } from "./steady.js";
import { age, button, card, code, empty, loading, muted, toolbar } from "./widgets.js";

/** Emits `changed` after a decision, so that the navigation need not wait for its next poll. */
const queue = new EventTarget();

/**
 * The number of waiting requests, for the navigation.
 *
 * @param {AbortSignal} lifetime
 */
export function approvalCount(lifetime) {
  const element = html("span", { class: "badge cool count" });
  const refresh = repeat(lifetime, OFTEN_MS, html("div"), async (signal) => {
    /** @type {Approval[]} */
    const { length } = await get("/v1/approvals", signal);
    update(element, length > 0 && count(length));
  });
  queue.addEventListener("changed", refresh, { signal: lifetime });
  return element;
}

/** @param {Context} context */
export function approvalsView({ key, query, signal: lifetime }) {
  const list = html("div", { class: "card choices", role: "group", "aria-label": "Waiting requests" });
  const [errors, detail, grants] = [html("div"), loading(), grantsCard(key, lifetime)];
  /** @type {ReturnType<typeof steadyRows<Approval>>} */
  const rows = steadyRows(list);
  /** @type {Approval[]} */
  let waiting = [];
  let openId = query.get("id");
  /** @type {{id: string, controls: ReturnType<typeof decisions>} | null} */
  let shown = null;
  /** @type {{id: string, text: string} | null} */
  let outcome = null;

  const refresh = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    waiting = await get("/v1/approvals", signal);
    if (!openId && waiting.length) open(waiting[0]);
    else draw();
  });

  /** @param {Approval} approval */
  function open({ id }) {
    openId = String(id);
    history.replaceState(null, "", withQuery("#/approvals", { id }));
    draw();
  }

  function draw() {
    update(list, ...rows.arrange(waiting).map(choice));
    const approval = waiting.find(({ id }) => String(id) === openId);
    if (!approval || !openId) return update(detail, nothingOpen());
    if (shown?.id !== openId) shown = { id: openId, controls: decisions(key, onDecided, draw) };
    const content = [...heldRequest(key, approval), html("footer", {}, ...shown.controls(approval))];
    update(detail, html("section", { class: "card", "aria-label": "Request", "data-key": openId }, ...content));
  }

  /** @param {Approval & {isGone?: boolean}} approval */
  function choice(approval) {
    const { id, sandbox, isGone, created_at: askedAt } = approval;
    return button(
      { "data-key": id, class: isGone && "gone", "aria-current": String(id) === openId && "true" },
      () => open(approval),
      html("span", {}, `${sandbox} `, muted(age(askedAt))),
      destination(approval),
    );
  }

  function nothingOpen() {
    if (!openId) {
      return card(empty("Nothing waits", "A policy holds a request for a person with ", code("[[ask]]"), "."));
    }
    const [title, text] =
      outcome?.id === openId
        ? ["Decided", outcome.text]
        : ["This request no longer waits", "It was decided, it expired, or its client left."];
    const next = waiting.length > 0 && button({}, () => open(waiting[0]), "Open the next request");
    return card(empty(title, text), next && html("div", { class: "next" }, next));
  }

  /**
   * @param {Approval} approval
   * @param {string} text
   */
  async function onDecided({ id }, text) {
    outcome = { id: String(id), text };
    queue.dispatchEvent(new Event("changed"));
    await Promise.all([refresh(), grants.refresh()]);
  }

  const body = html("div", { class: "list-and-item approvals" }, list, detail);
  return [toolbar(html("h1", {}, "Approvals")), errors, body, grants.element];
}
