//! The JSON of a node's API that both the node and its clients use.

use std::collections::BTreeSet;

use gpumart_market::Miss;
use gpumart_protocol::{OfferId, PeerKey};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The most items in one page of a list.
pub const MAX_PAGE: usize = 1000;

/// Ranked offers, or why there are none.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Matches<T> {
    /// The offers, best first.
    pub items: Vec<T>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
    /// Why no offer matched.
    pub miss: Option<Miss>,
    /// If no offer matched, those that come nearest.
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    pub nearest: Vec<T>,
    /// The trusted verdicts that bear on these offers, in base64.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub verdicts: BTreeSet<String>,
}

/// A signed message in a list.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sealed {
    /// The signed message, in base64.
    pub signed: String,
    /// Whether the node has reached the provider. Only offers carry this field.
    #[serde(default, skip_serializing)]
    #[schema(ignore)]
    pub reachable: bool,
}

/// The fields that a client reads from `/v1/providers/{provider}`.
#[derive(Deserialize)]
pub struct ProviderHosts {
    /// The provider's announcements.
    pub hosts: Vec<Sealed>,
    /// Whether the node has reached the provider.
    pub reachable: bool,
}

/// The answer to a standing bid.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Told {
    /// The bidder's turn to rent, if it has come.
    pub turn: Option<TurnView>,
}

/// An offer that a node has awarded to a standing bid.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct TurnView {
    /// The offer.
    pub offer: OfferId,
    /// Its provider.
    pub provider: PeerKey,
    /// When the turn ends, in Unix seconds.
    pub until: u64,
}

/// A node's answer about its gateway, for peers that know only its libp2p address.
#[derive(Clone, Serialize, Deserialize)]
pub struct GatewayLocation {
    /// The gateway's URL, if the node serves HTTP on TCP.
    pub url: Option<url::Url>,
}

/// The most other nodes that one node lists.
pub const MAX_LISTED_NODES: usize = 16;
