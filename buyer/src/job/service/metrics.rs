//! Sums a service's traffic up, for `top` and for Prometheus.

use std::collections::VecDeque;

use gpumart_balancer::Report;
use gpumart_inference::Traffic;
use gpumart_net::{clock, metrics::Scrape};
use gpumart_protocol::Usdc;

use super::Service;
use crate::{
    job::{JobRun, service_view},
    status::{ReplicaState, ServiceStatus},
};

const WINDOW_MS: u64 = 300_000;

/// The traffic between two ticks, and what that time cost.
struct Span {
    began_ms: u64,
    cost: Usdc,
    traffic: Traffic,
}

#[derive(Default)]
pub(super) struct Window {
    spans: VecDeque<Span>,
    ended_ms: Option<u64>,
    total: Traffic,
}

impl Window {
    /// Adds a span, and returns all that the window now has as one.
    fn add(&mut self, traffic: &Traffic, hourly: Usdc, now_ms: u64) -> Span {
        let began_ms = self.ended_ms.replace(now_ms).unwrap_or(now_ms);
        let cost = hourly.share(now_ms.saturating_sub(began_ms), 3_600_000);
        self.total.merge(traffic);
        self.spans.push_back(Span { began_ms, cost, traffic: traffic.clone() });
        self.spans.retain(|it| it.began_ms.abs_diff(now_ms) <= WINDOW_MS);
        let mut all = Span { began_ms: now_ms, cost: Usdc::ZERO, traffic: Traffic::default() };
        for span in &self.spans {
            (all.began_ms, all.cost) =
                (all.began_ms.min(span.began_ms), all.cost.saturating_add(span.cost));
            all.traffic.merge(&span.traffic);
        }
        all
    }
}

impl JobRun<'_> {
    pub(super) fn service_status(
        &self,
        service: &Service,
        report: &Report,
        window: &mut Window,
    ) -> ServiceStatus {
        let (known, gateway, now_ms) =
            (service.replicas.borrow(), service.gateway.borrow(), clock::now_ms());
        let (mut replicas, hourly, cards, (version, target)) = self.journal.read(|job| {
            let own = job.service.as_ref().map(|it| (it.version, it.target())).unwrap_or_default();
            (
                service_view::replicas(job),
                job.hourly(),
                job.replicas().next().map(|it| it.plan.tariff.count),
                own,
            )
        });
        for replica in &mut replicas {
            let info = known.get(&replica.lease);
            if replica.is_serving() && info.is_none_or(|it| !it.is_listed) {
                replica.state = ReplicaState::Unready;
            }
            replica.in_flight = Some(report.in_flight.get(&replica.lease).copied().unwrap_or(0));
            replica.utilization = info.and_then(|it| it.utilization);
            replica.is_shared = gateway.listed.contains(&replica.lease);
        }
        let busy = Vec::from_iter(
            replicas.iter().filter(|it| it.is_serving()).filter_map(|it| it.utilization),
        );
        let Span { began_ms, cost, traffic } = window.add(&report.traffic, hourly, now_ms);
        let per_second = |count: u64| {
            (count as f64 * 1e5 / (now_ms - began_ms).max(1000) as f64).round() / 100.0
        };
        let in_flight = report.in_flight.values().fold(0, |all: u32, it| all.saturating_add(*it));
        let sized = self
            .current_version()
            .ok()
            .and_then(|it| it.spec.served_model()?.needs_mib.get(&cards?).copied());
        let Traffic { requests, refused, failed, retries, tokens, .. } = window.total;
        ServiceStatus {
            sale: service.sale.borrow().clone(),
            shared_url: gateway.url.clone(),
            waiting: report.open.saturating_sub(in_flight),
            window_s: (now_ms - began_ms) / 1000,
            requests_per_second: per_second(traffic.requests),
            tokens_per_second: per_second(traffic.tokens),
            first_token_p50_s: traffic.first_token.quantile_s(0.5),
            first_token_p95_s: traffic.first_token.quantile_s(0.95),
            duration_p50_s: traffic.duration.quantile_s(0.5),
            duration_p95_s: traffic.duration.quantile_s(0.95),
            utilization: busy
                .iter()
                .map(|it| usize::from(*it))
                .sum::<usize>()
                .checked_div(busy.len())
                .map(|it| it as u8),
            price_per_hour: hourly,
            cost_per_million_tokens: (traffic.tokens > 0)
                .then(|| cost.share(1_000_000, traffic.tokens)),
            needs_mib: sized,
            version,
            target,
            replicas,
            in_flight,
            requests,
            refused,
            failed,
            retries,
            tokens,
        }
    }
}

pub(super) fn scrape(it: &ServiceStatus) -> Scrape {
    let (scrape, usdc) = (Scrape::default(), |amount: Usdc| amount.micros() as f64 / 1e6);
    for (name, help, value) in [
        ("requests_total", "Requests that had the right key.", Some(it.requests as f64)),
        ("refused_total", "Requests that got a 429.", Some(it.refused as f64)),
        (
            "failed_total",
            "Requests that got a server's error, or a part of an answer.",
            Some(it.failed as f64),
        ),
        ("retries_total", "Times that a request was sent again.", Some(it.retries as f64)),
        ("tokens_total", "Tokens of output.", Some(it.tokens as f64)),
        ("in_flight", "Requests that replicas have.", Some(it.in_flight.into())),
        ("waiting", "Requests that wait for a replica.", Some(it.waiting.into())),
        ("target_replicas", "The replicas that it should have.", Some(it.target.into())),
        ("tokens_per_second", "Output, over five minutes.", Some(it.tokens_per_second)),
        (
            "utilization_ratio",
            "How busy its cards are.",
            it.utilization.map(|it| f64::from(it) / 100.0),
        ),
        ("usdc_per_hour", "The price of its open leases.", Some(usdc(it.price_per_hour))),
        (
            "usdc_per_million_tokens",
            "The cost of output, over five minutes.",
            it.cost_per_million_tokens.map(usdc),
        ),
    ] {
        value.into_iter().for_each(|value| scrape.one(&format!("service_{name}"), help, value));
    }
    for (name, help, values) in [
        (
            "service_first_token_seconds",
            "The time to a stream's first token, over five minutes.",
            [it.first_token_p50_s, it.first_token_p95_s],
        ),
        (
            "service_duration_seconds",
            "The time to the end of an answer, over five minutes.",
            [it.duration_p50_s, it.duration_p95_s],
        ),
    ] {
        let rows = ["0.5", "0.95"]
            .into_iter()
            .zip(values)
            .filter_map(|(share, value)| Some(([share], value?)));
        scrape.each(name, help, ["quantile"], rows);
    }
    let states = [
        ReplicaState::Starting,
        ReplicaState::Ready,
        ReplicaState::Unready,
        ReplicaState::Draining,
    ];
    let counts = states.map(|state| {
        (state.to_string(), it.replicas.iter().filter(|it| it.state == state).count())
    });
    scrape.each(
        "service_replicas",
        "Its open leases.",
        ["state"],
        counts.iter().map(|it| ([&*it.0], it.1 as f64)),
    );
    scrape
}
