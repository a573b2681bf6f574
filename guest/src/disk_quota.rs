//! Uses the kernel's project quotas to enforce a lease's disk limit.
//!
//! They need root, and XFS or ext4 mounted with `prjquota`. Elsewhere these functions do nothing,
//! and the limit is enforced only by the worker's own measurements.

use std::{
    fs::{self, File},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use gpumart_protocol::{LeaseId, Limits, MIB};

/// Project ids start high, to avoid those that admins and container engines assign.
const FIRST_PROJECT: u32 = 1 << 30;

/// Assigns a new, empty work folder to its own quota project.
pub fn create(work: &Path, lease: LeaseId) {
    let hash = blake3::hash(lease.to_string().as_bytes());
    let number = hash.as_bytes().first_chunk().map_or(0, |it| u32::from_le_bytes(*it));
    let project = FIRST_PROJECT + number % FIRST_PROJECT;
    if let Ok(work) = File::open(work)
        && kernel::limit(&work, project, 0)
    {
        kernel::assign(&work, project);
    }
}

/// Adds a file or empty folder to `work`'s project, if any, since renames cannot cross projects.
pub fn join(file: &File, work: impl AsFd) {
    if let Some(project @ FIRST_PROJECT..) = kernel::project(work) {
        kernel::assign(file, project);
    }
}

/// Applies one disk limit to `work` and the `others` together, or lifts it if `limits` is `None`.
/// Returns whether the kernel enforces it for all of them.
pub fn enforce(work: &Path, others: &[PathBuf], limits: Option<&Limits>) -> bool {
    let project = File::open(work).ok().and_then(kernel::project);
    let Some(project @ FIRST_PROJECT..) = project else { return false };
    // The quota has some slack, so that the worker sees the limit exceeded and can report it.
    let bytes = limits.map_or(0, |it| (it.disk_mib + it.disk_mib / 50 + 1).saturating_mul(MIB));
    let hold = |folder: &Path| {
        File::open(folder)
            .is_ok_and(|it| kernel::limit(&it, project, bytes) && kernel::assign(&it, project))
    };
    // Only new entries inherit the project, and the engine has already created mount points.
    let (mut folders, mut is_held) = (others.to_vec(), hold(work));
    while let Some(folder) = folders.pop() {
        is_held &= hold(&folder);
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let inner = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        folders.extend(inner.map(|it| it.path()));
    }
    is_held
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    pub(super) fn project(_: impl super::AsFd) -> Option<u32> {
        None
    }

    pub(super) fn assign(_: &super::File, _: u32) -> bool {
        false
    }

    pub(super) fn limit(_: &super::File, _: u32, _: u64) -> bool {
        false
    }
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod kernel {
    use std::{
        fs::File,
        os::fd::{AsFd, AsRawFd},
    };

    /// `struct fsxattr`, whose first word is its flags.
    type Attributes = [u32; 7];
    const PROJECT_WORD: usize = 3;
    const GET_ATTRIBUTES: libc::Ioctl = libc::_IOR::<Attributes>(b'X' as u32, 31);
    const SET_ATTRIBUTES: libc::Ioctl = libc::_IOW::<Attributes>(b'X' as u32, 32);
    const CHILDREN_INHERIT: u32 = 0x200;
    const PROJECT_QUOTA: i32 = 2;
    const QUOTA_BLOCK_BYTES: u64 = 1024;

    fn attributes(file: impl AsFd) -> Option<Attributes> {
        let mut attributes = Attributes::default();
        // SAFETY: the ioctl fills a buffer of the size encoded in its request number.
        (unsafe { libc::ioctl(file.as_fd().as_raw_fd(), GET_ATTRIBUTES, &raw mut attributes) } == 0)
            .then_some(attributes)
    }

    pub(super) fn project(file: impl AsFd) -> Option<u32> {
        attributes(file).map(|it| it[PROJECT_WORD])
    }

    pub(super) fn assign(file: &File, project: u32) -> bool {
        let Some(mut attributes) = attributes(file) else { return false };
        attributes[PROJECT_WORD] = project;
        if file.metadata().is_ok_and(|it| it.is_dir()) {
            attributes[0] |= CHILDREN_INHERIT;
        }
        // SAFETY: the ioctl reads a buffer of the size encoded in its request number.
        unsafe { libc::ioctl(file.as_raw_fd(), SET_ATTRIBUTES, &raw const attributes) == 0 }
    }

    /// Sets a project's limit on the disk that `file` is on. Zero is no limit.
    pub(super) fn limit(file: &File, project: u32, bytes: u64) -> bool {
        // SAFETY: the record is all integers.
        let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
        (quota.dqb_bhardlimit, quota.dqb_valid) = (bytes / QUOTA_BLOCK_BYTES, libc::QIF_BLIMITS);
        let (fd, command) = (file.as_raw_fd(), libc::QCMD(libc::Q_SETQUOTA, PROJECT_QUOTA));
        // SAFETY: the call only reads the record.
        unsafe { libc::syscall(libc::SYS_quotactl_fd, fd, command, project, &raw const quota) == 0 }
    }
}
