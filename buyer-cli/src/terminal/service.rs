//! Formats a service's replicas, and its figures.

use gpumart_buyer::{ReplicaView, ServiceStatus, rough_time};

use super::{known_fields, or_dash, short_key, table, with_head};

pub(super) fn show_replicas(replicas: &[ReplicaView]) -> String {
    let head = ["REPLICA", "VERSION", "STATE", "PROVIDER", "USDC/H", "REQUESTS", "BUSY"];
    let row = |it: &ReplicaView| {
        [
            it.lease.to_string(),
            it.version.to_string(),
            it.state.to_string(),
            short_key(it.provider),
            format!("{}{}", it.price_per_hour, if it.spot { " spot" } else { "" }),
            or_dash(it.in_flight),
            or_dash(it.utilization.map(|percent| format!("{percent}%"))),
        ]
    };
    // Only the engine knows the last two.
    let columns =
        if replicas.iter().any(|it| it.in_flight.is_some()) { head.len() } else { head.len() - 2 };
    table(with_head(head, replicas.iter().map(row)).into_iter().map(|row| row[..columns].to_vec()))
}

fn time(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.0} ms", seconds * 1000.0) } else { format!("{seconds:.1} s") }
}

pub(crate) fn show_status(it: &ServiceStatus) -> String {
    let spread = |median: Option<f64>, p95: Option<f64>| {
        Some(format!("{}, p95 {}", time(median?), time(p95?)))
    };
    let ready = it.replicas.iter().filter(|it| it.is_serving()).count();
    let of_tokens = it
        .cost_per_million_tokens
        .map(|cost| format!(", {:.2} for a million tokens", cost.micros() as f64 / 1e6));
    let figures = known_fields([
        ("replicas", Some(format!("{ready} ready, of {} wanted", it.target))),
        ("now", Some(format!("{} in flight, {} waiting", it.in_flight, it.waiting))),
        (
            "requests",
            Some(format!(
                "{} a second; {} in all, {} failed, {} refused",
                it.requests_per_second, it.requests, it.failed, it.refused
            )),
        ),
        ("1st token", spread(it.first_token_p50_s, it.first_token_p95_s)),
        ("answer", spread(it.duration_p50_s, it.duration_p95_s)),
        (
            "tokens",
            (it.tokens > 0)
                .then(|| format!("{} a second; {} in all", it.tokens_per_second, it.tokens)),
        ),
        ("sale", it.sale.clone()),
        ("busy", it.utilization.map(|percent| format!("{percent}%"))),
        (
            "cost",
            Some(format!("{} USDC an hour{}", it.price_per_hour, of_tokens.unwrap_or_default())),
        ),
    ]);
    let replicas =
        if it.replicas.is_empty() { String::new() } else { show_replicas(&it.replicas) + "\n\n" };
    format!("{replicas}{figures}\n\nRates and times cover the last {}.", rough_time(it.window_s))
}
