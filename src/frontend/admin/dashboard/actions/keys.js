// The dialogs that create and change keys.
/** @import { IssuedKey, Key, Status } from "../types.js" */
import { encodePath, getJson, sendMutation } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { refreshAllViews } from "../lib/live.js";
import { renderButton, renderField, renderInput, renderSelect } from "../parts/controls.js";
import { openDialog, openFormDialog } from "../parts/dialog.js";
import { renderNotice } from "../parts/layout.js";
import { showToast } from "../parts/toast.js";
import { renderCode } from "../parts/values.js";

export async function openCreateKeyDialog() {
  const idInput = renderInput("id", { required: true, placeholder: "acme-production" });
  openFormDialog({
    title: "Create a key",
    fields: [
      renderField("Id", idInput, "Public and permanent. It appears in usage and logs."),
      await renderSettingFields(),
    ],
    submitLabel: "Create key",
    sendRequest: ({ limits, ...textValues }) => {
      const nonEmptyEntries = Object.entries(textValues).filter(([, text]) => text);
      return sendMutation("POST", "keys", { ...Object.fromEntries(nonEmptyEntries), limits: splitRates(limits) });
    },
    onSuccess: openSecretDialog,
  });
}

/** @param {Key} key */
export async function openEditKeyDialog(key) {
  const originalSettings = getKeySettings(key);
  openFormDialog({
    title: `Edit ${key.id}`,
    fields: await renderSettingFields(key),
    submitLabel: "Save",
    sendRequest: (values) => {
      // Send only the edited fields, so that a concurrent update of another field is not overwritten.
      const editedEntries = Object.entries(values).filter(([name, text]) => text !== originalSettings[name].trim());
      const parsedEntries = editedEntries.map(([name, text]) => [name, name === "limits" ? splitRates(text) : text]);
      const keyUpdate = Object.fromEntries(parsedEntries);
      return sendMutation(
        "PATCH",
        encodePath`keys/${key.id}`,
        keyUpdate.account === "" ? { ...keyUpdate, account: key.id } : keyUpdate,
      );
    },
    onSuccess: () => showToast(`Saved ${key.id}.`),
  });
}

/** @param {Key} key */
export function openRotateKeyDialog({ id }) {
  const graceSelect = renderSelect("grace", [
    ["", "Immediately"],
    ["1h", "In 1 hour"],
    ["24h", "In 24 hours"],
    ["7d", "In 7 days"],
  ]);
  openFormDialog({
    title: `Rotate ${id}`,
    text: "The key gets a new secret, and keeps its counters and its usage history.",
    fields: renderField("The old secret stops working", graceSelect),
    submitLabel: "Rotate",
    sendRequest: (values) => sendMutation("POST", encodePath`keys/${id}/rotate`, { grace: values.grace || null }),
    onSuccess: openSecretDialog,
  });
}

/** @param {Key} key */
export function openResetKeyDialog({ id, account }) {
  openFormDialog({
    title: `Reset ${id}?`,
    text: `The rate limit counters of all keys of the account ${account} are reset. The usage history is retained.`,
    submitLabel: "Reset limits",
    sendRequest: () => sendMutation("POST", encodePath`keys/${id}/reset`),
    onSuccess: () => showToast(`Reset the limits of ${id}.`),
  });
}

/** @param {Key} key */
export function openRevokeKeyDialog({ id }) {
  openFormDialog({
    title: `Revoke ${id}?`,
    text: "Its secret stops working on every instance, and this cannot be undone. A ban is the temporary option.",
    submitLabel: "Revoke",
    isDestructive: true,
    sendRequest: () => sendMutation("POST", encodePath`keys/${id}/revoke`),
    onSuccess: () => showToast(`Revoked ${id}.`),
  });
}

export function openImportKeysDialog() {
  const fileInput = renderInput("file", { type: "file", accept: ".csv,text/csv", required: true });
  const [mapInput, ignoreInput] = [renderInput("map"), renderInput("ignore")];
  const buildQuery = () =>
    new URLSearchParams(
      [mapInput, ignoreInput].flatMap(({ name, value }) =>
        value.split(",").flatMap((item) => (item.trim() ? [[name, item.trim()]] : [])),
      ),
    );
  const columnsHint = [
    renderCode("id"),
    ", and ",
    renderCode("secret"),
    " or ",
    renderCode("sha256"),
    ". Optional: plan, account, expires, note and status.",
  ];
  openFormDialog({
    title: "Import keys",
    text: "Clients keep their existing secrets. If any row is invalid, no key is imported.",
    fields: [
      renderField("CSV file", fileInput, ["The header row names the columns: ", columnsHint]),
      renderField("Map columns", mapInput, "Such as: API key=secret, Churned=revoked"),
      renderField("Ignore columns", ignoreInput, "Names or numbers, separated by commas"),
    ],
    submitLabel: "Import",
    sendRequest: () => sendMutation("POST", `imports?${buildQuery()}`, fileInput.files?.[0]),
    onSuccess: (
      /** @type {{ imported: number, ignored_columns: string[] }} */ { imported, ignored_columns: ignoredNames },
    ) => {
      const ignoredText = ignoredNames.length ? ` Ignored columns: ${ignoredNames.join(", ")}.` : "";
      showToast(`Imported ${formatCount(imported, "key")}.${ignoredText}`);
      // An instance takes up to 1 s to load imported keys from the store.
      setTimeout(refreshAllViews, 1000);
    },
  });
}

/**
 * @param {Key} [key]
 * @returns {Record<string, string>}
 */
function getKeySettings(key) {
  const { plan = "", account = "", expires, note, limits = [] } = key ?? {};
  return { plan, account, expires: expires ?? "", note: note ?? "", limits: limits.join(", ") };
}

/** @param {Key} [key] */
async function renderSettingFields(key) {
  /** @type {Status} */
  const { plans } = await getJson("status");
  const { plan, account, expires, note, limits } = getKeySettings(key);
  const selectedPlan = plan || plans.find(({ name }) => name === "default")?.name;
  const planSelect = renderSelect(
    "plan",
    plans.map(({ name, limits }) => [name, `${name} (${limits.join(", ") || "no limits"})`]),
    selectedPlan,
  );
  return [
    renderField("Plan", planSelect),
    createElement(
      "div",
      { class: "field-row" },
      renderField(
        "Account",
        renderInput("account", { value: account, placeholder: "Same as the id" }),
        "Its keys share their limits.",
      ),
      renderField(
        "Expires",
        renderInput("expires", { value: expires, placeholder: "Never" }),
        "Such as 90d or 2030-12-31.",
      ),
    ),
    renderField(
      "Custom limits",
      renderInput("limits", { value: limits, placeholder: "None" }),
      "Such as 100/minute, 5000/day. Each replaces the plan's limit for the same window.",
    ),
    renderField("Note", createElement("textarea", { name: "note", rows: 2 }, note)),
  ];
}

/**
 * Splits at commas, but not at one inside a number, as in `1,000/hour`.
 *
 * @param {string} text
 */
function splitRates(text) {
  return text
    .split(/(?<!\d),|,(?!\d)/)
    .map((rate) => rate.trim())
    .filter(Boolean);
}

/** @param {IssuedKey} issuedKey */
function openSecretDialog({ id, secret }) {
  const secretInput = renderInput("secret", {
    value: secret,
    readonly: true,
    class: "secret",
    onfocus: () => secretInput.select(),
  });
  const copyButton = renderButton("Copy", copySecret, { icon: "copy" });

  async function copySecret() {
    secretInput.select();
    // `navigator.clipboard` is undefined outside a secure context (HTTPS or localhost).
    const isCopied = await (navigator.clipboard?.writeText(secret).then(
      () => true,
      () => false,
    ) ?? document.execCommand("copy"));
    copyButton.lastChild?.replaceWith(isCopied ? "Copied" : "Copy it manually");
  }

  openDialog(`The secret of ${id}`, (closeDialog) => [
    renderNotice("warn", "Copy it now.", "It is not stored, and cannot be shown again."),
    renderField("Secret", secretInput),
    createElement("footer", {}, copyButton, renderButton("Done", closeDialog, { variant: "primary" })),
  ]);
}
