//! The files that volumes and stopped boxes add to a lease's folder.

use std::path::PathBuf;

use gpumart_protocol::LeaseId;
use serde::{Deserialize, Serialize};

use super::JobFolder;

/// A volume that a job uses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    /// The volume's lease.
    pub lease: LeaseId,
    /// Where it is mounted. With none, it holds the disk of the box that this lease starts again.
    pub path: Option<String>,
    /// The most that it may hold.
    pub size_mib: u64,
}

impl JobFolder {
    /// The name of a box's changes to its image, in its own folder and then in its volume.
    pub const LAYER: &str = "disk.tar";

    /// The folder of another lease on this host.
    pub fn beside(&self, id: LeaseId) -> Self {
        Self::of(self.path().parent().unwrap_or(self.path()), id)
    }

    /// Exists if the lease is a volume.
    pub fn volume(&self) -> PathBuf {
        self.join("volume")
    }

    /// Exists once a volume's files are no longer wanted.
    pub fn deleted(&self) -> PathBuf {
        self.join("deleted")
    }

    /// Where a volume has a stopped box's work folder.
    pub fn stopped_work(&self) -> PathBuf {
        self.work().join("work")
    }

    /// Exists once a box's processes have been ended, so that its disk can be saved.
    pub(crate) fn quiesced(&self) -> PathBuf {
        self.join("quiesced")
    }
}
