//! The node, which relays and serves the book of offers.
//!
//! A [`Node`] keeps the book in its `store`, and serves it through `api`, `tokens`, `bids` and `verdicts`.
//! `intake` checks gossip, `sync` fetches what gossip missed, and `probe` finds the providers that
//! answer. The `gateway` is for programs that speak only HTTP and for shared services, and the
//! `explorer` for people. For buyers that name it, it is a `keeper` of their leases, and pays the
//! gas of their `withdrawals`.

mod api;
mod bids;
mod daemon;
mod explorer;
mod feed;
mod gateway;
mod intake;
mod keeper;
mod nodes;
mod probe;
mod probe_queue;
mod store;
mod sync;
mod tokens;
mod verdicts;
mod withdrawals;

pub use self::{
    daemon::{Counts, Node, NodeOptions},
    keeper::DEFAULT_MAX_KEPT,
};
