// Charts and totals for the traffic samples of the last 15 minutes.
/** @import { TrafficSample } from "../types.js" */
/** @import { Series } from "./chart.js" */
import { formatNumber, formatPercent, formatTimeOfDay, sumBy } from "../lib/format.js";
import { renderChart } from "./chart.js";

const BAR_DURATION_SECONDS = 10;
const TICK_INTERVAL_SECONDS = 180;

/** @typedef {Series & { field: keyof TrafficSample }} TrafficSeries */

/** @type {TrafficSeries[]} */
export const OUTCOME_SERIES = [
  { field: "allowed", label: "Allowed", colorClass: "allowed" },
  { field: "limited", label: "Limited", colorClass: "limited" },
  { field: "other", label: "Other rejections and errors", colorClass: "other" },
];

/** @type {TrafficSeries[]} */
export const CACHE_SERIES = [
  { field: "cache_hits", label: "Hits", colorClass: "hit" },
  { field: "cache_misses", label: "Misses", colorClass: "other" },
];

/**
 * @param {TrafficSample[]} samples
 * @param {keyof TrafficSample} field
 */
export function sumSamples(samples, field) {
  return sumBy(samples, (sample) => sample[field]);
}

/** @param {TrafficSample[]} samples */
export function buildCacheStat(samples) {
  const hitCount = sumSamples(samples, "cache_hits");
  const readCount = hitCount + sumSamples(samples, "cache_misses");
  const detail = readCount
    ? `${formatNumber(hitCount)} of ${formatNumber(readCount)} reads`
    : "No reads of cached routes";
  return { label: "Cache hits", colorClass: "hit", value: formatPercent(hitCount, readCount), detail };
}

/**
 * @param {string} description
 * @param {TrafficSeries[]} series
 * @param {TrafficSample[]} samples
 */
export function renderTrafficChart(description, series, samples) {
  // Bars start at multiples of `BAR_DURATION_SECONDS`, so that each keeps the same samples as the time window advances.
  const startTimes = samples.map(({ time }) => time).filter((time) => time % BAR_DURATION_SECONDS === 0);
  const columns = startTimes.map((startTime) => {
    const endTime = startTime + BAR_DURATION_SECONDS;
    const barSamples = samples.filter(({ time }) => time >= startTime && time < endTime);
    return {
      title: `${formatTimeOfDay(startTime * 1000, "medium")} to ${formatTimeOfDay(endTime * 1000, "medium")}`,
      tickLabel: startTime % TICK_INTERVAL_SECONDS === 0 && formatTimeOfDay(startTime * 1000, "short"),
      values: series.map(({ field }) => sumSamples(barSamples, field)),
    };
  });
  return renderChart(description, series, columns);
}
