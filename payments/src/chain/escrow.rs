//! The provider's two transactions on a channel: the deposit, and the close.

use alloy::{
    primitives::{B256, Bytes, U256},
    sol_types::{SolCall, SolValue},
};
use gpumart_protocol::Usdc;

use super::{
    ChainError, Holdings, Sender,
    abi::{COLLECTOR, ESCROW, Escrow},
};
use crate::{Authentic, Channel, Payee, Rejection, payee::Closing, x402::Deposit};

/// A payer is not told where the provider's RPC server is.
impl From<ChainError> for Rejection {
    fn from(error: ChainError) -> Self {
        tracing::warn!("a payment could not be checked: {error}");
        Self::new("rpc_read_failed", "the provider cannot read the chain")
    }
}

impl Sender {
    /// Checks, without spending gas, that a payment's deposit would be mined.
    pub async fn rehearse(&self, payment: &Authentic) -> Result<(), Rejection> {
        let Some(deposit) = &payment.deposit else { return Ok(()) };
        let data = deposit_call(&payment.channel, deposit);
        let error = match self.estimate(ESCROW, U256::ZERO, data).await {
            Ok(_) => return Ok(()),
            Err(error @ ChainError::Reverts(_)) => error,
            Err(error) => return Err(error.into()),
        };
        // Anyone may send a deposit, and one that is already mined reverts too.
        let holdings = self.chain.holdings(&payment.channel).await;
        if holdings.is_ok_and(|holdings| holdings.locked() >= payment.signed()) {
            return Ok(());
        }
        Err(match self.chain.balance(payment.channel.payer()).await {
            Ok(free) if free < deposit.amount => {
                let message = format!("the wallet has {free} USDC, not {}", deposit.amount);
                Rejection::new("insufficient_balance", message)
            }
            _ => Rejection::new("deposit_simulation_failed", error),
        })
    }

    /// Has a payment's deposit mined, and credits `channel` with what the escrow then holds.
    /// Returns the transaction, unless someone else sent the deposit first.
    pub async fn fund(
        &self,
        payment: &Authentic,
        channel: &mut Channel,
    ) -> Result<Option<B256>, Rejection> {
        let Some(deposit) = &payment.deposit else { return Ok(None) };
        let sent = self.send(ESCROW, U256::ZERO, deposit_call(channel, deposit)).await;
        // The escrow's balance decides, and not the fate of our own transaction.
        let before = channel.deposited;
        let holdings = self.chain.holdings(channel).await?;
        channel.observe(&holdings);
        match sent {
            _ if holdings.withdrawing => Err(Rejection::new("channel_busy", "it is being emptied")),
            _ if holdings.claimed > Usdc::ZERO => Err(Rejection::spent()),
            Err(error) if channel.deposited == before => {
                tracing::warn!(lease = %channel.lease(), "a deposit failed: {error}");
                Err(Rejection::new("deposit_transaction_failed", "the deposit was not mined"))
            }
            sent => Ok(sent.ok()),
        }
    }

    /// Claims `charge`, refunds the rest and pays the provider out, in one transaction. Returns
    /// it, unless `holdings` show that nothing is left to do.
    ///
    /// The token can refuse a transfer, to a blacklisted address or while it is paused. That
    /// transfer is then left out, so that the claim still stands.
    pub async fn close(
        &self,
        payee: &Payee,
        channel: &Channel,
        charge: Usdc,
        holdings: &Holdings,
    ) -> Result<Option<B256>, ChainError> {
        let Closing { claim, refund, pay_out } = &payee.closing(channel, charge, holdings);
        let attempts = [(refund, pay_out), (refund, &None), (&None, pay_out), (&None, &None)]
            .into_iter()
            .filter(|(refund, _)| claim.is_some() || refund.is_some())
            .map(|(refund, pay_out)| [claim, refund, pay_out].into_iter().flatten());
        for calls in attempts {
            let calls = calls.map(|call| call.clone().into()).collect();
            let data = Escrow::multicallCall { calls }.abi_encode();
            match self.send(ESCROW, U256::ZERO, data.into()).await {
                Err(ChainError::Reverts(why)) => {
                    tracing::debug!(lease = %channel.lease(), "closing in part: {why}");
                }
                sent => return sent.map(Some),
            }
        }
        Ok(None)
    }
}

fn deposit_call(channel: &Channel, deposit: &Deposit) -> Bytes {
    let authorization = &deposit.authorization.erc3009;
    let [after, before] = [authorization.valid_after, authorization.valid_before].map(U256::from);
    let data = (after, before, authorization.salt, authorization.signature.clone());
    Escrow::depositCall {
        config: (&channel.config).into(),
        amount: deposit.amount.into(),
        collector: COLLECTOR,
        data: data.abi_encode_params().into(),
    }
    .abi_encode()
    .into()
}
