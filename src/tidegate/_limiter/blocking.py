"""Making, lifting and listing blocks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple, TypeAlias

from .._core import arguments
from .._core.algorithms import Concurrent, SlidingCounter, TokenBucket
from .._core.errors import StoreError
from .._core.keys import Key, canonical, original
from .._core.limits import Limit, limiter_scope, unescape
from .._core.messages import BLOCK, UNBLOCK, Call
from .._core.numbers import DAY, SECOND, Duration, duration, quote
from .._core.rate import MAX_PERIOD, Rate, period_name
from .._runtime.runtime import Runtime
from .backend import Backend
from .blocks.listing import ListFull
from .blocks.records import BlockedKey, Page, Record, decode, merge_all

Subject: TypeAlias = tuple[BlockedKey, str]  # A key, and the limit or rule that it is blocked under, or "" for all.

_LONGEST_REASON = 200
_LIFTING_KEPT_FOR = DAY  # If no block is known. The store may have lost one that some process still holds.


class Block(NamedTuple):
    """A block in force: its `key`, the `seconds` left, its `reason`, and the `limit` that it is under, if only one."""

    key: Key
    seconds: float
    reason: str
    limit: str | None


Block.__module__ = "tidegate"


def subjects_of(backend: Backend, key: object) -> list[Subject]:
    """From a user's argument."""
    if not isinstance(key, Mapping):
        return [(canonical(key), "")]
    arguments.for_keys(backend.limits, key)  # For its errors.
    return [(canonical(each), name) for name, each in key.items() if each is not None]


async def block(
    backend: Backend,
    runtime: Runtime,
    subjects: Sequence[Subject],
    time: Duration,
    reason: str = "",
    *,
    by_hand: bool = True,
    only_cells: bool = False,
) -> None:
    """With `only_cells`, another block is what counts, and the list only notes the cells for a lifting to clear."""
    length = duration(time, "the block")
    if not isinstance(reason, str):
        raise TypeError(f"the reason must be a str, not {quote(reason)}")
    if len(reason) > _LONGEST_REASON:
        raise ValueError(f"the reason can have at most {_LONGEST_REASON} characters")

    async def block_each() -> None:
        for key, target in subjects if length else ():
            await _block(backend, runtime, key, Record(target, by_hand=by_hand, reason=reason), length, only_cells)

    await runtime.shield(block_each())


async def _block(
    backend: Backend, runtime: Runtime, key: BlockedKey, base: Record, length: int, only_cells: bool
) -> None:
    """The list comes first: a process that names a new scope after that has the block in its copy."""
    blocks = backend.blocks
    scopes = _covered(base.target, key, [*backend.scopes, *blocks.head.scopes])

    def records(only_cells: bool, page: Page, stamp: int, now: int) -> list[Record]:
        record = base._replace(keep_until=now + length, scopes=tuple(scopes))
        return [record if only_cells else record._replace(until=now + length, made_at=stamp)]

    try:
        head = await blocks.run(runtime, partial(blocks.write, key, partial(records, only_cells)))
        if unknown := _covered(base.target, key, head.scopes.keys() - scopes):
            scopes += unknown
            await blocks.run(runtime, partial(blocks.write, key, partial(records, True)))
    except ListFull:
        if base.by_hand:
            raise
    await _change_cells(backend, runtime, BLOCK, key, scopes, length)
    if blocks.on_block and not base.by_hand:
        now = blocks.now()
        blocks.on_block(key, base._replace(until=now + length), now)


async def pause(backend: Backend, runtime: Runtime, calls: Sequence[Call], time: Duration) -> None:
    """Blocks those cells, and lists nothing."""
    length = duration(time, "the block")
    results = await backend.execute(runtime, BLOCK, [Call(call.limit, call.key, duration=length) for call in calls])
    if any(result.degraded for result in results):
        raise StoreError("the store is full, so the pause could not be recorded")


async def lift(backend: Backend, runtime: Runtime, subjects: Sequence[Subject], only_if_known: bool = False) -> bool:
    """Under `shield`. It says whether there was a block on the list. The target "" lifts those under any other too."""
    blocks, was_blocked = backend.blocks, False
    if only_if_known:
        await blocks.refresh(runtime, max_age=0)
    for key, target in subjects:
        known: dict[str, Record] = {}
        is_doubtful = only_if_known and key not in blocks.copy.keys
        if is_doubtful and not (blocks.copy.has_overflowed and await blocks.run(runtime, partial(blocks.has, key))):
            continue
        head = await blocks.run(runtime, partial(blocks.write, key, partial(_liftings, backend, key, target, known)))
        scopes = [*backend.scopes, *head.scopes, *(scope for record in known.values() for scope in record.scopes)]
        was_blocked |= any(each.until > blocks.now() and target in ("", each.target) for each in known.values())
        await _change_cells(backend, runtime, UNBLOCK, key, _covered(target, key, scopes))
    return was_blocked


def _liftings(
    backend: Backend, key: BlockedKey, target: str, known: dict[str, Record], page: Page, stamp: int, now: int
) -> list[Record]:
    """It leaves in `known` what there was for the key."""
    entries = [*decode(page.lines), *((key, record) for record in backend.blocks.copy.records(key))]
    known.clear()
    known.update({own: record for (each, own), record in merge_all(entries).items() if each == key})
    names = [*(limit.name for limit in backend.limits), *backend.limits.lifted]
    targets, remainder = [target] if target else ["", *known, *names], []
    if target and not isinstance(key, int) and (whole := known.get("")) and whole.until > now:
        targets.append("")  # A block under all limits goes on under the others.
        remainder = [whole._replace(target=name, made_at=stamp + 1, lifted_at=0) for name in names if name != target]
    return remainder + [
        Record(each, lifted_at=stamp, keep_until=max(now + _LIFTING_KEPT_FOR, known.get(each, Record("")).keep_until))
        for each in dict.fromkeys(targets)
    ]


async def in_force(backend: Backend, runtime: Runtime) -> list[tuple[BlockedKey, Record]]:
    """The soonest to end first."""
    entries = await runtime.shield(backend.blocks.run(runtime, backend.blocks.stored))
    return sorted(entries, key=lambda entry: (entry[1].until, entry[1].made_at))


async def listed(backend: Backend, runtime: Runtime) -> list[Block]:
    entries, now = await in_force(backend, runtime), backend.blocks.now()
    return [
        Block(original(key), (record.until - now) / SECOND, record.reason, record.target or None)
        for key, record in entries
        if not isinstance(key, int) and record.until > now
    ]


def _covered(target: str, key: BlockedKey, scopes: Iterable[str]) -> list[str]:
    """Those of the scopes whose limits a block under that target covers. A range has no cells."""
    covered = []
    for scope in () if isinstance(key, int) else sorted(set(scopes)):
        name, _, shape = scope.partition(":")
        if not target or unescape(name) in (target, f"{target}/concurrent", f"{target}/{period_name(int(shape[1:]))}"):
            covered.append(scope)
    return covered


async def _change_cells(
    backend: Backend, runtime: Runtime, operation: int, key: BlockedKey, scopes: Sequence[str], length: int = 0
) -> None:
    """A table that has no room for the cell goes without. The limiter's own limits go in one visit."""
    if isinstance(key, int):
        return
    own = [backend.scopes[scope] for scope in scopes if scope in backend.scopes]
    others = [[_stand_in(backend, scope)] for scope in scopes if scope not in backend.scopes]
    for limits in (own, *others):
        await backend.visit(runtime, operation, [Call(limit, key, duration=length) for limit in limits])


def _stand_in(backend: Backend, scope: str) -> Limit:
    """For another limiter's cell, whose state it leaves as it is."""
    name, _, shape = scope.partition(":")
    rate = Rate(1, timedelta(microseconds=min(int(shape[1:]), MAX_PERIOD)))
    algorithm = {"b": TokenBucket(rate), "w": SlidingCounter(rate), "l": Concurrent(1, rate.period)}[shape[0]]
    return Limit(limiter_scope(backend.family.state_name) + scope.encode(), unescape(name), algorithm)
