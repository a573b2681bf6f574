//! Whether a provider is selling, through which runtimes, and at what minimum charge.

use gpumart_protocol::{Announcement, Holdings, Job, Usdc, volume::Storage};

#[derive(Debug, Default)]
pub(crate) struct Selling {
    pub(crate) min_charge: MinCharge,
    pub(crate) holdings: Holdings,
    pub(crate) storage: Option<Storage>,
    /// Why the operator has stopped selling, if so.
    pub(crate) closed: Option<&'static str>,
    /// Why gas has paused selling, if it has.
    pub(crate) paused: Option<&'static str>,
    pub(crate) is_gas_low: bool,
    /// Why a problem with the cluster has paused selling, if one has.
    pub(crate) cluster_fault: Option<&'static str>,
    /// Whether other files have filled the disk, or the part of it that running leases need.
    pub(crate) is_disk_full: bool,
    /// Whether the cards have no CUDA, or it starts only outside the confinement of WASI jobs.
    pub(crate) lacks_wasm_cuda: bool,
    /// Whether the container engine or the cluster is unavailable.
    pub(crate) is_engine_down: bool,
}

impl Selling {
    /// Why nothing is being sold, if that is so.
    pub(crate) fn pause_reason(&self) -> Option<&'static str> {
        let disk_full = self.is_disk_full.then_some("its disk is full");
        self.closed.or(self.paused).or(disk_full).or(self.cluster_fault)
    }

    /// Whether one of the host's runtimes is working.
    pub(crate) fn runs(&self, runtime: &str) -> bool {
        match runtime {
            Job::CONTAINER => !self.is_engine_down,
            Job::WASM_CUDA => !self.lacks_wasm_cuda,
            _ => true,
        }
    }
}

/// The minimum charge, which can change while buyers hold announcements of an older one.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct MinCharge {
    pub(crate) current: Usdc,
    /// The lowest that a live announcement may name, and when the last of those expires.
    earlier: (Usdc, u64),
}

impl MinCharge {
    pub(crate) fn fixed(current: Usdc) -> Self {
        Self { current, ..Self::default() }
    }

    pub(crate) fn set(&mut self, new: Usdc, now: u64) {
        if new > self.current {
            self.earlier = (self.lowest(now), now + Announcement::MAX_LIFETIME_S);
        }
        self.current = new;
    }

    /// The charge that a buyer has `seen`, if a live announcement may name it, or else the current.
    pub(crate) fn for_buyer(&self, seen: Option<Usdc>, now: u64) -> Usdc {
        seen.filter(|seen| *seen >= self.lowest(now)).unwrap_or(self.current)
    }

    fn lowest(&self, now: u64) -> Usdc {
        let (earlier, until) = self.earlier;
        if now < until { earlier.min(self.current) } else { self.current }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buyer_gets_the_one_that_it_saw_for_as_long_as_an_announcement_lasts() {
        let cents = |cents: u64| Usdc::from_micros(cents * 10_000);
        let mut charge = MinCharge::fixed(cents(2));
        charge.set(cents(5), 1000);
        let given = |seen: Option<u64>, now| charge.for_buyer(seen.map(cents), now);
        assert_eq!([given(Some(2), 1599), given(Some(2), 1600)], [cents(2), cents(5)]);
        assert_eq!([given(Some(1), 1000), given(None, 1000)], [cents(5); 2]);
    }
}
