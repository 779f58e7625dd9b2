// The list of keys, each with the limit that has the smallest fraction of its quota remaining.
/** @import { Key, Status } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Column } from "../parts/table.js" */
import { openCreateKeyDialog, openImportKeysDialog } from "../actions/keys.js";
import { getJson } from "../lib/api.js";
import { createElement, patchChildren } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { startPolling } from "../lib/live.js";
import { renderButton, renderField, renderInput, renderOptions, renderSelect } from "../parts/controls.js";
import { renderEmptyState, renderPageHeader } from "../parts/layout.js";
import { createPaginatedList } from "../parts/list.js";
import {
  renderBadge,
  renderChips,
  renderEmptyCell,
  renderGauge,
  renderKeyLink,
  renderMutedText,
  renderTimestamp,
} from "../parts/values.js";

/** @type {Column<Key>[]} */
const COLUMNS = [
  {
    title: "Key",
    renderCell: ({ id, note }) => [renderKeyLink(id), note && createElement("small", { class: "truncated" }, note)],
  },
  { title: "Account", renderCell: ({ account }) => account },
  { title: "Plan", renderCell: ({ plan }) => renderChips([plan]) },
  { title: "Status", renderCell: ({ status }) => renderBadge(status) },
  { title: "Most used limit", kind: "gauge", renderCell: renderMostUsedLimit },
  { title: "Expires", renderCell: ({ expires }) => (expires ? renderTimestamp(expires) : renderMutedText("Never")) },
];

/** @type {[string, string][]} */
const STATUS_CHOICES = [
  ["", "Any status"],
  ["active", "Active"],
  ["banned", "Banned"],
  ["expired", "Expired"],
  ["revoked", "Revoked"],
];

/** @param {PageContext} context */
export function renderKeysPage(context) {
  const { query, signal } = context;
  const summary = createElement("span", {}, "API keys and their plans.");
  const planSelect = renderSelect("plan", [["", "Any plan"]], query.plan);
  const renderCreateButton = () =>
    renderButton("Create key", openCreateKeyDialog, { variant: "primary", icon: "plus" });

  /** @param {Status} status */
  function updateSummaryAndPlans({ keys, plans }) {
    patchChildren(summary, `${formatCount(keys, "key")} on ${formatCount(plans.length, "plan")}.`);
    planSelect.replaceChildren(
      ...renderOptions(
        [["", "Any plan"], ...plans.map(({ name }) => /** @type {[string, string]} */ ([name, name]))],
        planSelect.value,
      ),
    );
  }

  // Errors are ignored here, because the key list shows its own error if the server does not respond.
  startPolling(
    signal,
    null,
    () => getJson("status"),
    updateSummaryAndPlans,
    () => {},
  );
  const list = createPaginatedList(context, {
    apiPath: "keys",
    fixedQuery: { usage: true },
    filters: [
      renderField(
        "Search",
        renderInput("search", { type: "search", value: query.search, placeholder: "Id, account or note" }),
      ),
      renderField("Plan", planSelect),
      renderField("Status", renderSelect("status", STATUS_CHOICES, query.status)),
    ],
    pollIntervalMs: 5000,
    columns: COLUMNS,
    getRowKey: ({ id }) => id,
    renderEmpty: (filters) =>
      Object.values(filters).some(Boolean)
        ? renderEmptyState("search", "No key matches", "Try a shorter search term, or another plan or status.")
        : renderEmptyState(
            "key",
            "No keys yet",
            "Give each client a key, or import those that your API has issued already.",
            renderCreateButton(),
          ),
  });
  return [
    renderPageHeader("Keys", summary, [
      renderButton("Import", openImportKeysDialog, { icon: "upload" }),
      renderCreateButton(),
    ]),
    list.element,
  ];
}

/** @param {Key} key */
function renderMostUsedLimit({ usage, status }) {
  if (!usage || status === "revoked" || status === "expired") return renderEmptyCell();
  const [mostUsedLimit] = usage
    .filter(({ shadow }) => !shadow)
    .sort((a, b) => a.remaining / a.limit - b.remaining / b.limit);
  return mostUsedLimit
    ? renderGauge(mostUsedLimit.name, mostUsedLimit.limit, mostUsedLimit.remaining)
    : renderMutedText("No limits");
}
