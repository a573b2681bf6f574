// Ties the page's panels to the URL and to the node's events.
//
// The route is the URL's query string, as an object. A panel has `load(route, signal, isLive)`,
// and may have the `view` that it is in, the parameters that it `reads`, the `events` that make it
// stale, `bind(router)` to listen to its controls, `showControls(route)` to set them, and
// `clear(route)`, so that what it shows never passes for another provider's while that loads.

import { bids, capacity, trades } from "./activity.js";
import { Refusal, follow, search, setToken } from "./api.js";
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
  // Whatever happened before the stream opened was missed.
  if (state === "live") onEvent("lagged", {});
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
  setText(byId("gate-message"), refusal.message);
  if (isLocked()) return;
  byId("views").hidden = true;
  byId("gate").hidden = false;
  byId("gate").elements.token.focus();
  for (const attempt of loading.values()) attempt.abort();
  connect();
}

/** Shows what the URL says, loading only the panels that it changes. */
function show(isFresh = false) {
  const before = route;
  route = Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value));
  const isNewView = route.provider !== before.provider;
  document.title = route.provider ? `Provider …${route.provider.slice(-8)} · gpumart` : "gpumart explorer";
  for (const part of document.querySelectorAll("[data-view]")) part.hidden = part.dataset.view !== viewOf(route);
  for (const panel of PANELS) {
    if (isNewView) panel.clear?.(route);
    panel.showControls?.(route);
    if (isFresh || isNewView || panel.reads?.some((name) => route[name] !== before[name])) load(panel, false);
  }
  if (isNewView && !isFresh) document.querySelector(`[data-view=${viewOf(route)}] h1`).focus({ preventScroll: true });
}

function go(query, state = null) {
  if (query === search(route)) return;
  history.pushState(state, "", location.pathname + query);
  show();
}

function start() {
  byId("gate").hidden = true;
  byId("views").hidden = false;
  show(true);
  connect();
}

const router = { route: () => route, change: (changes, state) => go(search({ ...route, ...changes }), state) };
for (const panel of PANELS) panel.bind?.(router);

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-route]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.search);
  scrollTo(0, 0);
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
