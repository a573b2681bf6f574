//! Forwards lease calls, calls on tabs and shared ports to providers. Nothing else is forwarded.

use std::time::Duration;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, Uri},
    response::Response,
};
use gpumart_net::{
    Member,
    http::{
        ApiError, BASE_URL, ConnPriority,
        contain::{self, only},
        read_body, tunnel,
    },
    server::guard,
};
use gpumart_payments::x402;
use gpumart_protocol::api::CreateLease;

use super::{Gateway, provider_url};

/// A paid call may wait for a slow block. An upload that takes longer must bypass the gateway.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_BRIEF_BYTES: usize = 16 * 1024;
const LEASE_REQUEST_HEADERS: [&str; 6] = [
    CreateLease::PAYER_HEADER,
    "authorization",
    "content-length",
    "content-type",
    "upgrade",
    x402::PAYMENT_SIGNATURE,
];
const LEASE_ANSWER_HEADERS: [&str; 5] =
    ["content-length", "content-type", "upgrade", x402::PAYMENT_REQUIRED, x402::PAYMENT_RESPONSE];

const TAB_ANSWER_HEADERS: [&str; 2] = ["retry-after", "x-should-retry"];

type Relayed = Result<Response, ApiError>;

pub(super) async fn lease_call(State(gateway): State<Gateway>, request: Request) -> Relayed {
    let sent = |name: &str| LEASE_REQUEST_HEADERS.contains(&name);
    let mut answer = forward(&gateway, request, sent).await?;
    let kept = |name: &str| LEASE_ANSWER_HEADERS.contains(&name);
    contain::contain(&mut answer, kept, "sandbox; default-src 'none'");
    Ok(answer)
}

/// A client's `Authorization` may be its key for another service, so a seller does not get it.
pub(super) async fn tab_call(State(gateway): State<Gateway>, request: Request) -> Relayed {
    let _busy = ConnPriority::mark_busy(&request);
    let sent =
        |name: &str| ["content-length", "content-type", x402::PAYMENT_SIGNATURE].contains(&name);
    let mut answer = forward(&gateway, request, sent).await?;
    let kept =
        |name: &str| LEASE_ANSWER_HEADERS.contains(&name) || TAB_ANSWER_HEADERS.contains(&name);
    contain::contain(&mut answer, kept, "sandbox; default-src 'none'");
    // nginx would buffer an event stream.
    answer.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(answer)
}

/// Cookies on this origin belong to whatever else is served from it.
pub(super) fn is_for_shares(header: &str) -> bool {
    !matches!(header, "cookie" | "host" | "proxy-authorization")
}

pub(super) fn check_path(uri: &Uri) -> Result<(), ApiError> {
    let climbs = |name: &str| name.to_ascii_lowercase().replace("%2e", ".") == "..";
    match uri.path().split('/').any(climbs) {
        true => Err(ApiError::bad_request("bad_path", "only lease calls are forwarded")),
        false => Ok(()),
    }
}

pub(super) async fn share_call(State(gateway): State<Gateway>, request: Request) -> Relayed {
    let mut answer = forward(&gateway, request, is_for_shares).await?;
    contain::share(&mut answer);
    Ok(answer)
}

async fn forward(gateway: &Gateway, mut request: Request, is_sent: fn(&str) -> bool) -> Relayed {
    ConnPriority::allow_stall(&request);
    let caller = tunnel::Caller::of(&mut request);
    let (parts, body) = request.into_parts();
    let target = parts.uri.path_and_query().map_or("", |target| target.as_str());
    let rest = target.trim_start_matches("/v1/providers/");
    let (provider, route) = rest.split_at(rest.find('/').unwrap_or(0));
    let provider = provider.parse().map_err(|error| ApiError::bad_request("bad_path", error))?;
    check_path(&parts.uri)?;
    let contact = gateway.contact(provider)?;

    // Payments use their own connection. Read their bodies first, so a slow caller holds no stream.
    let call = route.split('?').next().unwrap_or_default().strip_prefix("/v1/leases/");
    let is_brief = call
        .is_some_and(|call| matches!(call.split_once('/'), None | Some((_, "extend" | "start"))));
    let body = if is_brief { read_body(body, MAX_BRIEF_BYTES).await?.into() } else { body };
    let onward = Request::builder().method(parts.method).uri(route);
    let mut onward = onward.body(body).map_err(ApiError::internal)?;
    *onward.headers_mut() = only(&parts.headers, is_sent);
    let base = provider_url(&parts.headers, provider).try_into().map_err(ApiError::internal)?;
    onward.headers_mut().insert(BASE_URL, base);
    if let Some(member) = parts.extensions.get::<Member>() {
        let introduction = member.introduction().try_into().map_err(ApiError::internal)?;
        onward.headers_mut().insert(guard::HEADER, introduction);
    }
    let peer = if is_brief { &gateway.peer } else { gateway.bulk().await? };
    let answer = tokio::time::timeout(FORWARD_TIMEOUT, peer.request(&contact, onward)).await;
    let failed = |why: &dyn std::fmt::Display| {
        let message = format!("cannot reach the provider: {why}");
        ApiError::new(StatusCode::BAD_GATEWAY, "unreachable", message)
    };
    tunnel::relay(caller, answer.map_err(|late| failed(&late))?.map_err(|error| failed(&error))?)
}
