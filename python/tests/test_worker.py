"""A function's calls, on a real worker that runs on this machine in place of a lease."""

import asyncio
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from decimal import Decimal

import cloudpickle
import pytest

import gpumart
from gpumart import _answers, _loop, _pool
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


remote = gpumart.function()


@functools.cache
def loaded():
    return [os.getpid()]


@remote
def countdown(number):
    return [number, *countdown(number - 1)] if number else []


def test_a_function_goes_with_its_helpers_and_stays_loaded(start):
    start()

    @remote
    def count():
        loaded().append(0)
        return len(loaded()), countdown(2)

    assert [count.remote(), count.remote()] == [(2, [2, 1]), (3, [2, 1])]
    assert cloudpickle.list_registry_pickle_by_value() == set()


def test_output_of_any_origin_comes_before_the_result_with_secrets_masked(
    start, capsys
):
    start()

    @remote
    async def noisy():
        print("\u00e9" * 100_000)
        os.write(2, b"open-sesame\n")
        return bytes(5 << 20)

    assert noisy.remote() == bytes(5 << 20)
    assert capsys.readouterr() == ("\u00e9" * 100_000 + "\n", "***\n")


def test_an_exception_has_its_class_and_its_traceback(start):
    start()

    @remote
    def fail(error):
        raise error  # its own line

    with pytest.raises(KeyError, match="^KeyError: 'k'") as caught:
        fail.remote(KeyError("k"))
    assert "raise error  # its own line" in caught.value.remote_traceback
    assert "executor" not in caught.value.remote_traceback
    errors = fail.map([SystemExit(0), StopIteration()], return_exceptions=True)
    assert [(type(it), it.type_name) for it in errors] == [
        (gpumart.RemoteError, "SystemExit"),
        (gpumart.RemoteError, "StopIteration"),
    ]


def test_a_crash_and_a_cancelled_call_leave_the_lease_usable(start, tmp_path):
    start()
    with pytest.raises(gpumart.RemoteError, match="was killed by SIGSEGV"):
        remote(lambda: os.kill(os.getpid(), signal.SIGSEGV)).remote()
    mark = tmp_path / "begun"
    call = _loop.Background(remote(lambda: (mark.touch(), time.sleep(9999)))._remote())
    while not mark.exists():
        time.sleep(0.02)
    call.cancel()
    assert countdown.remote(1) == [1]


def test_what_cannot_be_sent_is_named_before_anything_is_rented():
    lock = threading.Lock()
    with pytest.raises(
        gpumart.ArgumentError, match="the argument `number`, a lock, cannot"
    ):
        countdown.remote(lock)
    with pytest.raises(
        gpumart.ArgumentError, match="`lock`, which lambda uses, a lock, cannot"
    ):
        remote(lambda: lock).remote()
    with pytest.raises(gpumart.ArgumentError, match="the arguments have 64 MiB"):
        countdown.remote(bytes(64 << 20))
    with pytest.raises(TypeError, match="missing a required argument"):
        countdown.remote()


def test_a_result_is_unpickled_only_on_request(start):
    host = start()
    with pytest.raises(gpumart.BadResult, match="result is a decimal.Decimal"):
        remote(lambda: Decimal(1)).remote()
    host.form = frames.PICKLE
    assert remote(lambda: Decimal(1)).remote() == Decimal(1)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (frames.frame(frames.PICKLE, b"cos\nabort\n(tR."), "it is a pickle"),
        (frames.frame(frames.DATA, b"cos\nabort\n(tR."), "is refused"),
        (frames.HEAD.pack(frames.DATA, 1 << 50), "too long"),
        (frames.frame(99, b""), "not what gpumart's worker sends"),
        (frames.frame(frames.ERROR, b'{"types": [1]}'), "malformed"),
    ],
)
def test_a_hostile_answer_runs_nothing(answer, said):
    async def read():
        stream = asyncio.StreamReader()
        stream.feed_data(answer)
        stream.feed_eof()
        return await _answers.read(stream, [], allow_pickle=False)

    with pytest.raises(gpumart.BadResult, match=said):
        asyncio.run(read())


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["3.99"], f"the image has Python {_pool.PYTHON}, and yours is 3.99"),
        (
            [_pool.PYTHON, "--no-index", "missing"],
            "(?s)has failed.*No matching distribution",
        ),
    ],
)
def test_an_image_that_will_not_do_says_why(start, args, said):
    start(*args)
    with pytest.raises(gpumart.ImageError, match=said):
        countdown.remote(1)
