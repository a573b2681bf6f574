"""Acts like Hugging Face's hub, for the models in a folder.

Usage: model_hub.py HOST:PORT CDN FOLDER

FOLDER/OWNER/NAME is a model. One with `gated` in its name is listed to all, and its files need the
token hf_sesame. As on the real hub, listings come in pages, a missing model is a 401, and large
files redirect to a signed URL at CDN, which must lead back here and refuses a token.
"""

import hashlib
import json
import re
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

address, cdn, models = sys.argv[1], sys.argv[2], Path(sys.argv[3])
ROUTE = re.compile(
    r"/(?:api/models/|cdn/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
)
LARGE_BYTES = 1 << 20
PAGE = 3


def describe(model: Path, path: Path) -> dict[str, object]:
    entry: dict[str, object] = {"path": str(path.relative_to(model))}
    if path.is_dir():
        return entry | {"type": "directory", "oid": "0" * 40, "size": 0}
    blob = content = path.read_bytes()
    if len(content) > LARGE_BYTES:
        oid = hashlib.sha256(content).hexdigest()
        blob = f"oid sha256:{oid}\nsize {len(content)}\n".encode()
        entry["lfs"] = {"oid": oid, "size": len(content), "pointerSize": len(blob)}
    oid = hashlib.sha1(b"blob %d\0%b" % (len(blob), blob)).hexdigest()
    return entry | {"type": "file", "oid": oid, "size": len(content)}


class Hub(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status: int, body: bytes = b"", **headers: str) -> None:
        self.send_response(status)
        for name, value in (headers | {"content_length": str(len(body))}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def send_file(self, path: Path) -> None:
        content = path.read_bytes()
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked:
            return self.answer(200, content)
        first, last = int(asked[1]), int(asked[2] or len(content) - 1)
        sent = f"bytes {first}-{last}/{len(content)}"
        return self.answer(206, content[first : last + 1], content_range=sent)

    def do_GET(self) -> None:
        url, token = urlsplit(self.path), self.headers.get("Authorization")
        found = ROUTE.fullmatch(unquote(url.path))
        if not found or not (models / found[1]).is_dir():
            return self.answer(401, x_error_code="RepoNotFound")
        name, action, revision, file = found.groups()
        model, commit = models / name, hashlib.sha1(name.encode()).hexdigest()
        if revision not in ("main", commit):
            return self.answer(404, x_error_code="RevisionNotFound")
        if action == "revision":
            gated = "gated" in name and "manual"
            about = {"id": name, "sha": commit, "private": False, "gated": gated}
            return self.answer(200, json.dumps(about).encode())
        if action == "tree":
            at, paths = (
                int(dict(parse_qsl(url.query)).get("cursor", 0)),
                sorted(model.rglob("*")),
            )
            page = json.dumps(
                [describe(model, it) for it in paths[at : at + PAGE]]
            ).encode()
            link = f'<http://{address}{url.path}?recursive=true&cursor={at + PAGE}>; rel="next"'
            return self.answer(
                200, page, **({"link": link} if at + PAGE < len(paths) else {})
            )
        if url.path.startswith("/cdn/"):
            return self.answer(400) if token else self.send_file(model / file)
        if "gated" in name and token != "Bearer hf_sesame":
            return self.answer(401, x_error_code="GatedRepo")
        if (model / file).stat().st_size > LARGE_BYTES:
            return self.answer(
                302, location=f"http://{cdn}/cdn{url.path}?Signature=signed"
            )
        return self.send_file(model / file)

    do_HEAD = do_GET


host, port = address.split(":")
ThreadingHTTPServer((host, int(port)), Hub).serve_forever()
