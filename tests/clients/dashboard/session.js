// Tests sign-in and sign-out, keyboard navigation, themes, cross-origin requests, a mobile viewport and error states.
import assert from "node:assert/strict";
import { readFile, writeFile } from "node:fs/promises";

import { ADMIN_TOKEN, ADMIN_URL, callAdminApi, runDashboardTest } from "./user.js";

const { CONFIG, OTHER_SITE } = process.env;

await runDashboardTest(async (page, actions) => {
  const { openSection, clickLink, clickButton, waitForText, dialog } = actions;
  const { keyboard } = page;
  const getFocusedText = () => page.evaluate(() => document.activeElement.textContent);
  const getBackgroundColor = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);

  async function typeAndSubmit(text) {
    await keyboard.insertText(text);
    await keyboard.press("Enter");
  }

  async function tabToElement(label) {
    for (let pressCount = 0; (await getFocusedText()) !== label; pressCount++) {
      assert.ok(pressCount < 20, `Tab does not reach ${label}`);
      await keyboard.press("Tab");
    }
  }

  await waitForText("Admin token");
  await typeAndSubmit("wrong ✓");
  await waitForText("That is not the admin token");
  await typeAndSubmit(ADMIN_TOKEN);
  await waitForText("No traffic yet");
  await tabToElement("Keys");
  await keyboard.press("Enter");
  await waitForText("written");
  await tabToElement("Create key");
  await keyboard.press("Enter");
  await dialog.waitFor();
  await typeAndSubmit("by-keyboard");
  await waitForText("The secret of by-keyboard");
  await keyboard.press("Escape");
  await waitForText("2 keys");
  await tabToElement("written");
  await callAdminApi("POST", "keys", { id: "zenith", note: "w".repeat(300) });
  await page.evaluate(() => document.dispatchEvent(new Event("visibilitychange")));
  await waitForText("zenith");
  assert.equal(await getFocusedText(), "written", "a refresh moved the focus");

  const lightBackground = await getBackgroundColor();
  await clickButton("Switch between light and dark");
  const darkBackground = await getBackgroundColor();
  assert.notEqual(darkBackground, lightBackground);
  await clickButton("Switch between light and dark");
  await page.emulateMedia({ colorScheme: "dark" });
  assert.equal(await getBackgroundColor(), darkBackground);

  // Even with the admin token, a cross-origin page cannot send `Authorization`: the preflight fails in `cors` mode,
  // and the browser drops the header in `no-cors` mode.
  const otherSitePage = await page.context().browser().newPage();
  await otherSitePage.goto(OTHER_SITE);
  const outcomes = await otherSitePage.evaluate(
    async ([url, token]) => {
      const headers = { authorization: `Bearer ${token}` };
      const requests = ["cors", "no-cors"].map((mode) => fetch(url, { method: "POST", mode, headers }));
      return (await Promise.allSettled(requests)).map(({ status }) => status);
    },
    [`${ADMIN_URL}/api/keys/by-keyboard/revoke`, ADMIN_TOKEN],
  );
  assert.deepEqual(outcomes, ["rejected", "fulfilled"]);
  assert.equal((await callAdminApi("GET", "keys/by-keyboard")).status, "active");
  await otherSitePage.close();

  await page.setViewportSize({ width: 360, height: 740 });
  async function assertFitsViewport(text) {
    await waitForText(text);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, `"${text}" is too wide`);
  }
  await assertFitsViewport("zenith");
  await clickLink("zenith");
  await assertFitsViewport("No breaches");
  const expectedTextBySection = {
    Overview: "No traffic yet",
    Usage: "No usage yet",
    Breaches: "No breaches",
    Bans: "No active bans",
    Upstreams: "0 of 40",
    Queues: "No failed jobs",
    Config: "/cached",
  };
  for (const [name, text] of Object.entries(expectedTextBySection)) {
    await openSection(name);
    await assertFitsViewport(text);
  }

  const config = await readFile(CONFIG, "utf8");
  await writeFile(CONFIG, config.replace("3/hour", "3/huor"));
  await clickButton("Reload");
  await waitForText("The last reload failed");
  await assertFitsViewport("3/huor");
  await writeFile(CONFIG, config);
  await clickButton("Reload");
  await waitForText("The config is reloaded");

  await page.goto(`${ADMIN_URL}/#/keys/nobody`);
  await waitForText("No key has the id “nobody”");
  await openSection("Upstreams");
  await waitForText("0 of 40");
  await page.context().setOffline(true);
  await waitForText("This data may be out of date");
  await waitForText("0 of 40");
  await openSection("Usage");
  await waitForText("The server is not responding");
  await page.context().setOffline(false);
  await clickButton("Try again");
  await waitForText("No usage yet");

  const newToken = "the-next-admin-token-0123456789";
  await openSection("Overview");
  await writeFile(CONFIG, config.replace(ADMIN_TOKEN, newToken));
  await waitForText("The token is no longer accepted");
  await typeAndSubmit(newToken);
  await clickButton("Sign out");
  await page.reload();
  await waitForText("Admin token");
});
