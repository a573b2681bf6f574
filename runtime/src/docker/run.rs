//! Running a job as a container, from the pull to its exit code.

pub(super) mod door;
mod mounts;
mod processors;
pub(super) mod running;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    future::pending,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use bollard::models::ImageConfig;
use gpumart_protocol::{EndReason, Job, Label};
use tokio::{runtime, time::sleep};

use self::{
    door::Door,
    running::{Running, lost},
};
use super::Worker;
use crate::{
    container::{Engine, Plan, is_nvidias, is_withheld},
    job::{JobFolder, Outcome, Spec},
    link::{self, Request},
    site::Site,
    workdir,
};

/// As a shell exits for a command that it cannot find.
const NOT_FOUND: i32 = 127;
const GUARD_EVERY: Duration = Duration::from_secs(5);
const CLEAR_RETRY: Duration = Duration::from_secs(2);

/// Libraries start a thread for each processor that they see, and a lease has a quota of only some.
const THREAD_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"];
/// Python holds back what it prints to a pipe, and loses it if it is killed.
const PYTHON_DEFAULT: (&str, &str) = ("PYTHONUNBUFFERED", "1");
/// NCCL 2.24 to 2.26.4 otherwise needs `SYS_NICE`, which no job has.
const NCCL_DEFAULT: (&str, &str) = ("NCCL_CUMEM_HOST_ENABLE", "0");

/// The whole cause goes to the worker's log. The buyer gets its start, without this host's paths.
pub(super) fn failed(error: anyhow::Error) -> Outcome {
    eprintln!("{error:#}");
    let words = error.to_string();

    let is_shown = |word: &&str| !word.contains('/') || word.starts_with("/dev/");
    let words: Vec<_> =
        words.split(' ').map(|word| Some(word).filter(is_shown).unwrap_or("…")).collect();
    Outcome::because(
        EndReason::ProviderFailed,
        &format!("cannot start the container: {}", words.join(" ")),
    )
}

pub(super) fn run(job: impl Future<Output = Result<Outcome, Outcome>>) -> Outcome {
    let runtime = match runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return failed(error.into()),
    };
    let outcome = runtime.block_on(job).unwrap_or_else(|outcome| outcome);
    // A measure that is under way must not keep the meter running.
    runtime.shutdown_background();
    outcome
}

pub(super) async fn start(worker: &Worker, spec: &Spec, site: Site) -> Result<Outcome, Outcome> {
    let (job, folder, name) = (&spec.job, &worker.folder, worker.folder.name());
    let setup = site.containers.zip(job.image.as_ref()).context("this host runs none any more");
    let (setup, image) = setup.map_err(failed)?;
    let engine =
        Engine::connect(setup).await.context("its engine does not answer").map_err(failed)?;
    File::create(folder.container()).map_err(|error| failed(error.into()))?;
    // A pull can be cut short. What makes something is finished, or it could not be removed.
    let pull = async {
        tokio::select! {
            pulled = engine.pull(image, job.registry.as_ref(), |it| worker.progress().pull = Some(it)) => pulled,
            () = told_to_stop(worker) => Err(EndReason::Stopped.into()),
        }
    };
    let (image, network) = tokio::join!(pull, engine.create_network(&name));
    let (image, ()) = (image?, network.map_err(failed)?);
    engine.trim_images().await;
    worker.progress().pull = None;
    let (command, cwd) = invocation(job, &image.config)?;

    let mounts = &mounts::take_out(folder, job)
        .map_err(|why| Outcome::because(EndReason::BadProgram, &format!("{why:#}")))?;
    let again = job.work_mount.clone().map(|target| (folder.work(), target));
    let all_mounts = Vec::from_iter(again.into_iter().chain(mounts.iter().cloned()));
    let plan = Plan {
        name: &name,
        folder: &folder.0,
        image: &image,
        hardware: &spec.hardware,
        limits: spec.limits,
        mounts: &all_mounts,
        grace_s: job.grace_s(),
    };
    let container = engine
        .start_or_blame(&plan)
        .await
        .map_err(|(reason, error)| Outcome { reason, ..failed(error) })?;
    let prepared = async {
        let mut layers = container.layers().await?;
        workdir::hand_over(&folder.work(), container.owner)?;
        if !mounts.is_empty() {
            workdir::hand_over(&folder.mounts(), container.owner)?;
            layers.folders.push(folder.mounts());
        }
        let is_enforced = worker.disk.include(layers.folders, layers.processes) && layers.is_whole;
        anyhow::Ok((
            container.link.open().await?,
            Door::open(folder)?,
            layers.is_whole,
            is_enforced,
        ))
    };
    let (mut stream, door, is_measured, is_enforced) = prepared.await.map_err(failed)?;
    let processors = processors::choose(folder, spec.hardware.cpu_millis)
        .map_err(|error| failed(error.into()))?;
    let restraints = Request::Restrain { processors, may_preallocate: is_enforced };
    container.link.call::<()>(&restraints).await.map_err(|error| failed(error.into()))?;
    if worker.stopping.get().is_some() {
        return Err(EndReason::Stopped.into());
    }
    worker.start();
    let (has_command, env) = (
        !command.is_empty(),
        environment(spec, image.config.env.as_deref(), &spec.hardware.devices, true),
    );
    match link::ask::<()>(&mut stream, &Request::Start { command, env, cwd }).await {
        Ok(Ok(())) => {}
        Ok(Err(why)) => return Err(not_found(&why)),
        Err(_) => return Err(lost(worker, &container).await),
    }
    let running = Running { worker, job, container: &container, is_measured };
    let upkeep = async {
        let guard = async {
            if engine.setup.chosen.internet.is_none() {
                pending::<()>().await;
            }
            loop {
                sleep(GUARD_EVERY).await;
                if let Err(error) = engine.guard(&name).await {
                    eprintln!("{error:#}");
                    return Outcome::because(EndReason::ProviderFailed, "its firewall is gone");
                }
            }
        };
        let rest = async {
            let (idle, serve) = (
                door.watch_idle(worker, job, async || container.cpu_time().await),
                door.serve(|| Some(container.link.clone())),
            );
            tokio::join!(running.measure(), idle, serve);
        };
        tokio::select! {
            outcome = guard => outcome,
            () = rest => pending().await,
        }
    };
    Ok(tokio::select! {
        outcome = running.attend(has_command.then_some(stream)) => outcome,
        outcome = upkeep => outcome,
    })
}

pub(super) fn not_found(why: &str) -> Outcome {
    Outcome { exit_code: Some(NOT_FOUND), ..Outcome::because(EndReason::BadProgram, why) }
}

pub(super) async fn told_to_stop(worker: &Worker) {
    worker.is_stopping.cancelled().await;
}

/// The words and the folder to start in, by Docker's rules for an image's entry point.
pub(super) fn invocation(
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
        return Err(Outcome::because(
            EndReason::BadProgram,
            "neither the image nor the job has a command",
        ));
    }
    let own = Path::new("/").join(config.working_dir.as_deref().unwrap_or_default());
    let default = if is_buyers { Job::WORK_FOLDER } else { "." };
    Ok((words, own.join(job.cwd.as_deref().unwrap_or(default))))
}

/// What the job has on top of its first process's environment. `is_pinned` says whether it sees
/// only its own processors.
pub(super) fn environment(
    Spec { job, hardware, .. }: &Spec,
    of_image: Option<&[String]>,
    devices: &[Label],
    is_pinned: bool,
) -> BTreeMap<String, String> {
    let of_image = of_image.into_iter().flatten().filter_map(|pair| pair.split_once('='));
    // For one card's share, since training starts a process for each card.
    let threads =
        hardware.cpu_millis.div_ceil(1000 * devices.len().max(1) as u32).max(1).to_string();
    // `nproc` believes the first, which would then be too low. `torchrun` sets it for its own processes.
    let names = THREAD_VARIABLES.into_iter().skip((is_pinned && devices.len() > 1).into());
    let defaults = names.map(|name| (name, &*threads)).chain([PYTHON_DEFAULT, NCCL_DEFAULT]);
    let defaults = defaults.filter(|(name, _)| of_image.clone().all(|(its, _)| its != *name));
    let withheld = of_image.clone().filter(|(name, _)| is_withheld(name));
    let own = super::environment(job).map(|(name, value)| (&**name, &**value));
    let devices = crate::job::device_list(devices);
    let all = defaults.chain(withheld).chain(own).chain([("GPUMART_DEVICES", &*devices)]);
    all.filter(|(name, _)| !is_nvidias(name))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Removes a job's container, however long its engine is away: until then its device is not free.
pub(super) fn clear(folder: &JobFolder) -> anyhow::Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let (site, mut last_fault) = (folder.site()?, String::new());
    loop {
        let cleared = runtime.block_on(async {
            if let Some(chosen) = site.cluster.clone() {
                super::pods::clear(folder, chosen).await?;
            } else if let Some(setup) = site.containers.clone() {
                let engine = Engine::connect(setup).await?;
                engine.remove(&folder.name()).await?;
                engine.trim_images().await;
            }
            anyhow::Ok(())
        });
        match cleared.map_err(|error| format!("{error:#}")) {
            Err(fault) if folder.container().exists() => {
                if fault != std::mem::replace(&mut last_fault, fault.clone()) {
                    eprintln!("the container is not removed yet: {fault}");
                }
                std::thread::sleep(CLEAR_RETRY);
            }
            _ => break,
        }
    }
    runtime.shutdown_background();
    mounts::put_back(folder);
    let _ = fs::remove_dir_all(folder.0.join("kit"));
    let _ = [folder.door(), folder.container()].map(fs::remove_file);
    Ok(())
}
