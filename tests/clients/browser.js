// Starts the headless Chromium that the browser tests drive.
import { chromium } from "playwright-core";

/** Runs `callback` with a new page, and closes the browser even if `callback` throws. */
export async function runWithPage(callback, pageOptions = {}) {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM,
    // `--host-resolver-rules` blocks Chromium's background DNS lookups, so that all traffic stays on loopback.
    args: ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"],
  });
  try {
    return await callback(await browser.newPage(pageOptions));
  } finally {
    await browser.close();
  }
}
