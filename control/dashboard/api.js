// Calls the HTTP API with this tab's key, in the tenant that the URL names.

import { DEFAULT_TENANT, tenantInAddress } from "./address.js";
import { capitalised } from "./format.js";

const KEY_ITEM = "porthole-key";
const READ_TIMEOUT_MS = 30_000;
/** These concern no tenant, and must work even if the URL names a wrong tenant. */
const GLOBAL_ROUTES = ["/v1/key", "/v1/stats", "/v1/status", "/v1/tenants"];

/** Control counts as hung if its cheapest call takes longer. The call itself goes on. */
export const ANSWER_DEADLINE_MS = 3000;

/** Emits `answered`, `unreachable` and `unauthorized`, according to the outcome of each call. */
export const connection = new EventTarget();

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} detail
   */
  constructor(status, detail) {
    super(capitalised(detail));
    this.status = status;
  }
}

export class Unreachable extends Error {
  message = "Porthole does not answer";
}

export const credentials = {
  key: () => sessionStorage.getItem(KEY_ITEM),
  /** @param {string} key */
  keep: (key) => sessionStorage.setItem(KEY_ITEM, key),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

/**
 * @template Answer
 * @param {string} route
 * @param {AbortSignal} [signal]
 * @returns {Promise<Answer>}
 */
export async function get(route, signal) {
  return (await read(route, signal)).json();
}

/** @param {string} route */
export async function getBlob(route) {
  return (await call(route, {})).blob();
}

/**
 * @template Item
 * @param {string} route
 * @param {AbortSignal} signal
 * @returns {Promise<{items: Item[], hasNext: boolean}>}
 */
export async function getPage(route, signal) {
  const response = await read(route, signal);
  return { items: await response.json(), hasNext: response.headers.has("Link") };
}

/**
 * @template Answer
 * @param {"POST" | "PUT" | "DELETE"} method
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<Answer>}
 */
export async function send(method, route, body) {
  return (await call(route, { method, body: JSON.stringify(body) })).json();
}

/**
 * Yields the values of an NDJSON response in batches, as they arrive. The first batch is empty, and shows that
 * the stream is open.
 *
 * @template Item
 * @param {string} route
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Item[]>}
 */
export async function* follow(route, signal) {
  const { body } = await call(route, { signal });
  if (!body) return;
  yield [];
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => Promise.reject(new Unreachable()));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop() ?? "";
    yield lines.map((line) => JSON.parse(line));
  }
}

/**
 * @param {string} route
 * @param {AbortSignal} [signal]
 */
function read(route, signal) {
  const timeout = AbortSignal.timeout(READ_TIMEOUT_MS);
  return call(route, { signal: signal ? AbortSignal.any([signal, timeout]) : timeout });
}

/**
 * @param {string} route
 * @param {RequestInit} options
 */
async function call(route, options) {
  const key = credentials.key();
  const headers = new Headers({ Authorization: `Bearer ${encodeURI(key ?? "")}` });
  // Even the default tenant is named, or the API would list the approvals of all tenants.
  if (!GLOBAL_ROUTES.includes(route)) headers.set("Porthole-Tenant", encodeURI(tenantInAddress() ?? DEFAULT_TENANT));
  if (options.body) headers.set("Content-Type", "application/json");

  let response;
  try {
    response = await fetch(route, { ...options, headers, credentials: "omit", cache: "no-store" });
  } catch (error) {
    if (error instanceof DOMException && error.name === "AbortError") throw error;
    connection.dispatchEvent(new Event("unreachable"));
    throw new Unreachable();
  }
  connection.dispatchEvent(new Event("answered"));
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  if (response.status === 401 && key === credentials.key()) connection.dispatchEvent(new Event("unauthorized"));
  throw new Refusal(response.status, String(problem?.detail ?? `the API answered with status ${response.status}`));
}
