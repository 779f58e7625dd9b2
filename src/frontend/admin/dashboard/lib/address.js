// Hash routing. The URL hash, `#/section/id?query`, holds the page and its filters, so links and the Back button work.
/** @import { Query } from "./api.js" */
import { buildQueryString } from "./api.js";

/**
 * @typedef {object} PageContext
 * @property {string} id The key or job id on a detail page; empty on a list page.
 * @property {Record<string, string>} query
 * @property {AbortSignal} signal Aborted when the user navigates to another page.
 */

export function parseLocationHash() {
  const [, section = "", id = "", query = ""] = location.hash.match(/^#\/?([^/?]*)\/?([^?]*)(.*)$/s) ?? [];
  return { section, id: decodeIdOrKeepRaw(id), query: Object.fromEntries(new URLSearchParams(query)) };
}

/**
 * @param {string} section
 * @param {Query} query
 */
export function buildListUrl(section, query) {
  return `#/${section}${buildQueryString(query)}`;
}

/**
 * @param {"keys" | "queues"} section
 * @param {string} id
 */
export function buildItemUrl(section, id) {
  return `#/${section}/${encodeURIComponent(id)}`;
}

/**
 * Writes `query` to the URL hash without adding a history entry.
 *
 * @param {Query} query
 */
export function saveQueryInUrl(query) {
  history.replaceState(null, "", buildListUrl(parseLocationHash().section, query));
}

/** @param {string} encodedId */
function decodeIdOrKeepRaw(encodedId) {
  try {
    return decodeURIComponent(encodedId);
  } catch {
    return encodedId;
  }
}
