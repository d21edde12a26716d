// The live egress log, newest entry first.

/** @import { Context } from "./main.js" */
/** @import { Key, LogEntry } from "./model.js" */

import { follow, withQuery } from "./api.js";
import { html, update } from "./dom.js";
import { clock, count, dayUnlessToday } from "./format.js";
import { OFTEN_MS, repeat } from "./live.js";
import { mayEditPolicies } from "./roles.js";
import { offerRule } from "./rule.js";
import {
  badge,
  button,
  card,
  empty,
  loading,
  muted,
  sandboxLink,
  searchBox,
  select,
  table,
  toolbar,
} from "./widgets.js";

const ENTRIES_KEPT = 200;
/** The shortest time between two redraws, however fast guests fill the log. */
const DRAW_PERIOD_MS = 250;
const TONES = /** @type {const} */ ({ allowed: "good", audited: "warn", denied: "bad" });
/** @type {[string, string][]} */
const VERDICTS = [
  ["", "All verdicts"],
  ["denied", "Denied"],
  ["audited", "Audited"],
  ["allowed", "Allowed"],
];

/** @param {Context} context */
export function egressView({ key, query, signal }) {
  const sandbox = searchBox("Sandbox", "Sandbox", query.get("sandbox"), refilter);
  const host = searchBox("Host", "Host, or *.example.com", query.get("host"), refilter);
  const verdict = select("Verdict", VERDICTS, query.get("verdict") ?? "", refilter);
  const filter = () => ({ sandbox: sandbox.value.trim(), host: host.value.trim(), verdict: verdict.value });
  const record = egressRecord(key, signal, [verdict, sandbox, host], filter);

  function refilter() {
    history.replaceState(null, "", withQuery("#/egress", filter()));
    record.startOver();
  }

  return [toolbar(html("h1", {}, "Egress"), muted(`The latest ${ENTRIES_KEPT} entries that match`)), record.element];
}

/**
 * @param {Key} key
 * @param {AbortSignal} lifetime
 * @param {Node[]} controls
 * @param {() => Record<string, string>} filter
 */
export function egressRecord(key, lifetime, controls, filter) {
  const [status, errors, list] = [html("div", { class: "following" }), html("div"), loading()];
  /** @type {LogEntry[]} */
  let entries = [];
  let [isOpen, isHeld, isDrawDue] = [false, false, false];

  const reconnect = repeat(lifetime, OFTEN_MS, errors, async (signal) => {
    // Send `last` with `after`, so that a reconnect after a long gap fetches no more entries than the page keeps.
    const position = { follow: "true", last: ENTRIES_KEPT, after: entries[0]?.id };
    try {
      for await (const batch of follow(withQuery("/v1/log", { ...filter(), ...position }), signal)) {
        if (signal.aborted) return;
        entries = [...batch.reverse(), ...entries].slice(0, ENTRIES_KEPT);
        isOpen = true;
        update(errors);
        drawSoon();
      }
    } finally {
      isOpen = false;
      drawStatus();
    }
  });

  function drawSoon() {
    if (isDrawDue) return;
    isDrawDue = true;
    setTimeout(() => {
      isDrawDue = false;
      draw();
    }, DRAW_PERIOD_MS);
  }

  function draw() {
    drawStatus();
    if (isHeld) return;
    const none = isOpen && empty("Nothing on record", "Look-ups, connections and requests show here as they happen.");
    update(list, entries.length ? entryTable(key, entries) : none);
  }

  function drawStatus() {
    const state = isHeld ? badge("warn", "held") : isOpen ? badge("good", "live") : badge("plain", "not connected");
    update(status, state, button({ "aria-pressed": String(isHeld) }, toggleHold, "Hold"));
  }

  function toggleHold() {
    isHeld = !isHeld;
    draw();
  }

  return {
    element: card(toolbar(...controls, status), errors, list),
    startOver() {
      [entries, isHeld] = [[], false];
      update(list);
      reconnect();
    },
  };
}

/**
 * @param {Key} key
 * @param {LogEntry[]} entries
 */
function entryTable(key, entries) {
  const offer = mayEditPolicies(key) ? "Allow…" : "Show rule";
  return table(
    "Egress",
    [
      ["Time", "time"],
      ["Verdict", "verdict"],
      ["Sandbox", "sandbox"],
      ["Destination", "destination"],
      ["Why", "why"],
      ["", "action"],
    ],
    entries.map((entry) => ({
      key: entry.id,
      cells: [
        html("time", { datetime: entry.time }, html("div", {}, dayUnlessToday(entry.time)), clock(entry.time)),
        badge(TONES[entry.verdict], entry.verdict),
        sandboxLink(entry.sandbox),
        destination(entry),
        explanation(entry),
        entry.verdict === "denied" && button({}, () => offerRule(key, entry, destination(entry)), offer),
      ],
    })),
  );
}

/** @param {LogEntry} entry */
function destination({ protocol, method, host, port, path, status, count: times }) {
  const authority = port && host?.includes(":") ? `[${host}]` : (host ?? "many hosts");
  return html(
    "div",
    { class: "address" },
    muted(`${protocol} `, method && `${method} `),
    html("b", {}, authority),
    port ? muted(`:${port}`) : null,
    path,
    status ? muted(` → ${status}`) : null,
    times > 1 && muted(` ×${count(times)}`),
  );
}

/** @param {LogEntry} entry */
function explanation({ reason, rule, secrets = [], plugin }) {
  const notes = [rule !== "default" && rule, secrets.length > 0 && `given ${secrets.join(", ")}`];
  return [
    reason && html("div", {}, reason),
    muted([...notes, plugin && `called by ${plugin}`].filter(Boolean).join(" · ")),
  ];
}
