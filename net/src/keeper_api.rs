//! What a buyer asks of the nodes that its network file names: to pay for a lease while the buyer
//! is away, and to pay the gas of a withdrawal. These routes are served on libp2p only.

use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::{
    body::Body,
    extract::Request,
    http::{Method, header::AUTHORIZATION},
};
use gpumart_payments::{Channel, Delegation, PaymentPlan, Secret};
use gpumart_protocol::{LeaseId, PeerKey, Usdc};
use libp2p::Multiaddr;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{
    contact::Contact,
    fanout::{ANSWER_TIMEOUT, ask_one},
    http::{ApiError, read_json},
    node_api::GatewayLocation,
    peer::Peer,
};

/// How long a node may take to answer a first call, before another is tried.
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// A node answers once the transaction is mined, which it waits two minutes for.
const RELAY_TIMEOUT: Duration = Duration::from_secs(150);
const MAX_ANSWER_BYTES: usize = 1024;

/// Asks a node to keep a lease, or changes the plan of one that it keeps. It holds secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeepLease {
    /// The lease's channel.
    pub channel: Channel,
    /// Its provider.
    pub provider: PeerKey,
    /// Where the provider was last reached.
    pub addresses: Vec<Multiaddr>,
    /// How it is paid. The budget is no more than the deposit.
    pub plan: PaymentPlan,
    /// How long ago it was opened. The keeper's own clock counts on from there.
    pub age_s: u64,
    /// How many other keepers should have the first turn to pay.
    pub rank: u8,
    /// The lease's keeper token.
    pub token: String,
    /// The voucher key in hex.
    pub voucher_key: String,
}

/// A keeper's account of a lease.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Kept {
    /// The highest voucher that it has signed.
    pub signed: Usdc,
}

/// Asks a node to send the next step of a withdrawal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RelayWithdrawal {
    /// The channel whose deposit is stranded.
    pub channel: Channel,
    /// The delegation of its voucher key.
    pub delegation: Delegation,
}

/// Whether a node answers at all.
pub async fn is_up(peer: &Peer, node: &Contact) -> bool {
    let asking = ask_one::<GatewayLocation>(peer, node, Method::GET, "/v1/gateway", &[]);
    timeout(PING_TIMEOUT, asking).await.is_ok_and(|answer| answer.is_ok())
}

/// Gives a lease to a keeper. After an error that is no [`ApiError`], the keeper may still have it.
pub async fn keep(peer: &Peer, node: &Contact, lease: &KeepLease) -> anyhow::Result<Kept> {
    let route = format!("/v1/kept/{}", lease.channel.lease());
    ask_one(peer, node, Method::PUT, &route, &serde_json::to_vec(lease)?).await
}

/// Stops a keeper for good, and returns all that it has signed.
pub async fn release(
    peer: &Peer,
    node: &Contact,
    lease: LeaseId,
    key: &Secret,
) -> anyhow::Result<Kept> {
    let request = Request::delete(format!("/v1/kept/{lease}"));
    let request = request.header(AUTHORIZATION, format!("Bearer {}", *key.to_hex()));
    let ask = async {
        read_json(peer.request(node, request.body(Body::empty())?).await?, MAX_ANSWER_BYTES).await
    };
    timeout(ANSWER_TIMEOUT, ask).await.context("it does not answer")?
}

/// Has one of the network file's nodes send the next step of a withdrawal.
pub async fn relay_withdrawal(peer: &Peer, wanted: &RelayWithdrawal) -> anyhow::Result<()> {
    let mut fault = anyhow!("the network file names no node");
    for node in peer.network().bootstrap_nodes() {
        let request = Request::post("/v1/withdrawals").body(serde_json::to_vec(wanted)?.into())?;
        let ask = async { anyhow::Ok(ApiError::check(peer.request(&node, request).await?).await?) };
        match timeout(RELAY_TIMEOUT, ask).await.context("it does not answer").flatten() {
            Ok(_) => return Ok(()),
            Err(error) => fault = error.context(format!("node {}", node.peer)),
        }
    }
    Err(fault)
}
