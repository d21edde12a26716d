// The charts, and what the page shows while control is away and after it restarts.

import assert from "node:assert/strict";

import {
  button,
  call,
  curl,
  keys,
  poll,
  porthole,
  refresh,
  row,
  rows,
  scenario,
  signIn,
  watchWrites,
} from "./dashboard-harness.js";
import { eventually } from "./harness.js";

const ENTRIES_KEPT = 200;
/** The page needs 5 s at most. A read times out after 30 s. */
const NOTICE_MS = 15_000;

const controlPid = async () => (await porthole("status")).roles.find(({ role }) => role === "control").pid;

scenario("the charts show what has happened", async (page) => {
  await signIn(page, keys.readOnly);
  await page.getByLabel("Period").selectOption("Last hour");
  for (const title of ["Preview requests", "Mean wake time", "Bytes", "Denied egress"]) {
    const chart = page.getByRole("figure", { name: title });
    await chart.locator("rect.bar").first().waitFor();
    assert.match(await chart.locator("strong").textContent(), /[1-9]/);
  }
  await page.getByRole("img", { name: "Bytes over time" }).press("ArrowLeft");
  await page
    .getByRole("figure", { name: "Bytes" })
    .getByText(/^At \d/)
    .waitFor();
});

scenario("the egress log is bounded, can be held, and resumes after an outage", async (page) => {
  await signIn(page, keys.readOnly, "egress?verdict=denied");
  await curl(`'http://api.example.test/flood[1-${ENTRIES_KEPT + 50}]'`);
  await row(page, "Egress", `/flood${ENTRIES_KEPT + 50}`).waitFor();
  assert.equal(await rows(page, "Egress").count(), ENTRIES_KEPT);

  await button(page, "Hold").click();
  await page.context().setOffline(true);
  process.kill(await controlPid(), "SIGKILL");
  await page.getByText("Porthole does not answer").waitFor();
  await eventually("control is back", () => porthole("status").catch(() => false));
  await curl("http://api.example.test/meanwhile");

  const resumed = page.waitForResponse(/\/v1\/log\?.*after=\d/);
  await page.context().setOffline(false);
  await refresh(page);
  await resumed;
  await page.getByText("Porthole does not answer").waitFor({ state: "hidden" });
  assert.equal(await page.getByText("/meanwhile").count(), 0);
  await button(page, "Hold").click();
  await row(page, "Egress", "/meanwhile").waitFor();
  assert.equal(new Set(await rows(page, "Egress").allTextContents()).size, ENTRIES_KEPT);
});

scenario("a hung control is noticed in seconds, and no order is left waiting for it", async (page) => {
  await signIn(page, keys.admin, "sandboxes/app");
  await button(page, "Pause app").click({ trial: true });
  const [writes, pid] = [watchWrites(page), await controlPid()];
  process.kill(pid, "SIGSTOP");
  try {
    await poll(page);
    await page.getByText("This is what it last said").waitFor({ timeout: NOTICE_MS });
    await button(page, "Pause app").click();
    await page.getByText("Nothing was done, because Porthole does not answer").waitFor();
  } finally {
    process.kill(pid, "SIGCONT");
  }
  await page.getByText("This is what it last said").waitFor({ state: "hidden" });
  assert.deepEqual(await writes(), []);
});

scenario("the charts show no figure for the time before control started", async (page) => {
  await eventually("control has counted an interval", async () => (await call("GET", "stats")).length);
  await signIn(page, keys.readOnly);
  await page.getByText("since control started at").waitFor();
  const chart = page.getByRole("figure", { name: "Denied egress" });
  await chart.locator("rect.unknown").hover();
  await chart.getByText("No data").waitFor();
  assert.equal(await chart.locator("strong").count(), 0);
});
