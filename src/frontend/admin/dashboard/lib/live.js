// Views that poll the admin API, with their loading and error states.
/** @import { Child } from "./dom.js" */
import { renderButton } from "../parts/controls.js";
import { renderCard, renderEmptyState, renderNotice } from "../parts/layout.js";
import { ApiError } from "./api.js";
import { createElement, patchChildren } from "./dom.js";
import { formatError } from "./format.js";

const refreshEvents = new EventTarget();

/** Makes every active poller reload its data. Call it after a mutation. */
export function refreshAllViews() {
  refreshEvents.dispatchEvent(new Event("change"));
}

/**
 * Calls `loadData` immediately, on `refreshAllViews`, and `pollIntervalMs` after each result while the tab is visible.
 *
 * @template T
 * @param {AbortSignal} signal Stops the polling.
 * @param {number | null} pollIntervalMs Null disables periodic reloads.
 * @param {() => Promise<T>} loadData
 * @param {(data: T) => void} onData
 * @param {(error: unknown) => void} onError
 * @returns {() => Promise<void>} A function that reloads immediately.
 */
export function startPolling(signal, pollIntervalMs, loadData, onData, onError) {
  let timerId = 0;
  let latestRequestId = 0;

  async function refreshData() {
    clearTimeout(timerId);
    if (signal.aborted) return;
    const requestId = ++latestRequestId;
    const [result] = await Promise.allSettled([loadData()]);
    // Discard the result if a newer request has started, because responses can arrive out of order.
    if (signal.aborted || requestId !== latestRequestId) return;
    if (pollIntervalMs) timerId = setTimeout(() => document.hidden || refreshData(), pollIntervalMs);
    if (result.status === "fulfilled") onData(result.value);
    else onError(result.reason);
  }

  refreshEvents.addEventListener("change", refreshData, { signal });
  if (pollIntervalMs) document.addEventListener("visibilitychange", () => document.hidden || refreshData(), { signal });
  refreshData();
  return refreshData;
}

/**
 * Creates an element that renders each result of `loadData`. After a network error or a 5xx response, it keeps the
 * previous data and adds a warning. After any other error, it shows only the error.
 *
 * @template T
 * @param {AbortSignal} signal Stops the polling.
 * @param {number | null} pollIntervalMs Null disables periodic reloads.
 * @param {() => Promise<T>} loadData
 * @param {(data: T) => Child} renderData
 */
export function createLiveView(signal, pollIntervalMs, loadData, renderData) {
  const warningContainer = createElement("div", { class: "warnings" });
  const body = createElement(
    "div",
    { class: "stack" },
    createElement("div", { class: "card loading", role: "status", "aria-label": "Loading" }),
  );
  const element = createElement("div", { class: "stack", "aria-busy": "true" }, warningContainer, body);
  let hasData = false;

  /**
   * @param {Child} warning
   * @param {Child} [content]
   */
  function updateView(warning, content) {
    element.removeAttribute("aria-busy");
    patchChildren(warningContainer, warning);
    if (content !== undefined) patchChildren(body, content);
  }

  /** @param {T} data */
  function showData(data) {
    hasData = true;
    updateView(null, renderData(data));
  }

  /** @param {unknown} error */
  function showError(error) {
    const status = error instanceof ApiError ? error.status : 0;
    hasData &&= status === 0 || status >= 500;
    if (hasData) return updateView(renderNotice("warn", "This data may be out of date.", formatError(error)));
    const title = status === 404 ? "Not found" : "The data could not be loaded";
    updateView(
      null,
      renderCard(
        null,
        createElement(
          "div",
          { role: "alert" },
          renderEmptyState("warning", title, formatError(error), renderButton("Try again", refreshData)),
        ),
      ),
    );
  }

  const refreshData = startPolling(signal, pollIntervalMs, loadData, showData, showError);
  return {
    element,
    /** Reloads after the query has changed. The previous data no longer applies, so an error replaces it. */
    reload() {
      hasData = false;
      element.setAttribute("aria-busy", "true");
      return refreshData();
    },
  };
}
