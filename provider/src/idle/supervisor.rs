//! The process between the daemon and an idle job. It ends the job and all of its descendants once
//! its standard input closes, as that also does when the daemon dies.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, set_child_subreaper, wait,
};

/// How long the job has after `SIGTERM`. A lease is waiting.
const GRACE: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(5);
const QUIET_POLL: Duration = Duration::from_millis(25);

/// Runs `job` with `sh`, and returns its exit code once none of its processes is left.
pub fn supervise_idle_job(job: &str) -> io::Result<u8> {
    // Whatever the job leaves behind, even in a session of its own, becomes this process's child.
    set_child_subreaper(Some(getpid()))?;
    let shell =
        Command::new("sh").args(["-c", job]).stdin(Stdio::null()).process_group(0).spawn()?;
    let (shell, mut code) = (Pid::from_child(&shell), None);
    let input = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    while reap(shell, &mut code) && !input.is_finished() {
        thread::sleep(QUIET_POLL);
    }
    let (mut signal, since) = (Some(Signal::TERM), Instant::now());
    while reap(shell, &mut code) {
        if let Some(signal) = signal.take().or((since.elapsed() > GRACE).then_some(Signal::KILL)) {
            // A child's id cannot be reused before it is reaped, nor can that of a group it leads.
            for child in children()? {
                let _ = kill_process_group(child, signal).or_else(|_| kill_process(child, signal));
            }
        }
        thread::sleep(POLL);
    }
    Ok(code.unwrap_or(u8::MAX))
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

fn children() -> io::Result<Vec<Pid>> {
    let child = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The process's name is in brackets, and may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?;
        (Pid::from_raw(parent) == Some(getpid())).then_some(pid)
    };
    Ok(fs::read_dir("/proc")?.filter_map(child).collect())
}
