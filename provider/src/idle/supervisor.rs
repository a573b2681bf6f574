//! The process between the daemon and an idle job. It ends the job and all of its descendants once
//! its standard input closes, as that also does when the daemon dies, or it is told to stop itself.

use std::{
    collections::BTreeMap,
    fs, io,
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
            descendants()?.into_iter().for_each(|it| _ = kill_process(it, signal));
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

fn descendants() -> io::Result<Vec<Pid>> {
    let with_parent = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The process's name is in brackets, and may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let parent: i32 = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?;
        Some((parent, pid))
    };
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for (parent, pid) in fs::read_dir("/proc")?.filter_map(with_parent) {
        children.entry(parent).or_default().push(pid);
    }
    let (mut found, mut next) = (vec![getpid()], 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    Ok(found.split_off(1))
}
