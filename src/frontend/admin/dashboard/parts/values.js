// Components that render one value in a table cell or a card.
/** @import { Child } from "../lib/dom.js" */
import { buildItemUrl } from "../lib/address.js";
import { createElement, createSvgElement } from "../lib/dom.js";
import { formatNumber, formatRelativeTime } from "../lib/format.js";

/** @type {Record<string, string>} */
const SEVERITY_BY_STATE = {
  active: "success",
  done: "success",
  sending: "info",
  expired: "warn",
  paused: "warn",
  unknown: "warn",
  banned: "error",
  failed: "error",
};
const GAUGE_WARNING_RATIO = 0.8;

/** @param {string} state */
export function renderBadge(state) {
  return createElement(
    "span",
    { class: `badge ${SEVERITY_BY_STATE[state] ?? ""}` },
    state.charAt(0).toUpperCase() + state.slice(1),
  );
}

/** @param {string[]} texts */
export function renderChips(texts) {
  return createElement(
    "span",
    { class: "chips" },
    texts.map((text) => createElement("span", { class: "chip" }, text)),
  );
}

/** @param {Child} text */
export function renderMutedText(text) {
  return createElement("span", { class: "muted" }, text);
}

/** Renders the placeholder for a cell without a value. `table.css` hides such cells on a narrow screen. */
export function renderEmptyCell() {
  return createElement("span", { class: "muted empty-cell" }, "–");
}

/** @param {string} text */
export function renderCode(text) {
  return createElement("code", {}, text);
}

/**
 * Renders `count` muted if it is 0, and otherwise in the color of `severity`.
 *
 * @param {number} count
 * @param {"warn" | "error"} [severity]
 */
export function renderCount(count, severity) {
  return createElement(
    "span",
    { class: count ? severity && `severity-text ${severity}` : "muted" },
    formatNumber(count),
  );
}

/** @param {string} id */
export function renderKeyLink(id) {
  return createElement("a", { href: buildItemUrl("keys", id), class: "item-link" }, id);
}

/** @param {string} timestamp */
export function renderTimestamp(timestamp) {
  const absoluteTime = new Date(timestamp).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
  return createElement("time", { datetime: timestamp, title: absoluteTime }, formatRelativeTime(timestamp));
}

/**
 * Renders each segment with a width of `amount / total`. Uses SVG, because the Content Security Policy forbids
 * `style` attributes.
 *
 * @param {number} total
 * @param {[colorClass: string, amount: number][]} segments
 */
export function renderStackedBar(total, ...segments) {
  let offset = 0;
  const rectangles = segments.map(([colorClass, amount]) => {
    const width = total ? (100 * amount) / total : 0;
    offset += width;
    return createSvgElement("rect", { class: colorClass, x: `${offset - width}%`, width: `${width}%`, height: "100%" });
  });
  return createSvgElement("svg", { class: "bar", "aria-hidden": "true" }, rectangles);
}

/**
 * Renders the used amount of a limit, `quota - remaining`, as text and as a bar.
 *
 * @param {string} label
 * @param {number} quota
 * @param {number} remaining
 * @param {Child} [footnote]
 */
export function renderGauge(label, quota, remaining, footnote) {
  const used = quota - remaining;
  const colorClass = remaining === 0 ? "exhausted" : used >= quota * GAUGE_WARNING_RATIO ? "limited" : "allowed";
  const usageText = createElement(
    "span",
    { class: "gauge-value" },
    createElement("b", {}, formatNumber(used)),
    ` of ${formatNumber(quota)}`,
  );
  return createElement(
    "div",
    { class: "gauge" },
    createElement("div", {}, createElement("span", {}, label), usageText),
    renderStackedBar(quota, [colorClass, used]),
    footnote && createElement("small", {}, footnote),
  );
}
