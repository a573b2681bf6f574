//! Summarizes a node's messages as a set that Negentropy can compare, and serves that set.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::State, routing::post};
use gpumart_market::Book;
use gpumart_net::{
    clock::now,
    http::{ApiError, read_body},
};
use gpumart_protocol::MAX_MESSAGE_BYTES;
use negentropy::{ID_SIZE, Id, Negentropy, NegentropyStorageVector};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking};

use crate::store::Store;

pub(super) const COMPARE: &str = "/v1/sync";
pub(super) const FETCH: &str = "/v1/sync/messages";
pub(super) const MAX_FRAME_BYTES: usize = 512 << 10;
/// The most messages in one request. They come to 8 MiB at most.
pub(super) const MAX_FETCHED: usize = 512;
/// A summary is used for this many times as long as it took to make.
const REUSE: u32 = 20;

/// A message's id is the first half of its signature. Only the signer could have chosen it, and it
/// takes no hashing.
pub(super) fn id_of(message: &[u8]) -> Option<Id> {
    Some(Id::from_byte_array(*message.get(2 + 32..)?.first_chunk()?))
}

pub(super) struct Summary {
    /// Ordered by expiry, which groups the likely differences: the newest and the nearly expired.
    pub(super) items: NegentropyStorageVector,
    pub(super) messages: HashMap<Id, Arc<[u8]>>,
}

impl Summary {
    fn of(held: Vec<(u64, Arc<[u8]>)>) -> Self {
        let mut items = NegentropyStorageVector::with_capacity(held.len());
        let mut messages = HashMap::with_capacity(held.len());
        for (expires_at, bytes) in held {
            let id = id_of(&bytes).expect("it has a signature");
            items.insert(expires_at, id).expect("it is not sealed");
            messages.insert(id, bytes);
        }
        items.seal().expect("it is not sealed");
        Self { items, messages }
    }

    pub(super) fn comparison(&self) -> Negentropy<'_, NegentropyStorageVector> {
        Negentropy::borrowed(&self.items, MAX_FRAME_BYTES as u64)
            .expect("the limit is large enough")
    }
}

fn held(book: &Book, now: u64) -> Vec<(u64, Arc<[u8]>)> {
    let hosts = book.announcements(None, now).map(|it| (it.expires_at, it.shared_bytes()));
    let verdicts = book.verdicts().list(None, now).map(|it| (it.expires_at, it.shared_bytes()));
    let bids = book.bids.list(None, now).map(|it| (it.expires_at, it.shared_bytes()));
    hosts.chain(verdicts).chain(bids).collect()
}

/// Caches the latest summary, so that making summaries takes a bounded share of the time.
pub(crate) struct Summaries {
    pub(super) store: Arc<Store>,
    /// The latest summary, and when it goes stale.
    newest: Mutex<Option<(Instant, Arc<Summary>)>>,
    /// Serves one request at a time, since anyone may ask for a comparison of the whole set.
    serving: Arc<Semaphore>,
}

impl Summaries {
    pub(crate) fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { store, newest: Mutex::default(), serving: Semaphore::new(1).into() })
    }

    /// Blocks while it makes a new summary, if the latest is stale.
    pub(super) fn current(&self) -> Arc<Summary> {
        let mut newest = self.newest.lock();
        newest.take_if(|(stale_at, _)| *stale_at <= Instant::now());
        let make = || {
            let (began, held) = (Instant::now(), held(&self.store.book(), now()));
            let summary = Arc::new(Summary::of(held));
            (began + (began.elapsed() * REUSE).min(Duration::from_secs(10)), summary)
        };
        newest.get_or_insert_with(make).1.clone()
    }

    pub(crate) fn router(self: &Arc<Self>) -> Router {
        let routes = Router::new().route(COMPARE, post(compare));
        routes.route(FETCH, post(fetch)).with_state(self.clone())
    }

    async fn serve<T: Send + 'static>(
        self: Arc<Self>,
        answer: impl FnOnce(&Summary) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        // Hold the permit until the work ends, even if the caller disconnects.
        let turn = self.serving.clone().acquire_owned().await;
        let work = move || (answer(&self.current()), turn).0;
        spawn_blocking(work).await.map_err(ApiError::internal)
    }
}

async fn compare(State(summaries): State<Arc<Summaries>>, body: Body) -> Result<Vec<u8>, ApiError> {
    let frame = read_body(body, MAX_FRAME_BYTES).await?;
    let answer = summaries.serve(move |summary| summary.comparison().reconcile(&frame)).await?;
    answer.map_err(|error| ApiError::bad_request("bad_body", error))
}

/// Streams each message after its length, a big-endian u16. They are copied only as they are read,
/// so a caller that reads nothing holds little memory.
async fn fetch(State(summaries): State<Arc<Summaries>>, body: Body) -> Result<Body, ApiError> {
    let ids = read_body(body, MAX_FETCHED * ID_SIZE).await?;
    let gather = move |summary: &Summary| {
        let ids = ids.as_chunks().0.iter().map(|id| Id::from_byte_array(*id));
        Vec::from_iter(ids.filter_map(|id| summary.messages.get(&id).cloned()))
    };
    let mut messages = summaries.serve(gather).await?.into_iter();
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        while let Some(message) =
            (chunk.len() < MAX_MESSAGE_BYTES).then(|| messages.next()).flatten()
        {
            chunk.extend((message.len() as u16).to_be_bytes());
            chunk.extend_from_slice(&message);
        }
        (!chunk.is_empty()).then_some(Ok::<_, Infallible>(chunk))
    });
    Ok(Body::from_stream(futures::stream::iter(chunks)))
}
