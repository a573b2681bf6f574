//! Runs a job as a container, from the pull to its exit code.

use std::{fs::File, future::pending, time::Duration};

use anyhow::Context;
use gpumart_guest::{
    link::{self, Request},
    workdir,
};
use gpumart_protocol::{EndReason, Limits};
use tokio::time::{sleep, timeout};

use super::{
    DockerConfig, Engine, mounts, processors,
    running::{Running, lost},
    sandbox::ContainerSpec,
    volumes,
};
use crate::{
    container::{AgentSocket, environment, failed, invocation, not_found, run_tasks},
    job::{Outcome, Spec},
    worker::Worker,
};

const FIREWALL_CHECK_EVERY: Duration = Duration::from_secs(5);

pub(super) async fn start(
    worker: &Worker,
    spec: &Spec,
    config: &DockerConfig,
) -> Result<Outcome, Outcome> {
    let (job, folder, name) = (&spec.job, &worker.folder, worker.folder.name());
    let image = job.image.as_ref().context("the job has no image").map_err(failed)?;
    let engine = Engine::connect(config.clone()).await.context("its engine does not answer");
    let engine = engine.map_err(failed)?;
    File::create(folder.container()).map_err(failed)?;
    // Only the pull can be cancelled. Creation calls must finish, or cleanup could miss them.
    let note = |pull| worker.progress.lock().pull = Some(pull);
    let pull = engine.pull(image, job.registry.as_ref(), note);
    let pull = worker.is_stopping.run_until_cancelled(async {
        let (image, mut models) = (pull.await?, Vec::new());
        for model in job.shared_models() {
            models.push((config.fetch_model(model, note).await?, model.path.clone()));
        }
        Ok::<_, Outcome>((image, models))
    });
    let (image, network) = tokio::join!(pull, engine.create_network(&name));
    let (image, models) = image.ok_or(EndReason::Stopped)??;
    let shared = Vec::from_iter(models.iter().map(|(it, path)| (it.folder.clone(), path.clone())));
    network.map_err(failed)?;
    engine.trim_images().await;
    worker.progress.lock().pull = None;
    let (command, cwd) = invocation(job, &image.config)?;

    folder.replace(volumes::DIGEST, &image.digest).map_err(failed)?;
    volumes::take_work(folder, spec).map_err(Outcome::bad_program)?;
    let of_volumes = volumes::mounts(folder, spec);
    let mounts = mounts::take_out(folder, job).map_err(Outcome::bad_program)?;
    let again = job.work_mount.clone().map(|target| (folder.work(), target));
    let all_mounts =
        Vec::from_iter(again.into_iter().chain(mounts.iter().chain(&of_volumes).cloned()));
    // No file may be larger than the disk, which a volume may be.
    let disk_mib = spec.volumes.iter().fold(spec.limits.disk_mib, |most, it| most.max(it.size_mib));
    let plan = ContainerSpec {
        name: &name,
        folder: folder.path(),
        image: &image,
        hardware: &spec.hardware,
        limits: Limits { disk_mib, ..spec.limits },
        mounts: &all_mounts,
        shared: &shared,
        grace_s: job.grace_s(),
    };
    let container = engine.start_or_blame(&plan).await?;
    let mut layers = container.layers().await.map_err(failed)?;
    workdir::chown_all(&folder.work(), container.owner).map_err(failed)?;
    if !mounts.is_empty() {
        workdir::chown_all(&folder.mounts(), container.owner).map_err(failed)?;
        layers.folders.push(folder.mounts());
    }
    volumes::hand_over(folder, spec, container.owner).map_err(failed)?;
    let is_enforced = worker.disk.include(layers.folders, layers.processes)
        && layers.is_whole
        && of_volumes.is_empty();
    let restore =
        timeout(config.settings.longest_pull(), volumes::restore(folder, spec, &container));
    let restored =
        worker.is_stopping.run_until_cancelled(restore).await.ok_or(EndReason::Stopped)?;
    restored
        .unwrap_or_else(|late| Err(late.into()))
        .context("cannot restore its disk")
        .map_err(Outcome::bad_program)?;
    let mut stream = container.link.open().await.map_err(failed)?;
    let agent_socket = AgentSocket::open(folder).map_err(failed)?;
    let processors = processors::choose(folder, spec.hardware.cpu_millis).map_err(failed)?;
    let restrictions = Request::Restrain { processors, may_preallocate: is_enforced };
    container.link.call::<()>(&restrictions).await.map_err(failed)?;
    if worker.stopping.get().is_some() {
        return Err(EndReason::Stopped.into());
    }
    volumes::note_started(folder, spec).map_err(failed)?;
    worker.start();
    let (command, of_tasks) =
        if job.runs_tasks { (Vec::new(), command) } else { (command, Vec::new()) };
    let has_command = !command.is_empty();
    let mut env = environment(spec, image.config.env.as_deref(), &spec.hardware.devices, true);
    if !job.models.is_empty() && config.settings.internet.is_none() {
        // Hugging Face's libraries would otherwise try the hub for a while, for each file.
        env.entry("HF_HUB_OFFLINE".to_owned()).or_insert("1".to_owned());
    }
    match link::ask::<()>(&mut stream, &Request::Start { command, env, cwd }).await {
        Ok(Ok(())) => {}
        Ok(Err(why)) => return Err(not_found(&why)),
        Err(_) => return Err(lost(worker, &container).await),
    }
    let running = Running { worker, job, container: &container, is_measured: layers.is_whole };
    let keep_firewall = async {
        loop {
            sleep(FIREWALL_CHECK_EVERY).await;
            if let Err(error) = engine.ensure_firewall(&name).await {
                eprintln!("{error:#}");
                return Outcome::provider_failed("its firewall is gone");
            }
        }
    };
    let upkeep = async {
        let idle = agent_socket.watch_idle(worker, job, async || container.cpu_time().await);
        let serve = agent_socket.serve(|| Some(container.link.clone()));
        let tasks = run_tasks(worker, job, &of_tasks, || Some(container.link.clone()));
        tokio::join!(running.measure(), idle, serve, tasks);
        pending().await
    };
    Ok(tokio::select! {
        outcome = running.supervise(has_command.then_some(stream)) => outcome,
        outcome = keep_firewall, if config.settings.internet.is_some() => outcome,
        never = upkeep => never,
    })
}
