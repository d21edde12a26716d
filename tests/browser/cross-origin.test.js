// Cross-origin requests to a private preview, from a sibling sandbox and from another site, in a browser that holds the
// preview's cookie.
//
// As a control, the preview's own page makes each request too, and must succeed. Third-party cookies are allowed.

import assert from "node:assert/strict";
import { test } from "node:test";

import {
  EDGE_COOKIE,
  IDE,
  Sandbox,
  responseUrl,
  embed,
  fetchFrom,
  openBrowser,
  opensSocket,
  pageAt,
  serveOtherSites,
} from "./harness.js";

const [victim, sibling] = await Promise.all([Sandbox.app("victim"), Sandbox.app("sibling")]);
const [ours, theirs] = await Promise.all([victim.preview(3000), sibling.preview(3000)]);
const { url } = ours;
const OTHER_ORIGINS = { "a sibling": pageAt(theirs.url), "another site": IDE.replace("ide", "other") };

/** Adds an element to the page, and tells whether it loaded. */
function loads(page, tag, properties) {
  return page.evaluate(
    ([name, values]) =>
      new Promise((resolve) => {
        const outcomes = { onload: () => resolve(true), onerror: () => resolve(false) };
        document.body.append(Object.assign(document.createElement(name), values, outcomes));
      }),
    [tag, properties],
  );
}

/** Runs `act` in the page, and returns the response to the resulting navigation. */
async function navigate(page, act, address) {
  const [response] = await Promise.all([page.waitForNavigation(), page.evaluate(act, address)]);
  return response;
}

function submitForm(action) {
  document.body.appendChild(Object.assign(document.createElement("form"), { action, method: "post" })).submit();
}

const arrived = async (mark) => (await victim.requests()).some((request) => request.includes(mark));

/** A URL whose CORS headers let `page` read the response, so that only the edge can block the read. */
function readableBy(page, body, ...headers) {
  const cors = [`Access-Control-Allow-Origin: ${new URL(page.url()).origin}`, "Access-Control-Allow-Credentials: true"];
  return responseUrl(url, body, ...cors, ...headers);
}

/** Each attempt sends one request that contains `mark`, and resolves to whether the page got a result. */
const ATTEMPTS = {
  "read by fetch": async (page, mark) => (await fetchFrom(page, readableBy(page, mark)))?.body === mark,
  "read as a script": (page, mark) => loads(page, "script", { src: responseUrl(url, `"${mark}"`) }),
  "read as a script, with no referrer": (page, mark) =>
    loads(page, "script", { src: responseUrl(url, `"${mark}"`), referrerPolicy: "no-referrer" }),
  "write by a simple fetch": async (page, mark) =>
    (await fetchFrom(page, url + mark, { method: "POST", mode: "no-cors", body: "x" }))?.status === 200,
  "write by a preflighted fetch": async (page, mark) =>
    (await fetchFrom(page, url + mark, { method: "PUT", body: "x" }))?.status === 200,
  "write by a form": async (page, mark) => (await navigate(page, submitForm, url + mark)).ok(),
  "open a WebSocket": (page, mark) => opensSocket(page, `${url}socket?${mark}`),
  "frame it": async (page, mark) => (await (await embed(page, url + mark)).content()).includes('"target"'),
};

test("a private preview", async (root) => {
  const page = await openBrowser(root);
  await serveOtherSites(root);
  await page.goto(ours.link);
  await page.goto(theirs.link);
  let marks = 0;
  let wakes = 0;

  /** Makes the attempt from the page `home`. Returns whether the attempt worked, and its request's unique mark. */
  async function attemptFrom(home, attempt) {
    const mark = `mark-${marks++}-`;
    await page.goto(home);
    return [await attempt(page, mark), mark];
  }

  for (const [what, attempt] of Object.entries(ATTEMPTS)) {
    await root.test(`only its own page can ${what}`, async () => {
      for (const [who, home] of Object.entries({ "its own page": pageAt(url), ...OTHER_ORIGINS })) {
        const [worked, mark] = await attemptFrom(home, attempt);
        const expected = !(who in OTHER_ORIGINS);
        assert.deepEqual({ who, worked, arrived: await arrived(mark) }, { who, worked: expected, arrived: expected });
      }
    });
  }

  for (const [who, home] of Object.entries(OTHER_ORIGINS)) {
    await root.test(`${who} cannot read it from the cache`, async () => {
      const mark = `cached-${marks++}-`;
      const src = responseUrl(url, `"${mark}"`, "Cache-Control: max-age=3600", "Access-Control-Allow-Origin: *");
      for (let visit = 0; visit < 2; visit++) {
        await page.goto(pageAt(url));
        assert.ok(await loads(page, "script", { src }));
      }
      const sent = (await victim.requests()).filter((request) => request.includes(mark));
      assert.equal(sent.length, 1, "its own page is served from the cache");

      await page.goto(home);
      assert.equal(await loads(page, "script", { src }), false);
      assert.equal(await fetchFrom(page, src, { cache: "force-cache", credentials: "omit" }), null);
    });

    await root.test(`${who} cannot read from the cache what its link led the visitor to`, async () => {
      const src = responseUrl(url, `"linked-${marks++}"`, "Cache-Control: max-age=3600", "Content-Type: text/plain");
      await page.goto(home);
      assert.ok((await navigate(page, (address) => location.assign(address), src)).ok());
      await page.goto(home);
      assert.equal(await loads(page, "script", { src }), false);
    });

    await root.test(`${who} cannot wake it, except by sending the visitor there`, async () => {
      await page.goto(home);
      await victim.act("pause");
      for (const attempt of Object.values(ATTEMPTS)) {
        await attemptFrom(home, attempt);
      }
      await page.goto(home);
      await loads(page, "img", { src: `${url}image` });
      await loads(page, "link", { rel: "prefetch", href: `${url}prefetched` });
      await victim.assertIs("paused", wakes);

      await navigate(page, (address) => location.assign(address), pageAt(url));
      await page.getByRole("heading", { name: "The app" }).waitFor();
      await victim.assertIs("running", ++wakes);
    });
  }
});

test("a private preview's cookies", async (root) => {
  const page = await openBrowser(root);
  await page.goto(ours.link);
  await page.goto(theirs.link);
  await page.goto(pageAt(url, "Set-Cookie: login=ada"));

  /** Visits `address`, asserts that the edge admits the browser, and returns the cookies that the app received. */
  async function cookiesSentTo(address) {
    const response = await page.goto(address);
    assert.equal(response.status(), 200);
    return (await response.json()).headers.cookie?.[0] ?? "";
  }
  const edgeCookies = async () =>
    (await page.context().cookies()).filter(({ name }) => name.includes(EDGE_COOKIE)).map(({ value }) => value);
  // Each session has a partitioned cookie and a `SameSite=Lax` copy.
  const tokens = [ours.token, ours.token, theirs.token, theirs.token].sort();
  const assertUntouched = async () => {
    assert.deepEqual((await edgeCookies()).sort(), tokens);
    assert.equal(await cookiesSentTo(url), "login=ada");
  };

  await root.test("no guest reads the edge's cookie, on its server or in its page", async () => {
    assert.equal(await cookiesSentTo(theirs.url), "");
    assert.equal(await page.evaluate(() => document.cookie), "");
    await assertUntouched();
    assert.equal(await page.evaluate(() => document.cookie), "login=ada");
  });

  await root.test("a sibling's server can neither forge the edge's nor plant the app's", async () => {
    const cookies = [
      `${EDGE_COOKIE}=forged; Path=/; Secure; SameSite=None; Partitioned`,
      `${EDGE_COOKIE}=forged; Path=/; Secure; Domain=preview.test`,
      "login=planted; Domain=preview.test",
    ];
    await page.goto(pageAt(theirs.url, ...cookies.map((cookie) => `Set-Cookie: ${cookie}`)));
    assert.equal(await cookiesSentTo(theirs.url), "login=planted");
    await assertUntouched();
  });

  await root.test("a sibling's server cannot clear them", async () => {
    for (const kinds of ['"cookies"', '"*"']) {
      await page.goto(pageAt(theirs.url));
      await page.evaluate(() => localStorage.setItem("kept", "1"));
      await page.goto(pageAt(theirs.url, `Clear-Site-Data: ${kinds}, "storage"`));
      assert.equal(await page.evaluate(() => localStorage.length), 0, "the browser heeds the header");
      await assertUntouched();
    }
  });

  await root.test("a sibling's script can plant an app's cookie, but cannot forge or clear the edge's", async () => {
    await page.goto(pageAt(theirs.url));
    await page.evaluate((name) => {
      for (const scope of ["", "; Domain=preview.test", "; Domain=preview.test; Partitioned", "; Partitioned"]) {
        for (const pair of [`${name}=; Max-Age=0`, `=${name}=forged`, `${name.toLowerCase()}=forged`]) {
          document.cookie = `${pair}; Path=/; Secure${scope}`;
        }
        if (scope.includes("Domain")) {
          document.cookie = `${name}=forged; Path=/; Secure${scope}`;
        }
      }
      document.cookie = "planted=1; Path=/; Domain=preview.test";
    }, EDGE_COOKIE);
    assert.deepEqual((await edgeCookies()).sort(), tokens);
    assert.equal(await cookiesSentTo(url), "login=ada; planted=1");
  });
});
