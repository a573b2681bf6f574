//! Says why the book refused a message.

use gpumart_protocol::MessageError;

use crate::QueryError;

/// One key may list a large cluster, but not fill the book.
pub(crate) const MAX_HOSTS_PER_PROVIDER: usize = 4096;

/// Why the book did not take an announcement, a verdict or a bid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum BookError {
    #[error(transparent)]
    Message(#[from] MessageError),
    #[error("the message is replayed: its sequence is {offered}, and the book has {held}")]
    Replayed { offered: u64, held: u64 },
    #[error("the announcement offers simulated GPUs, which this network does not allow")]
    Simulated,
    #[error("the book is full, or this provider has {MAX_HOSTS_PER_PROVIDER} hosts in it")]
    Full,
    #[error("a provider cannot sign a verdict on its own host")]
    OwnVerdict,
    #[error("this verifier has reached its limit of stored verdicts")]
    TooManyVerdicts,
    #[error("the book has no room for more standing bids")]
    TooManyBids,
    #[error(transparent)]
    Query(#[from] QueryError),
}
