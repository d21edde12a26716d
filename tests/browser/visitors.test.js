// What a visitor meets around an app, in every browser: links, expiry, waking, calls between ports, and forms.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { after, test } from "node:test";

import {
  IDE,
  Sandbox,
  eventually,
  fetchFrom,
  opensSocket,
  pageAt,
  porthole,
  responseUrl,
  serveOtherSites,
} from "./harness.js";
import { Tab } from "./webdriver.js";

const OTHER_SITE = IDE.replace("ide", "other");
const PWA = `
mkdir -p pwa/node_modules; cd pwa
echo '<!doctype html><head></head><h1>Offline app</h1>' >index.html
echo 'import { VitePWA } from "vite-plugin-pwa"; export default { plugins: [VitePWA()] };' >vite.config.mjs
vite build
exec vite preview`;

// Each test has a sandbox of its own, and so cookies of its own.
const tab = await Tab.open({ after });
await serveOtherSites({ after });

const linkTo = ({ url, token }) => `${pageAt(url)}&porthole_token=${token}`;
const expires = ({ expires_at }) => eventually("the token expires", () => Date.now() > Date.parse(expires_at) + 1000);

async function open(preview) {
  await tab.goto(linkTo(preview));
  await tab.shows("The app");
}

test("a link opens over HTTPS and HTTP, also from another site, and survives a reload", async () => {
  for (const [name, kind] of Object.entries({ secure: "link", plain: "http_link" })) {
    const link = (await (await Sandbox.app(name)).preview(3000))[kind];
    const url = new URL("/", link).href;
    await tab.goto(url);
    await tab.shows("Ask ops@example.test for a link");
    await tab.goto(OTHER_SITE);
    await tab.evaluate((address) => location.assign(address), link);
    await tab.shows("x-forwarded-for");
    assert.equal(await tab.url(), url);
    await tab.reload();
    await tab.shows("x-forwarded-for");
    assert.ok(await opensSocket(tab, url));
  }
});

test("a sibling and another site cannot use the visitor's access", async () => {
  const [victim, sibling] = await Promise.all([Sandbox.app("victim"), Sandbox.app("sibling")]);
  const [ours, theirs] = await Promise.all([victim.preview(3000), sibling.preview(3000)]);
  await open(ours);
  for (const home of [linkTo(theirs), OTHER_SITE]) {
    await tab.goto(home);
    await fetchFrom(tab, `${ours.url}forged`, { method: "POST", mode: "no-cors", body: "x" });
    await fetchFrom(tab, `${ours.url}forged`, { mode: "no-cors", referrerPolicy: "no-referrer" });
    assert.equal(await opensSocket(tab, ours.url), false);
  }
  assert.deepEqual((await victim.requests()).filter((line) => /forged|socket/.test(line)), []);
});

test("a stopped sandbox opens at an address with a fragment", async () => {
  const sandbox = await Sandbox.app("stopped", "sleep 3");
  const preview = await sandbox.preview(3000);
  await sandbox.act("stop");
  await tab.goto(`${linkTo(preview)}#part`);
  await tab.shows("The app");
  assert.equal(await tab.url(), `${pageAt(preview.url)}#part`);
  assert.ok((await sandbox.visits()).some(({ error }) => error === "waking"));
});

test("a new link works although a service worker answers from its cache", async () => {
  const sandbox = await Sandbox.serving("pwa", 4173, PWA);
  const { url, link } = await sandbox.preview(4173);
  await tab.goto(link);
  await tab.evaluate(() => navigator.serviceWorker.ready.then(() => true));
  await eventually("the worker controls the page", async () => {
    await tab.goto(url);
    return tab.evaluate(() => Boolean(navigator.serviceWorker.controller));
  });
  const status = () => fetchFrom(tab, `${url}data`).then((response) => response?.status, () => null);
  await sandbox.revoke();
  assert.equal(await status(), 401);

  await tab.goto((await sandbox.preview(4173)).link);
  await eventually("data requests work", async () => (await status()) === 200);
  await tab.goto(url);
  await tab.shows("Offline app");
  assert.equal(await status(), 200);
});

test("a reload says that the link has expired, and whom to ask", async () => {
  const preview = await (await Sandbox.app("expiring")).preview(3000, "--ttl", "8s");
  await open(preview);
  await expires(preview);
  await tab.reload();
  await tab.shows("This link has expired");
  await tab.shows("Ask ops@example.test for a new link");
});

test("the better of a link and a session wins", async () => {
  const sandbox = await Sandbox.app("better");
  await open(await sandbox.preview(3000));
  const short = await sandbox.preview(3000, "--ttl", "3s");
  await open(short);
  await expires(short);
  await tab.reload();
  await tab.shows("The app");
  await open(short);
  assert.equal(await tab.url(), pageAt(short.url));
});

test("a page can read its sandbox's other ports, and the edge's errors for them", async () => {
  const sandbox = await Sandbox.app("ports");
  const at = async (port) => (await sandbox.preview(port)).url;
  await open(await sandbox.preview(3000, 8080, 9090));
  const anyOrigin = responseUrl(await at(8080), "data", "Access-Control-Allow-Origin: *");
  assert.deepEqual(await fetchFrom(tab, anyOrigin), { status: 200, body: "data" });
  assert.equal((await fetchFrom(tab, await at(9091)))?.status, 401);
  const closed = await fetchFrom(tab, await at(9090));
  assert.equal(closed?.status, 502);
  assert.match(closed.body, /Nothing listens on 9090; 3000, 8080 are open\. Start the server/);

  await open(await (await Sandbox.app("curious")).preview(3000));
  assert.equal(await fetchFrom(tab, anyOrigin), null);
  assert.equal(await fetchFrom(tab, await at(9090)), null);
});

test("a tab that only gets heartbeats lets the sandbox sleep, and does not start it again", async () => {
  const sandbox = await Sandbox.app("forgotten");
  await open(await sandbox.preview(3000));
  await tab.evaluate(() => {
    const listen = () => {
      const events = new EventSource("/heartbeats");
      events.onmessage = () => (document.body.innerText = "beating");
      events.onerror = () => (events.close(), setTimeout(listen, 200));
    };
    listen();
  });
  await tab.shows("beating");
  await porthole("sandbox", "set", "forgotten", "--pause-after", "1s", "--stop-after", "3s");
  const refused = async () => (await sandbox.visits()).filter(({ error }) => error === "asleep");
  await eventually("the page has tried three times", async () => (await refused()).length >= 3);
  await sandbox.assertIs("stopped", 0);
  await tab.reload();
  await tab.shows("The app");
});

test("a stop closes a WebSocket cleanly", async () => {
  const sandbox = await Sandbox.app("closing", "export GRACEFUL=1");
  await open(await sandbox.preview(3000));
  await tab.evaluate(() => {
    const socket = new WebSocket(`wss://${location.host}/socket`);
    socket.onmessage = () => (document.body.innerText = "open");
    socket.onclose = ({ code, wasClean }) => (document.body.innerText = `closed with ${code} ${wasClean}`);
  });
  await tab.shows("open");
  await sandbox.act("stop");
  await tab.shows("closed with 1001 true");
});

test("a revoked token leaves the address bar on a public port", async () => {
  const sandbox = await Sandbox.app("public");
  const preview = await sandbox.preview(3000);
  await sandbox.revoke();
  await porthole("port", "public", "3000", "--public");
  await open(preview);
  assert.equal(await tab.url(), pageAt(preview.url));
});

test("another site's form arrives intact after one click, and nothing wakes before it", async () => {
  const sandbox = await Sandbox.app("shop");
  const preview = await sandbox.preview(3000);
  await open(preview);
  await tab.goto(OTHER_SITE);
  await sandbox.act("pause");
  await tab.evaluate((action) => {
    document.body.innerHTML = `<form method=post accept-charset=utf-8 action="${action}"><input name=submit value="é&'<b>"><button>Pay`;
  }, `${preview.url}paid?order=1`);
  await tab.click("button");
  await tab.shows(`${OTHER_SITE} sends a form`);
  await sandbox.assertIs("paused", 0);

  await tab.click("button");
  await tab.shows(createHash("sha256").update("submit=%C3%A9%26%27%3Cb%3E").digest("hex"));
  await tab.shows('"target": "/paid?order=1"');
  await tab.shows(`"origin": ["${OTHER_SITE}"]`);
});

test("a sandboxed frame loads a script from a public path", async () => {
  const sandbox = await Sandbox.app("framed");
  const preview = await sandbox.preview(3000);
  await open(preview);
  await porthole("port", "framed", "3000", "--public-path", "/respond");
  const script = responseUrl(preview.url, "document.write('it ran')", "Content-Type: text/javascript");
  await tab.enterFrame({ sandbox: "allow-scripts", srcdoc: `<body><script src="${script}"></script>` });
  await tab.shows("it ran");
});
