//! The CDI spec of one lease, which names its devices and no others.

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::job::{DeviceFile, Hardware};

const KIND: &str = "gpumart.local/gpu";
/// The first version with `hostPath`. The toolkit's own spec may declare an older one.
const VERSION: &str = "0.5.0";
const HARMLESS_DEVICE: &str = "/dev/zero";

/// A Container Device Interface spec. Its parts keep the fields that we do not read in `rest`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiSpec {
    cdi_version: String,
    kind: String,
    devices: Vec<CdiDevice>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CdiDevice {
    name: String,
    container_edits: Edits,
}

/// Groups are left out: only display nodes need them, and they take a later version of CDI.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    hooks: Vec<Hook>,
    mounts: Vec<CdiMount>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_path: Option<PathBuf>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Hook {
    #[serde(default)]
    args: Vec<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CdiMount {
    host_path: PathBuf,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl CdiSpec {
    /// Copies a real card's entry, and the driver's libraries and control nodes, from the toolkit.
    /// A slice's entry is built here, since the toolkit's goes stale whenever slices change.
    pub(super) fn new(name: &str, hardware: &Hardware, toolkit: Option<&Self>) -> Result<Self> {
        let mut devices = Vec::new();
        // AMD's cards share a node, so one entry has all of their files.
        let entries = if hardware.files.is_empty() { usize::MAX } else { 1 };
        for (index, uuid) in hardware.devices.iter().enumerate().take(entries) {
            let container_edits = match (&hardware.instance, toolkit) {
                _ if !hardware.files.is_empty() => Edits::of(&hardware.files),
                (Some(instance), _) => Edits::of(&instance.nodes),
                (None, Some(toolkit)) => {
                    let card = toolkit.devices.iter().find(|card| card.name == **uuid);
                    let missing = || format!("NVIDIA's toolkit does not list {uuid}");
                    card.with_context(missing)?.container_edits.without_display()
                }
                (None, None) => {
                    let path = format!("/dev/gpumart-{}", uuid.trim_start_matches("GPU-")).into();
                    Edits::of(&[DeviceFile { path, on_host: HARMLESS_DEVICE.into() }])
                }
            };
            devices.push(CdiDevice { name: format!("lease-{name}-{index}"), container_edits });
        }
        let container_edits =
            toolkit.map(|it| it.container_edits.without_display()).unwrap_or_default();
        Ok(Self { cdi_version: VERSION.into(), kind: KIND.into(), devices, container_edits })
    }

    /// The qualified device names to request from the engine.
    pub(super) fn names(&self) -> Vec<String> {
        self.devices.iter().map(|device| format!("{KIND}={}", device.name)).collect()
    }

    pub(super) fn missing_mount(&self) -> Option<&Path> {
        self.container_edits.mounts.iter().map(|it| &*it.host_path).find(|path| !path.exists())
    }

    /// Lists each device node's path in the container, with its device number.
    pub(super) fn nodes(&self) -> Result<Vec<(PathBuf, u64)>> {
        let edits =
            self.devices.iter().map(|it| &it.container_edits).chain([&self.container_edits]);
        let mut nodes = Vec::new();
        for DeviceNode { path, host_path, .. } in edits.flat_map(|it| &it.device_nodes) {
            let on_host = host_path.as_ref().unwrap_or(path);
            let metadata =
                fs::metadata(on_host).with_context(|| format!("no node {}", on_host.display()))?;
            ensure!(metadata.file_type().is_char_device(), "{} is not a device", on_host.display());
            nodes.push((path.clone(), metadata.rdev()));
        }
        ensure!(!nodes.is_empty(), "the lease has no device");
        Ok(nodes)
    }

    /// Writes atomically, because the engine watches the folder.
    pub(super) fn write(mut self, folder: &Path, name: &str) -> io::Result<()> {
        self.devices.iter_mut().try_for_each(|it| it.container_edits.mount_renamed_nodes())?;
        self.container_edits.mount_renamed_nodes()?;
        fs::create_dir_all(folder)?;
        gpumart_net::replace_file(&file(folder, name), serde_json::to_vec(&self)?)
    }
}

impl Edits {
    fn of(files: &[DeviceFile]) -> Self {
        let node = |file: &DeviceFile| {
            let (path, host_path) = (file.path.clone(), Some(file.on_host.clone()));
            DeviceNode { path, host_path, rest: Map::new() }
        };
        Self { device_nodes: files.iter().map(node).collect(), ..Self::default() }
    }

    /// Leaves out the nodes that drive the owner's display, and the hooks that name them.
    fn without_display(&self) -> Self {
        let is_display =
            |path: &str| path.contains("/dev/dri") || path.ends_with("/nvidia-modeset");
        let mut kept = self.clone();
        kept.device_nodes.retain(|node| !is_display(&node.path.to_string_lossy()));
        kept.hooks.retain(|hook| !hook.args.iter().any(|word| is_display(word)));
        kept
    }

    /// In a user namespace, runc cannot create a node, and mounts the host's node of the same path
    /// instead. So a renamed node is passed under its host path, and bind-mounted at its new one.
    fn mount_renamed_nodes(&mut self) -> io::Result<()> {
        for node in &mut self.device_nodes {
            if let Some(on_host) = node.host_path.as_ref().filter(|it| **it != node.path) {
                let host_path = fs::canonicalize(on_host)?;
                let rest = [("containerPath", json!(node.path)), ("options", json!(["bind"]))];
                let rest = Map::from_iter(rest.map(|(key, value)| (key.to_owned(), value)));
                *node = DeviceNode { path: host_path.clone(), ..DeviceNode::default() };
                self.mounts.push(CdiMount { host_path, rest });
            }
        }
        Ok(())
    }
}

pub(super) fn file(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("gpumart-{name}.json"))
}

#[cfg(test)]
mod tests {
    use gpumart_protocol::Label;

    use super::*;

    fn toolkit() -> Value {
        let node = |path: &str, host: &str| json!({ "path": path, "hostPath": host });
        let card = |name: &str, nodes: Value| {
            let edits = json!({ "deviceNodes": nodes });
            json!({ "name": name, "containerEdits": edits })
        };
        let [dri, modeset] =
            ["/dev/dri/card9", "/dev/nvidia-modeset"].map(|it| json!({ "path": it }));
        let link = "../card9::/dev/dri/by-path/pci-card";
        json!({
            "cdiVersion": "0.3.0",
            "kind": "nvidia.com/gpu",
            "devices": [
                card("GPU-a", json!([node("/dev/nvidia0", "/dev/zero")])),
                card("GPU-b", json!([node("/dev/nvidia1", "/dev/full"), dri])),
                card("GPU-c", json!([node("/dev/nvidia2", "/dev/gone")])),
                card("all", json!([node("/dev/nvidia0", "/dev/zero")])),
            ],
            "containerEdits": {
                "deviceNodes": [node("/dev/nvidiactl", "/dev/null"), modeset],
                "hooks": [{ "path": "/hook", "args": ["--link", link] }],
                "mounts": [{ "hostPath": "/usr/lib/libcuda.so.1" }],
            },
        })
    }

    fn spec(device: &str) -> Result<CdiSpec> {
        let hardware = Hardware { devices: vec![Label::lossy(device)], ..Hardware::default() };
        CdiSpec::new("1f", &hardware, Some(&serde_json::from_value(toolkit()).unwrap()))
    }

    #[test]
    fn a_lease_gets_its_card_and_the_driver_and_no_other_card() {
        let spec = spec("GPU-b").unwrap();
        assert_eq!(spec.names(), ["gpumart.local/gpu=lease-1f-0"]);
        let number = |path| fs::metadata(path).unwrap().rdev();
        let nodes = [("/dev/nvidia1", "/dev/full"), ("/dev/nvidiactl", "/dev/null")];
        assert_eq!(spec.nodes().unwrap(), nodes.map(|(at, host)| (at.into(), number(host))));
        let text = serde_json::to_string(&spec).unwrap();
        assert!(text.contains("libcuda.so.1") && text.contains("0.5.0"), "{text}");
        let others = ["nvidia0", "nvidia2", "/dev/dri", "modeset"];
        assert!(!others.iter().any(|it| text.contains(it)), "{text}");
    }

    #[test]
    fn a_card_or_a_node_that_is_missing_is_named() {
        assert!(spec("GPU-z").err().unwrap().to_string().contains("GPU-z"));
        assert!(spec("GPU-c").unwrap().nodes().unwrap_err().to_string().contains("/dev/gone"));
    }
}
