//! Forwarding lease calls and shared ports to providers. Nothing else is forwarded.
//!
//! What comes back is served from this node's origin, and must not act as a page of it.

use std::time::Duration;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::Response,
};
use gpumart_payments::x402;

use super::{Gateway, provider_url};
use crate::{
    Contact,
    clock::now,
    http::{ApiError, BASE_URL, tunnel},
};

/// A paid call may wait for a slow block. An upload that takes longer must go straight.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(600);
const LEASE_REQUEST_HEADERS: [&str; 5] =
    ["authorization", "content-length", "content-type", "upgrade", x402::PAYMENT_SIGNATURE];
const LEASE_ANSWER_HEADERS: [&str; 5] =
    ["content-length", "content-type", "upgrade", x402::PAYMENT_REQUIRED, x402::PAYMENT_RESPONSE];
/// Headers that speak of the one answer. Others, such as `Set-Cookie` and `Alt-Svc`, bind the whole
/// origin or instruct a proxy in front of us.
const SHARE_ANSWER_HEADERS: [&str; 19] = [
    "accept-ranges",
    "allow",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-length",
    "content-range",
    "content-type",
    "etag",
    "last-modified",
    "location",
    "retry-after",
    "sec-websocket-accept",
    "sec-websocket-extensions",
    "sec-websocket-protocol",
    "upgrade",
    "vary",
    "www-authenticate",
    "x-request-id",
];
/// A shared page may run its scripts, in an origin that is nobody else's.
const SHARE_POLICY: &str =
    "sandbox allow-scripts allow-forms allow-downloads allow-modals allow-popups";

pub(super) async fn lease_call(
    State(gateway): State<Gateway>,
    request: Request,
) -> Result<Response, ApiError> {
    let mut answer =
        forward(&gateway, request, |name| LEASE_REQUEST_HEADERS.contains(&name)).await?;
    let kept = |name: &str| LEASE_ANSWER_HEADERS.contains(&name);
    contain(&mut answer, kept, "sandbox; default-src 'none'");
    Ok(answer)
}

pub(super) async fn share_call(
    State(gateway): State<Gateway>,
    request: Request,
) -> Result<Response, ApiError> {
    // Cookies on this origin belong to whatever else is served from it.
    let sent = |name: &str| !matches!(name, "cookie" | "host" | "proxy-authorization");
    let mut answer = forward(&gateway, request, sent).await?;
    let kept = |name: &str| {
        SHARE_ANSWER_HEADERS.contains(&name)
            || name.starts_with("access-control-")
            || name.starts_with("mcp-")
    };
    contain(&mut answer, kept, SHARE_POLICY);
    let headers = answer.headers_mut();
    // The address is the secret. And nginx, for one, would hold back a stream of events.
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    // A sandboxed page's own requests come from another origin.
    headers.entry(header::ACCESS_CONTROL_ALLOW_ORIGIN).or_insert(HeaderValue::from_static("*"));
    Ok(answer)
}

async fn forward(
    gateway: &Gateway,
    mut request: Request,
    is_sent: impl Fn(&str) -> bool,
) -> Result<Response, ApiError> {
    let caller = tunnel::Caller::of(&mut request);
    let (parts, body) = request.into_parts();
    let target = parts.uri.path_and_query().map_or("", |target| target.as_str());
    let rest = target.trim_start_matches("/v1/providers/");
    let (provider, route) = rest.split_at(rest.find('/').unwrap_or(0));
    let provider = provider.parse().map_err(|error| ApiError::bad_request("bad_path", error))?;
    let climbs = |name: &str| name.to_ascii_lowercase().replace("%2e", ".") == "..";
    if parts.uri.path().split('/').any(climbs) {
        return Err(ApiError::bad_request("bad_path", "only lease calls are forwarded"));
    }
    let contact = gateway.store.book().hosts_of(provider, now()).next().map(Contact::of);
    let unknown =
        || ApiError::new(StatusCode::NOT_FOUND, "no_such_provider", "it is not in the book");
    let contact = contact.ok_or_else(unknown)?;

    let onward = Request::builder().method(parts.method).uri(route);
    let mut onward = onward.body(body).map_err(ApiError::internal)?;
    *onward.headers_mut() = only(&parts.headers, is_sent);
    let base = provider_url(&parts.headers, provider).try_into().map_err(ApiError::internal)?;
    onward.headers_mut().insert(BASE_URL, base);
    let answer =
        tokio::time::timeout(FORWARD_TIMEOUT, gateway.peer.request(&contact, onward)).await;
    let failed = |why: &dyn std::fmt::Display| {
        let message = format!("cannot reach the provider: {why}");
        ApiError::new(StatusCode::BAD_GATEWAY, "unreachable", message)
    };
    tunnel::relay(caller, answer.map_err(|late| failed(&late))?.map_err(|error| failed(&error))?)
}

fn contain(answer: &mut Response, is_kept: impl Fn(&str) -> bool, policy: &'static str) {
    let mut headers = only(answer.headers(), is_kept);
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    }
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    *answer.headers_mut() = headers;
}

fn only(headers: &HeaderMap, is_kept: impl Fn(&str) -> bool) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| is_kept(name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}
