"""Writes an image into a registry's storage, so that making one needs no engine.

Usage: store_image.py [OPTION VALUE] STORAGE NAME CONFIG_JSON LAYER_FOLDER…

--index-for ARCHITECTURE  the tag names an index whose only image claims that architecture
--layer-url URL           the last layer is said to be at that address
--cut-layer BYTES         the last layer's archive ends there
"""

import gzip
import hashlib
import io
import json
import platform
import sys
import tarfile
from pathlib import Path

OCI = "application/vnd.oci.image"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def archive(folder: Path) -> bytes:
    buffer = io.BytesIO()
    # GNU format keeps whole seconds, which is what Python's bytecode is checked against.
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, arcname=entry.name)
    return buffer.getvalue()


class Repository:
    """One repository, in the layout of docker-registry's filesystem driver."""

    def __init__(self, storage: Path, name: str) -> None:
        self.blobs = storage / "docker/registry/v2/blobs/sha256"
        self.links = storage / "docker/registry/v2/repositories" / name

    def add_blob(self, kind: str, content: bytes) -> dict[str, object]:
        """Returns the descriptor by which a manifest names the blob."""
        return self._add("_layers", kind, content)

    def add_manifest(self, kind: str, content: bytes) -> dict[str, object]:
        """Returns the descriptor by which an index names the manifest."""
        return self._add("_manifests/revisions", kind, content)

    def tag_latest(self, kind: str, manifest: bytes) -> None:
        self.add_manifest(kind, manifest)
        self._link("_manifests/tags/latest/current", sha256(manifest))

    def _add(self, folder: str, kind: str, content: bytes) -> dict[str, object]:
        digest = sha256(content)
        write(self.blobs / digest[:2] / digest / "data", content)
        self._link(f"{folder}/sha256/{digest}", digest)
        return {
            "mediaType": f"{OCI}.{kind}",
            "digest": f"sha256:{digest}",
            "size": len(content),
        }

    def _link(self, folder: str, digest: str) -> None:
        write(self.links / folder / "link", f"sha256:{digest}".encode())


def main() -> None:
    arguments, options = sys.argv[1:], {}
    if arguments[0].startswith("--"):
        option, options[option], *arguments = arguments
    index_for = options.get("--index-for")
    storage, name, settings, *folders = arguments
    repository = Repository(Path(storage), name)
    layers = [archive(Path(folder)) for folder in folders]
    if "--cut-layer" in options:
        layers[-1] = layers[-1][: int(options["--cut-layer"])]
    config = {
        "created": "2026-01-01T00:00:00Z",
        "architecture": index_for or ARCHITECTURES[platform.machine()],
        "os": "linux",
        "config": json.loads(settings),
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{sha256(layer)}" for layer in layers],
        },
        "history": [{"created_by": Path(folder).name} for folder in folders],
    }
    blobs = [
        repository.add_blob("layer.v1.tar+gzip", gzip.compress(layer, 6, mtime=0))
        for layer in layers
    ]
    if "--layer-url" in options:
        blobs[-1]["urls"] = [options["--layer-url"]]
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": repository.add_blob("config.v1+json", json.dumps(config).encode()),
        "layers": blobs,
    }
    kind, content = "manifest.v1+json", json.dumps(manifest).encode()
    if index_for:
        entry = repository.add_manifest(kind, content)
        entry["platform"] = {"architecture": index_for, "os": "linux"}
        kind = "index.v1+json"
        index = {"schemaVersion": 2, "mediaType": f"{OCI}.{kind}", "manifests": [entry]}
        content = json.dumps(index).encode()
    repository.tag_latest(kind, content)


if __name__ == "__main__":
    main()
