// The table of offers, with its filters, its sort, its pages and the command that rents each.

import { get, now, quoted, search } from "./api.js";
import { byId, commandBox, copy, counted, date, el, evidence, facts, figure, gigabytes, hardware, named, patch } from "./dom.js";
import { providerLink, renting, setMessage, size, speak, tag, unreached, waitCommand } from "./dom.js";

const PAGE_ROWS = 50;
const TYPING_MS = 350;
const MAX_CARDS = 1024;
const MAX_BOOKING_DAYS = 30;
const LEASE_TYPES = ["on-demand", "spot", "reserved"];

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
/** The open rows by key, each with what has been typed into it. */
const opened = new Map();
let rows = [];
let next = null;
let typing;

function queryOf(route) {
  const conditions = FILTERS.filter((name) => route[name]).map((name) => CONDITIONS[name](route[name]));
  if (route.provider) conditions.unshift(`provider=${route.provider}`);
  return conditions.join(" ");
}

/** One condition of a query that the node has accepted: its field, its operator and its value. */
const CONDITION = /(\w+)\s*([<>=!]=?|not in|[a-z]+)\s*(\[[^\]]*\]|"[^"]*"|'[^']*'|\S+)/g;

function allows(count, operator, numbers) {
  if (["<", "lt"].includes(operator)) return count < numbers[0];
  if (["<=", "lte"].includes(operator)) return count <= numbers[0];
  if ([">", "gt"].includes(operator)) return count > numbers[0];
  if ([">=", "gte"].includes(operator)) return count >= numbers[0];
  return numbers.includes(count) === ["=", "==", "eq", "in"].includes(operator);
}

/** The fewest cards that a query's `num_gpus` allows, which is how many the node has matched. */
function cardCount(query) {
  const bounds = [...query.toLowerCase().matchAll(CONDITION)].filter(([, field, , value]) => field === "num_gpus" && /\d/.test(value));
  for (let count = 1; count <= MAX_CARDS; count++) {
    if (bounds.every(([, , operator, value]) => allows(count, operator, value.match(/\d+/g).map(Number)))) return count;
  }
  return 1;
}

/** What `units` card-hours of an offer cost, rounded up to a cent. */
function cost({ price_per_hour: price, min_charge: least }, units) {
  const micros = (usdc) => Math.round(usdc * 1e6);
  return (Math.ceil(Math.max(micros(price) * units, micros(least)) / 1e4) / 100).toFixed(2);
}

/** Holds only numbers, and values that the node formats. A name or a query could carry shell syntax. */
function command({ offer, count }, booking) {
  const { provider, id, price_per_hour: price, runtimes, type, preempts } = offer;
  const isBox = runtimes.includes("container");
  let terms = `--max-price ${price}`;
  if (type === "spot") terms = preempts > 0 ? `--bid ${price}` : `${terms} --spot`;
  if (booking) {
    const start = `${new Date(booking.at * 1000).toISOString().slice(0, "2027-01-31T18:00".length)}Z`;
    // The default budget would refuse most terms.
    terms += ` --start ${start} --for ${booking.hours}h --budget ${cost(offer, count * booking.hours)}${isBox ? "" : " -d"}`;
  }
  return `${renting(isBox)} --where 'provider=${provider} offer=${id}${count > 1 ? ` num_gpus=${count}` : ""}' ${terms}`;
}

/** Says what a reservation's time still lacks, if anything. */
function bookingProblem({ at, hours }, { available_until: until }) {
  if (!at || !hours) return "Choose when the reservation starts and how long it lasts, to get its command.";
  if (!Number.isSafeInteger(hours) || hours < 1) return "The hours must be a whole number, from 1 up.";
  if (at <= now() || at > now() + MAX_BOOKING_DAYS * 86_400) return `The start must be within the next ${MAX_BOOKING_DAYS} days.`;
  if (until && at + hours * 3600 > until) return `The host leaves on ${date(until)}, before that time ends.`;
  return null;
}

/** A reservation costs a fee once it is booked, so it has no command until the user has chosen its time. */
function reservation(row) {
  const typed = opened.get(row.key);
  const booking = { at: Date.parse(typed.start) / 1000, hours: Number(typed.hours) };
  const problem = bookingProblem(booking, row.offer);
  const total = () => `It costs ${cost(row.offer, row.count * booking.hours)} USDC. The booking fee is part of that, and is not returned if you cancel.`;
  return [
    el("div", { class: "booking", "data-key": "booking" },
      el("label", {}, "Start, in your time zone", el("input", { name: "start", type: "datetime-local" })),
      el("label", {}, "Hours", el("input", { name: "hours", type: "number", min: 1 }))),
    el("p", { class: "muted", role: "status", "data-key": "total" }, problem ?? total()),
    !problem && commandBox(command(row, booking)),
  ];
}

function details(row) {
  const { offer, count, isGone } = row;
  return el("td", { colspan: 8 },
    isGone && el("p", { class: "muted" }, "This offer has left these results. It may have been taken."),
    offer.type === "reserved" ? reservation(row) : commandBox(command(row)),
    facts({
      Rents: count > 1 && `${count} cards, each at this price and with these sizes`,
      Processors: figure(offer.cpu_millis / 1000),
      RAM: size(offer.ram_mib),
      Disk: size(offer.disk_mib),
      Runs: offer.runtimes.join(", "),
      Internet: offer.internet ? "yes" : "no",
      Interconnect: offer.interconnect,
      "Min charge": `${offer.min_charge} USDC`,
      "Booking fee": offer.booking_percent && `${offer.booking_percent}%`,
      "Pre-empts": offer.preempts,
      Until: offer.available_until && date(offer.available_until),
    }));
}

function offerRow(row) {
  const { key, offer, count, isGone } = row;
  const isOpen = opened.has(key);
  const label = `Rent ${count > 1 ? `${count} × ` : ""}${offer.gpu} ${offer.slice ?? "card"} at ${offer.price_per_hour}`;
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
function keyed(offers, count) {
  const seen = new Map();
  return offers.map((offer) => {
    const id = `${offer.provider} ${offer.id} ${offer.type}`;
    seen.set(id, (seen.get(id) ?? 0) + 1);
    return { key: `${id} ${seen.get(id)}`, offer, count, isGone: false };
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

/** Links to the other lease types that have an offer for the same filters. */
async function otherTypes(route, signal) {
  const links = LEASE_TYPES.filter((type) => type !== (route.type ?? LEASE_TYPES[0])).map(async (type) => {
    const other = { ...route, type: type === LEASE_TYPES[0] ? null : type };
    const { items } = await get("offers", { q: queryOf(other), limit: 1 }, signal);
    return items.length > 0 && el("a", { href: `./${search(other)}`, "data-route": "in-place" }, `Show ${type} offers`);
  });
  return (await Promise.all(links)).filter(Boolean);
}

function explainCondition({ condition, offers, instead }) {
  // The node gives sizes in MB.
  const values = instead.map((value) => (/^\d+MB$/.test(value) ? gigabytes(parseInt(value) * 1e6) : value));
  return [
    el("p", {}, el("strong", {}, "No offer matches "), el("code", {}, condition)),
    el("p", {},
      `That condition removed the last ${offers === 1 ? "offer" : counted(offers, "offer")}.`,
      values.length > 0 && [" On offer instead: ", [...new Set(values)].map((value, at) => [at > 0 && ", ", named(value)]), "."]),
  ];
}

/** Explains a market in which nothing is on offer on demand, whatever the filters. */
function explainMarket(capacity, paused, hasOtherTypes) {
  const { cards, free, leased } = capacity;
  if (cards === 0 && !hasOtherTypes) {
    return [el("p", {}, "No cards are on offer yet. ", el("code", {}, "gpumart provide --price 1.50"), " lists a host’s cards at that price.")];
  }
  const state = free === 0 && leased > 0
    ? [el("strong", {}, "The market is sold out."), ` Leases hold ${figure(leased)} of its ${counted(cards, "card")}.`]
    : el("strong", {}, "No cards are on sale on demand.");
  return [
    el("p", {}, state),
    paused.map((why) => el("p", {}, "A host has paused its sales: ", named(why))),
    el("p", {}, waitCommand(capacity), " waits for a card at that price or less. Any job can wait in this way."),
  ].flat();
}

/** Says why a page has no offers, and what to do. */
async function explain(miss, route, signal) {
  if (route.cursor) return [el("p", {}, "There are no more offers.")];
  const links = await otherTypes(route, signal);
  const advice = links.length > 0 ? [el("p", { class: "choices" }, links)] : [];
  // The node names no condition if no card at all is on offer on demand.
  if (miss?.condition && miss.condition !== `provider=${route.provider}`) return [...explainCondition(miss), ...advice];
  if (route.provider) return [el("p", {}, `This provider has no cards on offer ${links.length > 0 ? "on these terms" : "now"}.`), ...advice];
  return [...explainMarket(await get("capacity", {}, signal), miss?.paused ?? [], links.length > 0), ...advice];
}

/** A field that is not valid, such as a country's first letter, filters nothing. */
const valueOf = (field) => (field.validity.valid ? field.value.trim() : "");

function showControls(route) {
  for (const name of FILTERS) {
    const field = form.elements[name];
    // Assigning the same text would still move the caret.
    if (valueOf(field) !== (route[name] ?? "")) field.value = route[name] ?? "";
  }
  for (const { value, parentElement } of sorters) {
    const order = route.sort === value ? "ascending" : route.sort === `${value}-` ? "descending" : "none";
    parentElement.setAttribute("aria-sort", order);
  }
}

function clear() {
  for (const name of FILTERS) form.elements[name].value = "";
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
  // First, since the click that applies a typed query may open a row meanwhile.
  if (!isLive) opened.clear();
  const page = await fetchPage(route, signal);
  const isMiss = page.items.length === 0 && !page.problem;
  const explanation = isMiss ? await explain(page.miss, route, signal) : [];
  const fresh = keyed(page.items, cardCount(route.q ?? ""));
  if (isLive) keepInUse(fresh);
  rows = fresh;
  next = page.next;
  draw();

  const shown = counted(page.items.length, "offer");
  setMessage(byId("query-problem"), page.problem);
  form.elements.q.setAttribute("aria-invalid", Boolean(page.problem && route.q));
  byId("miss").hidden = !isMiss;
  patch(byId("miss"), explanation);
  byId("pages").hidden = !page.items.length && !route.cursor;
  byId("shown").textContent = `${shown}${next ? " on this page" : ""}${route.sort ? "" : ", best first"}`;
  // A disabled button would drop the focus.
  byId("previous").setAttribute("aria-disabled", !route.cursor);
  byId("next").setAttribute("aria-disabled", !next);
  if (!isLive) speak(shown);
}

function toggle(key) {
  if (!opened.delete(key)) opened.set(key, {});
  draw();
}

function bindFilters(router) {
  // The route that the typing in one field has led to. More typing replaces it, so that Back undoes all of it.
  let typed = null;
  const apply = () => {
    clearTimeout(typing);
    const route = router.route();
    const values = FILTERS.map((name) => [name, valueOf(form.elements[name])]);
    if (values.every(([name, value]) => value === (route[name] ?? ""))) return;
    router.change({ ...Object.fromEntries(values), cursor: null }, null, { replace: route === typed });
    typed = router.route();
  };
  const finish = () => {
    apply();
    typed = null;
  };
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    finish();
    form.reportValidity();
  });
  form.addEventListener("change", finish);
  form.addEventListener("focusin", () => (typed = null));
  form.addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    // Half a query is an error, so that field waits for Enter.
    if (target.name !== "q") typing = setTimeout(apply, TYPING_MS);
  });
  // The event comes before the fields are emptied.
  form.addEventListener("reset", () => setTimeout(finish));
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
  table.addEventListener("input", ({ target }) => {
    opened.get(target.closest("tbody").dataset.key)[target.name] = target.value;
    draw();
  });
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
