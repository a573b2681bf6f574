//! Withdraws a deposit with another party's gas.
//!
//! The escrow takes a withdrawal only from the payer or its voucher key. By EIP-7702, that key's
//! address can run Multicall3's code, through which anyone then makes the call. The money still
//! goes to the payer. Anyone can also stall such a withdrawal with a tiny one of their own, so a key
//! is delegated only once its deposit is stranded, and a wallet's key never is.

use alloy::{
    consensus::TxEip1559,
    eips::eip7702::{Authorization, SignedAuthorization},
    primitives::{U64, U256},
    signers::SignerSync,
    sol_types::SolCall,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Chain, Sender, calls::withdrawal_call};
use crate::{
    ChainError, ChainSpec, Channel, Secret, Withdrawal,
    abi::{ESCROW, MULTICALL, Multicall},
};

/// About twice what a step takes. It bounds what one request can cost the sender.
const WITHDRAWAL_GAS: u64 = 300_000;

/// A voucher key's signed consent to run Multicall3's code.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Delegation(SignedAuthorization);

impl Delegation {
    /// Whether it delegates this channel's voucher key, on this chain, to Multicall3.
    pub fn is_for(&self, spec: &ChainSpec, channel: &Channel) -> bool {
        (self.0.chain_id, self.0.address) == (U256::from(spec.id), MULTICALL)
            && self.0.recover_authority().is_ok_and(|key| channel.is_paid_by(spec, key))
    }
}

impl Chain {
    /// Signs a delegation of a channel's voucher key, which is good for one transaction.
    pub async fn delegate(
        &self,
        channel: &Channel,
        key: &Secret,
    ) -> Result<Delegation, ChainError> {
        if !channel.is_paid_by(self.spec(), key.address()) {
            return Err(ChainError::Refused(
                "the channel has no voucher key of its own".to_owned(),
            ));
        }
        let nonce: U64 =
            self.rpc().ask("eth_getTransactionCount", json!([key.address(), "latest"])).await?;
        let chain_id = U256::from(self.spec().id);
        let unsigned = Authorization { chain_id, address: MULTICALL, nonce: nonce.to() };
        let signature = key.signer().sign_hash_sync(&unsigned.signature_hash());
        let signature = signature.map_err(|error| ChainError::Refused(error.to_string()))?;
        Ok(Delegation(unsigned.into_signed(signature)))
    }
}

impl Sender {
    /// Sends the next step of another payer's withdrawal, and pays for its gas.
    pub async fn withdraw_for(
        &self,
        channel: &Channel,
        step: Withdrawal,
        Delegation(delegation): Delegation,
    ) -> Result<(), ChainError> {
        let Some(data) = withdrawal_call(channel, step) else { return Ok(()) };
        let calls = vec![Multicall::Call { target: ESCROW, data: data.into() }];
        let input =
            Multicall::tryBlockAndAggregateCall { requireSuccess: true, calls }.abi_encode();
        let call = TxEip1559 {
            gas_limit: WITHDRAWAL_GAS,
            to: channel.config.payer_authorizer.into(),
            input: input.into(),
            ..TxEip1559::default()
        };
        let (mined, receipt) = self.transact_with(call, Some(delegation)).await?;
        self.await_seal(mined, &receipt).await.map(drop)
    }
}
