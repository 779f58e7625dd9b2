// Tests live traffic updates, retrying and dropping failed jobs, upstream budgets, bans and the usage export.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";

import { CONFIG_KEY_SECRET, MARKUP, callAdminApi, getProxyStatus, runDashboardTest } from "./user.js";

await runDashboardTest(async (page, actions) => {
  const { signIn, openSection, clickLink, clickButton, fillField, waitForText, submitDialog, assertMarkupIsEscaped } =
    actions;
  const getCard = (title) => page.locator(".card", { has: page.getByText(title, { exact: true }) }).first();

  await signIn();
  await waitForText("No key is being limited");
  const { secret } = await callAdminApi("POST", "keys", { id: MARKUP });
  for (let sentCount = 0; sentCount < 5; sentCount++) await getProxyStatus(secret);
  for (let sentCount = 0; sentCount < 4; sentCount++) await getProxyStatus(CONFIG_KEY_SECRET, "/cached");
  await waitForText(/^9$/, getCard("Allowed"));
  await waitForText(/^2$/, getCard("Limited"));
  await waitForText("75%", getCard("Cache hits"));
  await waitForText("written", getCard("Busiest keys"));
  await assertMarkupIsEscaped(getCard("Most limited keys"));
  assert.ok((await page.locator(".plot rect.limited").count()) > 0);
  await page.locator(".plot").press("End");
  await waitForText("Allowed", page.locator(".tooltip"));

  await waitForText("2 jobs may not have been delivered");
  await clickLink("Review");
  await clickLink("POST /orders");
  await assertMarkupIsEscaped(getCard("Request body"));
  await assertMarkupIsEscaped(getCard("Response"));
  await clickButton("Retry");
  await waitForText("The job is queued again");
  await openSection("Queues");
  await clickButton("Drop");
  await submitDialog("Drop", "The job is dropped");
  await waitForText("No failed jobs");

  await getProxyStatus(CONFIG_KEY_SECRET, "/paced");
  assert.equal(await getProxyStatus(CONFIG_KEY_SECRET, "/paced/busy"), 429);
  await openSection("Upstreams");
  await waitForText("2 of 40", getCard("paced"));
  await waitForText("Paused after a 429", getCard("paced"));
  await waitForText("75% hits");

  await openSection("Breaches");
  await assertMarkupIsEscaped();
  await openSection("Bans");
  await clickButton("Add ban");
  await fillField("Key, address or network", "192.0.2.0/24");
  await submitDialog("Ban", "Banned 192.0.2.0/24");
  await clickButton("Remove");
  await submitDialog("Remove ban", "Removed the ban");

  await openSection("Usage");
  await waitForText("written");
  await fillField("Key", MARKUP);
  await page.getByLabel("Period").selectOption("month");
  const [download] = await Promise.all([page.waitForEvent("download"), clickButton("Export CSV")]);
  const lines = (await readFile(await download.path(), "utf8")).trim().split("\n");
  const normalizedLines = lines.map((line) => line.replace(/,\d{4}-\d\d,/, ",MONTH,"));
  assert.deepEqual(normalizedLines, ["key,account,period,allowed,limited,cost", `${MARKUP},${MARKUP},MONTH,3,2,3`]);
});
