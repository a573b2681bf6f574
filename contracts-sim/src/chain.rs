//! Mines pooled transactions into blocks, and keeps the chain's clock.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    path::Path,
};

use alloy::{
    consensus::{Header, Sealable, Sealed, Transaction, TxEnvelope, transaction::Recovered},
    eips::{Decodable2718, Encodable2718},
    primitives::{Address, B256, Log, keccak256, logs_bloom},
};
use anyhow::{Context, bail, ensure};

use crate::{
    evm::WorldState,
    journal::{BlockRecord, Journal},
};

/// Matches geth's number of recent states.
const STATES_KEPT: usize = 128;
const MAX_POOLED: usize = 4096;
/// As in geth, a replacement must pay a tenth more.
const REPLACEMENT_PERCENT: u128 = 110;

/// A mined transaction and its result.
pub(crate) struct MinedTransaction {
    pub(crate) transaction: Recovered<TxEnvelope>,
    pub(crate) success: bool,
    pub(crate) gas_used: u64,
    pub(crate) logs: Vec<Log>,
}

pub(crate) struct Block {
    pub(crate) header: Sealed<Header>,
    pub(crate) transactions: Vec<MinedTransaction>,
}

#[derive(Default)]
pub(crate) struct SimChain {
    pub(crate) world: WorldState,
    /// The state before each of the latest blocks that changed it, by that block's number.
    earlier: VecDeque<(u64, WorldState)>,
    /// The oldest block whose state is known.
    oldest_state: u64,
    /// Never empty: block 0 is the genesis.
    pub(crate) blocks: Vec<Block>,
    /// Each mined transaction's block number and index.
    locations: HashMap<B256, (usize, usize)>,
    pool: BTreeMap<(Address, u64), Recovered<TxEnvelope>>,
    mine_at_once: bool,
    ahead_s: u64,
    next_timestamp: Option<u64>,
    /// `None` after a failed write, when the state in memory is ahead of the disk.
    journal: Option<Journal>,
}

impl SimChain {
    pub(crate) fn open(folder: &Path, mine_at_once: bool) -> anyhow::Result<Self> {
        let context = || format!("cannot open the chain in {}", folder.display());
        let (journal, genesis, records) = Journal::open(folder).with_context(context)?;
        let (world, header) = WorldState::from_genesis(&genesis).with_context(context)?;
        let blocks = vec![Block { header: header.seal_slow(), transactions: Vec::new() }];
        let journal = Some(journal);
        let mut chain = Self { world, blocks, mine_at_once, journal, ..Self::default() };
        for record in records {
            chain.replay(record).with_context(context)?;
        }
        chain.oldest_state = chain.latest().header.number;
        Ok(chain)
    }

    pub(crate) fn check_durable(&self) -> anyhow::Result<()> {
        ensure!(self.journal.is_some(), "a block could not be written: free the disk and restart");
        Ok(())
    }

    pub(crate) fn latest(&self) -> &Block {
        &self.blocks[self.blocks.len() - 1]
    }

    /// Returns the state after block `number`, unless it has been pruned.
    pub(crate) fn world_at(&self, number: u64) -> Option<&WorldState> {
        let next_change = self.earlier.iter().find(|(changed_at, _)| *changed_at > number);
        (number >= self.oldest_state).then(|| next_change.map_or(&self.world, |(_, world)| world))
    }

    pub(crate) fn find(&self, hash: B256) -> Option<(&Block, usize)> {
        self.locations.get(&hash).map(|&(number, index)| (&self.blocks[number], index))
    }

    pub(crate) fn pooled(&self, hash: B256) -> Option<&Recovered<TxEnvelope>> {
        self.pool.values().find(|transaction| *transaction.tx_hash() == hash)
    }

    /// The nonce that follows `sender`'s mined and waiting transactions.
    pub(crate) fn pending_nonce(&self, sender: Address) -> u64 {
        let mut nonce = self.world.account(sender).nonce;
        while self.pool.contains_key(&(sender, nonce)) {
            nonce += 1;
        }
        nonce
    }

    /// Builds the next block's header. Blocks may share a timestamp, because otherwise a busy
    /// chain's clock would run ahead of its clients' clocks.
    pub(crate) fn next_header(&self, now: u64) -> Header {
        let clock = now.saturating_add(self.ahead_s).max(self.latest().header.timestamp);
        self.header_at(self.next_timestamp.unwrap_or(clock))
    }

    fn header_at(&self, timestamp: u64) -> Header {
        let parent = &self.latest().header;
        Header {
            parent_hash: parent.hash(),
            number: parent.number + 1,
            timestamp,
            gas_limit: parent.gas_limit,
            base_fee_per_gas: parent.base_fee_per_gas,
            ..Header::default()
        }
    }

    pub(crate) fn set_next_timestamp(&mut self, timestamp: u64) -> anyhow::Result<()> {
        ensure!(timestamp >= self.latest().header.timestamp, "the clock cannot go back");
        self.next_timestamp = Some(timestamp);
        Ok(())
    }

    pub(crate) fn submit(&mut self, new: Recovered<TxEnvelope>, now: u64) -> anyhow::Result<()> {
        let key @ (sender, nonce) = (new.signer(), new.nonce());
        ensure!(nonce >= self.world.account(sender).nonce, "nonce too low");
        match self.pool.get(&key) {
            Some(old) if old.tx_hash() == new.tx_hash() => bail!("already known"),
            Some(old) => {
                let least = old.max_fee_per_gas().saturating_mul(REPLACEMENT_PERCENT) / 100;
                ensure!(new.max_fee_per_gas() >= least, "replacement transaction underpriced");
            }
            None => ensure!(self.pool.len() < MAX_POOLED, "txpool is full"),
        }
        let most_gas = new.max_fee_per_gas().saturating_mul(new.gas_limit().into());
        let cost = new.value().saturating_add(most_gas.try_into()?);
        ensure!(self.world.account(sender).balance >= cost, "insufficient funds for gas and value");
        self.world.trial(&self.next_header(now), &new)?;

        self.pool.insert(key, new);
        while self.mine_at_once && self.pending_nonce(sender) > self.world.account(sender).nonce {
            self.mine(now)?;
        }
        Ok(())
    }

    /// Mines the pooled transactions whose nonces are next, and writes the block to disk.
    pub(crate) fn mine(&mut self, now: u64) -> anyhow::Result<()> {
        let mut header = self.next_header(now);
        if let Some(timestamp) = self.next_timestamp.take() {
            self.ahead_s = timestamp.saturating_sub(now);
        }
        if !self.pool.is_empty() {
            self.earlier.push_back((header.number, self.world.clone()));
        }
        if self.earlier.len() > STATES_KEPT {
            self.oldest_state = self.earlier.pop_front().map_or(0, |(changed_at, _)| changed_at);
        }
        let mut mined = Vec::new();
        for (key, transaction) in std::mem::take(&mut self.pool) {
            let fits = transaction.gas_limit() <= header.gas_limit - header.gas_used;
            if fits && key.1 == self.world.account(key.0).nonce {
                match self.execute(&mut header, transaction) {
                    Ok(done) => mined.push(done),
                    Err(error) => tracing::warn!("dropped a transaction of {}: {error}", key.0),
                }
            } else {
                self.pool.insert(key, transaction);
            }
        }

        let stored =
            |m: &MinedTransaction| (m.transaction.signer(), m.transaction.encoded_2718().into());
        let transactions = mined.iter().map(stored).collect();
        let mut journal = self.journal.take().context("the journal has failed")?;
        let record =
            BlockRecord { timestamp: header.timestamp, ahead_s: self.ahead_s, transactions };
        journal.append(&record).context("cannot write a block")?;
        self.journal = Some(journal);
        self.seal(header, mined);
        Ok(())
    }

    fn replay(&mut self, record: BlockRecord) -> anyhow::Result<()> {
        let mut header = self.header_at(record.timestamp);
        let mut mined = Vec::new();
        for (sender, raw) in record.transactions {
            let transaction = TxEnvelope::decode_2718_exact(&raw)?;
            mined.push(self.execute(&mut header, Recovered::new_unchecked(transaction, sender))?);
        }
        self.ahead_s = record.ahead_s;
        self.seal(header, mined);
        Ok(())
    }

    fn execute(
        &mut self,
        header: &mut Header,
        transaction: Recovered<TxEnvelope>,
    ) -> anyhow::Result<MinedTransaction> {
        let trial = self.world.trial(header, &transaction)?;
        let result = self.world.commit(trial);
        let (success, gas_used) = (result.is_success(), result.tx_gas_used());
        header.gas_used += gas_used;
        let logs = if success { result.into_logs() } else { Vec::new() };
        Ok(MinedTransaction { transaction, success, gas_used, logs })
    }

    /// There is no trie, so the roots support no proofs. They only make the block's hash unique.
    fn seal(&mut self, mut header: Header, transactions: Vec<MinedTransaction>) {
        let hashes = transactions.iter().map(|mined| *mined.transaction.tx_hash());
        let number = self.blocks.len();
        self.locations.extend(hashes.clone().zip((0..).map(|index| (number, index))));
        header.transactions_root = keccak256(hashes.flatten().collect::<Vec<u8>>());
        header.logs_bloom = logs_bloom(transactions.iter().flat_map(|mined| &mined.logs));
        self.blocks.push(Block { header: header.seal_slow(), transactions });
    }
}

#[cfg(test)]
mod tests;
