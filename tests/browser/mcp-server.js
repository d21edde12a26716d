// The MCP project's reference server behind TLS: Streamable HTTP at /mcp, and the old transport at /sse and /message.
// Arguments: an address, and a PEM file with a certificate and its key. GET /seen lists the tools that were called.

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import https from "node:https";

const load = (path) => import(`${process.env.PORTHOLE_TEST_TOOLS}/node_modules/@modelcontextprotocol/${path}`);
const { createServer } = await load("server-everything/dist/server/index.js");
const { SSEServerTransport } = await load("sdk/dist/esm/server/sse.js");
const { StreamableHTTPServerTransport } = await load("sdk/dist/esm/server/streamableHttp.js");

const seen = [];
const sessions = new Map();

async function connect(transport) {
  // The SDK keeps this listener, and calls it before its own.
  transport.onmessage = ({ method, params }) => {
    if (method === "tools/call") seen.push(params?.name);
  };
  await createServer().server.connect(transport);
  return transport;
}

async function route(request, response) {
  const { pathname, searchParams } = new URL(request.url, "https://mcp.example.test");
  const id = request.headers["mcp-session-id"] ?? searchParams.get("sessionId");
  const session = sessions.get(id);
  if (pathname === "/seen") {
    response.end(JSON.stringify(seen));
  } else if (pathname === "/mcp" && !id) {
    const transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (newId) => sessions.set(newId, transport),
    });
    await connect(transport);
    await transport.handleRequest(request, response);
  } else if (pathname === "/mcp" && session instanceof StreamableHTTPServerTransport) {
    await session.handleRequest(request, response);
  } else if (pathname === "/sse") {
    const transport = new SSEServerTransport("/message", response);
    sessions.set(transport.sessionId, transport);
    await connect(transport);
  } else if (pathname === "/message" && session instanceof SSEServerTransport) {
    await session.handlePostMessage(request, response);
  } else {
    response.writeHead(404).end();
  }
}

const [address, pemFile] = process.argv.slice(2);
const pem = readFileSync(pemFile);
https
  .createServer({ cert: pem, key: pem }, (request, response) => route(request, response).catch(() => response.destroy()))
  .listen(443, address);
