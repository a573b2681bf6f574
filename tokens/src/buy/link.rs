//! Sends a buyer's requests to a seller.

use std::time::Duration;

use anyhow::Context;
use axum::{
    body::{Body, Bytes},
    extract::Request,
    http::{Method, StatusCode, header},
    response::Response,
};
use futures::{StreamExt, stream::FuturesUnordered};
use gpumart_inference::Route;
use gpumart_net::{
    Contact, Peer,
    http::{self, read_body, read_json, tunnel::Duplex},
    node_client,
};
use gpumart_payments::x402;
use gpumart_protocol::{B256, Usage, Usdc};
use tokio::time::{Instant, sleep_until, timeout};

use super::tab::{SellerTerms, TabEntry};
use crate::{
    error::CallError,
    wire::{CallNote, ClosedTab, HEARTBEAT_EVERY},
};

/// How long TCP is tried alone.
const TCP_TIMEOUT: Duration = Duration::from_secs(2);
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SHORT_BYTES: usize = 64 << 10;

/// The way to one seller.
pub(super) struct Link<'a> {
    peer: &'a Peer,
    contact: Contact,
}

pub(super) fn unreachable(why: impl std::fmt::Display) -> CallError {
    CallError::new(
        StatusCode::BAD_GATEWAY,
        "unreachable",
        format!("the seller cannot be reached: {why}"),
    )
}

pub(super) async fn read_error(answer: Response) -> CallError {
    CallError::read(
        answer.status(),
        &read_body(answer.into_body(), MAX_SHORT_BYTES).await.unwrap_or_default(),
    )
}

impl<'a> Link<'a> {
    pub(super) fn to(peer: &'a Peer, seller: &SellerTerms) -> Self {
        Self {
            peer,
            contact: Contact {
                peer: seller.provider.peer_id(),
                addresses: seller.addresses.clone(),
            },
        }
    }

    /// Prefers TCP, so that a seller stops billing a stream as soon as its buyer dies.
    pub(super) async fn open(&self) -> anyhow::Result<impl Duplex + use<>> {
        if let Some(on_tcp) = self.contact.on_tcp()
            && let Ok(Ok(stream)) = timeout(TCP_TIMEOUT, self.peer.open(&on_tcp)).await
        {
            return Ok(stream);
        }
        timeout(ANSWER_TIMEOUT, self.peer.open(&self.contact))
            .await
            .context("it does not answer")?
    }

    /// Sends a call on a stream from [`Self::open`].
    pub(super) async fn call(
        stream: impl Duplex,
        (name, route): (B256, Route),
        note: CallNote,
        payment: Option<String>,
        body: Bytes,
    ) -> anyhow::Result<Response> {
        let request = Request::post(format!("/v1/tabs/{name:x}/v1{}", route.path()))
            .header(header::CONTENT_TYPE, "application/json")
            .header(CallNote::HEADER, serde_json::to_string(&note)?);
        let request = payment
            .into_iter()
            .fold(request, |it, payment| it.header(x402::PAYMENT_SIGNATURE, payment));
        http::exchange(stream, request.body(body.into())?).await
    }

    async fn ask(&self, method: Method, name: B256, rest: &str) -> anyhow::Result<Response> {
        let (request, stream) = (
            Request::builder()
                .method(method)
                .uri(format!("/v1/tabs/{name:x}{rest}"))
                .body(Body::empty())?,
            self.open().await?,
        );
        timeout(ANSWER_TIMEOUT, http::exchange(stream, request))
            .await
            .context("it does not answer")?
    }

    /// Asks the seller to end a call now. Its bill comes on the call's own stream.
    pub(super) async fn cancel(&self, name: B256, call: u32) {
        let _ = self.ask(Method::DELETE, name, &format!("/calls/{call}")).await;
    }

    /// Keeps telling the seller that a call is waited for. It never returns.
    pub(super) async fn send_heartbeats(&self, name: B256, call: u32) {
        let (path, mut next) = (format!("/calls/{call}"), Instant::now() + HEARTBEAT_EVERY);
        // One that stalls must not hold up the next.
        let mut sending = FuturesUnordered::new();
        loop {
            tokio::select! {
                () = sleep_until(next) => {
                    next = Instant::now() + HEARTBEAT_EVERY;
                    sending.push(timeout(2 * TCP_TIMEOUT, self.ask(Method::PUT, name, &path)));
                }
                Some(_) = sending.next() => {}
            }
        }
    }
}

/// Asks a seller to close a tab, and returns the charge that it states.
pub async fn close_at_seller(peer: &Peer, tab: &TabEntry) -> anyhow::Result<Usdc> {
    let (record, Usage { input, cached, output }) = (&tab.record, tab.record.used);
    let query =
        format!("?id={}&input={input}&cached={cached}&output={output}", tab.channel.lease());
    let mut link = Link::to(peer, &record.seller);
    let answer = match link.ask(Method::DELETE, record.name, &query).await {
        Ok(answer) => answer,
        // It may have come back at other addresses.
        Err(error) => {
            link.contact = Contact::of(
                &node_client::provider(peer, record.seller.provider).await?.newest.ok_or(error)?,
            );
            link.ask(Method::DELETE, record.name, &query).await?
        }
    };
    match answer.status() {
        StatusCode::NOT_FOUND => Ok(Usdc::ZERO),
        _ => read_json(answer, MAX_SHORT_BYTES).await.map(|it: ClosedTab| it.charged),
    }
}
