//! The first process of a pod's job. The worker connects by running `bridge` through `exec`. While
//! no link is up, the job keeps running and its output is kept in the `spool`.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use axum::Extension;
use futures::StreamExt;
use gpumart_net::{
    http::{ApiError, tunnel},
    server::{self, accepted},
};
use gpumart_protocol::{Limits, Sales, api::LeaseState, exec::Packet};
use tokio::{
    io::AsyncWriteExt,
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    sync::{Mutex, Notify, mpsc},
    time::{sleep, timeout},
};
use tokio_util::io::SyncIoBridge;

use super::{Init, memory_kills, reply, spool::Spool, standard_streams, stopping};
use crate::{
    file_api::{self, Files, FolderHolder},
    folder::DataFolder,
    internet::Internet,
    link::{
        Reply, Stream, UNPAID_GRACE,
        pod::{Begin, DATA_FOLDER, DISMISSED, Heartbeat, ORPHAN_TIMEOUT_S, Request},
    },
    workdir::{self, Bounds, Uploads, WorkDir, wait_for_growth},
};

/// The socket is abstract, because a job could delete a socket file.
const SOCKET: &str = "\0gpumart";
/// The most running time that goes unbilled when a pod is lost.
const HEARTBEAT_EVERY: Duration = Duration::from_millis(500);

pub(super) struct PodAgent {
    folder: DataFolder,
    spool: Arc<Spool>,
    /// The result of starting the job, with its stdin if it has a command.
    begun: OnceLock<Reply<Option<mpsc::Sender<Packet>>>>,
    input_bytes: Mutex<u64>,
    uploads: Arc<Mutex<Uploads>>,
    contact: Notify,
    quit: Notify,
    is_evicted: AtomicBool,
    grace_s: OnceLock<u64>,
    disk_excess: Arc<OnceLock<String>>,
}

pub(super) async fn run_agent() -> io::Result<()> {
    let folder = DataFolder(DATA_FOLDER.into());
    let agent = Arc::new(PodAgent {
        spool: Spool::open(&folder.log())?,
        folder,
        begun: OnceLock::new(),
        input_bytes: Mutex::new(0),
        uploads: Arc::default(),
        contact: Notify::new(),
        quit: Notify::new(),
        is_evicted: AtomicBool::new(false),
        grace_s: OnceLock::new(),
        disk_excess: Arc::default(),
    });
    let (init, listener) = (Init::new(Some(agent.clone()))?, UnixListener::bind(SOCKET)?);
    let links = accepted(|context| listener.poll_accept(context));
    let mut evicted = signal(SignalKind::terminate())?;
    let ending = async {
        let max_idle = Duration::from_secs(ORPHAN_TIMEOUT_S);
        tokio::select! {
            _ = evicted.recv() => agent.is_evicted.store(true, Relaxed),
            () = async { while timeout(max_idle, agent.contact.notified()).await.is_ok() {} } => {
                let _ = fs::write(agent.folder.join(DISMISSED), "");
            }
        }
        stopping::terminate_all();
        let grace = agent.grace_s.get().map_or(UNPAID_GRACE, |it| Duration::from_secs(*it));
        let _ = timeout(grace, stopping::all_ended()).await;
        // The worker needs a moment to learn why the pod is ending and to read its last output.
        sleep(UNPAID_GRACE).await;
    };
    tokio::select! {
        () = links.for_each_concurrent(None, |link| init.clone().serve(link)) => {}
        () = agent.quit.notified() => {}
        () = ending => {}
    }
    Ok(())
}

pub(super) async fn bridge() -> io::Result<()> {
    // The link must outlast the signal that asks every process to end.
    let _ignored = signal(SignalKind::terminate())?;
    let mut near = tokio::io::split(standard_streams()?);
    let mut far = UnixStream::connect(SOCKET).await?.into_split();
    tokio::select! {
        sent = tokio::io::copy(&mut near.0, &mut far.1) => sent.map(drop),
        sent = tokio::io::copy(&mut far.0, &mut near.1) => sent.map(drop),
    }
}

impl PodAgent {
    pub(super) async fn answer(
        &self,
        init: &Init,
        request: Request,
        mut stream: Stream,
    ) -> io::Result<()> {
        self.contact.notify_one();
        match request {
            Request::Unpack => return unpack(self.folder.work(), stream).await,
            Request::UnpackAt(folder) => return unpack(folder, stream).await,
            Request::Begin(begin) => {
                let begun = self.begun.get_or_init(|| self.begin(init, begin));
                reply(&mut stream, begun.clone().map(drop)).await?;
            }
            Request::Follow(offset) => {
                reply(&mut stream, Ok(())).await?;
                self.spool.follow(offset, &mut stream).await?;
            }
            Request::Input => self.feed(&mut stream).await?,
            Request::Heartbeat { has_notice, knows_exit } => {
                let heartbeat = self.heartbeat(has_notice, knows_exit).await;
                reply(&mut stream, Ok(heartbeat)).await?;
            }
            Request::Files(limits) => {
                reply(&mut stream, Ok(())).await?;
                let (folder, uploads) = (self.folder.clone(), self.uploads.clone());
                let files = Files { folder, limits, uploads, holder: Arc::new(PodVolume) };
                server::serve_one(stream, file_api::routes().layer(Extension(files))).await;
                return Ok(());
            }
            Request::Quit => self.quit.notify_one(),
        }
        stream.shutdown().await
    }

    fn begin(&self, init: &Init, begin: Begin) -> Reply<Option<mpsc::Sender<Packet>>> {
        let Begin { command, mut env, cwd, prefix, limits, grace_s } = begin;
        let _ = grace_s.map(|it| self.grace_s.set(it));
        let excess = self.disk_excess.clone();
        thread::spawn(move || watch_disk(&limits).map(|why| excess.set(why)));
        // Most images expect to run as root, whose home this user cannot write.
        let home = env::var_os("HOME").map(PathBuf::from).unwrap_or_default();
        if rustix::fs::access(&home, rustix::fs::Access::WRITE_OK).is_err() {
            env.entry("HOME".to_owned()).or_insert(format!("{DATA_FOLDER}/home"));
        }
        // Python's `getuser` fails for a uid that has no name in the image.
        for name in ["USER", "LOGNAME"].into_iter().filter(|name| env::var_os(name).is_none()) {
            env.entry(name.to_owned()).or_insert("job".to_owned());
        }
        let Some(streams) = init.start(command, env, cwd).transpose()? else { return Ok(None) };
        tokio::spawn(self.spool.clone().fill(streams.output, prefix, limits.output_mib));
        Ok(Some(streams.input))
    }

    /// Forwards stdin to the job, skipping bytes that an earlier link has already delivered.
    async fn feed(&self, stream: &mut Stream) -> io::Result<()> {
        let mut at = *self.input_bytes.lock().await;
        reply(stream, Ok(at)).await?;
        let Some(Ok(Some(input))) = self.begun.get() else { return Ok(()) };
        while let Packet::Input(bytes) = tunnel::read_packet(stream).await? {
            let mut arrived = self.input_bytes.lock().await;
            let new = bytes.get((*arrived - at) as usize..).unwrap_or_default();
            if bytes.is_empty() || !new.is_empty() {
                let _ = input.send(Packet::Input(new.into())).await;
            }
            at += bytes.len() as u64;
            *arrived = at.max(*arrived);
        }
        Ok(())
    }

    async fn heartbeat(&self, has_notice: bool, knows_exit: bool) -> Heartbeat {
        if let (true, Ok(path)) = (has_notice, Sales::NOTICE_FILE.parse()) {
            let _ = WorkDir::open(&self.folder.work()).and_then(|work| work.reopen(&path));
        }
        let mut state = self.spool.state();
        let exited = state.wait_for(|it| it.exit.is_some() && !knows_exit);
        let _ = timeout(HEARTBEAT_EVERY, exited).await.map(drop);
        let state = *state.borrow();
        let exit = state.exit.map(|(code, at)| (code, at.elapsed().as_millis() as u64));
        Heartbeat {
            exit,
            spooled: state.bytes,
            cpu_us: cpu_us(),
            memory_kills: memory_kills(),
            is_evicted: self.is_evicted.load(Relaxed),
            is_terminating: Some(stopping::is_terminating()),
            is_saving: stopping::is_saving(),
            disk_excess: self.disk_excess.get().cloned(),
        }
    }
}

async fn unpack(folder: PathBuf, mut stream: Stream) -> io::Result<()> {
    reply(&mut stream, Ok(())).await?;
    let mut from = SyncIoBridge::new(stream);
    let unpack = move || (workdir::unpack(&mut from, &folder, u64::MAX), from.into_inner());
    let (unpacked, mut stream) = tokio::task::spawn_blocking(unpack).await?;
    reply(&mut stream, unpacked.map(drop).map_err(|error| error.to_string())).await?;
    stream.shutdown().await
}

/// A pod's volume has its full size from the start, and is served only while its job runs.
struct PodVolume;

#[async_trait::async_trait]
impl FolderHolder for PodVolume {
    fn state(&self) -> LeaseState {
        LeaseState::Running
    }

    fn bounds(&self) -> Result<Bounds, ApiError> {
        Ok(Bounds::CONTAINER)
    }

    /// The pod's network policy decides whether a request gets out.
    fn internet(&self) -> Option<Internet> {
        static INTERNET: OnceLock<Option<Internet>> = OnceLock::new();
        INTERNET.get_or_init(|| Internet::new(None, true).ok()).clone()
    }

    async fn make_room(&self, _: u64) -> Result<(), ApiError> {
        Ok(())
    }
}

/// Returns once the volume exceeds a limit. The kubelet's own limit acts later and loses the files.
fn watch_disk(limits: &Limits) -> io::Result<String> {
    let volume = WorkDir::open(Path::new(DATA_FOLDER))?;
    let mut written = Instant::now();
    loop {
        let measure = || volume.usage(Bounds::CONTAINER).room(limits, Bounds::CONTAINER);
        if let Err(why) = wait_for_growth(&[DATA_FOLDER.into()], &mut written, measure, || false) {
            return Ok(why);
        }
    }
}

fn cpu_us() -> Option<u64> {
    let read = |name| fs::read_to_string(Path::new("/sys/fs/cgroup").join(name)).ok();
    let newer = read("cpu.stat")
        .and_then(|all| all.lines().find_map(|it| it.strip_prefix("usage_usec ")?.parse().ok()));
    newer.or_else(|| Some(read("cpuacct/cpuacct.usage")?.trim().parse::<u64>().ok()? / 1000))
}
