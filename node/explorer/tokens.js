// The table of token offers, and the command that buys from them.

import { get } from "./api.js";
import { byId, commandBox, copy, dotted, el, figure, named, patch, providerLink, tag, unreached } from "./dom.js";

const MAX_ROWS = 200;

const panel = byId("token-panel");
const table = byId("tokens");

/** A provider's page has no Country filter. */
const queryOf = ({ provider, country }) => (provider ? `provider=${provider}` : country && `country=${country.toUpperCase()}`);

/** Sellers' names for a model match in any letter case. The sort is stable, so the best stay first. */
const byModel = (a, b) => a.model.localeCompare(b.model, "en", { numeric: true, sensitivity: "accent" });

/** A narrow screen has no room for the table's head, and shows the label in the cell. */
const cell = (label, kind, ...content) => el("td", { class: kind, "data-label": label }, content);

function offerRow(offer) {
  const tags = [
    offer.simulated && tag("simulated", "warning", "A stand-in answers, and no model"),
    offer.verified && tag("verified", "good", "It passed an audit by a verifier that this page's URL names"),
    offer.flag && tag(offer.flag.replaceAll("_", " "), "bad"),
    !offer.reachable && unreached(),
  ];
  const terms = dotted(
    offer.quantization && named(offer.quantization),
    offer.revision && ["revision ", named(offer.revision)],
    Number(offer.min_charge) > 0 && `min charge ${offer.min_charge} USDC a tab`,
  );
  return el("tbody", { "data-key": `${offer.provider} ${offer.model}` },
    el("tr", { class: "token-offer" },
      el("td", {}, el("strong", {}, named(offer.model)), tags.map((it) => it && [" ", it]), el("p", { class: "muted" }, terms)),
      cell("Context", "number", figure(offer.context)),
      cell("Free slots", "number", `${figure(offer.free)} of ${figure(offer.concurrency)}`),
      cell("Provider", null, providerLink(offer)),
      el("td", {}, offer.country ?? "–"),
      cell("Input", "number price", offer.input_price),
      cell("Cached input", "number price", offer.cached_input_price),
      cell("Output", "number price", offer.output_price)));
}

function explain({ country }) {
  if (country) return el("span", {}, "No tokens are on sale in ", named(country.toUpperCase()), ".");
  return el("span", {}, "No tokens are on sale. ", el("code", {}, "gpumart sell --help"), " shows how to list a model.");
}

const cutOff = () =>
  el("p", { class: "muted" },
    `These are only the best ${MAX_ROWS} offers of all models together, so a dearer model may be missing. `,
    el("code", {}, "gpumart models"), " lists up to 1,000, and a model’s name after it lists that model’s alone. ",
    "The API’s ", el("code", {}, "/v1/token-offers"), " pages through all of them.");

async function fetchPage(route, signal) {
  try {
    return await get("token-offers", { q: queryOf(route), trust: route.trust, limit: MAX_ROWS }, signal);
  } catch (error) {
    if (error.status !== 400) throw error;
    return { items: [], next: null, problem: error.message };
  }
}

async function load(route, signal) {
  const { items, next, problem } = await fetchPage(route, signal);
  const isEmpty = items.length === 0;
  panel.hidden = isEmpty && !problem && Boolean(route.provider);
  table.hidden = byId("buy-tokens").hidden = isEmpty;
  byId("no-tokens").hidden = !isEmpty;
  patch(table, [table.tHead, ...items.toSorted(byModel).map(offerRow)]);
  patch(byId("no-tokens"), [problem ? named(problem) : explain(route)]);
  patch(byId("buy-tokens"), [
    next && cutOff(),
    commandBox("gpumart proxy --budget 5"),
    el("p", { class: "muted" }, "It buys from this market for any OpenAI client, for up to 5 USDC. The seller of a call reads its prompt."),
  ].filter(Boolean));
}

export const tokens = {
  reads: ["country", "trust"],
  events: ["host", "verdict"],
  bind: () => panel.addEventListener("click", ({ target }) => target.matches(".copy") && copy(target)),
  clear: () => (panel.hidden = true),
  load,
};
