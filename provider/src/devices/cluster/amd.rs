//! Reads a node's AMD cards from the labels of AMD's node labeller.

use gpumart_market::Model;

use crate::{card::Card, prices::NodeLabels};

/// The card behind a resource such as `gpu` or `cpx_nps4`, and its model's number of compute dies.
pub(super) fn card(labels: &NodeLabels, resource: &str) -> Result<(Card, u32), String> {
    let label = |name: &str| labels.get(&format!("amd.com/gpu.{name}")).map(String::as_str);
    let lacks =
        |name| format!("it has no label amd.com/gpu.{name}: is AMD's node labeller running?");
    let id = label("device-id").ok_or_else(|| lacks("device-id"))?;
    let unknown = || format!("its AMD cards, with the device id {id}, are not in the catalogue");
    let model = Model::with_pci_id(id).ok_or_else(unknown)?;
    let whole = model.compute();
    // By default, the plugin calls a partition a `gpu` too.
    let mode = Some(resource).filter(|it| *it != "gpu").or(label("compute-memory-partition"));
    let by_memory = || {
        let gib: u64 = label("vram")?.strip_suffix('G')?.parse().ok()?;
        Some(((gib * 1024 * u64::from(whole)) as f64 / model.vram_mib as f64).round() as u32)
    };
    let xccs = match mode.and_then(|it| it.split('_').next()) {
        _ if whole == 1 => 1,
        Some("spx") => whole,
        Some("dpx") => whole / 2,
        Some("qpx") => whole / 4,
        Some("cpx") => 1,
        Some(other) => return Err(format!("its partition mode `{other}` is unknown")),
        None => by_memory().filter(|it| *it > 0).ok_or_else(|| lacks("vram"))?,
    };
    Ok((Card::amd(model, Some(xccs)), whole))
}
