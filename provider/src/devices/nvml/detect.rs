//! Reading which cards a host has.

use anyhow::{Context, anyhow, ensure};
use gpumart_market::Model;
use gpumart_protocol::{Details, Label, MIB};
use gpumart_runtime::job::MAX_CARDS;
use nvml_wrapper::{
    cuda_driver_version_major, cuda_driver_version_minor,
    enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus},
};
use nvml_wrapper_sys::bindings::nvmlConfComputeSystemState_t;

use super::{Device, Driver, NvmlError, RawDevice, explain, mig, raw};
use crate::card::{Card, ram_mib};

impl Driver {
    /// The versions of the driver, and of the newest CUDA that it runs.
    pub(crate) fn versions(&self) -> [Option<Label>; 2] {
        let cuda = self.nvml.sys_cuda_driver_version().ok().map(|version| {
            format!("{}.{}", cuda_driver_version_major(version), cuda_driver_version_minor(version))
        });
        [self.nvml.sys_driver_version().ok(), cuda].map(|it| it.map(|it| Label::lossy(&it)))
    }

    /// Returns the driver with its cards' handles, those cards, and why any other is left out.
    pub(crate) fn detect(self) -> anyhow::Result<(Self, Vec<Card>, Vec<String>)> {
        ensure!(
            !self.root.join("dev/dxg").exists(),
            "this is WSL2, where any job would get all of Windows' GPUs through /dev/dxg, and none \
             could be kept to its own card\n  provide from Linux itself; buying works here"
        );
        let (nvml, confidential) = (&self.nvml, self.is_confidential());
        let (mut found, mut left_out) = (Vec::<(Card, Device<'_>)>::new(), Vec::new());
        for index in 0..nvml.device_count().context("NVML cannot count the cards")?.min(MAX_CARDS) {
            let read = |device| anyhow::Ok((card(index, &device, confidential)?, device));
            match nvml.device_by_index(index).map_err(Into::into).and_then(read) {
                Ok((card, _)) if found.iter().any(|(listed, _)| listed.uuid == card.uuid) => {}
                Ok(both) => found.push(both),
                Err(error) => left_out.push(format!("card {index} is not listed: {error:#}")),
            }
        }
        ensure!(!found.is_empty(), "NVML reports no card that works\n  {}", left_out.join("\n  "));

        // This one query covers both NVLink bridges and switches.
        let is_linked = |one: &Device<'_>, other| {
            matches!(one.p2p_status(other, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok))
        };
        let with_links = |(card, device): &(Card, Device<'_>)| {
            let others =
                found.iter().filter(|it| it.0.uuid != card.uuid && is_linked(device, &it.1));
            Card { links: others.map(|(other, _)| other.uuid.clone()).collect(), ..card.clone() }
        };
        let cards = found.iter().map(with_links).collect();
        // SAFETY: the handles are kept beside the `nvml` that gave them.
        let handles =
            found.iter().map(|(card, it)| (card.uuid.clone(), RawDevice(unsafe { it.handle() })));
        Ok((Self { handles: handles.collect(), ..self }, cards, left_out))
    }

    /// Reads the system's state, since the capabilities call fails under SEV-SNP. The developer
    /// tools mode does not count, because it protects nothing.
    fn is_confidential(&self) -> Option<bool> {
        let mut state =
            nvmlConfComputeSystemState_t { environment: 0, ccFeature: 0, devToolsMode: 0 };
        // SAFETY: it writes only the struct.
        unsafe { raw!(self.nvml, nvmlSystemGetConfComputeState(&mut state)) }.ok()?;
        Some(state.ccFeature != 0 && state.devToolsMode == 0)
    }
}

fn card(index: u32, device: &Device<'_>, confidential: Option<bool>) -> anyhow::Result<Card> {
    let name = device.name()?;
    let in_mig_mode = match device.mig_mode() {
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => false,
        mode => mode?.current != 0,
    };
    let mut profiles = Vec::new();
    if in_mig_mode {
        let unread =
            |error| anyhow!("it is in MIG mode, and has no slice to sell: {}", explain(&error));
        profiles = mig::profiles(device).map_err(unread)?;
        ensure!(!profiles.is_empty(), "it is in MIG mode, and has no profiles");
    }
    let small = |number: Result<u32, NvmlError>| u8::try_from(number.ok()?).ok();
    let capability = device.cuda_compute_capability().ok();
    let details = Details {
        compute_capability: capability
            .map(|it| Label::lossy(&format!("{}.{}", it.major, it.minor))),
        pcie_generation: small(device.max_pcie_link_gen()),
        pcie_lanes: small(device.max_pcie_link_width()),
        ecc: device.is_ecc_enabled().ok().map(|ecc| ecc.currently_enabled),
        confidential: confidential.map(|is_on| is_on && !in_mig_mode),
    };
    // Under MIG the whole card's memory can be unreadable, and only slices are sold anyway.
    let vram_mib = match (device.memory_info(), profiles.iter().map(|it| it.vram_mib).max()) {
        (Err(NvmlError::NoPermission), Some(largest)) => largest,
        // The card shares the host's memory, as on a DGX Spark. Leave an eighth for the host.
        (Err(NvmlError::NotSupported), _) => ram_mib()? / 8 * 7,
        (memory, _) => memory?.total / MIB,
    };
    let card = Card::new(&device.uuid()?, &name, Model::reported_as(&name), vram_mib);
    Ok(Card { index, minor: device.minor_number().ok(), profiles, details, ..card })
}
