//! Middleware that checks membership before every route of a private network.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderName, Method},
    middleware::Next,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_protocol::{Audience, Right};

use crate::{
    http::ApiError,
    members::{Member, Members, REVOCATIONS_ROUTE, refusal},
};

/// The header that carries a member's token.
pub const HEADER: HeaderName = HeaderName::from_static("gpumart-member");

/// On TCP, the header holds a token. On a member's libp2p connection, it names the member that a
/// gateway acts for. The header is removed, so that no job's server sees it.
pub(super) async fn check(
    State(members): State<Arc<Members>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // These routes reveal nothing of the market. The explorer page asks for a token itself.
    let path = request.uri().path();
    if matches!(path, "/" | "/healthz" | "/readyz") || path.starts_with("/explorer/") {
        return Ok(next.run(request).await);
    }
    let right = right_for(request.method(), path);
    let is_for_keepers = is_keepers_call(request.method(), path);
    if let Some(shown) = request.headers_mut().remove(HEADER) {
        let shown = shown.to_str().unwrap_or_default().trim();
        let member = match request.extensions().get::<Member>() {
            Some(gateway) => {
                members.check(gateway, Right::RunNode)?;
                members.admit_introduced(shown)?
            }
            None => {
                let member =
                    members.admit(&BASE64_STANDARD.decode(shown).unwrap_or_default(), None)?;
                members.check(&member, right)?;
                check_audience(member.audience, request.extensions().get().copied())?;
                member
            }
        };
        request.extensions_mut().insert(member);
    }
    let member = request.extensions().get::<Member>().ok_or_else(|| {
        members.not_a_member("a request needs `Gpumart-Member`: see `gpumart network token`")
    })?;
    if !(is_for_keepers && members.check(member, Right::RunNode).is_ok()) {
        members.check(member, right)?;
    }
    Ok(next.run(request).await)
}

/// A server could replay a token that it receives, so each token is valid for one audience only.
fn check_audience(token: Option<Audience>, port: Option<Audience>) -> Result<(), ApiError> {
    let advice = match port {
        _ if token == port => return Ok(()),
        Some(Audience(key)) => {
            format!("this port takes one from `gpumart network token --provider {key}`")
        }
        None => "a node takes one from `gpumart network token`, with no --provider".to_owned(),
    };
    Err(refusal("wrong_audience", format!("this token is for another server: {advice}")))
}

/// The right that a request needs. Any that is not known to be read-only needs `Right::Lease`.
fn right_for(method: &Method, path: &str) -> Right {
    let forwarded = path.strip_prefix("/v1/providers/").and_then(|it| it.get(it.find('/')?..));
    match forwarded.unwrap_or(path) {
        path if path.starts_with("/v1/sync") => Right::RunNode,
        path if path.starts_with("/v1/leases") || path.starts_with("/v1/tabs/") => Right::Lease,
        path if path.starts_with("/v1/shares/") || path.starts_with("/v1/services/") => Right::Read,
        "/v1/bids" | "/v1/quotes" | REVOCATIONS_ROUTE => Right::Read,
        _ if [Method::GET, Method::HEAD].contains(method) => Right::Read,
        _ => Right::Lease,
    }
}

/// A keeper is a node, which may rent nothing, but reads and extends the leases that it keeps.
fn is_keepers_call(method: &Method, path: &str) -> bool {
    path.strip_prefix("/v1/leases/").is_some_and(|rest| match rest.split_once('/') {
        None => method == Method::GET,
        Some((_, route)) => route == "extend",
    })
}
