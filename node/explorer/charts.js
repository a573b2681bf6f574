// The index of each GPU model, and the chosen model's price history and depth.

import { get, now } from "./api.js";
import { byId, counted, el, figure, named, patch, percent, setText } from "./dom.js";

const MAX_MODELS = 100;
const HEIGHT_PX = 210;
/** The hour is a little short: the node gives fine points only if `since` is within its own. */
const RANGES = new Map([["1h", 3540], ["24h", 86_400], ["6d", 6 * 86_400]]);

const rangeOf = (route) => (RANGES.has(route.range) ? route.range : "1h");
const numberOf = (amount) => (amount === null ? null : Number(amount));
const price = (value) => value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });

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

const drawHistory = chart("history", {
  scales: { y: { range: (_, low, high) => [(low ?? 0) * 0.9, (high || 1) * 1.1] } },
  axes: [axis({ size: 28, space: 70, values: clock, grid: { show: false } }), axis({ size: 50, values: ticks(price) })],
  series: [
    { label: "Time", value: (_, at) => (at ? new Date(at * 1000).toLocaleTimeString([], { hourCycle: "h23" }) : "latest") },
    series("Index", "--accent", price, last, { paths: steps(1), fill: colour("--accent", "14") }),
    series("Lowest", "--second", price, last, { paths: steps(1), dash: [4, 4], width: 1.5 }),
  ],
});

const drawDepth = chart("depth", {
  scales: { x: { time: false }, y: { range: (_, _low, high) => [0, (high || 1) * 1.1] } },
  axes: [axis({ size: 28, space: 60, values: ticks(price), grid: { show: false } }), axis({ size: 50 })],
  series: [
    { label: "Price", value: (_, at) => (typeof at === "number" ? price(at) : "any") },
    series("Asks", "--accent", figure, last, { paths: steps(1), fill: colour("--accent", "24") }),
    series("Bids", "--second", figure, first, { paths: steps(-1), fill: colour("--second", "24"), dash: [4, 4], width: 1.5 }),
  ],
});

function showHistory(gpu, points) {
  // One point draws no line, so the last price is carried on to the present.
  const held = points.length ? [...points, { ...last(points), at: Math.max(now(), last(points).at + 1) }] : [];
  const indexes = held.map(({ index }) => numberOf(index));
  const known = indexes.filter((index) => index !== null);
  const summary = known.length > 0 && `The index of ${gpu} went from ${price(first(known))} to ${price(last(known))}`;
  drawHistory(gpu, [held.map(({ at }) => at), indexes, held.map(({ low }) => numberOf(low))], summary);
}

/** Running totals of `levels` along `prices`, which are in the same order; null before the first. */
function cumulative(levels, prices) {
  const cardsAt = new Map(levels.map((level) => [Number(level.price), level.cards]));
  let total = 0;
  return prices.map((at) => (total += cardsAt.get(at) ?? 0) || null);
}

function showDepth(gpu, { asks, bids }) {
  const levels = [...asks, ...bids].map((level) => Number(level.price)).sort((a, b) => a - b);
  // Margins give the outermost steps a width.
  const prices = levels.length ? [...new Set([first(levels) * 0.9, ...levels, last(levels) * 1.1 || 1])] : [];
  const asked = cumulative(asks, prices);
  const wanted = cumulative(bids, prices.toReversed()).reverse();
  const summary = levels.length > 0 && `${gpu}: ${counted(last(asked) ?? 0, "card")} on sale, and bids for ${figure(first(wanted) ?? 0)}`;
  drawDepth(gpu, [prices, asked, wanted], summary);
}

function modelRow({ gpu, index, low, high, providers, cards, leased }, chosen) {
  const spread = index !== null && `${low} to ${high}, from ${counted(providers, "provider")}`;
  return el("tr", { "data-key": gpu },
    el("th", { scope: "row" }, el("button", { "aria-pressed": String(gpu === chosen) }, named(gpu))),
    el("td", { class: "number price", title: spread || "None is on sale" }, index ?? "–"),
    el("td", { class: "number" }, figure(cards)),
    el("td", { class: "number" }, percent(leased, cards)));
}

async function load(route, signal) {
  const { items } = await get("prices", { limit: MAX_MODELS }, signal);
  const gpu = route.model ?? items[0]?.gpu;
  byId("no-prices").hidden = items.length > 0;
  byId("prices").hidden = items.length === 0;
  patch(byId("models"), items.map((model) => modelRow(model, gpu)));
  patch(byId("model-names"), items.map((model) => el("option", { value: model.gpu })));
  if (items.length === 0) return;
  const [points, depth] = await Promise.all([
    get("prices/history", { gpu, since: now() - RANGES.get(rangeOf(route)), limit: 1000 }, signal),
    get("depth", { gpu }, signal),
  ]);
  showHistory(gpu, points.items);
  showDepth(gpu, depth);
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
