// What the dashboard's scenarios share: API keys, a sandbox with a policy, a browser, and ways to use the page.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { after, test } from "node:test";
import { promisify } from "node:util";

import { Sandbox, eventually, openBrowser } from "./harness.js";

const API = "http://127.0.0.1:7070/v1/";
/** The test browser resolves only host names, not IP addresses. */
export const DASHBOARD = "http://dashboard.localhost:7070/";
export const MARKUP = "<img src=x onerror=alert(1)>";
export const SECRET = "sk-never-shown";
const RULES = `# ${MARKUP}

[[allow]]
hosts = ["api.example.test"]
paths = ["/respond"]
`;

export const keys = {
  admin: await makeKey("operator", "admin"),
  policy: await makeKey("security", "policy"),
  sandboxes: await makeKey("platform", "sandboxes"),
  readOnly: await makeKey("viewer", "read-only"),
  confined: await makeKey("customer", "sandboxes", "--for-tenant", "acme"),
};

await applyPolicy("agent", RULES);
await call("PUT", "secrets/example", { value: SECRET });
export const app = await Sandbox.app("app");
await call("PATCH", "sandboxes/app", { policy: "agent", labels: { [MARKUP.replaceAll("=", " ")]: MARKUP } });

const browser = (await openBrowser({ after })).context();

/** A test with a tab of its own. A script error or a breach of the Content-Security-Policy fails the test. */
export function scenario(name, run) {
  test(name, async (t) => {
    const page = await browser.newPage();
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
    try {
      await run(page, t);
      assert.deepEqual(faults, []);
    } finally {
      await page.close();
    }
  });
}

export async function porthole(...args) {
  return JSON.parse((await promisify(execFile)(process.env.PORTHOLE, [...args, "--json"])).stdout);
}

export async function makeKey(name, role, ...flags) {
  return (await porthole("key", "create", name, "--role", role, ...flags)).key;
}

export async function call(method, route, body, key = keys.admin) {
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json", Connection: "close" };
  const response = await fetch(API + route, { method, headers, body: JSON.stringify(body) });
  const text = await response.text();
  assert.ok(response.ok, text);
  return JSON.parse(text);
}

export function applyPolicy(name, rules) {
  return call("POST", "policies", { text: `name = "${name}"\n${rules}`, file: `${name}.toml` });
}

export async function createSandbox(name, settings = {}) {
  const { id } = await call("POST", "sandboxes", { name, ...settings });
  return Object.assign(new Sandbox(name), { id });
}

export const curl = (args, sandbox = app) => sandbox.sh(`curl -s ${args} || true`);

export const rows = (page, table) => page.getByRole("table", { name: table }).locator("tbody tr");
export const row = (page, table, text) => rows(page, table).filter({ hasText: text }).first();
export const button = (scope, name) => scope.getByRole("button", { name, exact: true });
export const names = (page) => rows(page, "Sandboxes").locator(".name a").allTextContents();
export const listIs = (page, ...wanted) =>
  eventually(`the list is ${wanted}`, async () => `${await names(page)}` === `${wanted}`);

export async function signIn(page, key, address) {
  await page.goto("about:blank");
  await page.goto(`${DASHBOARD}#key=${key}`);
  await button(page, "Sign out").waitFor();
  if (address) await page.evaluate((fragment) => (location.hash = fragment), `#/${address}`);
}

/** Makes the page poll now, as it does when its tab is shown again. */
export const poll = (page) => page.evaluate(() => document.dispatchEvent(new Event("visibilitychange")));

/** Polls, and returns once control has answered. */
export const refresh = (page) => Promise.all([page.waitForResponse(/\/v1\/status$/), poll(page)]);

/** Returns a function that lists the changes which the page has asked for since this call. */
export function watchWrites(page) {
  const writes = [];
  page.on("request", (request) => request.method() !== "GET" && writes.push(new URL(request.url()).pathname));
  // A poll's round trip comes after any request that an earlier click has made.
  return () => refresh(page).then(() => writes);
}

/** Runs `change`, and clicks the button at the instant at which the page first shows `text`. */
export async function clickOnChange(target, text, change) {
  await target.click({ trial: true });
  await target.evaluate((element, wanted) => {
    const observer = new MutationObserver(() => {
      if (!document.body.textContent.includes(wanted)) return;
      observer.disconnect();
      element.click();
    });
    observer.observe(document.body, { subtree: true, childList: true, characterData: true });
  }, text);
  await target.page().mouse.move(0, 0);
  await change();
  await refresh(target.page());
}

/** Asserts that at 320 px nothing makes the page scroll sideways, sticks out of it, or is cut off in a table. */
export async function assertFits(page) {
  const before = page.viewportSize();
  await page.setViewportSize({ width: 320, height: 640 });
  const misfits = await page.evaluate(() => {
    const edge = document.documentElement.clientWidth;
    const isMisfit = (element) =>
      element.getBoundingClientRect().right > edge + 1 ||
      (element.matches("html, nav, td, dd, dialog, dialog > *") && element.scrollWidth > element.clientWidth + 1);
    return [...document.querySelectorAll("*")].filter(isMisfit).map((element) => element.outerHTML.slice(0, 120));
  });
  assert.deepEqual(misfits, [], `${page.url()} is too wide`);
  await page.setViewportSize(before);
}
