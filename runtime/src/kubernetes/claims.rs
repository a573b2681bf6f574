//! A volume in a cluster: a PersistentVolumeClaim, which a job's pod mounts.
//!
//! The daemon cannot mount a claim. So a volume's files are in its folder until a job needs them,
//! and in its claim from then on. A call that reads or changes them first copies them back.

use std::{
    fs::{self, File},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use gpumart_protocol::{MIB, printable};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};
use tokio::time::sleep;

use super::{
    Cluster, Kubernetes, copying,
    manifest::{self, KEEPER},
};
use crate::{container::agent_bundle, job::JobFolder};

const FILE: &str = "claim.json";
const START_TIMEOUT: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
struct Claim {
    name: String,
    /// Whether it has the volume's files. Otherwise the folder has.
    is_current: bool,
    /// If the folder has a copy of them, the first names that the copy lacks.
    copy_lacks: Option<Vec<String>>,
}

fn write(volume: &JobFolder, claim: &Claim) -> Result<()> {
    volume.replace(FILE, claim)?;
    Ok(File::open(volume.join(FILE))?.sync_all()?)
}

impl Cluster {
    /// Returns the name of a volume's claim, and whether it is new and must be filled.
    pub(super) async fn claim_for(
        &self,
        volume: &JobFolder,
        size_mib: u64,
    ) -> Result<(String, bool)> {
        if let Some(Claim { name, is_current: true, .. }) = volume.read(FILE) {
            return Ok((name, false));
        }
        self.settings.delete_claim(volume).await?;
        // The old one keeps its name until the cluster has deleted it.
        let name = format!("{}-{:08x}", manifest::name(&volume.name()), rand::random::<u32>());
        write(volume, &Claim { name: name.clone(), is_current: false, copy_lacks: None })?;
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self.settings.storage_class,
            "resources": { "requests": { "storage": format!("{size_mib}Mi") } },
        });
        let claim =
            json!({ "metadata": manifest::metadata(name.clone(), &volume.name()), "spec": spec });
        self.create::<PersistentVolumeClaim>(&from_value(claim)?, false).await?;
        Ok((name, true))
    }

    /// Copies a claim's files to the volume's folder, through a pod of their own.
    async fn copy_back(&self, volume: &JobFolder, claim: &str) -> Result<Vec<String>> {
        let (lease, archive) = (volume.name(), volume.join("kit.tar"));
        let bundle = agent_bundle::archive(&volume.join("kit"), &File::create(&archive)?)?;
        let (pod, kit) = (manifest::pod_name(&lease, 0), &bundle.mounts[0].1);
        copying::delete(self, &lease).await?;
        let copy = async {
            let policy = self.create(&manifest::policy(&self.settings, &lease)?, false).await?;
            self.create::<Pod>(
                &manifest::claim_reader(&self.settings, &lease, claim, kit, &policy)?,
                false,
            )
            .await?;
            let (began, runs) = (Instant::now(), |it: &Pod| {
                it.status.as_ref().and_then(|it| it.phase.as_deref()) == Some("Running")
            });
            while !self.pods(&lease).await?.iter().any(runs) {
                ensure!(began.elapsed() < START_TIMEOUT, "the pod that reads it does not start");
                sleep(POLL).await;
            }
            copying::send_bundle(self, (&pod, KEEPER), (&archive, kit), "true", Vec::new()).await?;
            let most_bytes = volume.spec()?.limits.disk_mib.saturating_mul(2 * MIB);
            copying::fetch(self, volume, &bundle.command, most_bytes).await
        };
        let copied = copy.await;
        let _ = fs::remove_file(archive);
        copying::delete(self, &lease).await.and(copied)
    }
}

/// Notes that a job is about to write to a volume's claim, and so drops the folder's files.
pub(super) async fn note_in_use(volume: &JobFolder) -> Result<()> {
    let claim = volume.read(FILE).context("its volume has no claim")?;
    write(volume, &Claim { is_current: true, copy_lacks: None, ..claim })?;
    JobFolder::at(volume.work()).remove().await;
    Ok(fs::create_dir_all(volume.work())?)
}

impl Kubernetes {
    /// Brings a volume's files to its folder. With `is_for_good`, they stay there and may be changed.
    pub async fn stage(&self, volume: &JobFolder, is_for_good: bool) -> Result<()> {
        let Some(mut claim @ Claim { is_current: true, .. }) = volume.read(FILE) else {
            return Ok(());
        };
        if claim.copy_lacks.is_none() {
            let cluster = Cluster::open(self.clone()).await?;
            claim.copy_lacks = Some(cluster.copy_back(volume, &claim.name).await?);
            rustix::fs::syncfs(File::open(volume.work())?)?;
        }
        let lacking = claim
            .copy_lacks
            .iter()
            .flatten()
            .next()
            .filter(|_| is_for_good)
            .map(|it| printable(it));
        claim.is_current = !is_for_good || lacking.is_some();
        write(volume, &claim)?;
        lacking.map_or(Ok(()), |it| anyhow::bail!("{it} cannot be copied out of its claim"))
    }

    /// Deletes a volume's claim, if it has one.
    pub async fn delete_claim(&self, volume: &JobFolder) -> Result<()> {
        let Some(Claim { name, .. }) = volume.read(FILE) else { return Ok(()) };
        Cluster::open(self.clone()).await?.delete::<PersistentVolumeClaim>(&name, None).await?;
        Ok(fs::remove_file(volume.join(FILE))?)
    }
}
