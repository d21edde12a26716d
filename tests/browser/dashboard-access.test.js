// Signing in, what each key is shown, and tenants.

import assert from "node:assert/strict";

import {
  DASHBOARD,
  SECRET,
  button,
  call,
  curl,
  keys,
  listIs,
  makeKey,
  poll,
  porthole,
  refresh,
  row,
  rows,
  scenario,
  signIn,
} from "./dashboard-harness.js";

scenario("a wrong key is refused, and a right one lasts until signing out", async (page) => {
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
});

scenario("a key in the URL is removed from the address bar and the tab's history", async (page) => {
  await signIn(page, keys.admin);
  const history = await (await page.context().newCDPSession(page)).send("Page.getNavigationHistory");
  assert.ok(!history.entries.some(({ url }) => url.includes(keys.admin)));
});

scenario("a revoked key is signed out", async (page) => {
  await signIn(page, await makeKey("leaver", "read-only"));
  await porthole("key", "revoke", "leaver");
  await poll(page);
  await page.getByRole("alert").getByText("has been revoked").waitFor();
});

scenario("a read-only key is shown no button that changes anything", async (page) => {
  await curl("http://closed.example.test/");
  await signIn(page, keys.readOnly, "sandboxes/app");
  await row(page, "Ports", "3000").waitFor();
  await button(row(page, "Egress", "closed.example.test"), "Find rule").click();
  await page.getByText("A policy or admin key can add it").waitFor();
  const labels = new Set(await page.locator("button").allTextContents());
  assert.deepEqual(labels, new Set(["Sign out", "Hold", "Find rule", "Close"]));

  await page.goto(`${DASHBOARD}#/sandboxes`);
  await row(page, "Sandboxes", "app").waitFor();
  assert.equal(await rows(page, "Sandboxes").getByRole("button").count(), 0);
});

scenario("plugins and secrets are listed, without values", async (page) => {
  await signIn(page, keys.readOnly, "plugins");
  await row(page, "Plugins", "api-key").waitFor();
  await page.getByRole("link", { name: "Secrets" }).click();
  await row(page, "Secrets", "example").waitFor();
  assert.ok(!(await page.content()).includes(SECRET));
});

scenario("a tenant sees only its own sandboxes, and an admin can select the tenant", async (page) => {
  await signIn(page, keys.confined);
  await page.getByText("No sandboxes yet").waitFor();
  assert.equal(await page.getByRole("figure").count(), 0);
  await call("POST", "sandboxes", { name: "theirs" }, keys.confined);
  await refresh(page);
  await listIs(page, "theirs");

  await signIn(page, keys.admin);
  await page.getByLabel("Tenant").selectOption("acme");
  await listIs(page, "theirs");
  await page.getByRole("link", { name: "theirs" }).click();
  await button(page, "Pause theirs").waitFor();
  await call("DELETE", "sandboxes/theirs", undefined, keys.confined);
  await refresh(page);
  await page.getByText("No such sandbox").waitFor();
});

scenario("the URL names the tenant, for a link, a reload and the Back button", async (page) => {
  await signIn(page, keys.admin, "policies");
  await page.getByRole("heading", { name: "agent" }).waitFor();
  await page.getByLabel("Tenant").selectOption("acme");
  await page.getByText("No policies yet").waitFor();
  assert.equal(page.url(), `${DASHBOARD}?tenant=acme#/policies`);
  await page.goBack();
  await page.getByRole("heading", { name: "agent" }).waitFor();
  assert.equal(await page.getByLabel("Tenant").inputValue(), "default");

  await button(page, "Sign out").click();
  await page.goto(`${DASHBOARD}?tenant=acme#/policies`);
  await page.getByLabel("API key").fill(keys.admin);
  await page.keyboard.press("Enter");
  await page.getByText("No policies yet").waitFor();
  await page.getByRole("link", { name: "Secrets" }).click();
  await page.getByText("No secrets yet").waitFor();

  await page.goto(`${DASHBOARD}?tenant=nobody#/secrets`);
  await page.getByRole("alert").getByText("nobody").waitFor();
  await page.getByLabel("Tenant").selectOption("default");
  await row(page, "Secrets", "example").waitFor();

  await signIn(page, keys.confined);
  assert.equal(page.url(), `${DASHBOARD}?tenant=acme`);
  await page.goto(`${DASHBOARD}?tenant=default#/sandboxes/app`);
  await page.getByText("This link is for the tenant default").waitFor();
});
