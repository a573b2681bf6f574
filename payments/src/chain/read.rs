//! Reads contracts through Multicall3, so that each response includes its chain id and block.

use std::{time::Duration, vec};

use alloy::{
    primitives::{Address, Bytes},
    rpc::types::TransactionRequest,
    sol_types::SolCall,
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Chain;
use crate::{
    ChainError,
    abi::{MULTICALL, Multicall},
};

/// How long to wait for a receipt's block to be sealed.
const SEAL_TIMEOUT: Duration = Duration::from_millis(7500);
const SEAL_POLL: Duration = Duration::from_millis(700);
/// Short, because a retry will probably reach a different replica.
const LAG_POLL: Duration = Duration::from_millis(100);
/// If a server is still behind after this long, switch to the next one.
const MAX_LAG: Duration = Duration::from_secs(3);

/// The newest block that any read has returned.
#[derive(Debug, Clone, Copy)]
pub(super) struct Head {
    pub(super) block: u64,
    pub(super) time: u64,
    pub(super) seen: Instant,
}

/// The results of calls that ran at one block. They must be consumed in call order.
pub(super) struct CallResults {
    pub(super) block: u64,
    pub(super) time: u64,
    results: vec::IntoIter<(Address, Multicall::Result)>,
}

pub(super) fn call(target: Address, call: &impl SolCall) -> Multicall::Call {
    Multicall::Call { target, data: call.abi_encode().into() }
}

impl CallResults {
    /// Takes the next call's target and its undecoded return or revert data.
    pub(super) fn next_raw(&mut self) -> Result<(Address, Multicall::Result), ChainError> {
        let missing = || ChainError::Unexpected("Multicall3 left out results".to_owned());
        self.results.next().ok_or_else(missing)
    }

    pub(super) fn next<C: SolCall>(&mut self) -> Result<C::Return, ChainError> {
        let (target, result) = self.next_raw()?;
        decode::<C>(target, &result.data)
    }
}

fn decode<C: SolCall>(target: Address, result: &[u8]) -> Result<C::Return, ChainError> {
    C::abi_decode_returns(result).map_err(|error| {
        ChainError::Unexpected(match result {
            [] => format!("it has no contract at {target}"),
            _ => format!("{} gave {error}", C::SIGNATURE),
        })
    })
}

impl Chain {
    /// Runs `calls` at the latest sealed block, and retries while that block is below `floor`.
    /// `trial` sets the sender and the gas limit, for simulating a transaction.
    pub(super) async fn read(
        &self,
        floor: u64,
        calls: Vec<Multicall::Call>,
        trial: Option<(Address, u64)>,
    ) -> Result<CallResults, ChainError> {
        let mut all = vec![
            call(MULTICALL, &Multicall::getChainIdCall {}),
            call(MULTICALL, &Multicall::getCurrentBlockTimestampCall {}),
        ];
        all.extend(calls);
        let targets = Vec::from_iter(all.iter().map(|call| call.target));
        let data = Multicall::tryBlockAndAggregateCall::new((false, all)).abi_encode();
        let (from, gas) = trial.unzip();
        let request = TransactionRequest { from, gas, ..super::request(MULTICALL, data.into()) };

        let mut behind_since = None;
        loop {
            let answer: Bytes = self.rpc().ask("eth_call", json!([request, "latest"])).await?;
            let answer = decode::<Multicall::tryBlockAndAggregateCall>(MULTICALL, &answer)?;
            let results = Vec::from_iter(targets.iter().copied().zip(answer.results)).into_iter();
            let block = answer.number.saturating_to();
            let mut reading = CallResults { block, time: 0, results };
            self.check_id(reading.next::<Multicall::getChainIdCall>()?.saturating_to())?;
            reading.time =
                reading.next::<Multicall::getCurrentBlockTimestampCall>()?.saturating_to();
            let highest = self.note_head(&reading);
            if reading.block >= floor {
                return Ok(reading);
            }
            let waited = behind_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= SEAL_TIMEOUT {
                return Err(ChainError::Behind(floor));
            }
            if waited >= MAX_LAG {
                self.rpc().rotate();
            }
            sleep(if highest >= floor && waited < SEAL_POLL { LAG_POLL } else { SEAL_POLL }).await;
        }
    }

    pub(super) fn head(&self) -> Option<Head> {
        *self.0.head.lock()
    }

    /// Records a read's block, and returns the highest block seen so far.
    fn note_head(&self, &CallResults { block, time, .. }: &CallResults) -> u64 {
        let mut head = self.0.head.lock();
        let higher = head.filter(|old| old.block > block);
        head.insert(higher.unwrap_or(Head { block, time, seen: Instant::now() })).block
    }
}
