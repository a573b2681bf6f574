//! The CDI spec of NVIDIA's container toolkit for the whole host: the driver's libraries, and the
//! cards' nodes. It is kept in a file that the daemon and its workers share.

use std::{fs, path::Path};

use anyhow::{Context, ensure};

use super::cdi::CdiSpec;

/// Reads the spec, unless it mounts a missing file, as after a driver upgrade renames libraries.
pub(super) fn read_current(file: &Path) -> Option<CdiSpec> {
    let spec: CdiSpec = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    spec.missing_mount().is_none().then_some(spec)
}

/// The toolkit fails on a host whose cards are all in MIG mode, unless one has an instance.
pub(super) async fn generate(file: &Path) -> anyhow::Result<CdiSpec> {
    let mut command = tokio::process::Command::new("nvidia-ctk");
    command.args(["cdi", "generate", "--format=json", "--device-name-strategy=uuid"]);
    let output = command.kill_on_drop(true).output().await;
    let output = output.context("cannot run `nvidia-ctk`, of NVIDIA's container toolkit")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "nvidia-ctk: {}", stderr.lines().last().unwrap_or_default());
    let spec: CdiSpec =
        serde_json::from_slice(&output.stdout).context("nvidia-ctk printed no CDI spec")?;
    if let Some(path) = spec.missing_mount() {
        anyhow::bail!("nvidia-ctk names {}, which is not there", path.display());
    }
    gpumart_net::replace_file(file, &output.stdout)?;
    Ok(spec)
}
