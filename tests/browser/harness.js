// Harness for the browser tests: sandboxes, Chromium, and third-party sites.
//
// tests/previews/browser.rs starts a Porthole for each test file, and passes it in PORTHOLE and PORTHOLE_DIR.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs/promises";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import path from "node:path";
import { setTimeout as delay } from "node:timers/promises";
import { promisify } from "node:util";

/** The one entry of `embed_origins`. Under .localhost, a page is a secure context without a certificate. */
export const IDE = "http://ide.localhost:9000";
export const EDGE_COOKIE = "__Host-porthole";

// Vite keeps its cache in the nearest node_modules, and the shared one is read-only.
export const VITE = "cp -r /opt/tools/templates/vite app; cd app; mkdir node_modules; exec vite";
export const NEXT = "cp -r /opt/tools/templates/next/. .; exec next dev";
export const DJANGO = `
python -m django startproject mysite .
python manage.py migrate
DJANGO_SUPERUSER_PASSWORD=secret python manage.py createsuperuser --no-input --username ada --email ada@example.com
exec python manage.py runserver`;

/** Far longer than any step takes on a busy machine. The timeout only keeps a broken test from hanging. */
const TIMEOUT = 120_000;
export const TOOLS = await fs.realpath(process.env.PORTHOLE_TEST_TOOLS);
const { chromium } = createRequire(`${TOOLS}/`)("playwright-core");

const run = async (program, ...args) => (await promisify(execFile)(program, args)).stdout;
export const porthole = (...args) => run(process.env.PORTHOLE, ...args);

export async function eventually(what, holds) {
  const deadline = Date.now() + TIMEOUT;
  while (!(await holds())) {
    assert.ok(Date.now() < deadline, `timed out waiting until ${what}`);
    await delay(100);
  }
}

export class Sandbox {
  constructor(name) {
    this.name = name;
  }

  /** Runs `script` with the tools on its PATH. */
  static async create(name, script, flags = []) {
    const tools = [
      ["--mount", `${TOOLS}:/opt/tools:ro`],
      ["--mount", `${TOOLS}/node_modules:/home/sandbox/node_modules:ro`],
    ];
    const command = `PATH=/opt/tools/venv/bin:/opt/tools/node/bin:~/node_modules/.bin:$PATH\n${script}`;
    await porthole("sandbox", "create", name, ...tools.flat(), ...flags, "--", "sh", "-ec", command);
    return new Sandbox(name);
  }

  /** Like `create`, but returns once `port` is open. */
  static async serving(name, port, script, flags) {
    const sandbox = await Sandbox.create(name, script, flags);
    await sandbox.listens(port);
    return sandbox;
  }

  /** Runs tests/fixtures/app.py on 3000 and 8080, after `prelude`. */
  static async app(name, prelude = "") {
    const source = await fs.readFile(new URL("../fixtures/app.py", import.meta.url), "utf8");
    const script = `${prelude}\nexec python3 -c "$APP" 127.0.0.1:3000 127.0.0.1:8080`;
    return Sandbox.serving(name, 8080, script, ["--env", `APP=${source}`]);
  }

  async listens(port) {
    const probe = `curl -s -o /dev/null localhost:${port}/favicon.ico && echo open || true`;
    try {
      await eventually(`${this.name} listens on ${port}`, () => this.sh(probe));
    } catch (cause) {
      throw new Error(`${this.name} did not start:\n${await this.output()}`, { cause });
    }
  }

  sh(script) {
    return porthole("exec", this.name, "--", "sh", "-ec", script);
  }

  /** Runs `porthole sandbox VERB` on this sandbox, such as `pause` or `stop`. */
  act(verb) {
    return porthole("sandbox", verb, this.name);
  }

  output() {
    return this.act("output");
  }

  revoke() {
    return porthole("revoke", this.name);
  }

  async show() {
    return JSON.parse(await porthole("sandbox", "show", this.name, "--json"));
  }

  /** What `porthole requests` lists. */
  async visits() {
    return JSON.parse(await porthole("requests", this.name, "--json"));
  }

  async assertIs(state, wakes) {
    const shown = await this.show();
    assert.deepEqual({ state: shown.state, wakes: shown.wakes }, { state, wakes });
  }

  /** What `porthole url` prints. */
  async preview(...args) {
    return JSON.parse(await porthole("url", this.name, ...args.map(String), "--json"));
  }

  /** The requests that app.py has received. */
  async requests() {
    return JSON.parse(await this.sh("curl -sS localhost:3000/seen"));
  }
}

/** A URL at which app.py responds with this body and these headers. */
export function responseUrl(url, body, ...headers) {
  return `${url}respond?${new URLSearchParams([["body", body], ...headers.map((header) => ["header", header])])}`;
}

/** The address of an HTML page of app.py. */
export function pageAt(url, ...headers) {
  return responseUrl(url, "<h1>The app</h1>", "Content-Type: text/html", ...headers);
}

/**
 * Opens a tab in a new browser profile, which is removed when the test `t` ends.
 *
 * The profile trusts the previews' root, because Chromium caches nothing from a site with a certificate error.
 */
export async function openBrowser(t, { blockThirdPartyCookies = false } = {}) {
  const home = await fs.mkdtemp(path.join(tmpdir(), "porthole-browser-"));
  const [roots, profile] = [`${home}/.pki/nssdb`, `${home}/profile`];
  await fs.mkdir(roots, { recursive: true });
  await fs.writeFile(`${home}/root.pem`, await porthole("ca"));
  await run("certutil", "-d", `sql:${roots}`, "-N", "--empty-password");
  await run("certutil", "-d", `sql:${roots}`, "-A", "-n", "porthole", "-t", "C,,", "-i", `${home}/root.pem`);

  await fs.mkdir(`${profile}/Default`, { recursive: true });
  const preferences = { profile: { cookie_controls_mode: blockThirdPartyCookies ? 1 : 0 } };
  await fs.writeFile(`${profile}/Default/Preferences`, JSON.stringify(preferences));

  const browser = await chromium.launchPersistentContext(profile, {
    executablePath: (await run("sh", "-c", "command -v chromium")).trim(),
    env: { PATH: process.env.PATH, HOME: home },
    args: ["--disable-gpu", "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND"],
  });
  t.after(async () => {
    await browser.close();
    await fs.rm(home, { recursive: true, maxRetries: 5 });
  });
  browser.setDefaultTimeout(TIMEOUT);
  return browser.pages()[0];
}

/** Serves an empty page on the IDE's port, under any name, for as long as the test `t` lasts. */
export async function serveOtherSites(t) {
  const server = createServer((_, response) => response.setHeader("Content-Type", "text/html").end("<body>"));
  await once(server.listen(new URL(IDE).port, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
}

/** Adds an iframe to the page, and returns its frame once that has loaded. */
export async function embed(page, src) {
  const element = await page.evaluateHandle((address) => {
    const frame = Object.assign(document.createElement("iframe"), { src: address, width: 1200, height: 680 });
    return new Promise((resolve) => {
      frame.onload = () => resolve(frame);
      document.body.replaceChildren(frame);
    });
  }, src);
  return element.contentFrame();
}

/** Runs `fetch` with credentials in a page or frame. Resolves to `null` if the browser blocks the response. */
export function fetchFrom(page, url, options = {}) {
  return page.evaluate(
    ([address, init]) =>
      fetch(address, { credentials: "include", ...init }).then(
        async (response) => ({ status: response.status, body: await response.text() }),
        () => null,
      ),
    [url, options],
  );
}

/** Whether a page can open app.py's WebSocket. */
export function opensSocket(page, url) {
  return page.evaluate(
    (address) =>
      new Promise((resolve) => {
        const socket = new WebSocket(address);
        socket.onmessage = () => resolve(true);
        socket.onclose = () => resolve(false);
      }),
    `${url.replace("http", "ws")}socket`,
  );
}

/** Returns a function that asserts that the page or frame has not reloaded since this call. */
export async function watchForReload(page) {
  await page.evaluate(() => (window.isSameDocument = true));
  return async () => assert.ok(await page.evaluate(() => window.isSameDocument), "the page was reloaded");
}
