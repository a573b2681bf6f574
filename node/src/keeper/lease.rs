//! One kept lease: what is stored of it, and the two calls that its keeper makes.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    body::Body,
    extract::Request,
    http::{Method, header::AUTHORIZATION, request::Builder},
};
use gpumart_net::{Contact, Multiaddr, Network, Peer, clock, http::read_json, payer::PayerEnv};
use gpumart_payments::{
    ChainSpec, Channel, Ledger, LedgerEntry, PaymentPlan, Secret, UnsignedPayment,
    x402::{self, Header},
};
use gpumart_protocol::{
    LeaseId, PeerKey,
    api::{ExtendLease, LeaseState, LeaseStatus},
};
use serde::{Deserialize, Serialize};
use tokio::{sync::OnceCell, time::timeout};

use crate::store::Store;

/// The first keeper pays this much later than the buyer would, and the others as much again.
const STANDBY_S: u64 = 12;
const ANSWER_TIMEOUT_S: u64 = 10;
const MAX_STATUS_BYTES: usize = 256 * 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KeptRecord {
    pub(super) provider: PeerKey,
    pub(super) addresses: Vec<Multiaddr>,
    pub(super) plan: PaymentPlan,
    pub(super) rank: u8,
    /// `None` once the lease is kept no longer.
    pub(super) secrets: Option<Secrets>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Secrets {
    pub(super) token: String,
    pub(super) voucher_key: String,
}

impl AsMut<PaymentPlan> for KeptRecord {
    fn as_mut(&mut self) -> &mut PaymentPlan {
        &mut self.plan
    }
}

/// What all kept leases share.
pub(super) struct Link {
    network: Network,
    /// A swarm of its own, so that payments never wait behind gossip or the gateway.
    peer: OnceCell<Peer>,
    store: Arc<Store>,
    pub(super) spec: ChainSpec,
    pub(super) ledger: Ledger,
}

impl Link {
    pub(super) fn new(
        network: Network,
        store: Arc<Store>,
        spec: ChainSpec,
        ledger: Ledger,
    ) -> Self {
        Self { network, peer: OnceCell::new(), store, spec, ledger }
    }
}

pub(super) struct KeptLease<'a> {
    link: &'a Link,
    id: LeaseId,
    record: KeptRecord,
    token: String,
    voucher_key: Secret,
}

impl<'a> KeptLease<'a> {
    pub(super) fn of(link: &'a Link, entry: &LedgerEntry<KeptRecord>) -> Option<Self> {
        let Secrets { token, voucher_key } = entry.record.secrets.clone()?;
        let (id, record) = (entry.channel.lease(), entry.record.clone());
        Some(Self { link, id, record, token, voucher_key: Secret::from_hex(&voucher_key)? })
    }

    /// The book has the provider's newer addresses, if it has restarted.
    fn contact(&self) -> Contact {
        let (KeptRecord { provider, addresses, .. }, book) = (&self.record, self.link.store.book());
        let newest = book.hosts_of(*provider, clock::now()).max_by_key(|it| it.sequence);
        let stored = || Contact { peer: provider.peer_id(), addresses: addresses.clone() };
        newest.map_or_else(stored, Contact::of)
    }

    fn request(&self, method: Method, route: &str) -> Builder {
        let request =
            Request::builder().method(method).uri(format!("/v1/leases/{}{route}", self.id));
        request.header(AUTHORIZATION, format!("Bearer {}", self.token))
    }

    async fn call(&self, request: Request<Body>, wait_s: u64) -> anyhow::Result<LeaseStatus> {
        let peer =
            self.link.peer.get_or_try_init(|| Peer::sibling(&self.link.network, false)).await?;
        let contact = self.contact();
        let call =
            async { read_json(peer.request(&contact, request).await?, MAX_STATUS_BYTES).await };
        let Ok(answer) = timeout(Duration::from_secs(wait_s + ANSWER_TIMEOUT_S), call).await else {
            // After an outage, a new connection is quicker than the old one's retransmissions.
            peer.disconnect(contact.peer).await;
            anyhow::bail!("the provider does not answer");
        };
        answer.context("cannot reach the provider")
    }
}

impl PayerEnv for KeptLease<'_> {
    type Record = KeptRecord;

    fn now(&self) -> u64 {
        clock::now()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    fn standby_s(&self) -> u64 {
        STANDBY_S * (1 + u64::from(self.record.rank.min(1)))
    }

    async fn write(&self, lease: &LedgerEntry<KeptRecord>) -> anyhow::Result<()> {
        Ok(self.link.ledger.write(lease, None).await?)
    }

    async fn extend(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
        seconds: u64,
    ) -> anyhow::Result<()> {
        let payment = channel.sign_voucher(&self.link.spec, promise, &self.voucher_key);
        let request =
            self.request(Method::POST, "/extend").header(x402::PAYMENT_SIGNATURE, payment.encode());
        let body = serde_json::to_vec(&ExtendLease { seconds })?;
        self.call(request.body(body.into())?, 0).await.map(drop)
    }

    async fn status(&self, wait_s: u64, past: LeaseState) -> anyhow::Result<LeaseStatus> {
        let request = self.request(Method::GET, &format!("?wait={wait_s}&past={past}"));
        self.call(request.body(Body::empty())?, wait_s).await
    }
}
