//! Filling a job's work folder, and bringing back what the job wrote there.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::{
    body::{Body, Bytes},
    http::{Method, header},
};
use cap_std::{ambient_authority, fs::Dir};
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_node::http::read_json;
use gpumart_protocol::{
    Limits, MIB, WorkPath,
    api::{FileEntry, FileList},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncWriteExt},
};
use tokio_util::io::ReaderStream;
use walkdir::WalkDir;

use crate::client::{ANSWER_TIMEOUT, Client, retry, within};

const TRANSFERS_AT_ONCE: usize = 8;
const TRANSFER_PATIENCE: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 256 * 1024;
/// The most files, each with the longest path.
const MAX_LIST_BYTES: usize = 16 << 20;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');

/// Something to put in the work folder.
pub(crate) struct Upload {
    pub(crate) path: WorkPath,
    /// `None` for a folder.
    pub(crate) file: Option<(Source, u64)>,
}

pub(crate) enum Source {
    Disk(PathBuf),
    Memory(Bytes),
}

/// Lists a local folder, and checks that all of it can be sent, before anything is paid.
pub(crate) fn scan(root: &Path) -> anyhow::Result<Vec<Upload>> {
    ensure!(fs::metadata(root)?.is_dir(), "it is not a folder");
    let mut uploads = Vec::new();
    for entry in WalkDir::new(root).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let (local, kind) = (entry.path(), entry.file_type());
        if !kind.is_file() && !kind.is_dir() {
            tracing::warn!("{local:?} is a link or a special file, and is not uploaded");
            continue;
        }
        let name = local.strip_prefix(root)?.to_str();
        let path = name.with_context(|| format!("{local:?} is not UTF-8"))?.parse()?;
        let opened = fs::File::open(local).with_context(|| format!("cannot read {local:?}"))?;
        let bytes = opened.metadata()?.len();
        uploads.push(Upload {
            path,
            file: kind.is_file().then(|| (Source::Disk(local.into()), bytes)),
        });
        ensure!(uploads.len() < Limits::MAX_FILES, "it has {} files or more", Limits::MAX_FILES);
    }
    Ok(uploads)
}

fn route(path: &WorkPath) -> String {
    format!("/files/{}", utf8_percent_encode(path.as_str(), ESCAPED))
}

/// Uploads everything, and returns the files as the provider then has them.
pub(crate) async fn upload(
    client: &Client,
    uploads: &[Upload],
) -> anyhow::Result<BTreeSet<FileEntry>> {
    let sending = stream::iter(uploads).map(|upload| async move {
        let sent = retry(TRANSFER_PATIENCE, || send(client, upload)).await;
        sent.with_context(|| format!("cannot upload {}", upload.path))
    });
    let entries: Vec<_> = sending.buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await?;
    Ok(entries.into_iter().flatten().collect())
}

async fn send(client: &Client, upload: &Upload) -> anyhow::Result<Option<FileEntry>> {
    let Some((source, bytes)) = &upload.file else {
        client.call(Method::PUT, &(route(&upload.path) + "/"), Bytes::new()).await?;
        return Ok(None);
    };
    let body = match source {
        Source::Memory(content) => Body::from(content.clone()),
        Source::Disk(path) => {
            let file = File::open(path).await?.take(*bytes);
            Body::from_stream(ReaderStream::with_capacity(file, CHUNK_BYTES))
        }
    };
    let request = client.request(Method::PUT, &route(&upload.path));
    let answer = client.send(request.header(header::CONTENT_LENGTH, *bytes), body).await?;
    read_json(answer, MAX_LIST_BYTES).await.map(Some)
}

/// Saves under `out` the files that differ from what was `uploaded`, up to the lease's disk limit.
pub(crate) async fn download(
    client: &Client,
    uploaded: &BTreeSet<FileEntry>,
    limits: &Limits,
    out: &Path,
) -> anyhow::Result<Vec<PathBuf>> {
    let list = || async {
        read_json(client.call(Method::GET, "/files", Bytes::new()).await?, MAX_LIST_BYTES).await
    };
    let FileList { page, mut omitted } = retry(TRANSFER_PATIENCE, list).await?;
    let (mut wanted, mut room) = (Vec::new(), limits.disk_mib.saturating_mul(MIB));
    for entry in page.items.into_iter().filter(|entry| !uploaded.contains(entry)) {
        match room.checked_sub(entry.bytes).filter(|_| wanted.len() < Limits::MAX_FILES) {
            Some(left) => {
                room = left;
                wanted.push(entry);
            }
            None => omitted = omitted.saturating_add(1),
        }
    }
    if omitted > 0 {
        tracing::warn!("not brought back: {omitted} links, odd names or files past the disk limit");
    }
    if wanted.is_empty() {
        return Ok(Vec::new());
    }

    fs::create_dir_all(out)?;
    let folder = &Dir::open_ambient_dir(out, ambient_authority())?;
    let fetching = stream::iter(&wanted).map(|entry| async move {
        let fetched = fetch(client, entry, folder).await;
        fetched.with_context(|| format!("cannot fetch {}", entry.path))?;
        Ok(out.join(entry.path.as_str()))
    });
    fetching.buffered(TRANSFERS_AT_ONCE).try_collect().await
}

/// A file takes its name only once it is whole, so a failure spoils no file that was there.
async fn fetch(client: &Client, entry: &FileEntry, folder: &Dir) -> anyhow::Result<()> {
    let path = Path::new(entry.path.as_str());
    folder.create_dir_all(path.parent().unwrap_or(path))?;
    let draft = path.with_file_name(format!(".gpumart-{:016x}", rand::random::<u64>()));
    let file = folder.create(&draft)?.into_std();
    let received = retry(TRANSFER_PATIENCE, || receive(client, entry, &file)).await;
    let saved = received.and_then(|()| Ok(folder.rename(&draft, folder, path)?));
    saved.inspect_err(|_| drop(folder.remove_file(&draft)))
}

async fn receive(client: &Client, entry: &FileEntry, file: &fs::File) -> anyhow::Result<()> {
    let mut file = File::from_std(file.try_clone()?);
    tokio::io::AsyncSeekExt::rewind(&mut file).await?;
    let answer = client.call(Method::GET, &route(&entry.path), Bytes::new()).await?;
    let (mut chunks, mut left) = (answer.into_body().into_data_stream(), entry.bytes);
    while let Some(chunk) = within(ANSWER_TIMEOUT, async { Ok(chunks.try_next().await?) }).await? {
        left = left.checked_sub(chunk.len() as u64).context("it is longer than it was listed")?;
        file.write_all(&chunk).await?;
    }
    ensure!(left == 0, "it is shorter than it was listed");
    Ok(file.flush().await?)
}
