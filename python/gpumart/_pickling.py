"""Packs a function and its arguments for a host. Pickles only ever travel in that direction."""

import functools
import inspect
import io
import linecache
import os
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from ._errors import ArgumentError

# cloudpickle has one list of the modules that go by value, for the whole process.
_registering = threading.RLock()
_CACHED = type(functools.cache(print))


def _is_users(module: types.ModuleType) -> bool:
    """Whether a module is a file beside the user's script or notebook, which no image has."""
    file = vars(module).get("__file__") or ""
    script = getattr(sys.modules["__main__"], "__file__", None) or "notebook"
    folders = (os.getcwd(), os.path.dirname(os.path.abspath(script)))
    is_installed = "-packages/" in file or file.startswith(os.path.dirname(os.__file__))
    is_near = file.startswith(tuple(os.path.join(it, "") for it in folders))
    return file.endswith(".py") and is_near and not is_installed


def _cached(function: Callable[..., object], settings: Mapping[str, Any]) -> object:
    return functools.lru_cache(**settings)(function)


def _code(parts: Sequence[Any], file: str, source: Mapping[int, str]) -> types.CodeType:
    """Runs on the host, and gives its tracebacks their files and lines."""
    entry = linecache.cache.get(file, ())
    lines = list(entry[2]) if len(entry) == 4 else []
    lines += ["\n"] * (max(source, default=0) - len(lines))
    for number, line in source.items():
        lines[number - 1] = line
    linecache.cache[file] = (0, None, lines, file)
    return types.CodeType(*parts).replace(co_filename=file)


def _reduce_code(code: types.CodeType) -> tuple[object, ...]:
    # Only the lines that run are sent. A decorator's, and the rest of the file, may hold secrets.
    numbers = {it[2] or 0 for it in code.co_lines()} - {0, code.co_firstlineno}
    source = {it: linecache.getline(code.co_filename, it) for it in sorted(numbers)}
    file = code.co_filename.removeprefix(os.path.join(os.getcwd(), ""))
    parts = cloudpickle.Pickler.dispatch_table[types.CodeType](code)[1]
    return _code, (
        parts,
        os.path.basename(file) if os.path.isabs(file) else file,
        source,
    )


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, sends_modules: bool) -> None:
        super().__init__(file)
        self.sends_modules = sends_modules
        self.registered: list[types.ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            return _reduce_code(obj)
        if isinstance(obj, type | types.FunctionType | types.ModuleType | _CACHED):
            name = obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__
            module = sys.modules.get(name)
            is_sent = module is None or name == "__main__"
            if module and not is_sent and self.sends_modules and _is_users(module):
                is_sent = True
                if name not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    self.registered.append(module)
            # This is how a function keeps a model loaded, and it would go by its name alone.
            if is_sent and isinstance(obj, _CACHED):
                return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _dumps(value: object, sends_modules: bool) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, sends_modules)
    with _registering:
        try:
            pickler.dump(value)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _pack(
    whole: object,
    parts: Callable[[], Mapping[str, object]],
    what: str,
    sends_modules: bool,
) -> bytes:
    """If `whole` cannot be pickled, the error names the first of its `parts` that cannot."""
    try:
        return _dumps(whole, sends_modules)
    except Exception as why:
        for name, part in parts().items():
            try:
                _dumps(part, sends_modules)
            except Exception:
                what = f"{name}, a {type(part).__qualname__},"
                break
        raise ArgumentError(f"{what} cannot be sent to a host: {why}") from None


def pack_function(
    function: Callable[..., object], name: str, sends_modules: bool
) -> bytes:
    def used() -> dict[str, object]:
        if not inspect.isfunction(function):
            return {}
        found = inspect.getclosurevars(function)
        return {
            f"`{key}`, which {name} uses": it
            for key, it in {**found.globals, **found.nonlocals}.items()
        }

    return _pack(function, used, name, sends_modules)


def pack_arguments(
    signature: inspect.Signature,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    sends_modules: bool,
) -> bytes:
    given = signature.bind(*args, **kwargs).arguments

    def named() -> dict[str, object]:
        return {f"the argument `{name}`": it for name, it in given.items()}

    return _pack((args, kwargs), named, "the arguments", sends_modules)
