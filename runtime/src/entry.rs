//! The worker process's entry point.

use std::{fs, path::Path, process, sync::Arc, thread, time::Duration};

use gpumart_net::socket;

use crate::{
    confine, cuda,
    job::{JobFolder, Outcome, Status},
    prove,
    task::{WorkerTask, exit_at_once},
    wasi,
    worker::Worker,
};

const CLEAR_RETRY: Duration = Duration::from_secs(2);

/// Runs the job in a lease's folder to its end, or a task, and exits. Call it outside any async
/// runtime, while the process has one thread.
pub fn run(folder: &Path, task: Option<WorkerTask>) -> ! {
    let folder = JobFolder::at(folder.to_owned());
    let done = match task {
        None => supervise(folder),
        Some(WorkerTask::Compile) => wasi::modules::compile(&folder),
        Some(WorkerTask::Wasi) => wasi::process::run(&folder),
        Some(WorkerTask::Clear) => clear(&folder),
        Some(WorkerTask::Prove) => prove::run(&folder),
        Some(task @ (WorkerTask::Check | WorkerTask::CheckConfined)) => {
            let checked = check(&folder, matches!(task, WorkerTask::CheckConfined));
            exit_at_once(checked.inspect_err(|why| println!("{why:#}")).is_err())
        }
    };
    let done = done.inspect_err(|error| eprintln!("the worker failed: {error:#}"));
    process::exit(done.is_err().into())
}

fn check(folder: &JobFolder, is_confined: bool) -> anyhow::Result<()> {
    let (spec, config) = (folder.spec()?, folder.config()?);
    if is_confined {
        confine::yield_to_daemon();
        confine::limit_memory(&spec.limits);
        let is_enforced = confine::restrict(folder, &spec.hardware, &config)?;
        anyhow::ensure!(is_enforced, "this host's kernel cannot confine a worker");
    }
    cuda::check(&spec.hardware.cuda_devices())
}

fn supervise(folder: JobFolder) -> anyhow::Result<()> {
    let (mut spec, config) = (folder.spec()?, folder.config()?);
    let Some(capabilities) = config.select(&spec.job).map(|it| it.capabilities()) else {
        let why = Outcome::provider_failed("this host no longer runs such jobs");
        return Ok(folder.write_status(&Status { outcome: Some(why), ..Status::default() })?);
    };
    folder.take_secrets(&mut spec.job, capabilities.rereads_secrets)?;
    let worker = Arc::new(Worker::open(folder, &spec, capabilities)?);
    confine::yield_to_daemon();
    if !capabilities.is_remote {
        let own = worker.clone();
        thread::spawn(move || own.finish(own.disk.watch()));
    }
    let (wakes, watcher) = (socket::listen_blocking(&worker.folder.wake())?, thread::current());
    thread::spawn(move || wakes.incoming().map_while(Result::ok).for_each(|_| watcher.unpark()));
    let own = worker.clone();
    let job = thread::spawn(move || {
        let runtime = config.select(&spec.job).expect("it was selected above");
        let (Ok(outcome) | Err(outcome)) = runtime.run(&own, &spec);
        own.stop_meter();
        let over_limit = (!capabilities.is_remote).then(|| own.disk.measure().err()).flatten();
        own.finish(over_limit.unwrap_or(outcome))
    });
    worker.watch(|| !job.is_finished())
}

/// Removes a job's container, retrying while the engine is down: its devices are busy until then.
fn clear(folder: &JobFolder) -> anyhow::Result<()> {
    let (config, mut last_fault) = (folder.config()?, String::new());
    while let Err(error) = config.runtimes().iter().try_for_each(|runtime| runtime.clear(folder))
        && folder.container().exists()
    {
        let fault = format!("{error:#}");
        if fault != last_fault {
            eprintln!("the container is not removed yet: {fault}");
        }
        last_fault = fault;
        thread::sleep(CLEAR_RETRY);
    }
    let _ = fs::remove_dir_all(folder.join("kit"));
    let _ = [folder.agent_socket(), folder.container()].map(fs::remove_file);
    Ok(())
}
