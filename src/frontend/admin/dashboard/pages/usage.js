// Usage per key and period, and its CSV export for billing.
/** @import { Usage } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Column } from "../parts/table.js" */
import { downloadFile } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { renderButton, renderField, renderInput, renderSelect } from "../parts/controls.js";
import { renderEmptyState, renderPageHeader } from "../parts/layout.js";
import { createPaginatedList } from "../parts/list.js";
import { renderCount, renderKeyLink } from "../parts/values.js";

/** @type {Column<Usage>[]} */
const COLUMNS = [
  { title: "Key", renderCell: ({ key }) => renderKeyLink(key) },
  { title: "Account", renderCell: ({ account }) => account },
  {
    title: "Period",
    renderCell: ({ period }) => createElement("time", { datetime: period }, period.replace(/T(\d\d:\d\d).*/, " $1")),
  },
  { title: "Allowed", kind: "number", renderCell: ({ allowed }) => renderCount(allowed) },
  { title: "Limited", kind: "number", renderCell: ({ limited }) => renderCount(limited, "warn") },
  { title: "Cost", kind: "number", renderCell: ({ cost }) => renderCount(cost) },
];

/** @type {[string, string][]} */
const PERIOD_CHOICES = [
  ["hour", "By hour"],
  ["day", "By day"],
  ["month", "By month"],
];

/** @param {PageContext} context */
export function renderUsagePage(context) {
  const { key, account, from, to, by = "day" } = context.query;
  const list = createPaginatedList(context, {
    apiPath: "usage",
    filters: [
      renderField("Key", renderInput("key", { type: "search", value: key, placeholder: "Exact id" })),
      renderField("Account", renderInput("account", { type: "search", value: account, placeholder: "Exact name" })),
      renderField("From", renderInput("from", { type: "date", value: from })),
      renderField("To", renderInput("to", { type: "date", value: to })),
      renderField("Period", renderSelect("by", PERIOD_CHOICES, by)),
    ],
    // No polling, because one page can aggregate many stored rows.
    pollIntervalMs: null,
    columns: COLUMNS,
    renderEmpty: ({ key, account, from, to }) =>
      key || account || from || to
        ? renderEmptyState("search", "No usage matches", "Check the key and the account, or widen the date range.")
        : renderEmptyState("barChart", "No usage yet", "Every request with a key is counted here within seconds."),
  });
  const exportCsv = () => downloadFile("usage.csv", list.getFilterValues(), "usage.csv");
  const exportButton = renderButton("Export CSV", exportCsv, { variant: "primary", icon: "download" });
  return [
    renderPageHeader("Usage", "Requests and their cost, for each key. Periods are in UTC.", exportButton),
    list.element,
  ];
}
