//! Catches Ctrl-C, `SIGTERM` and `SIGHUP`, so that open leases can settle before the exit.

use futures::{FutureExt, future::select_all};
use gpumart_buyer::Stopper;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
};

use crate::terminal::note;

/// The first signal stops an operation. A second ends the process.
pub(crate) struct Interrupts {
    exit_code: watch::Receiver<Option<u8>>,
    _listening: JoinSet<()>,
}

impl Interrupts {
    pub(crate) fn catch(stopper: &Stopper) -> std::io::Result<Self> {
        let (caught, exit_code) = watch::channel(None);
        let mut listening = JoinSet::new();
        for kind in caught_signals() {
            let (mut signals, caught, stopper) = (signal(kind)?, caught.clone(), stopper.clone());
            let code = self::exit_code(kind);
            listening.spawn(async move {
                while signals.recv().await.is_some() {
                    if !stopper.stop() {
                        die_by(kind);
                    }
                    // A closing terminal may send `SIGHUP` more than once, which must not exit.
                    if caught.send_replace(Some(code)).is_some() && kind != SignalKind::hangup() {
                        note("\nexiting before the receipt; `gpumart ps` shows how the lease ends");
                        std::process::exit(code.into());
                    }
                    note("\nstopping, and settling open leases; Ctrl-C again exits at once");
                }
            });
        }
        Ok(Self { exit_code, _listening: listening })
    }

    /// Returns the exit code for the signal that was caught, if any.
    pub(crate) fn exit_code(&self) -> Option<u8> {
        *self.exit_code.borrow()
    }

    pub(crate) async fn first(&mut self) {
        let _ = self.exit_code.wait_for(Option::is_some).await;
    }
}

/// Ends the process by the signal's default action, so that a calling shell's loop stops too.
#[allow(unsafe_code)]
fn die_by(signal: SignalKind) {
    // SAFETY: both calls take only numbers.
    unsafe {
        libc::signal(signal.as_raw_value(), libc::SIG_DFL);
        libc::raise(signal.as_raw_value());
    }
}

/// Returns at the first of the same signals, with a shell's exit code for it.
pub(crate) fn first_signal() -> std::io::Result<impl Future<Output = u8>> {
    let wait = |kind| {
        let mut signals = signal(kind)?;
        Ok(Box::pin(async move { signals.recv().map(|_| exit_code(kind)).await }))
    };
    let all: std::io::Result<Vec<_>> = caught_signals().map(wait).collect();
    Ok(select_all(all?).map(|(code, ..)| code))
}

fn caught_signals() -> impl Iterator<Item = SignalKind> {
    let hangup = (!is_hangup_ignored()).then(SignalKind::hangup);
    [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup)
}

/// A shell reports death by a signal as 128 plus the signal's number.
fn exit_code(signal: SignalKind) -> u8 {
    128 + signal.as_raw_value() as u8
}

/// `nohup` ignores `SIGHUP`, and its user wants the job to keep running.
#[allow(unsafe_code)]
fn is_hangup_ignored() -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
