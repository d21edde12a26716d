// Sign-in at an OpenID Connect provider, in every browser: for previews, for the dashboard, and an app's own.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import fs from "node:fs/promises";
import { after, test } from "node:test";

import { Sandbox, eventually, fetchFrom, pageAt, porthole } from "./harness.js";
import { startProvider } from "./provider.js";
import { Tab } from "./webdriver.js";

const SIGN_IN = "https://signin.preview.localhost:8443";
const DASHBOARD = "http://127.0.0.1:7070";

const provider = await startProvider("http://127.0.0.1:9100", [`${SIGN_IN}/callback`, `${DASHBOARD}/dashboard/signed-in`]);
after(() => provider.close().closeAllConnections());

async function shared(name, principal) {
  const sandbox = await Sandbox.app(name);
  await porthole("share", name, "3000", "--with", principal);
  return [sandbox, (await sandbox.preview(3000)).url];
}

async function logIn(tab, address) {
  await tab.type("[name=login]", address);
  await tab.click("button");
}

test("a team's sign-in", async (root) => {
  const tab = await Tab.open(root);
  const [[first, firstUrl], [, secondUrl], [closed, closedUrl]] = await Promise.all([
    shared("first", "Ada@example.test"),
    shared("second", "@example.test"),
    shared("closed", "group:ops"),
  ]);

  await root.test("leads back to the same page, and names the visitor", async () => {
    await tab.goto(`${pageAt(firstUrl)}#part`);
    await logIn(tab, "ada@example.test");
    await tab.shows("The app");
    assert.equal(await tab.url(), `${pageAt(firstUrl)}#part`);
    assert.ok((await first.visits()).some(({ visitor, status }) => visitor === "ada@example.test" && status === 200));
  });

  await root.test("serves every shared preview, and shows no guest a credential", async () => {
    await tab.goto(secondUrl);
    await tab.shows("x-forwarded-for");
    const seen = await tab.evaluate(() => document.body.innerText + document.referrer + document.cookie);
    assert.doesNotMatch(seen, /porthole|cookie/i);
    assert.equal(await fetchFrom(tab, `${SIGN_IN}/open?to=${encodeURIComponent(firstUrl)}`), null);
  });

  await root.test("sends a token only to a preview", async () => {
    for (const target of ["https://other.localhost:8443/", firstUrl.replace(":8443", ":9000"), "javascript:1"]) {
      await tab.goto(`${SIGN_IN}/open?to=${encodeURIComponent(target)}`);
      await tab.shows("To sign in, open the address of a preview");
    }
  });

  await root.test("loses its connections when the share is taken back", async () => {
    await tab.goto(pageAt(firstUrl));
    await tab.evaluate(() => {
      const socket = new WebSocket(`wss://${location.host}/socket`);
      socket.onmessage = () => (document.body.innerText = "connected");
      socket.onclose = () => (document.body.innerText = "cut");
    });
    await tab.shows("connected");
    await porthole("share", "first", "3000", "--remove", "ada@example.test");
    await tab.shows("cut");
    await tab.reload();
    await tab.shows("This preview is not shared with ada@example.test");
  });

  await root.test("wakes nothing that is not shared, and offers another account", async () => {
    await closed.act("pause");
    await tab.goto(pageAt(closedUrl));
    await tab.shows("This preview is not shared with ada@example.test");
    await closed.assertIs("paused", 0);
    const { visitor, path, status } = (await closed.visits()).findLast(({ error }) => error === "forbidden");
    assert.deepEqual([visitor, path, status], ["ada@example.test", "/respond", 403]);
    await tab.click("main a");
    await logIn(tab, "ops1@elsewhere.test");
    await tab.shows("The app");
  });

  await root.test("opens the dashboard, which lists a preview's requests", async () => {
    await tab.goto(DASHBOARD);
    await tab.click("form a");
    await tab.click("a[href*=first]");
    await tab.shows("GET :3000/respond by ada@example.test");
    await tab.shows("no longer shared with you");
    const keys = JSON.parse(await porthole("key", "list", "--json"));
    assert.deepEqual(keys.filter((key) => key.expires_at).map((key) => key.role), ["read-only"]);
  });
});

test("the dashboard refuses a person without a role", async (t) => {
  const tab = await Tab.open(t);
  await tab.goto(DASHBOARD);
  await tab.click("form a");
  await logIn(tab, "ada@example.test");
  await tab.shows("The sign-in failed: ada@example.test");
});

for (const [name, control, method] of [["redirect", "#query", "GET"], ["post", "button", "POST"]]) {
  test(`an app's own sign-in returns by ${method}`, async (t) => {
    const read = (file) => fs.readFile(new URL(file, import.meta.url), "utf8");
    const script = `echo '{"type":"module"}' >package.json; printenv PROVIDER >provider.js; printenv APP >app.js
      until test -s url; do sleep 0.1; done; PORTHOLE_TEST_TOOLS=/opt/tools exec node app.js $(cat url)`;
    const sources = [`PROVIDER=${await read("provider.js")}`, `APP=${await read("relying-party.js")}`];
    const sandbox = await Sandbox.create(name, script, sources.flatMap((source) => ["--env", source]));
    const { url, link } = await sandbox.preview(3000);
    await sandbox.sh(`echo ${url} >url`);
    await sandbox.listens(3000);
    const forward = spawn(process.env.PORTHOLE, ["forward", name, "9200"], { stdio: "ignore" });
    t.after(() => forward.kill());
    await eventually("the provider is reachable", () => fetch("http://127.0.0.1:9200/jwks").catch(() => false));

    const tab = await Tab.open(t);
    await tab.goto(link);
    await tab.click(control);
    await logIn(tab, "ada");
    if (method === "POST") {
      await tab.shows("http://127.0.0.1:9200 sends a form");
      await tab.click("button");
    }
    await tab.shows(`Welcome by ${method}, ada`);
    assert.match(await porthole("port", name, "3000"), /public \(the app builds URLs/);
  });
}
