//! Supervises one pod of a started job: reconnects its link, and tracks its confirmed running time.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use gpumart_guest::link::{
    self, Link, Request, Stream,
    pod::{self, Begin, Heartbeat},
};
use gpumart_net::http::tunnel::write_packet;
use gpumart_protocol::{
    EndReason, Sales,
    exec::Packet,
    log::{Frame, MAX_FRAME_BYTES},
};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncReadExt,
    time::{sleep, timeout},
};

use super::{Bridge, OFFSETS, Pods, ResumeState};
use crate::{
    container::{environment, feed, not_found, out_of_memory},
    job::Outcome,
    kubernetes::is_ready,
};

const DRAIN_POLL: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// After this long without a heartbeat, the pod's node is checked.
const NODE_CHECK_AFTER: Duration = Duration::from_secs(10);
/// How long a running pod may send no heartbeat. The job can cause that, so the time is billed.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(120);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct PodRank<'a> {
    pods: &'a Pods<'a>,
    resume: &'a ResumeState,
    number: usize,
    since: Instant,
    link: RefCell<Option<Link>>,
    confirmed_ms: Cell<Option<u64>>,
    is_done: Cell<bool>,
    cpu_us: Cell<Option<u64>>,
    last_seen: Cell<Instant>,
}

/// The job's running time: the minimum over unfinished pods, or the maximum once all are done.
pub(super) fn metered_ms(ranks: &[PodRank<'_>]) -> Option<u64> {
    let running = ranks.iter().filter(|it| !it.is_done.get()).map(|it| it.confirmed_ms.get());
    running.min().unwrap_or_else(|| ranks.iter().filter_map(|it| it.confirmed_ms.get()).max())
}

async fn open<T: DeserializeOwned>(
    link: &Link,
    request: pod::Request,
) -> anyhow::Result<(link::Reply<T>, Stream)> {
    let ask = async {
        let mut stream = link.open().await?;
        Ok((link::ask(&mut stream, &Request::Pod(request)).await?, stream))
    };
    timeout(ANSWER_TIMEOUT, ask).await.context("it does not answer")?
}

impl<'a> PodRank<'a> {
    pub(super) fn new(
        pods: &'a Pods<'a>,
        resume: &'a ResumeState,
        number: usize,
        since: Instant,
    ) -> Self {
        let (link, confirmed_ms, is_done, cpu_us) = Default::default();
        let last_seen = Cell::new(Instant::now());
        Self { pods, resume, number, since, link, confirmed_ms, is_done, cpu_us, last_seen }
    }

    pub(super) fn link(&self) -> Option<Link> {
        self.link.borrow().clone()
    }

    pub(super) fn cpu_time(&self) -> Option<Duration> {
        self.link().and(self.cpu_us.get()).map(Duration::from_micros)
    }

    fn confirm(&self, ago_ms: u64, meter: &impl Fn()) {
        let ms = (self.since.elapsed().as_millis() as u64).saturating_sub(ago_ms);
        self.confirmed_ms.set(self.confirmed_ms.get().max(Some(ms)));
        meter();
    }

    /// Returns once this rank has ended. `meter` is called whenever more time is confirmed.
    pub(super) async fn supervise(&self, meter: &impl Fn()) -> Outcome {
        let cluster = &self.pods.cluster;
        let (mut last_fault, mut excused) = (String::new(), Instant::now());
        loop {
            let fault = match self.run_link(meter).await {
                Ok(outcome) => return outcome,
                Err(error) => format!("{error:#}"),
            };
            self.link.take();
            if fault != std::mem::replace(&mut last_fault, fault.clone()) {
                eprintln!("rank {} has no link: {fault}", self.number);
            }
            if self.last_seen.get().elapsed() >= NODE_CHECK_AFTER {
                let nodes = Api::<Node>::all(cluster.client.clone());
                match cluster.call(nodes.get_opt(&self.pods.shares[self.number].node)).await {
                    Err(_) => excused = Instant::now(),
                    Ok(found) if !found.as_ref().is_some_and(is_ready) => {
                        return Outcome::because(EndReason::HardwareFault, "its node is lost");
                    }
                    Ok(_) if self.last_seen.get().max(excused).elapsed() > HEARTBEAT_TIMEOUT => {
                        self.confirm(0, meter);
                        return Outcome::provider_failed("its container does not answer");
                    }
                    Ok(_) => {}
                }
            }
            sleep(RETRY).await;
        }
    }

    /// Runs the job over one link, until the job ends or the link breaks.
    async fn run_link(&self, meter: &impl Fn()) -> anyhow::Result<Outcome> {
        let (pods, worker) = (self.pods, self.pods.worker);
        let first = pods.bridges.borrow_mut().remove(&self.number);
        let Bridge { link, .. } = &match first {
            Some(bridge) => bridge,
            None => {
                Bridge::open(&pods.cluster, &pods.name(self.number), &self.resume.bundle).await?
            }
        };
        if let Err(why) = open::<()>(link, pod::Request::Begin(self.begin())).await?.0 {
            return Ok(not_found(&why));
        }
        self.link.replace(Some(link.clone()));
        self.confirm(u64::MAX, meter);
        let input = async {
            let (offset, mut stream) = open(link, pod::Request::Input).await.ok()?;
            match self.number {
                0 => feed(&worker.folder, offset.ok()?, &mut stream).await.ok()?,
                _ => write_packet(&mut stream, &Packet::Input(Vec::new())).await.ok()?,
            }
            Some(stream)
        };
        let stop = async {
            worker.is_stopping.cancelled().await;
            link.call::<()>(&Request::Terminate).await
        };
        tokio::select! {
            outcome = self.poll_heartbeats(link, meter) => outcome,
            Err(error) = self.follow(link) => Err(error),
            never = async { let _held = tokio::join!(input, stop); pending().await } => never,
        }
    }

    fn begin(&self) -> Begin {
        let Pods { spec, shares, .. } = self.pods;
        let ResumeState { command, cwd, addresses, .. } = self.resume;
        let devices = &shares[self.number].devices;
        let mut env = environment(spec, self.resume.image_env.as_deref(), devices, false);
        let place = [
            ("NUM_NODES", shares.len().to_string()),
            ("NODE_RANK", self.number.to_string()),
            ("NODE_IPS", addresses.join("\n")),
            ("NUM_GPUS_PER_NODE", devices.len().to_string()),
            ("TASK_ID", self.pods.worker.folder.name()),
        ];
        env.extend(place.map(|(name, value)| (format!("SKYPILOT_{name}"), value)));
        let prefix =
            if self.number == 0 { String::new() } else { format!("(rank {}) ", self.number) };
        let prefix = (shares.len() > 1).then_some(prefix);
        let (limits, grace_s) = (spec.limits, Some(spec.job.grace_s()));
        let command = if spec.job.runs_tasks { Vec::new() } else { command.clone() };
        Begin { command, env, cwd: cwd.clone(), prefix, limits, grace_s }
    }

    fn offset(&self) -> u64 {
        self.pods.offsets.borrow()[self.number]
    }

    async fn follow(&self, link: &Link) -> anyhow::Result<()> {
        let (Pods { worker, offsets, .. }, mut unframed) = (self.pods, Vec::new());
        let mut stream = open::<()>(link, pod::Request::Follow(self.offset())).await?.1;
        loop {
            unframed.reserve(MAX_FRAME_BYTES);
            if stream.read_buf(&mut unframed).await? == 0 {
                bail!("its output stream closed early");
            }
            for frame in Frame::drain(&mut unframed)? {
                worker.print(frame.stream, &frame.bytes);
                offsets.borrow_mut()[self.number] += frame.encoded_len();
            }
            worker.folder.replace(OFFSETS, offsets)?;
        }
    }

    async fn poll_heartbeats(&self, link: &Link, meter: &impl Fn()) -> anyhow::Result<Outcome> {
        let (Pods { worker, spec, .. }, mut knows_exit) = (self.pods, false);
        let notice = worker.folder.work().join(Sales::NOTICE_FILE);
        loop {
            let request = pod::Request::Heartbeat { has_notice: notice.exists(), knows_exit };
            let heartbeat: Heartbeat = open(link, request).await?.0.map_err(|why| anyhow!(why))?;
            self.last_seen.set(Instant::now());
            self.cpu_us.set(heartbeat.cpu_us);
            knows_exit = heartbeat.exit.is_some();
            // The heartbeat is the first notice, as the kubelet reports an eviction late.
            if heartbeat.is_evicted {
                let why = "Kubernetes has stopped its pod";
                self.pods.end_job(Outcome::because(EndReason::Evicted, why));
            } else if let Some(why) = &heartbeat.disk_excess {
                self.confirm(0, meter);
                self.pods.end_job(Outcome::because(EndReason::DiskLimit, why));
            }
            let is_stopping =
                worker.stopping.get().is_some() && heartbeat.is_terminating.unwrap_or(true);
            let is_over = |(code, _): &(u8, u64)| *code != 0 || !spec.job.keep_alive || is_stopping;
            let exit = heartbeat.exit.filter(|it| is_over(it) && !heartbeat.is_saving);
            let Some((code, ago_ms)) = exit else {
                self.confirm(0, meter);
                let has_no_command = self.resume.command.is_empty() || spec.job.runs_tasks;
                if is_stopping && has_no_command && !heartbeat.is_saving {
                    return Ok(EndReason::Stopped.into());
                }
                continue;
            };
            self.is_done.set(code == 0);
            self.confirm(ago_ms, meter);
            let drained = async {
                while self.offset() < heartbeat.spooled {
                    sleep(DRAIN_POLL).await;
                }
            };
            let _ = timeout(DRAIN_TIMEOUT, drained).await;
            return Ok(match (code, heartbeat.memory_kills) {
                (1.., 1..) => out_of_memory(&spec.limits, Some(code.into())),
                _ => Outcome::exited(code.into()),
            });
        }
    }
}
