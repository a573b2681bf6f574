"""A replica's server. Usage: worker.py PORT PYTHON_VERSION [REQUIREMENT...]

It passes each call to an executor, and that one's output and result back. The executor lives on
between calls, and is replaced if it crashes or its call is cancelled.

This file and `frames` must run on any Python from 3.7, in order to say that it is the wrong one.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING

# As a script, it is in no package, and so imports nothing else of gpumart's.
if TYPE_CHECKING or __package__:
    from . import frames
else:
    import frames

PIECE_BYTES = 1 << 20
CRASH_POLL_S = 0.5
PIP_CHARACTERS_SHOWN = 3000


def set_up(wanted: str, requirements: list[str]) -> bytes | None:
    """Returns the error to answer each call with, if the image will not do."""
    own = "{}.{}".format(*sys.version_info)
    if own != wanted:
        return frames.error(
            f"the image has Python {own}, and yours is {wanted}: a function can only be sent "
            f"between the same versions. Use an image with {wanted}, such as python:{wanted}-slim, "
            f"or run your program with {own}",
            fault="image",
        )
    if not requirements:
        return None
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        "--no-input",
        *requirements,
    ]
    # The image's Python may be its system's, which pip otherwise refuses to change.
    env = {**os.environ, "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    said = ""
    with subprocess.Popen(
        pip, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as it:
        for line in it.stdout or []:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
            said = (said + line.decode(errors="replace"))[-PIP_CHARACTERS_SHOWN:]
    failure = f"`pip install {' '.join(requirements)}` has failed in the image:\n{said.rstrip()}"
    return frames.error(failure, fault="image") if it.returncode else None


class Executor:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        runtime = os.path.dirname(
            os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        )
        path = os.pathsep.join(filter(None, [runtime, os.environ.get("PYTHONPATH")]))
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-m",
                    "gpumart._remote.executor",
                    str(theirs.fileno()),
                ],
                env={**os.environ, "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        pipes = zip((self.process.stdout, self.process.stderr), frames.OUTPUTS)
        self.outputs = {pipe.fileno(): kind for pipe, kind in pipes if pipe}
        self.is_busy = False

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError), self.process, self.channel:
            os.killpg(self.process.pid, signal.SIGKILL)

    def _output(self, ready: list[int]) -> Iterator[bytes]:
        for pipe in set(ready) & set(self.outputs):
            piece = os.read(pipe, PIECE_BYTES)
            if piece:
                yield frames.frame(self.outputs[pipe], piece)
            else:
                del self.outputs[pipe]

    def _result(self) -> Iterator[bytes]:
        head = self.channel.recv(frames.HEAD.size, socket.MSG_WAITALL)
        left = frames.HEAD.unpack(head)[1]
        while left:
            piece = self.channel.recv(min(left, PIECE_BYTES), socket.MSG_WAITALL)
            if not piece:
                raise ConnectionError("the executor has died")
            left -= len(piece)
            yield head + piece
            head = b""
        self.is_busy = False

    def run(self, call: bytes, caller: socket.socket) -> Iterator[bytes]:
        """Yields a call's answer. It stays busy unless that ends with the executor's own frame."""
        self.is_busy, channel = True, self.channel.fileno()
        with contextlib.suppress(ConnectionError):
            self.channel.sendall(frames.frame(frames.DATA, call))
        ready: list[int] = []
        while channel not in ready and self.process.poll() is None:
            watched = [channel, caller.fileno(), *self.outputs]
            ready = select.select(watched, [], [], CRASH_POLL_S)[0]
            if caller.fileno() in ready:
                raise ConnectionError("the call is cancelled")
            yield from self._output(ready)
        yield from self._output(select.select(list(self.outputs), [], [], 0)[0])
        with contextlib.suppress(ConnectionResetError):
            if channel in ready and self.channel.recv(1, socket.MSG_PEEK):
                yield from self._result()
                return
        code = self.process.wait()
        how = (
            f"exited with {code}"
            if code >= 0
            else f"was killed by {signal.Signals(-code).name}"
        )
        why = ", as when the lease's memory runs out" if code == -signal.SIGKILL else ""
        yield frames.error(
            f"the function's process {how}{why}", types=["Crash"], traceback=""
        )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    turn = threading.Lock()
    executor: Executor | None = None
    fault: bytes | None = None

    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def do_POST(self) -> None:
        call = self.rfile.read(int(self.headers["Content-Length"]))
        # Until its first byte, the engine can send the call elsewhere if this host dies.
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        with Handler.turn:
            try:
                executor = Handler.executor
                for piece in (
                    executor.run(call, self.connection)
                    if executor
                    else [self.fault or b""]
                ):
                    self.wfile.write(b"%b%x\r\n%b\r\n" % (head, len(piece), piece))
                    head = b""
                self.wfile.write(b"0\r\n\r\n")
            except ConnectionError:
                self.close_connection = True
            if executor and executor.is_busy:
                executor.stop()
                Handler.executor = Executor()


def main() -> None:
    port, wanted, *requirements = sys.argv[1:]
    Handler.fault = set_up(wanted, requirements)
    Handler.executor = None if Handler.fault else Executor()
    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
