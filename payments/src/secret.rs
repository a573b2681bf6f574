//! Secret keys, and the files that hold them.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use alloy::signers::local::PrivateKeySigner;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

const KEY_FILE_VERSION: u32 = 1;

/// 32 secret bytes. They zero themselves when dropped, and have no `Debug` form.
#[derive(Clone)]
pub struct Secret(Zeroizing<[u8; 32]>);

/// A key file that cannot be used. It is never replaced, since it may hold money.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the key file {}: {why}", path.display())]
pub struct KeyFileError {
    path: PathBuf,
    why: io::Error,
}

#[derive(Serialize, Deserialize)]
struct KeyFile<'a> {
    version: u32,
    #[serde(default)]
    secret: &'a str,
}

impl From<[u8; 32]> for Secret {
    fn from(bytes: [u8; 32]) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

impl Secret {
    /// A new secret.
    pub fn random() -> Self {
        rand::random::<[u8; 32]>().into()
    }

    /// Reads the key at `path`, or makes one there that only its owner can read. Of processes
    /// that race to make it, all get the same key.
    pub fn load_or_create(path: &Path) -> Result<Self, KeyFileError> {
        let load = || {
            if !path.try_exists()? {
                Self::random().store(path)?;
            }
            Self::parse(&Zeroizing::new(fs::read_to_string(path)?))
        };
        load().map_err(|why| KeyFileError { path: path.to_owned(), why })
    }

    fn store(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let secret = Zeroizing::new(hex::encode(self.bytes()));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer(&mut file, &KeyFile { version: KEY_FILE_VERSION, secret: &secret })?;
        file.write_all(b"\n")?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
            _ => fs::File::open(folder)?.sync_all(),
        }
    }

    fn parse(text: &str) -> io::Result<Self> {
        // A parser's own message could quote the secret.
        let damaged = || io::Error::other("it is damaged; restore it from a backup");
        let file: KeyFile<'_> = serde_json::from_str(text).map_err(|_| damaged())?;
        if file.version != KEY_FILE_VERSION {
            let version = file.version;
            return Err(io::Error::other(format!("its version, {version}, needs a newer gpumart")));
        }
        let bytes: [u8; 32] = hex::FromHex::from_hex(file.secret).map_err(|_| damaged())?;
        Ok(bytes.into())
    }

    /// The bytes themselves.
    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// A secret for one purpose and one subject, from which this one cannot be recovered.
    #[expect(clippy::expect_used, reason = "HMAC takes a key of any length")]
    pub fn derive(&self, purpose: &str, subject: &[u8]) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(self.bytes()).expect("any length is valid");
        let mac = mac.chain_update(purpose).chain_update([0]).chain_update(subject);
        <[u8; 32]>::from(mac.finalize().into_bytes()).into()
    }

    /// The secret as an Ethereum key.
    pub(crate) fn signer(&self) -> PrivateKeySigner {
        // One secret in 2¹²⁸ is outside the curve's range.
        PrivateKeySigner::from_slice(self.bytes())
            .unwrap_or_else(|_| self.derive("secp256k1", &[]).signer())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn racing_processes_get_one_private_key() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("wallet.key");
        let keys = std::thread::scope(|scope| {
            let racers = [(); 8].map(|()| scope.spawn(|| Secret::load_or_create(&path).unwrap()));
            racers.map(|racer| *racer.join().unwrap().bytes())
        });
        assert_eq!(keys, [keys[0]; 8]);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_damaged_or_newer_file_is_refused_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("wallet.key");
        for (text, why) in [("\"hunter2\"", "damaged"), (r#"{"version":2}"#, "newer gpumart")] {
            fs::write(&path, text).unwrap();
            let error = Secret::load_or_create(&path).err().unwrap().to_string();
            assert!(error.contains(why) && !error.contains("hunter2"), "{error}");
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
    }

    /// Stored channels depend on derived keys, so neither the file nor the derivation may change.
    #[test]
    fn version_1_keys_are_frozen() {
        let text = format!(r#"{{"version":1,"secret":"{}"}}"#, "01".repeat(32));
        let secret = Secret::parse(&text).unwrap();
        assert_eq!(
            secret.signer().address().to_string(),
            "0x1a642f0E3c3aF545E7AcBD38b07251B3990914F1"
        );
        assert_eq!(
            hex::encode(secret.derive("voucher", b"salt").bytes()),
            "8db0104b1a00452e7f1332f9066baec24b3b14a199891bd75fadcec8a9a884f6"
        );
    }
}
