// Buttons and form fields.
/** @import { Attributes, Child } from "../lib/dom.js" */
/** @import { IconName } from "./icons.js" */
import { createElement } from "../lib/dom.js";
import { formatError } from "../lib/format.js";
import { renderIcon } from "./icons.js";
import { showToast } from "./toast.js";

/**
 * The buttons whose action is still running. They are not disabled, because a disabled button loses keyboard focus.
 *
 * @type {WeakSet<Element>}
 */
const busyButtons = new WeakSet();
let hintCount = 0;

/**
 * @param {string} label
 * @param {() => unknown} action If it throws or rejects, a toast shows the error.
 * @param {{ variant?: string, icon?: IconName, disabled?: boolean }} [options]
 */
export function renderButton(label, action, { variant = "", icon: iconName, disabled } = {}) {
  const attributes = { type: "button", class: `button ${variant}`, disabled, onclick: createClickHandler(action) };
  return createElement("button", attributes, iconName && renderIcon(iconName), label);
}

/**
 * @param {string} label
 * @param {IconName} iconName
 * @param {() => unknown} action
 */
export function renderIconButton(label, iconName, action) {
  const attributes = {
    type: "button",
    class: "button icon-only",
    title: label,
    "aria-label": label,
    onclick: createClickHandler(action),
  };
  return createElement("button", attributes, renderIcon(iconName));
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {Child} [hint]
 */
export function renderField(label, control, hint) {
  const hintId = `hint-${++hintCount}`;
  control.setAttribute("aria-label", label);
  if (hint) control.setAttribute("aria-describedby", hintId);
  return createElement(
    "label",
    { class: "field" },
    createElement("span", {}, label),
    control,
    hint && createElement("small", { id: hintId }, hint),
  );
}

/**
 * @param {string} name
 * @param {Attributes} [attributes]
 */
export function renderInput(name, attributes = {}) {
  return createElement("input", {
    name,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    ...attributes,
  });
}

/**
 * @param {string} name
 * @param {[value: string, label: string][]} choices
 * @param {string} [selectedValue]
 */
export function renderSelect(name, choices, selectedValue) {
  return createElement("select", { name }, renderOptions(choices, selectedValue));
}

/**
 * Appends `selectedValue` if it is not in `choices`. Otherwise the browser would select the first option instead.
 *
 * @param {[value: string, label: string][]} choices
 * @param {string} [selectedValue]
 */
export function renderOptions(choices, selectedValue) {
  const allChoices =
    !selectedValue || choices.some(([value]) => value === selectedValue)
      ? choices
      : [...choices, [selectedValue, selectedValue]];
  return allChoices.map(([value, label]) =>
    createElement("option", { value, selected: value === selectedValue }, label),
  );
}

/**
 * @param {HTMLFormElement} form
 * @returns {Record<string, string>}
 */
export function getFormValues(form) {
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]));
}

/**
 * Returns a click handler that runs `action`, ignores further clicks until it settles, and shows its error in a toast.
 *
 * @param {() => unknown} action
 */
function createClickHandler(action) {
  return async (/** @type {{ currentTarget: Element }} */ { currentTarget: clickedButton }) => {
    if (busyButtons.has(clickedButton)) return;
    busyButtons.add(clickedButton);
    clickedButton.setAttribute("aria-busy", "true");
    try {
      await action();
    } catch (error) {
      showToast(formatError(error), "error");
    } finally {
      busyButtons.delete(clickedButton);
      clickedButton.removeAttribute("aria-busy");
    }
  };
}
