// The buttons and dialogs that retry or drop a job.
/** @import { Job } from "../types.js" */
import { ApiError, encodePath, sendMutation } from "../lib/api.js";
import { refreshAllViews } from "../lib/live.js";
import { renderButton } from "../parts/controls.js";
import { openFormDialog } from "../parts/dialog.js";
import { showToast } from "../parts/toast.js";

const QUEUED_MESSAGE = "The job is queued again.";

/**
 * @param {Job} job
 * @param {{ variant?: string, onDropped?: () => void }} options
 */
export function renderJobButtons(job, { variant, onDropped }) {
  return [
    (job.state === "failed" || job.state === "unknown") && renderButton("Retry", () => retryJob(job), { variant }),
    job.state !== "sending" && renderButton("Drop", () => openDropJobDialog(job, onDropped), { variant }),
  ];
}

/** @param {Job} job */
async function retryJob({ id, state }) {
  const sendRequest = () => requestRetry(id);
  /** @param {string | null} conflict */
  const onSuccess = (conflict) => (conflict ? openOverwriteDialog(id, conflict) : showToast(QUEUED_MESSAGE));
  if (state !== "unknown") return sendRequest().then(onSuccess).finally(refreshAllViews);
  const text = "The upstream may have applied this request already, and a retry would then apply it twice.";
  openFormDialog({ title: "Send this job again?", text, submitLabel: "Retry", sendRequest, onSuccess });
}

/**
 * Resolves to null if the job is queued, or to the description of the newer write that it would overwrite.
 *
 * @param {string} id
 */
async function requestRetry(id) {
  try {
    await sendMutation("POST", encodePath`jobs/${id}/retry`);
    return null;
  } catch (error) {
    if (!(error instanceof ApiError && error.status === 409 && error.message.includes("force=true"))) throw error;
    return error.message.replace(/;.*/, "");
  }
}

/**
 * @param {string} id
 * @param {string} conflict
 */
function openOverwriteDialog(id, conflict) {
  openFormDialog({
    title: "Overwrite a newer write?",
    text: `If it is retried, ${conflict}.`,
    submitLabel: "Overwrite",
    isDestructive: true,
    sendRequest: () => sendMutation("POST", encodePath`jobs/${id}/retry?force=true`),
    onSuccess: () => showToast(QUEUED_MESSAGE),
  });
}

/**
 * @param {Job} job
 * @param {() => void} [onDropped]
 */
function openDropJobDialog({ id, method, target }, onDropped) {
  openFormDialog({
    title: "Drop this job?",
    text: `${method} ${target} is deleted permanently, with its body, and is not sent again.`,
    submitLabel: "Drop",
    isDestructive: true,
    sendRequest: () => sendMutation("DELETE", encodePath`jobs/${id}`),
    onSuccess: () => {
      showToast("The job is dropped.");
      onDropped?.();
    },
  });
}
