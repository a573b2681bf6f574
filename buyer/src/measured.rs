//! Stores the speeds that `compare` measured, for later runs to rank offers by.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, ensure};
use gpumart_net::Home;
use gpumart_payments::write_private;
use gpumart_protocol::Measured;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct SpeedsFile {
    version: u32,
    /// Keyed by the unit's name in lower case.
    #[serde(default)]
    units: BTreeMap<String, Vec<Measured>>,
}

fn path(home: &Home) -> PathBuf {
    home.path().join("buyer/measured.json")
}

fn read(home: &Home) -> anyhow::Result<SpeedsFile> {
    let read = || {
        let file = match fs::read(path(home)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                SpeedsFile { version: VERSION, units: BTreeMap::new() }
            }
            bytes => serde_json::from_slice(&bytes?)?,
        };
        ensure!(file.version == VERSION, "it has version {}, not {VERSION}", file.version);
        Ok(file)
    };
    read().with_context(|| format!("cannot read {}", path(home).display()))
}

pub(crate) fn load(home: &Home, unit: &str) -> anyhow::Result<Vec<Measured>> {
    Ok(read(home)?.units.remove(&unit.to_lowercase()).unwrap_or_default())
}

/// Replaces all earlier results in this unit, since they may have come from another job.
pub(crate) fn save(home: &Home, unit: &str, results: Vec<Measured>) -> anyhow::Result<()> {
    let (mut file, path) = (read(home)?, path(home));
    file.units.insert(unit.to_lowercase(), results);
    let draft = path.with_extension(std::process::id().to_string());
    let written = write_private(&draft, &serde_json::to_vec(&file)?);
    written.and_then(|()| fs::rename(&draft, &path)).context("cannot keep the results")
}
