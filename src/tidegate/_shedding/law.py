"""The control law: how many calls may be in flight, found from how long they take.

A queue and a backend that has merely become slow look alike from outside, so the law experiments before it believes.

    watching --latency climbs with the calls in flight--> searching --halving no longer helps--> holding

Watching sets no limit. Searching halves the limit for as long as calls get quicker, and so finds how long a call takes
with no queue. Holding allows enough calls for that time and a short queue, until nobody is being refused.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_ROUND_CALLS, _ROUND_SECONDS = 8, 0.01  # A round has at least both.
_MOST_ROUND_CALLS = 4096  # For a clock that stands still.
_WORTH_A_LIMIT = 0.2  # Seconds that the calls in flight would take to end.
_QUICK_TO_TEST = 1  # Seconds a call. A search on slower ones holds calls up for long, and so needs more evidence.
_LEAST_DOUBT = 10  # Seconds.
_COHORT_CALLS = 12


class Round(NamedTuple):
    """Some calls that ended one after another."""

    calls: int
    seconds: float
    latency: float  # The mean.
    quickest: float
    level: float  # How many were in flight when one of them began, on average.

    @property
    def throughput(self) -> float:
        return self.calls / self.seconds


class Sample:
    """One call, as the law sees it."""

    __slots__ = ("cohort", "level", "started")
    started: float
    level: int  # How many were in flight once it had started.
    cohort: Cohort | None


class Cohort:
    """Calls that began under one limit. To wait for them all keeps the quick ones from speaking for the slow."""

    calls = unfinished = 0
    total = squares = 0.0  # Of the latencies.
    last_start = 0.0

    def close(self, now: float) -> Latency:
        """A call that has yet to end counts with the least that it can have taken."""
        age = now - self.last_start
        mean = (self.total + self.unfinished * age) / self.calls
        variance = (self.squares + self.unfinished * age * age) / self.calls - mean * mean
        return Latency(max(mean, 1e-6), math.sqrt(max(0, variance)), self.calls)


class Latency(NamedTuple):
    mean: float
    deviation: float
    calls: float  # That it was measured on.

    def is_below(self, other: Latency, share: float, errors: float) -> bool:
        """Whether it is under that share of the other, and also that many standard errors under it."""
        error = math.sqrt(self.deviation**2 / self.calls + other.deviation**2 / other.calls)
        return self.mean < min(share * other.mean, other.mean - errors * error)

    def updated_by(self, new: Latency) -> Latency:
        """The more that calls differ from each other, the more of the past is kept."""
        if self.is_below(new, 0.5, errors=3) or new.is_below(self, 0.5, errors=3):
            return new
        kept = min(self.calls, 2 * new.calls, 4 + 20 * (self.deviation / self.mean) ** 2)
        share = new.calls / (kept + new.calls)
        variance = self.deviation**2 + share * (new.deviation**2 - self.deviation**2)
        return Latency(self.mean + share * (new.mean - self.mean), math.sqrt(variance), kept + new.calls)


class Law:
    """With a fixed limit it only measures. Whoever enforces the limit keeps `waiting` and `refused_at` up to date."""

    def __init__(self, now: float, limit: int | None = None, ceiling: float = math.inf) -> None:
        self.limit: float = limit or math.inf
        self.ceiling = ceiling  # On the latency.
        self.epoch = 0.0  # Added to the time, it gives one on which all machines agree.
        self.in_flight = self.waiting = 0
        self.refused_at = -math.inf
        self.doubt = 0.0  # While the limit is only an experiment, how long a call should wait for its result.
        self.throughput = self.quickest = 0.0  # Of the latest round.
        self.latency = 0.0  # The mean of about the last hundred calls.
        self.occupancy = 0.0  # How long the call that has a place usually keeps it. Long calls count for more.
        self.cohort: Cohort | None = None  # The one that new calls join.
        self._phase: Watching | Searching | Holding | None = None if limit else Watching(self)
        self._latencies: list[float] = []
        self._levels = 0
        self._round_ends = now + _ROUND_SECONDS  # At the soonest.
        self._in_flight_before = 0  # When the round began.
        self._mean_square = 0.0

    def begin(self, call: Sample, now: float) -> None:
        self.in_flight = call.level = self.in_flight + 1
        call.started = now
        call.cohort = cohort = self.cohort
        if cohort:
            cohort.calls += 1
            cohort.unfinished += 1
            cohort.last_start = now

    def end(self, call: Sample, now: float, is_done: bool) -> None:
        """One that `is_done` has ended its work, and so tells how long that takes."""
        self.in_flight -= 1
        latency = now - call.started
        if cohort := call.cohort:
            cohort.unfinished -= 1
            cohort.total += latency
            cohort.squares += latency * latency
        if not is_done:
            return
        latencies = self._latencies
        latencies.append(latency)
        self._levels += call.level
        if (now >= self._round_ends and self._has_enough()) or len(latencies) >= _MOST_ROUND_CALLS:
            latest = self._end_round(now)
            if isinstance(self._phase, Watching | Searching):
                self._phase = self._phase.after_round(now, latest)
        if self.limit < math.inf and isinstance(self._phase, (Searching, Holding)):
            self._phase = self._phase.after_call(now)

    def _has_enough(self) -> bool:
        """In a rush, it does not wait for a whole round."""
        is_rush = self.in_flight >= self._in_flight_before + 2 * _ROUND_CALLS
        return len(self._latencies) >= (_ROUND_CALLS // 2 if is_rush else _ROUND_CALLS)

    def _end_round(self, now: float) -> Round:
        latencies, calls = self._latencies, len(self._latencies)
        seconds = max(now - self._round_ends + _ROUND_SECONDS, 1e-6)
        latest = Round(calls, seconds, sum(latencies) / calls, min(latencies), self._levels / calls)
        share = min(1, max(calls / 100, seconds)) if self.latency else 1
        self.latency += share * (latest.latency - self.latency)
        self._mean_square += share * (math.hypot(*latencies) ** 2 / calls - self._mean_square)
        self.occupancy = self._mean_square / self.latency if self.latency else 0
        self.throughput, self.quickest = latest.throughput, latest.quickest
        self._latencies, self._levels = [], 0
        self._round_ends, self._in_flight_before = now + _ROUND_SECONDS, self.in_flight
        return latest


class Watching:
    """There is no limit. It suspects a queue when latency leaps, or when it keeps pace with the calls in flight."""

    def __init__(self, law: Law) -> None:
        self._law = law
        self._usual = 0.0  # The latency of the last few seconds.
        self.calm = 0.0  # The same, but slow to rise, so that a growing queue does not raise it.
        self._all_calls = 0
        self._mark: Round | None = None  # The round in which the calls in flight last doubled.
        self._latency_at_mark = 0.0
        self._calls, self._seconds = 0, 0.0  # Since then.
        self._evidence = 0  # Of a queue, in points. Three are enough.
        self.resume(0)

    def resume(self, excused: float) -> Watching:
        """After a false alarm, a leap is measured from the latency that has been excused."""
        self._excused = excused
        self._law.limit, self._law.cohort, self._law.doubt = math.inf, None, 0
        return self

    def after_round(self, now: float, latest: Round) -> Watching | Searching:
        law = self._law
        self._weigh(latest)
        if latest.latency < self._excused / 2:
            self._excused = 0
        is_sudden = 0 < 1.35 * max(self._usual, self._excused) < latest.quickest and latest.latency < _QUICK_TO_TEST
        is_too_slow = latest.latency > law.ceiling and self._evidence
        has_backlog = law.in_flight > max(_ROUND_CALLS, latest.throughput * min(_WORTH_A_LIMIT, law.ceiling))
        if has_backlog and (is_sudden or is_too_slow or self._evidence >= 3):
            return Searching(law, latest, self)
        self._all_calls += latest.calls
        self._usual += min(1, max(latest.calls / self._all_calls, latest.seconds / 2)) * (latest.latency - self._usual)
        self.calm = min(self._usual, self.calm * (1 + latest.seconds / 10) or 1.5 * latest.quickest)
        return self

    def _weigh(self, latest: Round) -> None:
        """When the calls in flight double, room shows as more throughput, and a queue as more latency."""
        self._calls += latest.calls
        self._seconds += latest.seconds
        latest = latest._replace(calls=self._calls, seconds=self._seconds)
        mark = self._mark
        if not mark or latest.level < mark.level / 2:
            self._evidence = 0
        elif latest.quickest > 1.5 * mark.latency and self._law.in_flight >= 2 * mark.level + 4:
            self._evidence += 2  # Every call was slower, as behind one queue.
        elif latest.level < 2 * mark.level + 4:
            return
        elif latest.throughput >= 1.4 * mark.throughput:
            self._evidence = 0
        else:
            self._evidence = max(0, self._evidence + (1 if self._law.latency > 1.4 * self._latency_at_mark else -1))
        self._mark, self._latency_at_mark = latest, self._law.latency
        self._calls, self._seconds = 0, 0


class Searching:
    """It holds the calls in flight where they are for one cohort, and then lowers them until the latency is steady."""

    def __init__(self, law: Law, suspect: Round, watching: Watching) -> None:
        self._law, self._suspect, self._watching = law, suspect, watching
        law.limit = self._first_limit = law.in_flight + 1
        law.doubt = max(_LEAST_DOUBT, 4 * suspect.latency)
        law.cohort = self._first = self._previous = self._latest = Cohort()
        self._calls, self._seconds = 0, 0.0
        self._cohort_size = max(_COHORT_CALLS, suspect.throughput / 16)
        self._best_throughput = 0.0
        self._was_steady = False

    def after_round(self, now: float, latest: Round) -> Watching | Searching:
        """A backend that has only become slow ends no calls for a while, and then catches up with the arrivals."""
        self._calls += latest.calls
        self._seconds += latest.seconds
        growth = self._law.in_flight + self._law.waiting - self._first_limit
        has_caught_up = growth < self._calls / 2 and self._calls / self._seconds > 1.5 * self._suspect.throughput
        return self._watching.resume(latest.latency) if has_caught_up and self._previous is self._first else self

    def after_call(self, now: float) -> Watching | Searching | Holding:
        law, cohort = self._law, self._latest
        if not law.waiting and law.in_flight < law.limit // 2:
            return Watching(law)
        if cohort.calls < self._cohort_size:
            return self
        law.cohort = None
        if cohort is self._first:
            return self._try(law.limit / 3)
        latency, previous, first = cohort.close(now), self._previous.close(now), self._first.close(now)
        if cohort.unfinished and now - cohort.last_start < max(2 * _WORTH_A_LIMIT, 4 * latency.mean):
            return self
        if latency.is_below(first, 0.6, errors=3):
            law.doubt = 0
        self._best_throughput = max(self._best_throughput, law.limit / latency.mean)
        if latency.mean > 1.25 * self._watching.calm:
            if law.limit > 1 and latency.is_below(previous, 0.75, errors=1.5):
                self._was_steady = False
                return self._try(law.limit / 2)
            # If its calls were much alike, one steady step may be the top of a queue that other workers have built.
            was_steady, self._was_steady = self._was_steady, not previous.is_below(latency, 0.75, errors=1.5)
            if not (was_steady and self._was_steady) and latency.deviation < latency.mean / 2:
                return self._try(law.limit)
        if latency.mean > 0.6 * first.mean:  # There seems to be room.
            law.limit, self._best_throughput = self._first_limit, self._first_limit / latency.mean
        return Holding(law, now, latency, self._best_throughput)

    def _try(self, limit: float) -> Searching:
        self._law.limit = max(1, round(limit))
        self._previous = self._latest
        self._law.cohort = self._latest = Cohort()
        return self


class Holding:
    """The limit is the throughput times a target latency. Where there is room, that makes it grow at each step.

    The target follows the latency with no queue, which is measured in short dips of the limit. Dips begin at round
    times, so that workers which share a backend dip together. Alone, each would take the others' queue for the
    backend's own speed, and they would outbid each other.
    """

    def __init__(self, law: Law, now: float, unqueued: Latency, throughput: float) -> None:
        self._law, self._unqueued, self._throughput, self._began = law, unqueued, throughput, now
        self._least = law.limit / 2  # Below this, only a dip can tell whether a lower limit still helps.
        self._most = 4 * law.limit  # For the next step.
        self._steps = 0
        self._dip: Cohort | None = None
        self._plan_dip(now)
        self._aim(now)

    def _plan_dip(self, now: float) -> None:
        period = 2.0 ** math.ceil(math.log2(max(1, 12 * self._law.occupancy)))
        self._dip_begins = now + period - (now + self._law.epoch) % period
        self._dip_length, self._is_dipping = period / 8, False

    def _aim(self, now: float) -> None:
        mean, deviation, _ = self._unqueued
        self._target = min(mean + max(mean / 2, deviation, 0.02), max(self._law.ceiling, 1.2 * mean))
        self._law.limit = int(min(max(self._throughput * self._target, self._least), self._most)) + 1
        self._most = 2 * self._law.limit
        self._calls, self._step_began, self._was_full = 0, now, False

    def after_call(self, now: float) -> Watching | Holding:
        law = self._law
        if not law.waiting and now - max(self._began, law.refused_at) > max(3, 10 * self._unqueued.mean):
            return Watching(law)
        if self._dip and (not self._dip.unfinished or now >= self._dip_begins):
            self._unqueued, self._dip = self._unqueued.updated_by(self._dip.close(now)), None
        if now >= self._dip_begins:
            self._go_through_dip(now)
        else:
            self._count(now)
        return self

    def _go_through_dip(self, now: float) -> None:
        """Its first half lets every worker's queue drain, and the calls of the second are measured."""
        law, progress = self._law, (now - self._dip_begins) / self._dip_length
        if not self._is_dipping:
            law.limit, self._is_dipping = max(1, round(0.8 * self._throughput * self._unqueued.mean)), True
            self._least = law.limit / 2
        # If no call has got in, it goes on only for a backend that has become much slower.
        if law.cohort and progress >= 1 and (law.cohort.calls or law.latency < 2 * self._target):
            self._dip, law.cohort = law.cohort if law.cohort.calls else None, None
            self._plan_dip(now)
            self._aim(now)
        elif progress >= 0.5:
            law.cohort = law.cohort or Cohort()

    def _count(self, now: float) -> None:
        law, seconds = self._law, now - self._step_began
        self._calls += 1
        self._was_full = self._was_full or law.waiting > 0
        if self._calls >= max(2 * _ROUND_CALLS, 2 * law.limit) and seconds >= self._target:
            self._throughput = max(self._calls / seconds, 0 if self._was_full else self._throughput)
            self._steps += 1
            if self._steps > 5:  # Had there been room, nobody would be waiting by now.
                law.doubt = 0
            self._aim(now)
