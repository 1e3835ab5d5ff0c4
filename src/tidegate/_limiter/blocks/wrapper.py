"""The wrapper that refuses the keys on the list, whatever their cells say and whether or not the store answers."""

from collections.abc import Sequence
from contextlib import suppress

from ..._core.errors import StoreError
from ..._core.limits import LimitSet
from ..._core.messages import CHANGES, HIT, PEEK, SETTLE, Call, CellName, Command, Result, Results, is_admitted, refunds
from ..._core.numbers import SECOND
from ..._runtime.loops import Flow
from ..._runtime.runtime import Runtime
from ..outages import Executor
from .listing import BlockList
from .records import Record

_TOLERANCE = SECOND // 10  # Between a block's ends in a cell and in the list, which are written in turn.
_MOST_UNLISTED = 1000


class Blocking:
    def __init__(self, inner: Executor, blocks: BlockList, limits: LimitSet) -> None:
        self._inner, self._blocks, self._limits = inner, blocks, limits
        self._decide_inside = getattr(inner, "decide", None)  # That of `OutageHandling`, if the store is shared.
        self._unlisted: dict[CellName, int] = {}  # Cells that a pause or an older release has blocked, and until when.

    def execute(self, runtime: Runtime, command: Command) -> Flow[Results]:
        if command.operation in CHANGES:
            return self._inner.execute(runtime, command)
        blocks, decide = self._blocks, self._decide_inside
        if not decide or blocks.is_stale() or (blocks.copy.keys and self._find(command.calls)):
            return self._decide(runtime, command)
        return decide(runtime, command, self._revise)  # type: ignore[no-any-return]

    async def _decide(self, runtime: Runtime, command: Command) -> Results:
        """A key that is in the copy is only looked at, for its figures and in case the block has just been lifted."""
        blocks, calls = self._blocks, command.calls
        if not blocks.is_polled:
            await blocks.refresh(runtime)
        if self._find(calls):
            peek = Command(PEEK, calls, command.clock)
            try:
                results = await self._inner.execute(runtime, peek)
            except StoreError:
                results = [Result(degraded=True)] * len(calls)
            results = await self._revise(runtime, peek, results)
            if any(result.reason is not None for result in results):
                return results
        return await self._revise(runtime, command, await self._inner.execute(runtime, command))

    async def _revise(self, runtime: Runtime, command: Command, results: Results) -> Results:
        """The copy is refreshed after the visit, which finds out an outage, so a call waits for one timeout at most."""
        blocks, calls = self._blocks, command.calls
        if blocks.is_polled and (doubtful := self._in_doubt(calls, results)):
            await blocks.refresh(runtime, max_age=0)
            blocks.doubt(doubtful.key)
        elif blocks.is_stale():
            await blocks.refresh(runtime)
        found, now = self._find(calls), blocks.now()
        if found and command.operation == HIT and is_admitted(results):
            with suppress(StoreError):
                await self._inner.execute(runtime, Command(SETTLE, refunds(calls, results), command.clock))
            return await self._decide(runtime, command)
        return [
            blocked_result(each, found[place], now) if place in found else each for place, each in enumerate(results)
        ]

    def _in_doubt(self, calls: Sequence[Call], results: Results) -> Call | None:
        """One whose cell disagrees with the copy. Another process may just have made its block, or lifted it."""
        found, now = self._find(calls), self._blocks.now()
        for place, (call, result) in enumerate(zip(calls, results, strict=True)):
            end = now + result.blocked_for
            if place in found:
                if not result.blocked_for or found[place].until > end + _TOLERANCE:
                    return call
            elif result.blocked_for and end > self._unlisted.get(call.cell, 0) + _TOLERANCE:
                if len(self._unlisted) >= _MOST_UNLISTED:
                    self._unlisted.clear()
                self._unlisted[call.cell] = end
                return call
        return None

    def _find(self, calls: Sequence[Call]) -> dict[int, Record]:
        """The blocks in the copy, by the place of each call that one covers."""
        copy, found = self._blocks.copy, {}
        for place, call in enumerate(calls):
            if call.key not in copy.keys or (limit := call.limit) not in self._limits:
                continue
            if record := copy.find(call.key, ("", limit.name, limit.rule), self._blocks.now()):
                found[place] = record
        return found


def blocked_result(result: Result, record: Record, now: int) -> Result:
    """The result, as it is under that block."""
    left = max(record.until - now, result.blocked_for)
    wait, reset = max(result.wait, left), max(result.reset, left)
    return Result(0, wait, reset, blocked_for=left, used=result.used, degraded=result.degraded, reason=record.reason)
