// Shows what a held request would send. The guest wrote all of it, so nothing is parsed or prettified.

/** @import { Approval, HeldContent, Key } from "./model.js" */

import { path } from "./address.js";
import { getBlob } from "./api.js";
import { destination } from "./destination.js";
import { html, verbatim } from "./dom.js";
import { count, counted, until } from "./format.js";
import { mayEditPolicies } from "./roles.js";
import { button, egressLink, facts, muted, policyLink, sandboxLink, toolbar } from "./widgets.js";

/** The browser reads a download from its URL some time after the click. */
const DOWNLOAD_URL_MS = 60_000;

/**
 * @param {Key} key
 * @param {Approval} approval
 */
export function heldRequest(key, approval) {
  const { sandbox, sandbox_id: sandboxId, policy, reason, secrets = [], waiting, request, method } = approval;
  const source = approval.by_ceiling ? muted("The ceiling asks") : policy && policyLink(policy);
  const unseen = method ? "This key may not read the headers and the body." : "A connection's bytes are not read.";
  const title = method ? "Held request" : "Held connection";
  const details = facts([
    ["Sandbox", [sandboxLink(sandbox, sandboxId), " ", egressLink(sandboxId)]],
    ["To", [destination(approval)]],
    ["Why", [html("div", {}, reason), source]],
    ["Secrets", secrets.length ? [html("b", {}, secrets.join(", ")), " will be added"] : []],
    ["Clients", waiting === 1 ? [] : [clientsNote(waiting)]],
  ]);
  return [
    toolbar(html("h2", {}, title), muted(`expires ${until(approval.expires_at)}`)),
    html("dl", {}, ...details),
    html("div", { class: "held" }, ...(request ? content(key, approval, request) : [muted(unseen)])),
  ];
}

/** @param {number} waiting */
function clientsNote(waiting) {
  if (!waiting) return "The client has left.";
  return `${count(waiting)} identical requests wait. Allowing once sends one, and refuses the others.`;
}

/**
 * @param {Key} key
 * @param {Approval} approval
 * @param {HeldContent} request
 */
function content(key, approval, request) {
  const { query, headers, body, body_bytes: size, is_body_whole: isWhole } = request;
  const target = `${approval.method} ${request.path}${query === null ? "" : `?${query}`}`;
  const head = [target, ...headers.map(([name, value]) => `${name}: ${value}`)].join("\n");
  // The number of lines gives away text that blank lines push out of sight.
  const extent = `Body: ${counted(size, "byte")}${isWhole ? `, ${counted(body.split("\n").length, "line")}` : ""}`;
  const save = mayEditPolicies(key) && button({}, () => download(approval), "Download body");
  return [
    html("pre", { "aria-label": "Request line and headers", role: "group" }, ...verbatim(head)),
    size ? toolbar(muted(extent), save) : muted("No body"),
    !isWhole && html("p", { class: "note warn" }, "Only the start of the body is shown. All of it will be sent."),
    size > 0 && html("pre", { class: "body", "aria-label": "Body", role: "group", tabindex: 0 }, ...verbatim(body)),
  ];
}

/** @param {Approval} approval */
async function download({ id }) {
  const href = URL.createObjectURL(await getBlob(path`/v1/approvals/${id}/body`));
  html("a", { href, download: `request-${id}.bin` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_MS);
}
