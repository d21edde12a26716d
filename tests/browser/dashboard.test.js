// The dashboard, as an operator uses it. tests/dashboard.rs has put 10,000 stopped sandboxes in the store.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { promisify } from "node:util";

import { Sandbox, eventually, openBrowser, watchForReload } from "./harness.js";

const API = "http://127.0.0.1:7070/v1/";
/** The test browser resolves only host names, not IP addresses. */
const DASHBOARD = "http://dashboard.localhost:7070/";
const PAGE_SIZE = 50;
const ENTRIES_KEPT = 200;
const MARKUP = "<img src=x onerror=alert(1)>";
const SECRET = "sk-never-shown";
const POLICY = `name = "agent" # ${MARKUP}

[[allow]]
hosts = ["api.example.test"]
paths = ["/respond"]
`;

async function porthole(...args) {
  return JSON.parse((await promisify(execFile)(process.env.PORTHOLE, [...args, "--json"])).stdout);
}

async function makeKey(name, role, ...flags) {
  return (await porthole("key", "create", name, "--role", role, ...flags)).key;
}

const keys = {
  admin: await makeKey("operator", "admin"),
  policy: await makeKey("security", "policy"),
  sandboxes: await makeKey("platform", "sandboxes"),
  readOnly: await makeKey("viewer", "read-only"),
  confined: await makeKey("customer", "sandboxes", "--for-tenant", "acme"),
};

async function call(method, route, body, key = keys.admin) {
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json", Connection: "close" };
  const response = await fetch(API + route, { method, headers, body: JSON.stringify(body) });
  assert.ok(response.ok, await response.text());
}

await call("POST", "policies", { text: POLICY, file: "agent.toml" });
await call("PUT", "secrets/example", { value: SECRET });
const app = await Sandbox.app("app");
await call("PATCH", "sandboxes/app", { policy: "agent", labels: { [MARKUP.replaceAll("=", " ")]: MARKUP } });

const curl = (args) => app.sh(`curl -s ${args} || true`);
const rows = (page, table) => page.getByRole("table", { name: table }).locator("tbody tr");
const row = (page, table, text) => rows(page, table).filter({ hasText: text }).first();
const button = (scope, name) => scope.getByRole("button", { name, exact: true });
const names = (page) => rows(page, "Sandboxes").locator(".name a").allTextContents();
const listIs = (page, ...wanted) =>
  eventually(`the list is ${wanted}`, async () => `${await names(page)}` === `${wanted}`);

const SCENARIOS = {
  async "a wrong key is refused, and a right one lasts until signing out"(page) {
    const response = await page.goto(DASHBOARD);
    assert.match(response.headers()["content-security-policy"], /default-src 'none'.*frame-ancestors 'none'/);
    for (const [key, outcome] of [
      ["wrong-ключ", page.getByRole("alert").getByText("This key is unknown")],
      [keys.admin, page.getByRole("heading", { name: "Sandboxes" })],
    ]) {
      await page.getByLabel("API key").fill(key);
      await page.keyboard.press("Enter");
      await outcome.waitFor();
    }
    await page.reload();
    await button(page, "Sign out").click();
    await page.getByLabel("API key").waitFor();
    assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length + document.cookie.length), 0);
  },

  async "a key in the URL is removed from the address bar and the tab's history"(page) {
    await signIn(page, keys.admin);
    const history = await (await page.context().newCDPSession(page)).send("Page.getNavigationHistory");
    assert.ok(!history.entries.some(({ url }) => url.includes(keys.admin)));
  },

  async "a revoked key is signed out"(page) {
    await signIn(page, await makeKey("leaver", "read-only"));
    await porthole("key", "revoke", "leaver");
    await page.getByRole("alert").getByText("has been revoked").waitFor();
  },

  async "states change live, with their reasons, and by keyboard"(page) {
    await signIn(page, keys.sandboxes, "sandboxes?search=app");
    const assertSameDocument = await watchForReload(page);
    const shown = row(page, "Sandboxes", "app");
    await button(shown, "Pause app").focus();
    await app.act("pause");
    await shown.getByText("paused").waitFor();
    await page.keyboard.press("Enter");
    await shown.getByText("running", { exact: true }).waitFor();

    await call("PATCH", "sandboxes/app", { sleep: { pause_after: "1h" } });
    await call("PUT", "sandboxes/app/leases/build", { ttl: "1h" });
    await shown.getByText(/Awake for .*a lease/).waitFor();
    await call("DELETE", "sandboxes/app/leases/build");
    await assertSameDocument();
  },

  async "a link opens the app and wakes it, and another is copied"(page) {
    await app.act("pause");
    await signIn(page, keys.sandboxes, "sandboxes/app");
    const [tab] = await Promise.all([page.context().waitForEvent("page"), button(page, "Open port 3000").click()]);
    await tab.getByText('"method": "GET"').waitFor();
    assert.match(tab.url(), /^http:\/\/3000-app-\w+\.preview\.localhost:8080\/$/);
    assert.deepEqual(await tab.evaluate(() => [window.opener, document.referrer]), [null, ""]);
    await tab.close();
    await app.assertIs("running", 1);

    await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
    await button(page, "Copy link to port 8080").click();
    await page.getByText("Copied").waitFor();
    assert.match(await page.evaluate(() => navigator.clipboard.readText()), /^http:\/\/8080-app-.*porthole_token=/);
  },

  async "a denied line offers the rule that lets the guest through"(page) {
    await signIn(page, keys.policy, "egress");
    for (const [url, line] of [
      ["https://www.example.test/respond", "www.example.test"],
      ["https://api.example.test/seen", "/seen"],
    ]) {
      assert.doesNotMatch(await curl(`-w '%{http_code}' ${url}`), /200$/);
      await button(row(page, "Egress", line), "Allow…").click();
      await page.getByRole("dialog").getByText("[[allow]]").waitFor();
      await button(page, "Add to agent").click();
      await page.getByRole("dialog").waitFor({ state: "detached" });
      assert.match(await curl(`-w '%{http_code}' ${url}`), /200$/);
      await row(page, "Egress", line).getByText("allowed").waitFor();
    }
    await page.getByRole("link", { name: "Policies" }).click();
    await page.getByText("revision 3 ·").waitFor();
    await page.getByRole("listitem").filter({ hasText: "www.example.test" }).first().waitFor();
  },

  async "a read-only key is shown no button that changes anything"(page) {
    await curl("http://closed.example.test/");
    await signIn(page, keys.readOnly, "sandboxes/app");
    await row(page, "Ports", "3000").waitFor();
    await button(row(page, "Egress", "closed.example.test"), "Show rule").click();
    await page.getByText("A policy or admin key can add it").waitFor();
    const labels = new Set(await page.locator("button").allTextContents());
    assert.deepEqual(labels, new Set(["Sign out", "Hold", "Show rule", "Close"]));

    await page.goto(`${DASHBOARD}#/sandboxes`);
    await row(page, "Sandboxes", "app").waitFor();
    assert.equal(await rows(page, "Sandboxes").getByRole("button").count(), 0);
  },

  async "what guests and users wrote stays text"(page) {
    await curl(`--request-target '/"&lt;b&gt;\u202egpj.exe' http://api.example.test/`);
    // An HTTP request line cannot contain `<`, but a DNS query can.
    const query = String.raw`b"id\1\0\0\1\0\0\0\0\0\0\10<script>\0\0\1\0\1"`;
    const resolver = `(open("/etc/resolv.conf").read().split("nameserver")[1].split()[0], 53)`;
    await app.sh(`python3 -c 'from socket import *; socket(type=SOCK_DGRAM).sendto(${query}, ${resolver})'`);

    await page.setViewportSize({ width: 400, height: 800 });
    await signIn(page, keys.admin);
    for (const [address, heading, ...texts] of [
      ["sandboxes", "Sandboxes", MARKUP],
      ["sandboxes/app", "app", MARKUP, '/"&lt;b&gt;\\u202egpj.exe'],
      ["policies/agent", "Policies", MARKUP],
      ["egress", "Egress", "<script\\>"],
    ]) {
      await page.goto(`${DASHBOARD}#/${address}`);
      await page.getByRole("heading", { level: 1, name: heading }).waitFor();
      for (const text of texts) await page.getByText(text).first().waitFor();
      assert.equal(await page.locator("main :is(img, script)").count(), 0);
      assert.ok(
        await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth),
        `${address} is too wide`,
      );
    }
    await button(row(page, "Egress", "script"), "Allow…").click();
    await page.getByRole("dialog", { name: "No added rule would help" }).getByText("<script\\>").first().waitFor();
  },

  async "the charts show what has happened"(page) {
    await signIn(page, keys.readOnly);
    await page.getByLabel("Period").selectOption("Last hour");
    for (const title of ["Preview requests", "Mean wake time", "Bytes", "Denied egress"]) {
      const chart = page.getByRole("figure", { name: title });
      await chart.locator("rect.bar").first().waitFor();
      assert.match(await chart.locator("strong").textContent(), /[1-9]/);
    }
    await page.getByRole("img", { name: "Bytes over time" }).press("ArrowLeft");
    await page
      .getByRole("figure", { name: "Bytes" })
      .getByText(/^At \d/)
      .waitFor();
  },

  async "plugins and secrets are listed, without values"(page) {
    await signIn(page, keys.readOnly, "plugins");
    await row(page, "Plugins", "api-key").waitFor();
    await page.getByRole("link", { name: "Secrets" }).click();
    await row(page, "Secrets", "example").waitFor();
    assert.ok(!(await page.content()).includes(SECRET));
  },

  async "a tenant sees only its own sandboxes, and an admin can select the tenant"(page) {
    await signIn(page, keys.confined);
    await page.getByText("No sandboxes yet").waitFor();
    assert.equal(await page.getByRole("figure").count(), 0);
    await call("POST", "sandboxes", { name: "theirs" }, keys.confined);
    await listIs(page, "theirs");

    await signIn(page, keys.admin);
    await page.getByLabel("Tenant").selectOption("acme");
    await listIs(page, "theirs");
    await page.getByRole("link", { name: "theirs" }).click();
    await button(page, "Pause theirs").waitFor();
    await call("DELETE", "sandboxes/theirs", undefined, keys.confined);
    await page.getByText("No such sandbox").waitFor();
  },

  async "of 10,000 sandboxes, only a page is fetched and shown"(page) {
    const asked = [];
    page.on("request", (request) => asked.push(new URL(request.url())));
    await signIn(page, keys.admin);
    await button(page, "stopped 10,000").click();
    await page.getByText("1–50 of 10,000").waitFor();
    const first = await names(page);
    await button(page, "Next").click();
    await page.getByText("51–100 of 10,000").waitFor();
    assert.equal(new Set([...first, ...(await names(page))]).size, 2 * PAGE_SIZE);
    assert.ok((await page.locator("*").count()) < 2000);
    await button(page, "Previous").click();
    await listIs(page, ...first);
    await page.getByLabel("Search sandboxes").fill("d9999");
    await listIs(page, "stored9999");
    await page.getByLabel("Search sandboxes").fill("no=such");
    await page.getByText("No sandbox matches").waitFor();

    const routes = new Set(asked.map(({ pathname }) => pathname).filter((route) => route.startsWith("/v1/")));
    assert.deepEqual(
      routes,
      new Set(["key", "tenants", "status", "stats", "census", "sandboxes"].map((name) => `/v1/${name}`)),
    );
    const lists = asked.filter(({ pathname }) => pathname === "/v1/sandboxes");
    assert.ok(lists.every(({ searchParams }) => searchParams.get("limit") === String(PAGE_SIZE)));
  },

  async "the egress log is bounded, can be held, and resumes after an outage"(page) {
    await signIn(page, keys.readOnly, "egress?verdict=denied");
    await curl(`'http://api.example.test/flood[1-${ENTRIES_KEPT + 50}]'`);
    await row(page, "Egress", `/flood${ENTRIES_KEPT + 50}`).waitFor();
    assert.equal(await rows(page, "Egress").count(), ENTRIES_KEPT);

    await button(page, "Hold").click();
    await page.context().setOffline(true);
    const { roles } = await porthole("status");
    process.kill(roles.find(({ role }) => role === "control").pid, "SIGKILL");
    await page.getByText("Porthole does not answer").waitFor();
    await eventually("control is back", () => porthole("status").catch(() => false));
    await curl("http://api.example.test/meanwhile");

    const resumed = page.waitForResponse(/\/v1\/log\?.*after=\d/);
    await page.context().setOffline(false);
    await resumed;
    await page.getByText("Porthole does not answer").waitFor({ state: "hidden" });
    assert.equal(await page.getByText("/meanwhile").count(), 0);
    await button(page, "Hold").click();
    await row(page, "Egress", "/meanwhile").waitFor();
    assert.equal(new Set(await rows(page, "Egress").allTextContents()).size, ENTRIES_KEPT);
  },
};

async function signIn(page, key, address) {
  await page.goto(`${DASHBOARD}#key=${key}`);
  await page.waitForURL(DASHBOARD);
  await button(page, "Sign out").waitFor();
  if (address) await page.goto(`${DASHBOARD}#/${address}`);
}

test("the dashboard", async (t) => {
  const browser = (await openBrowser(t)).context();
  for (const [name, scenario] of Object.entries(SCENARIOS)) {
    await t.test(name, async () => {
      const page = await browser.newPage();
      const faults = [];
      page.on("pageerror", (error) => faults.push(error.message));
      page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
      try {
        await scenario(page);
        assert.deepEqual(faults, []);
      } finally {
        await page.close();
      }
    });
  }
});
