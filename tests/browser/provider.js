// An OpenID Connect provider. Anyone can sign in under any address, and names that start with "ops" are in that group.

import { once } from "node:events";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";

const { Provider } = createRequire(`${process.env.PORTHOLE_TEST_TOOLS}/`)("oidc-provider");

export const CLIENT = { client_id: "previews", client_secret: "the-clients-secret" };

export async function startProvider(issuer, redirect_uris) {
  const provider = new Provider(issuer, {
    clients: [{ ...CLIENT, redirect_uris }],
    claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
    features: { devInteractions: { enabled: false } },
    findAccount: (_, sub) => ({
      accountId: sub,
      claims: () => ({ sub, email: sub, email_verified: true, groups: sub.startsWith("ops") ? ["ops"] : [] }),
    }),
    loadExistingGrant: async ({ oidc }) => {
      const grant = new provider.Grant({ clientId: oidc.client.clientId, accountId: oidc.session.accountId });
      grant.addOIDCScope(oidc.params.scope);
      await grant.save();
      return grant;
    },
    renderError: (context, error) => (context.body = JSON.stringify(error)),
  });
  const serve = provider.callback();
  const server = createServer(async (request, response) => {
    if (!request.url.startsWith("/interaction/")) return serve(request, response);
    if (request.method === "GET") {
      return response.setHeader("Content-Type", "text/html").end("<form method=post><input name=login><button>Log in");
    }
    const accountId = new URLSearchParams(await text(request)).get("login");
    await provider.interactionFinished(request, response, { login: { accountId } });
  });
  await once(server.listen(new URL(issuer).port, "127.0.0.1"), "listening");
  return server;
}
