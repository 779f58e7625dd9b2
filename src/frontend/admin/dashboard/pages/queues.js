// Each queue's depth, and its jobs.
/** @import { Job, JobState, Queue } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
/** @import { Column } from "../parts/table.js" */
import { renderJobButtons } from "../actions/jobs.js";
import { buildItemUrl, buildListUrl } from "../lib/address.js";
import { getJson } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { createLiveView } from "../lib/live.js";
import { renderField, renderOptions, renderSelect } from "../parts/controls.js";
import { renderCard, renderEmptyState, renderPageHeader } from "../parts/layout.js";
import { createPaginatedList } from "../parts/list.js";
import { renderTable } from "../parts/table.js";
import { renderBadge, renderCode, renderCount, renderEmptyCell, renderTimestamp } from "../parts/values.js";

/** @type {[state: JobState, title: string, severity?: "warn" | "error"][]} */
const JOB_STATES = [
  ["queued", "Queued"],
  ["sending", "Sending"],
  ["done", "Done"],
  ["failed", "Failed", "error"],
  ["unknown", "Unknown", "warn"],
];

/** @type {Column<Queue>[]} */
const QUEUE_COLUMNS = [
  {
    title: "Queue",
    renderCell: ({ name, has_route }) => [
      createElement("b", {}, name),
      !has_route && createElement("small", {}, "Its route is no longer in the config"),
    ],
  },
  { title: "Oldest queued", renderCell: ({ oldest }) => (oldest ? renderTimestamp(oldest) : renderEmptyCell()) },
  ...JOB_STATES.map(buildStateCountColumn),
];

/** @type {Column<Job>[]} */
const JOB_COLUMNS = [
  { title: "Job", renderCell: renderJobLink },
  { title: "State", renderCell: ({ state }) => renderBadge(state) },
  { title: "Accepted", renderCell: ({ created }) => renderTimestamp(created) },
  {
    title: "Outcome",
    kind: "long-text",
    renderCell: ({ error, status }) => error ?? (status ? `Status ${status}` : renderEmptyCell()),
  },
  { title: "Actions", kind: "actions", renderCell: (job) => renderJobButtons(job, { variant: "small" }) },
];

/** @param {PageContext} context */
export function renderQueuesPage(context) {
  // The default filter is `failed`, because those jobs need an operator's action.
  const { queue, state = "failed" } = context.query;
  const queueSelect = renderSelect("queue", [["", "Any queue"]], queue);
  const list = createPaginatedList(context, {
    apiPath: "jobs",
    filters: [
      renderField("Queue", queueSelect),
      renderField(
        "State",
        renderSelect(
          "state",
          JOB_STATES.map(([name, title]) => [name, title]),
          state,
        ),
      ),
    ],
    pollIntervalMs: 3000,
    columns: JOB_COLUMNS,
    getRowKey: ({ id }) => id,
    renderEmpty: (filters) =>
      renderEmptyState("check", `No ${filters.state} jobs`, "Choose another state or queue to see other jobs."),
  });
  const jobsSection = createElement(
    "div",
    { class: "stack", hidden: true },
    createElement("h2", { class: "subheading" }, "Jobs"),
    list.element,
  );
  let renderedChoices = "";

  /** @param {Queue[]} queues */
  function renderQueues(queues) {
    const queueChoices = queues.map(({ name }) => /** @type {[string, string]} */ ([name, name]));
    // Replace the options only if they changed, because that closes an open dropdown.
    if (renderedChoices !== String(queueChoices))
      queueSelect.replaceChildren(...renderOptions([["", "Any queue"], ...queueChoices], queueSelect.value));
    renderedChoices = String(queueChoices);
    jobsSection.hidden = !queues.length;
    const emptyHint = [
      "Give a route ",
      renderCode("queue = true"),
      " to accept its writes immediately and deliver them within the upstream's limits.",
    ];
    return renderCard(
      null,
      queues.length ? renderTable(QUEUE_COLUMNS, queues) : renderEmptyState("inbox", "No queues", emptyHint),
    );
  }

  return [
    renderPageHeader("Queues", "Requests that are accepted now and delivered later."),
    createLiveView(context.signal, 3000, () => getJson("queues"), renderQueues).element,
    jobsSection,
  ];
}

/**
 * @param {(typeof JOB_STATES)[number]} column
 * @returns {Column<Queue>}
 */
function buildStateCountColumn([state, title, severity]) {
  /** @param {Queue} queue */
  function renderCell(queue) {
    const countElement = renderCount(queue[state], severity);
    return queue[state]
      ? createElement("a", { href: buildListUrl("queues", { queue: queue.name, state }) }, countElement)
      : countElement;
  }
  return { title, kind: "number", renderCell };
}

/** @param {Job} job */
function renderJobLink({ id, method, target, queue, key }) {
  const link = createElement(
    "a",
    { href: buildItemUrl("queues", id), class: "item-link truncated" },
    `${method} ${target}`,
  );
  return [link, createElement("small", {}, key ? `${queue}, from ${key}` : queue)];
}
