// The default domain, which needs neither DNS nor a trusted root.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Sandbox, openBrowser, opensSocket } from "./harness.js";

test("a link under .localhost opens over plain HTTP, and survives a reload", async (t) => {
  const { http_link } = await (await Sandbox.app("web")).preview(3000);
  const url = new URL("/", http_link).href;
  assert.match(url, /^http:\/\/3000-web-\w+\.preview\.localhost:/);
  const page = await openBrowser(t);
  assert.equal((await page.goto(url)).status(), 401);

  assert.equal((await page.goto(http_link)).status(), 200);
  assert.equal(page.url(), url);
  assert.equal((await page.reload()).status(), 200);
  assert.ok(await opensSocket(page, url));
});

test("a session survives without its Secure cookies, even beside one that a sibling has planted", async (t) => {
  const ours = await (await Sandbox.app("ours")).preview(3000);
  const theirs = await (await Sandbox.app("theirs")).preview(3000);
  const page = await openBrowser(t);
  await page.goto(theirs.http_link);
  await page.evaluate(() => (document.cookie = "__porthole=planted; Path=/; Domain=preview.localhost"));
  await page.goto(ours.http_link);
  const url = page.url();

  // Leave what Safari would keep.
  const kept = (await page.context().cookies()).filter(({ secure }) => !secure);
  await page.context().clearCookies();
  await page.context().addCookies(kept);
  assert.deepEqual((await page.context().cookies(url)).map(({ value }) => value).sort(), [ours.token, "planted"].sort());
  assert.equal((await page.reload()).status(), 200);
  assert.ok(await opensSocket(page, url));
  assert.equal((await page.goto(ours.url)).status(), 401);
});
