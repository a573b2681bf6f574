//! The time and rank that a lease is promised, and which of these claims conflict.

use gpumart_protocol::{Job, Sales, Signed, Tenant, Tenure, Terms, Usdc};

/// A spot lease does not start on hardware whose next reservation begins sooner than this.
const MIN_SPOT_S: u64 = 4 * Sales::NOTICE_S;

/// Decides which spot lease is pre-empted. A network uses only one of the two kinds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Bid(Usdc),
    Priority(u8),
}

impl Rank {
    /// Ranks below every lease.
    pub(super) const NONE: Self = Self::Bid(Usdc::ZERO);

    /// The lowest rank that pre-empts this one. Bids must rise 1%, so a tiny raise ends no job.
    pub(super) fn next(self) -> Self {
        match self {
            Self::Bid(bid) => Self::Bid(bid.share(101, 100)),
            Self::Priority(priority) => Self::Priority(priority.saturating_add(1)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claim {
    /// Lasts until a higher-ranked claim pre-empts it.
    Spot(Rank),
    /// Starts at once, and lasts for the free start-up time plus the job's time limit.
    OnDemand {
        until: u64,
        /// Spot leases of a higher priority than this are not pre-empted.
        priority: u8,
    },
    Reserved {
        from: u64,
        until: u64,
    },
}

impl Claim {
    pub(crate) fn new(
        tenure: Option<Tenure>,
        tenant: Option<&Tenant>,
        price: Usdc,
        job_seconds: u64,
        now: u64,
    ) -> Self {
        let priority = tenant.and_then(|tenant| tenant.priority);
        let until = now + Terms::STARTUP_ALLOWANCE_S + job_seconds;
        match tenure {
            None => Self::OnDemand { until, priority: priority.unwrap_or(u8::MAX) },
            Some(Tenure::Spot) => Self::Spot(priority.map_or(Rank::Bid(price), Rank::Priority)),
            Some(Tenure::Reserved(time)) => Self::Reserved { from: time.start, until: time.end() },
        }
    }

    pub(crate) fn on_demand(job_seconds: u64, now: u64) -> Self {
        Self::new(None, None, Usdc::ZERO, job_seconds, now)
    }

    pub(crate) fn of(terms: &Signed<Terms>, job_seconds: u64) -> Self {
        let (tenure, tenant) = (terms.addition(), terms.addition());
        Self::new(tenure, tenant.as_ref(), terms.price_per_hour, job_seconds, terms.issued_at)
    }

    /// Extends the claim by however much the job's grace period exceeds the default.
    pub(crate) fn with_grace(mut self, grace_s: u64) -> Self {
        if let Self::OnDemand { until, .. } | Self::Reserved { until, .. } = &mut self {
            *until += grace_s.saturating_sub(Job::DEFAULT_GRACE_S);
        }
        self
    }

    /// The start and end of the time in which it may hold its hardware.
    pub(crate) fn time(self) -> (u64, u64) {
        match self {
            Self::Spot(_) => (0, u64::MAX),
            Self::OnDemand { until, .. } | Self::Reserved { until, .. } => (self.from(), until),
        }
    }

    /// When it needs its hardware, or 0 for at once.
    pub(crate) fn from(self) -> u64 {
        if let Self::Reserved { from, .. } = self { from } else { 0 }
    }

    pub(super) fn rank(self) -> Option<Rank> {
        if let Self::Spot(rank) = self { Some(rank) } else { None }
    }

    /// Whether this granted claim keeps a new one off its hardware.
    pub(super) fn blocks(self, new: Self, now: u64) -> bool {
        match (self, new) {
            (Self::Spot(held), Self::Spot(rank)) => rank < held.next(),
            (Self::Spot(held), Self::OnDemand { priority, .. }) => held > Rank::Priority(priority),
            (Self::Spot(_), _) => false,
            (_, Self::Spot(_)) => self.from() <= now + MIN_SPOT_S,
            _ => self.from() < new.time().1 && new.from() < self.time().1.max(now + 1),
        }
    }

    /// Whether this claim must now give way to one that waits for its hardware.
    pub(super) fn yields_to(self, waiting: Self, now: u64) -> bool {
        match (self, waiting) {
            (Self::Spot(held), Self::Spot(rank)) => rank > held,
            (Self::Spot(_), _) => waiting.from() <= now + Sales::NOTICE_S,
            // The job was slow to start, and has run past its promised time.
            (Self::OnDemand { .. }, Self::Reserved { from, .. }) => from <= now,
            (Self::Reserved { from: ours, .. }, Self::Reserved { from, .. }) => {
                ours < from && from <= now
            }
            _ => false,
        }
    }
}
