//! An SFTP server on the standard streams, which scp uses too. It runs as the job's user.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File, Metadata, OpenOptions, ReadDir},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use russh_sftp::{
    protocol::{self, Attrs, Data, FileAttributes, Handle, Name, OpenFlags, Status, StatusCode},
    server::Handler,
};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use tokio::sync::oneshot;

use super::standard_streams;

const MAX_READ_BYTES: u32 = 128 * 1024;
const NAMES_AT_ONCE: usize = 100;
const MODE_BITS: u32 = 0o7777;

pub(super) async fn serve() -> io::Result<()> {
    let io = standard_streams()?;
    let (_serving, finished) = oneshot::channel();
    russh_sftp::server::run(io, SftpHandler { open: HashMap::new(), opened: 0, _serving }).await;
    let _ = finished.await;
    Ok(())
}

struct SftpHandler {
    open: HashMap<String, Open>,
    opened: u64,
    /// Dropped with the handler, when the client has gone.
    _serving: oneshot::Sender<()>,
}

enum Open {
    File(File),
    Folder(ReadDir),
}

struct SftpError(StatusCode);

type Result<T> = std::result::Result<T, SftpError>;

impl From<io::Error> for SftpError {
    fn from(error: io::Error) -> Self {
        Self(match error.kind() {
            io::ErrorKind::NotFound => StatusCode::NoSuchFile,
            io::ErrorKind::PermissionDenied => StatusCode::PermissionDenied,
            _ => StatusCode::Failure,
        })
    }
}

impl From<SftpError> for StatusCode {
    fn from(failure: SftpError) -> Self {
        failure.0
    }
}

impl SftpHandler {
    fn keep(&mut self, id: u32, open: Open) -> Result<Handle> {
        self.opened += 1;
        self.open.insert(self.opened.to_string(), open);
        Ok(Handle { id, handle: self.opened.to_string() })
    }

    fn file(&self, handle: &str) -> Result<&File> {
        match self.open.get(handle) {
            Some(Open::File(file)) => Ok(file),
            _ => Err(SftpError(StatusCode::Failure)),
        }
    }
}

fn done(id: u32, result: io::Result<()>) -> Result<Status> {
    result?;
    let (error_message, language_tag) = Default::default();
    Ok(Status { id, status_code: StatusCode::Ok, error_message, language_tag })
}

/// The library's own conversion reports a symlink as a regular file.
fn attributes(metadata: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(metadata.mode()), ..metadata.into() }
}

fn one_name(id: u32, path: PathBuf) -> Result<Name> {
    Ok(Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] })
}

fn change(path: &Path, attrs: &FileAttributes) -> io::Result<()> {
    if let Some(size) = attrs.size {
        File::options().write(true).open(path)?.set_len(size)?;
    }
    std::os::unix::fs::chown(path, attrs.uid, attrs.gid)?;
    if let Some(mode) = attrs.permissions {
        fs::set_permissions(path, fs::Permissions::from_mode(mode & MODE_BITS))?;
    }
    if let (Some(accessed), Some(modified)) = (attrs.atime, attrs.mtime) {
        let [last_access, last_modification] =
            [accessed, modified].map(|seconds| Timespec { tv_sec: seconds.into(), tv_nsec: 0 });
        utimensat(CWD, path, &Timestamps { last_access, last_modification }, AtFlags::empty())?;
    }
    Ok(())
}

impl Handler for SftpHandler {
    type Error = SftpError;

    fn unimplemented(&self) -> SftpError {
        SftpError(StatusCode::OpUnsupported)
    }

    async fn open(
        &mut self,
        id: u32,
        path: String,
        flags: OpenFlags,
        attrs: FileAttributes,
    ) -> Result<Handle> {
        let mode = attrs.permissions.unwrap_or(0o666) & MODE_BITS;
        self.keep(id, Open::File(OpenOptions::from(flags).mode(mode).open(path)?))
    }

    async fn opendir(&mut self, id: u32, path: String) -> Result<Handle> {
        self.keep(id, Open::Folder(fs::read_dir(path)?))
    }

    async fn close(&mut self, id: u32, handle: String) -> Result<Status> {
        self.open.remove(&handle);
        done(id, Ok(()))
    }

    async fn read(&mut self, id: u32, handle: String, offset: u64, length: u32) -> Result<Data> {
        let mut data = vec![0; length.min(MAX_READ_BYTES) as usize];
        let read = self.file(&handle)?.read_at(&mut data, offset)?;
        data.truncate(read);
        if read == 0 { Err(SftpError(StatusCode::Eof)) } else { Ok(Data { id, data }) }
    }

    async fn write(&mut self, id: u32, handle: String, at: u64, data: Vec<u8>) -> Result<Status> {
        done(id, self.file(&handle)?.write_all_at(&data, at))
    }

    async fn readdir(&mut self, id: u32, handle: String) -> Result<Name> {
        let Some(Open::Folder(entries)) = self.open.get_mut(&handle) else {
            return Err(SftpError(StatusCode::Failure));
        };
        let file = |entry: fs::DirEntry| {
            let attributes = attributes(&entry.metadata().ok()?);
            Some(protocol::File::new(entry.file_name().to_string_lossy(), attributes))
        };
        let files: Vec<_> = entries.flatten().filter_map(file).take(NAMES_AT_ONCE).collect();
        if files.is_empty() { Err(SftpError(StatusCode::Eof)) } else { Ok(Name { id, files }) }
    }

    async fn stat(&mut self, id: u32, path: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::metadata(path)?) })
    }

    async fn lstat(&mut self, id: u32, path: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&fs::symlink_metadata(path)?) })
    }

    async fn fstat(&mut self, id: u32, handle: String) -> Result<Attrs> {
        Ok(Attrs { id, attrs: attributes(&self.file(&handle)?.metadata()?) })
    }

    async fn setstat(&mut self, id: u32, path: String, attrs: FileAttributes) -> Result<Status> {
        done(id, change(path.as_ref(), &attrs))
    }

    async fn fsetstat(&mut self, id: u32, handle: String, attrs: FileAttributes) -> Result<Status> {
        let file = self.file(&handle)?;
        // Truncate through the handle, since the file's mode may forbid reopening it.
        attrs.size.map(|size| file.set_len(size)).transpose()?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        done(id, change(path.as_ref(), &FileAttributes { size: None, ..attrs }))
    }

    async fn mkdir(&mut self, id: u32, path: String, attrs: FileAttributes) -> Result<Status> {
        let mode = attrs.permissions.unwrap_or(0o777) & MODE_BITS;
        done(id, DirBuilder::new().mode(mode).create(path))
    }

    async fn remove(&mut self, id: u32, path: String) -> Result<Status> {
        done(id, fs::remove_file(path))
    }

    async fn rmdir(&mut self, id: u32, path: String) -> Result<Status> {
        done(id, fs::remove_dir(path))
    }

    async fn rename(&mut self, id: u32, from: String, to: String) -> Result<Status> {
        done(id, fs::rename(from, to))
    }

    /// OpenSSH sends the target first, contrary to the SFTP draft, and other clients copy it.
    async fn symlink(&mut self, id: u32, target: String, link: String) -> Result<Status> {
        done(id, std::os::unix::fs::symlink(target, link))
    }

    async fn readlink(&mut self, id: u32, path: String) -> Result<Name> {
        one_name(id, fs::read_link(path)?)
    }

    /// The path need not exist, because scp resolves a folder before creating it.
    async fn realpath(&mut self, id: u32, path: String) -> Result<Name> {
        let path = Path::new(".").join(path);
        one_name(id, fs::canonicalize(&path).or_else(|_| std::path::absolute(&path))?)
    }
}
