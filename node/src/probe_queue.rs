//! Which providers are due to be probed, and in what order.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use gpumart_protocol::{Announcement, PeerKey, Signed};
use libp2p::PeerId;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The capacity of each queue. A provider that finds it full is queued at a later announcement.
const MAX_WAITING: usize = 1024;

const AGAIN_AFTER_SILENCE: Duration = Duration::from_secs(120);

const AGAIN_AFTER_ANSWER: Duration = Duration::from_secs(1800);

pub(crate) struct ProbeRequest {
    announcement: Signed<Announcement>,
    priority: Priority,
}

/// Each priority has a queue, and the queues are served round-robin.
#[derive(Clone, Copy, PartialEq)]
enum Priority {
    /// The provider sent it to us itself. That takes a connection, which is too costly for a flood.
    Direct,
    /// These have their own queue, or a flood could keep a dead provider ranked first.
    Established,
    Other,
}

#[derive(Clone, Copy)]
pub(crate) enum ProbeState {
    Now {
        has_missed: bool,
    },
    Answered(Instant),
    /// It is established, and has failed to answer once.
    Missed(Instant),
    Silent(Instant),
}

impl ProbeState {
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
pub(crate) struct Queues {
    pub(crate) asked: HashMap<PeerKey, ProbeState>,
    /// Indexed by [`Priority`].
    waiting: [VecDeque<Signed<Announcement>>; 3],
    turn: usize,
}

impl Queues {
    fn pop(&mut self) -> Option<Signed<Announcement>> {
        (0..self.waiting.len()).find_map(|_| {
            let priority = self.turn;
            self.turn = (priority + 1) % self.waiting.len();
            self.waiting[priority].pop_front()
        })
    }

    fn accepts(&self, provider: PeerKey, priority: Priority) -> bool {
        let is_direct = priority == Priority::Direct;
        self.waiting[priority as usize].len() < MAX_WAITING
            && self.asked.get(&provider).is_none_or(|asked| asked.is_due(is_direct))
    }
}

#[derive(Default)]
pub(crate) struct ProbeQueue {
    pub(crate) queues: Mutex<Queues>,
    arrived: Notify,
}

impl ProbeQueue {
    /// Builds a request, if this announcement's provider is due to be probed.
    pub(crate) fn request(
        &self,
        announcement: &Signed<Announcement>,
        source: Option<PeerId>,
        is_established: bool,
    ) -> Option<ProbeRequest> {
        let provider = announcement.signer();
        // A peer id ends in its key.
        let is_direct = source.is_some_and(|it| it.as_ref().digest().ends_with(provider.bytes()));
        let priority = match (is_direct, is_established) {
            (true, _) => Priority::Direct,
            (false, true) => Priority::Established,
            (false, false) => Priority::Other,
        };
        let is_due = self.queues.lock().accepts(provider, priority);
        is_due.then(|| ProbeRequest { announcement: announcement.clone(), priority })
    }

    pub(crate) fn add(&self, ProbeRequest { announcement, priority }: ProbeRequest) {
        let (mut queues, provider) = (self.queues.lock(), announcement.signer());
        if queues.accepts(provider, priority) {
            let has_missed = matches!(queues.asked.get(&provider), Some(ProbeState::Missed(_)));
            queues.asked.insert(provider, ProbeState::Now { has_missed });
            queues.waiting[priority as usize].push_back(announcement);
            self.arrived.notify_one();
        }
    }

    /// Drops the entries that have stopped delaying a probe, or whose provider has left the book.
    pub(crate) fn tidy(&self, is_established: impl Fn(PeerKey) -> bool) {
        self.queues.lock().asked.retain(|provider, asked| match asked {
            ProbeState::Missed(_) => is_established(*provider),
            ProbeState::Answered(_) => is_established(*provider) && !asked.is_due(false),
            ProbeState::Now { .. } | ProbeState::Silent(_) => !asked.is_due(false),
        });
    }

    pub(crate) async fn next(&self) -> Signed<Announcement> {
        loop {
            let first = self.queues.lock().pop();
            match first {
                Some(announcement) => return announcement,
                None => self.arrived.notified().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::{Identity, sample};

    use super::*;

    #[tokio::test]
    async fn no_flood_keeps_a_caller_or_an_established_provider_waiting() {
        let probe_queue = ProbeQueue::default();
        let apply = |number: usize, is_direct: bool, is_established| {
            let by = Identity::from_seed(blake3::hash(&number.to_be_bytes()).as_bytes());
            let it = Signed::sign(&sample::announcement(1, vec![]), &sample::network(), &by);
            let source = is_direct.then(|| by.key().peer_id());
            let request = probe_queue.request(&it.unwrap(), source, is_established);
            request.map(|request| probe_queue.add(request)).map(|()| by.key())
        };
        let flood = Vec::from_iter((0..1100).filter_map(|number| apply(number, false, false)));
        let (known, caller) = (apply(2000, false, true), apply(2001, true, false));
        assert_eq!((flood.len(), apply(2001, true, false)), (MAX_WAITING, None));
        let second = apply(2002, true, false).unwrap();
        for expected in [caller.unwrap(), known.unwrap(), flood[0], second, flood[1]] {
            assert_eq!(probe_queue.next().await.signer(), expected);
        }
    }
}
