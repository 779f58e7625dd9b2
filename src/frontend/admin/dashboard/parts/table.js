// Tables. On a narrow screen, `table.css` renders each row as a block and labels its cells with `data-title`.
/** @import { Child } from "../lib/dom.js" */
import { createElement } from "../lib/dom.js";

/**
 * @template T
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: T) => Child} renderCell
 * @property {"number" | "gauge" | "actions" | "long-text"} [kind]
 */

/**
 * @template T
 * @param {Column<T>[]} columns
 * @param {T[]} rows
 * @param {(row: T) => string} [getRowKey] Returns a row's `data-key`, so that a refresh does not reuse a focused
 *   button for a different row.
 */
export function renderTable(columns, rows, getRowKey) {
  const headerCells = columns.map(({ title, kind }) =>
    createElement("th", { scope: "col", class: kind }, createElement("span", {}, title)),
  );
  const rowElements = rows.map((row) => {
    const cells = columns.map(({ title, kind, renderCell }) =>
      createElement("td", { class: kind, "data-title": title }, renderCell(row)),
    );
    return createElement("tr", { "data-key": getRowKey?.(row) }, cells);
  });
  return createElement(
    "div",
    { class: "table" },
    createElement(
      "table",
      {},
      createElement("thead", {}, createElement("tr", {}, headerCells)),
      createElement("tbody", {}, rowElements),
    ),
  );
}
