//! Chooses a job's runtime. This is the only place that knows all of them.

use gpumart_protocol::Job;

use crate::{config::RuntimeConfig, runtime::Runtime, wasi::Wasi};

impl RuntimeConfig {
    /// The runtimes of this host, in the order in which it announces them.
    pub fn runtimes(&self) -> Vec<&dyn Runtime> {
        match (&self.cluster, &self.containers) {
            (Some(cluster), _) => vec![cluster],
            (None, Some(docker)) => vec![&Wasi, docker],
            (None, None) => vec![&Wasi],
        }
    }

    /// The runtime that a job gets on this host.
    pub fn select(&self, job: &Job) -> Option<&dyn Runtime> {
        self.runtimes().into_iter().find(|runtime| runtime.accepts(job))
    }

    /// Whether this host's jobs run on other machines, and so use none of its disk while they do.
    pub fn is_remote(&self) -> bool {
        self.runtimes().iter().any(|runtime| runtime.capabilities().is_remote)
    }
}
