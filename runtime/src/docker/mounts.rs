//! Uploads that are mounted into a container outside its work folder.
//!
//! The engine follows symlinks in a mount's source, as root. So each upload is first moved out of
//! the work folder, to where neither the buyer nor the job can replace it with a symlink.

use std::{fs, path::PathBuf};

use anyhow::Context;
use gpumart_guest::{disk_quota, workdir::WorkDir};
use gpumart_protocol::Job;

use crate::job::JobFolder;

pub(super) fn take_out(folder: &JobFolder, job: &Job) -> anyhow::Result<Vec<(PathBuf, String)>> {
    if job.mounts.is_empty() {
        return Ok(Vec::new());
    }
    fs::create_dir(folder.mounts())?;
    disk_quota::join(&fs::File::open(folder.mounts())?, fs::File::open(folder.work())?);
    let (work, mounts) = (WorkDir::open(&folder.work())?, WorkDir::open(&folder.mounts())?);
    let take = |(number, (target, upload)): (usize, (&String, _))| {
        work.move_to(upload, &mounts, &number.to_string().parse()?)
            .with_context(|| format!("cannot mount {upload}"))?;
        Ok((folder.mounts().join(number.to_string()), target.clone()))
    };
    job.mounts.iter().enumerate().map(take).collect()
}

/// Moves the uploads back once the container is gone, so that its writes to them are outputs.
pub(super) fn put_back(folder: &JobFolder) {
    let put = || {
        let (mounts, work) = (WorkDir::open(&folder.mounts())?, WorkDir::open(&folder.work())?);
        for (number, upload) in folder.spec()?.job.mounts.values().enumerate() {
            let name = number.to_string().parse()?;
            let _ = work.create_folders(upload.as_str().rsplit_once('/').unwrap_or_default().0);
            // The job may have put something else in the upload's place.
            if work.entry(upload).is_ok() || mounts.move_to(&name, &work, upload).is_err() {
                let other = format!("mount-{number}.{:08x}", rand::random::<u32>()).parse()?;
                let _ = mounts.move_to(&name, &work, &other);
            }
        }
        anyhow::Ok(std::process::Command::new("rm").arg("-rf").arg(folder.mounts()).status()?)
    };
    let _ = put();
}
