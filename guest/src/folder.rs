//! The layout of a lease's data, which is the same on its host and on a pod's volume.

use std::path::{Path, PathBuf};

/// The folder that holds a lease's data.
#[derive(Debug, Clone)]
pub struct DataFolder(pub PathBuf);

impl DataFolder {
    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The path of an entry in the folder.
    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// The only folder that the job sees.
    pub fn work(&self) -> PathBuf {
        self.join("work")
    }

    /// The job's output, in frames.
    pub fn log(&self) -> PathBuf {
        self.join("log")
    }

    /// Unfinished uploads.
    pub fn drafts(&self) -> PathBuf {
        self.join("drafts")
    }

    /// A marker file whose modification time is that of the last transfer or GPU activity.
    pub fn active(&self) -> PathBuf {
        self.join("active")
    }

    /// Exists once the host has deleted some of the files to make room.
    pub fn trimmed(&self) -> PathBuf {
        self.join("trimmed")
    }
}
