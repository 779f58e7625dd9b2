// The application shell: navigation, the instance's health, and the router that renders the page for the URL hash.
/** @import { Status } from "./types.js" */
/** @import { PageContext } from "./lib/address.js" */
/** @import { IconName } from "./parts/icons.js" */
import { parseLocationHash } from "./lib/address.js";
import { getJson, signOut } from "./lib/api.js";
import { createElement, patchChildren } from "./lib/dom.js";
import { formatCount } from "./lib/format.js";
import { startPolling } from "./lib/live.js";
import { toggleTheme } from "./lib/theme.js";
import { renderBansPage } from "./pages/bans.js";
import { renderBreachesPage } from "./pages/breaches.js";
import { renderConfigPage } from "./pages/config.js";
import { renderJobPage } from "./pages/job.js";
import { renderKeyPage } from "./pages/key.js";
import { renderKeysPage } from "./pages/keys.js";
import { renderOverviewPage } from "./pages/overview.js";
import { renderQueuesPage } from "./pages/queues.js";
import { renderUpstreamsPage } from "./pages/upstreams.js";
import { renderUsagePage } from "./pages/usage.js";
import { renderIconButton } from "./parts/controls.js";
import { renderIcon } from "./parts/icons.js";
import { renderBrand, renderCard, renderEmptyState, renderNotice, renderPageHeader } from "./parts/layout.js";

/** @typedef {(context: PageContext) => Node[]} PageRenderer */

/** @type {{ name: string, label: string, icon: IconName, renderList: PageRenderer, renderItem?: PageRenderer }[]} */
const SECTIONS = [
  { name: "", label: "Overview", icon: "activity", renderList: renderOverviewPage },
  { name: "keys", label: "Keys", icon: "key", renderList: renderKeysPage, renderItem: renderKeyPage },
  { name: "usage", label: "Usage", icon: "barChart", renderList: renderUsagePage },
  { name: "breaches", label: "Breaches", icon: "warning", renderList: renderBreachesPage },
  { name: "bans", label: "Bans", icon: "ban", renderList: renderBansPage },
  { name: "upstreams", label: "Upstreams", icon: "server", renderList: renderUpstreamsPage },
  { name: "queues", label: "Queues", icon: "inbox", renderList: renderQueuesPage, renderItem: renderJobPage },
  { name: "config", label: "Config", icon: "sliders", renderList: renderConfigPage },
];

/** @param {AbortSignal} signal Aborted at sign-out, which stops polling and removes the event listeners. */
export function renderShell(signal) {
  const nav = createElement("nav", { "aria-label": "Sections" });
  const health = createElement("div", { class: "health" });
  const warnings = createElement("div", { class: "warnings" });
  const content = createElement("div", { class: "page" });
  const main = createElement("main", { tabindex: -1 }, warnings, content);
  let pageController = new AbortController();

  function renderCurrentPage() {
    pageController.abort();
    pageController = new AbortController();
    const route = parseLocationHash();
    const section = SECTIONS.find(({ name }) => name === route.section);
    const renderPage = (route.id ? section?.renderItem : section?.renderList) ?? renderNotFoundPage;
    patchChildren(
      nav,
      SECTIONS.map((navSection) => renderNavLink(navSection, navSection === section)),
    );
    document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
    content.replaceChildren(...renderPage({ ...route, signal: pageController.signal }));
    document.title = `${route.id || (section?.label ?? "Not found")} · tollgate`;
    scrollTo(0, 0);
  }

  /** @param {Status | null} status Null if the last `GET /api/status` failed. */
  function updateHealth(status) {
    patchChildren(health, renderHealth(status));
    patchChildren(warnings, status && renderStatusWarnings(status));
  }

  addEventListener("hashchange", () => (renderCurrentPage(), main.focus({ preventScroll: true })), { signal });
  signal.addEventListener("abort", () => pageController.abort());
  startPolling(
    signal,
    5000,
    () => getJson("status"),
    updateHealth,
    () => updateHealth(null),
  );
  renderCurrentPage();

  const toolbarButtons = [
    renderIconButton("Switch between light and dark", "theme", toggleTheme),
    renderIconButton("Sign out", "signOut", () => signOut()),
  ];
  return createElement(
    "div",
    { class: "shell" },
    createElement("button", { class: "button skip-link", onclick: () => main.focus() }, "Skip to content"),
    createElement(
      "aside",
      {},
      createElement("a", { href: "#/", class: "home-link" }, renderBrand()),
      nav,
      health,
      createElement("div", { class: "toolbar" }, toolbarButtons),
    ),
    main,
  );
}

/**
 * @param {(typeof SECTIONS)[number]} section
 * @param {boolean} isCurrent
 */
function renderNavLink(section, isCurrent) {
  return createElement(
    "a",
    { href: `#/${section.name}`, "aria-current": isCurrent && "page" },
    renderIcon(section.icon),
    section.label,
  );
}

/** @param {Status | null} status */
function renderHealth(status) {
  if (!status) return createElement("strong", { class: "status-dot error" }, "Not responding");
  const storeLabel =
    status.store === "redis" ? `Redis · ${formatCount(status.instances, "instance")}` : "Embedded store";
  return [
    createElement(
      "strong",
      { class: `status-dot ${status.store_up ? "success" : "error"}` },
      status.store_up ? "Healthy" : "Store unavailable",
    ),
    createElement("span", {}, storeLabel),
  ];
}

/** @param {Status} status */
function renderStatusWarnings({ store_up, reload_error, shadow }) {
  const configLink = createElement("a", { href: "#/config" }, "View the error");
  return [
    !store_up &&
      renderNotice(
        "error",
        "The store is unavailable.",
        "Changes cannot be saved, and the data shown may be out of date.",
      ),
    reload_error &&
      renderNotice("warn", "The last reload failed.", ["The previous config is still active. ", configLink]),
    shadow && renderNotice("info", "Shadow mode is on.", "Requests are counted, but none is rejected."),
  ];
}

function renderNotFoundPage() {
  const overviewLink = createElement("a", { href: "#/", class: "button" }, "Go to the overview");
  return [
    renderPageHeader("Not found"),
    renderCard(null, renderEmptyState("search", "There is no such page", "The link may be mistyped.", overviewLink)),
  ];
}
