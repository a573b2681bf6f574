//! Reads AMD cards from the topology that the kernel's driver publishes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use gpumart_market::Model;
use gpumart_protocol::Label;

use crate::card::Card;

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
/// The type of an Infinity Fabric link between cards.
const XGMI: u64 = 11;

/// The lines of a `properties` file. One that is missing reads as 0, as the driver's own would.
struct Properties(BTreeMap<String, u64>);

impl Properties {
    fn read(folder: &Path) -> Self {
        let text = fs::read_to_string(folder.join("properties")).unwrap_or_default();
        let pair = |line: &str| {
            let (name, value) = line.split_once(' ')?;
            Some((name.to_owned(), value.trim().parse().ok()?))
        };
        Self(text.lines().filter_map(pair).collect())
    }

    fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

/// The numbers that name a folder's entries, in order.
fn numbered(folder: &Path) -> BTreeSet<u64> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
}

fn card(node: &Properties) -> Result<Card, String> {
    let (id, place) = (node.get("device_id"), node.get("location_id"));
    let unknown = || format!("the AMD card with the device id {id:04x} is not in the catalogue");
    let model = Model::with_pci_id(&format!("{id:04x}")).ok_or_else(unknown)?;
    // This is ROCm's name for a card. A virtual one may have no id, and is named by its bus.
    let uuid = match node.get("unique_id") {
        0 => format!("GPU-pci-{:04x}-{:04x}", node.get("domain"), place & !7),
        unique => format!("GPU-{unique:016x}"),
    };
    let mut card = Card::amd(model, Some(node.get("num_xcc") as u32).filter(|it| *it > 0));
    // A card's partitions share its id, and each is a function of it on the bus.
    let partition =
        if card.profiles.is_empty() { String::new() } else { format!("-{}", place & 7) };
    card.uuid = Label::lossy(&format!("{uuid}{partition}"));
    card.minor = Some(node.get("drm_render_minor") as u32);
    Ok(card)
}

/// Each card or partition by the number of its node, or why it cannot be sold.
pub(super) fn nodes(root: &Path) -> BTreeMap<u64, Result<Card, String>> {
    let folder = root.join(NODES);
    let all = numbered(&folder).into_iter();
    let all = all.map(|number| (number, Properties::read(&folder.join(number.to_string()))));
    // The other nodes are processors.
    let gpus = all.filter(|(_, node)| node.get("simd_count") > 0);
    let indexed = |(index, (number, node))| (number, card(&node).map(|it| Card { index, ..it }));
    (0..).zip(gpus).map(indexed).collect()
}

/// Returns the cards with their links, and why any other is left out.
pub(in crate::devices) fn detect(root: &Path) -> (Vec<Card>, Vec<String>) {
    let nodes = nodes(root);
    let linked = |(number, card): (&u64, &Result<Card, String>)| {
        let folder = root.join(NODES).join(number.to_string()).join("io_links");
        let links = numbered(&folder).into_iter();
        let links = links.map(|it| Properties::read(&folder.join(it.to_string())));
        let peers = links.filter(|it| it.get("type") == XGMI).map(|it| it.get("node_to"));
        let peers = peers.filter_map(|it| Some(nodes.get(&it)?.as_ref().ok()?.uuid.clone()));
        Some(Card { links: peers.collect(), ..card.clone().ok()? })
    };
    let left_out = nodes.values().filter_map(|it| it.clone().err()).collect();
    (nodes.iter().filter_map(linked).collect(), left_out)
}
