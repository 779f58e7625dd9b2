// Sends cross-origin requests from each PAGE to both proxies, and prints as JSON what CORS lets the page read.
// Usage: cors.js SECRET PROXY PROXY PAGE...
import { runWithPage } from "./browser.js";

const [secret, firstProxyUrl, secondProxyUrl, ...pageUrls] = process.argv.slice(2);

/** Runs in the browser. Each request has a different path, so each needs its own preflight. */
async function sendThreeRequests({ proxyUrl, secret }) {
  const observations = [];
  for (const path of ["/1", "/2", "/3"]) {
    try {
      const response = await fetch(proxyUrl + path, { method: "PUT", headers: { "x-api-key": secret } });
      observations.push({
        status: response.status,
        remaining: response.headers.get("x-ratelimit-remaining"),
        waits: Number(response.headers.get("retry-after")) > 0,
        violated: response.ok ? null : (await response.json())["violated-policies"],
      });
    } catch {
      observations.push("blocked");
    }
  }
  return observations;
}

const results = await runWithPage(async (page) => {
  const observations = [];
  for (const url of pageUrls) {
    await page.goto(url);
    for (const proxyUrl of [firstProxyUrl, secondProxyUrl]) {
      observations.push(await page.evaluate(sendThreeRequests, { proxyUrl, secret }));
    }
  }
  return observations;
});
console.log(JSON.stringify(results));
