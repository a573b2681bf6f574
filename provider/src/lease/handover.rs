//! Passing hardware from one lease to the next: a spot lease's notice, and a reservation's time.

use gpumart_protocol::{EndReason, Job, Terms};
use gpumart_runtime::job::Outcome;

use super::{Event, LeaseEnv, env::JobProcess, task::LeaseTask};
use crate::allocator::Claim;

/// A reservation is late after this, which allows for stopping a spot job and making a slice.
const LATE_S: u64 = 15;

impl<E: LeaseEnv> LeaseTask<E> {
    /// Yields or takes hardware that is due. Runs each tick; `ms` is the time since the last.
    pub(super) async fn hand_over(&mut self, ms: u64) {
        let (state, now) = (&self.entry.record.state, self.leases.env.now());
        if state.is_funding() || state.is_stopping() || state.outcome().is_some() {
            return;
        }
        // Stop a job early enough to save its work before a reservation begins. A longer grace is
        // already part of its claim, and a short reservation must keep most of its time.
        let early_s = state.grace_s.min(Job::DEFAULT_GRACE_S).min(self.terms.limits.seconds / 4);
        let must_yield =
            self.leases.allocator.borrow().grants.must_yield(self.terms.lease, now + early_s);
        let end = |reason, why: &str| Event::End(Outcome::because(reason, why));
        let fee_s = self.terms.tariff().seconds_for(self.terms.min_charge);
        let event = match self.claim {
            Claim::Spot(_) if must_yield && !state.has_notice() => Event::Notice,
            Claim::OnDemand { .. } if must_yield => {
                end(EndReason::TimeLimit, "its promised time is over, and a reservation begins")
            }
            // A late reservation also ends once its fee would pay for more time than is left.
            Claim::Reserved { until, .. }
                if state.is_waiting() && now >= until || self.is_late() && now + fee_s > until =>
            {
                end(EndReason::ProviderFailed, "its hardware was not there in the reserved time")
            }
            Claim::Reserved { until, .. } if now >= until || must_yield && state.has_worker() => {
                end(EndReason::TimeLimit, "the reserved time is over")
            }
            _ if state.is_waiting() && self.claim.from() <= now => {
                self.overdue_ms += ms;
                match self.try_occupy(now).await {
                    Ok(true) => {
                        // The time that its slice took to make is not its buyer's.
                        self.last_tick = self.leases.env.uptime();
                        Event::Equipped
                    }
                    Ok(false) if self.overdue_ms < Terms::STARTUP_ALLOWANCE_S * 1000 => return,
                    Ok(false) => end(EndReason::ProviderFailed, "its hardware did not come free"),
                    Err(error) => end(EndReason::ProviderFailed, &error.to_string()),
                }
            }
            _ => return,
        };
        self.apply(event).await;
    }

    fn is_late(&self) -> bool {
        let is_due = |from| self.leases.env.now() >= from + LATE_S;
        matches!(self.claim, Claim::Reserved { from, .. } if is_due(from))
            && self.entry.record.state.is_waiting()
    }

    /// A buyer who gives up on a late reservation owes no fee.
    pub(super) fn waive_if_late(&self, event: Event) -> Event {
        match event {
            Event::End(why) if why.reason == EndReason::Stopped && self.is_late() => {
                Event::End(Outcome::because(EndReason::ProviderFailed, "its hardware was late"))
            }
            other => other,
        }
    }

    /// Clears the cards, reserves the disk and makes the slice, for a lease that has its hardware.
    pub(super) async fn equip(&self) -> std::io::Result<()> {
        if self.entry.record.is_volume() {
            return self.leases.env.lend_disk(self.terms.lease, self.terms.limits.disk_mib).await;
        }
        self.leases.env.vacate(&self.entry.record.places).await?;
        let is_held = self.entry.record.state.is_held();
        self.leases.env.reserve_disk(self.terms.lease, self.terms.limits.disk_mib, is_held).await?;
        self.job.equip().await
    }

    async fn try_occupy(&mut self, now: u64) -> std::io::Result<bool> {
        let mut is_ours = false;
        self.leases.allocator.send_if_modified(|allocator| {
            is_ours = allocator.occupy(self.terms.lease, now);
            is_ours
        });
        if let Some(why) = self.leases.allocator.borrow().fault(self.terms.lease) {
            return Err(std::io::Error::other(why));
        }
        if is_ours {
            self.equip().await?;
        }
        Ok(is_ours)
    }
}
