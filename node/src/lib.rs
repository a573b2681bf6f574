//! The node, which relays and serves the book of offers. It holds no money.
//!
//! A [`Node`] keeps the book in its `store`, and serves it through `api`, `bids` and `verdicts`.
//! `intake` checks gossip, `sync` fetches what gossip missed, and `probe` finds the providers that
//! answer. The `gateway` is for programs that speak only HTTP, and the `explorer` for people.

mod api;
mod bids;
mod daemon;
mod explorer;
mod feed;
mod gateway;
mod intake;
mod nodes;
mod probe;
mod probe_queue;
mod store;
mod sync;
mod verdicts;

pub use self::daemon::{Counts, Node};
