//! Checks a request for a lease, allocates its hardware, and signs its terms.

use std::sync::Arc;

use axum::http::StatusCode;
use gpumart_net::http::ApiError;
use gpumart_payments::{Channel, LedgerEntry, PaymentMethod};
use gpumart_protocol::{
    Additions, Address, B256, Document, Job, Label, Limits, Membership, Offer, Signed, Tariff,
    Tenant, Tenure, Terms, Usdc, Wasm,
    api::{CreateLease, LeaseState},
};
use gpumart_runtime::job::{Hardware, Place, Spec};
use gpumart_seller::quota::{Customer, DAY_S, QuotaUse};

use super::{KEEP_FILES_S, Lease, LeaseEnv, LeaseRecord, Leases, seller::bad, state::Lifecycle};
use crate::{
    allocator::{Claim, Grant, Lot},
    disk,
    prices::Rates,
};

/// Leases that hold hardware and have no job running yet, for which the provider has paid gas.
const MAX_UNSTARTED: usize = 64;
const MAX_UNSTARTED_PER_PAYER: usize = 32;
/// Reservations that wait for their start. They pay a booking fee, so they have their own limit.
const MAX_BOOKINGS: usize = 256;
/// Ended leases stay live until they are final, which takes long if the chain is down.
pub(super) const MAX_LIVE: usize = 4096;

/// A request for a lease that has been checked against its offer.
pub struct LeaseOrder {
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

impl LeaseOrder {
    fn claim(&self, now: u64) -> Claim {
        let (tenant, price) = (self.customer.tenant.as_ref(), self.tariff.price_per_hour);
        let claim = Claim::new(self.tenure, tenant, price, self.limits.seconds, now);
        claim.with_grace(self.request.job.grace_s())
    }

    fn lot(&self) -> Lot {
        Lot { offer: self.offer.id, count: self.request.count, nodes: self.request.nodes }
    }

    /// Returns what the order would count for under the quotas, and its length in seconds.
    fn to_count(&self, now: u64) -> (QuotaUse, u64) {
        let (customer, gpus) = (self.customer.clone(), self.request.cards());
        let time = self.claim(now).time();
        let seconds = self.request.reserve.map_or(self.limits.seconds, |window| window.seconds);
        // A hold lasts for as long as it is paid, whatever its job's limit.
        let seconds = seconds.max(self.request.seconds);
        (QuotaUse { customer, gpus, time, spent: (now / DAY_S, self.amount) }, seconds)
    }

    /// Assigns the order to a member of a private network.
    pub(crate) fn place_for(&mut self, membership: &Membership, is_by_priority: bool) {
        let Membership { name: member, team, priority, issued_ms, .. } = membership.clone();
        self.customer.tenant =
            Some(Tenant { member, team, priority: is_by_priority.then_some(priority) });
        self.member_since_ms = Some(issued_ms);
    }

    /// Spot and reserved time can be pre-empted or never come, so it must be refundable.
    pub(super) fn check_method(&self, method: PaymentMethod) -> Result<(), ApiError> {
        if self.tenure.is_some() && !method.refunds_unused_time() {
            let why = "a spot or reserved lease is paid by `batch-settlement`, which refunds";
            return Err(bad(why));
        }
        Ok(())
    }
}

impl<E: LeaseEnv> Leases<E> {
    /// Checks a request, before it costs anything. `min_charge` is what its buyer saw announced.
    pub fn order(
        &self,
        request: CreateLease,
        request_sha256: B256,
        min_charge: Option<Usdc>,
    ) -> Result<LeaseOrder, ApiError> {
        if request.min_api_version > CreateLease::API_VERSION {
            return Err(bad("this host runs an older gpumart than the buyer needs"));
        }
        let Some((offer, rates)) = self.allocator.borrow().pools.offer(request.offer) else {
            let message = format!("this host has no offer {}", request.offer);
            return Err(ApiError::new(StatusCode::NOT_FOUND, "no_such_offer", message));
        };
        if request.count == 0 || (offer.slice.is_some() && request.count > 1) {
            return Err(bad("a lease has one slice, or one or more whole cards"));
        }
        if matches!(request.job.wasm, Some(Wasm::Path(_))) && !request.hold {
            return Err(bad("a program can be uploaded only to a lease with `hold`"));
        }
        request.job.validate().map_err(bad)?;
        self.seller.check_nodes(&request, &offer)?;
        if let Some(image) = &request.job.image {
            if !self.seller.runs(Job::CONTAINER) {
                return Err(bad("this host runs no `image`: it offers no containers"));
            }
            if self.allocator.borrow().selling.is_engine_down {
                let message = "this host cannot start containers now";
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "paused", message));
            }
            self.seller.policy.check_container(image)?;
        }
        let mut limits = request.job.grant(&offer, request.count).map_err(bad)?;
        let now = self.env.now();
        let min_charge = self.allocator.borrow().selling.min_charge.for_buyer(min_charge, now);
        let (tenure, tariff) = self.tariff(&request, rates, min_charge)?;
        // A job with no time limit of its own gets the longest that is available.
        let longest_s = match tenure {
            None => {
                let extra_s = request.job.grace_s().saturating_sub(Job::DEFAULT_GRACE_S);
                let gap_s = self.allocator.borrow().longest_job_s(offer.id, request.count, now);
                gap_s.map(|it| it.saturating_sub(extra_s))
            }
            Some(Tenure::Spot) => None,
            Some(Tenure::Reserved(window)) => Some(window.seconds),
        };
        if let (None, Some(longest_s)) = (request.job.limits.seconds, longest_s) {
            limits.seconds = limits.seconds.min(longest_s.max(1));
        }
        let amount = price(&tariff, Usdc::ZERO, &Lifecycle::default(), request.seconds)?;
        Ok(LeaseOrder {
            request,
            amount,
            request_sha256,
            offer,
            limits,
            tariff,
            tenure,
            customer: Customer::default(),
            member_since_ms: None,
        })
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
                let term = at(rates.reserved, "by reservation")?;
                let percent = self.allocator.borrow().pools.booking_percent();
                Ok((Some(Tenure::Reserved(window)), window.tariff(term, percent)))
            }
            (Some(_), Some(_)) => Err(bad("a lease has a `bid` or a `reserve`, and not both")),
        }
    }

    /// Checks that an order could start, without allocating anything.
    pub(crate) fn check_room(
        &self,
        order: &mut LeaseOrder,
        payer: Option<Address>,
    ) -> Result<(), ApiError> {
        order.customer.payer = payer;
        if let Some(why) = self.allocator.borrow().selling.pause_reason() {
            let message = format!("this host is not selling now: {why}");
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "paused", message));
        }
        let now = self.env.now();
        if let Some(Tenure::Reserved(window)) = order.tenure {
            self.seller.check_window(window, self.allocator.borrow().deadlines.until, now)?;
        }
        let longest = self.accounts.quotas.lock().longest_s(&order.customer);
        if let (None, Some((longest_s, _))) = (order.request.job.limits.seconds, longest) {
            order.limits.seconds = order.limits.seconds.min(longest_s);
        }
        let (counted, seconds) = order.to_count(now);
        self.accounts.quotas.lock().check(&counted, seconds, now)?;
        if !self.allocator.borrow().has_room(order.lot(), order.claim(now), now) {
            return Err(sold_out(order));
        }
        if !self.env.has_disk(order.request.job.limits.disk_mib, order.limits.disk_mib) {
            let message = "this host has too little free disk for the job";
            return Err(ApiError::conflict("no_disk", message));
        }
        Ok(())
    }

    /// Allocates the hardware for an order, and starts a task that waits for its first payment. If
    /// the channel already has a task, returns that lease.
    pub(super) fn admit(
        self: &Arc<Self>,
        order: LeaseOrder,
        channel: Channel,
        opened_by: B256,
    ) -> Result<Lease<E::Job>, ApiError> {
        let (id, mut live) = (channel.lease(), self.live.lock());
        if let Some(lease) = live.get(&id) {
            return Ok(lease.clone());
        }
        let is_booking = |tenure| matches!(tenure, Some(Tenure::Reserved(_)));
        let unstarted = || {
            let all = live.values().filter(|lease| lease.state() < LeaseState::Running);
            all.filter(|lease| is_booking(lease.terms.addition()) == is_booking(order.tenure))
        };
        let most = if is_booking(order.tenure) { MAX_BOOKINGS } else { MAX_UNSTARTED };
        let of_payer = unstarted().filter(|it| it.channel.payer() == channel.payer()).count();
        if unstarted().count() >= most
            || of_payer >= MAX_UNSTARTED_PER_PAYER
            || live.len() >= MAX_LIVE
        {
            let message = "too many leases are waiting to start or to settle on this host";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", message));
        }

        // Check and count under one lock, so that concurrent requests cannot exceed a quota.
        let (mut taken, now, mut quotas) = (None, self.env.now(), self.accounts.quotas.lock());
        let (counted, seconds) = order.to_count(now);
        quotas.check(&counted, seconds, now)?;
        self.allocator.send_if_modified(|allocator| {
            taken = allocator.take(id, order.lot(), order.claim(now), now);
            taken.is_some()
        });
        let Grant { places, waits, .. } = taken.ok_or_else(|| sold_out(&order))?;
        let started = self.terms(&order, &channel, &places, now).and_then(|terms| {
            let LeaseOrder { mut request, offer, limits, member_since_ms, .. } = order;
            // A spot job gets no long grace period, since whoever pre-empts it has to wait.
            let is_spot = request.bid.is_some();
            request.job.grace_seconds.take_if(|grace| is_spot && *grace > Job::DEFAULT_GRACE_S);
            let mut state =
                if waits { Lifecycle::waiting(request.hold) } else { Lifecycle::new(request.hold) };
            state.grace_s = request.job.grace_s();
            state.pulls_free =
                request.job.image.as_ref().is_some_and(|it| self.seller.policy.trusts(it));
            let hardware = Hardware {
                devices: places.iter().map(|place| place.device(offer.slice.is_some())).collect(),
                per_node: Some(request.count as usize),
                vram_mib: offer.vram_mib,
                cpu_millis: offer.cpu_millis.saturating_mul(request.count),
                slice: places.first().cloned().zip(offer.slice),
                instance: None,
                files: Vec::new(),
                provider: Some(self.seller.identity.key()),
            };
            let record = LeaseRecord {
                places,
                member_since_ms,
                ..LeaseRecord::new(state, opened_by, terms)
            };
            let entry = LedgerEntry { opened_at: self.env.now(), channel, record, settled: None };
            self.start(entry, Some(Spec::new(request.job, limits, hardware)))
        });
        let lease = started.inspect_err(|_| self.release(id, None)).map_err(ApiError::internal)?;
        quotas.note(id, counted, now);
        live.insert(id, lease.clone());
        Ok(lease)
    }

    fn terms(
        &self,
        order: &LeaseOrder,
        channel: &Channel,
        places: &[Place],
        issued_at: u64,
    ) -> anyhow::Result<Document> {
        let offer = &order.offer;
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
            pay_to: self.seller.host.pay_to,
            scheme: Label::lossy(self.env.method(channel).name()),
            channel: channel.id(),
            request_sha256: order.request_sha256,
            limits: order.limits,
            startup_allowance_s: Terms::STARTUP_ALLOWANCE_S,
            keep_files_s: KEEP_FILES_S,
        };
        let cards = self.allocator.borrow().pools.card_count();
        let of_card = self.env.disk_per_card_mib(offer.disk_mib, cards);
        let retention = disk::retention(of_card.saturating_mul(terms.count.into()));
        let more = Additions::default().and(order.tenure.as_ref());
        let more = more.and(order.customer.tenant.as_ref()).and(Some(&retention));
        Ok(Signed::sign_with(&terms, more, &self.seller.network, &self.seller.identity)?.document())
    }
}

/// What `seconds` more cost on a lease that has `signed` for its paid time.
pub(super) fn price(
    tariff: &Tariff,
    signed: Usdc,
    state: &Lifecycle,
    seconds: u64,
) -> Result<Usdc, ApiError> {
    let (total, most_s) =
        (state.paid_seconds().saturating_add(seconds), state.most_seconds(tariff));
    if seconds == 0 || total > most_s {
        return Err(bad(format!("a lease is paid for 1 to {most_s} seconds")));
    }
    Ok(tariff.payment(signed, total))
}

fn sold_out(order: &LeaseOrder) -> ApiError {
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
