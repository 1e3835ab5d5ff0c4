"""What one process knows of one cell, and the share of it that the process may use while the store is away."""

import copy
from bisect import bisect_left
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeAlias

from ..._core.engine import Cell, visit
from ..._core.kernels import bucket, ledger, weighted
from ..._core.kernels.parameters import Parameters
from ..._core.keys import Canonical
from ..._core.limits import Limit
from ..._core.messages import DONE, PEEK, Call, Result
from ..._core.numbers import NEVER, SECOND

RETRY_SOON = SECOND  # The store is probed at least this often.
_FINER = 2**32  # A bucket's share is counted in units this much smaller, so that its rate can be a fraction.

Answer: TypeAlias = tuple[Result, int, int]  # With the room that was asked for, and when it came.


class LoneCell(Cell):
    """A cell that stands alone."""

    state: Any = None
    at = expires = blocked_until = inexact_until = 0

    def __init__(self) -> None:
        """Most are never written to, so the defaults are the class's."""

    def find(self, limit: Limit, key: Canonical, now: int = 0) -> Cell:
        return self

    claim = find

    def new_generation(self) -> int:
        return 1

    def judge(self, call: Call, limit: Limit, t: int) -> Result:
        return visit(self, PEEK, [Call(limit, call.key, call.need, max_delay=call.max_delay)], t)[0]

    def used(self, limit: Limit, t: int) -> int:
        if t >= self.expires:
            return 0
        return limit.capacity - limit.kernel.look(limit, self.state, self.at, max(t, self.at), 0)[0]

    def change(self, limit: Limit, cost: int, t: int, stamp: int = 0) -> int:
        """A charge, or the refund of the one with that stamp. It gives the stamp, which a ledger takes as given."""
        state = self.state if t < self.expires else None
        t = t if t > self.at else self.at
        if cost < 0:
            if state and (refunded := limit.kernel.refund(limit, state, self.at, t, -cost, stamp)):
                self.state, expires = refunded
                self.at, self.expires = t, expires if expires > t else 0
            return stamp
        if not stamp or limit.kernel is not ledger:
            self.state, self.expires, stamp = limit.kernel.charge(limit, state, self.at, t, cost)
        elif state and stamp < self.expires:  # Replies can overtake each other.
            expiries, sums = state
            if expiries[index := bisect_left(expiries, stamp)] != stamp:
                expiries.insert(index, stamp)
                sums.insert(index, sums[index])
            sums[index + 1 :] = [total + cost for total in sums[index + 1 :]]
        else:
            self.state, self.expires, _ = ledger.charge(_AS_GIVEN, state, self.at, t, cost, stamp - t)
        self.at = t
        return stamp


_AS_GIVEN = Parameters()  # Under it, a ledger takes the lateness of a charge for the time that it counts.
_AS_GIVEN.slots = _AS_GIVEN.period = _AS_GIVEN.phase = 0


class Known(LoneCell):
    """As a cell, it holds the process's own charges. The rest of the usage that it last saw is others'.

    Times are the store's, as nearly as its receipts tell. Others' usage is taken to last until the limit was due to be
    back at its most, since no answer says more.
    """

    is_busy = _was_spent = False
    drains_from = 0  # A bucket's latest counted charge does, since all that was there before it drains first.
    _store_time_ahead = _cost_asked = _others = _others_until = _retry_at = _refused_until = 0
    _own_at_start: int | None = None  # Of the outage.
    _level: LoneCell | None = None  # A bucket's: the whole, and from the start of an outage, that of the share.
    _bucket: Limit  # That share.

    def __init__(self, limit: Limit, key: Canonical) -> None:
        self.limit, self.key = limit, key
        # These three are worked out in batches, or when they are needed, which is seldom.
        self.latest: Answer | None = None
        self.latest_charge: Answer = DONE, 0, 0
        self.charges: list[tuple[int, int]] = []  # The stamp and the cost of each.

    @property
    def is_spent(self) -> bool:
        if not self.latest:
            return self._was_spent
        answer, _, _ = self.latest
        return bool(answer.wait or answer.used >= self.limit.capacity)

    def time(self, now: int) -> int:
        """The store's. It first works out what has been noted."""
        if self.charges:
            charges, self.charges = self.charges, []
            self._add_charges(sorted(charges))
        if latest := self.latest:
            self._was_spent, self.latest = self.is_spent, None
            self._digest(*latest)
        return now + self._store_time_ahead

    def _add_charges(self, charges: list[tuple[int, int]]) -> None:
        receipt, _, now = self.latest_charge
        limit = _paced(self.limit) if self.limit.kernel is bucket else self.limit
        t = receipt.stamp - receipt.reset if limit.kernel is ledger else receipt.stamp
        self._store_time_ahead = t - now
        if limit.kernel is not ledger:
            while charges:  # A window at a time.
                end = bisect_left(charges, ((charges[0][0] // limit.period + 1) * limit.period,))
                self.change(limit, sum(map(itemgetter(1), charges[:end])), charges[end - 1][0])
                del charges[:end]
            return
        expiries: list[int] = []
        for stamp, cost in charges:
            if not expiries or stamp < self.expires:
                self.change(limit, cost, t, stamp)
                expiries, sums = self.state
            elif stamp == self.expires:  # This and the next are what `change` would do, and far quicker.
                sums[-1] += cost
            else:
                expiries.append(stamp)
                sums.append(sums[-1] + cost)
                self.expires = stamp

    def _digest(self, answer: Result, cost: int, seen_at: int) -> None:
        used, wait, reset, blocked_for = answer.used, answer.wait, answer.reset, answer.blocked_for
        limit, t = self.limit, seen_at + self._store_time_ahead
        self._cost_asked, self._own_at_start = cost, None
        self.blocked_until = t + blocked_for if blocked_for else 0
        self._others_until, self._retry_at = t + reset, t + (wait or reset)
        self._refused_until = t + wait if wait > blocked_for and not limit.leaky_burst else 0
        if limit.kernel is bucket:
            self._others, self._level = used, LoneCell()
            level = min(used * limit.period, reset * limit.amount or used * limit.period)
            self._level.state, self._level.at, self._level.expires = level * _FINER, t, self._others_until
            return
        self._others = max(0, used - (own := self.used(limit, t)))
        if own > used:  # The store has lost some, or it was reset.
            if limit.kernel is ledger:
                sums = self.state[1]
                sums[:] = [max(total, sums[-1] - used) for total in sums]
            else:
                self.expires = 0
                self.change(limit, used, t)

    def _share(self, limit: Limit, processes: int, t: int) -> Limit:
        """The limit as it applies here: the process's own usage, and its part of the rest."""
        if limit.capacity != self.limit.capacity:
            self._refused_until = 0
        self.limit = limit
        if limit.kernel is bucket:
            return self._share_of_bucket(limit, processes, t)
        if self._own_at_start is None:
            self._own_at_start = self.used(limit, t)
        whole = limit.capacity - (self._others if t < self._others_until else 0)
        return _variant(limit, capacity=max(0, _own_and_part(self._own_at_start, whole, processes)))

    def _share_of_bucket(self, limit: Limit, processes: int, t: int) -> Limit:
        """A bucket that is drained as fast as it is charged shows no usage, so the process's own is its recent pace."""
        if self._own_at_start is not None:
            return self._bucket
        # All processes together can have charged what has drained, and what is still in the bucket.
        own = self.used(_paced(limit), t) * limit.capacity // max(1, limit.capacity + self._others)
        self._own_at_start, token = own, limit.period * _FINER
        capacity = _own_and_part(own, limit.capacity, processes)
        amount = limit.amount * _FINER * capacity // max(1, limit.capacity)
        self._bucket = _variant(limit, capacity=capacity, amount=amount, period=token)
        level = self._level = self._level or LoneCell()
        held = max(0, level.state - max(0, t - level.at) * limit.amount * _FINER) if t < level.expires else 0
        left = limit.capacity * token - held
        if left > 0:
            left = -(left // token // -processes) * token + left % token // processes
        level.state, level.at, level.expires = max(0, capacity * token - left), t, NEVER
        level.change(self._bucket, 0, t)
        return self._bucket

    def decide(self, call: Call, processes: int, now: int) -> Result:
        """It charges nothing."""
        limit, t = call.limit, self.time(now)
        share = self._share(limit, processes, t)
        if limit.kernel is bucket and self._level:
            self._level.blocked_until = self.blocked_until
            result = self._level.judge(call, share, t)
            wait = result.wait if result.wait < NEVER else RETRY_SOON
        else:
            result, others = self.judge(call, share, t), self._others if t < self._others_until else 0
            # If only the share is spent, the store would admit the call, and it may be back at any moment.
            wait = result.wait and self.judge(call, _variant(limit, capacity=max(0, limit.capacity - others)), t).wait
            if others:
                wait = min(wait, max(self._retry_at - t, RETRY_SOON), self._others_until - t)
                result.used, result.reset = result.used + others, max(result.reset, self._others_until - t)
            wait = wait or min(result.wait, RETRY_SOON)
        if call.need >= self._cost_asked and t < self._refused_until < NEVER:
            wait = max(wait, self._refused_until - t)
        result.wait = NEVER if call.need > limit.capacity else max(wait, result.blocked_for)
        result.degraded = result.from_fallback = True
        self._was_spent = result.wait > 0 or result.remaining <= call.cost
        return result

    def count(self, limit: Limit, cost: int, now: int, stamp: int = 0) -> int:
        """A charge or refund of the process's own that no answer of the store's includes. It gives the stamp."""
        t = self.time(now)
        if cost < 0:
            self._refused_until = 0
        if limit.kernel is not bucket:
            return self.change(limit, cost, t, stamp)
        self._level = self._level or LoneCell()
        self.drains_from = self._level.expires
        self._level.change(self.counted_by(limit), cost, t, stamp)
        return self.change(_paced(limit), cost, t, stamp)

    def counted_by(self, limit: Limit) -> Limit:
        """The limit by which the process's own charges wear off."""
        if limit.kernel is not bucket:
            return limit
        if self._own_at_start is not None:
            return self._bucket
        return _variant(limit, amount=limit.amount * _FINER, period=limit.period * _FINER)

    def log_length(self) -> int:
        """Leases are left out, since each must keep its stamp."""
        return len(self.state[0]) if self.state and self.limit.kernel is ledger and not self.limit.leased else 0

    def halve_log(self) -> None:
        """Every other entry is merged into the next, and so counts for a little longer."""
        expiries, sums = self.state
        first = (len(expiries) - 1) % 2
        self.state = expiries[first::2], [sums[0], *sums[first + 1 :: 2]]


def _own_and_part(own: int, whole: int, processes: int) -> int:
    return min(whole, own - (whole - own) // -processes)


@lru_cache(1024)
def _variant(limit: Limit, **changes: Any) -> Limit:
    variant = copy.copy(limit)
    for name, value in changes.items():
        setattr(variant, name, value)
    return variant


@lru_cache(1024)
def _paced(limit: Limit) -> Limit:
    """What counts the charges to a bucket over the time that it takes to drain."""
    drained_in = limit.capacity * limit.period // limit.amount if limit.amount else limit.period
    return _variant(limit, kernel=weighted, period=max(1, drained_in))
