//! The process between the daemon and an idle job. It ends the job and all of its descendants once
//! its standard input closes, as that also does when the daemon dies, or it is told to stop itself.

use std::{
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};

use super::processes::descendants;

/// How long the job has after `SIGTERM`. A lease is waiting.
const GRACE: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(5);
const QUIET_POLL: Duration = Duration::from_millis(25);

/// Runs `job` with `sh`, and returns its exit code once none of its processes is left.
pub fn supervise_idle_job(job: &str) -> io::Result<u8> {
    // Whatever the job leaves behind, even in a session of its own, becomes this process's child.
    set_child_subreaper(Some(getpid()))?;
    let asked = until_asked_to_stop()?;
    let shell =
        Command::new("sh").args(["-c", job]).stdin(Stdio::null()).process_group(0).spawn()?;
    let (shell, mut code) = (Pid::from_child(&shell), None);
    while reap(shell, &mut code) && !asked.is_finished() {
        thread::sleep(QUIET_POLL);
    }
    let (mut signal, since) = (Some(Signal::TERM), Instant::now());
    while reap(shell, &mut code) {
        if let Some(signal) = signal.take().or((since.elapsed() > GRACE).then_some(Signal::KILL)) {
            descendants(&[getpid()])?.into_iter().for_each(|it| _ = kill_process(it, signal));
        }
        thread::sleep(POLL);
    }
    Ok(code.unwrap_or(u8::MAX))
}

/// Returns a thread that ends when the standard input closes, or a signal to stop comes.
fn until_asked_to_stop() -> io::Result<thread::JoinHandle<()>> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let _inside = runtime.enter();
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(thread::spawn(move || {
        let input = runtime.spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink()));
        runtime.block_on(async {
            tokio::select! { _ = input => {} _ = term.recv() => {} _ = int.recv() => {} }
        });
        runtime.shutdown_background();
    }))
}

/// Reaps the children that have ended, and notes the shell's exit code. Returns whether any is left.
fn reap(shell: Pid, code: &mut Option<u8>) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == shell => {
                *code = status.exit_status().and_then(|it| it.try_into().ok());
            }
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}
