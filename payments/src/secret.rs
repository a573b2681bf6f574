//! Generates, derives and stores secret keys.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use alloy::{primitives::Address, signers::local::PrivateKeySigner};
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

impl KeyFileError {
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |why| Self { path: path.to_owned(), why }
    }
}

/// Creates a file that only its owner can read, atomically and durably. Fails if `path` exists.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(&path)?;
    fs::File::open(folder)?.sync_all()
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
    /// Generates a random secret.
    pub fn random() -> Self {
        rand::random::<[u8; 32]>().into()
    }

    /// Reads the key at `path`, or creates one that only its owner can read. Processes that race to
    /// create it all get the same key.
    pub fn load_or_create(path: &Path) -> Result<Self, KeyFileError> {
        if !path.try_exists().map_err(KeyFileError::at(path))? {
            match Self::random().store(path) {
                Err(lost) if lost.why.kind() != io::ErrorKind::AlreadyExists => return Err(lost),
                _ => {}
            }
        }
        let text = fs::read_to_string(path).map(Zeroizing::new);
        text.and_then(|text| Self::parse(&text)).map_err(KeyFileError::at(path))
    }

    /// Writes the key to a new file that only its owner can read.
    pub fn store(&self, path: &Path) -> Result<(), KeyFileError> {
        let file = KeyFile { version: KEY_FILE_VERSION, secret: &self.to_hex() };
        let text = serde_json::to_string(&file).map(Zeroizing::new).map_err(io::Error::from);
        text.and_then(|text| write_private(path, text.as_bytes())).map_err(KeyFileError::at(path))
    }

    fn parse(text: &str) -> io::Result<Self> {
        // A parser's own message could quote the secret.
        let damaged = || io::Error::other("it is damaged; restore it from a backup");
        let file: KeyFile<'_> = serde_json::from_str(text).map_err(|_| damaged())?;
        if file.version != KEY_FILE_VERSION {
            let version = file.version;
            return Err(io::Error::other(format!("its version, {version}, needs a newer gpumart")));
        }
        Self::from_hex(file.secret).ok_or_else(damaged)
    }

    /// The secret in hex.
    pub fn to_hex(&self) -> Zeroizing<String> {
        Zeroizing::new(hex::encode(self.bytes()))
    }

    /// Parses the output of [`Self::to_hex`].
    pub fn from_hex(text: &str) -> Option<Self> {
        <[u8; 32] as hex::FromHex>::from_hex(text).ok().map(Self::from)
    }

    /// Its address, as an Ethereum key.
    pub fn address(&self) -> Address {
        self.signer().address()
    }

    /// The bytes themselves.
    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Derives a secret for one purpose and subject. The result does not reveal this secret.
    #[expect(clippy::expect_used, reason = "HMAC takes a key of any length")]
    pub fn derive(&self, purpose: &str, subject: &[u8]) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(self.bytes()).expect("any length is valid");
        let mac = mac.chain_update(purpose).chain_update([0]).chain_update(subject);
        <[u8; 32]>::from(mac.finalize().into_bytes()).into()
    }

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
        assert_eq!(secret.address().to_string(), "0x1a642f0E3c3aF545E7AcBD38b07251B3990914F1");
        assert_eq!(
            hex::encode(secret.derive("voucher", b"salt").bytes()),
            "8db0104b1a00452e7f1332f9066baec24b3b14a199891bd75fadcec8a9a884f6"
        );
    }
}
