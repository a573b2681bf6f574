//! The threads that monitor the cards. NVML's calls block, and can hang on a faulty card, so each
//! card's health check has a thread of its own.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Barrier,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use gpumart_protocol::{LeaseId, api::Reading};
use gpumart_runtime::job::Place;

use super::{CudaCheck, NvidiaDevices};
use crate::devices::{
    Devices, OnBusy,
    nvml::{self, Sample},
};

/// This bounds the time that is billed after a fault.
const HEALTH_EVERY: Duration = Duration::from_millis(200);
const READ_EVERY: Duration = Duration::from_secs(1);
/// How long start-up waits for the CUDA checks if leases are open, whose buyers are waiting to pay.
const FIRST_ROUND_WITH_LEASES: Duration = Duration::from_secs(5);

/// The threads stop when this is dropped.
pub(crate) struct MonitorThreads {
    _stop: Vec<Sender<()>>,
}

fn goes_on(stop: &Receiver<()>, pause: Duration) -> bool {
    stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout)
}

impl MonitorThreads {
    /// Blocks until CUDA has been tried. Call it once the open leases are in the allocator.
    /// `on_busy` is called with each lease whose devices are busy.
    pub(crate) fn start(nvidia: &Arc<NvidiaDevices>, check: CudaCheck, on_busy: OnBusy) -> Self {
        let (mut stops, listening) = (Vec::new(), Arc::new(Barrier::new(nvidia.cards.len() + 1)));
        for index in 0..nvidia.cards.len() {
            let (nvidia, listening) = (nvidia.clone(), listening.clone());
            let (stop, stopped) = mpsc::channel();
            stops.push(stop);
            thread::spawn(move || {
                let mut health_check = nvidia.health_check(index);
                listening.wait();
                while goes_on(&stopped, HEALTH_EVERY) {
                    nvidia.check_health(&mut health_check);
                }
            });
        }
        // Sell nothing until leftover slices are gone, CUDA has started, and XIDs are watched.
        nvidia.tidy();
        nvidia.recheck_idle_cards();
        listening.wait();

        let (checked, (stop, stopped)) = (nvidia.clone(), mpsc::channel());
        let (first_round, has_ended) = mpsc::channel::<()>();
        stops.push(stop);
        thread::spawn(move || {
            checked.check_suspects(&check);
            drop(first_round);
            while goes_on(&stopped, READ_EVERY) {
                checked.check_suspects(&check);
            }
        });

        let is_idle = nvidia.allocator.borrow().grants.leased().is_empty();
        let timeout = if is_idle { Duration::MAX } else { FIRST_ROUND_WITH_LEASES };
        let _ = has_ended.recv_timeout(timeout);
        nvidia.tidy();

        let (nvidia, (stop, stopped)) = (nvidia.clone(), mpsc::channel());
        stops.push(stop);
        thread::spawn(move || {
            let mut samples = BTreeMap::new();
            while goes_on(&stopped, READ_EVERY) {
                nvidia.tidy();
                nvidia.read_all(&mut samples, &on_busy);
            }
        });
        Self { _stop: stops }
    }
}

impl NvidiaDevices {
    fn read_all<'a>(&'a self, samples: &mut BTreeMap<LeaseId, Sample<'a>>, on_busy: &OnBusy) {
        let leased = self.allocator.borrow().grants.leased();
        let instances = self.instances.lock().clone();
        samples.retain(|lease, _| leased.contains_key(lease));
        let mut all = BTreeMap::new();
        for (lease, places) in leased {
            let instance = instances.get(&lease).copied();
            let sample = samples.entry(lease).or_default();
            let read = |place: &Place| {
                let is_slice = self.card(&place.card).is_ok_and(|card| !card.profiles.is_empty());
                match self.driver.device(&place.card) {
                    // A slice's tenant must not see its neighbours' utilization or memory.
                    Ok(card) if is_slice == instance.is_some() && !self.is_failed(&place.card) => {
                        nvml::read(place.device(is_slice), &card, instance, sample)
                    }
                    _ => Reading::unknown(place.device(is_slice)),
                }
            };
            let readings: Vec<Reading> = places.iter().map(read).collect();
            if readings.iter().any(|reading| reading.utilization > Some(0)) {
                on_busy(lease);
            }
            all.insert(lease, readings);
        }
        *self.readings.lock() = all;
    }
}
