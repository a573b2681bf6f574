//! A seller's tabs: which one a name means, what a call is quoted, and whether it is served.

use std::{collections::BTreeMap, sync::Arc};

use gpumart_payments::{LedgerEntry, VerifiedPayment};
use gpumart_protocol::{Address, B256, Label, LeaseId, Tenant, TokenPrices, Usage, Usdc};
use gpumart_seller::{
    GasState,
    quota::{Customer, Quotas, Rule},
};
use parking_lot::Mutex;

use super::{
    tab::{SoldTab, TabState, closed, refusal},
    task::{Refusal, Tab, TabEnv, not_recorded},
};
use crate::{error::CallError, wire::deposit_for};

pub(super) const STOPPING: &str = "it is stopping";
const MAX_TABS: usize = 1024;
/// Anyone can sign a payment, so only this many are checked against the chain at once.
const MAX_OPENING: usize = 64;
/// A buyer can make calls fail on purpose, and each tab that costs it nothing costs the seller gas.
/// With the first number of such tabs in an hour, their wallets get no more. With the second, nobody does.
const MAX_FREE_TABS: [usize; 2] = [8, 64];
const HOUR_S: u64 = 3600;
/// Quotes that wait for their payments are remembered for this long, and only so many.
const QUOTE_LIFETIME_S: u64 = 30;
const MAX_QUOTED_NAMES: usize = 4096;
const MAX_QUOTES: usize = 256;
/// A stock client deposits what it is told to, and its wallet may be small.
const USUAL_MOST_DEPOSIT: Usdc = Usdc::from_micros(1_000_000);

/// What all of a seller's new tabs have in common.
#[derive(Debug, Clone)]
pub struct TabTerms {
    /// The model.
    pub model: Label,
    /// Its prices.
    pub prices: TokenPrices,
    /// How long a tab may be idle.
    pub idle_s: u64,
}

/// What a call is asked to pay.
#[derive(Debug, Clone, Copy)]
pub struct Quote {
    /// What to add to the total that the client has been charged.
    pub amount: Usdc,
    /// What to deposit, if the tab is new.
    pub deposit: Usdc,
    /// Which channel it is for. All quotes for one tab have the same.
    pub nonce: B256,
}

/// The quotes for one name that have not been paid yet. A stock client signs each one by itself, so
/// each must cover those before it too.
struct Quoted {
    nonce: B256,
    ceilings: Vec<(u64, Usage)>,
}

struct Registry {
    all: BTreeMap<LeaseId, Arc<Tab>>,
    /// The tabs that take calls, by the hashes of their names.
    open: BTreeMap<B256, Arc<Tab>>,
    quoted: BTreeMap<B256, Quoted>,
    opening: usize,
    /// The tabs that have cost gas and owe nothing, with their wallets and when they were opened.
    free: BTreeMap<LeaseId, (Address, u64)>,
    gas: GasState,
    quotas: Quotas,
}

impl Registry {
    fn retire(&mut self, tab: &Tab) {
        let name = tab.state.with(|it| {
            it.is_retired = true;
            it.entry.record.name
        });
        if self.open.get(&name).is_some_and(|it| it.id == tab.id) {
            self.open.remove(&name);
            self.quoted.remove(&name);
            tab.wake.notify_one();
        }
    }

    fn count(&mut self, tab: &Tab, now: u64) {
        if !self.quotas.rules.is_empty() {
            self.quotas.note(tab.id, tab.state.with(|it| it.quota_use()), now);
        }
    }

    /// Fixes a tab's charge, and returns it.
    fn close(&mut self, tab: &Tab, now: u64) -> Usdc {
        let charge = tab.state.change(TabState::close);
        self.count(tab, now);
        self.note_if_free(tab, now);
        charge
    }

    fn note_if_free(&mut self, tab: &Tab, now: u64) {
        let free_to = tab.state.with(|it| {
            let LedgerEntry { channel, record, opened_at, .. } = &it.entry;
            let is_free = !record.owes_minimum && record.min_charge > Usdc::ZERO;
            (is_free && now < opened_at + HOUR_S).then(|| (channel.payer(), *opened_at))
        });
        match free_to {
            Some(free_to) => self.free.insert(tab.id, free_to),
            None => self.free.remove(&tab.id),
        };
    }

    fn check_free_tabs(&mut self, payer: Address, now: u64) -> Result<(), CallError> {
        self.free.retain(|_, it| now < it.1 + HOUR_S);
        let has_had_one = self.free.values().any(|it| it.0 == payer);
        if self.free.len() < MAX_FREE_TABS[usize::from(!has_had_one)] {
            return Ok(());
        }
        let why = "the seller opens no tab for this wallet now: too many in the last hour had only calls that failed";
        Err(CallError::unavailable("paused", why))
    }

    fn check_room(&self) -> Result<(), CallError> {
        match self.gas.paused {
            Some(why) => Err(CallError::unavailable(
                "paused",
                format!("the seller opens no tabs now: {why}"),
            )),
            None if self.all.len() >= MAX_TABS || self.opening >= MAX_OPENING => {
                Err(CallError::busy())
            }
            None => Ok(()),
        }
    }
}

/// A seller's tabs. Each `name` here is the hash of the one in a base URL.
pub struct Tabs<E> {
    /// Its clock, chain and ledger.
    pub env: E,
    terms: TabTerms,
    registry: Mutex<Registry>,
}

impl<E: TabEnv> Tabs<E> {
    /// Takes on the ledger's tabs. Those that were open take no more calls, and are closed.
    pub fn new(
        env: E,
        terms: TabTerms,
        gas: GasState,
        rules: Vec<Rule>,
        stored: Vec<LedgerEntry<SoldTab>>,
    ) -> Arc<Self> {
        let (all, open, quoted, opening, free, quotas) = Default::default();
        let mut registry = Registry { all, open, quoted, opening, free, gas, quotas };
        registry.quotas.rules = rules;
        let tabs = Arc::new(Self { env, terms, registry: Mutex::new(registry) });
        for entry in stored {
            let (is_final, now) = (entry.is_final(), tabs.env.now());
            let (tab, mut registry) =
                (Arc::new(Tab::new(TabState::new(entry, true, now))), tabs.registry.lock());
            registry.count(&tab, now);
            if !is_final {
                let _ = tab.funded.set(Err(closed().into()));
                registry.all.insert(tab.id, tab.clone());
                tabs.env.spawn(tabs.clone().run(tab, None));
            }
        }
        tabs
    }

    /// The minimum charge, and whether new tabs are refused for want of gas.
    pub fn gas(&self) -> GasState {
        self.registry.lock().gas
    }

    pub(super) fn set_gas(&self, gas: GasState) {
        let mut registry = self.registry.lock();
        if registry.gas.paused != Some(STOPPING) {
            registry.gas = gas;
        }
    }

    /// How many tabs are not settled yet.
    pub fn unsettled(&self) -> usize {
        self.registry
            .lock()
            .all
            .values()
            .filter(|it| it.state.with(|it| it.entry.settled.is_none()))
            .count()
    }

    /// Has each tab close once its calls have ended, and opens no more.
    pub fn close_all(&self) {
        let mut registry = self.registry.lock();
        registry.gas.paused = Some(STOPPING);
        for tab in Vec::from_iter(registry.all.values().cloned()) {
            tab.state.with(|it| it.is_interrupted = false);
            registry.retire(&tab);
        }
    }

    /// Quotes a call. `new_nonce` must be random, and is used if the name has no tab and no quote.
    pub fn quote(
        &self,
        name: B256,
        ceiling: Usage,
        tenant: Option<Tenant>,
        new_nonce: B256,
    ) -> Result<Quote, CallError> {
        let (now, prices, registry) =
            (self.env.now(), self.terms.prices, &mut *self.registry.lock());
        let with_earlier = |registry: &Registry| {
            let earlier = registry.quoted.get(&name).into_iter().flat_map(|it| &it.ceilings);
            earlier.filter(|it| it.0 > now).map(|it| it.1).sum::<Usage>().plus(ceiling)
        };
        let mut customer = Customer { tenant, payer: None };
        let mut on_open = None;
        if let Some(tab) = registry.open.get(&name).cloned() {
            let wanted = with_earlier(registry);
            on_open = tab.state.with(|it| {
                customer = it.quota_use().customer;
                Some((it.quote(wanted)?, it.entry.channel.quote_nonce()))
            });
            if on_open.is_none() {
                registry.retire(&tab);
            }
        }
        registry.quotas.check_spend(&customer, prices.charge(ceiling), now)?;
        let (amount, nonce) = match on_open {
            Some(quote) => quote,
            None => {
                registry.check_room()?;
                let nonce = registry.quoted.get(&name).map_or(new_nonce, |it| it.nonce);
                (prices.charge(with_earlier(registry)).max(registry.gas.min_charge), nonce)
            }
        };
        if registry.quoted.len() >= MAX_QUOTED_NAMES {
            registry.quoted.retain(|_, it| it.ceilings.last().is_some_and(|it| it.0 > now));
            registry.quoted.pop_first();
        }
        let ceilings = &mut registry
            .quoted
            .entry(name)
            .or_insert(Quoted { nonce, ceilings: Vec::new() })
            .ceilings;
        ceilings.retain(|it| it.0 > now);
        ceilings.extend((ceilings.len() < MAX_QUOTES).then_some((now + QUOTE_LIFETIME_S, ceiling)));
        Ok(Quote {
            amount,
            deposit: deposit_for(prices.charge(ceiling), USUAL_MOST_DEPOSIT).max(amount),
            nonce,
        })
    }

    /// The channel of the tab that takes a name's calls.
    pub(super) fn channel(&self, name: B256) -> Option<gpumart_payments::Channel> {
        Some(self.registry.lock().open.get(&name)?.state.with(|it| it.entry.channel.bare()))
    }

    /// Takes a call's payment, which may open its tab. It returns once the payment is on disk.
    pub async fn admit(
        self: &Arc<Self>,
        name: B256,
        payment: &VerifiedPayment,
        ceiling: Usage,
        tenant: Option<Tenant>,
    ) -> Result<OpenCall<E>, Refusal> {
        let funded = async {
            let tab = self.find_or_open(name, payment, ceiling, tenant)?;
            tab.funded.wait().await.clone().map(|()| tab.clone())
        };
        let funded = funded.await;
        let mut call = {
            let (now, mut registry) = (self.env.now(), self.registry.lock());
            if let Some(Quoted { ceilings, .. }) = registry.quoted.get_mut(&name) {
                ceilings.iter().position(|it| it.1 == ceiling).map(|at| ceilings.remove(at));
            }
            let tab = funded?;
            let (customer, more) = tab.state.with(|it| {
                (
                    it.quota_use().customer,
                    it.need(ceiling).saturating_sub(it.need(Usage::default())),
                )
            });
            registry.quotas.check_spend(&customer, more, now).map_err(CallError::from)?;
            let number = tab.state.change(|it| it.begin(payment, ceiling, now))?;
            registry.count(&tab, now);
            OpenCall { tabs: self.clone(), tab, number, is_excused: true }
        };
        call.tab.save(&self.env).await.map_err(not_recorded)?;
        call.is_excused = false;
        Ok(call)
    }

    fn find_or_open(
        self: &Arc<Self>,
        name: B256,
        payment: &VerifiedPayment,
        ceiling: Usage,
        tenant: Option<Tenant>,
    ) -> Result<Arc<Tab>, Refusal> {
        let (now, channel, mut registry) =
            (self.env.now(), payment.channel.clone(), self.registry.lock());
        if let Some(tab) = registry.open.get(&name) {
            let is_same = tab.state.with(|it| it.entry.channel.id() == channel.id());
            let other =
                || refusal("channel_id_mismatch", "this base URL names a tab with another channel");
            return Ok(is_same.then(|| tab.clone()).ok_or_else(other)?);
        }
        if payment.transfer().is_none() || registry.all.contains_key(&channel.lease()) {
            return Err(closed().into());
        }
        registry.check_room()?;
        registry.check_free_tabs(channel.payer(), now)?;
        let TabTerms { model, prices, .. } = self.terms.clone();
        let (min_charge, (used, owes_minimum, charge)) =
            (registry.gas.min_charge, Default::default());
        let record =
            SoldTab { name, model, prices, min_charge, tenant, used, owes_minimum, charge };
        let state = TabState::new(
            LedgerEntry { opened_at: now, channel, record, settled: None },
            false,
            now,
        );
        let need = state.need(ceiling);
        registry
            .quotas
            .check_spend(&state.quota_use().customer, need, now)
            .map_err(CallError::from)?;
        if payment.total(&state.entry.channel) < need {
            return Err(refusal(
                "cumulative_below_claimed",
                format!("the first voucher must be for {need}"),
            )
            .into());
        }
        let tab = Arc::new(Tab::new(state));
        registry.opening += 1;
        registry.all.insert(tab.id, tab.clone());
        registry.open.insert(name, tab.clone());
        self.env.spawn(self.clone().run(tab.clone(), Some(payment.clone())));
        Ok(tab)
    }

    async fn run(self: Arc<Self>, tab: Arc<Tab>, first: Option<VerifiedPayment>) {
        let retire = || self.registry.lock().retire(&tab);
        if let Some(payment) = first {
            let funded = tab.fund(&self.env, &payment).await.inspect_err(|_| retire());
            self.registry.lock().opening -= 1;
            let _ = tab.funded.set(funded);
        }
        let (has_deposit, is_closed) = tab.state.with(|it| {
            (!it.entry.channel.transfers().is_empty(), it.entry.record.charge.is_some())
        });
        if has_deposit {
            if !is_closed {
                tab.stay_open(&self.env, self.terms.idle_s, retire).await;
            }
            let charge = self.registry.lock().close(&tab, self.env.now());
            tab.settle(&self.env, charge).await;
        } else {
            let _ = tab.charged.set(Usdc::ZERO);
        }
        self.registry.lock().all.remove(&tab.id);
    }

    /// Closes a name's tab, or its earlier one with this `id`. Returns the charge, if it has had one.
    pub async fn close(
        &self,
        name: B256,
        id: Option<LeaseId>,
        counted: Usage,
    ) -> Result<Option<Usdc>, CallError> {
        let found = {
            let mut registry = self.registry.lock();
            let tab = id.map_or(registry.open.get(&name), |id| registry.all.get(&id)).cloned();
            tab.filter(|it| it.state.with(|it| it.entry.record.name == name)).inspect(|tab| {
                tab.state.change(|it| it.take_count(counted));
                registry.retire(tab);
                tab.wake.notify_one();
            })
        };
        match (found, id) {
            (Some(tab), _) => Ok(Some(*tab.charged.wait().await)),
            (None, Some(id)) => {
                let entry = self.env.entry(id).await.map_err(not_recorded)?;
                Ok(entry.filter(|it| it.record.name == name).and_then(|it| it.record.charge))
            }
            (None, None) => Ok(None),
        }
    }
}

/// A call that is paid for. When it is dropped, it costs what it has delivered.
pub struct OpenCall<E: TabEnv> {
    tabs: Arc<Tabs<E>>,
    tab: Arc<Tab>,
    number: u64,
    /// Whether it has failed in a way that should not cost a new tab its minimum charge.
    pub is_excused: bool,
}

impl<E: TabEnv> OpenCall<E> {
    /// Sets all that it has delivered so far.
    pub fn deliver(&self, usage: Usage) {
        self.tab.state.change(|it| it.deliver(self.number, usage));
    }

    /// Returns what gives the charge to tell the client of. Call that as the answer leaves, since a
    /// stock client signs its next calls from the total that it has been told.
    pub fn acknowledgement(&self, payment: &VerifiedPayment) -> impl FnOnce() -> Usdc + use<E> {
        let (tab, total, quoted) =
            (self.tab.clone(), payment.total(&payment.channel), payment.quoted);
        move || tab.state.with(|it| it.acknowledge(total, quoted))
    }
}

impl<E: TabEnv> Drop for OpenCall<E> {
    fn drop(&mut self) {
        let now = self.tabs.env.now();
        let is_last = self.tab.state.change(|it| {
            it.end(self.number, self.is_excused, now);
            it.is_retired && !it.has_calls()
        });
        let mut registry = self.tabs.registry.lock();
        registry.count(&self.tab, now);
        registry.note_if_free(&self.tab, now);
        if is_last {
            self.tab.wake.notify_one();
        }
    }
}
