//! Runs a container's command once for each task that the buyer sends.

use std::{convert::Infallible, time::Instant};

use gpumart_guest::link::{self, Link, Request, is_nvidia_var};
use gpumart_net::http::tunnel::{read_packet, write_packet};
use gpumart_protocol::{EndReason, Job, exec::Packet};
use tokio::time::sleep;

use super::command::not_found;
use crate::{
    job::{Outcome, poll_pause},
    worker::Worker,
};

/// Stops the job once it can take no more tasks. For a job that takes none, it returns at once.
pub(crate) async fn run_tasks(
    worker: &Worker,
    job: &Job,
    command: &[String],
    link: impl Fn() -> Option<Link>,
) {
    if job.runs_tasks {
        let Err(why) = run_each(worker, job, command, link).await;
        if why.reason == EndReason::ProviderFailed {
            worker.stop_meter();
        }
        worker.stop(why);
    }
}

async fn run_each(
    worker: &Worker,
    job: &Job,
    command: &[String],
    link: impl Fn() -> Option<Link>,
) -> Result<Infallible, Outcome> {
    let mut since = Instant::now();
    loop {
        let next = link().map(|link| Ok(worker.next_task(job, since)?.map(|task| (link, task))));
        let Some((link, mut task)) = next.transpose().map_err(|why: Outcome| why)?.flatten() else {
            sleep(poll_pause(since)).await;
            continue;
        };
        task.env.retain(|name, _| !is_nvidia_var(name) && name != "GPUMART_DEVICES");
        let request = Request::Task { command: command.to_vec(), env: task.env };
        let run = async {
            let mut stream = link.open().await?;
            if let Err(why) = link::ask::<()>(&mut stream, &request).await? {
                return Ok(Err(not_found(&why)));
            }
            // A command that has exited already takes no input.
            let _ = write_packet(&mut stream, &Packet::Input(Vec::new())).await;
            loop {
                match read_packet(&mut stream).await? {
                    Packet::Output(stream, bytes) => worker.print(stream, &bytes),
                    Packet::Exit(code) => return std::io::Result::Ok(Ok(code)),
                    _ => {}
                }
            }
        };
        let lost = |_| Outcome::provider_failed("the link to its container broke during a task");
        worker.end_task(run.await.map_err(lost)??.into())?;
        since = Instant::now();
    }
}
