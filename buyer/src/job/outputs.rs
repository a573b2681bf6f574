//! Downloads the files that a job has created or changed.

use std::{collections::BTreeSet, path::Path};

use gpumart_protocol::{
    MIB, Sales, Terms,
    api::{FileEntry, FileKind},
};

use crate::{
    event::{Events, Stage},
    files::{
        Download, Existing, FileHistory, Remote, RemoteListing, Saved, is_changed, local_target,
        parents,
    },
    jobfile::MOUNTS,
    session::Session,
    text::{amount, some_of},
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
}

/// Saves what differs from what was sent, up to the lease's disk limit.
pub(super) async fn save(
    session: &Session<'_>,
    terms: &Terms,
    (out, history): (&Path, &FileHistory),
    events: &Events,
) -> anyhow::Result<Outputs> {
    let Some(sent) = session.sent() else { return Ok(Outputs::default()) };
    let is_container = session.buyer.reload(session.id).await?.record.image.is_some();
    let (remote, left_out) = (
        Remote::of(&session.client),
        &NOT_OUTPUTS[..if is_container { NOT_OUTPUTS.len() } else { 1 }],
    );
    let RemoteListing { files, mut omitted, mut omitted_names, trimmed } =
        remote.manifest(None, left_out).await?;
    let cache_of = |entry: &FileEntry| {
        left_out
            .iter()
            .find(|folder| entry.path.as_str().split('/').any(|it| it.eq_ignore_ascii_case(folder)))
    };
    let (mut changed, unchanged): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|it| is_changed(it, &sent));

    // Take small files first, since the largest are the likeliest cause of passing the limit.
    changed.sort_by_key(|file| file.bytes);
    let (mut wanted, mut caches, mut too_large) = (Vec::new(), BTreeSet::new(), Vec::new());
    let mut room = terms.limits.disk_mib.saturating_mul(MIB);
    for file in
        changed.into_iter().filter(|it| ![Sales::NOTICE_FILE, MOUNTS].contains(&it.path.as_str()))
    {
        if let Some(folder) = cache_of(&file) {
            caches.insert(*folder);
        } else if file.kind == FileKind::Link
            && local_target(&file, file.path.as_str().as_ref()).is_none()
        {
            omitted = omitted.saturating_add(1);
            omitted_names.push(file.path.to_string());
        } else if let Some(left) = room.checked_sub(file.bytes) {
            room = left;
            wanted.push(Download::of(file));
        } else {
            too_large.push(file.path.to_string());
        }
    }
    let remarks = [
        (omitted > 0).then(|| {
            format!(
                "{}: links that lead outside, special files or odd names",
                some_of(&omitted_names, omitted)
            )
        }),
        (!too_large.is_empty())
            .then(|| format!("{}: past the disk limit", some_of(&too_large, too_large.len()))),
        (!caches.is_empty())
            .then(|| format!("{}: see `gpumart cp`", Vec::from_iter(caches).join(", "))),
    ];
    for remark in remarks.into_iter().flatten() {
        events.notice("left", format!("not brought back: {remark}"));
    }

    let mut outputs = Outputs {
        saved: Vec::new(),
        is_whole: too_large.is_empty() && !trimmed,
        were_trimmed: trimmed,
    };
    if wanted.is_empty() {
        return Ok(outputs);
    }
    // Also fetch the outputs' parent folders, for their modes and times.
    let around: BTreeSet<_> = wanted.iter().flat_map(|it| parents(&it.file.path)).collect();
    wanted.extend(
        unchanged
            .into_iter()
            .filter(|it| it.kind == FileKind::Folder && around.contains(&it.path))
            .map(Download::of),
    );
    wanted.sort_by(|one, other| one.file.path.cmp(&other.file.path));

    let (count, bytes) = (
        wanted.iter().filter(|it| it.file.kind != FileKind::Folder).count(),
        Download::total_bytes(&wanted),
    );
    let bar = events.begin_transfer(Stage::Fetching, amount(count, bytes), bytes);
    let history = FileHistory {
        sent: history.sent.clone().into_iter().chain(sent).collect(),
        earlier: history.earlier.clone(),
    };
    outputs.saved = remote
        .download(&wanted, &terms.limits, (out, Existing::Keep(session.id, &history)), &bar)
        .await?;
    Ok(outputs)
}
