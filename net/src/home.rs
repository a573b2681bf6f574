//! Where keys and stores live: a folder for each role.

use std::{
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, bail};

/// The folder that `GPUMART_HOME` names.
#[derive(Debug, Clone)]
pub struct Home(PathBuf);

/// A daemon's exclusive lock on its role's folder, held until this is dropped or the process dies.
#[derive(Debug)]
pub struct RoleLock {
    _file: File,
}

impl Home {
    /// The home at `path`, or in the platform's data folder.
    pub fn new(path: Option<PathBuf>) -> anyhow::Result<Self> {
        let path = path.or_else(|| Some(dirs::data_dir()?.join("gpumart")));
        Ok(Self(path::absolute(path.context("there is no data folder: set GPUMART_HOME")?)?))
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns a role's folder, and creates it with mode 0700 if it is missing.
    pub fn folder(&self, role: &str) -> anyhow::Result<PathBuf> {
        let folder = self.0.join(role);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.with_context(|| format!("cannot make the folder {}", folder.display()))?;
        Ok(folder)
    }

    /// Returns a role's folder and locks it. Fails if another daemon holds the lock.
    pub fn claim(&self, role: &str) -> anyhow::Result<(PathBuf, RoleLock)> {
        self.claim_as(role, role)
    }

    /// Like [`Self::claim`], for a role whose folder is not named after it.
    pub fn claim_as(&self, folder: &str, role: &str) -> anyhow::Result<(PathBuf, RoleLock)> {
        let folder = self.folder(folder)?;
        let context = || format!("cannot lock {}", folder.display());
        let file = File::create(folder.join("lock")).with_context(context)?;
        match file.try_lock() {
            Ok(()) => Ok((folder, RoleLock { _file: file })),
            Err(TryLockError::WouldBlock) => bail!(
                "another {role} is running in {}\n  give this one a folder of its own, with --home \
                 or GPUMART_HOME",
                self.0.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(context),
        }
    }
}
