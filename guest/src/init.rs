//! The first process of every container: this same executable, mounted into it.
//!
//! It starts the job, and serves the lease's commands, ports and ssh over its [`link`], so an image
//! needs no shell, sshd or network for them. It has no more privileges than the job. If the worker
//! dies, the link closes and this exits, so no container runs unmetered. In a pod it runs as the
//! `pod_agent`, which keeps running when a link drops.

mod layer;
mod models;
mod pod_agent;
mod process;
mod restrictions;
mod sftp;
mod spool;
mod ssh;
mod stopping;

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use gpumart_net::http::tunnel;
use gpumart_protocol::{
    Job,
    exec::{self, Packet},
    log,
};
use rustix::process::{getgid, getuid};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, unix::pipe},
    time::{sleep, timeout},
};

use self::{
    pod_agent::PodAgent,
    process::{Children, Launch, ProcessIo},
};
use crate::{
    link::{self, GuestInfo, Reply, Request, SELF_VARIABLE, Stream, pod::DATA_FOLDER},
    workdir,
};

/// How long to wait for a job's last output to reach the worker.
const LAST_OUTPUT: Duration = Duration::from_millis(250);
/// The cgroup v2 and v1 files that count OOM kills.
const MEMORY_EVENTS: [&str; 2] =
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];

/// A helper mode of this executable inside a container. With no task, it serves as init.
#[derive(Debug, Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum InitTask {
    /// Serve SFTP on the standard streams.
    Sftp,
    /// Be the first process of a pod's job.
    Reside,
    /// Connect the standard streams to the pod's first process.
    Bridge,
    /// Write a pod's work folder to standard output.
    Pack,
    /// Write the container's changes to standard output.
    SaveLayer,
    /// Apply the changes on standard input.
    ApplyLayer,
}

/// Serves a container, or does a task, and exits.
pub fn run(task: Option<InitTask>) -> ! {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let served = runtime.and_then(|runtime| {
        match task {
            None => runtime.block_on(serve()),
            Some(InitTask::Sftp) => runtime.block_on(sftp::serve()),
            Some(InitTask::Reside) => runtime.block_on(pod_agent::run_agent()),
            Some(InitTask::Bridge) => runtime.block_on(pod_agent::bridge()),
            Some(InitTask::SaveLayer) => layer::save_own(),
            Some(InitTask::ApplyLayer) => layer::apply(Path::new("/"), io::stdin()),
            Some(InitTask::Pack) => {
                let output = File::from(rustix::stdio::stdout().try_clone_to_owned()?);
                // Its input is one line: how many bytes there is room for.
                let room = io::stdin().lines().next().transpose()?.unwrap_or_default();
                let room = room.parse().map_err(io::Error::other)?;
                workdir::pack(&Path::new(DATA_FOLDER).join("work"), output, room)
            }
        }?;
        std::process::exit(0)
    });
    let Err(error): io::Result<std::convert::Infallible> = served;
    eprintln!("gpumart cannot serve the container: {error}");
    std::process::exit(1)
}

async fn serve() -> io::Result<()> {
    let (io, init) = (standard_streams()?, Init::new(None)?);
    let stopped = stopping::engine_stop_signal()?;
    // When the engine stops the container, let the job save its work before the link closes.
    let ending = async {
        stopped.await;
        stopping::terminate_all();
        stopping::all_ended().await;
        sleep(LAST_OUTPUT).await;
    };
    tokio::select! { () = init.serve(io) => {} () = ending => {} }
    Ok(())
}

/// Takes over stdin and stdout for the link, so that no child can write to it.
fn standard_streams() -> io::Result<impl tunnel::Duplex> {
    let input = pipe::Receiver::from_owned_fd_unchecked(dup_nonblock(rustix::stdio::stdin())?)?;
    let output = pipe::Sender::from_owned_fd_unchecked(dup_nonblock(rustix::stdio::stdout())?)?;
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stdout(&nothing)?;
    Ok(tokio::io::join(input, output))
}

/// Duplicates a descriptor as non-blocking and close-on-exec.
fn dup_nonblock(fd: impl std::os::fd::AsFd) -> io::Result<OwnedFd> {
    let copy = fd.as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&copy, true)?;
    Ok(copy)
}

struct Init {
    children: Arc<Children>,
    job_env: OnceLock<JobEnv>,
    pod_agent: Option<Arc<PodAgent>>,
}

struct JobEnv {
    env: BTreeMap<OsString, OsString>,
    cwd: PathBuf,
}

impl Init {
    fn new(pod_agent: Option<Arc<PodAgent>>) -> io::Result<Arc<Self>> {
        // Newer engines allow only 1,024 open files, too few for data loaders and servers.
        gpumart_net::raise_file_limit();
        Ok(Arc::new(Self { children: Children::adopt()?, job_env: OnceLock::new(), pod_agent }))
    }

    async fn serve(self: Arc<Self>, link: impl tunnel::Duplex) {
        link::accept(link, |stream| _ = tokio::spawn(self.clone().answer(stream))).await;
    }

    fn start(
        &self,
        command: Vec<String>,
        env: BTreeMap<String, String>,
        cwd: PathBuf,
    ) -> Option<Reply<ProcessIo>> {
        let cwd = &self.job_env.get_or_init(|| JobEnv::new(env, cwd)).cwd;
        let launch = Launch { is_job: true, cwd, ..self.launch(command) };
        (!launch.command.is_empty()).then(|| self.children.spawn(launch))
    }

    async fn answer(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        match link::receive(&mut stream).await? {
            Request::Survey { devices } => reply(&mut stream, Ok(survey(&devices))).await?,
            Request::Restrain { processors, may_preallocate } => {
                let done = restrictions::apply(&processors, may_preallocate);
                reply(&mut stream, done.map_err(|error| error.to_string())).await?;
            }
            Request::Start { command, env, cwd } => match self.start(command, env, cwd) {
                Some(started) => return relay(stream, started).await,
                None => reply(&mut stream, Ok(())).await?,
            },
            Request::Task { command, env } => {
                let mut launch = self.launch(command);
                launch.cwd = self.job_env.get().map_or(launch.cwd, |it| &it.cwd);
                launch.env.extend(env.into_iter().map(|(k, v)| (k.into(), v.into())));
                return relay(stream, self.children.spawn(launch)).await;
            }
            Request::Pod(request) => match &self.pod_agent {
                Some(pod_agent) => return pod_agent.answer(&self, request, stream).await,
                None => reply::<()>(&mut stream, Err("not running in a pod".to_owned())).await?,
            },
            Request::Terminate => {
                stopping::terminate_all();
                stopping::all_ended().await;
                reply(&mut stream, Ok(())).await?;
            }
            Request::Quiesce(grace_s) => {
                stopping::quiesce(Duration::from_secs(grace_s)).await;
                reply(&mut stream, Ok(())).await?;
            }
            Request::SaveLayer => return relay(stream, self.spawn_own("save-layer")).await,
            Request::ApplyLayer => return relay(stream, self.spawn_own("apply-layer")).await,
            Request::MemoryKills => reply(&mut stream, Ok(memory_kills())).await?,
            Request::Exec(exec) => {
                let command = if exec.command.is_empty() { vec![shell()] } else { exec.command };
                let mut launch = Launch { terminal: exec.terminal, ..self.launch(command) };
                launch.env.extend(exec.env.into_iter().map(|(k, v)| (k.into(), v.into())));
                return relay(stream, self.children.spawn(launch)).await;
            }
            Request::Port(port) => match connect(port).await {
                Ok(connection) => {
                    reply(&mut stream, Ok(())).await?;
                    return tunnel::join(stream, connection).await;
                }
                Err(_) => {
                    let why = format!("nothing in the container listens on port {port}");
                    reply::<()>(&mut stream, Err(why)).await?;
                }
            },
            Request::Ssh => {
                reply(&mut stream, Ok(())).await?;
                return ssh::serve(self, stream).await.map_err(io::Error::other);
            }
        }
        stream.shutdown().await
    }

    fn spawn_own(&self, task: &str) -> Reply<ProcessIo> {
        self.children.spawn(Launch { env: BTreeMap::new(), ..self.launch(link::own_command(task)) })
    }

    fn launch(&self, command: Vec<String>) -> Launch<'static> {
        let env = self.job_env.get().map(|job_env| job_env.env.clone()).unwrap_or_default();
        Launch { command, env, cwd: Job::WORK_FOLDER.as_ref(), terminal: None, is_job: false }
    }
}

impl JobEnv {
    fn new(added: BTreeMap<String, String>, cwd: PathBuf) -> Self {
        let is_kept = |(name, _): &(OsString, _)| {
            let name = name.to_string_lossy();
            !(link::is_withheld(&name) || name == SELF_VARIABLE)
        };
        let added = added.into_iter().map(|(name, value)| (name.into(), value.into()));
        let mut env = env::vars_os().filter(is_kept).chain(added).collect();
        models::link(&mut env, &cwd);
        Self { env, cwd }
    }
}

async fn reply<T: serde::Serialize>(stream: &mut Stream, reply: Reply<T>) -> io::Result<()> {
    link::send(stream, &reply).await
}

/// Relays a command's packets until it exits or, for the job, until all its output is sent.
async fn relay(mut stream: Stream, started: Reply<ProcessIo>) -> io::Result<()> {
    reply(&mut stream, started.as_ref().map(drop).map_err(String::clone)).await?;
    let Ok(ProcessIo { input, mut output, is_job }) = started else {
        return stream.shutdown().await;
    };
    let (mut from, mut to) = tokio::io::split(stream);
    let listen = async {
        loop {
            let _ = input.send(tunnel::read_packet(&mut from).await?).await;
        }
    };
    let forward = async {
        // While its input is blocked, only a write detects that the caller has disconnected.
        let beat = || Some(Packet::Output(log::Stream::Stdout, Vec::new()));
        while let Some(packet) = timeout(exec::HEARTBEAT, output.recv()).await.unwrap_or(beat()) {
            tunnel::write_packet(&mut to, &packet).await?;
            if matches!(packet, Packet::Exit(_)) && !is_job {
                break;
            }
        }
        to.shutdown().await
    };
    tokio::select! {
        hung_up = listen => return hung_up,
        sent = forward => sent?,
    }
    // Closing with input still arriving would reset the stream, and lose the last of the output.
    tokio::io::copy(&mut from, &mut tokio::io::sink()).await.map(drop)
}

fn survey(devices: &[PathBuf]) -> GuestInfo {
    let number = |path| Some(File::open(path).ok()?.metadata().ok()?.rdev());
    let devices = devices.iter().map(number).collect();
    let owner = on_host("uid", getuid().as_raw()).zip(on_host("gid", getgid().as_raw()));
    GuestInfo { on_host: on_host("uid", 0).zip(owner), devices }
}

/// Maps a container's uid or gid to the host's. With no map, as under gVisor, they are equal.
fn on_host(kind: &str, id: u32) -> Option<u32> {
    let Ok(map) = fs::read_to_string(format!("/proc/self/{kind}_map")) else { return Some(id) };
    map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|it| it.parse::<u32>().ok());
        let (first, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        id.checked_sub(first).filter(|offset| *offset < count).map(|offset| outside + offset)
    })
}

fn memory_kills() -> u64 {
    let events = MEMORY_EVENTS.iter().find_map(|path| fs::read_to_string(path).ok());
    let count = |line: &str| line.strip_prefix("oom_kill ")?.parse().ok();
    events.and_then(|events| events.lines().find_map(count)).unwrap_or(0)
}

async fn connect(port: u16) -> io::Result<TcpStream> {
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let connection = TcpStream::connect(&loopback[..]).await?;
    connection.set_nodelay(true).map(|()| connection)
}

fn shell() -> String {
    let has = |path: &&str| fs::exists(path).unwrap_or(false);
    ["/bin/bash", "/usr/bin/bash"].into_iter().find(has).unwrap_or("/bin/sh").to_owned()
}
