//! What the Docker and Kubernetes runtimes share.
//!
//! An image is checked against the `image_policy`, and `pin` resolves its digest at a `source`. The
//! `agent_bundle` puts this executable in the container as its first process, which starts the
//! job's `command`, or runs it for each of its `tasks`. The daemon reaches the container through the `agent_socket`.

pub(crate) mod agent_bundle;
mod agent_socket;
mod command;
mod image_policy;
mod pin;
mod settings;
mod source;
mod tasks;

pub(crate) use gpumart_net::addresses::{NOT_PUBLIC, blocked_ranges, is_local};
use gpumart_protocol::{EndReason, Limits};
use tokio::runtime;

pub(crate) use self::{
    agent_socket::AgentSocket,
    command::{blanked_variables, environment, feed, invocation, not_found},
    pin::{Pinned, cannot_pull},
    source::{Source, is_transient},
    tasks::run_tasks,
};
pub use self::{
    image_policy::{AccessPolicy, ImagePattern},
    pin::oci_arch,
    settings::{Containers, Internet, Mirror},
    source::read_logins,
};
use crate::job::Outcome;

/// Logs the whole error. The buyer gets only its outermost message, without this host's paths.
pub(super) fn failed(error: impl Into<anyhow::Error>) -> Outcome {
    let error: anyhow::Error = error.into();
    eprintln!("{error:#}");
    let words = error.to_string();
    let is_shown = |word: &str| !word.contains('/') || word.starts_with("/dev/");
    let words = Vec::from_iter(words.split(' ').map(|it| if is_shown(it) { it } else { "…" }));
    Outcome::provider_failed(&format!("cannot start the container: {}", words.join(" ")))
}

pub(crate) fn out_of_memory(limits: &Limits, exit_code: Option<i32>) -> Outcome {
    let limit = limits.memory_mib;
    let detail = format!("the job was killed for using more than its {limit} MiB of memory");
    Outcome { exit_code, ..Outcome::because(EndReason::MemoryLimit, &detail) }
}

/// Runs a future on this thread. Blocking work that it leaves behind does not hold up the return.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> anyhow::Result<T> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let output = runtime.block_on(future);
    runtime.shutdown_background();
    Ok(output)
}
