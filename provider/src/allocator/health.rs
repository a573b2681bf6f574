//! Which parts of which cards cannot be sold.

use std::collections::{BTreeMap, BTreeSet};

use gpumart_protocol::{Label, LeaseId};
use gpumart_runtime::job::{Place, Span};

use super::WHOLE_CARD;

/// A part of a card that cannot be sold for now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Withheld {
    pub(crate) span: Span,
    pub(crate) why: String,
    /// Whether something is broken, and not just in use.
    pub(crate) is_fault: bool,
}

impl Withheld {
    pub(crate) fn all(why: String) -> Self {
        Self { span: WHOLE_CARD, why, is_fault: false }
    }

    pub(crate) fn broken(why: String) -> Self {
        Self { is_fault: true, ..Self::all(why) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// The part of each card that others are using, or that could not be freed.
    pub(crate) withheld: BTreeMap<Label, Withheld>,
    /// A fault delists its whole card, and ends the leases on its place.
    pub(crate) faults: Vec<(Place, String)>,
    /// The cards that the owner's idle job is on.
    pub(crate) idle_jobs: BTreeSet<Label>,
    /// The leases whose MIG slices have disappeared.
    pub(crate) vanished: Vec<LeaseId>,
    /// Whether a card can leave the listing while its lease runs on, as a cluster's can.
    pub(crate) cards_may_leave: bool,
}

impl Health {
    /// Why a card is delisted, if it is.
    pub(crate) fn fault_on(&self, card: &Label) -> Option<&str> {
        self.faults.iter().find(|(at, _)| at.card == *card).map(|(_, why)| why.as_str())
    }

    /// The part of a card that is withheld, or all of it if it is delisted.
    pub(super) fn unsold(&self, card: &Label) -> Span {
        if self.fault_on(card).is_some() { WHOLE_CARD } else { self.withheld(card) }
    }

    pub(super) fn withheld(&self, card: &Label) -> Span {
        self.withheld.get(card).map_or(0, |withheld| withheld.span)
    }
}
