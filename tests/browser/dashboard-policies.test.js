// A policy's history, its differences, and rolling back.

import assert from "node:assert/strict";

import {
  DASHBOARD,
  applyPolicy,
  assertFits,
  button,
  call,
  createSandbox,
  curl,
  keys,
  scenario,
  signIn,
} from "./dashboard-harness.js";

const rulesFor = (...hosts) => hosts.map((host) => `[[allow]]\nhosts = ["${host}.example.test"]\n`).join("\n");
const changes = (scope) => Promise.all(["del", "ins"].map((tag) => scope.locator(tag).allTextContents()));
const lineOf = (host) => `hosts = ["${host}.example.test"]`;

scenario("the history shows what each revision changed, and rolls back", async (page) => {
  await applyPolicy("story", rulesFor("a", "b", "c", "d", "e", "f"));
  await applyPolicy("story", rulesFor("x", "b", "c", "d", "e", "y"));
  await applyPolicy("story", rulesFor("x", "b", "c", "d", "e", "api"));
  const sandbox = await createSandbox("story", { policy: "story" });
  const reach = () => curl("http://api.example.test/respond", sandbox);
  assert.equal(await reach(), "as asked");

  await signIn(page, keys.policy, "policies/story");
  await page.getByText("What revision 3 changed").waitFor();
  assert.equal(await page.getByRole("button", { name: "Roll back" }).count(), 0);
  await page.getByRole("button", { name: /^Revision 2/ }).click();
  await page.reload();
  await page.getByText("What revision 2 changed").waitFor();
  assert.deepEqual(await changes(page), [["a", "f"].map(lineOf), ["x", "y"].map(lineOf)]);
  assert.doesNotMatch(await page.getByRole("group", { name: "Changes" }).textContent(), /"d\./);
  await assertFits(page);

  await button(page, "Roll back to revision 2…").click();
  const dialog = page.getByRole("dialog");
  await dialog.getByText("api.example.test:80/respond").waitFor();
  assert.deepEqual(await changes(dialog), [[lineOf("api")], [lineOf("y")]]);
  await assertFits(page);
  await button(dialog, "Roll back").click();
  await page.getByRole("button", { name: /^Revision 4 current/ }).waitFor();
  assert.notEqual(await reach(), "as asked");
});

scenario("a rollback is not made over a change that the user has not seen", async (page) => {
  for (const host of ["a", "b"]) await applyPolicy("raced", rulesFor(host));
  await signIn(page, keys.policy, "policies/raced?revision=1");
  await button(page, "Roll back to revision 1…").click();
  await page.getByRole("dialog").waitFor();
  await applyPolicy("raced", rulesFor("c"));
  await button(page, "Roll back").click();
  await page.getByRole("alert").getByText("has changed since").waitFor();
  assert.equal((await call("GET", "policies/raced")).revision, 3);
});

scenario("a rollback that would fail is not offered", async (page, t) => {
  async function assertRefused(policy, reason) {
    await page.goto(`${DASHBOARD}#/policies/${policy}?revision=1`);
    await button(page, "Roll back to revision 1…").click();
    await page.getByRole("dialog").getByText(reason).waitFor();
    assert.equal(await button(page, "Roll back").count(), 0);
  }

  for (const name of ["gone", "part"]) await applyPolicy(name, rulesFor("a"));
  await applyPolicy("part", rulesFor("b"));
  await applyPolicy("whole", 'include = ["gone"]');
  await applyPolicy("whole", 'include = ["part"]');
  await call("DELETE", "policies/gone");
  await signIn(page, keys.policy);
  await assertRefused("whole", /`gone`/);
  t.after(() => call("PUT", "ceiling", { policy: null }));
  await call("PUT", "ceiling", { policy: "whole" });
  await assertRefused("part", "a change of the ceiling");
  await applyPolicy("inner", `${rulesFor("a")}\nprivate = true`);
  await applyPolicy("inner", rulesFor("a"));
  await assertRefused("inner", "addresses that are not public");

  await signIn(page, keys.readOnly, "policies/part?revision=1");
  await page.getByText("Revision 1, the oldest").waitFor();
  assert.equal(await page.getByRole("button", { name: "Roll back" }).count(), 0);
});
