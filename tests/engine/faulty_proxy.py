"""Passes HTTP on to a server, and spoils the requests that a test names.

Usage: faulty_proxy.py HOST:PORT SERVER

GET /control?match=TEXT[&fault=FAULT&times=N] watches the signed URLs that contain TEXT, and gives
how many it has seen. The next N of them get the fault:

    expire  the request arrives dated long ago, so the server itself refuses it
    cut     the connection closes half way through the content
    stall   the content stops half way, until the fault is set anew
    flip    one bit of the content is wrong
"""

import re
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Watch:
    fault: str = ""
    times: int = 0
    seen: int = 0


watches: dict[str, Watch] = {}


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def control(self) -> None:
        query = dict(parse_qsl(urlsplit(self.path).query))
        watch = watches.setdefault(query["match"], Watch())
        if "fault" in query:
            watch.fault, watch.times = query["fault"], int(query["times"])
        self.answer(200, [("Content-Length", str(len(str(watch.seen))))])
        self.wfile.write(str(watch.seen).encode())

    def take_fault(self) -> tuple[str, Watch]:
        for text, watch in list(watches.items()):
            if text in self.path and "Signature=" in self.path:
                watch.seen += 1
                watch.times -= 1
                return (watch.fault if watch.times >= 0 else ""), watch
        return "", Watch()

    def relay(self) -> None:
        if self.path.startswith("/control?"):
            return self.control()
        (fault, watch), path = self.take_fault(), self.path
        if fault == "expire":
            path = re.sub(r"(Date=|%2F|/)20\d\d(\d{4}[T%/])", r"\g<1>2020\2", path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "cut" and body:
            self.close_connection = True
            return None
        with closing(HTTPConnection(sys.argv[2])) as server:
            server.request(self.command, path, body, dict(self.headers))
            answer = server.getresponse()
            content = bytearray(answer.read())
        framing = ("transfer-encoding", "connection")
        headers = [it for it in answer.getheaders() if it[0].lower() not in framing]
        if answer.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(content))))
        self.answer(answer.status, headers)
        half = len(content) // 2
        if fault == "flip" and content:
            content[half] ^= 1
        with suppress(ConnectionError):
            self.wfile.write(content[:half])
            while fault == watch.fault == "stall":
                time.sleep(0.05)
            self.close_connection = fault == "cut"
            if fault != "cut":
                self.wfile.write(content[half:])
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


host, port = sys.argv[1].split(":")
ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer((host, int(port)), Proxy).serve_forever()
