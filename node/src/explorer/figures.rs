//! Capacity, prices and depth, from a census that is taken every few seconds.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use axum::{Json, extract::State};
use gpumart_market::{BidDepth, Census, Model, ModelTotals};
use gpumart_net::{clock::now, http::Params};
use gpumart_protocol::{Label, Usdc, api::Page};
use serde::{Deserialize, Serialize};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};
use utoipa::{IntoParams, ToSchema};

use super::Explorer;
use crate::api::{Answer, Paging, offset, page_size};

const EVERY: Duration = Duration::from_secs(2);
/// Pauses this many times as long as a census took, to limit its share of a CPU.
const REST_FACTOR: u32 = 30;
/// Caps the pause, since a census also seems slow when the whole machine has stalled.
pub(super) const MAX_REST: Duration = Duration::from_secs(60);

pub(super) fn cards(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

/// A network's capacity. Amounts are in whole cards, and a slice counts as a fraction of one.
#[derive(Clone, Default, Serialize, ToSchema)]
pub(crate) struct Capacity {
    network: String,
    /// When it was counted.
    at: u64,
    pub(super) providers: usize,
    pub(super) hosts: usize,
    /// How many of the hosts run containers.
    container_hosts: usize,
    pub(super) offers: usize,
    pub(super) bids: usize,
    cards: f64,
    free: f64,
    leased: f64,
}

/// One model's prices, for an hour of a whole card on demand.
#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct ModelPrices {
    pub(super) gpu: Label,
    /// The median of the providers' lowest prices.
    pub(super) index: Option<Usdc>,
    pub(super) low: Option<Usdc>,
    pub(super) high: Option<Usdc>,
    pub(super) providers: usize,
    pub(super) hosts: usize,
    pub(super) cards: f64,
    pub(super) free: f64,
    pub(super) leased: f64,
}

impl ModelPrices {
    pub(super) fn new(gpu: Label, tally: &ModelTotals) -> Self {
        let [low, index, high] = tally.prices().map_or([None; 3], |all| all.map(Some));
        let ModelTotals { providers, hosts, millis, free_millis, leased_millis, .. } = *tally;
        let [cards, free, leased] = [millis, free_millis, leased_millis].map(cards);
        Self { gpu, index, low, high, providers, hosts, cards, free, leased }
    }
}

#[derive(Default)]
pub(super) struct Stats {
    pub(super) capacity: Capacity,
    /// Sorted with the most cards first.
    pub(super) models: Vec<ModelPrices>,
    asks: BTreeMap<Label, BTreeMap<Usdc, u64>>,
    bids: BTreeMap<Label, BidDepth>,
}

impl Stats {
    fn of(census: Census, network: &Label, bids: usize) -> Self {
        let sum = |of: fn(&ModelTotals) -> u64| cards(census.models.values().map(of).sum());
        let Census { providers, hosts, container_hosts, offers, .. } = census;
        let (network, at, cards) = (network.to_string(), now(), sum(|it| it.millis));
        let (free, leased) = (sum(|it| it.free_millis), sum(|it| it.leased_millis));
        let capacity = Capacity {
            network,
            at,
            providers,
            hosts,
            container_hosts,
            offers,
            bids,
            cards,
            free,
            leased,
        };
        let mut tallies = Vec::from_iter(census.models);
        tallies.sort_by_key(|(_, tally)| Reverse(tally.millis));
        let models = tallies.iter().map(|(gpu, it)| ModelPrices::new(gpu.clone(), it)).collect();
        let asks = tallies.into_iter().map(|(gpu, it)| (gpu, it.asks)).collect();
        Self { capacity, models, asks, bids: BTreeMap::new() }
    }
}

impl Explorer {
    pub(crate) async fn keep_counting(self: Arc<Self>) {
        loop {
            let (began, this) = (Instant::now(), self.clone());
            let _ = spawn_blocking(move || this.count()).await;
            sleep((began.elapsed() * REST_FACTOR).clamp(EVERY, MAX_REST)).await;
        }
    }

    fn count(&self) {
        let mut census = Census::default();
        while census.count(&self.store.book(), now()) {}
        let bids = self.store.book().bids.list(None, now()).count();
        let depth = self.store.book().bid_depth(&census, now());
        let figures = Stats { bids: depth, ..Stats::of(census, &self.store.network, bids) };
        let figures = Arc::new(figures);
        self.history.lock().add(&figures.models, now());
        self.figures.send_replace(figures.clone());
        self.store.feed.emit("capacity", || &figures.capacity);
    }

    /// Expands a short name to the first catalogue model that it fits, unless an offer has it.
    pub(super) fn full_name(&self, gpu: Label) -> Label {
        let is_full = Model::is_listed(&gpu) || self.figures.borrow().asks.contains_key(&gpu);
        Model::find(&gpu).filter(|_| !is_full).map_or(gpu, |model| Label::lossy(model.name))
    }

    pub(super) fn figures(&self) -> Arc<Stats> {
        self.figures.borrow().clone()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NoParams {}

/// How much hardware there is, and how much of it is leased.
#[utoipa::path(get, path = "/v1/capacity", responses((status = OK, body = Capacity)))]
pub(super) async fn capacity(
    State(explorer): State<Arc<Explorer>>,
    _: Params<NoParams>,
) -> Json<Capacity> {
    Json(explorer.figures().capacity.clone())
}

/// Each model's price index, with the most cards first.
#[utoipa::path(get, path = "/v1/prices", params(Paging), responses((status = OK, body = Page<ModelPrices>)))]
pub(super) async fn prices(
    State(explorer): State<Arc<Explorer>>,
    Params(paging): Params<Paging>,
) -> Answer<Page<ModelPrices>> {
    let skip = offset(paging.cursor)?;
    let (figures, size) = (explorer.figures(), page_size(paging.limit)?);
    let next = Some(skip.saturating_add(size)).filter(|end| *end < figures.models.len());
    let items = figures.models.iter().skip(skip).take(size).cloned().collect();
    Ok(Json(Page { items, next: next.map(|it| it.to_string()) }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct OfModel {
    /// A model's name from `/v1/prices`, or a short form such as `H100`.
    gpu: Label,
}

/// What is offered and what is bid at each price, the best first.
#[derive(Serialize, ToSchema)]
pub(super) struct Depth {
    gpu: Label,
    asks: Vec<PriceLevel>,
    /// The bids for on-demand leases.
    bids: Vec<PriceLevel>,
    spot_bids: Vec<PriceLevel>,
}

#[derive(Serialize, ToSchema)]
struct PriceLevel {
    price: Usdc,
    cards: f64,
}

/// One model's offers and standing bids, by price.
#[utoipa::path(get, path = "/v1/depth", params(OfModel), responses((status = OK, body = Depth)))]
pub(super) async fn depth(
    State(explorer): State<Arc<Explorer>>,
    Params(OfModel { gpu }): Params<OfModel>,
) -> Json<Depth> {
    let gpu = explorer.full_name(gpu);
    let level =
        |(price, millis): (&Usdc, &u64)| PriceLevel { price: *price, cards: cards(*millis) };
    let (figures, none) = (explorer.figures(), BidDepth::default());
    let asks = figures.asks.get(&gpu).into_iter().flatten().map(level).collect();
    let BidDepth { on_demand, spot } = figures.bids.get(&gpu).unwrap_or(&none);
    let [bids, spot_bids] = [on_demand, spot].map(|it| it.iter().rev().map(level).collect());
    Json(Depth { gpu, asks, bids, spot_bids })
}
