//! After a job, fetches the first pod's work folder and deletes the lease's objects in the cluster.

use std::{
    fs::{self, File},
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use gpumart_guest::link::{
    Request,
    pod::{self, DATA_FOLDER, DISMISSED},
};
use gpumart_protocol::{
    EndReason, MIB,
    log::{Frame, Stream},
    printable,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::time::{sleep, timeout};

use super::{Bridge, RESUME_FILE, ResumeState, status};
use crate::{
    job::{JobFolder, Outcome},
    kubernetes::{
        Cluster, Kubernetes,
        copying::{delete, fetch},
        manifest::{self, JOB, KEEPER},
    },
};

const POLL: Duration = Duration::from_millis(250);
const QUIT_TIMEOUT: Duration = Duration::from_secs(20);
const FETCH_PAUSES_S: [u64; 5] = [1, 2, 5, 15, 30];
const LOST: &str = "the job's files could not be fetched from its pod";

/// It fails only if the cluster does not answer, and is safe to retry.
pub(crate) async fn clear(folder: &JobFolder, settings: Kubernetes) -> Result<()> {
    let _ = fs::remove_file(folder.join("kit.tar"));
    if !folder.container().exists() {
        return Ok(());
    }
    let (cluster, lease) = (Cluster::open(settings).await?, folder.name());
    let is_lost = folder.status().outcome.is_some_and(|it| it.reason == EndReason::HardwareFault);
    if let Some(ResumeState { bundle, .. }) = folder.read(RESUME_FILE) {
        let first = manifest::pod_name(&lease, 0);
        for pod in cluster.pods(&lease).await?.iter().filter(|pod| pod.name_any() != first) {
            cluster.delete::<Pod>(&pod.name_any(), Some(1)).await?;
        }
        match keep_fetching(&cluster, folder, &bundle, is_lost).await? {
            Ok(left_out) => {
                for path in left_out.iter().map(|path| printable(path)) {
                    let line = format!("{path} is not kept: it does not fit, or cannot be read");
                    append_log(folder, &line);
                }
            }
            Err(error) => {
                eprintln!("its work folder is lost: {error:#}");
                append_log(folder, LOST);
                // Report failure if the job succeeded but its outputs could not be fetched.
                let mut status = folder.status();
                if status.outcome.as_ref().is_some_and(|it| it.exit_code == Some(0)) {
                    status.outcome = Some(Outcome::provider_failed(LOST));
                    folder.write_status(&status)?;
                }
            }
        }
        fs::remove_file(folder.join(RESUME_FILE))?;
        if !is_lost {
            exec_in_keeper(&cluster, &first, &format!("touch {DATA_FOLDER}/{DISMISSED}")).await;
        }
    }
    if is_lost {
        cluster.delete_pods(&lease, 0).await?;
    }
    delete(&cluster, &lease).await
}

fn append_log(folder: &JobFolder, line: &str) {
    let frame = Frame { stream: Stream::Stderr, bytes: format!("gpumart: {line}\n").into() };
    let log = File::options().append(true).open(folder.log());
    let _ = log.and_then(|mut log| log.write_all(&frame.encode()));
}

/// Retries while the first pod exists. The outer error means that the cluster does not answer.
async fn keep_fetching(
    cluster: &Cluster,
    folder: &JobFolder,
    bundle: &[String],
    is_lost: bool,
) -> Result<Result<Vec<String>>> {
    let (lease, mut pauses) = (folder.name(), FETCH_PAUSES_S.into_iter());
    let first = manifest::pod_name(&lease, 0);
    loop {
        let pod = cluster.pods(&lease).await?.into_iter().find(|pod| pod.name_any() == first);
        // The lost node may not be the first pod's, so check whether that pod still answers.
        if !pod.is_some_and(|pod| status::is_running(&pod, KEEPER))
            || (is_lost && !exec_in_keeper(cluster, &first, "true").await)
        {
            return Ok(Err(anyhow!("its pod is gone")));
        }
        let fetched = async {
            quit(cluster, &lease, bundle).await?;
            fetch(cluster, folder, bundle, manifest::most_disk_mib(&folder.spec()?.limits) * MIB)
                .await
        };
        match (fetched.await, pauses.next()) {
            (Ok(left_out), _) => return Ok(Ok(left_out)),
            (Err(error), Some(pause_s)) => {
                eprintln!("cannot fetch its work folder yet: {error:#}");
                sleep(Duration::from_secs(pause_s)).await;
            }
            (Err(error), None) => return cluster.pods(&lease).await.map(|_| Err(error)),
        }
    }
}

/// Runs a command in the keeper container, and returns whether it finished in time.
async fn exec_in_keeper(cluster: &Cluster, pod: &str, command: &str) -> bool {
    let words = command.split(' ').map(str::to_owned).collect();
    let Ok(process) = cluster.exec(pod, KEEPER, words).await else { return false };
    timeout(QUIT_TIMEOUT, process.join()).await.is_ok()
}

/// Ends the job's container, so that nothing runs unmetered while its files are fetched.
async fn quit(cluster: &Cluster, lease: &str, bundle: &[String]) -> Result<()> {
    let (first, began) = (manifest::pod_name(lease, 0), Instant::now());
    if let Ok(bridge) = Bridge::open(cluster, &first, bundle).await {
        let request = Request::Pod(pod::Request::Quit);
        let _ = timeout(QUIT_TIMEOUT, bridge.link.call::<()>(&request)).await;
    }
    // A pod that is being deleted does not update its status until all of it is killed.
    let runs_on =
        |it: &Pod| it.metadata.deletion_timestamp.is_none() && status::is_running(it, JOB);
    while cluster.pods(lease).await?.iter().any(|it| it.name_any() == first && runs_on(it)) {
        ensure!(began.elapsed() < QUIT_TIMEOUT, "its container does not end");
        sleep(POLL).await;
    }
    Ok(())
}
