//! Supervises a running container: its command's streams, its disk use, and why it ended.

use std::{
    future::pending,
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use gpumart_guest::link::{self, Request};
use gpumart_net::http::tunnel::read_packet;
use gpumart_protocol::{EndReason, Job, exec::Packet};
use tokio::time::sleep;

use super::sandbox::Container;
use crate::{
    container::{feed, out_of_memory},
    job::Outcome,
    worker::Worker,
};

/// The engine measures more slowly than we measure the work folder.
const MEASURE_EVERY: Duration = Duration::from_secs(1);
const STATE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn lost(worker: &Worker, container: &Container<'_>) -> Outcome {
    match tokio::time::timeout(STATE_TIMEOUT, container.last_state()).await {
        Ok(Some(state)) if state.oom_killed == Some(true) => out_of_memory(&worker.limits, None),
        _ => Outcome::provider_failed("the container or its engine was stopped"),
    }
}

pub(super) struct Running<'a> {
    pub(super) worker: &'a Worker,
    pub(super) job: &'a Job,
    pub(super) container: &'a Container<'a>,
    /// Whether the worker can measure its changes to the image. If not, the engine is asked.
    pub(super) is_measured: bool,
}

impl Running<'_> {
    pub(super) async fn supervise(&self, command: Option<link::Stream>) -> Outcome {
        let (worker, link) = (self.worker, &self.container.link);
        let is_busy = &std::cell::Cell::new(command.is_some());
        let follow = async {
            if let Some(stream) = command
                && let Some(outcome) = self.follow(stream, || is_busy.set(false)).await
            {
                return outcome;
            }
            link.closed().await;
            lost(worker, self.container).await
        };
        let stop = async {
            worker.is_stopping.cancelled().await;
            // The reply comes once every process has saved its work and ended.
            let _ = link.call::<()>(&Request::Terminate).await;
            if is_busy.get() { pending().await } else { EndReason::Stopped.into() }
        };
        tokio::select! {
            outcome = follow => outcome,
            outcome = stop => outcome,
        }
    }

    /// Feeds the command and logs it. `None` if its stream ends and the job does not.
    async fn follow(&self, stream: link::Stream, on_exit: impl Fn()) -> Option<Outcome> {
        let (mut from, mut to) = tokio::io::split(stream);
        let feed = feed(&self.worker.folder, 0, &mut to);
        let stays_up = || self.job.keep_alive && self.worker.stopping.get().is_none();
        let log = async {
            loop {
                match read_packet(&mut from).await.ok()? {
                    Packet::Output(stream, bytes) => self.worker.print(stream, &bytes),
                    Packet::Exit(0) if stays_up() => on_exit(),
                    Packet::Exit(_) if stays_up() && self.worker.folder.quiesced().exists() => {
                        on_exit()
                    }
                    Packet::Exit(code) => return Some(self.exited(code.into()).await),
                    _ => {}
                }
            }
        };
        tokio::select! {
            outcome = log => outcome,
            never = async { drop(feed.await); pending().await } => never,
        }
    }

    async fn exited(&self, code: i32) -> Outcome {
        if code != 0 {
            let kills = self.container.link.call::<u64>(&Request::MemoryKills);
            if let Ok(Ok(1..)) = tokio::time::timeout(STATE_TIMEOUT, kills).await {
                return out_of_memory(&self.worker.limits, Some(code));
            }
            // A write past the file size limit kills the writer, so check the disk usage.
            let _ = tokio::time::timeout(MEASURE_EVERY, self.measure_once()).await;
        }
        Outcome::exited(code)
    }

    async fn measure_once(&self) {
        if !self.is_measured
            && let Ok(bytes) = self.container.layer_bytes().await
        {
            self.worker.disk.by_engine.store(bytes, Ordering::Relaxed);
        }
    }

    pub(super) async fn measure(&self) {
        let mut pause = MEASURE_EVERY;
        if self.is_measured {
            return;
        }
        loop {
            sleep(pause).await;
            let began = Instant::now();
            self.measure_once().await;
            pause = MEASURE_EVERY.max(began.elapsed() * 10);
        }
    }
}
