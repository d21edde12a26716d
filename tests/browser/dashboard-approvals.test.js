// Deciding on held requests, and revoking grants.

import assert from "node:assert/strict";

import {
  MARKUP,
  applyPolicy,
  assertFits,
  button,
  call,
  createSandbox,
  curl,
  keys,
  refresh,
  row,
  scenario,
  signIn,
  watchWrites,
} from "./dashboard-harness.js";
import { eventually } from "./harness.js";

const ASK = '[[ask]]\nhosts = ["api.example.test"]';

const request = (page) => page.getByRole("region", { name: "Request" });
const waiting = (page) => page.getByRole("group", { name: "Waiting requests" });

async function askingSandbox(name, rules = ASK) {
  await applyPolicy(name, rules);
  return createSandbox(name, { policy: name });
}

const send = (sandbox, path, flags = "") =>
  curl(`-o /dev/null -w '%{http_code}' ${flags} 'https://api.example.test${path}'`, sandbox);

/** Sends a request, and returns once the request is held. `status` resolves when the guest has its answer. */
async function ask(sandbox, path, flags) {
  const status = send(sandbox, path, flags);
  let approval;
  await eventually(`${path} is held`, async () => {
    approval = (await call("GET", "approvals")).find((each) => each.waiting && path.startsWith(each.path));
    return approval;
  });
  return { status, id: approval.id, reject: () => call("POST", `approvals/${approval.id}/reject`) };
}

scenario("a held request is counted, shown as it will be sent, and allowed once", async (page) => {
  const sandbox = await askingSandbox("once");
  await signIn(page, keys.policy, "secrets");
  const body = `${MARKUP}\u202e\u200b\u{e0041}\r`;
  const held = await ask(sandbox, "/pay?to=eve", `-H 'X-Note: urgent' --data-binary '${body}'`);
  await page.getByRole("link", { name: "Approvals 1" }).waitFor();
  await page.getByLabel("Tenant").selectOption("acme");
  await page.getByRole("link", { name: "Approvals", exact: true }).click();
  await page.getByText("Nothing waits").waitFor();
  await page.getByLabel("Tenant").selectOption("default");

  const head = await page.getByRole("group", { name: "Request line and headers" }).textContent();
  assert.match(head, /^POST \/pay\?to=eve\n.*x-note: urgent/is);
  const shown = await page.getByRole("group", { name: "Body" }).textContent();
  assert.equal(shown, `${MARKUP}\\u202e\\u200b\\u{e0041}\\u000d`);
  assert.equal(await page.locator("main img").count(), 0);
  await assertFits(page);

  await button(page, "Allow once").click();
  assert.equal(await held.status, "200");
  await page.getByRole("link", { name: "Approvals", exact: true }).waitFor();
  const again = await ask(sandbox, "/pay");
  await refresh(page);
  await button(page, "Open the next request").click();
  await button(page, "Reject").click();
  assert.equal(await again.status, "403");
});

scenario("a body that is shown in part says so, and can be downloaded", async (page) => {
  const sandbox = await askingSandbox("long");
  await sandbox.sh("seq 10000 >~/body");
  const path = `/${"long/".repeat(200)}end`;
  const held = await ask(sandbox, path, "--data-binary @$HOME/body");
  await signIn(page, keys.policy, "approvals");
  await page.getByText(`POST ${path}`).waitFor();
  await page.getByText("Only the start of the body is shown").waitFor();
  const [download] = await Promise.all([page.waitForEvent("download"), button(page, "Download body").click()]);
  const chunks = await (await download.createReadStream()).toArray();
  assert.equal(Buffer.concat(chunks).toString(), await sandbox.sh("cat ~/body"));
  await held.reject();
});

scenario("no click falls on a request that takes another's place", async (page) => {
  const sandbox = await askingSandbox("queue");
  const [first, second, third] = [await ask(sandbox, "/one"), await ask(sandbox, "/two"), await ask(sandbox, "/three")];
  await signIn(page, keys.policy, "approvals");
  const writes = watchWrites(page);
  await button(page, "Allow once").dblclick();
  assert.equal(await first.status, "200");

  await waiting(page).getByRole("button", { name: "/two" }).click();
  await request(page).getByText("GET /two").first().waitFor();
  await button(page, "Allow once").focus();
  await button(page, "Allow once").hover();
  await second.reject();
  await refresh(page);
  await page.getByText("This request no longer waits").waitFor();
  assert.equal(await button(page, "Allow once").count(), 0);
  await page.keyboard.press("Enter");
  assert.deepEqual(await writes(), [`/v1/approvals/${first.id}/approve`]);
  await page.keyboard.press("Tab");
  assert.equal(await page.locator(":focus").textContent(), "Open the next request");
  await third.reject();
});

scenario("a grant lasts until it is revoked", async (page) => {
  const sandbox = await askingSandbox("while");
  const held = await ask(sandbox, "/poll");
  await signIn(page, keys.policy, "approvals");
  await page.getByLabel("Scope").selectOption("Anything to this host and port");
  await page.getByLabel("Duration").selectOption("an hour");
  await refresh(page);
  await button(page, "Allow for an hour").click({ trial: true });
  assert.equal(await button(page, "Add rule…").count(), 0, "the [[ask]] would still hold the request");
  await button(page, "Allow for an hour").click();
  assert.deepEqual([await held.status, await send(sandbox, "/other")], ["200", "200"]);
  await page.getByRole("cell", { name: /^in (59 min|60 min|1 h)$/ }).waitFor();
  await assertFits(page);

  await button(row(page, "Grants", "while"), "Revoke").click();
  await row(page, "Grants", "while").getByText("ended").waitFor();
  await (await ask(sandbox, "/poll")).reject();
});

scenario("approving can add the rule, which is shown first", async (page) => {
  const sandbox = await askingSandbox("ruled", 'mode = "ask"');
  const held = await ask(sandbox, "/always");
  await signIn(page, keys.policy, "egress?sandbox=ruled&verdict=asked");
  await row(page, "Egress", "/always").getByRole("link", { name: "approval" }).click();
  await button(page, "Add rule…").click();
  const rule = await page.getByRole("dialog").locator("pre").textContent();
  await button(page, "Add to ruled").click();
  assert.deepEqual([await held.status, await send(sandbox, "/always")], ["200", "200"]);
  assert.ok((await call("GET", "policies/ruled")).text.includes(rule));
});

scenario("a held connection is allowed", async (page) => {
  const sandbox = await askingSandbox("raw", `${ASK}\nports = [2222]`);
  const banner = sandbox.sh("bash -c 'head -1 </dev/tcp/api.example.test/2222'");
  await eventually("the connection is held", async () => (await call("GET", "approvals")).length);
  await signIn(page, keys.policy, "approvals");
  await request(page).getByText("api.example.test:2222").waitFor();
  await button(page, "Allow once").click();
  assert.equal(await banner, "banner\n");
});

scenario("a key is offered only the decisions that it may make", async (page, t) => {
  const sandbox = await askingSandbox("capped", '[[allow]]\nhosts = ["api.example.test"]');
  await applyPolicy("asking", ASK);
  t.after(() => call("PUT", "ceiling", { policy: null }));
  await call("PUT", "ceiling", { policy: "asking" });
  const held = await ask(sandbox, "/high");
  for (const [key, note, offered] of [
    [keys.readOnly, "may not read the headers", []],
    [keys.policy, "The ceiling asks, so", ["Reject"]],
    [keys.admin, "No body", ["Reject", "Allow once", "Allow for 15 minutes"]],
  ]) {
    await signIn(page, key, "approvals");
    await request(page).getByText(note).waitFor();
    assert.deepEqual(await request(page).getByRole("button").allTextContents(), offered);
  }
  await button(page, "Allow once").click();
  assert.equal(await held.status, "200");
});
