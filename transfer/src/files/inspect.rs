//! Looks at local files before an upload: what each is, whether it is a credential, and its hash.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    panic::resume_unwind,
    path::{Path, PathBuf},
    thread,
};

use gpumart_net::chunks;
use gpumart_protocol::B256;

use super::{
    credentials::{self, is_credential, is_credential_folder},
    known::{self, KnownFiles, Stamp},
};

/// Files that are not in memory make each thread wait for the disk, so these outnumber the cores.
const THREADS: usize = 16;
const LEAST_PER_THREAD: usize = 64;

pub(super) struct Inspected {
    pub(super) metadata: Metadata,
    pub(super) is_secret: bool,
    pub(super) hash: Option<B256>,
    /// Set if the file's hash should be remembered, and is not yet.
    pub(super) stamp: Option<Stamp>,
}

impl Inspected {
    pub(super) fn is_special(&self) -> bool {
        !(self.metadata.is_file() || self.metadata.is_dir() || self.metadata.is_symlink())
    }
}

pub(super) fn inspect_all(paths: &[&PathBuf], known: &KnownFiles) -> Vec<io::Result<Inspected>> {
    let shares = paths.chunks(paths.len().div_ceil(THREADS).max(LEAST_PER_THREAD));
    thread::scope(|scope| {
        let inspect_share =
            |share: &[&PathBuf]| Vec::from_iter(share.iter().map(|it| inspect(it, known)));
        let threads = Vec::from_iter(shares.map(|it| scope.spawn(move || inspect_share(it))));
        threads
            .into_iter()
            .flat_map(|it| it.join().unwrap_or_else(|why| resume_unwind(why)))
            .collect()
    })
}

/// Opens a file unless it is known. One that has to be read, as it may be a key, is hashed too.
pub(super) fn inspect(path: &Path, known: &KnownFiles) -> io::Result<Inspected> {
    let metadata = fs::symlink_metadata(path)?;
    if !metadata.is_file() {
        let is_secret = metadata.is_dir() && is_credential_folder(path);
        return Ok(Inspected { metadata, is_secret, hash: None, stamp: None });
    }
    let stamp = known::stamp(path, &metadata);
    if let hash @ Some(_) = stamp.and_then(|it| known.get(&it)) {
        return Ok(Inspected { metadata, is_secret: false, hash, stamp: None });
    }
    let (mut file, mut hash, mut content) = (File::open(path)?, None, Vec::new());
    if metadata.len() <= credentials::MAX_BYTES {
        content.resize(metadata.len() as usize, 0);
        hash = file.read_exact(&mut content).ok().map(|()| chunks::hash(&content));
    }
    let is_secret = is_credential(path, &content);
    Ok(Inspected { metadata, is_secret, hash, stamp: stamp.filter(|_| !is_secret) })
}
