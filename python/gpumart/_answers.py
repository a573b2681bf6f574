"""Reads a host's answer to a call. A host is a stranger, so nothing in it is believed."""

import asyncio
import codecs
import json
import pickle
import sys
from collections.abc import Collection

from . import _data
from ._errors import ArgumentError, BadResult, GpumartError, ImageError, remote_error
from ._remote import frames

MAX_TEXT_BYTES = 1 << 20
# As in a job's log, a shorter secret is not masked.
LEAST_MASKED = 6
FAULTS: dict[str, type[GpumartError]] = {
    "image": ImageError,
    "arguments": ArgumentError,
    "result": BadResult,
}
# No SystemExit, KeyboardInterrupt or StopIteration, which would steer the caller's program.
CATCHABLE = frozenset(
    [
        "ArithmeticError",
        "AssertionError",
        "AttributeError",
        "EOFError",
        "FileExistsError",
        "FileNotFoundError",
        "ImportError",
        "IndexError",
        "KeyError",
        "LookupError",
        "MemoryError",
        "ModuleNotFoundError",
        "NameError",
        "NotImplementedError",
        "OSError",
        "OverflowError",
        "PermissionError",
        "RecursionError",
        "RuntimeError",
        "TimeoutError",
        "TypeError",
        "ValueError",
        "ZeroDivisionError",
    ]
)


def _masked(text: str, secrets: Collection[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***") if len(secret) >= LEAST_MASKED else text
    return text


def _error(content: bytes, secrets: Collection[str]) -> GpumartError:
    try:
        report = json.loads(content)
    except (ValueError, RecursionError):
        report = None
    match report:
        case {"fault": str(fault), "message": str(message)} if fault in FAULTS:
            return FAULTS[fault](_masked(message, secrets))
        case {
            "types": [str(name), *bases],
            "message": str(message),
            "traceback": str(trace),
        }:
            base = next(
                (it for it in map(str, [name, *bases]) if it in CATCHABLE), None
            )
            told = f"{message}\n\nOn the host:\n{trace}".rstrip() if trace else message
            error = remote_error(base, _masked(told, secrets))
            error.type_name, error.remote_traceback = name, _masked(trace, secrets)
            return error
    return BadResult("the host's report of an error is malformed")


async def read(
    answer: asyncio.StreamReader, secrets: Collection[str], allow_pickle: bool
) -> object:
    """Prints the call's output as it comes, and then returns its result or raises its error."""
    decoders = {
        it: codecs.getincrementaldecoder("utf-8")("replace") for it in frames.OUTPUTS
    }
    while True:
        kind, length = frames.HEAD.unpack(await answer.readexactly(frames.HEAD.size))
        is_result = kind in (frames.DATA, frames.PICKLE)
        if kind == frames.PICKLE and not allow_pickle:
            raise BadResult(
                "the host's result is refused: it is a pickle, which could run code here"
            )
        if not is_result and kind not in (*frames.OUTPUTS, frames.ERROR):
            raise BadResult(
                "the host's result is refused: it is not what gpumart's worker sends"
            )
        if length > (frames.MAX_RESULT_BYTES if is_result else MAX_TEXT_BYTES):
            raise BadResult(
                f"the host's result is refused: a part of {length} bytes is too long"
            )
        content = await answer.readexactly(length)
        if kind == frames.ERROR:
            raise _error(content, secrets)
        if is_result:
            # Leaving before the answer's end would cost the engine its connection to the host.
            await answer.read(1)
            return (
                _data.decode(content) if kind == frames.DATA else pickle.loads(content)
            )
        to = sys.stdout if kind == frames.STDOUT else sys.stderr
        print(
            _masked(decoders[kind].decode(content), secrets),
            end="",
            file=to,
            flush=True,
        )
