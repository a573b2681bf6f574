//! The helper modes of the worker process.

use std::{os::unix::process::CommandExt, path::Path, process::Command};

use crate::job::JobFolder;

/// What a worker process can be started to do, other than supervising its job.
#[derive(Debug, Clone, Copy, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum WorkerTask {
    /// Compile the job's WASI program, as a child of its worker.
    Compile,
    /// Run the job's WASI program, as a child of its worker.
    Wasi,
    /// Remove the job's container.
    Clear,
    /// Answer challenges for the lease's devices.
    Prove,
    /// Start CUDA on its devices, and print why that fails if it does.
    Check,
    /// Like `Check`, but confined as a WASI job is.
    CheckConfined,
}

impl WorkerTask {
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    /// Runs the task in this same executable, even if an upgrade has replaced its file.
    pub(crate) fn command(self, folder: &JobFolder) -> Command {
        let running = Path::new("/proc/self/exe");
        let own = std::env::current_exe().ok().filter(|_| !running.exists());
        let mut command = Command::new(own.as_deref().unwrap_or(running));
        command.arg0("gpumart").arg("worker").arg(folder.path()).arg(self.name());
        command
    }
}

/// Skips exit handlers, because the driver's could wait for a CUDA kernel that never ends.
#[allow(unsafe_code)]
pub(crate) fn exit_at_once(failed: bool) -> ! {
    // SAFETY: it takes a number, and all that had to be written has been.
    unsafe { libc::_exit(failed.into()) }
}
