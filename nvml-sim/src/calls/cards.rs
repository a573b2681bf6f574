//! Implements the calls for device discovery and confidential computing.

use std::ffi::c_char;

use nvml_wrapper_sys::bindings::*;

use super::{Handle, check_version, set, write_all, write_text};
use crate::NvmlStatus;

calls! {
    fn nvmlInit_v2(_) { Ok(()) }

    fn nvmlShutdown(_) { Ok(()) }

    fn nvmlSystemGetDriverVersion(machine, to: *mut c_char, room: u32) {
        write_text(to, room, &machine.driver)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(machine, to: &mut i32) { set(to, machine.cuda) }

    fn nvmlDeviceGetCount_v2(machine, to: &mut u32) { set(to, machine.cards.len() as u32) }

    fn nvmlDeviceGetHandleByIndex_v2(machine, index: u32, to: &mut Handle) {
        let handle = Handle::new(index as usize, 0);
        handle.card(machine)?;
        set(to, handle)
    }

    fn nvmlDeviceGetName(machine, device: Handle, to: *mut c_char, room: u32) {
        write_text(to, room, &device.card(machine)?.name)
    }

    fn nvmlDeviceGetUUID(machine, device: Handle, to: *mut c_char, room: u32) {
        let card = device.card(machine)?.clone();
        match device.serial() {
            0 => write_text(to, room, &card.uuid),
            _ => write_text(to, room, &card.mig_uuid(device.instance(machine)?)),
        }
    }

    fn nvmlDeviceGetMinorNumber(machine, device: Handle, to: &mut u32) {
        set(to, device.card(machine)?.minor)
    }

    fn nvmlDeviceGetMemoryInfo_v2(machine, device: Handle, to: &mut nvmlMemory_v2_t) {
        check_version::<nvmlMemory_v2_t>(to.version, 2)?;
        let card = device.card(machine)?.clone();
        let (total_mib, used_mib) = match device.serial() {
            0 if card.has_no_memory => return Err(NvmlStatus::NotSupported),
            0 => (card.vram_mib, card.used_mib),
            _ => {
                let instance = device.instance(machine)?;
                (card.profile(|it| it.id == instance.profile)?.vram_mib, instance.used_mib)
            }
        };
        (to.total, to.used, to.free) = (total_mib << 20, used_mib << 20, (total_mib - used_mib) << 20);
        Ok(())
    }

    fn nvmlDeviceGetCudaComputeCapability(machine, device: Handle, major: &mut i32, minor: &mut i32) {
        let capability = device.card(machine)?.capability;
        *major = capability.0.into();
        set(minor, capability.1.into())
    }

    fn nvmlDeviceGetMaxPcieLinkGeneration(machine, device: Handle, to: &mut u32) {
        set(to, device.card(machine)?.pcie_generation)
    }

    fn nvmlDeviceGetMaxPcieLinkWidth(machine, device: Handle, to: &mut u32) {
        set(to, device.card(machine)?.pcie_lanes)
    }

    fn nvmlDeviceGetEccMode(machine, device: Handle, current: &mut u32, pending: &mut u32) {
        *current = device.card(machine)?.ecc.ok_or(NvmlStatus::NotSupported)?.into();
        set(pending, *current)
    }

    fn nvmlDeviceGetP2PStatus(machine, one: Handle, other: Handle, what: u32, to: &mut u32) {
        let (a, b) = (one.index(), other.index());
        let is_linked = machine.links.contains(&(a, b)) || machine.links.contains(&(b, a));
        // Any two cards support the other P2P capabilities over PCIe.
        match is_linked || what != nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_NVLINK {
            true => set(to, nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK),
            false => set(to, nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_NOT_SUPPORTED),
        }
    }

    fn nvmlSystemGetConfComputeState(machine, to: &mut nvmlConfComputeSystemState_t) {
        let is_on = machine.cards.iter().any(|card| card.chip.is_some());
        set(&mut to.ccFeature, is_on.into())
    }

    fn nvmlDeviceGetConfComputeGpuCertificate(
        machine, device: Handle, to: &mut nvmlConfComputeGpuCertificate_t
    ) {
        let chain = &device.card(machine)?.chip.as_ref().ok_or(NvmlStatus::NotSupported)?.chain;
        to.attestationCertChainSize = chain.len() as u32;
        let room = &mut to.attestationCertChain;
        write_all(room.as_mut_ptr(), room.len() as u32, chain.as_bytes())
    }

    fn nvmlDeviceGetConfComputeGpuAttestationReport(
        machine, device: Handle, to: &mut nvmlConfComputeGpuAttestationReport_t
    ) {
        machine.reports_asked += 1;
        let chip = device.card(machine)?.chip.as_ref().ok_or(NvmlStatus::NotSupported)?;
        let report = chip.report(&to.nonce);
        to.attestationReportSize = report.len() as u32;
        let room = &mut to.attestationReport;
        write_all(room.as_mut_ptr(), room.len() as u32, &report)
    }
}
