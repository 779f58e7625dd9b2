// The overview: recent traffic of all instances, the top keys, and warnings about paused upstreams and failed jobs.
/** @import { KeyTraffic, Queue, Traffic, TrafficSample, Upstream } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
import { buildListUrl } from "../lib/address.js";
import { getJson } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatCompactNumber, formatCount, formatNumber, formatPercent, sumBy } from "../lib/format.js";
import { createLiveView } from "../lib/live.js";
import { renderLegend } from "../parts/chart.js";
import {
  renderCard,
  renderColumns,
  renderEmptyState,
  renderNotice,
  renderPageHeader,
  renderStats,
} from "../parts/layout.js";
import { OUTCOME_SERIES, buildCacheStat, renderTrafficChart, sumSamples } from "../parts/traffic.js";
import { renderKeyLink, renderStackedBar, renderTimestamp } from "../parts/values.js";

/** The number of samples that the request rate is averaged over: 30 seconds. */
const RATE_SAMPLE_COUNT = 6;
const SAMPLE_DURATION_SECONDS = 5;

/** @param {PageContext} context */
export function renderOverviewPage({ signal }) {
  const loadOverview = () => Promise.all([getJson("traffic"), getJson("upstreams"), getJson("queues")]);
  return [
    renderPageHeader("Overview", "The last 15 minutes over all instances, live."),
    createLiveView(signal, 2000, loadOverview, renderOverview).element,
  ];
}

/** @param {[Traffic, Upstream[], Queue[]]} data */
function renderOverview([{ points: samples, busiest, most_limited }, upstreams, queues]) {
  const requestCount = sumBy(OUTCOME_SERIES, ({ field }) => sumSamples(samples, field));
  const noTrafficHint = [
    "Requests appear here within seconds. A client needs ",
    createElement("a", { href: "#/keys" }, "a key"),
    " first.",
  ];
  const noActiveKeysState = renderEmptyState(
    "key",
    "No key is in use",
    "The keys that send the most requests appear here.",
  );
  const noLimitedKeysState = renderEmptyState(
    "check",
    "No key is being limited",
    "The keys that get the most 429s appear here.",
  );
  return [
    createElement("div", { class: "warnings" }, renderWarnings(upstreams, queues)),
    renderTrafficStats(samples, requestCount),
    renderCard(
      { title: "Requests per 10 seconds", headerExtra: renderLegend(OUTCOME_SERIES) },
      requestCount
        ? renderTrafficChart("Requests per 10 seconds", OUTCOME_SERIES, samples)
        : renderEmptyState("activity", "No traffic yet", noTrafficHint),
    ),
    renderColumns(
      renderCard(
        { title: "Busiest keys", headerExtra: "Requests in 10 to 15 minutes" },
        busiest.length ? renderTopKeys(busiest, false) : noActiveKeysState,
      ),
      renderCard(
        { title: "Most limited keys", headerExtra: "429s in 10 to 15 minutes" },
        most_limited.length ? renderTopKeys(most_limited, true) : noLimitedKeysState,
      ),
    ),
  ];
}

/**
 * @param {TrafficSample[]} samples
 * @param {number} requestCount
 */
function renderTrafficStats(samples, requestCount) {
  // Exclude the last sample, whose interval has not ended.
  const recentSamples = samples.slice(-1 - RATE_SAMPLE_COUNT, -1);
  const requestsPerSecond =
    sumBy(OUTCOME_SERIES, ({ field }) => sumSamples(recentSamples, field)) /
    (RATE_SAMPLE_COUNT * SAMPLE_DURATION_SECONDS);
  const outcomeStats = OUTCOME_SERIES.slice(0, 2).map(({ field, label, colorClass }) => {
    const count = sumSamples(samples, field);
    return {
      label,
      colorClass,
      value: formatNumber(count),
      detail: requestCount ? `${formatPercent(count, requestCount)} of requests` : "No requests",
    };
  });
  const rateText = requestsPerSecond > 0 && requestsPerSecond < 0.1 ? "<0.1" : formatCompactNumber(requestsPerSecond);
  return renderStats([
    { label: "Requests per second", value: rateText, detail: "Last 30 seconds" },
    ...outcomeStats,
    buildCacheStat(samples),
  ]);
}

/**
 * @param {KeyTraffic[]} keys
 * @param {boolean} isLimitedOnly
 */
function renderTopKeys(keys, isLimitedOnly) {
  /** @param {KeyTraffic} key */
  const getRequestCount = ({ allowed, limited }) => (isLimitedOnly ? limited : allowed + limited);
  const rows = keys.map((key) =>
    createElement(
      "li",
      { "data-key": key.key },
      renderKeyLink(key.key),
      renderStackedBar(
        getRequestCount(keys[0]),
        ["allowed", isLimitedOnly ? 0 : key.allowed],
        ["limited", key.limited],
      ),
      createElement("b", {}, formatNumber(getRequestCount(key))),
    ),
  );
  return createElement("ol", { class: "top-keys" }, rows);
}

/**
 * @param {Upstream[]} upstreams
 * @param {Queue[]} queues
 */
function renderWarnings(upstreams, queues) {
  const pauseNotices = upstreams.map(({ name, budgets }) => {
    const pausedUntil = budgets.find((budget) => budget.paused_until)?.paused_until;
    const link = createElement("a", { href: "#/upstreams" }, "See its budget");
    return (
      pausedUntil &&
      renderNotice("warn", `The upstream ${name} is paused.`, [
        "Requests resume ",
        renderTimestamp(pausedUntil),
        ". ",
        link,
      ])
    );
  });
  const failedCount = sumBy(queues, (queue) => queue.failed);
  const failedOrUnknownCount = failedCount + sumBy(queues, (queue) => queue.unknown);
  const reviewLink = createElement(
    "a",
    { href: buildListUrl("queues", { state: failedCount ? "failed" : "unknown" }) },
    "Review",
  );
  return [
    pauseNotices,
    failedOrUnknownCount > 0 &&
      renderNotice("warn", `${formatCount(failedOrUnknownCount, "job")} may not have been delivered.`, reviewLink),
  ];
}
