// Drives the explorer page in the `chromium` on PATH.
// Usage: node explorer.mjs URL [--tokens | --shots DIR | --time]
//
// With no option it checks a market of three providers: a MIG H100 in DE with one 1g.10gb slice
// leased, RTX 4090s in SE at 0.34, and a host at 9.99 whose names are HOSTILE. Once it prints
// "waiting for a new offer", an L4 at 0.11 must join.
//
// With --tokens it checks a market that starts empty. Once it prints "waiting for token sellers",
// those of TOKEN_ROWS must join, and at "waiting for a seller to leave", the one in SE must stop.
import assert from "node:assert/strict";
import { join } from "node:path";
import { stdout } from "node:process";
import { URL } from "node:url";
import { parseArgs } from "node:util";
import { SCREENS, fitsAPhone, hasParameter, isLive, newPage, rows, showsOnly, withBrowser } from "./explorer_browser.mjs";

const HOSTILE = `<img src=x onerror="window.hacked=1">'&`;
/** The cells of each row but the provider's. By price alone, the first would come last. */
const TOKEN_ROWS = [
  [`${HOSTILE} simulated${HOSTILE} · revision ${HOSTILE}`, "1,024", "2 of 2", "–", "9.00", "9.00", "9.99"],
  ["acme/chat simulatedq4_k_m · revision v2 · min charge 0.02 USDC a tab", "2,048", "8 of 8", "DE", "0.05", "0.01", "0.20"],
  ["Acme/Chat simulated", "1,024", "2 of 2", "SE", "0.10", "0.10", "0.40"],
];

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: { tokens: { type: "boolean" }, shots: { type: "string" }, time: { type: "boolean" } },
});
const url = new URL(positionals[0]);

async function hasCharts(page) {
  await page.locator("#history canvas").waitFor();
  await page.locator("#depth canvas").waitFor();
}

async function filters(page) {
  await page.getByLabel("Country", { exact: true }).fill("SE");
  await hasParameter(page, "country", "SE");
  await showsOnly(page, "RTX 4090");
  await page.reload();
  await showsOnly(page, "RTX 4090");
  assert.equal(await page.getByLabel("Country", { exact: true }).inputValue(), "SE");
  await page.goBack();
  await rows(page, "H100").first().waitFor();

  const query = page.getByLabel("Query", { exact: true });
  await query.fill("colour=red");
  await query.press("Enter");
  await page.getByRole("alert").filter({ hasText: "colour" }).waitFor();
  await query.fill("price<0.001");
  await query.press("Enter");
  await page.locator("#miss", { hasText: "No offer matches price" }).waitFor();
  await page.getByRole("button", { name: "Clear" }).click();
  await hasParameter(page, "q", null);
}

async function sorts(page) {
  for (const [sort, order, end] of [["price", "ascending", "last"], ["price-", "descending", "first"]]) {
    await page.getByRole("button", { name: "Price", exact: true }).click();
    await hasParameter(page, "sort", sort);
    await page.locator(`th[aria-sort=${order}]`, { hasText: "Price" }).waitFor();
    await rows(page)[end]().filter({ hasText: "9.99" }).waitFor();
    const prices = (await rows(page).locator(".price").allTextContents()).map(Number);
    assert.deepEqual(prices, prices.toSorted((a, b) => (order === "ascending" ? a - b : b - a)));
  }
}

async function backToMarket(page) {
  await page.getByRole("link", { name: "Market" }).click();
  await hasParameter(page, "sort", "price-");
  for (const text of ["H100", "RTX 4090", HOSTILE]) await rows(page, text).first().waitFor();
}

async function opensAProviderByKeyboard(page) {
  const link = rows(page, "H100").first().getByRole("link");
  await page.getByRole("button", { name: "Price", exact: true }).focus();
  for (let presses = 0; !(await link.evaluate((element) => element.matches(":focus-visible"))); presses++) {
    assert(presses < 100, "Tab never reaches the provider's link");
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press("Enter");
  await page.locator(".part.leased", { hasText: "1g.10gb" }).waitFor();
  assert.equal(await page.locator(".part.leased").count(), 1);
  await showsOnly(page, "H100");
  await fitsAPhone(page);
  await backToMarket(page);
}

async function keepsNamesAsText(page) {
  const row = rows(page, "9.99");
  assert.equal(await row.locator(".gpu").textContent(), HOSTILE);
  assert.equal(await row.getByRole("link").textContent(), HOSTILE);
  await page.locator("#models").getByRole("button", { name: HOSTILE }).click();
  await page.locator("#depth .model", { hasText: HOSTILE }).waitFor();
  await row.getByRole("button").click();
  assert.match(await page.locator("#offers .command code").textContent(), /^gpumart [\w. ]+ --where 'provider=\w+ offer=\w+' --max-price 9\.99$/);
  await fitsAPhone(page);
  assert.equal(await page.locator("main img").count(), 0);

  await row.getByRole("link").click();
  assert.equal(await page.locator(".host h3", { hasText: "hacked" }).textContent(), HOSTILE);
  assert.equal(await page.locator(".card .gpu").first().textContent(), HOSTILE);
  await fitsAPhone(page);
  assert.equal(await page.locator("main img").count(), 0);
  assert.equal(await page.evaluate(() => globalThis.hacked), undefined);
  await backToMarket(page);
}

async function seesANewOffer(page) {
  await rows(page, "RTX 4090").getByRole("button").press("Enter");
  await isLive(page);
  let navigations = 0;
  page.on("framenavigated", () => navigations++);
  stdout.write("waiting for a new offer\n");
  await rows(page, "L4").filter({ hasText: "0.11" }).waitFor();
  assert.equal(navigations, 0);
  assert.equal(await rows(page, "RTX 4090").locator("[aria-expanded=true]:focus").count(), 1, "the update closed a row or took the focus");
}

async function check() {
  const page = await newPage(url);
  await page.goto(url.href);
  for (const text of ["H100", "RTX 4090", HOSTILE]) await rows(page, text).first().waitFor();
  for (const step of [hasCharts, filters, sorts, opensAProviderByKeyboard, keepsNamesAsText, seesANewOffer]) await step(page);
}

const tokenRows = (page, hasText) => page.locator("#tokens .token-offer", { hasText });

async function hasTokenRows(page, count) {
  await tokenRows(page).nth(count - 1).waitFor();
  await tokenRows(page).nth(count).waitFor({ state: "detached" });
}

async function seesTokenSellersJoin(page) {
  await page.getByText("No tokens are on sale.").waitFor();
  await isLive(page);
  stdout.write("waiting for token sellers\n");
  await hasTokenRows(page, TOKEN_ROWS.length);
  await tokenRows(page, "unreached").first().waitFor({ state: "detached" });
  const cells = await Promise.all((await tokenRows(page).all()).map((row) => row.locator("td:not(:has(a))").allTextContents()));
  assert.deepEqual(cells, TOKEN_ROWS);
  assert.equal(await page.locator("main img").count(), 0);
  assert.doesNotMatch(await page.content(), /v1\/tabs/, "the page holds a tab's URL");
  await page.getByText("No cards are on offer yet.").waitFor();
  await fitsAPhone(page);
}

async function copiesTheProxyCommand(page) {
  await page.locator("#buy-tokens", { hasText: "reads its prompt" }).getByRole("button").click();
  await page.locator("#spoken", { hasText: "Copied" }).waitFor();
  assert.equal(await page.evaluate(() => globalThis.navigator.clipboard.readText()), "gpumart proxy --budget 5");
}

async function filtersTokensByCountry(page) {
  const country = page.getByLabel("Country", { exact: true });
  await country.fill("fr");
  await page.getByText("No tokens are on sale in FR.").waitFor();
  await country.fill("de");
  await hasTokenRows(page, 1);
  await tokenRows(page, "q4_k_m").waitFor();
  await page.getByRole("button", { name: "Clear" }).click();
  await hasTokenRows(page, TOKEN_ROWS.length);
}

async function opensATokenSeller(page) {
  await tokenRows(page, HOSTILE).getByRole("link").click();
  await page.getByText("This host rents out no cards.").waitFor();
  await page.getByText("This provider has no cards on offer now.").waitFor();
  await hasTokenRows(page, 1);
  await tokenRows(page, HOSTILE).waitFor();
  await fitsAPhone(page);
  await page.goBack();
  await hasTokenRows(page, TOKEN_ROWS.length);
}

async function seesATokenSellerLeave(page) {
  stdout.write("waiting for a seller to leave\n");
  await tokenRows(page, "0.40").waitFor({ state: "detached" });
  await hasTokenRows(page, TOKEN_ROWS.length - 1);
}

async function checkTokens() {
  const page = await newPage(url, { permissions: ["clipboard-read", "clipboard-write"] });
  await page.goto(url.href);
  for (const step of [seesTokenSellersJoin, copiesTheProxyCommand, filtersTokensByCountry, opensATokenSeller, seesATokenSellerLeave]) await step(page);
  assert.equal(await page.evaluate(() => globalThis.hacked), undefined);
}

async function saveShots(dir) {
  const first = await fetch(new URL("v1/offers?q=slice!%3Dnone&limit=1", url));
  const [offer] = (await first.json()).items;
  assert(offer, "the market has no slice on offer");
  for (const [screen, viewport] of Object.entries(SCREENS)) {
    for (const colorScheme of ["light", "dark"]) {
      const page = await newPage(url, { viewport, colorScheme });
      for (const [view, query, mark] of [["market", "", "#depth canvas"], ["provider", `?provider=${offer.provider}`, ".host"]]) {
        await page.goto(new URL(query, url).href);
        for (const shown of [mark, ".offer", "#trades li"]) await page.locator(shown).first().waitFor();
        await isLive(page);
        await page.screenshot({ path: join(dir, `${view}-${screen}-${colorScheme}.png`), fullPage: true });
      }
      await page.close();
    }
  }
}

/** Timed in the page, from the start of navigation to the frame that has the row. */
async function printTime() {
  const times = [];
  while (times.length < 5) {
    const page = await newPage(url);
    await page.addInitScript(() => {
      const { document, performance, requestAnimationFrame } = globalThis;
      const look = () => {
        if (document.querySelector("#offers .offer")) globalThis.firstRowMs = performance.now();
        else requestAnimationFrame(look);
      };
      look();
    });
    await page.goto(url.href);
    await rows(page).first().waitFor();
    times.push(await (await page.waitForFunction(() => globalThis.firstRowMs)).jsonValue());
    await page.close();
  }
  stdout.write(`${Math.round(times.sort((a, b) => a - b)[2])}\n`);
}

await withBrowser(async () => {
  if (options.shots) await saveShots(options.shots);
  else if (options.time) await printTime();
  else if (options.tokens) await checkTokens();
  else await check();
});
