"""What goes to a store and what comes back. Instants and durations are microseconds.

These are plain classes because a NamedTuple takes twice as long to make and to read. Treat them as immutable.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, Self, TypeAlias

from .clock import ManualClock
from .keys import Canonical
from .limits import Limit
from .numbers import NEVER

HIT, PEEK, SETTLE, RENEW, BLOCK, RESET, UNBLOCK = range(7)
TAKE = 7  # A HIT that also takes spare units. Only prefetch sends it, and only to stores with no fast path.
AMEND = 8  # A SETTLE or a RENEW that is harmless twice. Its first call is a mark: see `_amend` in engine.py.
CHANGES = frozenset({SETTLE, RENEW, BLOCK, RESET, UNBLOCK, AMEND})  # The others are decisions.

CellName: TypeAlias = tuple[bytes, Canonical]  # A limit's scope, and a key.


class _Message:
    __slots__: tuple[str, ...] = ()

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.fields() | changes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.fields().items())})"


class Result(_Message):
    """A store's answer for one limit. That of an admitted call is also the receipt for its charge."""

    __slots__ = (
        "blocked_for", "degraded", "delay", "from_fallback", "generation", "is_merged", "is_unavailable", "reason",
        "remaining", "reset", "stamp", "used", "wait",
    )  # fmt: skip

    def __init__(
        self,
        remaining: int = 0,
        wait: int = 0,
        reset: int = 0,
        delay: int = 0,
        blocked_for: int = 0,
        stamp: int = 0,
        generation: int = 0,
        used: int = 0,
        degraded: bool = False,
        from_fallback: bool = False,
        is_merged: bool = False,
        reason: str | None = None,
        is_unavailable: bool = False,
    ) -> None:
        self.remaining = remaining
        self.wait = wait  # Until this limit would admit the call; 0 if it does now.
        self.reset = reset  # Until the limit is back at its most.
        self.delay = delay  # Until a leaky bucket lets the call leave.
        self.blocked_for = blocked_for
        self.stamp = stamp  # The instant by which the kernel finds the charge again.
        self.generation = generation  # That of the cell that was charged; 0 if nothing can be refunded.
        self.used = used  # It may be above the capacity, and a block does not change it.
        self.degraded = degraded
        self.from_fallback = from_fallback  # It came from `on_error`, and not from the store.
        self.is_merged = is_merged  # A refusal is degraded only in that the key's own entries were merged.
        self.reason = reason  # None unless a block on the list refused it.
        self.is_unavailable = is_unavailable  # It was refused for want of the store, and not for its usage.

    def before(self, later_cost: int) -> Result:
        """A plain copy, as it would be if that much of the cost had not been charged yet."""
        later_cost = min(later_cost, self.used)
        return Result(
            self.remaining + later_cost, self.wait, self.reset, self.delay, self.blocked_for, self.stamp,
            self.generation, self.used - later_cost, self.degraded, self.from_fallback,
        )  # fmt: skip


class Grant(Result):
    """The result of a TAKE. Its receipt covers the spare units too, but `remaining` and `used` leave them out."""

    __slots__ = ("taken",)

    def __init__(self, result: Result, taken: int) -> None:
        for name in Result.__slots__:
            setattr(self, name, getattr(result, name))
        self.taken = taken


Results: TypeAlias = Sequence[Result]

NO_RECEIPT = DONE = Result()
NOT_RECORDED = Result(degraded=True)
CLOSED = Result(stamp=NEVER, generation=1)  # The receipt of a mark under which nothing more is done.


class Call(_Message):
    """One limit's part in a command."""

    __slots__ = ("cost", "duration", "key", "limit", "max_delay", "overdraft", "receipt")
    spare = lateness = 0  # See `TakeCall`.

    def __init__(
        self,
        limit: Limit,
        key: Canonical,
        cost: int = 0,
        receipt: Result = NO_RECEIPT,
        max_delay: int = NEVER,
        duration: int = 0,
        overdraft: int = 0,
    ) -> None:
        self.limit = limit
        self.key = key
        self.cost = cost  # The units to charge. Only SETTLE takes a negative number, which is a refund.
        self.receipt = receipt  # For the charge that SETTLE or RENEW acts on.
        self.max_delay = max_delay  # HIT refuses a leaky bucket's slot that is further off.
        self.duration = duration  # Of a BLOCK, or of a mark.
        self.overdraft = overdraft  # The part of the cost, never all, that a HIT charges whether or not it fits.

    @property
    def need(self) -> int:
        """The room that admits it."""
        return self.cost - self.overdraft

    @property
    def cell(self) -> CellName:
        return self.limit.scope, self.key


class TakeCall(Call):
    __slots__ = ("lateness", "spare")

    def __init__(self, call: Call, spare: int, lateness: int) -> None:
        super().__init__(call.limit, call.key, call.cost, max_delay=call.max_delay)
        self.spare = spare  # The most units to take beyond the cost.
        self.lateness = lateness  # If any are taken, a ledger counts the whole charge as if made this much later.


class Command(_Message):
    """One atomic visit to a store. No two of its calls are for the same cell."""

    __slots__ = ("calls", "clock", "operation")

    def __init__(self, operation: int, calls: Sequence[Call], clock: ManualClock | None) -> None:
        if len(calls) > 1 and len({call.cell for call in calls}) < len(calls):
            raise ValueError("a command cannot name one limit and key twice")
        self.operation = operation
        self.calls = calls
        self.clock = clock  # None for the store's own.


def is_admitted(results: Sequence[Result]) -> bool:
    for result in results:  # noqa: SIM110 (a generator takes four times as long)
        if result.wait:
            return False
    return True


def has_key_in(calls: Sequence[Call], keys: Container[object]) -> bool:
    return any([call.key in keys for call in calls])  # noqa: C419 (a list is quicker)


def refunds(calls: Sequence[Call], receipts: Sequence[Result]) -> list[Call]:
    """The calls of the SETTLE that gives back all that these were charged."""
    pairs = zip(calls, receipts, strict=True)
    return [Call(call.limit, call.key, -call.cost, receipt) for call, receipt in pairs if call.cost]
