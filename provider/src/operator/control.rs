//! The commands that an operator sends to a running daemon, over a socket in its folder.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    http::header,
    routing::post,
};
use gpumart_net::socket;
use gpumart_net::{
    Home, Members, clock,
    http::{self, ApiError},
    server,
};
use gpumart_protocol::{
    Address, EndReason, Image, Label, LeaseId, PeerKey, Tenant, Usdc, api::LeaseState,
};
use gpumart_runtime::job::Outcome;
use gpumart_seller::quota::DAY_S;
use serde::{Deserialize, Serialize};

use super::monitor::Monitor;
use crate::{
    card::Card,
    lease::{Command, Event, Lease, LeaseRecord, Leases},
    system_env::SystemEnv,
};

const SOCKET: &str = "control.sock";
/// A marker file, so that a host that is being drained does not sell again after a crash.
const DRAINING: &str = "draining";
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// An operator's command.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlCommand {
    /// Asks for a report, and changes nothing.
    Report,
    /// Asks for a report that includes the provider's [`MarketStatus`].
    Status,
    /// Stops selling, or with `false` sells again.
    Drain(bool),
    /// Sells a delisted card again, by its index or its UUID.
    Relist(String),
    /// Ends a lease.
    Evict {
        /// The lease to end.
        lease: LeaseId,
        /// The reason to put in its receipt.
        reason: String,
    },
}

/// A daemon's answer to any instruction.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// Whether it has stopped selling.
    pub draining: bool,
    /// The leases that are not settled.
    pub leases: Vec<OpenLease>,
    /// The host's cards.
    pub cards: Vec<CardState>,
    /// Present only in answer to [`ControlCommand::Status`].
    #[serde(flatten)]
    pub standing: Option<MarketStatus>,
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
}

impl ControlCommand {
    /// Sends the instruction to the provider that runs in `home`.
    pub async fn send(&self, home: &Home) -> anyhow::Result<Report> {
        let connection = socket::connect(&home.path().join("provider").join(SOCKET)).await;
        let connection = connection
            .with_context(|| format!("no provider is running in {}", home.path().display()))?;
        let request = Request::post("/").header(header::CONTENT_TYPE, "application/json");
        let request = request.body(Body::from(serde_json::to_vec(self)?))?;
        http::read_json(http::exchange(connection, request).await?, MAX_ANSWER_BYTES).await
    }
}

#[derive(Clone)]
pub(crate) struct Control {
    pub(crate) leases: Arc<Leases<SystemEnv>>,
    pub(crate) folder: PathBuf,
    pub(crate) members: Option<Arc<Members>>,
    pub(crate) monitor: Monitor,
}

impl Control {
    /// Restores any drain. Returns the task that serves instructions, and that ends leases when the
    /// host leaves the market or their members are revoked.
    pub(crate) fn start(self) -> anyhow::Result<impl Future<Output = ()>> {
        let listener = socket::listen(&self.folder.join(SOCKET))?;
        if self.update_selling() {
            tracing::warn!("this host is drained: `gpumart provide resume` sells again");
        }
        let router = Router::new().route("/", post(execute)).with_state(self.clone());
        Ok(async move {
            let serve = server::serve_socket(listener, router);
            _ = tokio::join!(serve, self.leave_on_time(), self.evict_revoked());
        })
    }

    /// Closes or opens sales, and returns whether the host is being drained.
    fn update_selling(&self) -> bool {
        let draining = self.folder.join(DRAINING).exists();
        let closed = match self.leases.seller.host.available_until {
            Some(until) if clock::now() >= until => Some("it has left the market"),
            _ => draining.then_some("it is being drained"),
        };
        self.leases.allocator.send_if_modified(|allocator| {
            std::mem::replace(&mut allocator.selling.closed, closed) != closed
        });
        draining
    }

    async fn leave_on_time(&self) {
        let Some(until) = self.leases.seller.host.available_until else { return };
        // Poll the wall clock, since one long sleep would not follow its changes.
        while clock::now() < until {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        self.update_selling();
        tracing::info!("the time of --until has come: selling stops, and open leases end");
        let open: Vec<LeaseId> = self.leases.live.lock().keys().copied().collect();
        let reason = "the host has left the market, at the time that its offer gave";
        for lease in open {
            self.evict(lease, reason).await;
        }
    }

    async fn evict_revoked(&self) {
        while let Some(members) = &self.members {
            let is_revoked = |lease: &&Lease<_>| {
                let member = lease.terms.addition::<Tenant>().zip(lease.member_since_ms);
                member.is_some_and(|(it, since_ms)| members.is_revoked(&it.member, since_ms))
            };
            let revoked = Vec::from_iter(
                self.leases.live.lock().values().filter(is_revoked).map(|it| it.terms.lease),
            );
            for lease in revoked {
                self.evict(lease, "its member is revoked").await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn standing(&self) -> Result<MarketStatus, ApiError> {
        let ledger = &self.leases.env.ledger;
        let entries = ledger.list::<LeaseRecord>(0).await.map_err(ApiError::internal)?;
        let settled = || entries.iter().filter_map(|it| it.settled);
        let earned = |since| settled().filter(|it| it.at >= since).map(|it| it.money.charged).sum();
        Ok(MarketStatus {
            peer_id: self.leases.seller.identity.key(),
            network: self.leases.seller.network.clone(),
            paused: self.monitor.pause_reason().map(str::to_owned),
            reach: self.monitor.visibility.peer.reach().borrow().to_string(),
            earned_today: earned(clock::now() / DAY_S * DAY_S),
            earned: earned(0),
        })
    }

    fn cards(&self) -> Vec<CardState> {
        let allocator = self.leases.allocator.borrow();
        let state = |(card, held_back): (&Card, _)| CardState {
            index: card.index,
            uuid: card.uuid.clone(),
            gpu: card.model.clone(),
            mig: !card.profiles.is_empty(),
            leases: allocator.grants.leases_on(&card.uuid),
            held_back,
            delisted: allocator.health.fault_on(&card.uuid).is_some(),
        };
        allocator.conditions().into_iter().map(state).collect()
    }

    /// Ends a lease, and returns whether it was open.
    async fn evict(&self, id: LeaseId, reason: &str) -> bool {
        let Some(lease) = self.leases.live.lock().get(&id).cloned() else { return false };
        let end = Event::End(Outcome::because(EndReason::Evicted, reason));
        lease.commands.send(Command::Apply(end)).await.is_ok()
    }
}

async fn execute(
    State(control): State<Control>,
    Json(instruction): Json<ControlCommand>,
) -> Result<Json<Report>, ApiError> {
    let (marker, devices) = (control.folder.join(DRAINING), &control.leases.env.devices);
    let mut standing = None;
    match instruction {
        ControlCommand::Status => standing = Some(control.standing().await?),
        ControlCommand::Drain(true) => fs::write(marker, "").map_err(ApiError::internal)?,
        ControlCommand::Drain(false) if marker.exists() => {
            fs::remove_file(marker).map_err(ApiError::internal)?;
        }
        ControlCommand::Evict { lease, reason } if !control.evict(lease, &reason).await => {
            let message = format!("lease {lease} is not open on this host");
            return Err(ApiError::not_found(message));
        }
        ControlCommand::Relist(name) if !devices.relist(&name).map_err(ApiError::internal)? => {
            let message = format!("no delisted card has the index or UUID `{name}`");
            return Err(ApiError::not_found(message));
        }
        _ => {}
    }
    let leases = control.leases.unsettled().into_iter().map(|lease| OpenLease {
        lease: lease.terms.lease,
        state: lease.state(),
        payer: lease.channel.payer(),
        member: lease.terms.addition().map(|tenant: Tenant| tenant.member),
        devices: lease.terms.devices.clone(),
        volume_mib: lease.is_volume.then_some(lease.terms.limits.disk_mib),
        image: lease.job.folder.spec().ok().and_then(|spec| spec.job.image),
        seconds: lease.status.borrow().seconds,
    });
    let (draining, cards) = (control.update_selling(), control.cards());
    Ok(Json(Report { draining, leases: leases.collect(), cards, standing }))
}
