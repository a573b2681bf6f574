//! Unix sockets in folders of any depth. A socket's own path is limited to about 100 bytes.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use tokio::net::{UnixListener, UnixStream};

/// Returns a short alias of `path`, which is valid while the returned file is open.
fn shortened(path: &Path) -> io::Result<(PathBuf, File)> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    let near = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    let name = path.file_name().unwrap_or_default();
    Ok((if near.exists() { near.join(name) } else { path.to_owned() }, folder))
}

/// Like [`listen`], outside an async runtime.
pub fn listen_blocking(path: &Path) -> io::Result<std::os::unix::net::UnixListener> {
    let _ = fs::remove_file(path);
    let (path, _folder) = shortened(path)?;
    std::os::unix::net::UnixListener::bind(path)
}

/// Listens at `path`, replacing a socket that an earlier process left.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let listener = listen_blocking(path)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Connects to the socket at `path`.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (path, _folder) = shortened(path)?;
    UnixStream::connect(path).await
}
