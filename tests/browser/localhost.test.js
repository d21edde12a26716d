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
