// A table with a filter form and cursor pagination, for a list endpoint of the admin API.
/** @import { Page } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Query } from "../lib/api.js" */
/** @import { Child } from "../lib/dom.js" */
/** @import { Column } from "./table.js" */
import { saveQueryInUrl } from "../lib/address.js";
import { getJson } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";
import { createLiveView } from "../lib/live.js";
import { getFormValues, renderButton } from "./controls.js";
import { renderCard } from "./layout.js";
import { renderTable } from "./table.js";

const PAGE_SIZE = 25;
const FILTER_DEBOUNCE_MS = 200;

/**
 * @template T
 * @param {PageContext} context
 * @param {object} options
 * @param {string} options.apiPath The endpoint's path, relative to `/api/`.
 * @param {Query} [options.fixedQuery] Query parameters that are sent in addition to the filters.
 * @param {Child} [options.filters] Form fields. Each field's `name` is a query parameter of the endpoint.
 * @param {number | null} options.pollIntervalMs Null disables periodic reloads.
 * @param {Column<T>[]} options.columns
 * @param {(row: T) => string} [options.getRowKey]
 * @param {(filters: Record<string, string>) => Child} options.renderEmpty
 */
export function createPaginatedList(
  { signal },
  { apiPath, fixedQuery, filters, pollIntervalMs, columns, getRowKey, renderEmpty },
) {
  const form = createElement(
    "form",
    { class: "filters", role: "search", oninput: handleFilterInput, onsubmit: (event) => event.preventDefault() },
    filters,
  );
  let filterValues = getFormValues(form);
  /** @type {string[]} The `after` cursors of page 2 through the current page. Empty on page 1. */
  let cursors = [];
  let debounceTimerId = 0;

  function handleFilterInput() {
    clearTimeout(debounceTimerId);
    debounceTimerId = setTimeout(() => {
      if (signal.aborted) return;
      filterValues = getFormValues(form);
      saveQueryInUrl(filterValues);
      goToPage([]);
    }, FILTER_DEBOUNCE_MS);
  }

  /**
   * @param {string[]} pageCursors
   * @returns {Promise<void>}
   */
  function goToPage(pageCursors) {
    cursors = pageCursors;
    return view.reload();
  }

  /** @returns {Promise<Page<T> & { pageCursors: string[] }>} */
  async function loadPage() {
    const pageCursors = cursors;
    const page = await getJson(apiPath, {
      ...fixedQuery,
      ...filterValues,
      after: pageCursors.at(-1),
      limit: PAGE_SIZE,
    });
    if (page.items.length || !pageCursors.length || pageCursors !== cursors) return { ...page, pageCursors };
    // The current page has become empty, so load the previous page.
    cursors = pageCursors.slice(0, -1);
    return loadPage();
  }

  /** @param {Page<T> & { pageCursors: string[] }} page */
  function renderPage({ items, next, pageCursors }) {
    if (!items.length) return renderCard(null, renderEmpty(filterValues));
    const rowOffset = pageCursors.length * PAGE_SIZE;
    const pager = createElement(
      "footer",
      { class: "pager" },
      createElement("span", {}, `Rows ${formatNumber(rowOffset + 1)} to ${formatNumber(rowOffset + items.length)}`),
      renderButton("Previous", () => goToPage(pageCursors.slice(0, -1)), { variant: "small", disabled: !rowOffset }),
      renderButton("Next", () => next && goToPage([...pageCursors, next]), { variant: "small", disabled: !next }),
    );
    return renderCard(null, renderTable(columns, items, getRowKey), Boolean(next || rowOffset) && pager);
  }

  const view = createLiveView(signal, pollIntervalMs, loadPage, renderPage);
  return {
    element: createElement("div", { class: "stack" }, filters && form, view.element),
    getFilterValues: () => getFormValues(form),
  };
}
