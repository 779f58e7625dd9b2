// The list of breaches: rejections with 429, grouped by client, limit and minute.
/** @import { Breach } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Column } from "../parts/table.js" */
import { openAddBanDialog } from "../actions/bans.js";
import { renderButton, renderField, renderInput } from "../parts/controls.js";
import { renderEmptyState, renderPageHeader } from "../parts/layout.js";
import { createPaginatedList } from "../parts/list.js";
import { renderChips, renderCode, renderCount, renderKeyLink, renderTimestamp } from "../parts/values.js";

/** @type {Column<Breach>[]} */
export const BREACH_COLUMNS = [
  { title: "When", renderCell: (breach) => renderTimestamp(breach.time) },
  { title: "Limit", renderCell: ({ limit }) => renderChips([limit]) },
  { title: "Route", renderCell: ({ route }) => route },
  { title: "Rejected", kind: "number", renderCell: ({ count }) => renderCount(count) },
];

/** @param {PageContext} context */
export function renderBreachesPage(context) {
  /** @type {Column<Breach>[]} */
  const columns = [
    { title: "Client", renderCell: ({ key, address }) => (key ? renderKeyLink(key) : renderCode(address ?? "")) },
    ...BREACH_COLUMNS,
    { title: "Actions", kind: "actions", renderCell: renderBanButton },
  ];
  const list = createPaginatedList(context, {
    apiPath: "breaches",
    filters: renderField(
      "Key",
      renderInput("key", { type: "search", value: context.query.key, placeholder: "Exact id" }),
    ),
    pollIntervalMs: 10_000,
    columns,
    getRowKey: ({ key, address }) => key ?? address ?? "",
    renderEmpty: ({ key }) =>
      key
        ? renderEmptyState("search", "No breaches by this key", "The id must match exactly.")
        : renderEmptyState("check", "No breaches", "A client that exceeds a limit appears here."),
  });
  return [renderPageHeader("Breaches", "Requests rejected with 429, per client, limit and minute."), list.element];
}

/** @param {Breach} breach */
function renderBanButton({ key, address }) {
  return renderButton("Ban", () => openAddBanDialog({ kind: key ? "key" : "address", target: key ?? address ?? "" }), {
    variant: "small",
  });
}
