"""Python functions that run on rented GPUs."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import functools
import hashlib
import inspect
import itertools
import os
import re
import types
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from decimal import Decimal, InvalidOperation
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    TypeVar,
    cast,
    overload,
)

from ._errors import ArgumentError, BadResult, InvalidSpec, LeaseLost, RemoteError
from ._loop import SIGNAL_CHECK_S, Background, Blocking, BlockingMethod
from ._options import Container, Money, Time, word
from ._pool import CALLS_PER_LEASE, OWN_KEYWORDS, PYTHON, Pool, Settings, pool_for

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")

# The most that a service takes in one request.
MAX_CALL_BYTES = (64 << 20) - 16
# A map runs on past a slow input, until this many results wait for it.
MAX_AHEAD = 1000


class Function(Generic[P, R]):
    """A function with leases of its own. Calling it runs it on this machine."""

    def __init__(self, local: Callable[P, R], settings: Settings | None) -> None:
        functools.update_wrapper(self, local)
        self.local = local
        self._settings = settings
        self._signature = inspect.signature(local)
        self.remote: Blocking[P, R] = Blocking(self._remote)
        """Runs it on a host, and returns its result."""
        self.map: Map[R] = Map(self._calls, settings.parallel if settings else 1)
        """Runs it for each input, on several hosts, and yields the results in order."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.local(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Function[Concatenate[Any, Rest], R],
        instance: object,
        owner: type | None = None,
    ) -> Function[Rest, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        """A method is sent with its instance. All instances share its leases and its budget."""
        if instance is None or not inspect.isfunction(self.local):
            return self
        return Function(types.MethodType(self.local, instance), self._settings)

    def __reduce__(self) -> tuple[object, ...]:
        # Its settings may hold secrets, and a host has no wallet to use them with.
        return Function, (self.local, None)

    def _pool(self) -> tuple[Pool, Settings]:
        if self._settings is None:
            raise InvalidSpec("on a host, a function can only be called directly")
        return pool_for(self._settings), self._settings

    def _calls(
        self,
    ) -> Callable[[Sequence[object], Mapping[str, object]], Coroutine[Any, Any, R]]:
        """Packs the function as it is now, and returns what makes calls of that."""
        from ._pickling import pack_arguments, pack_function

        pool, settings = self._pool()
        sends_modules = "workdir" not in settings.options
        packed = pack_function(self.local, settings.name, sends_modules)
        function = packed.content

        def call(
            args: Sequence[object], kwargs: Mapping[str, object]
        ) -> Coroutine[Any, Any, R]:
            arguments = pack_arguments(self._signature, args, kwargs, packed).content
            if len(function) + len(arguments) > MAX_CALL_BYTES:
                raise ArgumentError(
                    f"the arguments have {len(arguments) >> 20} MiB, {settings.name} with what it "
                    f"uses has {len(function) >> 20}, and a call is limited to 64: give large "
                    "inputs as files, with `uploads` or `data`"
                )
            return cast(Coroutine[Any, Any, R], pool.call(function, arguments))

        return call

    def _remote(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return self._calls()(args, kwargs)

    @BlockingMethod
    async def cost(self) -> Decimal:
        """What its leases have cost so far, in USDC."""
        return await self._pool()[0].cost()

    @BlockingMethod
    async def close(self) -> None:
        """Ends its leases now. A later call rents again, out of what is left of its budget."""
        await self._pool()[0].close()


async def _fail(error: Exception) -> Any:
    raise error


class _Window(Generic[R]):
    """The calls of a map that have been made, and whose results have not been taken."""

    def __init__(
        self, calls: Iterator[Coroutine[Any, Any, R]], width: int, keeps_errors: bool
    ) -> None:
        self._calls, self._width, self._keeps_errors = calls, width, keeps_errors
        self.made: collections.deque[Background[R]] = collections.deque()

    def fill(self) -> list[concurrent.futures.Future[None]]:
        """Makes more calls, and returns those to wait for until the next result is there."""
        running = [it.ended for it in self.made if not it.ended.done()]
        room = min(self._width - len(running), MAX_AHEAD - len(self.made))
        for call in itertools.islice(self._calls, room):
            self.made.append(Background(call))
            running.append(self.made[-1].ended)
        return running if self.made and not self.made[0].ended.done() else []

    def take(self) -> R:
        try:
            return self.made.popleft().result()
        except (RemoteError, BadResult, ArgumentError, LeaseLost) as error:
            if self._keeps_errors:
                return cast(R, error)
            raise

    def cancel(self) -> None:
        for call in self.made:
            call.cancel()


class Map(Generic[R]):
    """A function's `map`. Iterate over its call, or `async for` over its `aio`.

    With `return_exceptions`, an input that fails yields its error in place of its result.
    """

    def __init__(
        self, calls: Callable[[], Callable[..., Coroutine[Any, Any, R]]], parallel: int
    ) -> None:
        self._calls = calls
        self._width = CALLS_PER_LEASE * parallel

    def _window(
        self, inputs: Sequence[Iterable[Any]], keeps_errors: bool
    ) -> _Window[R]:
        call = self._calls()

        def call_or_fail(args: Sequence[object]) -> Coroutine[Any, Any, R]:
            try:
                return call(args, {})
            except ArgumentError as error:
                return _fail(error)

        calls = map(call_or_fail, zip(*inputs, strict=False))
        return _Window(calls, self._width, keeps_errors)

    def __call__(
        self, *inputs: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[R]:
        window = self._window(inputs, return_exceptions)
        try:
            while (running := window.fill()) or window.made:
                if running:
                    concurrent.futures.wait(running, SIGNAL_CHECK_S, "FIRST_COMPLETED")
                else:
                    yield window.take()
        finally:
            window.cancel()

    async def aio(
        self, *inputs: Iterable[Any], return_exceptions: bool = False
    ) -> AsyncIterator[R]:
        """The same map, for async code."""
        window = self._window(inputs, return_exceptions)
        try:
            while (running := window.fill()) or window.made:
                if running:
                    await asyncio.wait(
                        map(asyncio.wrap_future, running), return_when="FIRST_COMPLETED"
                    )
                else:
                    yield window.take()
        finally:
            window.cancel()


def _behaviour(code: types.CodeType) -> tuple[object, ...]:
    """Leaves out the file and the line, which change when a notebook's cell runs again."""
    constants = [
        _behaviour(it) if isinstance(it, types.CodeType) else it
        for it in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _identity(local: Any) -> str:
    """What tells a function from others, and stays the same when it is defined again."""
    while isinstance(local, functools.partial):
        local = local.func
    named = local if hasattr(local, "__qualname__") else type(local)
    identity = f"{getattr(named, '__module__', '')}:{named.__qualname__}"
    if identity.endswith("<lambda>") and hasattr(local, "__code__"):
        identity += hashlib.sha256(
            ascii(_behaviour(local.__code__)).encode()
        ).hexdigest()
    return identity


def function(
    *,
    pip: Sequence[str] = (),
    budget: Money = 10,
    parallel: int = 4,
    idle: Time = 60,
    allow_pickle: bool = False,
    **options: Unpack[Container],
) -> Callable[[Callable[P, R]], Function[P, R]]:
    """Makes a function one that can run on rented GPUs, with `.remote()` and `.map()`.

    It has up to `parallel` leases, each of which ends after `idle` with no call, and they share one
    `budget`. The `image` needs this process's version of Python, and by default is Docker's own for
    it. The other keywords are as for `run`.

    Results are data. `allow_pickle` lets any object come back, and so lets a host run code here.
    """
    packages = (pip,) if isinstance(pip, str) else tuple(pip)
    try:
        usdc = Decimal(word(budget))
    except InvalidOperation:
        usdc = Decimal()
    if not (usdc.is_finite() and usdc > 0):
        raise InvalidSpec(
            f"`budget` is a number of USDC above zero, and not {budget!r}"
        )
    if not isinstance(parallel, int) or parallel < 1:
        raise InvalidSpec("`parallel` is a whole number, and at least 1")
    usual = {"image": f"python:{PYTHON}-slim", "internet": bool(packages)}
    given = {name: value for name, value in options.items() if value is not None}
    if refused := sorted(OWN_KEYWORDS.intersection(given)):
        raise InvalidSpec(
            f"a function takes no `{refused[0]}`, since gpumart sets that itself"
        )
    if isinstance(given.get("uploads"), str | os.PathLike):
        given["uploads"] = [given["uploads"]]
    all_options = {**usual, **given, "replicas": (0, parallel), "down_delay": idle}

    def decorate(local: Callable[P, R]) -> Function[P, R]:
        if inspect.isgeneratorfunction(local) or inspect.isasyncgenfunction(local):
            raise InvalidSpec(
                "a generator cannot run remotely: return a list, or use .map()"
            )
        name = (
            re.sub(r"\W", "", getattr(local, "__name__", ""), flags=re.ASCII)
            or "function"
        )
        settings = Settings(
            name, _identity(local), packages, usdc, parallel, allow_pickle, all_options
        )
        return Function(local, settings)

    return decorate
