//! The messages that gpumart's peers sign and send. This crate has no I/O and reads no clock.
//!
//! An [`Announcement`], a [`Bid`], a [`StandingBid`], [`Terms`], a [`Receipt`] and a [`Verdict`]
//! each travel as a [`Signed`] message in the binary format of the `codec` module, as do a private
//! network's [`Membership`], [`Credential`] and [`Revocation`]. Only signing or verifying creates a
//! `Signed<T>`, so an unverified message cannot reach code that takes one.
//!
//! A [`Job`] travels as JSON in the lease API ([`api`]), so that any HTTP client can write it. The
//! provider signs its digest in the terms. Money is [`Usdc`], and a [`Tariff`] prices time in it.

mod activity;
mod announcement;
pub mod api;
mod backoff;
pub mod batch;
mod bid;
pub mod checkpoint;
mod codec;
pub mod exec;
mod extension;
mod holdings;
mod id;
mod image;
mod job;
mod lease;
pub mod log;
mod member;
mod model;
mod money;
mod path;
pub mod program;
pub mod remote;
mod sales;
#[cfg(any(test, feature = "sample"))]
#[doc(hidden)]
pub mod sample;
mod schema;
mod service;
mod signed;
mod size;
mod tariff;
mod text;
mod tokens;
mod tree;
mod units;
mod verdict;
pub mod volume;

pub use alloy_primitives::{Address, B256, b256};

pub use activity::{CardUse, Layout, Part, PartState, Paused, Simulated, Trade, Trades};
pub use announcement::{
    Announcement, Details, Evidence, Host, Offer, OfferDetails, Score, ScoreBasis,
};
pub use backoff::Backoff;
pub use bid::{Bid, Measured, Outcomes, Preferences, StandingBid, Want};
pub use codec::{MAX_MESSAGE_BYTES, MessageError};
pub use extension::{Addition, Additions, Extension};
pub use holdings::Holdings;
pub use id::{Identity, LeaseId, OfferId, PeerKey};
pub use image::Image;
pub use job::{Hidden, Job, Limits, Login, RequestedLimits, Wasm};
pub use lease::{
    BilledTo, EndReason, MeanUtilization, PeakMemory, Receipt, Retention, Tenant, Tenure, Terms,
};
pub use member::{Audience, Credential, MemberRole, Membership, Revocation, Right};
pub use model::Model;
pub use money::{AmountError, Usdc};
pub use path::WorkPath;
pub use sales::{Gap, Sales, SpotOffer, Window};
pub use service::{ReplicaList, SharedReplica};
pub use signed::{Document, Message, Signed};
pub use size::{MIB, parse_mib};
pub use tariff::Tariff;
pub use text::{Label, printable};
pub use tokens::{ModelFinding, TokenOffer, TokenPrices, Usage};
pub use units::Units;
pub use verdict::{Finding, Level, Verdict};

/// How far ahead of ours a signer's clock may run.
pub const MAX_CLOCK_SKEW_S: u64 = 60;

/// A value that breaks a rule of the protocol, with the rule in words.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

fn require<S: Into<String>>(holds: bool, rule: impl FnOnce() -> S) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(rule().into())) }
}

/// Serializes a newtype through `Display` and `FromStr` in JSON, and as its inner value in binary.
macro_rules! text_in_json {
    ($name:ident($inner:ty), $from_inner:expr) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                if to.is_human_readable() { to.collect_str(self) } else { self.0.serialize(to) }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                if from.is_human_readable() {
                    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
                } else {
                    let checked: Option<Self> = $from_inner(<$inner>::deserialize(from)?);
                    checked.ok_or_else(|| serde::de::Error::custom("a value is out of range"))
                }
            }
        }
    };
}
use text_in_json;
