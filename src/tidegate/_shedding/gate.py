"""The gate: it admits calls up to the law's limit, keeps the rest in the room, and refuses those that wait too long."""

from __future__ import annotations

import itertools
import math

from .law import Law
from .room import RecentAdmissions, Room, Visit

OUTSIDE, WAITING, INSIDE, REFUSED = range(4)

_LONG_WAIT, _SHORT_WAIT = 0.75, 0.05  # Seconds, at least: while nobody is being refused, and while many are.
NO_QUEUE = 0.02  # A call that was held up outside for less than this has met none.
_LONG_STANDING = 5  # Seconds, after which a queue outside is cut ever shorter.
_OVERDUE = 2  # Seconds, at least, after which a call stops counting.
_REMEMBERED_CALLS = 256
_MANY, _FEW = 0.1, 0.02  # Shares of the calls that are refused.


class Gate:
    def __init__(self, now: float, limit: int | None, max_wait: float | None, ceiling: float = math.inf) -> None:
        self.law = Law(now, limit, ceiling)
        self._max_wait = max_wait
        self.overdue = 0  # Calls that are inside, and that the law no longer counts.
        self._counted: dict[Visit, bool] = {}  # The others, from the oldest.
        self._next_write_off = math.inf if limit else now
        self._room = Room()
        self._usage = RecentAdmissions()
        self._refused_share = 0.0  # Of the latest calls.
        self._is_queued = False  # Whether a queue stands before the application.
        self._queue_began = now
        self._left_at = now  # When a call last left.

    def arrive(self, visit: Visit, now: float, held_up: float = 0) -> None:
        """`held_up` is how long the call has already waited where the gate cannot see, as in a socket's backlog."""
        law = self.law
        if (self._is_queued or held_up > NO_QUEUE) and self._is_stale(visit, now, held_up):
            return self._refuse(visit, now)
        if law.in_flight >= law.limit and now >= self._next_write_off:
            self._write_off(now)
        if law.in_flight < law.limit and not law.waiting:
            return self._admit(visit, now)
        return self._seat(visit, now - held_up, now)

    def come_back(self, visit: Visit, now: float) -> None:
        """For a call that gave up its place for a while. It goes first, and is never refused."""
        visit.priority = -(2**63)
        self._seat(visit, math.inf, now)

    def leave(self, visit: Visit, now: float, is_done: bool = True) -> None:
        """In any state."""
        law, self._left_at = self.law, now
        if self._counted.pop(visit, False):
            law.end(visit, now, is_done)
            if law.waiting:
                self._fill(now)
        elif visit.state == INSIDE:
            self.overdue -= 1
        elif visit.state == WAITING:
            self._unseat(visit)
            visit.wake()
        visit.state = OUTSIDE

    def time_left(self, visit: Visit, now: float) -> float:
        """For one that is waiting. With none left, it is refused."""
        left = visit.arrived + self._allowed_wait(visit.rank, now) - now
        if left <= 0:
            self.turn_away(visit, now)
        return left

    def turn_away(self, visit: Visit, now: float) -> None:
        self._unseat(visit)
        self._refuse(visit, now)
        visit.wake()

    def _admit(self, visit: Visit, now: float) -> None:
        law = self.law
        law.begin(visit, now)
        self._counted[visit] = True
        visit.state = INSIDE
        if self._refused_share or self._is_queued:  # Otherwise nobody is ranked, and the time is saved.
            self._usage.add(visit, now)
            is_over = now - law.refused_at > 2 * self._long_wait()
            self._refused_share *= 0 if is_over else 1 - 1 / _REMEMBERED_CALLS

    def _write_off(self, now: float) -> None:
        """Calls that far outlast the quickest, such as long polls, are in no queue. They must not fill the limit."""
        self._next_write_off, oldest = now + _OVERDUE / 8, now - max(_OVERDUE, 10 * self.law.quickest)
        for visit in list(itertools.takewhile(lambda visit: visit.started < oldest, self._counted)):
            del self._counted[visit]
            self.law.end(visit, now, is_done=False)
            self.overdue += 1
        self._fill(now)

    def _refuse(self, visit: Visit, now: float) -> None:
        visit.state, self.law.refused_at = REFUSED, now
        self._refused_share += (1 - self._refused_share) / _REMEMBERED_CALLS

    def _seat(self, visit: Visit, arrived: float, now: float) -> None:
        visit.state, visit.arrived, visit.rank = WAITING, arrived, self._usage.rank(visit)
        self.law.waiting += 1
        self.time_left(self._room.add(visit, self._is_standing()), now)  # It refuses the lane's oldest, if that is due.
        self._fill(now)

    def _unseat(self, visit: Visit) -> None:
        self._room.remove(visit)
        self.law.waiting -= 1

    def _fill(self, now: float) -> None:
        law = self.law
        while law.waiting and law.in_flight < law.limit:
            visit = self._room.take_turn(self._is_standing())
            if self.time_left(visit, now) > 0:
                self._unseat(visit)
                self._admit(visit, now)
                visit.wake()

    def _is_standing(self) -> bool:
        """Whether the queue will not clear in time. The newest then go first, since their clients are still there."""
        law = self.law
        # The throughput is low after a quiet spell, and the latency is high just after a queue.
        capacity = max(law.throughput, law.limit / (law.latency or 1e-6))
        served_in_time = law.limit if law.doubt else capacity * self._long_wait()
        return self._refused_share > _FEW or law.waiting > served_in_time

    def _long_wait(self) -> float:
        if self._max_wait is not None:
            return self._max_wait
        return min(max(_LONG_WAIT, 2 * self.law.occupancy), self.law.ceiling)

    def _allowed_wait(self, rank: float, now: float) -> float:
        """The more that are being refused, the shorter it is for those who rank last."""
        if self.law.doubt and self._max_wait is None:
            return self.law.doubt
        long = self._long_wait()
        short = min(long / 2, max(_SHORT_WAIT, self.law.occupancy) if self._max_wait is None else long)
        # Other workers may be refusing, and so hide the need from this one.
        stood_for = now - self._queue_began if self._is_queued else 0
        pressure = min(1, max(self._refused_share / _MANY, stood_for / _LONG_STANDING - 1)) * rank
        return float(long ** (1 - pressure) * short**pressure)

    def _is_stale(self, visit: Visit, now: float, held_up: float) -> bool:
        """Only a queue that stands is cut. The one that a single stall leaves clears by itself."""
        if not self._is_queued:
            self._queue_began = now
        # If no call has ended during its wait, it was behind none: a pause held it up, or slow middleware.
        self._is_queued = held_up > NO_QUEUE and now - held_up <= max(self._left_at, self.law.refused_at)
        allowed = self._allowed_wait(self._usage.rank(visit), now)
        if self._max_wait is not None:
            return held_up > max(allowed, NO_QUEUE)
        is_standing = self._is_queued and (self._refused_share > 0 or now - self._queue_began > self._long_wait())
        return is_standing and held_up > allowed + max(_SHORT_WAIT, self.law.occupancy)
