//! The JSON of a node's API that both the node and its clients use.

use std::collections::BTreeSet;

use gpumart_market::Miss;
use gpumart_protocol::{OfferId, PeerKey};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const MAX_PAGE: usize = 1000;

/// Ranked offers, or why there are none.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Matches<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
    pub miss: Option<Miss>,
    /// With a miss, the offers that come nearest.
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    pub nearest: Vec<T>,
    /// The trusted verdicts that bear on these offers, in base64.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub verdicts: BTreeSet<String>,
}

/// A signed message in a list.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sealed {
    pub signed: String,
    /// Only an offer has it.
    #[serde(default, skip_serializing)]
    #[schema(ignore)]
    pub reachable: bool,
}

/// What a client reads of a provider.
#[derive(Deserialize)]
pub struct ProviderHosts {
    pub hosts: Vec<Sealed>,
    pub reachable: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Told {
    pub turn: Option<TurnView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TurnView {
    pub offer: OfferId,
    pub provider: PeerKey,
    pub until: u64,
}

/// Where a node's gateway is. It tells its peers, who know only its libp2p address.
#[derive(Clone, Serialize, Deserialize)]
pub struct GatewayLocation {
    pub url: Option<url::Url>,
}

/// The most other nodes that one node lists.
pub const MAX_LISTED_NODES: usize = 16;
