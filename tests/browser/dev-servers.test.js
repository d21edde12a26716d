// Vite and Next.js, as their own templates make them.

import assert from "node:assert/strict";
import { test } from "node:test";

import { NEXT, Sandbox, VITE, eventually, openBrowser, watchForReload } from "./harness.js";

const ACTION_PAGE = `
import { redirect } from "next/navigation";
import { writeFile } from "node:fs/promises";

async function save(form: FormData) {
  "use server";
  await writeFile("/tmp/note", String(form.get("note")));
  redirect("/");
}

export default function Page() {
  return <form action={save}><input name="note" /><button>Save</button></form>;
}`;

/** Opens the page, and waits for the first frame on its hot-reload WebSocket. */
async function openLive(page, link) {
  const connected = page.waitForEvent("websocket").then((socket) => socket.waitForEvent("framereceived"));
  await Promise.all([page.goto(link), connected]);
}

/** Waits until React has hydrated the element, which adds a `__reactProps` key. */
function hydrated(locator) {
  const isTakenOver = (element) => Object.keys(element).some((key) => key.startsWith("__reactProps"));
  return eventually("React runs the page", () => locator.evaluate(isTakenOver));
}

test("Vite: an edit reaches the open page", async (t) => {
  const sandbox = await Sandbox.serving("vite", 5173, VITE);
  t.after(() => sandbox.act("stop"));
  const page = await openBrowser(t);
  await openLive(page, (await sandbox.preview(5173)).link);
  await page.getByRole("button", { name: "Count is 0" }).click();

  await sandbox.sh("sed -i 's/Get started/Edited/' app/src/App.jsx");
  await page.getByRole("heading", { name: "Edited" }).waitFor();
  assert.equal(await page.getByRole("button").innerText(), "Count is 1", "the page kept its state");
});

test("Next.js", async (t) => {
  const sandbox = await Sandbox.serving("next", 3000, NEXT);
  const { url, link } = await sandbox.preview(3000);
  const page = await openBrowser(t);

  await t.test("renders", async () => {
    await openLive(page, link);
    await hydrated(page.getByRole("heading", { name: "To get started" }));
  });

  await t.test("an edit reaches the open page", async () => {
    const assertNotReloaded = await watchForReload(page);
    await sandbox.sh("sed -i 's/To get started/Edited/' app/page.tsx");
    await page.getByRole("heading", { name: "Edited" }).waitFor();
    await assertNotReloaded();
  });

  await t.test("runs a server action", async () => {
    await sandbox.sh(`mkdir app/note; cat >app/note/page.tsx <<'END'${ACTION_PAGE}\nEND`);
    await eventually("the new page is served", async () => (await page.goto(`${url}note`)).ok());
    await hydrated(page.locator("form"));
    await page.getByRole("textbox").fill("from the browser");
    await page.getByRole("button", { name: "Save" }).click();
    await page.waitForURL(url);
    assert.equal(await sandbox.sh("cat /tmp/note"), "from the browser");
  });
});
