//! A seller's routes: OpenAI's inference routes below a tab's base URL, and those that end a call or a tab.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json, Router,
    body::HttpBody,
    extract::{Path, Request, State},
    http::{HeaderValue, Method, StatusCode},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use gpumart_inference::{Answer, Biller, Call, Route};
use gpumart_net::{
    Member,
    http::{ConnPriority, Params, base_url, read_body},
};
use gpumart_payments::{
    Rejection,
    x402::{self, Header},
};
use gpumart_protocol::{B256, Tenant, Usage};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{
    env::SystemEnv,
    presence::Presence,
    relay::{Backend, Relay},
    tabs::Tabs,
    task::Refusal,
};
use crate::{
    error::CallError,
    wire::{CallNote, CloseTab, ClosedTab, MAX_CALL_BYTES, SHORT_CALL_BYTES, on_text},
};

/// A shorter name could be guessed.
const MIN_NAME_BYTES: usize = 16;
/// The most bytes of long calls that are read before they are paid for.
const MAX_UNPAID_BYTES: usize = 256 << 20;

type Reply<T = Response> = Result<T, CallError>;

pub(super) struct Api {
    tabs: Arc<Tabs<SystemEnv>>,
    backend: Arc<Backend>,
    /// Cuts every call short.
    stopping: CancellationToken,
    /// The calls that have ids, by their tabs' names and those.
    calls: Mutex<BTreeMap<(B256, u32), Presence>>,
    unpaid_bytes: Semaphore,
    /// Anyone can send long calls, so counting them may take only half of the processors.
    counting: Semaphore,
}

/// Keeps a call cancellable while it lives.
struct Listed(Arc<Api>, (B256, u32));

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.calls.lock().remove(&self.1);
    }
}

pub(super) fn router(
    tabs: Arc<Tabs<SystemEnv>>,
    backend: Arc<Backend>,
    stopping: CancellationToken,
) -> Router {
    let mut router = Router::new()
        .route("/v1/tabs/{name}", delete(close))
        .route("/v1/tabs/{name}/calls/{id}", delete(signal).put(signal))
        .route("/v1/tabs/{name}/v1/models", get(models));
    for route in Route::ALL {
        let handler =
            async move |State(api): State<Arc<Api>>, Path(name): Path<String>, request: Request| {
                api.call(route, hash(&name)?, request).await
            };
        router = router.route(&format!("/v1/tabs/{{name}}/v1{}", route.path()), post(handler));
    }
    let unpaid_bytes = Semaphore::new(MAX_UNPAID_BYTES);
    let counting =
        Semaphore::new(std::thread::available_parallelism().map_or(1, |it| it.get().div_ceil(2)));
    router.with_state(Arc::new(Api {
        tabs,
        backend,
        stopping,
        calls: Mutex::default(),
        unpaid_bytes,
        counting,
    }))
}

fn hash(name: &str) -> Reply<B256> {
    let short = || {
        CallError::new(
            StatusCode::BAD_REQUEST,
            "bad_path",
            format!("a tab's name is {MIN_NAME_BYTES} or more random characters"),
        )
    };
    (name.len() >= MIN_NAME_BYTES)
        .then(|| B256::new(blake3::hash(name.as_bytes()).into()))
        .ok_or_else(short)
}

async fn models(State(api): State<Arc<Api>>) -> Json<Value> {
    let model = json!({ "id": api.backend.offer.model, "object": "model", "created": 0, "owned_by": "gpumart" });
    Json(json!({ "object": "list", "data": [model] }))
}

/// Cancels a call, or takes its heartbeat.
async fn signal(
    State(api): State<Arc<Api>>,
    method: Method,
    Path((name, id)): Path<(String, u32)>,
) -> Reply<StatusCode> {
    let found = api.calls.lock().get(&(hash(&name)?, id)).map(|it| {
        if method == Method::DELETE { it.cancelled.cancel() } else { it.note_heartbeat() }
    });
    Ok(found.map_or(StatusCode::NOT_FOUND, |()| StatusCode::NO_CONTENT))
}

async fn close(
    State(api): State<Arc<Api>>,
    Path(name): Path<String>,
    Params(asked): Params<CloseTab>,
) -> Reply<Json<ClosedTab>> {
    let (name, CloseTab { id, input, cached, output }) = (hash(&name)?, asked);
    api.calls.lock().range((name, 0)..=(name, u32::MAX)).for_each(|it| it.1.cancelled.cancel());
    let charged = api.tabs.close(name, id, Usage { input, cached, output }).await?;
    let unknown =
        || CallError::new(StatusCode::NOT_FOUND, "no_such_tab", "this seller has no such tab");
    Ok(Json(ClosedTab { charged: charged.ok_or_else(unknown)? }))
}

impl Api {
    /// Reads a call, and returns it with the limit of each of its answers and its terms.
    fn read(
        &self,
        route: Route,
        body: &[u8],
        note: Option<CallNote>,
    ) -> Reply<(Call, u64, Biller)> {
        let (call, Backend { offer, counter, .. }) = (Call::read(route, body)?, &*self.backend);
        if !offer.is(&call.model) {
            return Err(CallError::no_model(format!(
                "this seller has only the model {}",
                offer.model
            )));
        }
        call.check_size(offer.context)?;
        let input = counter.input(&call);
        let limit = call.limit(input.longest, offer.context)?;
        let biller = Biller::unchecked(counter, input.tokens, limit * call.choices);
        let Some(note) = note else { return Ok((call, limit, biller)) };
        if note.estimated && !self.backend.allows_estimates {
            let message =
                "this seller counts with the model's tokenizer, so its buyers need it too";
            return Err(CallError::new(StatusCode::CONFLICT, "no_tokenizer", message));
        }
        let differs = || {
            let message = format!(
                "the buyer counts {} tokens in the prompt, and the seller {}: their tokenizers or chat templates differ",
                note.ceiling.input, input.tokens
            );
            CallError::new(StatusCode::CONFLICT, "count_mismatch", message)
        };
        let biller =
            biller.checked((counter, &call), note.ceiling, note.estimated).ok_or_else(differs)?;
        Ok((call, limit, biller))
    }

    async fn call(self: Arc<Self>, route: Route, name: B256, request: Request) -> Reply {
        let busy = ConnPriority::mark_busy(&request);
        let (parts, body) = request.into_parts();
        let bytes =
            body.size_hint().upper().map_or(MAX_CALL_BYTES, |it| MAX_CALL_BYTES.min(it as usize));
        let room = self
            .unpaid_bytes
            .try_acquire_many(bytes.saturating_sub(SHORT_CALL_BYTES) as u32)
            .map_err(|_| CallError::busy())?;
        let body = read_body(body, MAX_CALL_BYTES).await?;
        let note = parts
            .headers
            .get(CallNote::HEADER)
            .map(|it| serde_json::from_slice::<CallNote>(it.as_bytes()))
            .transpose();
        let note = note.map_err(|_| {
            CallError::new(StatusCode::BAD_REQUEST, "bad_header", "its Gpumart-Call is malformed")
        })?;
        let turn =
            if body.len() > SHORT_CALL_BYTES { self.counting.acquire().await.ok() } else { None };
        let (call, limit, biller) = on_text(body.len(), || self.read(route, &body, note))?;
        drop(turn);
        self.backend.check_room(route)?;

        let member = parts.extensions.get::<Member>().map(|it| it.membership.clone());
        let tenant = member.map(|it| Tenant { member: it.name, team: it.team, priority: None });
        let payee = &self.tabs.env.payee;
        let ask = |rejection: Option<Rejection>| {
            let quote =
                self.tabs.quote(name, biller.ceiling, tenant.clone(), B256::new(rand::random()))?;
            let url = base_url(&parts.headers) + parts.uri.path();
            Ok(payment_required(
                payee.quote_tab(url, quote.amount, quote.deposit, quote.nonce),
                rejection,
            ))
        };
        let Some(header) = parts.headers.get(x402::PAYMENT_SIGNATURE) else { return ask(None) };
        let payment = match payee.authenticate(header.as_bytes(), self.tabs.channel(name).as_ref())
        {
            Ok(payment) if payment.channel.scheme() == x402::Scheme::BatchSettlement => payment,
            Ok(it) => {
                return ask(Some(Rejection::new(
                    it.channel.scheme(),
                    "unsupported_scheme",
                    "a tab is paid through the escrow",
                )));
            }
            Err(rejection) => return ask(Some(rejection)),
        };
        let presence = Presence::new(self.stopping.child_token(), note.is_some());
        let listed = note.map(|it| {
            self.calls.lock().insert((name, it.id), presence.clone());
            Listed(self.clone(), (name, it.id))
        });
        let open = match self.tabs.admit(name, &payment, biller.ceiling, tenant.clone()).await {
            Ok(open) => open,
            Err(Refusal::Payment(rejection)) => return ask(Some(rejection)),
            Err(Refusal::Other(error)) => return Err(error),
        };
        drop(room);

        let (charged, answer) = (open.acknowledgement(&payment), Answer::to(&call));
        let (backend, held) = (self.backend.clone(), vec![Box::new((busy, listed)) as _]);
        let relay = Relay { backend, call, biller, answer, open: Some(open), presence, held };
        // A failed call is acknowledged too, since its client must learn that its deposit was taken.
        let mut response = relay.run(limit).await.into_response();
        let acknowledgement =
            HeaderValue::try_from(payee.acknowledge_call(payment.channel.payer(), charged()));
        response.headers_mut().extend(
            acknowledgement
                .ok()
                .map(|it| (axum::http::HeaderName::from_static(x402::PAYMENT_RESPONSE), it)),
        );
        Ok(response)
    }
}

fn payment_required(mut quote: x402::PaymentRequired, rejection: Option<Rejection>) -> Response {
    let status = StatusCode::PAYMENT_REQUIRED;
    let error = match &rejection {
        Some(rejection) => CallError::new(status, &rejection.code, rejection),
        None => {
            CallError::new(status, "payment_required", "pay as the PAYMENT-REQUIRED header says")
        }
    };
    // An x402 client pays once, and then leaves it to the OpenAI client to try again.
    let advice = rejection.as_ref().map(|_| [("x-should-retry", "true")]);
    quote.error = rejection.map(|it| it.code);
    ([(x402::PAYMENT_REQUIRED, quote.encode())], advice, error).into_response()
}
