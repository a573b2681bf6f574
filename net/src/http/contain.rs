//! Keeping what a stranger answers from acting as a page of the origin that serves it.

use axum::{
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::Response,
};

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

/// Makes the answer of a job's own server safe to pass on.
pub fn share(answer: &mut Response) {
    let is_kept = |name: &str| {
        SHARE_ANSWER_HEADERS.contains(&name)
            || name.starts_with("access-control-")
            || name.starts_with("mcp-")
    };
    contain(answer, is_kept, SHARE_POLICY);
    let headers = answer.headers_mut();
    // The address is the secret. And nginx, for one, would hold back a stream of events.
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    // A sandboxed page's own requests come from another origin.
    headers.entry(header::ACCESS_CONTROL_ALLOW_ORIGIN).or_insert(HeaderValue::from_static("*"));
}

pub fn contain(answer: &mut Response, is_kept: impl Fn(&str) -> bool, policy: &'static str) {
    let mut headers = only(answer.headers(), is_kept);
    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    }
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    *answer.headers_mut() = headers;
}

pub fn only(headers: &HeaderMap, is_kept: impl Fn(&str) -> bool) -> HeaderMap {
    let kept = headers.iter().filter(|(name, _)| is_kept(name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}
