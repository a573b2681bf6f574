//! Makes HTTP requests for a lease, within the limits of its job's own network: public IPv4
//! addresses other than the host's, no mail port, and the lease's bandwidth.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::body::Bytes;
use futures::{Stream, StreamExt};
use gpumart_net::addresses::is_open_to_jobs;
use gpumart_protocol::{
    Hidden,
    remote::{Failure, FailureKind, Part},
};
use parking_lot::Mutex;
use reqwest::{
    Body, Certificate, Client, Response, StatusCode, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    header,
    redirect::Policy,
};
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep_until, timeout},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const STALL_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_REDIRECTS: usize = 5;
const MAX_CONNECTIONS: usize = 32;
const MAIL_PORT: u16 = 25;

/// It reads the same for a name that does not exist, so that none of the host's can be probed for.
#[derive(Debug)]
struct Closed;

impl std::fmt::Display for Closed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("its server has no address that a lease may reach")
    }
}

impl std::error::Error for Closed {}

/// The addresses that are checked are the ones that are dialled, so a name cannot change between.
struct OpenAddresses;

impl Resolve for OpenAddresses {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let all = tokio::net::lookup_host((name.as_str(), 0)).await.into_iter().flatten();
            let open = Vec::<SocketAddr>::from_iter(all.filter(|it| is_open_to_jobs(it.ip())));
            if open.is_empty() {
                Err(Closed.into())
            } else {
                Ok(Box::new(open.into_iter()) as Addrs)
            }
        })
    }
}

/// Checks what never reaches the resolver.
fn is_open(url: &Url) -> bool {
    let address = url.host_str().filter(|_| url.domain().is_none()).map(str::parse::<IpAddr>);
    matches!(url.scheme(), "http" | "https")
        && url.port() != Some(MAIL_PORT)
        && address.is_none_or(|it| it.is_ok_and(is_open_to_jobs))
}

/// The requests of one lease. Its clones share its limits.
#[derive(Clone)]
pub struct Internet {
    client: Client,
    mbps: Option<u32>,
    /// When the bytes so far will have had their time.
    busy_until: Arc<Mutex<Instant>>,
    connections: Arc<Semaphore>,
}

impl Internet {
    /// With `brings_roots`, the usual certificate authorities are trusted even if this machine lists
    /// none, as many images do not.
    pub fn new(mbps: Option<u32>, brings_roots: bool) -> reqwest::Result<Self> {
        let redirects = Policy::custom(|attempt| match is_open(attempt.url()) {
            true if attempt.previous().len() <= MAX_REDIRECTS => attempt.follow(),
            true => attempt.stop(),
            false => attempt.error(Closed),
        });
        let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().filter(|_| brings_roots);
        let client = Client::builder()
            .tls_certs_merge(roots.filter_map(|it| Certificate::from_der(it).ok()))
            .no_proxy()
            .dns_resolver(OpenAddresses)
            .redirect(redirects)
            .referer(false)
            .http1_only()
            .user_agent("gpumart")
            .connect_timeout(CONNECT_TIMEOUT);
        Ok(Self::with(client.build()?, mbps))
    }

    fn with(client: Client, mbps: Option<u32>) -> Self {
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        Self { client, mbps, busy_until: Arc::new(Instant::now().into()), connections }
    }

    /// The same access, with limits of its own.
    pub(crate) fn for_one_lease(&self) -> Self {
        Self::with(self.client.clone(), self.mbps)
    }

    async fn pace(&self, bytes: usize) {
        let Some(mbps) = self.mbps else { return };
        let time = Duration::from_micros(bytes as u64 * 8 / u64::from(mbps.max(1)));
        let until = {
            let mut until = self.busy_until.lock();
            *until = Instant::now().max(*until) + time;
            *until
        };
        sleep_until(until).await;
    }

    /// Fetches a part, and gives each piece to `write` with its offset in the part.
    pub(crate) async fn get<F: Future<Output = io::Result<()>>>(
        &self,
        Part { bytes, url, from, etag, .. }: &Part,
        write: impl Fn(u64, Vec<u8>) -> F,
    ) -> Result<(), Failure> {
        const WRITE_BYTES: usize = 512 << 10;
        let (_turn, mut request) = (self.connections.acquire().await, self.client.get(parse(url)?));
        if let Some(from) = from {
            let last = from.saturating_add(bytes.saturating_sub(1));
            request = request.header(header::RANGE, format!("bytes={from}-{last}"));
        }
        request = etag.iter().fold(request, |it, etag| it.header(header::IF_MATCH, etag));
        let mut answer = check(in_time(request.send()).await?).await?;
        let is_range = answer.status() == StatusCode::PARTIAL_CONTENT;
        let changed = || FailureKind::Changed.because("it has changed since it was listed");
        if answer.content_length().is_some_and(|it| it != *bytes) || (*from > Some(0) && !is_range)
        {
            return Err(changed());
        }
        let (mut written, mut buffer) = (0, Vec::new());
        loop {
            let piece = in_time(answer.chunk()).await?;
            self.pace(piece.as_ref().map_or(0, Bytes::len)).await;
            piece.iter().for_each(|piece| buffer.extend_from_slice(piece));
            let end = written + buffer.len() as u64;
            if end > *bytes || (piece.is_none() && end < *bytes) {
                return Err(changed());
            } else if buffer.len() >= WRITE_BYTES || piece.is_none() {
                let writing =
                    write(std::mem::replace(&mut written, end), std::mem::take(&mut buffer));
                writing
                    .await
                    .map_err(|why| FailureKind::Fatal.because(format!("on the host: {why}")))?;
            }
            if piece.is_none() {
                return Ok(());
            }
        }
    }

    /// Sends `bytes` of content, and returns the answer's `ETag`. If the content ends in a failure,
    /// the request is cut short, and so a bucket stores nothing.
    pub(crate) async fn put(
        &self,
        url: &Hidden,
        bytes: u64,
        content: impl Stream<Item = Result<Vec<u8>, Failure>> + Send + 'static,
    ) -> Result<Option<String>, Failure> {
        let (_turn, moved) = (self.connections.acquire().await, Arc::new(Notify::new()));
        let (own, moves) = (self.clone(), moved.clone());
        let body = content.then(move |piece| {
            let (own, moves) = (own.clone(), moves.clone());
            async move {
                own.pace(piece.as_ref().map_or(0, Vec::len)).await;
                moves.notify_one();
                piece
            }
        });
        let request = self.client.put(parse(url)?).header(header::CONTENT_LENGTH, bytes);
        let answer = tokio::select! {
            answer = request.body(Body::wrap_stream(body)).send() => answer.map_err(explain)?,
            () = async { while timeout(2 * STALL_TIMEOUT, moved.notified()).await.is_ok() {} } => {
                return Err(stalled());
            }
        };
        let answer = check(answer).await?;
        Ok(answer.headers().get(header::ETAG).and_then(|it| it.to_str().ok()).map(Into::into))
    }
}

fn parse(url: &Hidden) -> Result<Url, Failure> {
    url.0.parse().ok().filter(is_open).ok_or_else(|| FailureKind::Fatal.because(Closed))
}

fn stalled() -> Failure {
    FailureKind::Transient.because("its server does not answer")
}

async fn in_time<T>(call: impl Future<Output = reqwest::Result<T>>) -> Result<T, Failure> {
    timeout(STALL_TIMEOUT, call).await.map_err(|_| stalled())?.map_err(explain)
}

fn explain(error: reqwest::Error) -> Failure {
    // A redirect is refused for good, while a name may resolve the next time.
    let kind = if error.is_redirect() { FailureKind::Fatal } else { FailureKind::Transient };
    let error = anyhow::Error::new(error.without_url());
    let own = error.root_cause().downcast_ref::<Failure>().cloned();
    own.unwrap_or_else(|| kind.because(error.root_cause()))
}

/// Turns an error's status, and the code that S3 and its like put in the body, into a failure.
async fn check(mut answer: Response) -> Result<Response, Failure> {
    let status = answer.status();
    if status.is_success() {
        return Ok(answer);
    }
    let body = in_time(answer.chunk()).await.ok().flatten().unwrap_or_default();
    let body = String::from_utf8_lossy(&body);
    let code = body.split_once("<Code>").and_then(|it| it.1.split_once('<')).map(|it| it.0);
    let code = code.filter(|it| it.len() < 64).map(|it| format!(", {it}")).unwrap_or_default();
    let kind = match status.as_u16() {
        400 | 401 | 403 if body.to_lowercase().contains("expired") => {
            return Err(
                FailureKind::Transient.because("its signed URL has expired; is the clock right?")
            );
        }
        404 | 412 | 416 => FailureKind::Changed,
        408 | 429 | 500.. => FailureKind::Transient,
        400 if code.contains("Timeout") => FailureKind::Transient,
        _ => FailureKind::Fatal,
    };
    Err(kind.because(format!("its server answers {status}{code}")))
}
