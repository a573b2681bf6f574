//! A file of state that lasts until the next reboot, and so is written without `fsync`.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    boot: String,
    items: T,
}

#[derive(Debug)]
pub(super) struct BootState<T> {
    path: PathBuf,
    boot: String,
    pub(super) items: T,
}

pub(super) fn boot_id(root: &Path) -> String {
    let read = |root: &Path| fs::read_to_string(root.join("proc/sys/kernel/random/boot_id"));
    read(root).or_else(|_| read(Path::new("/"))).unwrap_or_default().trim().to_owned()
}

impl<T: Default + Serialize + DeserializeOwned> BootState<T> {
    /// `after_reboot` is applied to what an earlier boot wrote.
    pub(super) fn open(
        path: PathBuf,
        boot: &str,
        after_reboot: impl Fn(&mut T),
    ) -> anyhow::Result<Self> {
        let read = || {
            let stored: Stored<serde_json::Value> = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
                // Only a power cut leaves the file empty or zeroed, and that means a reboot.
                Ok(bytes) if bytes.iter().all(|byte| *byte == 0) => return Ok(T::default()),
                bytes => serde_json::from_slice(&bytes?)?,
            };
            let version = stored.version;
            ensure!(
                version == VERSION,
                "it has version {version}, and this gpumart reads {VERSION}"
            );
            let mut items = serde_json::from_value(stored.items)?;
            if stored.boot != boot {
                after_reboot(&mut items);
            }
            Ok(items)
        };
        let items = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path, boot: boot.to_owned(), items })
    }

    pub(super) fn save(&self) -> io::Result<()> {
        let stored = Stored { version: VERSION, boot: self.boot.clone(), items: &self.items };
        gpumart_net::replace_file(&self.path, serde_json::to_vec(&stored)?)
    }
}
