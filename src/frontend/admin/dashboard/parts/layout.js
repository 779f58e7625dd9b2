// Layout components: page headers, cards, property lists, empty states and notices.
/** @import { Child } from "../lib/dom.js" */
/** @import { IconName } from "./icons.js" */
import { createElement } from "../lib/dom.js";
import { renderIcon } from "./icons.js";

export function renderBrand() {
  return createElement(
    "span",
    { class: "brand" },
    createElement("img", { src: "logo.svg", alt: "", width: 28, height: 28 }),
    "tollgate",
  );
}

/**
 * @param {Child} title
 * @param {Child} [summary]
 * @param {Child} [actions]
 */
export function renderPageHeader(title, summary, actions) {
  const textBlock = createElement(
    "div",
    {},
    createElement("h1", {}, title),
    summary && createElement("p", {}, summary),
  );
  return createElement(
    "header",
    { class: "page-header" },
    textBlock,
    actions && createElement("div", { class: "actions" }, actions),
  );
}

/**
 * @param {string} href
 * @param {string} label
 */
export function renderBackLink(href, label) {
  return createElement("a", { href, class: "back-link" }, label);
}

/**
 * @param {{ title: Child, headerExtra?: Child } | null} header
 * @param {Child[]} content
 */
export function renderCard(header, ...content) {
  const headerElement =
    header &&
    createElement(
      "header",
      {},
      createElement("h2", {}, header.title),
      header.headerExtra && createElement("div", { class: "header-extra" }, header.headerExtra),
    );
  return createElement("section", { class: "card" }, headerElement, content);
}

/** @param {Child[]} content */
export function renderCardBody(...content) {
  return createElement("div", { class: "card-body" }, content);
}

/** @param {Child[]} cards */
export function renderColumns(...cards) {
  return createElement("div", { class: "columns" }, cards);
}

/** @param {{ label: string, value: string, detail: Child, colorClass?: string }[]} statistics */
export function renderStats(statistics) {
  const tiles = statistics.map(({ label, value, detail, colorClass }) =>
    createElement(
      "div",
      { class: "card" },
      createElement("dt", { class: colorClass && `swatch ${colorClass}` }, label),
      createElement("dd", {}, createElement("b", {}, value), detail),
    ),
  );
  return createElement("dl", { class: "stats" }, tiles);
}

/**
 * Renders `properties` as a description list, omitting entries with a falsy value.
 *
 * @param {Record<string, Child>} properties
 */
export function renderPropertyList(properties) {
  const entries = Object.entries(properties).filter(([, value]) => value);
  return createElement(
    "dl",
    { class: "property-list" },
    entries.map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  );
}

/**
 * Renders the placeholder for a view without data. `title` gives the reason, and `hint` the next step.
 *
 * @param {IconName} iconName
 * @param {string} title
 * @param {Child} hint
 * @param {Child} [action]
 */
export function renderEmptyState(iconName, title, hint, action) {
  return createElement(
    "div",
    { class: "empty-state" },
    renderIcon(iconName),
    createElement("strong", {}, title),
    createElement("p", {}, hint),
    action,
  );
}

/**
 * @param {"info" | "warn" | "error"} severity
 * @param {string} title
 * @param {Child} detail
 */
export function renderNotice(severity, title, detail) {
  const textBlock = createElement("p", {}, createElement("strong", {}, title), " ", detail);
  return createElement(
    "div",
    { class: `notice ${severity}`, role: "status" },
    renderIcon(severity === "info" ? "info" : "warning"),
    textBlock,
  );
}
