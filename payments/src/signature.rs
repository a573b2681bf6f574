//! Computes payments' EIP-712 digests, signs them, and recovers their signers.

use alloy::{
    primitives::{Address, B256, Bytes, Signature, U256, keccak256},
    signers::SignerSync,
    sol_types::{SolStruct, SolValue},
};
use gpumart_protocol::Usdc;

use crate::{ChainSpec, Channel, Secret, Transfer, abi, x402::Scheme};

pub(crate) fn voucher_digest(spec: &ChainSpec, channel: B256, amount: Usdc) -> B256 {
    abi::Voucher { channelId: channel, maxClaimableAmount: amount.into() }
        .eip712_signing_hash(&spec.escrow_domain())
}

impl Transfer {
    /// The token's authorization nonce. For a deposit, it binds the authorization to one channel.
    pub(crate) fn nonce(&self, channel: &Channel) -> B256 {
        match channel.scheme {
            Scheme::BatchSettlement => keccak256((channel.id, self.salt).abi_encode()),
            Scheme::Exact => self.salt,
        }
    }

    #[expect(non_snake_case, reason = "the fields are named by the contract")]
    pub(crate) fn digest(&self, spec: &ChainSpec, channel: &Channel) -> B256 {
        let [value, validAfter, validBefore] =
            [self.amount.micros(), self.valid_after, self.valid_before].map(U256::from);
        let (from, nonce, domain) = (channel.payer(), self.nonce(channel), spec.token_domain());
        match channel.scheme {
            Scheme::BatchSettlement => {
                let to = abi::COLLECTOR;
                abi::ReceiveWithAuthorization { from, to, value, validAfter, validBefore, nonce }
                    .eip712_signing_hash(&domain)
            }
            Scheme::Exact => {
                let to = channel.config.receiver;
                abi::TransferWithAuthorization { from, to, value, validAfter, validBefore, nonce }
                    .eip712_signing_hash(&domain)
            }
        }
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
