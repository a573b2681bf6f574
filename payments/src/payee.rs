//! The paid side: quoting, checking signatures, and signing claims and refunds.

use alloy::{
    primitives::{Address, B256, U256, keccak256},
    sol_types::{SolCall, SolStruct, SolValue},
};
use gpumart_protocol::{Usdc, printable};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Authentic, ChainSpec, Channel, Rejection, Secret,
    chain::abi::{self, Escrow},
    signature::{sign, signer_of, voucher_digest},
    x402::{
        self, ChannelConfig, EscrowPayload, ExactPayload, Extra, Header, Payment, PaymentRequired,
        PaymentResponse, Requirements, Resource, Scheme,
    },
};

/// How long a payer's withdrawal waits, and so how long a provider may be away and still claim.
const WITHDRAW_DELAY_S: u32 = 6 * 3600;

/// A provider's side of its channels.
///
/// Each quote for a new lease names a fresh authorizer, so that even a stock client opens a
/// channel for each lease. That key is derived from a nonce which the client echoes, so a quote
/// needs no stored state, and `pay_to` never has to sign.
#[derive(Clone)]
pub struct Payee {
    secret: Secret,
    pay_to: Address,
    /// Who must have sent an `exact` payment for it to count, or zero for anyone.
    relayer: Address,
    spec: ChainSpec,
}

impl Payee {
    /// Takes payments to `pay_to`, with authorizers derived from `secret`.
    pub fn new(secret: Secret, pay_to: Address, spec: ChainSpec) -> Self {
        Self { secret, pay_to, relayer: Address::ZERO, spec }
    }

    /// The same, for a provider that sends its transactions from `relayer`.
    ///
    /// An `exact` payment names only its payee. If that is not the provider's own key, other hosts
    /// may share it, and only the one whose transaction carried a payment may count it.
    #[must_use]
    pub fn relayed_by(self, relayer: Address) -> Self {
        Self { relayer: if relayer == self.pay_to { Address::ZERO } else { relayer }, ..self }
    }

    /// The 402 for a new lease of `seconds`, in each scheme that can pay it. `nonce` must be random.
    pub fn quote(&self, url: String, amount: Usdc, seconds: u64, nonce: B256) -> PaymentRequired {
        let schemes =
            Scheme::ALL.into_iter().filter(|it| it.can_buy(seconds) && self.spec.takes(*it));
        required(url, schemes.map(|scheme| self.requirements(scheme, nonce)), amount)
    }

    /// The 402 for more on an open channel, with what a client needs to find its place again.
    pub fn quote_more(&self, url: String, amount: Usdc, channel: &Channel) -> PaymentRequired {
        let mut way = channel.quote.clone();
        if let (Scheme::BatchSettlement, Some(extra)) = (channel.scheme, way.extra.as_object_mut())
        {
            let voucher = json!({
                "signedMaxClaimable": channel.signed.micros().to_string(),
                "signature": channel.voucher_signature,
            });
            extra.insert("channelState".to_owned(), channel_state(channel));
            extra.insert("voucherState".to_owned(), voucher);
        }
        required(url, [way], amount)
    }

    fn requirements(&self, scheme: Scheme, nonce: B256) -> Requirements {
        let mut way = Requirements::new(scheme, &self.spec, self.pay_to, Usdc::ZERO);
        if let Some(extra) = way.extra.as_object_mut() {
            // A payment becomes public on the chain, but this does not, so nobody who watches
            // the chain can repeat the request and be given its token.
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

    /// Checks all of a `PAYMENT-SIGNATURE` header that does not depend on the channel's state.
    /// An `open` channel keeps the scheme and the payee that it was opened with.
    pub fn authenticate(
        &self,
        header: &[u8],
        open: Option<&Channel>,
    ) -> Result<Authentic, Rejection> {
        let Payment { x402_version, accepted, payload } =
            Payment::decode(header).map_err(malformed)?;
        let known = |scheme: &Scheme| {
            accepted.scheme == scheme.name()
                && self.spec.takes(*scheme)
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

        let pay_to = open.map_or(self.pay_to, |channel| channel.config.receiver);
        let nonce = B256::deserialize(accepted.extra.get("quoteNonce").unwrap_or(&Value::Null));
        let nonce = nonce.map_err(|_| malformed("`accepted` does not echo the quote's `extra`"))?;
        let payment = match scheme {
            Scheme::BatchSettlement => self.escrowed(
                EscrowPayload::deserialize(&payload).map_err(malformed)?,
                nonce,
                open,
            )?,
            Scheme::Exact => {
                self.exact(ExactPayload::deserialize(&payload).map_err(malformed)?, nonce, open)?
            }
        };
        let Authentic { channel, transfer, .. } = &payment;
        scheme.require(
            channel.config.receiver == pay_to,
            "receiver_mismatch",
            "it is for another payee",
        )?;
        if let Some(transfer) = transfer {
            let signer = signer_of(&transfer.signature, transfer.digest(&self.spec, channel));
            let forged = "the authorization is forged: its payer did not sign it";
            scheme.require(
                signer == Some(channel.payer()),
                "receive_authorization_signature",
                forged,
            )?;
        }
        Ok(payment)
    }

    fn escrowed(
        &self,
        payload: EscrowPayload,
        nonce: B256,
        open: Option<&Channel>,
    ) -> Result<Authentic, Rejection> {
        let scheme = Scheme::BatchSettlement;
        let EscrowPayload { kind, channel_config: config, voucher, deposit } = payload;
        let expected = if deposit.is_some() { "deposit" } else { "voucher" };
        scheme.require(kind == expected, "payload_type", "it is no deposit and no voucher")?;

        // A renewal names the channel that it renews, so its key need not be derived again.
        let channel = match open.filter(|open| open.config == config) {
            Some(open) => Channel::empty(open.id, scheme, config, open.quote.clone()),
            None => {
                let pay_to = open.map_or(self.pay_to, |channel| channel.config.receiver);
                let ours = config.receiver_authorizer == self.authorizer(nonce).address();
                let delay = config.withdraw_delay == WITHDRAW_DELAY_S;
                scheme.require(
                    config.token == self.spec.token,
                    "token_mismatch",
                    "it is in another token",
                )?;
                scheme.require(
                    config.receiver == pay_to,
                    "receiver_mismatch",
                    "it is for another payee",
                )?;
                scheme.require(
                    ours,
                    "receiver_authorizer_mismatch",
                    "it answers no quote of ours",
                )?;
                scheme.require(
                    delay,
                    "withdraw_delay_mismatch",
                    "its delay is not the quoted one",
                )?;
                Channel::escrowed(&self.spec, config, self.requirements(scheme, nonce))
            }
        };
        let named = voucher.channel_id == channel.id;
        scheme.require(
            named,
            "channel_id_mismatch",
            "its channel id is not its configuration's",
        )?;
        let digest = voucher_digest(&self.spec, channel.id, voucher.max_claimable_amount);
        let signed = signer_of(&voucher.signature, digest) == Some(channel.config.voucher_signer());
        scheme.require(
            signed,
            "voucher_signature",
            "the voucher is forged: its payer did not sign it",
        )?;
        let voucher = Some((voucher.max_claimable_amount, voucher.signature));
        Ok(Authentic { channel, voucher, transfer: deposit.map(Into::into) })
    }

    fn exact(
        &self,
        payload: ExactPayload,
        nonce: B256,
        open: Option<&Channel>,
    ) -> Result<Authentic, Rejection> {
        let (scheme, paid) = (Scheme::Exact, &payload.authorization);
        let same_payer = open.is_none_or(|open| open.payer() == paid.from);
        scheme.require(same_payer, "invalid_payload", "a lease has one payer")?;
        let config = ChannelConfig {
            payer: paid.from,
            receiver: paid.to,
            receiver_authorizer: self.relayer,
            token: self.spec.token,
            ..ChannelConfig::default()
        };
        let id = open.map_or_else(|| keccak256((paid.from, paid.nonce).abi_encode()), Channel::id);
        let channel = Channel::empty(id, scheme, config, self.requirements(scheme, nonce));
        Ok(Authentic { channel, voucher: None, transfer: Some(payload.into()) })
    }

    /// The answer to a payment of `amount` that `channel` has taken.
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

    fn approve(&self, channel: &Channel, what: &impl SolStruct) -> alloy::primitives::Bytes {
        let nonce = Extra::deserialize(&channel.quote.extra).map(|extra| extra.quote_nonce);
        let digest = what.eip712_signing_hash(&self.spec.escrow_domain());
        sign(&self.authorizer(nonce.unwrap_or_default()), digest)
    }
}

fn malformed(why: impl ToString) -> Rejection {
    let message = format!("malformed payment: {}", printable(&why.to_string()));
    Rejection::new(Scheme::Exact, "invalid_payload", message)
}

fn required(
    url: String,
    ways: impl IntoIterator<Item = Requirements>,
    amount: Usdc,
) -> PaymentRequired {
    let priced = |way| Requirements { amount: amount.micros().to_string(), ..way };
    let accepts = ways.into_iter().map(priced).collect();
    PaymentRequired {
        x402_version: x402::VERSION,
        error: None,
        resource: Resource { url },
        accepts,
    }
}

/// Nothing is refunded before a lease ends, and a withdrawal ends it.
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
