// Checks the explorer's filters and history, the commands that it gives, and a private market's gate.
// Usage, in an empty folder: node explorer_navigation.mjs GPUMART_EXECUTABLE PROGRAMS_FOLDER
import assert from "node:assert/strict";
import { URL, URLSearchParams } from "node:url";
import { fitsAPhone, hasParameter, newPage, rows, showsOnly } from "./explorer_browser.mjs";
import { daemon, eventually, json, provide, run, runSteps, withMarket } from "./explorer_market.mjs";

/** Nine hours ahead of UTC all year, so that a time that is not converted would show. */
const TIME_ZONE = { timezoneId: "Asia/Tokyo", offsetMs: 9 * 3_600_000 };

const field = (page, label) => page.getByLabel(label, { exact: true });
const open = (page, parameters = {}) => page.goto(new URL(`?${new URLSearchParams(parameters)}`, page.url()).href);
const queryOf = (page) => Object.fromEntries(new URL(page.url()).searchParams);
const scrollTop = (page) => page.evaluate(() => globalThis.scrollY);
const rent = (page, text) => rows(page, text).first().getByRole("button").click();

async function copied(page) {
  await page.evaluate(() => globalThis.navigator.clipboard.writeText(""));
  await page.locator("#offers .copy").click();
  return eventually(async () => {
    const command = await page.evaluate(() => globalThis.navigator.clipboard.readText());
    assert.match(command, /^gpumart /);
    return command;
  });
}

/** Changes the node's answers at a path, while `test` runs. */
async function withAnswers(page, path, change, test) {
  await page.route((url) => url.pathname === path, async (route) => route.fulfill({ json: change(await (await fetch(route.request().url())).json()) }));
  await test();
  await page.unrouteAll({ behavior: "ignoreErrors" });
}

async function returnsToTheSamePlace(page) {
  const view = { country: "DE", sort: "vram-", range: "24h" };
  await open(page, view);
  await page.locator("#depth canvas").waitFor();
  await page.locator("#bids .empty").waitFor();
  const link = rows(page, "H100").last().getByRole("link");
  await link.scrollIntoViewIfNeeded();
  const top = await scrollTop(page);
  assert(top > 0, "the page is too short for this test");
  const isBack = async () => {
    await link.and(page.locator(":focus")).waitFor();
    assert.deepEqual(queryOf(page), view);
    assert.equal(await field(page, "Country").inputValue(), "DE");
    assert.equal(await scrollTop(page), top);
  };

  await link.click();
  await page.locator(".host").waitFor();
  await fitsAPhone(page);
  await page.getByLabel("Shape").selectOption("slice");
  await hasParameter(page, "shape", "slice");
  await page.reload();
  await page.getByRole("link", { name: "← Market" }).click();
  await isBack();

  await link.click();
  await page.locator(".host").waitFor();
  await page.goBack();
  await isBack();
}

async function slowTypingIsOneStep(page) {
  await open(page, { sort: "price" });
  for (const [label, name, text] of [["Model", "gpu", "H100"], ["Max price", "price", "12"]]) {
    await field(page, label).focus();
    for (let length = 1; length <= text.length; length++) {
      await page.keyboard.type(text[length - 1]);
      await hasParameter(page, name, text.slice(0, length));
    }
  }
  await page.goBack();
  assert.deepEqual(queryOf(page), { sort: "price", gpu: "H100" });
  await page.goBack();
  assert.deepEqual(queryOf(page), { sort: "price" });
  await eventually(async () => assert.equal(await field(page, "Model").inputValue(), ""));
}

async function halfACountryFiltersNothing(page) {
  await open(page, { country: "SE" });
  await showsOnly(page, "RTX 4090");
  await field(page, "Country").fill("S");
  await hasParameter(page, "country", null);
  await field(page, "Model").fill("H100");
  await showsOnly(page, "H100");
  await field(page, "Query").fill("slice=1g.10gb");
  await field(page, "Query").press("Enter");
  await showsOnly(page, "1g.10gb");
  assert.equal(await field(page, "Country").inputValue(), "S");
}

async function sizesAreInGigabytes(page) {
  await open(page);
  await rent(page, "RTX 4090");
  assert.doesNotMatch(await page.locator("main").innerText(), /\d ?(MB|MiB|GiB)/);
  await fitsAPhone(page);

  await field(page, "Min memory, GB").fill("90");
  const advice = await page.locator("#miss", { hasText: "On offer instead" }).textContent();
  const [, most] = advice.match(/instead: ([\d.]+) GB/);
  await field(page, "Min memory, GB").fill(most);
  await showsOnly(page, `${most} GB`);
}

async function hintsWorkAsTyped(page) {
  await open(page);
  await field(page, "Query").fill(await field(page, "Query").getAttribute("placeholder"));
  await field(page, "Query").press("Enter");
  await page.waitForURL(/q=/);
  await page.reload();
  await rows(page, "RTX 4090").getByRole("link").click();
  await run("buyer", await page.locator("#verdicts .empty code").textContent());
  await page.locator("#verdicts .tag", { hasText: "passed" }).waitFor();
  await fitsAPhone(page);
}

async function rentsAsManyCardsAsTheQuery(page) {
  // The click both applies the typed query and opens the row.
  await open(page, { gpu: "4090" });
  await page.locator("[name=q]").fill("num_gpus>=4");
  await rent(page, "RTX 4090");
  await page.getByText("4 cards, each at this price").waitFor();
  const { count, exit_code: code, price_per_hour: price } = await json("buyer", await copied(page));
  assert.deepEqual({ count, code, price }, { count: 4, code: 0, price: "0.34" });

  await open(page, { q: "num_gpus=2", type: "spot" });
  await rent(page, "RTX 4090");
  const receipt = await json("buyer", await copied(page));
  assert.deepEqual([receipt.count, receipt.price_per_hour], [2, "0.10"]);
}

/** Chooses 8 hours from this time tomorrow, and returns their start in Unix seconds. */
async function book(page) {
  const startMs = Math.floor(Date.now() / 60_000) * 60_000 + 86_400_000;
  await field(page, "Start, in your time zone").fill(new Date(startMs + TIME_ZONE.offsetMs).toISOString().slice(0, 16));
  await field(page, "Hours").fill("8");
  return startMs / 1000;
}

async function aReservationAsksForItsTime(page) {
  await open(page, { q: "num_gpus>=4", type: "reserved" });
  await rent(page, "RTX 4090");
  await page.getByText("Choose when the reservation starts").waitFor();
  assert.equal(await page.locator("#offers .command").count(), 0);
  await field(page, "Hours").fill("8");
  await field(page, "Start, in your time zone").fill("2020-01-01T00:00");
  await page.getByText("The start must be within the next 30 days.").waitFor();
  assert.equal(await page.locator("#offers .command").count(), 0);

  const start = await book(page);
  await page.getByText("It costs 16.00 USDC.").waitFor();
  await fitsAPhone(page);
  const { lease } = await json("buyer", await copied(page));
  const booked = (await json("buyer", "gpumart ps")).find((it) => it.lease === lease);
  assert.deepEqual([booked.count, booked.starts_at, booked.ends_at], [4, start, start + 8 * 3600]);
  await run("buyer", `gpumart down ${lease}`);
}

async function rentsABoxWhereContainersRun(page) {
  const withContainers = (answer) => ({ ...answer, items: answer.items.map((offer) => ({ ...offer, runtimes: ["container"] })) });
  await withAnswers(page, "/v1/offers", withContainers, async () => {
    for (const [type, q, count, price] of [
      ["", "", 1, "0.34"],
      ["", `gpu!="x num_gpus=4; $(false)" NUM_GPUS gt 1 num_gpus notin [2]`, 3, "0.34"],
      ["spot", "num_gpus in [4, 2]", 2, "0.10"],
      ["reserved", "num_gpus=any", 1, "0.50"],
    ]) {
      await open(page, { type, q });
      await rent(page, "RTX 4090");
      if (type === "reserved") await book(page);
      const command = await copied(page);
      assert.match(command, /^gpumart rent --where '[\w= ]+' [\w .:-]+$/);
      const { runnable, runtime, choices: [choice] } = await json("buyer", `${command} --dry-run`);
      assert.deepEqual([runnable, runtime, choice.count, choice.max_price], [true, "container", count, price]);
      assert.equal(choice.query.match(/type=(\w+)/)?.[1] ?? "", type);
    }
  });
}

async function saysHowToSeeMoreTokenOffers(page) {
  const { items: [{ provider }] } = await (await fetch(new URL("v1/offers", page.url()))).json();
  const prices = { input_price: "0.05", cached_input_price: "0.05", output_price: "0.20", min_charge: "0" };
  const offer = { provider, model: "acme/chat", context: 1024, free: 1, concurrency: 1, reachable: true, ...prices };
  await withAnswers(page, "/v1/token-offers", () => ({ items: [offer], next: "200" }), async () => {
    await open(page);
    const [command, path] = [0, 1].map((at) => page.locator("#buy-tokens p", { hasText: "best 200 offers of all models" }).locator("code").nth(at));
    await run("buyer", await command.textContent());
    assert((await fetch(new URL(`${await path.textContent()}?cursor=200`, page.url()))).ok);
    await (await daemon("buyer", await page.locator("#buy-tokens .command code").textContent())).stop();
    await fitsAPhone(page);
  });
}

async function aPrivateMarketAsksForAToken() {
  const noDevnet = { GPUMART_NETWORK: undefined };
  await run("owner", "gpumart network init --private --local", noDevnet);
  const node = await daemon("owner", "gpumart node", noDevnet);
  const page = await newPage(node.http);
  await page.goto(node.http);
  await page.getByRole("heading", { name: "This market is private" }).waitFor();
  assert.equal(await page.getByRole("alert").count(), 0);
  await fitsAPhone(page);

  const enter = async (token) => {
    await page.getByLabel("Member token").fill(token);
    await page.keyboard.press("Enter");
  };
  await enter("wrong");
  await page.getByRole("alert").filter({ hasText: "not valid" }).waitFor();
  await enter((await run("owner", await page.locator("#gate code").textContent(), noDevnet)).trim());
  await page.getByText("No cards are on offer yet.").waitFor();
}

await withMarket(async (devnet) => {
  await Promise.all([
    provide("sliced", "--simulate H100 --mig --price 2.10 --country DE"),
    provide("whole", "--simulate RTX4090:4 --price 0.34 --spot-price 0.10 --reserved-price 0.50 --country SE"),
  ]);
  const page = await newPage(devnet.http, { timezoneId: TIME_ZONE.timezoneId, permissions: ["clipboard-read", "clipboard-write"] });
  await page.goto(devnet.http);
  await page.locator("#models tr").nth(1).waitFor();
  await runSteps([
    returnsToTheSamePlace,
    slowTypingIsOneStep,
    halfACountryFiltersNothing,
    sizesAreInGigabytes,
    hintsWorkAsTyped,
    rentsAsManyCardsAsTheQuery,
    aReservationAsksForItsTime,
    rentsABoxWhereContainersRun,
    saysHowToSeeMoreTokenOffers,
    aPrivateMarketAsksForAToken,
  ], page);
});
