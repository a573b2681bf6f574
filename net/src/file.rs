//! Reads small files within a size limit, and replaces them whole.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use anyhow::ensure;

/// Reads a file of at most `max_bytes`. One that is larger, or has no end, is refused.
pub fn read_bytes(path: &Path, max_bytes: u64) -> anyhow::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    ensure!(file.metadata()?.len() <= max_bytes, "it is over {max_bytes} bytes");
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is over {max_bytes} bytes");
    Ok(bytes)
}

/// Like [`read_bytes`], for text that may have a byte-order mark or be in UTF-16.
pub fn read_text(path: &Path, max_bytes: u64) -> anyhow::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path, max_bytes)?).0.into_owned())
}

/// Writes a draft and renames it, so that a reader never sees half a file. It does not sync.
pub fn replace_file(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{:08x}.draft", rand::random::<u32>()));
    let written = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}
