// One provider: its hosts, what is leased of each card, and the verdicts on it.

import { get, now } from "./api.js";
import { ago, byId, counted, dotted, el, evidence, expiry, fill, hardware, named, patch, tag, unreached } from "./dom.js";

const MAX_HOSTS = 50;

function part({ size, slice, state }) {
  const label = slice ? `${slice}, ${state}` : state;
  const element = el("li", { class: `part ${state}`, title: label },
    // A narrow part breaks a profile's name after its dot.
    el("span", {}, (slice ?? state).split(/(?<=\.)/).map((piece, at) => [at > 0 && el("wbr"), piece])),
    slice && el("span", { class: "unseen" }, `, ${state}`));
  element.style.flexGrow = size;
  return element;
}

/** A card's parts from left to right, with each run of unused slices as one free part. */
function layout(card) {
  const parts = [];
  let at = 0;
  const freeUpTo = (end) => end > at && parts.push({ size: end - at, state: "free" });
  for (const used of card.parts.toSorted((a, b) => a.start - b.start)) {
    freeUpTo(used.start);
    parts.push(used);
    at = Math.max(at, used.start + used.size);
  }
  freeUpTo(card.size);
  return parts;
}

function cardBar(card, index) {
  const bar = el("ul", { class: "bar", "aria-label": `Card ${index}` }, layout(card).map(part));
  bar.style.setProperty("--slices", card.size);
  return el("div", { class: "card" },
    el("p", {},
      el("span", { class: "muted" }, `${index} `),
      hardware(card),
      el("span", { class: "muted" }, card.size > 1 ? counted(card.size, "memory slice") : !card.slice && "whole")),
    bar);
}

function hostBlock(host) {
  // A seller of tokens runs nothing for its buyers, so its machine's traits mean nothing to them.
  const runsJobs = host.runtimes.length > 0;
  const traits = dotted(
    host.country,
    runsJobs && host.arch,
    host.driver && `driver ${host.driver}`,
    host.cuda && `CUDA ${host.cuda}`,
    runsJobs && `runs ${host.runtimes.join(", ")}`,
    runsJobs && (host.internet ? "internet" : "no internet"),
  );
  return el("article", { class: "host", "data-key": host.name },
    el("header", {},
      el("h3", {}, named(host.name)),
      host.evidence && evidence(host.evidence),
      host.relayed && tag("relayed"),
      el("p", { class: "muted" }, traits)),
    host.cards.length > 0
      ? el("div", { class: "cards" }, host.cards.map(cardBar))
      : el("p", { class: "muted" }, runsJobs ? "This host shows no cards." : "This host rents out no cards."));
}

function verdictRow({ verifier, host, issued_at, expires_at, findings, failure }) {
  return el("li", { "data-key": `${verifier} ${host}` },
    el("div", {}, el("strong", {}, named(host))),
    el("div", { class: "number" }, failure === null ? tag("passed", "good") : tag("failed", "bad")),
    findings.map((found) => el("div", { class: "wide" }, `${found.count} × `, hardware(found), " ", evidence(found.level))),
    failure && el("div", { class: "wide failure" }, named(failure)),
    el("div", { class: "wide muted" }, dotted(ago(issued_at, now()), expiry(expires_at, now()))),
    el("div", { class: "wide muted" }, "by ", el("code", {}, verifier)));
}

async function load(route, signal) {
  const { provider, reachable, hosts: announced, verdicts } = await get(`providers/${encodeURIComponent(route.provider)}`, { limit: MAX_HOSTS }, signal);
  const hosts = announced.filter((host) => !host.withdrawn);
  const cards = hosts.reduce((sum, host) => sum + host.cards.length, 0);
  const extent = `${announced.length === MAX_HOSTS ? "its newest " : ""}${counted(hosts.length, "host")}, with ${counted(cards, "card")}`;
  patch(byId("standing"), hosts.length ? [reachable ? tag("reachable", "good") : unreached(), el("span", {}, ` ${extent}`)] : []);
  hosts.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  fill(byId("hosts"), hosts.map(hostBlock), "This node knows no host of this provider. It may have left the market.");
  // The peer id is the node's, since the URL's could carry shell syntax.
  const hint = cards > 0 && [" ", el("code", {}, `gpumart audit ${provider}`), " checks its free cards, and makes one."];
  fill(byId("verdicts"), verdicts.map(verdictRow), ["No verdicts.", hint]);
}

function clear({ provider = "" }) {
  byId("peer").textContent = provider;
  for (const id of ["standing", "hosts", "verdicts"]) byId(id).replaceChildren();
}

export const provider = { view: "provider", events: ["host", "verdict"], clear, load };
