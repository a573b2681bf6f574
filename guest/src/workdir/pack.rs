//! Streams a whole folder, to or from a pod or a volume: one JSON line per entry, followed by a file's
//! bytes. The format cannot change to tar, because an upgraded worker must still be able to fetch
//! files from a running pod's older executable.

use std::{
    collections::HashMap,
    fs::{File, Permissions},
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use gpumart_protocol::Limits;
use serde::{Deserialize, Serialize};

use super::WorkDir;

const MAX_LINE_BYTES: u64 = 64 * 1024;
const BUFFER_BYTES: usize = 256 * 1024;
const ENTRY_BYTES: u64 = 256;
/// Smaller files are sent first, so that a large one cannot use up their space.
const LARGE_BYTES: u64 = 1 << 20;
/// Bounds the memory for paths: of files with hard links, and of folders whose modes are to be set.
const MAX_PATHS_BYTES: usize = 64 << 20;
const MAX_NAMED: usize = 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Folder { path: String, mode_and_time: Option<(u32, SystemTime)> },
    File { path: String, bytes: u64, mode: u32, modified: SystemTime },
    Link { path: String, target: String },
    HardLink { path: String, first: String },
    LeftOut { path: String },
    End,
}

/// Writes a folder as a stream. It skips entries that are
/// unreadable, not named in UTF-8 or beyond `most_bytes`, and names the first few of them.
pub fn pack(folder: &Path, to: impl Write, mut most_bytes: u64) -> io::Result<()> {
    let mut to = BufWriter::with_capacity(BUFFER_BYTES, to);
    let mut write = |entry: Entry, content: Option<io::Take<File>>| {
        serde_json::to_writer(&mut to, &entry)?;
        to.write_all(b"\n")?;
        content.map_or(Ok(0), |mut content| io::copy(&mut content, &mut to))
    };
    let (WorkDir(folder), mut entries, mut named) = (WorkDir::open(folder)?, 0, 0);
    let (mut firsts, mut first_bytes) = (HashMap::<_, String>::new(), 0);
    for is_large in [false, true] {
        let mut left = names_in(&folder, Path::new(""))?;
        while let Some(path) = left.pop() {
            let mut metadata = folder.symlink_metadata(&path).ok();
            if metadata.as_ref().is_some_and(Metadata::is_dir) {
                metadata.take_if(|_| names_in(&folder, &path).map(|it| left.extend(it)).is_err());
            }
            let bytes = metadata.as_ref().filter(|it| it.is_file()).map_or(0, Metadata::len);
            if is_large != (bytes >= LARGE_BYTES) {
                continue;
            }
            let linked = metadata.as_ref().filter(|it| it.is_file() && it.nlink() > 1);
            let inode = linked.map(|it| (it.dev(), it.ino()));
            let first = inode.and_then(|it| firsts.get(&it).cloned());
            let bytes = if first.is_some() { 0 } else { bytes };
            let fits =
                bytes.max(ENTRY_BYTES) <= most_bytes && entries < Limits::MAX_CONTAINER_FILES;
            let known = path.to_str().zip(metadata).filter(|_| fits);
            let described = known.and_then(|(path, metadata)| match first {
                Some(first) => Some((Entry::HardLink { path: path.into(), first }, None)),
                None => describe(&folder, path, &metadata),
            });
            if let Some((entry, content)) = described {
                if let (Entry::File { path, .. }, Some(inode)) = (&entry, inode)
                    && first_bytes < MAX_PATHS_BYTES
                {
                    first_bytes += path.len();
                    firsts.insert(inode, path.clone());
                }
                (most_bytes, entries) = (most_bytes - bytes.max(ENTRY_BYTES), entries + 1);
                write(entry, content)?;
            } else if named < MAX_NAMED {
                named += 1;
                write(Entry::LeftOut { path: path.to_string_lossy().into() }, None)?;
            }
        }
    }
    write(Entry::End, None)?;
    to.flush()
}

fn names_in(folder: &Dir, path: &Path) -> io::Result<Vec<PathBuf>> {
    folder.read_dir(Path::new(".").join(path))?.map(|it| Ok(path.join(it?.file_name()))).collect()
}

fn describe(
    folder: &Dir,
    at: &str,
    metadata: &Metadata,
) -> Option<(Entry, Option<io::Take<File>>)> {
    let (path, bytes, mode) = (at.to_owned(), metadata.len(), metadata.mode());
    let modified = metadata.modified().ok()?.into_std().max(SystemTime::UNIX_EPOCH);
    if metadata.is_dir() {
        return Some((Entry::Folder { path, mode_and_time: Some((mode, modified)) }, None));
    } else if !metadata.is_file() {
        let target = folder.read_link_contents(at).ok()?.to_str()?.into();
        return Some((Entry::Link { path, target }, None));
    } else if mode & 0o400 == 0 {
        let _ = folder.set_permissions(
            at,
            cap_std::fs::Permissions::from_std(Permissions::from_mode(mode | 0o400)),
        );
    }
    let file = folder.open_with(at, OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK));
    Some((Entry::File { path, bytes, mode, modified }, Some(file.ok()?.into_std().take(bytes))))
}

/// Unpacks a stream into an empty folder, and returns the names that `pack` skipped. No stream can
/// write outside the folder, or use more than `most_bytes`.
pub fn unpack(from: impl Read, folder: &Path, mut most_bytes: u64) -> io::Result<Vec<String>> {
    let (mut from, work) = (BufReader::with_capacity(BUFFER_BYTES, from), WorkDir::open(folder)?);
    let (folder, mut left_out, mut folders) = (&work.0, Vec::new(), Vec::new());
    let mut folder_bytes = 0;
    let less = |left: u64, bytes| left.checked_sub(bytes).ok_or(io::ErrorKind::FileTooLarge);
    for _ in 0..=Limits::MAX_CONTAINER_FILES + MAX_NAMED {
        let mut line = String::new();
        from.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)?;
        let cut = || io::Error::other("the stream was cut off");
        let entry = serde_json::from_str(&line).map_err(|_| cut())?;
        let (bytes, least) = match entry {
            Entry::File { bytes, .. } => (bytes, ENTRY_BYTES),
            Entry::End | Entry::LeftOut { .. } => (0, 0),
            _ => (0, ENTRY_BYTES),
        };
        most_bytes = less(most_bytes, bytes.max(least))?;
        match entry {
            Entry::End => {
                // Done last, since each new entry changes its folder's time. A failure is harmless.
                for (path, (mode, modified)) in folders {
                    let _ = work.open_folder(String::as_str(&path)).and_then(|it| {
                        it.set_permissions(Permissions::from_mode(mode & 0o777 | 0o700))?;
                        it.set_modified(modified)
                    });
                }
                return Ok(left_out);
            }
            Entry::LeftOut { .. } if left_out.len() >= MAX_NAMED => {}
            Entry::LeftOut { path } => left_out.push(path),
            // The folder may exist: a pod's mount points are made before their content arrives.
            Entry::Folder { path, mode_and_time } => {
                folder.create_dir_all(&path)?;
                folder_bytes += path.len();
                let kept = mode_and_time.filter(|_| folder_bytes < MAX_PATHS_BYTES);
                folders.extend(kept.map(|it| (path, it)));
            }
            Entry::HardLink { path, first } => match folder.hard_link(&first, folder, &path) {
                // A pod's mount of one file must keep its inode.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    most_bytes = less(most_bytes, folder.metadata(&first)?.len())?;
                    folder.copy(first, folder, path)?;
                }
                linked => linked?,
            },
            Entry::Link { path, target } => folder.symlink_contents(target, path)?,
            Entry::File { path, mode, modified, .. } => {
                let mut file = folder
                    .open_with(path, OpenOptions::new().write(true).create(true).truncate(true))?
                    .into_std();
                if io::copy(&mut from.by_ref().take(bytes), &mut file)? < bytes {
                    return Err(cut());
                }
                file.set_permissions(Permissions::from_mode(mode & 0o777 | 0o400))?;
                file.set_modified(modified)?;
            }
        }
    }
    Err(io::Error::other("it has too many files"))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::MetadataExt};

    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_folder_arrives_as_it_was_or_not_at_all() {
        let [from, to, small, cut, pod] = [(); 5].map(|()| tempfile::tempdir().unwrap());
        fs::create_dir_all(from.path().join("a/empty")).unwrap();
        fs::write(from.path().join("a/run"), [7; 5000]).unwrap();
        fs::set_permissions(from.path().join("a/run"), Permissions::from_mode(0o4755)).unwrap();
        fs::hard_link(from.path().join("a/run"), from.path().join("same")).unwrap();
        symlink("/usr/bin/python3", from.path().join("python")).unwrap();
        let mut packed = Vec::new();
        pack(from.path(), &mut packed, u64::MAX).unwrap();

        unpack(&packed[..], to.path(), 9999).unwrap();
        assert_eq!(fs::metadata(to.path().join("same")).unwrap().nlink(), 2);
        let tree = crate::workdir::ListQuery { tree: true, ..Default::default() };
        let [was, is] =
            [&from, &to].map(|it| WorkDir::open(it.path()).unwrap().list(&tree).unwrap());
        assert_eq!(was.page.items[..3], is.page.items[..3]);
        assert_eq!(fs::metadata(to.path().join("a/run")).unwrap().mode() & 0o7777, 0o755);
        assert!(to.path().join("a/empty").is_dir() && to.path().join("python").is_symlink());
        fs::create_dir(pod.path().join("a")).unwrap();
        let mounted = ["a/run", "same"].map(|it| File::create(pod.path().join(it)).unwrap());
        unpack(&packed[..], pod.path(), 1 << 20).unwrap();
        assert_eq!(mounted.map(|it| it.metadata().unwrap().len()), [5000; 2]);
        assert!(unpack(&packed[..], small.path(), 4999).is_err());
        assert!(unpack(&packed[..packed.len() - 3], cut.path(), 1 << 20).is_err());
    }

    #[test]
    fn what_does_not_fit_is_named_and_the_rest_is_kept() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        File::create(from.path().join("huge")).unwrap().set_len(1 << 38).unwrap();
        fs::write(from.path().join("result"), "r").unwrap();
        fs::set_permissions(from.path().join("result"), Permissions::from_mode(0o0)).unwrap();
        let mut packed = Vec::new();
        pack(from.path(), &mut packed, ENTRY_BYTES).unwrap();
        assert_eq!(unpack(&packed[..], to.path(), ENTRY_BYTES).unwrap(), ["huge"]);
        assert_eq!(fs::read(to.path().join("result")).unwrap(), b"r");
    }

    #[test]
    fn no_stream_leads_out_of_the_folder() {
        let outer = tempfile::tempdir().unwrap();
        let (work, out) = (outer.path().join("work"), outer.path().to_str().unwrap().to_owned());
        fs::create_dir(&work).unwrap();
        let stream =
            |entry: Entry| [&serde_json::to_string(&entry).unwrap(), "\n\"end\"\n"].concat();
        let link = Entry::Link { path: "up".into(), target: out.clone() };
        unpack(stream(link).as_bytes(), &work, 999).unwrap();
        for path in ["../x".to_owned(), "up/x".to_owned(), out + "/x"] {
            let file = Entry::File { path, bytes: 0, mode: 0, modified: SystemTime::now() };
            assert!(unpack(stream(file).as_bytes(), &work, 999).is_err());
        }
        assert!(!outer.path().join("x").exists());
        fs::write(outer.path().join("key"), "").unwrap();
        for first in ["../key", "up/key"] {
            let link = Entry::HardLink { path: "stolen".into(), first: first.into() };
            assert!(unpack(stream(link).as_bytes(), &work, 999).is_err());
        }
    }
}
