//! A model of the escrow, on a chain that is slow, sometimes away, and undoes its last seconds. Its
//! receipts come before their blocks are sealed, and some of its replicas lag.

use std::collections::BTreeMap;

use alloy::primitives::U256;
use futures::channel::oneshot;
use gpumart_payments::{
    ChainError, Channel, Close, Mined, OnChainState, Transfer, Withdrawal, sample::WITHDRAW_DELAY_S,
};
use gpumart_protocol::{B256, Usdc};

use crate::world::{Bug, EPOCH, Sim};

/// As long as the real sender waits.
const TIMEOUT_MS: u64 = 120_000;
/// The deepest reorganisation.
const REORG_MS: u64 = 6000;
const BLOCK_MS: u64 = 2000;
/// As long as the real client waits for a block.
const SEAL_TIMEOUT_MS: u64 = 7500;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Account {
    pub(crate) balance: u64,
    pub(crate) claimed: u64,
    /// Each mined deposit, by its salt.
    pub(crate) deposits: BTreeMap<B256, u64>,
    refund_nonce: u64,
    withdrawal: Option<(u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Chain {
    /// Each channel's account after each block that changed it.
    accounts: BTreeMap<B256, BTreeMap<u64, Account>>,
    /// While no block is sealed: the last that was, and until when.
    stall: (u64, u64),
    /// Each channel's deposits that were ever mined, undone or not.
    pub(crate) ever_mined: BTreeMap<B256, BTreeMap<B256, u64>>,
    /// How many reorganisations each channel has had.
    pub(crate) reorgs: BTreeMap<B256, u64>,
}

#[derive(Debug, Clone)]
pub(crate) enum Call {
    Deposit(Transfer),
    /// With the voucher's amount, and the refund's nonce.
    Close(Close, Usdc, U256),
    Withdraw(Withdrawal),
}

impl Account {
    /// The account after a call, or `None` if that reverts.
    pub(crate) fn after(mut self, call: &Call, time: u64) -> Option<Self> {
        match *call {
            Call::Deposit(ref deposit) => {
                let is_new = self.deposits.insert(deposit.salt, deposit.amount.micros()).is_none();
                self.balance += deposit.amount.micros();
                (is_new && time < deposit.valid_before).then_some(())?;
            }
            Call::Close(Close { claim, refund }, voucher, nonce) => {
                self.claimed = self.claimed.max(claim.map_or(0, Usdc::micros));
                (claim.is_none_or(|total| total <= voucher) && self.claimed <= self.balance)
                    .then_some(())?;
                if let Some(refund) = refund {
                    (nonce == U256::from(self.refund_nonce)).then_some(())?;
                    let paid = refund.micros().min(self.balance - self.claimed);
                    (self.balance, self.refund_nonce) =
                        (self.balance - paid, self.refund_nonce + 1);
                    self.withdrawal = self
                        .withdrawal
                        .filter(|(asked, _)| *asked > paid)
                        .map(|(asked, at)| (asked - paid, at));
                }
            }
            Call::Withdraw(Withdrawal::Begin(amount)) => {
                let is_sound =
                    self.withdrawal.is_none() && amount.micros() <= self.balance - self.claimed;
                self.withdrawal = Some(is_sound.then_some((amount.micros(), time))?);
            }
            Call::Withdraw(_) => {
                let (asked, at) = self.withdrawal.take()?;
                (time >= at + u64::from(WITHDRAW_DELAY_S)).then_some(())?;
                self.balance -= asked.min(self.balance - self.claimed);
            }
        }
        Some(self)
    }
}

impl Sim {
    pub(crate) fn chain_now(&self) -> u64 {
        EPOCH + self.now_ms() / 1000
    }

    /// With all that has a receipt.
    pub(crate) fn account(&self, channel: B256) -> Account {
        self.account_at(channel, u64::MAX)
    }

    pub(crate) fn account_at(&self, channel: B256, block: u64) -> Account {
        let state = self.state();
        let last = state.chain.accounts.get(&channel).and_then(|all| all.range(..=block).last());
        last.map(|(_, account)| account.clone()).unwrap_or_default()
    }

    /// Changes an account in the block that is being made, and gives that block.
    fn set_account(&self, channel: B256, account: Account) -> u64 {
        let block = self.now_ms() / BLOCK_MS + 1;
        self.state().chain.accounts.entry(channel).or_default().insert(block, account);
        block
    }

    /// The block that a read is answered from, once that is not below `floor`.
    async fn head(&self, floor: u64) -> Result<u64, ChainError> {
        let deadline_ms = self.now_ms() + SEAL_TIMEOUT_MS;
        loop {
            self.rpc().await?;
            let (last, until_ms) = self.state().chain.stall;
            let sealed = if self.now_ms() < until_ms { last } else { self.now_ms() / BLOCK_MS };
            let head = sealed.saturating_sub(self.mishap(5).into());
            if head >= floor || self.has(Bug::StaleReadIsBelieved) {
                return Ok(head);
            }
            self.note("read from behind");
            if self.now_ms() >= deadline_ms {
                self.note("not sealed in time");
                return Err(ChainError::Behind(floor));
            }
            self.sleep_ms(700).await;
        }
    }

    /// One request to an RPC server.
    pub(crate) async fn rpc(&self) -> Result<(), ChainError> {
        self.sleep_ms(self.between(1, 100)).await;
        if self.mishap(1) {
            return Err(ChainError::Unreachable { server: "rpc".into(), why: "it is down".into() });
        }
        Ok(())
    }

    pub(crate) async fn holdings(&self, channel: &Channel) -> Result<OnChainState, ChainError> {
        let block = self.head(channel.floor()).await?;
        let (account, time) =
            (self.account_at(channel.id(), block), EPOCH + block * BLOCK_MS / 1000);
        let is_used = |transfer: &&Transfer| account.deposits.contains_key(&transfer.salt);
        let (used, unused): (Vec<_>, Vec<_>) = channel.transfers().iter().partition(is_used);
        Ok(OnChainState {
            balance: Usdc::from_micros(account.balance),
            claimed: Usdc::from_micros(account.claimed),
            refund_nonce: U256::from(account.refund_nonce),
            used: used.iter().map(|transfer| transfer.amount).sum(),
            pending: unused
                .into_iter()
                .filter(|transfer| time < transfer.valid_before)
                .cloned()
                .collect(),
            withdrawal_begun_at: account.withdrawal.map(|(_, at)| at),
            proved: Vec::new(),
            block,
            time,
        })
    }

    fn would_succeed(&self, channel: B256, call: &Call) -> bool {
        self.account(channel).after(call, self.chain_now()).is_some()
    }

    /// Sends a transaction. It is mined whatever becomes of its sender.
    pub(crate) async fn send(&self, channel: B256, call: Call) -> Result<Mined, ChainError> {
        let reverts = || ChainError::Reverts(String::new());
        self.rpc().await?;
        self.would_succeed(channel, &call).then_some(()).ok_or_else(reverts)?;
        let slowest_ms = if self.mishap(1) {
            150_000
        } else if self.mishap(2) {
            30_000
        } else {
            2000
        };
        let (sim, delay_ms, (report, mined)) =
            (self.clone(), self.between(0, slowest_ms), oneshot::channel());
        self.spawn(async move {
            sim.sleep_ms(delay_ms).await;
            let before = sim.account(channel);
            let block = sim.mine(channel, &call);
            let (succeeded, _) = (block.is_some(), report.send(block));
            let now_ms = sim.now_ms();
            if sim.mishap(1) && sim.state().chain.stall.1 < now_ms {
                let stall = (now_ms / BLOCK_MS, now_ms + sim.between(0, 20_000));
                sim.state().chain.stall = stall;
            }
            if succeeded && delay_ms > TIMEOUT_MS {
                sim.note("mined after a time-out");
            }
            if succeeded && sim.mishap(2) {
                sim.reorganise(channel, before, &call).await;
            }
        });
        if delay_ms > TIMEOUT_MS {
            self.sleep_ms(TIMEOUT_MS).await;
            return Err(ChainError::NotMined(B256::ZERO));
        }
        let receipt = |block| Mined { block, ..Mined::default() };
        let block = mined.await.ok().flatten();
        block.map(receipt).ok_or_else(|| ChainError::Failed(receipt(self.now_ms() / BLOCK_MS + 1)))
    }

    fn mine(&self, channel: B256, call: &Call) -> Option<u64> {
        let after = self.account(channel).after(call, self.chain_now())?;
        self.tell(|| format!("mined for {}: {call:?}", channel[0]));
        self.state().chain.ever_mined.entry(channel).or_default().extend(after.deposits.clone());
        Some(self.set_account(channel, after))
    }

    /// Undoes a transaction and those that followed it on its channel. It may be mined again.
    async fn reorganise(&self, channel: B256, before: Account, call: &Call) {
        let count = || self.state().chain.reorgs.get(&channel).copied().unwrap_or(0);
        let earlier = count();
        self.sleep_ms(self.between(1, REORG_MS)).await;
        if count() != earlier {
            return;
        }
        self.note(if matches!(call, Call::Deposit(_)) { "deposit undone" } else { "close undone" });
        self.set_account(channel, before);
        self.state().chain.reorgs.insert(channel, earlier + 1);
        if self.one_in(3) {
            self.sleep_ms(self.between(1, REORG_MS)).await;
            self.mine(channel, call);
        }
    }
}
