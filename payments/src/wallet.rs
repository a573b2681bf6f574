//! The paying side: checking a quote, and signing deposits and vouchers.

use alloy::primitives::{Address, B256, Bytes};
use gpumart_protocol::{Usdc, printable};
use serde::Deserialize;

use crate::{
    ChainSpec, Channel, Secret,
    channel::{sign, voucher_digest},
    x402::{
        self, Authorization, ChannelConfig, Deposit, Erc3009, Extra, Payload, Payment,
        PaymentRequired, Requirements, Voucher,
    },
};

/// The longest that a provider may lock a deposit after the payer asks for it back.
const MAX_WITHDRAW_DELAY_S: u32 = 24 * 3600;
/// The longest that a provider may sit on an unsent deposit.
const MAX_AUTHORIZATION_S: u64 = 120;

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
        self.secret.signer().address()
    }

    /// An empty channel for a quote, if that asks for `amount` to `pay_to` in our token, on fair
    /// terms. `salt` must be random.
    pub fn open(
        &self,
        quote: &PaymentRequired,
        pay_to: Address,
        amount: Usdc,
        salt: B256,
    ) -> Result<Channel, BadQuote> {
        let network = self.spec.caip2();
        let ours = |way: &&Requirements| way.scheme == x402::SCHEME && way.network == network;
        let way = quote
            .accepts
            .iter()
            .find(ours)
            .ok_or_else(|| BadQuote(format!("has no {} payment on {network}", x402::SCHEME)))?;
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
                payer_authorizer: self.voucher_key(salt).signer().address(),
                receiver: pay_to,
                receiver_authorizer: extra.receiver_authorizer,
                token: self.spec.token,
                withdraw_delay: extra.withdraw_delay,
                salt,
            };
            return Ok(Channel::new(&self.spec, config, way.clone()));
        };
        Err(BadQuote(fault))
    }

    /// Signs `amount` more to the provider, and a `deposit` unless that is zero. Write `channel`
    /// to the ledger before the payment leaves.
    pub fn pay(&self, channel: &mut Channel, amount: Usdc, deposit: Usdc, now: u64) -> Payment {
        channel.signed = channel.signed.saturating_add(amount);
        let digest = voucher_digest(&self.spec, channel.id, channel.signed);
        channel.voucher_signature = sign(&self.voucher_key(channel.config.salt), digest);

        let deposit = (deposit > Usdc::ZERO).then(|| self.authorize(channel, deposit, now));
        channel.deposits.extend(deposit.clone());
        Payment {
            x402_version: x402::VERSION,
            accepted: Requirements { amount: amount.micros().to_string(), ..channel.quote.clone() },
            payload: Payload {
                kind: if deposit.is_some() { "deposit" } else { "voucher" }.to_owned(),
                channel_config: channel.config.clone(),
                voucher: Voucher {
                    channel_id: channel.id,
                    max_claimable_amount: channel.signed,
                    signature: channel.voucher_signature.clone(),
                },
                deposit,
            },
        }
    }

    fn authorize(&self, channel: &Channel, amount: Usdc, now: u64) -> Deposit {
        let erc3009 = Erc3009 {
            valid_after: 0,
            valid_before: now.saturating_add(channel.quote.max_timeout_seconds),
            // The token's nonce also covers the channel's id, so a counter is unique.
            salt: B256::left_padding_from(&channel.deposits.len().to_be_bytes()),
            signature: Bytes::new(),
        };
        let mut deposit = Deposit { amount, authorization: Authorization { erc3009 } };
        let digest = deposit.digest(&self.spec, channel);
        deposit.authorization.erc3009.signature = sign(&self.secret, digest);
        deposit
    }

    /// Vouchers are signed by a key that can spend one channel and nothing else.
    fn voucher_key(&self, salt: B256) -> Secret {
        self.secret.derive("voucher", salt.as_slice())
    }
}
