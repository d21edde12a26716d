// Drives what the JavaScript SDK sends differently from the Python SDK.
import assert from "node:assert/strict";
import { CommandExitError, Sandbox, Template, TimeoutError } from "e2b";

const metadata = { "a key&=": "50% ü+/" };
const sandbox = await Sandbox.create({ metadata, envs: { GREETING: "hello" } });
const { files, commands, pty } = sandbox;
assert.deepEqual((await Sandbox.list({ query: { metadata, state: ["running", "paused"] } }).nextItems()).map((found) => found.metadata), [metadata]);
assert.equal((await sandbox.getMetrics()).length, 1);

assert.equal((await commands.run("echo $GREETING $USER")).stdout, "hello user\n");
await assert.rejects(commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
await assert.rejects(commands.run("sleep 100", { timeoutMs: 500 }), TimeoutError);
const cat = await commands.run("cat", { background: true, stdin: true });
await commands.sendStdin(cat.pid, "typed");
await commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "typed");

let screen = "";
const terminal = await pty.create({ cols: 80, rows: 24, onData: (bytes) => void (screen += Buffer.from(bytes)) });
await pty.resize(terminal.pid, { cols: 101, rows: 33 });
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /33 101/);

await files.makeDir("watched");
let report;
const seen = new Promise((resolve) => (report = resolve));
const watch = await files.watchDir("watched", report);
const written = await files.write([{ path: "watched/ü x.txt", data: "text" }, { path: "empty", data: "" }]);
assert.deepEqual(written.map((file) => file.path), ["/home/user/watched/ü x.txt", "/home/user/empty"]);
const { name, type } = await seen;
assert.deepEqual([name, type], ["ü x.txt", "create"]);
await watch.stop();
assert.equal(await files.read("empty"), "");
assert.equal(await files.exists("missing"), false);
assert.deepEqual((await files.list("watched")).map((entry) => [entry.name, entry.size, entry.owner]), [["ü x.txt", 4, "user"]]);

const form = new FormData();
form.append("file", new Blob(["uploaded"]), "ignored");
assert.equal((await fetch(await sandbox.uploadUrl("by-url", { useSignatureExpiration: 600 }), { method: "POST", body: form })).status, 200);
assert.equal(await (await fetch(await sandbox.downloadUrl("by-url"))).text(), "uploaded");

await assert.rejects(Template.build(Template().fromBaseImage(), "mine"), /porthole image add/);
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
