"""A function's result, as data. Reading one builds only the types named here, and runs no code.

It is the length of a JSON tree, that tree, and then the bytes that its nodes count, in order. In
the tree, a list is a tag and its parts, and anything else stands for itself.
"""

import ctypes
import importlib
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from ._errors import BadResult

LENGTH_BYTES = 8
MAX_DEPTH = 100
MAX_TREE_BYTES = 256 << 20
# A longer integer goes as bytes. Python may refuse to convert over 640 digits to or from text.
MAX_DECIMAL_BITS = 2048
COLLECTIONS: dict[str, Callable[[Any], object]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
# Booleans, numbers, texts and times. An array of objects would be one of pointers.
ARRAY_TYPE = re.compile(
    r"[<>|][biufcSUMm]\d{1,9}(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?", re.ASCII
)
TENSOR_TYPE = re.compile(
    r"bool|u?int(8|16|32|64)|b?float(16|32|64)|float8_\w+|complex(64|128)"
)


def encode(value: object) -> list[bytes]:
    """Returns the pieces to send, one after the other."""
    pieces: list[bytes] = []
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")

    def counted(content: bytes) -> int:
        pieces.append(content)
        return len(content)

    def node(it: Any, path: str, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise BadResult(
                f"the result is nested over {MAX_DEPTH} deep, or contains itself"
            )
        kind = f"a {type(it).__module__}.{type(it).__qualname__}".replace(
            "builtins.", ""
        )
        if numpy and isinstance(it, numpy.ndarray | numpy.generic):
            if (
                ARRAY_TYPE.fullmatch(it.dtype.str)
                and not hasattr(it, "mask")
                and it.itemsize
            ):
                tag = "array" if isinstance(it, numpy.ndarray) else "scalar"
                return [tag, it.dtype.str, it.shape, counted(it.tobytes())]
            kind += f" of {it.dtype}"
        if torch and isinstance(it, torch.Tensor):
            name = str(it.dtype).removeprefix("torch.")
            if TENSOR_TYPE.fullmatch(name) and it.layout == torch.strided:
                return ["tensor", name, list(it.shape), counted(_tensor_bytes(it))]
            kind += f" of {name}, laid out as {it.layout}"
        if isinstance(it, int) and it.bit_length() > MAX_DECIMAL_BITS:
            length = it.bit_length() // 8 + 1
            return ["int", counted(it.to_bytes(length, "big", signed=True))]
        if it is None or isinstance(it, bool | int | float | str):
            return it
        if isinstance(it, complex):
            return ["complex", it.real, it.imag]
        if isinstance(it, bytes | bytearray | memoryview):
            return ["bytes", counted(bytes(it))]
        if isinstance(it, dict):
            parts = (
                (part, f"{path}[{_shown(key)}]")
                for key in it
                for part in (key, it[key])
            )
            return ["dict", *(node(part, place, depth + 1) for part, place in parts)]
        for base in (list, tuple, set, frozenset):
            if isinstance(it, base):
                items = (
                    node(part, f"{path}[{at}]", depth + 1) for at, part in enumerate(it)
                )
                return [base.__name__, *items]
        raise BadResult(
            f"{path} is {kind}, and only data comes back from a host: JSON's types, tuples, "
            "sets, bytes, NumPy's arrays and PyTorch's tensors"
        )

    tree = json.dumps(node(value, "result", 0)).encode()
    return [len(tree).to_bytes(LENGTH_BYTES, "big"), tree, *pieces]


def _shown(key: object) -> str:
    try:
        return repr(key)
    except ValueError:
        return "..."


def _tensor_bytes(tensor: Any) -> bytes:
    # PyTorch's own way is through NumPy, which may be missing and has no bfloat16.
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    count = plain.numel() * plain.element_size()
    return (
        bytes((ctypes.c_char * count).from_address(plain.data_ptr())) if count else b""
    )


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise BadResult(
            f"the result needs `{name}`, which is not installed here"
        ) from None


class _Reader:
    def __init__(self, content: memoryview) -> None:
        self.rest = content

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self.rest):
            raise ValueError("it is shorter than it says")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def read(self, node: object, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deep")
        match node:
            case None | bool() | int() | float() | str():
                return node
            case [str(tag), *parts] if tag in COLLECTIONS:
                return COLLECTIONS[tag](self.read(it, depth + 1) for it in parts)
            case ["dict", *parts]:
                all_ = [self.read(it, depth + 1) for it in parts]
                return dict(zip(all_[::2], all_[1::2], strict=True))
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["int", int(count)]:
                return int.from_bytes(self.take(count), "big", signed=True)
            case ["bytes", int(count)]:
                return bytes(self.take(count))
            case ["array" | "scalar" as tag, str(kind), list(shape), int(count)]:
                if not ARRAY_TYPE.fullmatch(kind):
                    raise ValueError("an array has a type that is not data")
                array = _library("numpy").frombuffer(bytearray(self.take(count)), kind)
                if array.dtype.kind == "U":
                    points = array.view(f"{array.dtype.str[0]}u4")
                    if points.max(initial=0) > sys.maxunicode:
                        raise ValueError("an array has text that is not Unicode")
                return array.reshape(shape) if tag == "array" else array.reshape(())[()]
            case ["tensor", str(kind), list(shape), int(count)]:
                if not TENSOR_TYPE.fullmatch(kind):
                    raise ValueError("a tensor has a type that is not data")
                torch, content = _library("torch"), bytearray(self.take(count))
                dtype = getattr(torch, kind)
                flat = (
                    torch.frombuffer(content, dtype=dtype)
                    if count
                    else torch.empty(0, dtype=dtype)
                )
                return flat.reshape(shape)
        raise ValueError("it has a part that is not data")


def decode(content: bytes) -> object:
    reader = _Reader(memoryview(content))
    try:
        length = int.from_bytes(reader.take(LENGTH_BYTES), "big")
        if length > MAX_TREE_BYTES:
            raise ValueError("it has over 256 MiB that is not bytes, arrays or tensors")
        value = reader.read(json.loads(bytes(reader.take(length))), 0)
        if reader.rest:
            raise ValueError("it is longer than it says")
    except (
        ArithmeticError,
        AttributeError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as why:
        raise BadResult(f"the host's result is refused: {str(why)[:200]}") from None
    return value
