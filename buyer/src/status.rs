//! What a service is doing now, as its engine reports it.

use gpumart_protocol::{LeaseId, PeerKey, Usdc};
use serde::{Deserialize, Serialize};

/// Where a replica stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ReplicaState {
    /// It has yet to pass its probe.
    Starting,
    /// It is given requests.
    Ready,
    /// It was ready, and now fails its probe.
    Unready,
    /// It finishes its requests, and then ends.
    Draining,
}

/// One of a service's open leases.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReplicaView {
    /// Its lease.
    pub lease: LeaseId,
    /// Its provider.
    pub provider: PeerKey,
    /// The version that it runs.
    pub version: u32,
    /// Where it stands.
    pub state: ReplicaState,
    /// Whether it can be pre-empted.
    pub spot: bool,
    /// The price of all its cards for an hour.
    pub price_per_hour: Usdc,
    /// Its requests in flight. Only the engine knows this and the next two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_flight: Option<u32>,
    /// How busy its cards are, in percent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub utilization: Option<u8>,
    /// Whether the gateway has it.
    #[serde(default, rename = "shared", skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

impl ReplicaView {
    /// Whether it is given requests.
    pub fn is_serving(&self) -> bool {
        self.state == ReplicaState::Ready
    }
}

/// A service's load and speed. The counts are since its engine began, and the rest cover the last
/// `window_s`. A figure that nothing has been measured for is `None`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ServiceStatus {
    /// Its public address, once the gateway has that.
    pub shared_url: Option<String>,
    /// How the sale of its tokens stands, with `--sell`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sale: Option<String>,
    /// The version that it runs, or is rolling out.
    pub version: u32,
    /// How many replicas it should have.
    pub target: u32,
    /// Its replicas.
    pub replicas: Vec<ReplicaView>,
    /// The requests that replicas have.
    pub in_flight: u32,
    /// Those that wait for one.
    pub waiting: u32,
    /// All that have arrived with the right key.
    pub requests: u64,
    /// Those that got a 429.
    pub refused: u64,
    /// Those that got a server's error, no replica, or a part of their answer.
    pub failed: u64,
    /// How often one was sent again.
    pub retries: u64,
    /// The tokens of all answers.
    pub tokens: u64,
    /// The span of the figures below.
    pub window_s: u64,
    /// The rate of arrivals.
    pub requests_per_second: f64,
    /// The rate of output.
    pub tokens_per_second: f64,
    /// The median time to a stream's first token.
    pub first_token_p50_s: Option<f64>,
    /// Its 95th percentile.
    pub first_token_p95_s: Option<f64>,
    /// The median time to the end of an answer.
    pub duration_p50_s: Option<f64>,
    /// Its 95th percentile.
    pub duration_p95_s: Option<f64>,
    /// The mean of its ready replicas' utilization now, in percent.
    pub utilization: Option<u8>,
    /// What its open leases cost for an hour.
    pub price_per_hour: Usdc,
    /// What was spent, for each million tokens of output.
    pub cost_per_million_tokens: Option<Usdc>,
    /// The memory that its model needs on each of a replica's cards, if it was sized.
    pub needs_mib: Option<u64>,
}
