//! Pays for calls on a tab with each seller, and never signs past one budget for them all.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use gpumart_inference::BillCheck;
use gpumart_payments::{Channel, SharedState, UnsignedPayment};
use gpumart_protocol::{B256, Label, LeaseId, PeerKey, Usage, Usdc};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    settle::{self, TabPayerEnv},
    tab::{BoughtTab, Ending, Room, SellerTerms, TabEntry, TabState},
};
use crate::{error::CallError, wire::deposit_for};

const SAVE_EVERY: Duration = Duration::from_secs(1);
/// How long a call waits for budget that closing tabs hold.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
const USUAL_MOST_DEPOSIT: Usdc = Usdc::from_micros(10_000_000);
/// A seller's minimum charges are spread over its calls so far, and this many more.
const EXPECTED_CALLS: u64 = 20;
/// A lost connection can swallow what a seller has sent, but one that cuts calls off on purpose would
/// gain each one's ceiling.
const MAX_UNSEEN_CLAIMS: u64 = 3;
const CALLS_PER_UNSEEN_CLAIM: u64 = 1000;
const MAX_ACCOUNTS: usize = 4096;

struct Tab {
    id: LeaseId,
    provider: PeerKey,
    state: SharedState<TabState>,
    /// Tells its task that it may be time to close.
    wake: Notify,
}

impl Tab {
    fn retire(&self) {
        self.state.with(|it| it.is_retired = true);
        self.wake.notify_one();
    }

    async fn save(&self, env: &impl TabPayerEnv) -> anyhow::Result<()> {
        self.state.save(|it| it.entry.clone(), |entry| async move { env.write(&entry).await }).await
    }
}

/// This process's dealings with one seller.
#[derive(Default)]
struct Account {
    /// The tab for its next call.
    tab: Option<Arc<Tab>>,
    is_opening: bool,
    check: BillCheck,
    accusation: Option<String>,
    calls: u64,
    /// What minimum charges have added to its tokens' cost.
    surcharges: Usdc,
    /// For how many tabs it has claimed more than arrived of calls that were cut off.
    unseen_claims: u64,
}

#[derive(Default)]
struct State {
    budget: Usdc,
    /// The tabs that are not final, and what the others were charged.
    tabs: BTreeMap<LeaseId, Arc<Tab>>,
    spent: Usdc,
    accounts: BTreeMap<PeerKey, Account>,
    is_stopping: bool,
}

impl State {
    /// The least and the most that all tabs can cost in the end.
    fn cost(&self) -> [Usdc; 2] {
        let add =
            |sum: [Usdc; 2], cost: [Usdc; 2]| [0, 1].map(|at| sum[at].saturating_add(cost[at]));
        self.tabs.values().map(|it| it.state.with(|it| it.cost())).fold([self.spent; 2], add)
    }

    fn account(&mut self, provider: PeerKey) -> &mut Account {
        if self.accounts.len() >= MAX_ACCOUNTS {
            self.accounts.retain(|_, it| {
                it.calls > 0 || it.is_opening || it.tab.is_some() || it.accusation.is_some()
            });
        }
        self.accounts.entry(provider).or_default()
    }

    fn accuse(&mut self, tab: &Tab, why: String) {
        tab.state.change(|it| it.entry.record.accusation = Some(why.clone()));
        let account = self.account(tab.provider);
        account.tab.take().inspect(|it| it.retire());
        if account.accusation.replace(why.clone()).is_none() {
            tracing::warn!("seller {} is dropped for inflating its bills: {why}", tab.provider);
        }
    }
}

/// What a call must do next.
enum Step<E: TabPayerEnv> {
    Pay(Box<Reservation<E>>),
    /// Open a tab, with at most this deposit.
    Open(Usdc),
    /// Wait for another call.
    Wait,
    /// Wait for tabs to settle, and so release what is signed on them.
    AwaitRelease(Usdc),
}

/// A budget, and the tabs that spend it.
pub struct TabPayer<E> {
    /// Its clock, ledger and chain.
    pub env: E,
    labels: BTreeMap<Label, Label>,
    state: Mutex<State>,
    changed: Notify,
    /// Ends the tabs' tasks.
    released: CancellationToken,
    tasks: TaskTracker,
}

/// Marks a seller's tab as being opened, while it lives.
struct Opening<'a, E>(&'a TabPayer<E>, PeerKey);

impl<E> Drop for Opening<'_, E> {
    fn drop(&mut self) {
        self.0.state.lock().account(self.1).is_opening = false;
        self.0.changed.notify_waiters();
    }
}

fn cannot_pay(error: anyhow::Error) -> CallError {
    tracing::warn!("a call cannot be paid for: {error:#}");
    CallError::unavailable("cannot_pay", format!("the call cannot be paid for: {error:#}"))
}

impl<E: TabPayerEnv> TabPayer<E> {
    /// It buys nothing from the sellers that the `earlier` tabs accuse.
    pub fn new(
        env: E,
        budget: Usdc,
        labels: BTreeMap<Label, Label>,
        earlier: &[TabEntry],
    ) -> Arc<Self> {
        let mut state = State { budget, ..State::default() };
        for BoughtTab { seller, accusation, .. } in
            earlier.iter().map(|it| &it.record).filter(|it| it.accusation.is_some())
        {
            state.account(seller.provider).accusation = accusation.clone();
        }
        Arc::new(Self {
            env,
            labels,
            state: Mutex::new(state),
            changed: Notify::new(),
            released: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// What its calls have cost so far.
    pub fn spent(&self) -> Usdc {
        self.state.lock().cost()[0]
    }

    pub(super) fn left(&self) -> Usdc {
        let state = self.state.lock();
        state.budget.saturating_sub(state.cost()[0])
    }

    /// Sets its budget to what it has signed for so far, and `more`.
    pub(super) fn allow(&self, more: Usdc) {
        let mut state = self.state.lock();
        state.budget = state.cost()[1].saturating_add(more);
    }

    /// Why it buys nothing from a seller, if that is so.
    pub fn accusation(&self, provider: PeerKey) -> Option<String> {
        self.state.lock().accounts.get(&provider)?.accusation.clone()
    }

    /// What a seller's minimum charge adds to each call, in millionths of a USDC.
    pub(super) fn surcharge(&self, provider: PeerKey, min_charge: Usdc) -> f64 {
        let state = self.state.lock();
        let account = state.accounts.get(&provider);
        let next = if account.is_some_and(|it| it.tab.is_some()) { Usdc::ZERO } else { min_charge };
        let (paid, calls) = account.map(|it| (it.surcharges, it.calls)).unwrap_or_default();
        paid.saturating_add(next).micros() as f64 / (calls + EXPECTED_CALLS) as f64
    }

    /// Closes each tab once its calls have ended, and opens no more.
    pub fn close_all(&self) {
        let mut state = self.state.lock();
        state.is_stopping = true;
        state.tabs.values().for_each(|it| it.retire());
    }

    /// Gives up its tabs' locks, so that another process can see them to their end.
    pub(super) async fn release(&self) {
        self.released.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// How many tabs are not settled yet.
    pub fn unsettled(&self) -> usize {
        self.state
            .lock()
            .tabs
            .values()
            .filter(|it| it.state.with(|it| it.entry.settled.is_none()))
            .count()
    }

    /// Sets a call's ceiling aside, and returns once its payment is on disk. If a tab must be opened,
    /// `quote` is given the first amount, and returns a new name with the channel that the seller quotes.
    pub async fn reserve<F: Future<Output = Result<(B256, Channel), CallError>>>(
        self: &Arc<Self>,
        seller: &SellerTerms,
        ceiling: Usage,
        quote: impl Fn(Usdc) -> F,
    ) -> Result<Reservation<E>, CallError> {
        let mut release = pin!(self.env.sleep(RELEASE_TIMEOUT));
        let mut has_opened = false;
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            match self.step(seller, ceiling)? {
                Step::Pay(reservation) => {
                    reservation.tab.save(&self.env).await.map_err(cannot_pay)?;
                    return Ok(*reservation);
                }
                Step::Open(left) => {
                    let _opening = Opening(self, seller.provider);
                    // Other calls would be refused too, and each new tab costs its minimum.
                    if std::mem::replace(&mut has_opened, true) {
                        return Err(CallError::unavailable(
                            "tab_closed",
                            "the seller's new tab has closed already",
                        ));
                    }
                    self.open(seller, ceiling, left, &quote).await?;
                }
                Step::Wait => changed.await,
                Step::AwaitRelease(held) => tokio::select! {
                    biased;
                    () = changed => {}
                    () = &mut release => {
                        return Err(CallError::unavailable("budget_held", format!("{held} USDC of the budget is signed on tabs that are not settled yet")));
                    }
                },
            }
        }
    }

    fn step(self: &Arc<Self>, seller: &SellerTerms, ceiling: Usage) -> Result<Step<E>, CallError> {
        let (now, state) = (self.env.now(), &mut *self.state.lock());
        let ([least, most], is_stopping) = (state.cost(), state.is_stopping);
        let account = state.account(seller.provider);
        if let Some(why) =
            account.accusation.as_deref().or(is_stopping.then_some("the proxy is stopping"))
        {
            return Err(CallError::unavailable("no_seller", why));
        }
        let room = account.tab.as_ref().map_or(Room::None, |tab| {
            tab.state.with(|it| {
                if it.entry.record.seller.prices == seller.prices {
                    it.room_for(ceiling, now)
                } else {
                    Room::None
                }
            })
        });
        // What the call adds to the least that all tabs cost, and to what is signed on them.
        let first = seller.prices.charge(ceiling).max(seller.min_charge);
        let (adds, signs, on_open) = match (room, account.tab.clone()) {
            (Room::At(total), Some(tab)) => {
                let (alone, [cost, signed]) = tab.state.with(|it| (it.charge(ceiling), it.cost()));
                (alone.saturating_sub(cost), total.saturating_sub(signed), Some((tab, total)))
            }
            (Room::Later, _) => return Ok(Step::Wait),
            _ if account.is_opening => return Ok(Step::Wait),
            _ => {
                account.tab.take().inspect(|it| it.retire());
                (first, first, None)
            }
        };
        let (budget, left) = (state.budget, state.budget.saturating_sub(least));
        if adds > left {
            return Err(CallError::spent(format!(
                "the budget of {budget} USDC has {left} left, and this call may cost {adds}"
            )));
        }
        if most.saturating_add(signs) > budget {
            if state.tabs.values().any(|it| it.state.with(|it| it.has_calls())) {
                return Ok(Step::Wait);
            }
            let others = state
                .tabs
                .values()
                .filter(|it| on_open.as_ref().is_none_or(|own| own.0.id != it.id));
            others.for_each(|it| it.retire());
            return Ok(Step::AwaitRelease(most.saturating_sub(least)));
        }
        let Some((tab, total)) = on_open else {
            state.account(seller.provider).is_opening = true;
            return Ok(Step::Open(left));
        };
        let (promise, id, name, channel) = tab.state.change(|it| {
            (
                it.begin(ceiling, total, now),
                it.calls_begun,
                it.entry.record.name,
                it.entry.channel.bare(),
            )
        });
        let ending = Ending::Billed(Usage::default());
        Ok(Step::Pay(Box::new(Reservation {
            payer: self.clone(),
            tab,
            ceiling,
            ending,
            id,
            name,
            channel,
            promise,
        })))
    }

    async fn open<F: Future<Output = Result<(B256, Channel), CallError>>>(
        self: &Arc<Self>,
        seller: &SellerTerms,
        ceiling: Usage,
        left: Usdc,
        quote: impl Fn(Usdc) -> F,
    ) -> Result<(), CallError> {
        let most = seller.prices.charge(ceiling);
        let first = most.max(seller.min_charge);
        let (quoted, funds) = futures::join!(quote(first), self.env.funds());
        let ((name, channel), (free, chain_time)) = (quoted?, funds.map_err(cannot_pay)?);
        let least = first.max(Usdc::from_micros(1));
        if least > free {
            return Err(CallError::spent(format!(
                "the wallet has {free} USDC, and this call may cost {least}"
            )));
        }
        // Half of the wallet is left for other sellers.
        let deposit = channel.authorize(
            deposit_for(most, USUAL_MOST_DEPOSIT).min(left).min(free.share(1, 2)).max(least),
            chain_time,
        );
        let (id, now) = (channel.lease(), self.env.now());
        let lock = self.env.lock(id).map_err(cannot_pay)?;
        let (used, stated_charge, accusation) = Default::default();
        let record = BoughtTab {
            name,
            seller: seller.clone(),
            labels: self.labels.clone(),
            used,
            active_at: now,
            stated_charge,
            accusation,
        };
        let state = SharedState::new(TabState::new(
            TabEntry { opened_at: now, channel, record, settled: None },
            deposit,
        ));
        let (tab, mut state) = (
            Arc::new(Tab { id, provider: seller.provider, state, wake: Notify::new() }),
            self.state.lock(),
        );
        if state.is_stopping {
            tab.retire();
        }
        state.tabs.insert(id, tab.clone());
        state.account(seller.provider).tab = Some(tab.clone());
        let task = self.tasks.track_future(
            self.released.clone().run_until_cancelled_owned(self.clone().run(tab, lock)),
        );
        self.env.spawn(async { _ = task.await });
        Ok(())
    }

    async fn run(self: Arc<Self>, tab: Arc<Tab>, _lock: Option<E::Lock>) {
        let env = &self.env;
        let is_over = |it: &mut TabState| {
            it.is_retired |= it.has_expired(env.now());
            it.is_retired && !it.has_calls()
        };
        let is_used = || tab.state.with(|it| it.calls_begun > 0);
        while !tab.state.with(is_over) {
            tokio::select! {
                biased;
                () = tab.wake.notified() => {}
                () = env.sleep(SAVE_EVERY) => if is_used() {
                    // A call that needs the ledger reports its failure.
                    let _ = tab.save(env).await;
                },
            }
        }
        self.state.lock().account(tab.provider).tab.take_if(|it| it.id == tab.id);
        if is_used() {
            self.settle(&tab).await;
        }
        let ([charged, _], mut state) = (tab.state.with(|it| it.cost()), self.state.lock());
        state.tabs.remove(&tab.id);
        state.spent = state.spent.saturating_add(charged);
    }

    async fn settle(&self, tab: &Tab) {
        let (mut last_fault, mut is_checked) = (String::new(), false);
        for step in 0.. {
            let (saved, mut entry) =
                (tab.save(&self.env).await, tab.state.with(|it| it.entry.clone()));
            if let Err(error) = saved.and(settle::advance(&self.env, &mut entry).await) {
                let fault = format!("{error:#}");
                if std::mem::replace(&mut last_fault, fault) != last_fault {
                    tracing::warn!(tab = %tab.id, "not settled yet: {last_fault}");
                }
            }
            if let Some(settled) = entry.settled.filter(|_| !is_checked) {
                is_checked = true;
                // An accusation is saved before anyone who waits for the settlement can exit.
                if let Some(why) = self.check_charge(tab, settled.money.charged) {
                    entry.record.accusation = Some(why);
                    let _ = self.env.write(&entry).await;
                }
            }
            tab.state.with(|it| it.entry = entry.clone());
            self.changed.notify_waiters();
            if entry.is_final() {
                return;
            }
            self.env.sleep(settle::pause(&entry, step)).await;
        }
    }

    /// Leaves a seller that has claimed more than its bills came to, and returns why.
    fn check_charge(&self, tab: &Tab, charged: Usdc) -> Option<String> {
        let ([counted, fair], BoughtTab { seller, used, accusation, .. }) =
            tab.state.with(|it| (it.fair_charges(), it.entry.record.clone()));
        let mut state = self.state.lock();
        let account = state.account(tab.provider);
        account.surcharges =
            account.surcharges.saturating_add(charged.saturating_sub(seller.prices.charge(used)));
        account.unseen_claims += u64::from(charged > counted);
        let why = if charged > fair {
            format!("it claimed {charged} USDC for a tab whose calls came to {fair}")
        } else if account.unseen_claims > MAX_UNSEEN_CLAIMS + account.calls / CALLS_PER_UNSEEN_CLAIM
        {
            format!("it has claimed {} times for answers that never arrived", account.unseen_claims)
        } else {
            return None;
        };
        accusation.is_none().then_some(why).inspect(|why| state.accuse(tab, why.clone()))
    }
}

/// A call whose payment is on disk. Until it is [sent](Self::cut_at), it costs nothing when dropped.
pub struct Reservation<E: TabPayerEnv> {
    payer: Arc<TabPayer<E>>,
    tab: Arc<Tab>,
    ceiling: Usage,
    ending: Ending,
    /// The call's number on its tab.
    pub id: u32,
    /// The tab's name.
    pub name: B256,
    /// The tab's channel.
    pub channel: Channel,
    /// The payment to sign.
    pub promise: UnsignedPayment,
}

impl<E: TabPayerEnv> Reservation<E> {
    /// Notes that the call has been sent, and how much of it has been counted if no bill comes.
    pub fn cut_at(&mut self, counted: Usage) {
        self.ending = Ending::Cut(counted.at_most(self.ceiling));
    }

    /// Notes that the seller has acknowledged the payment, and so has the deposit.
    pub fn note_funded(&self) {
        self.tab.state.with(|it| it.deposit = None);
    }

    /// Ends a call that the seller has refused. If it refused the payment, the tab is of no more use.
    pub fn refuse(mut self, is_about_payment: bool) {
        self.ending = Ending::Billed(Usage::default());
        if is_about_payment {
            self.tab.retire();
        }
    }

    /// Ends a call with its bill, and returns what it costs. A seller that inflates is left at once,
    /// and the call costs what was counted.
    pub fn bill(mut self, billed: Usage, counted: Usage) -> Usage {
        let counted = counted.at_most(self.ceiling);
        let mut state = self.payer.state.lock();
        let account = state.account(self.tab.provider);
        account.calls += 1;
        let most = match account.check.add(billed, counted) {
            Ok(()) => self.ceiling,
            Err(inflated) => {
                state.accuse(&self.tab, inflated.to_string());
                counted
            }
        };
        drop(state);
        self.ending = Ending::Billed(billed.at_most(most));
        billed.at_most(most)
    }
}

impl<E: TabPayerEnv> Drop for Reservation<E> {
    fn drop(&mut self) {
        let is_last = self.tab.state.change(|it| {
            it.end(self.ceiling, self.ending, self.payer.env.now());
            it.is_retired && !it.has_calls()
        });
        if is_last {
            self.tab.wake.notify_one();
        }
        self.payer.changed.notify_waiters();
    }
}
