// Modal dialogs. The native `<dialog>` element traps focus and closes on Escape.
/** @import { Child } from "../lib/dom.js" */
import { createElement } from "../lib/dom.js";
import { formatError } from "../lib/format.js";
import { refreshAllViews } from "../lib/live.js";
import { getFormValues, renderButton } from "./controls.js";
import { showToast } from "./toast.js";

/**
 * @param {string} title
 * @param {(closeDialog: () => void) => Child} renderContent
 */
export function openDialog(title, renderContent) {
  const dialog = createElement("dialog", { "aria-label": title }, createElement("h2", {}, title));
  dialog.addEventListener("close", () => dialog.remove());
  dialog.append(
    createElement(
      "div",
      {},
      renderContent(() => dialog.close()),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Opens a form that calls `sendRequest` with its values on submit. On success, it closes, refreshes all views and calls
 * `onSuccess`. On failure, it stays open with its input and shows the error.
 *
 * @template T
 * @param {object} options
 * @param {string} options.title
 * @param {Child} [options.text]
 * @param {Child} [options.fields]
 * @param {string} options.submitLabel
 * @param {boolean} [options.isDestructive]
 * @param {(values: Record<string, string>) => Promise<T>} options.sendRequest
 * @param {(result: T) => void} options.onSuccess
 */
export function openFormDialog({ title, text, fields, submitLabel, isDestructive, sendRequest, onSuccess }) {
  openDialog(title, (closeDialog) => {
    const errorMessage = createElement("p", { class: "form-error", role: "alert" });
    const submitButton = createElement(
      "button",
      { class: `button ${isDestructive ? "danger" : "primary"}` },
      submitLabel,
    );
    const footer = createElement("footer", {}, renderButton("Cancel", closeDialog), submitButton);
    const form = createElement(
      "form",
      { onsubmit: handleSubmit },
      text && createElement("p", {}, text),
      fields,
      errorMessage,
      footer,
    );

    /** @param {SubmitEvent} event */
    async function handleSubmit(event) {
      event.preventDefault();
      if (submitButton.hasAttribute("aria-busy")) return;
      submitButton.setAttribute("aria-busy", "true");
      errorMessage.textContent = "";
      try {
        const result = await sendRequest(getFormValues(form));
        closeDialog();
        refreshAllViews();
        onSuccess(result);
      } catch (error) {
        if (form.isConnected) errorMessage.textContent = formatError(error);
        else showToast(formatError(error), "error");
        footer.scrollIntoView({ block: "nearest" });
      } finally {
        submitButton.removeAttribute("aria-busy");
      }
    }

    return form;
  });
}
