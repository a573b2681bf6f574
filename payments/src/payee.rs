//! The provider's side: issues quotes, verifies signatures, and signs claims and refunds.

use alloy::{
    primitives::{Address, B256, Bytes, U256, b256, keccak256},
    sol_types::{SolCall, SolStruct, SolValue},
};
use gpumart_protocol::{Usdc, printable};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ChainSpec, Channel, Rejection, Secret, VerifiedPayment,
    abi::{self, Escrow, Token},
    channel::Payout,
    signature::{sign, signer_of, voucher_digest},
    x402::{
        self, ChannelConfig, EscrowPayload, ExactPayload, Header, Payment, PaymentRequired,
        PaymentResponse, Requirements, Resource, Scheme,
    },
};

/// The delay on a payer's withdrawal, and so how long a provider can be offline and still claim.
const WITHDRAW_DELAY_S: u32 = 6 * 3600;
/// Marks an undeployed smart wallet's signature, which asks the verifier to make a call.
const ERC_6492_SUFFIX: B256 =
    b256!("0x6492649264926492649264926492649264926492649264926492649264926492");
/// A passkey signature takes about 600 bytes. The provider pays to publish each byte.
const MAX_SIGNATURE_BYTES: usize = 2048;

type AuthResult = Result<VerifiedPayment, Rejection>;

/// A provider's side of its channels.
///
/// Each quote for a new lease names a fresh authorizer, so that even a standard x402 client opens a
/// channel for each lease. That key is derived from a nonce which the client echoes, so a quote
/// needs no stored state, and `pay_to` never has to sign.
///
/// An `exact` payment names only its receiver, and hosts may share `pay_to`. So each quote also
/// names a derived receiver, which forwards the money. Someone who sees the payment on the chain
/// lacks the quote's nonce, and so cannot redeem it.
#[derive(Clone)]
pub struct Payee {
    secret: Secret,
    pay_to: Address,
    /// The key that pays for gas. It also signs payouts of stored `exact` leases that it received.
    gas_key: Option<Secret>,
    spec: ChainSpec,
}

impl Payee {
    /// Takes payments to `pay_to`, with authorizers derived from `secret`.
    pub fn new(secret: Secret, pay_to: Address, spec: ChainSpec) -> Self {
        Self { secret, pay_to, gas_key: None, spec }
    }

    /// Sets the key with which the provider pays for gas.
    #[must_use]
    pub fn with_key(self, key: Secret) -> Self {
        Self { gas_key: Some(key), ..self }
    }

    /// Quotes a new lease of `seconds` in each scheme that allows it. `nonce` must be random.
    pub fn quote(&self, url: String, amount: Usdc, seconds: u64, nonce: B256) -> PaymentRequired {
        let schemes =
            Scheme::ALL.into_iter().filter(|it| it.can_buy(seconds) && self.supports(*it));
        required(url, schemes.map(|scheme| self.requirements(scheme, nonce)).collect(), amount)
    }

    /// Quotes the first call of a tab, which only the escrow can pay for. A `nonce` that has had a
    /// tab must never be used again, since that tab's vouchers stay valid.
    pub fn quote_tab(
        &self,
        url: String,
        amount: Usdc,
        deposit: Usdc,
        nonce: B256,
    ) -> PaymentRequired {
        let mut way = self.requirements(Scheme::BatchSettlement, nonce);
        if let Some(extra) = way.extra.as_object_mut() {
            extra.insert("minDeposit".to_owned(), json!(deposit.micros().to_string()));
        }
        required(url, vec![way], amount)
    }

    /// Encodes the `PAYMENT-RESPONSE` header for a call on a tab. It states no running total, since
    /// a stock client ignores an answer whose total is not the next one, and answers overtake each other.
    pub fn acknowledge_call(&self, payer: Address, amount: Usdc) -> String {
        let (network, extra) =
            (self.spec.caip2(), json!({ "chargedAmount": amount.micros().to_string() }));
        PaymentResponse { success: true, transaction: String::new(), network, payer, extra }
            .encode()
    }

    /// Quotes a further payment on an open channel, with the state that a client needs to resync.
    pub fn quote_renewal(&self, url: String, amount: Usdc, channel: &Channel) -> PaymentRequired {
        let mut way = channel.quote.clone();
        let is_escrowed = channel.scheme == Scheme::BatchSettlement;
        if let Some(extra) = way.extra.as_object_mut().filter(|_| is_escrowed) {
            let voucher = json!({
                "signedMaxClaimable": channel.signed.micros().to_string(),
                "signature": channel.voucher_signature,
            });
            extra.insert("channelState".to_owned(), channel_state(channel));
            extra.insert("voucherState".to_owned(), voucher);
        }
        required(url, vec![way], amount)
    }

    /// Whether `scheme` is supported. `exact` needs a real chain to back its transfers.
    fn supports(&self, scheme: Scheme) -> bool {
        self.spec.id != 0 || scheme == Scheme::BatchSettlement
    }

    fn requirements(&self, scheme: Scheme, nonce: B256) -> Requirements {
        let receiver = self.receiver(scheme, nonce);
        let mut way = Requirements::new(scheme, &self.spec, receiver, Usdc::ZERO);
        if let Some(extra) = way.extra.as_object_mut() {
            // The payment becomes public on the chain but this nonce does not, so an observer
            // cannot replay the request to obtain the lease's token.
            extra.insert("quoteNonce".to_owned(), json!(nonce));
            if scheme == Scheme::BatchSettlement {
                let authorizer = self.authorizer(nonce).address().to_string();
                extra.insert("receiverAuthorizer".to_owned(), json!(authorizer));
                extra.insert("withdrawDelay".to_owned(), json!(WITHDRAW_DELAY_S));
            }
        }
        way
    }

    fn authorizer(&self, nonce: B256) -> Secret {
        self.secret.derive("authorizer", nonce.as_slice())
    }

    fn receiver(&self, scheme: Scheme, nonce: B256) -> Address {
        match scheme {
            Scheme::Exact => self.derived_receiver(nonce).address(),
            Scheme::BatchSettlement => self.pay_to,
        }
    }

    fn derived_receiver(&self, nonce: B256) -> Secret {
        self.secret.derive("receiver", nonce.as_slice())
    }

    /// Checks all of a `PAYMENT-SIGNATURE` header that does not depend on the channel's state.
    /// An `open` channel keeps the scheme and the payee that it was opened with.
    pub fn authenticate(&self, header: &[u8], open: Option<&Channel>) -> AuthResult {
        let Payment { x402_version, accepted, payload } =
            Payment::decode(header).map_err(malformed)?;
        let known = |scheme: &Scheme| {
            accepted.scheme == scheme.name()
                && self.supports(*scheme)
                && open.is_none_or(|open| open.scheme == *scheme)
        };
        let scheme = Scheme::ALL.into_iter().find(known).filter(|_| x402_version == x402::VERSION);
        let scheme = scheme.ok_or_else(|| {
            Rejection::new(Scheme::Exact, "unsupported_scheme", "the quote offers no such scheme")
        })?;
        let on_chain = accepted.network == self.spec.caip2();
        scheme.require(on_chain, "network_mismatch", "it is for another chain")?;
        let in_token = accepted.asset.parse() == Ok(self.spec.token);
        scheme.require(in_token, "token_mismatch", "it is in another token")?;

        let nonce = B256::deserialize(accepted.extra.get("quoteNonce").unwrap_or(&Value::Null));
        let nonce = nonce.map_err(|_| malformed("`accepted` does not echo the quote's `extra`"))?;
        let pay_to = open.map_or_else(|| self.receiver(scheme, nonce), |it| it.config.receiver);
        let mut payment = match scheme {
            Scheme::BatchSettlement => self.escrowed(&payload, nonce, open)?,
            Scheme::Exact => self.exact(&payload, nonce, open)?,
        };
        payment.quoted = Usdc::from_micros(accepted.amount.parse().unwrap_or(0));
        let VerifiedPayment { channel, transfer, .. } = &payment;
        let is_to_us = channel.config.receiver == pay_to;
        scheme.require(is_to_us, "receiver_mismatch", "it is for another payee")?;
        if let Some(transfer) = transfer {
            let (signature, fault) = (&transfer.signature, "receive_authorization_signature");
            let undeployed = "this smart wallet is not deployed yet: send it any transaction first";
            scheme.require(!signature.ends_with(&ERC_6492_SUFFIX.0), fault, undeployed)?;
            let fits = signature.len() <= MAX_SIGNATURE_BYTES;
            scheme.require(fits, fault, "the signature is too long")?;
            let signer = signer_of(signature, transfer.digest(&self.spec, channel));
            payment.is_signed_by_key = signer == Some(channel.payer());
        }
        // With no chain, there is no smart wallet to ask.
        if !payment.is_signed_by_key && self.spec.id == 0 {
            return Err(Rejection::forged(scheme));
        }
        Ok(payment)
    }

    fn escrowed(&self, payload: &Value, nonce: B256, open: Option<&Channel>) -> AuthResult {
        let scheme = Scheme::BatchSettlement;
        let EscrowPayload { kind, channel_config: config, voucher, deposit } =
            EscrowPayload::deserialize(payload).map_err(malformed)?;
        let expected = if deposit.is_some() { "deposit" } else { "voucher" };
        let why = "its type must be `deposit` if it has a deposit, and otherwise `voucher`";
        scheme.require(kind == expected, "payload_type", why)?;

        // A renewal matches the open channel, so the authorizer need not be derived again.
        let channel = match open.filter(|open| open.config == config) {
            Some(open) => {
                let quote = open.quote.clone();
                Channel { id: open.id, scheme, config, quote, ..Channel::default() }
            }
            None => {
                let in_token = config.token == self.spec.token;
                scheme.require(in_token, "token_mismatch", "it is in another token")?;
                let is_to_us = config.receiver == open.map_or(self.pay_to, |it| it.config.receiver);
                scheme.require(is_to_us, "receiver_mismatch", "it is for another payee")?;
                let is_ours = config.receiver_authorizer == self.authorizer(nonce).address();
                let why = "its `receiverAuthorizer` is not from one of this provider's quotes";
                scheme.require(is_ours, "receiver_authorizer_mismatch", why)?;
                let has_our_delay = config.withdraw_delay == WITHDRAW_DELAY_S;
                let why = "its `withdrawDelay` is not the quoted one";
                scheme.require(has_our_delay, "withdraw_delay_mismatch", why)?;
                Channel::escrowed(&self.spec, config, self.requirements(scheme, nonce))
            }
        };
        let why = "its channel id does not match its `channelConfig`";
        scheme.require(voucher.channel_id == channel.id, "channel_id_mismatch", why)?;
        let digest = voucher_digest(&self.spec, channel.id, voucher.max_claimable_amount);
        let signed = signer_of(&voucher.signature, digest) == Some(channel.config.voucher_signer());
        // Only a key may sign vouchers: a contract could revoke its signature after being served.
        let why = match channel.config.voucher_signer() == channel.payer() {
            true => {
                "the voucher is forged, or is a smart wallet's: that needs a key as `payerAuthorizer`"
            }
            false => "the voucher is forged: its payer did not sign it",
        };
        scheme.require(signed, "voucher_signature", why)?;
        let voucher = Some((voucher.max_claimable_amount, voucher.signature));
        let transfer = deposit.map(Into::into);
        Ok(VerifiedPayment {
            channel,
            voucher,
            transfer,
            quoted: Usdc::ZERO,
            is_signed_by_key: true,
        })
    }

    fn exact(&self, payload: &Value, nonce: B256, open: Option<&Channel>) -> AuthResult {
        let payload = ExactPayload::deserialize(payload).map_err(malformed)?;
        let (scheme, paid) = (Scheme::Exact, &payload.authorization);
        let same_payer = open.is_none_or(|open| open.payer() == paid.from);
        scheme.require(same_payer, "invalid_payload", "a lease has one payer")?;
        let (payer, receiver, token) = (paid.from, paid.to, self.spec.token);
        let config = ChannelConfig { payer, receiver, token, ..ChannelConfig::default() };
        let id = open.map_or_else(|| keccak256((paid.from, paid.nonce).abi_encode()), Channel::id);
        let (quote, pay_to) = (self.requirements(scheme, nonce), Some(self.pay_to));
        let channel = Channel { id, scheme, config, quote, pay_to, ..Channel::default() };
        let transfer = Some(payload.into());
        Ok(VerifiedPayment {
            channel,
            voucher: None,
            transfer,
            quoted: Usdc::ZERO,
            is_signed_by_key: true,
        })
    }

    /// Encodes the `PAYMENT-RESPONSE` header for a payment of `amount` credited to `channel`.
    pub fn acknowledge(&self, channel: &Channel, amount: Usdc, mined: Option<B256>) -> String {
        let charged = amount.micros().to_string();
        let extra = match channel.scheme {
            Scheme::BatchSettlement => {
                json!({ "chargedAmount": charged, "channelState": channel_state(channel) })
            }
            Scheme::Exact => json!({}),
        };
        let transaction = mined.map(|hash| hash.to_string()).unwrap_or_default();
        let (network, payer) = (self.spec.caip2(), channel.payer());
        PaymentResponse { success: true, transaction, network, payer, extra }.encode()
    }

    /// The escrow call that raises `channel`'s claim to `total`.
    #[expect(non_snake_case, reason = "the fields are named by the contract")]
    pub(crate) fn claim_call(&self, channel: &Channel, total: Usdc) -> Vec<u8> {
        let (maxClaimableAmount, totalClaimed) = (channel.signed.into(), total.into());
        let entry = abi::ClaimEntry { channelId: channel.id, maxClaimableAmount, totalClaimed };
        let approval = self.approve(channel, &abi::ClaimBatch { claims: vec![entry] });
        let voucher = abi::ChannelVoucher { channel: (&channel.config).into(), maxClaimableAmount };
        let signature = channel.voucher_signature.clone();
        let claims = vec![abi::VoucherClaim { voucher, signature, totalClaimed }];
        Escrow::claimWithSignatureCall::new((claims, approval)).abi_encode()
    }

    /// The escrow call that returns `amount` to `channel`'s payer.
    pub(crate) fn refund_call(&self, channel: &Channel, amount: Usdc, nonce: U256) -> Vec<u8> {
        let (config, amount) = ((&channel.config).into(), amount.into());
        let approval = self.approve(channel, &abi::Refund { channelId: channel.id, nonce, amount });
        Escrow::refundWithSignatureCall::new((config, amount, nonce, approval)).abi_encode()
    }

    /// The token call that forwards or refunds `amount` from an `exact` lease's receiver.
    #[expect(non_snake_case, reason = "the fields are named by the contract")]
    pub(crate) fn payout_call(
        &self,
        channel: &Channel,
        payout: Payout,
        amount: Usdc,
    ) -> Option<Vec<u8>> {
        let from = channel.config.receiver;
        let own = self.gas_key.clone().filter(|key| key.address() == from);
        let key = own.unwrap_or_else(|| self.derived_receiver(channel.quote_nonce()));
        let to = match payout {
            Payout::Forward => channel.forwards_to()?,
            Payout::Refund => channel.payer(),
        };
        let (value, nonce) = (U256::from(amount.micros()), payout.nonce(channel));
        let (validAfter, validBefore) = (U256::ZERO, U256::MAX);
        let order =
            abi::TransferWithAuthorization { from, to, value, validAfter, validBefore, nonce };
        let signature = sign(&key, order.eip712_signing_hash(&self.spec.token_domain()));
        let call = (from, to, value, validAfter, validBefore, nonce, signature);
        Some(Token::transferWithAuthorizationCall::new(call).abi_encode())
    }

    fn approve(&self, channel: &Channel, what: &impl SolStruct) -> Bytes {
        let digest = what.eip712_signing_hash(&self.spec.escrow_domain());
        sign(&self.authorizer(channel.quote_nonce()), digest)
    }
}

impl Channel {
    /// The nonce of the quote that opened it.
    pub fn quote_nonce(&self) -> B256 {
        let nonce = self.quote.extra.get("quoteNonce");
        nonce.and_then(|nonce| B256::deserialize(nonce).ok()).unwrap_or_default()
    }
}

fn malformed(why: impl ToString) -> Rejection {
    let message = format!("malformed payment: {}", printable(&why.to_string()));
    Rejection::new(Scheme::Exact, "invalid_payload", message)
}

fn required(url: String, ways: Vec<Requirements>, amount: Usdc) -> PaymentRequired {
    let priced = |way| Requirements { amount: amount.micros().to_string(), ..way };
    let (resource, accepts) = (Resource { url }, ways.into_iter().map(priced).collect());
    PaymentRequired { x402_version: x402::VERSION, error: None, resource, accepts }
}

/// The refund and withdrawal fields are constant, because both happen only when a lease ends.
fn channel_state(channel: &Channel) -> Value {
    json!({
        "channelId": channel.id,
        "balance": channel.deposited.micros().to_string(),
        "totalClaimed": channel.claimed.micros().to_string(),
        "withdrawRequestedAt": 0,
        "refundNonce": "0",
        "chargedCumulativeAmount": channel.signed.micros().to_string(),
    })
}

#[cfg(test)]
pub(crate) mod tests;
