"""A function's leases. They are the replicas of a service, which the engine rents and replaces."""

import asyncio
import contextlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from . import _answers, _command
from ._errors import GpumartError, ImageError, LeaseLost, NoMatch, NotRented
from ._jobs import failure_of, look_up
from ._options import secret_values
from ._remote import frames
from ._starting import submit

PYTHON = "{}.{}".format(*sys.version_info)
RUNTIME = ".gpumart-python"
PORT = 47811
# How often a call may be cut off. It may itself be what brings its hosts down.
MAX_TRIES = 3
RETRY_PAUSE_S = 0.5
REPORT_EVERY_S = (2, 30)


@dataclass(frozen=True)
class Settings:
    name: str
    pip: tuple[str, ...]
    budget: Decimal
    allow_pickle: bool
    options: Mapping[str, object]


@dataclass(frozen=True)
class _Running:
    job: str
    port: int
    key: str
    secrets: list[str]


class _Unanswered(Exception):
    """The call has no result, and may have one if it is sent again."""

    def __init__(self, why: str, has_run: bool) -> None:
        super().__init__(why)
        self.has_run = has_run


class Pool:
    """All of its methods run on gpumart's loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: _Running | None = None
        self._lock = asyncio.Lock()
        self._jobs: list[str] = []
        self._calls = 0
        self._reporter: asyncio.Task[None] | None = None
        self._reported = ""

    async def cost(self) -> Decimal:
        return sum(
            [Decimal((await look_up(it))["estimate"]) for it in self._jobs], Decimal()
        )

    async def close(self) -> None:
        async with self._lock:
            running, self._running = self._running, None
            if running:
                await _command.call("down", running.job)

    async def _start(self) -> _Running:
        import cloudpickle

        own = self._settings
        left = own.budget - await self.cost()
        if left <= 0:
            raise NotRented(f"{own.name} has spent its budget of {own.budget} USDC")
        with tempfile.TemporaryDirectory(prefix="gpumart-") as folder:
            for package in (Path(__file__).parent, Path(cloudpickle.__file__).parent):
                skipped = shutil.ignore_patterns("__pycache__")
                shutil.copytree(package, Path(folder, package.name), ignore=skipped)
            uploads: Any = own.options.get("uploads", [])
            options = {
                **own.options,
                "name": f"{own.name[:40]}-{secrets.token_hex(2)}",
                "budget": left,
                "uploads": [*uploads, f"{folder}:{RUNTIME}"],
                "no_upload": "workdir" not in own.options,
                "entrypoint": "python3",
                "cwd": "/work",
                "port": PORT,
                "probe": "/ready",
                "concurrency": 1,
                "target_concurrency": 1,
                "up_delay": 0,
            }
            worker = f"/work/{RUNTIME}/gpumart/_remote/worker.py"
            command = [worker, PORT, PYTHON, *own.pip]
            started = await submit(["serve"], command, options, detach=False)
        self._jobs.append(started["job"])
        hidden = list(secret_values(own.options.get("secrets")).values())
        return _Running(
            started["job"],
            urlsplit(started["url"]).port or 0,
            started["api_key"],
            hidden,
        )

    async def call(self, function: bytes, arguments: bytes) -> object:
        async with self._lock:
            running = self._running = self._running or await self._start()
        kind = frames.PICKLE if self._settings.allow_pickle else frames.DATA
        body = [frames.HEAD.pack(kind, len(function)), function, arguments]
        self._calls += 1
        self._reporter = self._reporter or asyncio.create_task(
            self._report(running.job)
        )
        try:
            return await self._keep_trying(running, body)
        except ImageError:
            await self.close()
            raise
        finally:
            self._calls -= 1
            if not self._calls:
                self._reporter.cancel()
                self._reporter = None

    async def _keep_trying(self, running: _Running, body: list[bytes]) -> object:
        tries, name = 0, self._settings.name
        while True:
            try:
                return await self._send(running, body)
            except _Unanswered as unanswered:
                why, tries = unanswered, tries + unanswered.has_run
            # This also starts the engine again, if that has died.
            job = await look_up(running.job)
            if job["ended_at"] is not None:
                self._running = None if self._running is running else self._running
                if "is spent" in (job["detail"] or ""):
                    raise NotRented(
                        f"{name} has spent its budget of {self._settings.budget} USDC"
                    )
                raise await failure_of(job)
            if tries >= MAX_TRIES:
                raise LeaseLost(f"a call of {name} was cut off {tries} times: {why}")
            if (
                job["detail"]
                and not job["service"]["replicas"]
                and "no replica" in str(why)
            ):
                raise NoMatch(f"{name} gets no lease: {job['detail']}")
            if why.has_run:
                _command.say(f"a call of {name} was cut off, and runs again")
            await asyncio.sleep(RETRY_PAUSE_S)

    async def _send(self, running: _Running, body: list[bytes]) -> object:
        try:
            answer, request = await asyncio.open_connection("127.0.0.1", running.port)
        except OSError as why:
            raise _Unanswered(str(why), has_run=False) from None
        try:
            # With HTTP/1.0, the answer is the worker's own bytes, which say where they end.
            length = sum(map(len, body))
            head = f"POST /call HTTP/1.0\r\nX-Api-Key: {running.key}\r\nContent-Length: {length}"
            request.writelines([f"{head}\r\n\r\n".encode(), *body])
            status = (await answer.readuntil(b"\r\n\r\n")).split()[1]
            if status != b"200":
                said = (await answer.read(500)).decode(errors="replace")
                raise _Unanswered(said, has_run=status not in (b"429", b"503"))
            return await _answers.read(
                answer, running.secrets, self._settings.allow_pickle
            )
        except (
            ConnectionError,
            asyncio.IncompleteReadError,
            asyncio.LimitOverrunError,
        ):
            raise _Unanswered("its host has stopped answering", has_run=True) from None
        finally:
            request.transport.abort()

    async def _report(self, job: str) -> None:
        """While calls are open, tells of each change in what is rented."""
        pause_s, longest_s = REPORT_EVERY_S
        while True:
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s + 1, longest_s)
            with contextlib.suppress(GpumartError):
                found = await look_up(job)
                states = [it["state"] for it in found["service"]["replicas"]]
                counts = ", ".join(
                    f"{states.count(it)} {it}" for it in sorted(set(states))
                )
                now = f"leases: {counts}" if states else found["detail"]
                if now and now != self._reported:
                    self._reported = now
                    spent = f"{found['estimate']} of {found['budget']} USDC"
                    _command.say(f"{found['name']}: {now} ({spent})")


_pools: dict[str, Pool] = {}
os.register_at_fork(after_in_child=_pools.clear)


def pool_for(settings: Settings) -> Pool:
    """A function that is defined again, as in a notebook, keeps its leases and its budget."""
    key = repr((settings, os.environ.get("GPUMART_NETWORK")))
    if key not in _pools:
        _pools[key] = Pool(settings)
    return _pools[key]
