//! Reads a node as a host, from the labels that NVIDIA's or AMD's GPU operator puts on it.
//!
//! Kubernetes counts a node's devices and picks among them itself, so each card or slice has only a
//! number here, in a name such as `node-7/gpu/0` or `node-7/mig-1g.10gb/3`.

use gpumart_market::{Model, compute_parts};
use gpumart_protocol::{Details, Label, MIB};
use gpumart_runtime::{
    container::oci_arch,
    job::MAX_CARDS,
    kubernetes::{
        AMD_KIND, AMD_VENDOR, GPU_TAINTS, VENDOR, is_ready,
        manifest::{KEEPER_CPU_MILLIS, KEEPER_RAM_MIB},
    },
};
use k8s_openapi::api::core::v1::Node;

use super::{
    amd,
    amounts::{Amounts, ONE},
};
use crate::{
    allocator::{Software, WHOLE_CARD},
    card::{Card, Profile, Resources},
    prices::NodeLabels,
};

/// The rest is left for the node's daemons, so that offers stay the same as those come and go.
const SOLD_PERCENT: u64 = 80;
/// Keeps a card's name short enough for a [`Label`].
const MAX_NAME_BYTES: usize = 100;
const SEVENTHS: u32 = 7;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct GpuNode {
    /// Each card, with the resources that a lease of it would request.
    pub(super) cards: Vec<(Card, Amounts)>,
    pub(super) allocatable: Amounts,
    /// A whole card's share of the resources, and its number of compute slices.
    pub(super) per_card: (Resources, u32),
    pub(super) software: Software,
    pub(super) labels: NodeLabels,
    /// Why no pod of ours would be scheduled there now.
    pub(super) obstacle: Option<String>,
}

fn obstacle(node: &Node, tolerations: &[String]) -> Option<String> {
    let mut taints = node.spec.iter().flat_map(|it| &it.taints).flatten();
    let taint = taints.find(|it| {
        it.effect != "PreferNoSchedule"
            && !GPU_TAINTS.contains(&&*it.key)
            && !tolerations.contains(&it.key)
    });
    if !is_ready(node) {
        Some("its node is not ready".to_owned())
    } else if node.spec.as_ref().is_some_and(|it| it.unschedulable == Some(true)) {
        Some("its node is cordoned".to_owned())
    } else {
        taint.map(|it| format!("its node has the taint {}: see --tolerate", it.key))
    }
}

struct GpuLabels<'a>(&'a NodeLabels);

impl GpuLabels<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(&format!("{VENDOR}{name}")).map(String::as_str)
    }

    fn need(&self, name: &str) -> Result<&str, String> {
        self.get(name)
            .ok_or_else(|| format!("it has no label {VENDOR}{name}: is the GPU operator running?"))
    }

    /// Reads a version from one label or, as older releases publish it, from a label per part.
    fn version(&self, whole: &str, start: &str, parts: &[&str]) -> Option<Label> {
        let parts = parts.iter().map(|part| self.get(&format!("{start}.{part}")));
        let joined = parts.collect::<Option<Vec<_>>>().map(|parts| parts.join("."));
        self.get(whole).or(joined.as_deref())?.trim_end_matches('.').parse().ok()
    }

    /// Builds the card for a resource such as `gpu` or `mig-1g.10gb`, and its model's slice count.
    fn card(&self, kind: &str) -> Result<(Card, u32), String> {
        let product = self.need(&format!("{kind}.product")).or(self.need("gpu.product"))?;
        let replicas = self.get(&format!("{kind}.replicas")).and_then(|it| it.parse::<u32>().ok());
        if product.ends_with("-SHARED") || kind.ends_with(".shared") || replicas > Some(1) {
            let why = "its GPUs are shared by time-slicing or MPS, which keep no tenants apart";
            return Err(why.to_owned());
        }
        let (name, slice) = product.split_once("-MIG-").unzip();
        let name = name.unwrap_or(product).replace('-', " ");
        let slice = kind.strip_prefix("mig-").or(slice).map(Label::lossy);
        let memory = self.need(&format!("{kind}.memory"))?;
        let vram_mib =
            memory.parse().map_err(|_| format!("its {VENDOR}{kind}.memory is not a number"))?;
        let known = Model::reported_as(&name);
        let whole = known.and_then(|model| model.slices().iter().map(|it| it.compute).max());
        let profile = |name: Label| {
            let compute = compute_parts(Some(&name));
            Profile { name, id: 0, vram_mib, compute, placements: vec![WHOLE_CARD] }
        };
        let compute_capability = self.version("", "gpu.compute", &["major", "minor"]);
        let card = Card {
            profiles: slice.map(profile).into_iter().collect(),
            details: Details { compute_capability, ..Details::default() },
            ..Card::new(kind, &name, known, vram_mib)
        };
        Ok((card, whole.unwrap_or(SEVENTHS)))
    }
}

/// Reads a node, or says why none of it can be sold.
pub(super) fn read(node: Node, tolerations: &[String]) -> Result<GpuNode, String> {
    let (obstacle, status) = (obstacle(&node, tolerations), node.status.unwrap_or_default());
    let name = node.metadata.name.unwrap_or_default();
    let labels = node.metadata.labels.unwrap_or_default();
    let [capacity, allocatable] =
        [status.capacity, status.allocatable].map(|it| Amounts::read(it.as_ref()));
    if let Some(arch) = labels.get("kubernetes.io/arch").filter(|arch| *arch != oci_arch()) {
        return Err(format!("it is {arch}, and this gpumart is for {}", oci_arch()));
    } else if name.len() > MAX_NAME_BYTES {
        return Err(format!("its name is over {MAX_NAME_BYTES} bytes"));
    }

    let (facts, mut cards, mut whole) = (GpuLabels(&labels), Vec::new(), SEVENTHS);
    for (resource, count) in capacity.0.iter().filter(|(_, count)| **count >= ONE) {
        let is_gpu = |kind: &&str| kind.starts_with("gpu") || kind.starts_with("mig-");
        let is_amds = |kind: &&str| *kind == "gpu" || kind.contains("px_nps");
        let (kind, card);
        (kind, (card, whole)) = if let Some(kind) = resource.strip_prefix(VENDOR).filter(is_gpu) {
            (kind.to_owned(), facts.card(kind)?)
        } else if let Some(kind) = resource.strip_prefix(AMD_VENDOR).filter(is_amds) {
            (format!("{AMD_KIND}{kind}"), amd::card(&labels, kind)?)
        } else {
            continue;
        };
        for number in 0..(count / ONE).min(MAX_CARDS.into()) {
            let uuid = Label::lossy(&format!("{name}/{kind}/{number}"));
            cards.push((Card { index: cards.len() as u32, uuid, ..card.clone() }, resource));
        }
    }
    if cards.is_empty() {
        let names = format!("{VENDOR}gpu, {VENDOR}mig-* or {AMD_VENDOR}gpu");
        return Err(format!("it has no {names}: is the GPU operator running?"));
    } else if cards.iter().any(|it| it.0.vendor != cards[0].0.vendor) {
        return Err("it has cards of two makers".to_owned());
    }

    let sold = |name: &str, unit: u64| {
        let all = Some(allocatable.get(name) / unit * SOLD_PERCENT / 100).filter(|all| *all > 0);
        all.ok_or_else(|| format!("it has no allocatable {name}"))
    };
    let (cpu_millis, ram_mib) = (sold("cpu", 1)?, sold("memory", MIB * ONE)?);
    let all = Resources { cpu_millis, ram_mib, disk_mib: sold("ephemeral-storage", MIB * ONE)? };
    let parts = |card: &Card| u64::from(card.profiles.first().map_or(whole, |it| it.compute));
    let per_card = all.share(whole.into(), cards.iter().map(|(card, _)| parts(card)).sum());
    let with_requests = |(card, resource): (Card, &String)| {
        let own = per_card.share(parts(&card), whole.into());
        let requests = [
            (&**resource, ONE),
            ("pods", ONE),
            ("cpu", own.cpu_millis + KEEPER_CPU_MILLIS),
            ("memory", (own.ram_mib + KEEPER_RAM_MIB) * MIB * ONE),
            ("ephemeral-storage", own.disk_mib * MIB * ONE),
        ];
        (card, Amounts(requests.map(|(name, amount)| (name.to_owned(), amount)).into()))
    };
    let driver =
        facts.version("cuda.driver-version.full", "cuda.driver", &["major", "minor", "rev"]);
    let driver = driver.or_else(|| labels.get("amd.com/gpu.driver-version")?.parse().ok());
    let cuda = facts.version("cuda.runtime-version.full", "cuda.runtime", &["major", "minor"]);
    let software = Software { driver, cuda };
    let cards = cards.into_iter().map(with_requests).collect();
    Ok(GpuNode { cards, allocatable, per_card: (per_card, whole), software, labels, obstacle })
}
