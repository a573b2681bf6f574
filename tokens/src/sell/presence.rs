//! Whether a call's buyer is still there. A link can go silent long before its connection ends, and
//! what is sent into it would be billed and never arrive.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::wire::HEARTBEAT_EVERY;

/// A call's answer is held back after this much silence, and the call is cut off after this much more.
const HOLD_AFTER: Duration = HEARTBEAT_EVERY.saturating_mul(2);
const CUT_AFTER: Duration = Duration::from_secs(30);

/// What a buyer has signalled about one call.
#[derive(Clone)]
pub(super) struct Presence {
    pub(super) cancelled: CancellationToken,
    /// Its last heartbeat. A stock client sends none.
    heard_at: Option<watch::Sender<Instant>>,
}

impl Presence {
    pub(super) fn new(cancelled: CancellationToken, has_heartbeat: bool) -> Self {
        Self { cancelled, heard_at: has_heartbeat.then(|| watch::Sender::new(Instant::now())) }
    }

    pub(super) fn note_heartbeat(&self) {
        self.heard_at.iter().for_each(|it| _ = it.send_replace(Instant::now()));
    }

    /// Returns once the buyer has been heard lately. If it stays silent, this cancels the call and
    /// never returns.
    pub(super) async fn confirm(&self) {
        let Some(mut heard_at) = self.heard_at.as_ref().map(watch::Sender::subscribe) else {
            return;
        };
        if timeout(CUT_AFTER, heard_at.wait_for(|it| it.elapsed() < HOLD_AFTER)).await.is_err() {
            self.cancelled.cancel();
            std::future::pending().await
        }
    }
}
