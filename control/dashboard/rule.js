// The dialog that offers the rule which would allow a denied entry.

/** @import { Key, LogEntry, Policy, Suggestion } from "./model.js" */

import { get, path, send } from "./api.js";
import { html, update } from "./dom.js";
import { mayEditPolicies } from "./roles.js";
import { button, errorNote, muted, toast } from "./widgets.js";

/**
 * @param {Key} key
 * @param {LogEntry} entry
 * @param {Element} destination
 */
export async function offerRule(key, entry, destination) {
  const view = document.querySelector("main > *");
  /** @type {Suggestion} */
  const { policy, rule, reason } = await get(path`/v1/log/${entry.id}/rule`);
  // During the request, the user may have left the view and chosen another tenant.
  if (!view?.isConnected) return;
  const dialog = html("dialog", { "aria-labelledby": "rule-title" });
  const errors = html("div");
  const close = button({ autofocus: true }, () => dialog.close(), "Close");
  const denied = html("div", {}, muted(`${entry.sandbox} was denied`), destination);

  /** @param {string} name */
  async function apply(name) {
    try {
      toast(outcome(await send("POST", path`/v1/policies/${name}/rules`, { text: rule })));
      dialog.close();
    } catch (error) {
      update(errors, errorNote(error));
    }
  }

  if (policy && rule) {
    const mayApply = mayEditPolicies(key);
    update(
      dialog,
      html("h2", { id: "rule-title" }, "This rule would allow it"),
      denied,
      html("pre", {}, rule.trim()),
      html("p", {}, "It would hold for every sandbox under the policy ", html("b", {}, policy), "."),
      !mayApply && html("p", { class: "muted" }, "A policy or admin key can add it."),
      errors,
      html("footer", {}, close, mayApply && button({ class: "primary" }, () => apply(policy), `Add to ${policy}`)),
    );
  } else {
    const title = html("h2", { id: "rule-title" }, "No added rule would help");
    update(dialog, title, denied, html("p", { class: "sentence" }, reason), html("footer", {}, close));
  }
  dialog.onclose = () => dialog.remove();
  view.after(dialog);
  dialog.showModal();
}

/** @param {Policy} policy */
function outcome({ name, revision, unconfirmed = [], warnings }) {
  const pending = unconfirmed.length ? ` Not yet confirmed by: ${unconfirmed.join(", ")}.` : "";
  return [`Added to ${name}, as revision ${revision}.${pending}`, ...warnings].join(" ");
}
