//! Sells the cards of a Kubernetes cluster. It reads each `node` and the `amounts` that pods
//! request, and limits the allocator to what the scheduler would let a lease have.

mod amd;
mod amounts;
mod node;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail};
use futures::future::BoxFuture;
use gpumart_protocol::{Evidence, Label, LeaseId, PeerKey, Score};
use gpumart_runtime::{
    RuntimeConfig,
    kubernetes::{Cluster, Kubernetes, Reflector, manifest::LEASE_LABEL},
};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::ListParams, runtime::watcher};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use self::{amounts::Amounts, node::GpuNode};
use super::{Devices, OnBusy, OpenSupply, SupplyOwner};
use crate::allocator::{Allocator, Description, Withheld};

/// Leases come and go without a cluster event, so recount on a timer. That makes no API call.
const RECOUNT_EVERY: Duration = Duration::from_secs(5);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(120);
const PROVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

const UNREACHABLE: &str = "its cluster does not answer";

type Nodes = BTreeMap<String, Result<GpuNode, String>>;

/// The resources that a pod requests on its node.
#[derive(PartialEq)]
struct PodUse {
    node: String,
    requests: Amounts,
    lease: Option<LeaseId>,
}

impl PodUse {
    fn of(pod: &Pod, our_namespace: &str) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let is_ours = pod.namespace().as_deref() == Some(our_namespace);
        let lease =
            pod.labels().get(LEASE_LABEL).filter(|_| is_ours).and_then(|it| it.parse().ok());
        Some(Self { node: spec.node_name.clone()?, requests: Amounts::of_pod(spec), lease })
    }
}

/// Keeps the allocator in step with the nodes and pods. It does no I/O.
struct Lister {
    provider: PeerKey,
    declared: Vec<Score>,
    listed: Nodes,
}

impl Lister {
    /// Returns whether the allocator has changed.
    fn update<'a>(
        &mut self,
        allocator: &mut Allocator,
        nodes: &Nodes,
        pods: impl Iterator<Item = &'a PodUse>,
    ) -> bool {
        let mut has_changed = self.listed != *nodes;
        if has_changed {
            self.relist(allocator, nodes);
        }
        // Our leases are counted by their grants, which exist before their pods do.
        let mut others = BTreeMap::<&str, Amounts>::new();
        for pod in pods.filter(|pod| !pod.lease.is_some_and(|id| allocator.grants.is_granted(id))) {
            others.entry(&pod.node).or_default().add(&pod.requests);
        }
        for (name, node) in nodes {
            let Ok(node) = node else { continue };
            let mut left = node.allocatable.clone();
            others.get(&**name).inspect(|theirs| left.subtract(theirs));
            has_changed |= withhold(allocator, node, left);
        }
        has_changed
    }

    fn relist(&mut self, allocator: &mut Allocator, nodes: &Nodes) {
        self.listed.retain(|name, old| {
            if nodes.get(name) == Some(old) {
                return true;
            }
            let cards = old.iter().flat_map(|node| &node.cards);
            cards.for_each(|(card, _)| _ = allocator.health.withheld.remove(&card.uuid));
            // A node that is still sold is replaced below, which keeps its trades.
            if nodes.get(name).is_none_or(Result::is_err) {
                allocator.pools.remove_host(&Label::lossy(name));
            }
            false
        });
        for (name, node) in nodes {
            match node {
                _ if self.listed.contains_key(name) => continue,
                Err(why) => tracing::info!("node {name} is not sold: {why}"),
                Ok(GpuNode { cards, per_card: (resources, compute), software, labels, .. }) => {
                    let description = Description {
                        provider: self.provider,
                        host: Label::lossy(name),
                        declared: &self.declared,
                        evidence: Evidence::Reported,
                        resources: *resources,
                        compute: *compute,
                    };
                    let cards = Vec::from_iter(cards.iter().map(|(card, _)| card.clone()));
                    let (software, labels) = (software.clone(), labels.clone());
                    allocator.pools.put_host(&description, &cards, software, labels);
                }
            }
            self.listed.insert(name.clone(), node.clone());
        }
    }
}

/// Withholds the cards that `left` has no room for, counting the leased cards first.
fn withhold(allocator: &mut Allocator, node: &GpuNode, mut left: Amounts) -> bool {
    let (mut cards, mut has_changed) = (Vec::from_iter(&node.cards), false);
    cards.sort_by_key(|(card, _)| allocator.grants.leases_on(&card.uuid) == 0);
    for (card, requests) in cards {
        let short = left.lacks(requests).filter(|_| allocator.grants.leases_on(&card.uuid) == 0);
        let short = short.map(|name| format!("its node has too little {name} left"));
        let new = node.obstacle.clone().or(short).map(Withheld::all);
        if new.is_none() {
            left.subtract(requests);
        }
        has_changed |= allocator.health.withheld.remove(&card.uuid) != new;
        allocator.health.withheld.extend(new.map(|new| (card.uuid.clone(), new)));
    }
    has_changed
}

/// Watches the cluster's nodes and pods.
pub(crate) struct ClusterWatch {
    cluster: Cluster,
    allocator: watch::Sender<Allocator>,
    lister: Lister,
    nodes: watch::Receiver<Reflector<Result<GpuNode, String>>>,
    pods: watch::Receiver<Reflector<Option<PodUse>>>,
    fault: Option<String>,
    /// `Ok` if network policies are proved to be enforced, or else why they are not.
    isolation: Result<(), String>,
    _watches: JoinSet<()>,
}

impl ClusterWatch {
    fn start(cluster: Cluster, allocator: watch::Sender<Allocator>, lister: Lister) -> Self {
        let (node_sender, nodes) = watch::channel(Reflector::default());
        let (pod_sender, pods) = watch::channel(Reflector::default());
        let (mut watches, own) = (JoinSet::new(), cluster.clone());
        watches.spawn(async move {
            let (settings, any) = (&own.settings, watcher::Config::default());
            let selected = any.clone().labels(&settings.selector);
            let unfinished = any.fields("status.phase!=Succeeded,status.phase!=Failed");
            let nodes = (Api::<Node>::all(own.client.clone()), selected);
            let pods = (Api::all(own.client.clone()), unfinished);
            tokio::join!(
                own.reflector(nodes, |it| node::read(it, &settings.tolerations), &node_sender),
                own.reflector(pods, |it| PodUse::of(&it, &settings.namespace), &pod_sender),
            );
        });
        let unproved = Err("its network policy is not proved yet".to_owned());
        let isolation = if cluster.settings.allow_open_network { Ok(()) } else { unproved };
        Self { cluster, allocator, lister, nodes, pods, isolation, fault: None, _watches: watches }
    }

    /// Fills the allocator for the first time, or says why there is nothing to sell.
    async fn first(&mut self) -> anyhow::Result<()> {
        self.cluster.check_rights().await?;
        let listed = async {
            let _ = self.nodes.wait_for(|it| it.health.is_some()).await.map(drop);
            let _ = self.pods.wait_for(|it| it.health.is_some()).await.map(drop);
        };
        let slow = |_| anyhow!("the cluster is too slow to list its nodes and pods");
        tokio::time::timeout(FIRST_LIST_TIMEOUT, listed).await.map_err(slow)?;
        self.update().map_err(|why| anyhow!(why))?;
        match self.lister.listed.first_key_value() {
            None => bail!("{}", self.why_none().await?),
            Some((name, Err(why))) if self.lister.listed.values().all(Result::is_err) => {
                bail!("no selected node can be sold. Node {name}: {why}")
            }
            Some(_) => {}
        }
        if self.prove_isolation().await {
            self.update().and(self.isolation.clone()).map_err(|why| anyhow!(why))?;
        }
        Ok(())
    }

    /// Returns whether a proof was attempted. That needs a node where a pod can start.
    async fn prove_isolation(&mut self) -> bool {
        let mut nodes = self.lister.listed.iter();
        let open = nodes.find(|(_, node)| node.as_ref().is_ok_and(|it| it.obstacle.is_none()));
        let Some((node, _)) = open.filter(|_| self.isolation.is_err()) else { return false };
        let id = blake3::hash(&self.lister.provider.bytes()[..]).to_hex();
        let proved = self.cluster.prove_isolation(node, &id[..12]).await;
        self.isolation = proved.map_err(|why| format!("{why:#}"));
        true
    }

    async fn why_none(&self) -> anyhow::Result<String> {
        let selector = &self.cluster.settings.selector;
        let api = Api::<Node>::all(self.cluster.client.clone());
        let nodes = self.cluster.call(api.list_metadata(&ListParams::default().limit(500))).await?;
        let labels = nodes.iter().flat_map(ResourceExt::labels);
        let labels = BTreeSet::from_iter(labels.map(|(key, value)| format!("{key}={value}")));
        Ok(format!("no node has the labels `{selector}`{}", near_misses(selector, &labels)))
    }

    async fn run(&mut self) {
        let mut next_proof = Instant::now();
        loop {
            if Instant::now() >= next_proof && self.prove_isolation().await {
                next_proof = Instant::now() + PROVE_AGAIN_AFTER;
                match &self.isolation {
                    Ok(()) => tracing::info!("network policies work"),
                    Err(why) => tracing::warn!("selling is paused: {why}"),
                }
            }
            let (began, fault) = (Instant::now(), self.update().err());
            match (&fault, &self.fault) {
                (Some(why), None) => tracing::warn!("selling is paused, and leases go on: {why}"),
                (None, Some(_)) => tracing::info!("the cluster is back"),
                _ => {}
            }
            self.fault = fault;
            sleep(MIN_PAUSE.max(began.elapsed() * 4)).await;
            tokio::select! {
                _ = self.nodes.changed() => {}
                _ = self.pods.changed() => {}
                () = sleep(RECOUNT_EVERY) => {}
            }
        }
    }

    fn update(&mut self) -> Result<(), String> {
        let (nodes, pods) = (self.nodes.borrow_and_update(), self.pods.borrow_and_update());
        let unlisted = || Err("the cluster has not answered yet".to_owned());
        let health_of = |it: &Option<Result<(), String>>| it.clone().unwrap_or_else(unlisted);
        let health = health_of(&nodes.health).and(health_of(&pods.health));
        let unproved =
            self.isolation.is_err().then_some("its cluster's network policy is not proved");
        let fault = health.is_err().then_some(UNREACHABLE).or(unproved);
        self.allocator.send_if_modified(|allocator| {
            allocator.selling.is_engine_down = health.is_err();
            let earlier = std::mem::replace(&mut allocator.selling.cluster_fault, fault);
            let pods = pods.items.values().flatten();
            self.lister.update(allocator, &nodes.items, pods) || earlier != fault
        });
        health
    }
}

/// Holds the watches from the first listing until the daemon monitors them.
struct ClusterDevices(tokio::sync::Mutex<ClusterWatch>);

#[async_trait::async_trait]
impl Devices for ClusterDevices {
    async fn monitor(
        self: Arc<Self>,
        _: Arc<RuntimeConfig>,
        _: OnBusy,
    ) -> anyhow::Result<BoxFuture<'static, ()>> {
        Ok(Box::pin(async move { self.0.lock().await.run().await }))
    }
}

pub(super) async fn open(
    settings: Kubernetes,
    owner: SupplyOwner<'_>,
) -> anyhow::Result<OpenSupply> {
    let (mut cluster, mut allocator) = (Cluster::open(settings).await?, Allocator::default());
    cluster.find_runtime().await;
    (allocator.health.cards_may_leave, allocator.selling.is_engine_down) = (true, true);
    allocator.selling.cluster_fault = Some(UNREACHABLE);
    let (modules, settings) = (owner.folder.join("modules"), Some(cluster.settings.clone()));
    let runtimes =
        RuntimeConfig { worker: owner.worker, modules, cluster: settings, ..Default::default() };
    let allocator = watch::Sender::new(allocator);
    let declared = owner.declared.into();
    let lister = Lister { provider: owner.provider, declared, listed: Nodes::new() };
    let mut watch = ClusterWatch::start(cluster, allocator.clone(), lister);
    match watch.first().await {
        Err(error) if owner.has_open_leases => {
            tracing::warn!("starting only because leases are open: {error:#}")
        }
        first => first?,
    }
    Ok(OpenSupply { allocator, devices: Arc::new(ClusterDevices(watch.into())), runtimes })
}

/// For each selector term that no node has, suggests the most similar label.
fn near_misses(selector: &str, labels: &BTreeSet<String>) -> String {
    let is_known =
        |term: &&str| labels.iter().any(|it| it == term || it.starts_with(&format!("{term}=")));
    let terms = selector.split(',').map(str::trim);
    let unknown = terms.filter(|term| !term.contains(['!', '(', ')']) && !is_known(term));
    let nearest = |term: &str| {
        let likeness = |label: &&String| (strsim::jaro_winkler(term, label) * 1000.0) as u32;
        let label = labels.iter().max_by_key(likeness)?;
        Some(format!("\n  none has `{term}`; the nearest is `{label}`"))
    };
    unknown.filter_map(nearest).collect()
}

#[cfg(test)]
mod tests;
