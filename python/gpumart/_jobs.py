"""A job that the engine carries on."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _command
from ._errors import GpumartError, JobFailed
from ._loop import BlockingMethod, Streaming
from ._market import record
from ._options import Money, Time, flags

if TYPE_CHECKING:
    from typing_extensions import Self

State = Literal["queued", "running", "recovering", "succeeded", "failed", "cancelled"]
LAST_LINES = 20


@dataclass(frozen=True)
class Task:
    """A task of a sweep, or a step of a pipeline."""

    name: str
    env: dict[str, str]
    state: State
    exit_code: int | None
    charged: Decimal
    out: str | None
    log: str | None


@dataclass(frozen=True)
class Status:
    """A job at one moment. `estimate` adds its open leases to what is `charged`."""

    state: State
    exit_code: int | None
    detail: str | None
    budget: Decimal
    charged: Decimal
    estimate: Decimal
    leases: list[str]
    out: str | None
    tasks: list[Task]


def status_of(job: Any) -> Status:
    return record(Status, job, tasks=[record(Task, it) for it in job.get("tasks", [])])


async def look_up(wanted: str, *more: str) -> Any:
    return (await _command.call("jobs", *more, "--", wanted))[0]


async def failure_of(job: Any) -> JobFailed:
    """The error for a job that has not succeeded, with the end of its log."""
    failed = [it for it in job.get("tasks", []) if it["state"] == "failed"]
    causes = [job["detail"], job["exit_code"] and f"it exited with {job['exit_code']}"]
    if failed:
        causes.append(f"{len(failed)} of its tasks failed; see {failed[0]['log']}")
    last: collections.deque[str] = collections.deque(maxlen=LAST_LINES)
    if job["state"] == "failed" and not failed:
        with contextlib.suppress(GpumartError):
            async for batch in _command.lines("logs", job["job"]):
                last.extend(f"\n    {line[-1000:]}" for line in batch)
    end = "was cancelled" if job["state"] == "cancelled" else "has failed"
    told = [f"{job['name'] or job['job']} {end}", *filter(None, causes)]
    error = JobFailed(": ".join(told) + "".join(last))
    error.job, error.exit_code = job["job"], job["exit_code"]
    return error


class Job:
    """A job, whichever process started it. As a context manager, it is cancelled at the end."""

    def __init__(self, job: str, name: str | None) -> None:
        self.id = job
        self.name = name

    def __repr__(self) -> str:
        return f"<gpumart.{type(self).__name__} {self.name or self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel.aio()

    @BlockingMethod
    async def status(self) -> Status:
        """Where it stands now."""
        return status_of(await look_up(self.id))

    @BlockingMethod
    async def cost(self) -> Decimal:
        """What it has cost so far, in USDC. That is an estimate while it has an open lease."""
        return status_of(await look_up(self.id)).estimate

    @BlockingMethod
    async def wait(
        self, timeout: float | None = None, *, follow: bool = False, check: bool = True
    ) -> Status:
        """Waits until it has ended and its outputs are saved. With `follow`, prints its log.

        It raises `JobFailed` unless the job has succeeded or `check` is false. After a
        `TimeoutError` or Ctrl-C, the job goes on.
        """
        job = await self._finished(timeout, follow)
        if check and job["state"] != "succeeded":
            raise await failure_of(job)
        return status_of(job)

    async def _finished(
        self, timeout: float | None = None, follow: bool = False
    ) -> Any:
        async def waiting() -> Any:
            if follow:
                async for batch in self._logs():
                    print(*(line + "\n" for line in batch), sep="", end="", flush=True)
            return await look_up(self.id, "--wait")

        shown = self.name or self.id
        try:
            return await asyncio.wait_for(waiting(), timeout)
        except asyncio.TimeoutError:
            raise TimeoutError(f"{shown} has not ended yet, and goes on") from None
        except asyncio.CancelledError:
            _command.say(
                f"{shown} is not stopped; gpumart.job({shown!r}).cancel() ends it"
            )
            raise

    @property
    def logs(self) -> Streaming[..., str]:
        """`logs(follow=True)` yields its lines until it ends, or with false, those so far."""
        return Streaming(self._logs)

    def _logs(self, follow: bool = True) -> AsyncGenerator[list[str], None]:
        return _command.lines("logs", *flags({"follow": follow}), self.id)

    @BlockingMethod
    async def outputs(self) -> Path:
        """Waits until it has ended, however that is, and returns the folder of its files."""
        out = (await self._finished())["out"]
        if out is None or "://" in out:
            raise GpumartError(f"its files are {f'in {out}' if out else 'not saved'}")
        Path(out).mkdir(parents=True, exist_ok=True)
        return Path(out)

    @BlockingMethod
    async def extend(
        self, *, budget: Money | None = None, time: Time | None = None
    ) -> Status:
        """Raises its limits. Each is a new total, from the job's start."""
        limits = flags({"budget": budget, "time": time})
        return status_of(await _command.call("extend", *limits, self.id))

    @BlockingMethod
    async def cancel(self) -> Status:
        """Ends it, if it has not ended, and returns once that is settled."""
        if (await look_up(self.id))["ended_at"] is None:
            await _command.call("down", self.id)
        return status_of(await look_up(self.id, "--wait"))
