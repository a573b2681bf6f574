//! A lease's life and its meter: events in, effects out. No I/O, and no clock.

use gpumart_protocol::{EndReason, Tariff, Usdc, api::LeaseState};
use serde::{Deserialize, Serialize};

use crate::job::Outcome;

/// How long a lease may be held or starting before the meter starts anyway.
pub(crate) const STARTUP_ALLOWANCE_S: u64 = 600;
/// The most that an unpaid job runs on, and what a buyer gets to catch up after our restart.
const GRACE_MS: u64 = 60_000;
/// A held lease that is out of its allowance ends after this long without a call.
const SILENCE_MS: u64 = 60_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    /// The hardware is set aside, and the first deposit is being mined.
    Funding {
        hold: bool,
    },
    Held,
    Starting,
    Running,
    Ended(Outcome),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Event {
    /// A payment for more time was taken.
    Paid { seconds: u64 },
    /// The buyer ended the hold.
    Start,
    /// The buyer made a call.
    Heard,
    /// The job has run for this long in all.
    Ran { ms: u64 },
    /// The worker is gone.
    JobEnded(Outcome),
    /// The lease must end.
    End(Outcome),
    /// Time passed while this daemon was serving.
    Tick { ms: u64 },
    /// The daemon was away.
    Restarted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Launch,
    /// Stop the worker. The lease ends only when it is gone, so a slice never has two jobs.
    Stop,
    /// Free the hardware, and settle.
    Close,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Life {
    phase: Phase,
    paid_seconds: u64,
    /// Time spent held or starting.
    waited_ms: u64,
    /// The job's running time, once it has started.
    ran_ms: Option<u64>,
    /// Why the worker was told to stop.
    stopping: Option<Outcome>,
    #[serde(skip)]
    silent_ms: u64,
    #[serde(skip)]
    catch_up_ms: u64,
}

impl Life {
    pub(crate) fn new(hold: bool) -> Self {
        Self {
            phase: Phase::Funding { hold },
            paid_seconds: 0,
            waited_ms: 0,
            ran_ms: None,
            stopping: None,
            silent_ms: 0,
            catch_up_ms: 0,
        }
    }

    pub(crate) fn handle(&mut self, event: Event) -> Option<Effect> {
        match (&self.phase, event) {
            (Phase::Ended(_), _) => None,

            (&Phase::Funding { hold }, Event::Paid { seconds }) => {
                (self.paid_seconds, self.phase) = (seconds, Phase::Held);
                if hold { None } else { self.handle(Event::Start) }
            }
            (_, Event::Paid { seconds }) => {
                self.paid_seconds += seconds;
                None
            }
            (Phase::Held, Event::Start) => {
                self.phase = Phase::Starting;
                Some(Effect::Launch)
            }
            (_, Event::Heard) => {
                self.silent_ms = 0;
                None
            }

            (Phase::Starting | Phase::Running, Event::Ran { ms }) => {
                (self.phase, self.ran_ms) = (Phase::Running, Some(ms));
                None
            }
            (Phase::Starting | Phase::Running, Event::End(why)) => {
                self.stopping.get_or_insert(why);
                Some(Effect::Stop)
            }
            (Phase::Funding { .. } | Phase::Held, Event::End(why)) => self.end(why),
            (_, Event::JobEnded(outcome)) => {
                let as_told =
                    matches!(outcome.reason, EndReason::Stopped | EndReason::ProviderFailed);
                let told = self.stopping.take().filter(|_| as_told);
                self.end(told.unwrap_or(outcome))
            }

            (Phase::Funding { .. }, Event::Restarted) => {
                self.end(Outcome::because(EndReason::ProviderFailed, "the provider restarted"))
            }
            (_, Event::Restarted) => {
                self.catch_up_ms = GRACE_MS;
                self.stopping.is_some().then_some(Effect::Stop)
            }
            (Phase::Held | Phase::Starting | Phase::Running, Event::Tick { ms }) => self.tick(ms),
            (_, Event::Start | Event::Ran { .. } | Event::Tick { .. }) => None,
        }
    }

    fn tick(&mut self, ms: u64) -> Option<Effect> {
        self.silent_ms += ms;
        self.catch_up_ms = self.catch_up_ms.saturating_sub(ms);
        let out_of_allowance = self.waited_ms + ms > STARTUP_ALLOWANCE_S * 1000;
        if self.phase == Phase::Held && out_of_allowance && self.silent_ms >= SILENCE_MS {
            return self.end(EndReason::Abandoned.into());
        }
        if self.phase != Phase::Running {
            self.waited_ms += ms;
        }
        let paid_ms = self.paid_seconds * 1000;
        let unpaid = self.metered_ms() > paid_ms + (paid_ms / 10).min(GRACE_MS);
        if unpaid && self.catch_up_ms == 0 && self.stopping.is_none() {
            return self.handle(Event::End(EndReason::Unpaid.into()));
        }
        None
    }

    fn end(&mut self, outcome: Outcome) -> Option<Effect> {
        self.phase = Phase::Ended(outcome);
        Some(Effect::Close)
    }

    fn metered_ms(&self) -> u64 {
        self.waited_ms.saturating_sub(STARTUP_ALLOWANCE_S * 1000) + self.ran_ms.unwrap_or(0)
    }

    fn is_free(&self) -> bool {
        let failed = self.outcome().is_some_and(|end| end.reason == EndReason::ProviderFailed);
        failed && self.ran_ms.is_none()
    }

    /// The metered time, rounded up.
    pub(crate) fn seconds(&self) -> u64 {
        if self.is_free() { 0 } else { self.metered_ms().div_ceil(1000) }
    }

    /// What the lease has cost, before the cap of what was signed.
    pub(crate) fn charge(&self, tariff: &Tariff) -> Usdc {
        if self.is_free() { Usdc::ZERO } else { tariff.charge(self.seconds()) }
    }

    pub(crate) fn paid_seconds(&self) -> u64 {
        self.paid_seconds
    }

    pub(crate) fn is_funding(&self) -> bool {
        matches!(self.phase, Phase::Funding { .. })
    }

    pub(crate) fn outcome(&self) -> Option<&Outcome> {
        if let Phase::Ended(outcome) = &self.phase { Some(outcome) } else { None }
    }

    pub(crate) fn state(&self) -> LeaseState {
        match self.phase {
            Phase::Funding { .. } | Phase::Held => LeaseState::Held,
            Phase::Starting => LeaseState::Starting,
            Phase::Running => LeaseState::Running,
            Phase::Ended(_) => LeaseState::Ended,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Effect::*, Event::*, *};

    /// A thousand millionths a second, so the minimum buys ten seconds.
    const TARIFF: Tariff = Tariff {
        price_per_hour: Usdc::from_micros(3_600_000),
        count: 1,
        min_charge: Tariff::DEFAULT_MIN_CHARGE,
    };

    fn feed(life: &mut Life, events: impl IntoIterator<Item = Event>) -> Vec<Effect> {
        events.into_iter().filter_map(|event| life.handle(event)).collect()
    }

    fn paid(hold: bool, seconds: u64) -> Life {
        let mut life = Life::new(hold);
        assert_eq!(life.handle(Paid { seconds }), (!hold).then_some(Launch));
        life
    }

    fn bill(life: &Life) -> (String, u64, u64) {
        (life.outcome().unwrap().reason.to_string(), life.seconds(), life.charge(&TARIFF).micros())
    }

    fn ended(reason: EndReason) -> Event {
        JobEnded(reason.into())
    }

    #[test]
    fn only_the_job_is_metered_within_the_allowance() {
        let mut life = paid(true, 60);
        let events = [Tick { ms: 500_000 }, Start, Start, Tick { ms: 99_000 }, Ran { ms: 20_001 }];
        assert_eq!(feed(&mut life, events), [Launch]);
        assert_eq!(feed(&mut life, [ended(EndReason::Exited), ended(EndReason::Trapped)]), [Close]);
        assert_eq!(bill(&life), ("exited".into(), 21, 21_000));
    }

    #[test]
    fn the_meter_starts_when_the_allowance_runs_out() {
        let mut life = paid(true, 60);
        feed(&mut life, [Tick { ms: 590_000 }, Heard, Tick { ms: 40_000 }, Start]);
        feed(&mut life, [Ran { ms: 5000 }, ended(EndReason::Exited)]);
        assert_eq!(bill(&life), ("exited".into(), 35, 35_000));
    }

    #[test]
    fn an_abandoned_hold_costs_the_minimum_however_much_was_prepaid() {
        let mut life = paid(true, 3600);
        assert_eq!(feed(&mut life, [Tick { ms: 600_000 }]), []);
        assert_eq!(feed(&mut life, [Tick { ms: 50 }]), [Close]);
        assert_eq!(bill(&life), ("abandoned".into(), 0, 10_000));
    }

    #[test]
    fn an_unpaid_job_runs_on_for_a_tenth_and_a_minute_at_most() {
        for (seconds, last_ms) in [(100, 110_000), (10_000, 10_060_000)] {
            let mut life = paid(false, seconds / 2);
            let events = [Paid { seconds: seconds / 2 }, Ran { ms: last_ms }, Tick { ms: 1 }];
            assert_eq!(feed(&mut life, events), []);
            assert_eq!(feed(&mut life, [Ran { ms: last_ms + 1 }, Tick { ms: 1 }]), [Stop]);
            assert_eq!(life.state(), LeaseState::Running);
            assert_eq!(feed(&mut life, [ended(EndReason::Stopped)]), [Close]);
            assert_eq!(bill(&life).0, "unpaid");
        }
    }

    #[test]
    fn a_restart_gives_a_minute_to_catch_up() {
        let mut life = paid(false, 60);
        assert_eq!(feed(&mut life, [Restarted, Ran { ms: 300_000 }, Tick { ms: 59_999 }]), []);
        assert_eq!(feed(&mut life, [Tick { ms: 1 }]), [Stop]);
    }

    #[test]
    fn the_providers_failure_is_free_only_before_the_start() {
        let mut funding = Life::new(false);
        assert_eq!(feed(&mut funding, [Restarted]), [Close]);
        assert_eq!(bill(&funding), ("provider_failed".into(), 0, 0));

        let mut starting = paid(false, 60);
        feed(&mut starting, [Tick { ms: 620_000 }, ended(EndReason::ProviderFailed)]);
        assert_eq!(bill(&starting), ("provider_failed".into(), 0, 0));

        let mut running = paid(false, 60);
        feed(
            &mut running,
            [Ran { ms: 15_000 }, Tick { ms: 9000 }, ended(EndReason::ProviderFailed)],
        );
        assert_eq!(bill(&running), ("provider_failed".into(), 15, 15_000));
    }

    #[test]
    fn a_job_that_exits_while_it_is_being_stopped_keeps_its_own_end() {
        let mut life = paid(false, 60);
        feed(&mut life, [Ran { ms: 1 }, End(EndReason::Stopped.into()), ended(EndReason::Exited)]);
        assert_eq!(bill(&life), ("exited".into(), 1, 10_000));
    }
}
