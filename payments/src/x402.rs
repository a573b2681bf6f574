//! The messages of x402 v2, which travel as base64 JSON in HTTP headers.

use alloy::{
    primitives::{Address, B256, Bytes, aliases::U40},
    sol_types::SolStruct,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_protocol::{Usdc, printable};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{ChainSpec, abi};

/// The header of a 402: what to pay.
pub const PAYMENT_REQUIRED: &str = "payment-required";
/// The header of a paid request.
pub const PAYMENT_SIGNATURE: &str = "payment-signature";
/// The header of the response to a paid request.
pub const PAYMENT_RESPONSE: &str = "payment-response";

pub(crate) const VERSION: u32 = 2;
/// The authorization lifetime that our quotes ask for.
const AUTHORIZATION_S: u64 = 120;
/// The most time that one `exact` payment buys. It is capped because unused time is not refunded.
const MAX_EXACT_S: u64 = 600;
/// A standard client's payment takes about 2 KiB.
const MAX_HEADER_BYTES: usize = 16 * 1024;

/// A way to pay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scheme {
    /// Vouchers on an escrow channel. The unused deposit is refunded.
    #[default]
    BatchSettlement,
    /// Plain transfers. They are refunded only if the provider fails.
    Exact,
}

impl Scheme {
    /// All schemes, in the order that a quote offers them.
    pub const ALL: [Self; 2] = [Self::BatchSettlement, Self::Exact];

    /// Its name on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::BatchSettlement => "batch-settlement",
            Self::Exact => "exact",
        }
    }

    /// Whether one payment may buy this much time.
    pub fn can_buy(self, seconds: u64) -> bool {
        self != Self::Exact || seconds <= MAX_EXACT_S
    }
}

/// Lists the ways to pay `amount`, for a catalogue. Only a provider's own 402 quote can be paid.
pub fn advertise(spec: &ChainSpec, pay_to: Address, amount: Usdc) -> Value {
    json!(Scheme::ALL.map(|scheme| Requirements::new(scheme, spec, pay_to, amount)))
}

/// Encodes and decodes a message as an HTTP header value.
pub trait Header: Serialize + DeserializeOwned {
    /// Encodes the message as base64 JSON.
    #[expect(clippy::expect_used, reason = "these types have only string keys")]
    fn encode(&self) -> String {
        BASE64_STANDARD.encode(serde_json::to_vec(self).expect("the message has a JSON form"))
    }

    /// Reads a header's value, or says what is wrong with it.
    fn decode(value: &[u8]) -> Result<Self, String> {
        if value.len() > MAX_HEADER_BYTES {
            return Err(format!("the header is oversized: the limit is {MAX_HEADER_BYTES} bytes"));
        }
        let json = BASE64_STANDARD.decode(value).map_err(|_| "the header is not base64")?;
        serde_json::from_slice(&json).map_err(|error| printable(&error.to_string()))
    }
}

impl Header for PaymentRequired {}
impl Header for Payment {}
impl Header for PaymentResponse {}

/// A quote, or the refusal of a payment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PaymentRequired {
    pub(crate) x402_version: u32,
    /// The x402 error code, if a payment was rejected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub(crate) resource: Resource,
    pub(crate) accepts: Vec<Requirements>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resource {
    pub(crate) url: String,
}

/// One way to pay. The fields are strings, because other schemes and chains use other formats.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Requirements {
    pub(crate) scheme: String,
    pub(crate) network: String,
    pub(crate) amount: String,
    pub(crate) asset: String,
    pub(crate) pay_to: String,
    pub(crate) max_timeout_seconds: u64,
    #[serde(default)]
    pub(crate) extra: Value,
}

impl Requirements {
    pub(crate) fn new(scheme: Scheme, spec: &ChainSpec, pay_to: Address, amount: Usdc) -> Self {
        let note = match scheme {
            Scheme::BatchSettlement => {
                "Escrowed: only what is metered is charged, and the rest is refunded."
            }
            Scheme::Exact => {
                "No escrow: time that you leave unused is lost. A payment buys at most 600 s."
            }
        };
        Self {
            scheme: scheme.name().to_owned(),
            network: spec.caip2(),
            amount: amount.micros().to_string(),
            asset: spec.token.to_string(),
            pay_to: pay_to.to_string(),
            max_timeout_seconds: AUTHORIZATION_S,
            extra: json!({ "name": spec.token_name, "version": spec.token_version, "note": note }),
        }
    }
}

/// What `batch-settlement` needs in [`Requirements::extra`].
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Extra {
    pub(crate) receiver_authorizer: Address,
    pub(crate) withdraw_delay: u32,
    /// A gpumart extension: the nonce from which the provider derives the channel's authorizer key.
    #[serde(default)]
    pub(crate) quote_nonce: B256,
}

/// A payment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Payment {
    pub(crate) x402_version: u32,
    /// The client's unsigned echo of the quote.
    pub(crate) accepted: Requirements,
    pub(crate) payload: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct EscrowPayload {
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) channel_config: ChannelConfig,
    pub(crate) voucher: Voucher,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) deposit: Option<Deposit>,
}

/// A channel's parties and terms. Its EIP-712 digest is the channel's id.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ChannelConfig {
    pub(crate) payer: Address,
    pub(crate) payer_authorizer: Address,
    pub(crate) receiver: Address,
    pub(crate) receiver_authorizer: Address,
    pub(crate) token: Address,
    pub(crate) withdraw_delay: u32,
    pub(crate) salt: B256,
}

impl ChannelConfig {
    pub(crate) fn id(&self, spec: &ChainSpec) -> B256 {
        abi::ChannelConfig::from(self).eip712_signing_hash(&spec.escrow_domain())
    }

    pub(crate) fn voucher_signer(&self) -> Address {
        if self.payer_authorizer.is_zero() { self.payer } else { self.payer_authorizer }
    }
}

impl From<&ChannelConfig> for abi::ChannelConfig {
    fn from(config: &ChannelConfig) -> Self {
        Self {
            payer: config.payer,
            payerAuthorizer: config.payer_authorizer,
            receiver: config.receiver,
            receiverAuthorizer: config.receiver_authorizer,
            token: config.token,
            withdrawDelay: U40::from(config.withdraw_delay),
            salt: config.salt,
        }
    }
}

impl From<abi::ChannelConfig> for ChannelConfig {
    fn from(config: abi::ChannelConfig) -> Self {
        Self {
            payer: config.payer,
            payer_authorizer: config.payerAuthorizer,
            receiver: config.receiver,
            receiver_authorizer: config.receiverAuthorizer,
            token: config.token,
            withdraw_delay: config.withdrawDelay.saturating_to(),
            salt: config.salt,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Voucher {
    pub(crate) channel_id: B256,
    #[serde(with = "atomic")]
    pub(crate) max_claimable_amount: Usdc,
    pub(crate) signature: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Deposit {
    #[serde(with = "atomic")]
    pub(crate) amount: Usdc,
    pub(crate) authorization: Authorization,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Authorization {
    #[serde(rename = "erc3009Authorization")]
    pub(crate) erc3009: Erc3009,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Erc3009 {
    #[serde(with = "alloy::serde::displayfromstr")]
    pub(crate) valid_after: u64,
    #[serde(with = "alloy::serde::displayfromstr")]
    pub(crate) valid_before: u64,
    pub(crate) salt: B256,
    pub(crate) signature: Bytes,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct ExactPayload {
    pub(crate) authorization: ExactAuthorization,
    pub(crate) signature: Bytes,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExactAuthorization {
    pub(crate) from: Address,
    pub(crate) to: Address,
    #[serde(with = "atomic")]
    pub(crate) value: Usdc,
    #[serde(with = "alloy::serde::displayfromstr")]
    pub(crate) valid_after: u64,
    #[serde(with = "alloy::serde::displayfromstr")]
    pub(crate) valid_before: u64,
    pub(crate) nonce: B256,
}

/// A provider's acknowledgement of a payment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PaymentResponse {
    pub(crate) success: bool,
    /// The deposit's hash, or empty.
    pub(crate) transaction: String,
    pub(crate) network: String,
    pub(crate) payer: Address,
    pub(crate) extra: Value,
}

/// Serializes an amount as x402 does: a decimal string of millionths of a USDC.
mod atomic {
    use serde::{Deserializer, Serializer, de::Error};

    use super::Usdc;

    pub(super) fn serialize<S: Serializer>(amount: &Usdc, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&amount.micros())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Usdc, D::Error> {
        let micros = alloy::serde::displayfromstr::deserialize(from)?;
        Usdc::checked(micros).ok_or_else(|| D::Error::custom("an amount is too large"))
    }
}
