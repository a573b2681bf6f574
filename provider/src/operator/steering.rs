//! Puts the operator's settings into effect: prices, kept cards, drains and deadlines.

use std::{fs, mem, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use gpumart_net::{Peer, clock, node_client};
use gpumart_protocol::{Label, Usdc, printable};
use gpumart_seller::quota::Rule;
use parking_lot::Mutex;

use super::{
    monitor::Monitor,
    settings::{Change, Stored},
};
use crate::{
    allocator::Deadlines,
    lease::Leases,
    prices::{
        Prices, Rates,
        auto::{AutoPrice, STEP_S, Signals, units},
    },
    system_env::SystemEnv,
};

/// A marker file, so that a host that is being drained does not sell again after a crash.
const DRAINING: &str = "draining";
/// How often a model that has no automatic price yet is given one.
const FIRST_PRICE_EVERY_S: u64 = 10;

pub(crate) struct Steering {
    leases: Arc<Leases<SystemEnv>>,
    folder: PathBuf,
    is_private: bool,
    /// The settings, and the price file as it was last read.
    state: Mutex<(Stored, Prices)>,
}

/// Rounds to a tenth of a cent, so that a host is not announced again for less.
fn rounded(price: f64) -> Usdc {
    Usdc::from_micros((price * 1e3).round() as u64 * 1000)
}

impl Steering {
    pub(crate) fn start(
        leases: Arc<Leases<SystemEnv>>,
        folder: PathBuf,
        is_private: bool,
        (stored, file): (Stored, Prices),
    ) -> anyhow::Result<Arc<Self>> {
        let state = Mutex::new((Stored::default(), Prices::from(Rates::default())));
        let steering = Arc::new(Self { leases, folder, is_private, state });
        steering.update(|it, prices| {
            (*it, *prices) = (stored, file);
            Ok(())
        })?;
        if let Some(why) = steering.leases.allocator.borrow().selling.closed {
            tracing::warn!("this host does not sell, as {why}: see `gpumart provide resume`");
        }
        Ok(steering)
    }

    pub(crate) fn stored(&self) -> Stored {
        self.state.lock().0.clone()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.folder.join(DRAINING).exists()
    }

    /// Makes all of a change, or none of it.
    fn update(
        &self,
        change: impl FnOnce(&mut Stored, &mut Prices) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut state = self.state.lock();
        let (mut stored, mut prices) = state.clone();
        change(&mut stored, &mut prices)?;
        Rule::check_network(&prices.quotas, self.is_private)?;
        let floor = stored.current.floor().unwrap_or_default();
        let auto = stored.auto.iter().map(|(gpu, it)| (gpu.clone(), rounded(it.price).max(floor)));
        (prices.flags, prices.auto) = (stored.current.rates(), auto.collect());
        let mut remarks =
            self.leases.allocator.borrow().pools.check(&prices, &stored.current.kept)?;
        let flags = [prices.flags, Rates { price: None, ..prices.flags }];
        let is_heard = || self.leases.allocator.borrow().pools.depends_on_flags(&prices, flags);
        if stored.current.floor().is_some() && !is_heard() {
            remarks.insert("the file of --config overrules --price auto, and its --floor".into());
        }
        if stored != state.0 {
            stored.save(&self.folder).context("cannot save the settings")?;
        }
        if stored.auto == state.0.auto || stored.current != state.0.current {
            remarks.iter().for_each(|remark| tracing::warn!("in the prices: {remark}"));
        }

        let Stored { current, recalls, drain_deadline, .. } = stored.clone();
        let drain = drain_deadline.filter(|_| self.is_draining());
        self.leases.allocator.send_modify(|allocator| {
            allocator.pools.reprice(&prices);
            allocator.pools.kept = current.kept;
            allocator.deadlines = Deadlines { until: current.until, drain, recalls };
        });
        self.update_selling();
        let rules = prices.quotas.clone();
        if mem::replace(&mut self.leases.accounts.quotas.lock().rules, rules) != prices.quotas {
            prices.quotas.iter().for_each(|rule| tracing::info!("the quota of {rule}"));
            if prices.quotas.is_empty() {
                tracing::warn!("all quotas have been removed");
            }
        }
        *state = (stored, prices);
        Ok(())
    }

    /// Stops selling if the host is being drained or its time to leave has come, or else sells.
    pub(crate) fn update_selling(&self) {
        let until = self.leases.allocator.borrow().deadlines.until;
        let closed = match until {
            Some(until) if clock::now() >= until => Some("it has left the market"),
            _ => self.is_draining().then_some("it is being drained"),
        };
        self.leases.allocator.send_if_modified(|allocator| {
            mem::replace(&mut allocator.selling.closed, closed) != closed
        });
    }

    pub(crate) fn use_file(&self, file: &Prices) -> anyhow::Result<()> {
        self.update(|_, prices| {
            *prices = file.clone();
            Ok(())
        })
    }

    pub(crate) fn drain(&self, deadline: Option<u64>) -> anyhow::Result<()> {
        // A second `drain`, as to wait for the first, keeps the deadline.
        let keeps = self.is_draining();
        fs::write(self.folder.join(DRAINING), "")?;
        self.update(|it, _| {
            it.drain_deadline = deadline.or(it.drain_deadline.filter(|_| keeps));
            Ok(())
        })
    }

    /// Ends a drain, and forgets a time to leave that has passed.
    pub(crate) fn resume(&self) -> anyhow::Result<()> {
        if self.is_draining() {
            fs::remove_file(self.folder.join(DRAINING))?;
        }
        self.update(|it, _| {
            it.current.until.take_if(|until| *until <= clock::now());
            it.drain_deadline = None;
            Ok(())
        })
    }

    pub(crate) async fn set(&self, changes: Vec<Change>, peer: &Peer) -> anyhow::Result<()> {
        let uuid_of = |name: &str| {
            let why = "Kubernetes chooses a pod's cards: cordon the node instead";
            ensure!(!self.leases.env.config.is_remote(), why);
            let card = self.leases.allocator.borrow().pools.card_named(name);
            card.with_context(|| format!("no card has the index or UUID `{}`", printable(name)))
        };
        // Ask first, so that a price that becomes automatic is never at its floor for a moment.
        let is_auto =
            |it: &Change| matches!(it, Change::Reset | Change::Price(_) | Change::Floor(_));
        let may_start = changes.iter().any(is_auto);
        let index = if may_start { node_client::prices(peer).await.ok() } else { None };
        self.update(|stored, file| {
            let (old, was_auto) = (stored.current.rates(), stored.auto.clone());
            let sets_prices = !changes.iter().any(|it| matches!(it, Change::Reset));
            changes.into_iter().try_for_each(|it| stored.change(it, uuid_of))?;
            let new = stored.current.rates();
            let each = [
                Rates { price: new.price, ..old },
                Rates { spot: new.spot, ..old },
                Rates { reserved: new.reserved, ..old },
            ];
            let is_heard = each.into_iter().filter(|it| *it != old).all(|changed| {
                self.leases.allocator.borrow().pools.depends_on_flags(file, [old, changed])
            });
            let why = "the file of --config prices every card, and overrules this: edit that";
            ensure!(is_heard || !sets_prices, why);
            if let Some(mut market) = index {
                let restarted = market.iter_mut().filter(|it| was_auto.contains_key(&it.gpu));
                restarted.for_each(|it| it.index = index_among_others(it));
                self.start_prices(stored, &market);
            }
            Ok(())
        })
    }

    fn start_prices(&self, stored: &mut Stored, market: &[node_client::MarketPrice]) {
        let Some(floor) = stored.current.floor() else { return };
        for gpu in self.leases.allocator.borrow().pools.models() {
            let index = index_of(market, &gpu);
            stored.auto.entry(gpu).or_insert_with(|| AutoPrice::new(units(floor), index));
        }
    }

    /// Gives each model its first automatic price, and with `steps`, moves the others.
    pub(crate) async fn follow_market(&self, peer: &Peer, steps: bool) {
        let Stored { current, auto, .. } = self.stored();
        let models = self.leases.allocator.borrow().pools.models();
        if current.floor().is_none() || (!steps && models.iter().all(|it| auto.contains_key(it))) {
            return;
        }
        let Ok(market) = node_client::prices(peer).await else { return };
        let open = self.leases.unsettled();
        let moved = self.update(|stored, _| {
            let floor = units(stored.current.floor().unwrap_or_default());
            for (gpu, price) in stored.auto.iter_mut().filter(|_| steps) {
                let allocator = self.leases.allocator.borrow();
                let Some(used) = allocator.firm_use(gpu) else { continue };
                let sold = open.iter().map(|it| &it.terms).filter(|it| it.gpu == *gpu);
                let sold = sold.filter_map(|it| allocator.firm_card_price(it)).max();
                let index = index_of(&market, gpu);
                price.step(floor, Signals { index, used, sold_at: sold.map(units) });
            }
            self.start_prices(stored, &market);
            Ok(())
        });
        if let Err(error) = moved {
            tracing::warn!("the automatic price stays: {error:#}");
        }
    }

    /// A host that is not selling learns nothing of its price, so that stands still.
    pub(crate) async fn keep_following_market(self: Arc<Self>, monitor: Monitor) {
        for turn in 1_u64.. {
            tokio::time::sleep(Duration::from_secs(FIRST_PRICE_EVERY_S)).await;
            let is_due = turn.is_multiple_of(STEP_S / FIRST_PRICE_EVERY_S);
            let steps = is_due && monitor.pause_reason().is_none();
            self.follow_market(&monitor.visibility.peer, steps).await;
        }
    }
}

/// The index for a host whose own offer, at a floor that it has just lowered, is counted in it.
/// Among three providers or more, that offer moves the median by half a place at most.
fn index_among_others(price: &node_client::MarketPrice) -> Option<Usdc> {
    match price.providers {
        0 | 1 => None,
        2 => price.low,
        _ => price.index,
    }
}

fn index_of(market: &[node_client::MarketPrice], gpu: &Label) -> Option<f64> {
    market.iter().find(|it| it.gpu == *gpu)?.index.map(units)
}
