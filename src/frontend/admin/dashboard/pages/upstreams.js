// Each upstream's budgets and pause state, and the cache's hit rate.
/** @import { Budget, Status, Traffic, Upstream } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
import { getJson } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatBytes, formatCount } from "../lib/format.js";
import { createLiveView } from "../lib/live.js";
import { renderLegend } from "../parts/chart.js";
import {
  renderCard,
  renderCardBody,
  renderColumns,
  renderEmptyState,
  renderNotice,
  renderPageHeader,
} from "../parts/layout.js";
import { CACHE_SERIES, buildCacheStat, renderTrafficChart, sumSamples } from "../parts/traffic.js";
import { renderBadge, renderCode, renderGauge, renderMutedText, renderTimestamp } from "../parts/values.js";

/** @param {PageContext} context */
export function renderUpstreamsPage({ signal }) {
  /** @returns {Promise<[Upstream[], Traffic, Status]>} */
  const loadUpstreams = () => Promise.all([getJson("upstreams"), getJson("traffic"), getJson("status")]);
  const view = createLiveView(signal, 2000, loadUpstreams, ([upstreams, traffic, status]) => [
    renderColumns(upstreams.toSorted((a, b) => b.budgets.length - a.budgets.length).map(renderUpstreamCard)),
    renderCacheCard(traffic, status),
  ]);
  return [
    renderPageHeader("Upstreams", "The budgets that all instances share, and the cache's hit rate."),
    view.element,
  ];
}

/** @param {Upstream} upstream */
function renderUpstreamCard({ name, host, managed, budgets }) {
  const state = budgets.some((budget) => budget.paused_until) ? "paused" : managed ? "managed" : "direct";
  const hasLimits = budgets.some(({ limits }) => limits.length);
  const hint = managed
    ? "No budget to show. A 429 pauses it, and failures are retried where that is safe."
    : ["No budget, so requests are forwarded without pacing. Set ", renderCode("limits"), " to pace them."];
  return renderCard(
    { title: name, headerExtra: [renderCode(host), renderBadge(state)] },
    renderCardBody(budgets.map(renderBudget), !hasLimits && createElement("p", {}, renderMutedText(hint))),
  );
}

/** @param {Budget} budget */
function renderBudget({ base, paused_until, waiting, limits }) {
  return [
    base && createElement("h3", {}, "Base ", renderCode(base)),
    paused_until &&
      renderNotice("warn", "Paused after a 429.", ["Requests resume ", renderTimestamp(paused_until), "."]),
    limits.map(({ description, quota, remaining }) => renderGauge(description, quota, remaining)),
    waiting > 0 &&
      createElement("p", {}, renderMutedText(`${formatCount(waiting, "request")} waiting on this instance`)),
  ];
}

/**
 * @param {Traffic} traffic
 * @param {Status} status
 */
function renderCacheCard({ points: samples }, { cache_bytes, routes }) {
  const title = "Cache reads per 10 seconds";
  if (!CACHE_SERIES.some(({ field }) => sumSamples(samples, field))) {
    const hint = routes.some((route) => route.cache)
      ? "No cached route was read in the last 15 minutes."
      : ["Give a route ", renderCode('cache = { ttl = "60s" }'), " to serve repeated reads from the cache."];
    return renderCard({ title }, renderEmptyState("server", "No cache reads", hint));
  }
  const summary = createElement(
    "span",
    {},
    `${buildCacheStat(samples).value} hits · ${formatBytes(cache_bytes)} on this instance`,
  );
  return renderCard(
    { title, headerExtra: [summary, renderLegend(CACHE_SERIES)] },
    renderTrafficChart(title, CACHE_SERIES, samples),
  );
}
