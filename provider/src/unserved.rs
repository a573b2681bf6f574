//! Refunds `exact` payments that were already mined when their requests were refused.
//!
//! No lease owns such a payment, so each is recorded in a file. Its payer can still get a lease by
//! sending it again, so it is refunded only once its authorization has expired.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use gpumart_net::clock;
use gpumart_payments::{Channel, x402::Scheme};
use gpumart_protocol::Usdc;
use gpumart_seller::SellerEnv;
use serde::{Deserialize, Serialize};

use crate::system_env::SystemEnv;

const VERSION: u32 = 1;
const CHECK_EVERY: Duration = Duration::from_secs(5);
/// Time for a request that was accepted at the last moment to reach the ledger.
const MARGIN_S: u64 = 10;

#[derive(Serialize, Deserialize)]
struct Refund {
    version: u32,
    channel: Channel,
}

impl SystemEnv {
    fn unserved_folder(&self) -> PathBuf {
        self.folder.with_file_name("unserved")
    }

    /// Records a refused request's payment, if it was mined and bought nothing.
    pub(crate) async fn note_unserved(&self, header: &[u8]) -> anyhow::Result<()> {
        let payment = self.payee.authenticate(header, None).ok();
        let Some(payment) = payment.filter(|it| it.channel.scheme() == Scheme::Exact) else {
            return Ok(());
        };
        let transfer = payment.transfer().context("it has no transfer")?;
        let dry_run = self.dry_run_transfer(&payment, transfer).await?;
        if dry_run.transaction.is_none() || dry_run.refusal.is_some() {
            return Ok(());
        }
        let (mut channel, folder) = (payment.channel.clone(), self.unserved_folder());
        payment.expect_transfer(&mut channel, &dry_run);
        channel.finalize_charge(Usdc::ZERO, true);
        let path = folder.join(format!("{}.json", channel.id()));
        fs::create_dir_all(&folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(&serde_json::to_vec(&Refund { version: VERSION, channel })?)?;
        // Sync before the rename, or a power cut could leave an empty file that is never refunded.
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(File::open(folder)?.sync_all()?)
    }

    pub(crate) async fn keep_refunding_unserved(&self) {
        loop {
            let files = fs::read_dir(self.unserved_folder()).into_iter().flatten().flatten();
            let notes =
                files.map(|it| it.path()).filter(|it| it.extension() == Some("json".as_ref()));
            for path in Vec::from_iter(notes) {
                if let Err(error) = self.refund_unserved(&path).await {
                    tracing::warn!("{} is not paid back yet: {error:#}", path.display());
                }
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    /// The file stays until a later read shows the refund. Its nonce prevents a second refund.
    async fn refund_unserved(&self, path: &Path) -> anyhow::Result<()> {
        let Refund { version, channel } = serde_json::from_slice(&fs::read(path)?)?;
        ensure!(version == VERSION, "it has version {version}, and this gpumart reads {VERSION}");
        let transfer = channel.transfers().first().context("it has no transfer")?;
        if clock::now() < transfer.valid_before.saturating_add(MARGIN_S) {
            return Ok(());
        }
        if !self.ledger.has_transfer(channel.payer(), transfer.salt).await? {
            let holdings = self.holdings(&channel).await?;
            if let Some(close) = channel.close(Usdc::ZERO, &holdings) {
                self.close(&channel, close, &holdings).await?;
                let (amount, payer) = (transfer.amount, channel.payer());
                tracing::info!("paid {amount} USDC back to {payer}, who was refused");
                return Ok(());
            }
        }
        Ok(fs::remove_file(path)?)
    }
}
