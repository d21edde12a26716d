// The rules that denied entries offer.

import assert from "node:assert/strict";

import {
  applyPolicy,
  assertFits,
  button,
  call,
  createSandbox,
  curl,
  keys,
  row,
  scenario,
  signIn,
  watchWrites,
} from "./dashboard-harness.js";

const status = (url, sandbox) => curl(`-o /dev/null -w '%{http_code}' ${url}`, sandbox);

async function findRule(page, line) {
  await page.mouse.move(0, 0);
  await button(row(page, "Egress", line), "Find rule").click();
  await page.getByRole("dialog").waitFor();
  return page.getByRole("dialog");
}

async function assertNothingToAdd(page, line, reason) {
  const dialog = await findRule(page, line);
  assert.match(await dialog.textContent(), reason);
  assert.deepEqual(await dialog.getByRole("button").allTextContents(), ["Close"]);
  await button(dialog, "Close").click();
}

scenario("a denied line offers the rule that lets the guest through", async (page) => {
  await signIn(page, keys.policy, "egress?sandbox=app");
  for (const [url, line] of [
    ["https://www.example.test/respond", "www.example.test"],
    ["https://api.example.test/seen", "/seen"],
  ]) {
    assert.doesNotMatch(await curl(`-w '%{http_code}' ${url}`), /200$/);
    await button(row(page, "Egress", line), "Find rule").click();
    await page.getByRole("dialog").getByText("[[allow]]").waitFor();
    await button(page, "Add to agent").click();
    await page.getByRole("dialog").waitFor({ state: "detached" });
    assert.match(await curl(`-w '%{http_code}' ${url}`), /200$/);
    await page.mouse.move(0, 0);
    await row(page, "Egress", line).getByText("allowed").waitFor();
  }
  await page.getByRole("link", { name: "Policies" }).click();
  await page.getByText("revision 3 ·").waitFor();
  await page.getByRole("listitem").filter({ hasText: "www.example.test" }).first().waitFor();
});

scenario("a rule for port 80 lifts no limit on 443, and is offered once", async (page) => {
  await applyPolicy("narrow", '[[allow]]\nhosts = ["api.example.test"]\nports = [443]\nmethods = ["GET"]');
  const sandbox = await createSandbox("narrow", { policy: "narrow" });
  assert.notEqual(await status("http://api.example.test/plain", sandbox), "200");
  await signIn(page, keys.policy, "egress?sandbox=narrow&verdict=denied");

  const dialog = await findRule(page, ":80");
  assert.match(await dialog.locator("pre").textContent(), /ports = \[80\]/);
  await assertFits(page);
  const writes = watchWrites(page);
  await button(dialog, "Add to narrow").dblclick();
  await dialog.waitFor({ state: "detached" });
  assert.equal((await writes()).length, 1);
  assert.equal(await status("http://api.example.test/plain", sandbox), "200");
  assert.equal(await status("-X DELETE https://api.example.test/plain", sandbox), "403");
  await assertNothingToAdd(page, ":80", /No rule to add.*allows it now/);
});

scenario("no rule is offered against a later deny, against the ceiling, or for the ceiling", async (page, t) => {
  const allowed = '[[allow]]\nhosts = ["api.example.test"]\npaths = ["/respond"]';
  await applyPolicy("under", allowed);
  await applyPolicy("top", allowed);
  const sandbox = await createSandbox("under", { policy: "under" });
  await curl("http://api.example.test/forbidden http://api.example.test/beyond", sandbox);
  await curl("http://api.example.test/atop", await createSandbox("atop", { policy: "top" }));
  await signIn(page, keys.policy, "egress?verdict=denied");

  await applyPolicy("under", `${allowed}\n[[deny]]\nhosts = ["api.example.test"]\npaths = ["/forbidden"]`);
  await assertNothingToAdd(page, "/forbidden", /No rule to add.*den/);
  t.after(() => call("PUT", "ceiling", { policy: null }));
  await call("PUT", "ceiling", { policy: "top" });
  await assertNothingToAdd(page, "/beyond", /No rule to add.*ceiling/);
  await assertNothingToAdd(page, "/atop", /ceiling/);
});
