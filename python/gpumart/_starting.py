"""Starts jobs, boxes and services, and finds them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _command
from ._boxes import Box
from ._jobs import Job, look_up
from ._loop import Blocking
from ._options import (
    AnyPath,
    BoxOptions,
    RunOptions,
    ServeOptions,
    command_words,
    flags,
    secret_values,
    word,
)
from ._owner import owner
from ._services import Service

if TYPE_CHECKING:
    from typing_extensions import Unpack

Command = str | Sequence[object] | None


async def submit(
    words: Sequence[str], command: Command, options: Mapping[str, object], detach: bool
) -> Any:
    """Has the engine take a job. One that is not detached ends when this process does."""
    secrets = secret_values(options.get("secrets"))
    own = {**options, "secrets": None, "secret": list(secrets)}
    if not detach:
        # Keepers would pay on while this machine is off, with nothing left to end the job.
        own |= {"tie": owner.tie(), "no_keeper": True}
    line = [*words, *flags(own), *command_words(command)]
    await owner.mention_open_jobs()
    return await _command.call(*line, secrets=secrets)


async def _start(
    words: Sequence[str],
    file: AnyPath | None,
    command: Command,
    name: str | None,
    detach: bool | None,
    options: Mapping[str, object],
) -> Any:
    detach = name is not None if detach is None else detach
    named = [] if file is None else [word(file)]
    started = await submit([*words, *named], command, {**options, "name": name}, detach)
    (owner.detached if detach else owner.tied).add(started["job"])
    return started


@Blocking
async def run(
    file: AnyPath | None = None,
    *,
    command: Command = None,
    name: str | None = None,
    detach: bool | None = None,
    **options: Unpack[RunOptions],
) -> Job:
    """Runs a job file, a WASI program or an `image`, and returns once it has started or is queued.

    A job with a `name` outlives this process, and any other ends with it, unless `detach` says
    otherwise. The other keywords are the flags of `gpumart run`.
    """
    started = await _start(["run", "--detach"], file, command, name, detach, options)
    return Job(started["job"], started.get("name", name))


@Blocking
async def rent(
    file: AnyPath | None = None,
    *,
    command: Command = None,
    name: str | None = None,
    detach: bool | None = None,
    **options: Unpack[BoxOptions],
) -> Box:
    """Rents a container that stays up. The keywords are as for `run`, and `gpumart rent`."""
    started = await _start(["rent"], file, command, name, detach, options)
    return Box(started["job"], started.get("name", name))


@Blocking
async def serve(
    file: AnyPath | None = None,
    *,
    command: Command = None,
    name: str | None = None,
    detach: bool | None = None,
    **options: Unpack[ServeOptions],
) -> Service:
    """Serves a `model`, a job file or an `image`, and returns once its address is open.

    The keywords are as for `run`, and `gpumart serve`.
    """
    started = await _start(["serve"], file, command, name, detach, options)
    return Service(await look_up(started["job"]))


def _handle(found: Any) -> Job:
    if "service" in found:
        return Service(found)
    return (Box if found.get("box") else Job)(found["job"], found["name"])


@Blocking
async def job(name: str) -> Job:
    """Finds the newest job with this name or id. It is a `Box` or a `Service` if it is one."""
    return _handle(await look_up(name))


@Blocking
async def jobs(*, all: bool = False) -> list[Job]:
    """Lists the open jobs and those of the last day, or `all`."""
    return [_handle(it) for it in await _command.call("jobs", *flags({"all": all}))]
