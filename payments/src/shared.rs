//! A ledger entry that many tasks change at once, as a tab's calls do.

use parking_lot::Mutex;

/// State whose changes are written to disk in order, and in groups.
pub struct SharedState<T> {
    /// With the number of its changes so far.
    state: Mutex<(T, u64)>,
    /// How many of those are on disk. Whoever holds this is writing.
    written: tokio::sync::Mutex<u64>,
}

impl<T> SharedState<T> {
    /// Shares state that counts as not yet written.
    pub fn new(state: T) -> Self {
        Self { state: Mutex::new((state, 1)), written: 0.into() }
    }

    /// Uses it for something that need not reach the disk.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.state.lock().0)
    }

    /// Changes what is stored of it.
    pub fn change<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let (state, changes) = &mut *self.state.lock();
        *changes = changes.saturating_add(1);
        work(state)
    }

    /// Returns once all changes so far are on disk. Unless another task's write has covered them,
    /// it calls `write` with what `copy` takes from the state.
    pub async fn save<C, E, F: Future<Output = Result<(), E>>>(
        &self,
        copy: impl FnOnce(&T) -> C,
        write: impl FnOnce(C) -> F,
    ) -> Result<(), E> {
        let wanted = self.state.lock().1;
        let mut written = self.written.lock().await;
        if *written < wanted {
            let (copy, changes) = {
                let (state, changes) = &*self.state.lock();
                (copy(state), *changes)
            };
            write(copy).await?;
            *written = changes;
        }
        Ok(())
    }
}
