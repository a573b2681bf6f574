//! Terminates a container's processes, and waits for them to save their work.
//! A job can outlast its command: a shell dies of `SIGTERM` while its child is still saving.

use std::{
    fs, io,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, getpid, kill_process_group};
use tokio::signal::unix::{SignalKind, signal};

const POLL: Duration = Duration::from_millis(20);

const KILL_TIME: Duration = Duration::from_secs(5);
static IS_TERMINATING: AtomicBool = AtomicBool::new(false);
/// Set when the engine stops the container, which must not be reported as the job's own exit.
static IS_ENGINE_STOP: AtomicBool = AtomicBool::new(false);

pub(super) fn terminate_all() {
    // Group 1 becomes `kill(-1)`, which signals every process, so it is safe only as a container's
    // init. It is sent once: a second signal would kill processes started to save the work.
    if getpid().is_init() && !IS_TERMINATING.swap(true, Relaxed) {
        let _ = kill_process_group(Pid::INIT, Signal::TERM);
    }
}

pub(super) fn is_terminating() -> bool {
    IS_TERMINATING.load(Relaxed)
}

/// Returns at a `SIGTERM` from outside the container. One from the job is ignored, as by any init.
#[allow(unsafe_code)]
pub(super) fn engine_stop_signal() -> io::Result<impl Future<Output = ()>> {
    extern "C" fn note(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a valid record, and a handler may call `raise`.
        unsafe {
            if (*info).si_pid() == 0 && (*info).si_code == 0 {
                IS_ENGINE_STOP.store(true, Relaxed);
                libc::raise(libc::SIGUSR1);
            }
        }
    }
    let mut woken = signal(SignalKind::user_defined1())?;
    // SAFETY: the record is plain data, and the handler touches only an atomic.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (note as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
        libc::sigaction(libc::SIGTERM, &raw const action, std::ptr::null_mut());
    }
    Ok(async move {
        while !IS_ENGINE_STOP.load(Relaxed) {
            woken.recv().await;
        }
    })
}

/// Whether any process is still running after `SIGTERM`.
pub(super) fn is_saving() -> bool {
    is_terminating() && is_any_busy()
}

fn is_any_busy() -> bool {
    let mut processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.any(|it| is_busy(&it.path()) == Some(true))
}

/// Ends every process, and leaves the container fit to run more.
pub(super) async fn quiesce(grace: Duration) {
    for (signal, time) in [(Signal::TERM, grace), (Signal::KILL, KILL_TIME)] {
        let _ = getpid().is_init().then(|| kill_process_group(Pid::INIT, signal));
        let deadline = Instant::now() + time;
        while is_any_busy() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Ignores zombies, our own helpers, and interactive shells, which ignore `SIGTERM`.
fn is_busy(process: &Path) -> Option<bool> {
    let id = process.file_name()?.to_str().filter(|it| it.parse::<u32>().is_ok())?;
    let stat = fs::read_to_string(process.join("stat")).ok()?;
    let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace());
    let [state, _parent, _group, session, terminal, ..] = fields[..] else { return None };
    let is_ours = fs::read_link(process.join("exe")).ok() == fs::read_link("/proc/self/exe").ok();
    Some(!(state == "Z" || is_ours || (session == id && terminal != "0")))
}

pub(super) async fn all_ended() {
    while is_saving() {
        tokio::time::sleep(POLL).await;
    }
}

pub(super) async fn may_report_exit() {
    all_ended().await;
    if IS_ENGINE_STOP.load(Relaxed) {
        std::future::pending::<()>().await;
    }
}
