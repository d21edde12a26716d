// A sandbox's ports, and links to them. No token is made until somebody asks for a link.

/** @import { Key, Link, Port } from "./model.js" */

import { get, path, send } from "./api.js";
import { html, update } from "./dom.js";
import { moment } from "./format.js";
import { OFTEN_MS, repeat } from "./live.js";
import { mayOperate } from "./roles.js";
import { badge, button, card, empty, errorNote, loading, muted, select, table, toast, toolbar } from "./widgets.js";

const SSH_PORT = 22;
/** @type {[string, string][]} */
const LIFETIMES = [
  ["1h", "Links last an hour"],
  ["1d", "Links last a day"],
  ["7d", "Links last a week"],
];

/**
 * @param {Key} key
 * @param {string} sandbox
 * @param {AbortSignal} lifetime
 */
export function portsCard(key, sandbox, lifetime) {
  const [errors, list, lastLink] = [html("div"), loading(), html("div")];
  const ttl = select("Lifetime of links", LIFETIMES, "1h");

  /**
   * Also shows the link, for a browser that blocks the new tab or the clipboard.
   *
   * @param {number} port
   */
  async function makeLink(port) {
    /** @type {Link} */
    const made = await send("POST", path`/v1/sandboxes/${sandbox}/tokens`, { ports: [port], ttl: ttl.value });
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

  /** @param {Port} port */
  function actions({ port }) {
    if (!mayOperate(key)) return [];
    if (port === SSH_PORT) return [button({}, () => copyLink(port), "Copy command")];
    const openLink = async () => open(await makeLink(port), "_blank", "noopener");
    return [
      button({ "aria-label": `Open port ${port}`, class: "primary" }, openLink, "Open"),
      button({ "aria-label": `Copy link to port ${port}` }, () => copyLink(port), "Copy link"),
    ];
  }

  repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    /** @type {Port[]} */
    const ports = await get(path`/v1/sandboxes/${sandbox}/ports`, signal);
    const rows = ports.map((port) => ({ key: port.port, cells: [describe(port), actions(port)] }));
    /** @type {[string, string][]} */
    const columns = [
      ["Port", ""],
      ["", "action"],
    ];
    update(list, rows.length ? table("Ports", columns, rows) : empty("No ports", "The guest listens on none."));
  });

  const heading = toolbar(html("h2", {}, "Ports"), mayOperate(key) && ttl);
  return card(heading, errors, list, lastLink, mayOperate(key) && otherPortForm(copyLink));
}

/** @param {Port} port */
function describe({ port, url, public: isPublic, listening, domains }) {
  return [
    html("b", {}, `${port} `),
    isPublic ? badge("warn", "public") : badge("plain", "private"),
    !listening && muted(" not listening"),
    html(
      "div",
      { class: "address muted" },
      port === SSH_PORT ? "SSH" : isPublic ? html("a", { href: url, target: "_blank" }, url) : url,
      ...domains.map((domain) => html("div", {}, domain)),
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
