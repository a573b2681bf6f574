//! The requests that a worker sends only to pods.
//!
//! This link passes through the API server, so it can break while the job runs, and a later worker
//! can reconnect. Each request is therefore safe to repeat, and part of the lease folder's format.

use std::{collections::BTreeMap, path::PathBuf};

use gpumart_protocol::Limits;
use serde::{Deserialize, Serialize};

/// A pod's volume, which is laid out like a lease's folder.
pub const DATA_FOLDER: &str = "/.gpumart-data";
/// A pod that no worker has reached for this long ends itself.
pub const ORPHAN_TIMEOUT_S: u64 = 3600;
/// The name of a file in the volume whose creation makes the keeper container exit.
pub const DISMISSED: &str = "dismissed";

/// A request to a pod's agent.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Uploads the work folder. The packed folder follows, and then a second reply.
    Unpack,
    /// The same for a volume that is mounted at this path.
    UnpackAt(PathBuf),
    /// Starts the job. A repeat starts nothing and gets the same reply.
    Begin(Begin),
    /// The job's output follows, in frames, from this offset on.
    Follow(u64),
    /// The reply is how much of standard input has arrived. Packets with the rest follow.
    Input,
    /// The reply is a [`Heartbeat`], after a moment or at the job's exit.
    #[serde(rename = "pulse")]
    Heartbeat {
        /// Whether to create the notice file in the work folder.
        has_notice: bool,
        /// Whether the worker already knows of the exit, so that the reply need not hurry.
        knows_exit: bool,
    },
    /// One HTTP request for a route of the work folder follows.
    Files(Limits),
    /// Ends the job's container.
    Quit,
}

/// The parameters for starting a pod's job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Begin {
    /// The program and its arguments, or empty for none.
    pub command: Vec<String>,
    /// Variables to add to the container's.
    pub env: BTreeMap<String, String>,
    /// The working folder.
    pub cwd: PathBuf,
    /// Set if several pods share the log: output is then sent in whole lines, with this prefix.
    pub prefix: Option<String>,
    /// The lease's limits.
    pub limits: Limits,
    /// The job's grace period when Kubernetes stops the pod.
    pub grace_s: Option<u64>,
}

/// A pod's periodic status report.
#[derive(Serialize, Deserialize)]
pub struct Heartbeat {
    /// The command's exit code, and how many milliseconds ago it exited.
    pub exit: Option<(u8, u64)>,
    /// The length of the framed output.
    pub spooled: u64,
    /// The container's CPU time so far.
    pub cpu_us: Option<u64>,
    /// How many processes the kernel has killed for memory.
    pub memory_kills: u64,
    /// Whether Kubernetes is stopping the pod.
    pub is_evicted: bool,
    /// Whether its processes have been sent `SIGTERM`.
    pub is_terminating: Option<bool>,
    /// Whether some of them are still running after that signal.
    #[serde(default)]
    pub is_saving: bool,
    /// The disk limit that its files have exceeded, as a message.
    pub disk_excess: Option<String>,
}
