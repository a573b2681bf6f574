//! The daemon's operations on NVIDIA cards.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use futures::future::{BoxFuture, pending};
use gpumart_protocol::{
    B256, Label, LeaseId,
    api::{Reading, SignedReport},
};
use gpumart_runtime::{
    CudaSupport, RuntimeConfig, WorkerTask,
    job::{Hardware, Instance, Place},
};

use super::{
    NvidiaDevices,
    cuda::{Suspect, UNTRIED},
    lock,
    threads::MonitorThreads,
    trial::TrialSlice,
};
use crate::{
    allocator::Withheld,
    card::Card,
    devices::{Devices, OnBusy},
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
        let check = move |card: &Card, instance| {
            let found = config.check_cuda(&card.trial_hardware(instance))?;
            if let CudaSupport::OnlyUnconfined(why) = &found {
                tracing::warn!("WASI jobs get no CUDA here, so `wasm-cuda` is not offered: {why}");
            }
            let lacks = matches!(found, CudaSupport::OnlyUnconfined(_));
            allocator.send_if_modified(|it| {
                std::mem::replace(&mut it.selling.lacks_wasm_cuda, lacks) != lacks
            });
            Ok(())
        };
        let threads =
            tokio::task::spawn_blocking(move || MonitorThreads::start(&self, check, on_busy))
                .await?;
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
        let made = {
            let mut slices = lock(&self.slices);
            let made =
                slices.make(&self.driver, card, lease, (profile, place.span), self.timeouts.retry);
            *lock(&self.instances) = slices.ready();
            made
        };
        made.map(Some).map_err(|failure| {
            if failure.is_card_fault {
                lock(&self.cooldowns)
                    .insert(card.uuid.clone(), (Instant::now(), failure.why.clone()));
            }
            self.tidy();
            anyhow!("cannot make a {profile} slice: {}", failure.why)
        })
    }

    fn tidy(&self) {
        lock(&self.cooldowns).retain(|_, (since, _)| since.elapsed() < self.timeouts.cooldown);
        for card in self.cards.iter().filter(|card| !self.is_failed(&card.uuid)) {
            if card.profiles.is_empty() {
                self.withhold(
                    card,
                    self.other_use(card).or(self.cuda_fault(card)).map(Withheld::all),
                );
            } else {
                self.tidy_slices(card);
            }
        }
    }

    fn readings(&self, lease: LeaseId) -> Option<Vec<Reading>> {
        lock(&self.readings).get(&lease).cloned()
    }

    fn reports(&self, cards: &[Label], nonce: B256) -> Option<anyhow::Result<Vec<SignedReport>>> {
        let signs = |uuid| self.card(uuid).is_ok_and(|it| it.details.confidential == Some(true));
        let report = |uuid: &Label| {
            let mut due = lock(&self.reports);
            let wait = due.get(uuid).map(|at| at.saturating_duration_since(Instant::now()));
            anyhow::ensure!(
                wait <= Some(REPORT_PAUSE),
                "{uuid} has recently failed to sign a report"
            );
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
        let mut faults = lock(&self.faults);
        let was_delisted = faults.items.extract_if(.., |it| it.place.card == card.uuid).count() > 0;
        self.show_faults(&faults);
        faults.save().map(|()| was_delisted)
    }

    fn recheck_idle_cards(&self) {
        let is_idle = |card: &&Card| {
            !card.is_kept && self.allocator.borrow().grants.leases_on(&card.uuid) == 0
        };
        for card in self.cards.iter().filter(is_idle) {
            let suspect = Suspect { why: UNTRIED.to_owned(), due: Instant::now() };
            lock(&self.suspects).insert(card.uuid.clone(), suspect);
        }
    }

    fn trial_slice(self: Arc<Self>) -> anyhow::Result<Option<TrialSlice>> {
        let mut found = Ok(None);
        for card in self.cards.iter().filter(|card| !card.is_kept && !card.profiles.is_empty()) {
            found = self
                .trial_on(card)
                .and_then(|made| made.map_or_else(|| self.borrow_slice(card), Ok))
                .map(Some);
            if found.is_ok() {
                break;
            }
        }
        found
    }
}
