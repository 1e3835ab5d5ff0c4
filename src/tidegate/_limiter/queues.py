"""Queues of waiters, one for each key, by priority and then by arrival. One exists only while someone waits.

Only the *front* of a queue asks the store. That is its head and, after an admission, the tasks right behind it that
there is room for. They are woken together, so they go in one turn of their loop. Where one charge can stand for them
all, they stay behind, and the head asks for them.
"""

from collections.abc import Hashable, Iterable, Sequence
from heapq import heapify, heappop, heappush
from operator import le
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._core.algorithms import BUCKET
from .._core.decision import PythonDecision
from .._core.errors import RateLimited
from .._core.limits import Limit, LimitSet
from .._core.messages import Call, Result
from .._core.numbers import NEVER
from .._runtime import fork
from .._runtime.loops import running_loop
from .._runtime.runtime import Waiter

QueueName: TypeAlias = tuple[Hashable, ...]  # It includes each cell that the queue waits for.

LARGEST_FRONT = 256
_FIELD = 2**96
_MIDDLE = 2**41  # Priorities are within this of each other.


class Checkpoint(Protocol):
    """Something in this process that an `acquire` must also pass, each time that it asks the store."""

    gate: Any  # Calls with the same one queue together, and it wakes them as a cell does.

    def set_costs(self, calls: Sequence[Call]) -> None:
        """With their overdrafts: at first, and before each visit."""

    def enter(self) -> int:
        """The microseconds to wait. With 0, the call has passed."""

    def turn_back(self) -> None:
        """The store has refused a call that had passed."""

    def awaits_settlement(self, call: Call) -> bool:
        """Whether a refusal of it may be for charges that are yet to be settled for less."""

    async def check_wait(self, call: Call, refused: Result) -> None:
        """After such a refusal. It raises if that settlement cannot come."""


class HeadRefusal(NamedTuple):
    at: int
    results: Sequence[Result]


class Place:
    """A waiter in a queue. Its `load` is 1 and then each cost, as the fields of one int, so that sums are quick."""

    number = 0  # Its rank among equals; 0 while it is in no queue.
    load_through = 0  # That of all who had left when it joined, of those ahead of it, and its own.
    since = 0  # When the store first refused it.
    latency = 0.0  # The seconds that the head's visit for it took.
    group: object = None  # If it has one, a head with the same may ask for it.
    granted: Sequence[Result] | None = None

    def __init__(self, waiter: Waiter, costs: Sequence[int], priority: int = 0) -> None:
        self.waiter, self.costs, self.priority = waiter, costs, priority
        load = 0
        for cost in reversed(costs):
            load = (load + cost) * _FIELD
        self.load = load + 1

    def fields_of(self, load: int) -> list[int]:
        fields = []
        for _ in range(1 + len(self.costs)):
            load, field = divmod(load, _FIELD)
            fields.append(field)
        return fields


class WaitQueue:
    """Hold `WaitQueues.lock`. A method that is given the `running` place does not wake that one."""

    refusal: HeadRefusal | None = None  # The head's latest, until something may have ended it.
    streak = 0  # Admissions since then.
    room: Sequence[int] = ()  # For the whole front, as the fields of a load.
    lag = next_departure = checked_at = 0  # Those of a leaky bucket's departures.
    _joined = _front_load = _left_load = 0

    def __init__(self, priority: int) -> None:
        self._offset = _MIDDLE - priority  # From a priority to its index. The first takes one step in the tree.
        self.places: set[Place] = set()
        self.front: dict[Place, None] = {}
        self.awaiting_estimate: dict[Waiter, None] = {}  # They need the next refusal to judge their own wait.
        self._behind: list[tuple[int, int, Place]] = []  # A heap. Those that have left are dropped later.
        self._loads: dict[int, int] = {}  # A Fenwick tree, by priority.
        self._tasks_by_loop: dict[object, int] = {}

    def head(self) -> Place | None:
        return next(iter(self.front), None)

    def add(self, place: Place) -> None:
        place.number = self._joined = self._joined + 1
        self.places.add(place)
        self._count(place, 1)
        index, place.load_through = self._offset + place.priority, self._left_load
        while index:
            place.load_through += self._loads.get(index, 0)
            index &= index - 1
        heappush(self._behind, (place.priority, place.number, place))
        if not self.front or place.priority < next(reversed(self.front)).priority:
            self.fall_back(place)

    def remove(self, place: Place, running: Place | None = None) -> None:
        self.places.remove(place)
        self._count(place, -1)
        self._left_load += place.load
        self.awaiting_estimate.pop(place.waiter, None)
        place.number = 0
        if place in self.front:
            del self.front[place]
            self._front_load, self.refusal = self._front_load - place.load, None
            self._advance(running)
        elif len(self._behind) > 2 * len(self.places):
            self._behind = [entry for entry in self._behind if entry[1] == entry[2].number]
            heapify(self._behind)

    def _count(self, place: Place, sign: int) -> None:
        index, loads = self._offset + place.priority, self._loads
        while index < 2 * _MIDDLE:
            if load := loads.pop(index, 0) + sign * place.load:
                loads[index] = load
            index += index & -index
        if (loop := place.waiter.loop) and (tasks := self._tasks_by_loop.pop(loop, 0) + sign):
            self._tasks_by_loop[loop] = tasks

    def _advance(self, running: Place | None) -> None:
        while place := self._next():
            if (head := self.head()) and (head.group or not self._fits(head, place, self._front_load)):
                return
            heappop(self._behind)
            self.front[place] = None
            self._front_load += place.load
            if place is not running:
                place.waiter.wake()

    def _next(self) -> Place | None:
        while self._behind and self._behind[0][1] != self._behind[0][2].number:
            heappop(self._behind)
        return self._behind[0][2] if self._behind else None

    def _fits(self, head: Place, place: Place, load: int) -> bool:
        """A task of another loop might not run in time, and threads would not go in order."""
        can_follow = bool(self.room and place.waiter.loop and place.waiter.loop is head.waiter.loop)
        return can_follow and all(map(le, place.fields_of(load + place.load), self.room))

    def followers(self, head: Place) -> list[Place]:
        """Those right behind it, of its group, that there is room for. None if it has just lost its place."""
        entries, load = [], head.load
        while (
            head in self.front
            and (place := self._next())
            and place.group == head.group
            and self._fits(head, place, load)
        ):
            entries.append(heappop(self._behind))
            load += place.load
        for entry in entries:
            heappush(self._behind, entry)
        return [place for _, _, place in entries]

    def fall_back(self, running: Place) -> None:
        """Leaves only the first in line at the front. A head that loses its place is woken, to drop its timer."""
        old_head = self.head()
        for place in self.front:
            heappush(self._behind, (place.priority, place.number, place))
        self.front, self._front_load, self.room, self.streak, self.refusal = {}, 0, (), 0, None
        self._advance(running)
        if old_head and old_head is not running and old_head is not self.head():
            old_head.waiter.wake()

    def refuse(self, running: Place, refusal: HeadRefusal) -> bool:
        """It says whether the place is the head, which keeps the queue's one timer."""
        if running in self.front:
            self.fall_back(running)
        if running not in self.front:
            return False
        self.awaiting_estimate.pop(running.waiter, None)
        self.refusal, awaiting, self.awaiting_estimate = refusal, self.awaiting_estimate, {}
        for waiter in awaiting:
            waiter.wake()
        return True

    def has_turn(self, running: Place) -> bool:
        """Tasks ahead of the place whose loop is not running are first sent to the back of the queue."""
        while running not in self.front and (head := self.head()) and head.waiter.is_stalled():
            self.remove(head, running)
            if not head.waiter.is_gone():
                head.priority = max(head.priority, running.priority)
                self.add(head)
        return running in self.front

    def has_other_loops(self, waiter: Waiter) -> bool:
        return len(self._tasks_by_loop) > (waiter.loop in self._tasks_by_loop)

    def check_may_block(self) -> None:
        if self._tasks_by_loop and running_loop() in self._tasks_by_loop:
            raise RuntimeError("acquire() would block the event loop whose task is ahead of it; use acquire_async()")

    def fields_through(self, place: Place) -> list[int]:
        """Of the place and all ahead of it. They are lower bounds, since those who left may have been behind it."""
        pairs = zip(place.fields_of(place.load_through), place.fields_of(self._left_load), strict=True)
        return [through - left for through, left in pairs]


class WaitQueues(fork.Forkable):
    def __init__(self) -> None:
        self.lock = fork.lock()
        self.by_name: dict[QueueName, WaitQueue] = {}
        self.lone: dict[QueueName, Any] = {}  # A call that is asking with nobody behind it has no queue yet.
        self.wakes = 0  # By which such a call can tell that it may have missed one.
        self.spare_for: object = None  # The limits and the arguments of the latest call that had to queue.
        self.spare_calls = 0  # How many more like it would leave half of each limit.
        self._by_cell: dict[Hashable, set[WaitQueue]] = {}
        fork.watch(self)

    def after_fork(self) -> None:
        self.by_name.clear()
        self.lone.clear()
        self._by_cell.clear()

    def join(self, name: QueueName, place: Place) -> WaitQueue:
        with self.lock:
            if not (queue := self.by_name.get(name)):
                queue = self.by_name[name] = WaitQueue(place.priority)
                for cell in name:
                    self._by_cell.setdefault(cell, set()).add(queue)
            elif not place.waiter.loop:
                queue.check_may_block()
            queue.add(place)
            return queue

    def leave(self, name: QueueName, place: Place) -> None:
        """Harmless if the place is not there."""
        with self.lock:
            if not (queue := self.by_name.get(name)) or place not in queue.places:
                return
            queue.remove(place)
            while (head := queue.head()) and head.waiter.is_gone():
                queue.remove(head)
            if not head:
                del self.by_name[name]
                for cell in name:
                    self._by_cell[cell].remove(queue)
                    if not self._by_cell[cell]:
                        del self._by_cell[cell]

    def wake(self, cells: Iterable[Hashable]) -> None:
        """Tells the head of each queue for these cells to ask again."""
        self.wakes += 1
        if not self.by_name:
            return
        with self.lock:
            for queue in [queue for cell in cells for queue in self._by_cell.get(cell, ())]:
                queue.refusal = None
                if head := queue.head():
                    head.waiter.wake()


def least_wait(limit: Limit, refused: Result, cost: int) -> int:
    """A lower bound, in microseconds since the head of the queue was refused, on admitting `cost` units."""
    if limit.leaky_burst or cost <= 0:
        return refused.blocked_for
    if limit.shape.kernel == BUCKET and limit.amount and not refused.blocked_for:
        return max(refused.wait, refused.reset - 1 + (cost - limit.capacity) * limit.period // limit.amount)
    return refused.wait + limit.algorithm.least_time_for(cost)


def too_long(
    limits: LimitSet, calls: Sequence[Call], refusal: HeadRefusal, waits: Sequence[int], now: int
) -> RateLimited:
    """The error for a waiter that gives up. `waits` are its own, from the time of the head's refusal."""

    def from_now(*waits: int) -> int:
        return max(1, wait - (now - refusal.at)) if 0 < (wait := max(waits)) < NEVER else min(wait, NEVER)

    results = []
    for each, own in zip(refusal.results, waits, strict=True):
        times = {"wait": from_now(each.wait, own), "reset": from_now(each.reset, each.wait, own)}
        results.append(each.replace(remaining=0, delay=0, blocked_for=from_now(each.blocked_for), **times))
    return RateLimited(PythonDecision(limits, calls, results))
