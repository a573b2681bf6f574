//! Serves a daemon's Prometheus metrics and its health checks.

use axum::{
    Json, Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use serde_json::json;

use crate::http::ApiError;

/// The metrics of one scrape.
#[derive(Default)]
pub struct Scrape(Registry);

impl Scrape {
    /// Adds a metric. It is a counter if its name ends in `_total`, and otherwise a gauge.
    pub fn one(&self, name: &str, help: &str, value: f64) {
        self.each::<0>(name, help, [], [([], value)]);
    }

    /// Adds a series for each set of labels. The values of equal sets are summed.
    pub fn each<'a, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        rows: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let (options, rows) = (Opts::new(format!("gpumart_{name}"), help), rows.into_iter());
        let added = match name.ends_with("_total") {
            true => CounterVec::new(options, &labels).and_then(|all| {
                rows.for_each(|(labels, value)| all.with_label_values(&labels).inc_by(value));
                self.0.register(Box::new(all))
            }),
            false => GaugeVec::new(options, &labels).and_then(|all| {
                rows.for_each(|(labels, value)| all.with_label_values(&labels).add(value));
                self.0.register(Box::new(all))
            }),
        };
        debug_assert!(added.is_ok(), "{name}: {added:?}");
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        let version = env!("CARGO_PKG_VERSION");
        self.each("build_info", "The daemon's version.", ["version"], [([version], 1.0)]);
        let text =
            TextEncoder::new().encode_to_string(&self.0.gather()).map_err(ApiError::internal);
        text.map(|text| ([(header::CONTENT_TYPE, TEXT_FORMAT)], text)).into_response()
    }
}

/// Serves `/healthz`, which always succeeds, and `/readyz`, which fails if `why_unready` gives one.
pub fn health(
    why_unready: impl Fn() -> Option<&'static str> + Clone + Send + Sync + 'static,
) -> Router {
    let well = || Json(json!({ "ok": true }));
    let unready = |why| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", why);
    let ready = async move || why_unready().map_or_else(|| Ok(well()), |why| Err(unready(why)));
    Router::new().route("/healthz", get(async move || well())).route("/readyz", get(ready))
}
