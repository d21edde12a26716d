// A platform's day: create, link, pause, wake, fork, delete.

import { once } from "node:events";
import type { IncomingMessage } from "node:http";
import { get } from "node:https";
import { text } from "node:stream/consumers";
import { rootCertificates } from "node:tls";
import createClient from "openapi-fetch";
import type { components, paths } from "./porthole.js";

// Its page is new at each boot, so only a fork can serve the same.
const APP = "echo boot $(cat /proc/sys/kernel/random/uuid) >index.html; exec httpd -f -p 3000";

const { PORTHOLE_URL: baseUrl, PORTHOLE_API_KEY: key } = process.env;
const image = process.argv[2];
if (!baseUrl || !key || !image) {
  console.error("usage: day.js IMAGE, with PORTHOLE_URL and PORTHOLE_API_KEY set. IMAGE is a folder on Porthole's host.");
  process.exit(1);
}

const api = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${key}` } });
const named = (name: string) => ({ params: { path: { name } } });

function done<T>({ data, error }: { data?: T; error?: components["schemas"]["Problem"] }): T {
  if (data === undefined) throw new Error(error ? `${error.code}: ${error.detail}` : "an empty answer");
  return data;
}

async function linkTo(name: string): Promise<string> {
  const body = { ports: [3000], ttl: "15m" };
  return done(await api.POST("/v1/sandboxes/{name}/tokens", { ...named(name), body })).link;
}

/** Fetches a link as a browser would that trusts Porthole's root. With a public domain, `fetch` is enough. */
async function visit(link: string): Promise<string> {
  const ca = [...rootCertificates, done(await api.GET("/v1/ca")).pem];
  const url = new URL(link);
  // Browsers know where .localhost is, and many resolvers do not.
  const hostname = url.hostname.endsWith(".localhost") ? "127.0.0.1" : url.hostname;
  const request = get(url, { ca, hostname, headers: { Host: url.host } });
  const [page] = (await once(request, "response")) as [IncomingMessage];
  if (page.statusCode !== 200) throw new Error(await text(page));
  return (await text(page)).trim();
}

const made: string[] = [];
try {
  const command = ["sh", "-c", APP];
  const { name, state } = done(await api.POST("/v1/sandboxes", { body: { name: "day", driver: "qemu", image, command } }));
  made.push(name);
  console.log(`created ${name}: ${state}`);

  const link = await linkTo(name);
  console.log(`its link serves: ${await visit(link)}`);

  const paused = done(await api.PUT("/v1/sandboxes/{name}/state", { ...named(name), body: { state: "paused" } }));
  console.log(`${paused.state}, wakes: ${paused.wakes}`);

  await visit(link);
  const woken = done(await api.GET("/v1/sandboxes/{name}", named(name)));
  console.log(`${woken.state} after a visit, wakes: ${woken.wakes}`);

  const forks = done(await api.POST("/v1/sandboxes/{name}/forks", { ...named(name), body: { names: ["day-fork"] } }));
  for (const child of forks.sandboxes) {
    made.push(child.name);
    console.log(`its fork serves: ${await visit(await linkTo(child.name))}`);
  }
} finally {
  for (const name of made.reverse()) {
    console.log("deleted", done(await api.DELETE("/v1/sandboxes/{name}", named(name))).name);
  }
}
