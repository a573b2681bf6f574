//! Tabs: a seller, proxies, stock clients and a buyer that stops paying.
//!
//! The seller's tabs and the proxies' payers are the product's own code. Some sellers inflate their
//! bills, and claim all that was signed. Tokenizers are left out: each side knows the true count.

mod proxy;
mod rules;
mod seller;
mod stock;

use std::{collections::BTreeMap, sync::Arc};

use gpumart_payments::{Channel, LedgerEntry, sample};
use gpumart_protocol::{B256, LeaseId, TokenPrices, Usage, Usdc};
use gpumart_tokens::{
    buy::TabEntry,
    sell::{SoldTab, Tabs},
};

use crate::{
    host::Daemon,
    world::{Process, Sim, Tally},
};

/// What really happened on a tab.
#[derive(Debug, Clone, Default)]
struct Truth {
    channel: B256,
    /// The proxy whose tab it is, if it is one's.
    proxy: Option<usize>,
    /// What the seller has sent.
    sent: Usage,
    /// Whether the seller went down before its charge was on disk.
    was_interrupted: bool,
    was_withdrawn: bool,
}

#[derive(Clone, Copy, Default)]
struct Spender {
    budget: Usdc,
    /// The ceilings of its calls that are in flight or were cut off, and the most that they came to.
    in_flight: Usdc,
    most_in_flight: Usdc,
}

#[derive(Default)]
pub(crate) struct TabWorld {
    prices: TokenPrices,
    min_charge: Usdc,
    idle_s: u64,
    cheats: bool,
    /// The seller, while it is up, and since when.
    daemon: Option<(Arc<Tabs<Daemon>>, Process, u64)>,
    has_vanished: bool,
    sold: BTreeMap<LeaseId, LedgerEntry<SoldTab>>,
    bought: BTreeMap<LeaseId, TabEntry>,
    proxies: Vec<Spender>,
    truths: BTreeMap<LeaseId, Truth>,
}

impl Sim {
    fn tabs<T>(&self, work: impl FnOnce(&mut TabWorld) -> T) -> T {
        work(&mut self.state().tabs)
    }

    fn truth<T>(&self, tab: LeaseId, work: impl FnOnce(&mut Truth) -> T) -> T {
        self.tabs(|it| work(it.truths.get_mut(&tab).unwrap()))
    }

    fn charge(&self, usage: Usage) -> Usdc {
        self.tabs(|it| it.prices.charge(usage))
    }

    fn random_name(&self) -> B256 {
        B256::left_padding_from(&self.between(1, u64::MAX).to_be_bytes())
    }

    fn new_channel(&self, nonce: B256, proxy: Option<usize>) -> Channel {
        self.tabs(|it| {
            let channel = sample::quoted_channel(u8::try_from(it.truths.len() + 1).unwrap(), nonce);
            it.truths.insert(
                channel.lease(),
                Truth { channel: channel.id(), proxy, ..Truth::default() },
            );
            channel
        })
    }

    fn random_ceiling(&self) -> Usage {
        Usage { input: self.between(1, 300), cached: 0, output: self.between(10, 400) }
    }

    /// Mostly none or little, and now and then enough for a tab to go idle.
    async fn think(&self) {
        self.sleep_ms(self.between(0, if self.one_in(12) { 40_000 } else { 300 })).await;
    }
}

pub(crate) fn simulate(sim: Sim) -> Result<Tally, String> {
    let scale = [30_000, 1_700_003, 900_000_000][sim.between(0, 2) as usize];
    let [cached_input_price, input_price, output_price] =
        [scale / 4, scale, scale * 3].map(Usdc::from_micros);
    let world = TabWorld {
        prices: TokenPrices { input_price, cached_input_price, output_price },
        min_charge: Usdc::from_micros(if sim.one_in(3) { 10_000 } else { 0 }),
        idle_s: sim.between(3, 20),
        cheats: sim.one_in(5),
        ..TabWorld::default()
    };
    sim.state().tabs = world;
    sim.spawn(seller::live(sim.clone()));
    for _ in 0..sim.between(1, 2) {
        sim.spawn(proxy::live(sim.clone()));
    }
    if sim.one_in(2) {
        sim.spawn(stock::live(sim.clone(), !sim.one_in(3)));
    }
    sim.run(crate::END_MS, async {});
    rules::at_the_end(&sim);
    sim.verdict()
}
