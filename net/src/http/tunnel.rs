//! A request that becomes a stream of bytes in both directions, by HTTP's `Upgrade`.

use std::io;

use anyhow::ensure;
use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use gpumart_protocol::exec::{MAX_PACKET_BYTES, Packet};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::Semaphore,
};

use super::ApiError;

/// The `Upgrade` header of the lease API's tunnels.
pub const PROTOCOL: &str = "tcp";
const BUFFER_BYTES: usize = 64 * 1024;
/// A tunnel does not count as one of its listener's open requests, so it needs its own limit.
static OPEN: Semaphore = Semaphore::const_new(4096);

/// A bidirectional byte stream.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

/// A client that has asked for a tunnel.
pub struct Caller(OnUpgrade);

impl Caller {
    /// The caller of this request, if it asks for a tunnel.
    pub fn of(request: &mut Request) -> Option<Self> {
        request.extensions_mut().remove().map(Self)
    }

    /// Like [`Self::of`], for [`PROTOCOL`] only. Some clients offer HTTP/2 with every request.
    pub fn of_ours(request: &mut Request) -> Option<Self> {
        let protocol = request.headers().get(header::UPGRADE)?.as_bytes();
        protocol.eq_ignore_ascii_case(PROTOCOL.as_bytes()).then(|| Self::of(request))?
    }

    /// Joins the caller to `far`, and returns the 101 response.
    pub fn accept(self, far: impl Duplex) -> Result<Response, ApiError> {
        self.connect(async { Ok(far) })?;
        let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
        Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
    }

    fn connect<T: Duplex>(
        self,
        far: impl Future<Output = hyper::Result<T>> + Send + 'static,
    ) -> Result<(), ApiError> {
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "busy", "too many tunnels");
        let slot = OPEN.try_acquire().map_err(full)?;
        tokio::spawn(async move {
            if let Ok((near, far)) = tokio::try_join!(self.0, far) {
                let _ = join(TokioIo::new(near), far).await;
            }
            drop(slot);
        });
        Ok(())
    }
}

/// Passes on another server's answer. If that opens a tunnel, the caller is joined to it.
pub fn relay(caller: Option<Caller>, mut answer: Response) -> Result<Response, ApiError> {
    let is_tunnel = answer.status() == StatusCode::SWITCHING_PROTOCOLS;
    for hop in [header::CONNECTION, header::TRANSFER_ENCODING] {
        answer.headers_mut().remove(hop);
    }
    if is_tunnel {
        let unasked = || ApiError::new(StatusCode::BAD_GATEWAY, "bad_answer", "unexpected upgrade");
        let far = upgrade::on(&mut answer);
        caller.ok_or_else(unasked)?.connect(async { far.await.map(TokioIo::new) })?;
        answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    }
    Ok(answer)
}

/// Returns the client's end of the tunnel that a response opens.
pub async fn open(answer: Response) -> anyhow::Result<impl Duplex> {
    let answer = ApiError::check(answer).await?;
    ensure!(answer.status() == StatusCode::SWITCHING_PROTOCOLS, "the provider opened no tunnel");
    Ok(TokioIo::new(upgrade::on(answer).await?))
}

/// Copies each to the other, until both have finished or one fails.
pub async fn join(mut a: impl Duplex, mut b: impl Duplex) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(&mut a, &mut b, BUFFER_BYTES, BUFFER_BYTES).await?;
    Ok(())
}

/// Reads the next packet of a command's tunnel.
pub async fn read_packet(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Packet> {
    let mut header = [0; 5];
    from.read_exact(&mut header).await?;
    let [kind, length @ ..] = header;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_PACKET_BYTES {
        return Err(io::Error::other("a packet is oversized"));
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).await?;
    Packet::decode(kind, bytes).map_err(io::Error::other)
}

/// Writes a packet and flushes it.
pub async fn write_packet(to: &mut (impl AsyncWrite + Unpin), packet: &Packet) -> io::Result<()> {
    to.write_all(&packet.encode()).await?;
    to.flush().await
}
