// A link, opened in a browser.

import assert from "node:assert/strict";
import { test } from "node:test";

import { EDGE_COOKIE, Sandbox, responseUrl, fetchFrom, openBrowser, pageAt } from "./harness.js";

const sandbox = await Sandbox.app("web");

test("a link becomes a cookie, and leaves the address bar", async (t) => {
  const page = await openBrowser(t);
  const { url, token, expires_at } = await sandbox.preview(3000);
  assert.equal((await page.goto(url)).status(), 401);

  assert.equal((await page.goto(`${url}deep?a=1&porthole_token=${token}&b=%20#part`)).status(), 200);
  assert.equal(page.url(), `${url}deep?a=1&b=%20#part`);
  const cookies = await page.context().cookies();
  assert.deepEqual(cookies.map(({ name }) => name).sort(), [EDGE_COOKIE, `${EDGE_COOKIE}-lax`]);
  for (const cookie of cookies) {
    assert.deepEqual([cookie.domain, cookie.httpOnly], [new URL(url).hostname, true]);
    const days = (cookie.expires - Date.parse(expires_at) / 1000) / 86_400;
    assert.equal(Math.round(days), 30, "it outlasts the token, so that the edge can say that the link has expired");
  }

  const reloaded = await page.reload();
  assert.equal(reloaded.status(), 200);
  assert.ok(!(await reloaded.text()).includes(token), "the app was shown the token");
});

test("a link for two ports lets the page on one call the other", async (t) => {
  const page = await openBrowser(t);
  const api = (await sandbox.preview(8080)).url;
  // The CORS headers of an API that expects its frontend on localhost.
  const cors = ["Access-Control-Allow-Origin: http://localhost:3000", "Access-Control-Allow-Credentials: true"];
  const call = () =>
    fetchFrom(page, responseUrl(api, "saved", ...cors), { method: "PUT", headers: { "X-Needs-Preflight": "1" } });
  const open = async (...ports) => {
    const { url, token } = await sandbox.preview(...ports);
    await page.goto(`${pageAt(url)}&porthole_token=${token}`);
    assert.equal(page.url(), pageAt(url));
  };

  await open(3000);
  assert.notEqual((await call())?.status, 200);
  await open(3000, 8080);
  assert.deepEqual(await call(), { status: 200, body: "saved" });
  const calls = (await sandbox.requests()).filter((request) => request.includes("saved"));
  assert.deepEqual(calls.map((request) => request.split(" ")[0]), ["PUT"]);
});
