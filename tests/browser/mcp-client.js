// Runs in a sandbox. Lists the tools at MCP_URL with the MCP project's SDK, and calls each tool in MCP_CALLS.
// A URL that ends in /sse gets the old transport. Only a 403 counts as a refusal: any other failure ends the script.
import { Client, SSEClientTransport, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const ARGUMENTS = { echo: { message: "hello" }, "get-sum": { a: 1, b: 2 } };

let status;
async function recordingFetch(target, options) {
  const response = await fetch(target, options);
  if (options?.method === "POST") status = response.status;
  return response;
}

const url = new URL(process.env.MCP_URL);
const Transport = url.pathname.endsWith("/sse") ? SSEClientTransport : StreamableHTTPClientTransport;
const client = new Client({ name: "porthole-tests", version: "1" });
await client.connect(new Transport(url, { fetch: recordingFetch }));
const { tools } = await client.listTools();
console.log(tools.map((tool) => tool.name).sort().join(" "));

for (const name of process.env.MCP_CALLS?.match(/\S+/g) ?? []) {
  status = undefined;
  try {
    const result = await client.callTool({ name, arguments: ARGUMENTS[name] ?? {} });
    if (result.isError) throw new Error(JSON.stringify(result));
    console.log(`${name} ok`);
  } catch (error) {
    if (status !== 403) throw error;
    console.log(`${name} refused`);
  }
}
await client.close();
