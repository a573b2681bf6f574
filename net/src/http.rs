//! HTTP/1.1 on libp2p streams and on TCP. A stream carries one request, which may turn it into a
//! [`tunnel`].

pub mod contain;
mod error;
pub(crate) mod guard;
pub(crate) mod limit;
mod listener;
pub mod openapi;
mod pass;
mod stall;
pub mod transfer;
pub mod tunnel;

use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use anyhow::anyhow;
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{FromRequestParts, Query, Request},
    http::{Extensions, HeaderMap, HeaderName, HeaderValue, StatusCode, header, request::Parts},
    middleware::{from_fn_with_state, map_request},
    response::Response,
};
use futures::{Stream, StreamExt, stream};
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::UnixListener,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_util::compat::FuturesAsyncReadCompatExt;

use self::stall::Impatient;
pub use self::{
    error::ApiError,
    listener::{Client, Listener},
    pass::Pass,
};
use crate::{Inbound, Members};

/// Streams or connections that one listener serves at once. One more ends the oldest that has no
/// [`Pass`], or waits.
const MAX_OPEN_REQUESTS: usize = 1024;
/// The bound on a request's line and headers.
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// The time that a request's head, or a body that is read whole, may take to arrive.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// A failed `accept` means no file descriptors, which only time gives back.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Set by a listener with a public address, or by a gateway: what a client puts before a route.
pub(crate) const BASE_URL: HeaderName = HeaderName::from_static("gpumart-base-url");

/// What the client of a request puts before a route. It goes back to that client alone.
pub fn base_url(headers: &HeaderMap) -> String {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let by_host = || format!("http://{}", text(header::HOST).unwrap_or("localhost"));
    text(BASE_URL).map_or_else(by_host, str::to_owned)
}

/// Serves `router` on a peer's inbound streams.
pub async fn serve_streams(Inbound { mut streams, admitted }: Inbound, router: Router) {
    let members = admitted.as_ref().map(|admitted| admitted.members.clone());
    let streams = stream::poll_fn(move |context| streams.poll_recv(context));
    let streams = streams.map(|(peer, stream)| {
        (stream.compat(), known(admitted.as_ref().and_then(|admitted| admitted.member(peer))))
    });
    serve(streams, router, members, false).await;
}

fn known<T: Clone + Send + Sync + 'static>(fact: Option<T>) -> Extensions {
    let mut facts = Extensions::new();
    fact.into_iter().for_each(|fact| _ = facts.insert(fact));
    facts
}

/// A listener's connections, for ever.
pub fn accepted<T, A>(
    accept: impl Fn(&mut task::Context<'_>) -> Poll<io::Result<(T, A)>>,
) -> impl Stream<Item = T> {
    stream::poll_fn(move |context| accept(context).map(Some)).filter_map(|accepted| async {
        if accepted.is_err() {
            sleep(ACCEPT_PAUSE).await;
        }
        accepted.ok().map(|(connection, _)| connection)
    })
}

/// Serves `router` on a Unix socket.
pub async fn serve_socket(socket: UnixListener, router: Router) {
    let connections = accepted(move |context| socket.poll_accept(context));
    let router = router.layer(map_request(async |request: Request| {
        Pass::be_patient_with(&request);
        request
    }));
    serve(Box::pin(connections.map(|io| (io, Extensions::new()))), router, None, false).await;
}

/// Serves `router` on one connection, for as long as that takes.
pub async fn serve_one(io: impl tunnel::Duplex, router: Router) {
    let _ =
        server(false).serve_connection(TokioIo::new(io), TowerToHyperService::new(router)).await;
}

fn server(keep_alive: bool) -> http1::Builder {
    let mut server = http1::Builder::new();
    server.keep_alive(keep_alive).max_buf_size(MAX_HEAD_BYTES);
    server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
    server
}

/// A connection comes with what is known of its far end: a [`Member`](crate::Member), or a [`Client`].
async fn serve(
    mut connections: impl Stream<Item = (impl tunnel::Duplex, Extensions)> + Unpin,
    router: Router,
    members: Option<Arc<Members>>,
    keep_alive: bool,
) {
    let no_route = async || ApiError::not_found("no such route");
    let no_method = async || {
        ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "bad_method",
            "this route takes other methods",
        )
    };
    let mut router = router.fallback(no_route).method_not_allowed_fallback(no_method);
    if let Some(members) = members {
        router = router.layer(from_fn_with_state(members, guard::check));
    }
    let (service, server) = (TowerToHyperService::new(router), server(keep_alive));

    let (mut requests, mut by_age) = (JoinSet::new(), VecDeque::<(AbortHandle, Pass)>::new());
    while let Some((io, facts)) = connections.next().await {
        while requests.try_join_next().is_some() {}
        by_age.retain(|(task, pass)| !task.is_finished() && !pass.is_granted());
        if requests.len() >= MAX_OPEN_REQUESTS {
            by_age.pop_front().inspect(|(oldest, _)| oldest.abort());
            requests.join_next().await;
        }
        let (service, pass) = (service.clone(), Pass::default());
        let own = pass.clone();
        let service = service_fn(move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(own.clone());
            request.extensions_mut().extend(facts.clone());
            service.call(request)
        });
        let io = TokioIo::new(Impatient::new(io, pass.clone()));
        let serving = server.serve_connection(io, service).with_upgrades();
        let task = requests.spawn(async move {
            if let Err(error) = serving.await {
                tracing::debug!("a request ended early: {error}");
            }
        });
        by_age.push_back((task, pass));
    }
}

/// Sends one request on a connection of its own.
pub async fn exchange<T>(io: T, mut request: Request<Body>) -> anyhow::Result<Response>
where
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection.with_upgrades());
    let headers = request.headers_mut();
    let then = if headers.contains_key(header::UPGRADE) { "upgrade" } else { "close" };
    headers.insert(header::CONNECTION, HeaderValue::from_static(then));
    headers.entry(header::HOST).or_insert(HeaderValue::from_static("gpumart"));
    Ok(sender.send_request(request).await?.map(Body::new))
}

/// Reads a whole body of at most `limit` bytes.
pub async fn read_body(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let broken = |why: &dyn ToString| ApiError::bad_request("bad_body", why.to_string());
    match timeout(READ_TIMEOUT, axum::body::to_bytes(body, limit)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) => Err(match error.into_inner() {
            error if error.is::<http_body_util::LengthLimitError>() => {
                ApiError::oversized(format!("the body is oversized: the limit is {limit} bytes"))
            }
            error => broken(&error),
        }),
        Err(_) => Err(broken(&"the body did not arrive in time")),
    }
}

/// Reads the JSON of a successful answer, of at most `limit` bytes. Any other answer becomes an
/// error that holds its [`ApiError`].
pub async fn read_json<T: DeserializeOwned>(answer: Response, limit: usize) -> anyhow::Result<T> {
    let body = ApiError::check(answer).await?.into_body();
    let bytes = read_body(body, limit).await.map_err(|error| anyhow!(error.to_string()))?;
    serde_json::from_slice(&bytes).map_err(|error| {
        anyhow!("its answer is malformed: {}", gpumart_protocol::printable(&error.to_string()))
    })
}

/// A query string, whose faults are answered in the API's own error format.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|e| ApiError::bad_request("bad_parameter", e))
    }
}

#[cfg(test)]
mod tests {
    use axum::{Extension, routing::get};
    use tokio::{io::duplex, sync::Notify};

    use super::*;

    #[tokio::test]
    async fn a_flood_of_idle_requests_ends_its_own_and_never_a_paid_one() {
        let (begun, done) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let signals = (begun.clone(), done.clone());
        let paid = async move |Extension(pass): Extension<Pass>| {
            pass.grant();
            signals.0.notify_one();
            signals.1.notified().await;
        };
        let router = Router::new().route("/paid", get(paid)).route("/new", get(async || ()));
        let (accept, accepted) = futures::channel::mpsc::unbounded();
        tokio::spawn(serve(accepted, router, None, false));
        let connect = || {
            let (ours, theirs) = duplex(4096);
            accept.unbounded_send((theirs, Extensions::new())).map(|()| ours).unwrap()
        };
        let call = |route| exchange(connect(), Request::get(route).body(Body::empty()).unwrap());

        let paying = tokio::spawn(call("/paid"));
        begun.notified().await;
        let _flood = Vec::from_iter((0..3 * MAX_OPEN_REQUESTS).map(|_| connect()));
        let answer = timeout(READ_TIMEOUT / 2, call("/new")).await;
        assert_eq!(answer.unwrap().unwrap().status(), StatusCode::OK);
        done.notify_one();
        assert_eq!(paying.await.unwrap().unwrap().status(), StatusCode::OK);
    }
}
