//! An OpenAI endpoint that buys each answer from the best seller that will give it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{Path, Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use gpumart_inference::{Call, Route};
use gpumart_market::{TokenDemand, TokenListing};
use gpumart_net::{
    Peer,
    http::{ConnPriority, read_body},
};
use gpumart_payments::Wallet;
use gpumart_protocol::{Usage, Usdc};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    payer::TabPayer,
    purchase::{Order, Purchase, Reply},
    sellers::{Sellers, Steering},
    settle::TabPayerEnv,
};
use crate::{
    error::CallError,
    tokenizer::Tokenizers,
    wire::{MAX_CALL_BYTES, on_text},
};

const MAX_TRIES: usize = 6;
/// A seller that has never answered may refuse a good call, so this many are asked before it is believed.
const MAX_BLAMES: usize = 3;
/// Sellers are compared by the cost of a call whose answer has this many tokens.
const USUAL_ANSWER_TOKENS: u64 = 256;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(20);

/// Which sellers a proxy may use.
#[derive(Debug, Clone, Default)]
pub struct ProxyLimits {
    /// The offers that it accepts. Each call names its own model.
    pub demand: TokenDemand,
    /// The longest that a seller may take to begin 95% of its answers.
    pub max_latency: Option<Duration>,
}

/// Buys calls within a budget.
pub struct Proxy<E> {
    payer: Arc<TabPayer<E>>,
    wallet: Wallet,
    pub(super) sellers: Arc<Sellers>,
    tokenizers: Tokenizers,
    stopping: CancellationToken,
}

impl<E: TabPayerEnv> Proxy<E> {
    /// It makes no request until it has a call.
    pub fn new(
        payer: Arc<TabPayer<E>>,
        wallet: Wallet,
        peer: Peer,
        limits: ProxyLimits,
        tokenizers: Tokenizers,
    ) -> Arc<Self> {
        let sellers = Arc::new(Sellers::new(peer, limits.demand, limits.max_latency));
        Arc::new(Self { payer, wallet, sellers, tokenizers, stopping: CancellationToken::new() })
    }

    /// What its calls have cost.
    pub fn spent(&self) -> Usdc {
        self.payer.spent()
    }

    /// Lets it sign for this much beyond what it has signed for so far, whatever its budget was.
    pub fn allow(&self, more: Usdc) {
        self.payer.allow(more);
    }

    /// Cuts its calls short, and has its tabs settled. Returns how many are not settled after a while.
    pub async fn stop(&self) -> usize {
        self.stopping.cancel();
        self.payer.close_all();
        let settled = async {
            while self.payer.unsettled() > 0 {
                sleep(POLL).await;
            }
        };
        let _ = timeout(SETTLE_TIMEOUT, settled).await;
        self.payer.release().await;
        self.payer.unsettled()
    }

    /// Answers a call in OpenAI's form. Dropping this, or the answer's stream, ends the call.
    pub async fn call(self: &Arc<Self>, route: Route, body: Bytes) -> Response {
        let (own, (mut reply, response)) = (self.clone(), Reply::new(self.stopping.child_token()));
        let watch = reply.gone.clone().drop_guard();
        // The call outlives its client, so that it can be cancelled and its bill read.
        tokio::spawn(async move {
            if let Err(error) = own.buy(route, body, &mut reply).await {
                reply.respond(None, error);
            }
        });
        let response = response.await;
        watch.disarm();
        response.unwrap_or_else(|_| {
            CallError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", "the proxy failed")
                .into_response()
        })
    }

    async fn buy(&self, route: Route, body: Bytes, reply: &mut Reply) -> Result<(), CallError> {
        let call = on_text(body.len(), || Call::read(route, &body))?;
        let (steering, mut offers) =
            (Steering::of(&call)?, self.sellers.offers(&call.model, false).await?);
        offers.iter().map(|it| it.offer.context).max().map(|it| call.check_size(it)).transpose()?;
        let counter =
            self.tokenizers.of(&call.model, offers.iter().all(|it| it.offer.simulated)).await;
        let counter =
            counter.map_err(|why| CallError::new(StatusCode::CONFLICT, "no_tokenizer", why))?;
        let order = Order { input: on_text(body.len(), || counter.input(&call)), call, counter };
        let (Order { call, input, .. }, payer) = (&order, &self.payer);
        let cost = |it: &TokenListing| {
            let output =
                call.limit(input.longest, it.offer.context).unwrap_or(0).min(USUAL_ANSWER_TOKENS)
                    * call.choices;
            let tokens = it.offer.prices.picos(Usage { input: input.tokens, cached: 0, output })
                as f64
                / 1e6;
            tokens + payer.surcharge(it.announcement.signer(), it.announcement.host.min_charge)
        };
        let rank = |offers: &[TokenListing]| {
            self.sellers.rank(
                offers,
                (call, &steering, input.longest),
                |it| payer.accusation(it),
                cost,
            )
        };
        // A seller that has restarted with other addresses or prices is worth another try.
        let version = |it: &TokenListing| {
            let host = &it.announcement.host;
            (it.announcement.signer(), host.addresses.clone(), host.min_charge, it.offer.prices)
        };
        let (mut tried, mut failures, mut is_new) =
            (Vec::new(), Vec::<(_, CallError)>::new(), false);
        while failures.len() < MAX_TRIES {
            let ranked = rank(&offers).map(|all| {
                Vec::from_iter(all.into_iter().filter(|it| !tried.contains(&version(it))))
            });
            let ranked = match ranked {
                Ok(ranked) if !ranked.is_empty() => ranked,
                _ if !std::mem::replace(&mut is_new, true) => {
                    offers = self.sellers.offers(&call.model, true).await?;
                    continue;
                }
                Err(error) if failures.is_empty() => return Err(error),
                _ => break,
            };
            let (listing, seller) = (&ranked[0], ranked[0].announcement.signer());
            let _in_flight = self.sellers.begin(seller);
            let purchase = Purchase {
                payer,
                wallet: &self.wallet,
                sellers: &self.sellers,
                order: &order,
                listing,
                has_others: ranked.len() > 1,
            };
            let error = match purchase.run(reply).await {
                Ok(()) => {
                    failures
                        .iter()
                        .filter(|it| it.1.blames_call())
                        .for_each(|it| self.sellers.note_failure(it.0, &it.1));
                    return Ok(());
                }
                Err(error) if reply.gone.is_cancelled() => return Err(error),
                Err(error) => error,
            };
            let blames = failures.iter().filter(|it| it.1.blames_call()).count() + 1;
            let is_about_seller =
                [CallError::CONTEXT, crate::ModelServer::NO_ROUTE].contains(&&*error.code);
            if error.blames_call()
                && !is_about_seller
                && (self.sellers.has_answered(seller) || blames >= MAX_BLAMES)
            {
                return Err(error);
            }
            // A tab that the seller has closed is opened again, once.
            let may_reopen = error.status == StatusCode::PAYMENT_REQUIRED
                && failures.iter().all(|it| it.0 != seller);
            if !may_reopen {
                tried.push(version(listing));
                if !error.blames_call() && !error.is_spent() {
                    self.sellers.note_failure(seller, &error);
                }
            }
            failures.push((seller, error));
        }
        // What the client can mend comes first.
        let errors = failures.into_iter().rev().map(|it| it.1);
        let error = errors.min_by_key(|it| {
            (!it.blames_call(), !it.is_spent(), it.status == StatusCode::PAYMENT_REQUIRED)
        });
        let mut error = error.unwrap_or_else(CallError::busy);
        // A client would take these for a fault of its own key, or of the route.
        if matches!(error.status.as_u16(), 0..=399 | 401 | 402 | 404) {
            error.status = StatusCode::BAD_GATEWAY;
        }
        Err(error)
    }

    /// OpenAI's routes below `/v1`, for clients that send `api_key`.
    pub fn router(self: &Arc<Self>, api_key: &str) -> Router {
        let mut router =
            Router::new().route("/v1/models", get(models)).route("/v1/models/{*model}", get(model));
        for route in Route::ALL {
            let handler = async move |State(proxy): State<Arc<Self>>, request: Request| {
                Ok::<_, CallError>(
                    proxy.call(route, read_body(request.into_body(), MAX_CALL_BYTES).await?).await,
                )
            };
            router = router.route(&format!("/v1{}", route.path()), post(handler));
        }
        let other = async || {
            CallError::new(
                StatusCode::NOT_FOUND,
                "unknown_url",
                "the routes are chat/completions, completions, embeddings and models",
            )
        };
        let key = blake3::hash(api_key.as_bytes());
        let authorize = move |request: Request, next: Next| async move {
            let shown = request
                .headers()
                .get(header::AUTHORIZATION)
                .and_then(|it| it.to_str().ok()?.split_once(' '));
            // Hashes are compared in constant time.
            if shown.is_none_or(|(_, shown)| blake3::hash(shown.trim().as_bytes()) != key) {
                let message =
                    "send the `api_key` that the proxy printed, as `Authorization: Bearer KEY`";
                return CallError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
                    .into_response();
            }
            request.extensions().get().map(ConnPriority::mark_paid);
            next.run(request).await
        };
        router
            .route("/v1/{*other}", axum::routing::any(other))
            .with_state(self.clone())
            .layer(from_fn(authorize))
    }
}

fn describe(model: &str) -> Value {
    json!({ "id": model, "object": "model", "created": 0, "owned_by": "gpumart" })
}

async fn models<E: TabPayerEnv>(
    State(proxy): State<Arc<Proxy<E>>>,
) -> Result<Json<Value>, CallError> {
    let found = proxy.sellers.search(None).await?;
    let names = BTreeSet::from_iter(
        found.iter().filter(|it| proxy.sellers.is_affordable(it)).map(|it| &*it.offer.model),
    );
    Ok(Json(json!({ "object": "list", "data": Vec::from_iter(names.into_iter().map(describe)) })))
}

async fn model<E: TabPayerEnv>(
    State(proxy): State<Arc<Proxy<E>>>,
    Path(model): Path<String>,
) -> Result<Json<Value>, CallError> {
    proxy.sellers.offers(&model, false).await.map(|_| Json(describe(&model)))
}
