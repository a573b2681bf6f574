//! The commands that an operator sends to a running daemon, over a socket in its folder.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    http::header,
    routing::post,
};
use gpumart_net::{
    Home, Members, clock,
    http::{self, ApiError},
    server, socket,
};
use gpumart_protocol::{EndReason, LeaseId, Tenant};
use gpumart_runtime::job::Outcome;
use gpumart_seller::{GasPolicy, quota::DAY_S};
use serde::{Deserialize, Serialize};

use super::{
    CardState, MarketStatus, OpenLease, Report, energy::EnergyMeter, monitor::Monitor,
    settings::Change, steering::Steering,
};
use crate::{
    lease::{Command, Event, Lease, LeaseRecord, Leases},
    system_env::SystemEnv,
};

const SOCKET: &str = "control.sock";
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// The wall clock is polled, since one long sleep would not follow its changes.
const CHECK_EVERY: Duration = Duration::from_millis(250);

/// An operator's command.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlCommand {
    /// Asks for a report, and changes nothing.
    Report,
    /// Asks for a report that includes the provider's [`MarketStatus`].
    Status,
    /// Asks for all that the host's page shows.
    Overview,
    /// Stops selling, or with `false` sells again.
    Drain(bool),
    /// Stops selling, and ends the leases that are still open at this time.
    DrainBy(u64),
    /// Changes settings: all of these, or none.
    Set(Vec<Change>),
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
    pub(crate) steering: Arc<Steering>,
    pub(crate) members: Option<Arc<Members>>,
    pub(crate) monitor: Monitor,
    pub(crate) energy: Arc<EnergyMeter>,
    pub(crate) gas: GasPolicy,
}

impl Control {
    /// Returns the task that serves instructions, and that ends leases when their deadlines come or
    /// their members are revoked.
    pub(crate) fn start(self, folder: &Path) -> anyhow::Result<impl Future<Output = ()> + use<>> {
        let listener = socket::listen(&folder.join(SOCKET))?;
        let router = Router::new().route("/", post(execute)).with_state(self.clone());
        Ok(async move {
            let serve = server::serve_socket(listener, router);
            _ = tokio::join!(serve, self.keep_deadlines(), self.evict_revoked());
        })
    }

    async fn keep_deadlines(&self) {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if self.leases.allocator.borrow().deadlines.is_empty() {
                continue;
            }
            self.steering.update_selling();
            for lease in self.leases.unsettled() {
                let deadline = self.leases.allocator.borrow().deadline(lease.terms.lease);
                if let Some((_, why)) = deadline.filter(|it| it.0 <= clock::now()) {
                    // A lease that is busy gets it at the next check, and holds up no other.
                    let _ = lease.commands.try_send(eviction(why));
                }
            }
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

    async fn standing(&self) -> anyhow::Result<MarketStatus> {
        let entries = self.leases.env.ledger.list::<LeaseRecord>(0).await?;
        let settled = || entries.iter().filter_map(|it| it.settled);
        let earned = |since| settled().filter(|it| it.at >= since).map(|it| it.money.charged).sum();
        Ok(MarketStatus {
            peer_id: self.leases.seller.identity.key(),
            network: self.leases.seller.network.clone(),
            paused: self.monitor.pause_reason().map(str::to_owned),
            reach: self.monitor.visibility.peer.reach().borrow().to_string(),
            earned_today: earned(clock::now() / DAY_S * DAY_S),
            earned: earned(0),
            problems: self.monitor.problems(),
        })
    }

    /// Ends a lease, and returns whether it was open.
    async fn evict(&self, id: LeaseId, reason: &str) -> bool {
        let Some(lease) = self.leases.live.lock().get(&id).cloned() else { return false };
        lease.commands.send(eviction(reason)).await.is_ok()
    }

    async fn execute(&self, instruction: ControlCommand) -> anyhow::Result<Report> {
        let (steering, mut standing, mut overview) = (&self.steering, None, None);
        match instruction {
            ControlCommand::Report => {}
            ControlCommand::Status => standing = Some(self.standing().await?),
            ControlCommand::Overview => {
                (standing, overview) = (
                    Some(self.standing().await?),
                    Some(self.monitor.overview(&self.energy, self.gas).await?),
                );
            }
            ControlCommand::Drain(true) => steering.drain(None)?,
            ControlCommand::DrainBy(deadline) => steering.drain(Some(deadline))?,
            ControlCommand::Drain(false) => steering.resume()?,
            ControlCommand::Set(all) => steering.set(all, &self.monitor.visibility.peer).await?,
            ControlCommand::Evict { lease, reason } => {
                let was_open = self.evict(lease, &reason).await;
                anyhow::ensure!(was_open, "lease {lease} is not open on this host");
            }
            ControlCommand::Relist(name) => {
                let was_delisted = self.leases.env.devices.relist(&name)?;
                anyhow::ensure!(was_delisted, "no delisted card has the index or UUID `{name}`");
            }
        }
        let describe = |it: &Lease<_>| OpenLease::of(it, &self.leases, clock::now());
        let leases = self.leases.unsettled().iter().map(describe).collect();
        let (draining, settings) = (steering.is_draining(), steering.stored().current);
        let allocator = self.leases.allocator.borrow();
        let cards = CardState::all(&allocator, |card| self.energy.watts(card));
        let prices = allocator.pools.price_rows();
        Ok(Report { draining, leases, cards, settings, prices, standing, overview })
    }
}

fn eviction(reason: &str) -> Command {
    Command::Apply(Event::End(Outcome::because(EndReason::Evicted, reason)))
}

async fn execute(
    State(control): State<Control>,
    Json(instruction): Json<ControlCommand>,
) -> Result<Json<Report>, ApiError> {
    let report = control.execute(instruction).await;
    report.map(Json).map_err(|error| ApiError::bad_request("refused", format!("{error:#}")))
}
