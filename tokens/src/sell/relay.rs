//! Passes a paid call to the seller's server, and its answer back with the bill.

use std::{
    collections::HashMap,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{body::Bytes, response::Response};
use gpumart_inference::{Answer, Bill, Biller, Call, Counter, Route};
use gpumart_protocol::TokenOffer;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, mpsc},
    time::{Instant, sleep, timeout_at},
};

use super::{env::SystemEnv, presence::Presence, tabs::OpenCall};
use crate::{
    error::CallError,
    server::{ModelServer, failed, read_whole},
    wire::{CALL_TIMEOUT, MAX_CALL_BYTES, event_response, json_response},
};

/// How often a stream's tokens are counted, for the meter on disk.
const COUNT_EVERY: Duration = Duration::from_secs(1);
/// How long a call that is cut short has to take its bill.
const LAST_EVENTS_TIMEOUT: Duration = Duration::from_secs(3);
/// For this long, calls to a route that the server lacks are refused before they open a tab.
const RETRY_ROUTE_AFTER: Duration = Duration::from_secs(60);
/// Calls wait for a slot until there are this many for each, and this many more.
const WAITING_PER_SLOT: usize = 3;
const MORE_WAITING: usize = 32;

/// The server whose tokens are sold.
pub(super) struct Backend {
    pub(super) server: ModelServer,
    pub(super) offer: TokenOffer,
    /// The server's own name for the model.
    served_as: String,
    pub(super) counter: Arc<Counter>,
    /// Whether it serves buyers that have no tokenizer, and so bills no more than their estimates.
    pub(super) allows_estimates: bool,
    /// When the server last said that it lacks a route, or `None` once it has answered there.
    routes: Mutex<HashMap<&'static str, Option<Instant>>>,
    slots: Arc<Semaphore>,
    /// A place for each call that runs or waits.
    places: Arc<Semaphore>,
    /// Tells of a failed call, so that the server's health is checked.
    pub(super) failed: Notify,
    pub(super) is_healthy: AtomicBool,
    warning: Once,
}

impl Backend {
    pub(super) fn new(
        server: ModelServer,
        offer: TokenOffer,
        served_as: String,
        (counter, allows_estimates): (Arc<Counter>, bool),
    ) -> Self {
        let slots = offer.concurrency as usize;
        let [slots, places] = [slots, slots * (1 + WAITING_PER_SLOT) + MORE_WAITING]
            .map(|it| Arc::new(Semaphore::new(it)));
        Self {
            server,
            offer,
            served_as,
            counter,
            allows_estimates,
            routes: Mutex::default(),
            slots,
            places,
            failed: Notify::new(),
            is_healthy: true.into(),
            warning: Once::new(),
        }
    }

    pub(super) fn free(&self) -> u32 {
        self.slots.available_permits() as u32
    }

    /// Refuses a call that could not be served, before any payment is taken for it.
    pub(super) fn check_room(&self, route: Route) -> Result<(), CallError> {
        if self
            .routes
            .lock()
            .get(route.path())
            .copied()
            .flatten()
            .is_some_and(|it| it.elapsed() < RETRY_ROUTE_AFTER)
        {
            return Err(ModelServer::lacks(route));
        }
        if !self.is_healthy.load(Relaxed) {
            return Err(failed("is down"));
        }
        if self.places.available_permits() == 0 { Err(CallError::busy()) } else { Ok(()) }
    }
}

/// One paid call.
pub(super) struct Relay {
    pub(super) backend: Arc<Backend>,
    pub(super) call: Call,
    pub(super) biller: Biller,
    pub(super) answer: Answer,
    /// It is `None` once the call has been billed.
    pub(super) open: Option<OpenCall<SystemEnv>>,
    pub(super) presence: Presence,
    /// Whatever else the call holds until it ends.
    pub(super) held: Vec<Box<dyn Send + Sync>>,
}

impl Relay {
    /// Returns at the answer's first token, so that a failure before that has an HTTP status.
    pub(super) async fn run(mut self, limit: u64) -> Result<Response, CallError> {
        let (cancel, deadline) = (self.presence.cancelled.clone(), Instant::now() + CALL_TIMEOUT);
        let begun = timeout_at(deadline, cancel.run_until_cancelled(self.begin(limit))).await;
        let begun = begun.ok().flatten().ok_or_else(CallError::cancelled)?;
        let begun = begun.inspect_err(|error| {
            // Any other bad call owes the minimum, or strangers could burn the seller's gas for nothing.
            let is_excused = !error.blames_call()
                || [CallError::CONTEXT, ModelServer::NO_ROUTE].contains(&&*error.code);
            self.open.iter_mut().for_each(|it| it.is_excused = is_excused);
            self.answer.has_begun = false;
            if error.code == ModelServer::NO_ROUTE {
                let (mut routes, now) = (self.backend.routes.lock(), Instant::now());
                routes
                    .entry(self.call.route.path())
                    .or_insert(Some(now))
                    .iter_mut()
                    .for_each(|it| *it = now);
            }
            if error.status.is_server_error() {
                tracing::warn!("a call has failed: {error}");
                self.backend.failed.notify_one();
            }
        });
        let (first, stream) = begun?;
        self.backend.routes.lock().insert(self.call.route.path(), None);
        let Some(stream) = stream else { return Ok(json_response(first)) };
        let (events, mut rest) = mpsc::channel(1);
        tokio::spawn(self.pass_on(stream, events, deadline));
        let rest = futures::stream::poll_fn(move |context| rest.poll_recv(context));
        Ok(event_response(futures::StreamExt::chain(futures::stream::iter([first]), rest)))
    }

    /// This is a task of its own, so that a buyer that stops reading cannot keep its tab from closing.
    async fn pass_on(
        mut self,
        mut stream: reqwest::Response,
        events: mpsc::Sender<Vec<u8>>,
        deadline: Instant,
    ) {
        let (cancel, mut counted_at) = (self.presence.cancelled.clone(), Instant::now());
        let passing = async {
            while self.open.is_some()
                && let Ok(place) = events.reserve().await
            {
                place.send(self.next(&mut stream, &mut counted_at).await);
            }
        };
        let overdue = async {
            let _ = timeout_at(deadline, cancel.cancelled()).await;
            cancel.cancel();
            sleep(LAST_EVENTS_TIMEOUT).await;
        };
        tokio::select! {
            () = passing => {}
            () = events.closed() => {}
            () = overdue => {}
        }
    }

    /// Returns a whole answer, or the start of a stream with the rest.
    async fn begin(
        &mut self,
        limit: u64,
    ) -> Result<(Vec<u8>, Option<reqwest::Response>), CallError> {
        let backend = self.backend.clone();
        let place = backend.places.clone().try_acquire_owned().map_err(|_| CallError::busy())?;
        let slot =
            backend.slots.clone().acquire_owned().await.map_err(|_| CallError::cancelled())?;
        self.held.push(Box::new((place, slot)));
        let mut response = backend
            .server
            .call(self.call.route, self.call.is_streamed, self.call.body(&backend.served_as, limit))
            .await?;
        if !self.call.is_streamed {
            let (whole, mut answer) = (read_whole(response).await?, Answer::to(&self.call));
            self.presence.confirm().await;
            let billed = answer.read_whole(&whole, |answer| self.finish(Some(answer)));
            return Ok((billed.ok_or_else(|| failed("gave no answer"))?, None));
        }
        let mut first = Vec::new();
        while !self.answer.has_begun {
            let has_ended =
                self.answer.has_failed || self.answer.is_done || first.len() > MAX_CALL_BYTES;
            let chunk = if has_ended { None } else { self.read_chunk(&mut response).await };
            first.extend(self.answer.read_stream(&chunk.ok_or_else(|| failed("gave no answer"))?));
        }
        Ok((first, Some(response)))
    }

    /// The server's next bytes, once there is a buyer to take them.
    async fn read_chunk(&self, stream: &mut reqwest::Response) -> Option<Bytes> {
        let chunk = stream.chunk().await.ok().flatten()?;
        self.presence.confirm().await;
        Some(chunk)
    }

    /// A stream's next events. The last ones have the bill.
    async fn next(&mut self, stream: &mut reqwest::Response, counted_at: &mut Instant) -> Vec<u8> {
        let error = loop {
            if self.answer.is_done || self.answer.has_failed {
                break self.answer.has_failed.then(|| failed("broke off"));
            }
            // Only now have the events before this been taken.
            if let Some(open) = self.open.as_ref().filter(|_| counted_at.elapsed() >= COUNT_EVERY) {
                open.deliver(self.biller.bill(&self.backend.counter, &self.call, &self.answer));
                *counted_at = Instant::now();
            }
            if self.presence.cancelled.is_cancelled() {
                break Some(CallError::cancelled());
            }
            match self.presence.cancelled.run_until_cancelled(self.read_chunk(stream)).await {
                None => {}
                Some(Some(chunk)) => match self.answer.read_stream(&chunk) {
                    events if events.is_empty() => {}
                    events => return events,
                },
                Some(None) => self.answer.end_stream(),
            }
        };
        let bill = self.finish(None);
        self.answer.last_events(&self.call, bill, error.map(|it| it.json()))
    }

    /// Bills the call and ends it. That must come before the buyer gets the bill, since its next
    /// voucher no longer covers this call's ceiling.
    fn finish(&mut self, whole: Option<&Answer>) -> Bill {
        let (backend, answer) = (&self.backend, whole.unwrap_or(&self.answer));
        let usage = self.biller.bill(&backend.counter, &self.call, answer);
        self.open.take().inspect(|open| open.deliver(usage));
        let lost =
            answer.stated.filter(|it| it.tokens() > usage.tokens() + usage.tokens() / 20 + 8);
        if let Some(stated) = lost.filter(|_| answer.is_done) {
            backend.warning.call_once(|| {
                tracing::warn!(
                    "the server counted {} tokens in a call, and only {} could be billed: check that --tokenizer has the server's own tokenizer and chat template",
                    stated.tokens(),
                    usage.tokens()
                );
            });
        }
        Bill { usage, prices: backend.offer.prices }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.open.is_some() {
            self.finish(None);
        }
    }
}
