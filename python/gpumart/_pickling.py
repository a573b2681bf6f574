"""Packs a function and its arguments for a host. Pickles only ever travel in that direction."""

import functools
import hashlib
import inspect
import io
import linecache
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from . import _sources
from ._errors import ArgumentError
from ._remote import loading

# cloudpickle has one list of the modules that go by value, for the whole process.
_registering = threading.RLock()
_CACHED = type(functools.cache(print))
# Stands last in a pickle, for the definitions that were met before it.
_DEFINITIONS = object()


@dataclass
class Packed:
    """A value's bytes, and what they hold."""

    sends_modules: bool
    content: bytes = b""
    names: set[str] = field(default_factory=set)
    """The globals and attributes that its code names."""
    modules: dict[types.ModuleType, set[str]] = field(default_factory=dict)
    """The user's modules, each with the attributes that are sent."""
    definitions: dict[tuple[str, str], object] = field(default_factory=dict)
    """The functions and classes of the user's top levels, by module and name."""
    sources: dict[str, loading.Source] = field(default_factory=dict)


def _reduce_code(code: types.CodeType) -> tuple[object, ...]:
    # Only the lines that run are sent. A decorator's, and the rest of the file, may hold secrets.
    numbers = {it[2] or 0 for it in code.co_lines()} - {0, code.co_firstlineno}
    source = {it: linecache.getline(code.co_filename, it) for it in sorted(numbers)}
    file = code.co_filename.removeprefix(os.path.join(os.getcwd(), ""))
    parts = cloudpickle.Pickler.dispatch_table[types.CodeType](code)[1]
    shown = os.path.basename(file) if os.path.isabs(file) else file
    return loading.code, (parts, shown, source)


def _is_imported(module: types.ModuleType) -> bool:
    return sys.modules.get(module.__name__) is module


def _is_top_level(obj: Any, module: types.ModuleType) -> bool:
    found = vars(module).get(getattr(obj, "__qualname__", ""))
    is_decorated = type(found).__module__ == f"{__package__}._functions"
    return obj is (vars(found).get("local") if is_decorated else found)


class _Pickler(cloudpickle.Pickler):
    """Pickles a value for a host that has loaded `known`, and notes in `made` what it meets."""

    def __init__(
        self, file: io.BytesIO, known: Packed, made: Packed, digests: bool
    ) -> None:
        super().__init__(file)
        self.known, self.made, self.digests = known, made, digests
        self.registered: list[types.ModuleType] = []

    def wanted(self, module: types.ModuleType) -> set[str]:
        """A module's other attributes may be secrets, and stay here."""
        named = vars(module).keys() & {*self.made.names, "__getattr__"}
        sent = self.known.modules.get(module, ()) if _is_imported(module) else ()
        return named.difference(sent, ["__builtins__"])

    def reducer_override(self, obj: Any) -> Any:
        if obj is os.environ or obj is os.environb:
            return getattr, (os, "environ" if obj is os.environ else "environb")
        if obj is _DEFINITIONS:
            return loading.define, (dict(self.made.definitions),)
        if isinstance(obj, types.CodeType):
            self.made.names.update(obj.co_names)
            return _reduce_code(obj)
        if isinstance(obj, types.ModuleType):
            return self._reduce_module(obj)
        if isinstance(obj, type | types.FunctionType | _CACHED):
            return self._reduce_definition(obj)
        return super().reducer_override(obj)

    def _is_sent(self, module: types.ModuleType) -> bool:
        return self.made.sends_modules and _sources.is_users(module)

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if module.__name__ in sys.modules and not self._is_sent(module):
            return NotImplemented
        wanted = self.made.modules[module] = self.wanted(module)
        own = vars(module)
        state = {name: own[name] for name in sorted(wanted)}
        state["__withheld__"] = [it for it in own if not it.startswith("__")]
        created = (module.__name__, _is_imported(module))
        return loading.module, created, state, None, None, loading.fill_module

    def _reduce_definition(self, obj: Any) -> Any:
        name = obj.__module__
        module = sys.modules.get(name)
        if module and name != "__main__":
            if not self._is_sent(module):
                return super().reducer_override(obj)
            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        key = (name, getattr(obj, "__qualname__", ""))
        if self.known.definitions.get(key) is obj:
            return loading.definition, key
        if module and _is_top_level(obj, module):
            self.made.definitions[key] = obj
        if isinstance(obj, types.FunctionType) and self.made.sends_modules:
            package = obj.__globals__.get("__package__") or ""
            _sources.add_imported(obj.__code__, package, self.made.sources)
        # This is how a function keeps a model loaded, and it would go by its name alone.
        if isinstance(obj, _CACHED):
            version = (
                ".".join(map(str, key)),
                self._digest(obj) if self.digests else "",
            )
            return loading.cached, (obj.__wrapped__, obj.cache_parameters(), version)
        return super().reducer_override(obj)

    def _digest(self, cached: object) -> str:
        """Covers its globals and its closure too, since the same code may load another model."""
        alone = Packed(self.made.sends_modules)
        _fill(alone, cached, Packed(alone.sends_modules), digests=False)
        return hashlib.sha256(alone.content).hexdigest()


def _fill(made: Packed, value: object, known: Packed, digests: bool = True) -> None:
    """Pickles until the code names nothing more. A module's attribute may bring more code."""
    made.names |= known.names
    # An argument's code may name more of a module that came with the function.
    earlier = list(filter(_is_imported, known.modules))
    while True:
        file = io.BytesIO()
        pickler = _Pickler(file, known, made, digests)
        with _registering:
            try:
                pickler.dump((value, earlier, _DEFINITIONS))
            finally:
                for module in pickler.registered:
                    cloudpickle.unregister_pickle_by_value(module)
        if all(pickler.wanted(it) <= sent for it, sent in made.modules.items()):
            break
    sources = sorted(it for it in made.sources.items() if it[0] not in known.sources)
    made.content = pickle.dumps(dict(sources)) + file.getvalue()


def _pack(
    whole: object, parts: Callable[[], Mapping[str, object]], what: str, known: Packed
) -> Packed:
    """If `whole` cannot be pickled, the error names the first of its `parts` that cannot."""
    made = Packed(known.sends_modules)
    try:
        _fill(made, whole, known)
    except Exception as why:
        attributes = {
            f"`{module.__name__}.{name}`": vars(module)[name]
            for module, names in made.modules.items()
            for name in sorted(names)
        }
        for name, part in {**parts(), **attributes}.items():
            try:
                _fill(Packed(known.sends_modules), part, Packed(known.sends_modules))
            except Exception:
                what = f"{name}, a {type(part).__qualname__},"
                break
        raise ArgumentError(f"{what} cannot be sent to a host: {why}") from None
    return made


def pack_function(
    function: Callable[..., object], name: str, sends_modules: bool
) -> Packed:
    def used() -> dict[str, object]:
        if not inspect.isfunction(function):
            return {}
        found = inspect.getclosurevars(function)
        return {
            f"`{key}`, which {name} uses": it
            for key, it in {**found.globals, **found.nonlocals}.items()
        }

    return _pack(function, used, name, Packed(sends_modules))


def pack_arguments(
    signature: inspect.Signature,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    function: Packed,
) -> Packed:
    """What the `function` has brought is referred to, and is not sent again."""
    given = signature.bind(*args, **kwargs).arguments

    def named() -> dict[str, object]:
        return {f"the argument `{name}`": it for name, it in given.items()}

    return _pack((args, kwargs), named, "the arguments", function)
