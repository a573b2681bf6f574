//! Limits how much of a resource each peer may hold at once.

use std::{collections::HashMap, sync::Arc};

use libp2p::PeerId;

/// One unit of a peer's allowance. Dropping it releases the unit.
pub(super) type Slot = Arc<()>;

#[derive(Default)]
pub(super) struct Slots<const EACH: usize>(HashMap<PeerId, Slot>);

impl<const EACH: usize> Slots<EACH> {
    pub(super) fn take(&mut self, peer: PeerId) -> Option<Slot> {
        if !self.0.contains_key(&peer) {
            self.0.retain(|_, taken| Arc::strong_count(taken) > 1);
        }
        let taken = self.0.entry(peer).or_default();
        (Arc::strong_count(taken) <= EACH).then(|| taken.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_has_its_own_and_gets_back_what_it_drops() {
        let (mut slots, [one, other]) = (Slots::<2>::default(), [(); 2].map(|()| PeerId::random()));
        let taken = [one, one, other, one].map(|peer| slots.take(peer));
        assert_eq!(taken.each_ref().map(Option::is_some), [true, true, true, false]);
        drop(taken);
        assert!(slots.take(one).is_some() && slots.take(PeerId::random()).is_some());
        assert_eq!(slots.0.len(), 1);
    }
}
