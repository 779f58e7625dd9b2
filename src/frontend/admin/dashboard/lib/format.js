// Formats numbers, timestamps and errors for display.

const NUMBER_FORMAT = new Intl.NumberFormat("en");
const COMPACT_NUMBER_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const RELATIVE_TIME_FORMAT = new Intl.RelativeTimeFormat("en");

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const SECONDS_PER_UNIT = [
  ["year", 365 * 86_400],
  ["month", 30 * 86_400],
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
];

/** How far the server's clock is ahead of the browser's, in milliseconds. */
let clockSkewMs = 0;

/**
 * Sets `clockSkewMs` from a response's `Date` header. The header has a resolution of 1 s, so up to 5 s is ignored.
 *
 * @param {string | null} dateHeader
 */
export function updateClockSkew(dateHeader) {
  const differenceMs = Date.parse(dateHeader ?? "") - Date.now();
  clockSkewMs = Math.abs(differenceMs) > 5000 ? differenceMs : 0;
}

export function getServerTime() {
  return Date.now() + clockSkewMs;
}

/** @param {number} value */
export function formatNumber(value) {
  return NUMBER_FORMAT.format(value);
}

/** @param {number} value */
export function formatCompactNumber(value) {
  return COMPACT_NUMBER_FORMAT.format(value);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Formats `count / total` with one decimal. A value strictly between 0% and 100% is never rounded to either.
 *
 * @param {number} count
 * @param {number} total
 */
export function formatPercent(count, total) {
  if (total === 0) return "–";
  const percentage = (100 * count) / total;
  if (percentage > 0 && percentage < 0.1) return "<0.1%";
  return percentage > 99.9 && percentage < 100 ? ">99.9%" : `${Number(percentage.toFixed(1))}%`;
}

/** @param {number} byteCount */
export function formatBytes(byteCount) {
  const unitIndex = Math.min(3, Math.floor(Math.log2(byteCount || 1) / 10));
  return `${Number((byteCount / 1024 ** unitIndex).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][unitIndex]}`;
}

/**
 * Formats `timestamp` relative to the server's clock, such as "3 minutes ago" or "in 2 days".
 *
 * @param {string} timestamp
 */
export function formatRelativeTime(timestamp) {
  const seconds = Math.round((Date.parse(timestamp) - getServerTime()) / 1000);
  if (Math.abs(seconds) < 2) return "now";
  const [unit, unitSeconds] = SECONDS_PER_UNIT.find(([, unitSeconds]) => Math.abs(seconds) >= unitSeconds * 1.5) ?? [
    "second",
    1,
  ];
  return RELATIVE_TIME_FORMAT.format(Math.sign(seconds) * Math.round(Math.abs(seconds) / unitSeconds), unit);
}

/**
 * Formats `timestampMs` as a 24-hour time in the browser's time zone.
 *
 * @param {number} timestampMs
 * @param {"short" | "medium"} timeStyle
 */
export function formatTimeOfDay(timestampMs, timeStyle) {
  return new Date(timestampMs).toLocaleTimeString("en-GB", { timeStyle });
}

/**
 * Returns the error's message capitalized, with final punctuation, and with backticks replaced by quotation marks.
 *
 * @param {unknown} error
 */
export function formatError(error) {
  const text = (error instanceof Error ? error.message : String(error)).trim().replace(/`([^`]*)`/g, "“$1”");
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number} getValue
 */
export function sumBy(items, getValue) {
  return items.reduce((total, item) => total + getValue(item), 0);
}
