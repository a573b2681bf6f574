//! Saves a container's changes to its image as an OCI layer, and applies one to a new container.
//!
//! Both happen inside the container, as the job's user. So no layer can do what the job could not,
//! and owners mean the same on any host.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use tar::{Archive, Builder, EntryType, Header};

use crate::link::Change;

/// An entry with this before its name marks a deletion.
const WHITEOUT: &str = ".wh.";

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

pub(super) fn save_own() -> io::Result<()> {
    let (changes, table) =
        (serde_json::from_reader(BufReader::new(io::stdin()))?, fs::read("/proc/self/mountinfo")?);
    let table = String::from_utf8_lossy(&table);
    let mounts =
        table.lines().filter_map(|it| Some(it.split(' ').nth(4)?.replace("\\040", " ").into()));
    save(Path::new("/"), changes, mounts.collect(), BufWriter::new(io::stdout().lock()))
}

struct Layer<'a, W: Write> {
    root: &'a Path,
    archive: Builder<W>,
    mounts: BTreeSet<PathBuf>,
    /// The first name of each file that has several.
    linked: BTreeMap<(u64, u64), PathBuf>,
}

fn save(
    root: &Path,
    mut changes: Vec<(PathBuf, Change)>,
    mut mounts: BTreeSet<PathBuf>,
    to: impl Write,
) -> io::Result<()> {
    mounts.retain(|it| it.parent().is_some() && !changes.contains(&(it.clone(), Change::Volume)));
    changes.sort();
    changes.dedup_by(|later, earlier| {
        later.0 == earlier.0 || (earlier.1 != Change::Modified && later.0.starts_with(&earlier.0))
    });
    changes.retain(|(path, _)| !path.ancestors().any(|it| mounts.contains(it)));
    let mut layer = Layer { root, archive: Builder::new(to), mounts, linked: BTreeMap::new() };
    layer.archive.follow_symlinks(false);
    for (path, change) in changes {
        let path = path.strip_prefix("/").unwrap_or(&path);
        let Some(name) = path.file_name() else { continue };
        // The image may have had files in a volume that the job has since deleted.
        if matches!(change, Change::Deleted | Change::Volume) {
            let mut marked = OsString::from(WHITEOUT);
            marked.push(name);
            layer.archive.append_data(
                &mut empty(EntryType::Regular),
                path.with_file_name(marked),
                io::empty(),
            )?;
        }
        if change != Change::Deleted {
            layer.add(path, change != Change::Modified)?;
        }
    }
    layer.archive.into_inner()?.flush()
}

fn empty(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}

impl<W: Write> Layer<'_, W> {
    /// Sockets, pipes and devices hold no data, and are left out.
    fn add(&mut self, path: &Path, is_whole: bool) -> io::Result<()> {
        let whole = self.root.join(path);
        let found = match whole.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            found => found.map_err(at(&whole))?,
        };
        if self.mounts.contains(&whole)
            || !(found.is_file() || found.is_dir() || found.is_symlink())
        {
            return Ok(());
        }
        if found.is_file() && found.nlink() > 1 {
            let first = self.linked.entry((found.dev(), found.ino())).or_insert(path.into());
            if first != path {
                return self.archive.append_link(&mut empty(EntryType::Link), path, first);
            }
        }
        self.archive.append_path_with_name(&whole, path).map_err(at(&whole))?;
        if found.is_dir() {
            for entry in fs::read_dir(&whole).map_err(at(&whole))? {
                let name = entry?.file_name();
                // An engine's JSON cannot name what is not in UTF-8.
                if is_whole || name.to_str().is_none() {
                    self.add(&path.join(name), true)?;
                }
            }
        }
        Ok(())
    }
}

fn remove(path: &Path) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    match if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        // A volume's own folder is a mount, and only its contents can go.
        Err(_) if fs::read_dir(path).is_ok_and(|it| it.count() == 0) => Ok(()),
        removed => removed.map_err(at(path)),
    }
}

pub(super) fn apply(root: &Path, from: impl Read) -> io::Result<()> {
    let (mut archive, mut folders) = (Archive::new(BufReader::new(from)), Vec::new());
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = root.join(entry.path()?);
        if let Some(name) = path.file_name().and_then(|it| it.to_str()?.strip_prefix(WHITEOUT)) {
            remove(&path.with_file_name(name))?;
        } else if !entry.header().entry_type().is_dir() {
            remove(&path)?;
            entry.unpack_in(root).map_err(at(&path))?;
        } else {
            if !path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                remove(&path).and_then(|()| fs::create_dir_all(&path)).map_err(at(&path))?;
            }
            folders.push(entry);
        }
    }
    // A read-only folder gets its mode last. One of the image's may not be this user's to change.
    folders.iter_mut().rev().for_each(|it| _ = it.unpack_in(root));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn shell(folder: &Path, script: &str) -> Vec<u8> {
        let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    #[test]
    fn a_layer_turns_the_image_into_what_the_job_made_of_it() {
        let (used, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let image =
            "mkdir -p etc/gone db to-file; touch etc/same etc/gone/a db/old to-folder to-file/a";
        let changed = "rm -r etc/gone db/old to-folder to-file; mkdir -p to-folder env/bin; echo 1 >to-file
            echo 2 >env/bin/a; ln env/bin/a env/b; ln -s /usr/bin/python env/link; chmod 4750 env/b
            echo 3 >\"etc/$(printf '\\377')\"; echo 4 >db/new; truncate -s 1G env/sparse; chmod 500 env/bin";
        shell(new.path(), image);
        shell(used.path(), &format!("{image}; {changed}"));
        let changes = [
            ("/env/b", Change::Added),
            ("/env", Change::Added),
            ("/etc", Change::Modified),
            ("/etc/gone", Change::Deleted),
            ("/to-file", Change::Modified),
            ("/to-file/a", Change::Deleted),
            ("/to-folder", Change::Modified),
            ("/db", Change::Added),
            ("/db", Change::Volume),
            ("/work/a", Change::Deleted),
        ];
        let (changes, mut layer) =
            (changes.map(|(path, change)| (path.into(), change)), Vec::new());
        save(
            used.path(),
            changes.into(),
            ["/", "/work", "/db"].map(PathBuf::from).into(),
            &mut layer,
        )
        .unwrap();
        assert!(layer.len() < 1 << 20);
        apply(new.path(), &layer[..]).unwrap();
        let list = "find . -type d -printf '%p %m\\n' -o -printf '%p %y %m %n %s %l\\n' | sort; chmod 700 env/bin";
        assert_eq!(
            String::from_utf8_lossy(&shell(new.path(), list)),
            String::from_utf8_lossy(&shell(used.path(), list))
        );
    }
}
