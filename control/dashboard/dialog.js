// Modal dialogs.

/** @import { Child } from "./dom.js" */

import { html, update } from "./dom.js";
import { actionButton, button, errorNote, toast } from "./widgets.js";

/**
 * @typedef {object} Proposal
 * @property {string} title
 * @property {Child[]} content
 * @property {{label: string, run: () => Promise<string>} | null} [action] `run` resolves to the outcome, in words.
 */

/**
 * Shows a proposal once it is ready. The focus starts on Close, so that a second Enter confirms nothing.
 *
 * @param {Promise<Proposal>} pending
 */
export async function propose(pending) {
  const view = document.querySelector("main > *");
  const { title, content, action } = await pending;
  // Meanwhile the user may have left the view and chosen another tenant, or opened another dialog.
  if (!view?.isConnected || document.querySelector("dialog")) return;

  const [dialog, errors] = [html("dialog", { "aria-labelledby": "dialog-title" }), html("div")];
  const confirm = action && actionButton({ class: "primary" }, () => carryOut(action.run), action.label);
  const close = button({ autofocus: true }, () => dialog.close(), "Close");

  /** @param {() => Promise<string>} run */
  async function carryOut(run) {
    try {
      toast(await run());
      dialog.close();
    } catch (error) {
      if (!dialog.open) throw error;
      update(errors, errorNote(error));
    }
  }

  const body = html("div", { class: "content" }, ...content);
  dialog.append(html("h2", { id: "dialog-title" }, title), body, errors, html("footer", {}, close, confirm));
  dialog.onclose = () => {
    dialog.remove();
    // The button that opened the dialog may have left its list.
    if (document.activeElement === document.body) document.querySelector("main")?.focus({ preventScroll: true });
  };
  view.after(dialog);
  dialog.showModal();
}
