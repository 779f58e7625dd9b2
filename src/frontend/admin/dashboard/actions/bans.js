// The dialogs that add and remove bans.
/** @import { Ban } from "../types.js" */
import { encodePath, sendMutation } from "../lib/api.js";
import { renderField, renderInput, renderSelect } from "../parts/controls.js";
import { openFormDialog } from "../parts/dialog.js";
import { showToast } from "../parts/toast.js";

/** @typedef {Pick<Ban, "kind" | "target">} BanTarget */

/** @param {BanTarget} [banTarget] If omitted, the dialog has an input for the target. */
export function openAddBanDialog(banTarget) {
  const targetInput = renderInput("target", {
    required: true,
    placeholder: "acme-production, 203.0.113.7 or 203.0.113.0/24",
  });
  const durationSelect = renderSelect("duration", [
    ["15m", "15 minutes"],
    ["1h", "1 hour"],
    ["24h", "24 hours"],
    ["7d", "7 days"],
    ["forever", "Until it is removed"],
  ]);
  openFormDialog({
    title: banTarget ? `Ban ${banTarget.target}` : "Add a ban",
    text: "Every instance rejects the client's requests with 403 until the ban ends.",
    fields: [
      !banTarget && renderField("Key, address or network", targetInput),
      renderField("Duration", durationSelect),
      renderField("Reason", renderInput("reason"), "Optional. The client does not see it."),
    ],
    submitLabel: "Ban",
    isDestructive: true,
    sendRequest: (values) =>
      sendMutation("POST", "bans", banTarget ? { ...values, target: formatBanTarget(banTarget) } : values),
    onSuccess: (/** @type {Ban} */ ban) => showToast(`Banned ${ban.target}.`),
  });
}

/** @param {BanTarget} banTarget */
export function openRemoveBanDialog(banTarget) {
  openFormDialog({
    title: `Remove the ban on ${banTarget.target}?`,
    text: "The client's requests are allowed again, subject to its limits.",
    submitLabel: "Remove ban",
    sendRequest: () => sendMutation("DELETE", encodePath`bans/${formatBanTarget(banTarget)}`),
    onSuccess: () => showToast(`Removed the ban on ${banTarget.target}.`),
  });
}

/**
 * Returns the admin API's `target` value. A key id gets the prefix `key:`, because it can look like an IP address.
 *
 * @param {BanTarget} banTarget
 */
function formatBanTarget({ kind, target }) {
  return kind === "key" ? `key:${target}` : target;
}
