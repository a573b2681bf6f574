// Checks a host's page in Chromium. With GPUMART_TEST_SHOTS, it saves screenshots in that folder.
import assert from "node:assert/strict";
import { argv, env } from "node:process";
import { SCREENS, fitsAPhone, newPage, withBrowser } from "./explorer_browser.mjs";

const url = argv[2];

await withBrowser(async () => {
  const page = await newPage(url);
  await page.goto(url);
  const row = (part, hasText) => page.locator(`#${part} tr`, { hasText });
  // The page reloads by itself, so what is not there yet will come.
  await page.locator("#health li", { hasText: "XID 48" }).waitFor();
  await row("prices", "2.10 to 2.90").waitFor();
  await row("earnings", "kWh").waitFor();
  await row("cards", "its owner keeps it").waitFor();
  await row("leases", "running").waitFor();
  await row("demand", "Your price is 2.10").waitFor();
  await row("demand", "<b>B200").waitFor();
  assert.equal(await page.locator("b").count(), 0);

  await fitsAPhone(page);
  for (const [name, size] of Object.entries(env.GPUMART_TEST_SHOTS ? SCREENS : {})) {
    await page.setViewportSize(size);
    await page.screenshot({ path: `${env.GPUMART_TEST_SHOTS}/host-${name}.png`, fullPage: true });
  }
});
