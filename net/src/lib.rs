//! The networking that every role shares.
//!
//! A role reads a [`Network`] file, keeps its keys in a [`Home`], and runs a [`Peer`]: a libp2p
//! swarm that gossips signed messages and carries [`http`] on its streams. [`server`] serves that
//! HTTP, on streams and on TCP. [`node_client`] calls the nodes' API, several nodes at a time.
//! A buyer and its keepers pay for a lease with the same [`payer`].
//! A private network admits only its [`Members`], who join by an [`Invitation`] and leave by
//! [`revocations`].

pub mod addresses;
pub mod checksum;
pub mod chunks;
pub mod clock;
mod contact;
mod descriptors;
pub mod fanout;
pub mod faucet;
mod file;
mod home;
pub mod http;
pub mod hub;
mod invitation;
pub mod keeper_api;
mod members;
pub mod metrics;
mod network;
pub mod node_api;
pub mod node_client;
pub mod payer;
mod peer;
pub mod registry;
pub mod revocations;
pub mod server;
pub mod socket;
mod subnet;

pub use libp2p::Multiaddr;

pub use self::{
    contact::Contact,
    descriptors::raise_file_limit,
    file::{read_bytes, read_text, replace_file},
    home::{Home, RoleLock},
    invitation::Invitation,
    members::{Member, Members},
    network::Network,
    peer::{
        Gossip, Inbound, Inbox, Peer, PeerEvent, Reach, Role, SESSION_TIMEOUT, Topic,
        is_not_admitted,
    },
};
