"""The stores that other processes see, and that can therefore fail: they fail fast, and come back by themselves."""

from __future__ import annotations

import copy
import random
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from .._core.errors import StoreError
from .._core.messages import HIT, Call, Command, Result
from .._runtime import fork
from .._runtime.background import Chore, Crew
from .._runtime.log import WarnOnce, log
from .._runtime.patience import Patience
from .._runtime.runtime import Runtime
from .base import BaseStore, Busy, Outage, ReplyLost

E = TypeVar("E", bound=BaseException)

WARN_EVERY = 60  # Seconds, as are the next.
LONGEST_WAIT = 2  # For a turn at a store that is answering, unless its timeout is longer.
NO_TURN = "a call got no turn within %g s"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LONGEST_BACK_OFF = 0.001  # It does not grow, since that would starve whoever has waited longest.

_all_lock = fork.lock()
_all: weakref.WeakSet[Health] = weakref.WeakSet()


class SharedStore(BaseStore):
    """A subclass supplies `_attempt`, which blocks. Async callers run it in the store's own threads, since the
    program's slow jobs could fill the loop's."""

    def __init__(self, label: str, timeout: float, threads: int = 16) -> None:
        log()  # Its import takes a lock, which must not be left for a thread that holds one of ours.
        self.label = label
        self.timeout = timeout
        self.longest_wait = max(timeout, LONGEST_WAIT)
        self.losses: Counter[str] = Counter()  # How often it was seen to have lost usage, by cause.
        self._health = Health(weakref.ref(self), label)
        self._crew = Crew("store", threads)

    def _attempt(self, command: Command) -> Sequence[Result]:
        """Raises `Outage` on a failure, or once the timeout has passed."""
        raise NotImplementedError

    async def execute(self, runtime: Runtime, command: Command) -> Sequence[Result]:
        def attempt() -> Sequence[Result]:
            self._health.check()  # A call that was ahead may have found it down.
            try:
                return self._attempt(command)
            except Outage as outage:
                raise self._health.note(outage, command) from None

        self._health.check()
        try:
            return await runtime.in_thread(self._crew, attempt, self.longest_wait)
        except TimeoutError:
            raise self._health.note(Busy(NO_TURN % self.longest_wait), command) from None

    def probe(self, command: Command) -> None:
        """Raises `Outage` if the store is still down."""
        self._attempt(command)

    def __repr__(self) -> str:
        return f"<Store {self.label}>"


def tries(timeout: float, at_once: int = 1) -> Iterator[None]:
    """Paces the tries at something that a rival may have taken. The first `at_once` are always made, with no pause."""
    yield from [None] * at_once
    patience = Patience()
    while not patience.is_over(timeout):
        time.sleep(random.uniform(0.1, 1) * _LONGEST_BACK_OFF)
        yield


def afresh(error: E) -> E:
    """For one more caller to raise. A store's error is copied, since a traceback would keep other callers' frames."""
    return copy.copy(error) if isinstance(error, StoreError) else error


class Health(fork.Forkable):
    """Whether one server or file is answering. While it is not, a thread probes it, or its callers if none starts."""

    def __init__(self, store: weakref.ref[SharedStore], label: str) -> None:
        self.store = store
        self.label = label
        self.problem: str | None = None
        self.is_wanted = True
        self._lock = fork.lock()
        self._prober = Chore("probe", self._probe)
        self._warn_of_queue = WarnOnce(WARN_EVERY)
        fork.watch(self)
        with _all_lock:
            _all.add(self)

    def after_fork(self) -> None:
        self.problem = None  # The probing thread is gone. The child finds out for itself.

    def check(self) -> None:
        """Raises `Outage` while it is down."""
        self._prober.catch_up()
        if problem := self.problem:
            raise Outage(problem)

    def note(self, outage: Outage, command: Command) -> Outage:
        """Marks it as down, unless it is only busy, and returns the outage under its name."""
        named = self._named(outage)
        if isinstance(outage, Busy):
            self._warn_of_queue("%s; make fewer calls at once, or turn prefetch on", str(named))
            return named
        with self._lock:
            self.is_wanted = True
            if was_up := self.problem is None:
                # A zero-cost hit goes through the same lock and permission checks.
                self._command = Command(HIT, [Call(call.limit, call.key) for call in command.calls], command.clock)
                self.problem, self._pause = str(named), _FIRST_PAUSE
                self._prober.schedule(self._pause)
        if was_up:
            log().warning("%s", str(named))
        return named

    @contextmanager
    def errand(self) -> Iterator[None]:
        """For work other than decisions. It fails fast too, but its own failure proves nothing about those."""
        self.check()
        try:
            yield
        except Outage as outage:
            raise self._named(outage) from None

    def _named(self, outage: Outage) -> Outage:
        if isinstance(outage, Busy):
            return Busy(f"{self.label} is busy: {outage}")
        named = (ReplyLost if isinstance(outage, ReplyLost) else Outage)(f"{self.label} is unavailable: {outage}")
        vars(named).update(vars(outage))
        return named

    def _probe(self) -> float | None:
        if not (store := self.store()):
            return None
        try:
            store.probe(self._command)
            log().warning("%s is available again", self.label)
        except Outage:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            return self._pause
        except StoreError as mistake:  # It is no outage, so callers must get to see it.
            log().error("%s", mistake)
        except BaseException:
            self.problem = None  # Or nothing would ever try the store again.
            raise
        self.problem = None
        return None


def _all_health() -> list[Health]:
    with _all_lock:
        return [health for health in _all if health.store()]


def availability() -> dict[str, bool]:
    """Whether each shared store of this process, and each node of a cluster, is answering. It goes by label."""
    up: dict[str, bool] = {}
    for health in _all_health():
        if health.is_wanted:
            up[health.label] = up.get(health.label, True) and not health.problem
    return up


def wanted_stores() -> set[SharedStore]:
    return {store for health in _all_health() if health.is_wanted and (store := health.store())}


def set_wanted(store: BaseStore, is_wanted: bool) -> None:
    """A store that a policy has left stays open for a while. That it is down then is no news."""
    for health in _all_health():
        if health.store() is store:
            health.is_wanted = is_wanted
