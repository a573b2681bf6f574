//! Downloads the files that a job has created or changed.

use std::{collections::BTreeSet, path::Path};

use gpumart_jobfile::MOUNTS;
use gpumart_protocol::{
    MIB, Sales, Terms,
    api::{FileEntry, FileKind},
};

use super::{bucket_outputs, journal::Journal, output_filter::OutputFilter};
use crate::{
    event::{Events, Stage},
    files::{
        Download, Existing, FileHistory, Manifest, OMITTED, Remote, RemoteListing, Saved,
        is_changed, local_target, parents,
    },
    session::Session,
    spec::bucket_at,
    text::{amount, remark, some_of},
};

/// Folders that tools generate, which hold code that this machine could run without being asked.
/// For a WASI job, only the first is left out.
const NOT_OUTPUTS: [&str; 4] = [".git", ".venv", "__pycache__", "node_modules"];

#[derive(Default)]
pub(super) struct Outputs {
    pub(super) saved: Vec<Saved>,
    /// Whether the job got its upload, and no output was left out for lack of space.
    pub(super) is_whole: bool,
    pub(super) were_trimmed: bool,
    /// Whether the job wrote files, and `--outputs` matches none of them.
    pub(super) matched_nothing: bool,
    /// A line for each kind of file that was not brought back.
    pub(super) left: Vec<String>,
}

/// The folders whose contents are never a job's outputs.
pub(super) fn left_out(is_container: bool) -> &'static [&'static str] {
    if is_container { &NOT_OUTPUTS[..] } else { &NOT_OUTPUTS[..1] }
}

/// Saves an ended lease's outputs: what differs from what was sent.
pub(super) async fn save(
    session: &Session<'_>,
    terms: &Terms,
    out: &Path,
    history: FileHistory,
    events: &Events,
) -> anyhow::Result<Outputs> {
    let Some(sent) = session.sent() else { return Ok(Outputs::default()) };
    let record = session.buyer.reload(session.id).await?.record;
    let patterns = match &record.job {
        Some(job) => Journal::find(session.buyer, job).await?.map(|it| it.header().outputs.clone()),
        None => None,
    };
    let filter = OutputFilter::new(&patterns.unwrap_or_default(), session.workdir().as_deref())?;
    let left_out = left_out(record.image.is_some());
    let skipped = [left_out, &filter.unlisted(&sent)].concat();
    let listing = Remote::of(&session.client).manifest(None, &skipped).await?;
    save_changes(session, terms, (listing, left_out, &filter), &sent, out, history, events).await
}

/// Saves the entries of a listing that differ from `sent`, up to the lease's disk limit.
pub(super) async fn save_changes(
    session: &Session<'_>,
    terms: &Terms,
    (listing, left_out, filter): (RemoteListing, &[&str], &OutputFilter),
    sent: &Manifest,
    out: &Path,
    mut history: FileHistory,
    events: &Events,
) -> anyhow::Result<Outputs> {
    let RemoteListing { files, mut omitted, mut omitted_names, trimmed } = listing;
    let folders = filter.caches(&files, sent);
    let cache_of = |FileEntry { path, .. }: &FileEntry| {
        let names = || path.as_str().split('/');
        let tools =
            left_out.iter().find(|folder| names().any(|it| it.eq_ignore_ascii_case(folder)));
        let around = || parents(path).chain([path.clone()]).find(|it| folders.contains(it));
        let other = || (!folders.is_empty()).then(around).flatten().map(|it| it.to_string());
        tools.map(ToString::to_string).or_else(other)
    };
    let (mut changed, mut unchanged): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|it| is_changed(it, sent));

    changed.retain(|it| ![Sales::NOTICE_FILE, MOUNTS].contains(&it.path.as_str()));
    let (in_buckets, bucket) = (session.written_back()?, bucket_at(out)?);
    changed.retain(|it| in_buckets.iter().all(|root| it.path.below(root).is_none()));
    // Take small files first, since the largest are the likeliest cause of passing the limit.
    changed.sort_by_key(|file| file.bytes);
    let (mut wanted, mut caches, mut too_large) = (Vec::new(), BTreeSet::new(), Vec::new());
    let (workdir, mut unwanted) = (session.workdir(), Vec::new());
    let nearby = |file: &FileEntry| {
        let held = history.checkpoint.iter().map(|it| it.join(file.path.as_str()));
        let source = workdir.iter().filter(|_| sent.contains_key(&file.path));
        held.chain(source.map(|it| it.join(file.path.as_str()))).find(|it| it.is_file())
    };
    let mut room = terms.limits.disk_mib.saturating_mul(MIB);
    for file in changed {
        if let Some(folder) = cache_of(&file) {
            caches.insert(folder);
        } else if !filter.wants(&file) {
            match file.kind {
                FileKind::Folder => unchanged.push(file),
                _ => unwanted.push(file.path.to_string()),
            }
        } else if file.kind == FileKind::Link
            && (bucket.is_some() || local_target(&file, file.path.as_str().as_ref()).is_none())
        {
            omitted = omitted.saturating_add(1);
            omitted_names.push(file.path.to_string());
        } else if let Some(left) = room.checked_sub(file.bytes) {
            room = left;
            wanted.push(Download { nearby: nearby(&file), ..Download::of(file) });
        } else {
            too_large.push(file.path.to_string());
        }
    }
    let matched_nothing = filter.is_selective() && wanted.is_empty() && !unwanted.is_empty();
    let remarks = [
        (omitted > 0).then(|| format!("{}: {OMITTED}", some_of(&omitted_names, omitted))),
        remark(&too_large, "past the disk limit"),
        remark(&Vec::from_iter(caches), "see `gpumart cp`"),
        remark(
            &unwanted,
            if matched_nothing {
                "--outputs matches no file; see `gpumart cp`"
            } else {
                "by --outputs"
            },
        ),
    ];
    let left =
        Vec::from_iter(remarks.into_iter().flatten().map(|it| format!("not brought back: {it}")));
    left.iter().for_each(|it| events.notice("left", it));

    let is_whole = too_large.is_empty() && !trimmed;
    let mut outputs =
        Outputs { saved: Vec::new(), is_whole, were_trimmed: trimmed, matched_nothing, left };
    if wanted.is_empty() {
        return Ok(outputs);
    }
    // Also fetch the outputs' parent folders, for their modes and times.
    let around: BTreeSet<_> = wanted.iter().flat_map(|it| parents(&it.file.path)).collect();
    let folders = unchanged.into_iter().filter(|it| it.kind == FileKind::Folder);
    wanted.extend(folders.filter(|it| around.contains(&it.path)).map(Download::of));
    wanted.sort_by(|one, other| one.file.path.cmp(&other.file.path));

    let count = wanted.iter().filter(|it| it.file.kind != FileKind::Folder).count();
    let bytes = Download::total_bytes(&wanted);
    let bar = events.begin_transfer(Stage::Fetching, amount(count, bytes), bytes);
    if let Some(url) = bucket {
        let files = wanted.into_iter().map(|it| it.file).filter(|it| it.kind.is_file()).collect();
        outputs.saved = bucket_outputs::save(session, &url, files, &history, &bar).await?;
        return Ok(outputs);
    }
    history.sent.extend(sent.clone());
    let existing = Existing::Keep(session.id, &history);
    outputs.saved =
        Remote::of(&session.client).download(&wanted, &terms.limits, out, existing, &bar).await?;
    Ok(outputs)
}
