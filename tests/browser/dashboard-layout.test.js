// Hostile and long text, in every view.

import assert from "node:assert/strict";

import {
  DASHBOARD,
  MARKUP,
  app,
  applyPolicy,
  assertFits,
  button,
  call,
  createSandbox,
  curl,
  keys,
  makeKey,
  row,
  scenario,
  signIn,
} from "./dashboard-harness.js";

scenario("what guests and users wrote stays text", async (page) => {
  await curl(`--request-target '/"&lt;b&gt;\u202egpj.exe' http://api.example.test/`);
  // An HTTP request line cannot contain `<`, but a DNS query can.
  const query = String.raw`b"id\1\0\0\1\0\0\0\0\0\0\10<script>\0\0\1\0\1"`;
  const resolver = `(open("/etc/resolv.conf").read().split("nameserver")[1].split()[0], 53)`;
  await app.sh(`python3 -c 'from socket import *; socket(type=SOCK_DGRAM).sendto(${query}, ${resolver})'`);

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
  }
  await button(row(page, "Egress", "script"), "Find rule").click();
  await page.getByRole("dialog", { name: "No rule to add" }).getByText("<script\\>").first().waitFor();
});

scenario("every view fits in 320 px, with the longest names", async (page) => {
  const name = "w".repeat(40);
  const host = `${"w".repeat(60)}.example.test`;
  await makeKey(name, "admin", "--for-tenant", name);
  await applyPolicy(name, `[[allow]]\nhosts = ["${host}"]\npaths = ["/open"]`);
  await call("PUT", `secrets/${name}`, { value: "long enough to mask", hosts: [host] });
  const sandbox = await createSandbox(name, { policy: name, labels: { [name]: name } });
  await call("PATCH", `sandboxes/${name}/ports/4000`, { public: true });
  await curl(`http://${host}/open http://${host}/${name}`, sandbox);

  await page.goto(DASHBOARD);
  await page.getByLabel("API key").waitFor();
  await assertFits(page);
  await signIn(page, keys.admin);
  for (const [address, landmark] of [
    ["sandboxes", button(page, "Next")],
    ["sandboxes?search=www", row(page, "Sandboxes", name)],
    [`sandboxes/${name}`, row(page, "Egress", host)],
    [`usage?by=label&label=${name}`, row(page, "Usage", name)],
    ["approvals", page.getByText("No grants")],
    [`policies/${name}`, page.getByRole("group", { name: "Changes" })],
    ["plugins", row(page, "Plugins", "api-key")],
    ["secrets", row(page, "Secrets", name)],
    ["egress?verdict=denied", row(page, "Egress", host)],
  ]) {
    await page.goto(`${DASHBOARD}#/${address}`);
    await landmark.waitFor();
    await assertFits(page);
  }
  await button(row(page, "Egress", host), "Find rule").click();
  await button(page, `Add to ${name}`).waitFor();
  await assertFits(page);
});
