"""This process's copy of one of a server's quotas. Times are seconds.

Each call is charged to the copy as it goes. A response tells what the server had counted when that call arrived. With
the calls that have gone since, that is what the copy should hold, and it is corrected to that.
"""

import math
from typing import NamedTuple

from ._hints import QuotaReport, StatedWait

_USUAL_PERIOD = 60.0
_LONGEST_PERIOD = 32 * 86_400
_LEAST_MARGIN = 0.002  # Of a quota that refills, for calls that take unequal times to arrive.
_ESTIMATES_ERROR = 1.1


class RoundTrip(NamedTuple):
    sent: float
    received: float


class ServerQuota:
    """It comes back all at once, at the end of a window, unless it is known or seen to refill."""

    def __init__(self, first: QuotaReport) -> None:
        self.report, self.refills, self.limit = first, first.refills, 1
        self._end = self._first_end = -math.inf  # Of the window, as last and as first told.
        self._period = _USUAL_PERIOD if first.refills else 0  # The time from empty to full.
        self._held, self._held_at = 0.0, -math.inf
        self._unreported = 0.0  # What has been charged since the call that the report is of.
        self._margin = 0.0  # What is left for calls that we cannot see.

    def held(self, now: float) -> float:
        if self.refills and now > self._held_at:
            self._held, self._held_at = max(0, self._held - (now - self._held_at) * self.limit / self._period), now
        elif not self.refills and now >= self._end:
            self._held, self._unreported, self._end = 0, 0, now + self._period
        return self._held

    def has_room_for(self, cost: float) -> bool:
        """With the greatest margin."""
        return self._held + cost < self.limit / 2

    def is_too_large(self, cost: float) -> bool:
        return bool(self.report.limit) and cost > self.limit * _ESTIMATES_ERROR

    def wait(self, cost: float, now: float, peers: float) -> float:
        """Until the cost fits. Other processes spend `peers` for each unit of ours, and we hear of that only later."""
        # A window's margin is lost, where a bucket's only makes bursts smaller.
        most = self.limit * (min(1, _USUAL_PERIOD / self._period) / 2 if self.refills else 0.03)
        margin = min(most, max(self._margin, 2 * most * _LEAST_MARGIN * self.refills) + peers * cost)
        excess = self.held(now) + min(cost + int(margin + peers * self._unreported), self.limit) - self.limit
        if excess <= 0 or self.is_too_large(cost):  # No wait would help, so the server may as well say so now.
            return 0
        return excess * self._period / self.limit if self.refills else self._end - now

    def charge(self, cost: float, now: float) -> None:
        if not self.is_too_large(abs(cost)):
            self._held, self._unreported = max(0, self.held(now) + cost), max(0, self._unreported + cost)

    def correct(
        self, report: QuotaReport, trip: RoundTrip, since: list[tuple[float, float]], ahead: float, peers: float
    ) -> None:
        """`since` has the time and cost of each later call. Earlier ones that cost `ahead` may have arrived later."""
        is_first, now = self._held_at == -math.inf, max(trip.received, self._held_at)
        expected, unreported, self.report = self.held(now), self._unreported, report
        self.limit = report.limit or max(self.limit, report.remaining + 1)
        if report.reset:
            self._learn_reset(report.reset, trip)
        used = self.limit - max(0, report.remaining - report.rounding // 2)
        self._held, self._held_at, self._unreported = used, trip.sent, 0
        for sent, cost in since:
            self.charge(cost, sent)
        if ahead:
            self._held = self._held + ahead if is_first else min(max(self._held, expected), self._held + ahead)
        if not is_first:  # Later calls may have arrived sooner, and in a window such an error would build up.
            self.allow_for(
                (self.held(now) if self.refills else used) - expected - peers * max(0, unreported - self._unreported)
            )

    def allow_for(self, unseen: float) -> None:
        """That much was used beyond what we had counted. One surprise alone moves the margin little."""
        self._margin = max(0.98 * self._margin, min(4 * unseen, 2 * self._margin + self.limit / 100, self.limit))

    def _learn_reset(self, reset: StatedWait, trip: RoundTrip) -> None:
        seconds, report = min(reset.seconds, _LONGEST_PERIOD), self.report
        is_for_next_call = report.resets_for_next_call and not report.remaining
        if not self.refills:
            if trip.received >= self._first_end - reset.precision:
                self._first_end = trip.received + seconds
            self.refills = trip.sent + seconds > self._first_end + 2 * reset.precision + 0.05  # A window's end stays.
            is_sooner = trip.received + seconds + reset.precision < self._end and not is_for_next_call
            self._end = trip.received + seconds if is_sooner else max(trip.received + seconds, self._end)
            self._period = max(self._period, seconds, 0.001)
        if self.refills and not is_for_next_call:
            # What is used comes back in the time to the reset. In doubt the period is the longer, which is the safer.
            used, in_transit = self.limit - report.remaining, trip.received - trip.sent if reset.is_instant else 0
            least = (seconds - reset.precision) * self.limit / max(1, used + report.rounding // 2)
            most = max(least, self._period)
            if used > report.rounding:
                most = (seconds + reset.precision + in_transit) * self.limit / (used - report.rounding)
            if not least <= self._period <= most:
                self._period = min(most, _LONGEST_PERIOD)
