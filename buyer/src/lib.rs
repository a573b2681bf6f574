//! Rents GPUs on a gpumart network, runs jobs on them, and pays for them.
//!
//! Open a [`Buyer`] and [submit](Buyer::submit) a [`JobSpec`]. The returned [`Handle`] yields the
//! job's [`Event`]s, and then its [`JobResult`] or an [`Error`]. `examples/rent.rs` is a whole
//! program. Everything that a node or a provider says is checked.
//!
//! `job` takes a job from its spec to its receipt. It finds offers through `market`, which ranks by
//! `reputation` and `measured` speeds. `rent` tries the matches until a provider takes a payment,
//! `payer` keeps paying within the `budget`, and `settle` checks the receipt. A [`Session`] is one
//! lease, whose API `client` carries `files`, `ports` and `stdio`. `jobfile` reads SkyPilot's and
//! Akash's files, and `examine` checks hardware for a job or an `audit`.
#![cfg_attr(
    not(feature = "simulation"),
    allow(unreachable_pub, reason = "the simulation uses them")
)]

mod audit;
mod background;
mod budget;
mod buyer;
mod client;
mod config;
mod copy;
mod error;
mod event;
mod examine;
mod files;
mod handle;
mod handoff;
mod image;
mod job;
mod jobfile;
mod lanes;
mod leases;
mod market;
mod measured;
mod payer;
mod ports;
mod reclaim;
mod rent;
mod reputation;
mod selection;
mod session;
mod settle;
mod showback;
#[cfg(feature = "simulation")]
pub mod simulation;
mod spec;
mod stagger;
mod stdio;
mod text;
mod trust;

pub use self::{
    audit::AuditTarget,
    background::Detached,
    buyer::{Buyer, Lease},
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, has_code, retry, within},
    config::Config,
    copy::Copied,
    error::{Error, ErrorKind},
    event::{AuditReport, Event, Stage},
    handle::{Handle, Stopper},
    job::{DEFAULT_OUT, Finished, JobResult, Preview, Trial},
    jobfile::is_job_file,
    leases::LeaseRow,
    ports::{Mapping, Ports},
    reclaim::Reclaim,
    selection::Selection,
    session::Session,
    spec::{CheckpointFolder, Input, JobSpec, Mode},
    stdio::is_closed_pipe,
    text::{amount, describe, human_bytes, show_finding},
};
