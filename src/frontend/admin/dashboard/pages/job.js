// The detail page of a job: its request and the upstream's response.
/** @import { JobDetail } from "../types.js" */
/** @import { PageContext } from "../lib/address.js" */
import { renderJobButtons } from "../actions/jobs.js";
import { encodePath, getJson } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";
import { createLiveView } from "../lib/live.js";
import {
  renderBackLink,
  renderCard,
  renderCardBody,
  renderColumns,
  renderNotice,
  renderPageHeader,
  renderPropertyList,
} from "../parts/layout.js";
import { renderBadge, renderCode, renderKeyLink, renderMutedText, renderTimestamp } from "../parts/values.js";

/** Longer bodies are truncated, because a browser takes seconds to lay out megabytes of text. */
const MAX_DISPLAYED_CHARACTERS = 50_000;

/** @param {PageContext} context */
export function renderJobPage({ id, signal }) {
  return [
    renderBackLink("#/queues", "Queues"),
    createLiveView(signal, 5000, () => getJson(encodePath`jobs/${id}`), renderJob).element,
  ];
}

/** @param {JobDetail} job */
function renderJob(job) {
  const { id, queue, state, key, created, method, target, attempts, error, body, response } = job;
  const details = renderPropertyList({
    Id: renderCode(id),
    Request: renderCode(`${method} ${target}`),
    Queue: queue,
    Key: key && renderKeyLink(key),
    Accepted: renderTimestamp(created),
    Attempts: formatNumber(attempts),
  });
  const responseBody = typeof response?.body === "string" ? response.body : JSON.stringify(response?.body, null, 2);
  const errorTitle =
    state === "failed"
      ? "Delivery failed:"
      : state === "unknown"
        ? "The upstream may have applied the request:"
        : "Last attempt:";
  return [
    renderPageHeader(
      ["Job", renderBadge(state)],
      null,
      renderJobButtons(job, { onDropped: () => location.assign("#/queues") }),
    ),
    createElement(
      "div",
      { class: "warnings" },
      error && renderNotice(state === "failed" ? "error" : "warn", errorTitle, error),
    ),
    renderCard({ title: "Details" }, renderCardBody(details)),
    renderColumns(
      renderCard(
        { title: "Request body" },
        renderBodyText(body, state === "done" ? "A delivered job's body is not retained." : "Empty."),
      ),
      renderCard(
        { title: "Response", headerExtra: response && `Status ${response.status}` },
        renderBodyText(responseBody, response ? "Empty." : "No response yet."),
      ),
    ),
  ];
}

/**
 * @param {string | undefined} text
 * @param {string} emptyMessage
 */
function renderBodyText(text, emptyMessage) {
  if (!text) return renderCardBody(renderMutedText(emptyMessage));
  const omittedCount = text.length - MAX_DISPLAYED_CHARACTERS;
  return renderCardBody(
    createElement("pre", { tabindex: 0 }, text.slice(0, MAX_DISPLAYED_CHARACTERS)),
    omittedCount > 0 &&
      renderMutedText([
        `${formatNumber(omittedCount)} more characters, which `,
        renderCode("tollgate jobs show"),
        " prints.",
      ]),
  );
}
