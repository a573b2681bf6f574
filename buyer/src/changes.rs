//! Tells the jobs in this process when another process has added to their journals.
//!
//! SQLite announces no change to other processes, so one task polls the ledger for all of them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use gpumart_payments::Ledger;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

const POLL: Duration = Duration::from_millis(100);

/// The listeners of each job. It is `None` while nothing polls.
type Listeners = Option<BTreeMap<String, Vec<Weak<Notify>>>>;

pub(crate) struct Changes {
    ledger: Ledger,
    listeners: Arc<Mutex<Listeners>>,
}

impl Changes {
    pub(crate) fn new(ledger: Ledger) -> Self {
        Self { ledger, listeners: Arc::default() }
    }

    /// Returns what is notified after each change of a job's journal, for as long as it is held.
    pub(crate) fn subscribe(&self, job: &str) -> Arc<Notify> {
        let (notify, mut listeners) = (Arc::new(Notify::new()), self.listeners.lock());
        if listeners.is_none() {
            tokio::spawn(poll(self.ledger.clone(), self.listeners.clone()));
        }
        listeners
            .get_or_insert_default()
            .entry(job.to_owned())
            .or_default()
            .push(Arc::downgrade(&notify));
        notify
    }
}

async fn poll(ledger: Ledger, listeners: Arc<Mutex<Listeners>>) {
    let mut after = None;
    loop {
        sleep(POLL).await;
        let Ok(changes) = ledger.job_changes(after).await else { continue };
        let mut shared = listeners.lock();
        let all = shared.get_or_insert_default();
        all.retain(|job, listeners| {
            listeners.retain(|it| it.strong_count() > 0);
            // What came before the first poll is not listed, so every job looks for itself.
            if after.is_none() || changes.iter().any(|(_, changed)| changed == job) {
                listeners.iter().filter_map(Weak::upgrade).for_each(|it| it.notify_one());
            }
            !listeners.is_empty()
        });
        if all.is_empty() {
            *shared = None;
            return;
        }
        after = changes.last().map(|(number, _)| *number).or(after).or(Some(0));
    }
}
