//! What a worker asks of a pod beyond what it asks of any container.
//!
//! This link passes through the API server, so it can break while the job goes on, and a later worker
//! can take it up. Each request can therefore be made again, and all are part of the lease folder's format.

use std::{collections::BTreeMap, path::PathBuf};

use gpumart_protocol::Limits;
use serde::{Deserialize, Serialize};

/// A pod's volume, which is laid out like a lease's folder.
pub(crate) const DATA_FOLDER: &str = "/.gpumart-data";
/// A pod that no worker has reached for this long ends itself.
pub(crate) const PATIENCE_S: u64 = 3600;
/// A file in the volume, at which the keeper exits.
pub(crate) const DISMISSED: &str = "dismissed";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// The work folder follows, packed, and then a second reply.
    Unpack,
    /// Starts the job, unless that has been done. The reply stays the same.
    Begin(Begin),
    /// The job's output follows, in frames, from this offset on.
    Follow(u64),
    /// The reply is how much of standard input has arrived. Packets with the rest follow.
    Input,
    /// The reply is a [`Pulse`], after a moment or at the job's exit.
    Pulse { has_notice: bool, knows_exit: bool },
    /// One HTTP request for a route of the work folder follows.
    Files(Limits),
    /// Ends the job's container.
    Quit,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Begin {
    pub(crate) command: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) cwd: PathBuf,
    /// If several pods share the log: its output is kept to whole lines, each behind this.
    pub(crate) prefix: Option<String>,
    pub(crate) limits: Limits,
    /// What its job gets when Kubernetes stops the pod.
    #[serde(default)]
    pub(crate) grace_s: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pulse {
    /// The command's code, and how many milliseconds ago it exited.
    pub(crate) exit: Option<(u8, u64)>,
    /// The length of the framed output.
    pub(crate) spooled: u64,
    pub(crate) cpu_us: Option<u64>,
    pub(crate) memory_kills: u64,
    pub(crate) is_evicted: bool,
    /// Whether its processes have been sent `SIGTERM`, and whether some have yet to end.
    #[serde(default)]
    pub(crate) is_terminating: Option<bool>,
    #[serde(default)]
    pub(crate) is_saving: bool,
    /// Which limit its files are past.
    pub(crate) disk_excess: Option<String>,
}
