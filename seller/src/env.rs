//! The clock and the chain that a seller's channels use. The simulation has ones that lag and fail.

use std::{sync::LazyLock, time::Duration};

use anyhow::Context;
use gpumart_net::{
    Network, clock,
    faucet::{self, FaucetRequest},
};
use gpumart_payments::{
    ChainError, Channel, Close, Ledger, Mined, OnChainState, Payee, PaymentMethod, Rail, Rejection,
    Secret, Transfer, TransferDryRun, VerifiedPayment,
};
use gpumart_protocol::Usdc;
use tokio::time::Instant;

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Shorthand for a future that is `Send`.
pub trait SendFuture<T>: Future<Output = T> + Send {}

impl<T, F: Future<Output = T> + Send> SendFuture<T> for F {}

/// A clock, and a chain.
pub trait SellerEnv: Send + Sync + 'static {
    /// The time in Unix seconds.
    fn now(&self) -> u64;
    /// A monotonic clock.
    fn uptime(&self) -> Duration;
    /// Waits for `time` on the monotonic clock.
    fn sleep(&self, time: Duration) -> impl SendFuture<()>;
    /// Runs a task for as long as the daemon lives.
    fn spawn(&self, task: impl SendFuture<()> + 'static);

    /// How a channel is paid.
    fn method(&self, channel: &Channel) -> PaymentMethod {
        channel.scheme().into()
    }

    /// Reads a channel's state on the chain, at a block no older than the channel has seen.
    fn holdings(&self, channel: &Channel) -> impl SendFuture<Result<OnChainState, ChainError>>;
    /// Tries a payment's transfer, at no cost.
    fn dry_run_transfer(
        &self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
    ) -> impl SendFuture<Result<TransferDryRun, ChainError>>;
    /// Sends a transfer, and returns at its first receipt. After an error it may still be mined.
    fn relay(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        passed_dry_run: bool,
    ) -> impl SendFuture<Result<Mined, ChainError>>;
    /// Sends the transaction that closes a channel, and waits until it is mined.
    fn close(
        &self,
        channel: &Channel,
        close: Close,
        seen: &OnChainState,
    ) -> impl SendFuture<Result<Mined, ChainError>>;
}

/// A seller on this machine's clock and its network's chain, which makes it a [`SellerEnv`].
pub trait LiveSeller: Send + Sync + 'static {
    /// What signs its claims and refunds.
    fn payee(&self) -> &Payee;
    /// How its network pays.
    fn rail(&self) -> &Rail;
    /// Where its channels are stored.
    fn ledger(&self) -> &Ledger;

    /// Books a transaction's gas to a channel, and logs its failure.
    fn record_gas(
        &self,
        channel: &Channel,
        sent: &Result<Mined, ChainError>,
        shared_by: usize,
    ) -> impl SendFuture<()> {
        async move {
            if let Err(error) = sent {
                tracing::warn!(lease = %channel.lease(), "{error}");
            }
            let (Ok(mined) | Err(ChainError::Failed(mined))) = sent else { return };
            let booked =
                self.ledger().add_gas(channel.lease(), mined.fee_wei / shared_by as u64).await;
            if let Err(error) = booked {
                tracing::warn!(lease = %channel.lease(), "its gas is not recorded: {error}");
            }
        }
    }
}

impl<T: LiveSeller> SellerEnv for T {
    fn now(&self) -> u64 {
        clock::now()
    }

    fn uptime(&self) -> Duration {
        STARTED.elapsed()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    fn spawn(&self, task: impl SendFuture<()> + 'static) {
        tokio::spawn(task);
    }

    fn method(&self, channel: &Channel) -> PaymentMethod {
        self.rail().method(channel.scheme())
    }

    async fn holdings(&self, channel: &Channel) -> Result<OnChainState, ChainError> {
        self.rail().holdings(channel, async { Ok(channel.promised()) }).await
    }

    async fn dry_run_transfer(
        &self,
        payment: &VerifiedPayment,
        transfer: &Transfer,
    ) -> Result<TransferDryRun, ChainError> {
        let Ok(sender) = self.rail().sender() else { return Ok(TransferDryRun::default()) };
        let mut dry_run = sender.dry_run_transfer(payment, transfer).await?;
        let channel = &payment.channel;
        // A payment that is already mined counts only if no other lease has had it.
        if dry_run.transaction.is_some()
            && self.ledger().has_transfer(channel.payer(), transfer.salt).await.unwrap_or(false)
        {
            dry_run.refusal = Some(Rejection::spent(channel.scheme()));
        }
        Ok(dry_run)
    }

    async fn relay(
        &self,
        channel: &Channel,
        transfer: &Transfer,
        passed_dry_run: bool,
    ) -> Result<Mined, ChainError> {
        let sent = self.rail().sender()?.relay(channel, transfer, passed_dry_run).await;
        self.record_gas(channel, &sent, 1).await;
        sent
    }

    async fn close(
        &self,
        channel: &Channel,
        close: Close,
        seen: &OnChainState,
    ) -> Result<Mined, ChainError> {
        let sent = self.rail().sender()?.close(self.payee(), channel, close, seen).await;
        self.record_gas(channel, &sent, 1).await;
        sent
    }
}

/// Checks the chain, if the network has one, and that gas can be paid on it.
pub async fn connect(
    network: &Network,
    secret: &Secret,
    max_fee_wei: u128,
) -> anyhow::Result<Rail> {
    let rail = network.rail(secret)?.with_max_fee(max_fee_wei);
    if let Ok(sender) = rail.sender() {
        sender.chain().check().await?;
        if sender.chain().gas_balance(sender.address()).await?.is_zero() {
            let drip = FaucetRequest { to: sender.address(), amount: Usdc::ZERO };
            faucet::ask(network, drip).await.context("this provider has no ETH to pay for gas")?;
        }
    }
    Ok(rail)
}
