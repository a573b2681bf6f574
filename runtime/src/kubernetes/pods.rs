//! Running a job as a pod on each of its nodes.
//!
//! `launch` starts the pods, and each `rank` then keeps a link to one pod. `status` interprets what
//! Kubernetes reports, and `removal` fetches the files and deletes the pods. A worker that finds
//! the job already started resumes where the previous worker stopped.

mod launch;
mod rank;
mod removal;
mod status;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    future::pending,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::{StreamExt, stream::FuturesUnordered};
use gpumart_guest::link::Link;
use gpumart_net::clock;
use gpumart_protocol::EndReason;
use k8s_openapi::api::core::v1::Pod;
use kube::{api::AttachedProcess, runtime::watcher};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::rank::PodRank;
pub(super) use self::removal::clear;
use super::{
    Cluster, Kubernetes,
    manifest::{self, NodeShare},
    reflector::Reflector,
};
use crate::{
    container::{AgentSocket, failed, run_tasks},
    job::{Outcome, Spec},
    worker::Worker,
};

const RESUME_FILE: &str = "pods.json";
const OFFSETS: &str = "offsets.json";

/// What a later worker needs to resume the job, besides the lease's own files.
#[derive(Serialize, Deserialize)]
struct ResumeState {
    at_ms: u64,
    /// The command that starts this executable in a pod.
    #[serde(rename = "kit")]
    bundle: Vec<String>,
    command: Vec<String>,
    cwd: PathBuf,
    image_env: Option<Vec<String>>,
    /// Each rank's pod IP.
    addresses: Vec<String>,
}

struct Pods<'a> {
    worker: &'a Worker,
    spec: &'a Spec,
    cluster: Cluster,
    shares: Vec<NodeShare>,
    seen: watch::Sender<Reflector<Pod>>,
    /// The upload's bridges by rank, reused because opening new ones would cost the buyer time.
    bridges: RefCell<BTreeMap<usize, Bridge>>,
    /// How much of each rank's output is in the log.
    offsets: RefCell<Vec<u64>>,
}

struct Bridge {
    link: Link,
    _process: AttachedProcess,
}

impl Bridge {
    async fn open(cluster: &Cluster, pod: &str, bundle: &[String]) -> anyhow::Result<Self> {
        let command = [bundle, &["bridge".to_owned()]].concat();
        let mut process = cluster.exec(pod, manifest::JOB, command).await?;
        let (from, to) = process.stdout().zip(process.stdin()).context("it has no streams")?;
        Ok(Self { link: Link::over(tokio::io::join(from, to)), _process: process })
    }
}

pub(super) async fn start(
    worker: &Worker,
    spec: &Spec,
    settings: Kubernetes,
) -> Result<Outcome, Outcome> {
    let cluster = Cluster::open(settings).await.map_err(failed)?;
    let shares = NodeShare::all(&spec.hardware);
    let offsets = worker.folder.read(OFFSETS).unwrap_or_else(|| vec![0; shares.len()]).into();
    let (seen, bridges) = (watch::Sender::default(), RefCell::default());
    let pods = Pods { worker, spec, cluster, shares, seen, bridges, offsets };
    let filter = watcher::Config::default().labels(&manifest::selector(&worker.folder.name()));
    let own = (pods.cluster.api(), filter);
    tokio::select! {
        outcome = pods.run() => outcome,
        () = pods.cluster.reflector(own, |pod| pod, &pods.seen) => pending().await,
    }
}

impl Pods<'_> {
    async fn run(&self) -> Result<Outcome, Outcome> {
        let Worker { folder, is_stopping, .. } = self.worker;
        let resume = match folder.read(RESUME_FILE) {
            Some(resume) => resume,
            None => {
                let launched = is_stopping.run_until_cancelled(self.launch()).await;
                launched.ok_or(EndReason::Stopped)??
            }
        };
        let opened = folder.replace(RESUME_FILE, &resume).and_then(|()| AgentSocket::open(folder));
        let agent_socket = opened.map_err(failed)?;
        let passed = Duration::from_millis(clock::now_ms().saturating_sub(resume.at_ms));
        let since = Instant::now().checked_sub(passed).unwrap_or_else(Instant::now);
        self.worker.progress.lock().started = Some(since);

        let numbers = 0..self.shares.len();
        let ranks = Vec::from_iter(numbers.map(|it| PodRank::new(self, &resume, it, since)));
        let confirm = || {
            let mut progress = self.worker.progress.lock();
            let ms = rank::metered_ms(&ranks).filter(|_| progress.ended.is_none());
            progress.confirmed_ms = progress.confirmed_ms.max(ms);
        };
        let mut running =
            FuturesUnordered::from_iter(ranks.iter().map(|it| it.supervise(&confirm)));
        let job = async {
            let mut last = Outcome::from(EndReason::ProviderFailed);
            // As in SkyPilot, one failed rank ends them all.
            while let Some(outcome) = running.next().await {
                last = outcome;
                if last.exit_code != Some(0) && self.worker.stopping.get().is_none() {
                    self.end_job(last.clone());
                }
            }
            last
        };
        let cpu_time = async || ranks.iter().map(PodRank::cpu_time).sum();
        let upkeep = async {
            tokio::join!(
                async { self.end_job(self.ending().await) },
                agent_socket.watch_idle(self.worker, &self.spec.job, cpu_time),
                agent_socket.serve(|| ranks[0].link()),
                run_tasks(self.worker, &self.spec.job, &resume.command, || ranks[0].link())
            );
            pending().await
        };
        Ok(tokio::select! {
            biased;
            never = upkeep => never,
            outcome = job => outcome,
        })
    }

    /// Stops the meter, and gives the remaining processes their grace period.
    fn end_job(&self, outcome: Outcome) {
        self.worker.stop_meter();
        self.worker.stop(outcome);
    }

    fn name(&self, rank: usize) -> String {
        manifest::pod_name(&self.worker.folder.name(), rank)
    }

    /// Waits until `find` returns a value for the pods, which are listed by rank.
    async fn until<T>(&self, mut find: impl FnMut(&[Option<&Pod>]) -> Option<T>) -> T {
        let mut seen = self.seen.subscribe();
        loop {
            let found = {
                let reflector = seen.borrow_and_update();
                let key = |rank| format!("{}/{}", self.cluster.settings.namespace, self.name(rank));
                let keys = (0..self.shares.len()).map(key);
                let pods = Vec::from_iter(keys.map(|key| reflector.items.get(&key)));
                reflector.health.as_ref().filter(|it| it.is_ok()).and_then(|_| find(&pods))
            };
            match found {
                Some(found) => return found,
                None => _ = seen.changed().await,
            }
        }
    }

    async fn ending(&self) -> Outcome {
        let (Spec { job, limits, .. }, settings) = (self.spec, &self.cluster.settings.containers);
        let fault = job.image.as_ref().map_or(EndReason::ProviderFailed, |it| settings.blame(it));
        self.until(|pods| pods.iter().find_map(|pod| status::ending(*pod, limits, &fault))).await
    }
}
