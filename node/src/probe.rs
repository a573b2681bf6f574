//! Asking providers for a quote, to tell those that answer from keys that lead nowhere.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use axum::{body::Body, extract::Request, http::header::CONTENT_TYPE};
use futures::{StreamExt, stream};
use gpumart_protocol::{Announcement, PeerKey, Signed};
use libp2p::PeerId;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{Contact, Peer, clock::now, store::Store};

/// In each of the three queues. One that finds no room applies again with its next announcement.
const MAX_WAITING: usize = 1024;
const AT_ONCE: usize = 32;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// So that a flood cannot have this node knock at other people's doors without pause.
const PAUSE_AFTER_SILENCE: Duration = Duration::from_secs(1);
const AGAIN_AFTER_SILENCE: Duration = Duration::from_secs(120);
const AGAIN_AFTER_ANSWER: Duration = Duration::from_secs(1800);
/// A WASI module with nothing in it.
const EMPTY_MODULE: &str = "AGFzbQEAAAA=";

pub(crate) struct Application {
    announcement: Signed<Announcement>,
    lane: Lane,
}

/// They are served in turn.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    /// Its own provider handed it to us. That takes a connection, which a flood cannot afford.
    Direct,
    /// Otherwise a flood would keep a dead provider first in the book.
    Established,
    Other,
}

#[derive(Clone, Copy)]
enum Asked {
    Now {
        has_missed: bool,
    },
    Answered(Instant),
    /// It is established, and has failed to answer once.
    Missed(Instant),
    Silent(Instant),
}

impl Asked {
    fn is_due(self, is_direct: bool) -> bool {
        match self {
            Self::Now { .. } => false,
            Self::Answered(at) => at.elapsed() >= AGAIN_AFTER_ANSWER,
            Self::Missed(at) => at.elapsed() >= AGAIN_AFTER_SILENCE,
            Self::Silent(at) => is_direct || at.elapsed() >= AGAIN_AFTER_SILENCE,
        }
    }
}

#[derive(Default)]
struct Queues {
    asked: HashMap<PeerKey, Asked>,
    /// By [`Lane`].
    waiting: [VecDeque<Signed<Announcement>>; 3],
    turn: usize,
}

impl Queues {
    fn pop(&mut self) -> Option<Signed<Announcement>> {
        (0..self.waiting.len()).find_map(|_| {
            let lane = self.turn;
            self.turn = (lane + 1) % self.waiting.len();
            self.waiting[lane].pop_front()
        })
    }

    fn takes(&self, provider: PeerKey, lane: Lane) -> bool {
        self.waiting[lane as usize].len() < MAX_WAITING
            && self.asked.get(&provider).is_none_or(|asked| asked.is_due(lane == Lane::Direct))
    }
}

/// The providers that wait to be asked.
#[derive(Default)]
pub(crate) struct Applicants {
    queues: Mutex<Queues>,
    arrived: Notify,
}

impl Applicants {
    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An application, if this announcement's provider is due to be asked.
    pub(crate) fn form(
        &self,
        announcement: &Signed<Announcement>,
        source: Option<PeerId>,
        is_established: bool,
    ) -> Option<Application> {
        let provider = announcement.signer();
        // A peer id ends in its key.
        let is_direct = source.is_some_and(|it| it.as_ref().digest().ends_with(provider.bytes()));
        let lane = match (is_direct, is_established) {
            (true, _) => Lane::Direct,
            (false, true) => Lane::Established,
            (false, false) => Lane::Other,
        };
        let is_due = self.queues().takes(provider, lane);
        is_due.then(|| Application { announcement: announcement.clone(), lane })
    }

    pub(crate) fn add(&self, Application { announcement, lane }: Application) {
        let mut queues = self.queues();
        if queues.takes(announcement.signer(), lane) {
            let has_missed =
                matches!(queues.asked.get(&announcement.signer()), Some(Asked::Missed(_)));
            queues.asked.insert(announcement.signer(), Asked::Now { has_missed });
            queues.waiting[lane as usize].push_back(announcement);
            self.arrived.notify_one();
        }
    }

    /// Forgets what would keep nobody from being asked, and those that the book has forgotten.
    pub(crate) fn tidy(&self, is_established: impl Fn(PeerKey) -> bool) {
        self.queues().asked.retain(|provider, asked| match asked {
            Asked::Missed(_) => is_established(*provider),
            Asked::Answered(_) => is_established(*provider) && !asked.is_due(false),
            Asked::Now { .. } | Asked::Silent(_) => !asked.is_due(false),
        });
    }

    async fn next(&self) -> Signed<Announcement> {
        loop {
            let first = self.queues().pop();
            match first {
                Some(announcement) => return announcement,
                None => self.arrived.notified().await,
            }
        }
    }
}

/// `caller` has a key and connections of its own, so it gets through only where a buyer would.
pub(crate) async fn keep_vetting(caller: Peer, store: Arc<Store>) {
    let (caller, store) = (&caller, &*store);
    let vet = |announcement: Signed<Announcement>| async move {
        let (provider, asked_at) = (announcement.signer(), Instant::now());
        let has_answered =
            matches!(timeout(ANSWER_TIMEOUT, quote(caller, &announcement)).await, Ok(Ok(())));
        caller.hang_up(provider.peer_id()).await;
        let last = store.applicants.queues().asked.get(&provider).copied();
        let is_excused = matches!(last, Some(Asked::Now { has_missed: false }))
            && store.book().is_established(provider);
        if has_answered || !is_excused {
            store.establish(provider, has_answered.then_some(announcement), now());
        }
        if !has_answered {
            sleep(PAUSE_AFTER_SILENCE.saturating_sub(asked_at.elapsed())).await;
        }
        let asked = match (has_answered, is_excused) {
            (true, _) => Asked::Answered,
            (false, true) => Asked::Missed,
            (false, false) => Asked::Silent,
        };
        store.applicants.queues().asked.insert(provider, asked(Instant::now()));
    };
    let applicants = stream::repeat(()).then(|()| store.applicants.next());
    applicants.for_each_concurrent(AT_ONCE, vet).await;
}

/// Any answer will do: a host that is sold out refuses to quote.
async fn quote(caller: &Peer, announcement: &Signed<Announcement>) -> anyhow::Result<()> {
    let offer = announcement.offers.first().map_or("0".repeat(16), |offer| offer.id.to_string());
    let order =
        json!({ "offer": offer, "seconds": 60, "job": { "wasm": { "base64": EMPTY_MODULE } } });
    let request = Request::post("/v1/leases").header(CONTENT_TYPE, "application/json");
    let request = request.body(Body::from(order.to_string()))?;
    caller.request(&Contact::of(announcement), request).await.map(drop)
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::{Identity, sample};

    use super::*;

    #[tokio::test]
    async fn no_flood_keeps_a_caller_or_an_established_provider_waiting() {
        let applicants = Applicants::default();
        let apply = |number: usize, is_direct: bool, is_established| {
            let by = Identity::from_seed(blake3::hash(&number.to_be_bytes()).as_bytes());
            let it = Signed::sign(&sample::announcement(1, vec![]), &sample::network(), &by);
            let source = is_direct.then(|| by.key().peer_id());
            let form = applicants.form(&it.unwrap(), source, is_established);
            form.map(|form| applicants.add(form)).map(|()| by.key())
        };
        let flood = Vec::from_iter((0..1100).filter_map(|number| apply(number, false, false)));
        let (known, caller) = (apply(2000, false, true), apply(2001, true, false));
        assert_eq!((flood.len(), apply(2001, true, false)), (MAX_WAITING, None));
        let second = apply(2002, true, false).unwrap();
        for expected in [caller.unwrap(), known.unwrap(), flood[0], second, flood[1]] {
            assert_eq!(applicants.next().await.signer(), expected);
        }
    }
}
