// The sign-in form, which takes the admin token.
import { ApiError, signInWithToken } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { formatError } from "../lib/format.js";
import { renderField, renderInput } from "../parts/controls.js";
import { renderBrand } from "../parts/layout.js";
import { renderCode } from "../parts/values.js";

/** @param {string} [signOutReason] */
export function renderSignInPage(signOutReason) {
  const tokenInput = renderInput("token", {
    id: "token",
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  const errorMessage = createElement("p", { class: "form-error", role: "alert" }, signOutReason);

  /** @param {SubmitEvent} event */
  async function handleSubmit(event) {
    event.preventDefault();
    try {
      await signInWithToken(tokenInput.value.trim());
    } catch (error) {
      const isInvalidToken = error instanceof ApiError && error.status === 401;
      errorMessage.textContent = isInvalidToken ? "That is not the admin token." : formatError(error);
      tokenInput.select();
    }
  }

  document.title = "Sign in · tollgate";
  const form = createElement(
    "form",
    { class: "card", onsubmit: handleSubmit },
    createElement("h1", {}, "Sign in"),
    renderField("Admin token", tokenInput, [
      "The ",
      renderCode("token"),
      " under ",
      renderCode("[admin]"),
      " in the config. It is stored until you close this tab.",
    ]),
    errorMessage,
    createElement("button", { class: "button primary" }, "Sign in"),
  );
  return createElement("main", { class: "sign-in" }, renderBrand(), form);
}
