//! A host's minimum charge, which can change while buyers hold announcements of the old one.

use gpumart_protocol::{Announcement, Usdc};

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

    /// What holds for a buyer who has `seen` one announced.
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
