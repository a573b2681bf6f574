//! On a private network, what stands before every route.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderName, HeaderValue, Method},
    middleware::Next,
    response::Response,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_protocol::Right;

use super::ApiError;
use crate::{Member, Members, members::spread};

/// Carries a member's token.
pub(crate) const HEADER: HeaderName = HeaderName::from_static("gpumart-member");

/// The header, which is taken out so that no job's server sees it.
#[derive(Clone)]
pub(crate) struct Token(pub(crate) HeaderValue);

/// A token counts before the connection's own member, since a gateway acts for others.
pub(super) async fn check(
    State(members): State<Arc<Members>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    // These say nothing of the market. The page asks for a token itself.
    let path = request.uri().path();
    if matches!(path, "/" | "/healthz" | "/readyz") || path.starts_with("/explorer/") {
        return Ok(next.run(request).await);
    }
    if let Some(token) = request.headers_mut().remove(HEADER) {
        let shown = BASE64_STANDARD.decode(token.as_bytes().trim_ascii()).unwrap_or_default();
        request.extensions_mut().insert(members.admit(&shown, None)?);
        request.extensions_mut().insert(Token(token));
    }
    let member = request.extensions().get::<Member>().ok_or_else(|| {
        members.stranger("a request needs `Gpumart-Member`: see `gpumart network token`")
    })?;
    members.check(member, right_for(request.method(), request.uri().path()))?;
    Ok(next.run(request).await)
}

/// What is not known to only read takes a buyer.
fn right_for(method: &Method, path: &str) -> Right {
    let forwarded = path.strip_prefix("/v1/providers/").and_then(|it| it.get(it.find('/')?..));
    match forwarded.unwrap_or(path) {
        path if path.starts_with("/v1/sync") => Right::RunNode,
        path if path.starts_with("/v1/leases") => Right::Lease,
        path if path.starts_with("/v1/shares/") => Right::Read,
        "/v1/bids" | "/v1/quotes" | spread::ROUTE => Right::Read,
        _ if [Method::GET, Method::HEAD].contains(method) => Right::Read,
        _ => Right::Lease,
    }
}
