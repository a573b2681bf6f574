//! One lease's escrow channel, and the signatures that move money in it.

use alloy::{
    primitives::{Address, B256, Bytes, Signature, U256, keccak256},
    signers::SignerSync,
    sol_types::{SolStruct, SolValue},
};
use gpumart_protocol::{LeaseId, Usdc};
use serde::{Deserialize, Serialize};

use crate::{
    ChainSpec, Holdings, Secret,
    chain::abi,
    x402::{ChannelConfig, Deposit, Requirements},
};

/// What one side knows of a channel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Channel {
    pub(crate) id: B256,
    pub(crate) config: ChannelConfig,
    /// The quote that opened it. Later quotes differ only in their amount.
    pub(crate) quote: Requirements,
    /// The newest voucher's cumulative amount.
    pub(crate) signed: Usdc,
    pub(crate) voucher_signature: Bytes,
    /// Every authorization that may have been mined.
    pub(crate) deposits: Vec<Deposit>,
    /// What is known to have been mined.
    pub(crate) deposited: Usdc,
}

/// Where a channel's money went, as the chain has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Settlement {
    /// All that went in.
    pub deposited: Usdc,
    /// What the provider claimed.
    pub charged: Usdc,
    /// What went back to the payer.
    pub refunded: Usdc,
}

impl Channel {
    pub(crate) fn new(spec: &ChainSpec, config: ChannelConfig, quote: Requirements) -> Self {
        Self {
            id: config.id(spec),
            config,
            quote,
            signed: Usdc::ZERO,
            voucher_signature: Bytes::new(),
            deposits: Vec::new(),
            deposited: Usdc::ZERO,
        }
    }

    /// Its id in the escrow.
    pub fn id(&self) -> B256 {
        self.id
    }

    /// The lease that it pays for.
    pub fn lease(&self) -> LeaseId {
        LeaseId::of_channel(self.id)
    }

    /// Whose money it holds.
    pub fn payer(&self) -> Address {
        self.config.payer
    }

    /// The most that the provider can claim.
    pub fn signed(&self) -> Usdc {
        self.signed
    }

    /// What is known to have been deposited.
    pub fn deposited(&self) -> Usdc {
        self.deposited
    }

    /// Goes back to the amount that the provider has taken, after it refused a voucher. Vouchers
    /// are cumulative, so the next one replaces the refused one and does not add to it.
    pub fn rewind(&mut self, taken: Usdc) {
        self.signed = taken;
    }

    /// When its last deposit authorization expires, in Unix seconds.
    pub fn authorized_until(&self) -> u64 {
        let ends = self.deposits.iter().map(|deposit| deposit.authorization.erc3009.valid_before);
        ends.max().unwrap_or_default()
    }

    /// Credits what the chain has mined. A refund lowers the chain's balance, but not this.
    pub fn observe(&mut self, holdings: &Holdings) {
        self.deposited = self.deposited.max(holdings.balance);
    }

    /// The outcome, from holdings that were read after the channel was closed.
    pub fn settlement(&self, holdings: &Holdings) -> Settlement {
        let deposited = self.deposited.max(holdings.balance);
        let refunded = deposited.saturating_sub(holdings.balance);
        Settlement { deposited, charged: holdings.claimed, refunded }
    }
}

impl ChannelConfig {
    pub(crate) fn id(&self, spec: &ChainSpec) -> B256 {
        abi::ChannelConfig::from(self).eip712_signing_hash(&spec.escrow_domain())
    }

    pub(crate) fn voucher_signer(&self) -> Address {
        if self.payer_authorizer.is_zero() { self.payer } else { self.payer_authorizer }
    }
}

pub(crate) fn voucher_digest(spec: &ChainSpec, channel: B256, amount: Usdc) -> B256 {
    abi::Voucher { channelId: channel, maxClaimableAmount: amount.into() }
        .eip712_signing_hash(&spec.escrow_domain())
}

impl Deposit {
    /// The token's nonce, which binds the authorization to one channel.
    pub(crate) fn nonce(&self, channel: B256) -> B256 {
        keccak256((channel, self.authorization.erc3009.salt).abi_encode())
    }

    pub(crate) fn digest(&self, spec: &ChainSpec, channel: &Channel) -> B256 {
        let authorization = &self.authorization.erc3009;
        abi::ReceiveWithAuthorization {
            from: channel.config.payer,
            to: abi::COLLECTOR,
            value: U256::from(self.amount.micros()),
            validAfter: U256::from(authorization.valid_after),
            validBefore: U256::from(authorization.valid_before),
            nonce: self.nonce(channel.id),
        }
        .eip712_signing_hash(&spec.token_domain())
    }
}

#[expect(clippy::expect_used, reason = "a local key signs any digest")]
pub(crate) fn sign(key: &Secret, digest: B256) -> Bytes {
    key.signer().sign_hash_sync(&digest).expect("signing is infallible").as_bytes().into()
}

/// Recovers only what the contracts accept from a key: 65 bytes, a low `s`, and a `v` of 27 or 28.
/// That also refuses ERC-6492 signatures, which ask their verifier to make a call.
pub(crate) fn signer_of(signature: &[u8], digest: B256) -> Option<Address> {
    let parsed = Signature::from_raw(signature).ok()?;
    let canonical = parsed.normalize_s().is_none() && parsed.as_bytes() == signature;
    parsed.recover_address_from_prehash(&digest).ok().filter(|_| canonical)
}
