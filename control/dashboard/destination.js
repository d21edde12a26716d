// Describes where a look-up, a connection or a request goes.

/** @import { Destination } from "./model.js" */

import { html } from "./dom.js";
import { count } from "./format.js";
import { muted } from "./widgets.js";

/** @param {Destination} attempt */
export function destination(attempt) {
  const { protocol, method, host, port, path, status, count: times = 1, mcp_tools: tools = [], graphql = [] } = attempt;
  const authority = port && host?.includes(":") ? `[${host}]` : (host ?? "many hosts");
  return html(
    "div",
    { class: "address" },
    muted(`${protocol} `, method && `${method} `),
    html("b", {}, authority),
    port ? muted(`:${port}`) : null,
    path,
    status ? muted(` → ${status}`) : null,
    times > 1 && muted(` ×${count(times)}`),
    tools.length > 0 && html("div", {}, muted("MCP "), tools.join(", ")),
    graphql.length > 0 && html("div", {}, muted("GraphQL "), graphql.join(", ")),
  );
}
