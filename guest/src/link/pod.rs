//! What a worker asks of a pod beyond what it asks of any container.
//!
//! This link passes through the API server, so it can break while the job goes on, and a later worker
//! can take it up. Each request can therefore be made again, and all are part of the lease folder's format.

use std::{collections::BTreeMap, path::PathBuf};

use gpumart_protocol::Limits;
use serde::{Deserialize, Serialize};

/// A pod's volume, which is laid out like a lease's folder.
pub const DATA_FOLDER: &str = "/.gpumart-data";
/// A pod that no worker has reached for this long ends itself.
pub const ORPHAN_TIMEOUT_S: u64 = 3600;
/// A file in the volume, at which the keeper exits.
pub const DISMISSED: &str = "dismissed";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The work folder follows, packed, and then a second reply.
    Unpack,
    /// Starts the job, unless that has been done. The reply stays the same.
    Begin(Begin),
    /// The job's output follows, in frames, from this offset on.
    Follow(u64),
    /// The reply is how much of standard input has arrived. Packets with the rest follow.
    Input,
    /// The reply is a [`Heartbeat`], after a moment or at the job's exit.
    #[serde(rename = "pulse")]
    Heartbeat { has_notice: bool, knows_exit: bool },
    /// One HTTP request for a route of the work folder follows.
    Files(Limits),
    /// Ends the job's container.
    Quit,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Begin {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
    /// If several pods share the log: its output is kept to whole lines, each behind this.
    pub prefix: Option<String>,
    pub limits: Limits,
    /// What its job gets when Kubernetes stops the pod.
    pub grace_s: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    /// The command's code, and how many milliseconds ago it exited.
    pub exit: Option<(u8, u64)>,
    /// The length of the framed output.
    pub spooled: u64,
    pub cpu_us: Option<u64>,
    pub memory_kills: u64,
    pub is_evicted: bool,
    /// Whether its processes have been sent `SIGTERM`, and whether some have yet to end.
    pub is_terminating: Option<bool>,
    #[serde(default)]
    pub is_saving: bool,
    /// Which limit its files are past.
    pub disk_excess: Option<String>,
}
