//! Imports and exports Ethereum's encrypted keystore, version 3, which other wallets use.

use std::{io, path::Path};

use alloy::signers::k256::elliptic_curve::rand_core::OsRng;
use eth_keystore::KeystoreError;
use serde_json::Value;
use zeroize::Zeroizing;

use crate::{KeyFileError, Secret, write_private};

/// Limits scrypt's n * r * p to 1 GiB of memory, four times the strongest usual setting.
const MAX_SCRYPT_WORK: u64 = 1 << 23;
/// Limits PBKDF2's iterations.
const MAX_ROUNDS: u64 = 10_000_000;

impl Secret {
    /// Writes the key, encrypted, to a new file that only its owner can read.
    pub fn export(&self, path: &Path, password: &str) -> Result<(), KeyFileError> {
        let export = || {
            let folder = tempfile::tempdir()?;
            eth_keystore::encrypt_key(&folder, &mut OsRng, self.bytes(), password, Some("key"))
                .map_err(io::Error::other)?;
            let mut keystore: serde_json::Map<_, _> =
                serde_json::from_slice(&std::fs::read(folder.path().join("key"))?)?;
            keystore.insert("address".to_owned(), hex::encode(self.address()).into());
            write_private(path, &serde_json::to_vec(&keystore)?)
        };
        export().map_err(KeyFileError::at(path))
    }

    /// Decrypts the key from the text of a keystore file.
    pub fn import(keystore: &str, password: &str) -> io::Result<Self> {
        let refuse = io::Error::other::<&str>;
        let json: Value = serde_json::from_str(keystore).unwrap_or_default();
        let number = |name: &str| {
            json.pointer(&format!("/crypto/kdfparams/{name}")).and_then(Value::as_u64).unwrap_or(1)
        };
        let work = ["n", "r", "p"].map(number).into_iter().fold(1, u64::saturating_mul);
        if work > MAX_SCRYPT_WORK || number("c") > MAX_ROUNDS || number("dklen") > 64 {
            return Err(refuse("it would take too much memory or time to decrypt"));
        }
        // The library reads only files.
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, keystore)?;
        let path = file.path();
        // The library can panic, because it indexes into fields without checking their lengths.
        let key = match std::panic::catch_unwind(|| eth_keystore::decrypt_key(path, password)) {
            Ok(Ok(key)) => Zeroizing::new(key),
            Ok(Err(KeystoreError::MacMismatch)) => return Err(refuse("the password is wrong")),
            _ => return Err(refuse("it is not a version 3 keystore")),
        };
        let key = <[u8; 32]>::try_from(key.as_slice());
        key.map(Self::from).map_err(|_| refuse("it holds no 32-byte key"))
    }
}
