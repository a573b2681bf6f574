// The index of each GPU model, and the chosen model's price history and depth.

import { get, now } from "./api.js";
import { byId, counted, el, figure, named, patch, percent, setMessage, setText } from "./dom.js";

const MAX_MODELS = 100;
const PAGE_POINTS = 1000;
const HEIGHT_PX = 210;
const MIN_SPAN_SECONDS = 30;
/** The hour is a little short: the node gives fine points only if `since` is within its own. */
const RANGES = new Map([["1h", 3540], ["24h", 86_400], ["6d", 6 * 86_400]]);

const rangeOf = (route) => (RANGES.has(route.range) ? route.range : "1h");
const numberOf = (amount) => (amount === null ? null : Number(amount));
const price = (value) => value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 });

/** Read at each draw, so that a chart follows the colour scheme. */
const colour = (name, alpha = "") => () => getComputedStyle(document.body).getPropertyValue(name).trim() + alpha;

function axis(options) {
  const grid = { stroke: colour("--line"), width: 1 };
  return { stroke: colour("--muted"), font: "11px Inter, system-ui, sans-serif", grid, ticks: { show: false }, ...options };
}

const ticks = (format) => (_, values) => values.map(format);

/** With no cursor on the chart, the legend shows `resting` of the series' values. */
function series(label, name, format, resting, options) {
  const value = (plot, under, index, at) => {
    const shown = at === null ? resting(plot.data[index] ?? []) : under;
    return typeof shown === "number" ? format(shown) : "–";
  };
  return { label, value, stroke: colour(name), width: 2, points: { show: false }, ...options };
}

const last = (values) => values.at(-1);
const first = (values) => values[0];
const steps = (align) => uPlot.paths.stepped({ align });

/** Returns the function that draws data in a figure, with a summary for those who cannot see it. */
function chart(id, options) {
  const box = byId(id).querySelector(".chart");
  const fit = () => ({ width: box.clientWidth, height: HEIGHT_PX });
  let plot;
  new ResizeObserver(() => box.clientWidth && plot?.setSize(fit())).observe(box);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot?.redraw(false));
  return (gpu, data, summary) => {
    // No zoom, which the next update would undo.
    const cursor = { y: false, drag: { x: false, y: false } };
    plot ??= new uPlot({ ...fit(), cursor, padding: [10, 26, 0, 0], ...options }, data, box);
    plot.setData(data);
    plot.ctx.canvas.setAttribute("role", "img");
    plot.ctx.canvas.setAttribute("aria-label", summary || "No data");
    setText(byId(id).querySelector(".model"), gpu);
    byId(id).querySelector(".empty").hidden = Boolean(summary);
  };
}

function clock(plot, values, _axis, _space, stepSeconds) {
  const time = { hour: "2-digit", minute: "2-digit", second: stepSeconds < 60 ? "2-digit" : undefined, hourCycle: "h23" };
  const isDays = plot.scales.x.max - plot.scales.x.min > 2 * 86_400;
  return values.map((at) => new Date(at * 1000).toLocaleString([], isDays ? { month: "short", day: "numeric" } : time));
}

const moment = (at) =>
  new Date(at * 1000).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });

/** Where each stretch of a line ends. A dot there also shows a stretch of one point, which has no length. */
function ends(plot, index) {
  const values = plot.data[index];
  return [...values.keys()].filter((at) => values[at] !== null && (values[at + 1] ?? null) === null);
}

/** Widens each gap by a line's width, which hides the step from the price before it. */
const gaps = (_plot, _index, _from, _to, found) => found.map(([left, right]) => [left, right + 2 * devicePixelRatio]);

const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440, 2880, 5760, 11_520, 21_600].map((minutes) => minutes * 60);

/** The first and the last time on the history's axis. */
let historySpan = [null, null];

const drawHistory = chart("history", {
  scales: {
    x: { range: () => historySpan },
    y: { range: (_, low, high) => [(low ?? 0) * 0.9, (high || 1) * 1.1] },
  },
  axes: [axis({ size: 28, space: 70, incrs: TICK_SECONDS, values: clock, grid: { show: false } }), axis({ size: 50, values: ticks(price) })],
  series: [
    // The legend gives the time of its figures, which stays true if the node or the model goes.
    series("Time", "--muted", moment, last),
    series("Index", "--accent", price, last, {
      paths: steps(1),
      gaps,
      fill: colour("--accent", "14"),
      points: { show: false, filter: ends, size: 6, fill: colour("--accent") },
    }),
    series("Lowest", "--second", price, last, { paths: steps(1), gaps, dash: [4, 4], width: 1.5 }),
  ],
});

const drawDepth = chart("depth", {
  scales: { x: { time: false }, y: { range: (_, _low, high) => [0, (high || 1) * 1.1] } },
  axes: [axis({ size: 28, space: 60, values: ticks(price), grid: { show: false } }), axis({ size: 50 })],
  series: [
    { label: "Price", value: (_, at) => (typeof at === "number" ? price(at) : "any") },
    series("Asks", "--accent", figure, last, { paths: steps(1), fill: colour("--accent", "24") }),
    series("Bids", "--second", figure, first, { paths: steps(-1), fill: colour("--second", "24"), dash: [4, 4], width: 1.5 }),
    series("Spot bids", "--warning", figure, first, { paths: steps(-1), dash: [1.5, 3], width: 1.5 }),
  ],
});

function showHistory(gpu, points, isListed) {
  // uPlot breaks a line at a null.
  const drawn = points.flatMap((point, at) => (point.gap && at > 0 ? [{ at: (points[at - 1].at + point.at) / 2, index: null, low: null }, point] : [point]));
  // The axis of a model that has gone runs on to the present, which shows how long ago its line ended.
  const end = Math.max(last(points)?.at ?? now(), isListed ? 0 : now());
  historySpan = points.length ? [Math.min(first(points).at, end - MIN_SPAN_SECONDS), end] : [null, null];
  const known = points.filter(({ index }) => index !== null);
  const summary = known.length > 0 && `The index of ${gpu} went from ${first(known).index} to ${last(known).index}, at ${moment(last(known).at)}`;
  drawHistory(gpu, [drawn.map(({ at }) => at), drawn.map(({ index }) => numberOf(index)), drawn.map(({ low }) => numberOf(low))], summary);
  setMessage(byId("last-seen"), isListed ? null : `No provider lists it now.${points.length ? ` It was last seen on ${moment(last(points).at)}.` : ""}`);
}

/** Running totals of `levels` along `prices`, which are in the same order; null before the first. */
function cumulative(levels, prices) {
  const cardsAt = new Map(levels.map((level) => [Number(level.price), level.cards]));
  let total = 0;
  return prices.map((at) => (total += cardsAt.get(at) ?? 0) || null);
}

function showDepth(gpu, { asks, bids, spot_bids: spotBids }) {
  const levels = [...asks, ...bids, ...spotBids].map((level) => Number(level.price)).sort((a, b) => a - b);
  // Margins give the outermost steps a width.
  const margin = last(levels) * 0.1 || 1;
  const prices = levels.length ? [...new Set([Math.max(first(levels) - margin, 0), ...levels, last(levels) + margin])] : [];
  const asked = cumulative(asks, prices);
  const [wanted, wantedSpot] = [bids, spotBids].map((side) => cumulative(side, prices.toReversed()).reverse());
  const summary = levels.length > 0 &&
    `${gpu}: ${counted(last(asked) ?? 0, "card")} on sale, bids for ${figure(first(wanted) ?? 0)}, and spot bids for ${figure(first(wantedSpot) ?? 0)}`;
  drawDepth(gpu, [prices, asked, wanted, wantedSpot], summary);
}

function indexCell({ index, low, high, providers, free, leased }) {
  if (index === null) return el("td", { class: "number muted" }, free === 0 && leased > 0 ? "sold out" : "none on demand");
  return el("td", { class: "number price", title: `${low} to ${high}, from ${counted(providers, "provider")}` }, index);
}

function modelRow(model, chosen) {
  const { gpu, cards, leased } = model;
  return el("tr", { "data-key": gpu },
    el("th", { scope: "row" }, el("button", { "aria-pressed": String(gpu === chosen) }, named(gpu))),
    indexCell(model),
    el("td", { class: "number" }, figure(cards)),
    el("td", { class: "number" }, percent(leased, cards)));
}

/** The oldest points come first, so a range that was cut short would end at an old price. */
async function fetchHistory(gpu, since, signal) {
  const points = [];
  let cursor = null;
  do {
    const page = await get("prices/history", { gpu, since, cursor, limit: PAGE_POINTS }, signal);
    points.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return points;
}

async function load(route, signal) {
  const { items, next } = await get("prices", { limit: MAX_MODELS }, signal);
  const gpu = route.model ?? items[0]?.gpu;
  byId("no-prices").hidden = items.length > 0;
  byId("prices").hidden = !gpu;
  patch(byId("models"), items.map((model) => modelRow(model, gpu)));
  patch(byId("model-names"), items.map((model) => el("option", { value: model.gpu })));
  if (!gpu) return;
  const [points, depth] = await Promise.all([fetchHistory(gpu, now() - RANGES.get(rangeOf(route)), signal), get("depth", { gpu }, signal)]);
  // The depth names the model in full. One that is not in a table with more pages may be on those.
  showHistory(gpu, points, Boolean(next) || items.some((model) => model.gpu === depth.gpu));
  showDepth(gpu, depth);
  if (depth.gpu !== gpu) patch(byId("models"), items.map((model) => modelRow(model, depth.gpu)));
}

function showControls(route) {
  for (const button of byId("ranges").children) button.setAttribute("aria-pressed", button.value === rangeOf(route));
}

function bind(router) {
  byId("models").addEventListener("click", ({ target }) => {
    const row = target.closest("tr");
    if (row) router.change({ model: row.dataset.key }, history.state);
  });
  byId("ranges").addEventListener("click", ({ target }) => target.value && router.change({ range: target.value }, history.state));
}

export const charts = { view: "market", reads: ["model", "range"], bind, showControls, load };
