//! Rents GPUs on a gpumart network, runs jobs on them, and pays for them.
//!
//! Open a [`Buyer`] and [submit](Buyer::submit) a [`JobSpec`]. The returned [`Handle`] yields the
//! job's [`Event`]s, and then its [`JobResult`] or an [`Error`]. `examples/rent.rs` is a whole
//! program. Everything that a node or a provider says is checked.
//!
//! A job is a journal in the ledger, and `gpumart-jobs` decides from that what it needs next. `job` does
//! those things, in the process that submitted it or in the `engine`, which `launcher` starts. It
//! finds offers through `market`, which ranks by `reputation` and `measured` speeds. `rent` tries
//! the matches until a provider takes a payment, `payer` funds the lease, and `settle` checks the
//! receipt. A [`Session`] is one lease, whose API `gpumart-transfer` calls, for its files, `ports` and `stdio`.
//! `examine` checks hardware for a job or an
//! `audit`. `volumes` are leases that have no job. A `model` is sized before it is served, and
//! `rightsize` finds cheaper hardware afterwards.
//! `tokens` starts a proxy that buys inference, on the wallet and the ledger that `tabs` gives it.
#![cfg_attr(
    not(feature = "simulation"),
    allow(unreachable_pub, reason = "the simulation uses them")
)]

mod audit;
mod budget;
mod buyer;
mod changes;
mod config;
mod copy;
mod ending;
mod engine;
mod event;
mod examine;
mod handle;
mod handoff;
mod image;
mod job;
mod launcher;
mod leases;
mod lock;
mod market;
mod measured;
mod model;
mod payer;
mod ports;
mod reclaim;
mod rent;
mod reputation;
mod rightsize;
mod selection;
mod session;
mod settle;
mod showback;
#[cfg(feature = "simulation")]
pub mod simulation;
mod spec;
mod stagger;
mod status;
mod stdio;
mod sweep;
mod tabs;
mod text;
mod tokens;
mod trust;
mod volumes;
mod withdrawal;

use gpumart_transfer::{client, files, lanes};

pub use gpumart_inference::size::Estimate;
pub use gpumart_jobfile::{Sale, ServiceSpec, is_job_file};
pub use gpumart_jobs::{Error, ErrorKind, JobStatus};

pub use self::{
    audit::AuditTarget,
    buyer::{Buyer, Lease},
    client::{RESTART_TIMEOUT, SHORT_TIMEOUT, has_code, retry, within},
    config::Config,
    copy::Copied,
    ending::Ended,
    engine::run_engine,
    event::{AuditReport, Event, Stage, SweepProgress},
    files::is_withheld,
    handle::{Handle, Stopper},
    job::{
        DEFAULT_OUT, Detached, Extension, FailureView, Finished, JobResult, JobView, Preview,
        ServiceView, TaskView, Trial,
    },
    launcher::EngineInfo,
    leases::{BOX_WARNING_S, BoxEnd, LeaseRow},
    model::{Fit, ModelSpec, SizedModel},
    ports::{Mapping, Ports},
    selection::Selection,
    session::Session,
    spec::{CheckpointFolder, Input, JobSpec, Mode, StoppedBox},
    status::{ReplicaState, ReplicaView, ServiceStatus},
    stdio::is_closed_pipe,
    sweep::Axis,
    tabs::{TabEnv, TabLock},
    text::{amount, describe, human_bytes, new_api_key, recall_notice, rough_time, show_finding},
    tokens::{ProxySpec, TokenProxy, TokenSelection},
    volumes::{VolumeLimits, VolumeView},
    withdrawal::Reclaim,
};
