"""How many calls may be in flight. The load shedder's law judges by latency, and a ceiling by signs of overload."""

import math
from collections import deque

from .._shedding.law import Law, Sample

UNTOLD, SERVED, OVERLOADED, TIMED_OUT = range(4)  # What a call's end shows of the server's load.

_STALL = 10  # Seconds with no call begun, after which one more may go. Its caller may be holding a stream open.
_GROWTH = 0.12  # Of the ceiling at each success, for each turn of all its places since a refusal lowered it.
_SAFE, _SAFER = 0.75, 0.55  # The share of a timeout that calls may take: at first, and once that was too much.
_FEW_PLACES = 8  # With fewer, the ceiling grows as with so many, or most calls would be probes.
_AVERAGED = 8  # Calls, over which the level and the latency are smoothed.
_RECENT = 64  # Calls.
_RUN = 8  # So many refusals in a row are no chance.


class Attempt(Sample):
    __slots__ = ("served_before", "was_refused")
    served_before: int
    was_refused: bool


class Load:
    def __init__(self, now: float) -> None:
        self.law, self._ceiling = Law(now), math.inf
        self._recent: deque[Attempt] = deque(maxlen=_RECENT)
        self._served = self._served_at_cut = 0
        self._room = math.inf  # The calls that the server was serving, when it was found to be full.
        self._in_time = 0.0  # The seconds that calls may take, if a timeout is what the ceiling keeps clear of.
        self._level = self._latency = 0.0  # Of the last few calls that were served.

    def wait(self, now: float, has_quotas: bool) -> tuple[float, str]:
        """A server that states quotas has room for them, so its latency is not of our making."""
        law = self.law
        if law.in_flight + 1 <= self._ceiling and (has_quotas or law.in_flight < law.limit):
            return 0, ""
        law.refused_at = now
        return self._recent[-1].started + max(_STALL, law.latency) - now, "the server is overloaded"

    def start(self, now: float) -> Attempt:
        call = Attempt()
        call.served_before, call.was_refused = self._served, False
        self.law.begin(call, now)
        self._recent.append(call)
        return call

    def open(self, latency: float, timeout: float) -> None:
        """At the first answer, while calls wait for it. A server goes on with those that time out in a rush."""
        if latency < timeout / 2:
            self._ceiling = min(self._ceiling, max(self.law.in_flight, _SAFE * timeout / max(latency, 1e-3)))
            self._in_time = _SAFE * timeout

    def finish(self, call: Attempt, now: float, outcome: int) -> None:
        is_typical = self._served >= min(self.law.in_flight, _RECENT)  # Of the first calls, the quick ones end first.
        self.law.end(call, now, is_done=outcome == SERVED and is_typical)
        latency, served_meanwhile = now - call.started, self._served - call.served_before
        if outcome == SERVED:
            self._served += 1
            if self._ceiling < math.inf:
                self._grow(call.level, latency)
        elif outcome == TIMED_OUT and served_meanwhile < 1.25 * call.level:
            # It is not one slow call: the server cannot get through so many in that time.
            self._ceiling, self._in_time = max(2, min(self._ceiling, served_meanwhile / 2)), _SAFER * latency
        elif outcome == OVERLOADED:
            call.was_refused = True
            self._heed_refusal(call)

    def _grow(self, level: int, latency: float) -> None:
        if not self._in_time:
            self._ceiling += _GROWTH * (self._served - self._served_at_cut) / max(_FEW_PLACES, self._room)
            return
        calls = min(level, _AVERAGED)  # At most one turn of the places, or a low ceiling would be slow to rise.
        self._level += (level - self._level) / calls
        self._latency += (latency - self._latency) / calls
        fitting = self._in_time * self._level / max(self._latency, 1e-6)  # By Little's law.
        proven = self._in_time / max(latency, 1e-6)  # What this call's own place can serve in time.
        self._ceiling += max(0.25 / self._ceiling, min(fitting - self._ceiling, proven))

    def _heed_refusal(self, call: Attempt) -> None:
        """Refusals may come by chance, and then fewer calls would meet them just as often."""
        refusals, in_flight = bytes(each.was_refused for each in self._recent), self.law.in_flight
        is_run = b"\1" * min(_RUN, max(3, len(refusals))) in refusals[-3 * _RUN :]
        is_in_burst = self._room < math.inf and self._served == self._served_at_cut
        if is_run or is_in_burst or self._contrast(in_flight) > 3.5:
            self._room = max(1, in_flight)
        elif call.level <= self._room < math.inf and sum(refusals) >= _RUN and self._contrast(self._room) < 1:
            self._room = self._ceiling = math.inf
        if self._room < math.inf:
            self._ceiling, self._served_at_cut, self._in_time = self._room, self._served, 0

    def _contrast(self, level: float) -> float:
        """By how many standard errors the calls that began above that level were refused more often than the rest."""
        share = sum(call.was_refused for call in self._recent) / len(self._recent)
        above = [call.was_refused for call in self._recent if call.level > level]
        variance = share * (1 - share) * len(above) * (1 - len(above) / len(self._recent))
        return (sum(above) - share * len(above)) / math.sqrt(variance) if variance else 0
