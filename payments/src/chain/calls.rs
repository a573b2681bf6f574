//! Sends the transactions that move money: a provider's on its channels, and a payer's withdrawals.

use alloy::{
    primitives::{Address, Bytes, U256},
    sol_types::{SolCall, SolValue},
};
use gpumart_protocol::Usdc;

use super::Sender;
use crate::{
    ChainError, Channel, Close, Mined, OnChainState, Payee, Transfer, Withdrawal,
    abi::{COLLECTOR, ESCROW, Escrow, Token},
    channel::Payout,
    x402::Scheme,
};

/// A full batch uses about 3 million gas.
const MAX_CLAIMS_IN_BATCH: usize = 50;
/// The gas limit for a transfer that passed simulation. A deposit takes 160,000, which leaves a
/// smart wallet enough to check a passkey.
pub(super) const TRANSFER_GAS: u64 = 700_000;

impl Sender {
    /// Sends a deposit or an `exact` payment. Unless `passed_dry_run`, it is first simulated at the
    /// channel's `floor` block.
    pub async fn relay(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        passed_dry_run: bool,
    ) -> Result<Mined, ChainError> {
        let (to, data) = transfer_call(channel, transfer);
        let mut first = None;
        if passed_dry_run {
            first = Some(self.transact(to, U256::ZERO, data.clone(), TRANSFER_GAS).await);
        }
        let sent = match first {
            // Retry if unmined: its nonce may be taken, and resending an authorization is safe.
            None | Some(Err(ChainError::NotMined(_))) => {
                self.forget_nonces();
                self.send_at(Some(channel.floor).filter(|it| *it > 0), to, data).await
            }
            Some(sent) => sent.map(|(mined, _)| mined),
        };
        if let Err(ChainError::Failed(_)) = sent {
            // Do not count the failure against the payer if someone else sent the transfer first.
            let mut after = channel.clone();
            after.note_sent(&sent);
            if self.chain.holdings(&after).await.is_ok_and(|it| it.balance <= channel.deposited) {
                self.note_failure(channel.payer());
            }
        }
        sent
    }

    /// Claims, refunds and pays the provider out, in one transaction.
    ///
    /// The token can refuse a transfer, to a blacklisted address or while it is paused. The
    /// transaction is then retried without that transfer, so that the claim still succeeds.
    pub async fn close(
        &self,
        payee: &Payee,
        channel: &Channel,
        close: Close,
        seen: &OnChainState,
    ) -> Result<Mined, ChainError> {
        if channel.scheme == Scheme::Exact {
            return self.pay_out(payee, channel, close, seen.block).await;
        }
        let claim = close.claim.map(|total| payee.claim_call(channel, total));
        let refund =
            close.refund.map(|amount| payee.refund_call(channel, amount, seen.refund_nonce));
        let pay_out = Some(pay_out_call(channel));
        let mut sent = Err(ChainError::Reverts("there is nothing to send".to_owned()));
        let tries = [(&refund, &pay_out), (&refund, &None), (&None, &pay_out), (&None, &None)];
        for (refund, pay_out) in tries {
            let moves_money = claim.is_some() || refund.is_some();
            if moves_money && matches!(sent, Err(ChainError::Reverts(_))) {
                let calls = [&claim, refund, pay_out].into_iter().flatten().cloned();
                sent = self.multicall(Some(seen.block), calls).await;
            }
        }
        sent
    }

    /// Forwards an `exact` lease's charge to the provider's address, and refunds the rest.
    async fn pay_out(
        &self,
        payee: &Payee,
        channel: &Channel,
        close: Close,
        block: u64,
    ) -> Result<Mined, ChainError> {
        let mut sent = Err(ChainError::Reverts("there is nothing to send".to_owned()));
        for (payout, amount) in [(Payout::Refund, close.refund), (Payout::Forward, close.claim)] {
            if let Some(call) = amount.and_then(|it| payee.payout_call(channel, payout, it)) {
                let next = self.send_at(Some(block), channel.config.token, call.into()).await;
                sent = next.or_else(|error| sent.map_err(|_| error));
            }
        }
        sent
    }

    /// Raises each channel's claim to its total, and pays the provider out, in batches. Returns
    /// each batch with its result. A batch that reverts is split, so a bad channel fails alone.
    pub async fn claim<'a>(
        &self,
        payee: &Payee,
        claims: &'a [(Channel, Usdc)],
    ) -> Vec<(&'a [(Channel, Usdc)], Result<Mined, ChainError>)> {
        let mut batches = Vec::from_iter(claims.chunks(MAX_CLAIMS_IN_BATCH));
        let mut done = Vec::new();
        while let Some(batch) = batches.pop() {
            let calls = batch.iter().map(|(channel, total)| payee.claim_call(channel, *total));
            let calls: Vec<_> = calls.collect();
            let pay_out = batch.last().map(|(channel, _)| pay_out_call(channel));
            let mut sent = self.multicall(None, calls.iter().cloned().chain(pay_out)).await;
            if let Err(ChainError::Reverts(_)) = sent {
                sent = self.multicall(None, calls).await;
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

    /// Sends the next step of a payer's withdrawal. `WaitUntil` sends nothing.
    pub async fn withdraw(&self, channel: &Channel, step: Withdrawal) -> Result<(), ChainError> {
        let Some(data) = withdrawal_call(channel, step) else { return Ok(()) };
        self.send(ESCROW, U256::ZERO, data.into()).await.map(drop)
    }

    /// Sends this key's own USDC.
    pub async fn send_usdc(&self, to: Address, amount: Usdc) -> Result<Mined, ChainError> {
        let call = Token::transferCall { to, value: U256::from(amount.micros()) };
        self.send(self.chain.spec().token, U256::ZERO, call.abi_encode().into()).await
    }

    async fn multicall(
        &self,
        block: Option<u64>,
        calls: impl IntoIterator<Item = Vec<u8>>,
    ) -> Result<Mined, ChainError> {
        let calls = calls.into_iter().map(Into::into).collect();
        self.send_at(block, ESCROW, Escrow::multicallCall { calls }.abi_encode().into()).await
    }
}

pub(super) fn withdrawal_call(channel: &Channel, step: Withdrawal) -> Option<Vec<u8>> {
    let config = (&channel.config).into();
    match step {
        Withdrawal::Begin(amount) => {
            Some(Escrow::initiateWithdrawCall { config, amount: amount.into() }.abi_encode())
        }
        Withdrawal::Finish => Some(Escrow::finalizeWithdrawCall { config }.abi_encode()),
        Withdrawal::WaitUntil(_) => None,
    }
}

/// Encodes the call that pays out everything that the receiver has claimed, on all channels.
fn pay_out_call(channel: &Channel) -> Vec<u8> {
    Escrow::settleCall::new((channel.config.receiver, channel.config.token)).abi_encode()
}

pub(super) fn transfer_call(channel: &Channel, transfer: &Transfer) -> (Address, Bytes) {
    let Transfer { amount, salt, ref signature, .. } = *transfer;
    let [value, after, before] =
        [amount.micros(), transfer.valid_after, transfer.valid_before].map(U256::from);
    let (config, signature) = (&channel.config, signature.clone());
    match channel.scheme {
        Scheme::BatchSettlement => {
            let data = (after, before, salt, signature).abi_encode_params().into();
            let deposit = (config.into(), amount.into(), COLLECTOR, data);
            (ESCROW, Escrow::depositCall::new(deposit).abi_encode().into())
        }
        Scheme::Exact => {
            let payment = (config.payer, config.receiver, value, after, before, salt, signature);
            (config.token, Token::transferWithAuthorizationCall::new(payment).abi_encode().into())
        }
    }
}
