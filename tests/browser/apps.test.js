// Real apps, with their default settings, in every browser.

import assert from "node:assert/strict";
import { after, test } from "node:test";

import { DJANGO, NEXT, Sandbox, VITE, eventually, porthole } from "./harness.js";
import { Tab } from "./webdriver.js";

const GRADIO = `GRADIO_ANALYTICS_ENABLED=False exec /opt/tools/apps/bin/python -c '
import gradio
with gradio.Blocks() as app:
    name, greeting, visits = gradio.Textbox(elem_id="name"), gradio.Markdown(), gradio.State(0)
    gradio.Button("Greet", elem_id="greet").click(lambda name, n: (f"Hello {name} {n}", n + 1), [name, visits], [greeting, visits])
app.launch()'`;
const STREAMLIT = `echo 'import streamlit; streamlit.write("Pressed" if streamlit.button("Press") else "Waiting")' >app.py
exec /opt/tools/apps/bin/python -m streamlit run app.py --server.headless true --browser.gatherUsageStats false`;

const tab = await Tab.open({ after });

/** Opens the app at `target`, runs `use`, and checks which host name the edge has chosen. */
function appTest(name, port, script, host, use, target = async () => "?") {
  test(name, async (t) => {
    const sandbox = await Sandbox.serving(name, port, script);
    t.after(() => tab.goto("about:blank").then(() => sandbox.act("delete")));
    const { url, token } = await sandbox.preview(port);
    await tab.goto(`${url}${await target(sandbox)}porthole_token=${token}`);
    await use(sandbox);
    assert.equal(JSON.parse(await porthole("port", name, String(port), "--json")).host, host);
  });
}

appTest("gradio", 7860, GRADIO, "public", async (sandbox) => {
  await tab.type("#name textarea, #name input", "Ada");
  await tab.click("#greet");
  await tab.shows("Hello Ada 0");
  const isStyled = () => getComputedStyle(document.body).getPropertyValue("--primary-500") !== "";
  await tab.waitUntil("the theme has loaded", isStyled);

  await porthole("sandbox", "set", "gradio", "--pause-after", "3s");
  await eventually("the open tab lets it sleep", async () => (await sandbox.show()).state === "paused");
  await tab.click("#greet");
  await tab.shows("Hello Ada 1");
});

appTest("streamlit", 8501, STREAMLIT, "localhost", async (sandbox) => {
  await tab.click(".stButton button");
  await tab.shows("Pressed");

  await porthole("sandbox", "set", "streamlit", "--pause-after", "2s", "--stop-after", "5s");
  const refused = async () => (await sandbox.visits()).filter(({ error }) => error === "asleep");
  await eventually("the page has tried often to reconnect", async () => (await refused()).length >= 8);
  await sandbox.assertIs("stopped", 0);
  await porthole("sandbox", "set", "streamlit", "--pause-after", "never", "--stop-after", "never");
  await tab.reload();
  await tab.shows("Waiting");
});

appTest("vite", 5173, VITE, "localhost", async (sandbox) => {
  await tab.shows("Get started");
  await eventually("hot reload connects", async () => (await sandbox.visits()).some(({ status }) => status === 101));
  await sandbox.sh("sed -i 's/Get started/Edited/' app/src/App.jsx");
  await tab.shows("Edited");
});

appTest("next", 3000, NEXT, "localhost", async (sandbox) => {
  await tab.shows("To get started");
  await eventually("hot reload connects", async () => (await sandbox.visits()).some(({ status }) => status === 101));
  await sandbox.sh("sed -i 's/To get started/Edited/' app/page.tsx");
  await tab.shows("Edited");
});

async function logInToDjango() {
  await tab.type("[name=username]", "ada");
  await tab.type("[name=password]", "secret");
  await tab.click("[type=submit]");
  await tab.shows("Site administration");
}
appTest("django", 8000, DJANGO, "localhost", logInToDjango, async () => "admin/?");

async function startKernel() {
  await tab.click(".jp-LauncherCard[data-category=Notebook]");
  await tab.shows("Python 3 (ipykernel) | Idle");
}
const withJupytersToken = async (sandbox) => `lab${(await sandbox.output()).match(/\?token=[0-9a-f]+/)}&`;
appTest("jupyter", 8888, "exec python -m jupyterlab", "localhost", startKernel, withJupytersToken);
