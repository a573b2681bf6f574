"""A function's leases. They are the replicas of a service, which the engine rents and replaces."""

import asyncio
import contextlib
import copy
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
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
# One runs, and one waits. Calls that wait are what has the engine rent more.
CALLS_PER_LEASE = 2
BAD_IMAGE = re.compile(r"ended as `bad_(image|program)`.*", re.DOTALL)
WORKER_OPTIONS = {
    "entrypoint": "python3",
    "cwd": "/work",
    "port": PORT,
    "probe": "/ready",
    "concurrency": 1,
    "target_concurrency": 1,
    "up_delay": 0,
}
OWN_KEYWORDS = frozenset(
    [*WORKER_OPTIONS, "name", "no_upload", "no_keeper", "replicas", "down_delay"]
)


@dataclass(frozen=True)
class Settings:
    name: str
    identity: str
    pip: tuple[str, ...]
    budget: Decimal
    parallel: int
    allow_pickle: bool
    options: Mapping[str, object]


@dataclass
class _Running:
    job: str
    port: int
    key: str
    secrets: list[str]
    found: Any = None
    """The job at its last look-up, which began at `found_at`."""
    found_at: float = float("-inf")
    error: GpumartError | None = None
    """Why it takes no more calls."""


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
        self._looking = asyncio.Lock()
        self._slots = asyncio.Semaphore(CALLS_PER_LEASE * settings.parallel)
        self._failed_starts = 0
        self._start_error: GpumartError | None = None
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

    def _spent(self, charged: Decimal) -> NotRented:
        name, budget = self._settings.name, self._settings.budget
        rest = ", and the rest is too little to go on" if charged < budget else ""
        return NotRented(
            f"{name} was charged {charged} of its budget of {budget} USDC{rest}"
        )

    async def _started(self) -> _Running:
        """The calls that wait for a start share its error."""
        failed_before = self._failed_starts
        async with self._lock:
            if self._running:
                return self._running
            if self._start_error and self._failed_starts > failed_before:
                raise copy.copy(self._start_error)
            try:
                self._running = await self._start()
            except GpumartError as error:
                self._start_error = error
                self._failed_starts += 1
                raise
            return self._running

    async def _start(self) -> _Running:
        import cloudpickle

        own, charged = self._settings, await self.cost()
        left = own.budget - charged
        if left <= 0:
            raise self._spent(charged)
        with tempfile.TemporaryDirectory(prefix="gpumart-") as folder:
            for package in (Path(__file__).parent, Path(cloudpickle.__file__).parent):
                skipped = shutil.ignore_patterns("__pycache__")
                shutil.copytree(package, Path(folder, package.name), ignore=skipped)
            uploads: Any = own.options.get("uploads", [])
            options = {
                # A budget sets this time aside, and the worker has nothing to save.
                "grace": 1,
                **own.options,
                "name": f"{own.name[:40]}-{secrets.token_hex(2)}",
                "budget": left,
                "uploads": [*uploads, f"{folder}:{RUNTIME}"],
                "no_upload": "workdir" not in own.options,
                **WORKER_OPTIONS,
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
        running = await self._started()
        kind = frames.PICKLE if self._settings.allow_pickle else frames.DATA
        body = [frames.HEAD.pack(kind, len(function)), function, arguments]
        self._calls += 1
        self._reporter = self._reporter or asyncio.create_task(
            self._report(running.job)
        )
        try:
            async with self._slots:
                return await self._keep_trying(running, body)
        except ImageError as error:
            running.error = running.error or error
            if self._running is running:
                await self.close()
            raise
        finally:
            self._calls -= 1
            if not self._calls:
                self._reporter.cancel()
                self._reporter = None

    async def _check(self, running: _Running) -> Any:
        """Returns the job as it is now, or raises why it has ended. Calls share its look-ups."""
        asked_at = time.monotonic()
        async with self._looking:
            if not running.error and running.found_at < asked_at:
                await asyncio.sleep(running.found_at + RETRY_PAUSE_S - time.monotonic())
                began_at = time.monotonic()
                # This also starts the engine again, if that has died.
                job = await look_up(running.job)
                if job["ended_at"] is not None:
                    self._running = None if self._running is running else self._running
                    running.error = running.error or await self._error_of(job)
                running.found, running.found_at = job, began_at
        if running.error:
            raise copy.copy(running.error)
        return running.found

    async def _error_of(self, ended: Any) -> GpumartError:
        detail, failure = ended["detail"] or "", ended["service"]["failure"]
        if "is spent" in detail:
            return self._spent(await self.cost())
        why = failure["why"] if failure and ended["state"] == "failed" else ""
        if cause := BAD_IMAGE.search(detail) or BAD_IMAGE.search(why):
            own = self._settings
            return ImageError(
                f"{own.name} cannot start in {own.options['image']}: its lease {cause[0]}"
            )
        return await failure_of(ended)

    async def _keep_trying(self, running: _Running, body: list[bytes]) -> object:
        tries, name = 0, self._settings.name
        while True:
            if running.error:
                raise copy.copy(running.error)
            try:
                return await self._send(running, body)
            except _Unanswered as unanswered:
                why, tries = unanswered, tries + unanswered.has_run
            job = await self._check(running)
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
            # A forked child may have the socket too, and then closing it would not end the call.
            with contextlib.suppress(OSError):
                request.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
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
