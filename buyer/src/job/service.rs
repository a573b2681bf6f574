//! A service, in the process that drives it: its address, its autoscaler and its versions.
//!
//! Each `replica` lists itself with the balancer while it is ready. The `gateway` is told of them if
//! the service is shared, and `metrics` sums up both balancers. Any process can `start` a service,
//! update it, `share` it, or read its `logs`. Its tokens may be put on `sale`.

mod gateway;
mod logs;
mod metrics;
mod replica;
mod sale;
mod share;
mod start;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs,
    future::pending,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use axum::{
    Router,
    extract::Request,
    http::Method,
    response::{IntoResponse, Response},
};
use gpumart_balancer::{Balancer, Settings, hash_key};
use gpumart_inference::{Autoscaler, Load, Traffic};
use gpumart_jobs::{Entry, JobState};
use gpumart_net::{clock, server::Listener};
use gpumart_protocol::LeaseId;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use self::metrics::Window;
pub(super) use self::start::start;
use super::{
    JobRun,
    service_plan::MAX_REQUESTS,
    service_view::{API_KEY, shortfall},
    work::{VERSIONS, Work},
};
use crate::{buyer::Served, status::ServiceStatus};

const TICK: Duration = Duration::from_secs(1);
/// The time for the last answers to leave, once the service has ended.
const FLUSH_TIME: Duration = Duration::from_millis(300);

/// What is known of a replica beyond the journal.
#[derive(Default)]
struct ReplicaInfo {
    /// Whether it has been probed since this process took it on, and whether it is given requests.
    is_probed: bool,
    is_listed: bool,
    slots: u32,
    bearer: Option<String>,
    /// Whether it has been given up for failing its probes.
    is_unfit: bool,
    /// The public address for which its port was shared, and that share's key.
    share: Option<(String, String)>,
    utilization: Option<u8>,
}

/// What the gateway last reported.
#[derive(Default)]
struct GatewayLoad {
    /// When the report was asked for.
    asked_at: Option<Instant>,
    /// The public address that it is for, and the replicas that the gateway then had.
    url: Option<String>,
    listed: Vec<LeaseId>,
    open: u32,
    in_flight: BTreeMap<LeaseId, u32>,
    /// These two add up until the next tick takes them.
    traffic: Traffic,
    arrived: u64,
}

pub(super) struct Service {
    balancer: Arc<Balancer>,
    versions: RefCell<BTreeMap<u32, Rc<Work>>>,
    replicas: RefCell<BTreeMap<LeaseId, ReplicaInfo>>,
    gateway: RefCell<GatewayLoad>,
    /// How the sale of its tokens stands, in words.
    sale: RefCell<Option<String>>,
}

pub(super) fn version_folder(job_folder: &Path, version: u32) -> PathBuf {
    job_folder.join(VERSIONS).join(version.to_string())
}

fn read_api_key(job_folder: &Path) -> anyhow::Result<Option<String>> {
    let key =
        fs::read_to_string(job_folder.join(API_KEY)).context("cannot read the service's key")?;
    Ok(Some(key).filter(|it| !it.is_empty()))
}

impl Service {
    /// Its balancer admits nobody until it has its settings.
    pub(super) fn new() -> Self {
        let key_sha256 = Some(Default::default());
        let closed = Settings { key_sha256, balancing: Default::default(), max_requests: 0 };
        let (versions, replicas, gateway, sale) = Default::default();
        Self { balancer: Balancer::new(closed), versions, replicas, gateway, sale }
    }
}

impl JobRun<'_> {
    /// The captured work of one of its versions, if it is a service.
    pub(super) fn version(&self, version: u32) -> anyhow::Result<Rc<Work>> {
        let mut loaded = self.service.as_ref().context("it is no service")?.versions.borrow_mut();
        if let Some(work) = loaded.get(&version) {
            return Ok(work.clone());
        }
        let work = Rc::new(Work::load(&version_folder(&self.folder, version), self.buyer)?);
        loaded.insert(version, work.clone());
        Ok(work)
    }

    fn current_version(&self) -> anyhow::Result<Rc<Work>> {
        self.version(self.journal.read(|job| job.service.as_ref().map_or(0, |it| it.version)))
    }

    fn balancer_settings(&self) -> anyhow::Result<Settings> {
        let rules = self
            .journal
            .read(|job| Some(job.service.as_ref()?.rules))
            .context("it is no service")?;
        Ok(Settings {
            key_sha256: read_api_key(&self.folder)?.map(|it| hash_key(it.as_bytes())),
            balancing: rules.balancing,
            max_requests: rules.max_requests,
        })
    }

    /// Serves a service's address and scales it, until it has ended.
    pub(super) async fn run_service(&self) {
        let is_over = |job: &JobState| job.status().is_over();
        let Some(service) = self.service.as_ref().filter(|_| !self.journal.read(is_over)) else {
            return;
        };
        let status = Arc::new(Mutex::new(ServiceStatus::default()));
        let closing = async {
            self.journal.until(JobState::is_stopping).await;
            let error = self.journal.read(|job| job.error.clone());
            service.balancer.close(error.map_or("the service has ended".into(), |it| {
                format!("the service has failed: {it}")
            }));
            self.journal.until(is_over).await;
            sleep(FLUSH_TIME).await;
        };
        let leaving = async {
            self.journal.until(JobState::is_stopping).await;
            self.leave_gateway().await;
        };
        let serving = async {
            tokio::join!(
                self.keep_scaling(service, &status),
                self.listen(service, &status),
                self.keep_sharing(service)
            )
        };
        tokio::select! {
            biased;
            _ = serving => {}
            _ = async { tokio::join!(closing, leaving, Box::pin(self.keep_selling(service))) } => {}
        }
        self.buyer.services.lock().remove(self.journal.id());
    }

    async fn listen(&self, service: &Service, status: &Arc<Mutex<ServiceStatus>>) {
        let (address, mut failures) =
            (self.journal.header().listen.map(|it| it.to_string()), 0_u32);
        let mut listener = loop {
            match Listener::bind(address.as_deref().unwrap_or_default(), self.buyer.network()).await
            {
                Ok(listener) => break listener.open_to_all(),
                Err(error) if failures == 0 => tracing::warn!("{}: {error:#}", self.journal.id()),
                Err(_) => {}
            }
            failures = failures.saturating_add(1);
            sleep(TICK).await;
        };
        // Requests past the limit need connections too, on which to be told so.
        listener.max_open = 2 * MAX_REQUESTS as usize;
        let (balancer, shown) = (service.balancer.clone(), status.clone());
        let answer = async move |mut request: Request| -> Response {
            if let Err(refusal) = balancer.authorize(&mut request) {
                return refusal.into_response();
            } else if (request.method(), request.uri().path()) == (&Method::GET, "/metrics") {
                return metrics::scrape(&shown.lock()).into_response();
            }
            balancer.serve(request).await
        };
        let answer = axum::routing::any(answer);
        let router = Router::new().route("/", answer.clone()).route("/{*path}", answer);
        let _serving = AbortOnDropHandle::new(tokio::spawn(listener.serve(router)));
        let served = Served { status: status.clone(), balancer: service.balancer.clone() };
        self.buyer.services.lock().insert(self.journal.id().to_owned(), served);
        pending().await
    }

    async fn keep_scaling(&self, service: &Service, status: &Mutex<ServiceStatus>) {
        let (mut scaler, mut window, mut was_failing) =
            (Autoscaler::default(), Window::default(), false);
        loop {
            let ticked = self.tick(service, &mut scaler, &mut window, status).await;
            if let Some(error) = ticked.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!("{}: {error:#}", self.journal.id());
            }
            was_failing = ticked.is_err();
            sleep(TICK).await;
        }
    }

    async fn tick(
        &self,
        service: &Service,
        scaler: &mut Autoscaler,
        window: &mut Window,
        status: &Mutex<ServiceStatus>,
    ) -> anyhow::Result<()> {
        let mut report = service.balancer.report();
        let arrived = report.traffic.requests.saturating_add(service.add_gateway_load(&mut report));
        let load = Load { open: report.open, arrived };
        *status.lock() = self.service_status(service, &report, window);
        if self.journal.read(JobState::is_stopping) {
            return Ok(());
        }
        service.balancer.configure(self.balancer_settings()?);
        let waits = self.journal.read(|job| shortfall(&self.folder, job));
        service.balancer.tend(10 * TICK, waits.unwrap_or("none has got ready yet".into()));
        let scaled = self.journal.read(|job| {
            let state = job.service.as_ref()?;
            let replicas = scaler.step(&state.rules.scaling, state.scale, load, clock::now());
            (replicas != state.scale).then_some(replicas)
        });
        if let Some(replicas) = scaled {
            let busy = report.in_flight.iter().filter(|it| *it.1 > 0).map(|it| *it.0).collect();
            self.journal.record(Entry::Scaled { replicas, busy }).await?;
            self.events.say(format!("it scales to {replicas}, with {} requests open", load.open));
        }
        self.delete_unused_versions(service);
        Ok(())
    }

    fn delete_unused_versions(&self, service: &Service) {
        let is_used = |job: &JobState, version: u32| {
            let live = job.live().filter_map(|it| Some(it.replica?.version));
            let own = job
                .service
                .iter()
                .flat_map(|it| it.fallbacks.iter().map(|it| it.0).chain([it.version]));
            live.chain(own).any(|it| it == version)
        };
        service.versions.borrow_mut().retain(|version, _| {
            let is_kept = self.journal.read(|job| is_used(job, *version));
            is_kept || fs::remove_dir_all(version_folder(&self.folder, *version)).is_err()
        });
    }
}
