//! Implements the calls for telemetry and events.

use nvml_wrapper_sys::bindings::*;

use super::{Handle, NvmlResult, set, write_all};
use crate::{Card, Machine, NvmlStatus};

const XID_EVENTS: u64 = nvmlEventTypeXidCriticalError as u64;
const NO_INSTANCE: u32 = u32::MAX;

/// Returns the card, or `NotSupported` for a MIG device: some metrics exist only for whole cards.
fn whole_card(machine: &mut Machine, device: Handle) -> NvmlResult<&mut Card> {
    Some(device.card(machine)?).filter(|_| device.serial() == 0).ok_or(NvmlStatus::NotSupported)
}

fn list_processes(count: u32, room: &mut u32, to: *mut nvmlProcessInfo_t) -> NvmlResult {
    let process = |pid| nvmlProcessInfo_t {
        pid,
        usedGpuMemory: 0,
        gpuInstanceId: NO_INSTANCE,
        computeInstanceId: NO_INSTANCE,
    };
    let all = Vec::from_iter((Card::FIRST_PID..).take(count as usize).map(process));
    write_all(to, std::mem::replace(room, count), &all)
}

calls! {
    fn nvmlDeviceGetUtilizationRates(machine, device: Handle, to: &mut nvmlUtilization_t) {
        let card = Some(device.card(machine)?).filter(|card| !card.mig);
        set(&mut to.gpu, card.ok_or(NvmlStatus::NotSupported)?.utilization)
    }

    fn nvmlDeviceGetPowerUsage(machine, device: Handle, to: &mut u32) {
        set(to, whole_card(machine, device)?.milliwatts.ok_or(NvmlStatus::NoPermission)?)
    }

    fn nvmlDeviceGetTemperature(machine, device: Handle, _: u32, to: &mut u32) {
        set(to, whole_card(machine, device)?.celsius)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(
        machine, device: Handle, room: &mut u32, to: *mut nvmlProcessInfo_t
    ) {
        list_processes(device.card(machine)?.processes, room, to)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(
        machine, device: Handle, room: &mut u32, to: *mut nvmlProcessInfo_t
    ) {
        list_processes(device.card(machine)?.drawing, room, to)
    }

    // A sample is an instance's handle on the heap.
    fn nvmlGpmSampleAlloc(_, to: &mut *mut Handle) { set(to, Box::into_raw(Box::new(Handle(0)))) }

    fn nvmlGpmSampleFree(_, _: Box<Handle>) { Ok(()) }

    fn nvmlGpmMigSampleGet(machine, device: Handle, id: u32, to: &mut Handle) {
        let card = Some(device.card(machine)?).filter(|card| card.capability >= (9, 0));
        let found = card.ok_or(NvmlStatus::NotSupported)?.instances.iter().find(|it| it.id == id);
        set(to, Handle::new(device.index(), found.ok_or(NvmlStatus::InvalidArgument)?.serial))
    }

    fn nvmlGpmMetricsGet(machine, request: &mut nvmlGpmMetricsGet_t) {
        // SAFETY: both are samples that this library allocated.
        let [older, newer] = [request.sample1, request.sample2].map(|it| unsafe { *it.cast::<Handle>() });
        let metric = &mut request.metrics[0];
        if older.0 != newer.0 || metric.metricId != nvmlGpmMetricId_t_NVML_GPM_METRIC_GRAPHICS_UTIL {
            return Err(NvmlStatus::InvalidArgument);
        }
        set(&mut metric.value, newer.instance(machine)?.utilization.into())
    }

    // An event set is a bit mask of the registered cards.
    fn nvmlEventSetCreate(_, to: &mut *mut u64) { set(to, Box::into_raw(Box::new(0))) }

    fn nvmlEventSetFree(_, _: Box<u64>) { Ok(()) }

    fn nvmlDeviceGetSupportedEventTypes(machine, device: Handle, to: &mut u64) {
        set(to, device.card(machine).map(|_| XID_EVENTS)?)
    }

    fn nvmlDeviceRegisterEvents(_, device: Handle, types: u64, cards: &mut u64) {
        let registered = *cards | 1 << device.index();
        if types == XID_EVENTS { set(cards, registered) } else { Err(NvmlStatus::NotSupported) }
    }

    fn nvmlEventSetWait_v2(machine, cards: &u64, to: &mut nvmlEventData_t, _: u32) {
        let next = machine.xids.iter().position(|xid| cards >> xid.card & 1 == 1);
        let xid = machine.xids.remove(next.ok_or(NvmlStatus::Timeout)?);
        (to.device, to.eventType) = (Handle::new(xid.card, 0).0 as nvmlDevice_t, XID_EVENTS);
        (to.eventData, to.gpuInstanceId) = (xid.number, xid.instance.unwrap_or(NO_INSTANCE));
        Ok(())
    }
}
