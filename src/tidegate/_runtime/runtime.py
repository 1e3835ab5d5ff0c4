"""`BLOCKING` and `ASYNC`: the two ways to run a flow, and how each sleeps. A `Waiter`'s times are microseconds.

Logic that may wait is written once, as a coroutine that is given a `Runtime`. A task awaits it with `ASYNC`. A thread
passes it to `run_sync` with `BLOCKING`, whose every step blocks, so that the coroutine never suspends.
"""

from __future__ import annotations

import threading
from bisect import insort
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.clock import ManualClock, now_on, steady_now
from .._core.numbers import NEVER, SECOND, duration
from .loops import Flow, Loop, Promise, Undo, call_from_thread, current_loop, running_loop, shield, spawn

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .background import Crew

T = TypeVar("T")

_STALL_CHECK = SECOND  # A loop stops without notice, so those who wait behind its task look this often.
_QUIET_TURNS = 3  # Of the event loop, for other tasks to act before a manual clock moves.


def deadline_after(timeout: object, clock: ManualClock | None) -> int:
    return NEVER if timeout in (None, float("inf")) else now_on(clock) + duration(timeout, "the timeout")


class Waiter:
    """One call's wait. Any thread may `wake` it, which ends its current sleep or else its next. This is a thread's."""

    def __init__(self, clock: ManualClock | None, timeout: object, loop: Loop | None = None) -> None:
        self.clock, self.loop = clock, loop
        self.deadline = deadline_after(timeout, clock)
        self._unwoken = threading.Lock()
        self._unwoken.acquire()

    def now(self) -> int:
        return self.clock.micros if self.clock else steady_now()

    def is_stalled(self) -> bool:
        return self.loop is not None and not self.loop.is_running()

    def is_gone(self) -> bool:
        return self.loop is not None and self.loop.is_closed()

    def wake(self) -> None:
        with suppress(RuntimeError):  # It had been woken already.
            self._unwoken.release()

    def sleep_until(self, instant: int) -> Awaitable[None]:
        """Or until woken. It may end early, and it moves a manual clock."""
        return self._move_clock(self.clock, instant) if self.clock else self._sleep(instant - self.now())

    def wait_for_turn(self, until: int, check_for_stalls: bool) -> Awaitable[None]:
        """Like `sleep_until`, but leaves a manual clock for the waiter ahead to move."""
        left = NEVER if self.clock or until >= NEVER else until - self.now()
        return self._sleep(min(left, _STALL_CHECK) if check_for_stalls else left)

    async def _sleep(self, micros: int) -> None:
        self._unwoken.acquire(timeout=-1 if micros >= NEVER else min(max(0, micros) / SECOND, threading.TIMEOUT_MAX))

    async def _move_clock(self, clock: ManualClock, until: int) -> None:
        if not self._unwoken.acquire(blocking=False):
            clock.move_to(max(until, clock.micros))


class TaskWaiter(Waiter):
    loop: Loop

    def __init__(self, clock: ManualClock | None, timeout: object, loop: Loop | None = None) -> None:
        self.clock, self.loop = clock, loop or current_loop()
        self.deadline = deadline_after(timeout, clock)
        self._future: Any = None
        self._woken = False

    def wake(self) -> None:
        if running_loop() is self.loop:
            self._wake_in_loop()
        else:
            call_from_thread(self.loop, self._wake_in_loop)

    def _wake_in_loop(self) -> None:
        self._woken = True
        if self._future:
            _resolve(self._future)

    async def _sleep(self, micros: int) -> None:
        if not self._woken:
            # In whole milliseconds, since uvloop would round a shorter wait down to none.
            timer = micros < NEVER and self.loop.call_later(max(0, -(-micros // 1000)) / 1000, self._wake_in_loop)
            try:
                self._future = self.loop.create_future()
                await self._future
            finally:
                if timer:
                    timer.cancel()
        self._woken = False

    async def _move_clock(self, clock: ManualClock, until: int) -> None:
        """The task with the earliest time moves the clock, so that tasks wake in the order that they really would."""
        insort(clock.alarms, until)
        try:
            quiet = 0
            while not self._woken and clock.micros < until:
                await self._let_others_run()
                quiet = quiet + 1 if clock.alarms[0] == until else 0
                if quiet >= _QUIET_TURNS and not self._woken:
                    clock.move_to(max(until, clock.micros))
        finally:
            clock.alarms.remove(until)
            self._woken = False

    async def _let_others_run(self) -> None:
        future = self.loop.create_future()
        self.loop.call_soon(_resolve, future)
        await future


def _resolve(future: Any) -> None:
    if not future.done():
        future.set_result(None)


def run_sync(flow: Flow[T]) -> T:
    try:
        flow.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking flow was suspended")


class Runtime:
    """This base class is the blocking one."""

    waiter: type[Waiter] = Waiter

    def loop(self) -> Loop | None:
        return None

    async def sleep(self, seconds: float, clock: ManualClock | None) -> None:
        waiter = self.waiter(clock, seconds)
        while waiter.now() < waiter.deadline:
            await waiter.sleep_until(waiter.deadline)

    def pick(self, blocking: Callable[..., T], twin: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
        """Whichever of a function and its async twin belongs to this runtime, in a form to await."""
        return partial(_call, blocking)

    def result_of(self, returned: Any) -> Awaitable[Any]:
        """Makes a sync or async call's return value awaitable."""
        return _call(lambda: returned)

    def spawn(self, flow: Flow[object]) -> None:
        """Runs the flow to its end, in the background where there is one."""
        run_sync(flow)

    async def clean_up(self, flow: Flow[object], error: BaseException) -> None:
        """Runs a flow while that error is being handled. A coroutine that is being closed may not wait for it."""
        if not isinstance(error, GeneratorExit):
            await flow
        elif self.loop():
            self.spawn(flow)
        else:
            flow.close()

    def shield(self, flow: Flow[T], undo: Undo[T] | None = None, wait_for_undo: bool = False) -> Flow[T]:
        """See `loops.shield`."""
        return flow

    async def in_thread(self, crew: Crew, function: Callable[[], T], timeout: float) -> T:
        """Under `shield`, calls a function that blocks. It raises `TimeoutError` if no thread is free in time.

        If the crew can get no thread at all, the call blocks the loop.
        """
        if not self.loop():
            return function()
        from concurrent.futures import Future

        future: Future[T] = Future()
        if not crew.submit(partial(_fulfil, future, function)):
            return function()
        while not future.done():
            await self.wait_for(future, timeout)
            if future.cancel():  # It cannot once it has started.
                raise TimeoutError
        return future.result()

    def wait_for(self, future: Future[Any], timeout: float) -> Awaitable[object]:
        """Under `shield`, waits until any thread has finished the future, or for that many seconds."""
        from concurrent.futures import wait

        return _call(wait, [future], timeout)


def _fulfil(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


async def _call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


class _AsyncRuntime(Runtime):
    """It looks for the running loop only when it has to wait. With none, as when trio is ending, a visit blocks."""

    waiter = TaskWaiter
    loop = staticmethod(running_loop)
    spawn = staticmethod(spawn)
    shield = staticmethod(shield)

    def pick(self, blocking: Callable[..., T], twin: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
        return twin

    def result_of(self, returned: Awaitable[T]) -> Awaitable[T]:
        return returned

    async def wait_for(self, future: Future[Any], timeout: float) -> None:
        promise: Promise[None] = Promise(loop := current_loop())
        timer = loop.call_later(timeout, promise.resolve)
        future.add_done_callback(lambda _: call_from_thread(loop, promise.resolve))
        await promise
        timer.cancel()


BLOCKING, ASYNC = Runtime(), _AsyncRuntime()
