//! What a buyer and a seller tell each other beyond OpenAI's API and x402, and the rules of a tab
//! that both must know.

use std::time::Duration;

use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use gpumart_protocol::{LeaseId, Usage, Usdc};
use serde::{Deserialize, Serialize};

pub(crate) const MAX_CALL_BYTES: usize = 8 << 20;
pub(crate) const MAX_ANSWER_BYTES: usize = 64 << 20;
/// A longer call is read and counted off the async threads.
pub(crate) const SHORT_CALL_BYTES: usize = 32 << 10;
/// How long a call may take, and how long its server may be silent.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(3600);
pub(crate) const SILENCE_TIMEOUT: Duration = Duration::from_secs(600);
/// How often a buyer that sends a [`CallNote`] shows that it still waits for the call.
pub(crate) const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// How long a tab may be idle before it is closed, unless the seller says otherwise.
pub const USUAL_IDLE_S: u64 = 60;
/// A tab that has cost under ten minimum charges stays open this many times longer.
const SMALL_TAB_PATIENCE: u64 = 15;
/// A deposit is meant for this many calls like its first, and has room for this many at once.
const CALLS_PER_DEPOSIT: u64 = 2000;
const CALLS_AT_ONCE: u64 = 16;
const LEAST_DEPOSIT: Usdc = Usdc::from_micros(100_000);

/// What a buyer that counts says of its call, as JSON in a header.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct CallNote {
    /// By which it keeps the call alive, or cancels it.
    pub(crate) id: u32,
    /// The most that the call may be billed for.
    pub(crate) ceiling: Usage,
    /// Whether the buyer has no tokenizer.
    pub(crate) estimated: bool,
}

impl CallNote {
    pub(crate) const HEADER: &str = "gpumart-call";
}

/// The query of the request that closes a tab.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CloseTab {
    /// Which of the tabs that have had this name, if not the open one.
    pub(crate) id: Option<LeaseId>,
    /// All that the buyer has counted, which makes up for what a seller's crash has lost.
    pub(crate) input: u64,
    pub(crate) cached: u64,
    pub(crate) output: u64,
}

/// The answer to it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ClosedTab {
    pub(crate) charged: Usdc,
}

/// How long a tab may be idle. Each new one would cost the minimum charge again.
pub(crate) fn idle_limit_s(idle_s: u64, charge: Usdc, min_charge: Usdc) -> u64 {
    idle_s * if charge < min_charge.share(10, 1) { SMALL_TAB_PATIENCE } else { 1 }
}

/// The deposit for a tab whose first call may cost `ceiling`. Only large calls take it past `usual_most`.
pub(crate) fn deposit_for(ceiling: Usdc, usual_most: Usdc) -> Usdc {
    ceiling
        .share(CALLS_PER_DEPOSIT, 1)
        .clamp(LEAST_DEPOSIT, usual_most)
        .max(ceiling.share(CALLS_AT_ONCE, 1))
}

/// Runs work on a call's text, and lets other tasks move to another thread if the text is long.
pub(crate) fn on_text<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > SHORT_CALL_BYTES { tokio::task::block_in_place(work) } else { work() }
}

pub(crate) fn json_response(body: impl Into<Bytes>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

pub(crate) fn event_response(
    events: impl futures::Stream<Item = Vec<u8>> + Send + 'static,
) -> Response {
    let body =
        Body::from_stream(futures::StreamExt::map(events, Ok::<_, std::convert::Infallible>));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body)
        .into_response()
}
