//! Implements the calls that list, create and destroy MIG instances.

use nvml_wrapper_sys::bindings::*;

use super::{Handle, NvmlResult, check_version, set, write_all, write_text};
use crate::{Machine, NvmlStatus};

const MAX_MIG_DEVICES: u32 = 7;
/// A compute instance's profiles: index, compute slices, and multiprocessors for each slice. As on
/// some real cards, two have one slice, and only the later one fills its GPU instance.
const COMPUTE_PROFILES: [(u32, u32, u32); 6] =
    [(0, 1, 12), (1, 2, 16), (2, 3, 16), (3, 4, 16), (4, 7, 16), (7, 1, 16)];
/// Ids differ from indices, so that a caller that confuses the two fails.
const COMPUTE_ID_BASE: u32 = 100;

fn require_privilege(machine: &Machine) -> NvmlResult {
    if machine.unprivileged { Err(NvmlStatus::NoPermission) } else { Ok(()) }
}

fn compute_profile(machine: &mut Machine, instance: Handle, index: u32) -> NvmlResult<(u32, u32)> {
    let id = instance.instance(machine)?.profile;
    let most = instance.card(machine)?.profile(|it| it.id == id)?.compute;
    let found = COMPUTE_PROFILES.iter().find(|it| it.0 == index && it.1 <= most);
    found.map(|(_, slices, each)| (*slices, slices * each)).ok_or(NvmlStatus::NotSupported)
}

calls! {
    fn nvmlDeviceGetMigMode(machine, device: Handle, current: &mut u32, pending: &mut u32) {
        let card = device.card(machine)?;
        card.profiles().first().ok_or(NvmlStatus::NotSupported)?;
        *current = card.mig.into();
        set(pending, *current)
    }

    fn nvmlDeviceGetGpuInstanceProfileInfoV(
        machine, device: Handle, index: u32, to: &mut nvmlGpuInstanceProfileInfo_v2_t
    ) {
        check_version::<nvmlGpuInstanceProfileInfo_v2_t>(to.version, 2)?;
        let profile = device.card(machine)?.profile(|it| it.index == index)?;
        (to.id, to.sliceCount, to.memorySizeMB) = (profile.id, profile.compute, profile.vram_mib);
        to.instanceCount = profile.starts.len() as u32;
        write_text(to.name.as_mut_ptr(), to.name.len() as u32, &format!("MIG {}", profile.name))
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        machine, device: Handle, id: u32, to: *mut nvmlGpuInstancePlacement_t, count: &mut u32
    ) {
        require_privilege(machine)?;
        let profile = device.card(machine)?.profile(|it| it.id == id)?;
        let place = |start: &u32| nvmlGpuInstancePlacement_t { start: *start, size: profile.size };
        let places: Vec<_> = profile.starts.iter().map(place).collect();
        write_all(to, std::mem::replace(count, places.len() as u32), &places)
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(
        machine, device: Handle, id: u32, place: &nvmlGpuInstancePlacement_t, to: &mut Handle
    ) {
        require_privilege(machine)?;
        if device.card(machine)?.profile(|it| it.id == id)?.size != place.size {
            return Err(NvmlStatus::InvalidArgument);
        }
        set(to, Handle::new(device.index(), machine.create(device.index(), id, place.start)?.serial))
    }

    fn nvmlDeviceGetGpuInstances(machine, device: Handle, id: u32, to: *mut Handle, count: &mut u32) {
        require_privilege(machine)?;
        let card = device.card(machine)?;
        let room = card.profile(|it| it.id == id)?.starts.len() as u32;
        let instances = card.instances.iter().filter(|it| it.profile == id);
        let handles: Vec<_> = instances.map(|it| Handle::new(device.index(), it.serial)).collect();
        *count = handles.len() as u32;
        write_all(to, room, &handles)
    }

    fn nvmlGpuInstanceGetInfo(machine, instance: Handle, to: &mut nvmlGpuInstanceInfo_t) {
        let instance = instance.instance(machine)?;
        (to.id, to.profileId) = (instance.id, instance.profile);
        set(&mut to.placement, nvmlGpuInstancePlacement_t { start: instance.start, size: instance.size })
    }

    fn nvmlGpuInstanceDestroy(machine, instance: Handle) {
        require_privilege(machine)?;
        if instance.instance(machine)?.compute.is_some() {
            return Err(NvmlStatus::InUse);
        }
        instance.card(machine)?.instances.retain(|it| it.serial != instance.serial());
        Ok(())
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
        machine, instance: Handle, index: u32, _: u32, to: &mut nvmlComputeInstanceProfileInfo_t
    ) {
        (to.sliceCount, to.multiprocessorCount) = compute_profile(machine, instance, index)?;
        to.instanceCount = 1;
        set(&mut to.id, COMPUTE_ID_BASE + index)
    }

    fn nvmlGpuInstanceCreateComputeInstance(machine, instance: Handle, id: u32, to: &mut Handle) {
        require_privilege(machine)?;
        let index = id.wrapping_sub(COMPUTE_ID_BASE);
        compute_profile(machine, instance, index)?;
        match &mut instance.instance(machine)?.compute {
            Some(_) => Err(NvmlStatus::InsufficientResources),
            none => set(none, Some(index)).and(set(to, instance)),
        }
    }

    fn nvmlGpuInstanceGetComputeInstances(
        machine, instance: Handle, id: u32, to: *mut Handle, count: &mut u32
    ) {
        require_privilege(machine)?;
        let has_one = instance.instance(machine)?.compute == Some(id.wrapping_sub(COMPUTE_ID_BASE));
        *count = has_one.into();
        write_all(to, 1, has_one.then_some(instance).as_slice())
    }

    fn nvmlComputeInstanceDestroy(machine, instance: Handle) {
        require_privilege(machine)?;
        let instance = instance.instance(machine)?;
        if let Some(fewer) = instance.in_use.checked_sub(1) {
            instance.in_use = fewer;
            return Err(NvmlStatus::InUse);
        }
        instance.compute.take().map(drop).ok_or(NvmlStatus::InvalidArgument)
    }

    fn nvmlDeviceGetMaxMigDeviceCount(_, _: Handle, to: &mut u32) { set(to, MAX_MIG_DEVICES) }

    // The indices are sparse, and a GPU instance without a compute instance has no index.
    fn nvmlDeviceGetMigDeviceHandleByIndex(machine, device: Handle, index: u32, to: &mut Handle) {
        let mut instances = device.card(machine)?.instances.iter();
        let found = instances.find(|it| it.start == index && it.compute.is_some());
        set(to, Handle::new(device.index(), found.ok_or(NvmlStatus::NotFound)?.serial))
    }

    fn nvmlDeviceGetGpuInstanceId(machine, device: Handle, to: &mut u32) {
        set(to, device.instance(machine)?.id)
    }

    fn nvmlDeviceGetComputeInstanceId(machine, device: Handle, to: &mut u32) {
        set(to, device.instance(machine).map(|_| 0)?)
    }
}
