//! The book of offers, and matching against it. This crate has no I/O and reads no clock.
//!
//! A [`Book`] keeps each host's newest announcement. A [`Demand`] is a [`Query`] with a count, a
//! length and a price limit. [`Book::matches`] ranks the offers that meet it, and
//! [`Book::explain`] says why none did. Nodes and buyers run the same code: a buyer puts what
//! nodes send it into a book of its own, and matches again.

mod book;
mod field;
mod hardware;
mod matching;
mod query;

pub use book::{Book, HostKey, Listing, Refusal};
pub use field::is_model;
pub use hardware::{Hardware, WHOLE_CARDS};
pub use matching::{Demand, Miss};
pub use query::{Query, QueryError};
