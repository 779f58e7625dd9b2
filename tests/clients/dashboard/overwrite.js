// Retries a failed job whose target a newer job has written.
import { runDashboardTest } from "./user.js";

await runDashboardTest(async (page, { signIn, clickLink, clickButton, waitForText, submitDialog, dialog }) => {
  await signIn();
  await clickLink("Review");
  await clickButton("Retry");
  await waitForText(process.env.NEWER_ID, dialog);
  await submitDialog("Overwrite", "The job is queued again");
});
