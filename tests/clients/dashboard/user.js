// Shared helpers of the dashboard tests: browser setup, HTTP requests and page actions.
import assert from "node:assert/strict";

import { runWithPage } from "../browser.js";

export const { ADMIN_URL, ADMIN_TOKEN, PROXY_URL, CONFIG_KEY_SECRET, MARKUP } = process.env;

/**
 * Opens the sign-in form and calls `runScenario`. Fails on an uncaught script error, a Content Security Policy
 * violation, or a request to an origin other than `ADMIN_URL`.
 */
export function runDashboardTest(runScenario) {
  return runWithPage(
    async (page) => {
      const pageErrors = [];
      page.on("pageerror", (error) => pageErrors.push(error.stack));
      page.on(
        "console",
        (message) => message.text().includes("Content Security Policy") && pageErrors.push(message.text()),
      );
      page.on("request", (request) => new URL(request.url()).origin === ADMIN_URL || pageErrors.push(request.url()));
      await page.goto(ADMIN_URL);
      try {
        await runScenario(page, createPageActions(page));
      } catch (error) {
        console.error(await page.locator("body").innerText(), pageErrors);
        throw error;
      }
      assert.deepEqual(pageErrors, []);
    },
    { reducedMotion: "reduce", colorScheme: "light" },
  );
}

/** Sends `GET path` to the proxy with the API key `secret`, and returns the response status. */
export async function getProxyStatus(secret, path = "/") {
  const response = await fetch(PROXY_URL + path, { headers: { "x-api-key": secret } });
  await response.arrayBuffer();
  return response.status;
}

export async function callAdminApi(method, path, body) {
  const headers = { authorization: `Bearer ${ADMIN_TOKEN}`, "content-type": "application/json" };
  const response = await fetch(`${ADMIN_URL}/api/${path}`, { method, headers, body: JSON.stringify(body) });
  assert.ok(response.ok, `${path}: ${response.status}`);
  return response.json();
}

function createPageActions(page) {
  const dialog = page.getByRole("dialog");
  const clickButton = (name, container = page) => container.getByRole("button", { name, exact: true }).first().click();
  const fillField = (label, text) => page.getByLabel(label, { exact: true }).last().fill(text);
  const waitForText = (text, container = page) => container.getByText(text).filter({ visible: true }).first().waitFor();
  return {
    dialog,
    clickButton,
    fillField,
    waitForText,
    clickLink: (name) => page.getByRole("link", { name, exact: true }).first().click(),
    async openSection(name) {
      await page.getByRole("navigation").getByRole("link", { name }).click();
      await page.getByRole("heading", { name, exact: true }).waitFor();
    },
    async signIn() {
      await fillField("Admin token", ADMIN_TOKEN);
      await clickButton("Sign in");
      await page.getByRole("navigation").waitFor();
    },
    /** Clicks the dialog's button `name`, and waits for a toast that contains `message`. */
    async submitDialog(name, message) {
      await clickButton(name, dialog);
      await waitForText(message, page.locator(".toasts"));
    },
    async assertMarkupIsEscaped(container = page) {
      await waitForText(MARKUP, container);
      assert.equal(await page.locator("img[src=x], b:text-is('bold')").count(), 0);
    },
  };
}
