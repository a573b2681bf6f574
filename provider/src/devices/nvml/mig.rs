//! A card's MIG profiles, and its GPU instances with their compute instances.

use std::{mem::zeroed, ptr};

use gpumart_protocol::Label;
use gpumart_runtime::job::Span;
use nvml_wrapper::Nvml;
use nvml_wrapper_sys::bindings::*;

use super::{Device, NvmlError, raw};
use crate::{card::Profile, placement::span};

/// More than any profile's placements or instances. NVML does not check the size of a buffer.
const MAX_ITEMS: usize = 64;

type NvmlResult<T> = Result<T, NvmlError>;

/// Reads each index up to `count`, and skips the many that the card does not support.
fn each<T>(count: u32, read: impl Fn(u32) -> NvmlResult<T>) -> NvmlResult<Vec<T>> {
    let is_hole = |found: &NvmlResult<T>| {
        matches!(found, Err(NvmlError::NotSupported | NvmlError::InvalidArg | NvmlError::NotFound))
    };
    (0..count).map(read).filter(|found| !is_hole(found)).collect()
}

/// Collects the items that an NVML call writes to a buffer.
fn listed<T: Copy>(
    blank: T,
    call: impl FnOnce(*mut T, *mut u32) -> NvmlResult<()>,
) -> NvmlResult<Vec<T>> {
    let (mut items, mut count) = ([blank; MAX_ITEMS], MAX_ITEMS as u32);
    call(items.as_mut_ptr(), &mut count)?;
    Ok(items.into_iter().take(count as usize).collect())
}

/// Reads the profiles by index. All other calls take the id in the result, not the index.
fn profile_infos(device: &Device<'_>) -> NvmlResult<Vec<nvmlGpuInstanceProfileInfo_v2_t>> {
    // SAFETY: the struct holds only integers, and is of the version that it states.
    each(NVML_GPU_INSTANCE_PROFILE_COUNT, |index| unsafe {
        let mut info: nvmlGpuInstanceProfileInfo_v2_t = zeroed();
        info.version = size_of_val(&info) as u32 | 2 << 24;
        let (nvml, card) = (device.nvml(), device.handle());
        raw!(nvml, nvmlDeviceGetGpuInstanceProfileInfoV(card, index, &mut info))?;
        Ok(info)
    })
}

/// The profiles that are sold. Those such as `1g.10gb+me` are left out, since they also take media
/// engines, which a span does not account for.
pub(crate) fn profiles(device: &Device<'_>) -> NvmlResult<Vec<Profile>> {
    let mut profiles = Vec::new();
    for info in profile_infos(device)? {
        let name: Vec<u8> = info.name.iter().map(|c| *c as u8).take_while(|c| *c != 0).collect();
        let name = Label::lossy(String::from_utf8_lossy(&name).trim_start_matches("MIG "));
        if !name.ends_with("gb") || info.sliceCount == 0 {
            continue;
        }
        let blank = nvmlGpuInstancePlacement_t { start: 0, size: 0 };
        // SAFETY: the list has room for them all. nvml-wrapper's own call always gives none.
        let places = listed(blank, |to, count| unsafe {
            let (nvml, card) = (device.nvml(), device.handle());
            raw!(nvml, nvmlDeviceGetGpuInstancePossiblePlacements_v2(card, info.id, to, count))
        })?;
        let spans = places.iter().map(|place| span(place.start, place.size));
        let placements = spans.filter(|span| *span != 0).collect();
        let (id, vram_mib, compute) = (info.id, info.memorySizeMB, info.sliceCount);
        profiles.push(Profile { name, id, vram_mib, compute, placements });
    }
    Ok(profiles)
}

/// A GPU instance that existed when it was listed or made.
pub(crate) struct GpuInstance<'a> {
    nvml: &'a Nvml,
    handle: nvmlGpuInstance_t,
    pub(crate) id: u32,
    /// The driver's id for its profile.
    pub(crate) profile: u32,
    pub(crate) span: Span,
}

pub(crate) struct MigDevice<'a> {
    pub(crate) device: Device<'a>,
    pub(crate) compute_id: u32,
}

impl<'a> GpuInstance<'a> {
    fn read(device: &'a Device<'a>, handle: nvmlGpuInstance_t) -> NvmlResult<Self> {
        // SAFETY: the struct holds integers and a pointer, and NVML has just given the handle.
        let info = unsafe {
            let mut info: nvmlGpuInstanceInfo_t = zeroed();
            raw!(device.nvml(), nvmlGpuInstanceGetInfo(handle, &mut info)).map(|()| info)?
        };
        let span = span(info.placement.start, info.placement.size);
        Ok(Self { nvml: device.nvml(), handle, id: info.id, profile: info.profileId, span })
    }

    /// Lists a card's instances, whoever made them. No other call lists an empty instance.
    pub(crate) fn all(device: &'a Device<'a>) -> NvmlResult<Vec<Self>> {
        let mut handles = Vec::new();
        for info in profile_infos(device)? {
            // SAFETY: the list has room for them all.
            handles.extend(listed(ptr::null_mut(), |to, count| unsafe {
                raw!(device.nvml(), nvmlDeviceGetGpuInstances(device.handle(), info.id, to, count))
            })?);
        }
        handles.into_iter().map(|handle| Self::read(device, handle)).collect()
    }

    pub(crate) fn create(device: &'a Device<'a>, profile: u32, span: Span) -> NvmlResult<Self> {
        let place =
            nvmlGpuInstancePlacement_t { start: span.trailing_zeros(), size: span.count_ones() };
        let mut handle = ptr::null_mut();
        // SAFETY: it reads the placement, and writes a handle.
        unsafe {
            let (nvml, card) = (device.nvml(), device.handle());
            raw!(nvml, nvmlDeviceCreateGpuInstanceWithPlacement(card, profile, &place, &mut handle))
        }?;
        Self::read(device, handle)
    }

    fn compute_profiles(&self) -> NvmlResult<Vec<nvmlComputeInstanceProfileInfo_t>> {
        let Self { nvml, handle, .. } = *self;
        let engines = NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
        // SAFETY: the struct holds only integers.
        each(NVML_COMPUTE_INSTANCE_PROFILE_COUNT, |index| unsafe {
            let mut info = zeroed();
            raw!(
                nvml,
                nvmlGpuInstanceGetComputeInstanceProfileInfo(handle, index, engines, &mut info)
            )?;
            Ok(info)
        })
    }

    /// Creates one compute instance with all of its multiprocessors. Two profiles can have the same
    /// slice count and still differ in multiprocessors.
    pub(crate) fn fill(&self) -> NvmlResult<()> {
        let profiles = self.compute_profiles()?.into_iter();
        let fullest = profiles.max_by_key(|it| (it.sliceCount, it.multiprocessorCount));
        let (id, mut made) = (fullest.ok_or(NvmlError::NotSupported)?.id, ptr::null_mut());
        // SAFETY: it writes a handle.
        unsafe { raw!(self.nvml, nvmlGpuInstanceCreateComputeInstance(self.handle, id, &mut made)) }
    }

    fn compute_instances(&self) -> NvmlResult<Vec<nvmlComputeInstance_t>> {
        let mut handles = Vec::new();
        for info in self.compute_profiles()? {
            // SAFETY: the list has room for them all.
            handles.extend(listed(ptr::null_mut(), |to, count| unsafe {
                raw!(self.nvml, nvmlGpuInstanceGetComputeInstances(self.handle, info.id, to, count))
            })?);
        }
        Ok(handles)
    }

    pub(crate) fn is_empty(&self) -> NvmlResult<bool> {
        Ok(self.compute_instances()?.is_empty())
    }

    pub(crate) fn empty(&self) -> NvmlResult<()> {
        // SAFETY: each handle was just listed, and is not used again.
        let destroy = |handle| unsafe { raw!(self.nvml, nvmlComputeInstanceDestroy(handle)) };
        self.compute_instances()?.into_iter().try_for_each(destroy)
    }

    pub(crate) fn destroy(self) -> NvmlResult<()> {
        // SAFETY: the handle is not used again.
        unsafe { raw!(self.nvml, nvmlGpuInstanceDestroy(self.handle)) }
    }

    /// Finds the MIG device of this instance. NVML's device count is a maximum, so it has gaps.
    pub(crate) fn device_of<'b>(card: &Device<'b>, id: u32) -> NvmlResult<MigDevice<'b>> {
        for device in each(card.mig_device_count()?, |index| card.mig_device_by_index(index))? {
            let (mut own_id, mut compute_id) = (0, 0);
            // SAFETY: each writes one number.
            unsafe {
                let (nvml, slice) = (card.nvml(), device.handle());
                raw!(nvml, nvmlDeviceGetGpuInstanceId(slice, &mut own_id))?;
                if own_id == id {
                    raw!(nvml, nvmlDeviceGetComputeInstanceId(slice, &mut compute_id))?;
                    return Ok(MigDevice { device, compute_id });
                }
            }
        }
        Err(NvmlError::NotFound)
    }
}
