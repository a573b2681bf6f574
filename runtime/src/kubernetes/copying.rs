//! Copies files into and out of a lease's pods, and deletes those.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use gpumart_guest::workdir;
use gpumart_protocol::MIB;
use k8s_openapi::api::{core::v1::Secret, networking::v1::NetworkPolicy};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    time::{sleep, timeout},
};

use super::{
    Cluster,
    manifest::{self, KEEPER},
};
use crate::job::JobFolder;

const POLL: Duration = Duration::from_millis(250);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A pod that remains after this long is on a dead node, and is deleted by force.
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);
/// The space on this machine's disk that is kept free for the ledger.
const SPARE_MIB: u64 = 1024;

/// Unpacks the agent bundle's archive into its folder in a container, and then runs a script.
pub(super) async fn send_bundle(
    cluster: &Cluster,
    (pod, container): (&str, &str),
    (archive, folder): (&Path, &str),
    script: &str,
    arguments: Vec<String>,
) -> Result<()> {
    let mut archive = tokio::fs::File::open(archive).await?;
    // Not every cluster forwards EOF, so `head` ends the input. `dd` drains what `tar` leaves.
    let bytes = archive.metadata().await?.len();
    let script = format!(
        "cd {folder} && head -c {bytes} | {{ tar x && dd of=/dev/null; }} && {script} && echo done && touch ready"
    );
    let command = [["sh", "-c", &script, "sh"].map(str::to_owned).into(), arguments].concat();
    let mut process = cluster.exec(pod, container, command).await?;
    let (mut from, mut to) = process.stdout().zip(process.stdin()).context("it has no streams")?;
    let mut said = Vec::new();
    tokio::select! {
        read = tokio::io::copy(&mut from, &mut said) => read?,
        Err(error) = tokio::io::copy(&mut archive, &mut to) => return Err(error.into()),
    };
    ensure!(said == b"done\n", "the helper image did not unpack the agent bundle");
    Ok(())
}

/// Fetches the work folder of a lease's first pod. The local one is replaced only after a complete download.
pub(super) async fn fetch(
    cluster: &Cluster,
    folder: &JobFolder,
    bundle: &[String],
    most_bytes: u64,
) -> Result<Vec<String>> {
    let [new, old] = ["work.new", "work.old"].map(|name| JobFolder::at(folder.join(name)));
    new.remove().await;
    fs::create_dir(new.path())?;
    let room_mib = (workdir::free_bytes(folder.path())? / MIB).saturating_sub(SPARE_MIB);
    let most_bytes = most_bytes.min(room_mib * MIB);
    let command = [bundle, &["pack".to_owned()]].concat();
    let first = manifest::pod_name(&folder.name(), 0);
    let mut process = cluster.exec(&first, KEEPER, command).await?;
    let (mut from, mut input) =
        process.stdout().zip(process.stdin()).context("it has no streams")?;
    input.write_all(format!("{most_bytes}\n").as_bytes()).await?;

    let ((reader, writer), into) = (std::io::pipe()?, new.path().to_owned());
    let unpacking = tokio::task::spawn_blocking(move || workdir::unpack(reader, &into, most_bytes));
    let (mut to, mut bytes) = (pipe::Sender::from_owned_fd(writer.into())?, vec![0; 64 * 1024]);
    while let Ok(Ok(read @ 1..)) = timeout(STALL_TIMEOUT, from.read(&mut bytes)).await {
        if to.write_all(&bytes[..read]).await.is_err() {
            break;
        }
    }
    drop(to);
    let swapped = unpacking.await?.and_then(|left_out| {
        fs::rename(folder.work(), old.path())?;
        fs::rename(new.path(), folder.work()).map(|()| left_out)
    });
    tokio::join!(new.remove(), old.remove());
    Ok(swapped?)
}

/// Returns once the devices are free. The policy goes last, so that no pod is ever without it.
pub(super) async fn delete(cluster: &Cluster, lease: &str) -> Result<()> {
    cluster.delete_pods(lease, 1).await?;
    let began = Instant::now();
    while !cluster.pods(lease).await?.is_empty() && began.elapsed() < DELETE_TIMEOUT {
        sleep(POLL).await;
    }
    cluster.delete_pods(lease, 0).await?;
    cluster.delete::<Secret>(&manifest::name(lease), None).await?;
    cluster.delete::<NetworkPolicy>(&manifest::name(lease), None).await
}
