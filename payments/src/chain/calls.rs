//! The transactions that move money: a provider's on its channels, and a payer's way out.

use alloy::{
    primitives::{Address, U256},
    sol_types::{SolCall, SolValue},
};
use gpumart_protocol::Usdc;

use super::{
    ChainError, Mined, Sender,
    abi::{COLLECTOR, ESCROW, Escrow, Token},
};
use crate::{Authentic, Channel, Close, Payee, Rejection, Transfer, Withdrawal, x402::Scheme};

/// About 3 million gas.
const MAX_CLAIMS_IN_BATCH: usize = 50;

impl Rejection {
    /// The provider could not read the chain. A payer is not told where its RPC server is.
    pub fn no_chain(scheme: Scheme, error: &ChainError) -> Self {
        tracing::warn!("a payment could not be checked: {error}");
        Self::new(scheme, "rpc_read_failed", "the provider cannot read the chain")
    }
}

impl Sender {
    /// Checks, without spending gas, that a payment's transfer would be mined. Returns a block at
    /// which it was still unused.
    pub async fn rehearse(&self, payment: &Authentic) -> Result<u64, Rejection> {
        let (channel, scheme) = (&payment.channel, payment.channel.scheme);
        let no_chain = |error| Rejection::no_chain(scheme, &error);
        let Some(transfer) = payment.transfer() else { return Ok(0) };
        let height = match scheme {
            Scheme::BatchSettlement => 0,
            Scheme::Exact => self.chain.height().await.map_err(no_chain)?,
        };
        let (to, data) = transfer_call(channel, transfer);
        let error = match self.estimate(to, U256::ZERO, data.into()).await {
            Ok(_) => return Ok(height),
            Err(error @ ChainError::Reverts(_)) => error,
            Err(error) => return Err(no_chain(error)),
        };

        let state = Token::authorizationStateCall::new((channel.payer(), transfer.nonce(channel)));
        if self.chain.read(channel.config.token, &state).await.map_err(no_chain)? {
            // Anyone may send a deposit, and it can go only into its own channel. A plain
            // transfer that is already mined could have been for anything.
            let holdings = self.chain.holdings(channel).await.map_err(no_chain)?;
            let is_there = scheme == Scheme::BatchSettlement && holdings.locked() > Usdc::ZERO;
            return if is_there { Ok(height) } else { Err(Rejection::spent(scheme)) };
        }
        Err(match self.chain.balance(channel.payer()).await {
            Ok(free) if free < transfer.amount => {
                let message = format!("the wallet has {free} USDC, not {}", transfer.amount);
                Rejection::new(scheme, "insufficient_balance", message)
            }
            _ => Rejection::new(scheme, "deposit_simulation_failed", error),
        })
    }

    /// Has a deposit or an `exact` payment mined.
    pub async fn relay(&self, channel: &Channel, transfer: &Transfer) -> Result<Mined, ChainError> {
        let (to, data) = transfer_call(channel, transfer);
        self.send(to, U256::ZERO, data.into()).await
    }

    /// Claims, refunds and pays the provider out, in one transaction.
    ///
    /// The token can refuse a transfer, to a blacklisted address or while it is paused. That
    /// transfer is then left out, so that the claim still stands.
    pub async fn close(
        &self,
        payee: &Payee,
        channel: &Channel,
        close: Close,
        refund_nonce: U256,
    ) -> Result<Mined, ChainError> {
        let claim = close.claim.map(|total| payee.claim_call(channel, total));
        let refund = close.refund.map(|amount| payee.refund_call(channel, amount, refund_nonce));
        let pay_out = Some(pay_out_call(channel));
        let mut sent = Err(ChainError::Reverts("there is nothing to send".to_owned()));
        for (refund, pay_out) in
            [(&refund, &pay_out), (&refund, &None), (&None, &pay_out), (&None, &None)]
        {
            if matches!(sent, Err(ChainError::Reverts(_))) && (claim.is_some() || refund.is_some())
            {
                sent =
                    self.multicall([&claim, refund, pay_out].into_iter().flatten().cloned()).await;
            }
        }
        sent
    }

    /// Raises each channel's claim to its total, and pays the provider out, in few transactions.
    /// Returns each batch with its fate. One that reverts is split, so a bad channel fails alone.
    pub async fn claim<'a>(
        &self,
        payee: &Payee,
        claims: &'a [(Channel, Usdc)],
    ) -> Vec<(&'a [(Channel, Usdc)], Result<Mined, ChainError>)> {
        let (mut batches, mut done) =
            (Vec::from_iter(claims.chunks(MAX_CLAIMS_IN_BATCH)), Vec::new());
        while let Some(batch) = batches.pop() {
            let calls = batch.iter().map(|(channel, total)| payee.claim_call(channel, *total));
            let calls: Vec<_> = calls.collect();
            let pay_out = batch.last().map(|(channel, _)| pay_out_call(channel));
            let mut sent = self.multicall(calls.iter().cloned().chain(pay_out)).await;
            if let Err(ChainError::Reverts(_)) = sent {
                sent = self.multicall(calls).await;
            }
            match sent {
                Err(ChainError::Reverts(_)) if batch.len() > 1 => {
                    batches.extend(batch.chunks(batch.len().div_ceil(2)));
                }
                sent => done.push((batch, sent)),
            }
        }
        done
    }

    /// Takes a payer's next step out of the escrow. Waiting sends nothing.
    pub async fn withdraw(&self, channel: &Channel, step: Withdrawal) -> Result<(), ChainError> {
        let config = (&channel.config).into();
        let data = match step {
            Withdrawal::Begin(amount) => {
                Escrow::initiateWithdrawCall { config, amount: amount.into() }.abi_encode()
            }
            Withdrawal::Finish => Escrow::finalizeWithdrawCall { config }.abi_encode(),
            Withdrawal::WaitUntil(_) => return Ok(()),
        };
        self.send(ESCROW, U256::ZERO, data.into()).await.map(drop)
    }

    /// Sends this key's own USDC.
    pub async fn send_usdc(&self, to: Address, amount: Usdc) -> Result<Mined, ChainError> {
        let call = Token::transferCall { to, value: U256::from(amount.micros()) };
        self.send(self.chain.spec.token, U256::ZERO, call.abi_encode().into()).await
    }

    async fn multicall(
        &self,
        calls: impl IntoIterator<Item = Vec<u8>>,
    ) -> Result<Mined, ChainError> {
        let calls = calls.into_iter().map(Into::into).collect();
        self.send(ESCROW, U256::ZERO, Escrow::multicallCall { calls }.abi_encode().into()).await
    }
}

/// It pays all that the receiver has claimed, on any channel.
fn pay_out_call(channel: &Channel) -> Vec<u8> {
    Escrow::settleCall::new((channel.config.receiver, channel.config.token)).abi_encode()
}

fn transfer_call(channel: &Channel, transfer: &Transfer) -> (Address, Vec<u8>) {
    let Transfer { amount, salt, ref signature, .. } = *transfer;
    let [value, after, before] =
        [amount.micros(), transfer.valid_after, transfer.valid_before].map(U256::from);
    let (config, signature) = (&channel.config, signature.clone());
    match channel.scheme {
        Scheme::BatchSettlement => {
            let data = (after, before, salt, signature).abi_encode_params().into();
            let deposit = (config.into(), amount.into(), COLLECTOR, data);
            (ESCROW, Escrow::depositCall::new(deposit).abi_encode())
        }
        Scheme::Exact => {
            let payment = (config.payer, config.receiver, value, after, before, salt, signature);
            (config.token, Token::transferWithAuthorizationCall::new(payment).abi_encode())
        }
    }
}
