//! Adds up the energy that the cards draw, by UTC day.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc, time::Duration};

use gpumart_net::{clock, replace_file};
use gpumart_protocol::Label;
use gpumart_seller::quota::DAY_S;
use parking_lot::Mutex;

use crate::devices::Devices;

const READ_EVERY_S: u64 = 5;
const READS_PER_SAVE: u64 = 12;
/// How many days are kept, and shown on the host's page.
pub(super) const DAYS: u64 = 14;

pub(crate) struct EnergyMeter {
    path: PathBuf,
    /// Joules, by the number of the day.
    days: Mutex<BTreeMap<u64, u64>>,
    watts: Mutex<BTreeMap<Label, u32>>,
}

impl EnergyMeter {
    /// The file is not synced, so one that a power cut has spoilt starts again from nothing.
    pub(crate) fn open(path: PathBuf) -> Arc<Self> {
        let days = fs::read(&path).ok().and_then(|it| serde_json::from_slice(&it).ok());
        Arc::new(Self { path, days: Mutex::new(days.unwrap_or_default()), watts: Mutex::default() })
    }

    pub(super) fn watts(&self, card: &Label) -> Option<u32> {
        self.watts.lock().get(card).copied()
    }

    pub(super) fn kilowatt_hours(&self, day: u64) -> Option<f64> {
        self.days.lock().get(&day).map(|joules| *joules as f64 / 3.6e6)
    }

    pub(crate) async fn keep_reading(self: Arc<Self>, devices: Arc<dyn Devices>) {
        for count in 1_u64.. {
            let own = devices.clone();
            let watts = tokio::task::spawn_blocking(move || own.watts()).await.unwrap_or_default();
            if !watts.is_empty() {
                let (mut days, today) = (self.days.lock(), clock::now() / DAY_S);
                let all: u64 = watts.values().map(|it| u64::from(*it)).sum();
                *days.entry(today).or_default() += all * READ_EVERY_S;
                days.retain(|day, _| day + DAYS > today);
                if count.is_multiple_of(READS_PER_SAVE) {
                    let _ = replace_file(&self.path, serde_json::json!(*days).to_string());
                }
            }
            *self.watts.lock() = watts;
            tokio::time::sleep(Duration::from_secs(READ_EVERY_S)).await;
        }
    }
}
