//! A provider's Prometheus metrics and health routes.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{Extension, Router, extract::State, http::StatusCode, routing::get};
use gpumart_net::{
    http::ApiError,
    metrics::{self, Scrape},
    server::Origin,
};
use gpumart_protocol::{PartState, api::LeaseState};
use gpumart_seller::Visibility;

use crate::{lease::Leases, system_env::SystemEnv};

const NOT_LOCAL: &str =
    "on this port, only a program on the provider's own machine gets metrics: see --metrics";

#[derive(Clone)]
pub(crate) struct Monitor {
    pub(crate) leases: Arc<Leases<SystemEnv>>,
    pub(crate) visibility: Arc<Visibility>,
}

impl Monitor {
    /// Metrics reveal earnings, so the port that buyers use serves them only to this machine.
    pub(crate) fn router(&self, is_for_buyers: bool) -> Router {
        let scrape = async move |State(monitor): State<Self>,
                                 Extension(client): Extension<Origin>| {
            if is_for_buyers && !client.is_local {
                return Err(ApiError::new(StatusCode::FORBIDDEN, "not_local", NOT_LOCAL));
            }
            Ok(monitor.metrics())
        };
        let own = self.clone();
        let scrapes = Router::new().route("/metrics", get(scrape)).with_state(self.clone());
        scrapes.merge(metrics::health(move || own.pause_reason()))
    }

    pub(crate) fn pause_reason(&self) -> Option<&'static str> {
        let unlisted =
            (!self.visibility.is_listed.load(Relaxed)).then_some("no node lists it as reachable");
        let allocator = self.leases.allocator.borrow();
        let all_kept = allocator.pools.are_all_kept().then_some("every card is kept");
        allocator.selling.pause_reason().or(unlisted).or(all_kept)
    }

    fn metrics(&self) -> Scrape {
        let (metrics, leases) = (Scrape::default(), &self.leases);
        let help = "Whether it is listed, and takes leases.";
        metrics.one("provider_selling", help, self.pause_reason().is_none().into());
        let is_relayed = !self.visibility.peer.reach().borrow().relayed.is_empty();
        metrics.one("provider_relayed", "Whether buyers come through relays.", is_relayed.into());

        let cards = leases.allocator.borrow().card_uses();
        let rows = cards.iter().flat_map(|card| {
            let [leased, withheld] = [PartState::Leased, PartState::Withheld]
                .map(|state| card.size_in(state) as f64 / f64::from(card.size));
            let states =
                [("free", 1.0 - leased - withheld), ("leased", leased), ("withheld", withheld)];
            let slice = card.slice.as_deref().unwrap_or_default();
            states.map(|(state, share)| ([&*card.gpu, slice, state], share))
        });
        let help = "Its cards, by their memory, and a cluster's slices.";
        metrics.each("provider_cards", help, ["gpu", "slice", "state"], rows);
        let faults = leases.allocator.borrow().health.faults.len();
        metrics.one("provider_faults", "Faults that keep a card delisted.", faults as f64);

        let live = Vec::from_iter(leases.unsettled().iter().map(|lease| lease.state()));
        let states = [
            ("held", LeaseState::Held),
            ("starting", LeaseState::Starting),
            ("running", LeaseState::Running),
            ("settling", LeaseState::Ended),
        ];
        let rows = states
            .map(|(name, state)| ([name], live.iter().filter(|it| **it == state).count() as f64));
        metrics.each("provider_leases", "Leases that are not settled.", ["state"], rows);
        let totals = leases.accounts.totals.lock();
        let rows = totals.iter().map(|(reason, (count, _))| ([&**reason], *count as f64));
        metrics.each("provider_settled_leases_total", "Settled leases.", ["end_reason"], rows);
        let earned = totals.values().map(|(_, charged)| charged.micros()).sum::<u64>() as f64 / 1e6;
        metrics.one("provider_earned_usdc_total", "What those were charged.", earned);
        metrics
    }
}
