//! Enforces a job's disk limit, in its work folder and, for a container, outside it.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use gpumart_guest::{
    disk_quota,
    workdir::{Bounds, Room, WorkDir, deleted_but_open_bytes, free_bytes, wait_for_growth},
};
use gpumart_protocol::{EndReason, Limits, MIB};
use parking_lot::Mutex;

use crate::job::{Attached, JobFolder, Outcome, Spec};

pub(crate) struct DiskUse {
    work: PathBuf,
    /// Each volume's folder and path in the container, with the most that it may hold.
    volumes: Vec<(PathBuf, String, u64)>,
    limits: Limits,
    bounds: Bounds,
    share_millis: u64,
    outside: Mutex<Option<Arc<Outside>>>,
    /// The writable layer's size according to the engine, when we cannot measure it.
    pub(crate) by_engine: AtomicU64,
    last_bytes: AtomicU64,
}

struct Outside {
    folders: Vec<PathBuf>,
    /// A `/proc` that lists the job's processes, or the `/proc/PID` of its only one.
    processes: PathBuf,
    /// The limit for `folders` that are on another disk: the lease's share of that disk.
    other_disk_bytes: u64,
}

impl DiskUse {
    pub(super) fn open(folder: &JobFolder, spec: &Spec, bounds: Bounds) -> io::Result<Self> {
        let processors = std::thread::available_parallelism()?.get() as u64;
        // One that a job has overfilled may not grow, but the next job must be able to empty it.
        let volume = |it: &Attached| {
            let (path, folder) = (it.path.clone()?, folder.beside(it.lease).work());
            let most_bytes = it.size_mib.saturating_mul(MIB).max(volume_bytes(&folder));
            Some((folder, path, most_bytes))
        };
        Ok(Self {
            work: folder.work(),
            volumes: spec.volumes.iter().filter_map(volume).collect(),
            limits: spec.limits,
            bounds,
            share_millis: u64::from(spec.hardware.cpu_millis) / processors,
            outside: Mutex::default(),
            by_engine: AtomicU64::new(0),
            last_bytes: AtomicU64::new(0),
        })
    }

    /// Adds folders and processes to measure. Returns whether a kernel quota covers all folders.
    pub(crate) fn include(&self, folders: Vec<PathBuf>, processes: PathBuf) -> bool {
        let is_enforced = disk_quota::enforce(&self.work, &folders, Some(&self.limits));
        let elsewhere = folders.iter().filter(|it| self.is_on_other_disk(it));
        let free = elsewhere.filter_map(|it| free_bytes(it).ok()).min();
        let other_disk_bytes = free.map_or(u64::MAX, |free| free / 2000 * self.share_millis);
        *self.outside.lock() = Some(Arc::new(Outside { folders, processes, other_disk_bytes }));
        is_enforced
    }

    fn is_on_other_disk(&self, folder: &Path) -> bool {
        let [ours, its] = [&self.work, folder].map(|it| fs::metadata(it).map(|it| it.dev()).ok());
        ours != its
    }

    pub(super) fn last_bytes(&self) -> u64 {
        self.last_bytes.load(Relaxed)
    }

    /// Returns once the job is past a limit.
    pub(crate) fn watch(&self) -> Outcome {
        let mut written = Instant::now();
        loop {
            let outside = self.outside.lock().clone();
            let mut folders = outside.iter().flat_map(|it| &it.folders);
            let other = folders.find(|it| self.is_on_other_disk(it));
            let disks = Vec::from_iter([&self.work].into_iter().chain(other).cloned());
            let has_begun = || outside.is_none() && self.outside.lock().is_some();
            if let Err(why) = wait_for_growth(&disks, &mut written, || self.measure(), has_begun) {
                return why;
            }
        }
    }

    pub(crate) fn measure(&self) -> Result<Room, Outcome> {
        let past = |why: String| Outcome::because(EndReason::DiskLimit, &why);
        let mut usage = WorkDir::open(&self.work)
            .map(|it| it.usage(self.bounds))
            .unwrap_or_default()
            .plus(self.by_engine.load(Relaxed), 0);
        let mut other_room = u64::MAX;
        let outside = self.outside.lock().clone();
        if let Some(Outside { folders, processes, other_disk_bytes }) = outside.as_deref() {
            other_room = *other_disk_bytes;
            for folder in folders {
                let found =
                    WorkDir::open(folder).map(|it| it.usage(Bounds::CONTAINER)).unwrap_or_default();
                let bytes = if found.is_whole(Bounds::CONTAINER) { found.bytes } else { u64::MAX };
                usage = usage.plus(bytes, 0);
                match self.is_on_other_disk(folder) {
                    true => other_room = other_room.saturating_sub(bytes),
                    false => usage.allocated += found.allocated,
                }
            }
            let each = fs::read_dir(processes).into_iter().flatten().flatten().map(|it| it.path());
            let each = each.chain([processes.clone()]);
            let tables = each.flat_map(|it| ["fd", "map_files"].map(|table| it.join(table)));
            usage = usage.plus(deleted_but_open_bytes(tables), 0);
        }
        self.last_bytes.store(usage.allocated.min(usage.bytes), Relaxed);
        let room = usage.room(&self.limits, self.bounds).map_err(past)?;
        if let Some(outside) = self.outside.lock().clone().filter(|_| other_room == 0) {
            let mib = outside.other_disk_bytes / MIB;
            let why = format!("on this host, files outside /work are limited to {mib} MiB");
            return Err(past(why));
        }
        for (folder, path, most_bytes) in &self.volumes {
            let full =
                || past(format!("the volume at {path} is limited to {} MiB", most_bytes / MIB));
            other_room =
                other_room.min(most_bytes.checked_sub(volume_bytes(folder)).ok_or_else(full)?);
        }
        Ok(Room { bytes: room.bytes.min(other_room), ..room })
    }
}

fn volume_bytes(folder: &Path) -> u64 {
    WorkDir::open(folder).map_or(0, |it| it.volume_bytes())
}
