//! Sends one request to several nodes at once, so that no single node is relied on.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use axum::{body::Body, extract::Request, http::Method};
use futures::{StreamExt, stream::FuturesUnordered};
use gpumart_protocol::{MAX_MESSAGE_BYTES, api::Page, printable};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    contact::Contact,
    http,
    node_api::{MAX_LISTED_NODES, MAX_PAGE},
    peer::{Peer, is_not_admitted},
};

const DISCOVER_EVERY: Duration = Duration::from_secs(20);
const ASKED_AT_ONCE: usize = 4;
const MAX_ASKED: usize = 16;
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long to wait before trying one more node. If any is connected, the wait is four times this.
const HEDGE_AFTER: Duration = Duration::from_millis(500);
/// How long to wait for a second answer, since the first node may be lying.
const SECOND_TIMEOUT: Duration = Duration::from_millis(500);
const REST_TIMEOUT: Duration = Duration::from_millis(50);
/// Fits a full page of the largest announcements, in base64, with their decoded fields.
const MAX_ANSWER_BYTES: usize = 2 * MAX_PAGE * MAX_MESSAGE_BYTES;

/// Asks the known nodes for more nodes, and saves those in case the known ones go away.
pub async fn discover(peer: &Peer) {
    if peer.address_book().asked_at.is_some_and(|at| at.elapsed() < DISCOVER_EVERY) {
        return;
    }

    let pages: Vec<Page<Contact>> = get(peer, "/v1/nodes").await.unwrap_or_default();
    let mut address_book = peer.address_book();
    address_book.asked_at = Some(Instant::now().into_std());
    for node in pages.into_iter().flat_map(|page| page.items.into_iter().take(MAX_LISTED_NODES)) {
        address_book.learn(node);
    }
    address_book.save();
}

/// Like [`ask`], for a plain `GET`.
pub(crate) async fn get<T: DeserializeOwned>(peer: &Peer, route: &str) -> anyhow::Result<Vec<T>> {
    ask(peer, Method::GET, route, &[], 0).await
}

/// Asks a few nodes at once, and returns their answers. Fails only if every node tried fails.
/// `wait_s` is how long a long poll may take to answer.
pub(crate) async fn ask<T: DeserializeOwned>(
    peer: &Peer,
    method: Method,
    route: &str,
    body: &[u8],
    wait_s: u64,
) -> anyhow::Result<Vec<T>> {
    let overdue = Instant::now() + Duration::from_secs(wait_s) + 4 * HEDGE_AFTER;
    let mut nodes = peer.address_book().nodes();
    nodes.truncate(MAX_ASKED);
    let is_sound = |at: &usize| nodes[*at].is_bootstrap || nodes[*at].failures == 0;
    let mut asked = (0..nodes.len().min(ASKED_AT_ONCE)).take_while(is_sound).count();
    let ask = |at: usize| ask_one(peer, &nodes[at].contact, method.clone(), route, body);
    let mut asking: FuturesUnordered<_> = (0..asked).map(ask).collect();
    let (mut answers, mut faults) = (Vec::new(), Vec::new());
    let is_connected = || peer.address_book().connected().next().is_some();
    while answers.is_empty() {
        match timeout(HEDGE_AFTER, asking.next()).await {
            Ok(Some(Ok(answer))) => {
                answers.push(answer);
                break;
            }
            Ok(Some(Err(fault))) => faults.push(fault),
            Ok(None) if nodes.is_empty() => bail!("the network file lists no peers"),
            Ok(None) if asked == nodes.len() => return Err(no_answer(peer, faults)),
            Err(_) if Instant::now() < overdue && is_connected() => continue,
            Ok(None) | Err(_) => {}
        }
        if asked < nodes.len() {
            asking.push(ask(asked));
            asked += 1;
        }
    }
    let mut deadline = Instant::now() + SECOND_TIMEOUT;
    while let Ok(Some(answer)) = timeout_at(deadline, asking.next()).await {
        answers.extend(answer.ok());
        if answers.len() > 1 {
            deadline = deadline.min(Instant::now() + REST_TIMEOUT);
        }
    }
    // A command exits before a dial times out. Record the failure now, so the next does not wait.
    if answers.len() == 1 && !asking.is_empty() {
        nodes[..asked].iter().for_each(|node| peer.address_book().note_failure(node.contact.peer));
        peer.address_book().save();
    }
    Ok(answers)
}

fn no_answer(peer: &Peer, mut faults: Vec<anyhow::Error>) -> anyhow::Error {
    let (id, text) = (&peer.network().id, |fault| printable(&format!("{fault:#}")));
    match faults.iter().position(is_not_admitted) {
        Some(at) => {
            faults.swap_remove(at).context(format!("network {id} does not admit this home"))
        }
        None => anyhow!(
            "no node of network {id} gave an answer\n  {}\n  is the node or devnet running?",
            Vec::from_iter(faults.iter().take(ASKED_AT_ONCE).map(text)).join("\n  ")
        ),
    }
}

pub(crate) async fn ask_one<T: DeserializeOwned>(
    peer: &Peer,
    node: &Contact,
    method: Method,
    route: &str,
    body: &[u8],
) -> anyhow::Result<T> {
    let request = Request::builder().method(method).uri(route).body(Body::from(body.to_vec()))?;
    let ask = async { http::read_json(peer.request(node, request).await?, MAX_ANSWER_BYTES).await };
    let answer = timeout(ANSWER_TIMEOUT, ask).await.unwrap_or(Err(anyhow!("it does not answer")));
    answer.with_context(|| format!("node {}", node.peer))
}
