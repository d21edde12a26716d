// The search of the egress log. The URL holds the whole search, so that it can be passed on.

/** @import { Context } from "./main.js" */
/** @import { Secret } from "./model.js" */

import { withQuery } from "./address.js";
import { get } from "./api.js";
import { html, update } from "./dom.js";
import { egressLog } from "./egress-log.js";
import { moment, shortId } from "./format.js";
import { RARELY_MS, repeat } from "./live.js";
import { periodChooser } from "./period.js";
import { button, empty, searchBox, select, toolbar } from "./widgets.js";

/** @type {[string, string][]} */
const VERDICTS = [
  ["", "All verdicts"],
  ["denied", "Denied"],
  ["asked", "Asked"],
  ["audited", "Audited"],
  ["allowed", "Allowed"],
];
/** The API's `host` takes these. It also finds the names that resolved to an address. */
const PATTERN_OR_ADDRESS = /^\*|^\d+(\.\d+){3}$|^[\da-f:]*::[\da-f:]*$|^[\da-f]+(:[\da-f]+){7}$/;

/** @typedef {Record<"verdict" | "sandbox" | "sandbox_id" | "host" | "secret" | "since" | "until", string>} Filter */

/** @param {Context} context */
export function egressView({ key, query, signal: lifetime }) {
  const verdict = select("Verdict", VERDICTS, query.get("verdict") ?? "", refilter);
  const sandbox = searchBox("Sandbox", "Sandbox", query.get("sandbox"), refilter);
  const host = searchBox("Host", "Host, or *.example.com", query.get("host"), refilter);
  const secret = searchBox("Secret", "Secret", query.get("secret"), refilter);
  const suggestions = html("datalist", { id: "secrets" });
  secret.setAttribute("list", suggestions.id);
  const period = periodChooser(query, refilter);
  let sandboxId = query.get("sandbox_id") ?? "";
  const onlyOne = button({ title: "Show all sandboxes" }, showAllSandboxes, `Only sandbox ${shortId(sandboxId)} ✕`);
  [onlyOne.hidden, sandbox.hidden] = [!sandboxId, Boolean(sandboxId)];
  /** @type {string[] | null} */
  let secretNames = null;

  /** @returns {Filter} */
  const filter = () => ({
    verdict: verdict.value,
    sandbox: sandboxId ? "" : sandbox.value.trim().toLowerCase(),
    sandbox_id: sandboxId,
    host: host.value.trim().toLowerCase(),
    secret: secret.value.trim().toLowerCase(),
    ...period.chosen(),
  });

  const log = egressLog(key, lifetime, {
    controls: [verdict, onlyOne, sandbox, host, secret, suggestions, ...period.controls],
    parameters: () => parametersOf(filter()),
    whyEmpty: () => whyEmpty(filter(), secretNames),
    before: Number(query.get("before")),
    onTurn: (before) => history.replaceState(null, "", withQuery("#/egress", { ...filter(), before })),
  });

  repeat(lifetime, RARELY_MS, html("div"), async (signal) => {
    /** @type {Secret[]} */
    const secrets = await get("/v1/secrets", signal);
    secretNames = secrets.map(({ name }) => name);
    update(suggestions, ...secretNames.map((value) => html("option", { value })));
    log.redraw();
  });

  function refilter() {
    log.startOver();
  }

  function showAllSandboxes() {
    [sandboxId, onlyOne.hidden, sandbox.hidden] = ["", true, false];
    sandbox.focus();
    refilter();
  }

  return [toolbar(html("h1", {}, "Egress")), log.element];
}

/** @param {Filter} filter */
function parametersOf({ sandbox, host, ...rest }) {
  return { ...rest, sandbox_contains: sandbox, [PATTERN_OR_ADDRESS.test(host) ? "host" : "host_contains"]: host };
}

/**
 * @param {Filter} filter
 * @param {string[] | null} secretNames
 */
function whyEmpty(filter, secretNames) {
  const { verdict, sandbox, sandbox_id: id, host, secret, since, until } = filter;
  const conditions = [
    verdict && `the verdict ${verdict}`,
    sandbox && `a sandbox whose name contains “${sandbox}”`,
    id && `the sandbox ${shortId(id)}`,
    host && `a host that ${PATTERN_OR_ADDRESS.test(host) ? "matches" : "contains"} “${host}”`,
    secret && `the secret “${secret}”`,
    since && (since.includes("T") ? `a time from ${moment(since)}` : `a time in the last ${since}`),
    until && `a time up to ${moment(until)}`,
  ].filter(Boolean);
  if (!conditions.length) return null;

  const similar = secretNames?.filter((name) => name.includes(secret)) ?? [];
  const isUnknown = secret && secretNames && !secretNames.includes(secret);
  return empty(
    "No entry matches",
    `No entry has ${new Intl.ListFormat("en").format(conditions)}.`,
    isUnknown && ` No secret has that name now. Give a whole name${similar.length ? `, such as ${similar[0]}` : ""}.`,
    /\/|^[^:]+:\d+$/.test(host) && " Give the host without a scheme, a port or a path.",
    host.lastIndexOf("*") > 0 && " A * can only begin a host.",
    since.includes("T") && until && until < since && " The period ends before it begins.",
  );
}
