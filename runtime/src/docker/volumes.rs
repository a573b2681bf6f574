//! Gives a container its volumes, and saves and restores the disk of a box.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use axum::body::Body;
use bollard::models::{ChangeType, FilesystemChange};
use gpumart_guest::{
    link::{self, Change, Request},
    workdir::{self, Bounds, WorkDir},
};
use gpumart_net::{
    http::{
        self,
        tunnel::{Duplex, read_packet, write_packet},
    },
    socket,
};
use gpumart_protocol::{
    MIB,
    exec::{MAX_PACKET_BYTES, Packet},
    log::Stream,
    volume::SavedDisk,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};

use super::{CALL_TIMEOUT_S, Container, DockerConfig, Engine, engine_name};
use crate::job::{Attached, JobFolder, Spec};

/// The file with the digest of a lease's image.
pub(super) const DIGEST: &str = "digest";
/// The file with the user that all of a volume was last given to.
const OWNER: &str = "owner";
/// The host is asked for room each time that a layer has grown by this.
const STEP_BYTES: u64 = 64 * MIB;

fn box_volume(folder: &JobFolder, spec: &Spec) -> Option<JobFolder> {
    spec.volumes.iter().find(|it| it.path.is_none()).map(|it| folder.beside(it.lease))
}

/// Each volume's folder, with its path in the container.
pub(super) fn mounts(folder: &JobFolder, spec: &Spec) -> Vec<(PathBuf, String)> {
    let mount = |it: &Attached| Some((folder.beside(it.lease).work(), it.path.clone()?));
    spec.volumes.iter().filter_map(mount).collect()
}

/// Gives the volumes to the job's user, unless their last job had the same one.
pub(super) fn hand_over(folder: &JobFolder, spec: &Spec, owner: (u32, u32)) -> io::Result<()> {
    for volume in
        spec.volumes.iter().filter(|it| it.path.is_some()).map(|it| folder.beside(it.lease))
    {
        if volume.read(OWNER) != Some(owner) {
            let _ = fs::remove_file(volume.join(OWNER));
            workdir::chown_all(&volume.work(), owner)?;
            volume.replace(OWNER, &owner)?;
        }
    }
    Ok(())
}

/// Takes a stopped box's work folder. Only a folder can replace ours, so no link gets mounted.
pub(super) fn take_work(folder: &JobFolder, spec: &Spec) -> anyhow::Result<()> {
    let Some(volume) = box_volume(folder, spec) else { return Ok(()) };
    fs::rename(volume.stopped_work(), folder.work()).context("cannot restore its work folder")
}

/// Returns that folder to its volume, if the box never started.
pub(super) fn give_back(folder: &JobFolder) -> io::Result<()> {
    let volume = folder.spec().ok().and_then(|spec| box_volume(folder, &spec));
    let Some(volume) = volume.filter(|it| !it.deleted().exists()) else { return Ok(()) };
    if volume.work().exists() && volume.stopped_work().symlink_metadata().is_err() {
        fs::rename(folder.work(), volume.stopped_work())?;
    }
    fs::create_dir_all(folder.work())
}

/// Applies a stopped box's changes to its image.
pub(super) async fn restore(
    folder: &JobFolder,
    spec: &Spec,
    container: &Container<'_>,
) -> anyhow::Result<()> {
    let Some(volume) = box_volume(folder, spec) else { return Ok(()) };
    let (layer, _) = WorkDir::open(&volume.work())?.read(&JobFolder::LAYER.parse()?)?;
    let (stream, layer) = (container.link.open().await?, tokio::fs::File::from_std(layer));
    run(stream, &Request::ApplyLayer, layer, mpsc::channel(1).0).await
}

/// Ends the volume of a box that has started, and so has its disk again.
pub(super) fn note_started(folder: &JobFolder, spec: &Spec) -> io::Result<()> {
    box_volume(folder, spec).map_or(Ok(()), |it| File::create(it.deleted()).map(drop))
}

/// Has the container's first process run one of its own tasks.
async fn run(
    mut stream: impl Duplex,
    request: &Request,
    mut input: impl AsyncRead + Unpin,
    output: mpsc::Sender<Vec<u8>>,
) -> anyhow::Result<()> {
    link::ask::<()>(&mut stream, request).await?.map_err(anyhow::Error::msg)?;
    let (mut from, mut to) = tokio::io::split(stream);
    let feed = async {
        loop {
            let mut piece = vec![0; MAX_PACKET_BYTES / 2];
            let bytes = input.read(&mut piece).await?;
            piece.truncate(bytes);
            if write_packet(&mut to, &Packet::Input(piece)).await.is_err() || bytes == 0 {
                return std::future::pending().await;
            }
        }
    };
    let listen = async {
        let mut said = Vec::new();
        loop {
            match read_packet(&mut from).await.context("the container has stopped")? {
                Packet::Output(Stream::Stdout, bytes) => _ = output.send(bytes).await,
                Packet::Output(_, bytes) if said.len() < MAX_PACKET_BYTES => said.extend(bytes),
                Packet::Exit(0) => return Ok(()),
                Packet::Exit(code) if said.is_empty() => bail!("it was ended with code {code}"),
                Packet::Exit(_) => bail!("{}", String::from_utf8_lossy(&said).trim()),
                _ => {}
            }
        }
    };
    tokio::select! { done = listen => done, failed = feed => failed }
}

impl DockerConfig {
    /// Lists what a container has changed. Podman puts each name's own bytes in its JSON, and
    /// bollard refuses the whole answer if one is not in UTF-8.
    async fn changes(&self, id: &str) -> anyhow::Result<Vec<FilesystemChange>> {
        let request =
            axum::http::Request::get(format!("/containers/{id}/changes")).body(Body::empty())?;
        let asking = http::exchange(socket::connect(&self.settings.socket).await?, request);
        let answer = tokio::time::timeout(Duration::from_secs(CALL_TIMEOUT_S), asking).await??;
        let (status, body) =
            (answer.status(), http::read_body(answer.into_body(), usize::MAX).await?);
        let text = String::from_utf8_lossy(&body);
        ensure!(status.is_success(), "the engine does not list its changes: {}", text.trim());
        Ok(serde_json::from_str::<Option<_>>(&text)?.unwrap_or_default())
    }

    /// Ends a running box's processes, and saves its changes to its image in its folder.
    pub async fn save_disk<F: Future<Output = bool>>(
        &self,
        folder: &JobFolder,
        has_room: impl Fn(u64) -> F,
    ) -> anyhow::Result<SavedDisk> {
        let (spec, engine) = (folder.spec()?, Engine::connect(self.clone()).await?);
        let agent = folder.agent_socket();
        let (connect, id) = (|| socket::connect(&agent), engine_name(&folder.name()));
        File::create(folder.quiesced())?;
        let quiesce = Request::Quiesce(spec.job.grace_s());
        link::ask::<()>(&mut connect().await?, &quiesce).await?.map_err(anyhow::Error::msg)?;

        let change = |kind| match kind {
            ChangeType::_0 => Change::Modified,
            ChangeType::_1 => Change::Added,
            ChangeType::_2 => Change::Deleted,
        };
        let changes = self.changes(&id).await?;
        let mounts = engine.docker.inspect_container(&id, None).await?.mounts.unwrap_or_default();
        let of_image =
            mounts.into_iter().filter(|it| it.name.as_ref().is_some_and(|it| !it.is_empty()));
        let volumes = of_image.filter_map(|it| Some((it.destination?, Change::Volume)));
        let changes = changes.into_iter().map(|it| (it.path, change(it.kind))).chain(volumes);
        let changes = serde_json::to_vec(&Vec::from_iter(changes))?;

        let draft = tempfile::NamedTempFile::new_in(folder.path())?;
        let (mut file, mut bytes) = (tokio::fs::File::from_std(draft.reopen()?), 0);
        // Headers take a little more than the files that the limit counts.
        let most_bytes = spec.limits.disk_mib.saturating_mul(2 * MIB);
        let (output, mut pieces) = mpsc::channel::<Vec<u8>>(16);
        let write = async {
            while let Some(piece) = pieces.recv().await {
                let is_new_step = bytes % STEP_BYTES < piece.len() as u64;
                bytes += piece.len() as u64;
                ensure!(bytes <= most_bytes, "it is larger than the lease's disk");
                ensure!(!is_new_step || has_room(STEP_BYTES).await, "the host has no room for it");
                file.write_all(&piece).await?;
            }
            Ok(())
        };
        tokio::try_join!(run(connect().await?, &Request::SaveLayer, &changes[..], output), write)?;
        file.flush().await?;
        file.sync_all().await?;
        draft.persist(folder.join(JobFolder::LAYER))?;

        let folders = [folder.work(), folder.mounts()].map(|it| WorkDir::open(&it));
        let measure = move || {
            folders.iter().flatten().map(|it| it.usage(Bounds::CONTAINER).bytes).sum::<u64>()
        };
        let bytes = bytes + tokio::task::spawn_blocking(measure).await?;
        Ok(SavedDisk { bytes, digest: folder.read(DIGEST), failure: None })
    }
}
