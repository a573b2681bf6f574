//! The buyer's side: validates quotes, and signs deposits and vouchers.

use alloy::primitives::{Address, B256};
use gpumart_protocol::{PeerKey, Usdc, printable};
use serde::Deserialize;

use crate::{
    ChainSpec, Channel, Secret, Transfer,
    signature::{sign, voucher_digest},
    x402::{
        self, ChannelConfig, Deposit, EscrowPayload, Extra, Payment, PaymentRequired, Requirements,
        Scheme, Voucher,
    },
};

/// The longest that a provider may lock a deposit after the payer asks for it back.
const MAX_WITHDRAW_DELAY_S: u32 = 24 * 3600;
/// The longest that a provider may hold a signed deposit before sending it.
const MAX_AUTHORIZATION_S: u64 = 120;

const VOUCHER_KEY: &str = "voucher";

/// A quote that a buyer must not pay.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the provider's quote {}", printable(.0))]
pub struct BadQuote(String);

/// A buyer's key on one chain.
#[derive(Clone)]
pub struct Wallet {
    secret: Secret,
    spec: ChainSpec,
}

impl Wallet {
    /// The wallet with this key.
    pub fn new(secret: Secret, spec: ChainSpec) -> Self {
        Self { secret, spec }
    }

    /// Its address.
    pub fn address(&self) -> Address {
        self.secret.address()
    }

    /// Creates an empty channel, if the quote asks for `amount` of our token to `pay_to` and its
    /// delays are within our limits. `salt` must be random.
    pub fn open(
        &self,
        quote: &PaymentRequired,
        pay_to: Address,
        amount: Usdc,
        salt: B256,
    ) -> Result<Channel, BadQuote> {
        let (scheme, network) = (Scheme::BatchSettlement.name(), self.spec.caip2());
        let ours = |way: &&Requirements| way.scheme == scheme && way.network == network;
        let way = quote.accepts.iter().find(ours);
        let way = way.ok_or_else(|| BadQuote(format!("has no {scheme} payment on {network}")))?;
        let extra = Extra::deserialize(&way.extra)
            .map_err(|error| BadQuote(format!("is malformed: {error}")))?;

        let fault = if way.asset.parse() != Ok(self.spec.token) {
            format!("is in token {}, not {}", way.asset, self.spec.token)
        } else if way.pay_to.parse() != Ok(pay_to) {
            format!("pays {}, but its offer pays {pay_to}", way.pay_to)
        } else if way.amount.parse() != Ok(amount.micros()) {
            format!("asks {} millionths, but its offer comes to {amount} USDC", way.amount)
        } else if extra.withdraw_delay > MAX_WITHDRAW_DELAY_S {
            format!("would lock the deposit for {} s, over 24 hours", extra.withdraw_delay)
        } else if way.max_timeout_seconds > MAX_AUTHORIZATION_S {
            format!("wants an authorization for over {MAX_AUTHORIZATION_S} s")
        } else {
            let config = ChannelConfig {
                payer: self.address(),
                payer_authorizer: self.secret.derive(VOUCHER_KEY, salt.as_slice()).address(),
                receiver: pay_to,
                receiver_authorizer: extra.receiver_authorizer,
                token: self.spec.token,
                withdraw_delay: extra.withdraw_delay,
                salt,
            };
            return Ok(Channel::escrowed(&self.spec, config, way.clone()));
        };
        Err(BadQuote(fault))
    }

    /// The key that signs a channel's vouchers. It can spend that channel, and nothing else.
    pub fn voucher_key(&self, channel: &Channel) -> Secret {
        self.secret.derive(VOUCHER_KEY, channel.config.salt.as_slice())
    }

    /// The secret under which a provider caches this wallet's uploads.
    pub fn cache_key(&self, provider: PeerKey) -> B256 {
        B256::new(*self.secret.derive("cache key", provider.to_string().as_bytes()).bytes())
    }

    /// Signs a payment: the voucher with `voucher_key`, and any deposit with the wallet's key.
    pub fn sign(
        &self,
        channel: &Channel,
        promise: &UnsignedPayment,
        voucher_key: &Secret,
    ) -> Payment {
        let deposit = promise.deposit.clone().map(|deposit| {
            let signature = sign(&self.secret, deposit.digest(&self.spec, channel));
            Transfer { signature, ..deposit }.into()
        });
        channel.payment(&self.spec, promise, voucher_key, deposit)
    }
}

/// A payment that is recorded in its channel, but not yet signed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnsignedPayment {
    /// The voucher's cumulative amount.
    pub total: Usdc,
    /// The increase over the total that the provider has already accepted.
    pub amount: Usdc,
    /// The deposit that must accompany the voucher, if any.
    pub deposit: Option<Transfer>,
}

impl Channel {
    /// Whether this is the channel that its id names, and `key` signs its vouchers and is no wallet.
    pub fn is_paid_by(&self, spec: &ChainSpec, key: Address) -> bool {
        let ChannelConfig { payer, payer_authorizer, token, .. } = self.config;
        let is_sound = self.scheme == Scheme::BatchSettlement && self.config.id(spec) == self.id;
        is_sound && token == spec.token && key == payer_authorizer && key != payer
    }

    /// The channel with only its configuration and its quote, for another party to pay on.
    #[must_use]
    pub fn bare(&self) -> Self {
        let Self { id, scheme, config, quote, .. } = self.clone();
        Self { id, scheme, config, quote, ..Self::default() }
    }

    /// The sum of the deposits that were authorized, mined or not.
    pub fn authorized(&self) -> Usdc {
        self.transfers.iter().map(|transfer| transfer.amount).sum()
    }

    /// Signs a voucher with no deposit, which takes no wallet.
    pub fn sign_voucher(
        &self,
        spec: &ChainSpec,
        promise: &UnsignedPayment,
        key: &Secret,
    ) -> Payment {
        self.payment(spec, promise, key, None)
    }

    fn payment(
        &self,
        spec: &ChainSpec,
        promise: &UnsignedPayment,
        voucher_key: &Secret,
        deposit: Option<Deposit>,
    ) -> Payment {
        let (channel_id, total) = (self.id, promise.total);
        let signature = sign(voucher_key, voucher_digest(spec, channel_id, total));
        let payload = EscrowPayload {
            kind: if deposit.is_some() { "deposit" } else { "voucher" }.to_owned(),
            channel_config: self.config.clone(),
            voucher: Voucher { channel_id, max_claimable_amount: total, signature },
            deposit,
        };
        let amount = promise.amount.micros().to_string();
        let accepted = Requirements { amount, ..self.quote.clone() };
        Payment { x402_version: x402::VERSION, accepted, payload: serde_json::json!(payload) }
    }

    /// Creates an unsigned deposit of `amount`, valid for as long as the provider's quote asks.
    pub fn authorize(&self, amount: Usdc, now: u64) -> Transfer {
        Transfer {
            amount,
            valid_after: 0,
            valid_before: now.saturating_add(self.quote.max_timeout_seconds),
            // The token's nonce also covers the channel's id, so a counter is unique.
            salt: B256::left_padding_from(&self.transfers.len().to_be_bytes()),
            ..Transfer::default()
        }
    }

    /// Records a payment that raises the provider's accepted total from `taken` to `total`. Write
    /// the channel to the ledger before signing the payment.
    ///
    /// Vouchers are cumulative, so one that was lost or refused is simply replaced by the next.
    pub fn promise(
        &mut self,
        taken: Usdc,
        total: Usdc,
        deposit: Option<Transfer>,
    ) -> UnsignedPayment {
        self.signed = self.signed.max(total);
        let new = deposit.clone().filter(|deposit| !self.transfers.contains(deposit));
        self.transfers.extend(new);
        UnsignedPayment { total, amount: total.saturating_sub(taken), deposit }
    }
}
