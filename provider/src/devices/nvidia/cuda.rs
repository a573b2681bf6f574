//! Withholds a card until CUDA has started on it. NVML can work while CUDA does not: with the
//! fabric manager down, with no `/dev/nvidia-uvm`, or between a driver upgrade and the next boot.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use gpumart_protocol::Label;
use gpumart_runtime::job::Instance;

use super::NvidiaDevices;
use crate::card::Card;

const RETRY_AFTER: Duration = Duration::from_secs(15);
pub(super) const UNTRIED: &str = "CUDA has not been tried on it yet";

#[derive(Debug)]
pub(super) struct Suspect {
    pub(super) why: String,
    pub(super) due: Instant,
}

/// Starts CUDA on a card, or on a slice of it.
pub(crate) type CudaCheck =
    Box<dyn Fn(&Card, Option<Instance>) -> Result<(), String> + Send + Sync>;

impl NvidiaDevices {
    pub(crate) fn suspect(&self, card: &Label, why: &str) {
        let why = format!("CUDA does not start on it: {why}");
        let due = Instant::now() + RETRY_AFTER;
        self.suspects.lock().insert(card.clone(), Suspect { why, due });
    }

    /// Checks in parallel the suspect cards that are due, for sale, and that nothing is using.
    pub(crate) fn check_suspects(self: &Arc<Self>, check: &CudaCheck) {
        let is_due = |card: &&Card| {
            self.suspects.lock().get(&card.uuid).is_some_and(|it| it.due <= Instant::now())
                && !self.is_failed(&card.uuid)
                && !self.is_kept(card)
                && !(card.profiles.is_empty()
                    && (self.is_leased(card) || self.other_use(card).is_some()))
        };
        thread::scope(|scope| {
            for card in self.cards.iter().filter(is_due) {
                scope.spawn(move || match self.check_card(card, check) {
                    Some(Ok(())) => drop(self.suspects.lock().remove(&card.uuid)),
                    Some(Err(why)) => self.suspect(&card.uuid, &why),
                    None => {}
                });
            }
        });
    }

    /// Tries CUDA on a card. Returns `None` for a card in MIG mode that has no room for a slice.
    pub(crate) fn check_card(
        self: &Arc<Self>,
        card: &Card,
        check: &CudaCheck,
    ) -> Option<Result<(), String>> {
        if card.profiles.is_empty() {
            return Some(check(card, None));
        }
        match self.trial_on(card).transpose()? {
            Ok(trial) => Some(check(card, Some(trial.instance.clone()))),
            Err(error) => Some(Err(format!("{error:#}"))),
        }
    }
}
