//! The two calls that cost money: creating a lease, and extending it.

use std::sync::Arc;

use axum::{
    Json,
    body::{Body, Bytes},
    extract::State,
    http::{HeaderMap, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use gpumart_node::http::{ApiError, read_body};
use gpumart_payments::{
    Answer, Rejection,
    x402::{self, Header, PaymentRequired},
};
use gpumart_protocol::{
    B256, LeaseId, Limits, Usdc, Wasm,
    api::{CreateLease, ExtendLease, LeaseState, LeaseStatus},
    program::Program,
};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc::error::TrySendError, oneshot};

use super::blocking;
use crate::{
    inventory::free_disk_mib,
    lease::{Command, Lease, Leases, Order, Purchase, Refusal, has_ended, sold_out},
};

/// The largest inline program in base64, with the largest arguments.
const MAX_CREATE_BYTES: usize = 1 << 20;
const MAX_EXTEND_BYTES: usize = 1024;

/// A request that may carry a payment.
struct Call {
    url: String,
    body: Bytes,
    /// The payment, and a digest of the whole request.
    payment: Option<(Vec<u8>, B256)>,
}

impl Call {
    async fn read(
        uri: Uri,
        headers: HeaderMap,
        body: Body,
        limit: usize,
    ) -> Result<Self, ApiError> {
        let body = read_body(body, limit).await?;
        let payment = headers.get(x402::PAYMENT_SIGNATURE).map(|payment| {
            let parts = [uri.path().as_bytes(), &body, payment.as_bytes()].map(Sha256::digest);
            (payment.as_bytes().to_vec(), sha256(&parts.concat()))
        });
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
        Ok(Self {
            url: format!("http://{}{}", host.unwrap_or("gpumart"), uri.path()),
            body,
            payment,
        })
    }

    fn json<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_json::from_slice(&self.body).map_err(|e| ApiError::bad_request("bad_request", e))
    }
}

fn sha256(bytes: &[u8]) -> B256 {
    B256::new(Sha256::digest(bytes).into())
}

pub(super) async fn create(
    State(leases): State<Arc<Leases>>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let call = Call::read(uri, headers, body, MAX_CREATE_BYTES).await?;
    let order = check_order(&leases, &call).await?;
    let tariff = order.offer.tariff(&leases.host, order.request.count);
    let amount = tariff.payment(Usdc::ZERO, order.request.seconds);
    let quote = || leases.payee.quote(call.url.clone(), amount, B256::new(rand::random()));

    let Some((payment, request)) = &call.payment else {
        check_room(&leases, &order)?;
        return Ok(payment_required(quote(), None));
    };
    match open(&leases, order, amount, payment, *request).await {
        Ok((id, answer)) => accepted(StatusCode::CREATED, answer, Some(leases.token(id))),
        Err(Refusal::Payment(rejection)) => Ok(payment_required(quote(), Some(rejection))),
        Err(Refusal::Other(error)) => Err(error),
    }
}

/// Checks what can be checked of a request before it costs anything.
async fn check_order(leases: &Leases, call: &Call) -> Result<Order, ApiError> {
    let request: CreateLease = call.json()?;
    let offer = leases.stock.borrow().offer(request.offer).ok_or_else(|| {
        let message = format!("this host has no offer {}", request.offer);
        ApiError::new(StatusCode::NOT_FOUND, "no_such_offer", message)
    })?;
    let bad = |why: &dyn ToString| ApiError::bad_request("bad_request", why.to_string());
    if request.count == 0 || (offer.slice.is_some() && request.count > 1) {
        return Err(bad(&"a lease has one slice, or one or more whole cards"));
    }
    if !(1..=Limits::MAX_SECONDS).contains(&request.seconds) {
        return Err(bad(&format!("a lease is paid for 1 to {} seconds", Limits::MAX_SECONDS)));
    }
    if matches!(request.job.wasm, Wasm::Path(_)) && !request.hold {
        return Err(bad(&"a program can be uploaded only to a lease with `hold`"));
    }
    request.job.validate().map_err(|error| bad(&error))?;
    let limits = request.job.limits.grant(&offer, request.count).map_err(|error| bad(&error))?;
    if let Some(file) = request.job.wasm.inline_bytes().map_err(|error| bad(&error))? {
        let bad =
            |why| ApiError::bad_request("bad_program", format!("cannot run the program: {why}"));
        blocking(move || Program::read(&file).map_err(bad)).await?;
    }
    Ok(Order { request, request_sha256: sha256(&call.body), offer, limits })
}

fn check_room(leases: &Leases, order: &Order) -> Result<(), ApiError> {
    if order.offer.available < order.request.count {
        return Err(sold_out(&order.offer));
    }
    if free_disk_mib(&leases.folder).map_err(ApiError::internal)? < order.limits.disk_mib {
        return Err(ApiError::conflict(
            "no_disk",
            "this host has too little free disk for the job",
        ));
    }
    Ok(())
}

async fn open(
    leases: &Arc<Leases>,
    order: Order,
    amount: Usdc,
    payment: &[u8],
    request: B256,
) -> Result<(LeaseId, Answer), Refusal> {
    let payment = leases.payee.authenticate(payment, None)?;
    let (id, seconds) = (payment.channel.lease(), order.request.seconds);
    let lease = match leases.find(id).await? {
        Some(lease) => lease,
        None => {
            leases.check(&payment, &payment.channel, amount).await?;
            check_room(leases, &order)?;
            leases.sender.rehearse(&payment).await?;
            leases.admit(order, payment.channel.clone())?
        }
    };
    let answer = buy(leases, &lease, Purchase { request, payment, seconds, opens: true }).await?;
    Ok((id, answer.ok_or_else(Rejection::spent)?))
}

pub(super) async fn extend(
    State(leases): State<Arc<Leases>>,
    lease: Lease,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let call = Call::read(uri, headers, body, MAX_EXTEND_BYTES).await?;
    let ExtendLease { seconds } = call.json()?;
    let entry = async || leases.entry(lease.terms.lease).await?.ok_or_else(has_ended);

    let mut rejection = None;
    if let Some((payment, request)) = call.payment {
        let channel = entry().await?.channel;
        let bought = async {
            let payment = leases.payee.authenticate(&payment, Some(&channel))?;
            buy(&leases, &lease, Purchase { request, payment, seconds, opens: false }).await
        };
        match bought.await {
            Ok(answer) => return accepted(StatusCode::OK, answer.ok_or_else(has_ended)?, None),
            Err(Refusal::Payment(why)) => rejection = Some(why),
            Err(Refusal::Other(error)) => return Err(error),
        }
    }
    if lease.state() == LeaseState::Ended {
        return Err(has_ended());
    }
    let entry = entry().await?;
    let amount = entry.record.price_of(seconds, &lease.terms.tariff(), entry.channel.signed())?;
    Ok(payment_required(leases.payee.quote_more(call.url, amount, &entry.channel), rejection))
}

/// Hands a payment to the lease's task, which finishes with it even if the caller hangs up. Once
/// the lease has ended, only a request that was answered before has an answer.
async fn buy(
    leases: &Leases,
    lease: &Lease,
    purchase: Purchase,
) -> Result<Option<Answer>, Refusal> {
    let ((reply, answer), request) = (oneshot::channel(), purchase.request);
    // No `await` comes between a lease's admission and this, so no new lease is left unpaid.
    if let Err(TrySendError::Full(_)) =
        lease.commands.try_send(Command::Pay(purchase.into(), reply))
    {
        return Err(ApiError::conflict("busy", "too many calls are waiting for this lease").into());
    }
    match answer.await {
        Ok(answer) => answer.map(Some),
        Err(_) => {
            let stored = leases.ledger.answer(lease.terms.lease, request).await;
            Ok(stored.map_err(ApiError::internal)?)
        }
    }
}

fn accepted(code: StatusCode, answer: Answer, token: Option<String>) -> Result<Response, ApiError> {
    let status: LeaseStatus = serde_json::from_str(&answer.body).map_err(ApiError::internal)?;
    let header = [(x402::PAYMENT_RESPONSE, answer.header)];
    Ok((code, header, Json(LeaseStatus { token, ..status })).into_response())
}

fn payment_required(mut quote: PaymentRequired, rejection: Option<Rejection>) -> Response {
    let status = StatusCode::PAYMENT_REQUIRED;
    let body = match &rejection {
        Some(rejection) => ApiError::new(status, &rejection.code, rejection),
        None => {
            ApiError::new(status, "payment_required", "pay as the PAYMENT-REQUIRED header says")
        }
    };
    quote.error = rejection.map(|rejection| rejection.code);
    ([(x402::PAYMENT_REQUIRED, quote.encode())], body).into_response()
}
