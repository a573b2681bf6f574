//! One lease's checkpoint in a bucket. See [`gpumart_protocol::checkpoint`] for the format.
//!
//! A host has written it, so nothing in its index is trusted.

use std::{
    fs::Permissions,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use cap_std::{ambient_authority, fs::Dir};
use futures::TryStreamExt;
use gpumart_protocol::{
    WorkPath,
    api::{FileEntry, FileKind},
    checkpoint::{Extent, Snapshot, SnapshotPlan},
};
use object_store::signer::Method;

use crate::{
    bucket::Bucket,
    object::{Address, Listed, Object, Source},
};

pub(crate) const INDEX: &str = "gpumart-checkpoint.json";
const MAX_INDEX_BYTES: u64 = 128 << 20;
/// No object is larger.
const MAX_SLOT_BYTES: u64 = 5 << 30;

/// Signs all the URLs that a host needs for `time`.
pub async fn plan(
    place: &Bucket,
    folder: WorkPath,
    every: Duration,
    time: Duration,
) -> anyhow::Result<SnapshotPlan> {
    let (sign, mut slots) = (
        async |name: &str| place.sign(Method::PUT, name, time, Default::default()).await,
        Vec::new(),
    );
    for slot in 0..SnapshotPlan::SLOTS {
        slots.push(sign(&slot.to_string()).await?);
    }
    Ok(SnapshotPlan {
        folder,
        every_ms: every.as_millis() as u64,
        index: sign(INDEX).await?,
        slots,
    })
}

/// Whether a host has completed a checkpoint there.
pub async fn exists(place: &Bucket) -> anyhow::Result<bool> {
    Ok(index_bytes(place).await?.is_some())
}

/// Listing tells a missing index from one that may not be read, which asking for it does not.
async fn index_bytes(place: &Bucket) -> anyhow::Result<Option<u64>> {
    Ok(place.list().await?.into_iter().find(|it| it.0 == INDEX).map(|it| it.1.size))
}

async fn read(place: &Bucket) -> anyhow::Result<Option<Snapshot>> {
    let Some(bytes) = index_bytes(place).await? else { return Ok(None) };
    let damaged = || format!("the checkpoint in {place} is damaged");
    ensure!(bytes <= MAX_INDEX_BYTES, damaged());
    let text = place.read(INDEX, 0..MAX_INDEX_BYTES).await?.try_concat().await?;
    let snapshot: Snapshot = serde_json::from_slice(&text).ok().with_context(damaged)?;
    ensure!(
        snapshot.version == Snapshot::VERSION,
        "the checkpoint in {place} needs a newer gpumart"
    );
    let is_sound = |(file, extents): &(FileEntry, Vec<Extent>)| {
        let fits =
            |it: &Extent| it.offset <= MAX_SLOT_BYTES && (1..=MAX_SLOT_BYTES).contains(&it.bytes);
        extents.len() <= SnapshotPlan::SLOTS
            && extents.iter().all(fits)
            && extents.iter().map(|it| it.bytes).sum::<u64>() == file.bytes
            && file.kind.is_file() == file.hash.is_some()
    };
    ensure!(
        snapshot.entries.len() <= Snapshot::MAX_ENTRIES && snapshot.entries.iter().all(is_sound),
        damaged()
    );
    Ok(Some(snapshot))
}

/// Lists its entries under `root`, if there is a checkpoint.
pub async fn list(place: &Arc<Bucket>, root: &WorkPath) -> anyhow::Result<Option<Vec<Listed>>> {
    let listed = |(entry, extents): (FileEntry, Vec<Extent>)| {
        let piece = |it: Extent| {
            (Address::Bucket(place.clone(), it.slot.to_string()), it.offset..it.offset + it.bytes)
        };
        let pieces = Vec::from_iter(extents.into_iter().map(piece));
        let source = match pieces.is_empty() {
            true => Source::Inline(Vec::new()),
            false => Source::Remote(Object {
                pieces,
                is_whole: false,
                has_ranges: true,
                etag: None,
                checksum: None,
            }),
        };
        Ok(Listed {
            entry: FileEntry { path: format!("{root}/{}", entry.path).parse()?, ..entry },
            source,
        })
    };
    read(place).await?.map(|it| it.entries.into_iter().map(listed).collect()).transpose()
}

/// Saves its files in a new or empty folder, and returns their number and size. Links are left out.
pub async fn download(place: &Bucket, to: &Path) -> anyhow::Result<(usize, u64)> {
    let snapshot =
        read(place).await?.with_context(|| format!("{place} holds no checkpoint of gpumart's"))?;
    std::fs::create_dir_all(to)?;
    let (folder, mut totals) = (Dir::open_ambient_dir(to, ambient_authority())?, (0, 0));
    ensure!(folder.entries()?.next().is_none(), "{} is not empty", to.display());
    let name = format!(".gpumart-{:016x}.part", rand::random::<u64>());
    for (file, extents) in snapshot.entries.iter().filter(|it| it.0.kind != FileKind::Link) {
        let path = Path::new(file.path.as_str());
        if file.kind == FileKind::Folder {
            folder.create_dir_all(path)?;
            continue;
        }
        let save = async {
            let (mut draft, mut hasher) = (folder.create(&name)?.into_std(), blake3::Hasher::new());
            for Extent { slot, offset, bytes } in extents {
                let mut pieces = place.read(&slot.to_string(), *offset..offset + bytes).await?;
                while let Some(piece) = pieces.try_next().await? {
                    draft.write_all(&piece).map(|()| hasher.update(&piece))?;
                }
            }
            ensure!(
                file.hash.is_some_and(|it| hasher.finalize() == it.0),
                "its content has the wrong hash"
            );
            draft
                .set_permissions(Permissions::from_mode(file.mode.unwrap_or(0) & 0o755 | 0o600))?;
            draft.set_modified(SystemTime::UNIX_EPOCH + Duration::from_micros(file.modified_us))?;
            folder.create_dir_all(Path::new(".").join(path).with_file_name(""))?;
            anyhow::Ok(folder.rename(&name, &folder, path)?)
        };
        save.await
            .inspect_err(|_| _ = folder.remove_file(&name))
            .with_context(|| format!("cannot fetch {}", file.path))?;
        totals = (totals.0 + 1, totals.1 + file.bytes);
    }
    Ok(totals)
}

/// Deletes all that is there, the index first.
pub async fn delete(place: &Bucket) -> anyhow::Result<()> {
    let objects = place.list().await?;
    let (indexes, slots): (Vec<_>, Vec<_>) =
        objects.iter().map(|it| &*it.0).partition(|it| it.ends_with(INDEX));
    place.delete(indexes).await?;
    place.delete(slots).await
}
