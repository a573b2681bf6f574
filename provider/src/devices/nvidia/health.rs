//! Tells card faults from job crashes, and delists a faulty card until a reboot or a `relist`.

use gpumart_protocol::Label;
use gpumart_runtime::job::Place;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use super::{BootState, NvidiaDevices};
use crate::{
    allocator::WHOLE_CARD,
    devices::nvml::{self, Xid, XidEvents},
};

/// The most XIDs read from one card in one round, since a job can raise them endlessly.
const MAX_XIDS: usize = 1024;
/// Some lost cards show only as unknown errors, but one such error can also be transient.
const MAX_UNANSWERED: u32 = 10;

/// A card's failure. The leases on `place` are ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fault {
    pub(super) place: Place,
    why: String,
}

/// Whether an XID leaves the card sound: a job's own crash, or one for which NVIDIA's catalogue
/// says to ignore it or to restart the program. A tenant must not be able to delist a card.
///
/// NVIDIA lists 94 that way, but it means failed memory. It omits 109, a job's hung kernel.
fn is_harmless(xid: u64) -> bool {
    let is_the_jobs = matches!(xid, 13 | 31 | 43 | 45 | 68 | 109);
    let needs_a_restart = matches!(
        xid,
        8 | 11 | 25 | 32 | 39..=41 | 60 | 69..=72 | 75..=77 | 80 | 82..=86 | 88 | 89
    ) || matches!(xid, 96..=105 | 126..=135 | 139);
    let needs_nothing = matches!(
        xid,
        14 | 37 | 38 | 44 | 63 | 66 | 67 | 92 | 93 | 106
            ..=108 | 121 | 137 | 141 | 152 | 153 | 157 | 160 | 161
    );
    is_the_jobs || needs_a_restart || needs_nothing
}

pub(crate) struct HealthCheck<'a> {
    uuid: &'a Label,
    events: Option<XidEvents<'a>>,
    /// Consecutive rounds in which the driver returned an unknown error.
    unanswered: u32,
}

impl NvidiaDevices {
    pub(crate) fn health_check(&self, index: usize) -> HealthCheck<'_> {
        let uuid = &self.cards[index].uuid;
        let events = self.driver.device(uuid).and_then(XidEvents::of);
        let events = events.inspect_err(|why| tracing::warn!("no XID events on {uuid}: {why}"));
        HealthCheck { uuid, events: events.ok(), unanswered: 0 }
    }

    pub(crate) fn check_health(&self, check: &mut HealthCheck<'_>) {
        let HealthCheck { uuid, events, unanswered } = check;
        let xids = events.iter().flat_map(|events| std::iter::from_fn(|| events.next()));
        for Xid { number, instance } in xids.take(MAX_XIDS).filter(|it| !is_harmless(it.number)) {
            let span = instance.and_then(|id| self.span_of(uuid, id)).unwrap_or(WHOLE_CARD);
            self.note_fault(uuid, span, format!("the driver reported XID {number}"));
        }
        let answer = self.driver.device(uuid).and_then(|device| device.memory_info());
        *unanswered =
            if let Err(NvmlError::Unknown) = answer { unanswered.saturating_add(1) } else { 0 };
        if let Err(NvmlError::GpuLost) = answer {
            self.note_fault(uuid, WHOLE_CARD, "it has fallen off the bus".to_owned());
        } else if *unanswered >= MAX_UNANSWERED {
            self.note_fault(uuid, WHOLE_CARD, "the driver can no longer read it".to_owned());
        }
    }

    fn span_of(&self, uuid: &Label, id: u32) -> Option<u8> {
        let device = self.driver.device(uuid).ok()?;
        let instances = nvml::GpuInstance::all(&device).ok()?;
        instances.iter().find(|instance| instance.id == id).map(|instance| instance.span)
    }

    fn note_fault(&self, uuid: &Label, span: u8, why: String) {
        let (mut faults, place) = (self.faults.lock(), Place { card: uuid.clone(), span });
        let covers = |known: &Fault| known.place.card == *uuid && known.place.span & span == span;
        if faults.items.iter().any(covers) {
            return;
        }
        tracing::error!("{uuid} is delisted, until a reboot or `gpumart provide relist`: {why}");
        faults.items.push(Fault { place, why });
        self.show_faults(&faults);
        if let Err(error) = faults.save() {
            tracing::error!("a restart will forget this fault: {error}");
        }
    }

    pub(super) fn show_faults(&self, faults: &BootState<Vec<Fault>>) {
        let all = faults.items.iter().map(|fault| (fault.place.clone(), fault.why.clone()));
        self.allocator.send_modify(|allocator| allocator.health.faults = all.collect());
    }
}
