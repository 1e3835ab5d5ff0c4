"""The stores that run the engine in this process: calls wait their turn, and those that wait together share a visit."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._core.clock import monotonic
from .._core.engine import Cell, visit
from .._core.errors import StoreError
from .._core.keys import Canonical
from .._core.limits import Limit
from .._core.messages import CellName, Command, Results
from .._runtime import fork
from .._runtime.background import Chore, weakly
from .._runtime.loops import Loop, Promise, call_from_thread
from .._runtime.runtime import Runtime
from .base import Busy, Outage
from .shared import NO_TURN, SharedStore, afresh

_MOST_COMMANDS = 512  # In one visit, so that other processes get their turns.
_TICK = 0.05  # Seconds between looks for calls that have queued for too long.


def limits_by_cell(commands: Sequence[Command]) -> dict[CellName, Limit]:
    return {(call.limit.scope, call.key): call.limit for command in commands for call in command.calls}


class VisitCells:
    """The cells of one visit. The store loads them, runs the commands, and writes back those that were claimed."""

    def __init__(self) -> None:
        self.loaded: dict[CellName, Cell] = {}
        self.claimed: dict[CellName, Limit] = {}

    def run(self, commands: Sequence[Command], now: int) -> list[Results]:
        """On the real clock each comes a microsecond after the last, so that a lease has a stamp of its own."""
        step = 0 if commands[0].clock else 1
        return [self.carry_out(each.operation, each.calls, now + step * n) for n, each in enumerate(commands)]

    carry_out = visit

    def find(self, limit: Limit, key: Canonical) -> Cell:
        return self.loaded[limit.scope, key]

    def claim(self, limit: Limit, key: Canonical, now: int) -> Cell:
        self.claimed[name := (limit.scope, key)] = limit
        return self.loaded[name]

    def new_generation(self) -> int:
        return int.from_bytes(os.urandom(7)) + 1


class _QueuedCall:
    """A task waits for a promise, and a thread for a lock."""

    outcome: Results | BaseException

    def __init__(self, command: Command, since: float, loop: Loop | None) -> None:
        self.command = command
        self.since = since
        self.done: Promise[None] | threading.Lock = Promise(loop) if loop else threading.Lock()
        if not isinstance(self.done, Promise):
            self.done.acquire()


class BatchingStore(SharedStore, fork.Forkable):
    """A subclass supplies `_visit`. Visits start in the order of their calls, and no two at once share a cell."""

    def __init__(self, label: str, timeout: float, most_visits: int, most_cells: int) -> None:
        super().__init__(label, timeout, threads=most_visits)
        self._most_visits, self._most_cells = most_visits, most_cells
        self._queue_lock = fork.lock()
        self._watchdog = Chore("queue", weakly(self._turn_away))
        self.after_fork()
        fork.watch(self)

    def after_fork(self) -> None:
        self._waiting: deque[_QueuedCall] = deque()  # Joining it takes no lock.
        self._visits: dict[int, dict[CellName, Limit]] = {}  # The cells of those under way, by thread.
        self._inside: set[int] = set()  # The threads that others may be waiting for.
        self._is_crew_called = False
        # The queue has a clock of its own, which leaves out the time in which the process could not run.
        self._queue_time = self._answered_at = self._ticked_at = 0.0

    def _visit(self, commands: Sequence[Command]) -> Sequence[Results]:
        """Carries them out in order, in one transaction. They have one clock. It blocks."""
        raise NotImplementedError

    async def execute(self, runtime: Runtime, command: Command) -> Results:
        if self._health.problem:
            self._health.check()
        if (thread := threading.get_ident()) in self._inside:  # A signal handler or a finalizer cannot wait for it.
            return self._answer([command])[0]
        loop = runtime.loop()
        try:
            self._inside.add(thread)
            if not loop and self._start_alone(thread, command):
                return self._answer([command])[0]
            place = _QueuedCall(command, self._queue_time, loop)
            self._waiting.append(place)
        finally:
            self._leave(thread)
        if isinstance(place.done, Promise):
            await place.done
        else:
            place.done.acquire()
        if isinstance(place.outcome, BaseException):
            raise afresh(place.outcome)
        return place.outcome

    @contextmanager
    def _errand(self) -> Iterator[None]:
        """For work on blobs, which passes the queue by, and may hold what a visit needs."""
        is_nested = (thread := threading.get_ident()) in self._inside
        try:
            self._inside.add(thread)
            with self._health.errand():
                yield
        finally:
            if not is_nested:
                self._inside.discard(thread)

    def _start_alone(self, thread: int, command: Command) -> bool:
        """True if a blocking call need not wait, and makes its visit itself."""
        with self._queue_lock:
            if may_start := not self._waiting and self._may_start(command):
                self._visits[thread] = limits_by_cell([command])
            return may_start

    def _may_start(self, command: Command) -> bool:
        if not self._visits:
            return True
        visits = list(self._visits.values())
        return len(visits) < self._most_visits and not any(c.cell in each for c in command.calls for each in visits)

    def _leave(self, thread: int) -> None:
        """Ends the thread's visit, if it has one, and has the next one made. With no crew, it makes that itself."""
        try:
            self._visits.pop(thread, None)
            while self._waiting and not self._is_crew_called and not self._call_crew():
                self._serve(thread)
        finally:
            self._inside.discard(thread)

    def _call_crew(self) -> bool:
        """False if a visit could start, and there is no thread for it."""
        with self._queue_lock:
            if self._is_crew_called or not self._waiting:
                return True
            if self._visits:
                self._watchdog.schedule(_TICK)
            if not self._may_start(self._waiting[0].command):
                return True
            self._is_crew_called = self._crew.submit(self._work)
            return self._is_crew_called

    def _work(self) -> None:
        self._inside.add(thread := threading.get_ident())
        self._serve(thread)
        self._leave(thread)

    def _serve(self, thread: int) -> None:
        with self._queue_lock:
            self._is_crew_called = False
            batch = self._take_batch(thread)
        self._call_crew()
        try:
            if batch:
                self._decide(batch)
        finally:
            self._visits.pop(thread, None)
            _deliver(batch)

    def _take_batch(self, thread: int) -> list[_QueuedCall]:
        batch: list[_QueuedCall] = []
        cells: dict[CellName, Limit] = {}
        while self._waiting and len(batch) < _MOST_COMMANDS and self._may_start(command := self._waiting[0].command):
            if (batch and command.clock is not batch[0].command.clock) or not self._add_cells(command, cells):
                break
            batch.append(self._waiting.popleft())
        if batch:
            self._visits[thread] = cells
        return batch

    def _add_cells(self, command: Command, cells: dict[CellName, Limit]) -> bool:
        """False, with none added, if the command does not fit in a visit to those cells."""
        new = {}
        for call in command.calls:
            if not (limit := cells.get(cell := (call.limit.scope, call.key))):
                new[cell] = call.limit
            elif limit.period != call.limit.period:  # They would read the cell's state differently.
                return False
        if fits := not cells or len(cells) + len(new) <= self._most_cells:
            cells |= new
        return fits

    def _decide(self, batch: list[_QueuedCall]) -> None:
        try:
            if self._health.problem:
                self._health.check()
            for place, results in zip(batch, self._answer([place.command for place in batch]), strict=True):
                place.outcome = results
        except BaseException as error:
            # A mistake, such as a damaged value, may be one call's alone. Nothing has been written.
            may_be_one_calls = len(batch) > 1 and isinstance(error, StoreError) and not isinstance(error, Outage)
            for place in batch:
                if may_be_one_calls:
                    self._decide([place])
                else:
                    place.outcome = afresh(error)

    def _answer(self, commands: Sequence[Command]) -> Sequence[Results]:
        try:
            results = self._visit(commands)
        except Outage as outage:
            raise self._health.note(outage, commands[0]) from None
        self._answered_at = self._queue_time
        return results

    def _turn_away(self) -> float | None:
        """Ends the waits that are too long. If no visit has ended during one, the store hangs, as a disk may."""
        now, late = monotonic(), []
        with self._queue_lock:
            self._queue_time += min(now - self._ticked_at, 2 * _TICK)
            self._ticked_at = now
            while self._waiting and self._queue_time - self._waiting[0].since > self.longest_wait:
                late.append(self._waiting.popleft())
        for place in late:
            kind = Busy if self._answered_at > place.since else Outage
            place.outcome = self._health.note(kind(NO_TURN % self.longest_wait), place.command)
        _deliver(late)
        return _TICK if self._waiting else None


def _deliver(places: list[_QueuedCall]) -> None:
    """It wakes each loop once."""
    promises: dict[Loop, list[Promise[None]]] = {}
    for place in places:
        if isinstance(done := place.done, Promise):
            promises.setdefault(done.loop, []).append(done)
        else:
            done.release()
    for loop, own in promises.items():
        call_from_thread(loop, _resolve, own)


def _resolve(promises: list[Promise[None]]) -> None:
    for promise in promises:
        promise.resolve()
