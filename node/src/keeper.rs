//! The keeper: it signs a lease's vouchers while the lease's buyer is away.
//!
//! It has the lease's voucher key, and a token that only reads the status and extends. It pays by
//! the buyer's own plan, and later than the buyer would, so it signs nothing while the buyer pays.

mod lease;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{self, State},
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
    routing::put,
};
use gpumart_net::{
    Peer, clock,
    http::{ApiError, path_part, read_body},
    keeper_api::{KeepLease, Kept},
    payer::{self, PayerEnv},
};
use gpumart_payments::{
    Chain, ChainSpec, Channel, Ledger, LedgerEntry, Secret, Settled, Settlement,
};
use gpumart_protocol::{Address, LeaseId, Terms, Usdc, api::LeaseState};
use tokio::{
    sync::{Mutex, Semaphore},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use self::lease::{KeptLease, KeptRecord, Link, Secrets};
use crate::store::Store;

/// How many leases a node keeps, unless its operator sets another number.
pub const DEFAULT_MAX_KEPT: usize = 1024;
const MAX_PER_PAYER: usize = 256;
/// How many requests may wait at once for a provider and the chain to confirm their leases.
const MAX_CHECKS: usize = 64;
const MAX_ADDRESSES: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// What was signed for an ended lease is remembered, for a buyer that asks after a long absence.
const REMEMBER_S: u64 = Terms::KEEP_UNFETCHED_S;
const MAX_REMEMBERED: u32 = 16_384;
/// A deposit's receipt may come a few blocks before a lagging server shows it.
const DEPOSIT_READS: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Keeper {
    link: Arc<Link>,
    chain: Option<Chain>,
    most: usize,
    checks: Semaphore,
    /// Each lease's payer and task. The lock also orders the changes to a lease's record.
    paying: Mutex<BTreeMap<LeaseId, (Address, AbortOnDropHandle<()>)>>,
}

fn unavailable(code: &str, why: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, code, why)
}

impl Keeper {
    /// Carries on with the leases that it kept before a restart.
    pub(crate) async fn start(
        folder: &Path,
        peer: &Peer,
        store: Arc<Store>,
        spec: ChainSpec,
        chain: Option<Chain>,
        most: usize,
    ) -> anyhow::Result<Arc<Self>> {
        let network = peer.network().without_address_book();
        let ledger = Ledger::open(&folder.join("kept.sqlite"), &network.id)?;
        let link = Arc::new(Link::new(network, store, spec, ledger));
        let checks = Semaphore::new(MAX_CHECKS);
        let keeper = Arc::new(Self { link, chain, most, checks, paying: Mutex::default() });
        let mut paying = keeper.paying.lock().await;
        for entry in keeper.link.ledger.list::<KeptRecord>(u64::MAX).await? {
            paying.insert(entry.channel.lease(), (entry.channel.payer(), keeper.spawn(entry)));
        }
        drop(paying);
        Ok(keeper)
    }

    pub(crate) fn router(self: &Arc<Self>) -> Router {
        Router::new().route("/v1/kept/{id}", put(keep).delete(release)).with_state(self.clone())
    }

    fn spawn(self: &Arc<Self>, mut entry: LedgerEntry<KeptRecord>) -> AbortOnDropHandle<()> {
        let (link, keeper, id) = (self.link.clone(), Arc::downgrade(self), entry.channel.lease());
        AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(lease) = KeptLease::of(&link, &entry)
                && let Err(error) = payer::until_ended(&lease, &mut entry, drop).await
            {
                tracing::warn!(lease = %id, "it is kept no longer: {error:#}");
            }
            // Forgetting a lease aborts its task, so another task does that.
            tokio::spawn(async move {
                if let Some(keeper) = keeper.upgrade()
                    && let Err(error) = keeper.forget(id).await
                {
                    tracing::warn!(lease = %id, "{error}");
                }
            });
        }))
    }

    async fn stored(&self, id: LeaseId) -> Result<Option<LedgerEntry<KeptRecord>>, ApiError> {
        self.link.ledger.sync().await.map_err(ApiError::internal)?;
        self.link.ledger.get(id).await.map_err(ApiError::internal)
    }

    /// Stops paying for a lease, and deletes its secrets.
    async fn forget(&self, id: LeaseId) -> Result<Kept, ApiError> {
        let mut paying = self.paying.lock().await;
        if let Some((_, task)) = paying.remove(&id) {
            task.abort();
            let _ = task.await;
        }
        let unknown = || ApiError::not_found("this node knows no such lease");
        let (mut entry, at) = (self.stored(id).await?.ok_or_else(unknown)?, clock::now());
        if entry.record.secrets.take().is_some() {
            entry.settled = Some(Settled { at, money: Settlement::default(), is_final: true });
            let ledger = &self.link.ledger;
            ledger.write(&entry, None).await.map_err(ApiError::internal)?;
            let _ = ledger.prune(at.saturating_sub(REMEMBER_S), MAX_REMEMBERED).await;
        }
        Ok(Kept { signed: entry.channel.signed() })
    }

    /// A lease takes a place only if its provider serves it, and its deposit is on the chain.
    async fn check(&self, entry: &LedgerEntry<KeptRecord>) -> Result<(), ApiError> {
        let _turn = self.checks.try_acquire().map_err(|_| unavailable("busy", "it is busy"))?;
        let lease = KeptLease::of(&self.link, entry).ok_or_else(ApiError::ended)?;
        // The provider's addresses are a stranger's, so only a paying one has them dialled.
        if !self.is_funded(&entry.channel).await {
            return Err(ApiError::conflict("no_deposit", "it sees no deposit"));
        }
        let status = lease.status(0, LeaseState::Held).await;
        let status = status.map_err(|why| unavailable("unreachable", format!("{why:#}")))?;
        if status.state == LeaseState::Ended { Err(ApiError::ended()) } else { Ok(()) }
    }

    async fn is_funded(&self, channel: &Channel) -> bool {
        let Some(chain) = &self.chain else { return true };
        for _ in 0..DEPOSIT_READS {
            if chain.holdings(channel).await.is_ok_and(|it| it.balance > Usdc::ZERO) {
                return true;
            }
            sleep(RETRY_PAUSE).await;
        }
        false
    }

    fn check_room<T>(
        &self,
        paying: &BTreeMap<LeaseId, (Address, T)>,
        payer: Address,
    ) -> Result<(), ApiError> {
        let of_payer = paying.values().filter(|it| it.0 == payer).count();
        let has_room = paying.len() < self.most && of_payer < MAX_PER_PAYER;
        has_room.then_some(()).ok_or_else(|| unavailable("full", "it keeps no more leases"))
    }
}

fn wrong_key() -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", "that is not the lease's voucher key")
}

async fn keep(
    State(keeper): State<Arc<Keeper>>,
    extract::Path(named): extract::Path<String>,
    body: Body,
) -> Result<Json<Kept>, ApiError> {
    // A parser's own message could quote a secret.
    let wanted: KeepLease = serde_json::from_slice(&read_body(body, MAX_REQUEST_BYTES).await?)
        .map_err(|_| ApiError::bad_request("bad_request", "the body is not a lease to keep"))?;
    let KeepLease { channel, provider, mut addresses, plan, age_s, rank, token, voucher_key } =
        wanted;
    if named != channel.lease().to_string() {
        return Err(ApiError::bad_request("bad_request", "the body is of another lease"));
    }
    let key = Secret::from_hex(&voucher_key).map(|it| it.address());
    key.filter(|key| channel.is_paid_by(&keeper.link.spec, *key)).ok_or_else(wrong_key)?;
    addresses.truncate(MAX_ADDRESSES);
    let (id, secrets) = (channel.lease(), Some(Secrets { token, voucher_key }));
    let mut entry = LedgerEntry {
        opened_at: clock::now().saturating_sub(age_s),
        channel: channel.bare(),
        record: KeptRecord { provider, addresses, plan, rank, secrets },
        settled: None,
    };
    if keeper.stored(id).await?.is_none() {
        keeper.check_room(&*keeper.paying.lock().await, channel.payer())?;
        keeper.check(&entry).await?;
    }
    // The buyer may hang up, and a lease that is on disk must have its task.
    let store = tokio::spawn(async move {
        let mut paying = keeper.paying.lock().await;
        if let Some((_, task)) = paying.remove(&id) {
            task.abort();
            let _ = task.await;
        }
        match keeper.stored(id).await? {
            Some(old) if old.is_final() => return Err(ApiError::ended()),
            Some(old) => (entry.opened_at, entry.channel) = (old.opened_at, old.channel),
            None => keeper.check_room(&paying, channel.payer())?,
        }
        let (written, signed) =
            (keeper.link.ledger.write(&entry, None).await, entry.channel.signed());
        if let Some(stored) = keeper.stored(id).await? {
            paying.insert(id, (channel.payer(), keeper.spawn(stored)));
        }
        written.map(|()| Json(Kept { signed })).map_err(ApiError::internal)
    });
    store.await.map_err(ApiError::internal)?
}

async fn release(
    State(keeper): State<Arc<Keeper>>,
    mut parts: Parts,
) -> Result<Json<Kept>, ApiError> {
    let unknown = || ApiError::not_found("this node knows no such lease");
    let id = path_part(&mut parts, "id").await?.parse().map_err(|_| unknown())?;
    let entry = keeper.stored(id).await?.ok_or_else(unknown)?;
    let header = parts.headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok());
    let key = header.and_then(|it| Secret::from_hex(it.strip_prefix("Bearer ")?));
    key.filter(|key| entry.channel.is_paid_by(&keeper.link.spec, key.address()))
        .ok_or_else(wrong_key)?;
    let forget = tokio::spawn(async move { keeper.forget(id).await });
    forget.await.map_err(ApiError::internal)?.map(Json)
}
