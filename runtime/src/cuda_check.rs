//! Checks that CUDA starts on some hardware. It uses a separate worker, since a driver can hang.

use std::{
    fs,
    io::Read,
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail, ensure};
use gpumart_protocol::{Job, Limits, printable};

use crate::{
    config::RuntimeConfig,
    job::{Hardware, JobFolder, Spec},
    task::WorkerTask,
};

/// Without persistence mode, a host of eight large cards takes tens of seconds.
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);
const LIMITS: Limits = Limits { seconds: 1, memory_mib: 1, disk_mib: 1, output_mib: 1 };

/// Which kinds of job can use CUDA.
pub enum CudaSupport {
    /// Both containers and WASI jobs can use it.
    Works,
    /// Containers can use it, but WASI jobs cannot, for the given reason.
    OnlyUnconfined(String),
}

impl RuntimeConfig {
    /// Starts CUDA as a WASI job would and, if that fails, as a container would. It blocks.
    pub fn check_cuda(&self, hardware: &Hardware) -> Result<CudaSupport, String> {
        let Err(why) = self.start_cuda(hardware, WorkerTask::CheckConfined) else {
            return Ok(CudaSupport::Works);
        };
        self.start_cuda(hardware, WorkerTask::Check).map(|()| CudaSupport::OnlyUnconfined(why))
    }

    /// Runs one check task in a worker and waits for it. The error says why CUDA did not start.
    pub fn start_cuda(&self, hardware: &Hardware, task: WorkerTask) -> Result<(), String> {
        let run = || {
            let scratch = tempfile::tempdir_in(self.modules.with_file_name(""))?;
            let folder = JobFolder::at(scratch.path().to_owned());
            fs::create_dir(folder.work())?;
            folder.replace("spec.json", &Spec::new(Job::default(), LIMITS, hardware.clone()))?;
            folder.replace("site.json", self)?;
            let mut command = self.command(&folder, Some(task))?.into_std();
            let mut worker = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            let began = Instant::now();
            let status = loop {
                match worker.try_wait()? {
                    Some(status) => break status,
                    None if began.elapsed() < TIMEOUT => sleep(POLL),
                    None => {
                        // A worker that is stuck in the kernel may never exit, so wait elsewhere.
                        let _ = worker.kill();
                        std::thread::spawn(move || worker.wait());
                        bail!("the driver does not answer");
                    }
                }
            };
            let mut why = String::new();
            worker.stdout.take().ok_or(anyhow!("it has no output"))?.read_to_string(&mut why)?;
            ensure!(why.is_empty(), "{}", why.trim());
            ensure!(status.success(), "the check ended with {status}");
            Ok(())
        };
        run().map_err(|error: anyhow::Error| printable(&format!("{error:#}")))
    }
}
