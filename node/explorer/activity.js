// What the market is doing: its headline figures, recent trades and open bids.

import { get, now } from "./api.js";
import { ago, byId, counted, dotted, duration, el, expiry, figure, fill, hardware, named, patch } from "./dom.js";
import { percent, providerLink, shortKey, waitCommand } from "./dom.js";

const FEED_ROWS = 10;

const headline = (term, value, note) => el("div", {}, el("dt", {}, term), el("dd", {}, value), el("dd", { class: "muted" }, note));

export const capacity = {
  async load(_route, signal) {
    const { network, providers, hosts, offers, bids, cards, free, leased } = await get("capacity", {}, signal);
    byId("network").textContent = network;
    patch(byId("figures"), [
      headline("Providers", figure(providers), `with ${counted(hosts, "host")}`),
      headline("Cards", figure(cards), free > 0 ? `${figure(free)} free, in ${counted(offers, "offer")}` : "none free"),
      headline("Leased", percent(leased, cards), counted(leased, "card")),
      headline("Open bids", figure(bids), "waiting for capacity"),
    ]);
  },
};

function tradeRow(trade) {
  return el("li", { "data-key": `${trade.at} ${trade.provider}` },
    el("div", {}, trade.count > 1 && `${trade.count} × `, hardware(trade)),
    el("div", { class: "number price" }, trade.price_per_hour),
    el("div", { class: "muted" }, dotted(providerLink(trade), trade.type, duration(trade.seconds))),
    el("div", { class: "number muted" }, ago(trade.at, now())));
}

export const trades = {
  events: ["trade"],
  clear: () => byId("trades").replaceChildren(),
  async load({ provider }, signal) {
    const { items } = await get("trades", { provider, limit: FEED_ROWS }, signal);
    fill(byId("trades"), items.map(tradeRow), "No trades have been reported yet.");
  },
};

function wantCells({ query, count, seconds, per, limit }, at) {
  return [
    el("div", {}, at > 0 && "or ", `${count} × `, el("code", {}, query || "any"), el("span", { class: "muted" }, ` for ${duration(seconds)}`)),
    limit
      ? el("div", { class: "number price" }, `≤ ${limit}`, per && el("div", { class: "muted" }, "per ", named(per)))
      : el("div", { class: "number muted" }, "any price"),
  ];
}

function bidRow({ bidder, expires_at, wants }) {
  return el("li", { "data-key": bidder },
    wants.map(wantCells),
    el("div", { class: "muted" }, "from ", shortKey(bidder)),
    el("div", { class: "number muted" }, expiry(expires_at, now())));
}

export const bids = {
  view: "market",
  events: ["bid"],
  async load(_route, signal) {
    const { items } = await get("bids", { limit: FEED_ROWS }, signal);
    const hint = items.length === 0 && waitCommand(await get("capacity", {}, signal));
    fill(byId("bids"), items.map(bidRow), ["No open bids. ", hint, " leaves one if no offer matches."]);
  },
};
