//! Warns a box's user that its money or its time is running out.

use std::{future::pending, time::Duration};

use gpumart_buyer::{BOX_WARNING_S, Buyer, rough_time};
use gpumart_protocol::LeaseId;
use tokio::time::sleep;

use crate::terminal::note;

/// The seconds before a box's end at which its user is told.
const MARKS_S: [u64; 3] = [BOX_WARNING_S, 300, 60];
/// The box may be extended, or the wallet spent, at any time.
const LONGEST_PAUSE_S: u64 = 60;

pub(super) fn box_warning(id: LeaseId, left_s: u64) -> String {
    let extend = format!("`gpumart extend {id}` raises its --budget or its --for");
    format!("warning: this box ends in {}; {extend}", rough_time(left_s))
}

/// Warns as each mark passes, for as long as a command works in the lease.
pub(super) async fn keep_warning<T>(buyer: &Buyer, id: LeaseId) -> T {
    let mut told_s = u64::MAX;
    while let Some(left_s) = buyer.box_time_left(id).await {
        let mark_s = MARKS_S.into_iter().rfind(|it| left_s <= *it).unwrap_or(u64::MAX);
        if mark_s < told_s {
            // A terminal in raw mode needs the carriage returns.
            note(&format!("\r{}\r", box_warning(id, left_s)));
        }
        told_s = mark_s;
        let next_s = MARKS_S.into_iter().find(|it| *it < left_s).unwrap_or(0);
        sleep(Duration::from_secs((left_s - next_s).clamp(1, LONGEST_PAUSE_S))).await;
    }
    pending().await
}
