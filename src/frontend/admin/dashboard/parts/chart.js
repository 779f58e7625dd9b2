// A stacked bar chart over time. Coordinates are percentages, so the chart resizes without being rendered again.
import { createElement, createSvgElement, patchChildren } from "../lib/dom.js";
import { formatCompactNumber, formatNumber, sumBy } from "../lib/format.js";

/** @typedef {{ label: string, colorClass: string }} Series */

/**
 * @typedef {object} ChartColumn
 * @property {string} title The column's period, shown in the tooltip.
 * @property {string | false} tickLabel The x-axis label, or false for none.
 * @property {number[]} values One for each series.
 */

const GRID_INTERVAL_COUNT = 4;
/** A bar's width as a fraction of its column's width. */
const BAR_WIDTH_RATIO = 0.72;

/** @param {Series[]} series */
export function renderLegend(series) {
  return series.map(({ label, colorClass }) => createElement("span", { class: `swatch ${colorClass}` }, label));
}

/**
 * @param {string} description
 * @param {Series[]} series
 * @param {ChartColumn[]} columns
 */
export function renderChart(description, series, columns) {
  const gridStep = roundUpGridStep(
    Math.max(...columns.map(({ values }) => sumBy(values, Number))) / GRID_INTERVAL_COUNT,
  );
  const columnWidth = 100 / columns.length;
  const grid = Array.from({ length: GRID_INTERVAL_COUNT + 1 }, (_, lineIndex) => {
    const y = `${100 - (100 * lineIndex) / GRID_INTERVAL_COUNT}%`;
    return [
      createSvgElement("line", { x2: "100%", y1: y, y2: y }),
      createSvgElement("text", { class: "y-axis-label", x: -10, y }, formatCompactNumber(lineIndex * gridStep)),
    ];
  });
  const bars = columns.map(({ values }, columnIndex) => {
    let top = 100;
    return values.map((value, seriesIndex) => {
      const height = (100 * value) / (gridStep * GRID_INTERVAL_COUNT);
      top -= height;
      const bounds = {
        x: `${(columnIndex + (1 - BAR_WIDTH_RATIO) / 2) * columnWidth}%`,
        y: `${top}%`,
        width: `${columnWidth * BAR_WIDTH_RATIO}%`,
        height: `${height}%`,
      };
      return value > 0 && createSvgElement("rect", { class: series[seriesIndex].colorClass, ...bounds });
    });
  });
  const ticks = columns.map(
    ({ tickLabel }, columnIndex) =>
      tickLabel &&
      createSvgElement(
        "text",
        { class: "x-axis-label", x: `${(columnIndex + 0.5) * columnWidth}%`, y: "100%", dy: 20 },
        tickLabel,
      ),
  );
  const plot = createElement(
    "div",
    {
      class: "plot",
      tabindex: 0,
      role: "group",
      "aria-label": `${description}. Use the arrow keys to select a bar.`,
      ...createTooltipHandlers(series, columns),
    },
    createSvgElement(
      "svg",
      { "aria-hidden": "true" },
      createSvgElement("g", {}, grid),
      createSvgElement("g", {}, ticks),
      createSvgElement("g", {}, bars),
    ),
    createElement("div", { class: "cursor", "data-skip-patch": true, "aria-live": "polite" }),
  );
  return createElement("div", { class: "chart" }, plot);
}

/**
 * Returns the pointer and keyboard event handlers that show a column's values in a tooltip.
 *
 * @param {Series[]} series
 * @param {ChartColumn[]} columns
 */
function createTooltipHandlers(series, columns) {
  /** @param {HTMLElement} plot */
  const getCursor = (plot) => /** @type {HTMLElement} */ (plot.lastElementChild);

  /**
   * @param {HTMLElement} cursor
   * @param {number} requestedIndex
   */
  function showTooltip(cursor, requestedIndex) {
    const columnIndex = Math.max(0, Math.min(columns.length - 1, requestedIndex));
    const { title, values } = columns[columnIndex];
    const tooltipRows = renderLegend(series).map((legendItem, seriesIndex) =>
      createElement("div", {}, legendItem, createElement("b", {}, formatNumber(values[seriesIndex]))),
    );
    cursor.dataset.columnIndex = String(columnIndex);
    cursor.style.left = `${(100 * columnIndex) / columns.length}%`;
    cursor.style.width = `${100 / columns.length}%`;
    patchChildren(
      cursor,
      createElement(
        "div",
        { class: `tooltip ${columnIndex < columns.length / 2 ? "after" : "before"}` },
        createElement("strong", {}, title),
        tooltipRows,
      ),
    );
  }

  /** @param {PointerEvent & { currentTarget: HTMLElement }} event */
  function handlePointer({ currentTarget: plot, clientX }) {
    const { left, width } = plot.getBoundingClientRect();
    showTooltip(getCursor(plot), Math.floor(((clientX - left) / width) * columns.length));
  }

  /** @param {KeyboardEvent & { currentTarget: HTMLElement }} event */
  function handleKeyDown(event) {
    const cursor = getCursor(event.currentTarget);
    const indexDelta = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (indexDelta === undefined) return;
    event.preventDefault();
    showTooltip(cursor, (cursor.hasChildNodes() ? Number(cursor.dataset.columnIndex) : columns.length) + indexDelta);
  }

  /** @param {{ currentTarget: HTMLElement, pointerType?: string }} event */
  function hideTooltip({ currentTarget: plot, pointerType }) {
    // A touch fires `pointerleave` as soon as it ends, which would hide the tooltip before it can be read.
    if (pointerType !== "touch") getCursor(plot).replaceChildren();
  }

  return {
    onpointermove: handlePointer,
    onpointerdown: handlePointer,
    onpointerleave: hideTooltip,
    onblur: hideTooltip,
    onkeydown: handleKeyDown,
  };
}

/**
 * Returns the smallest integer of at least `minimum` that is one of the factors below times a power of 10.
 *
 * @param {number} minimum
 */
function roundUpGridStep(minimum) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(minimum, 1)));
  const candidates = [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8].map((factor) => factor * magnitude);
  return candidates.find((step) => step >= minimum && Number.isInteger(step)) ?? 10 * magnitude;
}
