//! Project quotas, by which the kernel holds a lease to its disk limit.
//!
//! They take root, and XFS or ext4 that is mounted with `prjquota`. Anywhere else each of these
//! does nothing, and the worker's measure alone holds the job.

use std::{
    fs::{self, File},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use gpumart_protocol::{LeaseId, Limits, MIB};

/// Above the projects that people and container engines number for themselves.
const FIRST_PROJECT: u32 = 1 << 30;

/// Makes a new, empty work folder a project of its own.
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

/// Counts a file or an empty folder to the project of `work`, if that has one. Nothing can be
/// moved from one project to another.
pub fn join(file: &File, work: impl AsFd) {
    if let Some(project) = kernel::project(work).filter(|it| *it >= FIRST_PROJECT) {
        kernel::assign(file, project);
    }
}

/// Holds `work` and the `others` to a job's limit together, or with none, lets them go. Says
/// whether the kernel does so for all of them.
pub fn enforce(work: &Path, others: &[PathBuf], limits: Option<&Limits>) -> bool {
    let Some(project) =
        File::open(work).ok().and_then(kernel::project).filter(|it| *it >= FIRST_PROJECT)
    else {
        return false;
    };
    // A little more, so that the measure sees the limit passed and can say why the job ended.
    let bytes = limits.map_or(0, |it| (it.disk_mib + it.disk_mib / 50 + 1).saturating_mul(MIB));
    let hold = |folder: &Path| {
        File::open(folder)
            .is_ok_and(|it| kernel::limit(&it, project, bytes) && kernel::assign(&it, project))
    };
    // Only what is made later inherits the project, and the engine has made folders to mount on.
    let (mut folders, mut is_held) = (others.to_vec(), hold(work));
    while let Some(folder) = folders.pop() {
        is_held &= hold(&folder);
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(
            entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()),
        );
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
        // SAFETY: the call fills a buffer of the size that its number names.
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
        // SAFETY: the call reads a buffer of the size that its number names.
        unsafe { libc::ioctl(file.as_raw_fd(), SET_ATTRIBUTES, &raw const attributes) == 0 }
    }

    /// Sets a project's limit on the disk that `file` is on. Zero is no limit.
    pub(super) fn limit(file: &File, project: u32, bytes: u64) -> bool {
        // SAFETY: the record is all integers.
        let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
        (quota.dqb_bhardlimit, quota.dqb_valid) = (bytes / QUOTA_BLOCK_BYTES, libc::QIF_BLIMITS);
        let command = libc::QCMD(libc::Q_SETQUOTA, PROJECT_QUOTA);
        // SAFETY: the call only reads the record.
        unsafe {
            libc::syscall(
                libc::SYS_quotactl_fd,
                file.as_raw_fd(),
                command,
                project,
                &raw const quota,
            ) == 0
        }
    }
}
