//! What serving a model takes to decide. This crate has no I/O and reads no clock.
//!
//! [`size`] works out a model's memory, for the [`Server`] that would run it. Once it runs, a
//! [`Router`] picks each request's replica, by load and by the [`Prefixes`] of its prompt. A
//! [`TokenMeter`] reads the answer for the service's [`Traffic`], and the [`Autoscaler`] says how
//! many replicas there should be.
//!
//! Where tokens are sold, both sides read each [`Call`] and its [`Answer`], and count them with a
//! [`Counter`]. A buyer picks a seller by its [`scores`], and tells its weights by their [`fingerprint`].

mod answer;
mod autoscale;
mod billing;
mod call;
mod choice;
mod count;
pub mod fingerprint;
mod openai;
mod routing;
mod server;
pub mod size;
mod template;
mod traffic;

pub use self::{
    answer::{Answer, Bill},
    autoscale::{Autoscaler, Load, Scaling, Target},
    billing::{BillCheck, Biller, Inflated},
    call::{BadCall, Call, Route},
    choice::{Sort, Speed, Times, scores},
    count::{Counter, Input},
    openai::{Prefixes, TokenMeter},
    routing::{Balancing, Candidate, Router},
    server::{Server, Workload},
    traffic::{Histogram, Traffic},
};
