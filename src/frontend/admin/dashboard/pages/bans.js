// The list of active bans.
/** @import { Ban } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Column } from "../parts/table.js" */
import { openAddBanDialog, openRemoveBanDialog } from "../actions/bans.js";
import { renderButton } from "../parts/controls.js";
import { renderEmptyState, renderPageHeader } from "../parts/layout.js";
import { createPaginatedList } from "../parts/list.js";
import {
  renderBadge,
  renderCode,
  renderEmptyCell,
  renderKeyLink,
  renderMutedText,
  renderTimestamp,
} from "../parts/values.js";

/** @type {Column<Ban>[]} */
const COLUMNS = [
  {
    title: "Key or address",
    renderCell: ({ kind, target }) => (kind === "key" ? renderKeyLink(target) : renderCode(target)),
  },
  { title: "Origin", renderCell: ({ automatic }) => renderBadge(automatic ? "automatic" : "manual") },
  { title: "Since", renderCell: ({ since }) => renderTimestamp(since) },
  { title: "Ends", renderCell: ({ until }) => (until ? renderTimestamp(until) : renderMutedText("Never")) },
  { title: "Reason", kind: "long-text", renderCell: ({ reason }) => reason || renderEmptyCell() },
  {
    title: "Actions",
    kind: "actions",
    renderCell: (ban) => renderButton("Remove", () => openRemoveBanDialog(ban), { variant: "small" }),
  },
];

/** @param {PageContext} context */
export function renderBansPage(context) {
  const emptyHint = ["Add a ban manually, or enable automatic bans with ", renderCode("[bans]"), " in the config."];
  const list = createPaginatedList(context, {
    apiPath: "bans",
    pollIntervalMs: 5000,
    columns: COLUMNS,
    getRowKey: ({ kind, target }) => `${kind} ${target}`,
    renderEmpty: () => renderEmptyState("ban", "No active bans", emptyHint),
  });
  const addButton = renderButton("Add ban", () => openAddBanDialog(), { variant: "primary", icon: "plus" });
  return [renderPageHeader("Bans", "Keys and addresses that are rejected with 403.", addButton), list.element];
}
