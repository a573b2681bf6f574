//! Works out a container's command and environment, and passes it its input.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use bollard::models::ImageConfig;
use futures::StreamExt;
use gpumart_guest::link::{is_nvidia_var, is_withheld};
use gpumart_net::http::tunnel::write_packet;
use gpumart_protocol::{
    Job, Label, Model,
    exec::{MAX_PACKET_BYTES, Packet},
};
use tokio::{io::AsyncWrite, net::unix::pipe};
use tokio_util::io::ReaderStream;

use crate::job::{JobFolder, Outcome, Spec, device_list, job_input, job_variables};

/// Libraries start a thread for each visible processor, but a lease's quota covers only some.
const THREAD_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"];

const NOT_FOUND: i32 = 127;

/// Python buffers output to a pipe, and loses it if it is killed.
const PYTHON_DEFAULT: (&str, &str) = ("PYTHONUNBUFFERED", "1");

/// NCCL 2.24 to 2.26.4 otherwise needs `SYS_NICE`, which no job has.
const NCCL_DEFAULT: (&str, &str) = ("NCCL_CUMEM_HOST_ENABLE", "0");

/// Returns the command and working folder, by Docker's rules for an image's entry point.
pub(crate) fn invocation(
    job: &Job,
    config: &ImageConfig,
) -> Result<(Vec<String>, PathBuf), Outcome> {
    let is_buyers = !(job.command.is_empty() && job.args.is_empty());
    let [entry, default] =
        [&config.entrypoint, &config.cmd].map(|it| it.as_deref().unwrap_or_default());
    let words = match (&job.command[..], &job.args[..]) {
        ([], []) if job.keep_alive => Vec::new(),
        ([], []) => [entry, default].concat(),
        ([], args) => [entry, args].concat(),
        (command, args) => [command, args].concat(),
    };
    if words.is_empty() && !job.keep_alive {
        return Err(Outcome::bad_program("neither the image nor the job has a command"));
    }
    let own = Path::new("/").join(config.working_dir.as_deref().unwrap_or_default());
    let default = if is_buyers { Job::WORK_FOLDER } else { "." };
    Ok((words, own.join(job.cwd.as_deref().unwrap_or(default))))
}

/// The image's variables that its container must start with blank, since init must not get them.
pub(crate) fn blanked_variables(config: &ImageConfig) -> impl Iterator<Item = &str> {
    let names = config.env.iter().flatten().filter_map(|it| it.split('=').next());
    names.filter(|name| is_withheld(name) && *name != "NVIDIA_VISIBLE_DEVICES")
}

/// Returns the variables to add to init's. `is_pinned` means that the job sees only its own CPUs.
pub(crate) fn environment(
    Spec { job, hardware, .. }: &Spec,
    of_image: Option<&[String]>,
    devices: &[Label],
    is_pinned: bool,
) -> BTreeMap<String, String> {
    let of_image = of_image.into_iter().flatten().filter_map(|pair| pair.split_once('='));
    // Threads are divided among the cards, since training starts one process per card.
    let threads =
        hardware.cpu_millis.div_ceil(1000 * devices.len().max(1) as u32).max(1).to_string();
    // Skip `OMP_NUM_THREADS` if `nproc` would then report too few. `torchrun` sets it by itself.
    let names = THREAD_VARIABLES.into_iter().skip((is_pinned && devices.len() > 1).into());
    let defaults = names.map(|name| (name, &*threads)).chain([PYTHON_DEFAULT, NCCL_DEFAULT]);
    let defaults = defaults.filter(|(name, _)| of_image.clone().all(|(its, _)| its != *name));
    let withheld = of_image.clone().filter(|(name, _)| is_withheld(name));
    let own = job_variables(job).map(|(name, value)| (&**name, &**value));
    let devices = device_list(devices);
    let all = defaults.chain(withheld).chain(own).chain([("GPUMART_DEVICES", &*devices)]);
    let kept = all.filter(|(name, _)| !is_nvidia_var(name));
    let models = serde_json::to_string(&job.models).ok().filter(|_| !job.models.is_empty());
    let models = models.map(|json| (Model::VARIABLE.into(), json));
    kept.map(|(name, value)| (name.into(), value.into())).chain(models).collect()
}

pub(crate) async fn feed(
    folder: &JobFolder,
    offset: u64,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let input = pipe::Receiver::from_owned_fd(job_input(folder, offset)?)?;
    let mut chunks = ReaderStream::with_capacity(input, MAX_PACKET_BYTES / 2);
    while let Some(chunk) = chunks.next().await {
        for piece in chunk?.chunks(MAX_PACKET_BYTES) {
            write_packet(to, &Packet::Input(piece.into())).await?;
        }
    }
    write_packet(to, &Packet::Input(Vec::new())).await
}

pub(crate) fn not_found(why: &str) -> Outcome {
    Outcome { exit_code: Some(NOT_FOUND), ..Outcome::bad_program(why) }
}
