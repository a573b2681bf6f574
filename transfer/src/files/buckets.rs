//! Has a host fetch files from URLs, and send files to a bucket. Each try gets newly signed URLs.

use std::ops::Range;

use anyhow::{Context, ensure};
use axum::http::Method;
use futures::{StreamExt, TryStreamExt, stream};
use gpumart_net::http::ApiError;
use gpumart_protocol::{
    Backoff, WorkPath,
    api::FileEntry,
    printable,
    remote::{Export, Failure, FailureKind, Import, Transferred},
};
use gpumart_storage::{Bucket, MultipartUpload, Object};
use serde::Serialize;
use tokio::time::sleep;

use super::{Content, Remote, Upload};
use crate::progress::ByteCounter;

const TRIES: u32 = 6;
const BACKOFF: Backoff = Backoff::new(500, 15_000);
const REQUESTS_AT_ONCE: usize = 4;
/// A request ends with its slowest transfer, so it has few large ones.
const REQUEST_FILES: usize = 128;
const REQUEST_BYTES: u64 = 128 << 20;
/// A larger file is sent to a bucket in parts.
const PART_BYTES: u64 = 64 << 20;

/// Whether an import failed because its source is not what was listed.
pub fn is_worth_relisting(error: &anyhow::Error) -> bool {
    let kinds = [FailureKind::Changed, FailureKind::Mismatch];
    error.downcast_ref().is_some_and(|it: &Failure| kinds.contains(&it.kind))
}

fn result(done: Transferred) -> Result<Transferred, Failure> {
    done.failure.clone().map_or(Ok(done), |it| Err(it.kind.because(it.message)))
}

impl Remote<'_> {
    /// Has the host do each transfer, of which `bytes_of` gives the size, and returns the outcomes in
    /// order. After a failure that is not a change of the file, those not yet begun are left out.
    async fn transfer_all<T, R: Serialize>(
        &self,
        route: &str,
        (all, bytes_of): (&[T], impl Fn(&T) -> u64),
        sign: impl AsyncFn(&T) -> anyhow::Result<R>,
        bar: &ByteCounter,
    ) -> anyhow::Result<Vec<Transferred>> {
        let (mut count, mut bytes) = (0, 0);
        let batches = all.chunk_by(|item, _| {
            (count, bytes) = (count + 1, bytes_of(item).saturating_add(bytes));
            let has_room = count < REQUEST_FILES && bytes < REQUEST_BYTES;
            (count, bytes) = if has_room { (count, bytes) } else { (0, 0) };
            has_room
        });
        let run = async |batch: &[T]| {
            let done = self.transfer(route, batch, &sign).await?;
            bar.inc(batch.iter().map(&bytes_of).sum());
            anyhow::Ok(done)
        };
        let (mut batches, mut outcomes) =
            (stream::iter(batches).map(&run).buffered(REQUESTS_AT_ONCE), Vec::new());
        while let Some(done) = batches.try_next().await? {
            let is_hopeless = done
                .iter()
                .filter_map(|it| it.failure.as_ref())
                .any(|it| it.kind != FailureKind::Changed);
            outcomes.extend(done);
            if is_hopeless {
                break;
            }
        }
        Ok(outcomes)
    }

    async fn transfer<T, R: Serialize>(
        &self,
        route: &str,
        batch: &[T],
        sign: &impl AsyncFn(&T) -> anyhow::Result<R>,
    ) -> anyhow::Result<Vec<Transferred>> {
        let (mut outcomes, mut left) =
            (vec![Transferred::default(); batch.len()], Vec::from_iter(0..batch.len()));
        for attempt in 1..=TRIES {
            let call = async {
                let requests: Vec<R> =
                    stream::iter(&left).then(|at| sign(&batch[*at])).try_collect().await?;
                let done: Vec<Transferred> = self
                    .slow_call(Method::POST, route, serde_json::to_vec(&requests)?.into())
                    .await?;
                ensure!(done.len() == left.len(), "the provider's answer is cut short");
                Ok(done)
            };
            match call.await {
                Err(error) if attempt == TRIES || ApiError::is_refusal(&error) => {
                    return Err(error);
                }
                Err(_) => {}
                Ok(done) => {
                    left.iter().zip(done).for_each(|(at, it)| outcomes[*at] = it);
                    left.retain(|at| {
                        outcomes[*at]
                            .failure
                            .as_ref()
                            .is_some_and(|it| it.kind == FailureKind::Transient)
                    });
                }
            }
            if left.is_empty() || attempt == TRIES {
                break;
            }
            sleep(BACKOFF.pause(attempt - 1)).await;
        }
        Ok(outcomes)
    }

    /// Has the host fetch the uploads that are remote, and returns their entries with their hashes.
    pub(super) async fn import(
        &self,
        uploads: &[Upload],
        bar: &ByteCounter,
    ) -> anyhow::Result<Vec<FileEntry>> {
        /// A file, a part of it to fetch, and whether it is then complete.
        type Step<'a> = (&'a FileEntry, &'a Object, Option<Range<u64>>, bool);
        let (mut fetches, mut commits, mut fetched) =
            (Vec::<Step<'_>>::new(), Vec::new(), Vec::new());
        for Upload { entry, content, .. } in uploads {
            let Content::Remote(object) = content else { continue };
            let parts = object.parts();
            let is_one = parts.len() == 1;
            fetches.extend(parts.into_iter().map(|part| (entry, &**object, Some(part), is_one)));
            commits.extend((!is_one).then_some((entry, &**object, None, true)));
        }
        let sign = async |(file, object, part, is_last): &Step<'_>| {
            let part = match part {
                Some(part) => Some(
                    object.sign(part).await.with_context(|| format!("cannot fetch {object}"))?,
                ),
                None => None,
            };
            Ok(Import {
                file: (*file).clone(),
                part,
                is_last: *is_last,
                checksum: object.checksum.clone(),
            })
        };
        for steps in [fetches, commits] {
            let bytes_of = |step: &Step<'_>| step.2.as_ref().map_or(0, |it| it.end - it.start);
            let outcomes = self.transfer_all("/import", (&steps, bytes_of), &sign, bar).await?;
            for ((file, object, _, is_last), done) in steps.iter().zip(outcomes) {
                let hash = result(done)
                    .with_context(|| format!("cannot fetch {}", printable(&object.to_string())))?
                    .hash;
                fetched.extend(is_last.then(|| FileEntry { hash, ..(*file).clone() }));
            }
        }
        Ok(fetched)
    }

    /// Has the host send files to a bucket, each under the name beside it. Returns whether each was
    /// sent, which one that has changed since it was listed is not.
    pub async fn export(
        &self,
        root: Option<&WorkPath>,
        files: &[(FileEntry, String)],
        bucket: &Bucket,
        bar: &ByteCounter,
    ) -> anyhow::Result<Vec<bool>> {
        let export = |file: &FileEntry, offset, bytes, url| Export {
            root: root.cloned(),
            file: file.clone(),
            offset,
            bytes,
            url,
        };
        let unless_changed = |done: Transferred, name: &str| match result(done) {
            Err(failure) if failure.kind == FailureKind::Changed => Ok(None),
            done => done.map(Some).with_context(|| format!("cannot write {bucket}/{name}")),
        };
        let (small, large): (Vec<_>, Vec<_>) =
            files.iter().enumerate().partition(|(_, it)| it.0.bytes <= PART_BYTES);
        let sign = async |(_, (file, name)): &(usize, &(FileEntry, String))| {
            Ok(export(file, 0, file.bytes, bucket.sign_put(name).await?))
        };
        let outcomes = self
            .transfer_all("/export", (&small, |it: &(_, &(FileEntry, _))| it.1.0.bytes), sign, bar)
            .await?;
        let mut are_sent = vec![false; files.len()];
        for ((at, (_, name)), done) in small.iter().zip(outcomes) {
            are_sent[*at] = unless_changed(done, name)?.is_some();
        }
        for (at, (file, name)) in large {
            let (upload, size) = (
                bucket.begin_upload(name).await?,
                PART_BYTES.max(file.bytes.div_ceil(MultipartUpload::MAX_PARTS)),
            );
            let bytes_of = |number: &u64| size.min(file.bytes - number * size);
            let sign = async |number: &u64| {
                Ok(export(file, number * size, bytes_of(number), upload.sign_part(*number).await?))
            };
            let send = async {
                let (numbers, mut etags) =
                    (Vec::from_iter(0..file.bytes.div_ceil(size)), Vec::new());
                for done in self.transfer_all("/export", (&numbers, bytes_of), sign, bar).await? {
                    let Some(done) = unless_changed(done, name)? else { return Ok(false) };
                    etags.push(done.etag.context("the bucket gave a part no ETag")?);
                }
                upload.complete(etags).await.map(|()| true)
            };
            let sent = send.await;
            if !matches!(sent, Ok(true)) {
                upload.abort().await;
            }
            are_sent[at] = sent?;
        }
        Ok(are_sent)
    }
}
