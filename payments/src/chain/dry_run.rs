//! Simulates a payment's transfer with `eth_call`, before any hardware or gas is spent on it.

use alloy::sol_types::{SolCall, decode_revert_reason};
use gpumart_protocol::{Usdc, printable};

use super::{
    Sender,
    calls::{TRANSFER_GAS, transfer_call},
    holdings::{escrow_calls, escrow_state},
    read::call,
};
use crate::{
    ChainError, Rejection, Transfer, TransferDryRun, VerifiedPayment,
    abi::{Multicall, SmartWallet, Token},
    x402::Scheme,
};

impl Sender {
    /// Simulates `transfer`, with the reads that would explain its failure, all at one block.
    pub async fn dry_run_transfer(
        &self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
    ) -> Result<TransferDryRun, ChainError> {
        let (chain, channel, scheme) = (&self.chain, &payment.channel, payment.channel.scheme);
        let (owner, token) = (channel.payer(), channel.config.token);
        let mut calls = Vec::from(escrow_calls(channel));
        let (target, data) = transfer_call(channel, transfer);
        calls.extend([
            call(token, &Token::balanceOfCall { owner }),
            call(token, &Token::authorizationStateCall { owner, nonce: transfer.nonce(channel) }),
        ]);
        // The smart wallet's signature check comes last, so it uses none of the transfer's gas.
        calls.push(Multicall::Call { target, data });
        let signed = (transfer.digest(chain.spec(), channel), transfer.signature.clone());
        let asking = call(owner, &SmartWallet::isValidSignatureCall::new(signed));
        calls.extend((!payment.is_signed_by_key).then_some(asking));
        // Prefetch the fees, so that sending does not wait for them.
        let (reading, _) =
            tokio::join!(chain.read(0, calls, Some((self.address(), TRANSFER_GAS))), self.fees());
        let mut reading = reading?;

        let holdings = escrow_state(&mut reading)?;
        let mut dry_run = TransferDryRun { holdings, ..Default::default() };
        let free = Usdc::from_micros(reading.next::<Token::balanceOfCall>()?.saturating_to());
        let is_used = reading.next::<Token::authorizationStateCall>()?;
        let (_, trial) = reading.next_raw()?;
        let is_genuine = payment.is_signed_by_key
            || trial.success
            || reading.next_raw()?.1.data.starts_with(&SmartWallet::isValidSignatureCall::SELECTOR);
        dry_run.refusal = if !is_genuine {
            Some(Rejection::forged(scheme))
        } else if trial.success && self.has_too_many_failures(owner) {
            let why = "this wallet's recent payments passed simulation, but failed on chain";
            Some(Rejection::new(scheme, "deposit_simulation_failed", why))
        } else if trial.success {
            dry_run.is_unsent = true;
            None
        } else if is_used {
            // Anyone may send a transfer. A deposit can go only into its own channel.
            if scheme == Scheme::Exact {
                dry_run.transaction =
                    chain.find_payment(channel, transfer, &dry_run.holdings).await?;
            }
            let is_there = dry_run.transaction.is_some() || dry_run.holdings.locked() > Usdc::ZERO;
            (!is_there).then(|| Rejection::spent(scheme))
        } else if free < transfer.amount {
            let message = format!("the wallet has {free} USDC, not {}", transfer.amount);
            Some(Rejection::new(scheme, "insufficient_balance", message))
        } else {
            let why = printable(&decode_revert_reason(&trial.data).unwrap_or_default());
            Some(Rejection::new(scheme, "deposit_simulation_failed", ChainError::Reverts(why)))
        };
        Ok(dry_run)
    }
}
