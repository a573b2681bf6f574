//! The daemon's operations on NVIDIA cards.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use futures::future::{BoxFuture, pending};
use gpumart_protocol::{
    B256, Label, LeaseId,
    api::{Reading, SignedReport},
};
use gpumart_runtime::{
    CudaSupport, RuntimeConfig, WorkerTask,
    job::{Hardware, Instance, Place},
};
use tokio::task::spawn_blocking;

use super::{
    NvidiaDevices,
    cuda::{CudaCheck, Suspect, UNTRIED},
    threads::MonitorThreads,
    trial::TrialSlice,
};
use crate::{
    allocator::Withheld,
    card::Card,
    devices::{Devices, OnBusy, nvml},
};

/// A failed report request can hang a card, so requests are spaced out, more so after a failure.
const REPORT_PAUSE: Duration = Duration::from_secs(2);

const FAILED_REPORT_PAUSE: Duration = Duration::from_secs(600);

#[async_trait::async_trait]
impl Devices for NvidiaDevices {
    async fn monitor(
        self: Arc<Self>,
        config: Arc<RuntimeConfig>,
        on_busy: OnBusy,
    ) -> anyhow::Result<BoxFuture<'static, ()>> {
        let allocator = self.allocator.clone();
        // `wasm-cuda` is offered only while CUDA starts in a confined worker.
        let check: CudaCheck = Box::new(move |card: &Card, instance| {
            let found = config.check_cuda(&card.trial_hardware(instance))?;
            if let CudaSupport::OnlyUnconfined(why) = &found {
                tracing::warn!("WASI jobs get no CUDA here, so `wasm-cuda` is not offered: {why}");
            }
            let lacks = matches!(found, CudaSupport::OnlyUnconfined(_));
            allocator.send_if_modified(|it| {
                std::mem::replace(&mut it.selling.lacks_wasm_cuda, lacks) != lacks
            });
            Ok(())
        });
        let threads = spawn_blocking(move || MonitorThreads::start(&self, check, on_busy)).await?;
        Ok(Box::pin(async move {
            let _threads = threads;
            pending().await
        }))
    }

    fn diagnose(&self, config: &RuntimeConfig, hardware: Hardware) -> Option<String> {
        let why = config.start_cuda(&hardware, WorkerTask::Check).err()?;
        let cards = hardware.slice.map_or(hardware.devices, |(place, _)| vec![place.card]);
        cards.iter().for_each(|card| self.suspect(card, &why));
        self.tidy();
        Some(why)
    }

    fn create_slice(
        &self,
        lease: LeaseId,
        place: &Place,
        profile: &Label,
    ) -> anyhow::Result<Option<Instance>> {
        let card = self.card(&place.card)?;
        let mut slices = self.slices.lock();
        let made =
            slices.make(&self.driver, card, lease, (profile, place.span), self.timeouts.retry);
        *self.instances.lock() = slices.ready();
        drop(slices);
        made.map(Some).map_err(|failure| {
            if failure.is_card_fault {
                let cooldown = (Instant::now(), failure.why.clone());
                self.cooldowns.lock().insert(card.uuid.clone(), cooldown);
            }
            self.tidy();
            anyhow!("cannot make a {profile} slice: {}", failure.why)
        })
    }

    fn tidy(&self) {
        self.cooldowns.lock().retain(|_, (since, _)| since.elapsed() < self.timeouts.cooldown);
        for card in self.cards.iter().filter(|card| !self.is_failed(&card.uuid)) {
            if card.profiles.is_empty() {
                let in_use = self.other_use(card).map(Withheld::all);
                self.withhold(card, in_use.or(self.cuda_fault(card)));
            } else {
                self.tidy_slices(card);
            }
        }
    }

    fn user_of(&self, card: &Label) -> Option<String> {
        nvml::other_use(&self.driver, self.card(card).ok().filter(|it| !it.is_sold_in_use)?)
    }

    fn watts(&self) -> BTreeMap<Label, u32> {
        let read = |card: &Card| {
            let milliwatts = self.driver.device(&card.uuid).ok()?.power_usage().ok()?;
            Some((card.uuid.clone(), (milliwatts + 500) / 1000))
        };
        self.cards.iter().filter(|card| !self.is_failed(&card.uuid)).filter_map(read).collect()
    }

    fn readings(&self, lease: LeaseId) -> Option<Vec<Reading>> {
        self.readings.lock().get(&lease).cloned()
    }

    fn reports(&self, cards: &[Label], nonce: B256) -> Option<anyhow::Result<Vec<SignedReport>>> {
        let signs = |uuid| self.card(uuid).is_ok_and(|it| it.details.confidential == Some(true));
        let report = |uuid: &Label| {
            let mut due = self.reports.lock();
            let wait = due.get(uuid).map(|at| at.saturating_duration_since(Instant::now()));
            ensure!(wait <= Some(REPORT_PAUSE), "{uuid} has recently failed to sign a report");
            std::thread::sleep(wait.unwrap_or_default());
            let report = self.driver.report(uuid, nonce);
            let pause = if report.is_ok() { REPORT_PAUSE } else { FAILED_REPORT_PAUSE };
            due.insert(uuid.clone(), Instant::now() + pause);
            report.with_context(|| format!("{uuid} failed to sign a report"))
        };
        cards.iter().all(signs).then(|| cards.iter().map(report).collect())
    }

    fn relist(&self, name: &str) -> std::io::Result<bool> {
        let Some(card) = self.cards.iter().find(|card| card.is_named(name)) else {
            return Ok(false);
        };
        let mut faults = self.faults.lock();
        let was_delisted = faults.items.extract_if(.., |it| it.place.card == card.uuid).count() > 0;
        self.show_faults(&faults);
        faults.save().map(|()| was_delisted)
    }

    fn recheck_idle_cards(&self) {
        for card in self.cards.iter().filter(|card| !self.is_leased(card)) {
            let suspect = Suspect { why: UNTRIED.to_owned(), due: Instant::now() };
            self.suspects.lock().insert(card.uuid.clone(), suspect);
        }
    }

    fn trial_slice(self: Arc<Self>) -> anyhow::Result<Option<TrialSlice>> {
        let mut found = Ok(None);
        for card in
            self.cards.iter().filter(|card| !self.is_kept(card) && !card.profiles.is_empty())
        {
            let made = self.trial_on(card).transpose();
            found = made.unwrap_or_else(|| self.borrow_slice(card)).map(Some);
            if found.is_ok() {
                break;
            }
        }
        found
    }
}
