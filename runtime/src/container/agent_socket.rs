//! The socket through which the daemon reaches into a container, and the idle timeout.

use std::{
    cell::Cell,
    io,
    time::{Duration, Instant},
};

use futures::StreamExt;
use gpumart_guest::link::{self, Link, MAX_STREAMS, Reply};
use gpumart_net::{http::tunnel, server::accepted, socket};
use gpumart_protocol::{EndReason, Job};
use tokio::{net::UnixListener, time::sleep};

use crate::{
    job::{JobFolder, Outcome},
    worker::Worker,
};

/// A container that uses less than 1/50 of a processor counts as idle.
const BUSY_SHARE: u32 = 50;
const LONGEST_IDLE_CHECK: Duration = Duration::from_secs(15);

pub(crate) struct AgentSocket {
    listener: UnixListener,
    open: Cell<usize>,
    last_used: Cell<Instant>,
}

impl AgentSocket {
    pub(crate) fn open(folder: &JobFolder) -> io::Result<Self> {
        let listener = socket::listen(&folder.agent_socket())?;
        Ok(Self { listener, open: Cell::new(0), last_used: Cell::new(Instant::now()) })
    }

    /// Splices each connection to its own stream of the link, without interpreting the bytes.
    pub(crate) async fn serve(&self, link: impl Fn() -> Option<Link>) {
        let connections = accepted(|context| self.listener.poll_accept(context));
        let serve = async |mut connection| {
            if self.open.get() >= MAX_STREAMS {
                let full: Reply<()> = Err(format!("the lease has {MAX_STREAMS} connections open"));
                let _ = link::receive::<link::Request>(&mut connection).await;
                return drop(link::send(&mut connection, &full).await);
            }
            self.open.update(|open| open + 1);
            if let Some(link) = link()
                && let Ok(stream) = link.open().await
            {
                let _ = tunnel::join(connection, stream).await;
            }
            self.open.update(|open| open - 1);
            self.last_used.set(Instant::now());
        };
        connections.for_each_concurrent(2 * MAX_STREAMS, serve).await;
    }

    /// Stops a job that has had no connection, no transfer and no work for its `idle_seconds`.
    pub(crate) async fn watch_idle(
        &self,
        worker: &Worker,
        job: &Job,
        cpu_time: impl AsyncFn() -> Option<Duration>,
    ) {
        let Some(allowed) = job.idle_seconds.filter(|_| !job.runs_tasks).map(Duration::from_secs)
        else {
            return;
        };
        let (pause, mut used) = ((allowed / 4).min(LONGEST_IDLE_CHECK), None);
        while self.last_used.get().elapsed() < allowed
            || worker.folder.since_transfer().is_some_and(|it| it < allowed)
        {
            sleep(pause).await;
            let now = cpu_time().await;
            let worked = now.zip(used).map(|(now, before)| now.saturating_sub(before));
            used = now;
            // What cannot be measured counts as work.
            if self.open.get() > 0 || worked.is_none_or(|it| it >= pause / BUSY_SHARE) {
                self.last_used.set(Instant::now());
            }
        }
        let detail = format!("it had no connection and did no work for {} s", allowed.as_secs());
        worker.stop(Outcome::because(EndReason::Idle, &detail));
    }
}
