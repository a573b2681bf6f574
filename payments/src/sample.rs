//! Builds unsigned channels and payments, for simulations in which signing would be too slow.
#![allow(missing_docs)]

use alloy::primitives::{Address, B256};

use crate::{
    Channel, VerifiedPayment,
    wallet::UnsignedPayment,
    x402::{ChannelConfig, Requirements},
};

pub const WITHDRAW_DELAY_S: u32 = 900;

pub fn channel(number: u8) -> Channel {
    let payer = Address::repeat_byte(number);
    let config = ChannelConfig { payer, withdraw_delay: WITHDRAW_DELAY_S, ..Default::default() };
    let quote = Requirements { max_timeout_seconds: 120, ..Default::default() };
    Channel { id: B256::repeat_byte(number), config, quote, ..Channel::default() }
}

/// A channel that knows the nonce of its quote, as a tab's does.
pub fn quoted_channel(number: u8, nonce: B256) -> Channel {
    let mut channel = channel(number);
    channel.quote.extra = serde_json::json!({ "quoteNonce": nonce });
    channel
}

/// The payment that a provider would get by authenticating the signed `promise`.
pub fn verified_payment(of: &Channel, promise: &UnsignedPayment) -> VerifiedPayment {
    let Channel { id, scheme, config, quote, .. } = of.clone();
    VerifiedPayment {
        channel: Channel { id, scheme, config, quote, ..Channel::default() },
        voucher: Some((promise.total, Default::default())),
        transfer: promise.deposit.clone(),
        quoted: promise.amount,
        is_signed_by_key: true,
    }
}
