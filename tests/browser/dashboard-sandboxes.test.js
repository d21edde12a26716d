// The list of sandboxes, and the page of one sandbox.

import assert from "node:assert/strict";

import {
  app,
  button,
  call,
  createSandbox,
  keys,
  listIs,
  names,
  refresh,
  row,
  scenario,
  signIn,
} from "./dashboard-harness.js";
import { watchForReload } from "./harness.js";

const PAGE_SIZE = 50;

scenario("states change live, with their reasons, and by keyboard", async (page) => {
  await signIn(page, keys.sandboxes, "sandboxes?search=app");
  const assertSameDocument = await watchForReload(page);
  const shown = row(page, "Sandboxes", "app");
  await button(shown, "Pause app").focus();
  await app.act("pause");
  await shown.getByText("paused").waitFor();
  await shown.getByRole("button", { name: "Resume app", disabled: false }).waitFor();
  await page.keyboard.press("Enter");
  await shown.getByText("running", { exact: true }).waitFor();

  await call("PATCH", "sandboxes/app", { sleep: { pause_after: "1h" } });
  await call("PUT", "sandboxes/app/leases/build", { ttl: "1h" });
  await refresh(page);
  await shown.getByText(/Awake for .*a lease/).waitFor();
  await call("DELETE", "sandboxes/app/leases/build");
  await assertSameDocument();
});

scenario("a link opens the app and wakes it, and another is copied", async (page) => {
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
});

scenario("of 10,000 sandboxes, only a page is fetched and shown", async (page) => {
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
    new Set(["key", "tenants", "status", "stats", "census", "sandboxes", "approvals"].map((name) => `/v1/${name}`)),
  );
  const lists = asked.filter(({ pathname }) => pathname === "/v1/sandboxes");
  assert.ok(lists.every(({ searchParams }) => searchParams.get("limit") === String(PAGE_SIZE)));
});

scenario("the focus survives a refresh that moves or removes its row", async (page) => {
  for (const name of ["focus-b", "focus-c"]) await createSandbox(name);
  await signIn(page, keys.admin, "sandboxes?search=focus&state=running");
  const focused = page.locator(":focus");
  await button(page, "Pause focus-b").focus();

  await createSandbox("focus-a");
  await call("PUT", "sandboxes/focus-b/state", { state: "paused" });
  await refresh(page);
  await row(page, "Sandboxes", "focus-a").waitFor();
  assert.match(await focused.textContent(), /focus-b.*No longer in this list/);
  await refresh(page);
  await listIs(page, "focus-a", "focus-c");
  assert.equal(await focused.evaluate((element) => element.tagName), "TR");

  // Every list is patched by this function.
  const orders = await page.evaluate(async () => {
    const { html, update } = await import("/dashboard/dom.js");
    const list = document.body.appendChild(html("div"));
    const show = (order) => update(list, ...[...order].map((key) => html("a", { "data-key": key, href: "#" }, key)));
    show("abc");
    list.lastChild.focus();
    return ["cab", "bdca", "ac"].map((order) => {
      show(order);
      return `${list.textContent} ${document.activeElement.textContent}`;
    });
  });
  assert.deepEqual(orders, ["cab c", "bdca c", "ac c"]);
});
