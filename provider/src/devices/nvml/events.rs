//! The driver's critical errors.

use nvml_wrapper::{EventSet, bitmasks::event::EventTypes};
use nvml_wrapper_sys::bindings::nvmlEventData_t;

use super::{Device, NvmlError, raw};

const NO_INSTANCE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Xid {
    pub(crate) number: u64,
    /// The id of the GPU instance that it is confined to.
    pub(crate) instance: Option<u32>,
}

/// One card's XID events. An event set is lost if a card rejects it, so each card has its own.
pub(crate) struct XidEvents<'a> {
    device: Device<'a>,
    set: EventSet<'a>,
}

impl<'a> XidEvents<'a> {
    pub(crate) fn of(device: Device<'a>) -> Result<Self, NvmlError> {
        let wanted = device.supported_event_types()? & EventTypes::CRITICAL_XID_ERROR;
        if wanted.is_empty() {
            return Err(NvmlError::NotSupported);
        }
        let set = device.register_events(wanted, device.nvml().create_event_set()?);
        Ok(Self { set: set.map_err(|failed| failed.error)?, device })
    }

    /// Returns the next pending event, without waiting.
    pub(crate) fn next(&self) -> Option<Xid> {
        // SAFETY: the struct holds integers and a pointer, and the set lives as long as `self`.
        let event = unsafe {
            let mut event: nvmlEventData_t = std::mem::zeroed();
            raw!(self.device.nvml(), nvmlEventSetWait_v2(self.set.handle(), &mut event, 0)).ok()?;
            event
        };
        let instance = Some(event.gpuInstanceId).filter(|id| *id != NO_INSTANCE);
        Some(Xid { number: event.eventData, instance })
    }
}
