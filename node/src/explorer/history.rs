//! Keeps each model's past prices: in detail for an hour, and coarsely, in sled, for a month.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use axum::{Json, extract::State};
use gpumart_market::Model;
use gpumart_net::{clock::now, http::Params};
use gpumart_protocol::{Label, Usdc, api::Page};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Explorer, figures::ModelPrices};
use crate::{
    api::{Answer, page_size},
    store::log_failure,
};

/// The seconds between points, and the seconds they are kept, with slack for a client's slow clock.
const FINE: (u64, u64) = (5, 3600 + 120);
const COARSE: (u64, u64) = (600, 30 * 24 * 3600);
/// The limit on models outside the catalogue. A new one replaces the least recently seen.
const MAX_OTHER_MODELS: usize = 32;

/// A model's prices and capacity at one moment.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub(super) struct Point {
    at: u64,
    index: Option<Usdc>,
    low: Option<Usdc>,
    high: Option<Usdc>,
    cards: f64,
    free: f64,
    leased: f64,
}

#[derive(Default)]
struct Series {
    fine: VecDeque<Point>,
    coarse: VecDeque<Point>,
}

pub(super) struct PriceHistory {
    models: BTreeMap<Label, Series>,
    tree: sled::Tree,
}

/// NUL is a safe separator, since no label contains one.
fn key(gpu: &Label, at: u64) -> Vec<u8> {
    [gpu.as_bytes(), b"\0", &at.to_be_bytes()].concat()
}

/// Adds `point` if it is the first of its step, and returns whether it was. Drops expired points.
fn push(points: &mut VecDeque<Point>, point: &Point, (step_s, keep_s): (u64, u64)) -> bool {
    let is_due = points.back().is_none_or(|last| last.at / step_s < point.at / step_s);
    points.extend(is_due.then(|| point.clone()));
    points.drain(..points.partition_point(|it| it.at + keep_s < point.at));
    is_due
}

impl PriceHistory {
    pub(super) fn load(tree: sled::Tree) -> Self {
        let mut models = BTreeMap::<Label, Series>::new();
        for (key, value) in tree.iter().map_while(Result::ok) {
            let gpu = key.split(|byte| *byte == 0).next();
            let gpu = gpu.and_then(|it| str::from_utf8(it).ok()?.parse().ok());
            if let Some((gpu, point)) = gpu.zip(serde_json::from_slice(&value).ok()) {
                models.entry(gpu).or_default().coarse.push_back(point);
            }
        }
        Self { models, tree }
    }

    pub(super) fn add(&mut self, models: &[ModelPrices], at: u64) {
        let (listed, mut others): (Vec<_>, Vec<_>) =
            models.iter().partition(|it| Model::is_listed(&it.gpu));
        others.sort_by_key(|it| Reverse(it.providers));
        others.truncate(MAX_OTHER_MODELS);
        for model in listed.into_iter().chain(others) {
            let ModelPrices { gpu, index, low, high, cards, free, leased, .. } = model.clone();
            let point = Point { at, index, low, high, cards, free, leased };
            let past = self.models.entry(gpu.clone()).or_default();
            push(&mut past.fine, &point, FINE);
            if push(&mut past.coarse, &point, COARSE) {
                let row = serde_json::to_vec(&point).unwrap_or_default();
                log_failure(self.tree.insert(key(&gpu, at), row));
                self.forget(&gpu, at.saturating_sub(COARSE.1));
            }
        }
        let last_seen = |past: &Series| past.fine.back().or(past.coarse.back()).map(|it| it.at);
        let others = self.models.iter().filter(|(gpu, _)| !Model::is_listed(gpu));
        let mut others =
            Vec::from_iter(others.map(|(gpu, past)| (Reverse(last_seen(past)), gpu.clone())));
        others.sort();
        for (_, gpu) in others.into_iter().skip(MAX_OTHER_MODELS) {
            self.models.remove(&gpu);
            self.forget(&gpu, u64::MAX);
        }
    }

    fn forget(&self, gpu: &Label, before: u64) {
        let old = self.tree.range(key(gpu, 0)..key(gpu, before)).keys();
        old.map_while(Result::ok).for_each(|key| log_failure(self.tree.remove(key)));
    }

    fn since(&self, gpu: &Label, since: u64, now: u64) -> impl Iterator<Item = &Point> {
        let is_recent = since.saturating_add(FINE.1) >= now;
        let points = self.models.get(gpu).into_iter().flat_map(move |Series { fine, coarse }| {
            // Fine points go back only to the node's start, so coarse ones fill in before them.
            let fine = fine.iter().filter(move |_| is_recent);
            let first = fine.clone().next().map_or(u64::MAX, |it| it.at);
            coarse.iter().filter(move |it| it.at < first).chain(fine)
        });
        points.filter(move |point| point.at >= since)
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct TimeRange {
    /// A model's name from `/v1/prices`, or a short form such as `H100`.
    gpu: Label,
    /// In Unix seconds. Points are 5 s apart if this is in the last hour, and otherwise 10 minutes.
    #[serde(default)]
    since: u64,
    limit: Option<usize>,
    #[param(value_type = Option<String>)]
    cursor: Option<u64>,
}

/// One model's price history, oldest first.
#[utoipa::path(get, path = "/v1/prices/history", operation_id = "history", params(TimeRange), responses((status = OK, body = Page<Point>)))]
pub(super) async fn points(
    State(explorer): State<Arc<Explorer>>,
    Params(span): Params<TimeRange>,
) -> Answer<Page<Point>> {
    let gpu = explorer.full_name(span.gpu);
    let (history, size) = (explorer.history.lock(), page_size(span.limit)?);
    let mut points = history.since(&gpu, span.since, now()).filter(|it| Some(it.at) >= span.cursor);
    let items = points.by_ref().take(size).cloned().collect();
    Ok(Json(Page { items, next: points.next().map(|it| it.at.to_string()) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(name: &str) -> ModelPrices {
        ModelPrices::new(Label::lossy(name), &Default::default())
    }

    #[test]
    fn the_past_is_bounded_in_time_and_in_models_and_outlasts_a_restart() {
        let db = sled::Config::new().temporary(true).open().unwrap();
        let tree = db.open_tree("history").unwrap();
        let mut history = PriceHistory::load(tree.clone());
        let (gpu, end) = (Label::lossy("H200"), 31 * 86_400);
        let times = (0..end - 7200).step_by(600).chain(end - 7200..=end);
        times.for_each(|at| history.add(&[model("H200")], at));
        let counts = |of: &PriceHistory| [end - 3600, 0].map(|at| of.since(&gpu, at, end).count());
        assert_eq!(counts(&history), [721, 4321]);
        assert_eq!(counts(&PriceHistory::load(tree.clone())), [7, 4321]);

        history.add(&Vec::from_iter((0..99).map(|number| model(&number.to_string()))), end + 5);
        assert_eq!(history.models.len(), MAX_OTHER_MODELS + 1);
        assert_eq!(tree.len(), MAX_OTHER_MODELS + 4321);
    }
}
