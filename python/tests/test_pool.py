"""A function's pool and a service's requests, with a local server in place of the engine."""

import asyncio
import contextlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import gpumart
from gpumart import _data, _loop, _pool
from gpumart._remote import frames


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(self.server.on_call(self.connection))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(frames.frame(frames.DATA, b"".join(_data.encode(1))))

    def log_message(self, *_):
        pass


class Engine(ThreadingHTTPServer):
    """`on_call` gives each request's status."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.on_call = lambda _: 200
        self.submitted, self.look_ups = [], 0
        service = {"url": f"http://127.0.0.1:{self.server_port}", "api_key_file": None}
        self.job = {
            **dict.fromkeys(["name", "ended_at", "detail", "exit_code"]),
            "job": "job-1",
            "state": "running",
            "estimate": "0",
            "service": {**service, "replicas": [], "failure": None},
        }

    async def submit(self, _words, _command, options, detach):
        self.submitted.append(options)
        return {"job": "job-1", "url": self.job["service"]["url"], "api_key": "key"}

    async def look_up(self, _):
        self.look_ups += 1
        return self.job

    async def command(self, *_):
        pass

    def fail(self, detail, **more):
        def end(_):
            self.job.update(state="failed", ended_at=1, detail=detail, **more)
            return 503

        self.on_call = end


@pytest.fixture
def engine(monkeypatch):
    with Engine() as engine:
        monkeypatch.setattr(_pool, "_pools", {})
        monkeypatch.setattr(_pool, "submit", engine.submit)
        monkeypatch.setattr(_pool, "look_up", engine.look_up)
        monkeypatch.setattr(_pool._command, "call", engine.command)
        threading.Thread(target=engine.serve_forever, args=[0.02]).start()
        yield engine
        engine.shutdown()


def at_once(count, operation, *args):
    async def gather():
        calls = (operation.aio(*args) for _ in range(count))
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def test_only_the_same_function_shares_a_pool(engine):
    def pool(text, module="__main__"):
        scope = {"__name__": module}
        exec(text, scope)  # noqa: S102
        return gpumart.function()(scope["main"])._pool()[0]

    assert pool("def main(): return 1") is pool("\ndef main(): return 2")
    assert pool("def main(): pass") is not pool("def main(): pass", "other")
    assert pool("main = lambda: lambda: 1") is pool("\nmain = lambda: lambda: 1")
    assert pool("main = lambda: lambda: 1") is not pool("main = lambda: lambda: 2")
    assert pool("main = lambda: min") is not pool("main = lambda: max")


def test_one_path_is_one_upload(engine):
    gpumart.function(uploads="t.py")(lambda: None).remote()
    assert engine.submitted[0]["uploads"][:-1] == ["t.py"]


def test_many_calls_share_few_sockets_and_look_ups(engine):
    open_calls, counts, all_open = set(), [], threading.Event()

    def refuse_at_first(connection):
        open_calls.add(connection)
        counts.append(len(open_calls))
        if len(open_calls) == 8:
            all_open.set()
        all_open.wait(10)
        open_calls.remove(connection)
        return 200 if engine.look_ups else 503

    engine.on_call = refuse_at_first
    assert at_once(400, gpumart.function(parallel=4)(lambda: None).remote) == [1] * 400
    assert max(counts) == 8
    assert engine.look_ups < 8


def test_calls_that_wait_for_a_start_share_its_error(engine, monkeypatch):
    async def refuse(*_, detach):
        engine.submitted.append(None)
        await asyncio.sleep(1)
        raise gpumart.NoMatch("no offer")

    monkeypatch.setattr(_pool, "submit", refuse)
    errors = at_once(5, gpumart.function()(lambda: None).remote)
    assert (set(map(type, errors)), len(engine.submitted)) == ({gpumart.NoMatch}, 1)


def test_a_spent_budget_is_told_with_what_was_charged(engine):
    engine.fail("its budget of 0.30 USDC is spent", estimate="0.225")
    with pytest.raises(
        gpumart.NotRented, match="charged 0.225 of its budget of 0.3 USDC, and"
    ):
        gpumart.function(budget=0.3)(lambda: None).remote()


@pytest.mark.parametrize(
    "why",
    [
        "ended as `bad_image`: cannot pull a",
        "ended as `bad_program`: cannot run `python3`",
    ],
)
def test_an_image_that_cannot_start_is_an_image_error(engine, why):
    engine.fail(f"2 replicas in a row have failed; the last one {why}")
    with pytest.raises(gpumart.ImageError, match=f"start in a: its lease {why}"):
        gpumart.function(image="a")(lambda: None).remote()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_cancelled_call_ends_though_a_forked_child_has_its_socket(engine):
    begun, ended = threading.Event(), threading.Event()

    def wait_for_the_end(connection):
        begun.set()
        connection.recv(1)
        ended.set()
        return 200

    engine.on_call = wait_for_the_end
    call = _loop.Background(gpumart.function()(lambda: None)._remote())
    assert begun.wait(10)
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    try:
        call.cancel()
        assert ended.wait(10)
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


def test_a_service_has_many_requests_open_at_once(engine):
    together = threading.Barrier(64, timeout=10)
    engine.on_call = lambda _: (together.wait(), 200)[1]
    answers = at_once(64, gpumart.Service(engine.job).request, "/", {})
    assert [it.status for it in answers] == [200] * 64
