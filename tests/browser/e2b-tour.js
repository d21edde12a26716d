// A program as it would be written for E2B.
import { setTimeout } from "node:timers/promises";
import { Sandbox } from "e2b";

let sandbox = await Sandbox.create({ network: { allowPublicTraffic: true } });
await sandbox.files.write("site/index.html", "hello");
const server = await sandbox.commands.run("python3 -m http.server 8000 -d site", { background: true, timeoutMs: 0 });
await server.disconnect();

async function page() {
  for (let tries = 0; ; tries++) {
    const response = await fetch(`https://${sandbox.getHost(8000)}`);
    if (response.status !== 502 || tries === 600) return response.text();
    await setTimeout(100);
  }
}

console.log(await page());
console.log((await sandbox.commands.run('curl -sS -H "Authorization: Bearer $API_KEY" https://api.example.test/key')).stdout);
await sandbox.pause();
console.log(await sandbox.isRunning());
sandbox = await Sandbox.connect(sandbox.sandboxId);
console.log(await page());
console.log(await Sandbox.kill(sandbox.sandboxId));
