//! Calls the nodes' API. No message from a node is trusted until its signature has been checked.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::Context;
use axum::{
    body::Body,
    extract::Request,
    http::{Method, header::DATE},
};
use gpumart_market::{Bids, Book, Demand, Miss, TokenDemand, TokenListing};
use gpumart_protocol::{
    Additions, Announcement, Bid, Identity, Label, PeerKey, Signed, StandingBid, Usdc, Verdict,
    Want, api::Page,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

pub use crate::fanout::discover;
use crate::{
    clock::{ClockError, now},
    contact::Contact,
    fanout::{self, ANSWER_TIMEOUT},
    node_api::{GatewayLocation, MAX_PAGE, Matches, ProviderHosts, Sealed, Told},
    peer::Peer,
    revocations::sync_revocations,
};

/// The most offers that one request can ask for.
pub const MAX_OFFERS: usize = MAX_PAGE;
/// How long to wait for discovery after a bid's answer, so that a short command finds nodes too.
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(100);
const BID_TTL_S: u64 = 120;
const TURN_WAIT_S: u64 = 10;

/// The nodes' answers to a bid.
pub struct BidResults {
    /// The announcements that passed our own checks. Match the demand against them again.
    pub book: Book,
    /// One node's unverified reason why nothing matched.
    pub miss: Option<Miss>,
}

/// Signs a bid for `demand`, and gathers the best `most` matches of a few nodes.
pub async fn bid(
    peer: &Peer,
    by: &Identity,
    demand: &Demand,
    most: usize,
) -> anyhow::Result<BidResults> {
    let network = peer.network();
    let Want { query, count, seconds, per, limit, preferences } = demand.want();
    let (issued_at, expires_at) = (now(), now() + BID_TTL_S);
    let bid = Bid { issued_at, expires_at, query, count, seconds, per, limit };
    let more = Additions::default().and(Some(&preferences).filter(|it| **it != Default::default()));
    let bid = Signed::sign_with(&bid, more, &network.id, by)?;
    let route = format!("/v1/bids?limit={most}");
    let route = format!("{route}&trust={}", key_list(&demand.trust));
    let discovery = tokio::spawn({
        let peer = peer.clone();
        async move { tokio::join!(discover(&peer), sync_revocations(&peer)) }
    });
    let answers = fanout::ask::<Matches<Sealed>>(peer, Method::POST, &route, bid.bytes(), 0).await;
    let _ = timeout(DISCOVERY_TIMEOUT, discovery).await;
    Ok(gather(peer, answers?, most))
}

/// Gathers the best `most` token offers of a few nodes, and checks and ranks them again.
pub async fn token_offers(
    peer: &Peer,
    demand: &TokenDemand,
    most: usize,
) -> anyhow::Result<Vec<TokenListing>> {
    let parameters = [
        ("model", demand.model.clone()),
        ("q", Some(demand.query())),
        ("quantization", Some(demand.quantizations.join(","))),
        ("context", Some(demand.context.to_string())),
        ("max_price", demand.max_price.map(|it| it.to_string())),
        ("trust", Some(key_list(&demand.trust))),
        ("limit", Some(most.to_string())),
    ];
    let named = parameters.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(named).finish();
    let answers = fanout::get(peer, &format!("/v1/token-offers?{query}")).await?;
    Ok(gather(peer, answers, most).book.token_offers(demand, now()))
}

fn key_list(keys: &[PeerKey]) -> String {
    Vec::from_iter(keys.iter().map(PeerKey::to_string)).join(",")
}

fn gather(peer: &Peer, answers: Vec<Matches<Sealed>>, most: usize) -> BidResults {
    let network = peer.network();
    let mut found = BidResults { book: Book::new(network.allow_simulated), miss: None };
    for mut answer in answers {
        // One node must not crowd out the others.
        answer.items.truncate(most);
        answer.nearest.truncate(Miss::MAX_NEAREST);
        fill(&mut found.book, peer, &answer.items);
        fill(&mut found.book, peer, &answer.nearest);
        let open = |text: &String| Signed::open_base64(text, &network.id).ok();
        for verdict in answer.verdicts.iter().filter_map(open) {
            // It may have expired just now, or have come from another node too.
            let _ = found.book.insert_verdict(verdict, now());
        }
        found.miss = found.miss.or(answer.miss);
    }
    found
}

/// Sends a standing bid to a few nodes, and waits a few seconds for its turn. Returns the provider
/// that a node names, which is only advice.
pub async fn post_standing_bid(
    peer: &Peer,
    bid: &Signed<StandingBid>,
) -> anyhow::Result<Option<PeerKey>> {
    let wait_s = if bid.wants.is_empty() { 0 } else { TURN_WAIT_S };
    let route = format!("/v1/bids/standing?wait={wait_s}");
    let answers = fanout::ask::<Told>(peer, Method::POST, &route, bid.bytes(), wait_s).await?;
    Ok(answers.into_iter().find_map(|told| told.turn).map(|turn| turn.provider))
}

/// Sends a verdict to a few nodes, which gossip it. Fails unless one accepts it.
pub async fn post_verdict(peer: &Peer, verdict: &Signed<Verdict>) -> anyhow::Result<()> {
    fanout::ask::<Sealed>(peer, Method::POST, "/v1/verdicts", verdict.bytes(), 0).await.map(drop)
}

/// How far our clock is ahead of a node's, if the node sends a `Date` header.
pub async fn clock_error(peer: &Peer, node: &Contact) -> anyhow::Result<Option<ClockError>> {
    let request = Request::get("/v1/gateway").body(Body::empty())?;
    let answer = timeout(ANSWER_TIMEOUT, peer.request(node, request)).await;
    let answer = answer.context("it does not answer")??;
    let date = answer.headers().get(DATE).and_then(|date| date.to_str().ok());
    let time = date.and_then(|date| httpdate::parse_http_date(date).ok());
    let since = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(since.and_then(|since| now().checked_signed_diff(since.as_secs())).map(ClockError))
}

/// Like [`clock_error`] for a connected node, but only if the error is large enough to matter.
pub async fn clock_fault(peer: &Peer) -> Option<ClockError> {
    let node = peer.address_book().connected().next()?.contact.clone();
    clock_error(peer, &node).await.ok()?.filter(|error| !error.is_harmless())
}

/// What the nodes know of a provider.
pub struct ProviderStatus {
    /// Its newest announcement, of any host.
    pub newest: Option<Signed<Announcement>>,
    /// Whether any node has reached it.
    pub is_reachable: bool,
}

/// Asks where a provider is.
pub async fn provider(peer: &Peer, provider: PeerKey) -> anyhow::Result<ProviderStatus> {
    let (hosts, is_reachable) = newest_hosts(peer, provider, "?limit=1").await?;
    Ok(ProviderStatus { newest: hosts.into_iter().max_by_key(|it| it.sequence), is_reachable })
}

/// The newest announcement of each of a provider's hosts, up to a page of them.
pub async fn hosts(peer: &Peer, provider: PeerKey) -> anyhow::Result<Vec<Signed<Announcement>>> {
    Ok(newest_hosts(peer, provider, "").await?.0)
}

async fn newest_hosts(
    peer: &Peer,
    provider: PeerKey,
    query: &str,
) -> anyhow::Result<(Vec<Signed<Announcement>>, bool)> {
    let route = format!("/v1/providers/{provider}{query}");
    let (mut book, mut is_reachable) = (Book::new(peer.network().allow_simulated), false);
    for answer in fanout::get::<ProviderHosts>(peer, &route).await? {
        fill(&mut book, peer, &answer.hosts);
        is_reachable |= answer.reachable;
    }
    Ok((book.hosts_of(provider, now()).cloned().collect(), is_reachable))
}

/// A node's figures for one model, as in `/v1/prices`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct MarketPrice {
    pub gpu: Label,
    pub index: Option<Usdc>,
    pub low: Option<Usdc>,
    pub high: Option<Usdc>,
    pub providers: usize,
    pub cards: f64,
    pub leased: f64,
}

/// Each model's figures, from whichever of a few nodes has the middle index. Nothing proves them.
pub async fn prices(peer: &Peer) -> anyhow::Result<Vec<MarketPrice>> {
    let route = format!("/v1/prices?limit={MAX_PAGE}");
    let mut models = BTreeMap::<Label, Vec<MarketPrice>>::new();
    for page in fanout::get::<Page<MarketPrice>>(peer, &route).await? {
        // One row for each model, so that no node has two votes.
        let rows = BTreeMap::from_iter(page.items.into_iter().map(|it| (it.gpu.clone(), it)));
        rows.into_iter().for_each(|(gpu, row)| models.entry(gpu).or_default().push(row));
    }
    let middle = |mut rows: Vec<MarketPrice>| {
        rows.sort_by_key(|it| it.index);
        rows.swap_remove(rows.len() / 2)
    };
    Ok(models.into_values().map(middle).collect())
}

/// The open standing bids that a few nodes have, up to a page from each.
pub async fn standing_bids(peer: &Peer) -> anyhow::Result<Vec<Signed<StandingBid>>> {
    let pages = fanout::get::<Page<Sealed>>(peer, &format!("/v1/bids?limit={MAX_PAGE}")).await?;
    let mut bids = Bids::default();
    for item in pages.iter().flat_map(|page| page.items.iter().take(MAX_PAGE)) {
        if let Ok(bid) = Signed::open_base64(&item.signed, &peer.network().id) {
            let _ = bids.insert(bid, now());
        }
    }
    Ok(bids.list(None, now()).cloned().collect())
}

/// The addresses that a few nodes give for their own gateways.
pub async fn gateways(peer: &Peer) -> anyhow::Result<Vec<url::Url>> {
    let answers = fanout::get::<GatewayLocation>(peer, "/v1/gateway").await?;
    Ok(answers.into_iter().filter_map(|answer| answer.url).collect())
}

/// The node of the network file whose gateway has this address.
pub async fn node_of_gateway(peer: &Peer, url: &url::Url) -> Option<Contact> {
    let ask = async |node: Contact| {
        let answer = fanout::ask_one(peer, &node, Method::GET, "/v1/gateway", &[]).await;
        answer
            .is_ok_and(|it: GatewayLocation| it.url.as_ref() == Some(url))
            .then_some(node)
            .ok_or(())
    };
    let asking =
        Vec::from_iter(peer.network().bootstrap_nodes().into_iter().map(|it| Box::pin(ask(it))));
    (!asking.is_empty()).then(|| futures::future::select_ok(asking))?.await.ok().map(|it| it.0)
}

fn fill(book: &mut Book, peer: &Peer, items: &[Sealed]) {
    for item in items {
        let checked = Signed::<Announcement>::open_base64(&item.signed, &peer.network().id)
            .and_then(|announcement| announcement.check_validity(now()).map(|()| announcement));
        match checked {
            Ok(announcement) => {
                // This only affects the ranking, so one node's claim is enough.
                if item.reachable {
                    book.establish(announcement.signer(), true);
                }
                // Each offer of a host, from each node, brings the same announcement again.
                let _ = book.insert(announcement, now());
            }
            Err(error) => tracing::warn!("ignoring an invalid offer from a node: {error}"),
        }
    }
}
