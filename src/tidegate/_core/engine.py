"""What each operation does with the cells of its keys.

A store takes its lock, reads its clock and calls `visit`. Rules that hold for every kernel live here:
all or nothing, blocks, freshness and clocks that step back. `_native/engine.h` is the twin.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from .kernels import bucket, ledger
from .keys import Canonical
from .limits import Limit
from .messages import (
    AMEND,
    BLOCK,
    DONE,
    HIT,
    NOT_RECORDED,
    PEEK,
    RENEW,
    RESET,
    SETTLE,
    TAKE,
    UNBLOCK,
    Call,
    Grant,
    Result,
    is_admitted,
)
from .numbers import NEVER

_SPARE_SHARE = 8  # A TAKE gets at most one part in this many of what is left, so that other processes find room.


class Cell:
    """What a store keeps for one limit and key."""

    __slots__ = ("at", "blocked_until", "clock", "expires", "generation", "inexact_until", "state")

    def __init__(self) -> None:
        self.state: Any = None  # The kernel's.
        self.at = 0  # When the state was written.
        self.expires = 0  # From then on the key is fresh, whatever the state says.
        self.blocked_until = 0
        self.inexact_until = 0  # Until then the state includes other keys' usage. It is NEVER in an overflow cell.
        self.generation = 0  # Differs after each fresh start, so that an old receipt cannot refund a new charge.
        self.clock = 0  # The number of the clock that these times are on.

    @property
    def is_overflow(self) -> bool:
        """Whether it is shared by the keys that found a table full."""
        return self.inexact_until == NEVER


BLANK = Cell()


class Cells(Protocol):
    def find(self, limit: Limit, key: Canonical) -> Cell:
        """The cell to judge the key by, which may be BLANK. It is only read."""

    def claim(self, limit: Limit, key: Canonical, now: int) -> Cell:
        """The cell to write the key's state to. It holds what `find` showed."""

    def new_generation(self) -> int:
        """A number above 0 that this key has not had before."""


def visit(cells: Cells, operation: int, calls: Sequence[Call], now: int) -> list[Result]:
    charging = operation == HIT
    if not charging and operation != PEEK:
        if operation == TAKE:
            return _take(cells, calls, now)
        if operation == AMEND:
            return _amend(cells, calls, now)
        return [_CHANGES[operation](cells, call, now) for call in calls]
    if len(calls) == 1:
        return [decide(cells, calls[0], now, charging)]
    results = [decide(cells, call, now, False) for call in calls]
    if charging and is_admitted(results):
        for index, call in enumerate(calls):
            if call.cost:
                results[index] = _charge(cells, call, now, results[index].remaining, results[index].delay)
    return results


def decide(cells: Cells, call: Call, now: int, charging: bool, own: Cell | None = None) -> Result:
    """One limit's answer. A wait runs from `now`, even if the clock has stepped back, and ends with the state.

    `own` is the key's cell, if the caller has it and need not claim it.
    """
    limit, need = call.limit, call.cost - call.overdraft
    cell = own or cells.find(limit, call.key)
    room = limit.capacity
    wait = NEVER if need > room else 0
    reset = delay = 0
    if now < cell.expires:
        t = now if now > cell.at else cell.at
        reset = cell.expires - now if cell.expires < NEVER else NEVER
        room, lacking_for = limit.kernel.look(limit, cell.state, cell.at, t, 0 if wait else need)
        if need and not wait:
            if lacking_for:
                wait = lacking_for + t - now if lacking_for + t - now < reset else reset
            elif limit.leaky_burst and (
                delay := bucket.wait_for_level(limit, cell.state, cell.at, t, limit.leaky_burst - 1)
            ):
                delay = delay + t - now if delay + t - now < reset else reset
                if delay > call.max_delay:
                    wait, delay = delay - call.max_delay, 0
    if charging and need and not wait and now >= cell.blocked_until:
        return _charge(cells, call, now, room, delay, own)

    if room >= limit.capacity:
        reset = 0
    elif limit.kernel is bucket:  # It empties sooner than it was due to if the rate has been raised.
        reset = min(reset, bucket.wait_for_level(limit, cell.state, cell.at, t, 0) + t - now)
    if now < cell.blocked_until:
        left = cell.blocked_until - now
        result = Result(wait=max(wait, left), reset=max(reset, left), blocked_for=left)
    else:
        result = Result(room if room > 0 else 0, wait, reset, delay)
    result.used, result.degraded = limit.capacity - room, now < cell.inexact_until
    return result


def _take(cells: Cells, calls: Sequence[Call], now: int) -> list[Result]:
    results = [decide(cells, call, now, False) for call in calls]
    if not is_admitted(results):
        return [Grant(result, 0) for result in results]
    grants: list[Result] = []
    for call, result in zip(calls, results, strict=True):
        taken = max(0, min(call.spare, (result.remaining - call.cost) // _SPARE_SHARE))
        if call.cost + taken:
            whole = Call(call.limit, call.key, call.cost + taken)
            lateness = call.lateness if taken else 0
            result = _charge(cells, whole, now, result.remaining + taken, result.delay, lateness=lateness)
        grants.append(Grant(result, taken))
    return grants


def _charge(
    cells: Cells, call: Call, now: int, room: int = 0, delay: int = 0, own: Cell | None = None, lateness: int = 0
) -> Result:
    """The result for a call that found that much room."""
    limit, cost, t = call.limit, call.cost, now
    cell = own or cells.claim(limit, call.key, now)
    if now >= cell.expires:
        cell.state = None
        cell.generation = 0 if cell.is_overflow else cells.new_generation()
    elif now < cell.at:
        t = cell.at
    if lateness:
        cell.state, cell.expires, stamp = ledger.charge(limit, cell.state, cell.at, t, cost, lateness)
    else:
        cell.state, cell.expires, stamp = limit.kernel.charge(limit, cell.state, cell.at, t, cost)
    cell.at = t
    reset = cell.expires - now if cell.expires < NEVER else NEVER
    wait = blocked_for = 0
    room -= cost
    used, degraded = limit.capacity - room, now < cell.inexact_until
    return Result(room if room > 0 else 0, wait, reset, delay, blocked_for, stamp, cell.generation, used, degraded)


def _refund(limit: Limit, cell: Cell, amount: int, receipt: Result, now: int) -> None:
    t = max(now, cell.at)
    if refunded := limit.kernel.refund(limit, cell.state, cell.at, t, amount, receipt.stamp):
        cell.state, expires = refunded
        cell.at, cell.expires = t, expires if expires > t else 0


def _is_current(receipt: Result, cell: Cell, now: int) -> bool:
    """Whether the receipt is for a charge that went into the cell's present state."""
    return receipt.generation != 0 and cell.generation == receipt.generation and now < cell.expires


def _settle(cells: Cells, call: Call, now: int) -> Result:
    limit, key = call.limit, call.key
    if call.cost > 0:
        receipt = _charge(cells, call, now)
        return Result(stamp=receipt.stamp, generation=receipt.generation)
    if _is_current(call.receipt, cells.find(limit, key), now):
        _refund(limit, cells.claim(limit, key, now), -call.cost, call.receipt, now)
    return DONE


def _renew(cells: Cells, call: Call, now: int) -> Result:
    """Moves a ledger's charge to a new expiry. The result is the new receipt, or none if the charge is gone."""
    limit, receipt = call.limit, call.receipt
    cell = cells.find(limit, call.key)
    if not _is_current(receipt, cell, now) or ledger.held(cell.state, max(now, cell.at), receipt.stamp) < call.cost:
        return DONE
    cell = cells.claim(limit, call.key, now)
    stamp = _charge(cells, call, now, own=cell).stamp
    _refund(limit, cell, call.cost, receipt, now)
    return Result(stamp=stamp, generation=receipt.generation)


def _amend(cells: Cells, calls: Sequence[Call], now: int) -> list[Result]:
    """A mark's cell has no state. While it is blocked, its `at` is the highest stamp that has passed through it.

    A mark whose receipt is `CLOSED` has the other calls settled, and any other has them renewed. That is at the cell's
    stamp if it has one, and not at all if it is closed. The mark's result has the stamp that it had before.
    """
    mark, *changes = calls
    cell = cells.claim(mark.limit, mark.key, now)
    if cell.is_overflow:
        return [NOT_RECORDED] * len(calls)
    stamp = cell.at if now < cell.blocked_until else 0
    cell.blocked_until = now + mark.duration
    change = _settle if mark.receipt.stamp == NEVER else _renew
    results = [Result(stamp=stamp)]
    for call in changes:
        receipt = call.receipt.replace(stamp=stamp or call.receipt.stamp)
        results.append(DONE if stamp == NEVER else change(cells, call.replace(receipt=receipt), now))
    cell.at = max(result.stamp for result in [mark.receipt, *results])
    return results


def _block(cells: Cells, call: Call, now: int) -> Result:
    cell = cells.claim(call.limit, call.key, now)
    if cell.is_overflow:
        return NOT_RECORDED
    cell.blocked_until = max(cell.blocked_until, now + call.duration)
    return DONE


def _reset(cells: Cells, call: Call, now: int) -> Result:
    cell = cells.find(call.limit, call.key)
    if cell is not BLANK and not cell.is_overflow:
        cell = cells.claim(call.limit, call.key, now)
        cell.state = None
        cell.expires = cell.blocked_until = cell.inexact_until = 0
    return DONE


def _unblock(cells: Cells, call: Call, now: int) -> Result:
    if cells.find(call.limit, call.key).blocked_until:
        cells.claim(call.limit, call.key, now).blocked_until = 0
    return DONE


_CHANGES = {SETTLE: _settle, RENEW: _renew, BLOCK: _block, RESET: _reset, UNBLOCK: _unblock}
