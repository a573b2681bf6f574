//! The balancer's state: its replicas, and the requests that wait for one, in the order of their coming.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use gpumart_inference::{Balancing, Candidate, Prefixes, Router, Traffic};
use gpumart_protocol::{B256, LeaseId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use crate::replica::{Health, Replica, Upstream};

const PING_EVERY: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);
const GONE_AFTER: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);

/// Whom a balancer admits, and how it shares their requests.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The [hash](crate::hash_key) of the API key, if there is one.
    pub key_sha256: Option<B256>,
    /// How a replica is picked.
    pub balancing: Balancing,
    /// The most requests that are in flight or waiting.
    pub max_requests: u32,
}

/// A balancer's load, and what it has done since its last report.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    /// The requests that are in flight or waiting.
    pub open: u32,
    /// Those that each replica has.
    pub in_flight: BTreeMap<LeaseId, u32>,
    /// What has happened since the last report.
    pub traffic: Traffic,
}

struct Waiter {
    prefixes: Arc<Prefixes>,
    /// The replica that has just failed it, which it gets only if no other is up.
    avoided: Option<u64>,
    reply: oneshot::Sender<Slot>,
}

pub(crate) struct State {
    pub(crate) settings: Settings,
    pub(crate) open: u32,
    pub(crate) traffic: Traffic,
    /// Until when a request that finds no replica may expect one to be started.
    pub(crate) tended_until: Instant,
    /// What a request that gets no replica is told.
    pub(crate) why_none: String,
    pub(crate) is_closed: bool,
    replicas: BTreeMap<u64, Replica>,
    next_id: u64,
    waiting: VecDeque<Waiter>,
    router: Router,
}

impl State {
    pub(crate) fn is_any_up(&self) -> bool {
        self.replicas.values().any(Replica::is_up)
    }
}

/// Shares requests among the replicas that it is given.
pub struct Balancer(pub(crate) Mutex<State>);

/// One request's place on a replica.
pub(crate) struct Slot {
    balancer: Arc<Balancer>,
    pub(crate) replica: u64,
    pub(crate) upstream: Arc<dyn Upstream>,
    pub(crate) health: watch::Receiver<Health>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.balancer.change(self.replica, |it| it.load -= 1);
    }
}

impl Slot {
    /// Leaves its replica alone for a moment.
    pub(crate) fn pause(&self) {
        let (balancer, until) = (self.balancer.clone(), Instant::now() + PAUSE);
        balancer.change(self.replica, |it| it.paused_until = Some(until));
        tokio::spawn(async move {
            tokio::time::sleep_until(until).await;
            balancer.dispatch();
        });
    }
}

impl Balancer {
    /// A balancer with no replicas.
    pub fn new(settings: Settings) -> Arc<Self> {
        let (open, traffic, why_none, is_closed, replicas, waiting, router) = Default::default();
        Arc::new(Self(Mutex::new(State {
            settings,
            open,
            traffic,
            tended_until: Instant::now(),
            why_none,
            is_closed,
            replicas,
            next_id: 1,
            waiting,
            router,
        })))
    }

    /// Changes its settings, for the requests that come from now on.
    pub fn configure(&self, settings: Settings) {
        self.0.lock().settings = settings;
    }

    /// Says that for this long, something starts replicas when they are needed, so that requests
    /// are worth holding. One that gets no replica is told `why_none`.
    pub fn tend(&self, time: Duration, why_none: String) {
        let mut state = self.0.lock();
        (state.tended_until, state.why_none) = (Instant::now() + time, why_none);
    }

    /// Refuses the requests that wait, and all later ones.
    pub fn close(&self, why: String) {
        let mut state = self.0.lock();
        (state.is_closed, state.why_none) = (true, why);
        state.waiting.clear();
    }

    /// Gives a replica requests, up to `slots` at once.
    pub fn list(self: &Arc<Self>, lease: LeaseId, slots: u32, upstream: Arc<dyn Upstream>) {
        let mut state = self.0.lock();
        if let Some(known) = state.replicas.values_mut().find(|it| it.lease == lease) {
            (known.is_listed, known.slots, known.upstream) = (true, slots, upstream);
        } else {
            let id = state.next_id;
            let replica = Replica {
                lease,
                upstream,
                slots,
                load: 0,
                is_listed: true,
                paused_until: None,
                health: watch::Sender::new(Health::Up),
                _pinging: AbortOnDropHandle::new(tokio::spawn(keep_pinging(
                    Arc::downgrade(self),
                    id,
                ))),
            };
            state.next_id += 1;
            state.replicas.insert(id, replica);
        }
        drop(state);
        self.dispatch();
    }

    /// Gives no more requests to the replicas that pass a test. They finish those that they have.
    pub fn unlist(&self, is_meant: impl Fn(LeaseId) -> bool) {
        self.0.lock().replicas.retain(|_, it| {
            it.is_listed &= !is_meant(it.lease);
            it.is_listed || it.load > 0
        });
    }

    /// The requests that are in flight or waiting.
    pub fn open(&self) -> u32 {
        self.0.lock().open
    }

    /// The requests that a replica has.
    pub fn in_flight(&self, lease: LeaseId) -> u32 {
        self.0.lock().replicas.values().find(|it| it.lease == lease).map_or(0, |it| it.load)
    }

    /// Reports its load, and starts its counts again.
    pub fn report(&self) -> Report {
        let mut state = self.0.lock();
        Report {
            open: state.open,
            in_flight: state.replicas.values().map(|it| (it.lease, it.load)).collect(),
            traffic: std::mem::take(&mut state.traffic),
        }
    }

    /// Joins the queue. A request that is being tried again has waited its turn already.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        prefixes: Arc<Prefixes>,
        avoided: Option<u64>,
    ) -> oneshot::Receiver<Slot> {
        let ((reply, slot), mut state) = (oneshot::channel(), self.0.lock());
        if state.waiting.len() > 2 * state.open as usize {
            state.waiting.retain(|it| !it.reply.is_closed());
        }
        match avoided {
            _ if state.is_closed => {}
            Some(_) => state.waiting.push_front(Waiter { prefixes, avoided, reply }),
            None => state.waiting.push_back(Waiter { prefixes, avoided, reply }),
        }
        drop(state);
        self.dispatch();
        slot
    }

    fn change(self: &Arc<Self>, id: u64, change: impl FnOnce(&mut Replica)) {
        let mut state = self.0.lock();
        state.replicas.get_mut(&id).map(change);
        state.replicas.retain(|_, it| it.is_listed || it.load > 0);
        drop(state);
        self.dispatch();
    }

    /// Gives waiting requests their slots, while any replica has room.
    fn dispatch(self: &Arc<Self>) {
        // A slot that nobody takes is dropped, which takes the lock, so it is sent without that.
        while let Some((reply, slot)) = self.next_slot() {
            let _ = reply.send(slot);
        }
    }

    fn next_slot(self: &Arc<Self>) -> Option<(oneshot::Sender<Slot>, Slot)> {
        let State { replicas, waiting, router, settings, .. } = &mut *self.0.lock();
        while waiting.pop_front_if(|it| it.reply.is_closed()).is_some() {}
        let up = Vec::from_iter(replicas.iter().filter(|(_, it)| it.is_up()));
        let with_room = up.iter().filter(|(_, it)| it.load < it.slots);
        let mut free =
            Vec::from_iter(with_room.map(|(id, it)| Candidate { id: **id, load: it.load }));
        let is_avoided =
            |waiter: &Waiter, it: &Candidate| waiter.avoided == Some(it.id) && up.len() > 1;
        let can_go = |waiter: &Waiter| free.iter().any(|it| !is_avoided(waiter, it));
        let at = (!free.is_empty()).then(|| waiting.iter().position(can_go))??;
        let waiter = waiting.remove(at)?;
        free.retain(|it| !is_avoided(&waiter, it));
        let id = router.pick(settings.balancing, &free, &waiter.prefixes)?;
        let replica = replicas.get_mut(&id)?;
        replica.load += 1;
        let (upstream, health) = (replica.upstream.clone(), replica.health.subscribe());
        Some((waiter.reply, Slot { balancer: self.clone(), replica: id, upstream, health }))
    }
}

/// Pings a replica's host while requests depend on it, so an idle service costs nothing.
async fn keep_pinging(balancer: Weak<Balancer>, id: u64) {
    let mut heard_at = Instant::now();
    loop {
        sleep(PING_EVERY).await;
        let Some(balancer) = balancer.upgrade() else { return };
        let upstream = {
            let state = balancer.0.lock();
            let Some(replica) = state.replicas.get(&id) else { return };
            let is_up = *replica.health.borrow() == Health::Up;
            heard_at = if is_up { Instant::now() } else { heard_at };
            (replica.load > 0 || (!is_up && state.open > 0)).then(|| replica.upstream.clone())
        };
        let Some(upstream) = upstream else { continue };
        let health = match upstream.ping(PING_TIMEOUT).await {
            true => Health::Up,
            false if heard_at.elapsed() < GONE_AFTER => Health::Silent,
            false => Health::Gone,
        };
        balancer.change(id, |it| {
            it.health.send_if_modified(|old| std::mem::replace(old, health) != health);
        });
    }
}
