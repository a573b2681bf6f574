//! Keeps each model's past prices: in detail for an hour, and coarsely, in sled, for a month.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
};

use axum::{Json, extract::State};
use gpumart_market::Model;
use gpumart_net::{clock::now, http::Params};
use gpumart_protocol::{Label, Usdc, api::Page};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Explorer,
    figures::{MAX_REST, ModelPrices},
};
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
    /// Whether no index is known for some time between the previous point and this one.
    #[serde(default)]
    gap: bool,
}

/// A model's points at one resolution.
#[derive(Default)]
struct Track {
    points: VecDeque<Point>,
    /// Whether there has been a gap since the last point.
    has_gap: bool,
}

impl Track {
    /// Adds `point` if it is the first of its step, and returns it if so. Drops expired points.
    fn sample(&mut self, point: &Point, (step_s, keep_s): (u64, u64)) -> Option<&Point> {
        self.has_gap |= point.gap;
        self.points.drain(..self.points.partition_point(|it| it.at + keep_s < point.at));
        let is_due = self.points.back().is_none_or(|last| last.at / step_s < point.at / step_s);
        // A sell-out between two points must break the line too.
        self.has_gap |= !is_due && point.index.is_none();
        is_due.then(|| self.push(point))
    }

    /// Adds the point at which a model was last seen. A step takes one such point, so that a model
    /// that keeps coming and going cannot fill the disk.
    fn end(&mut self, point: &Point, (step_s, _): (u64, u64)) -> Option<&Point> {
        let in_step = self.points.iter().rev().take_while(|it| it.at / step_s == point.at / step_s);
        let is_due = in_step.count() < 2 && self.points.back().is_none_or(|it| it.at < point.at);
        is_due.then(|| self.push(point))
    }

    fn push(&mut self, point: &Point) -> &Point {
        self.points.push_back(Point { gap: mem::take(&mut self.has_gap), ..point.clone() });
        &self.points[self.points.len() - 1]
    }

    /// Its points, and then `latest` if that is newer.
    fn up_to(&self, latest: Option<&Point>) -> impl Iterator<Item = Point> + Clone {
        let latest = latest.filter(|it| self.points.back().is_none_or(|last| last.at <= it.at));
        // The latest census replaces a point of the same second.
        let same = self.points.back().filter(|last| Some(last.at) == latest.map(|it| it.at));
        let gap = self.has_gap || same.is_some_and(|it| it.gap);
        let earlier = self.points.iter().take(self.points.len() - usize::from(same.is_some()));
        earlier.cloned().chain(latest.map(|it| Point { gap, ..it.clone() }))
    }
}

#[derive(Default)]
struct Series {
    fine: Track,
    coarse: Track,
    /// The model's figures in the newest census, if it was there.
    latest: Option<Point>,
}

pub(super) struct PriceHistory {
    models: BTreeMap<Label, Series>,
    tree: sled::Tree,
}

/// NUL is a safe separator, since no label contains one.
fn key(gpu: &Label, at: u64) -> Vec<u8> {
    [gpu.as_bytes(), b"\0", &at.to_be_bytes()].concat()
}

fn save(tree: &sled::Tree, gpu: &Label, point: &Point) {
    log_failure(tree.insert(key(gpu, point.at), serde_json::to_vec(point).unwrap_or_default()));
}

impl PriceHistory {
    pub(super) fn load(tree: sled::Tree) -> Self {
        let mut models = BTreeMap::<Label, Series>::new();
        for (key, value) in tree.iter().map_while(Result::ok) {
            let gpu = key.split(|byte| *byte == 0).next();
            let gpu = gpu.and_then(|it| str::from_utf8(it).ok()?.parse().ok());
            if let Some((gpu, mut point)) = gpu.zip(serde_json::from_slice::<Point>(&value).ok()) {
                let points = &mut models.entry(gpu).or_default().coarse.points;
                point.gap |= points.back().is_some_and(|last| last.at + 2 * COARSE.0 <= point.at);
                points.push_back(point);
            }
        }
        Self { models, tree }
    }

    pub(super) fn add(&mut self, models: &[ModelPrices], at: u64) {
        let (listed, mut others): (Vec<_>, Vec<_>) =
            models.iter().partition(|it| Model::is_listed(&it.gpu));
        others.sort_by_key(|it| Reverse(it.providers));
        others.truncate(MAX_OTHER_MODELS);
        let present = Vec::from_iter(listed.into_iter().chain(others));
        for (gpu, past) in &mut self.models {
            let is_gone = |last: &mut Point| {
                last.at + 2 * MAX_REST.as_secs() < at || present.iter().all(|it| it.gpu != *gpu)
            };
            if let Some(last) = past.latest.take_if(is_gone) {
                past.fine.end(&last, FINE);
                past.coarse.end(&last, COARSE).inspect(|point| save(&self.tree, gpu, point));
            }
        }
        for model in present {
            let ModelPrices { gpu, index, low, high, cards, free, leased, .. } = model.clone();
            let past = self.models.entry(gpu.clone()).or_default();
            let gap = past.latest.is_none() && !past.coarse.points.is_empty();
            let point =
                past.latest.insert(Point { at, index, low, high, cards, free, leased, gap });
            past.fine.sample(point, FINE);
            if let Some(point) = past.coarse.sample(point, COARSE) {
                save(&self.tree, &gpu, point);
                self.forget(&gpu, at.saturating_sub(COARSE.1));
            }
        }
        let last_seen =
            |past: &Series| past.fine.points.back().or(past.coarse.points.back()).map(|it| it.at);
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

    fn since(&self, gpu: &Label, since: u64, now: u64) -> impl Iterator<Item = Point> {
        let is_recent = since.saturating_add(FINE.1) >= now;
        let points = self.models.get(gpu).into_iter().flat_map(move |past| {
            // Fine points go back only to the node's start, so coarse ones fill in before them.
            let fine = past.fine.up_to(past.latest.as_ref()).filter(move |_| is_recent);
            let first = fine.clone().next().map_or(u64::MAX, |it| it.at);
            past.coarse.up_to(past.latest.as_ref()).filter(move |it| it.at < first).chain(fine)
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
    let items = points.by_ref().take(size).collect();
    Ok(Json(Page { items, next: points.next().map(|it| it.at.to_string()) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(name: &str) -> ModelPrices {
        ModelPrices::new(Label::lossy(name), &Default::default())
    }

    #[test]
    fn a_sell_out_between_two_points_breaks_the_line() {
        let db = sled::Config::new().temporary(true).open().unwrap();
        let mut history = PriceHistory::load(db.open_tree("history").unwrap());
        for at in (6000..=7200).step_by(2) {
            let index = (at != 6100).then_some(Usdc::from_micros(1));
            history.add(&[ModelPrices { index, ..model("H200") }], at);
        }
        let gpu = Label::lossy("H200");
        let points = history.since(&gpu, 0, 7200).map(|it| (it.at, it.gap));
        assert_eq!(Vec::from_iter(points), [(6000, false), (6600, true), (7200, false)]);
    }

    #[test]
    fn a_line_ends_at_the_latest_price_and_breaks_where_nothing_is_known() {
        let db = sled::Config::new().temporary(true).open().unwrap();
        let tree = db.open_tree("history").unwrap();
        let mut history = PriceHistory::load(tree.clone());
        let at_price = |it| [ModelPrices { index: Some(Usdc::from_micros(it)), ..model("H200") }];
        let line = |history: &PriceHistory, since| {
            let gpu = Label::lossy("H200");
            let points = history.since(&gpu, since, 7000);
            Vec::from_iter(points.map(|it| (it.at, it.index.unwrap().micros(), it.gap)))
        };
        history.add(&at_price(1), 6000);
        history.add(&at_price(2), 6002);
        for since in [0, 6000] {
            assert_eq!(line(&history, since), [(6000, 1, false), (6002, 2, false)]);
        }

        history.add(&[], 6004);
        history.add(&at_price(3), 6006);
        for since in [0, 6000] {
            assert_eq!(
                line(&history, since),
                [(6000, 1, false), (6002, 2, false), (6006, 3, true)]
            );
        }

        for at in (6008..6590).step_by(4) {
            history.add(&[], at);
            history.add(&at_price(4), at + 2);
        }
        assert_eq!(tree.len(), 2, "a model that comes and goes stores two points a step");

        let mut restarted = PriceHistory::load(tree);
        restarted.add(&at_price(5), 6700);
        for since in [0, 6000] {
            assert_eq!(line(&restarted, since)[1..], [(6002, 2, false), (6700, 5, true)]);
        }
    }

    #[test]
    fn the_past_is_bounded_in_time_and_in_models_and_outlasts_a_restart() {
        let db = sled::Config::new().temporary(true).open().unwrap();
        let tree = db.open_tree("history").unwrap();
        let mut history = PriceHistory::load(tree.clone());
        let (gpu, end) = (Label::lossy("H200"), 31 * 86_400);
        let times = (0..end - 7200).step_by(100).chain(end - 7200..=end);
        times.for_each(|at| history.add(&[model("H200")], at));
        let counts = |of: &PriceHistory| [end - 3600, 0].map(|at| of.since(&gpu, at, end).count());
        assert_eq!(counts(&history), [721, 4321]);
        assert_eq!(counts(&PriceHistory::load(tree.clone())), [7, 4321]);

        history.add(&Vec::from_iter((0..99).map(|number| model(&number.to_string()))), end + 5);
        assert_eq!(history.models.len(), MAX_OTHER_MODELS + 1);
        assert_eq!(tree.len(), MAX_OTHER_MODELS + 4321);
    }
}
