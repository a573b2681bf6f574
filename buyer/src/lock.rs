//! File locks, by which one process in a home has a job or a lease. Each is freed on drop or exit.

use std::{
    fs::{File, TryLockError},
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::Context;

pub(crate) struct Lock(File);

impl Lock {
    /// Returns `None` if another process or operation holds the lock.
    pub(crate) fn take(path: &Path) -> anyhow::Result<Option<Self>> {
        let file = File::options().create(true).append(true).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// Says who holds it, for [`Self::holder`].
    pub(crate) fn sign(mut self, holder: &str) -> Self {
        let _ = self.0.set_len(0).and_then(|()| self.0.write_all(holder.as_bytes()));
        self
    }

    /// Who holds a lock, if anyone does.
    pub(crate) fn holder(path: &Path) -> Option<String> {
        let file = Self(File::open(path).ok()?);
        file.0.try_lock().is_err().then(|| std::fs::read_to_string(path).unwrap_or_default())
    }

    /// Whether its file has been deleted, as with the whole home.
    pub(crate) fn is_deleted(&self) -> bool {
        self.0.metadata().is_ok_and(|it| it.nlink() == 0)
    }
}

/// Closing alone may not unlock it at once, while another thread's new child shares the file.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
