// An example of the API: creates a VM and a preview link, then pauses, wakes, forks and deletes the VM.

import { once } from "node:events";
import type { IncomingMessage } from "node:http";
import { get } from "node:https";
import { text } from "node:stream/consumers";
import { rootCertificates } from "node:tls";
import createClient from "openapi-fetch";
import type { components, paths } from "./porthole.ts";

// The page differs at each boot, so a second VM that serves the same page must be a fork.
const APP = "echo boot $(cat /proc/sys/kernel/random/uuid) >index.html; exec httpd -f -p 3000";

const { PORTHOLE_URL: baseUrl, PORTHOLE_API_KEY: key } = process.env;
const image = process.argv[2];
if (!baseUrl || !key || !image) {
  console.error("usage: day.ts IMAGE, with PORTHOLE_URL and PORTHOLE_API_KEY set. IMAGE is a folder on Porthole's host.");
  process.exit(1);
}

const api = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${key}` } });
const named = (name: string) => ({ params: { path: { name } } });

function unwrap<T>({ data, error }: { data?: T; error?: components["schemas"]["Problem"] }): T {
  if (data === undefined) throw new Error(error ? `${error.code}: ${error.detail}` : "an empty response");
  return data;
}

async function linkTo(name: string): Promise<string> {
  const body = { ports: [3000], ttl: "15m" };
  return unwrap(await api.POST("/v1/sandboxes/{name}/tokens", { ...named(name), body })).link;
}

/** Fetches a link like a browser that trusts Porthole's root. With a public domain, `fetch` is enough. */
async function visit(link: string): Promise<string> {
  const ca = [...rootCertificates, unwrap(await api.GET("/v1/ca")).pem];
  const url = new URL(link);
  // Browsers resolve .localhost to loopback, but many system resolvers do not.
  const hostname = url.hostname.endsWith(".localhost") ? "127.0.0.1" : url.hostname;
  const request = get(url, { ca, hostname, headers: { Host: url.host } });
  const [page] = (await once(request, "response")) as [IncomingMessage];
  if (page.statusCode !== 200) throw new Error(await text(page));
  return (await text(page)).trim();
}

const created: string[] = [];
try {
  const command = ["sh", "-c", APP];
  const { name, state } = unwrap(await api.POST("/v1/sandboxes", { body: { name: "day", driver: "qemu", image, command } }));
  created.push(name);
  console.log(`created ${name}: ${state}`);

  const params = { path: { name }, query: { path: "notes/today" } };
  const written = unwrap(await api.PUT("/v1/sandboxes/{name}/files", { params, body: "hello", bodySerializer: (body) => body }));
  const contents = unwrap(await api.GET("/v1/sandboxes/{name}/files", { params, parseAs: "text" }));
  console.log(`its file has ${written.size} bytes: ${contents}`);

  const link = await linkTo(name);
  console.log(`its link serves: ${await visit(link)}`);

  const paused = unwrap(await api.PUT("/v1/sandboxes/{name}/state", { ...named(name), body: { state: "paused" } }));
  console.log(`${paused.state}, wakes: ${paused.wakes}`);

  await visit(link);
  const woken = unwrap(await api.GET("/v1/sandboxes/{name}", named(name)));
  console.log(`${woken.state} after a visit, wakes: ${woken.wakes}`);

  const forks = unwrap(await api.POST("/v1/sandboxes/{name}/forks", { ...named(name), body: { names: ["day-fork"] } }));
  for (const child of forks.sandboxes) {
    created.push(child.name);
    console.log(`its fork serves: ${await visit(await linkTo(child.name))}`);
  }
} finally {
  for (const name of created.reverse()) {
    console.log("deleted", unwrap(await api.DELETE("/v1/sandboxes/{name}", named(name))).name);
  }
}
