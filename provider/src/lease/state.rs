//! A lease's state machine and meter: events in, effects out. No I/O, and no clock.

use gpumart_protocol::{EndReason, Limits, Sales, Tariff, Terms, Usdc, api::LeaseState};
use gpumart_runtime::job::Outcome;
use serde::{Deserialize, Serialize};

/// The longest that an unpaid job runs on, and the time that a buyer gets to pay after our restart.
const GRACE_MS: u64 = 60_000;
/// The same for a volume, if its host was away for long. Its meter is written only each hour.
const VOLUME_GRACE_MS: u64 = 24 * 3_600_000;
const LONG_ABSENCE_MS: u64 = 2 * 3_600_000;
/// A held lease that has used its start-up allowance ends after this long without a call.
const SILENCE_MS: u64 = 60_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    /// The hardware is set aside, and the first deposit is being mined.
    Funding {
        hold: bool,
    },
    #[default]
    Held,
    /// The job starts as soon as the lease has its hardware.
    Queued,
    Starting,
    Running,
    Ended(Outcome),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Event {
    /// A payment for more time was taken.
    Paid { seconds: u64 },
    /// A payment for more time was refused, by a quota.
    Refused(String),
    /// The buyer ended the hold.
    Start,
    /// A lease that was waiting has its hardware.
    Equipped,
    /// A spot lease must give way.
    Notice,
    /// The buyer made a call.
    Heartbeat,
    /// The job has run for this long in all.
    Ran { ms: u64 },
    /// The worker is gone. This event repeats until the lease ends.
    JobEnded(Outcome),
    /// The lease must end.
    End(Outcome),
    /// Time passed while this daemon was serving.
    Tick { ms: u64 },
    /// The daemon was down, or could not see the job for a while.
    Restarted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Launch,
    /// Tell the job that it has little time left.
    Warn,
    /// Stop the worker. The lease ends only when it is gone, so a slice never has two jobs.
    Stop,
    /// Free the hardware, and settle.
    Close,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lifecycle {
    phase: Phase,
    paid_seconds: u64,
    /// Time spent held or starting.
    waited_ms: u64,
    /// The job's running time, once it has started.
    ran_ms: Option<u64>,
    /// Why the worker was told to stop.
    stopping: Option<Outcome>,
    /// Whether it waits for its hardware. That time is neither metered nor counted as start-up.
    #[serde(default)]
    waits: bool,
    /// Whether the time that its container takes to start is free, however long that is.
    #[serde(default)]
    pub(crate) pulls_free: bool,
    /// Whether it is a volume, whose meter runs for as long as it exists.
    #[serde(default)]
    pub(crate) is_volume: bool,
    /// How long its job may take to stop.
    #[serde(default)]
    pub(crate) grace_s: u64,
    /// The time left of its pre-emption notice.
    notice_ms: Option<u64>,
    #[serde(skip)]
    silent_ms: u64,
    #[serde(skip)]
    catch_up_ms: u64,
    #[serde(skip)]
    refused: Option<String>,
}

impl Lifecycle {
    pub(crate) fn new(hold: bool) -> Self {
        Self { phase: Phase::Funding { hold }, catch_up_ms: GRACE_MS, ..Self::default() }
    }

    /// Like `new`, for a lease that gets its hardware later.
    pub(crate) fn waiting(hold: bool) -> Self {
        Self { waits: true, ..Self::new(hold) }
    }

    pub(crate) fn handle(&mut self, event: Event) -> Option<Effect> {
        match (&self.phase, event) {
            (Phase::Ended(_), _) => None,

            (&Phase::Funding { hold }, Event::Paid { seconds }) => {
                (self.paid_seconds, self.phase, self.catch_up_ms) = (seconds, Phase::Held, 0);
                if hold { None } else { self.handle(Event::Start) }
            }
            (_, Event::Paid { seconds }) => {
                (self.paid_seconds, self.refused) = (self.paid_seconds + seconds, None);
                None
            }
            (_, Event::Refused(why)) => {
                self.refused = Some(why);
                None
            }
            (Phase::Held | Phase::Queued, Event::Start) => {
                self.phase = if self.waits { Phase::Queued } else { Phase::Starting };
                (!self.waits).then_some(Effect::Launch)
            }
            (phase, Event::Equipped) => {
                let is_queued = *phase == Phase::Queued;
                (self.waits, self.silent_ms) = (false, 0);
                if is_queued { self.handle(Event::Start) } else { None }
            }
            (_, Event::Notice) if self.has_notice() => None,
            (Phase::Running, Event::Notice) => {
                self.notice_ms = Some(Sales::NOTICE_S * 1000);
                Some(Effect::Warn)
            }
            // A job that has not begun has nothing to save.
            (_, Event::Notice) => {
                self.notice_ms = Some(0);
                self.handle(Event::End(EndReason::Preempted.into()))
            }
            (_, Event::Heartbeat) => {
                self.silent_ms = 0;
                None
            }

            (_, Event::Ran { .. }) if self.has_fault() => None,
            (Phase::Starting | Phase::Running, Event::Ran { ms }) => {
                if self.is_volume && ms > self.ran_ms() + LONG_ABSENCE_MS {
                    self.catch_up_ms = VOLUME_GRACE_MS;
                }
                (self.phase, self.ran_ms) = (Phase::Running, self.ran_ms.max(Some(ms)));
                None
            }
            (Phase::Starting | Phase::Running, Event::End(why)) => {
                if self.stopping.is_none() || why.reason == EndReason::HardwareFault {
                    self.stopping = Some(why);
                }
                Some(Effect::Stop)
            }
            (Phase::Funding { .. } | Phase::Held | Phase::Queued, Event::End(why)) => self.end(why),
            // The job ran on while the daemon was down, so give its buyer time to pay for that.
            (_, Event::JobEnded(_))
                if self.catch_up_ms > 0
                    && !self.is_volume
                    && self.stopping.is_none()
                    && self.seconds() > self.paid_seconds =>
            {
                None
            }
            (_, Event::JobEnded(outcome)) => {
                let as_told = self.has_fault()
                    || matches!(outcome.reason, EndReason::Stopped | EndReason::ProviderFailed);
                let told = self.stopping.take().filter(|_| as_told);
                self.end(told.unwrap_or(outcome))
            }

            (_, Event::Restarted) => {
                self.catch_up_ms = self.catch_up_ms.max(GRACE_MS);
                // A crash may have come between writing either of these and doing it.
                let warns = self.has_notice() && self.phase == Phase::Running;
                if self.is_stopping() { Some(Effect::Stop) } else { warns.then_some(Effect::Warn) }
            }
            (_, Event::Tick { ms }) => self.tick(ms),
            (_, Event::Start | Event::Ran { .. }) => None,
        }
    }

    fn tick(&mut self, ms: u64) -> Option<Effect> {
        self.silent_ms += ms;
        self.catch_up_ms = self.catch_up_ms.saturating_sub(ms);
        if self.is_funding() {
            // If a crash lost the first request, its buyer may still repeat it.
            let lost = Outcome::because(EndReason::ProviderFailed, "the first payment was cut off");
            return if self.catch_up_ms > 0 { None } else { self.end(lost) };
        }
        if self.waits {
            return None;
        }
        self.notice_ms = self.notice_ms.map(|left| left.saturating_sub(ms));
        if self.notice_ms == Some(0) && self.stopping.is_none() {
            return self.handle(Event::End(EndReason::Preempted.into()));
        }
        let out_of_allowance = self.waited_ms + ms > Terms::STARTUP_ALLOWANCE_S * 1000;
        if self.phase == Phase::Held && out_of_allowance && self.silent_ms >= SILENCE_MS {
            return self.end(EndReason::Abandoned.into());
        }
        let is_pulling = self.phase == Phase::Starting && self.pulls_free;
        if self.phase != Phase::Running && !is_pulling && !self.has_fault() {
            self.waited_ms += ms;
        }
        let paid_ms = self.paid_seconds * 1000;
        let unpaid = self.metered_ms() > paid_ms + (paid_ms / 10).min(GRACE_MS);
        if unpaid && self.catch_up_ms == 0 && self.stopping.is_none() {
            let why = self.refused.take().map(|why| Outcome::because(EndReason::Unpaid, &why));
            return self.handle(Event::End(why.unwrap_or(EndReason::Unpaid.into())));
        }
        None
    }

    fn end(&mut self, outcome: Outcome) -> Option<Effect> {
        self.phase = Phase::Ended(outcome);
        Some(Effect::Close)
    }

    pub(crate) fn ran_ms(&self) -> u64 {
        self.ran_ms.unwrap_or(0)
    }

    fn metered_ms(&self) -> u64 {
        self.waited_ms.saturating_sub(Terms::STARTUP_ALLOWANCE_S * 1000) + self.ran_ms()
    }

    pub(crate) fn is_providers_fault(&self) -> bool {
        self.outcome().is_some_and(|end| end.reason.is_providers_fault())
    }

    fn is_free(&self) -> bool {
        self.is_providers_fault()
            && (self.ran_ms.is_none() || self.outcome().is_some_and(|it| it.is_void))
    }

    /// The metered time, rounded up.
    pub(crate) fn seconds(&self) -> u64 {
        if self.is_free() { 0 } else { self.metered_ms().div_ceil(1000) }
    }

    /// What the lease has cost, before it is capped at the amount signed.
    pub(crate) fn charge(&self, tariff: &Tariff) -> Usdc {
        if self.is_free() { Usdc::ZERO } else { tariff.charge(self.seconds()) }
    }

    /// The most time that may be paid for in all. A volume has no end, and so only a limit ahead.
    pub(crate) fn most_seconds(&self, tariff: &Tariff) -> u64 {
        let ahead_s = Limits::MAX_SECONDS.saturating_add(tariff.seconds_for(tariff.min_charge));
        if self.is_volume { ahead_s.saturating_add(self.seconds()) } else { Limits::MAX_SECONDS }
    }

    pub(crate) fn paid_seconds(&self) -> u64 {
        self.paid_seconds
    }

    /// Whether its hardware has failed. The meter stands still, however long the job takes to stop.
    pub(crate) fn has_fault(&self) -> bool {
        self.stopping.as_ref().is_some_and(|why| why.reason == EndReason::HardwareFault)
    }

    pub(crate) fn is_held(&self) -> bool {
        matches!(self.phase, Phase::Funding { hold: true } | Phase::Held)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waits && self.outcome().is_none()
    }

    pub(crate) fn has_notice(&self) -> bool {
        self.notice_ms.is_some()
    }

    /// Whether a worker has been launched, and may not be gone yet.
    pub(crate) fn has_worker(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Running)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    pub(crate) fn is_funding(&self) -> bool {
        matches!(self.phase, Phase::Funding { .. })
    }

    pub(crate) fn outcome(&self) -> Option<&Outcome> {
        if let Phase::Ended(outcome) = &self.phase { Some(outcome) } else { None }
    }

    pub(crate) fn phase(&self) -> LeaseState {
        match self.phase {
            Phase::Funding { .. } | Phase::Held => LeaseState::Held,
            Phase::Queued | Phase::Starting => LeaseState::Starting,
            Phase::Running => LeaseState::Running,
            Phase::Ended(_) => LeaseState::Ended,
        }
    }
}

#[cfg(test)]
mod tests;
