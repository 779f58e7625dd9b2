// The admin API client. The admin token is in `sessionStorage`, so it is deleted when the tab closes.
import { updateClockSkew } from "./format.js";

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */

const TOKEN_STORAGE_KEY = "tollgate.token";
const READ_TIMEOUT_MS = 30_000;

export const session = {
  /** @type {(signOutReason?: string) => void} */
  onChange: () => {},
};

export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status, or 0 if no complete response was received.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function isSignedIn() {
  return sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;
}

/** @param {string} token */
export async function signInWithToken(token) {
  await fetchApi("status", {}, token);
  sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
  session.onChange();
}

/** @param {string} [reason] */
export function signOut(reason) {
  sessionStorage.removeItem(TOKEN_STORAGE_KEY);
  session.onChange(reason);
}

/**
 * A template tag that percent-encodes each interpolated path segment.
 *
 * @param {TemplateStringsArray} literals
 * @param {string[]} segments
 */
export function encodePath(literals, ...segments) {
  return String.raw(literals, ...segments.map(encodeURIComponent));
}

/**
 * Returns the query string with its leading `?`, omitting null and empty values. Returns "" if none remains.
 *
 * @param {Query} query
 */
export function buildQueryString(query) {
  const parameters = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return parameters.length ? `?${new URLSearchParams(parameters.map(([name, value]) => [name, String(value)]))}` : "";
}

/**
 * @param {string} apiPath Relative to `/api/`.
 * @param {Query} [query]
 * @returns {Promise<any>}
 */
export async function getJson(apiPath, query = {}) {
  return (await fetchApi(apiPath + buildQueryString(query), { signal: AbortSignal.timeout(READ_TIMEOUT_MS) })).json();
}

/**
 * @param {"POST" | "PATCH" | "DELETE"} method
 * @param {string} apiPath
 * @param {object} [payload] A `Blob` is sent as CSV, any other value as JSON.
 * @returns {Promise<any>}
 */
export async function sendMutation(method, apiPath, payload) {
  const [contentType, body] =
    payload instanceof Blob ? ["text/csv", payload] : ["application/json", JSON.stringify(payload)];
  return (await fetchApi(apiPath, { method, body, headers: { "Content-Type": contentType } })).json();
}

/**
 * Buffers the whole response, then saves it as `fileName`. A plain link cannot send the `Authorization` header.
 *
 * @param {string} apiPath
 * @param {Query} query
 * @param {string} fileName
 */
export async function downloadFile(apiPath, query, fileName) {
  const response = await fetchApi(apiPath + buildQueryString(query), {});
  const blob = await response.blob().catch(() => Promise.reject(new ApiError(0, "the download was interrupted")));
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/**
 * @param {string} apiPath
 * @param {RequestInit} options
 * @param {string | null} token
 */
async function fetchApi(apiPath, options, token = sessionStorage.getItem(TOKEN_STORAGE_KEY)) {
  // `fetch` sends each character of a header value as one byte, and the server expects UTF-8.
  const encodedToken = String.fromCharCode(...new TextEncoder().encode(token ?? ""));
  const headers = { ...options.headers, Authorization: `Bearer ${encodedToken}` };
  // The URL is relative, so that the dashboard also works under a path prefix of another reverse proxy.
  const response = await fetch(`api/${apiPath}`, { ...options, headers }).catch(() => {
    throw new ApiError(0, "the server is not responding; check that tollgate is running and can be reached");
  });
  updateClockSkew(response.headers.get("Date"));
  if (response.ok) return response;
  if (response.status === 401 && token !== null && token === sessionStorage.getItem(TOKEN_STORAGE_KEY)) {
    signOut("The token is no longer accepted. Enter the current one.");
  }
  const problemDetails = await response.json().catch(() => null);
  throw new ApiError(response.status, problemDetails?.detail ?? `the server responded with status ${response.status}`);
}
