// A button does what the user saw on it, and no button is offered that would fail.

import assert from "node:assert/strict";
import { isDeepStrictEqual } from "node:util";

import {
  DASHBOARD,
  app,
  button,
  call,
  clickOnChange,
  createSandbox,
  keys,
  listIs,
  porthole,
  refresh,
  scenario,
  signIn,
  watchWrites,
} from "./dashboard-harness.js";
import { eventually } from "./harness.js";

scenario("a double click on Pause, or a held Enter, only pauses", async (page) => {
  await createSandbox("twice");
  await signIn(page, keys.sandboxes, "sandboxes/twice");
  const writes = watchWrites(page);
  await button(page, "Pause twice").click();
  await button(page, "Resume twice").click({ trial: true });
  await page.mouse.down({ clickCount: 2 });
  await page.mouse.up({ clickCount: 2 });
  assert.equal((await writes()).length, 1);

  await button(page, "Resume twice").focus();
  await page.keyboard.down("Enter");
  await button(page, "Pause twice").click({ trial: true });
  await page.keyboard.down("Enter");
  assert.equal((await writes()).length, 2);
});

scenario("a button that has just changed or moved ignores a click", async (page) => {
  const sandbox = await createSandbox("moved-b");
  await signIn(page, keys.sandboxes, "sandboxes?search=moved");
  const writes = watchWrites(page);
  await clickOnChange(button(page, "Pause moved-b"), "Resume", () => sandbox.act("pause"));
  await page.getByText("had just moved or changed").waitFor();
  await clickOnChange(button(page, "Resume moved-b"), "moved-a", () => createSandbox("moved-a"));
  await listIs(page, "moved-a", "moved-b");
  assert.deepEqual(await writes(), []);
});

scenario("a sandbox's row stays under the pointer", async (page) => {
  for (const name of ["aim-b", "aim-c"]) await createSandbox(name);
  await signIn(page, keys.sandboxes, "sandboxes?search=aim");
  await button(page, "Pause aim-c").hover();
  await call("DELETE", "sandboxes/aim-b");
  await createSandbox("aim-a");
  await refresh(page);
  await listIs(page, "aim-b", "aim-c", "aim-a");
  assert.equal(await page.locator("button:hover").getAttribute("aria-label"), "Pause aim-c");
  assert.equal(await button(page, "Pause aim-b").count(), 0);

  await page.mouse.move(0, 0);
  await refresh(page);
  await listIs(page, "aim-a", "aim-c");
});

scenario("nothing that would fail is offered, and the page says why", async (page, t) => {
  async function assertOffers(reason, ...wanted) {
    await refresh(page);
    await page.getByText(reason).first().waitFor();
    // The heading and the ports refresh separately.
    const buttons = page.locator("main > .toolbar, .halves").getByRole("button");
    const offersOnly = async () => isDeepStrictEqual(new Set(await buttons.allTextContents()), new Set(wanted));
    await eventually(`"${reason}" leaves only ${wanted}`, offersOnly);
  }

  await signIn(page, keys.admin, "sandboxes/app");
  await button(page, "Open port 3000").waitFor();
  await call("POST", "quarantine", { name: "app" });
  await assertOffers("It is in quarantine");
  await call("POST", "release", { name: "app" });

  t.after(() => call("PUT", "sandboxes/app/state", { state: "running" }));
  t.after(() => call("PATCH", "sandboxes/app", { sleep: { wake: true } }));
  await call("PATCH", "sandboxes/app", { sleep: { wake: false } });
  await app.act("pause");
  await assertOffers("It is not running, and traffic does not wake it", "Resume", "Copy link");

  await createSandbox("outside", { driver: "external" });
  await page.goto(`${DASHBOARD}#/sandboxes/outside`);
  await assertOffers("It has no hook", "Copy link");

  await createSandbox("silent");
  await call("PATCH", "sandboxes/silent/ports/4000", { public: true });
  await page.goto(`${DASHBOARD}#/sandboxes/silent`);
  await assertOffers("not listening", "Pause", "Copy link");

  // The supervisor restarts a host too fast for a poll to see.
  const { roles } = await porthole("status");
  const json = { roles: roles.map((each) => ({ ...each, ready: each.role !== "host" })) };
  await page.route("**/v1/status", (route) => route.fulfill({ json }));
  await refresh(page);
  await assertOffers("Its host is not ready", "Copy link");
});
