//! The container's processes: starting them on pipes or a terminal, and reaping them.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::Arc,
};

use futures::future::join_all;
use gpumart_protocol::{
    exec::{MAX_PACKET_BYTES, Packet, TerminalSize},
    log::Stream,
};
use parking_lot::Mutex;
use rustix::{
    fs::OFlags,
    process::{Pid, Signal, WaitOptions, kill_process_group, wait},
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};

use super::{dup_nonblock, stopping};
use crate::link::Reply;

const PACKETS_QUEUED: usize = 4;
/// A pipe's maximum capacity, which bounds the output that an exited process can leave unread.
const PIPE_BYTES: usize = 1 << 20;

pub(super) struct Launch<'a> {
    pub(super) command: Vec<String>,
    pub(super) env: BTreeMap<OsString, OsString>,
    pub(super) cwd: &'a Path,
    pub(super) terminal: Option<TerminalSize>,
    /// Whether its output is the container's log.
    pub(super) is_job: bool,
}

/// A running process's input and output. Dropping `output` sends it `SIGHUP`.
pub(super) struct ProcessIo {
    pub(super) input: mpsc::Sender<Packet>,
    pub(super) output: mpsc::Receiver<Packet>,
    pub(super) is_job: bool,
}

/// As PID 1, this process inherits every orphan, so it reaps all children and routes exit codes.
pub(super) struct Children(Mutex<HashMap<Pid, watch::Sender<Option<u8>>>>);

impl Children {
    pub(super) fn adopt() -> io::Result<Arc<Self>> {
        let children = Arc::new(Self(Mutex::default()));
        let mut deaths = signal(SignalKind::child())?;
        let reaper = children.clone();
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                let mut waiting = reaper.0.lock();
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    let code =
                        status.exit_status().or(status.terminating_signal().map(|n| 128 + n));
                    if let Some(exit) = waiting.remove(&pid) {
                        exit.send_replace(Some(code.unwrap_or(-1) as u8));
                    }
                }
            }
        });
        Ok(children)
    }

    pub(super) fn spawn(&self, launch: Launch<'_>) -> Reply<ProcessIo> {
        self.try_spawn(&launch).map_err(|error| match launch.cwd.is_dir() {
            true => format!("cannot run `{}`: {error}", launch.command[0]),
            false => format!("there is no folder {}", launch.cwd.display()),
        })
    }

    fn try_spawn(&self, launch: &Launch<'_>) -> io::Result<ProcessIo> {
        let mut command = Command::new(&launch.command[0]);
        command.args(&launch.command[1..]).env_clear().envs(&launch.env).current_dir(launch.cwd);
        let (stdin, outputs) = match launch.terminal {
            Some(window) => on_terminal(&mut command, window)?,
            None => on_pipes(&mut command, launch.is_job)?,
        };
        let has_terminal = launch.terminal.is_some();
        #[allow(unsafe_code)]
        // SAFETY: between the fork and the exec, this only makes system calls.
        unsafe {
            command.pre_exec(move || {
                rustix::process::setsid()?;
                // An engine under `nohup`, or in a script's background, may pass these on ignored.
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                if has_terminal {
                    rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
                }
                Ok(())
            });
        }
        let (exit, exited) = watch::channel(None);
        let mut waiting = self.0.lock();
        let pid = Pid::from_child(&command.spawn()?);
        waiting.insert(pid, exit);
        // When memory runs out, the kernel should kill any other process before init.
        let _ = fs::write(format!("/proc/{}/oom_score_adj", pid.as_raw_pid()), "1000");

        let (input, packets) = mpsc::channel(PACKETS_QUEUED);
        let (sender, output) = mpsc::channel(PACKETS_QUEUED);
        let feeding = tokio::spawn(feed(packets, stdin, has_terminal)).abort_handle();
        let process = Process { pid, exited, sender, has_terminal, is_job: launch.is_job };
        tokio::spawn(async move {
            process.supervise(outputs).await;
            feeding.abort();
        });
        Ok(ProcessIo { input, output, is_job: launch.is_job })
    }
}

type Pipes = (pipe::Sender, Vec<(Stream, pipe::Receiver)>);

fn on_pipes(command: &mut Command, is_job: bool) -> io::Result<Pipes> {
    let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
    if is_job {
        // Images write to /proc/1/fd/1 to reach the container's log.
        rustix::stdio::dup2_stdout(&output.1)?;
        rustix::stdio::dup2_stderr(&errors.1)?;
    }
    command.stdin(input.0).stdout(output.1).stderr(errors.1);
    let outputs = vec![
        (Stream::Stdout, pipe::Receiver::from_owned_fd(output.0.into())?),
        (Stream::Stderr, pipe::Receiver::from_owned_fd(errors.0.into())?),
    ];
    Ok((pipe::Sender::from_owned_fd(input.1.into())?, outputs))
}

fn on_terminal(command: &mut Command, window: TerminalSize) -> io::Result<Pipes> {
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    pty::unlockpt(&ours)?;
    resize(&ours, window);
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = File::from(rustix::fs::open(pty::ptsname(&ours, [])?, flags, 0.into())?);
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    let reader = pipe::Receiver::from_owned_fd_unchecked(dup_nonblock(&ours)?)?;
    Ok((pipe::Sender::from_owned_fd_unchecked(ours)?, vec![(Stream::Stdout, reader)]))
}

fn resize(terminal: impl std::os::fd::AsFd, TerminalSize { columns, rows }: TerminalSize) {
    let size = Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = tcsetwinsize(terminal, size);
}

async fn feed(mut packets: mpsc::Receiver<Packet>, mut stdin: pipe::Sender, has_terminal: bool) {
    const END_OF_INPUT: &[u8] = b"\x04";
    while let Some(packet) = packets.recv().await {
        let bytes = match &packet {
            Packet::Input(bytes) if !bytes.is_empty() => bytes,
            Packet::Input(_) if has_terminal => END_OF_INPUT,
            Packet::Input(_) => return,
            Packet::Resize(window) => {
                resize(&stdin, *window);
                continue;
            }
            _ => continue,
        };
        if stdin.write_all(bytes).await.is_err() {
            return;
        }
    }
}

struct Process {
    pid: Pid,
    exited: watch::Receiver<Option<u8>>,
    sender: mpsc::Sender<Packet>,
    has_terminal: bool,
    is_job: bool,
}

impl Process {
    /// Forwards the output, then the exit code. Background processes may keep the pipes open.
    async fn supervise(self, mut outputs: Vec<(Stream, pipe::Receiver)>) {
        let mut exited = self.exited.clone();
        let forwards = outputs.iter_mut().map(|(stream, pipe)| self.forward(*stream, pipe));
        let hanging_up = async {
            self.sender.closed().await;
            let _ = kill_process_group(self.pid, Signal::HUP);
            std::future::pending().await
        };
        let ending = async {
            let code = exited.wait_for(Option::is_some).await.ok().and_then(|code| *code);
            if self.is_job {
                stopping::may_report_exit().await;
            }
            code
        };
        let code = tokio::select! {
            code = ending => code,
            (_, never) = async { tokio::join!(join_all(forwards), hanging_up) } => never,
        };
        let mut bytes = vec![0; MAX_PACKET_BYTES];
        for (stream, pipe) in &outputs {
            let mut left = PIPE_BYTES;
            while let (1.., Ok(read @ 1..)) = (left, rustix::io::read(pipe, &mut bytes[..])) {
                left = left.saturating_sub(read);
                let _ = self.sender.send(Packet::Output(*stream, bytes[..read].to_vec())).await;
            }
        }
        let _ = self.sender.send(Packet::Exit(code.unwrap_or(u8::MAX))).await;
        if !self.has_terminal {
            join_all(outputs.iter_mut().map(|(stream, pipe)| self.forward(*stream, pipe))).await;
        }
    }

    /// Drains the pipe even with no listener, since closing it would kill the writer. Cancel-safe.
    async fn forward(&self, stream: Stream, pipe: &mut pipe::Receiver) {
        let mut bytes = vec![0; MAX_PACKET_BYTES];
        // Reserve a queue slot only once there is data to send.
        while pipe.readable().await.is_ok() {
            let place = self.sender.reserve().await;
            match (pipe.try_read(&mut bytes), place) {
                (Ok(read @ 1..), Ok(place)) => {
                    place.send(Packet::Output(stream, bytes[..read].to_vec()));
                }
                (Ok(1..), Err(_)) => tokio::task::yield_now().await,
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => return,
            }
        }
    }
}
