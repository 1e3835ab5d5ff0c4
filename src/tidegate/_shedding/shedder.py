"""`LoadShedder`: the gate with a lock, a clock and real waiting, for threads and tasks alike."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from .._core.algorithms import Concurrent
from .._core.clock import ANCHOR, ManualClock, monotonic
from .._core.decision import Decision, PythonDecision
from .._core.errors import RateLimited
from .._core.keys import Key, canonical
from .._core.limits import Limit, LimitSet, check_name
from .._core.messages import Call, Result
from .._core.numbers import NEVER, SECOND, Timeout, check_function, duration, quote, read_seconds, whole
from .._limiter import placement
from .._limiter.observer import Observation, Observer, notify
from .._runtime import fork
from .._runtime.background import Chore, weakly
from .._runtime.log import log
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, Waiter, run_sync
from .gate import INSIDE, OUTSIDE, WAITING, Gate
from .room import Visit

SHED = Limit(b"", "shed", Concurrent(1))  # It only gives a name to these two decisions.
ADMITTED: Decision = PythonDecision(LimitSet(), [Call(SHED, "", 1)], [Result()])
OVERLOADED: Decision = PythonDecision(LimitSet(), [Call(SHED, "", 1)], [Result(wait=SECOND, is_unavailable=True)])

_QUIET = 5  # Seconds with no refusal, after which shedding has ended.
_LOOK_EVERY = 0.5  # Seconds, while a wait may be cut short at any moment.
_MOST_PRIORITY = 2**62

shedders: weakref.WeakSet[LoadShedder] = weakref.WeakSet()


class Overloaded(RateLimited):
    """A `LoadShedder` has refused the call, since it could not have been served in time."""

    __module__ = "tidegate"

    def __init__(self, decision: Decision = OVERLOADED) -> None:
        super().__init__(decision)

    def __str__(self) -> str:
        return "the service is overloaded; retry in 1 s"


class LoadShedder(fork.Forkable):
    """Keeps the work in progress to what a service can bear. The rest waits briefly and fairly, or is refused.

    With `limit`, that many calls are in progress at most; without, it finds the number. `max_wait` bounds the wait, and
    `latency` is a ceiling to keep to. It lives in one process, and uses no store.
    """

    __module__ = "tidegate"

    def __init__(
        self,
        limit: int | None = None,
        *,
        max_wait: Timeout = None,
        latency: Timeout = None,
        name: str | None = None,
        observer: Observer | None = None,
        clock: ManualClock | None = None,
    ) -> None:
        check_function(observer, "observer")
        if clock is not None and not isinstance(clock, ManualClock):
            raise TypeError(f"clock must be a ManualClock or None, not {quote(clock)}")
        self._fixed = None if limit is None else whole(limit, "the limit", least=1)
        self._max_wait = None if max_wait is None else duration(max_wait, "max_wait") / SECOND
        self._ceiling = math.inf if latency is None else read_seconds(latency)
        self.name = None if name is None else check_name(name, "the name")
        self._observer, self._clock = observer, clock
        self.after_fork()
        fork.watch(self)
        placement.follow_sandboxes(self)
        shedders.add(self)

    def after_fork(self) -> None:
        self._guards: weakref.WeakKeyDictionary[object, Guard] = weakref.WeakKeyDictionary()  # By sandbox.
        self._unbind()

    def _unbind(self) -> None:
        sandbox = placement.sandbox
        world = sandbox or LoadShedder  # None cannot be a weak key.
        if world not in self._guards:
            clock = (sandbox and sandbox.clock) or self._clock
            self._guards[world] = Guard(clock, self.name, self._observer, self._fixed, self._max_wait, self._ceiling)
        self._guard = self._guards[world]

    def hold(self, key: Key = "", *, priority: int = 0, weight: float = 1) -> HeldPlace:
        """For `with` or `async with`, which raises `Overloaded` or runs the block in a place of its own.

        A lower `priority` goes first. Within a priority, keys get shares by `weight`.
        """
        place = HeldPlace()
        place.guard = self._guard
        place.state = OUTSIDE
        place.waiter = None
        place.key = key if type(key) is str else canonical(key)
        place.priority = priority if priority is _ZERO else check_priority(priority)
        place.weight = weight if weight is _ONE else check_weight(weight)
        return place

    @property
    def limit(self) -> int | None:
        """How many calls may be in progress. None while it sees no need of a limit."""
        limit = self._guard.law.limit
        return None if limit == math.inf else int(limit)

    @property
    def in_flight(self) -> int:
        return self._guard.law.in_flight + self._guard.overdue

    @property
    def waiting(self) -> int:
        return self._guard.law.waiting

    def __repr__(self) -> str:
        return f"<LoadShedder {self.name!r}: limit={self.limit}, in_flight={self.in_flight}, waiting={self.waiting}>"


_ZERO, _ONE = 0, 1  # The defaults need no check.


def check_priority(priority: object) -> int:
    return whole(priority, "the priority", least=-_MOST_PRIORITY, most=_MOST_PRIORITY)


def check_weight(weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, int | float):
        raise TypeError(f"the weight must be a number, not {quote(weight)}")
    if not 1e-6 <= weight <= 1e6:
        raise ValueError(f"the weight must be from 0.000001 to 1,000,000, not {quote(weight)}")
    return weight


class Guard(Gate):
    """A gate with a lock and a clock. It tells the log and the observer what it does."""

    def __init__(self, clock: ManualClock | None, name: str | None, observer: Observer | None, *settings: Any) -> None:
        self.now: Callable[[], float] = (lambda: clock.now) if clock else monotonic
        super().__init__(self.now(), *settings)
        self.law.epoch = 0 if clock else ANCHOR / 1e9
        self.name, self.observer = name, observer
        self.lock = fork.lock()
        self._label = "the load shedder" + (f" {name!r}" if name else "")
        self._refused = 0  # Since shedding began.
        self._began = 0.0
        self._watcher = Chore("shedding", weakly(self._note_end))

    def note_refusal(self) -> None:
        with self.lock:
            self._refused += 1
            if self._refused > 1:
                return
            self._began = self.now()
        message = "%s has started to refuse calls, with %d in progress and %d waiting"
        log().warning(message, self._label, self.law.in_flight, self.law.waiting)
        self._watcher.schedule(1)

    def _note_end(self) -> float | None:
        with self.lock:
            if self.now() - (ended := self.law.refused_at) < _QUIET:
                return 1
            refused, self._refused = self._refused, 0
        log().warning("%s has stopped refusing calls, after %d in %.0f s", self._label, refused, ended - self._began)
        return None


class HeldPlace(Visit):
    """What `LoadShedder.hold` returns. It serves one block at a time."""

    __slots__ = ("guard", "waiter")
    guard: Guard
    waiter: Waiter | None

    def __enter__(self) -> None:
        if not self.arrive() and not run_sync(self.wait(BLOCKING)):
            raise Overloaded

    async def __aenter__(self) -> None:
        if not self.arrive() and not await self.wait(ASYNC):
            raise Overloaded

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        guard = self.guard
        guard.lock.acquire()  # Here and in `arrive`, `with` would add a tenth to the cost of a call.
        try:
            guard.leave(self, guard.now())
        finally:
            guard.lock.release()

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self.__exit__()

    def arrive(self, held_up: float = 0) -> bool:
        """True if that is all. Otherwise `wait` must follow."""
        guard = self.guard
        guard.lock.acquire()
        try:
            if self.state:
                raise RuntimeError("this place is in use; call hold() for each block")
            guard.arrive(self, guard.now(), held_up)
        finally:
            guard.lock.release()
        return self.state == INSIDE and not guard.observer

    async def wait(self, runtime: Runtime) -> bool:
        """Whether it has been admitted."""
        guard, began = self.guard, self.guard.now()
        if self.state == WAITING:
            await self._wait_for_turn(runtime)
        if not (is_admitted := self.state == INSIDE):
            self.state = OUTSIDE
            guard.note_refusal()
        if guard.observer:
            decision = ADMITTED if is_admitted else OVERLOADED
            notify(guard.observer, Observation(guard.name, decision, guard.now() - began, key=self.key))  # type: ignore[arg-type]
        return is_admitted

    async def _wait_for_turn(self, runtime: Runtime) -> None:
        """It sleeps in real time, and never moves a manual clock. If that stands still, the wait runs out anyway."""
        guard, before = self.guard, None
        try:
            self.waiter = waiter = runtime.waiter(None, None)
            while True:
                with guard.lock:
                    if self.state == WAITING and (now := guard.now()) == before:
                        guard.turn_away(self, now)
                    if self.state != WAITING or (left := guard.time_left(self, now)) <= 0:
                        return
                before, left = now, min(left, _LOOK_EVERY) if guard.law.doubt and left < math.inf else left
                await waiter.sleep_until(waiter.now() + math.ceil(min(left * SECOND, NEVER)))
        except BaseException:
            self.step_out()
            raise

    def wake(self) -> None:
        if self.waiter:
            self.waiter.wake()

    def step_out(self) -> None:
        """Gives up the place, or the wait for it, in a way that says nothing of how long the work takes."""
        with self.guard.lock:
            self.guard.leave(self, self.guard.now(), is_done=False)

    async def step_in(self, runtime: Runtime) -> None:
        """After `step_out`. It goes first, and is not refused."""
        with self.guard.lock:
            if self.state == OUTSIDE:
                self.guard.come_back(self, self.guard.now())
        await self._wait_for_turn(runtime)
