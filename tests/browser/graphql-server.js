// graphql-http's handler behind TLS at /graphql, with a tiny schema. It accepts gzip request bodies.
// Arguments: an address, and a PEM file with a certificate and its key. GET /seen lists the root fields that were executed.

import { readFileSync } from "node:fs";
import https from "node:https";
import { createRequire } from "node:module";
import { buffer } from "node:stream/consumers";
import { gunzipSync } from "node:zlib";

const require = createRequire(`${process.env.PORTHOLE_TEST_TOOLS}/`);
const { buildSchema } = require("graphql");
const { createHandler } = require("graphql-http");

const schema = buildSchema(`
  type Query { repository(name: String!): Repository, viewer: User }
  type Mutation { createIssue(title: String!): String, deleteRepository(name: String!): String }
  type Repository { name: String, secret: String }
  type User { login: String }
`);
const seen = [];
const recorded = (resolve) => (values, _context, field) => {
  seen.push(field.fieldName);
  return resolve(values);
};
const rootValue = {
  repository: recorded(({ name }) => ({ name, secret: `secret of ${name}` })),
  viewer: recorded(() => ({ login: "agent" })),
  createIssue: recorded(({ title }) => title),
  deleteRepository: recorded(({ name }) => name),
};
const handle = createHandler({ schema, rootValue });

async function answer(request) {
  const { url, method, headers } = request;
  if (url === "/seen") return [JSON.stringify(seen), { status: 200 }];
  if (url.split("?")[0] !== "/graphql") return [null, { status: 404 }];
  const bytes = await buffer(request);
  const body = String(headers["content-encoding"] === "gzip" ? gunzipSync(bytes) : bytes);
  return handle({ url, method, headers, body, raw: request });
}

const [address, pemFile] = process.argv.slice(2);
const pem = readFileSync(pemFile);
https
  .createServer({ cert: pem, key: pem }, async (request, response) => {
    const [body, { status, headers }] = await answer(request).catch(() => [null, { status: 400 }]);
    response.writeHead(status, headers).end(body);
  })
  .listen(443, address);
