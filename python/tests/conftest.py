"""A real worker that runs on this machine in place of a lease."""

import asyncio
import socket
import subprocess
import sys
import time

import pytest

from gpumart import _answers, _pool
from gpumart._remote import frames, worker


class Host:
    """A pool of one worker. It takes off the chunks, as the engine does for a client of HTTP/1.0."""

    def __init__(self, *args):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        line = [sys.executable, worker.__file__, str(self.port), *args]
        self.process = subprocess.Popen(line, cwd="/", env={})
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            assert self.process.poll() is None
            time.sleep(0.02)

    async def call(self, function, arguments):
        body = frames.HEAD.pack(self.form, len(function)) + function + arguments
        answer, request = await asyncio.open_connection("127.0.0.1", self.port)
        request.write(
            b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        plain = asyncio.StreamReader()

        async def unchunk():
            await answer.readuntil(b"\r\n\r\n")
            while length := int(await answer.readline(), 16):
                plain.feed_data((await answer.readexactly(length + 2))[:-2])
            plain.feed_eof()

        task = asyncio.create_task(unchunk())
        try:
            return await _answers.read(
                plain, ["open-sesame"], self.form == frames.PICKLE
            )
        finally:
            task.cancel()
            request.close()


@pytest.fixture
def start(monkeypatch):
    started = []

    def start(python=_pool.PYTHON, *pip):
        host = Host(python, *pip)
        host.form = frames.DATA
        started.append(host.process)
        monkeypatch.setattr("gpumart._functions.pool_for", lambda _: host)
        return host

    yield start
    for process in started:
        process.kill()
        process.wait()
