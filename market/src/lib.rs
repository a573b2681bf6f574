//! The book of offers and bids, and matching against it. This crate has no I/O and reads no clock.
//!
//! A [`Book`] keeps each host's newest announcement, as [`Listing`]s. A [`Demand`] is a [`Query`]
//! with a count, a duration and a price limit. [`Book::matches`] ranks the listings that meet it,
//! and [`Book::explain`] says why none did. The `index` groups listings by `kind`, and only narrows
//! the candidates: the demand checks each in full. Nodes and buyers run the same code: a buyer puts
//! the announcements from nodes into its own book, and matches again.
//!
//! The book also holds standing [`Bids`], which [`Book::clear`] pairs with hosts, and [`Verdicts`],
//! which count for the listings in their `coverage` if the demand trusts their verifier. The
//! `catalogue` has each [`Model`]'s data sheet, and a [`Census`] summarises the book.
//! [`Book::token_offers`] finds the hosts that sell a model's tokens.

mod bids;
mod book;
mod catalogue;
mod census;
mod clearing;
mod coverage;
mod demand;
mod depth;
mod error;
mod hardware;
mod host;
mod index;
mod kind;
mod listing;
mod miss;
mod name;
mod query;
mod score;
mod search;
#[cfg(test)]
mod tests;
mod tokens;
mod verdicts;
mod view;

pub use bids::{Award, Bids};
pub use book::Book;
pub use catalogue::{
    Model, SliceModel, Vendor, compute_parts, is_within, matches_model, slice_share,
};
pub use census::{Census, ModelTotals};
pub use demand::Demand;
pub use depth::BidDepth;
pub use error::BookError;
pub use hardware::{HardwareSpec, WHOLE_CARDS};
pub use host::HostKey;
pub use kind::LeaseType;
pub use listing::{Flag, Listing, Sale, Standing};
pub use miss::Miss;
pub use query::{Query, QueryError, SortOrder};
pub use score::{Basis, CHECKED_SCORE, Rate};
pub use tokens::{TokenDemand, TokenListing, TokenOfferView};
pub use verdicts::{VerdictKey, Verdicts};
pub use view::{OfferView, VerdictView};
