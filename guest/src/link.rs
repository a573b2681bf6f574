//! The link between a worker and its container's [`init`](crate::init).
//!
//! It runs over the container's stdin and stdout, so it needs no network and works under any
//! runtime. yamux multiplexes streams on it, each opening with a JSON [`Request`] and a reply. The
//! job can take over the guest's end, so nothing from there is trusted once the job has started.

pub mod pod;
mod stream;

use std::{collections::BTreeMap, future::poll_fn, io, path::PathBuf, task::Poll, time::Duration};

use futures::ready;
use gpumart_net::http::tunnel::Duplex;
use gpumart_protocol::exec::Exec;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{mpsc, oneshot},
};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};
use yamux::{Config, Connection, Mode};

pub use self::stream::Stream;

/// The variable that holds, as JSON, the command that starts this executable in the container.
pub const SELF_VARIABLE: &str = "GPUMART_INSIDE";

/// The command that has this executable do a task inside its container.
pub(crate) fn own_command(task: &str) -> Vec<String> {
    let own = std::env::var(SELF_VARIABLE).unwrap_or_default();
    let own: Vec<String> = serde_json::from_str(&own).unwrap_or_default();
    own.into_iter().chain([task.to_owned()]).collect()
}

/// The limit on a lease's concurrent commands, ssh connections and port connections.
pub const MAX_STREAMS: usize = 256;
/// yamux closes a connection that exceeds its limit, and closed streams still count for a while.
const YAMUX_STREAMS: usize = 2 * MAX_STREAMS;
const YAMUX_WINDOW_BYTES: usize = 192 << 20;
/// This must fit the largest arguments and environment, JSON-escaped.
const MAX_MESSAGE_BYTES: u32 = 1 << 20;

/// The first message on a stream. A worker outlives an upgrade of its daemon, so the encodings of
/// `Exec`, `Port` and `Ssh` are part of the lease folder's format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Inspects the container before any of the image has run. The reply is a [`GuestInfo`].
    Survey {
        /// The device nodes to try to open.
        devices: Vec<PathBuf>,
    },
    /// Applies restrictions before the job starts.
    Restrain {
        /// The CPUs to pin the job to, as indices into those that it may use.
        processors: Vec<usize>,
        /// Whether large `fallocate` calls are allowed.
        may_preallocate: bool,
    },
    /// Sets the job's environment, and starts its command if it has one. Packets follow.
    Start {
        /// The program and its arguments, or empty for none.
        command: Vec<String>,
        /// Variables to add to the container's.
        env: BTreeMap<String, String>,
        /// The working folder.
        cwd: PathBuf,
    },
    /// Runs a command in the job's own folder and environment, as one task. Packets follow.
    Task {
        /// The program and its arguments.
        command: Vec<String>,
        /// Variables to add to the job's.
        env: BTreeMap<String, String>,
    },
    /// Sends `SIGTERM` to every process. The reply comes once they have ended.
    Terminate,
    /// Ends every process, with `SIGKILL` after this many seconds. The container stays up.
    Quiesce(u64),
    /// Reads a JSON list of paths with their [`Change`]s, and writes them as a layer. Packets follow.
    SaveLayer,
    /// Reads a layer, and applies it. Packets follow.
    ApplyLayer,
    /// The reply is how many processes the kernel has killed for memory.
    MemoryKills,
    /// Runs a command. Packets follow.
    Exec(Exec),
    /// Connects to a port in the container. The connection's bytes follow.
    Port(u16),
    /// An SSH connection follows.
    Ssh,
    /// A request that only a pod's agent answers.
    Pod(pod::Request),
}

/// How a path differs from the container's image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Change {
    /// It is one of the image's own volumes, in which the engine notes no changes.
    Volume,
    /// It is new, with all that is in it.
    Added,
    /// It has changed itself.
    Modified,
    /// It is gone.
    Deleted,
}

/// What init sees from inside the container.
#[derive(Serialize, Deserialize)]
pub struct GuestInfo {
    /// The host uid of the container's root, and the host uid and gid of the job's user.
    pub on_host: Option<(u32, (u32, u32))>,
    /// The device number of each node that was asked about, if it could be opened.
    pub devices: Vec<Option<u64>>,
}

/// A reply, or an error message.
pub type Reply<T> = Result<T, String>;

/// Writes one length-prefixed JSON message.
pub async fn send(to: &mut impl Duplex, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    to.write_all(&[&(json.len() as u32).to_be_bytes()[..], &json].concat()).await?;
    to.flush().await
}

/// Reads one length-prefixed JSON message.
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
    /// Runs a link over `io`, in a background task.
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
                } else if let None | Some(Err(_)) = ready!(connection.poll_next_inbound(context)) {
                    return Poll::Ready(());
                }
            }
        }));
        Self(link)
    }

    /// Opens a new stream.
    pub async fn open(&self) -> io::Result<Stream> {
        let (reply, stream) = oneshot::channel();
        let _ = self.0.send(reply).await;
        stream.await.map(Stream::new).map_err(|_| io::Error::other("the container has stopped"))
    }

    /// Sends a request that has only a reply, and returns that reply.
    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        ask(&mut self.open().await?, request).await?.map_err(io::Error::other)
    }

    /// Returns once the link has closed.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

/// The container's end: hands each stream to `serve`, until the worker is gone.
pub(crate) async fn accept(io: impl Duplex, serve: impl Fn(Stream)) {
    let mut connection = connection(io, Mode::Server);
    while let Some(Ok(stream)) = poll_fn(|context| connection.poll_next_inbound(context)).await {
        serve(Stream::new(stream));
    }
}

/// The time between `SIGTERM` and `SIGKILL` when that time is not paid for.
pub const UNPAID_GRACE: Duration = Duration::from_secs(3);

/// Whether init must not inherit this variable from the image. Such variables could make NVIDIA's
/// runtime expose other cards, or make the loader run the image's code before metering starts.
pub fn is_withheld(name: &str) -> bool {
    is_nvidia_var(name) || name.starts_with("LD_") || name == "GLIBC_TUNABLES"
}

/// Whether NVIDIA's container runtime reads this variable.
pub fn is_nvidia_var(name: &str) -> bool {
    name.starts_with("NVIDIA_")
}
