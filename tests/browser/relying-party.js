// An app that builds its `redirect_uri` from the request. Its provider runs beside it. The argument is its public URL.

import { createServer } from "node:http";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";

import { CLIENT, startProvider } from "./provider.js";

const client = createRequire(`${process.env.PORTHOLE_TEST_TOOLS}/`)("openid-client");
const ISSUER = "http://127.0.0.1:9200";

await startProvider(ISSUER, [`${process.argv[2]}callback`]);
const options = { execute: [client.allowInsecureRequests] };
const basic = client.ClientSecretBasic(CLIENT.client_secret);
const config = await client.discovery(new URL(ISSUER), CLIENT.client_id, undefined, basic, options);

async function serve(request, response) {
  const url = new URL(request.url, `${request.headers["x-forwarded-proto"] ?? "http"}://${request.headers.host}`);
  if (url.pathname === "/login") {
    const [state, response_mode] = [client.randomState(), url.searchParams.get("mode")];
    const parameters = { redirect_uri: `${url.origin}/callback`, scope: "openid", state, response_mode };
    const location = client.buildAuthorizationUrl(config, parameters).href;
    response.writeHead(302, { location, "set-cookie": `state=${state}` }).end();
  } else if (url.pathname === "/callback") {
    const { method, headers } = request;
    const returned = method === "POST" ? new Request(url, { method, headers, body: await text(request) }) : url;
    const expectedState = headers.cookie.match(/state=([\w-]+)/)[1];
    const tokens = await client.authorizationCodeGrant(config, returned, { expectedState });
    response.end(`Welcome by ${method}, ${tokens.claims().sub}`);
  } else {
    response.end("<a href=/login?mode=query id=query>Log in</a> <form method=post action=/login?mode=form_post><button>Log in");
  }
}

createServer((request, response) => {
  response.setHeader("Content-Type", "text/html");
  serve(request, response).catch((error) => response.writeHead(500).end(error.stack));
}).listen(3000, "127.0.0.1");
