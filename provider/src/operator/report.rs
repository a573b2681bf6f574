//! What a running daemon tells its operator.

use gpumart_protocol::{
    Address, Image, Label, LeaseId, PeerKey, Tenant, Tenure, Usdc, api::LeaseState,
};
use serde::{Deserialize, Serialize};

use super::{alerts::Problem, overview::Overview, settings::Settings};
use crate::{
    allocator::{Allocator, Claim},
    card::Card,
    lease::{Lease, Leases},
    prices::PriceRow,
    system_env::SystemEnv,
    worker_job::WorkerJob,
};

/// A daemon's answer to any instruction.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// Whether it has stopped selling.
    pub draining: bool,
    /// The leases that are not settled.
    pub leases: Vec<OpenLease>,
    /// The host's cards.
    pub cards: Vec<CardState>,
    /// The settings in force.
    #[serde(default)]
    pub settings: Settings,
    /// The prices of what it sells.
    #[serde(default)]
    pub prices: Vec<PriceRow>,
    /// Present only in answer to [`ControlCommand::Status`](super::ControlCommand::Status).
    #[serde(flatten)]
    pub standing: Option<MarketStatus>,
    /// Present only for the host's page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) overview: Option<Overview>,
}

/// How a provider is doing in the market.
#[derive(Debug, Serialize, Deserialize)]
pub struct MarketStatus {
    /// The provider's peer id.
    pub peer_id: PeerKey,
    /// The id of its network.
    pub network: Label,
    /// Why it is not selling.
    pub paused: Option<String>,
    /// How it is reached, in words.
    pub reach: String,
    /// The charges of the leases that were settled on this UTC day.
    pub earned_today: Usdc,
    /// The charges of all settled leases.
    pub earned: Usdc,
    /// What needs the operator's attention.
    #[serde(default)]
    pub problems: Vec<Problem>,
}

/// A card, as its provider's operator sees it.
#[derive(Debug, Serialize, Deserialize)]
pub struct CardState {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    /// Its UUID, or in a cluster a name such as `node-7/gpu/0`.
    pub uuid: Label,
    /// Its model.
    pub gpu: Label,
    /// Whether it is in MIG mode.
    pub mig: bool,
    /// How many leases are on it.
    pub leases: usize,
    /// Why all or some of it is not for sale.
    pub held_back: Option<String>,
    /// Whether a fault has delisted it.
    pub delisted: bool,
    /// Whether the owner's idle job is on it.
    #[serde(default)]
    pub idle_job: bool,
    /// What it draws now, if its driver says.
    pub power_watts: Option<u32>,
}

impl CardState {
    pub(super) fn all(allocator: &Allocator, watts: impl Fn(&Label) -> Option<u32>) -> Vec<Self> {
        let state = |(card, held_back): (&Card, _)| Self {
            index: card.index,
            uuid: card.uuid.clone(),
            gpu: card.model.clone(),
            mig: card.has_mig(),
            leases: allocator.grants.leases_on(&card.uuid),
            held_back,
            delisted: allocator.health.fault_on(&card.uuid).is_some(),
            idle_job: allocator.health.idle_jobs.contains(&card.uuid),
            power_watts: watts(&card.uuid),
        };
        allocator.conditions().into_iter().map(state).collect()
    }
}

/// A lease, as its provider's operator sees it.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenLease {
    /// Its id.
    pub lease: LeaseId,
    /// Its current state.
    pub state: LeaseState,
    /// The wallet that pays for it.
    pub payer: Address,
    /// The member who holds it, on a private network.
    pub member: Option<Label>,
    /// Its cards or its slice.
    pub devices: Vec<Label>,
    /// Its size, if it is a volume.
    pub volume_mib: Option<u64>,
    /// Its job's container image, if it has one.
    pub image: Option<Image>,
    /// The time metered so far.
    pub seconds: u64,
    /// `on-demand`, `spot` or `reserved`.
    #[serde(default, rename = "type")]
    pub lease_type: String,
    /// What all of it costs for an hour.
    #[serde(default)]
    pub price_per_hour: Usdc,
    /// What it has cost so far.
    #[serde(default)]
    pub charged: Usdc,
    /// When it begins, if it is a reservation that has not yet.
    pub starts_at: Option<u64>,
    /// About when its time limit or the operator's deadline ends it. It may end sooner.
    pub ends_by: Option<u64>,
}

impl OpenLease {
    pub(super) fn of(lease: &Lease<WorkerJob>, leases: &Leases<SystemEnv>, now: u64) -> Self {
        let (terms, status) = (&lease.terms, lease.status.borrow().clone());
        let folder = &lease.job.folder;
        let limit_s = folder.raised_limit_s().unwrap_or(terms.limits.seconds);
        let (starts_at, own_end) = match Claim::of(terms, limit_s) {
            Claim::Reserved { from, until } => (Some(from).filter(|it| *it > now), until),
            _ => (None, now + limit_s.saturating_sub(status.seconds)),
        };
        let deadline = leases.allocator.borrow().deadline(terms.lease).map(|it| it.0);
        let ends = deadline.into_iter().chain((!lease.is_volume).then_some(own_end));
        Self {
            lease: terms.lease,
            state: status.state,
            payer: lease.channel.payer(),
            member: terms.addition().map(|tenant: Tenant| tenant.member),
            devices: terms.devices.clone(),
            volume_mib: lease.is_volume.then_some(terms.limits.disk_mib),
            image: folder.spec().ok().and_then(|spec| spec.job.image),
            seconds: status.seconds,
            lease_type: Tenure::name(terms.addition()).to_owned(),
            price_per_hour: terms.tariff().hourly(),
            charged: terms.tariff().charge(status.seconds),
            starts_at,
            ends_by: ends.min().filter(|_| status.state != LeaseState::Ended),
        }
    }
}
