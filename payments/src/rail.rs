//! How a network's leases are paid: on its chain, or by showback, which only counts.
//!
//! This is the only module that tells the two apart. Both sides of a lease ask a [`Rail`] for the
//! state of a channel, and its [`PaymentMethod`] for the rules that differ.

use alloy::primitives::Address;
use gpumart_protocol::{Terms, Usdc};

use crate::{Chain, ChainError, Channel, OnChainState, Sender, Settlement, x402::Scheme};

/// How one lease is paid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PaymentMethod {
    /// Vouchers on a deposit in the escrow, whose unused part is refunded.
    Escrow,
    /// Plain transfers, which are refunded only if the provider fails.
    Exact,
    /// Vouchers on a network with no chain. The charge is counted, and no money moves.
    Showback,
}

impl From<Scheme> for PaymentMethod {
    fn from(scheme: Scheme) -> Self {
        match scheme {
            Scheme::BatchSettlement => Self::Escrow,
            Scheme::Exact => Self::Exact,
        }
    }
}

impl PaymentMethod {
    /// Its name in terms and receipts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Escrow => Scheme::BatchSettlement.name(),
            Self::Exact => Scheme::Exact.name(),
            Self::Showback => Terms::SHOWBACK,
        }
    }

    /// Whether time that is paid for and not used costs nothing.
    pub fn refunds_unused_time(self) -> bool {
        self != Self::Exact
    }

    /// Whether a deposit leaves the wallet.
    pub fn moves_money(self) -> bool {
        self != Self::Showback
    }

    /// Whether the provider claims what is metered while the lease still runs.
    pub fn claims_early(self) -> bool {
        self == Self::Escrow
    }

    /// The settlement at this charge, if reaching it takes no transaction.
    pub fn instant_settlement(self, charged: Usdc) -> Option<Settlement> {
        let money = Settlement { deposited: charged, charged, refunded: Usdc::ZERO };
        (self == Self::Showback).then_some(money)
    }
}

/// One party's access to its network's money.
pub struct Rail(Option<Sender>);

impl Rail {
    /// The rail of a network with no chain.
    pub const SHOWBACK: Self = Self(None);

    /// The rail of the sender's chain.
    pub fn on_chain(sender: Sender) -> Self {
        Self(Some(sender))
    }

    /// Sets the cap on the price of gas.
    #[must_use]
    pub fn with_max_fee(self, wei: u128) -> Self {
        Self(self.0.map(|sender| sender.with_max_fee(wei)))
    }

    /// What sends transactions, for the operations that only a chain has.
    pub fn sender(&self) -> Result<&Sender, ChainError> {
        self.0.as_ref().ok_or_else(|| ChainError::Refused("this network has none".to_owned()))
    }

    fn chain(&self) -> Option<&Chain> {
        self.0.as_ref().map(Sender::chain)
    }

    /// How a channel of this scheme is paid.
    pub fn method(&self, scheme: Scheme) -> PaymentMethod {
        self.chain().map_or(PaymentMethod::Showback, |_| scheme.into())
    }

    /// The time by which authorizations expire, given this machine's.
    pub async fn time(&self, now: u64) -> Result<u64, ChainError> {
        match self.chain() {
            Some(chain) => chain.time(now).await,
            None => Ok(now),
        }
    }

    /// What a wallet can deposit. With showback, only a budget bounds that.
    pub async fn balance(&self, wallet: Address) -> Result<Usdc, ChainError> {
        match self.chain() {
            Some(chain) => chain.balance(wallet).await,
            None => Ok(Usdc::MAX),
        }
    }

    /// A channel's state. With showback there is no source but the caller's own record, `recorded`.
    pub async fn holdings<E: From<ChainError>>(
        &self,
        channel: &Channel,
        recorded: impl Future<Output = Result<OnChainState, E>>,
    ) -> Result<OnChainState, E> {
        match self.chain() {
            Some(chain) => Ok(chain.holdings(channel).await?),
            None => recorded.await,
        }
    }
}
