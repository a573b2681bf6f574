//! The calls that cost money: creating a lease or a volume, and extending it.

use std::sync::Arc;

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Request, State},
    http::{StatusCode, Uri, request::Parts},
    response::{IntoResponse, Response},
};
use gpumart_net::{
    Member,
    http::{ApiError, ConnPriority, base_url, blocking, read_body},
};
use gpumart_payments::{
    PaidResponse, Rejection, VerifiedPayment,
    x402::{self, Header, PaymentRequired},
};
use gpumart_protocol::{
    B256, Wasm,
    api::{CreateLease, ExtendLease, LeaseState, LeaseStatus},
    program::Program,
    volume::CreateVolume,
};
use gpumart_seller::SellerEnv;
use sha2::{Digest, Sha256};

use super::{ApiResult, Leases, PaidLease, parse_json};
use crate::lease::{PayError, VolumeOrder};

/// Fits the largest inline program in base64, plus the largest arguments.
const MAX_CREATE_BYTES: usize = 1 << 20;
const MAX_EXTEND_BYTES: usize = 1024;

/// A request that may carry a payment.
struct PaidCall {
    url: String,
    uri: Uri,
    body: Bytes,
    payment: Option<Vec<u8>>,
}

impl PaidCall {
    async fn read(request: Request, limit: usize) -> ApiResult<Self> {
        let (Parts { uri, headers, .. }, body) = request.into_parts();
        let body = read_body(body, limit).await?;
        let payment = headers.get(x402::PAYMENT_SIGNATURE).map(|it| it.as_bytes().to_vec());
        Ok(Self { url: base_url(&headers) + uri.path(), uri, body, payment })
    }

    /// Identifies this request and its `payment`, so that a repeat is recognized.
    fn digest(&self, payment: &[u8]) -> B256 {
        sha256(&[self.uri.path().as_bytes(), &self.body, payment].map(Sha256::digest).concat())
    }
}

fn sha256(bytes: &[u8]) -> B256 {
    B256::new(Sha256::digest(bytes).into())
}

/// Records a refused request's payment for refund, since anyone may have sent it to the chain.
pub(super) async fn note_unserved(
    State(leases): State<Arc<Leases>>,
    request: Request,
    next: axum::middleware::Next,
) -> Response {
    let payment = request.headers().get(x402::PAYMENT_SIGNATURE).cloned();
    let answer = next.run(request).await;
    if let Some(payment) = payment.filter(|_| !answer.status().is_success())
        && let Err(error) = leases.env.note_unserved(payment.as_bytes()).await
    {
        tracing::warn!("a refused payment could not be looked for: {error:#}");
    }
    answer
}

/// Opens a lease, or quotes one.
#[utoipa::path(
    post, path = "/v1/leases", request_body = CreateLease,
    params(("PAYMENT-SIGNATURE" = Option<String>, Header,
        description = "An x402 v2 payment. Without one, the answer is a 402 with a quote")),
    responses((status = CREATED, body = LeaseStatus)),
)]
pub(super) async fn create(
    State(leases): State<Arc<Leases>>,
    Extension(priority): Extension<ConnPriority>,
    member: Option<Extension<Member>>,
    request: Request,
) -> ApiResult<Response> {
    let headers = request.headers();
    let header = |name| headers.get(name).and_then(|it| it.to_str().ok());
    let payer = header(CreateLease::PAYER_HEADER).and_then(|it| it.parse().ok());
    let min_charge = header(CreateLease::MIN_CHARGE_HEADER).and_then(|it| it.parse().ok());
    let image_bytes = header(CreateLease::IMAGE_BYTES_HEADER).and_then(|it| it.parse().ok());
    let upload_bytes = header(CreateLease::UPLOAD_BYTES_HEADER).and_then(|it| it.parse().ok());
    let call = PaidCall::read(request, MAX_CREATE_BYTES).await?;
    let missed = |error: &ApiError| leases.accounts.note_refusal(error);
    let order = leases.order(parse_json(&call.body)?, sha256(&call.body), min_charge);
    let mut order = order.inspect_err(missed)?;
    if let Some(Extension(member)) = member {
        order.place_for(&member.membership, leases.allocator.borrow().is_by_priority);
    }
    if let Some(wasm) = &order.request.job.wasm {
        check_program(wasm).await?;
    }
    let (payee, amount, seconds) = (&leases.env.payee, order.amount, order.request.seconds);
    let quote = || payee.quote(call.url.clone(), amount, seconds, B256::new(rand::random()));

    let Some(payment) = &call.payment else {
        leases.check_room(&mut order, payer).inspect_err(missed)?;
        if let Some(bytes) = upload_bytes
            && !leases.env.disk.has_spare(bytes).await
        {
            let message = "this host has no room to store that upload until the reserved time";
            return Err(ApiError::conflict("no_disk", message));
        }
        let job = &order.request.job;
        let runtime = leases.env.config.select(job);
        if let (Some(runtime), Some(image), Some(bytes)) = (runtime, &job.image, image_bytes) {
            runtime.check_pull(image, bytes).await?;
        }
        if let Some(bytes @ 1..) = runtime.map(|it| it.check_models(job)).transpose()?
            && !leases.env.disk.has_spare(bytes).await
        {
            return Err(ApiError::conflict(
                "no_disk",
                "this host has no room for the job's models",
            ));
        }
        return Ok(payment_required(quote(), None));
    };
    let open = |payment, request| leases.open(order, payment, request);
    open_paid(&leases, (&call, payment), &priority, open, quote).await
}

async fn open_paid<F: Future<Output = Result<PaidResponse, PayError>>>(
    leases: &Leases,
    (call, payment): (&PaidCall, &[u8]),
    priority: &ConnPriority,
    open: impl FnOnce(VerifiedPayment, B256) -> F,
    quote: impl FnOnce() -> PaymentRequired,
) -> ApiResult<Response> {
    let opened = async {
        // The response holds the token, so digest the whole header: part of it is public on chain.
        let (request, payment) =
            (call.digest(payment), leases.env.payee.authenticate(payment, None)?);
        // Signing is free, so shield only a known lease from floods. A cut-off try leaves one.
        leases.find(payment.channel.lease()).await?.inspect(|_| priority.mark_paid());
        let token = leases.env.token(payment.channel.lease());
        Ok((open(payment, request).await?, token))
    };
    match opened.await {
        Ok((answer, token)) => accepted(StatusCode::CREATED, answer, Some(token)),
        Err(PayError::Payment(rejection)) => Ok(payment_required(quote(), Some(rejection))),
        Err(PayError::Other(error)) => Err(error),
    }
}

/// Opens a volume, or quotes one. It is a lease with a work folder and no job.
#[utoipa::path(
    post, path = "/v1/leases/volume", request_body = CreateVolume,
    params(("PAYMENT-SIGNATURE" = Option<String>, Header,
        description = "An x402 v2 payment. Without one, the answer is a 402 with a quote")),
    responses((status = CREATED, body = LeaseStatus)),
)]
pub(super) async fn create_volume(
    State(leases): State<Arc<Leases>>,
    Extension(priority): Extension<ConnPriority>,
    member: Option<Extension<Member>>,
    request: Request,
) -> ApiResult<Response> {
    let min_charge = request
        .headers()
        .get(CreateLease::MIN_CHARGE_HEADER)
        .and_then(|it| it.to_str().ok()?.parse().ok());
    let call = PaidCall::read(request, MAX_EXTEND_BYTES).await?;
    let wanted: CreateVolume = parse_json(&call.body)?;
    let mut order: VolumeOrder = leases.order_volume(wanted, sha256(&call.body), min_charge)?;
    order.member = member.map(|Extension(it)| it.membership.clone());
    let (payee, amount) = (&leases.env.payee, order.amount);
    let quote = || payee.quote(call.url.clone(), amount, wanted.seconds, B256::new(rand::random()));
    let Some(payment) = &call.payment else {
        leases.check_volume_room(&order).await?;
        return Ok(payment_required(quote(), None));
    };
    let open = |payment, request| leases.open_volume(order, payment, request);
    open_paid(&leases, (&call, payment), &priority, open, quote).await
}

async fn check_program(wasm: &Wasm) -> ApiResult<()> {
    let bad = |why| ApiError::bad_request("bad_program", format!("cannot run the program: {why}"));
    match wasm.inline_bytes().map_err(bad)? {
        Some(file) => blocking(move || Program::read(&file).map(drop).map_err(bad)).await,
        None => Ok(()),
    }
}

/// Buys more time.
#[utoipa::path(
    post, path = "/v1/leases/{id}/extend", security(("lease" = [])),
    params(
        ("id" = gpumart_protocol::LeaseId, Path),
        ("PAYMENT-SIGNATURE" = Option<String>, Header,
            description = "An x402 v2 payment. Without one, the answer is a 402 with a quote"),
    ),
    request_body = ExtendLease,
    responses((status = OK, body = LeaseStatus)),
)]
pub(super) async fn extend(
    State(leases): State<Arc<Leases>>,
    PaidLease(lease): PaidLease,
    request: Request,
) -> ApiResult<Response> {
    let call = PaidCall::read(request, MAX_EXTEND_BYTES).await?;
    let ExtendLease { seconds } = parse_json(&call.body)?;
    let (payee, mut rejection) = (&leases.env.payee, None);
    if let Some(payment) = &call.payment {
        let bought = async {
            let payment = payee.authenticate(payment, Some(&lease.channel))?;
            let request = call.digest(&payment.identity());
            leases.extend(&lease, seconds, payment, request).await
        };
        match bought.await {
            Ok(answer) => return accepted(StatusCode::OK, answer, None),
            Err(PayError::Payment(why)) => rejection = Some(why),
            Err(PayError::Other(error)) => return Err(error),
        }
    }
    let entry = leases.entry(lease.terms.lease).await?;
    let entry = entry.filter(|_| lease.state() != LeaseState::Ended).ok_or_else(ApiError::ended)?;
    let amount = entry.record.quote(seconds, &lease.terms.tariff(), &entry.channel)?;
    leases.accounts.check_more(&entry, seconds, amount, leases.env.now())?;
    Ok(payment_required(payee.quote_renewal(call.url, amount, &entry.channel), rejection))
}

fn accepted(code: StatusCode, answer: PaidResponse, token: Option<String>) -> ApiResult<Response> {
    let status: LeaseStatus = serde_json::from_str(&answer.body).map_err(ApiError::internal)?;
    let header = [(x402::PAYMENT_RESPONSE, answer.header)];
    Ok((code, header, Json(LeaseStatus { token, ..status })).into_response())
}

fn payment_required(mut quote: PaymentRequired, rejection: Option<Rejection>) -> Response {
    let status = StatusCode::PAYMENT_REQUIRED;
    let unpaid = "pay as the PAYMENT-REQUIRED header says";
    let body = match &rejection {
        Some(rejection) => ApiError::new(status, &rejection.code, rejection),
        None => ApiError::new(status, "payment_required", unpaid),
    };
    quote.error = rejection.map(|rejection| rejection.code);
    ([(x402::PAYMENT_REQUIRED, quote.encode())], body).into_response()
}
