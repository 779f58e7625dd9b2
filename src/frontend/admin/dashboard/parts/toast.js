// Toasts: temporary notifications of an action's result.
import { createElement } from "../lib/dom.js";
import { renderIcon } from "./icons.js";

const TOAST_DURATION_MS = { success: 4000, error: 10_000 };

/** Always in the document, because screen readers announce only changes to a live region that already exists. */
export const toastContainer = createElement("div", { class: "toasts", role: "status" });

/**
 * @param {string} message
 * @param {"success" | "error"} severity
 */
export function showToast(message, severity = "success") {
  const element = createElement(
    "div",
    { class: `toast ${severity}` },
    renderIcon(severity === "success" ? "check" : "warning"),
    message,
  );
  toastContainer.append(element);
  setTimeout(() => element.remove(), TOAST_DURATION_MS[severity]);
}
