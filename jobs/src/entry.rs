//! What a job's journal holds. These types are stored in the ledger, so they can only grow.
#![allow(missing_docs, reason = "each variant describes its fields")]

use std::path::PathBuf;

use gpumart_inference::{Balancing, Scaling};
use gpumart_payments::PaymentPlan;
use gpumart_protocol::{EndReason, LeaseId, PeerKey, Usdc};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// What was asked of a job when it was submitted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Rules {
    pub budget: Usdc,
    /// The time limit of each step, or of each task of a sweep.
    pub time_s: Option<u64>,
    /// How long to wait for a lease.
    pub wait_s: Option<u64>,
    /// The steps, which run one after another. Only a pipeline has several.
    pub steps: Vec<StepRules>,
    pub sweep: Option<SweepRules>,
    /// A service's first rules.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceRules>,
    pub is_box: bool,
    /// Whether its files and secrets are stored, so that another process can rent for it.
    pub is_captured: bool,
    pub notifies: bool,
}

impl Rules {
    /// Whether the job has one lease at a time, which neither a sweep nor a service has.
    pub fn is_serial(&self) -> bool {
        self.sweep.is_none() && self.service.is_none()
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct StepRules {
    /// How many more tries a task gets after a failure of its own.
    pub retries: u32,
    pub recovery: Recovery,
}

impl StepRules {
    pub const MAX_RETRIES: u32 = 100;
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SweepRules {
    pub tasks: u32,
    /// The most leases at once.
    pub parallel: u32,
    /// Whether each lease runs a set-up before its first task.
    pub has_setup: bool,
}

impl SweepRules {
    pub const MAX_PARALLEL: u32 = 64;
}

/// How many replicas a service has, and of what kind.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ServiceRules {
    pub scaling: Scaling,
    /// How many it has beyond those that its load needs, unless that is none.
    pub spare: u32,
    pub is_spot: bool,
    /// How many of a spot service's replicas are on demand all the same.
    pub base_on_demand: u32,
    /// Whether on-demand replicas stand in for spot ones that cannot be had.
    pub falls_back: bool,
    /// The most that its leases together may cost for an hour.
    pub max_hourly: Option<Usdc>,
    /// Whether it has volumes, and so never two leases at once.
    pub is_exclusive: bool,
    pub balancing: Balancing,
    /// The most requests that may be in flight or waiting.
    pub max_requests: u32,
}

impl ServiceRules {
    pub const MAX_REPLICAS: u32 = 64;
}

/// What a service's lease runs, and how it is rented.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaKind {
    pub version: u32,
    pub is_spot: bool,
}

/// The gateway at which a service has a public address.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedAt {
    /// The node's peer id.
    pub node: String,
    /// The service's address there.
    pub url: String,
}

/// When a job gets another lease, after one was cut short through no fault of the job's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovery {
    #[default]
    Never,
    /// Only if its host failed before the job began.
    IfUnstarted,
    /// From the start, if another host can take it at once.
    IfFree,
    /// Always, and it waits for a host.
    Always,
}

/// A task that a sweep's lease has been given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// The task, or `None` for the lease's set-up.
    pub task: Option<u32>,
    /// Its place among the lease's tasks, from 1.
    pub number: u64,
}

/// How a lease ended, by its checked receipt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseEnd {
    pub reason: EndReason,
    pub exit_code: Option<i32>,
    pub seconds: u64,
    pub charged: Usdc,
    /// What failed on the buyer's side, such as saving the outputs.
    pub fault: Option<Error>,
    /// The receipt's words on the reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

impl LeaseEnd {
    /// Says how it ended, with the cause if the receipt has one.
    pub fn describe(&self) -> String {
        let detail = self.detail.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
        format!("ended as `{}`{detail}", self.reason)
    }
}

/// One thing that has happened to a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "entry", rename_all = "snake_case")]
pub enum Entry {
    /// A lease's first payment is about to be signed. The plan's budget is set aside for it.
    Opening {
        lease: LeaseId,
        provider: PeerKey,
        plan: PaymentPlan,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        replica: Option<ReplicaKind>,
    },
    /// The lease's host will end it at this time, or with none, no longer plans to.
    Recalled { lease: LeaseId, ends_at: Option<u64> },
    /// That payment opened no lease, but its provider may still take what was `signed`.
    Refused { lease: LeaseId, signed: Usdc },
    /// No lease could be rented.
    NotRented { error: Error },
    /// A keeper is about to get the lease's voucher key.
    Enlisted { lease: LeaseId, keeper: String },
    /// A keeper has stopped for good, having `signed` this much.
    Dismissed { lease: LeaseId, keeper: String, signed: Usdc },
    /// A lease may spend more, or run for longer.
    Raised { lease: LeaseId, plan: PaymentPlan },
    /// Its provider has raised its time limit.
    Granted { lease: LeaseId, seconds: u64 },
    /// Its provider will not.
    Denied { lease: LeaseId, why: String },
    /// A task is about to be sent to a lease.
    Assigned { lease: LeaseId, assignment: Assignment },
    /// That task has ended, and its log and outputs are on disk.
    TaskEnded { lease: LeaseId, number: u64, exit_code: i32, ms: u64 },
    /// A lease's work folder cannot be put back as it was, so it gets no more tasks. Or a replica
    /// is not needed, and ends once it has answered its requests.
    Retired { lease: LeaseId },
    /// A replica passes its probe.
    Ready { lease: LeaseId },
    /// It no longer does.
    Unready { lease: LeaseId },
    /// A replica is given up: for a fault of its own, or with none if it is pre-empted.
    Unfit { lease: LeaseId, fault: Option<String> },
    /// A service's autoscaler wants this many replicas. Those that were `busy` then are kept first.
    Scaled {
        replicas: u32,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        busy: Vec<LeaseId>,
    },
    /// A service has new rules. A new version replaces its replicas too.
    Updated { version: u32, rules: ServiceRules },
    /// A service is shared at a gateway, or no longer is.
    Shared { at: Option<SharedAt> },
    /// A service has had all its time.
    Expired,
    /// A lease is settled, and its outputs are saved.
    Ended { lease: LeaseId, end: LeaseEnd },
    /// A lease is given up after about `seconds`. Its keepers can sign up to what is `deposited`.
    Lost { lease: LeaseId, signed: Usdc, deposited: Usdc, seconds: u64, error: Error },
    /// The withdrawal of a lost lease's deposit has begun.
    Withdrawing { lease: LeaseId },
    /// The chain has the final cost of a refused or lost lease.
    Settled { lease: LeaseId, charged: Usdc },
    /// The job gets no more leases, and fails for this reason if it needs one.
    Barred { error: Error },
    /// The job must stop for this reason.
    Failed { error: Error },
    /// Its owner has ended it.
    Cancelled,
    /// Its owner has raised its limits.
    Extended { budget: Option<Usdc>, time_s: Option<u64> },
    /// Its stored files and secrets are deleted. Its last `checkpoint` is kept, if that has more.
    WrappedUp { checkpoint: Option<PathBuf> },
    /// Its end has been posted.
    Notified,
}
