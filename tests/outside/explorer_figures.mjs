// Checks that the explorer's figures are true, as a market fills, sells out, changes its prices and goes.
// Usage, in an empty folder: node explorer_figures.mjs GPUMART_EXECUTABLE PROGRAMS_FOLDER
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { URL } from "node:url";
import { fitsAPhone, hasParameter, isLive, newPage, rows } from "./explorer_browser.mjs";
import { daemon, eventually, json, provide, run, runSteps, start, withMarket } from "./explorer_market.mjs";

const H100 = "H100 SXM 80GB";

/** The node whose page is open. It is not the devnet's, so that it can stop while the market goes on. */
let node;
let cheap;
let dear;

const modelRow = (page, gpu) => page.locator(`#models tr[data-key="${gpu}"]`);
const hasIndex = (page, gpu, text) => modelRow(page, gpu).getByRole("cell", { name: text, exact: true }).first().waitFor();
const hint = (page, place) => page.locator(`${place} code`, { hasText: "gpumart" }).textContent();
const legend = (page) => page.locator("#history .u-value").allTextContents();
const setPrice = (usdc) => writeFileSync("prices.toml", `version = 1\nprice = ${usdc}\n`);
const provideDear = () => provide("dear", "--simulate H100 --mig --config prices.toml");

/** Runs in the page. Keeps each chart in `plots`, by its figure's id. */
function keepPlots() {
  let library;
  globalThis.plots = {};
  const construct = (Plot, [options, data, box]) => (globalThis.plots[box.parentElement.id] = new Plot(options, data, box));
  Object.defineProperty(globalThis, "uPlot", {
    get: () => library,
    set(value) {
      library = new Proxy(value, { construct });
    },
  });
}

/** The history's points, with a null index where its line breaks. */
const points = (page) =>
  page.evaluate(() => {
    const [times, indexes] = globalThis.plots.history.data;
    return times.map((at, number) => ({ at, index: indexes[number] }));
  });

/** Whether the history's canvas has a line half-way between two times. Null if they are so close that a dot could pass for one. */
const hasLine = (page, from, to) =>
  page.evaluate(([from, to]) => {
    const plot = globalThis.plots.history;
    const [left, right] = [from, to ?? plot.scales.x.max].map((at) => plot.valToPos(at, "x", true));
    if (right - left < 10) return null;
    const { data } = plot.ctx.getImageData((left + right) / 2, plot.bbox.top, 1, plot.bbox.height);
    // The grid is grey, and the index green.
    return data.some((red, byte) => byte % 4 === 0 && data[byte + 3] > 100 && data[byte + 1] - red > 60);
  }, [from, to]);

/** Waits until the line has begun again after `time`, and checks that nothing joins it to the line before. */
const hasGapAfter = (page, time) =>
  eventually(async () => {
    const all = await points(page);
    const before = all.findLastIndex(({ at, index }) => at <= time && index !== null);
    assert.equal(all[before + 1].index, null);
    const again = all.slice(before + 1).find(({ index }) => index !== null);
    assert.equal(await hasLine(page, again.at, all.at(-1).at), true);
    assert.notEqual(await hasLine(page, all[before].at, again.at), true);
  });

async function anEmptyMarketSaysSo(page) {
  await page.getByText("No cards are on offer yet.").waitFor();
  await page.getByText("No provider lists a card now").waitFor();
  assert.match(await run("seller", await hint(page, "#no-tokens")), /--input-price/);
  const { choices } = await json("buyer", `${await hint(page, "#bids")} --dry-run`);
  assert.equal(choices[0].max_price, "2.00");
  await fitsAPhone(page);
}

async function aSpotOnlyMarketSaysSo(page) {
  const host = await provide("spot", "--simulate A10 --spot-price 0.20");
  await page.getByText("No cards are on sale on demand.").waitFor();
  await hasIndex(page, "A10", "none on demand");
  await fitsAPhone(page);
  assert.deepEqual(await page.locator("#miss a").allTextContents(), ["Show spot offers"]);
  await page.getByRole("link", { name: "Show spot offers" }).click();
  await rows(page, "0.20").waitFor();
  await page.goBack();
  await host.stop();
  await page.getByText("No cards are on offer yet.").waitFor();

  await page.goto(`${node.http}/?provider=${host.peer_id}`);
  await page.getByText("It may have left the market.").waitFor();
  await page.getByRole("link", { name: "Market" }).click();
  await page.getByText("No cards are on offer yet.").waitFor();
}

async function aSoldOutMarketSaysSo(page) {
  const host = await daemon("small", `${await hint(page, "#miss")} --simulate L4`);
  await hasIndex(page, "L4", "1.50");
  await run("buyer", "gpumart run sleep.wasm --gpu L4 --name sleeper -d -- 600");
  await page.getByText("The market is sold out. Leases hold 1 of its 1 card.").waitFor();
  await hasIndex(page, "L4", "sold out");
  await eventually(async () => assert.equal((await legend(page))[1], "–"));
  await eventually(async () => assert.equal(await hint(page, "#bids"), await hint(page, "#miss")));
  const waiting = start("buyer", await hint(page, "#miss"));
  await page.locator("#bids .price").waitFor();
  await fitsAPhone(page);

  await page.goto(`${node.http}/?provider=${host.peer_id}`);
  await page.locator(".part.leased").waitFor();
  assert.deepEqual(await page.locator(".host header .tag").allTextContents(), ["simulated"], "a full host lost its tag");
  await page.getByRole("link", { name: "Market" }).click();
  await run("buyer", "gpumart down sleeper");
  assert.equal(await waiting.exit, 0, waiting.stderr);
  await hasIndex(page, "L4", "1.50");
}

async function theIndexIsTheMedian(page) {
  setPrice("3.00");
  [cheap, dear] = await Promise.all([provide("cheap", "--simulate H100 --price 1.00"), provideDear()]);
  await page.locator(`#models [title="1.00 to 3.00, from 2 providers"]`).waitFor();
  await hasIndex(page, H100, "2.00");
}

/** The cards that a series of a model's depth chart adds at each price. */
async function levels(page, gpu, label) {
  await modelRow(page, gpu).click();
  await page.locator("#depth .model", { hasText: gpu }).waitFor();
  return page.evaluate((label) => {
    const { data, series } = globalThis.plots.depth;
    const totals = data[series.findIndex((it) => it.label === label)];
    const added = data[0].map((price, at) => [price, Number((totals[at] - (totals[at + 1] ?? 0)).toFixed(2))]);
    return added.filter(([, cards]) => cards > 0);
  }, label);
}

async function bidsAreScaledAndCountedOnce(page) {
  const bids = { slice: "--slice 1g.10gb --max-price 0.10", memory: "--vram 9GB --max-price 0.05", spot: "--gpu H100:2 --spot --max-price 0.50" };
  for (const [name, flags] of Object.entries(bids)) await run("buyer", `gpumart run job.wasm ${flags} --wait 1h --name ${name} -d`);
  await page.locator("#bids li").nth(2).waitFor();
  // The cheapest offer with 9 GB is a seventh of an H100, as is the slice.
  await eventually(async () => assert.deepEqual(await levels(page, H100, "Bids"), [[0.35, 0.14], [0.7, 0.14]]));
  await eventually(async () => assert.deepEqual(await levels(page, H100, "Spot bids"), [[0.5, 2]]));
  assert.match(await page.locator("#depth canvas").getAttribute("aria-label"), /bids for 0.3, and spot bids for 2$/);
  await fitsAPhone(page);
  for (const label of ["Bids", "Spot bids"]) assert.deepEqual(await levels(page, "L4", label), []);
  for (const name of Object.keys(bids)) await run("buyer", `gpumart down ${name}`);
}

async function theLineEndsAtTheIndex(page) {
  await modelRow(page, H100).click();
  setPrice("5.00");
  await hasIndex(page, H100, "3.00");
  for (const [name, range] of [["24 h", "24h"], ["6 d", "6d"], ["1 h", "1h"]]) {
    await page.getByRole("button", { name, exact: true }).click();
    await hasParameter(page, "range", range);
    // A new page cannot still show the range before.
    await page.reload();
    await page.locator("#history canvas").waitFor();
    assert.equal((await points(page)).at(-1).index, 3);
    assert.deepEqual((await legend(page)).slice(1), ["3.00", "1.00"]);
  }
}

async function theLineEndsWithTheLastProvider(page) {
  await Promise.all([cheap.stop(), dear.stop()]);
  await page.getByText("No provider lists it now. It was last seen on").waitFor();
  const stored = await fetch(new URL(`v1/prices/history?gpu=H100&since=${(await points(page))[0].at}`, node.http));
  const seenAt = (await stored.json()).items.at(-1).at;
  await eventually(async () => assert.equal(await hasLine(page, seenAt), false));
  assert.equal((await points(page)).at(-1).at, seenAt);
  assert.doesNotMatch(await page.locator("#history").textContent(), /latest/);
  await fitsAPhone(page);

  await provideDear();
  await hasIndex(page, H100, "5.00");
  await hasGapAfter(page, seenAt);
}

async function theLineEndsWithTheNode(page) {
  await node.stop();
  const stoppedAt = Math.floor(Date.now() / 1000);
  await page.locator("#status[data-state=offline]").waitFor();
  await page.getByRole("alert").filter({ hasText: "may be out of date" }).waitFor();
  assert((await points(page)).at(-1).at <= stoppedAt);
  assert.match((await legend(page))[0], /\d\d:\d\d:\d\d/);

  node = await daemon("node", `gpumart node --http ${new URL(node.http).host}`);
  await page.reload();
  await hasGapAfter(page, stoppedAt);
}

await withMarket(async () => {
  node = await daemon("node", "gpumart node");
  const page = await newPage(node.http);
  await page.addInitScript(keepPlots);
  await page.goto(node.http);
  await isLive(page);
  await runSteps([
    anEmptyMarketSaysSo,
    aSpotOnlyMarketSaysSo,
    aSoldOutMarketSaysSo,
    theIndexIsTheMedian,
    bidsAreScaledAndCountedOnce,
    theLineEndsAtTheIndex,
    theLineEndsWithTheLastProvider,
    theLineEndsWithTheNode,
  ], page);
});
