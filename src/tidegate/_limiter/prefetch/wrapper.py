"""The wrapper around a store's decisions. A call is answered here, waits for another's visit, or makes its own."""

import threading
from array import array
from collections.abc import Sequence

from ..._core.clock import ManualClock
from ..._core.limits import Limit, LimitSet
from ..._core.messages import CHANGES, HIT, Call, Command, Results, is_admitted
from ..._core.numbers import NEVER
from ..._native import NATIVE, extension
from ..._runtime.loops import Flow
from ..._runtime.runtime import Runtime
from ..._stores import BaseStore
from ..._stores.base import Blocked, FastPath
from .stocks import Shelf, Stock, StockTable, answer, covers, monotonic
from .trip import Trip

_MOST_WAITS = 3  # For other callers' visits, before a call makes its own.
_LAST_SEEN_SLOTS = 65_536


def _new_last_seen() -> "array[int]":
    """When each cell with no stock was last asked about. Cells that share a slot only get their stocks sooner."""
    return array("q", [NEVER]) * _LAST_SEEN_SLOTS


class Prefetch:
    """With no prefetch time it only reports changes, since another limiter may hold units that a block has to end."""

    def __init__(self, store: BaseStore, limits: LimitSet, clock: ManualClock | None, lifetime: int) -> None:
        self._store = store
        self._limits = limits
        self._clock = clock
        self._table = store.shared_instance(StockTable)
        self._shelves: dict[Limit, Shelf] = {}
        self._was_refused = False
        if lifetime and store.capabilities.prefetch:
            self._shelves = {limit: self._table.shelf(limit, clock, lifetime) for limit in limits}
            self._last_seen = store.shared_instance(_new_last_seen)

    def fast_path(self, blocked: Blocked) -> FastPath | None:
        if not (self._shelves and NATIVE):
            return None
        table = extension.stock_table(self._table.lock, tuple(self._shelves.values()))
        return extension.FastPath(table, self._limits, self._clock, blocked.keys, blocked.store_mark, blocked.seen_mark)

    def execute(self, runtime: Runtime, command: Command) -> Flow[Results]:
        if command.operation in CHANGES:
            return self._change(runtime, command)
        if self._shelves and command.calls[-1].limit in self._shelves:  # Any calls under other limits come last.
            return self._decide(runtime, command)
        return self._store.execute(runtime, command)

    async def _change(self, runtime: Runtime, command: Command) -> Results:
        results = await self._store.execute(runtime, command)
        if results[0].stamp < NEVER:  # Under a mark that was closed, nothing has changed.
            self._table.note_change(command)
        return results

    async def _decide(self, runtime: Runtime, command: Command) -> Results:
        """Keeping stocks takes time, so a call with a quiet cell passes them by.

        After a refusal it does not, since the cell that refused may be a busy one.
        """
        if command.operation == HIT and self._has_quiet_cell(command.calls) and not self._was_refused:
            results = await self._store.execute(runtime, command)
        else:
            results = await self._execute_with_stocks(runtime, command)
        self._was_refused = not is_admitted(results)
        return results

    def _has_quiet_cell(self, calls: Sequence[Call]) -> bool:
        """Whether one has not been asked about within the prefetch time, and none has units in hand."""
        now, last_seen, is_quiet = self._now(), self._last_seen, False
        for call in calls:
            shelf = self._shelves[call.limit]
            if stock := shelf.get(call.key):
                if stock.units:
                    return False
            else:
                slot = hash((call.limit.scope, call.key)) % _LAST_SEEN_SLOTS
                is_quiet |= not 0 <= now - last_seen[slot] < shelf.lifetime
                last_seen[slot] = now
        return is_quiet

    async def _execute_with_stocks(self, runtime: Runtime, command: Command) -> Results:
        calls, charging, table = command.calls, command.operation == HIT, self._table
        is_counted, waits_left = not charging, _MOST_WAITS
        while True:
            with table.lock:
                now = self._now()
                stocks = [self._shelves[call.limit].get(call.key) for call in calls]
                if any(stocks) and (results := answer(stocks, calls, now, charging, not is_counted)):
                    return results
                if not is_counted:
                    stocks, is_counted = [self._note_demand(call, now) for call in calls], True
                lacking = _lacking(stocks, calls, now)
                refill = next((stock.refill for stock in lacking if stock.refill), None) if lacking else None
                # A blocking call would keep a visit of its own thread from ending.
                if not refill or not waits_left or (refill.thread == threading.get_ident() and not runtime.loop()):
                    trip = Trip(command, stocks, [] if refill else list(lacking), now)
                    break
                _add_awaited(lacking, 1)
            try:
                await runtime.wait_for(refill, self._store.timeout)
            finally:
                with table.lock:
                    _add_awaited(lacking, -1)
                    for stock in lacking:
                        if stock.refill is refill:  # Its caller's loop may have stopped, so another must take over.
                            stock.refill = None
            waits_left -= 1
        return await trip.run(runtime, self._store, table)

    def _now(self) -> int:
        return self._clock.micros if self._clock else monotonic()

    def _note_demand(self, call: Call, now: int) -> Stock | None:
        """The call's stock, which is made if there is none and there is room."""
        shelf = self._shelves[call.limit]
        if stock := shelf.get(call.key) or self._table.add(shelf, call.key, now):
            stock.note_demand(call.cost, now)
        return stock


def _lacking(stocks: Sequence[Stock | None], calls: Sequence[Call], now: int) -> dict[Stock, int]:
    """The stocks that cannot cover their calls, with the cost of each."""
    pairs = zip(stocks, calls, strict=True)
    return {stock: call.cost for stock, call in pairs if stock and not covers(stock, call.cost, now)}


def _add_awaited(costs: dict[Stock, int], sign: int) -> None:
    for stock, cost in costs.items():
        stock.units_awaited += sign * cost
