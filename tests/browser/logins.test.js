// JupyterLab and Django, which have logins, cookies and framing rules of their own: in a tab, and in a web IDE.

import assert from "node:assert/strict";
import { test } from "node:test";

import {
  DJANGO,
  IDE,
  Sandbox,
  embed,
  eventually,
  fetchFrom,
  openBrowser,
  pageAt,
  serveOtherSites,
  watchForReload,
} from "./harness.js";

const [django, jupyter, app] = await Promise.all([
  Sandbox.serving("django", 8000, DJANGO),
  Sandbox.serving("jupyter", 8888, "exec python -m jupyterlab"),
  Sandbox.app("web"),
]);

async function djangoLink() {
  const { url, token } = await django.preview(8000);
  return `${url}admin/?porthole_token=${token}`;
}

async function logInToDjango(page) {
  await page.getByLabel("Username").fill("ada");
  await page.locator("[name=password]").fill("secret");
  await page.getByRole("button", { name: "Log in" }).click();
  await page.getByRole("heading", { name: "Site administration" }).waitFor();
}

/**
 * A link with both Jupyter's token and the edge's. Each test passes its own workspace, so that tests share no state.
 */
async function jupyterLink(workspace) {
  const { url, token } = await jupyter.preview(8888);
  const [, own] = (await jupyter.output()).match(/\?token=([0-9a-f]+)/);
  return `${url}lab/workspaces/${workspace}?token=${own}&porthole_token=${token}`;
}

async function runCell(page) {
  await page.locator(".jp-LauncherCard[data-category=Notebook]").first().click();
  // JupyterLab silently ignores a cell that runs before the kernel is ready.
  await page.getByText("Python 3 (ipykernel) | Idle").waitFor();
  await page.locator(".jp-Notebook .cm-content").fill("6 * 7");
  await page.locator(".jp-Notebook .cm-content").press("Shift+Enter");
  await page.locator(".jp-OutputArea-output", { hasText: "42" }).waitFor();
}

async function openIde(t, blockThirdPartyCookies = true) {
  const page = await openBrowser(t, { blockThirdPartyCookies });
  await serveOtherSites(t);
  await page.goto(IDE);
  return page;
}

test("Django's admin accepts a login", async (t) => {
  const page = await openBrowser(t);
  await page.goto(await djangoLink());
  await logInToDjango(page);
});

test("JupyterLab runs a cell", async (t) => {
  const page = await openBrowser(t);
  await page.goto(await jupyterLink("tab"));
  await runCell(page);
});

for (const isBlocked of [false, true]) {
  test(`control: a frame ${isBlocked ? "loses" : "keeps"} a third-party cookie, as the setting says`, async (t) => {
    const frame = await embed(await openIde(t, isBlocked), IDE.replace("ide", "other"));
    const kept = await frame.evaluate(() => {
      document.cookie = "plain=1; SameSite=None; Secure";
      return document.cookie;
    });
    assert.equal(kept, isBlocked ? "" : "plain=1");
  });
}

test("Django's admin accepts a login in the IDE's frame", async (t) => {
  // Django redirects with `Referrer-Policy: same-origin`, which would hide the embedding origin from the edge.
  const frame = await embed(await openIde(t), await djangoLink());
  assert.equal(await frame.title(), "Log in | Django site admin");
  await logInToDjango(frame);
});

test("JupyterLab runs a cell in the IDE's frame", async (t) => {
  await runCell(await embed(await openIde(t), await jupyterLink("frame")));
});

test("the IDE renews the token without a reload", async (t) => {
  const ide = await openIde(t);
  const { url, token } = await app.preview(3000);
  const frame = await embed(ide, `${pageAt(url)}&porthole_token=${token}`);
  const assertNotReloaded = await watchForReload(frame);
  const status = async () => (await fetchFrom(frame, url))?.status;
  assert.equal(await status(), 200);

  await app.revoke();
  await eventually("the old token is refused", async () => (await status()) === 401);
  const renewed = await fetchFrom(ide, `${url}.porthole/session?porthole_token=${(await app.preview(3000)).token}`);
  assert.equal(renewed?.status, 204);
  assert.equal(await status(), 200);
  await assertNotReloaded();
});
