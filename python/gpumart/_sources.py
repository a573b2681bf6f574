"""Finds the user's own modules, and the files that their code imports, without importing any."""

import dis
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ._remote.loading import Source


def _is_near(path: str) -> bool:
    """Whether a path is beside the user's script or notebook, and so is in no image."""
    script = getattr(sys.modules["__main__"], "__file__", None) or "notebook"
    own = (os.getcwd(), os.path.dirname(os.path.abspath(script)))
    installed = (os.path.dirname(os.__file__), os.path.dirname(__file__))

    def is_in(folders: tuple[str, ...]) -> bool:
        return path.startswith(tuple(os.path.join(it, "") for it in folders))

    return is_in(own) and not is_in(installed) and "-packages/" not in path


def _is_users(file: str | None, spec: ModuleSpec | None) -> bool:
    if file:
        return file.endswith(".py") and _is_near(file)
    # A package with no `__init__.py` has only its folders.
    folders = list(spec.submodule_search_locations or []) if spec else []
    return bool(folders) and all(map(_is_near, folders))


def is_users(module: types.ModuleType) -> bool:
    return _is_users(vars(module).get("__file__"), vars(module).get("__spec__"))


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType, package: str) -> frozenset[str]:
    """The full names that its import statements give. Not each of them is a module's."""
    found: set[str] = set()
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and level.argval <= package.count(".") + bool(
            package
        ):
            name = importlib.util.resolve_name(
                "." * level.argval + step.argval, package
            )
            found.update([name, *(f"{name}.{it}" for it in members.argval or [])])
    nested = (it for it in code.co_consts if isinstance(it, types.CodeType))
    return frozenset(found.union(*(_imports(it, package) for it in nested)))


def _specs(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """Yields the user's modules that importing a name would load, from the outermost."""
    name, *parts = name.split(".")
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    else:
        spec = importlib.util.find_spec(name)
    while spec and name != "__main__" and _is_users(spec.origin, spec):
        yield name, spec
        if not parts or not spec.submodule_search_locations:
            return
        part = parts.pop(0)
        name += f".{part}"
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))


@functools.lru_cache(maxsize=1024)
def _compiled(text: bytes, file: str) -> types.CodeType:
    return compile(text, file, "exec", dont_inherit=True)


def add_imported(code: types.CodeType, package: str, to: dict[str, Source]) -> None:
    """Adds the user's files that the code imports, and those that they import."""
    waiting = set(_imports(code, package))
    while waiting:
        specs = list(_specs(waiting.pop()))
        # A folder of data must not hide the image's package of the same name.
        while specs and not specs[-1][1].origin:
            specs.pop()
        for name, spec in specs:
            if name not in to:
                text = Path(spec.origin).read_bytes() if spec.origin else b""
                is_package = spec.submodule_search_locations is not None
                to[name] = Source(text, is_package)
                parent = name if is_package else name.rpartition(".")[0]
                waiting |= _imports(_compiled(text, spec.origin or name), parent)
