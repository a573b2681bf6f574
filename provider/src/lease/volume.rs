//! Checks a request for a volume, and signs its terms. From then on it is paid like any lease.

use std::sync::Arc;

use axum::http::StatusCode;
use gpumart_net::http::ApiError;
use gpumart_payments::{Channel, LedgerEntry, PaidResponse, VerifiedPayment};
use gpumart_protocol::{
    Additions, B256, Evidence, Job, Label, Limits, Membership, OfferId, Signed, Tariff, Tenant,
    Terms, Usdc,
    api::LeaseState,
    volume::{CreateVolume, HARDWARE, KEEP_LAPSED_S},
};
use gpumart_runtime::job::{Hardware, Spec};

use super::{
    Lease, LeaseEnv, LeaseRecord, Leases, PayError,
    admission::{MAX_LIVE, price},
    seller::bad,
    state::Lifecycle,
};

/// Each volume's channel is watched on the chain.
const MAX_VOLUMES: usize = 256;
const MAX_VOLUMES_PER_PAYER: usize = 32;
/// What the terms give as the time limit of a volume, which has none.
const CENTURY_S: u64 = 100 * 365 * 24 * 3600;

/// A request for a volume that has been checked.
pub(crate) struct VolumeOrder {
    request: CreateVolume,
    /// The first payment.
    pub(crate) amount: Usdc,
    request_sha256: B256,
    tariff: Tariff,
    pub(crate) member: Option<Membership>,
}

fn new_state() -> Lifecycle {
    let mut state = Lifecycle::new(false);
    state.is_volume = true;
    state
}

/// The size of each volume that has not ended.
fn sizes<'a, J: 'a>(leases: impl Iterator<Item = &'a Lease<J>>) -> Vec<u64> {
    let open = leases.filter(|it| it.is_volume && it.state() != LeaseState::Ended);
    open.map(|it| it.terms.limits.disk_mib).collect()
}

fn no_room() -> ApiError {
    ApiError::conflict("no_disk", "this host has no room for a volume of that size")
}

impl<E: LeaseEnv> Leases<E> {
    /// How much more the operator lets volumes take.
    pub(crate) fn unsold_storage_mib(&self) -> u64 {
        self.seller.storage_mib.saturating_sub(sizes(self.live.lock().values()).iter().sum())
    }

    pub(crate) fn order_volume(
        &self,
        request: CreateVolume,
        request_sha256: B256,
        min_charge: Option<Usdc>,
    ) -> Result<VolumeOrder, ApiError> {
        let allocator = self.allocator.borrow();
        let storage = allocator
            .storage()
            .ok_or_else(|| ApiError::conflict("not_sold", "this host sells no volumes"))?;
        if request.size_mib == 0 {
            return Err(bad("a volume has 1 MiB or more"));
        }
        let tariff = storage.tariff(
            request.size_mib,
            allocator.selling.min_charge.for_buyer(min_charge, self.env.now()),
        );
        let amount = price(&tariff, Usdc::ZERO, &new_state(), request.seconds)?;
        Ok(VolumeOrder { request, amount, request_sha256, tariff, member: None })
    }

    pub(crate) async fn check_volume_room(&self, order: &VolumeOrder) -> Result<(), ApiError> {
        if let Some(why) = self.allocator.borrow().selling.pause_reason() {
            let message = format!("this host is not selling now: {why}");
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "paused", message));
        }
        let size_mib = order.request.size_mib;
        let fits = size_mib <= self.unsold_storage_mib() && self.env.has_spare_disk(size_mib).await;
        fits.then_some(()).ok_or_else(no_room)
    }

    /// Opens a volume with its first payment, as [`Self::open`] does a lease.
    pub(crate) async fn open_volume(
        self: &Arc<Self>,
        order: VolumeOrder,
        payment: VerifiedPayment,
        request: B256,
    ) -> Result<PaidResponse, PayError> {
        let channel = payment.channel.clone();
        if self.find(channel.lease()).await?.is_none() {
            if !self.env.method(&channel).refunds_unused_time() {
                return Err(bad("a volume is paid by `batch-settlement`, which refunds").into());
            }
            self.check_volume_room(&order).await?;
        }
        let first = (order.amount, order.request.seconds);
        self.open_with(payment, request, first, || self.admit_volume(order, channel, request)).await
    }

    fn admit_volume(
        self: &Arc<Self>,
        order: VolumeOrder,
        channel: Channel,
        opened_by: B256,
    ) -> Result<Lease<E::Job>, ApiError> {
        let (id, mut live, now) = (channel.lease(), self.live.lock(), self.env.now());
        if let Some(lease) = live.get(&id) {
            return Ok(lease.clone());
        }
        let (all, size_mib) = (sizes(live.values()), order.request.size_mib);
        let of_payer = sizes(live.values().filter(|it| it.channel.payer() == channel.payer()));
        if all.len() >= MAX_VOLUMES
            || of_payer.len() >= MAX_VOLUMES_PER_PAYER
            || live.len() >= MAX_LIVE
        {
            let message = format!(
                "a host has {MAX_VOLUMES} volumes at most, and {MAX_VOLUMES_PER_PAYER} of one buyer"
            );
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", message));
        } else if all.iter().sum::<u64>().saturating_add(size_mib) > self.seller.storage_mib {
            return Err(no_room());
        }
        let limits =
            Limits { seconds: CENTURY_S, memory_mib: 0, disk_mib: size_mib, output_mib: 0 };
        let terms = Terms {
            lease: id,
            issued_at: now,
            offer: OfferId::derive(self.seller.identity.key(), "", HARDWARE),
            gpu: Label::lossy(HARDWARE),
            slice: None,
            devices: Vec::new(),
            evidence: Evidence::Reported,
            count: 1,
            price_per_hour: order.tariff.price_per_hour,
            min_charge: order.tariff.min_charge,
            pay_to: self.seller.host.pay_to,
            scheme: Label::lossy(self.env.method(&channel).name()),
            channel: channel.id(),
            request_sha256: order.request_sha256,
            limits,
            startup_allowance_s: 0,
            keep_files_s: KEEP_LAPSED_S,
        };
        let member_since_ms = order.member.as_ref().map(|it| it.issued_ms);
        let tenant =
            order.member.map(|it| Tenant { member: it.name, team: it.team, priority: None });
        let more = Additions::default().and(tenant.as_ref());
        let terms = Signed::sign_with(&terms, more, &self.seller.network, &self.seller.identity);
        let terms = terms.map_err(ApiError::internal)?.document();
        let record =
            LeaseRecord { member_since_ms, ..LeaseRecord::new(new_state(), opened_by, terms) };
        let mut spec = Spec::new(Job::default(), limits, Hardware::default());
        spec.is_volume = true;
        let lease =
            self.start(LedgerEntry { opened_at: now, channel, record, settled: None }, Some(spec));
        Ok(live.entry(id).or_insert(lease.map_err(ApiError::internal)?).clone())
    }
}
