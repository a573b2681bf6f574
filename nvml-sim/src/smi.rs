//! Builds a [`Machine`] from the output of `nvidia-smi -q -x` on a real host.

use uppsala::{Document, NodeId};

use crate::Machine;

fn text(document: &Document<'_>, under: NodeId, path: &str) -> Option<String> {
    let child = |parent, name| {
        let is_named =
            |it: &NodeId| document.element(*it).is_some_and(|it| it.name.local_name == name);
        document.children(parent).into_iter().find(is_named)
    };
    Some(document.text_content_deep(path.split('/').try_fold(under, child)?))
}

impl Machine {
    /// Parses the XML output. It has no topology, so all cards are assumed to share one NVSwitch.
    pub fn recorded(xml: &str) -> Option<Self> {
        let document = uppsala::parse(xml).ok()?;
        let (top, gpus) = (document.document_element()?, document.get_elements_by_tag_name("gpu"));
        let names = gpus.iter().map(|gpu| text(&document, *gpu, "product_name"));
        let names: Vec<String> = names.collect::<Option<_>>()?;
        let mut machine = Self::of(&Vec::from_iter(names.iter().map(String::as_str)));
        machine.driver = text(&document, top, "driver_version")?;
        let cuda = text(&document, top, "cuda_version")?;
        let (major, minor) = cuda.split_once('.')?;
        machine.cuda = major.parse::<i32>().ok()? * 1000 + minor.parse::<i32>().ok()? * 10;

        for (card, gpu) in machine.cards.iter_mut().zip(gpus) {
            let text = |path| text(&document, gpu, path);
            let number = |path| text(path)?.split([' ', 'x']).next()?.parse::<f64>().ok();
            card.uuid = text("uuid")?;
            card.minor = number("minor_number")? as u32;
            card.vram_mib = number("fb_memory_usage/total")? as u64;
            card.used_mib = number("fb_memory_usage/used")? as u64;
            card.pcie_generation = number("pci/pci_gpu_link_info/pcie_gen/max_link_gen")? as u32;
            card.pcie_lanes = number("pci/pci_gpu_link_info/link_widths/max_link_width")? as u32;
            card.ecc = Some(text("ecc_mode/current_ecc")? == "Enabled");
            card.mig = text("mig_mode/current_mig")? == "Enabled";
            card.celsius = number("temperature/gpu_temp")? as u32;
            card.utilization = number("utilization/gpu_util")? as u32;
            let watts = number("gpu_power_readings/instant_power_draw");
            card.milliwatts = watts.map(|watts| (watts * 1000.0).round() as u32);
        }
        let count = machine.cards.len();
        machine.links = (0..count).flat_map(|a| (0..a).map(move |b| (a, b))).collect();
        Some(machine)
    }
}
