"""The connections to one server, lent to callers in the order in which they asked."""

from __future__ import annotations

import copy
import math
import queue
import select
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from .._core.clock import monotonic
from .._core.errors import StoreError
from .._runtime import background, fork
from .._runtime.patience import LOOK_EVERY, Patience
from .base import Busy, Outage
from .shared import LONGEST_WAIT, afresh

NO_ANSWER = "no answer within %g s"
_PAUSE_AFTER_REFUSAL = 1.0  # Seconds before asking again a server that has no room for one more connection.
_MOST_STEPS = 5  # An attempt to connect that has taken this many longest waits is stuck, and holds up no other.


class StillConnecting(Outage):
    """The caller stopped waiting for a connection, which may yet come."""


def poller(descriptor: int, or_room: bool = False) -> Callable[[float], object]:
    """A function that waits that many milliseconds for data, or for room to send. `selectors` is far slower."""
    if not hasattr(select, "poll"):
        writers = [descriptor] if or_room else []
        return lambda milliseconds: any(select.select([descriptor], writers, [], milliseconds / 1000))
    watcher = select.poll()
    watcher.register(descriptor, select.POLLIN | select.POLLOUT if or_room else select.POLLIN)
    return watcher.poll


class Pooled:
    """It closes when it is dropped, so one that an interrupted caller never gives back leaves its place free."""

    generation = 0

    def is_stale(self) -> bool:
        """Whether the server is known to have hung up while it was idle."""
        return False


C = TypeVar("C", bound=Pooled)


class Pool(fork.Forkable, Generic[C]):
    """A subclass supplies `_connect`."""

    def __init__(self, timeout: float, size: float = math.inf) -> None:
        self.generation = 0  # Connections of an earlier one are dropped when they come back.
        self.timeout = timeout
        self._size = size
        self.longest_wait = max(timeout, LONGEST_WAIT)
        self._wait_for_first = timeout  # With none open, nothing shows that the server is up.
        self._lock = fork.lock()
        self._handed_on = 0  # How many times a waiter has been given one.
        Pool.after_fork(self)
        fork.watch(self)

    def after_fork(self) -> None:
        self._open: weakref.WeakSet[C] = weakref.WeakSet()
        self._idle: list[C] = []
        self._waiters: deque[queue.SimpleQueue[C | Exception]] = deque()
        self._next_attempt = 0.0  # While a connection is being made, no other is begun before then.
        self._refused_until = 0.0  # Until then, those that are open have to do.
        self._failure: Exception | None = None  # Of the last attempt to connect, which its callers may have missed.

    def _connect(self) -> C:
        raise NotImplementedError

    def take_idle(self) -> C | None:
        try:
            while (connection := self._idle.pop()).is_stale():
                self.discard(connection)
        except IndexError:
            return None
        return connection

    def take(self) -> C:
        """It blocks. It raises `Busy` if the others keep all in use, and else why no connection could be made."""
        with self._lock:
            if connection := self.take_idle():
                return connection
            waiter: queue.SimpleQueue[C | Exception] = queue.SimpleQueue()
            self._waiters.append(waiter)
        handed_on, for_first, patience = self._handed_on, self._wait_for_first, Patience(for_thread=not self._open)
        outcome = None
        try:
            self._grow()
            while not outcome and not patience.is_over(longest := self.longest_wait if self._open else for_first):
                with suppress(queue.Empty):
                    outcome = waiter.get(timeout=LOOK_EVERY)
        finally:
            with self._lock, suppress(ValueError):
                self._waiters.remove(waiter)
        if isinstance(outcome := outcome if waiter.empty() else waiter.get(), Exception):
            raise afresh(outcome)
        if outcome:
            return outcome
        if self._handed_on > handed_on or len(self._open) >= self._size:
            raise Busy(f"no connection was free within {longest:g} s")
        raise copy.copy(self._failure) or StillConnecting(NO_ANSWER % longest)

    def give_back(self, connection: C) -> None:
        with self._lock:
            if connection.generation == self.generation:
                if self._waiters:
                    self._handed_on += 1
                    self._waiters.popleft().put(connection)
                else:
                    self._idle.append(connection)
                return
        self.discard(connection)

    def discard(self, connection: C) -> None:
        with self._lock:
            self._open.discard(connection)
        self._grow()

    def retire(self, failure: Outage | None = None) -> None:
        """Later calls get new connections. After a failure the waiters fail too, or each would meet it in turn."""
        with self._lock:
            self.generation += 1
            self._next_attempt, self._failure = 0.0, None
            idle, self._idle = self._idle, []
            if failure:
                self._fail_waiters(failure)
        for connection in idle:
            self.discard(connection)
        self._grow()

    def _fail_waiters(self, error: Exception) -> None:
        while self._waiters:
            self._waiters.popleft().put(error)

    def _grow(self) -> None:
        """Connects in a thread, since a name lookup keeps no deadline.

        One is made at a time, or a crowd of them would make each other late and a sound server look down.
        """
        with self._lock:
            now = monotonic()
            if not self._waiters or len(self._open) >= self._size or now < self._next_attempt:
                return
            if self._open and now < self._refused_until:
                return
            self._next_attempt = now + _MOST_STEPS * self.longest_wait
            add = partial(self._add, self.generation)
        if not background.start("connect", add):
            add()

    def _add(self, generation: int) -> None:
        try:
            connection = self._connect()
        except Exception as error:
            self._note_failure(afresh(error), generation)
            return
        with self._lock:
            if generation != self.generation:  # It may lead to a server that has been left.
                return
            self._next_attempt, self._failure, connection.generation = 0.0, None, generation
            self._open.add(connection)
            self.give_back(connection)
        self._grow()

    def _note_failure(self, error: Exception, generation: int) -> None:
        """In an outage, such as too many connections, the waiters share those that are open."""
        with self._lock:
            if generation != self.generation:
                return
            self._next_attempt, self._failure = 0.0, error if isinstance(error, StoreError) else None
            if isinstance(error, Outage) and any(each.generation == generation for each in self._open):
                self._refused_until = monotonic() + _PAUSE_AFTER_REFUSAL
            else:
                self._fail_waiters(error)
