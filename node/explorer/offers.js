// The table of offers, with its filters, its sort, its pages and the command that rents each.

import { get, quoted } from "./api.js";
import { byId, commandBox, copy, counted, date, el, evidence, facts, figure, hardware, named, patch, providerLink } from "./dom.js";
import { setMessage, size, speak, tag, unreached } from "./dom.js";

const PAGE_ROWS = 50;
const TYPING_MS = 350;

/** Each filter's condition, by its name in the form and in the URL. */
const CONDITIONS = {
  gpu: (name) => `gpu=${quoted(name)}`,
  vram: (gb) => `vram>=${gb}GB`,
  price: (usdc) => `price<=${usdc}`,
  country: (code) => `country=${code.toUpperCase()}`,
  shape: (shape) => (shape === "whole" ? "slice=none" : "slice!=none"),
  type: (type) => `type=${type}`,
  q: (query) => query,
};
const FILTERS = Object.keys(CONDITIONS);

const form = byId("filters");
const table = byId("offers");
const sorters = [...table.tHead.querySelectorAll("button")];
const opened = new Set();
let rows = [];
let next = null;
let typing;

function queryOf(route) {
  const conditions = FILTERS.filter((name) => route[name]).map((name) => CONDITIONS[name](route[name]));
  if (route.provider) conditions.unshift(`provider=${route.provider}`);
  return conditions.join(" ");
}

/** Holds only values that the node formats. A name could carry shell syntax. */
function command({ provider, id, price_per_hour: price, runtimes, type, preempts }) {
  const verb = runtimes.includes("container") ? "rent" : "run job.wasm";
  let terms = `--max-price ${price}`;
  if (type === "spot") terms = preempts > 0 ? `--bid ${price}` : `${terms} --spot`;
  if (type === "reserved") terms += " --start 1h --for 1h";
  return `gpumart ${verb} --where 'provider=${provider} offer=${id}' ${terms}`;
}

function details({ offer, isGone }) {
  return el("td", { colspan: 8 },
    isGone && el("p", { class: "muted" }, "This offer has left these results. It may have been taken."),
    commandBox(command(offer)),
    facts({
      Processors: figure(offer.cpu_millis / 1000),
      RAM: size(offer.ram_mib),
      Disk: size(offer.disk_mib),
      Runs: offer.runtimes.join(", "),
      Internet: offer.internet ? "yes" : "no",
      Interconnect: offer.interconnect,
      "Least charge": `${offer.min_charge} USDC`,
      "Booking fee": offer.booking_percent && `${offer.booking_percent}%`,
      "Pre-empts": offer.preempts,
      Until: offer.available_until && date(offer.available_until),
    }));
}

function offerRow(row) {
  const { key, offer, isGone } = row;
  const isOpen = opened.has(key);
  const label = `Rent ${offer.gpu} ${offer.slice ?? "card"} at ${offer.price_per_hour}`;
  return el("tbody", { "data-key": key, class: isGone && "gone" },
    el("tr", { class: "offer" },
      el("td", {}, hardware(offer), offer.type !== "on-demand" && [" ", tag(offer.type)]),
      el("td", { class: "number" }, size(offer.vram_mib)),
      el("td", { class: "number" }, figure(offer.available)),
      el("td", {}, providerLink(offer), !offer.reachable && [" ", unreached()]),
      el("td", {}, offer.country ?? "–"),
      el("td", {}, evidence(offer.evidence), offer.flag && [" ", tag(offer.flag.replaceAll("_", " "), "bad")]),
      el("td", { class: "number price" }, offer.price_per_hour),
      el("td", { class: "number" }, el("button", { class: "rent", "aria-expanded": String(isOpen), "aria-label": label }, "Rent"))),
    isOpen && el("tr", { class: "details" }, details(row)));
}

const draw = () => patch(table, [table.tHead, ...rows.map(offerRow)]);

/** A spot shape has several offers with one id, so each key also counts those before it. */
function keyed(offers) {
  const seen = new Map();
  return offers.map((offer) => {
    const id = `${offer.provider} ${offer.id} ${offer.type}`;
    seen.set(id, (seen.get(id) ?? 0) + 1);
    return { key: `${id} ${seen.get(id)}`, offer, isGone: false };
  });
}

/** An update must not take away a row that the user has opened or is on. */
function keepInUse(fresh) {
  const focused = document.activeElement.closest("tbody")?.dataset.key;
  rows.forEach((row, at) => {
    const isInUse = opened.has(row.key) || row.key === focused;
    if (isInUse && !fresh.some(({ key }) => key === row.key)) fresh.splice(at, 0, { ...row, isGone: true });
  });
}

function explain(miss, route) {
  if (route.cursor) return [el("p", {}, "There are no more offers.")];
  // A book with no card offers names no condition.
  if (miss?.condition ? miss.condition.startsWith("provider") : route.provider) return [el("p", {}, "This provider has no cards on offer now.")];
  if (!miss?.condition) {
    return [el("p", {}, queryOf(route) ? "No offer matches." : ["No cards are on offer yet. ", el("code", {}, "gpumart provide"), " lists a host."])];
  }
  const instead = miss.instead.flatMap((value, at) => [at > 0 && ", ", named(value)]);
  return [
    el("p", {}, el("strong", {}, "No offer matches "), el("code", {}, miss.condition)),
    el("p", {},
      `That condition removed the last ${counted(miss.offers, "offer")}.`,
      instead.length > 0 && [" On offer instead: ", instead, "."],
      miss.limit && ` A limit of ${miss.limit} would match.`),
  ];
}

function showControls(route) {
  for (const name of FILTERS) {
    const field = form.elements[name];
    // Assigning the same text would still move the caret.
    if (field.value.trim() !== (route[name] ?? "")) field.value = route[name] ?? "";
  }
  for (const { value, parentElement } of sorters) {
    const order = route.sort === value ? "ascending" : route.sort === `${value}-` ? "descending" : "none";
    parentElement.setAttribute("aria-sort", order);
  }
}

function clear() {
  rows = [];
  draw();
  byId("miss").hidden = true;
  byId("pages").hidden = true;
}

async function fetchPage(route, signal) {
  try {
    return await get("offers", { q: queryOf(route), sort: route.sort, cursor: route.cursor, limit: PAGE_ROWS }, signal);
  } catch (error) {
    if (error.status !== 400) throw error;
    return { items: [], next: null, problem: error.message };
  }
}

async function load(route, signal, isLive) {
  const page = await fetchPage(route, signal);
  const fresh = keyed(page.items);
  if (isLive) keepInUse(fresh);
  else opened.clear();
  rows = fresh;
  next = page.next;
  draw();

  const shown = counted(page.items.length, "offer");
  setMessage(byId("query-problem"), page.problem);
  form.elements.q.setAttribute("aria-invalid", Boolean(page.problem && route.q));
  byId("miss").hidden = Boolean(page.items.length || page.problem);
  patch(byId("miss"), page.items.length ? [] : explain(page.miss, route));
  byId("pages").hidden = !page.items.length && !route.cursor;
  byId("shown").textContent = `${shown}${next ? " on this page" : ""}${route.sort ? "" : ", best first"}`;
  // A disabled button would drop the focus.
  byId("previous").setAttribute("aria-disabled", !route.cursor);
  byId("next").setAttribute("aria-disabled", !next);
  if (!isLive) speak(shown);
}

function toggle(key) {
  if (!opened.delete(key)) opened.add(key);
  draw();
}

function bindFilters(router) {
  const apply = () => {
    clearTimeout(typing);
    const values = FILTERS.map((name) => [name, form.elements[name].value.trim()]);
    if (form.checkValidity()) router.change({ ...Object.fromEntries(values), cursor: null });
  };
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    apply();
  });
  form.addEventListener("change", apply);
  form.addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    // Half a query is an error, so that field waits for Enter.
    if (target.name !== "q") typing = setTimeout(apply, TYPING_MS);
  });
  // The event comes before the fields are emptied.
  form.addEventListener("reset", () => setTimeout(apply));
}

function bindPages(router) {
  // Cursors lead only forward, so each history entry keeps those of the pages before it.
  const turn = (cursor, trail) => {
    router.change({ cursor }, { trail });
    byId("offers-title").focus();
  };
  const trail = () => history.state?.trail ?? [];
  byId("next").addEventListener("click", () => next && turn(next, [...trail(), router.route().cursor]));
  byId("previous").addEventListener("click", () => router.route().cursor && turn(trail().at(-1), trail().slice(0, -1)));
}

function bind(router) {
  bindFilters(router);
  bindPages(router);
  table.addEventListener("click", ({ target }) => {
    if (target.matches(".copy")) copy(target);
    if (target.matches(".rent")) toggle(target.closest("tbody").dataset.key);
    if (sorters.includes(target)) {
      const orders = [target.value, `${target.value}-`, null];
      router.change({ sort: orders[orders.indexOf(router.route().sort) + 1], cursor: null });
    }
  });
}

export const offers = { reads: [...FILTERS, "sort", "cursor"], events: ["host", "verdict"], bind, showControls, clear, load };
