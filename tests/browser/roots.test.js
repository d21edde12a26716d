// A browser that trusts the previews' root, and a server that has stolen the edge's key.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs/promises";
import { createServer } from "node:https";
import { test } from "node:test";

import { openBrowser } from "./harness.js";

test("a certificate under the root is accepted for the previews' domain alone", async (t) => {
  const cwd = process.env.PORTHOLE_DIR;
  const { authority } = JSON.parse(await fs.readFile(`${cwd}/edge/certificates.json`));
  await fs.writeFile(`${cwd}/stolen.pem`, authority.certificate + authority.key);
  const page = await openBrowser(t);

  async function visit(kind, name) {
    const request = `req -x509 -CA stolen.pem -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout - -subj /O=thief
      -addext basicConstraints=CA:false -addext extendedKeyUsage=serverAuth -addext subjectAltName=${kind}:${name}`;
    const pem = execFileSync("openssl", request.split(/\s+/), { cwd, stdio: "pipe" });
    const server = createServer({ cert: pem, key: pem }, (_, response) => response.end("forged"));
    await once(server.listen(0, "127.0.0.1"), "listening");
    t.after(() => server.close().closeAllConnections());
    return (await page.context().newPage()).goto(`https://${name}:${server.address().port}/`);
  }

  assert.equal((await visit("DNS", "a.preview.test")).status(), 200);
  await assert.rejects(visit("DNS", "bank.test"), /ERR_CERT_/);
  await assert.rejects(visit("DNS", "app.localhost"), /ERR_CERT_/);
});
