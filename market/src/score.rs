//! Works out how many benchmark units an hour of an offer yields, and the basis for that figure.

use gpumart_protocol::{MIB, Measured, Offer, Score, ScoreBasis};
use serde::Serialize;
use utoipa::ToSchema;

use crate::kind::OfferKind;

/// The score that only a verdict can set: trillions of int8 operations a second.
pub const CHECKED_SCORE: &str = "checked_tops";
/// [`CHECKED_SCORE`] if there is a verdict, and otherwise the provider's declared score.
const TOPS: &str = "tops";
const DATA_SHEET_SCORE: &str = "tflops";
const MEMORY: [&str; 2] = ["gb", "vram"];

/// Where a score comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[derive(strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Basis {
    /// Measured by a trusted verifier or by the buyer.
    Checked,
    /// No higher than the maker's figure in gpumart's own catalogue.
    #[strum(to_string = "data sheet")]
    DataSheet,
    /// The provider's unchecked claim.
    Declared,
}

impl Basis {
    /// A provider can label any figure a data sheet's, so accept that only up to `gflops`.
    pub(crate) fn of(score: &Score, gflops: Option<u64>) -> Self {
        let is_published = score.basis == ScoreBasis::DataSheet
            && score.name.eq_ignore_ascii_case(DATA_SHEET_SCORE)
            && gflops.is_some_and(|most| score.millis <= most);
        if is_published { Self::DataSheet } else { Self::Declared }
    }
}

/// Units in an hour of one card or one slice.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    /// In thousandths, above zero.
    pub millis: u64,
    /// `None` for hours and for memory, which are not scores.
    pub basis: Option<Basis>,
}

impl Rate {
    pub(crate) const HOUR: Self = Self { millis: 1000, basis: None };

    fn checked(millis: u64) -> Self {
        Self { millis: millis.max(1), basis: Some(Basis::Checked) }
    }
}

/// Where listings get their rates.
#[derive(Debug, Clone, Copy)]
pub(crate) enum RateSource<'a> {
    /// The same rate for every listing.
    Fixed(Rate),
    Memory,
    /// From a verdict, or else from the offer's score of this name.
    Verdict(Option<&'a str>),
    Offer(&'a str),
}

impl<'a> RateSource<'a> {
    pub(crate) fn of(per: Option<&'a str>) -> Self {
        match per {
            None => Self::Fixed(Rate::HOUR),
            Some(per) if MEMORY.iter().any(|name| per.eq_ignore_ascii_case(name)) => Self::Memory,
            Some(per) if per.eq_ignore_ascii_case(CHECKED_SCORE) => Self::Verdict(None),
            Some(per) if per.eq_ignore_ascii_case(TOPS) => Self::Verdict(Some(TOPS)),
            Some(per) => Self::Offer(per),
        }
    }

    /// The buyer's own measurement of a kind overrides any other source.
    pub(crate) fn for_kind(
        self,
        measured: &[Measured],
        OfferKind { shape, .. }: &OfferKind,
    ) -> Self {
        let own = measured.iter().find(|it| (&it.gpu, &it.slice) == (&shape.gpu, &shape.slice));
        own.map_or(self, |own| Self::Fixed(Rate::checked(own.millis)))
    }

    /// Returns an upper bound on the rate of a kind's listings.
    pub(crate) fn most_millis(self, kind: &OfferKind) -> u64 {
        match self {
            Self::Fixed(rate) => rate.millis,
            Self::Memory => (kind.shape.vram_mib.saturating_mul(MIB) / 1_000_000).max(1),
            Self::Verdict(_) | Self::Offer(_) => u64::MAX,
        }
    }

    /// Returns an offer's rate. `gops` is what the trusted verifiers have measured.
    pub(crate) fn rate(self, kind: &OfferKind, offer: &Offer, gops: Option<u64>) -> Option<Rate> {
        let offered = |name| {
            let score = offer.score(name)?;
            Some(Rate { millis: score.millis, basis: Some(Basis::of(score, kind.gflops)) })
        };
        match self {
            Self::Fixed(rate) => Some(rate),
            Self::Memory => Some(Rate { millis: self.most_millis(kind), basis: None }),
            Self::Verdict(or) => gops.map(Rate::checked).or_else(|| offered(or?)),
            Self::Offer(name) => offered(name),
        }
    }
}
