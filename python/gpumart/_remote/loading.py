"""Loads a function and its arguments on a host. Their pickles call the public functions here.

Each is two pickles in a row: the source files that its code imports, and then the value.
"""

import functools
import io
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from typing import Any, NamedTuple

from .._errors import ArgumentError


class Source(NamedTuple):
    text: bytes
    is_package: bool


class _PartialModule(types.ModuleType):
    """A user's module, with only the attributes that the sent code names."""

    __withheld__: Collection[str] = ()

    def __getattr__(self, name: str) -> object:
        if name in self.__withheld__:
            # After an AttributeError, `getattr` would give its default in place of the real value.
            raise ArgumentError(
                f"`{self.__name__}.{name}` was not sent to the host, since no code that was sent "
                f"names it: write `{self.__name__}.{name}`, or import the module inside the function"
            )
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class _Loaded:
    """The last function. It stays loaded, and with it whatever it has cached, such as a model."""

    def __init__(self) -> None:
        self.packed = b""
        self.function: Any = None
        self.sources: dict[str, Source] = {}
        self.modules: dict[str, _PartialModule] = {}
        self.definitions: dict[tuple[str, str], object] = {}
        self.caches: dict[tuple[str, str], object] = {}
        self.caches_in_call: set[tuple[str, str]] = set()


_loaded = _Loaded()
_imported: set[str] = set()


class _SourceImporter(MetaPathFinder, Loader):
    """Imports the files that were sent, as if they were in the working folder."""

    def __init__(self) -> None:
        self.folder = os.getcwd()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in _loaded.sources:
            return None
        path = os.path.join(self.folder, *name.split("."))
        spec = ModuleSpec(name, self, origin=f"{path}.py")
        if _loaded.sources[name].is_package:
            spec.origin = os.path.join(path, "__init__.py")
            spec.submodule_search_locations = [path]
        spec.has_location = True
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        _imported.add(module.__name__)
        text, file = _loaded.sources[module.__name__].text, module.__file__ or ""
        lines = io.StringIO(decode_source(text)).readlines()
        linecache.cache[file] = (0, None, lines, file)
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))  # noqa: S102


class _DefinitionImporter(MetaPathFinder, Loader):
    """Lets `pickle` find the sent functions and classes by name, as `multiprocessing` needs."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_known = any(f"{it}.".startswith(f"{name}.") for it, _ in _loaded.definitions)
        return ModuleSpec(name, self, is_package=True) if is_known else None

    def exec_module(self, module: types.ModuleType) -> None:
        _imported.add(module.__name__)
        _show_definitions(module)


def _show_definitions(module: types.ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(definition, module.__name__)


def install() -> None:
    """Makes this process import what is sent to it, and gives `__main__` to the user's script."""
    sys.meta_path[:] = [_SourceImporter(), *sys.meta_path, _DefinitionImporter()]
    sys.modules["__main__"] = types.ModuleType("__main__")
    _show_definitions(sys.modules["__main__"])


def _forget_imports() -> None:
    while _imported:
        sys.modules.pop(_imported.pop(), None)


def _load(packed: bytes | memoryview) -> Any:
    file = io.BytesIO(packed)
    for name, source in pickle.load(file).items():
        if name in _imported and _loaded.sources.get(name) != source:
            _forget_imports()
        _loaded.sources[name] = source
    return pickle.load(file)[0]


def load_call(function: bytes, arguments: memoryview) -> tuple[Any, Any, Any]:
    """Returns the function, its positional arguments and its keywords."""
    global _loaded
    if function != _loaded.packed:
        _loaded = _Loaded()
        _forget_imports()
        _loaded.function, _loaded.packed = _load(function), function
    _loaded.caches_in_call.clear()
    args, kwargs = _load(arguments)
    # An earlier version of a loader would keep its model in memory for good.
    names = {name for name, _ in _loaded.caches_in_call}
    for key in _loaded.caches.keys() - _loaded.caches_in_call:
        if key[0] in names:
            del _loaded.caches[key]
    return _loaded.function, args, kwargs


def code(parts: Sequence[Any], file: str, source: Mapping[int, str]) -> types.CodeType:
    """Gives tracebacks their files and lines."""
    entry = linecache.cache.get(file, ())
    lines = list(entry[2]) if len(entry) == 4 else []
    lines += ["\n"] * (max(source, default=0) - len(lines))
    for number, line in source.items():
        lines[number - 1] = line
    linecache.cache[file] = (0, None, lines, file)
    return types.CodeType(*parts).replace(co_filename=file)


def cached(
    function: Callable[..., object], settings: Mapping[str, Any], key: tuple[str, str]
) -> object:
    """The `key` is its name and its digest. Arguments are loaded anew for each call."""
    _loaded.caches_in_call.add(key)
    return _loaded.caches.setdefault(key, functools.lru_cache(**settings)(function))


def module(name: str, is_shared: bool) -> types.ModuleType:
    made = _PartialModule(name)
    return _loaded.modules.setdefault(name, made) if is_shared else made


def fill_module(module: types.ModuleType, attributes: Mapping[str, object]) -> None:
    vars(module).update(attributes)


def define(definitions: Mapping[tuple[str, str], object]) -> None:
    _loaded.definitions.update(definitions)


def definition(module: str, name: str) -> object:
    try:
        return _loaded.definitions[module, name]
    except KeyError:
        raise AttributeError(f"`{module}.{name}` was not sent to the host") from None
