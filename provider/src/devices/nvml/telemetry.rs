//! Reads the metrics of a card or slice. One that the driver denies is unknown, and never 0.

use std::fs;

use gpumart_protocol::{Label, MIB, api::Reading, printable};
use nvml_wrapper::{
    enum_wrappers::device::TemperatureSensor,
    enums::{device::UsedGpuMemory, gpm::GpmMetricId},
    gpm::{GpmSample, gpm_metrics_get},
    struct_wrappers::device::ProcessInfo,
};

use super::{Device, Driver, GpuInstance};
use crate::card::Card;

/// A slice's counters at one moment (Hopper and later). Utilization is the change between two.
pub(crate) type Sample<'a> = Option<GpmSample<'a>>;

/// Reads a whole card, or its GPU instance with this id, whose last `sample` is replaced.
pub(crate) fn read<'a>(
    name: Label,
    card: &Device<'a>,
    instance: Option<u32>,
    sample: &mut Sample<'a>,
) -> Reading {
    let (memory, percent) = match instance {
        None => (card.memory_info(), card.utilization_rates().ok().map(|it| f64::from(it.gpu))),
        Some(id) => {
            let older = std::mem::replace(sample, card.gpm_mig_sample(id).ok());
            let busy = older.zip(sample.as_ref()).and_then(|(older, newer)| {
                let metrics =
                    gpm_metrics_get(card.nvml(), &older, newer, &[GpmMetricId::GraphicsUtil]);
                Some(metrics.ok()?.pop()?.ok()?.value)
            });
            (GpuInstance::device_of(card, id).and_then(|slice| slice.device.memory_info()), busy)
        }
    };
    let (memory, percent) = (memory.ok(), percent.filter(|it| it.is_finite()));
    Reading {
        device: name,
        utilization: percent.map(|it| it.clamp(0.0, 100.0).round() as u8),
        memory_used_mib: memory.as_ref().map(|memory| memory.used / MIB),
        memory_mib: memory.map(|memory| memory.total / MIB),
        power_watts: card.power_usage().ok().map(|milliwatts| (milliwatts + 500) / 1000),
        temperature_celsius: card.temperature(TemperatureSensor::Gpu).ok(),
    }
}

/// Describes what is using a whole card. A process that also draws graphics is taken for part of a
/// desktop, and counts only by memory use. So do processes in other namespaces, which are unlisted.
pub(crate) fn other_use(driver: &Driver, card: &Card) -> Option<String> {
    let device = driver.device(&card.uuid).ok()?;
    let drawing = device.running_graphics_processes().unwrap_or_default();
    let mut computing = device.running_compute_processes().unwrap_or_default();
    computing.retain(|process| drawing.iter().all(|it| it.pid != process.pid));
    let memory = device.memory_info().ok().filter(|_| !card.shares_memory());
    let is_filled = memory.is_some_and(|it| it.used > it.total / 16);
    let name = |process: &ProcessInfo| {
        let program = fs::read_link(driver.root.join(format!("proc/{}/exe", process.pid))).ok();
        let name = program.as_ref().and_then(|it| it.file_name()?.to_str());
        format!("{} (process {})", printable(name.unwrap_or("a program")), process.pid)
    };
    let largest = drawing.iter().max_by_key(|it| match it.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => bytes,
        UsedGpuMemory::Unavailable => 0,
    });
    let user = match (computing.first(), is_filled) {
        (Some(process), _) => name(process),
        (None, true) => largest.map_or("something else".to_owned(), name),
        (None, false) => return None,
    };
    Some(format!("{user} is using it: see --sell-in-use"))
}
