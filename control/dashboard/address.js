// Reads and writes the page's URL: `/?tenant=TENANT#/section/name?query`.
// The tenant stands before the fragment, so that every link within the page keeps the tenant.

export const DEFAULT_TENANT = "default";

export const tenantInAddress = () => new URLSearchParams(location.search).get("tenant") || null;

/** Names are DNS labels, and so need no decoding. */
export function address() {
  const [, section, name = "", query] = location.hash.match(/^#\/([^/?]+)\/?([^?]*)(.*)/) ?? ["", "sandboxes"];
  return { section, name, query: new URLSearchParams(query) };
}

/**
 * @param {string} tenant
 * @param {string} fragment
 */
export const inTenant = (tenant, fragment) => withQuery(location.pathname, { tenant }) + fragment;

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
 * @param {Record<string, string | number | boolean | null | undefined>} parameters Empty parameters are left out.
 */
export function withQuery(base, parameters) {
  const given = Object.entries(parameters).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
  return given.length ? `${base}?${new URLSearchParams(given)}` : base;
}
