//! The CDI spec of one lease, which names its devices and no others.

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use gpumart_protocol::Label;
use serde_json::{Value, json};

use crate::{job::Hardware, rack::Node};

const KIND: &str = "gpumart.local/gpu";
/// The first with `hostPath`. The toolkit states the least that its own spec needs, which may be less.
const VERSION: &str = "0.5.0";
/// What stands in for a simulated card or slice.
const HARMLESS_DEVICE: &str = "/dev/zero";

pub(super) struct Spec(Value);

impl Spec {
    /// A real card's entry is the toolkit's, as are the driver's libraries and control nodes. A
    /// slice's is our own, since the toolkit's goes stale with each one made or destroyed.
    pub(super) fn new(
        name: &str,
        hardware: &Hardware,
        toolkit: Option<&Value>,
    ) -> anyhow::Result<Self> {
        let only = |nodes: &[Node]| {
            let nodes = nodes.iter().map(|it| json!({ "path": it.path, "hostPath": it.on_host }));
            json!({ "deviceNodes": Vec::from_iter(nodes) })
        };
        let edits = |device: &Label| match (&hardware.instance, toolkit) {
            (Some(instance), _) => Ok(only(&instance.nodes)),
            (None, Some(toolkit)) => {
                let card = list(&toolkit["devices"]).find(|card| card["name"] == **device);
                let card = card.with_context(|| format!("NVIDIA's toolkit does not list {device}"));
                card.map(|card| for_compute(&card["containerEdits"]))
            }
            (None, None) => {
                let path = format!("/dev/gpumart-{}", device.trim_start_matches("GPU-")).into();
                Ok(only(&[Node { path, on_host: HARMLESS_DEVICE.into() }]))
            }
        };
        let entry = |(index, device)| {
            Ok(json!({ "name": format!("lease-{name}-{index}"), "containerEdits": edits(device)? }))
        };
        let entries: Vec<_> =
            hardware.devices.iter().enumerate().map(entry).collect::<anyhow::Result<_>>()?;
        let mut spec = json!({ "cdiVersion": VERSION, "kind": KIND, "devices": entries });
        if let Some(shared) = toolkit.and_then(|toolkit| toolkit.get("containerEdits")) {
            spec["containerEdits"] = for_compute(shared);
        }
        Ok(Self(spec))
    }

    /// Its devices, as the engine is asked for them.
    pub(super) fn names(&self) -> Vec<String> {
        let names = list(&self.0["devices"]).filter_map(|device| device["name"].as_str());
        names.map(|name| format!("{KIND}={name}")).collect()
    }

    /// Its nodes: where the job must find each, and its device number.
    pub(super) fn nodes(&self) -> anyhow::Result<Vec<(PathBuf, u64)>> {
        let owners = list(&self.0["devices"]).chain([&self.0]);
        let mut nodes = Vec::new();
        for node in owners.flat_map(|owner| list(&owner["containerEdits"]["deviceNodes"])) {
            let path = node["path"].as_str().context("a device node has no path")?;
            let on_host = node["hostPath"].as_str().unwrap_or(path);
            let metadata = fs::metadata(on_host).with_context(|| format!("no node {on_host}"))?;
            ensure!(metadata.file_type().is_char_device(), "{on_host} is not a device");
            nodes.push((path.into(), metadata.rdev()));
        }
        ensure!(!nodes.is_empty(), "the lease has no device");
        Ok(nodes)
    }

    /// The engine watches the folder, and must never read half a spec.
    pub(super) fn write(&self, folder: &Path, name: &str) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let draft = file(folder, name).with_extension("draft");
        let mut spec = self.0.clone();
        spec["devices"].as_array_mut().into_iter().flatten().try_for_each(mount_renamed_nodes)?;
        mount_renamed_nodes(&mut spec)?;
        fs::write(&draft, spec.to_string())?;
        fs::rename(draft, file(folder, name))
    }
}

/// In a user namespace, runc cannot make a node, and mounts the host's node of the same path instead.
/// So one that has another path on the host is given under that, and mounted where the job needs it.
fn mount_renamed_nodes(owner: &mut Value) -> io::Result<()> {
    let Some(edits) = owner.get_mut("containerEdits") else { return Ok(()) };
    let mut mounts = Vec::from_iter(list(&edits["mounts"]).cloned());
    for node in edits["deviceNodes"].as_array_mut().into_iter().flatten() {
        if let Some(on_host) = node["hostPath"].as_str().filter(|it| node["path"] != *it) {
            let on_host = fs::canonicalize(on_host)?;
            mounts.push(
                json!({ "hostPath": on_host, "containerPath": node["path"], "options": ["bind"] }),
            );
            *node = json!({ "path": on_host });
        }
    }
    edits["mounts"] = mounts.into();
    Ok(())
}

/// The toolkit's edits without the nodes that drive the owner's display, and the hooks that name them.
/// Groups, which only those nodes need, would also take a later version of CDI.
fn for_compute(edits: &Value) -> Value {
    let is_for_display = |item: &&Value| {
        let mut paths = list(&item["args"]).chain([&item["path"]]).filter_map(Value::as_str);
        paths.any(|path| path.contains("/dev/dri") || path.ends_with("/nvidia-modeset"))
    };
    let kept = |kind: &str| Vec::from_iter(list(&edits[kind]).filter(|it| !is_for_display(it)));
    json!({ "env": kept("env"), "deviceNodes": kept("deviceNodes"), "hooks": kept("hooks"), "mounts": kept("mounts") })
}

pub(super) fn file(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("gpumart-{name}.json"))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn toolkit() -> Value {
        let node = |path: &str, host: &str| json!({ "path": path, "hostPath": host });
        let card = |name: &str, nodes: Value| json!({ "name": name, "containerEdits": { "deviceNodes": nodes } });
        json!({
            "cdiVersion": "0.3.0",
            "kind": "nvidia.com/gpu",
            "devices": [
                card("GPU-a", json!([node("/dev/nvidia0", "/dev/zero")])),
                card("GPU-b", json!([node("/dev/nvidia1", "/dev/full"), { "path": "/dev/dri/card9" }])),
                card("GPU-c", json!([node("/dev/nvidia2", "/dev/gone")])),
                card("all", json!([node("/dev/nvidia0", "/dev/zero")])),
            ],
            "containerEdits": {
                "deviceNodes": [node("/dev/nvidiactl", "/dev/null"), { "path": "/dev/nvidia-modeset" }],
                "hooks": [{ "path": "/hook", "args": ["--link", "../card9::/dev/dri/by-path/pci-card"] }],
                "mounts": [{ "hostPath": "/usr/lib/libcuda.so.1" }],
            },
        })
    }

    fn spec(device: &str) -> anyhow::Result<Spec> {
        let hardware = Hardware { devices: vec![Label::lossy(device)], ..Hardware::default() };
        Spec::new("1f", &hardware, Some(&toolkit()))
    }

    #[test]
    fn a_lease_gets_its_card_and_the_driver_and_no_other_card() {
        let spec = spec("GPU-b").unwrap();
        assert_eq!(spec.names(), ["gpumart.local/gpu=lease-1f-0"]);
        let number = |path| fs::metadata(path).unwrap().rdev();
        assert_eq!(
            spec.nodes().unwrap(),
            [
                ("/dev/nvidia1".into(), number("/dev/full")),
                ("/dev/nvidiactl".into(), number("/dev/null"))
            ]
        );
        let text = spec.0.to_string();
        assert!(text.contains("libcuda.so.1") && text.contains("0.5.0"), "{text}");
        assert!(
            !["nvidia0", "nvidia2", "/dev/dri", "modeset"].iter().any(|it| text.contains(it)),
            "{text}"
        );
    }

    #[test]
    fn a_card_or_a_node_that_is_missing_is_named() {
        assert!(spec("GPU-z").err().unwrap().to_string().contains("GPU-z"));
        assert!(spec("GPU-c").unwrap().nodes().unwrap_err().to_string().contains("/dev/gone"));
    }
}
