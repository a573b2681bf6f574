//! Buys one call from one seller: pays, passes the answer on, and checks the bill.

use std::{
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    body::Bytes,
    http::{HeaderName, HeaderValue, StatusCode},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use gpumart_inference::{Answer, Bill, Biller, Call, Counter};
use gpumart_market::TokenListing;
use gpumart_net::Contact;
use gpumart_payments::{
    Channel, Wallet,
    x402::{self, Header, PaymentRequired},
};
use gpumart_protocol::{B256, PeerKey, Usage, Usdc};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    link::{ANSWER_TIMEOUT, Link, read_error, unreachable},
    payer::{Reservation, TabPayer},
    sellers::Sellers,
    settle::TabPayerEnv,
    tab::SellerTerms,
};
use crate::{
    error::CallError,
    wire::{
        CALL_TIMEOUT, CallNote, MAX_ANSWER_BYTES, MAX_CALL_BYTES, SILENCE_TIMEOUT, event_response,
        json_response,
    },
};

/// How long a stream may take to begin while there is another seller, with no `--max-latency`.
const FIRST_TOKEN_TIMEOUT: Duration = Duration::from_secs(60);
/// A tab's first calls may take this much longer, for the deposit to be mined.
const DEPOSIT_TIME: Duration = Duration::from_secs(30);
/// How long a cancelled call's bill is waited for, and how often the seller is asked meanwhile.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
const CANCEL_EVERY: Duration = Duration::from_millis(250);
/// A call with no limit of its own gets what the budget has left, if that is this many tokens.
const LEAST_LIMIT: u64 = 16;
const SELLER_HEADER: HeaderName = HeaderName::from_static("gpumart-provider");

/// A client's call, with its count.
pub(super) struct Order {
    pub(super) call: Call,
    pub(super) counter: Arc<Counter>,
    pub(super) input: gpumart_inference::Input,
}

/// The way back to a call's client.
pub(super) struct Reply {
    head: Option<oneshot::Sender<Response>>,
    events: Option<mpsc::Sender<Vec<u8>>>,
    /// Cancelled when the client has gone, or the proxy stops.
    pub(super) gone: CancellationToken,
}

impl Reply {
    pub(super) fn new(gone: CancellationToken) -> (Self, oneshot::Receiver<Response>) {
        let (head, response) = oneshot::channel();
        (Self { head: Some(head), events: None, gone }, response)
    }

    pub(super) fn respond(&mut self, seller: Option<PeerKey>, response: impl IntoResponse) {
        let seller = seller.and_then(|it| HeaderValue::try_from(it.to_string()).ok());
        self.head.take().map(|head| {
            head.send((seller.map(|it| [(SELLER_HEADER, it)]), response).into_response())
        });
    }

    async fn send(&mut self, seller: PeerKey, events: Vec<u8>) {
        if self.events.is_none() {
            // One place is always left for the last events.
            let ((sender, mut receiver), watch) =
                (mpsc::channel(2), self.gone.clone().drop_guard());
            self.events = Some(sender);
            let stream = futures::stream::poll_fn(move |context| {
                let _watch = &watch;
                receiver.poll_recv(context)
            });
            self.respond(Some(seller), event_response(stream));
        }
        if let Some(sender) = &self.events
            && let Some(Ok(mut places)) =
                self.gone.run_until_cancelled(sender.reserve_many(2)).await
        {
            places.next().into_iter().zip([events]).for_each(|(place, events)| place.send(events));
        }
    }
}

/// What a purchase needs of the proxy.
pub(super) struct Purchase<'a, E> {
    pub(super) payer: &'a Arc<TabPayer<E>>,
    pub(super) wallet: &'a Wallet,
    pub(super) sellers: &'a Sellers,
    pub(super) order: &'a Order,
    pub(super) listing: &'a TokenListing,
    /// Whether there is another seller to turn to.
    pub(super) has_others: bool,
}

/// What has come back from the seller.
enum Received {
    Refusal(CallError),
    Whole(Bytes),
    /// All of a stream, or as much as there was.
    Stream,
}

impl<E: TabPayerEnv> Purchase<'_, E> {
    fn seller(&self) -> SellerTerms {
        let TokenListing { announcement, offer, .. } = self.listing;
        SellerTerms {
            provider: announcement.signer(),
            addresses: Contact::of(announcement).addresses,
            model: offer.model.clone(),
            prices: offer.prices,
            min_charge: announcement.host.min_charge,
        }
    }

    /// The most tokens of each of its answers.
    fn limit(&self) -> Result<u64, CallError> {
        let (Order { call, input, .. }, offer) = (self.order, &self.listing.offer);
        let limit = call.limit(input.longest, offer.context)?;
        if call.has_limit() {
            return Ok(limit);
        }
        let prompt = offer.prices.charge(Usage { input: input.tokens, ..Usage::default() });
        // One unit is kept back for rounding.
        let left = self.payer.left().saturating_sub(prompt).micros().saturating_sub(1);
        let each = offer.prices.picos(Usage { output: call.choices, ..Usage::default() });
        let affordable =
            (u128::from(left) * 1_000_000).checked_div(each).and_then(|it| it.try_into().ok());
        Ok(limit.min(affordable.unwrap_or(limit).max(LEAST_LIMIT)))
    }

    /// Sends the call unpaid under a new name, which the seller answers with a quote if it would serve it.
    async fn quote(
        &self,
        link: &Link<'_>,
        note: CallNote,
        body: Bytes,
        amount: Usdc,
    ) -> Result<(B256, Channel), CallError> {
        let (name, stream) = (B256::new(rand::random()), link.open().await.map_err(unreachable)?);
        let answer = timeout(
            ANSWER_TIMEOUT * 3,
            Link::call(stream, (name, self.order.call.route), note, None, body),
        )
        .await;
        let answer = answer.map_err(unreachable)?.map_err(unreachable)?;
        let bad = |why: String| CallError::new(StatusCode::BAD_GATEWAY, "bad_quote", why);
        let Some(quote) = answer.headers().get(x402::PAYMENT_REQUIRED) else {
            return Err(if answer.status().as_u16() < 400 {
                bad("the seller gave no quote".into())
            } else {
                read_error(answer).await
            });
        };
        let (quote, pay_to) = (
            PaymentRequired::decode(quote.as_bytes()).map_err(bad)?,
            self.listing.announcement.host.pay_to,
        );
        let channel = self.wallet.open(&quote, pay_to, amount, B256::new(rand::random()));
        Ok((name, channel.map_err(|why| bad(why.to_string()))?))
    }

    /// Fails only if nothing has been sent to the client, so that another seller can be tried.
    pub(super) async fn run(&self, reply: &mut Reply) -> Result<(), CallError> {
        let mut limit = self.limit()?;
        loop {
            match self.run_within(limit, reply).await {
                // Other calls have spent some of the budget while this one waited.
                Err(error) if error.is_spent() && self.limit()? < limit => limit = self.limit()?,
                ended => return ended,
            }
        }
    }

    async fn run_within(&self, limit: u64, reply: &mut Reply) -> Result<(), CallError> {
        let (Order { call, counter, input }, seller) = (self.order, self.seller());
        let ceiling = Usage { input: input.tokens, cached: 0, output: limit * call.choices };
        let mut note = CallNote { id: 0, ceiling, estimated: !counter.is_exact() };
        let (link, body) =
            (Link::to(&self.sellers.peer, &seller), Bytes::from(call.body(&call.model, limit)));
        let quote = |amount| self.quote(&link, note, body.clone(), amount);
        let prepare = async {
            let paid = self.payer.reserve(&seller, ceiling, quote).await?;
            Ok::<_, CallError>((paid, link.open().await.map_err(unreachable)?))
        };
        let (mut paid, stream) =
            reply.gone.run_until_cancelled(prepare).await.ok_or_else(CallError::cancelled)??;
        let payment = self
            .wallet
            .sign(&paid.channel, &paid.promise, &self.wallet.voucher_key(&paid.channel))
            .encode();
        note.id = paid.id;
        paid.cut_at(Usage::default());

        let (is_first, began, first_token_s) =
            (paid.promise.deposit.is_some(), Instant::now(), OnceLock::new());
        let (stop, mut answer) = (reply.gone.child_token(), Answer::to(call));
        let receiving = async {
            let response = Link::call(stream, (paid.name, call.route), note, Some(payment), body)
                .await
                .map_err(unreachable)?;
            if response.headers().contains_key(x402::PAYMENT_RESPONSE) {
                paid.note_funded();
            }
            if !response.status().is_success() {
                return Ok(Received::Refusal(read_error(response).await));
            }
            if !call.is_streamed {
                return axum::body::to_bytes(response.into_body(), MAX_ANSWER_BYTES)
                    .await
                    .map(Received::Whole)
                    .map_err(unreachable);
            }
            let (mut chunks, mut held) = (response.into_body().into_data_stream(), Vec::new());
            while !answer.is_done && !answer.has_failed && held.len() <= MAX_CALL_BYTES {
                let Ok(Some(Ok(chunk))) =
                    timeout(SILENCE_TIMEOUT + ANSWER_TIMEOUT, chunks.next()).await
                else {
                    break;
                };
                held.extend(answer.read_stream(&chunk));
                if answer.has_begun && !stop.is_cancelled() && !held.is_empty() {
                    first_token_s.get_or_init(|| began.elapsed().as_secs_f64());
                    reply.send(seller.provider, std::mem::take(&mut held)).await;
                }
            }
            Ok(Received::Stream)
        };
        let cancelling = async {
            stop.run_until_cancelled(self.run_out_of_time(is_first, &first_token_s)).await;
            stop.cancel();
            let asking = async {
                loop {
                    link.cancel(paid.name, paid.id).await;
                    sleep(CANCEL_EVERY).await;
                }
            };
            let _: Result<(), _> = timeout(CANCEL_TIMEOUT, asking).await;
        };
        let received = tokio::select! {
            received = receiving => received,
            () = cancelling => Err(CallError::cancelled()),
            () = link.send_heartbeats(paid.name, paid.id) => Err(CallError::cancelled()),
        };

        let is_late = stop.is_cancelled() && !reply.gone.is_cancelled();
        let (whole_s, first_token_s) =
            (began.elapsed().as_secs_f64(), first_token_s.get().copied());
        let note_time = |first_token_s, tokens| {
            if !is_first {
                self.sellers.note_time(seller.provider, first_token_s, whole_s, tokens);
            }
        };
        let note_whole =
            |usage: Usage| note_time(first_token_s, usage.output / call.choices.max(1));
        let concluded = self.conclude(paid, received, answer, reply, note_whole);
        if is_late && concluded.is_err() {
            note_time(Some(whole_s), 0);
        }
        let late = || {
            CallError::new(
                StatusCode::GATEWAY_TIMEOUT,
                "timeout",
                format!("the seller had not answered after {whole_s:.1} s"),
            )
        };
        concluded.map_err(|error| if is_late { late() } else { error })
    }

    /// Returns when the seller has had enough time.
    async fn run_out_of_time(&self, is_first: bool, first_token_s: &OnceLock<f64>) {
        let for_first_token = async {
            let wait = match self.order.call.is_streamed && self.has_others {
                true => self.sellers.max_latency.unwrap_or(FIRST_TOKEN_TIMEOUT),
                false => SILENCE_TIMEOUT,
            };
            sleep(wait + DEPOSIT_TIME * is_first.into()).await;
            if first_token_s.get().is_some() {
                pending().await
            }
        };
        let _ = timeout(CALL_TIMEOUT, for_first_token).await;
    }

    /// Books the call, and ends the client's answer. A whole answer is noted before it ends, so that
    /// it counts in the choice for the client's next call.
    fn conclude(
        &self,
        mut paid: Reservation<E>,
        received: Result<Received, CallError>,
        mut answer: Answer,
        reply: &mut Reply,
        note_whole: impl FnOnce(Usage),
    ) -> Result<(), CallError> {
        let (Order { call, counter, input }, seller) =
            (self.order, self.listing.announcement.signer());
        let whole = match received {
            Ok(Received::Refusal(error)) => {
                paid.refuse(error.status == StatusCode::PAYMENT_REQUIRED);
                return Err(error);
            }
            Ok(Received::Whole(whole)) => Some(whole),
            Err(error) if !answer.has_begun => return Err(error),
            _ => None,
        };
        let mut booked = Usage::default();
        let book = |answer: &Answer| {
            booked = match answer
                .stated
                .filter(|_| answer.has_begun && (answer.is_done || answer.has_failed))
            {
                Some(billed) => paid.bill(
                    billed,
                    Usage { input: input.tokens, cached: 0, output: counter.output(call, answer) },
                ),
                None => {
                    let counted = Biller::unchecked(counter, input.tokens, u64::MAX)
                        .bill(counter, call, answer);
                    // A seller that finishes an answer has no reason to claim more than it shows.
                    if answer.is_done {
                        paid.bill(counted, counted)
                    } else {
                        paid.cut_at(counted);
                        counted
                    }
                }
            };
            Bill { usage: booked, prices: self.listing.offer.prices }
        };
        if let Some(whole) = whole {
            let body = answer.read_whole(&whole, book).ok_or_else(broke_off)?;
            self.sellers.note_answer(self.listing, call);
            note_whole(booked);
            reply.respond(Some(seller), json_response(body));
            return Ok(());
        }
        let (bill, events) = ({ book }(&answer), reply.events.take().ok_or_else(broke_off));
        let error = (!answer.is_done).then(if reply.gone.is_cancelled() {
            CallError::cancelled
        } else {
            broke_off
        });
        match &error {
            None => {
                self.sellers.note_answer(self.listing, call);
                note_whole(booked);
            }
            Some(error) if !reply.gone.is_cancelled() => self.sellers.note_failure(seller, error),
            Some(_) => {}
        }
        let _ = events?.try_send(answer.last_events(call, bill, error.map(|it| it.json())));
        Ok(())
    }
}

fn broke_off() -> CallError {
    CallError::new(StatusCode::BAD_GATEWAY, "broke_off", "the seller's answer broke off")
}
