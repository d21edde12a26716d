// Tokens and bytes, and their sums.

import assert from "node:assert/strict";

import {
  applyPolicy,
  assertFits,
  button,
  call,
  createSandbox,
  curl,
  keys,
  row,
  rows,
  scenario,
  signIn,
} from "./dashboard-harness.js";

const SERVICE = '[[service]]\nname = "openai"\nsecret = "example"\nhosts = ["api.example.test"]';

const cells = (page, text) => row(page, "Usage", text).locator(".number").allTextContents();
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function complete(sandbox, model) {
  const body = JSON.stringify({ model, max_tokens: 50, messages: [{ role: "user", content: "word ".repeat(300) }] });
  const flags = `-H "Authorization: Bearer $OPENAI_API_KEY" --json '${body}'`;
  return curl(`${flags} https://api.example.test/v1/chat/completions`, sandbox);
}

/** The figures of a row that sums these models' use. */
function figuresOf(models) {
  const [input, output, estimated, calls] = ["input", "output", "estimated", "calls"].map((field) =>
    sum(models.map((each) => each[field])),
  );
  assert.ok(input > 0);
  return [input + output, input, output, estimated, calls].map((number) => number.toLocaleString("en"));
}

scenario("usage is summed by sandbox, by model and by label", async (page) => {
  await applyPolicy("chat", SERVICE);
  for (const [name, team, ...models] of [
    ["chat-a", "red", "small"],
    ["chat-b", "red", "small", "large", "large"],
    ["chat-c", "blue", "large"],
  ]) {
    const sandbox = await createSandbox(name, { policy: "chat", labels: { team } });
    for (const model of models) await complete(sandbox, model);
  }
  await curl("http://api.example.test/respond", await createSandbox("unlabelled", { policy: "agent" }));
  await call("DELETE", "sandboxes/chat-a");
  const usage = await call("GET", "usage");
  const modelsOf = (...wanted) => usage.filter(({ name }) => wanted.includes(name)).flatMap(({ models }) => models);

  await signIn(page, keys.readOnly, "usage");
  await row(page, "Usage", "chat-a deleted").waitFor();
  assert.match(await rows(page, "Usage").first().textContent(), /^chat-b/);
  const busiest = await cells(page, "chat-b");
  assert.deepEqual(busiest.slice(0, 5), figuresOf(modelsOf("chat-b")));
  assert.match(busiest.slice(5).join(), /^[1-9][\d.]* k?B,[1-9][\d.]* kB$/);
  await assertFits(page);

  await button(page, "By model").click();
  const large = modelsOf("chat-b", "chat-c").filter(({ model }) => model === "large");
  assert.deepEqual(await cells(page, "large"), figuresOf(large));

  await button(page, "By label").click();
  await page.getByLabel("Label").selectOption("team");
  await page.reload();
  await row(page, "Usage", "team=red · 2 sandboxes").waitFor();
  assert.deepEqual((await cells(page, "team=red")).slice(0, 5), figuresOf(modelsOf("chat-a", "chat-b")));
  await row(page, "Usage", "No team").waitFor();
  await assertFits(page);
});

scenario("a tenant sees its quota beside what it uses", async (page) => {
  await call("PATCH", "tenants/acme/quota", { sandboxes: 5, memory: "2GiB" });
  await call("POST", "sandboxes", { name: "counted", memory: "512MiB" }, keys.confined);
  await signIn(page, keys.confined, "usage");
  await row(page, "Quota", "Memory").waitFor();
  assert.deepEqual(await row(page, "Quota", "Memory").locator(".number").allTextContents(), ["0.5GiB", "2GiB"]);
  await assertFits(page);
});
