//! The worker: the process that runs one lease's job, and outlives the provider's daemon.
//!
//! The daemon and the worker share only a lease's folder, which [`job`] describes. [`run`] is the
//! process's entry point. It selects a [`Runtime`] from the [`RuntimeConfig`], and `worker` meters
//! the job and enforces its limits. The runtimes are `wasi`, [`docker`] and [`kubernetes`]; the
//! last two share [`container`]. `cuda` serves WASI jobs, `prove` and `cuda_check`.

mod config;
mod confine;
pub mod container;
mod cuda;
mod cuda_check;
pub mod docker;
mod entry;
pub mod job;
pub mod kubernetes;
mod prove;
mod runtime;
mod select;
mod task;
mod wasi;
mod worker;

pub use self::{
    config::RuntimeConfig, cuda::has_cublas, cuda_check::CudaSupport, entry::run, runtime::Runtime,
    task::WorkerTask, worker::Capabilities,
};
