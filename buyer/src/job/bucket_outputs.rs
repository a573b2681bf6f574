//! Has a host save a job's outputs in a bucket. As on this machine, nothing of the user's is replaced.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use gpumart_protocol::{api::FileEntry, checkpoint::is_log};
use gpumart_storage::{Bucket, BucketUrl};

use crate::{
    event::ByteCounter,
    files::{FileHistory, Remote, Saved, short_hash, write_durably},
    session::Session,
};

pub(super) async fn save(
    session: &Session<'_>,
    url: &BucketUrl,
    files: Vec<FileEntry>,
    history: &FileHistory,
    bar: &ByteCounter,
) -> anyhow::Result<Vec<Saved>> {
    let bucket = Bucket::open(url, &session.access().await?).await?;
    let taken = BTreeSet::from_iter(bucket.list().await?.into_iter().map(|it| it.0));
    // A try that is repeated must know its own objects from the user's, so names are chosen once.
    let record = format!("names-{}.json", short_hash(&url.to_string()));
    let mut names: BTreeMap<String, (String, Option<String>)> =
        session.read(&record).and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default();
    for file in &files {
        let path = file.path.to_string();
        if names.contains_key(&path) {
            continue;
        }
        let beside = (format!("{path}.{}", session.id), Some(path.clone()));
        let chosen = match history.earlier.get(&file.path) {
            _ if !taken.contains(&path) => (path.clone(), None),
            Some(earlier) if earlier.is_carried && !is_log(&file.path) => (path.clone(), None),
            Some(earlier) => {
                let aside = format!("{path}.{}", earlier.lease);
                bucket.copy(&path, &aside).await.map_or(beside, |()| (path.clone(), Some(aside)))
            }
            None => beside,
        };
        names.insert(path, chosen);
    }
    write_durably(&session.file(&record)?, &names)?;

    let files =
        Vec::from_iter(files.into_iter().map(|it| (it.clone(), names[it.path.as_str()].0.clone())));
    let are_sent = Remote::of(&session.client).export(None, &files, &bucket, bar).await?;
    ensure!(!are_sent.contains(&false), "the host did not send some of the files to {bucket}");
    let saved = |(entry, name): (FileEntry, String)| {
        let other = names[entry.path.as_str()].1.clone().map(Into::into);
        Saved { entry, at: name.into(), other }
    };
    Ok(files.into_iter().map(saved).collect())
}
