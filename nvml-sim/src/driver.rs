//! Manages the fake driver's files: its library, its state, and its part of `/proc` and `/dev`.

use std::{
    fmt::Write as _,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

use crate::Machine;

const STATE: &str = "machine.json";
/// The driver reserves minor numbers for this many instances a card, with 8 compute instances each.
const INSTANCES: u32 = 15;

/// An installed fake driver.
#[derive(Debug, Clone)]
pub struct Driver(pub(crate) PathBuf);

impl Driver {
    /// Installs a driver in `folder`, using the shared library that Cargo builds next to the test.
    pub fn install(folder: &Path, machine: &Machine) -> io::Result<Self> {
        let driver = Self(folder.to_owned());
        let (caps, nodes) = (folder.join("proc/driver/nvidia-caps"), folder.join("dev"));
        [&caps, &nodes.join("nvidia-caps")].into_iter().try_for_each(fs::create_dir_all)?;
        // The library is copied, because it locates its state from its own path.
        let built = std::env::current_exe()?.with_file_name("libgpumart_nvml_sim.so");
        fs::copy(built, driver.library())?;
        fs::write(folder.join(STATE), serde_json::to_vec(machine)?)?;

        let mut minors = "config 1\nmonitor 2\n".to_owned();
        for card in &machine.cards {
            symlink("/dev/full", nodes.join(format!("nvidia{}", card.minor)))?;
            for instance in 0..INSTANCES {
                let name = format!("gpu{}/gi{instance}", card.minor);
                let minor = 3 + (card.minor * INSTANCES + instance) * 9;
                let _ = writeln!(minors, "{name}/access {minor}\n{name}/ci0/access {}", minor + 1);
                for minor in [minor, minor + 1] {
                    symlink("/dev/zero", nodes.join(format!("nvidia-caps/nvidia-cap{minor}")))?;
                }
            }
        }
        symlink("/dev/null", nodes.join("nvidiactl"))?;
        symlink("/dev/null", nodes.join("nvidia-uvm"))?;
        // Not a symlink, so that a worker's permission to open the other nodes does not cover it.
        fs::write(nodes.join("nvidia-uvm-tools"), "")?;
        fs::write(caps.join("mig-minors"), minors)?;
        Ok(driver)
    }

    /// The folder that holds the library and acts as `/`.
    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The path of the shared library.
    pub fn library(&self) -> PathBuf {
        self.0.join("libnvidia-ml.so.1")
    }

    /// Reads or changes the machine, under a file lock that excludes NVML calls.
    pub fn with<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> io::Result<T> {
        /// Caches the last state read or written, so that most calls skip parsing JSON.
        static LAST: Mutex<Option<(Vec<u8>, Machine)>> = Mutex::new(None);
        let mut file = File::options().read(true).write(true).open(self.0.join(STATE))?;
        file.lock()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let last = LAST.lock().take();
        let before = match last.filter(|(known, _)| *known == bytes) {
            Some((_, machine)) => machine,
            None => serde_json::from_slice(&bytes)?,
        };
        let mut machine = before.clone();
        let result = change(&mut machine);
        if machine != before {
            // Write once without truncating, so that a killed caller leaves a valid state file.
            let length = bytes.len();
            bytes = serde_json::to_vec(&machine)?;
            bytes.resize(length.max(bytes.len()), b' ');
            file.write_all_at(&bytes, 0)?;
        }
        *LAST.lock() = Some((bytes, machine));
        Ok(result)
    }
}
