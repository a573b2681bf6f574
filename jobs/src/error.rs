//! Why a buyer's operation failed.

use serde::{Deserialize, Serialize};

/// A failure, with a kind for programs to match on and a message for people.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The category of the failure.
    pub kind: ErrorKind,
    /// The cause, and the remedy where there is one.
    pub message: String,
}

/// The kinds of [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The job cannot run as it is specified. Nothing was paid.
    InvalidSpec,
    /// No network file is named.
    NoNetwork,
    /// No job has that name or id.
    NotFound,
    /// No offer matches, or a standing bid was not filled in time.
    NoMatch,
    /// Offers match, but none could be rented, within the budget or from its provider.
    NotRented,
    /// The wallet has no USDC.
    EmptyWallet,
    /// The operation was stopped before it finished.
    Stopped,
    /// The provider stopped answering, and its lease may still run.
    LeaseLost,
    /// Anything else, such as a node, the chain or the disk.
    Other,
}

impl ErrorKind {
    /// Makes an error of this kind, wrapped in the `anyhow::Error` that the buyer uses inside.
    pub fn because(self, cause: impl std::fmt::Display) -> anyhow::Error {
        Error { kind: self, message: format!("{cause:#}") }.into()
    }

    /// Whether an error that [`Self::because`] made is of this kind.
    pub fn is_of(self, error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(|it: &Error| it.kind == self)
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref().map_or(ErrorKind::Other, |it: &Self| it.kind);
        Self { kind, message: format!("{error:#}") }
    }
}
