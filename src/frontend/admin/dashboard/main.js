// Entry point. Renders the dashboard if an admin token is stored, and the sign-in form otherwise.
import { isSignedIn, session } from "./lib/api.js";
import { applyTheme } from "./lib/theme.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { toastContainer } from "./parts/toast.js";
import { renderShell } from "./shell.js";

let viewController = new AbortController();

/** @param {string} [signOutReason] Shown on the sign-in form. */
function renderApp(signOutReason) {
  viewController.abort();
  viewController = new AbortController();
  document.body.replaceChildren(
    isSignedIn() ? renderShell(viewController.signal) : renderSignInPage(signOutReason),
    toastContainer,
  );
  document.getElementById("token")?.focus();
}

applyTheme();
session.onChange = renderApp;
renderApp();
