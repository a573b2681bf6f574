//! Sends requests to a chain's JSON-RPC servers, with retries and failover.
//!
//! alloy's retry and fallback layers are not used. They hide whether a transaction was sent twice,
//! and the fallback treats a rate limit that arrives as a JSON-RPC error as a success.

use std::{
    error::Error,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use alloy::{
    rpc::{client::RpcClient, json_rpc::RpcRecv},
    transports::{
        RpcError, TransportError, TransportErrorKind,
        http::Http,
        layers::{RateLimitRetryPolicy, RetryPolicy},
    },
};
use gpumart_protocol::{Backoff, printable};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use url::{Host, Url};

use crate::{ChainError, Endpoints};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const BACKOFF: Backoff = Backoff::new(100, 2000);
/// How long to retry a request while servers are rate-limiting, failing, or unreachable.
const RETRY_RATE_LIMITED_FOR: Duration = Duration::from_secs(60);
const RETRY_FAILING_FOR: Duration = Duration::from_secs(10);
const RETRY_UNREACHABLE_FOR: Duration = Duration::from_secs(1);
/// Error texts that mean that a replica lacks a block or is down. Servers share no code for these.
const TRANSIENT_ERRORS: [&str; 6] =
    ["block not found", "header not found", "unknown block", "current head", "backend", "timeout"];
const INTERNAL_ERROR: i64 = -32603;

/// An HTTP client for a server that a network file names.
pub fn http_client(url: &Url) -> reqwest::Result<reqwest::Client> {
    let mut builder = reqwest::Client::builder().http1_only().timeout(REQUEST_TIMEOUT);
    let is_local = match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    if is_local {
        builder = builder.no_proxy();
    }
    if url.scheme() == "http" {
        // A machine with no certificate store can still use a devnet.
        builder = builder.tls_certs_only([]);
    }
    builder.build()
}

pub(super) struct Rpc {
    servers: Vec<(Url, RpcClient)>,
    /// The index of the server in use, modulo the number of servers.
    current: AtomicUsize,
}

impl Rpc {
    pub(super) fn new(endpoints: &Endpoints) -> Result<Self, ChainError> {
        let server = |url: &Url| {
            let client = http_client(url).map_err(|error| unreachable(url, &error))?;
            Ok((url.clone(), RpcClient::new(Http::with_client(client, url.clone()), false)))
        };
        let servers = endpoints.urls().iter().map(server).collect::<Result<_, _>>()?;
        Ok(Self { servers, current: AtomicUsize::new(0) })
    }

    pub(super) fn rotate(&self) {
        self.current.fetch_add(1, Relaxed);
    }

    pub(super) async fn ask<T: RpcRecv>(
        &self,
        method: &'static str,
        params: Value,
    ) -> Result<T, ChainError> {
        self.ask_reporting_repeat(method, params).await.0
    }

    /// Like `ask`, but also returns whether a server may have acted on an earlier attempt.
    #[expect(clippy::indexing_slicing, clippy::arithmetic_side_effects, reason = "there is one")]
    pub(super) async fn ask_reporting_repeat<T: RpcRecv>(
        &self,
        method: &'static str,
        params: Value,
    ) -> (Result<T, ChainError>, bool) {
        let (began, mut is_repeat, mut tries) = (Instant::now(), false, 0);
        let (mut failing_since, mut limited_rounds, mut failed_rounds) = (None, 0, 0);
        loop {
            let (turn, sent_at) = (self.current.load(Relaxed), Instant::now());
            let (url, client) = &self.servers[turn % self.servers.len()];
            let error = match client.request(method, &params).await {
                Ok(answer) => return (Ok(answer), is_repeat),
                Err(error) => error,
            };
            let Some(timeout) = retry_timeout(&error) else {
                return (Err(explain(url, error)), is_repeat);
            };
            // Waiting out a rate limit must not use up the time for other failures.
            failing_since =
                failing_since.or(Some(sent_at)).filter(|_| timeout != RETRY_RATE_LIMITED_FOR);
            // Concurrent failures advance to the next server once, rather than once each.
            let _ = self.current.compare_exchange(turn, turn + 1, Relaxed, Relaxed);
            (is_repeat, tries) = (is_repeat || timeout == RETRY_FAILING_FOR, tries + 1);
            if tries % self.servers.len() != 0 {
                continue;
            }
            if began.elapsed() >= RETRY_RATE_LIMITED_FOR
                || failing_since.is_some_and(|it| it.elapsed() >= timeout)
            {
                return (Err(unreachable(url, &error)), is_repeat);
            }
            let hint = RateLimitRetryPolicy::default().backoff_hint(&error).unwrap_or_default();
            // Nor must it lengthen their pauses, which would leave them few tries.
            let rounds = if timeout == RETRY_RATE_LIMITED_FOR {
                &mut limited_rounds
            } else {
                &mut failed_rounds
            };
            let pause = BACKOFF.pause(*rounds);
            *rounds += 1;
            // Add jitter, so that clients that share a rate limit do not keep colliding.
            let pause = pause.mul_f64(rand::random_range(0.5..1.5));
            sleep(hint.min(RETRY_FAILING_FOR).max(pause)).await;
        }
    }
}

/// How long to retry after `error`. `None` if the error is the chain's definitive answer.
fn retry_timeout(error: &TransportError) -> Option<Duration> {
    match error {
        RpcError::ErrorResp(reply) => {
            let message = reply.message.to_lowercase();
            let is_transient = reply.code == INTERNAL_ERROR
                || TRANSIENT_ERRORS.iter().any(|words| message.contains(words));
            // Some servers use their rate-limit code to reject a log query that is too wide.
            let is_about_logs = message.contains("range") || message.contains("results");
            match () {
                () if message.contains("revert") => None,
                () if is_transient => Some(RETRY_FAILING_FOR),
                () => (reply.is_retry_err() && !is_about_logs).then_some(RETRY_RATE_LIMITED_FOR),
            }
        }
        RpcError::Transport(TransportErrorKind::Custom(cause))
            if cause.downcast_ref().is_some_and(reqwest::Error::is_connect) =>
        {
            Some(RETRY_UNREACHABLE_FOR)
        }
        RpcError::Transport(kind) => match kind.as_http_error().map(|it| it.status) {
            Some(429) => Some(RETRY_RATE_LIMITED_FOR),
            Some(400 | 413) => None,
            Some(401..500) => Some(Duration::ZERO),
            _ => Some(RETRY_FAILING_FOR),
        },
        _ => Some(RETRY_FAILING_FOR),
    }
}

fn explain(url: &Url, error: TransportError) -> ChainError {
    match error {
        RpcError::ErrorResp(reply) if reply.message.contains("revert") => {
            ChainError::Reverts(printable(&reply.to_string()))
        }
        RpcError::ErrorResp(reply) => ChainError::Refused(printable(&reply.message)),
        other => ChainError::Refused(root_cause(url, &other)),
    }
}

fn unreachable(url: &Url, error: &(dyn Error + 'static)) -> ChainError {
    let server = url.origin().ascii_serialization();
    ChainError::Unreachable { server, why: root_cause(url, error) }
}

/// Replaces the server's URL with its origin, because an RPC URL often contains an API key.
fn root_cause(url: &Url, error: &(dyn Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    printable(&root.to_string().replace(url.as_str(), &url.origin().ascii_serialization()))
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
    };

    use super::*;

    /// The address of a server that refuses with each of these statuses in turn, and then answers 7.
    fn refusing(statuses: Vec<&'static str>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let statuses = statuses.into_iter().chain(["200 OK"]);
        std::thread::spawn(move || {
            for (status, stream) in statuses.zip(listener.incoming().flatten()) {
                let mut reader = BufReader::new(&stream);
                (&mut reader).lines().map(Result::unwrap).find(String::is_empty);
                let mut bodies = serde_json::Deserializer::from_reader(reader).into_iter::<Value>();
                let id = bodies.next().unwrap().unwrap()["id"].take();
                let body = format!(r#"{{"jsonrpc": "2.0", "id": {id}, "result": 7}}"#);
                let body = if status == "200 OK" { &body } else { "" };
                write!(&stream, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{body}").unwrap();
            }
        });
        url
    }

    async fn ask(urls: &str) -> u8 {
        let rpc = Rpc::new(&urls.parse().unwrap()).unwrap();
        rpc.ask("eth_chainId", Value::Array(Vec::new())).await.unwrap()
    }

    #[tokio::test]
    async fn a_failure_during_a_long_rate_limit_is_retried() {
        // The pauses after six refusals are longer than an unreachable server is tried for.
        let limited = refusing(vec!["429 Slow"; 6]);
        let dead = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        assert_eq!(ask(&format!("{limited},http://{dead}")).await, 7);
    }

    #[tokio::test]
    async fn failures_after_a_rate_limit_get_all_their_tries() {
        let statuses = [vec!["429 Slow"; 5], vec!["502 Bad Gateway"; 7]].concat();
        assert_eq!(ask(&refusing(statuses)).await, 7);
    }
}
