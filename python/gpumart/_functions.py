"""Python functions that run on rented GPUs."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import functools
import inspect
import itertools
import re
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
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast

from ._errors import ArgumentError, BadResult, InvalidSpec, RemoteError
from ._loop import Background, Blocking, BlockingMethod
from ._options import Container, Money, Time, word
from ._pool import PYTHON, Pool, Settings, pool_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")

# The most that a service takes in one request.
MAX_CALL_BYTES = (64 << 20) - 16
# A map runs on past a slow input, until this many results wait for it.
MAX_AHEAD = 1000


class Function(Generic[P, R]):
    """A function with leases of its own. Calling it runs it on this machine."""

    def __init__(
        self, local: Callable[P, R], settings: Settings | None, parallel: int = 1
    ) -> None:
        functools.update_wrapper(self, local)
        self.local = local
        self._settings = settings
        self._signature = inspect.signature(local)
        self.remote: Blocking[P, R] = Blocking(self._remote)
        """Runs it on a host, and returns its result."""
        self.map: Map[R] = Map(self._calls, parallel)
        """Runs it for each input, on several hosts, and yields the results in order."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.local(*args, **kwargs)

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
        function = pack_function(self.local, settings.name, sends_modules)

        def call(
            args: Sequence[object], kwargs: Mapping[str, object]
        ) -> Coroutine[Any, Any, R]:
            arguments = pack_arguments(self._signature, args, kwargs, sends_modules)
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
        except (RemoteError, BadResult, ArgumentError) as error:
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
        # Calls that wait are what has the engine rent more, and what keeps each lease busy.
        self._width = 2 * parallel

    def _window(
        self, inputs: Sequence[Iterable[Any]], keeps_errors: bool
    ) -> _Window[R]:
        call = self._calls()
        calls = (call(args, {}) for args in zip(*inputs, strict=False))
        return _Window(calls, self._width, keeps_errors)

    def __call__(
        self, *inputs: Iterable[Any], return_exceptions: bool = False
    ) -> Iterator[R]:
        window = self._window(inputs, return_exceptions)
        try:
            while (running := window.fill()) or window.made:
                if running:
                    concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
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
    if parallel < 1:
        raise InvalidSpec("`parallel` is at least 1")
    usual = {"image": f"python:{PYTHON}-slim", "internet": bool(packages)}
    given = {name: value for name, value in options.items() if value is not None}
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
        return Function(
            local, Settings(name, packages, usdc, allow_pickle, all_options), parallel
        )

    return decorate
