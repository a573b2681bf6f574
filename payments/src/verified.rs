//! Validates and credits a payment whose signatures were checked. Uses no I/O, clock or keys.

use alloy::primitives::{B256, Bytes};
use gpumart_protocol::Usdc;

use crate::{ChainError, Channel, OnChainState, Transfer, x402::Scheme};

/// An authorization must stay valid for the few blocks that it takes to mine.
const MIN_AUTHORIZATION_S: u64 = 6;
/// Capped because a channel cannot close while a transfer could arrive. It allows for a fast clock.
pub(crate) const MAX_AUTHORIZATION_S: u64 = 600;
/// Each transfer costs the provider gas, and adds a call to every read of the channel.
const MAX_TRANSFERS: usize = 256;

/// Why a payment was rejected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    /// The x402 error code.
    pub code: String,
    message: String,
}

impl Rejection {
    /// Creates a rejection. `fault` is a `batch-settlement` code, and is translated for `exact`.
    pub fn new(scheme: Scheme, fault: &str, message: impl ToString) -> Self {
        let code = match (scheme, fault) {
            (_, "unsupported_scheme" | "invalid_payload") => fault.to_owned(),
            (Scheme::BatchSettlement, "spent") => {
                "invalid_batch_settlement_evm_cumulative_amount_mismatch".to_owned()
            }
            (Scheme::BatchSettlement, _) => format!("invalid_batch_settlement_evm_{fault}"),
            (Scheme::Exact, "network_mismatch") => fault.to_owned(),
            (Scheme::Exact, "deposit_transaction_failed" | "rpc_read_failed") => {
                "transaction_failed".to_owned()
            }
            (Scheme::Exact, _) => {
                let fault = match fault {
                    "spent" | "cumulative_exceeds_balance" => "nonce_already_used",
                    "cumulative_amount_mismatch" => "payload_authorization_value_mismatch",
                    "receiver_mismatch" => "payload_recipient_mismatch",
                    "receive_authorization_signature" => "payload_signature",
                    "deposit_simulation_failed" => "transaction_simulation_failed",
                    same => same,
                };
                format!("invalid_exact_evm_{fault}")
            }
        };
        Self { code, message: message.to_string() }
    }

    pub(crate) fn forged(scheme: Scheme) -> Self {
        let why = "the authorization is forged: its payer did not sign it";
        Self::new(scheme, "receive_authorization_signature", why)
    }

    /// Rejects a payment that has already been spent.
    pub fn spent(scheme: Scheme) -> Self {
        Self::new(scheme, "spent", "this payment is replayed: it is already spent")
    }

    /// Rejects a payment because the chain is unreadable, without revealing the RPC server's URL.
    pub fn chain_unreadable(scheme: Scheme, error: &ChainError) -> Self {
        tracing::warn!("a payment could not be checked: {error}");
        Self::new(scheme, "rpc_read_failed", "the provider cannot read the chain")
    }
}

impl Scheme {
    pub(crate) fn require(self, holds: bool, fault: &str, message: &str) -> Result<(), Rejection> {
        if holds { Ok(()) } else { Err(Rejection::new(self, fault, message)) }
    }
}

/// The result of simulating a transfer that its channel has not recorded yet.
#[derive(Debug, Clone, Default)]
pub struct TransferDryRun {
    /// The escrow's state without the channel's transfers, with the block and its time.
    pub holdings: OnChainState,
    /// Whether the transfer is valid but unsent. If false with no `refusal`, it is already mined.
    pub is_unsent: bool,
    /// The transaction that made this `exact` payment, if someone else has already sent it.
    pub transaction: Option<B256>,
    /// Why the payment must be rejected.
    pub refusal: Option<Rejection>,
}

/// A payment addressed to this provider, with a valid voucher. Its amount is not yet checked.
#[derive(Debug, Clone)]
pub struct VerifiedPayment {
    /// The channel that the payment names, with no amounts recorded.
    pub channel: Channel,
    /// The cumulative amount and its signature. An `exact` payment has none.
    pub(crate) voucher: Option<(Usdc, Bytes)>,
    pub(crate) transfer: Option<Transfer>,
    /// What its client says that it was asked for. Nothing signs this.
    pub quoted: Usdc,
    /// Whether the payer's key signed the transfer. If not, it takes a simulation on the chain to
    /// verify that a smart wallet did.
    pub(crate) is_signed_by_key: bool,
}

impl VerifiedPayment {
    /// Checks that this payment adds exactly `amount` to `channel`, and that the deposits cover it.
    pub fn check(&self, channel: &Channel, amount: Usdc, now: u64) -> Result<(), Rejection> {
        let scheme = self.channel.scheme;
        let (due, total) = (channel.signed.saturating_add(amount), self.total(channel));
        let is_same = channel.id == self.channel.id;
        scheme.require(is_same, "channel_id_mismatch", "it is for another lease")?;
        if total != due {
            let message = format!("the payment is replayed or wrong: total is {total}, not {due}");
            return Err(Rejection::new(scheme, "cumulative_amount_mismatch", message));
        }
        let covered = channel.deposited.saturating_add(self.incoming());
        // Skip a transfer that we already sent: it may have been mined before it expired.
        if let Some(transfer) = self.new_transfer(channel) {
            let fault = "payload_authorization_valid_after";
            let has_begun = transfer.valid_after < now;
            scheme.require(has_begun, fault, "the authorization is not valid yet")?;
            let left_s = transfer.valid_before.saturating_sub(now);
            let fault = "payload_authorization_valid_before";
            let has_time = left_s >= MIN_AUTHORIZATION_S;
            scheme.require(has_time, fault, "the authorization has expired")?;
            let is_short = left_s <= MAX_AUTHORIZATION_S;
            scheme.require(is_short, fault, "the authorization lasts too long")?;
            let room = channel.transfers.len() < MAX_TRANSFERS;
            scheme.require(room, "invalid_payload", "the lease has reached its transfer limit")?;
            let clash = channel.transfers.iter().any(|old| old.salt == transfer.salt);
            scheme.require(!clash, "spent", "the authorization's nonce is replayed")?;
        }
        let why = "the voucher is above the deposit";
        scheme.require(total <= covered, "cumulative_exceeds_balance", why)
    }

    /// The transfer that must be mined before the payment counts.
    pub fn transfer(&self) -> Option<&Transfer> {
        self.transfer.as_ref()
    }

    /// The payment's transfer, unless `channel` already records it.
    pub fn new_transfer(&self, channel: &Channel) -> Option<&Transfer> {
        self.transfer().filter(|new| channel.transfers.iter().all(|old| old.terms() != new.terms()))
    }

    /// Records the transfer in `channel` as possibly mined. Persist `channel` before sending it.
    pub fn expect_transfer(&self, channel: &mut Channel, dry_run: &TransferDryRun) {
        let (unused_at, transaction) = (dry_run.holdings.block, dry_run.transaction);
        let new = self.new_transfer(channel).cloned();
        let is_proved = transaction.is_some();
        let new = new.map(|new| Transfer { unused_at, transaction, is_proved, ..new });
        channel.transfers.extend(new);
        channel.note_read(&dry_run.holdings);
    }

    /// Identifies the payment within its channel, even if a retry encodes it differently: the
    /// voucher's amount, or the transfer's nonce.
    pub fn identity(&self) -> Vec<u8> {
        match &self.voucher {
            Some((total, _)) => total.micros().to_be_bytes().to_vec(),
            None => self.transfer.iter().flat_map(|transfer| transfer.salt.0).collect(),
        }
    }

    /// Credits the payment to `channel`, if the mined deposits cover it.
    pub fn credit(&self, channel: &mut Channel) -> Result<(), Rejection> {
        let total = self.total(channel);
        let why = "the payment is replayed, or what is mined does not cover it";
        channel.scheme.require(total <= channel.deposited, "cumulative_exceeds_balance", why)?;
        channel.signed = total;
        if let Some((_, signature)) = &self.voucher {
            channel.voucher_signature = signature.clone();
        }
        Ok(())
    }

    /// Keeps its voucher, if that is the highest so far. A tab's calls arrive in any order, and
    /// each is served as far as the highest voucher and the deposit go.
    pub fn raise(&self, channel: &mut Channel) {
        if let Some((total, signature)) = self.voucher.clone().filter(|it| it.0 > channel.signed) {
            (channel.signed, channel.voucher_signature) = (total, signature);
        }
    }

    /// The total paid on `channel`, including this payment.
    pub fn total(&self, channel: &Channel) -> Usdc {
        match &self.voucher {
            Some((total, _)) => *total,
            None => channel.signed.saturating_add(self.incoming()),
        }
    }

    /// The amount of its transfer, or zero if it has none.
    fn incoming(&self) -> Usdc {
        self.transfer().map_or(Usdc::ZERO, |transfer| transfer.amount)
    }
}

impl Transfer {
    fn terms(&self) -> impl PartialEq {
        (self.salt, self.amount, self.valid_after, self.valid_before)
    }
}
