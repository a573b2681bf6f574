//! Finds the device files for one MIG instance. These isolate a job; environment variables do not.

use std::{fs, path::Path, process::Command};

use anyhow::Context;
use gpumart_runtime::job::DeviceFile;

const MINORS: &str = "proc/driver/nvidia-caps/mig-minors";

/// Returns the card's file, and the capability files of a GPU instance and its compute instance.
pub(super) fn of_slice(
    root: &Path,
    card: u32,
    instance: u32,
    compute: u32,
) -> anyhow::Result<Vec<DeviceFile>> {
    let table = fs::read_to_string(root.join(MINORS)).context(format!("cannot read /{MINORS}"))?;
    let node = |name: &str| {
        let on_host = root.join(name).canonicalize().context(format!("there is no /{name}"))?;
        anyhow::Ok(DeviceFile { path: Path::new("/").join(name), on_host })
    };
    let mut nodes = vec![node(&format!("dev/nvidia{card}"))?];
    for capability in [format!("gi{instance}/access"), format!("gi{instance}/ci{compute}/access")] {
        let listed = format!("gpu{card}/{capability} ");
        let minor =
            table.lines().find_map(|line| line.strip_prefix(&listed)?.trim().parse::<u32>().ok());
        let minor = minor.with_context(|| format!("/{MINORS} does not list {}", listed.trim()))?;
        let name = format!("dev/nvidia-caps/nvidia-cap{minor}");
        if !root.join(&name).exists() {
            // The kernel does not create capability files, so run the driver's helper.
            let file = format!("proc/driver/nvidia/capabilities/gpu{card}/mig/{capability}");
            let _ = Command::new("nvidia-modprobe").arg("-f").arg(root.join(file)).output();
        }
        nodes.push(node(&name).context("nvidia-modprobe is missing, or made no device file")?);
    }
    Ok(nodes)
}
