"""A level that drains. A cost of 1 raises it by `period`, and it falls by `amount` each microsecond."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._numbers import HORIZON, MAX_USAGE, NEVER

if TYPE_CHECKING:
    from .._limits import Limit


def _level(limit: Limit, state: int | None, at: int, t: int) -> int:
    level = state - (t - at) * limit.amount if state else 0
    return level if level > 0 else 0


def _time_to_drain(limit: Limit, level: int) -> int:
    if level <= 0:
        return 0
    return -(-level // limit.amount) if level <= HORIZON * limit.amount else NEVER


def _empty_at(limit: Limit, level: int, t: int) -> int:
    wait = _time_to_drain(limit, level)
    return t + wait if wait < NEVER else NEVER


def room(limit: Limit, state: int | None, at: int, t: int) -> int:
    return limit.capacity + -_level(limit, state, at, t) // limit.period


def wait(limit: Limit, state: int | None, at: int, t: int, cost: int) -> int:
    return _time_to_drain(limit, _level(limit, state, at, t) + (cost - limit.capacity) * limit.period)


def delay(limit: Limit, state: int | None, at: int, t: int) -> int:
    """How long a queue holds what arrives now."""
    return _time_to_drain(limit, _level(limit, state, at, t) + (1 - limit.undelayed) * limit.period)


def charge(limit: Limit, state: int | None, at: int, t: int, cost: int) -> tuple[int, int, int]:
    level = min(_level(limit, state, at, t) + cost * limit.period, MAX_USAGE * limit.period)
    return level, _empty_at(limit, level, t), t


def refund(limit: Limit, state: int, at: int, t: int, amount: int, mark: int) -> tuple[int, int] | None:
    # What has drained since the charge may already have been spent by someone else.
    # A queue gives nothing back, because later arrivals have been given their times.
    safe = amount * limit.period - (t - mark) * limit.amount
    if safe <= 0 or limit.undelayed:
        return None
    level = max(0, _level(limit, state, at, t) - safe)
    return level, _empty_at(limit, level, t)
