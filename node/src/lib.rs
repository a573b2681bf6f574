//! Being on the network: what every peer needs, and the node that carries the book.
//!
//! Every role reads a [`Network`] file, keeps its keys in a [`Home`], and runs a [`Peer`]: a libp2p
//! swarm that gossips announcements, `verdicts` and `bids`, and carries [`http`] on streams. A
//! [`Node`] also keeps the book and serves it, with a `gateway` for programs that speak only HTTP.
//! Its `intake` checks gossip, `sync` mends what that missed, and `vetting` finds the providers that
//! answer. Its `explorer` shows the market to people. [`ask`] is the client of its API. A private network lets in only its [`Members`].

mod api;
pub mod ask;
mod bids;
pub mod clock;
mod daemon;
mod descriptors;
mod explorer;
pub mod faucet;
mod feed;
mod gateway;
mod home;
pub mod http;
mod intake;
mod members;
pub mod metrics;
mod network;
mod nodes;
mod peer;
pub mod registry;
mod site;
mod store;
mod sync;
mod text;
mod verdicts;
mod vetting;
mod view;

pub use daemon::{Counts, Node};
pub use descriptors::raise_file_limit;
pub use home::{Home, RoleLock};
pub use libp2p::Multiaddr;
pub use members::{
    Invitation, Member, Members,
    spread::{keep_trading_revocations, trade_revocations},
};
pub use network::Network;
pub use peer::{
    Contact, Event, Gossip, Inbound, Inbox, Peer, Reach, Role, SESSION_TIMEOUT, Topic, is_shut_out,
};
pub use text::{read_bytes, read_text};
pub use verdicts::VerdictView;
pub use view::OfferView;
