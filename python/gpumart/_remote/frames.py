"""The frames of a call and of its answer: a kind, a length, and that many bytes.

A call is one frame with the function, whose kind is the form that its result is to have, and then
the arguments. An answer is any number of outputs, and then a result or an error.
"""

import json
import struct

HEAD = struct.Struct(">BQ")
STDOUT, STDERR, DATA, PICKLE, ERROR = range(1, 6)
OUTPUTS = (STDOUT, STDERR)
MAX_RESULT_BYTES = 2 << 30
MAX_ERROR_CHARACTERS = 30_000


def frame(kind: int, content: bytes) -> bytes:
    return HEAD.pack(kind, len(content)) + content


def error(message: str, **more: object) -> bytes:
    report = {"message": message[:MAX_ERROR_CHARACTERS], **more}
    return frame(ERROR, json.dumps(report).encode())
