//! Reads ranges of files end to end, and fails if one is no longer the file that was listed.

use std::{collections::VecDeque, fs::File, ops::Range, os::unix::fs::FileExt, sync::Arc};

use cap_std::fs::Metadata;
use futures::{Stream, stream::try_unfold};
use gpumart_protocol::{
    B256,
    api::FileEntry,
    checkpoint::is_log,
    remote::{Failure, FailureKind},
};
use parking_lot::Mutex;

use super::{WorkDir, entry};

const PIECE_BYTES: u64 = 256 << 10;
/// This many files are opened at the start. They can then be read even if the job deletes them.
const OPENED_EARLY: usize = 256;

struct Source {
    listed: FileEntry,
    range: Range<u64>,
    opened: Option<File>,
}

pub(crate) struct Reader {
    folder: WorkDir,
    sources: VecDeque<Source>,
    hasher: blake3::Hasher,
    /// The hash of each range that has been read.
    pub(crate) hashes: Vec<B256>,
}

fn changed(file: &FileEntry) -> Failure {
    FailureKind::Changed.because(format!("{} changed while it was read", file.path))
}

impl Reader {
    /// No range may be empty. The last ones are opened at once, since their turn comes late.
    pub(crate) fn new(folder: WorkDir, ranges: Vec<(FileEntry, Range<u64>)>) -> Arc<Mutex<Self>> {
        let source = |(listed, range)| Source { listed, range, opened: None };
        let mut sources = VecDeque::from_iter(ranges.into_iter().map(source));
        for source in sources.iter_mut().rev().take(OPENED_EARLY) {
            source.opened = folder.read(&source.listed.path).ok().map(|it| it.0);
        }
        Arc::new(Self { folder, sources, hasher: blake3::Hasher::new(), hashes: Vec::new() }.into())
    }

    /// The next `bytes`, in pieces.
    pub(crate) fn take(
        reader: &Arc<Mutex<Self>>,
        bytes: u64,
    ) -> impl Stream<Item = Result<Vec<u8>, Failure>> + use<> {
        try_unfold((reader.clone(), bytes), |(reader, left)| async move {
            let read = move || {
                let piece = reader.lock().read(left.min(PIECE_BYTES))?;
                let left = left - piece.len() as u64;
                Ok((!piece.is_empty()).then_some((piece, (reader, left))))
            };
            tokio::task::spawn_blocking(read)
                .await
                .map_err(|it| FailureKind::Transient.because(it))?
        })
    }

    /// A range's last bytes are given only once its file is known to be unchanged.
    fn read(&mut self, most: u64) -> Result<Vec<u8>, Failure> {
        let mut piece = Vec::new();
        while (piece.len() as u64) < most
            && let Some(Source { listed, mut range, opened }) = self.sources.pop_front()
        {
            let file = opened.or_else(|| Some(self.folder.read(&listed.path).ok()?.0));
            let (file, start) = (file.ok_or_else(|| changed(&listed))?, piece.len());
            let bytes = (range.end - range.start).min(most - start as u64);
            piece.resize(start + bytes as usize, 0);
            file.read_exact_at(&mut piece[start..], range.start).map_err(|_| changed(&listed))?;
            self.hasher.update(&piece[start..]);
            range.start += bytes;
            if !range.is_empty() {
                self.sources.push_front(Source { listed, range, opened: Some(file) });
                continue;
            }
            let now = Metadata::from_file(&file).map(|it| entry(listed.path.clone(), &it));
            let has_grown = |now: &FileEntry| is_log(&now.path) && now.bytes > listed.bytes;
            if !now.is_ok_and(|now| now.has_content_of(&listed) || has_grown(&now)) {
                return Err(changed(&listed));
            }
            self.hashes.push(B256::new(std::mem::take(&mut self.hasher).finalize().into()));
        }
        Ok(piece)
    }
}
