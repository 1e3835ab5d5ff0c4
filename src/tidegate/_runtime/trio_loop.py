"""Trio behind the part of an asyncio loop that tidegate uses. Only a program that has imported trio imports it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import trio

_loop: trio.lowlevel.RunVar[TrioLoop] = trio.lowlevel.RunVar("tidegate")


def running() -> TrioLoop | None:
    try:
        if not trio.lowlevel.current_task().parent_nursery:
            return None  # The run is closing its async generators, and can no longer start a task.
        return _loop.get()
    except RuntimeError:  # Trio is not running in this thread.
        return None
    except LookupError:
        _loop.set(loop := TrioLoop())
        return loop


class _Future:
    """Trio runs the tasks that are ready in any order. These wake each other in turn, as a wait queue needs."""

    def __init__(self, resolved: OrderedDict[_Future, None]) -> None:
        self._resolved = resolved
        self._event = trio.Event()
        self._is_done = False

    def done(self) -> bool:
        return self._is_done

    def set_result(self, _: None) -> None:
        self._is_done = True
        self._resolved[self] = None
        self._wake_first()

    def __await__(self) -> Generator[Any, Any, None]:
        try:
            yield from self._event.wait().__await__()
        finally:
            self._is_done = True
            self._resolved.pop(self, None)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._resolved:
            next(iter(self._resolved))._event.set()


class TrioLoop:
    """One run of trio. Timers and socket watchers are system tasks, which the run waits for at its end."""

    current_task = staticmethod(trio.lowlevel.current_task)

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._resolved: OrderedDict[_Future, None] = OrderedDict()
        self._readers: dict[int, trio.CancelScope] = {}
        self._writers: dict[int, trio.CancelScope] = {}

    def spawn(self, function: Callable[[], Awaitable[object]]) -> trio.CancelScope:
        """Only the scope that it returns can cancel the task."""
        scope = trio.CancelScope(shield=True)

        async def run() -> None:
            with scope:
                if not scope.cancel_called:
                    await function()

        trio.lowlevel.spawn_system_task(run, name="tidegate")
        return scope

    def create_future(self) -> _Future:
        return _Future(self._resolved)

    def call_soon(self, callback: Callable[..., object], /, *args: Any) -> None:
        self._token.run_sync_soon(callback, *args)

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Callable[..., object], /, *args: Any) -> trio.CancelScope:
        async def wait() -> None:
            await trio.sleep(delay)
            if not scope.cancel_called:
                callback(*args)

        scope = self.spawn(wait)
        return scope

    def add_reader(self, descriptor: int, callback: Callable[..., object], /, *args: Any) -> None:
        self._readers[descriptor] = self._watch(trio.lowlevel.wait_readable, descriptor, callback, args)

    def add_writer(self, descriptor: int, callback: Callable[..., object], /, *args: Any) -> None:
        self._writers[descriptor] = self._watch(trio.lowlevel.wait_writable, descriptor, callback, args)

    def remove_reader(self, descriptor: int, /) -> None:
        self._readers.pop(descriptor).cancel()

    def remove_writer(self, descriptor: int, /) -> None:
        self._writers.pop(descriptor).cancel()

    def _watch(
        self, wait: Callable[[int], Awaitable[None]], descriptor: int, callback: Callable[..., object], args: Any
    ) -> trio.CancelScope:
        async def watch() -> None:
            while not scope.cancel_called:
                await wait(descriptor)
                if not scope.cancel_called:
                    callback(*args)

        scope = self.spawn(watch)
        return scope

    # No task outlives its run.
    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False
