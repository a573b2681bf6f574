//! Warns a box's user that its money or its time is running out, or that its host will end it.

use std::{future::pending, time::Duration};

use gpumart_buyer::{BOX_WARNING_S, BoxEnd, Buyer, rough_time};
use gpumart_protocol::LeaseId;
use tokio::time::sleep;

use crate::terminal::note;

/// The seconds before a box's end at which its user is told.
const MARKS_S: [u64; 3] = [BOX_WARNING_S, 300, 60];
/// The box may be extended, or the wallet spent, at any time.
const LONGEST_PAUSE_S: u64 = 30;

pub(super) fn box_warning(id: LeaseId, end: BoxEnd) -> String {
    let advice = match end.is_by_host {
        true => "its host needs the hardware back, so save your work".to_owned(),
        false => format!("`gpumart extend {id}` raises its --budget or its --for"),
    };
    format!("warning: this box ends in {}; {advice}", rough_time(end.left_s))
}

/// Warns as each mark passes, for as long as a command works in the lease.
pub(super) async fn keep_warning<T>(buyer: &Buyer, id: LeaseId) -> T {
    let (mut told_s, mut was_by_host) = (u64::MAX, false);
    while let Some(end @ BoxEnd { left_s, is_by_host }) = buyer.box_end(id).await {
        let mark_s = MARKS_S.into_iter().rfind(|it| left_s <= *it).unwrap_or(u64::MAX);
        if mark_s < told_s || (is_by_host && !was_by_host) {
            // A terminal in raw mode needs the carriage returns.
            note(&format!("\r{}\r", box_warning(id, end)));
        }
        (told_s, was_by_host) = (mark_s, is_by_host);
        let next_s = MARKS_S.into_iter().find(|it| *it < left_s).unwrap_or(0);
        sleep(Duration::from_secs((left_s - next_s).clamp(1, LONGEST_PAUSE_S))).await;
    }
    pending().await
}
