//! The code that runs inside a job's container, and the file handling that it shares with the host.
//!
//! [`init`] is every container's first process. It starts the job, and serves commands, ssh and
//! ports over its [`link`] to the worker. A pod's init also serves the [`file_api`], as the daemon
//! does for other leases. Both keep a [`workdir`] in a [`DataFolder`], within a [`disk_quota`].
//! The daemon also keeps what each buyer has uploaded in a [`file_cache`]. The file API reads
//! and writes buckets through [`internet`].
//! Init and a WASI job's process both restrict themselves with `seccomp`.

pub mod disk_quota;
pub mod file_api;
pub mod file_cache;
mod folder;
pub mod init;
pub mod internet;
pub mod link;
#[cfg(target_os = "linux")]
pub mod seccomp;
pub mod workdir;

pub use self::folder::DataFolder;
