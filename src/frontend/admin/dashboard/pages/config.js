// The instance's active config, and the button that reloads it.
/** @import { Plan, Route, Status } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Column } from "../parts/table.js" */
import { buildListUrl } from "../lib/address.js";
import { ApiError, getJson, sendMutation } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";
import { createLiveView, refreshAllViews } from "../lib/live.js";
import { renderButton } from "../parts/controls.js";
import {
  renderCard,
  renderCardBody,
  renderColumns,
  renderEmptyState,
  renderPageHeader,
  renderPropertyList,
} from "../parts/layout.js";
import { renderTable } from "../parts/table.js";
import { showToast } from "../parts/toast.js";
import { renderChips, renderCode, renderEmptyCell, renderMutedText } from "../parts/values.js";

/** @type {Column<Plan>[]} */
const PLAN_COLUMNS = [
  {
    title: "Plan",
    renderCell: ({ name }) =>
      createElement("a", { href: buildListUrl("keys", { plan: name }), class: "item-link" }, name),
  },
  {
    title: "Limits",
    kind: "long-text",
    renderCell: ({ limits }) => (limits.length ? renderChips(limits) : renderMutedText("None")),
  },
];

/** @type {Column<Route>[]} */
const ROUTE_COLUMNS = [
  {
    title: "Route",
    renderCell: ({ path, methods, exact }) => [
      renderCode(path),
      createElement("small", {}, `${methods.join(", ") || "Any method"}${exact ? ", exact" : ""}`),
    ],
  },
  { title: "Upstream", renderCell: ({ upstream }) => upstream },
  {
    title: "Key",
    renderCell: ({ auth, plans }) => [auth, plans && createElement("small", {}, `Plans: ${plans.join(", ")}`)],
  },
  { title: "Cost", kind: "number", renderCell: ({ cost }) => formatNumber(cost) },
  {
    title: "Custom limits",
    kind: "long-text",
    renderCell: ({ limits }) => (limits.length ? renderChips(limits) : renderEmptyCell()),
  },
  { title: "Features", kind: "long-text", renderCell: renderRouteFeatures },
];

/** @param {PageContext} context */
export function renderConfigPage({ signal }) {
  const reloadButton = renderButton("Reload", reloadConfig, { variant: "primary", icon: "refresh" });
  return [
    renderPageHeader("Config", "The active config of this instance. To change it, edit the config file.", reloadButton),
    createLiveView(signal, 5000, () => getJson("status"), renderConfig).element,
  ];
}

/** @param {Status} status */
function renderConfig({ version, store, instances, keys, reload_error, plans, routes }) {
  const instanceProperties = renderPropertyList({
    Version: version,
    Store: store === "redis" ? "Redis" : "Embedded",
    Instances: formatNumber(instances),
    Keys: formatNumber(keys),
    "Admin API": createElement("a", { href: "api/openapi.json" }, "OpenAPI document"),
  });
  const noPlansState = renderEmptyState("info", "No plans", [
    "Each key needs a plan, such as ",
    renderCode("[plans.default]"),
    ".",
  ]);
  return [
    reload_error &&
      renderCard(
        { title: "Last reload error" },
        renderCardBody(createElement("pre", { tabindex: 0, class: "no-wrap" }, reload_error)),
      ),
    renderCard({ title: "Routes" }, renderTable(ROUTE_COLUMNS, routes)),
    renderColumns(
      renderCard({ title: "Plans" }, plans.length ? renderTable(PLAN_COLUMNS, plans) : noPlansState),
      renderCard({ title: "Instance" }, renderCardBody(instanceProperties)),
    ),
  ];
}

/** @param {Route} route */
function renderRouteFeatures({ cache, queue, airtable }) {
  const enabledFeatures = Object.entries({ Cache: cache, Queue: queue, Table: airtable }).filter(([, text]) => text);
  return enabledFeatures.length
    ? enabledFeatures.map(([name, text]) => createElement("div", {}, renderMutedText(`${name} `), text))
    : renderEmptyCell();
}

async function reloadConfig() {
  try {
    /** @type {{ needs_restart: string[] }} */
    const { needs_restart: restartSettings } = await sendMutation("POST", "reload");
    showToast(
      restartSettings.length ? `Reloaded. Restart to apply ${restartSettings.join(", ")}.` : "The config is reloaded.",
    );
  } catch (error) {
    // `renderConfig` shows the full `reload_error`, so the toast needs only a summary.
    throw error instanceof ApiError && error.status === 422
      ? new Error("the config has errors, so it was not loaded")
      : error;
  } finally {
    refreshAllViews();
  }
}
