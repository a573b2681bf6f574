//! From a request for a lease to a lease that has its hardware.

use std::sync::Arc;

use axum::http::StatusCode;
use gpumart_node::http::ApiError;
use gpumart_payments::{Channel, LedgerEntry, x402::Scheme};
use gpumart_protocol::{
    Additions, Address, B256, Document, Job, Label, Limits, MAX_CLOCK_SKEW_S, Membership, Offer,
    Signed, Tariff, Tenant, Tenure, Terms, Usdc, Wasm, Window,
    api::{CreateLease, LeaseState},
};

use super::{CLUSTER_DISK_MIB, KEEP_FILES_S, Lease, Leases, Record, Surroundings, life::Life};
use crate::{
    disk,
    job::{Hardware, Spec},
    prices::Rates,
    quota::{Customer, DAY_S, Use},
    stock::{Claim, Grant, Lot, Place},
};

/// Leases that hold hardware and have no job running yet, for which the provider has paid gas.
const MAX_UNSTARTED: usize = 64;
const MAX_UNSTARTED_PER_PAYER: usize = 32;
/// Reservations that wait for their time. They have paid for that, and are counted apart.
const MAX_BOOKINGS: usize = 256;
/// Ended leases wait here until they are final, which a chain that is down can hold up.
const MAX_LIVE: usize = 4096;

/// A request for a lease that has been checked against its offer.
pub struct Order {
    pub(crate) request: CreateLease,
    /// The first payment.
    pub(crate) amount: Usdc,
    request_sha256: B256,
    offer: Offer,
    limits: Limits,
    tariff: Tariff,
    tenure: Option<Tenure>,
    customer: Customer,
    member_since_ms: Option<u64>,
}

impl Order {
    fn claim(&self, now: u64) -> Claim {
        let holder = (self.tenure, self.customer.tenant.as_ref());
        Claim::new(holder, self.tariff.price_per_hour, self.limits.seconds, now)
            .with_grace(self.request.job.grace_s())
    }

    fn lot(&self) -> Lot {
        Lot { offer: self.offer.id, count: self.request.count, nodes: self.request.nodes }
    }

    /// What it would count for under the quotas, and its length.
    fn to_count(&self, now: u64) -> (Use, u64) {
        let (customer, gpus, time) =
            (self.customer.clone(), self.request.cards(), self.claim(now).time());
        let seconds = self.request.reserve.map_or(self.limits.seconds, |window| window.seconds);
        // A hold lasts for as long as it is paid, whatever its job's limit.
        let seconds = seconds.max(self.request.seconds);
        (Use { customer, gpus, time, spent: (now / DAY_S, self.amount) }, seconds)
    }

    /// Makes it a member's.
    pub(crate) fn place_for(&mut self, membership: &Membership, is_by_priority: bool) {
        let Membership { name: member, team, priority, issued_ms, .. } = membership.clone();
        self.customer.tenant =
            Some(Tenant { member, team, priority: is_by_priority.then_some(priority) });
        self.member_since_ms = Some(issued_ms);
    }

    /// Time that is taken away, or that never comes, must be refunded.
    pub(super) fn check_scheme(&self, scheme: Scheme) -> Result<(), ApiError> {
        if self.tenure.is_some() && scheme == Scheme::Exact {
            return Err(bad(
                "a spot or reserved lease is paid by `batch-settlement`, which refunds",
            ));
        }
        Ok(())
    }
}

fn bad(why: impl ToString) -> ApiError {
    ApiError::bad_request("bad_request", why)
}

impl<S: Surroundings> Leases<S> {
    /// Checks a request, before it costs anything. `min_charge` is what its buyer saw announced.
    pub fn order(
        &self,
        request: CreateLease,
        request_sha256: B256,
        min_charge: Option<Usdc>,
    ) -> Result<Order, ApiError> {
        let (offer, rates) = self.stock.borrow().offer(request.offer).ok_or_else(|| {
            let message = format!("this host has no offer {}", request.offer);
            ApiError::new(StatusCode::NOT_FOUND, "no_such_offer", message)
        })?;
        if request.count == 0 || (offer.slice.is_some() && request.count > 1) {
            return Err(bad("a lease has one slice, or one or more whole cards"));
        }
        if matches!(request.job.wasm, Some(Wasm::Path(_))) && !request.hold {
            return Err(bad("a program can be uploaded only to a lease with `hold`"));
        }
        request.job.validate().map_err(bad)?;
        self.check_cluster(&request, &offer)?;
        if let Some(image) = &request.job.image {
            if !self.runs(Job::CONTAINER) {
                return Err(bad("this host runs no `image`: it offers no containers"));
            }
            if self.stock.borrow().is_engine_away {
                let message = "this host cannot start containers now";
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "paused", message));
            }
            self.policy.check_container(image)?;
        }
        let mut limits = request.job.grant(&offer, request.count).map_err(bad)?;
        let min_charge = self.stock.borrow().min_charge.for_buyer(min_charge, self.world.now());
        let (tenure, tariff) = self.tariff(&request, rates, min_charge)?;
        // A job with no time limit of its own gets what there is.
        let longest_s = match tenure {
            None => {
                let extra_s = request.job.grace_s().saturating_sub(Job::DEFAULT_GRACE_S);
                self.stock
                    .borrow()
                    .longest_job_s(offer.id, request.count, self.world.now())
                    .map(|it| it.saturating_sub(extra_s))
            }
            Some(Tenure::Spot) => None,
            Some(Tenure::Reserved(window)) => Some(window.seconds),
        };
        if let (None, Some(longest_s)) = (request.job.limits.seconds, longest_s) {
            limits.seconds = limits.seconds.min(longest_s.max(1));
        }
        let amount = super::payment::price(&tariff, Usdc::ZERO, 0, request.seconds)?;
        let (customer, member_since_ms) = Default::default();
        Ok(Order {
            request,
            amount,
            request_sha256,
            offer,
            limits,
            tariff,
            tenure,
            customer,
            member_since_ms,
        })
    }

    fn runs(&self, runtime: &str) -> bool {
        self.host.runtimes.iter().any(|ours| **ours == *runtime)
    }

    fn check_cluster(&self, request: &CreateLease, offer: &Offer) -> Result<(), ApiError> {
        let why = match (request.nodes, self.runs(Job::KUBERNETES)) {
            (_, true) if request.job.image.is_none() => "a cluster runs only an `image`",
            (1, _) => return Ok(()),
            (2.., false) => "this provider is no cluster, so a lease has one host",
            (2..=CreateLease::MAX_NODES, _) if offer.slice.is_none() => return Ok(()),
            _ => "a lease has 1 to 16 `nodes`, and whole cards if it has several",
        };
        Err(bad(why))
    }

    fn tariff(
        &self,
        request: &CreateLease,
        rates: Rates,
        min_charge: Usdc,
    ) -> Result<(Option<Tenure>, Tariff), ApiError> {
        let count = request.cards();
        let at = |price: Option<Usdc>, how: &str| {
            let unsold = || ApiError::conflict("not_sold", format!("this offer is not sold {how}"));
            Ok(Tariff { price_per_hour: price.ok_or_else(unsold)?, count, min_charge })
        };
        match (request.bid, request.reserve) {
            (None, None) => Ok((None, at(rates.price, "on demand")?)),
            (Some(bid), None) => {
                let floor = at(rates.spot, "as spot")?;
                if bid < floor.price_per_hour {
                    let message = format!("the least bid is {}", floor.price_per_hour);
                    return Err(ApiError::conflict("low_bid", message));
                }
                Ok((Some(Tenure::Spot), Tariff { price_per_hour: bid, ..floor }))
            }
            (None, Some(window)) => {
                if !(1..=Limits::MAX_SECONDS).contains(&window.seconds) {
                    return Err(bad("a reservation lasts from 1 second to 30 days"));
                }
                let (term, percent) =
                    (at(rates.reserved, "by reservation")?, self.stock.borrow().booking_percent());
                Ok((Some(Tenure::Reserved(window)), window.tariff(term, percent)))
            }
            (Some(_), Some(_)) => Err(bad("a lease has a `bid` or a `reserve`, and not both")),
        }
    }

    fn check_window(&self, window: Window, now: u64) -> Result<(), ApiError> {
        let starts = now.saturating_sub(MAX_CLOCK_SKEW_S)..=now + Window::HORIZON_S;
        if !starts.contains(&window.start) || window.end() <= now {
            return Err(bad("a reservation starts between now and 30 days from now"));
        }
        if self.host.available_until.is_some_and(|until| until < window.end()) {
            return Err(ApiError::conflict("sold_out", "this host leaves before that time ends"));
        }
        Ok(())
    }

    /// Checks that an order could start now. That holds nothing.
    pub(crate) fn check_room(
        &self,
        order: &mut Order,
        payer: Option<Address>,
    ) -> Result<(), ApiError> {
        order.customer.payer = payer;
        if let Some(why) = self.stock.borrow().objection() {
            let message = format!("this host is not selling now: {why}");
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "paused", message));
        }
        let now = self.world.now();
        if let Some(Tenure::Reserved(window)) = order.tenure {
            self.check_window(window, now)?;
        }
        let longest = self.quotas().longest_s(&order.customer);
        if let (None, Some((longest_s, _))) = (order.request.job.limits.seconds, longest) {
            order.limits.seconds = order.limits.seconds.min(longest_s);
        }
        let (counted, seconds) = order.to_count(now);
        self.quotas().check(&counted, seconds, now)?;
        if !self.stock.borrow().has_room(order.lot(), order.claim(now), now) {
            return Err(sold_out(order));
        }
        let (asked_mib, limit_mib) = (order.request.job.limits.disk_mib, order.limits.disk_mib);
        let needed_mib = if self.runs(Job::KUBERNETES) {
            asked_mib.unwrap_or(limit_mib.min(CLUSTER_DISK_MIB))
        } else {
            limit_mib
        };
        if !self.world.has_disk(needed_mib) {
            return Err(ApiError::conflict(
                "no_disk",
                "this host has too little free disk for the job",
            ));
        }
        Ok(())
    }

    /// Takes the hardware for an order, and starts a task that waits for its first payment. If the
    /// channel has a task already, that is the lease.
    pub(super) fn admit(
        self: &Arc<Self>,
        order: Order,
        channel: Channel,
        opened_by: B256,
    ) -> Result<Lease<S::Job>, ApiError> {
        let (id, mut live) = (channel.lease(), self.live());
        if let Some(lease) = live.get(&id) {
            return Ok(lease.clone());
        }
        let is_booking = |tenure| matches!(tenure, Some(Tenure::Reserved(_)));
        let unstarted = || {
            let all = live.values().filter(|lease| lease.state() < LeaseState::Running);
            all.filter(|lease| is_booking(lease.terms.addition()) == is_booking(order.tenure))
        };
        if unstarted().count()
            >= if is_booking(order.tenure) { MAX_BOOKINGS } else { MAX_UNSTARTED }
            || unstarted().filter(|l| l.channel.payer() == channel.payer()).count()
                >= MAX_UNSTARTED_PER_PAYER
            || live.len() >= MAX_LIVE
        {
            let message = "too many leases are waiting to start or to settle on this host";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", message));
        }

        // Checked and counted under one lock, so that requests at once cannot pass a quota together.
        let (mut taken, now, mut quotas) = (None, self.world.now(), self.quotas());
        let (counted, seconds) = order.to_count(now);
        quotas.check(&counted, seconds, now)?;
        self.stock.send_if_modified(|stock| {
            taken = stock.take(id, order.lot(), order.claim(now), now);
            taken.is_some()
        });
        let Grant { places, waits, .. } = taken.ok_or_else(|| sold_out(&order))?;
        let started = self.terms(&order, &channel, &places, now).and_then(|terms| {
            let Order { mut request, offer, limits, member_since_ms, .. } = order;
            // Whoever pre-empts a spot lease is waiting for it.
            request
                .job
                .grace_seconds
                .take_if(|grace| request.bid.is_some() && *grace > Job::DEFAULT_GRACE_S);
            let mut life =
                if waits { Life::waiting(request.hold) } else { Life::new(request.hold) };
            life.grace_s = request.job.grace_s();
            life.pulls_free = request.job.image.as_ref().is_some_and(|it| self.policy.trusts(it));
            let hardware = Hardware {
                devices: places.iter().map(|place| place.device(offer.slice.is_some())).collect(),
                per_node: Some(request.count as usize),
                vram_mib: offer.vram_mib,
                cpu_millis: offer.cpu_millis.saturating_mul(request.count),
                slice: places.first().cloned().zip(offer.slice),
                instance: None,
                provider: Some(self.identity.key()),
            };
            let (ended_at, usage, last_day, receipt) = Default::default();
            let record = Record {
                life,
                places,
                opened_by,
                ended_at,
                usage,
                last_day,
                member_since_ms,
                terms,
                receipt,
            };
            let entry = LedgerEntry { opened_at: self.world.now(), channel, record, settled: None };
            self.start(entry, Some(Spec::new(request.job, limits, hardware)))
        });
        let lease = started.inspect_err(|_| self.release(id)).map_err(ApiError::internal)?;
        quotas.note(id, counted, now);
        live.insert(id, lease.clone());
        Ok(lease)
    }

    fn terms(
        &self,
        order: &Order,
        channel: &Channel,
        places: &[Place],
        issued_at: u64,
    ) -> anyhow::Result<Document> {
        let offer = &order.offer;
        let scheme = if self.world.has_chain() { channel.scheme().name() } else { Terms::SHOWBACK };
        let terms = Terms {
            lease: channel.lease(),
            issued_at,
            offer: offer.id,
            gpu: offer.gpu.clone(),
            slice: offer.slice.clone(),
            devices: places.iter().map(|place| place.device(offer.slice.is_some())).collect(),
            evidence: offer.evidence,
            count: order.request.cards(),
            price_per_hour: order.tariff.price_per_hour,
            min_charge: order.tariff.min_charge,
            pay_to: self.host.pay_to,
            scheme: Label::lossy(scheme),
            channel: channel.id(),
            request_sha256: order.request_sha256,
            limits: order.limits,
            startup_allowance_s: Terms::STARTUP_ALLOWANCE_S,
            keep_files_s: KEEP_FILES_S,
        };
        let more =
            Additions::default().and(order.tenure.as_ref()).and(order.customer.tenant.as_ref());
        // A cluster's files are kept on the daemon's disk, and not on its nodes'.
        let of_card = match self.runs(Job::KUBERNETES) {
            true => self.world.sold_disk_mib() / self.stock.borrow().card_count().max(1),
            false => offer.disk_mib,
        };
        let more = more.and(Some(&disk::retention(of_card.saturating_mul(terms.count.into()))));
        Ok(Signed::sign_with(&terms, more, &self.network, &self.identity)?.document())
    }
}

fn sold_out(order: &Order) -> ApiError {
    let slices = order.offer.slice.as_ref().map(|slice| format!("{slice} slices"));
    let has_priority = order.customer.tenant.as_ref().is_some_and(|it| it.priority.is_some());
    let when = match order.tenure {
        Some(Tenure::Reserved(_)) => " for some of that time",
        _ if has_priority => ", and none gives way to your priority",
        None => "",
        Some(Tenure::Spot) => " at this bid",
    };
    if order.request.nodes > 1 {
        let message = format!("this cluster has no {} such hosts free{when}", order.request.nodes);
        return ApiError::conflict("sold_out", message);
    }
    let what = slices.unwrap_or("cards".to_owned());
    ApiError::conflict("sold_out", format!("other leases have taken this host's {what}{when}"))
}
