//! Checks a file against the hash that its source gave.

use std::{
    fs::File,
    io::{self, Read, Seek},
};

use gpumart_protocol::remote::Checksum;
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// Whether a file has this checksum. This blocks.
pub fn matches(file: &File, checksum: &Checksum) -> io::Result<bool> {
    let (found, wanted) = match checksum {
        Checksum::Sha256(wanted) => (digest(Sha256::new(), file)?, wanted),
        Checksum::GitBlob(wanted) => {
            let header = format!("blob {}\0", file.metadata()?.len());
            (digest(Sha1::new_with_prefix(header), file)?, wanted)
        }
    };
    Ok(found.eq_ignore_ascii_case(wanted))
}

fn digest(mut hasher: impl Digest, mut file: &File) -> io::Result<String> {
    file.rewind()?;
    let mut buffer = vec![0; 256 << 10];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(hex::encode(hasher.finalize()))
}
