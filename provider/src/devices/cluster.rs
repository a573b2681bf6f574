//! Keeping the stock to what the scheduler would let a lease have.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail};
use gpumart_protocol::{Evidence, Label, LeaseId, PeerKey, Score};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::ListParams, runtime::watcher};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use super::{
    Cluster,
    amounts::Amounts,
    manifest::LEASE_LABEL,
    mirror::Mirror,
    node::{self, GpuNode},
};
use crate::stock::{Description, Stock, Withheld};

/// Leases come and go too. This asks the cluster nothing.
const RECOUNT_EVERY: Duration = Duration::from_secs(5);
const LEAST_PAUSE: Duration = Duration::from_millis(100);
const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(120);
const PROVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

type Nodes = BTreeMap<String, Result<GpuNode, String>>;

/// What a pod has of its node.
#[derive(PartialEq)]
struct Tenancy {
    node: String,
    requests: Amounts,
    lease: Option<LeaseId>,
}

impl Tenancy {
    fn of(pod: &Pod, our_namespace: &str) -> Option<Self> {
        let (spec, is_ours) =
            (pod.spec.as_ref()?, pod.namespace().as_deref() == Some(our_namespace));
        let lease =
            pod.labels().get(LEASE_LABEL).filter(|_| is_ours).and_then(|it| it.parse().ok());
        Some(Self { node: spec.node_name.clone()?, requests: Amounts::of_pod(spec), lease })
    }
}

/// The pure part: what the stock has been told of each node.
struct Lister {
    provider: PeerKey,
    declared: Vec<Score>,
    listed: Nodes,
}

impl Lister {
    /// Says whether the stock has changed.
    fn update<'a>(
        &mut self,
        stock: &mut Stock,
        nodes: &Nodes,
        pods: impl Iterator<Item = &'a Tenancy>,
    ) -> bool {
        let mut has_changed = self.listed != *nodes;
        if has_changed {
            self.relist(stock, nodes);
        }
        // A lease counts by its grant, which is there before its pod.
        let mut others = BTreeMap::<&str, Amounts>::new();
        for pod in pods.filter(|pod| !pod.lease.is_some_and(|lease| stock.is_granted(lease))) {
            others.entry(&pod.node).or_default().add(&pod.requests);
        }
        for (name, node) in nodes {
            let Ok(node) = node else { continue };
            let mut left = node.allocatable.clone();
            others.get(&**name).inspect(|theirs| left.subtract(theirs));
            has_changed |= withhold(stock, node, left);
        }
        has_changed
    }

    fn relist(&mut self, stock: &mut Stock, nodes: &Nodes) {
        self.listed.retain(|name, old| {
            let is_same = nodes.get(name) == Some(old);
            if !is_same {
                stock.remove_host(&Label::lossy(name));
            }
            is_same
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
                    stock.put_host(&description, &cards, software.clone(), labels.clone());
                }
            }
            self.listed.insert(name.clone(), node.clone());
        }
    }
}

/// Holds back the cards for which `left` has no room, after those that are leased.
fn withhold(stock: &mut Stock, node: &GpuNode, mut left: Amounts) -> bool {
    let (mut cards, mut has_changed) = (Vec::from_iter(&node.cards), false);
    cards.sort_by_key(|(card, _)| stock.leases_on(&card.uuid) == 0);
    for (card, requests) in cards {
        let short = left.lacks(requests).filter(|_| stock.leases_on(&card.uuid) == 0);
        let short = short.map(|name| format!("its node has too little {name} left"));
        let new = node.obstacle.clone().or(short).map(Withheld::all);
        if new.is_none() {
            left.subtract(requests);
        }
        has_changed |= stock.withheld.remove(&card.uuid) != new;
        stock.withheld.extend(new.map(|new| (card.uuid.clone(), new)));
    }
    has_changed
}

/// The daemon's two watches.
pub(crate) struct Survey {
    cluster: Cluster,
    stock: watch::Sender<Stock>,
    lister: Lister,
    nodes: watch::Receiver<Mirror<Result<GpuNode, String>>>,
    pods: watch::Receiver<Mirror<Option<Tenancy>>>,
    fault: Option<String>,
    /// Whether network policies hold, or why that is not shown.
    isolation: Result<(), String>,
    _watches: JoinSet<()>,
}

impl Survey {
    pub(crate) fn start(
        cluster: Cluster,
        stock: watch::Sender<Stock>,
        provider: PeerKey,
        declared: Vec<Score>,
    ) -> Self {
        let (mut watches, (node_mirror, nodes), (pod_mirror, pods)) =
            (JoinSet::new(), watch::channel(Mirror::default()), watch::channel(Mirror::default()));
        let own = cluster.clone();
        watches.spawn(async move {
            let (chosen, any) = (&own.chosen, watcher::Config::default());
            let nodes =
                (Api::<Node>::all(own.client.clone()), any.clone().labels(&chosen.selector));
            let pods = (
                Api::all(own.client.clone()),
                any.fields("status.phase!=Succeeded,status.phase!=Failed"),
            );
            tokio::join!(
                own.mirror(nodes, |it| node::read(it, &chosen.tolerations), &node_mirror),
                own.mirror(pods, |it| Tenancy::of(&it, &chosen.namespace), &pod_mirror),
            );
        });
        let lister = Lister { provider, declared, listed: Nodes::new() };
        let is_waived = cluster.chosen.allow_open_network;
        let isolation = is_waived
            .then_some(())
            .ok_or_else(|| "its network policy is not proved yet".to_owned());
        Self { cluster, stock, lister, nodes, pods, isolation, fault: None, _watches: watches }
    }

    /// Fills the stock, or says why there is nothing to sell.
    pub(crate) async fn first(&mut self) -> anyhow::Result<()> {
        self.cluster.check_rights().await?;
        let listed = async {
            let _ = self.nodes.wait_for(|it| it.health.is_some()).await.map(drop);
            let _ = self.pods.wait_for(|it| it.health.is_some()).await.map(drop);
        };
        let slow = |_| anyhow!("the cluster is too slow to list its nodes and pods");
        tokio::time::timeout(FIRST_LIST_PATIENCE, listed).await.map_err(slow)?;
        self.update().map_err(|why| anyhow!(why))?;
        match self.lister.listed.first_key_value() {
            None => bail!("{}", self.why_none().await?),
            Some((name, Err(why))) if self.lister.listed.values().all(Result::is_err) => {
                bail!("no node that is selected can be sold. Of {name}: {why}")
            }
            Some(_) => {}
        }
        if self.prove_isolation().await {
            self.update().and(self.isolation.clone()).map_err(|why| anyhow!(why))?;
        }
        Ok(())
    }

    /// Says whether it has tried, which takes a node where a pod can start.
    async fn prove_isolation(&mut self) -> bool {
        let is_open = |(_, node): &(_, &Result<GpuNode, _>)| {
            node.as_ref().is_ok_and(|it| it.obstacle.is_none())
        };
        let node = self.lister.listed.iter().find(is_open).filter(|_| self.isolation.is_err());
        let Some((node, _)) = node else { return false };
        let id = blake3::hash(&self.lister.provider.bytes()[..]).to_hex();
        let proved = self.cluster.prove_isolation(node, &id[..12]).await;
        self.isolation = proved.map_err(|why| format!("{why:#}"));
        true
    }

    async fn why_none(&self) -> anyhow::Result<String> {
        let (selector, api) =
            (&self.cluster.chosen.selector, Api::<Node>::all(self.cluster.client.clone()));
        let nodes = self.cluster.call(api.list_metadata(&ListParams::default().limit(500))).await?;
        let labels = nodes.iter().flat_map(ResourceExt::labels);
        let labels = BTreeSet::from_iter(labels.map(|(key, value)| format!("{key}={value}")));
        Ok(format!("no node has the labels `{selector}`{}", near_misses(selector, &labels)))
    }

    pub(crate) async fn run(mut self) {
        let mut next_proof = Instant::now();
        loop {
            if Instant::now() >= next_proof && self.prove_isolation().await {
                next_proof = Instant::now() + PROVE_AGAIN_AFTER;
                self.isolation.iter().for_each(|()| tracing::info!("network policies hold"));
                _ = self
                    .isolation
                    .as_ref()
                    .inspect_err(|why| tracing::warn!("selling is paused: {why}"));
            }
            let (began, fault) = (Instant::now(), self.update().err());
            match (&fault, &self.fault) {
                (Some(why), None) => tracing::warn!("selling is paused, and leases go on: {why}"),
                (None, Some(_)) => tracing::info!("the cluster is back"),
                _ => {}
            }
            self.fault = fault;
            sleep(LEAST_PAUSE.max(began.elapsed() * 4)).await;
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
        let [of_nodes, of_pods] =
            [&nodes.health, &pods.health].map(|it| it.clone().unwrap_or_else(unlisted));
        let health = of_nodes.and(of_pods);
        self.stock.send_if_modified(|stock| {
            let was_away = std::mem::replace(&mut stock.is_engine_away, health.is_err());
            let was_unproved =
                std::mem::replace(&mut stock.lacks_isolation, self.isolation.is_err());
            self.lister.update(stock, &nodes.items, pods.items.values().flatten())
                || was_unproved != self.isolation.is_err()
                || was_away != health.is_err()
        });
        health
    }
}

/// For each term of a selector that no node has, the label that is most like it.
fn near_misses(selector: &str, labels: &BTreeSet<String>) -> String {
    let is_known =
        |term: &&str| labels.iter().any(|it| it == term || it.starts_with(&format!("{term}=")));
    let unknown = selector
        .split(',')
        .map(str::trim)
        .filter(|term| !term.contains(['!', '(', ')']) && !is_known(term));
    let nearest = |term: &str| {
        let likeness = |label: &&String| (strsim::jaro_winkler(term, label) * 1000.0) as u32;
        let label = labels.iter().max_by_key(likeness)?;
        Some(format!("\n  none has `{term}`; the nearest is `{label}`"))
    };
    unknown.filter_map(nearest).collect()
}

#[cfg(test)]
mod tests;
