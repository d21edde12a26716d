// A sandbox's ports, and links to them. No token is made until somebody asks for a link.

/** @import { Key, Link, Port, Sandbox } from "./model.js" */

import { path } from "./address.js";
import { get, send } from "./api.js";
import { html, update } from "./dom.js";
import { moment } from "./format.js";
import { obstacleToVisits } from "./lifecycle.js";
import { OFTEN_MS, repeat } from "./live.js";
import { mayOperate } from "./roles.js";
import {
  actionButton,
  badge,
  card,
  empty,
  errorNote,
  loading,
  muted,
  select,
  table,
  toast,
  toolbar,
} from "./widgets.js";

const SSH_PORT = 22;
/** @type {[string, string][]} */
const LIFETIMES = [
  ["1h", "Links last an hour"],
  ["1d", "Links last a day"],
  ["7d", "Links last a week"],
];

/**
 * @param {Key} key
 * @param {Sandbox} sandbox
 * @param {AbortSignal} lifetime
 */
export function portsCard(key, sandbox, lifetime) {
  const [errors, list, lastLink] = [html("div"), loading(), html("div")];
  const ttl = select("Lifetime of links", LIFETIMES, "1h");
  const [obstacles, otherPort] = [html("div"), otherPortForm(copyLink)];
  /** @type {Port[] | null} */
  let ports = null;

  /**
   * Also shows the link, for a browser that blocks the new tab or the clipboard.
   *
   * @param {number} port
   */
  async function makeLink(port) {
    const terms = { ports: [port], ttl: ttl.value };
    /** @type {Link} */
    const made = await send("POST", path`/v1/sandboxes/${sandbox.name}/tokens`, terms);
    const link = made.ssh ?? made.http_link ?? made.link;
    const field = html("input", { readonly: true, value: link });
    field.onfocus = () => field.select();
    const caption = muted(`Whoever has this reaches port ${port} until ${moment(made.expires_at)}`);
    lastLink.replaceChildren(html("label", { class: "made-link" }, caption, field));
    return link;
  }

  /** @param {number} port */
  async function copyLink(port) {
    const link = await makeLink(port);
    try {
      await navigator.clipboard.writeText(link);
      toast("Copied");
    } catch {
      lastLink.querySelector("input")?.focus();
      toast("The browser keeps the clipboard closed. The link is selected for you to copy.");
    }
  }

  const mayLink = () => mayOperate(key) && !sandbox.quarantined;

  /** @param {Port} port */
  function row(port) {
    const number = port.port;
    // A guest that starts afresh may listen on ports that it does not list now.
    const isServed = port.listening || ["stopped", "failed"].includes(sandbox.state);
    const opens = isServed && !obstacleToVisits(sandbox);
    const openLink = async () => open(await makeLink(number), "_blank", "noopener");
    const copy = () => copyLink(number);
    const actions =
      number === SSH_PORT
        ? [actionButton({}, copy, "Copy command")]
        : [
            opens && actionButton({ "aria-label": `Open port ${number}`, class: "primary" }, openLink, "Open"),
            actionButton({ "aria-label": `Copy link to port ${number}`, "data-key": "copy" }, copy, "Copy link"),
          ];
    return { key: number, cells: [describe(port, opens), mayLink() && actions] };
  }

  function draw() {
    const obstacle = obstacleToVisits(sandbox);
    update(obstacles, obstacle && html("p", { class: "note warn" }, obstacle));
    ttl.hidden = otherPort.hidden = lastLink.hidden = !mayLink();
    if (!ports) return;
    /** @type {[string, string][]} */
    const columns = [
      ["Port", "full"],
      ["", "action"],
    ];
    const rows = ports.map(row);
    update(list, rows.length ? table("Ports", columns, rows) : empty("No ports", "The guest listens on none."));
  }

  repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    ports = await get(path`/v1/sandboxes/${sandbox.name}/ports`, signal);
    draw();
  });

  const heading = toolbar(html("h2", {}, "Ports"), mayOperate(key) && ttl);
  return {
    element: card(heading, errors, obstacles, list, lastLink, mayOperate(key) && otherPort),
    /** @param {Sandbox} latest */
    show(latest) {
      sandbox = latest;
      draw();
    },
  };
}

/**
 * @param {Port} port
 * @param {boolean} opens
 */
function describe({ port, url, public: isPublic, listening, domains, public_paths, shared_with }, opens) {
  return [
    html("b", {}, `${port} `),
    isPublic ? badge("warn", "public") : badge("plain", "private"),
    !listening && muted(" not listening"),
    html(
      "div",
      { class: "address muted" },
      port === SSH_PORT ? "SSH" : isPublic && opens ? html("a", { href: url, target: "_blank" }, url) : url,
      ...domains.map((domain) => html("div", {}, domain)),
      public_paths.length > 0 && html("div", {}, `Public paths: ${public_paths.join(", ")}`),
      shared_with.length > 0 && html("div", {}, `Shared with ${shared_with.join(", ")}`),
    ),
  ];
}

/**
 * A form for a link to any port: a stopped guest lists no ports, but opening a link starts the guest.
 *
 * @param {(port: number) => Promise<void>} copyLink
 */
function otherPortForm(copyLink) {
  const bounds = { type: "number", min: 1, max: 65535, required: true };
  const port = html("input", { ...bounds, placeholder: "Another port", "aria-label": "Another port" });
  const form = html("form", { class: "other-port" }, port, html("button", {}, "Copy link"));
  form.onsubmit = (event) => {
    event.preventDefault();
    copyLink(port.valueAsNumber).catch((error) => toast(errorNote(error)));
  };
  return form;
}
