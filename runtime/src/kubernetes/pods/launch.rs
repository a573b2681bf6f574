//! Creates a lease's pods and sends them the agent bundle and files, before any image code runs.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use gpumart_guest::{
    link::{
        self, GuestInfo, Link, Reply, Request,
        pod::{self, DATA_FOLDER},
    },
    workdir,
};
use gpumart_net::clock;
use gpumart_protocol::{EndReason, Image, api::FileKind};
use tokio::time::{sleep, timeout};
use tokio_util::io::SyncIoBridge;

use super::{Bridge, Pods, ResumeState, status};
use crate::{
    container::{Pinned, Source, agent_bundle, failed, invocation},
    job::{Attached, JobFolder, MAX_CARDS, Outcome},
    kubernetes::{
        claims, copying,
        manifest::{self, BUNDLE, ClaimMount, JOB, Mount, NodeShare, PodTemplate},
    },
};

/// How long a pod may be unschedulable, and how long it may be pending before a stop is free.
const PENDING_TIMEOUT: Duration = Duration::from_secs(30);
/// A container is running a moment before its first process listens.
const LINK_TRIES: usize = 20;
/// Creates each mount source (a folder if it ends in `/`). The kubelet would make root own them.
const MAKE_MOUNTS: &str = r#"for it; do mkdir -p "${it%/*}" && touch "$it" || exit; done"#;
const LINK_PAUSE: Duration = Duration::from_millis(250);

/// Blames the provider. The cause may reveal cluster internals, so the buyer sees only `words`.
fn ours(words: &'static str) -> impl Fn(anyhow::Error) -> Outcome {
    move |error| failed(error.context(words))
}

/// Without NVIDIA's runtime a pod still starts, but with no cards or with all of them.
async fn check_devices(link: &Link, share: &NodeShare) -> Result<()> {
    let (card, minors, shared) = match share.is_amd() {
        true => ("/dev/dri/renderD", 128..256, "/dev/kfd"),
        false => ("/dev/nvidia", 0..MAX_CARDS, "/dev/nvidiactl"),
    };
    let (cards, leased) = (minors.map(|minor| format!("{card}{minor}")), share.devices.len());
    let devices = cards.chain([shared.to_owned()]).map(PathBuf::from).collect();
    let GuestInfo { mut devices, .. } = link.call(&Request::Survey { devices }).await?;
    let (has_driver, found) = (devices.pop().flatten().is_some(), devices.iter().flatten().count());
    let is_right = has_driver && found == leased;
    ensure!(is_right, "its pod has {found} of the node's cards, and not {leased}");
    Ok(())
}

impl Pods<'_> {
    pub(super) async fn launch(&self) -> Result<ResumeState, Outcome> {
        let (job, folder, settings) = (&self.spec.job, &self.worker.folder, &self.cluster.settings);
        let named = job.image.as_ref().filter(|_| !self.shares.is_empty());
        let named = named.context("its lease is not for a cluster").map_err(failed)?;
        let cache = folder.config().map_err(failed)?.modules.with_file_name("manifests");
        let (image, source) = self.pin(named, &cache).await?;
        let mounts = self.mounts().map_err(Outcome::bad_program)?;
        let (command, cwd) = invocation(job, &image.config)?;

        let (lease, archive) = (folder.name(), folder.join("kit.tar"));
        let bundle = File::create(&archive)
            .and_then(|file| agent_bundle::archive(&folder.join("kit"), &file));
        let bundle = bundle.context("cannot pack the agent bundle").map_err(failed)?;
        let claims =
            self.claims().await.map_err(ours("the cluster did not make its volume's claim"))?;
        let plan = PodTemplate {
            settings,
            lease: &lease,
            image: &image,
            has_login: source.login.is_some(),
            bundle: (&bundle.mounts[0].1, &bundle.command),
            limits: self.spec.limits,
            cpu_millis: self.spec.hardware.cpu_millis,
            mounts: &mounts,
            claims: &Vec::from_iter(claims.iter().map(|it| it.0.clone())),
            grace_s: job.grace_s(),
        };
        self.create(&plan, &source).await.map_err(ours("the cluster did not create its pod"))?;

        let deadline = Duration::from_secs(settings.containers.pull_deadline_s);
        let late = |reason, time: Duration| {
            Outcome::because(reason, &format!("its pod did not start in {} s", time.as_secs()))
        };
        let ready = async {
            self.until(|pods| pods.iter().all(Option::is_some).then_some(())).await;
            let prepare = async {
                let scheduled = timeout(deadline, self.schedule()).await;
                scheduled.map_err(|_| late(EndReason::ProviderFailed, deadline))??;
                let ranks = 0..self.shares.len();
                try_join_all(ranks.map(|rank| self.prepare(rank, &plan, &archive))).await
            };
            tokio::select! {
                biased;
                outcome = self.ending() => Err(outcome),
                addresses = prepare => addresses,
            }
        };
        // Kubernetes does not show a pull's progress.
        let longest = settings.containers.longest_pull();
        let ready = timeout(longest, ready).await;
        let _ = fs::remove_file(archive);
        let addresses = ready.map_err(|_| late(settings.containers.blame(named), longest))??;
        self.fill_claims(&claims)
            .await
            .map_err(ours("its volume's files did not reach their claim"))?;
        let (at_ms, image_env) = (clock::now_ms(), image.config.env);
        Ok(ResumeState { at_ms, bundle: bundle.command, command, cwd, image_env, addresses })
    }

    /// Reads the image's config, which Kubernetes does not expose, and picks the source to pull.
    async fn pin(&self, image: &Image, cache: &Path) -> Result<(Pinned, Source), Outcome> {
        let settings = &self.cluster.settings.containers;
        let login = self.spec.job.registry.as_ref();
        settings.check_registry(image).await?;
        for source in settings.shortcuts(image, login).await {
            match settings.pin(&source, cache).await {
                Ok(pinned) => return Ok((pinned, source)),
                Err(why) => eprintln!("{}: {why}", source.image),
            }
        }
        let origin = Source { image: image.clone(), login: login.cloned() };
        let pinned = settings.pin(&origin, cache).await;
        Ok((pinned.map_err(|why| settings.unpinned(image, &why))?, origin))
    }

    fn mounts(&self) -> Result<Vec<Mount<'_>>> {
        let (job, work) = (&self.spec.job, workdir::WorkDir::open(&self.worker.folder.work())?);
        let mut mounts = Vec::new();
        if let Some(target) = &job.work_mount {
            mounts.push(Mount { target, upload: "", is_file: false });
        }
        for (target, upload) in &job.mounts {
            let kind = work.entry(upload).ok().map(|it| it.kind);
            let Some(kind) = kind.filter(|it| *it != FileKind::Link) else {
                bail!("cannot mount {upload}: it is neither a file nor a folder");
            };
            mounts.push(Mount { target, upload: upload.as_str(), is_file: kind.is_file() });
        }
        Ok(mounts)
    }

    async fn create(&self, plan: &PodTemplate<'_>, source: &Source) -> Result<()> {
        let (cluster, marker) = (&self.cluster, self.worker.folder.container());
        if marker.exists() {
            copying::delete(cluster, plan.lease).await?;
            self.until(|pods| pods.iter().all(Option::is_none).then_some(())).await;
        }
        File::create(marker)?;
        let policy =
            cluster.create(&manifest::policy(&cluster.settings, plan.lease)?, false).await?;
        if let Some(login) = &source.login {
            cluster.create(&plan.secret(&source.image, login)?, false).await?;
        }
        for (rank, share) in self.shares.iter().enumerate() {
            cluster.create(&plan.pod(rank, share, Some(&policy))?, false).await?;
        }
        Ok(())
    }

    /// Waits until every pod is scheduled and its init container is running.
    async fn schedule(&self) -> Result<(), Outcome> {
        let excuse = |outcome| self.worker.progress.lock().excuse = outcome;
        let pending = || Some(Outcome::because(EndReason::Evicted, "its pod was still pending"));
        let refusal = |pods: &[Option<&_>]| {
            pods.iter().find_map(|pod| status::unschedulable((*pod)?).map(str::to_owned))
        };
        let no_room = async {
            loop {
                self.until(refusal).await;
                excuse(pending());
                sleep(PENDING_TIMEOUT).await;
                if let Some(why) = self.until(|pods| Some(refusal(pods))).await {
                    return Err(ours("the cluster has no room for its pod")(anyhow!(why)));
                }
            }
        };
        let slow = async {
            sleep(PENDING_TIMEOUT).await;
            excuse(pending());
            std::future::pending().await
        };
        let has_begun = |pods: &[Option<&_>]| {
            pods.iter().all(|it| it.is_some_and(|it| status::is_running(it, BUNDLE))).then_some(())
        };
        tokio::select! {
            () = self.until(has_begun) => excuse(None),
            refused = no_room => return refused,
            never = slow => never,
        }
        Ok(())
    }

    /// Returns the pod's IP address.
    async fn prepare(
        &self,
        rank: usize,
        plan: &PodTemplate<'_>,
        archive: &Path,
    ) -> Result<String, Outcome> {
        self.send_bundle(rank, plan, archive).await.map_err(ours("its pod cannot be reached"))?;
        let address = self.until(|pods| {
            pods[rank].filter(|it| status::is_running(it, JOB))?.status.as_ref()?.pod_ip.clone()
        });
        let address = address.await;
        let sent = self.send_files(rank, plan.bundle.1).await;
        sent.map_err(ours("its files did not reach its pod"))?;
        let link = self.bridges.borrow()[&rank].link.clone();
        check_devices(&link, &self.shares[rank]).await.map_err(failed)?;
        Ok(address)
    }

    async fn send_bundle(&self, rank: usize, plan: &PodTemplate<'_>, archive: &Path) -> Result<()> {
        let script = format!("mkdir {DATA_FOLDER}/work {DATA_FOLDER}/home && {MAKE_MOUNTS}");
        let source = |Mount { upload, is_file, .. }: &Mount<'_>| {
            format!("{DATA_FOLDER}/work/{upload}{}", if *is_file { "" } else { "/" })
        };
        let sources = plan.mounts.iter().map(source).collect();
        copying::send_bundle(
            &self.cluster,
            (&self.name(rank), BUNDLE),
            (archive, plan.bundle.0),
            &script,
            sources,
        )
        .await
    }

    /// Makes each volume's claim. Returns each with its volume, and whether it must be filled.
    async fn claims(&self) -> Result<Vec<(ClaimMount, JobFolder, bool)>> {
        let mut all = Vec::new();
        for Attached { lease, path, size_mib } in &self.spec.volumes {
            let (target, volume) = (
                path.clone().context("a cluster starts no stopped box")?,
                self.worker.folder.beside(*lease),
            );
            let (name, is_new) = self.cluster.claim_for(&volume, *size_mib).await?;
            all.push((ClaimMount { name, target }, volume, is_new));
        }
        Ok(all)
    }

    async fn fill_claims(&self, claims: &[(ClaimMount, JobFolder, bool)]) -> Result<()> {
        for (ClaimMount { target, .. }, volume, is_new) in claims {
            if *is_new {
                let link = self.bridges.borrow()[&0].link.clone();
                let mut stream = link.open().await?;
                let request = Request::Pod(pod::Request::UnpackAt(target.into()));
                link::ask::<()>(&mut stream, &request).await?.map_err(|why| anyhow!(why))?;
                send_folder(volume.work(), stream).await?;
            }
            claims::note_in_use(volume).await?;
        }
        Ok(())
    }

    async fn send_files(&self, rank: usize, bundle: &[String]) -> Result<()> {
        let ask = async || {
            let bridge = Bridge::open(&self.cluster, &self.name(rank), bundle).await?;
            let mut stream = bridge.link.open().await?;
            let reply = link::ask::<()>(&mut stream, &Request::Pod(pod::Request::Unpack)).await?;
            reply.map_err(|why| anyhow!(why))?;
            anyhow::Ok((bridge, stream))
        };
        let mut asked = ask().await;
        for _ in 1..LINK_TRIES {
            if asked.is_err() {
                sleep(LINK_PAUSE).await;
                asked = ask().await;
            }
        }
        let (bridge, stream) = asked?;
        self.bridges.borrow_mut().insert(rank, bridge);
        send_folder(self.worker.folder.work(), stream).await
    }
}

async fn send_folder(folder: PathBuf, stream: link::Stream) -> Result<()> {
    let mut to = SyncIoBridge::new(stream);
    let send = move || (workdir::pack(&folder, &mut to, u64::MAX), to.into_inner());
    let (sent, mut stream) = tokio::task::spawn_blocking(send).await?;
    link::receive::<Reply<()>>(&mut stream).await?.map_err(|why| anyhow!(why)).and(Ok(sent?))
}
