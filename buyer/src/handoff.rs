//! The file that lets another machine pay for one lease.
//!
//! It holds the lease's token and voucher key, but not the wallet's key. Whoever has it can only
//! use the lease and spend the lease's deposit, which is its budget.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use gpumart_jobs::Error;
use gpumart_net::read_text;
use gpumart_payments::{Channel, LedgerEntry, write_private};
use gpumart_protocol::{Label, LeaseId, api::FileEntry};
use serde::{Deserialize, Serialize};

use crate::{
    buyer::{Buyer, Lease, RentalRecord},
    files::manifest,
    session::Session,
};

const VERSION: u64 = 1;
/// The file lists the upload, at about 250 bytes per uploaded file.
const MAX_BYTES: u64 = 64 << 20;
pub(super) const MAX_FILES: usize = 100_000;

#[derive(Serialize, Deserialize)]
struct Handoff {
    version: u64,
    network: Label,
    opened_at: u64,
    channel: Channel,
    record: RentalRecord,
    uploaded: Vec<FileEntry>,
}

pub(super) fn export(session: &Session<'_>, lease: &Lease, path: &Path) -> anyhow::Result<()> {
    let voucher_key = Some(session.voucher_key.to_hex().to_string());
    let handoff = Handoff {
        version: VERSION,
        network: session.buyer.network().id.clone(),
        opened_at: lease.opened_at,
        channel: lease.channel.clone(),
        record: RentalRecord {
            voucher_key,
            opened_uptime_s: None,
            job: None,
            ..lease.record.clone()
        },
        uploaded: session.sent().unwrap_or_default().into_values().collect(),
    };
    let unwritten = || format!("lease {} runs, but {} was not written", session.id, path.display());
    write_private(path, &serde_json::to_vec(&handoff)?).with_context(unwritten)
}

impl Buyer {
    /// Adds the lease in a handoff file to this home's ledger, unless it is already there.
    pub async fn import_handoff(&self, path: &Path) -> Result<LeaseId, Error> {
        Ok(import(self, path).await?)
    }
}

async fn import(buyer: &Buyer, path: &Path) -> anyhow::Result<LeaseId> {
    let Handoff { network, opened_at, channel, record, uploaded, .. } =
        read(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(network == buyer.network().id, "that lease is on network {network}");
    let id = channel.lease();
    if buyer.ledger.get::<RentalRecord>(id).await?.is_none() {
        let mut lease = LedgerEntry { opened_at, channel, record, settled: None };
        // Its keepers belong to the machine that opened it.
        lease.record.plan.is_kept = false;
        Session::new(buyer, &lease)?.save_uploaded(&manifest(uploaded), None)?;
        buyer.store(&lease).await?;
    }
    Ok(id)
}

fn read(path: &Path) -> anyhow::Result<Handoff> {
    // A parser's own message could quote a secret.
    let other = || anyhow!("it is not a file that `run --handoff` wrote");

    let json: serde_json::Value =
        serde_json::from_str(&read_text(path, MAX_BYTES)?).map_err(|_| other())?;
    let version = json["version"].as_u64().ok_or_else(other)?;
    ensure!(version == VERSION, "its version, {version}, needs a newer gpumart");
    Handoff::deserialize(json).map_err(|_| other())
}
