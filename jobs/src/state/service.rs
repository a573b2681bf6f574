//! What a service's journal comes to: its version, its size, and what became of its replicas.

use gpumart_protocol::{EndReason, LeaseId, PeerKey};

use super::{JobState, LeaseUse, other, was_left_unpaid};
use crate::entry::{Entry, LeaseEnd, ServiceRules, SharedAt};

/// An update, or a service that has never been ready, is given up when this many replicas have
/// failed. The first may have had a bad host.
const MAX_FAILURES_UNPROVEN: u32 = 2;
/// Any other version is given up after this many in a row, once nothing serves. If it has worked,
/// only those count that never got ready, since one client's request may be what crashes them.
const MAX_FAILURES: u32 = 5;
/// From the third replica in a row that comes to nothing, the next one waits, for ever longer.
const FREE_SETBACKS: u32 = 2;
const PAUSE_S: [u64; 2] = [10, 600];
/// A version works if a replica of it lasts this long. A probe may pass where every request crashes.
const LASTING_S: u64 = 300;

/// A replica that failed by itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReplicaFailure {
    /// Its version.
    pub version: u32,
    /// Its lease.
    pub lease: LeaseId,
    /// What it did, such as "exited with 1".
    pub why: String,
}

/// A service, as far as its journal has been read.
#[derive(Debug, Clone)]
pub struct ServiceState {
    /// The rules of its current version.
    pub rules: ServiceRules,
    /// The version that it runs, or is rolling out.
    pub version: u32,
    /// The highest version that it has been given.
    pub newest: u32,
    /// The versions to go back to, the last one first, if the current one fails before it has worked.
    pub fallbacks: Vec<(u32, ServiceRules)>,
    /// How many replicas its autoscaler last asked for.
    pub scale: u32,
    /// The replicas that had requests then.
    pub(crate) busy: Vec<LeaseId>,
    /// The last failure, unless a replica of that version has got ready since.
    pub failure: Option<ReplicaFailure>,
    /// The gateway that it is shared at.
    pub shared: Option<SharedAt>,
    /// Whether a replica of the current version has ever been ready.
    pub(crate) is_proven: bool,
    pub(crate) paused_until: u64,
    /// The hosts that have lately lost a replica, each with the time and whether that was pre-empted.
    pub(crate) failed_at: Vec<(PeerKey, u64, bool)>,
    /// When a replica last failed by itself.
    last_failure_at: u64,
    /// How many replicas in a row have come to nothing: by themselves, by themselves before they
    /// were ready, and for any reason.
    failures: u32,
    failed_starts: u32,
    setbacks: u32,
}

impl ServiceState {
    pub(super) fn new(rules: ServiceRules) -> Self {
        let (fallbacks, scale, failure, shared, is_proven) = Default::default();
        let (paused_until, failed_at, last_failure_at, failures, setbacks) = Default::default();
        Self {
            rules,
            version: 1,
            newest: 1,
            fallbacks,
            scale,
            busy: Vec::new(),
            failure,
            shared,
            is_proven,
            paused_until,
            failed_at,
            last_failure_at,
            failures,
            failed_starts: 0,
            setbacks,
        }
    }

    /// How many replicas it should have, with its spare ones.
    pub fn target(&self) -> u32 {
        let scale = self.scale.clamp(self.rules.scaling.min, self.rules.scaling.max);
        scale.saturating_add(if scale > 0 { self.rules.spare } else { 0 })
    }

    fn switch_to(&mut self, version: u32, rules: ServiceRules, is_proven: bool) {
        (self.version, self.rules, self.is_proven) = (version, rules, is_proven);
        (self.newest, self.failures, self.setbacks, self.paused_until) =
            (self.newest.max(version), 0, 0, 0);
        self.failed_starts = 0;
    }
}

impl LeaseUse {
    /// Whether it has served as this version for long enough, between two times.
    fn has_lasted(&self, version: u32, from: u64, until: u64) -> bool {
        let since = self.ready_at.filter(|_| self.replica.is_some_and(|it| it.version == version));
        let until = self.ended_at.unwrap_or(until);
        since.is_some_and(|since| until.saturating_sub(since.max(from)) >= LASTING_S)
    }
}

impl JobState {
    /// Takes in an entry that only a service has, and that is about no one lease.
    pub(super) fn apply_to_service(&mut self, entry: Entry, at: u64) {
        let Some(service) = &mut self.service else { return };
        match entry {
            Entry::Scaled { replicas, busy } => (service.scale, service.busy) = (replicas, busy),
            Entry::Shared { at } => service.shared = at,
            Entry::Updated { version, rules } if version == service.version => {
                service.rules = rules
            }
            Entry::Updated { version, rules } => {
                if self.leases.iter().any(|it| it.has_lasted(service.version, 0, at)) {
                    service.fallbacks.clear();
                }
                if service.is_proven {
                    service.fallbacks.push((service.version, service.rules));
                }
                service.failure = None;
                service.switch_to(version, rules, false);
            }
            Entry::Expired if !self.is_stopping() => {
                self.is_cancelled = true;
                self.finish_task(0, None, true);
            }
            _ => {}
        }
    }

    pub(super) fn note_ready(&mut self, place: usize, at: u64) {
        let lease = &mut self.leases[place];
        let (Some(service), Some(kind)) = (&mut self.service, lease.replica) else { return };
        (lease.is_ready, lease.ready_at) = (true, lease.ready_at.or(Some(at)));
        service.failure.take_if(|it| it.version == kind.version);
        if kind.version == service.version {
            (service.is_proven, service.setbacks, service.paused_until) =
                (true, service.failures, 0);
            service.failed_starts = 0;
        }
    }

    /// Notes a replica's end, or that of a payment that opened none. A lost one has no `end`.
    pub(super) fn end_replica(&mut self, place: usize, end: Option<&LeaseEnd>, at: u64) {
        let own = end.filter(|it| !it.reason.is_providers_fault() && !was_left_unpaid(it));
        let why = match own.map(|it| (&it.fault, &it.reason, it.exit_code)) {
            Some((Some(fault), ..)) => Some(format!("could not be started: {fault}")),
            Some((_, EndReason::Stopped | EndReason::TimeLimit, _)) => return,
            Some((_, EndReason::Exited, Some(0))) => {
                Some("exited with 0, and a server must stay in the foreground".into())
            }
            Some((_, EndReason::Exited, Some(code))) => Some(format!("exited with {code}")),
            Some(_) => own.map(LeaseEnd::describe),
            None => None,
        };
        let is_preempted = end.is_some_and(|it| it.reason == EndReason::Preempted);
        self.lose_replica(place, why, is_preempted, at);
    }

    /// Takes a replica out of service. It has failed by itself if there is a reason `why`.
    pub(super) fn lose_replica(
        &mut self,
        place: usize,
        why: Option<String>,
        is_preempted: bool,
        at: u64,
    ) {
        let was_retired = std::mem::replace(&mut self.leases[place].is_retired, true);
        let is_serving = self.live().any(|it| it.is_ready && !it.is_retired);
        let lease = &self.leases[place];
        let (Some(service), Some(kind)) =
            (self.service.as_mut().filter(|_| !was_retired), lease.replica)
        else {
            return;
        };
        service.failed_at.retain(|it| it.0 != lease.provider);
        service.failed_at.push((lease.provider, at, is_preempted));
        let is_current = kind.version == service.version;
        if let Some(why) = why.clone().filter(|_| is_current) {
            service.failure = Some(ReplicaFailure { version: kind.version, lease: lease.id, why });
        }
        let (version, since) = (service.version, service.last_failure_at);
        let is_lasting = lease.has_lasted(version, since, at);
        let has_worked_since = |from| self.leases.iter().any(|it| it.has_lasted(version, from, at));
        if has_worked_since(since) {
            (service.failures, service.failed_starts) = (0, 0);
            service.fallbacks.clear();
        }
        if is_lasting || (lease.ready_at.is_some() && why.is_none()) {
            return;
        }
        service.setbacks = service.setbacks.saturating_add(1);
        if let Some(doublings) = service.setbacks.checked_sub(FREE_SETBACKS.saturating_add(1)) {
            let pause_s =
                PAUSE_S[0].saturating_mul(2_u64.saturating_pow(doublings)).min(PAUSE_S[1]);
            service.paused_until = at.saturating_add(pause_s);
        }
        let Some(why) = why.filter(|_| is_current) else { return };
        (service.failures, service.last_failure_at) = (service.failures.saturating_add(1), at);
        service.failed_starts =
            service.failed_starts.saturating_add(lease.ready_at.is_none().into());
        let (count, most) = match service.is_proven && service.fallbacks.is_empty() {
            true if has_worked_since(0) => (service.failed_starts, MAX_FAILURES),
            true => (service.failures, MAX_FAILURES),
            false => (service.failures, MAX_FAILURES_UNPROVEN),
        };
        if count < most {
            return;
        }
        if let Some((version, rules)) = service.fallbacks.pop() {
            service.switch_to(version, rules, true);
        } else if !is_serving {
            self.fail(Some(other(format!(
                "{count} replicas in a row have failed; the last one {why}"
            ))));
        }
    }
}
