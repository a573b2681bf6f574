//! Finds small files on this machine that may spare a download. Everything here blocks.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use gpumart_net::chunks;
use gpumart_protocol::{B256, api::FileEntry};

use super::local;

/// What a download wants, and where it may be already.
pub(super) struct Candidate {
    to: PathBuf,
    nearby: Option<PathBuf>,
    bytes: u64,
    hash: Option<B256>,
}

/// A file that has the wanted length, and the wanted hash if that is known.
pub(super) struct Lookalike {
    pub(super) hash: B256,
    pub(super) source: Source,
}

pub(super) enum Source {
    /// It is at the destination.
    InPlace(Version),
    Nearby(Vec<u8>),
}

/// A file's inode and the time of its last change.
pub(super) type Version = (u64, i64, i64);

pub(super) fn version(file: &Metadata) -> Version {
    (file.ino(), file.ctime(), file.ctime_nsec())
}

impl Candidate {
    pub(super) fn new(file: &FileEntry, to: &Path, nearby: Option<PathBuf>) -> Self {
        Self { to: to.into(), nearby, bytes: file.bytes, hash: file.hash }
    }

    fn read(&self, mut file: File) -> Option<(Metadata, Vec<u8>, B256)> {
        let metadata = Metadata::from_file(&file).ok().filter(|it| self.has_length_of(it))?;
        let mut content = vec![0; self.bytes as usize];
        let hash = file.read_exact(&mut content).ok().map(|()| chunks::hash(&content))?;
        self.hash.is_none_or(|it| it == hash).then_some((metadata, content, hash))
    }

    fn has_length_of(&self, file: &Metadata) -> bool {
        file.is_file() && file.len() == self.bytes
    }

    fn in_place(&self, parent: &Dir) -> Option<Lookalike> {
        // Opening a device or a pipe could have an effect, so each file is looked at first.
        let name = self.to.file_name()?;
        parent.symlink_metadata(name).ok().filter(|it| self.has_length_of(it))?;
        let mut options = OpenOptions::new();
        let file =
            parent.open_with(name, options.read(true).custom_flags(libc::O_NONBLOCK)).ok()?;
        let (metadata, _, hash) = self.read(file.into_std())?;
        Some(Lookalike { hash, source: Source::InPlace(version(&metadata)) })
    }

    fn nearby(&self) -> Option<Lookalike> {
        let file = local::open_regular(self.nearby.as_ref()?)?;
        self.read(file)
            .map(|(_, content, hash)| Lookalike { hash, source: Source::Nearby(content) })
    }
}

pub(super) fn find(folder: &Dir, candidates: &[Candidate]) -> Vec<Option<Lookalike>> {
    let siblings = candidates.chunk_by(|one, other| one.to.parent() == other.to.parent());
    let look = |siblings: &[Candidate]| {
        let parent =
            siblings[0].to.parent().and_then(|it| folder.open_dir(Path::new(".").join(it)).ok());
        let look = |it: &Candidate| {
            parent.as_ref().and_then(|dir| it.in_place(dir)).or_else(|| it.nearby())
        };
        Vec::from_iter(siblings.iter().map(look))
    };
    siblings.flat_map(look).collect()
}
