"""First-in, first-out lines of waiters, one for each key. They exist only while someone waits."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from operator import add, sub
from typing import TYPE_CHECKING, TypeAlias

from .. import _fork

if TYPE_CHECKING:
    from .._engine import Row
    from .waiters import Waiter

Name: TypeAlias = tuple[Hashable, ...]  # The cells that a line waits for.


class Line:
    __slots__ = ("curious", "free_at", "gone", "joined", "lag", "name", "refusal", "waiters")

    def __init__(self, name: Name, width: int) -> None:
        self.name = name
        self.waiters: OrderedDict[Waiter, Sequence[int]] = OrderedDict()  # With the costs of each.
        self.joined = self.gone = [0] * width  # Running totals of those.
        self.refusal: tuple[int, Sequence[Row]] | None = None  # What the first was told and when, while it holds.
        self.curious: list[Waiter] = []  # To be woken at the next refusal.
        self.lag = self.free_at = 0  # In a leaky bucket's line: how late it runs, and when the next may leave.

    def first(self) -> Waiter | None:
        return next(iter(self.waiters), None)

    def ahead_of(self, ticket: Sequence[int]) -> list[int]:
        """The costs up to and including a waiter's own, or less."""
        return list(map(sub, ticket, self.gone))


class Lines(_fork.Forkable):
    """`lock` guards the lines too."""

    def __init__(self) -> None:
        self.lock = _fork.lock()
        self.open: dict[Name, Line] = {}
        self._by_cell: dict[Hashable, dict[Line, None]] = {}
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.open.clear()
        self._by_cell.clear()

    def join(self, name: Name, waiter: Waiter, costs: Sequence[int]) -> tuple[Line, Sequence[int]]:
        """The line, and a ticket for `Line.ahead_of`."""
        with self.lock:
            if (line := self.open.get(name)) and (first := line.first()) and first.is_gone():
                self.leave(name, first)
                line = self.open.get(name)
            if not line:
                line = self.open[name] = Line(name, len(costs))
                for cell in name:
                    self._by_cell.setdefault(cell, {})[line] = None
            elif waiter.blocking and _in_a_loop() and any(other.thread == waiter.thread for other in line.waiters):
                raise RuntimeError(
                    "acquire() would block the event loop whose task is ahead of it; use acquire_async()"
                )
            line.waiters[waiter] = costs
            line.joined = list(map(add, line.joined, costs))
            return line, line.joined

    def leave(self, name: Name, waiter: Waiter) -> None:
        """Harmless if the waiter is not there."""
        with self.lock:
            if not (line := self.open.get(name)) or waiter not in line.waiters:
                return
            was_first = line.first() is waiter
            line.gone = list(map(add, line.gone, line.waiters.pop(waiter)))
            while was_first and (first := line.first()):
                line.refusal = None
                if not first.is_gone():
                    return first.wake()
                line.gone = list(map(add, line.gone, line.waiters.pop(first)))
            if not line.waiters:
                del self.open[name]
                for cell in name:
                    del self._by_cell[cell][line]
                    if not self._by_cell[cell]:
                        del self._by_cell[cell]

    def wake(self, cells: Iterable[Hashable]) -> None:
        """Tells the first in each line for these cells to ask again."""
        with self.lock:
            for line in [line for cell in cells for line in self._by_cell.get(cell, ())]:
                line.refusal = None
                if first := line.first():
                    first.wake()


def _in_a_loop() -> bool:
    return "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop() is not None


_by_store: weakref.WeakKeyDictionary[object, Lines] = weakref.WeakKeyDictionary()


def lines_of(store: object) -> Lines:
    """Limiters that share a store object share its lines, so that one's release wakes another's waiter."""
    return _by_store.get(store) or _by_store.setdefault(store, Lines())
