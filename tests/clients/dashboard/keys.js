// Tests a key's lifecycle in the dashboard, and checks the proxy's response status after each change.
import assert from "node:assert/strict";

import { MARKUP, callAdminApi, getProxyStatus, runDashboardTest } from "./user.js";

const KEY_ID = "acme/eu #1";

await runDashboardTest(async (page, actions) => {
  const {
    signIn,
    openSection,
    clickLink,
    clickButton,
    fillField,
    waitForText,
    submitDialog,
    dialog,
    assertMarkupIsEscaped,
  } = actions;
  async function readSecretAndCloseDialog() {
    const secret = await dialog.getByLabel("Secret", { exact: true }).inputValue();
    await clickButton("Copy");
    await waitForText("Copied");
    await clickButton("Done");
    await page.locator("dialog").waitFor({ state: "detached" });
    return secret;
  }

  await signIn();
  await openSection("Keys");
  await clickButton("Create key");
  await fillField("Id", KEY_ID);
  await fillField("Note", MARKUP);
  await fillField("Expires", "soon");
  await clickButton("Create key", dialog);
  await waitForText("“soon” is not a date", dialog);
  await fillField("Expires", "90d");
  await clickButton("Create key", dialog);
  const originalSecret = await readSecretAndCloseDialog();
  await assertMarkupIsEscaped(page.getByRole("table"));

  for (const status of [200, 200, 200, 429]) assert.equal(await getProxyStatus(originalSecret), status);
  await clickLink(KEY_ID);
  await waitForText("Current usage");
  await waitForText("3 of 3");
  await assertMarkupIsEscaped();

  await clickButton("Reset limits");
  await submitDialog("Reset limits", "Reset the limits");
  await waitForText("0 of 3");
  assert.equal(await getProxyStatus(originalSecret), 200);

  await clickButton("Edit");
  await dialog.getByLabel("Plan", { exact: true }).selectOption("pro");
  await fillField("Custom limits", "2,000/day, 50/minute");
  await callAdminApi("PATCH", `keys/${encodeURIComponent(KEY_ID)}`, { note: "changed meanwhile" });
  await submitDialog("Save", "Saved");
  for (const text of ["of 1,000", "of 2,000", "of 50", "changed meanwhile"]) await waitForText(text);

  await clickButton("Rotate");
  await clickButton("Rotate", dialog);
  const rotatedSecret = await readSecretAndCloseDialog();
  assert.deepEqual([await getProxyStatus(originalSecret), await getProxyStatus(rotatedSecret)], [401, 200]);

  await clickButton("Ban");
  await fillField("Reason", MARKUP);
  await submitDialog("Ban", "Banned");
  assert.equal(await getProxyStatus(rotatedSecret), 403);
  await openSection("Bans");
  await assertMarkupIsEscaped();
  await clickButton("Remove");
  await submitDialog("Remove ban", "Removed the ban");
  await waitForText("No active bans");
  assert.equal(await getProxyStatus(rotatedSecret), 200);

  await page.goBack();
  await clickButton("Revoke");
  await clickButton("Cancel");
  assert.equal(await getProxyStatus(rotatedSecret), 200);
  await clickButton("Revoke");
  await submitDialog("Revoke", "Revoked");
  assert.equal(await getProxyStatus(rotatedSecret), 401);

  await openSection("Keys");
  await clickButton("Import");
  const rows = Array.from({ length: 30 }, (_, index) => `key-${index + 10},imported-secret-${index + 10}\n`);
  const file = { name: "keys.csv", mimeType: "text/csv", buffer: Buffer.from(`id,secret\n${rows.join("")}`) };
  await dialog.getByLabel("CSV file").setInputFiles(file);
  await submitDialog("Import", "Imported 30 keys");
  await clickButton("Next");
  await waitForText("Rows 26 to 32");
  assert.equal(await getProxyStatus("imported-secret-39"), 200);
  await fillField("Search", "KEY-12");
  await waitForText("key-12");
  await page.reload();
  await waitForText("key-12");
  assert.equal(await page.locator("tbody tr").count(), 1);
  await fillField("Search", "nobody");
  await waitForText("No key matches");
});
