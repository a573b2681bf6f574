//! Tracks one lease's money, for either the buyer or the provider. Uses no I/O, clock or keys.

use alloy::primitives::{Address, B256, Bytes, U256, keccak256};
use gpumart_protocol::{LeaseId, Usdc};
use serde::{Deserialize, Serialize};

use crate::{
    ChainError, ChainSpec, Mined,
    x402::{
        Authorization, ChannelConfig, Deposit, Erc3009, ExactAuthorization, ExactPayload,
        Requirements, Scheme,
    },
};

/// The buyer's or the provider's record of a payment channel.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub(crate) id: B256,
    pub(crate) scheme: Scheme,
    pub(crate) config: ChannelConfig,
    /// The quote that opened it. Later quotes differ only in their amount.
    pub(crate) quote: Requirements,
    /// The highest cumulative amount that the buyer has signed, or the provider has accepted.
    pub(crate) signed: Usdc,
    /// The latest voucher's signature. Only the provider stores it, as a buyer can sign again.
    pub(crate) voucher_signature: Bytes,
    /// Every authorization that may have been mined.
    pub(crate) transfers: Vec<Transfer>,
    pub(crate) deposited: Usdc,
    pub(crate) claimed: Usdc,
    #[serde(default)]
    pub(crate) floor: u64,
    /// The final recipient of an `exact` lease's money, if the provider has the receiver's key.
    pub(crate) pay_to: Option<Address>,
    /// The provider's share of that money, fixed when the lease ends.
    pub(crate) kept: Option<Usdc>,
}

/// Where an `exact` lease's money goes from its receiver.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Payout {
    Forward,
    Refund,
}

impl Payout {
    /// A deterministic token nonce, so that a payout happens once and the chain shows if it did.
    pub(crate) fn nonce(self, channel: &Channel) -> B256 {
        keccak256([channel.id.as_slice(), &[self as u8]].concat())
    }
}

/// An ERC-3009 authorization: a deposit into the escrow, or an `exact` payment to the provider.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// The amount transferred.
    pub amount: Usdc,
    pub(crate) valid_after: u64,
    /// When it expires, in Unix seconds.
    pub valid_before: u64,
    /// Distinguishes the channel's transfers. In `exact`, it is the token's nonce itself.
    pub salt: B256,
    pub(crate) signature: Bytes,
    /// In `exact`, a block at which the nonce was still unused. The search for its log starts here.
    pub(crate) unused_at: u64,
    /// In `exact`, the transaction whose receipt should prove it.
    pub(crate) transaction: Option<B256>,
    /// Whether a sealed block's logs have shown that it reached its payee.
    #[serde(default)]
    pub(crate) is_proved: bool,
}

impl From<Deposit> for Transfer {
    fn from(Deposit { amount, authorization }: Deposit) -> Self {
        let Erc3009 { valid_after, valid_before, salt, signature } = authorization.erc3009;
        Self { amount, valid_after, valid_before, salt, signature, ..Self::default() }
    }
}

impl From<Transfer> for Deposit {
    fn from(Transfer { amount, valid_after, valid_before, salt, signature, .. }: Transfer) -> Self {
        let erc3009 = Erc3009 { valid_after, valid_before, salt, signature };
        Self { amount, authorization: Authorization { erc3009 } }
    }
}

impl From<ExactPayload> for Transfer {
    fn from(ExactPayload { authorization, signature }: ExactPayload) -> Self {
        let ExactAuthorization { value, valid_after, valid_before, nonce, .. } = authorization;
        Self { amount: value, valid_after, valid_before, salt: nonce, signature, ..Self::default() }
    }
}

/// A channel's state on the chain, all read at one block.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OnChainState {
    /// Deposits, less what went back to the payer. A claim does not lower it.
    pub balance: Usdc,
    /// What the provider has claimed.
    pub claimed: Usdc,
    /// The nonce that the next refund must use.
    pub refund_nonce: U256,
    /// The sum of the transfers whose authorizations are used.
    pub used: Usdc,
    /// The transfers that are not mined, and still could be.
    pub pending: Vec<Transfer>,
    /// When the payer started a unilateral withdrawal, if it has.
    pub withdrawal_begun_at: Option<u64>,
    /// The salts of the `exact` payments that have reached their payee.
    pub proved: Vec<B256>,
    /// The block's number.
    pub block: u64,
    /// The chain's time.
    pub time: u64,
}

/// Where a channel's money went, according to the chain.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Settlement {
    /// The total deposited.
    pub deposited: Usdc,
    /// The amount paid to the provider.
    pub charged: Usdc,
    /// The amount returned to the payer.
    pub refunded: Usdc,
}

/// What a provider must still do to close a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Close {
    /// The total to raise its claim to.
    pub claim: Option<Usdc>,
    /// The amount to return to the payer.
    pub refund: Option<Usdc>,
}

/// What a payer must do next to get its deposit back without the provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Withdrawal {
    /// Start withdrawing this amount.
    Begin(Usdc),
    /// Wait until this time, in Unix seconds.
    WaitUntil(u64),
    /// Finalize the withdrawal.
    Finish,
}

impl OnChainState {
    /// Simulates the state of a channel closed at `charged`, for a network without a chain.
    pub fn closed_at(charged: Usdc) -> Self {
        Self { balance: charged, claimed: charged, used: charged, ..Self::default() }
    }

    /// The amount still in escrow: neither claimed nor refunded.
    pub fn locked(&self) -> Usdc {
        self.balance.saturating_sub(self.claimed)
    }

    /// The totals so far. A cancelled authorization counts as a deposit that was refunded.
    pub fn flows(&self) -> Settlement {
        let deposited = self.used.max(self.balance);
        let refunded = deposited.saturating_sub(self.balance);
        Settlement { deposited, charged: self.claimed, refunded }
    }

    /// The outcome, if nothing is in escrow and nothing can still arrive.
    pub fn settlement(&self) -> Option<Settlement> {
        (self.locked() == Usdc::ZERO && self.pending.is_empty()).then(|| self.flows())
    }
}

impl Channel {
    pub(crate) fn escrowed(spec: &ChainSpec, config: ChannelConfig, quote: Requirements) -> Self {
        let (id, scheme) = (config.id(spec), Scheme::BatchSettlement);
        Self { id, scheme, config, quote, ..Self::default() }
    }

    /// The channel's id in the escrow. For an `exact` lease, it is derived from the first payment.
    pub fn id(&self) -> B256 {
        self.id
    }

    /// The payment scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The lease that it pays for.
    pub fn lease(&self) -> LeaseId {
        LeaseId::of_channel(self.id)
    }

    /// The payer's address.
    pub fn payer(&self) -> Address {
        self.config.payer
    }

    /// The most that the provider can claim.
    pub fn signed(&self) -> Usdc {
        self.signed
    }

    /// The highest deposit total that has been seen mined.
    pub fn deposited(&self) -> Usdc {
        self.deposited
    }

    /// Every authorization that may have been mined.
    pub fn transfers(&self) -> &[Transfer] {
        &self.transfers
    }

    /// Simulates an open channel's state without a chain: each deposit counts once authorized.
    pub fn promised(&self) -> OnChainState {
        let balance = self.authorized();
        OnChainState { balance, used: balance, ..OnChainState::default() }
    }

    /// Credits mined deposits. A refund lowers the balance on the chain, but not `deposited`.
    pub fn observe(&mut self, holdings: &OnChainState) {
        self.deposited = self.deposited.max(holdings.balance);
        self.claimed = holdings.claimed;
        self.note_read(holdings);
    }

    /// The highest block seen in this channel's receipts and reads. Older reads are stale.
    pub fn floor(&self) -> u64 {
        self.floor
    }

    /// Gains a buyer's payments and reads from another copy. Returns whether that lacks a transfer.
    pub(crate) fn catch_up(&mut self, mut other: Self) -> bool {
        (self.signed, self.floor) = (self.signed.max(other.signed), self.floor.max(other.floor));
        let known = other.transfers.len();
        for transfer in std::mem::take(&mut self.transfers) {
            match other.transfers.iter_mut().find(|it| it.salt == transfer.salt) {
                Some(same) => same.is_proved |= transfer.is_proved,
                None => other.transfers.push(transfer),
            }
        }
        self.transfers = other.transfers;
        self.transfers.len() > known
    }

    /// Marks reads from before this block as stale.
    pub fn raise_floor(&mut self, block: u64) {
        self.floor = self.floor.max(block);
    }

    /// Records a read's block and proven transfers, so that a later stale read cannot undo them.
    pub fn note_read(&mut self, holdings: &OnChainState) {
        self.raise_floor(holdings.block);
        for transfer in &mut self.transfers {
            transfer.is_proved |= holdings.proved.contains(&transfer.salt);
        }
    }

    /// Raises the floor to the block of a transaction on this channel, even if it failed.
    pub fn note_sent(&mut self, sent: &Result<Mined, ChainError>) {
        if let Ok(mined) | Err(ChainError::Failed(mined)) = sent {
            self.raise_floor(mined.block);
        }
    }

    /// Credits a transfer on its receipt alone. It must not have been counted before.
    pub fn credit_receipt(&mut self, transfer: &Transfer, mined: Mined) {
        self.deposited = self.deposited.saturating_add(transfer.amount);
        let noted = self.transfers.iter_mut().filter(|it| it.salt == transfer.salt);
        noted.for_each(|it| it.transaction = Some(mined.hash));
    }

    /// Returns the final charge. An `exact` lease pays for all the time that it bought, unless the
    /// provider cut it short. That amount is stored, since reading [`OnChainState`] depends on it.
    pub fn finalize_charge(&mut self, metered: Usdc, is_providers_fault: bool) -> Usdc {
        match (self.scheme, self.pay_to) {
            (Scheme::BatchSettlement, _) => metered,
            (Scheme::Exact, None) => self.signed,
            (Scheme::Exact, Some(_)) => {
                let most = if is_providers_fault { metered } else { Usdc::MAX };
                *self.kept.get_or_insert(self.signed.min(most))
            }
        }
    }

    /// The address to forward an `exact` lease's money to, if it differs from the receiver.
    pub(crate) fn forwards_to(&self) -> Option<Address> {
        self.pay_to.filter(|pay_to| *pay_to != self.config.receiver)
    }

    /// The amount that was credited but is missing from the chain, as after a reorganisation.
    pub fn lost(&self, holdings: &OnChainState) -> Usdc {
        self.deposited.saturating_sub(holdings.used.max(holdings.balance))
    }

    /// The total to claim for a `charge`, if that is more than has been claimed.
    pub fn claim(&self, charge: Usdc, holdings: &OnChainState) -> Option<Usdc> {
        let total = charge.min(self.signed).min(holdings.balance);
        (total > holdings.claimed).then_some(total)
    }

    /// What is left to do to close the channel at `charge`.
    pub fn close(&self, charge: Usdc, holdings: &OnChainState) -> Option<Close> {
        let claim = self.claim(charge, holdings);
        let rest = holdings.balance.saturating_sub(claim.unwrap_or(holdings.claimed));
        let refund = Some(rest).filter(|rest| *rest > Usdc::ZERO);
        claim.or(refund).map(|_| Close { claim, refund })
    }

    /// The next step of the payer's withdrawal, if any of its money is in escrow.
    pub fn withdrawal(&self, holdings: &OnChainState) -> Option<Withdrawal> {
        let delay_s = self.config.withdraw_delay.into();
        match holdings.withdrawal_begun_at.map(|at| at.saturating_add(delay_s)) {
            _ if holdings.locked() == Usdc::ZERO => None,
            None => Some(Withdrawal::Begin(holdings.locked())),
            Some(ready_at) if holdings.time < ready_at => Some(Withdrawal::WaitUntil(ready_at)),
            Some(_) => Some(Withdrawal::Finish),
        }
    }
}
