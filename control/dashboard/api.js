// Calls the HTTP API with this tab's key, in this tab's tenant.

const KEY_ITEM = "porthole-key";
const TENANT_ITEM = "porthole-tenant";
const READ_TIMEOUT_MS = 30_000;

export const DEFAULT_TENANT = "default";

/** Emits `answered`, `unreachable` and `unauthorized`, according to the outcome of each call. */
export const connection = new EventTarget();

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail.replace(/^./, (first) => first.toUpperCase()));
    this.status = status;
  }
}

export class Unreachable extends Error {
  message = "Porthole does not answer";
}

export const credentials = {
  key: () => sessionStorage.getItem(KEY_ITEM),
  tenant: () => sessionStorage.getItem(TENANT_ITEM),
  /** @param {string} tenant */
  chooseTenant: (tenant) => sessionStorage.setItem(TENANT_ITEM, tenant),
  /** @param {string} key */
  keep(key) {
    this.forget();
    sessionStorage.setItem(KEY_ITEM, key);
  },
  forget: () => [KEY_ITEM, TENANT_ITEM].forEach((item) => sessionStorage.removeItem(item)),
};

/**
 * A template tag that percent-encodes names in a path, so that a name cannot select another route.
 *
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} names
 */
export function path(parts, ...names) {
  return String.raw(parts, ...names.map(encodeURIComponent));
}

/**
 * @param {string} base
 * @param {Record<string, string | number | null | undefined>} parameters Empty parameters are left out.
 */
export function withQuery(base, parameters) {
  const given = Object.entries(parameters).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
  return given.length ? `${base}?${new URLSearchParams(given)}` : base;
}

/**
 * @template Answer
 * @param {string} route
 * @param {AbortSignal} [signal]
 * @returns {Promise<Answer>}
 */
export async function get(route, signal) {
  return (await read(route, signal)).json();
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
 * @param {"POST" | "PUT"} method
 * @param {string} route
 * @param {object} body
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
  const [key, tenant] = [credentials.key(), credentials.tenant()];
  const headers = new Headers({ Authorization: `Bearer ${encodeURI(key ?? "")}` });
  if (tenant) headers.set("Porthole-Tenant", tenant);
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
