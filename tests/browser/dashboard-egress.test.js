// Searching and paging the egress log.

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
  rows,
  scenario,
  signIn,
} from "./dashboard-harness.js";
import { eventually } from "./harness.js";

const PAGE_SIZE = 200;

const paths = async (page) =>
  (await rows(page, "Egress").allTextContents()).flatMap((text) => text.match(/\/[a-z]+\d*/) ?? []);
const pathsAre = (page, ...wanted) =>
  eventually(`the paths are ${wanted}`, async () => `${await paths(page)}` === `${wanted}`);

scenario("a part of a name finds entries, and an empty result says why", async (page) => {
  await curl("http://api.example.test/partly", await createSandbox("web-frontend", { policy: "agent" }));
  await signIn(page, keys.readOnly, "egress");
  await page.getByLabel("Sandbox", { exact: true }).fill("Front");
  await page.getByLabel("Host").fill("pi.exam");
  await page.waitForURL(/sandbox=front&host=pi.exam/);
  await pathsAre(page, "/partly");

  await page.getByLabel("Host").fill("api.example.test:80");
  await page.getByText("No entry has a sandbox whose name contains “front” and a host that contains").waitFor();
  await page.getByText("without a scheme, a port or a path").waitFor();
  await page.getByLabel("Host").fill("*.example.test");
  await pathsAre(page, "/partly");
});

scenario("sandboxes that have had one name are kept apart", async (page) => {
  const first = await createSandbox("reused", { policy: "agent" });
  await curl("http://api.example.test/first", first);
  await call("DELETE", "sandboxes/reused");
  await curl("http://api.example.test/second", await createSandbox("reused", { policy: "agent" }));

  await signIn(page, keys.admin, "egress?sandbox=reused");
  await pathsAre(page, "/second", "/first");
  await row(page, "Egress", "/first").getByRole("link", { name: first.id.slice(-6) }).click();
  await pathsAre(page, "/first");
  await row(page, "Egress", "/first").getByRole("link", { name: "reused" }).click();
  await page.getByText("Another sandbox is now named").getByRole("link", { name: "reused" }).click();
  await pathsAre(page, "/second");
});

scenario("the log is searched by secret and by time", async (page) => {
  const injection = `[[allow]]
hosts = ["api.example.test"]
[[inject]]
hosts = ["api.example.test"]
paths = ["/keyed"]
plugin = "api-key"
secrets = { key = "example" }
env = "KEY"
config = { header = "authorization", prefix = "Bearer " }`;
  await applyPolicy("keyed", injection);
  const sandbox = await createSandbox("keyed", { policy: "keyed" });
  await curl('-H "Authorization: Bearer $KEY" https://api.example.test/keyed https://api.example.test/plain', sandbox);

  await signIn(page, keys.readOnly, "secrets");
  await page.getByRole("link", { name: "Uses of example" }).click();
  await pathsAre(page, "/keyed");
  const time = Date.parse(await row(page, "Egress", "/keyed").locator("time").getAttribute("datetime"));
  await page.getByLabel("Secret").fill("exam");
  await page.getByText("Give a whole name, such as example").waitFor();
  await page.getByLabel("Secret").fill("example");
  await page.getByLabel("Period").selectOption("Last hour");
  await page.waitForURL(/since=1h/);
  await pathsAre(page, "/keyed");

  // Half an hour off UTC, so that a confusion of the two times would show.
  const session = await page.context().newCDPSession(page);
  await session.send("Emulation.setTimezoneOverride", { timezoneId: "Asia/Kolkata" });
  const local = (seconds) => new Date(time + (seconds + 19_800) * 1000).toISOString().slice(0, 19).replace(/:00$/, "");
  await page.getByLabel("Period").selectOption("Between…");
  const [from, to] = ["From", "To"].map((label) => page.getByLabel(label, { exact: true }));
  for (const [field, outside] of [
    [from, 1],
    [to, -1],
  ]) {
    await field.fill(local(outside));
    await page.getByText("No entry matches").waitFor();
    await field.fill(local(0));
    await pathsAre(page, "/keyed");
  }
  await page.reload();
  await pathsAre(page, "/keyed");
  assert.deepEqual([await from.inputValue(), await to.inputValue()], [local(0), local(0)]);
  await assertFits(page);
});

scenario("older entries are paged through, each once", async (page) => {
  const total = 2 * PAGE_SIZE + 10;
  await curl(`'http://api.example.test/n[1-${total}]'`, await createSandbox("pages", { policy: "agent" }));
  const from = (newest) => Array.from({ length: Math.min(newest, PAGE_SIZE) }, (_, index) => `/n${newest - index}`);

  await signIn(page, keys.readOnly, "egress?sandbox=pages&verdict=denied");
  await pathsAre(page, ...from(total));
  await button(page, "Older").click();
  await pathsAre(page, ...from(total - PAGE_SIZE));
  await button(page, "Older").click();
  await pathsAre(page, ...from(10));
  assert.ok(await button(page, "Older").isDisabled());
  await button(page, "Newer").click();
  await pathsAre(page, ...from(total - PAGE_SIZE));
  await page.reload();
  await pathsAre(page, ...from(total - PAGE_SIZE));
  await button(page, "Latest").click();
  await pathsAre(page, ...from(total));
});

scenario("the live log waits while the pointer or the focus is on a row", async (page) => {
  const sandbox = await createSandbox("busy", { policy: "agent" });
  await curl("http://api.example.test/a", sandbox);
  await signIn(page, keys.readOnly, "egress?sandbox=busy");
  const offer = button(row(page, "Egress", "/a"), "Find rule");

  await offer.hover();
  await curl("http://api.example.test/b", sandbox);
  await page.getByText("held", { exact: true }).waitFor();
  assert.deepEqual(await paths(page), ["/a"]);
  await page.mouse.move(0, 0);
  await pathsAre(page, "/b", "/a");

  await offer.press("Shift+Tab");
  await curl("http://api.example.test/c", sandbox);
  await page.getByText("held", { exact: true }).waitFor();
  assert.deepEqual(await paths(page), ["/b", "/a"]);
  await page.getByLabel("Host").focus();
  await pathsAre(page, "/c", "/b", "/a");
});
