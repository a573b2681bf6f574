//! Copies a job's checkpoint folder to a bucket, whether or not its buyer is there. See
//! [`gpumart_protocol::checkpoint`] for the format.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    time::Duration,
};

use axum::{Extension, body::Body, response::Response};
use futures::stream;
use gpumart_net::{chunks, http::ApiError, replace_file};
use gpumart_protocol::{
    api::{FileEntry, LeaseState},
    checkpoint::{
        Extent, Manifest, Snapshot, SnapshotPlan, SnapshotStatus, has_shrunk, not_in, state_files,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::sleep;

use super::{
    Files,
    files::root_dir,
    folder_error,
    remote::{Meter, internet, json_body, when_done},
    run_scan,
};
use crate::workdir::{ListQuery, Reader};

const PLAN: &str = "snapshot-plan.json";
const STATE: &str = "snapshot-state.json";
const FAILURE: &str = "snapshot-failure.json";
const LOCK: &str = "snapshot.lock";
const LEAST_PAUSE: Duration = Duration::from_millis(250);
/// How long the files must stay unchanged to count as saved.
const QUIET_TIME: Duration = Duration::from_millis(500);
/// A state that is smaller than the last copy is believed once this many such have been seen.
const MAX_REJECTS: usize = 3;
const LEAST_SLOT_BYTES: u64 = 64 << 20;
/// S3 takes at most 5 GiB in one request.
const MOST_SLOT_BYTES: u64 = 4 << 30;

#[derive(Default, Serialize, Deserialize)]
struct State {
    newest: Snapshot,
    /// Whether the bucket may lack the newest index.
    is_unpublished: bool,
    /// The slots of the copy before, which another host may still be reading.
    earlier_slots: BTreeSet<usize>,
    /// The last state that was smaller than the copy, and how many such have been seen.
    shrunk: (Manifest, usize),
}

fn read<T: DeserializeOwned>(files: &Files, name: &str) -> Option<T> {
    serde_json::from_slice(&fs::read(files.folder.join(name)).ok()?).ok()
}

fn write(files: &Files, name: &str, value: &impl Serialize) -> std::io::Result<()> {
    let path = files.folder.join(name);
    replace_file(&path, serde_json::to_vec(value)?)?;
    File::open(path)?.sync_all()
}

/// Sets or renews the plan of a lease's snapshots. A lease that has ended takes its last one.
#[utoipa::path(
    put, path = "/v1/leases/{id}/snapshots", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = SnapshotPlan,
    responses((status = OK, body = SnapshotStatus)),
)]
pub(super) async fn plan(
    Extension(files): Extension<Files>,
    body: Body,
) -> Result<Response, ApiError> {
    let (plan, _) = (json_body::<SnapshotPlan>(body).await?, internet(&files).await?);
    if plan.slots.len() != SnapshotPlan::SLOTS {
        let why = format!("a plan has {} slots", SnapshotPlan::SLOTS);
        return Err(ApiError::bad_request("bad_request", why));
    }
    if files.holder.state() == LeaseState::Ended {
        // A pod's slots are known only in the pod, and writing any could spoil its last snapshot.
        if ![PLAN, LOCK].iter().any(|name| files.folder.join(name).exists()) {
            return Err(ApiError::ended());
        }
        let own = files.clone();
        let last = async move { take(&own, &plan).await.err().map(|why| format!("{why:#}")) };
        return Ok(when_done(&files, async { SnapshotStatus { failure: last.await } }));
    }
    write(&files, PLAN, &plan).map_err(folder_error)?;
    resume_snapshots(files.clone()).await;
    let status = SnapshotStatus { failure: read(&files, FAILURE) };
    Ok(when_done(&files, async { status }))
}

/// Follows a lease's plan until the lease ends, if it has one and no task does so yet.
pub async fn resume_snapshots(files: Files) {
    if !files.folder.join(PLAN).exists()
        || std::mem::replace(&mut files.uploads.lock().await.takes_snapshots, true)
    {
        return;
    }
    tokio::spawn(async move {
        let mut failures = 0;
        while let Some(SnapshotPlan { every_ms, .. }) = read(&files, PLAN) {
            // A copy that met a save is tried again sooner.
            let pause_ms = if failures == 0 { every_ms } else { every_ms / 4 };
            sleep(LEAST_PAUSE.max(Duration::from_millis(pause_ms))).await;
            let plan = read(&files, PLAN).filter(|_| files.holder.state() != LeaseState::Ended);
            let Some(plan) = plan else { break };
            let failure = take(&files, &plan).await.err().map(|why| format!("{why:#}"));
            failures = if failure.is_some() { failures + 1 } else { 0 };
            let _ = match failure.filter(|_| failures > 4) {
                Some(lasting) => write(&files, FAILURE, &lasting),
                None => fs::remove_file(files.folder.join(FAILURE)),
            };
        }
        let _ = File::create(files.folder.join(LOCK))
            .and_then(|_| fs::remove_file(files.folder.join(PLAN)));
    });
}

/// A folder that the job has not made yet is empty.
async fn list(files: &Files, plan: &SnapshotPlan) -> anyhow::Result<Manifest> {
    let Ok(folder) = root_dir(files, Some(&plan.folder)) else { return Ok(Manifest::new()) };
    let list = move || {
        let (mut query, mut all) =
            (ListQuery { tree: true, ..ListQuery::default() }, Manifest::new());
        loop {
            let page = folder.list(&query).map_err(folder_error)?.page;
            all.extend(page.items.into_iter().map(|it| (it.path.clone(), it)));
            if all.len() > Snapshot::MAX_ENTRIES {
                return Err(ApiError::oversized(format!(
                    "it has over {} files",
                    Snapshot::MAX_ENTRIES
                )));
            }
            query.cursor = page.next.and_then(|it| it.parse().ok());
            if query.cursor.is_none() {
                return Ok(all);
            }
        }
    };
    Ok(run_scan(list).await?)
}

/// Takes one snapshot. A failure leaves the last one whole.
async fn take(files: &Files, plan: &SnapshotPlan) -> anyhow::Result<()> {
    let turn = File::create(files.folder.join(LOCK))?;
    while turn.try_lock().is_err() {
        sleep(LEAST_PAUSE).await;
    }
    let (internet, meter) = (internet(files).await?, Meter::open(files, 0).await?);
    let publish = async |state: &mut State| {
        if state.is_unpublished {
            let index = serde_json::to_vec(&state.newest)?;
            internet
                .put(&plan.index, index.len() as u64, meter.count(stream::iter([Ok(index)])))
                .await?;
            state.is_unpublished = false;
            write(files, STATE, state)?;
        }
        anyhow::Ok(())
    };
    let mut state: State = read(files, STATE).unwrap_or_default();
    publish(&mut state).await?;

    let unhashed =
        |(it, _): &(FileEntry, _)| (it.path.clone(), FileEntry { hash: None, ..it.clone() });
    let (held, now) =
        (Manifest::from_iter(state.newest.entries.iter().map(unhashed)), list(files, plan).await?);
    if now == held || now.values().all(|it| !it.kind.is_file()) {
        return Ok(());
    }
    anyhow::ensure!(!files.folder.trimmed().exists(), "the host has deleted some of it");
    let has_ended = files.holder.state() == LeaseState::Ended;
    if !has_ended {
        sleep(QUIET_TIME).await;
        let later = list(files, plan).await?;
        let is_still = not_in(&now, &later).chain(not_in(&later, &now)).next().is_none();
        anyhow::ensure!(is_still, "the job is in the middle of writing it");
    }
    if has_shrunk(&held, &now) {
        let (last, count) = &mut state.shrunk;
        *count += usize::from(!has_ended && (*count == 0 || not_in(&now, last).next().is_some()));
        let is_believed = *count >= MAX_REJECTS && state_files(&now).next().is_some();
        last.clone_from(&now);
        write(files, STATE, &state)?;
        anyhow::ensure!(
            is_believed,
            "the job's state has shrunk, so it may be in the middle of saving"
        );
    }

    let Layout { mut entries, new, slots } = Layout::of(&state, now)?;
    let ranges = new.iter().map(|at| (entries[*at].0.clone(), 0..entries[*at].0.bytes));
    let reader = Reader::new(root_dir(files, Some(&plan.folder))?, ranges.collect());
    for (slot, bytes) in slots {
        internet.put(&plan.slots[slot], bytes, meter.count(Reader::take(&reader, bytes))).await?;
    }
    let hashes = std::mem::take(&mut reader.lock().hashes);
    anyhow::ensure!(hashes.len() == new.len(), "the bucket answered before it had all of it");
    new.into_iter().zip(hashes).for_each(|(at, hash)| entries[at].0.hash = Some(hash));

    let (earlier_slots, newest) =
        (slots_of(&state.newest.entries), Snapshot { version: Snapshot::VERSION, entries });
    state = State { newest, is_unpublished: true, earlier_slots, ..State::default() };
    write(files, STATE, &state)?;
    publish(&mut state).await
}

fn slots_of(entries: &[(FileEntry, Vec<Extent>)]) -> BTreeSet<usize> {
    entries.iter().flat_map(|(_, extents)| extents).map(|it| it.slot).collect()
}

/// Where each file of the next snapshot goes.
struct Layout {
    entries: Vec<(FileEntry, Vec<Extent>)>,
    /// The places in `entries` of the files to send, in order.
    new: Vec<usize>,
    /// The slots to fill with them, in order, and the length of each.
    slots: Vec<(usize, u64)>,
}

impl Layout {
    /// Unchanged files stay where they are, unless they lie scattered over too many slots.
    fn of(state: &State, now: Manifest) -> anyhow::Result<Self> {
        let held = BTreeMap::from_iter(state.newest.entries.iter().map(|it| (&it.0.path, it)));
        let reuse =
            |entry: FileEntry| match held.get(&entry.path).filter(|it| it.0.has_content_of(&entry))
            {
                Some((old, extents)) => (FileEntry { hash: old.hash, ..entry }, extents.clone()),
                None => (entry, Vec::new()),
            };
        let mut entries = Vec::from_iter(now.into_values().map(reuse));
        let bytes_of = |entries: &[(FileEntry, Vec<Extent>)]| {
            entries
                .iter()
                .filter(|it| it.1.is_empty())
                .fold(0_u64, |all, it| all.saturating_add(it.0.bytes))
        };
        let slot_bytes_for = |bytes: u64| (bytes / 16).clamp(LEAST_SLOT_BYTES, MOST_SLOT_BYTES);
        let added = bytes_of(&entries).div_ceil(slot_bytes_for(bytes_of(&entries)));
        if slots_of(&entries).len() as u64 + added > SnapshotPlan::SLOTS_EACH as u64 {
            entries.iter_mut().for_each(|it| (it.0.hash, it.1) = (None, Vec::new()));
        }
        let (new_bytes, most_bytes) =
            (bytes_of(&entries), SnapshotPlan::SLOTS_EACH as u64 * MOST_SLOT_BYTES);
        anyhow::ensure!(new_bytes <= most_bytes, "it is over {} GiB", most_bytes >> 30);
        let slot_bytes = slot_bytes_for(new_bytes);

        for (empty, _) in entries.iter_mut().filter(|it| it.0.kind.is_file() && it.0.bytes == 0) {
            empty.hash = Some(chunks::hash(&[]));
        }
        // Small files go first, before the job's next save replaces them.
        let mut new = Vec::from_iter(
            (0..entries.len()).filter(|at| entries[*at].1.is_empty() && entries[*at].0.bytes > 0),
        );
        new.sort_by_key(|at| entries[*at].0.bytes);
        let taken = &slots_of(&state.newest.entries) | &state.earlier_slots;
        let (mut free, mut slots) =
            ((0..SnapshotPlan::SLOTS).filter(|it| !taken.contains(it)), Vec::new());
        for at in &new {
            let (mut left, extents) = (entries[*at].0.bytes, &mut entries[*at].1);
            while left > 0 {
                let open = slots
                    .pop_if(|(_, filled)| *filled < slot_bytes)
                    .or_else(|| Some((free.next()?, 0)));
                let (slot, offset) = open.ok_or_else(|| anyhow::anyhow!("no slot is free"))?;
                let bytes = left.min(slot_bytes - offset);
                extents.push(Extent { slot, offset, bytes });
                slots.push((slot, offset + bytes));
                left -= bytes;
            }
        }
        Ok(Self { entries, new, slots })
    }
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::api::FileKind;

    use super::*;

    #[test]
    fn slots_never_run_out_and_none_in_use_is_overwritten() {
        let (mut state, mut now, mut sent_bytes) = (State::default(), Manifest::new(), Vec::new());
        let file = |name: String, bytes, time| {
            FileEntry::new(name.parse().unwrap(), FileKind::File, bytes, time, 0o644)
        };
        for round in 0..300 {
            let weights = file("weights".into(), 100 << 30, round / 100);
            now.extend(
                [weights, file(format!("{round}.json"), 10, 0)].map(|it| (it.path.clone(), it)),
            );
            let Layout { entries, slots, .. } = Layout::of(&state, now.clone()).unwrap();
            let earlier_slots = slots_of(&state.newest.entries);
            assert!(slots.iter().all(|(slot, bytes)| {
                !earlier_slots.contains(slot)
                    && !state.earlier_slots.contains(slot)
                    && *bytes <= MOST_SLOT_BYTES
            }));
            assert!(
                entries
                    .iter()
                    .all(|(file, all)| all.iter().map(|it| it.bytes).sum::<u64>() == file.bytes)
            );
            sent_bytes.push(slots.iter().map(|it| it.1).sum::<u64>());
            state = State {
                newest: Snapshot { version: 1, entries },
                earlier_slots,
                ..State::default()
            };
        }
        assert!(sent_bytes.iter().filter(|bytes| **bytes == 10).count() > 270, "{sent_bytes:?}");
    }
}
