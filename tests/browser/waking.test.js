// What a browser gets while a sandbox wakes.

import assert from "node:assert/strict";
import { test } from "node:test";

import { IDE, Sandbox, responseUrl, embed, fetchFrom, openBrowser, pageAt, serveOtherSites } from "./harness.js";

/** A stopped sandbox whose server starts so slowly that the edge shows the waking page. */
async function slowStarter(name) {
  const sandbox = await Sandbox.app(name, "sleep 3");
  const { url, token } = await sandbox.preview(3000);
  await sandbox.act("stop");
  return { sandbox, url, link: `${pageAt(url)}&porthole_token=${token}` };
}

/** Returns a list that collects the edge's error code, or else the status, of each later navigation. */
function recordPages(page) {
  const shown = [];
  page.on("response", (response) => {
    if (response.request().isNavigationRequest() && response.status() !== 303) {
      shown.push(response.headers()["porthole-error"] ?? response.status());
    }
  });
  return shown;
}

test("a navigation gets a waking page that reloads itself", async (t) => {
  const { sandbox, url, link } = await slowStarter("tab");
  const page = await openBrowser(t);
  const shown = recordPages(page);
  await page.goto(link, { waitUntil: "commit" });
  await page.getByRole("heading", { name: "The app" }).waitFor();
  assert.deepEqual(shown, ["waking", 200]);
  assert.equal(page.url(), pageAt(url));
  await sandbox.assertIs("running", 1);
});

test("the IDE's frame gets the waking page too", async (t) => {
  const { link } = await slowStarter("frame");
  const page = await openBrowser(t, { blockThirdPartyCookies: true });
  await serveOtherSites(t);
  await page.goto(IDE);
  const shown = recordPages(page);
  await (await embed(page, link)).getByRole("heading", { name: "The app" }).waitFor();
  assert.deepEqual(shown, ["waking", 200]);
});

test("a fetch waits for the wake, and gets the app's response", async (t) => {
  const sandbox = await Sandbox.app("held", "sleep 3");
  const { url, token } = await sandbox.preview(3000);
  const page = await openBrowser(t);
  await page.goto(`${pageAt(url)}&porthole_token=${token}`);
  await sandbox.act("stop");

  const response = await fetchFrom(page, responseUrl(url, "awake"), { headers: { Accept: "text/html" } });
  assert.deepEqual(response, { status: 200, body: "awake" });
  await sandbox.assertIs("running", 1);
});
