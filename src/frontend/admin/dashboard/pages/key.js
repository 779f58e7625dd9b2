// The detail page of a key: its remaining quota, usage history, breaches and actions.
/** @import { Breach, Key, LimitUsage, Page, Usage } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
import { openAddBanDialog, openRemoveBanDialog } from "../actions/bans.js";
import { openEditKeyDialog, openResetKeyDialog, openRevokeKeyDialog, openRotateKeyDialog } from "../actions/keys.js";
import { buildListUrl } from "../lib/address.js";
import { encodePath, getJson } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatNumber, getServerTime, sumBy } from "../lib/format.js";
import { createLiveView } from "../lib/live.js";
import { renderChart, renderLegend } from "../parts/chart.js";
import { renderButton } from "../parts/controls.js";
import {
  renderBackLink,
  renderCard,
  renderCardBody,
  renderColumns,
  renderEmptyState,
  renderPageHeader,
  renderPropertyList,
} from "../parts/layout.js";
import { renderTable } from "../parts/table.js";
import { OUTCOME_SERIES } from "../parts/traffic.js";
import { renderBadge, renderChips, renderGauge, renderMutedText, renderTimestamp } from "../parts/values.js";
import { BREACH_COLUMNS } from "./breaches.js";

const HISTORY_DAY_COUNT = 30;
const DAY_MS = 86_400_000;
const USAGE_SERIES = OUTCOME_SERIES.slice(0, 2);

/** @param {PageContext} context */
export function renderKeyPage({ id, signal }) {
  /** @returns {Promise<[Page<Usage>, Page<Breach>]>} */
  const loadHistory = () =>
    Promise.all([
      getJson("usage", { key: id, from: listHistoryDates()[0], limit: 1000 }),
      getJson("breaches", { key: id, limit: 5 }),
    ]);
  const historyView = createLiveView(signal, 10_000, loadHistory, ([usage, breaches]) => [
    renderUsageCard(id, usage.items),
    renderBreachCard(id, breaches.items),
  ]);
  historyView.element.hidden = true;

  /** @param {Key} key */
  function renderKey(key) {
    historyView.element.hidden = false;
    const summary = key.source === "config" && "This key is in the config file, so edit, rotate or remove it there.";
    return [
      renderPageHeader([key.id, renderBadge(key.status)], summary, renderKeyActions(key)),
      renderColumns(renderLimitCard(key), renderDetailCard(key)),
    ];
  }

  return [
    renderBackLink("#/keys", "Keys"),
    createLiveView(signal, 2000, () => getJson(encodePath`keys/${id}`), renderKey).element,
    historyView.element,
  ];
}

/** @param {Key} key */
function renderKeyActions(key) {
  if (key.status === "revoked") return null;
  const isStored = key.source === "store";
  const banTarget = { kind: /** @type {const} */ ("key"), target: key.id };
  return [
    isStored && renderButton("Edit", () => openEditKeyDialog(key)),
    isStored && renderButton("Rotate", () => openRotateKeyDialog(key)),
    renderButton("Reset limits", () => openResetKeyDialog(key)),
    key.status === "banned"
      ? renderButton("Remove ban", () => openRemoveBanDialog(banTarget))
      : renderButton("Ban", () => openAddBanDialog(banTarget)),
    isStored && renderButton("Revoke", () => openRevokeKeyDialog(key), { variant: "danger-text" }),
  ];
}

/** @param {Key} key */
function renderLimitCard({ usage = [] }) {
  const noLimitsState = renderEmptyState("info", "No limits", "Neither its plan nor a route limits this key.");
  return renderCard(
    { title: "Limits", headerExtra: "Current usage" },
    usage.length ? renderCardBody(usage.map(renderLimitGauge)) : noLimitsState,
  );
}

/** @param {LimitUsage} limitUsage */
function renderLimitGauge({ name, description, limit, remaining, reset, shadow }) {
  const resetText = remaining < limit && [" · more quota available ", renderTimestamp(reset)];
  return renderGauge(name, limit, remaining, [description, resetText, shadow && " · shadow mode"]);
}

/** @param {Key} key */
function renderDetailCard({ plan, account, created, expires, grace_until, limits, note }) {
  const details = renderPropertyList({
    Plan: renderChips([plan]),
    Account: createElement("a", { href: buildListUrl("keys", { search: account }) }, account),
    "Custom limits": limits.length > 0 && renderChips(limits),
    Created: created && renderTimestamp(created),
    Expires: expires ? renderTimestamp(expires) : renderMutedText("Never"),
    "Old secret": grace_until && ["Stops working ", renderTimestamp(grace_until)],
    Note: note && createElement("span", { class: "pre-wrap" }, note),
  });
  return renderCard({ title: "Details" }, renderCardBody(details));
}

/** Returns the last `HISTORY_DAY_COUNT` UTC dates as `YYYY-MM-DD`, ending with today. */
function listHistoryDates() {
  return Array.from({ length: HISTORY_DAY_COUNT }, (_, dayIndex) =>
    new Date(getServerTime() - (HISTORY_DAY_COUNT - 1 - dayIndex) * DAY_MS).toISOString().slice(0, 10),
  );
}

/**
 * @param {string} id
 * @param {Usage[]} usage
 */
function renderUsageCard(id, usage) {
  const title = `The last ${HISTORY_DAY_COUNT} days`;
  if (!usage.length)
    return renderCard(
      { title },
      renderEmptyState("barChart", "No requests", "Its requests appear here within seconds."),
    );
  const dayColumns = listHistoryDates().map((day, dayIndex) => {
    // A key that moved to another account has one row per account for that day.
    const usageRows = usage.filter(({ period }) => period === day);
    const dateLabel = new Date(day).toLocaleDateString("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });
    const values = [sumBy(usageRows, (row) => row.allowed), sumBy(usageRows, (row) => row.limited)];
    return { title: `${dateLabel}, UTC`, tickLabel: dayIndex % 7 === 1 && dateLabel, values };
  });
  const totals = USAGE_SERIES.map(({ label, colorClass }, seriesIndex) => ({
    colorClass,
    label: `${label} ${formatNumber(sumBy(dayColumns, (day) => day.values[seriesIndex]))}`,
  }));
  const usageLink = createElement("a", { href: buildListUrl("usage", { key: id }) }, "All usage");
  return renderCard(
    { title, headerExtra: [renderLegend(totals), usageLink] },
    renderChart("Requests per day", USAGE_SERIES, dayColumns),
  );
}

/**
 * @param {string} id
 * @param {Breach[]} breaches
 */
function renderBreachCard(id, breaches) {
  const title = "Latest breaches";
  if (!breaches.length)
    return renderCard({ title }, renderEmptyState("check", "No breaches", "No breach is recorded for this key."));
  const breachesLink = createElement("a", { href: buildListUrl("breaches", { key: id }) }, "All breaches");
  return renderCard({ title, headerExtra: breachesLink }, renderTable(BREACH_COLUMNS, breaches));
}
