//! Chooses hardware, and explains why none matches.

use std::fmt::Write;

use anyhow::ensure;
use gpumart_jobs::{Error, ErrorKind};
use gpumart_market::{
    CHECKED_SCORE, Demand, HardwareSpec, Listing, Miss, OfferView, SortOrder, WHOLE_CARDS,
};
use gpumart_net::{clock, node_client};
use gpumart_protocol::{Label, Level, PeerKey, Preferences, Usdc, printable};
use serde::{Deserialize, Serialize};

use crate::{
    buyer::MarketClient,
    config::Config,
    market,
    model::{ModelSpec, SizedModel},
    text::describe,
};

pub(super) const SPOT: &str = "type=spot";

/// The hardware that a buyer will accept. Each field is the flag with the same name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// A model and a count, such as `H100` or `A100-80GB:8`.
    pub gpu: Option<String>,
    /// A MIG profile, such as `1g.10gb`.
    pub slice: Option<String>,
    /// The minimum GPU memory, such as `9GB`.
    pub vram: Option<String>,
    /// The model that the hardware must have room for.
    pub model: Option<ModelSpec>,
    /// What that needs. Only [`Self::size_model`] sets it.
    pub sized: Option<SizedModel>,
    /// The codes of the countries that the host may be in.
    pub country: Vec<String>,
    /// A group of countries, such as `EU`.
    pub region: Option<String>,
    /// Whether to choose spot offers, which can be pre-empted.
    pub spot: bool,
    /// The unit whose cost ranks the offers, such as `gb` or `tflops`.
    pub per: Option<Label>,
    /// Whether unchecked scores rank beside checked ones.
    pub allow_declared: bool,
    /// The maximum price of a GPU-hour, or of a unit of `per`.
    pub max_price: Option<Usdc>,
    /// The minimum level that a trusted verifier must have found.
    pub evidence: Option<Level>,
    /// The verifiers to trust, in addition to this home's own.
    pub trust: Vec<PeerKey>,
}

/// The conditions that `--country` and `--region` stand for.
pub(crate) fn place_conditions(
    countries: &[String],
    region: Option<&str>,
) -> anyhow::Result<Vec<String>> {
    let countries = Some(countries.join(",")).filter(|list| !list.is_empty());
    let named = [("country", countries.as_deref()), ("region", region)];
    ensure!(
        !named.iter().any(|it| it.1.is_some_and(|it| it.contains(']'))),
        "a country or a region is a code, such as DE or EU"
    );
    Ok(named
        .into_iter()
        .filter_map(|(field, list)| Some(format!("{field} in [{}]", list?)))
        .collect())
}

impl Selection {
    /// Returns the best `limit` offers that also match `query`, checked and ranked locally. It
    /// needs no wallet. If none match, the error is [`ErrorKind::NoMatch`] and says why.
    pub async fn offers(
        &self,
        config: &Config,
        query: &str,
        limit: usize,
        order: Option<&SortOrder>,
    ) -> Result<Vec<OfferView>, Error> {
        let mut own = self.clone();
        own.size_model().await?;
        let mut demand = own.demand(query, false, None)?;
        market::add_local_data(std::slice::from_mut(&mut demand), config).await?;
        let most = if order.is_some() { node_client::MAX_OFFERS } else { limit };
        let found = MarketClient::join(&config.network).await?.search(&demand, most).await?;
        let mut matches = found.book.matches(&demand, most, clock::now());
        if matches.is_empty() {
            return Err(ErrorKind::NoMatch.because(explain(&demand, &demand, &found)).into());
        }
        order.inspect(|order| order.sort(&mut matches, demand.count, clock::now()));
        Ok(matches.into_iter().take(limit).map(OfferView::new).collect())
    }

    /// Works out what its model needs, unless that is done. Renting and listing offers do this
    /// themselves, and a [preview](crate::JobSpec::preview) does not.
    pub async fn size_model(&mut self) -> Result<(), Error> {
        if let Some(model) = self.model.as_ref().filter(|_| self.sized.is_none()) {
            self.sized =
                Some(model.size().await.map_err(|why| ErrorKind::InvalidSpec.because(why))?.1);
        }
        Ok(())
    }

    pub(super) fn names_hardware(&self) -> bool {
        self.gpu.is_some() || self.slice.is_some() || self.vram.is_some()
    }

    pub(super) fn names_place(&self) -> bool {
        !self.country.is_empty() || self.region.is_some()
    }

    pub(super) fn at(&self, is_spot: bool, country: Option<[u8; 2]>) -> Self {
        let mut all = Self { spot: self.spot || is_spot, ..self.clone() };
        all.country.extend(country.map(|code| String::from_utf8_lossy(&code).into_owned()));
        all
    }

    pub(super) fn gpu_model(&self) -> Option<String> {
        Some(self.gpu.as_ref()?.split(':').next()?.trim().to_ascii_uppercase())
    }

    /// `cards` overrules the count that the selection has.
    pub(super) fn demand(
        &self,
        query: &str,
        to_rent: bool,
        cards: Option<u32>,
    ) -> anyhow::Result<Demand> {
        let [gpu, slice, vram] = [&self.gpu, &self.slice, &self.vram].map(Option::as_deref);
        let read = |query: &str| HardwareSpec { gpu, slice, vram, query }.read(to_rent);
        let (mut all, count) = read(query)?;
        let count = cards.unwrap_or(count);
        if let Some(model) = &self.sized {
            all = read(&format!("{} {query}", model.condition(count)?))?.0;
        }
        let mut query = all;
        let more = [
            self.evidence.map(|level| format!("evidence={level}")),
            self.spot.then(|| SPOT.to_owned()),
        ];
        for condition in place_conditions(&self.country, self.region.as_deref())?
            .into_iter()
            .chain(more.into_iter().flatten())
        {
            query.and(condition.parse()?);
        }
        let trust = self.trust.clone();
        let (per, limit) = (self.per.clone(), self.max_price);
        let preferences = Preferences { allow_declared: self.allow_declared, ..Default::default() };
        Ok(Demand { query, count, seconds: 0, per, limit, trust, preferences })
    }
}

/// Says why nothing matched, which offers are nearest, and what to try. The reason comes from a
/// node, and is only advice. `shown` is the demand as the buyer gave it, and `asked` as sent.
pub(super) fn explain(shown: &Demand, asked: &Demand, found: &node_client::BidResults) -> String {
    let mut text = reason(shown, found.miss.clone());
    let nearest = found.book.explain(asked, clock::now()).map(|(_, nearest)| nearest);
    for (place, listing) in nearest.unwrap_or_default().into_iter().enumerate() {
        let head = if place == 0 { "nearest:" } else { "" };
        let _ = write!(text, "\n  {head:<8} {}", one_line(listing));
    }
    text
}

fn one_line(listing: Listing<'_>) -> String {
    let offer = listing.offer;
    let what = describe(offer.available, &offer.gpu, offer.slice.as_ref());
    let country = listing.host().country.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
    format!("{what}{country}, {} at {} an hour", listing.sale.lease_type, offer.price_per_hour)
}

fn reason(demand: &Demand, miss: Option<Miss>) -> String {
    let mut text = match demand.query.to_string() {
        query if query.is_empty() => "no offer matches".to_owned(),
        query => format!("no offer matches {query}"),
    };
    let Some(Miss { condition, offers, instead, limit, paused }) = miss else { return text };
    let paused = (!paused.is_empty()).then(|| printable(&paused.join("; ")));
    let Some(condition) = condition else {
        let why = paused.map(|why| format!("providers have paused selling: {why}"));
        let why = why.as_deref().unwrap_or("every card is leased or sold only on other terms, such as --spot, or no provider is up");
        return format!("{text}\n  nothing is on offer now: {why}");
    };
    let left = match offers {
        1 => "the last offer fails".into(),
        Miss::MAX_COUNTED.. => format!("the last {offers} or more offers fail"),
        _ => format!("the last {offers} offers fail"),
    };
    let _ = write!(text, "\n  {left} on {}", printable(&condition));
    if !instead.is_empty() {
        let _ = write!(text, "; they have: {}", printable(&instead.join(", ")));
    }
    let lowered = condition.to_lowercase();
    let checks = ["challenged", "attested", "verified", CHECKED_SCORE];
    let needs_verdict = checks.iter().any(|it| lowered.contains(it));
    if let Some(limit) = limit {
        let _ = write!(text, "\n  try --max-price {limit}");
    } else if condition == "internet=true" {
        text.push_str("\n  a bucket or a URL needs the internet, and so does a job file unless you pass --offline");
    } else if needs_verdict && demand.trust.is_empty() {
        text.push_str(
            "\n  that needs a verdict: name a verifier with --trust, or see `gpumart audit`",
        );
    } else if needs_verdict {
        text.push_str("\n  no verifier that you trust has a current verdict that covers them");
    } else if lowered.starts_with("reliability") {
        text.push_str("\n  only your own leases and trusted audits give a provider a reliability");
    } else if condition == WHOLE_CARDS {
        text.push_str("\n  those are MIG slices: ask for one with --slice or --vram");
    }
    text.extend(paused.map(|why| format!("\n  other hosts have paused selling: {why}")));
    text
}
