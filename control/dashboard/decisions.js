// The buttons that allow or reject a held request.

/** @import { Proposal } from "./dialog.js" */
/** @import { Approval, Key, Suggestion } from "./model.js" */

import { path, withQuery } from "./address.js";
import { get, send } from "./api.js";
import { destination } from "./destination.js";
import { propose } from "./dialog.js";
import { html } from "./dom.js";
import { capitalised } from "./format.js";
import { isOperator, mayEditPolicies } from "./roles.js";
import { ruleProposal } from "./rule.js";
import { actionButton, button, muted, select } from "./widgets.js";

/** @type {[period: string, text: string][]} */
const PERIODS = [
  ["15m", "15 minutes"],
  ["1h", "an hour"],
  ["8h", "8 hours"],
];

/**
 * Returns a function that draws the buttons for one request. The choices start anew for each request.
 *
 * @param {Key} key
 * @param {(approval: Approval, outcome: string) => Promise<void>} onDecided
 * @param {() => void} redraw
 */
export function decisions(key, onDecided, redraw) {
  let [period, isWholeHost] = [PERIODS[0][0], false];
  /** @type {{route: string, mayAdd: boolean}} The latest answer to whether a rule would help. */
  const rule = { route: "", mayAdd: false };

  /**
   * @param {Approval} approval
   * @param {"approve" | "reject"} verb
   * @param {object | undefined} terms
   */
  async function decide(approval, verb, terms) {
    /** @type {{summary: string, unconfirmed?: string[]}} */
    const { summary, unconfirmed = [] } = await send("POST", path`/v1/approvals/${approval.id}/${verb}`, terms);
    const pending = unconfirmed.length ? `. Not yet confirmed by: ${unconfirmed.join(", ")}` : "";
    const outcome = capitalised(summary) + pending;
    await onDecided(approval, outcome);
    return outcome;
  }

  /**
   * Asks once for each scope. No allow rule helps where an `[[ask]]` or the ceiling would still hold the request.
   *
   * @param {Approval} approval
   */
  async function checkRule({ id }) {
    const route = withQuery(path`/v1/approvals/${id}/rule`, { whole_host: isWholeHost });
    if (route === rule.route) return;
    rule.route = route;
    /** @type {Suggestion | null} */
    const suggestion = await get(route).catch(() => null);
    if (route !== rule.route) return;
    // After a failure, the dialog shows the error.
    rule.mayAdd = !suggestion || Boolean(suggestion.rule && !suggestion.obstacle);
    redraw();
  }

  /**
   * @param {Approval} approval
   * @returns {Promise<Proposal>}
   */
  async function suggest(approval) {
    const terms = { add_rule: true, whole_host: isWholeHost };
    const subject = html("div", {}, muted(`${approval.sandbox} asks for`), destination(approval));
    return ruleProposal(key, await get(rule.route), subject, () => decide(approval, "approve", terms));
  }

  /** @param {Approval} approval */
  function lasting(approval) {
    isWholeHost &&= approval.may_allow_host;
    checkRule(approval);
    const length = PERIODS.find(([value]) => value === period)?.[1];
    const grant = () => decide(approval, "approve", { for: period, whole_host: isWholeHost });
    /** @type {[string, string][]} */
    const scopes = [
      ["", approval.method ? "Requests like this" : "Connections like this"],
      ["host", "Anything to this host and port"],
    ];
    const scope = select("Scope", scopes, isWholeHost ? "host" : "", (chosen) => {
      isWholeHost = Boolean(chosen);
      redraw();
    });
    const duration = select("Duration", PERIODS, period, (chosen) => {
      period = chosen;
      redraw();
    });
    return html(
      "div",
      {},
      approval.may_allow_host && scope,
      duration,
      actionButton({}, grant, `Allow for ${length}`),
      rule.mayAdd && button({}, () => propose(suggest(approval)), "Add rule…"),
    );
  }

  /** @param {Approval} approval */
  function controls(approval) {
    if (!mayEditPolicies(key)) return [muted("A policy or admin key can decide.")];
    const refuse = () => decide(approval, "reject", undefined);
    const reject = actionButton({ "data-key": "reject" }, refuse, "Reject");
    if (approval.by_ceiling && !isOperator(key)) {
      const obstacle = "The ceiling asks, so only an admin key that is not confined to a tenant can allow this.";
      return [html("div", {}, reject, muted(obstacle))];
    }
    const allow = () => decide(approval, "approve", {});
    const once = approval.waiting > 0 && actionButton({ class: "primary", "data-key": "once" }, allow, "Allow once");
    return [html("div", {}, reject, once), lasting(approval)];
  }

  return controls;
}
