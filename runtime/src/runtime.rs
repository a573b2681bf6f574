//! The interface that each way of running a job implements.

use async_trait::async_trait;
use gpumart_net::http::ApiError;
use gpumart_protocol::{Image, Job};

use crate::{
    container::Containers,
    job::{JobFolder, Outcome, Spec},
    worker::{Capabilities, Worker},
};

/// A way to run a job. [`RuntimeConfig::runtimes`](crate::RuntimeConfig::runtimes) lists a host's.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// The names under which a host announces it.
    fn names(&self) -> &'static [&'static str];

    /// Whether it can run this job.
    fn accepts(&self, job: &Job) -> bool;

    /// How the worker and the daemon must treat its jobs.
    fn capabilities(&self) -> Capabilities;

    /// The operator's rules for images and networks, if it runs containers.
    fn container_settings(&self) -> Option<&Containers> {
        None
    }

    /// Refuses, before any payment, an image of this size that would take too long to pull.
    async fn check_pull(&self, _image: &Image, _bytes: u64) -> Result<(), ApiError> {
        Ok(())
    }

    /// Refuses a job whose models it cannot supply, and returns the size of those that it lacks.
    fn check_models(&self, job: &Job) -> Result<u64, ApiError> {
        let refusal = || ApiError::conflict("no_models", "here a model must be one of the mounts");
        job.shared_models().next().map_or(Ok(0), |_| Err(refusal()))
    }

    /// Runs a job to its end on the calling thread, and starts the worker's meter when it begins.
    /// An error is an outcome too, which lets a step that fails end the job with `?`.
    fn run(&self, worker: &Worker, spec: &Spec) -> Result<Outcome, Outcome>;

    /// Removes what an ended job has left outside its folder. It is called until it succeeds.
    fn clear(&self, _folder: &JobFolder) -> anyhow::Result<()> {
        Ok(())
    }
}
