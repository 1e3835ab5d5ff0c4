"""The waiting room: who goes next, and who has had more than their share."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable

from .law import Sample

_MOST_KEYS = 1000
_CHANCE = 5  # Keys that are this few calls apart count as alike.


class Visit(Sample):
    """One call, as the gate sees it."""

    __slots__ = ("arrived", "key", "priority", "rank", "state", "weight")
    key: Hashable
    priority: int
    weight: float
    state: int
    arrived: float  # Infinite for one that must never be refused.
    rank: float  # From `RecentAdmissions`.

    def wake(self) -> None:
        """It has stopped waiting."""


class Room:
    """Each key has a lane at each priority. Within a priority, lanes take turns by self-clocked fair queueing."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, Hashable], OrderedDict[Visit, None]] = {}
        self._turns: list[tuple[int, float, int, Hashable, OrderedDict[Visit, None]]] = []  # A heap.
        self._virtual_time: dict[int, float] = {}  # By priority: the tag of the latest turn.
        self._numbers = itertools.count()

    def add(self, call: Visit, newest_first: bool) -> Visit:
        """It returns the one that has waited longest in that lane."""
        if (lane := self._lanes.get((call.priority, call.key))) is None:
            lane = self._lanes[call.priority, call.key] = OrderedDict()
            self._give_turn(lane, call, newest_first)
        lane[call] = None
        return next(iter(lane))

    def _give_turn(self, lane: OrderedDict[Visit, None], call: Visit, newest_first: bool) -> None:
        tag, number = self._virtual_time.get(call.priority, 0) + 1 / call.weight, next(self._numbers)
        heapq.heappush(self._turns, (call.priority, tag, -number if newest_first else number, call.key, lane))

    def remove(self, call: Visit) -> None:
        lane = self._lanes[call.priority, call.key]
        del lane[call]
        if lane:
            return
        del self._lanes[call.priority, call.key]
        if max(len(self._turns), len(self._virtual_time)) > 2 * len(self._lanes) + 64:  # Mostly of empty lanes.
            self._turns = sorted(turn for turn in self._turns if turn[-1])
            self._virtual_time = {priority: self._virtual_time.get(priority, 0) for priority, _ in self._lanes}

    def take_turn(self, newest_first: bool) -> Visit:
        """The next to go, which the caller is to `remove`."""
        while True:
            priority, tag, _, _, lane = heapq.heappop(self._turns)
            if lane:
                break
        self._virtual_time[priority] = tag
        call = next(reversed(lane) if newest_first else iter(lane))
        if len(lane) > 1:
            self._give_turn(lane, call, newest_first)
        return call


class RecentAdmissions:
    """How many calls each key has had admitted of late, over its weight. To refuse the heaviest evens them out."""

    def __init__(self) -> None:
        self._calls: dict[tuple[int, Hashable], float] = {}
        self._most: dict[int, float] = {}  # By priority.
        self._halved_at = 0.0

    def add(self, call: Visit, now: float) -> None:
        if now - self._halved_at >= 1 or len(self._calls) >= _MOST_KEYS:
            self._halve(now)
        own = self._calls[call.priority, call.key] = self._calls.get((call.priority, call.key), 0) + 1 / call.weight
        self._most[call.priority] = max(own, self._most.get(call.priority, 0))

    def _halve(self, now: float) -> None:
        """Only the heaviest are kept, since any other is light beside them."""
        heaviest = heapq.nlargest(_MOST_KEYS // 10, self._calls.items(), key=lambda item: item[1])
        self._calls = {lane: calls / 2 for lane, calls in heaviest if calls > 0.01 and now - self._halved_at < 10}
        self._most, self._halved_at = {}, now
        for (priority, _), calls in self._calls.items():
            self._most.setdefault(priority, calls)

    def rank(self, call: Visit) -> float:
        """From near 0 for a light user at the first priority, to 1 for the heaviest at the last."""
        own = self._calls.get((call.priority, call.key), 0) + _CHANCE / call.weight
        ahead = sum(priority < call.priority for priority in self._most)
        behind = sum(priority > call.priority for priority in self._most)
        return (ahead + min(1, own / self._most.get(call.priority, own)) ** 2) / (ahead + 1 + behind)
