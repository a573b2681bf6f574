//! Starting CUDA on a lease's kind of hardware, in a worker of its own, since a driver can hang.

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
    inventory::Card,
    job::{Hardware, JobFolder, Spec},
    rack::Instance,
    site::Site,
    worker::Task,
};

/// Without persistence mode, a host of eight large cards takes tens of seconds.
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);
const LIMITS: Limits = Limits { seconds: 1, memory_mib: 1, disk_mib: 1, output_mib: 1 };

/// How far CUDA works.
pub(crate) enum Cuda {
    Works,
    /// Containers can use it, and for this reason WASI jobs cannot.
    OnlyUnconfined(String),
}

impl Hardware {
    pub(crate) fn of_card(card: &Card, instance: Option<Instance>) -> Self {
        let vram_mib = card.profiles.first().map_or(card.vram_mib, |smallest| smallest.vram_mib);
        Self { devices: vec![card.uuid.clone()], vram_mib, instance, ..Self::default() }
    }
}

impl Site {
    /// Tries it as a WASI job would, and if that fails, as a container would. It blocks.
    pub(crate) fn check_cuda(&self, hardware: &Hardware) -> Result<Cuda, String> {
        match self.start_cuda(hardware, Task::CheckConfined) {
            Ok(()) => Ok(Cuda::Works),
            Err(why) => self.start_cuda(hardware, Task::Check).map(|()| Cuda::OnlyUnconfined(why)),
        }
    }

    pub(crate) fn start_cuda(&self, hardware: &Hardware, task: Task) -> Result<(), String> {
        let run = || {
            let scratch = tempfile::tempdir_in(self.modules.with_file_name(""))?;
            let folder = JobFolder(scratch.path().to_owned());
            fs::create_dir(folder.work())?;
            folder.replace("spec.json", &Spec::new(Job::default(), LIMITS, hardware.clone()))?;
            folder.replace("site.json", self)?;
            let mut command = self.command(&folder, Some(task))?.into_std();
            let (mut worker, began) =
                (command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?, Instant::now());
            let status = loop {
                match worker.try_wait()? {
                    Some(status) => break status,
                    None if began.elapsed() < TIMEOUT => sleep(POLL),
                    None => {
                        // One that is stuck in the kernel cannot be waited for here.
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
