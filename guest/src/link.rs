//! The link between a worker and its container's [`init`](crate::init).
//!
//! It is the container's standard input and output, so it needs no network and works under any
//! runtime. yamux carries streams on it. Each begins with a [`Request`] and a reply, in JSON. The
//! job can take over the far end, so nothing that it sends is trusted once the job has started.

pub mod pod;

use std::{collections::BTreeMap, future::poll_fn, io, path::PathBuf, task::Poll, time::Duration};

use gpumart_net::http::tunnel::Duplex;
use gpumart_protocol::exec::Exec;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot},
};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::{Config, Connection, Mode};

/// Holds, in JSON, the words that start this executable in the container.
pub const SELF_VARIABLE: &str = "GPUMART_INSIDE";
/// The most commands, ssh connections and port connections of one lease, at once.
pub const MAX_STREAMS: usize = 256;
/// yamux ends a connection that passes its count, and counts a stream for a while after its end.
const YAMUX_STREAMS: usize = 2 * MAX_STREAMS;
const YAMUX_WINDOW_BYTES: usize = 192 << 20;
/// The largest arguments and environment, escaped.
const MAX_MESSAGE_BYTES: u32 = 1 << 20;

pub type Stream = Compat<yamux::Stream>;

/// What a stream is for. A worker outlives an upgrade of its daemon, so the forms of `Exec`, `Port`
/// and `Ssh` are part of the lease folder's format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Before any of the image has run. The reply is a [`GuestInfo`].
    Survey { devices: Vec<PathBuf> },
    /// Before the job starts: which processors it has, and whether a file may take its room before it is written.
    Restrain { processors: Vec<usize>, may_preallocate: bool },
    /// Sets up the job's surroundings, and starts its command if it has one. Packets follow.
    Start { command: Vec<String>, env: BTreeMap<String, String>, cwd: PathBuf },
    /// Sends `SIGTERM` to every process. The reply comes once they have ended.
    Terminate,
    /// The reply is how many processes the kernel has killed for memory.
    MemoryKills,
    /// Packets follow.
    Exec(Exec),
    /// The connection's bytes follow.
    Port(u16),
    /// An SSH connection follows.
    Ssh,
    /// What only a pod's first process answers.
    Pod(pod::Request),
}

/// What the container is like from inside.
#[derive(Serialize, Deserialize)]
pub struct GuestInfo {
    /// Who the host takes its root for, and its user and group.
    pub on_host: Option<(u32, (u32, u32))>,
    /// The device number of each node that was asked about, if it could be opened.
    pub devices: Vec<Option<u64>>,
}

/// A reply. The error is in words.
pub type Reply<T> = Result<T, String>;

pub async fn send(to: &mut impl Duplex, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    to.write_all(&[&(json.len() as u32).to_be_bytes()[..], &json].concat()).await?;
    to.flush().await
}

pub async fn receive<T: DeserializeOwned>(from: &mut impl Duplex) -> io::Result<T> {
    let length = from.read_u32().await?;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("a message is oversized"));
    }
    let mut json = vec![0; length as usize];
    from.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

/// Sends a request on a new stream, and reads the reply.
pub async fn ask<T: DeserializeOwned>(
    stream: &mut impl Duplex,
    request: &Request,
) -> io::Result<Reply<T>> {
    send(stream, request).await?;
    receive(stream).await
}

fn connection<T: Duplex>(io: T, mode: Mode) -> Connection<Compat<T>> {
    let mut config = Config::default();
    config.set_max_num_streams(YAMUX_STREAMS).set_split_send_size(64 * 1024);
    config.set_max_connection_receive_window(Some(YAMUX_WINDOW_BYTES));
    Connection::new(io.compat(), config, mode)
}

/// The worker's end, which opens all the streams.
#[derive(Clone)]
pub struct Link(mpsc::Sender<oneshot::Sender<yamux::Stream>>);

impl Link {
    pub fn over(io: impl Duplex) -> Self {
        let (link, mut wanted) = mpsc::channel::<oneshot::Sender<_>>(1);
        let (mut connection, mut next) = (connection(io, Mode::Client), None);
        tokio::spawn(poll_fn(move |context| {
            loop {
                if next.is_none() {
                    match wanted.poll_recv(context) {
                        Poll::Ready(None) => return Poll::Ready(()),
                        Poll::Ready(reply) => next = reply,
                        Poll::Pending => {}
                    }
                }
                if next.is_some()
                    && let Poll::Ready(opened) = connection.poll_new_outbound(context)
                {
                    let (Some(reply), Ok(stream)) = (next.take(), opened) else {
                        return Poll::Ready(());
                    };
                    let _ = reply.send(stream);
                } else if !matches!(
                    std::task::ready!(connection.poll_next_inbound(context)),
                    Some(Ok(_))
                ) {
                    return Poll::Ready(());
                }
            }
        }));
        Self(link)
    }

    pub async fn open(&self) -> io::Result<Stream> {
        let (reply, stream) = oneshot::channel();
        let _ = self.0.send(reply).await;
        Ok(stream.await.map_err(|_| io::Error::other("the container has stopped"))?.compat())
    }

    /// Makes a request after which nothing follows.
    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        ask(&mut self.open().await?, request).await?.map_err(io::Error::other)
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

/// The container's end: hands each stream to `serve`, until the worker is gone.
pub(crate) async fn accept(io: impl Duplex, serve: impl Fn(Stream)) {
    let mut connection = connection(io, Mode::Server);
    while let Some(Ok(stream)) = poll_fn(|context| connection.poll_next_inbound(context)).await {
        serve(stream.compat());
    }
}

/// What a container has between `SIGTERM` and `SIGKILL` when that time is not paid for.
pub const UNPAID_GRACE: Duration = Duration::from_secs(3);

/// Variables that a container's first process must not get from its image. NVIDIA's runtime would
/// hand out other cards by them, and the loader would run the image's code before the meter does.
pub fn is_withheld(name: &str) -> bool {
    is_nvidias(name) || name.starts_with("LD_") || name == "GLIBC_TUNABLES"
}

pub fn is_nvidias(name: &str) -> bool {
    name.starts_with("NVIDIA_")
}
