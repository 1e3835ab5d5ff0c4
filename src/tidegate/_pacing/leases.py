"""Ending and extending the leases of `Concurrent` limits.

A decision's notes keep its receipts in a box. Whoever visits the store takes them out, so no two act on one.
"""

from __future__ import annotations

from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _calls
from .._decision import CHARGING
from .._engine import RENEW, SETTLE

if TYPE_CHECKING:
    from .._decision import Decision
    from .._engine import Call
    from .._limiter import Limiter

T = TypeVar("T")


def shielded(limiter: Limiter, flow: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """A cancelled caller must not leave a lease behind."""
    if not (limiter._is_remote and limiter._has_leases):
        return flow
    import asyncio

    return asyncio.shield(flow)


def _take(limiter: Limiter, decision: Decision) -> list[Call] | None:
    """The receipts, or None if another has them."""
    _calls.check_owner(limiter._limits, decision)
    if not (limiter._has_leases and decision and decision._flags & CHARGING):
        return []
    first = [call for call in _calls.receipts(decision) if call[0].leased and call[2]]
    box: dict[str, list[Call]] = decision._notes.setdefault("leases", {"receipts": first})
    return box.pop("receipts", None)


async def release(limiter: Limiter, blocking: bool, decision: Decision) -> None:
    _calls.check_owner(limiter._limits, decision)
    decision._notes["released"] = True
    if receipts := _take(limiter, decision):
        await limiter._change(blocking, SETTLE, _calls.refunds(receipts), decision)


async def renew(limiter: Limiter, blocking: bool, decision: Decision) -> bool:
    if not (receipts := _take(limiter, decision)):
        return bool(decision) and "released" not in decision._notes
    try:
        rows = await limiter._change(blocking, RENEW, receipts, decision)
        receipts = [(*old[:3], row[4], row[5]) if row[5] else old for old, row in zip(receipts, rows, strict=True)]
    finally:
        decision._notes["leases"]["receipts"] = receipts
    if "released" in decision._notes:  # In the meantime.
        await release(limiter, blocking, decision)
        return False
    return all(row[5] for row in rows)
