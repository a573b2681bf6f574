//! The runtime for jobs in a Kubernetes cluster, and the client of its API server.
//!
//! A daemon first checks its `rights`, and tests the pods' `isolation`. A lease's worker then makes
//! the objects of `manifest`, and runs its `pods`, `copying` files to and from them. Volumes are
//! `claims`. A `reflector` keeps a copy of watched objects.

mod claims;
mod copying;
mod isolation;
pub mod manifest;
mod pods;
mod reflector;
mod rights;

use std::{error::Error, fmt::Debug, time::Duration};

use anyhow::{Context, Result, anyhow};
use gpumart_guest::workdir::Bounds;
use gpumart_protocol::{Image, Job};
use k8s_openapi::{
    NamespaceResourceScope,
    api::core::v1::{Node, Pod},
};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::{AttachParams, AttachedProcess, DeleteParams, ListParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::timeout;

pub use self::reflector::Reflector;
use crate::{
    container::{Containers, block_on, failed},
    job::{JobFolder, Outcome, Spec},
    runtime::Runtime,
    worker::{Capabilities, Worker},
};

/// Without a timeout, a call to an unresponsive server would never fail.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const EXEC_BUFFER_BYTES: usize = 256 * 1024;
const NVIDIA_RUNTIME: &str = "nvidia";

/// Which nodes of which cluster an operator sells.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kubernetes {
    /// A kubeconfig context. The default is the current context or, in a pod, that pod's cluster.
    pub context: Option<String>,
    /// A label selector.
    pub selector: String,
    /// Where leases' pods go.
    pub namespace: String,
    /// The keys of taints that do not keep a node off the market.
    pub tolerations: Vec<String>,
    /// An image of BusyBox.
    pub helper_image: Image,
    /// Whether to sell with no proof that network policies hold.
    #[serde(default)]
    pub allow_open_network: bool,
    /// The StorageClass of volumes' claims. With none, no volumes are sold.
    #[serde(default)]
    pub storage_class: Option<String>,
    /// The container settings. Those that concern an engine are ignored.
    pub containers: Containers,
}

impl Runtime for Kubernetes {
    fn names(&self) -> &'static [&'static str] {
        &[Job::CONTAINER, Job::KUBERNETES]
    }

    fn accepts(&self, job: &Job) -> bool {
        job.image.is_some()
    }

    fn capabilities(&self) -> Capabilities {
        let bounds = Bounds::CONTAINER;
        Capabilities { has_guest: true, is_remote: true, rereads_secrets: true, bounds }
    }

    fn container_settings(&self) -> Option<&Containers> {
        Some(&self.containers)
    }

    fn run(&self, worker: &Worker, spec: &Spec) -> Result<Outcome, Outcome> {
        block_on(pods::start(worker, spec, self.clone())).map_err(failed)?
    }

    fn clear(&self, folder: &JobFolder) -> Result<()> {
        block_on(pods::clear(folder, self.clone()))?
    }
}

/// A client of the API server.
#[derive(Clone)]
pub struct Cluster {
    /// The underlying client.
    pub client: Client,
    /// The settings, with the context resolved so that workers ignore a later `use-context`.
    pub settings: Kubernetes,
    server: String,
}

impl Cluster {
    /// Builds a client from the settings, without contacting the server.
    pub async fn open(mut settings: Kubernetes) -> Result<Self> {
        let is_named = settings.context.is_some() || std::env::var_os("KUBECONFIG").is_some();
        let mut config = match Config::incluster().ok().filter(|_| !is_named) {
            Some(config) => config,
            None => {
                let file = Kubeconfig::read().map_err(|why| {
                    anyhow!("not in a pod, and no kubeconfig can be read: {why}\n  set KUBECONFIG")
                })?;
                settings.context = settings.context.or_else(|| file.current_context.clone());
                let options =
                    KubeConfigOptions { context: settings.context.clone(), ..Default::default() };
                let config = Config::from_custom_kubeconfig(file, &options).await;
                config.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?
            }
        };
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        config.connect_timeout = Some(CALL_TIMEOUT);
        let client = Client::try_from(config).context("cannot use the cluster's credentials")?;
        Ok(Self { client, settings, server })
    }

    /// Selects the RuntimeClass `nvidia` if it exists, unless the operator named another. On k3s a
    /// pod gets no GPU without it. A dry run detects the class, as it fails for a missing one.
    pub async fn find_runtime(&mut self) {
        let mut with_class = self.settings.clone();
        if with_class.containers.runtime.replace(NVIDIA_RUNTIME.to_owned()).is_none()
            && let Ok(pod) = manifest::trial(&with_class)
            && self.create(&pod, true).await.is_ok()
        {
            self.settings = with_class;
        }
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.settings.namespace)
    }

    /// Awaits an API call with a timeout, and turns a failure into a message for the operator.
    pub async fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let silent = |_| anyhow!("the Kubernetes API server at {} does not answer", self.server);
        let answer = timeout(CALL_TIMEOUT, call).await.map_err(silent)?;
        answer.map_err(|error| anyhow!(self.explain(&error)))
    }

    fn explain(&self, error: &kube::Error) -> String {
        let server = &self.server;
        match error {
            kube::Error::Api(status) if status.code == 401 => {
                format!("the Kubernetes API server at {server} does not know these credentials")
            }
            kube::Error::Api(status) => format!("Kubernetes refuses: {}", status.message),
            kube::Error::UpgradeConnection(why) => {
                format!("Kubernetes refuses to run a command: {why}")
            }
            other => {
                let causes = std::iter::successors(Some(other as &dyn Error), |it| (*it).source());
                let cause = causes.last().unwrap_or(other);
                format!("cannot reach the Kubernetes API server at {server}: {cause}")
            }
        }
    }

    async fn create<K>(&self, object: &K, dry_run: bool) -> Result<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + Serialize + DeserializeOwned,
    {
        let options = PostParams { dry_run, ..Default::default() };
        self.call(self.api::<K>().create(&options, object)).await
    }

    /// Deletes an object, which may be gone already.
    async fn delete<K>(&self, name: &str, grace_s: Option<u32>) -> Result<()>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned,
    {
        let options = DeleteParams { grace_period_seconds: grace_s, ..Default::default() };
        self.call(self.api::<K>().delete_opt(name, &options)).await.map(drop)
    }

    async fn pods(&self, lease: &str) -> Result<Vec<Pod>> {
        let own = ListParams::default().labels(&manifest::selector(lease));
        Ok(self.call(self.api::<Pod>().list(&own)).await?.items)
    }

    async fn delete_pods(&self, lease: &str, grace_s: u32) -> Result<()> {
        for pod in self.pods(lease).await? {
            self.delete::<Pod>(&pod.name_any(), Some(grace_s)).await?;
        }
        Ok(())
    }

    /// Starts a command in a pod, with standard input and output. Dropping the result disconnects.
    async fn exec(&self, pod: &str, container: &str, argv: Vec<String>) -> Result<AttachedProcess> {
        let streams = AttachParams::default().container(container).stdin(true).stderr(false);
        let streams =
            streams.max_stdin_buf_size(EXEC_BUFFER_BYTES).max_stdout_buf_size(EXEC_BUFFER_BYTES);
        self.call(self.api::<Pod>().exec(pod, argv, &streams)).await
    }
}

/// The prefix of NVIDIA's resource names and node labels.
pub const VENDOR: &str = "nvidia.com/";

/// The prefix of AMD's resource names.
pub const AMD_VENDOR: &str = "amd.com/";

/// What stands for that prefix in a device's name, such as `node-7/amd-gpu/0`.
pub const AMD_KIND: &str = "amd-";

/// The taints that keep pods with no use for a GPU off a node.
pub const GPU_TAINTS: [&str; 2] = ["nvidia.com/gpu", "amd.com/gpu"];

/// Whether a node's `Ready` condition is true.
pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|it| &it.conditions).flatten();
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}
