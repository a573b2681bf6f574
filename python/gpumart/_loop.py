"""Runs all of gpumart's work on one event loop, in a thread of its own.

So each operation is written once, as a coroutine, and serves blocking and async callers alike.
Blocking also works where a loop is running already, as in a notebook.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")

SIGNAL_CHECK_S = 0.2

_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="gpumart", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)


class Background(Generic[T]):
    """A coroutine on gpumart's loop. A caller that is interrupted waits for it to clean up."""

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self.ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.ended.set_running_or_notify_cancel()
        with _starting:
            self._loop = _loop()
        self._loop.call_soon_threadsafe(self._start, work)

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(self._end)

    def _end(self, task: "asyncio.Task[T]") -> None:
        # asyncio would log the error of a task whose caller has left.
        if not task.cancelled():
            task.exception()
        self.ended.set_result(None)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def _wait(self) -> None:
        # Python acts on a signal that comes just before a lock's wait only once that wait ends.
        while not self.ended.done():
            with contextlib.suppress(concurrent.futures.TimeoutError):
                self.ended.result(SIGNAL_CHECK_S)

    def result(self) -> T:
        try:
            self._wait()
        except BaseException:
            self.cancel()
            self._wait()
            raise
        return self._task.result()

    async def result_aio(self) -> T:
        try:
            await asyncio.wrap_future(self.ended)
        except asyncio.CancelledError:
            self.cancel()
            await asyncio.wrap_future(self.ended)
            raise
        return self._task.result()


class Blocking(Generic[P, T]):
    """An operation. Call it to block, or await its `aio`."""

    def __init__(self, work: Callable[P, Coroutine[Any, Any, T]]) -> None:
        functools.update_wrapper(self, work)
        self._work = work

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return Background(self._work(*args, **kwargs)).result()

    async def aio(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """The same operation, for async code."""
        return await Background(self._work(*args, **kwargs)).result_aio()


class BlockingMethod(Generic[Owner, P, T]):
    """Makes an async method a `Blocking` one."""

    def __init__(
        self, work: Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]]
    ) -> None:
        self._work, self.__doc__ = work, work.__doc__

    @overload
    def __get__(self, owner: None, _: type) -> "BlockingMethod[Owner, P, T]": ...
    @overload
    def __get__(self, owner: Owner, _: type) -> Blocking[P, T]: ...
    def __get__(self, owner: Owner | None, _: type) -> object:
        return self if owner is None else Blocking(self._work.__get__(owner))


class Streaming(Generic[P, T]):
    """An operation with many results. Iterate over its call, or `async for` over its `aio`."""

    def __init__(self, work: Callable[P, AsyncGenerator[list[T], None]]) -> None:
        functools.update_wrapper(self, work)
        self._work = work

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        batches = self._work(*args, **kwargs)
        try:
            while (batch := Background(_next(batches)).result()) is not None:
                yield from batch
        finally:
            Background(_close(batches))

    async def aio(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        """The same operation, for async code."""
        batches = self._work(*args, **kwargs)
        try:
            while (batch := await Background(_next(batches)).result_aio()) is not None:
                for item in batch:
                    yield item
        finally:
            Background(_close(batches))


async def _next(items: AsyncGenerator[T, None]) -> T | None:
    return await anext(items, None)


async def _close(items: AsyncGenerator[T, None]) -> None:
    await items.aclose()
