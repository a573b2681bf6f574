// Ties the page's panels to the URL and to the node's events.
//
// The route is the URL's query string, as an object. A panel has `load(route, signal, isLive)`,
// and may have the `view` that it is in, the parameters that it `reads`, the `events` that make it
// stale, `bind(router)` to listen to its controls, `showControls(route)` to set them, and
// `clear(route)`, so that what it shows never passes for another provider's while that loads.
//
// A history entry's state may hold the `place` at which the user left it by a link. That of a
// provider's page also holds the `market` entry that led there, to which "← Market" returns.

import { bids, capacity, trades } from "./activity.js";
import { Refusal, follow, hasToken, search, setToken } from "./api.js";
import { charts } from "./charts.js";
import { byId, setMessage, setText } from "./dom.js";
import { offers } from "./offers.js";
import { provider } from "./provider.js";
import { tokens } from "./tokens.js";

const REFRESH_MS = 1000;
const PANELS = [offers, tokens, provider, capacity, charts, trades, bids];

const loading = new Map();
const problems = new Map();
const stale = new Set();
let route = {};
let stream;

const viewOf = ({ provider }) => (provider ? "provider" : "market");
const isShown = (panel) => !panel.view || panel.view === viewOf(route);
const isLocked = () => !byId("gate").hidden;

async function load(panel, isLive) {
  loading.get(panel)?.abort();
  stale.delete(panel);
  problems.delete(panel);
  if (!isShown(panel)) return;
  const attempt = new AbortController();
  loading.set(panel, attempt);
  try {
    await panel.load(route, attempt.signal, isLive);
  } catch (error) {
    if (attempt.signal.aborted) return;
    if (error.needsToken) return lock(error);
    if (error instanceof Refusal) problems.set(panel, error.message);
    else problems.set(panel, `The node gave no usable answer, so this page may be out of date (${error.message}).`);
  } finally {
    if (loading.get(panel) === attempt) loading.delete(panel);
  }
  setMessage(byId("problem"), [...problems.values()][0]);
}

/** A panel that is still loading stays stale, so that a slow node is not asked twice. */
function refresh() {
  if (document.hidden || isLocked()) return;
  for (const panel of stale) {
    if (!loading.has(panel)) load(panel, true);
  }
}

function onEvent(name, data) {
  if (route.provider && data.provider && data.provider !== route.provider) return;
  // Ages and expiries have no event of their own, so the periodic one renews everything.
  const isForAll = name === "capacity" || name === "lagged";
  for (const panel of PANELS) {
    if (isForAll || panel.events?.includes(name)) stale.add(panel);
  }
}

function onState(state) {
  byId("status").dataset.state = state;
  setText(byId("status"), state);
  // Events are missed while the stream is closed. If the node has gone, the reload says so.
  if (state === "live" || state === "offline") onEvent("lagged", {});
}

function connect() {
  stream?.abort();
  if (isLocked()) return onState("locked");
  if (document.hidden) return onState("paused");
  stream = new AbortController();
  onState("connecting");
  follow(stream.signal, { onEvent, onState, onLocked: lock });
}

function lock(refusal) {
  // A first visit has no token, which is no mistake of the visitor's.
  setMessage(byId("gate-message"), hasToken() ? refusal.message : null);
  if (isLocked()) return;
  byId("views").hidden = true;
  byId("gate").hidden = false;
  byId("gate").elements.token.focus();
  for (const attempt of loading.values()) attempt.abort();
  connect();
}

const routeLinks = () => [...document.querySelectorAll("a[data-route]")];
const rowOf = (link) => link.closest("[data-key]")?.dataset.key;

function returnTo({ top, row }) {
  if (row) routeLinks().find((link) => rowOf(link) === row)?.focus({ preventScroll: true });
  scrollTo(0, top);
}

/** Shows what the URL says, loading only the panels that it changes. */
async function show(isFresh = false) {
  const before = route;
  const shown = (route = Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value)));
  const isNewView = route.provider !== before.provider;
  document.title = route.provider ? `Provider …${route.provider.slice(-8)} · gpumart` : "gpumart explorer";
  byId("back").href = `./${history.state?.market?.query ?? ""}`;
  for (const part of document.querySelectorAll("[data-view]")) part.hidden = part.dataset.view !== viewOf(route);
  const loads = [];
  for (const panel of PANELS) {
    if (isNewView) panel.clear?.(route);
    panel.showControls?.(route);
    if (isFresh || isNewView || panel.reads?.some((name) => route[name] !== before[name])) loads.push(load(panel, false));
  }
  if (!isNewView || isFresh) return;
  document.querySelector(`[data-view=${viewOf(route)}] h1`).focus({ preventScroll: true });
  // The page has its height back only once its panels have loaded.
  await Promise.all(loads);
  if (route === shown && history.state?.place) returnTo(history.state.place);
}

function go(query, state, { replace = false } = {}) {
  if (query === search(route)) return;
  const market = route.provider ? history.state?.market : { query: search(route), state: history.state };
  const entry = { ...state, market: new URLSearchParams(query).has("provider") ? market : undefined };
  history[replace ? "replaceState" : "pushState"](entry, "", location.pathname + query);
  show();
}

function start() {
  byId("gate").hidden = true;
  byId("views").hidden = false;
  show(true);
  connect();
}

const router = { route: () => route, change: (changes, state, how) => go(search({ ...route, ...changes }), state, how) };
for (const panel of PANELS) panel.bind?.(router);

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-route]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.replaceState({ ...history.state, place: { top: scrollY, row: rowOf(link) } }, "");
  go(link.search, link.id === "back" ? history.state.market?.state : null);
  if (link.dataset.route !== "in-place") scrollTo(0, 0);
});
byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(event.target.elements.token.value.trim());
  event.target.reset();
  start();
});
addEventListener("popstate", () => show());
document.addEventListener("visibilitychange", connect);
setInterval(refresh, REFRESH_MS);
// A node may have no stream to spare.
setInterval(() => byId("status").dataset.state === "live" || onEvent("lagged", {}), 15_000);
start();
