//! The paid side: quoting, checking payments, and signing a channel's close.

use alloy::{
    primitives::{Address, B256, U256},
    sol_types::{SolCall, SolStruct},
};
use gpumart_protocol::Usdc;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ChainSpec, Channel, Holdings, Secret,
    chain::abi::{self, Escrow},
    channel::{sign, signer_of, voucher_digest},
    x402::{
        self, Deposit, Extra, Header, Payment, PaymentRequired, PaymentResponse, Requirements,
        Resource, Voucher,
    },
};

/// How long a payer's withdrawal waits, and so how long a provider may be away and still claim.
const WITHDRAW_DELAY_S: u32 = 6 * 3600;
/// How long a deposit's authorization is asked to last.
const AUTHORIZATION_S: u64 = 120;
/// A deposit must outlive the few blocks that it takes to mine.
const MIN_AUTHORIZATION_S: u64 = 6;
/// A channel cannot close while a deposit might still arrive. This allows for a fast clock.
const MAX_AUTHORIZATION_S: u64 = 600;
/// Each deposit costs the provider gas. Deposits that double cover any lease in fewer.
const MAX_DEPOSITS: usize = 64;

/// Why a payment was not taken.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    /// The protocol's name for the fault.
    pub code: String,
    message: String,
}

impl Rejection {
    pub(crate) fn new(code: &str, message: impl ToString) -> Self {
        Self { code: format!("invalid_batch_settlement_evm_{code}"), message: message.to_string() }
    }

    /// The channel already pays for another lease, or its lease has ended.
    pub fn spent() -> Self {
        Self::new("cumulative_amount_mismatch", "this payment is replayed: its channel is spent")
    }
}

fn check(holds: bool, code: &str, message: &str) -> Result<(), Rejection> {
    if holds { Ok(()) } else { Err(Rejection::new(code, message)) }
}

/// A payment that is for this provider, and is signed by its payer. Its amount is not yet checked.
#[derive(Debug, Clone)]
pub struct Authentic {
    /// The channel that it names, empty.
    pub channel: Channel,
    voucher: Voucher,
    pub(crate) deposit: Option<Deposit>,
}

impl Authentic {
    /// Checks that this payment adds exactly `amount` to `channel`, and can be covered.
    pub fn check(&self, channel: &Channel, amount: Usdc, now: u64) -> Result<(), Rejection> {
        check(channel.id == self.channel.id, "channel_id_mismatch", "it is for another lease")?;
        let (due, signed) = (channel.signed.saturating_add(amount), self.signed());
        if signed != due {
            let message =
                format!("the voucher is replayed or wrong: it is for {signed}, not {due}");
            return Err(Rejection::new("cumulative_amount_mismatch", message));
        }
        let mut covered = channel.deposited;
        if let Some(deposit) = &self.deposit {
            covered = covered.saturating_add(deposit.amount);
            let (authorization, late) = (&deposit.authorization.erc3009, "payload_authorization");
            let left_s = authorization.valid_before.saturating_sub(now);
            let (after, before) = (format!("{late}_valid_after"), format!("{late}_valid_before"));
            check(authorization.valid_after < now, &after, "the deposit is not valid yet")?;
            check(left_s >= MIN_AUTHORIZATION_S, &before, "the deposit has expired")?;
            check(left_s <= MAX_AUTHORIZATION_S, &before, "the deposit is valid for too long")?;
            let room = channel.deposits.len() < MAX_DEPOSITS;
            check(room, "deposit_payload", "this channel has had its most deposits")?;
        }
        check(signed <= covered, "cumulative_exceeds_balance", "the voucher is above the deposit")
    }

    /// Whether it brings a deposit, which must be mined before it counts.
    pub fn has_deposit(&self) -> bool {
        self.deposit.is_some()
    }

    /// Notes its deposit as one that may be mined. Write `channel` down before sending it.
    pub fn expect_deposit(&self, channel: &mut Channel) {
        let new = self.deposit.clone().filter(|deposit| !channel.deposits.contains(deposit));
        channel.deposits.extend(new);
    }

    /// Takes the voucher, if mined deposits cover it.
    pub fn credit(&self, channel: &mut Channel) -> Result<(), Rejection> {
        let covered = self.signed() <= channel.deposited;
        check(covered, "cumulative_exceeds_balance", "the escrow does not cover the voucher")?;
        channel.signed = self.signed();
        channel.voucher_signature = self.voucher.signature.clone();
        Ok(())
    }

    pub(crate) fn signed(&self) -> Usdc {
        self.voucher.max_claimable_amount
    }
}

/// A provider's side of its channels.
///
/// Each quote for a new lease names a fresh authorizer, so that even a stock client opens a
/// channel for each lease. That key is derived from a nonce which the client echoes, so a quote
/// needs no stored state, and `pay_to` never has to sign.
#[derive(Clone)]
pub struct Payee {
    secret: Secret,
    pay_to: Address,
    spec: ChainSpec,
}

impl Payee {
    /// Takes payments to `pay_to`, with authorizers derived from `secret`.
    pub fn new(secret: Secret, pay_to: Address, spec: ChainSpec) -> Self {
        Self { secret, pay_to, spec }
    }

    /// The 402 for a new lease. `nonce` must be random.
    pub fn quote(&self, url: String, amount: Usdc, nonce: B256) -> PaymentRequired {
        required(url, self.requirements(nonce), amount)
    }

    /// The 402 for more on an open channel, with what a client needs to find its place again.
    pub fn quote_more(&self, url: String, amount: Usdc, channel: &Channel) -> PaymentRequired {
        let mut way = channel.quote.clone();
        if let Some(extra) = way.extra.as_object_mut() {
            let voucher = json!({
                "signedMaxClaimable": channel.signed.micros().to_string(),
                "signature": channel.voucher_signature,
            });
            extra.insert("channelState".to_owned(), channel_state(channel));
            extra.insert("voucherState".to_owned(), voucher);
        }
        required(url, way, amount)
    }

    fn requirements(&self, nonce: B256) -> Requirements {
        Requirements {
            scheme: x402::SCHEME.to_owned(),
            network: self.spec.caip2(),
            amount: String::new(),
            asset: self.spec.token.to_string(),
            pay_to: self.pay_to.to_string(),
            max_timeout_seconds: AUTHORIZATION_S,
            extra: json!({
                "receiverAuthorizer": self.authorizer(nonce).signer().address().to_string(),
                "withdrawDelay": WITHDRAW_DELAY_S,
                "name": self.spec.token_name,
                "version": self.spec.token_version,
                "quoteNonce": nonce,
            }),
        }
    }

    fn authorizer(&self, nonce: B256) -> Secret {
        self.secret.derive("authorizer", nonce.as_slice())
    }

    /// Checks all of a `PAYMENT-SIGNATURE` header that does not depend on the channel's state.
    /// An `open` channel keeps the payee that it was opened with.
    pub fn authenticate(
        &self,
        header: &[u8],
        open: Option<&Channel>,
    ) -> Result<Authentic, Rejection> {
        let malformed = |why| Rejection::new("payload_type", format!("malformed payment: {why}"));
        let Payment { x402_version, accepted, payload } =
            Payment::decode(header).map_err(malformed)?;
        let scheme = x402_version == x402::VERSION && accepted.scheme == x402::SCHEME;
        check(scheme, "scheme", "only x402 v2's batch-settlement is taken")?;
        check(
            accepted.network == self.spec.caip2(),
            "network_mismatch",
            "it is for another chain",
        )?;
        let kind = if payload.deposit.is_some() { "deposit" } else { "voucher" };
        check(payload.kind == kind, "payload_type", "it is no deposit and no voucher")?;

        let extra = Extra::deserialize(&accepted.extra);
        let nonce = extra.map_err(|error| malformed(error.to_string()))?.quote_nonce;
        let config = payload.channel_config;
        let receiver = open.map_or(self.pay_to, |channel| channel.config.receiver);
        let ours = config.receiver_authorizer == self.authorizer(nonce).signer().address();
        check(config.token == self.spec.token, "token_mismatch", "it is in another token")?;
        check(config.receiver == receiver, "receiver_mismatch", "it is for another payee")?;
        check(ours, "receiver_authorizer_mismatch", "it answers no quote of this provider")?;
        let delay = config.withdraw_delay == WITHDRAW_DELAY_S;
        check(delay, "withdraw_delay_mismatch", "its withdrawal delay is not the quoted one")?;

        let channel = Channel::new(&self.spec, config, self.requirements(nonce));
        let voucher = payload.voucher;
        let named = voucher.channel_id == channel.id;
        check(named, "channel_id_mismatch", "its channel id is not its configuration's")?;
        let digest = voucher_digest(&self.spec, channel.id, voucher.max_claimable_amount);
        let signed = signer_of(&voucher.signature, digest) == Some(channel.config.voucher_signer());
        check(signed, "voucher_signature", "the voucher is forged: its payer did not sign it")?;
        if let Some(deposit) = &payload.deposit {
            let signature = &deposit.authorization.erc3009.signature;
            let signer = signer_of(signature, deposit.digest(&self.spec, &channel));
            let forged = "the deposit is forged: its payer did not sign it";
            check(signer == Some(channel.payer()), "receive_authorization_signature", forged)?;
        }
        Ok(Authentic { channel, voucher, deposit: payload.deposit })
    }

    /// The answer to a payment of `amount` that `channel` has taken.
    pub fn acknowledge(&self, channel: &Channel, amount: Usdc, mined: Option<B256>) -> String {
        let charged = amount.micros().to_string();
        PaymentResponse {
            success: true,
            transaction: mined.map(|hash| hash.to_string()).unwrap_or_default(),
            network: self.spec.caip2(),
            payer: channel.payer(),
            extra: json!({ "chargedAmount": charged, "channelState": channel_state(channel) }),
        }
        .encode()
    }

    /// Signs the claim of `charge`, and the refund of the rest.
    #[expect(non_snake_case, reason = "the fields are named by the contract")]
    pub(crate) fn closing(&self, channel: &Channel, charge: Usdc, held: &Holdings) -> Closing {
        let nonce = Extra::deserialize(&channel.quote.extra).map(|extra| extra.quote_nonce);
        let key = self.authorizer(nonce.unwrap_or_default());
        let (domain, config) = (self.spec.escrow_domain(), &channel.config);
        let charge = charge.min(channel.signed).min(held.balance).max(held.claimed);

        let claim = (charge > held.claimed).then(|| {
            let (maxClaimableAmount, totalClaimed) = (channel.signed.into(), charge.into());
            let entry = abi::ClaimEntry { channelId: channel.id, maxClaimableAmount, totalClaimed };
            let digest = abi::ClaimBatch { claims: vec![entry] }.eip712_signing_hash(&domain);
            let voucher = abi::ChannelVoucher { channel: config.into(), maxClaimableAmount };
            let signature = channel.voucher_signature.clone();
            let claims = vec![abi::VoucherClaim { voucher, signature, totalClaimed }];
            Escrow::claimWithSignatureCall::new((claims, sign(&key, digest))).abi_encode()
        });
        let refund = (held.balance > charge).then(|| {
            let amount = held.balance.saturating_sub(charge).into();
            let nonce: U256 = held.refund_nonce;
            let refund = abi::Refund { channelId: channel.id, nonce, amount };
            let signature = sign(&key, refund.eip712_signing_hash(&domain));
            Escrow::refundWithSignatureCall::new((config.into(), amount, nonce, signature))
                .abi_encode()
        });
        let pay_out = (charge > Usdc::ZERO)
            .then(|| Escrow::settleCall::new((config.receiver, config.token)).abi_encode());
        Closing { claim, refund, pay_out }
    }
}

/// The escrow calls that a channel's close still needs, in the order to make them.
pub(crate) struct Closing {
    pub(crate) claim: Option<Vec<u8>>,
    pub(crate) refund: Option<Vec<u8>>,
    pub(crate) pay_out: Option<Vec<u8>>,
}

fn required(url: String, way: Requirements, amount: Usdc) -> PaymentRequired {
    let accepts = vec![Requirements { amount: amount.micros().to_string(), ..way }];
    PaymentRequired {
        x402_version: x402::VERSION,
        error: None,
        resource: Resource { url },
        accepts,
    }
}

/// Nothing is claimed or refunded before a lease ends, and a withdrawal ends it.
fn channel_state(channel: &Channel) -> Value {
    json!({
        "channelId": channel.id,
        "balance": channel.deposited.micros().to_string(),
        "totalClaimed": "0",
        "withdrawRequestedAt": 0,
        "refundNonce": "0",
        "chargedCumulativeAmount": channel.signed.micros().to_string(),
    })
}

#[cfg(test)]
pub(crate) mod tests;
