"""Holds calls back where the server states no limit: at the start, in a pause, and after refusals. Times are seconds.

At each refusal the quota is empty, so what was admitted between two of them is what it gives in that time. Calls go a
little slower than that, and then ever faster until the next. Time in which none could go is made up for afterwards.
"""

import math
from collections import deque
from typing import NamedTuple

_FIRST_CALLS = 4
_CUT, _CUT_IF_TOLD = 0.68, 0.85  # A server that names the pause has shown just when the quota was empty.
_GROWTH = 0.00004  # Of the pace at each call, for each call since the last refusal.
_MOST_GROWTH = 0.05
_RECOVERS_IN = 150  # By time alone, so that a slow pace grows too.
_SAMPLE = 30  # Calls, over which a pace is measured if there have been so many.
_LAPSES_AFTER = 60  # Of holding no call back.
_LONGEST_GUESSED_PAUSE = 4


class _Empty(NamedTuple):
    until: float
    admitted: int  # So far.


class Slowdown:
    def __init__(self) -> None:
        self.interval = 0.0  # Between calls. At 0 there is no pacing.
        self.paused_until = self._next_call = -math.inf
        self._admitted = 0  # A call counts until it is refused.
        self._sent: deque[float] = deque(maxlen=_SAMPLE)
        self._empties: deque[_Empty] = deque(maxlen=_SAMPLE)
        self._refused_since = 0.0  # With no call admitted in between.
        # So many go blind, at first and after a refusal. Until one is answered, the number doubles each second.
        self._blind, self._blind_from = _FIRST_CALLS, _Empty(math.inf, 0)

    def wait(self, now: float) -> tuple[float, str]:
        if now < self.paused_until:
            return self.paused_until - now, "the server has called for a pause"
        if self.interval and now < self._next_call:
            return self._next_call - now, "the pace was cut after a refusal"
        if 0 < self._blind <= (gone := self._admitted - self._blind_from.admitted):
            return self._blind_from.until + math.log2((gone + 1) / self._blind) - now, "the server has yet to answer"
        return 0, ""

    def pause(self, until: float) -> None:
        self.paused_until = max(self.paused_until, until)

    def start(self, interval: float, now: float) -> None:
        self.interval, self._next_call, self._refused_since = interval, now, now
        self._empties = deque([_Empty(now, self._admitted)], _SAMPLE)

    def charge(self, now: float) -> None:
        if not self._admitted:
            self._blind_from = _Empty(now, 0)
        self._admitted += 1
        self._sent.append(now)
        if self.interval and now - max(self._next_call, self.paused_until) > _LAPSES_AFTER:
            self.interval = 0
        if self.interval:
            self._next_call += self.interval
            growth = _GROWTH * (self._admitted - self._empties[-1].admitted) + self.interval / _RECOVERS_IN
            self.interval /= 1 + min(growth, _MOST_GROWTH)

    def take_back(self) -> None:
        self._admitted -= 1
        self._next_call -= self.interval

    def note_answer(self, sent: float) -> bool:
        """Whether it is the very first."""
        is_first = self._blind == _FIRST_CALLS
        if sent >= self._blind_from.until - 0.001:
            self._blind = 0
        return is_first

    def refuse(self, sent: float, now: float, stated: float | None) -> None:
        """Of a call that has been taken back."""
        if not self.interval:
            kept = (now - self._sent[0]) / len(self._sent)  # It may be long only because there was little to do.
            self.start(min(max(1e-4, kept / _CUT), 1), now)
            self.pause(now + (stated or 1))
        elif sent < self._empties[-1].until:  # It went before the last refusal was heard of.
            self.pause(now + (stated or 0))
        else:
            if self._admitted > self._empties[-1].admitted:
                self._empties.append(self._empties[-1])
                self._refused_since = self._next_call = now
            self.pause(now + (stated or min(max(self.interval, now - self._refused_since), _LONGEST_GUESSED_PAUSE)))
        last = self._empties[-1] = _Empty(self.paused_until, self._admitted)
        self._blind, self._blind_from = 1, last
        first = next((each for each in reversed(self._empties) if each.admitted <= last.admitted - _SAMPLE), None)
        first = first or self._empties[0]
        if (calls := last.admitted - first.admitted) > 0:
            allowed = calls * _CUT_IF_TOLD + 1 if stated else calls * _CUT
            self.interval = max(1e-4, (last.until - first.until) / allowed)
