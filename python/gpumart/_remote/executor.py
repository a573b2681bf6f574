"""Runs a worker's calls, one at a time. Usage: python -m gpumart._remote.executor SOCKET"""

import asyncio
import inspect
import os
import socket
import sys
import traceback

import cloudpickle

from .. import _data
from .._errors import BadResult
from . import frames, loading


def _raised(error: BaseException) -> bytes:
    own = error.__traceback__.tb_next if error.__traceback__ else None
    trace = "".join(traceback.format_exception(type(error), error, own))
    message = "".join(traceback.format_exception_only(error)).strip()
    types = [it.__qualname__ for it in type(error).__mro__]
    return frames.error(
        message, types=types, traceback=trace[-frames.MAX_ERROR_CHARACTERS :]
    )


def answer(call: bytes) -> list[bytes]:
    form, length = frames.HEAD.unpack_from(call)
    packed = memoryview(call)[frames.HEAD.size :]
    try:
        function, args, kwargs = loading.load_call(
            bytes(packed[:length]), packed[length:]
        )
    except Exception as why:
        cause = "".join(traceback.format_exception_only(why)).strip()
        advice = (
            "name the packages that they need in `pip`, at the versions that you have"
        )
        return [
            frames.error(
                f"the host cannot load the function or its arguments: {cause}; {advice}",
                fault="arguments",
            )
        ]
    try:
        result = function(*args, **kwargs)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except BaseException as error:
        return [_raised(error)]
    try:
        pieces = (
            [cloudpickle.dumps(result)]
            if form == frames.PICKLE
            else _data.encode(result)
        )
        length = sum(map(len, pieces))
        if length > frames.MAX_RESULT_BYTES:
            raise BadResult(
                f"the result has {length >> 20} MiB, and is limited to 2 GiB"
            )
    except Exception as why:
        return [frames.error(str(why), fault="result")]
    return [frames.HEAD.pack(form, length), *pieces]


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv.pop()))
    os.set_inheritable(channel.fileno(), False)
    loading.install()
    calls, answers = channel.makefile("rb"), channel.makefile("wb")
    while head := calls.read(frames.HEAD.size):
        answers.writelines(answer(calls.read(frames.HEAD.unpack(head)[1])))
        answers.flush()


if __name__ == "__main__":
    main()
