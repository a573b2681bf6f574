//! Ctrl-C and its kin, while there is money to settle.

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
        let hangup = (!is_hangup_ignored()).then(SignalKind::hangup);
        for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
            let (mut signals, caught, stopper) = (signal(kind)?, caught.clone(), stopper.clone());
            // As a shell shows a process that the signal ended.
            let code = 128 + kind.as_raw_value() as u8;
            listening.spawn(async move {
                while signals.recv().await.is_some() {
                    if !stopper.stop() {
                        die_by(kind);
                    }
                    // A closing terminal may hang up more than once.
                    if caught.send_replace(Some(code)).is_some() && Some(kind) != hangup {
                        note("\nleft before the receipt; `gpumart ps` shows how the lease ends");
                        std::process::exit(code.into());
                    }
                    note("\nstopping, and settling what is open; Ctrl-C again leaves at once");
                }
            });
        }
        Ok(Self { exit_code, _listening: listening })
    }

    /// What to exit with, if a signal has come.
    pub(crate) fn exit_code(&self) -> Option<u8> {
        *self.exit_code.borrow()
    }

    pub(crate) async fn first(&mut self) {
        let _ = self.exit_code.wait_for(Option::is_some).await;
    }
}

/// Ends the process as the signal would have, so that a shell's loop ends too.
#[allow(unsafe_code)]
fn die_by(signal: SignalKind) {
    // SAFETY: both calls take only numbers.
    unsafe {
        libc::signal(signal.as_raw_value(), libc::SIG_DFL);
        libc::raise(signal.as_raw_value());
    }
}

/// As it is under `nohup`, whose user wants the job to go on.
#[allow(unsafe_code)]
fn is_hangup_ignored() -> bool {
    // SAFETY: all zeroes is a `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
