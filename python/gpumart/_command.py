"""Runs the `gpumart` executable, and turns its failures into typed errors."""

import asyncio
import codecs
import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import Any

from ._errors import BY_KIND, GpumartError

PIECE_BYTES = 64 * 1024


class NoOutput(GpumartError):
    """The executable has ended with neither a result nor a report of an error."""

    exit_code: int | None = None
    stderr: str = ""


@functools.cache
def executable() -> str:
    """The one that was installed with this package, whatever is on `PATH`."""
    from importlib.metadata import files

    for file in files("gpumart") or []:
        if file.name == "gpumart":
            return os.path.abspath(str(file.locate()))
    raise GpumartError("this package has no executable: install it from its wheel")


def say(text: str) -> None:
    print(f"gpumart: {text}", file=sys.stderr, flush=True)


async def text_of(stream: asyncio.StreamReader | None) -> AsyncIterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while stream and (piece := await stream.read(PIECE_BYTES)):
        yield decoder.decode(piece)


@contextlib.asynccontextmanager
async def _started(
    args: Sequence[str], secrets: Mapping[str, str], stderr: int
) -> AsyncIterator["asyncio.subprocess.Process"]:
    with tempfile.NamedTemporaryFile(prefix="gpumart-error-") as failure:
        # In a session of its own, it is not killed with a notebook's kernel while it settles.
        process = await asyncio.create_subprocess_exec(
            executable(),
            *args,
            env={**os.environ, **secrets, "GPUMART_ERROR_FILE": failure.name},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            yield process
            await process.wait()
        finally:
            if process.returncode is None:
                # As at Ctrl-C, it settles whatever it has begun to rent.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM)
                await process.communicate()
        if report := failure.read():
            error = json.loads(report)
            raise BY_KIND.get(error["kind"], GpumartError)(error["message"])


async def call(
    *args: str, secrets: Mapping[str, str] | None = None, stdin: bytes = b""
) -> Any:
    """Returns a command's JSON. What it says meanwhile goes to `sys.stderr`."""

    async def relay(stream: asyncio.StreamReader | None) -> str:
        last = ""
        async for text in text_of(stream):
            print(text, end="", file=sys.stderr, flush=True)
            last = (last + text)[-PIECE_BYTES:]
        return last

    async with _started(
        ["--json", *args], secrets or {}, asyncio.subprocess.PIPE
    ) as it:
        assert it.stdin and it.stdout
        it.stdin.write(stdin)
        it.stdin.close()
        printed, said = await asyncio.gather(it.stdout.read(), relay(it.stderr))
    if not printed:
        error = NoOutput(f"`gpumart {args[0]}` has ended with {it.returncode}")
        error.exit_code, error.stderr = it.returncode, said
        raise error
    return json.loads(printed)


async def lines(*args: str) -> AsyncGenerator[list[str], None]:
    """Yields a command's lines from both of its streams, as many as have come."""
    async with _started(args, {}, asyncio.subprocess.STDOUT) as process:
        rest = ""
        async for text in text_of(process.stdout):
            *whole, rest = (rest + text).split("\n")
            # A progress bar, or a hostile job, may never end its line.
            if len(rest) > PIECE_BYTES:
                whole, rest = [*whole, rest], ""
            yield whole
        if rest:
            yield [rest]
