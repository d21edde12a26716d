// A WebDriver client, for the tests that run in every browser. PORTHOLE_TEST_BROWSER names the browser.

import { spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import path from "node:path";

import { TOOLS, eventually } from "./harness.js";

export const BROWSER = process.env.PORTHOLE_TEST_BROWSER ?? "chromium";

const CHROMIUM_FLAGS = [
  "--headless",
  "--disable-gpu",
  "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ...(process.getuid() === 0 ? ["--no-sandbox"] : []),
];

/** Each browser's driver, and its capabilities. */
const DRIVERS = {
  chromium: [["chromedriver"], { "goog:chromeOptions": { args: CHROMIUM_FLAGS } }],
  firefox: [[`${TOOLS}/geckodriver/bin/geckodriver`], { "moz:firefoxOptions": { args: ["-headless"] } }],
  webkit: [["xvfb-run", "--auto-servernum", "WebKitWebDriver"], {}],
};

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

async function call(url, method, body) {
  const headers = { "Content-Type": "application/json", Connection: "close" };
  const response = await fetch(url, { method, headers, body: JSON.stringify(body) });
  const { value } = await response.json();
  if (!response.ok) throw new Error(`${value.error}: ${value.message}`);
  return value;
}

export class Tab {
  constructor(session) {
    this.session = session;
  }

  /** Opens a browser with a new profile, which is removed when the test `t` ends. */
  static async open(t) {
    const [[program, ...args], capabilities] = DRIVERS[BROWSER];
    const [home, port] = [await fs.mkdtemp(path.join(tmpdir(), "porthole-browser-")), await freePort()];
    const env = { PATH: process.env.PATH, HOME: home };
    const driver = spawn(program, [...args, `--port=${port}`], { env, detached: true, stdio: "ignore" });
    const tab = new Tab();
    t.after(async () => {
      await call(tab.session, "DELETE").catch(() => {});
      process.kill(-driver.pid);
      await fs.rm(home, { recursive: true, maxRetries: 5 });
    });
    const root = `http://127.0.0.1:${port}`;
    await eventually("the driver listens", () => call(`${root}/status`, "GET").catch(() => false));
    const alwaysMatch = { acceptInsecureCerts: true, timeouts: { script: 120_000 }, ...capabilities };
    const { sessionId } = await call(`${root}/session`, "POST", { capabilities: { alwaysMatch } });
    tab.session = `${root}/session/${sessionId}`;
    return tab;
  }

  send(command, body = {}) {
    return call(`${this.session}/${command}`, "POST", body);
  }

  goto(url) {
    return this.send("url", { url });
  }

  reload() {
    return this.send("refresh");
  }

  url() {
    return this.evaluate(() => location.href);
  }

  /** Runs a function in the page. It has the signature of Playwright's, so the harness's functions take either. */
  evaluate(script, argument = null) {
    return this.send("execute/sync", { script: `return (${script})(arguments[0])`, args: [argument] });
  }

  /** Waits until `script` returns a true value, on this page or one that replaces it. */
  async waitUntil(what, script, argument) {
    try {
      await eventually(what, () => this.evaluate(script, argument).catch(() => false));
    } catch (cause) {
      const page = await this.evaluate(() => `${location.href}\n${document.body.innerText}`);
      throw new Error(`the page is ${page}`, { cause });
    }
  }

  shows(text) {
    return this.waitUntil(`the page shows ${text}`, (part) => document.body.innerText.includes(part), text);
  }

  async find(selector) {
    await this.waitUntil(`the page has ${selector}`, (css) => Boolean(document.querySelector(css)), selector);
    return this.send("element", { using: "css selector", value: selector });
  }

  async click(selector) {
    await this.send(`element/${Object.values(await this.find(selector))}/click`);
  }

  async type(selector, text) {
    await this.send(`element/${Object.values(await this.find(selector))}/value`, { text });
  }

  /** Adds an iframe to the page, and sends later commands to that frame. */
  async enterFrame(properties) {
    await this.evaluate((all) => void document.body.append(Object.assign(document.createElement("iframe"), all)), properties);
    await this.send("frame", { id: await this.find("iframe") });
  }
}
