"""Event loops, and flows that go on when their caller is cancelled. `trio_loop` makes trio look like asyncio.

A request to a store cannot be called back, so the code that sends one is never told of a cancellation. It runs under
`shield` and awaits nothing but `Promise`s. If the caller is cancelled, a background task takes the flow over where it
stands. Until then it costs no task.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from .._core.errors import StoreError
from .log import log

if TYPE_CHECKING:
    import asyncio

    Loop: TypeAlias = asyncio.AbstractEventLoop
    Timer: TypeAlias = asyncio.TimerHandle
else:
    Loop = Timer = Any


def running_loop() -> Loop | None:
    """This thread's. It imports no library that the program has not."""
    loop: Loop | None = _trio_loop().running() if "trio" in sys.modules else None
    return loop or (sys.modules["asyncio"]._get_running_loop() if "asyncio" in sys.modules else None)


@functools.cache
def _trio_loop() -> Any:
    from . import trio_loop

    return trio_loop


def current_loop() -> Loop:
    if (loop := running_loop()) is None:
        raise RuntimeError("tidegate's async methods need asyncio or trio, alone or under anyio")
    return loop


def current_caller() -> object:
    """The running task, or else the thread."""
    if (loop := running_loop()) is None:
        return threading.get_ident()
    return loop.current_task() if hasattr(loop, "current_task") else sys.modules["asyncio"].current_task()


def call_from_thread(loop: Loop, callback: Callable[..., object], *args: object) -> None:
    """Does nothing if the loop has been closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def spawn(flow: Coroutine[Any, Any, object]) -> None:
    """Runs the flow in a task that cannot be cancelled, and that the loop waits for before it shuts down."""

    async def logged() -> None:
        try:
            await flow
        except Exception:
            log().exception("a background task failed")

    if hasattr(loop := current_loop(), "spawn"):
        loop.spawn(logged)
    else:
        from . import asyncio_tasks

        asyncio_tasks.spawn(logged())


T = TypeVar("T")
Flow: TypeAlias = Coroutine[Any, Any, T]
Undo: TypeAlias = Callable[[T | None], Awaitable[object]]


class Promise(Generic[T]):
    """A result that is on its way. Resolve it in its loop's thread; only the first time counts."""

    __slots__ = ("_error", "_value", "future", "is_done", "loop")
    _value: T

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.is_done = False
        self.future: Any = None  # What `shield` is sleeping on.

    def resolve(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.is_done:
            self._value, self._error, self.is_done = value, error, True
            if self.future is not None and not self.future.done():
                self.future.set_result(None)

    def __await__(self) -> Generator[Promise[T], None, T]:
        if not self.is_done:
            yield self
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback leads back here.
        return self._value


async def shield(flow: Flow[T], undo: Undo[T] | None = None, wait_for_undo: bool = False) -> T:
    """The flow's result. After a cancellation, `undo` gets the result that nobody received, or None if it failed.

    The cancellation is raised at once or, with `wait_for_undo`, when that is done or another cancellation comes.
    """
    while True:
        try:
            promise: Promise[Any] = flow.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        promise.future = promise.loop.create_future()
        try:
            await promise.future
        except BaseException as interruption:
            if running_loop() is promise.loop:  # Otherwise the loop is gone, and this task is being collected.
                done: Promise[None] = Promise(promise.loop)
                spawn(_take_over(flow, promise, undo, done))
                if wait_for_undo and not isinstance(interruption, GeneratorExit):
                    await _sleep_on(done)
            raise


async def _take_over(flow: Flow[T], promise: Promise[Any], undo: Undo[T] | None, done: Promise[None]) -> None:
    result = None
    try:
        await _sleep_on(promise)
        with suppress(StoreError):  # The store has logged it, or the next call will raise it.
            result = await shield(flow)
    finally:
        try:
            if undo:
                await undo(result)
        finally:
            done.resolve()


async def _sleep_on(promise: Promise[Any]) -> None:
    if not promise.is_done:
        promise.future = promise.loop.create_future()
        await promise.future
