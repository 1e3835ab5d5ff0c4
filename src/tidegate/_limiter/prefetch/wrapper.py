"""The wrapper around a store's decisions. A call is answered here, waits for another's visit, or makes its own."""

import threading
from array import array
from collections.abc import Sequence

from ..._core.algorithms import LEDGER
from ..._core.clock import ManualClock
from ..._core.limits import Limit, LimitSet
from ..._core.messages import CHANGES, HIT, SETTLE, TAKE, Call, Command, Grant, Result, Results, TakeCall, is_admitted
from ..._core.numbers import MAX_COUNT, NEVER
from ..._native import NATIVE, extension
from ..._runtime.loops import Flow
from ..._runtime.runtime import Runtime
from ..._stores import BaseStore
from ..._stores.base import Blocked, FastPath
from .stocks import Refill, Stock, StockTable, answer, covers, monotonic

_BUSY_FROM = 5  # Calls within the prefetch time, not counting the first. With fewer, the visits saved do not pay.
_SHARE_OF_DEMAND = 0.75  # So that the units mostly run out before their time does.
_MOST_WAITS = 3  # For other callers' visits, before a call makes its own.
_LAST_SEEN_SLOTS = 65_536


def _new_last_seen() -> "array[int]":
    """When each cell with no stock was last asked about. Cells that share a slot only get their stocks sooner."""
    return array("q", [NEVER]) * _LAST_SEEN_SLOTS


class Prefetch:
    def __init__(self, store: BaseStore, limits: LimitSet, clock: ManualClock | None, lifetime: int) -> None:
        self._store = store
        self._limits = limits
        self._clock = clock
        self.table = store.shared_instance(StockTable)
        self._was_refused = False
        self._shelves = {limit: self.table.shelf(limit, clock, lifetime) for limit in limits}
        self._last_seen = store.shared_instance(_new_last_seen)

    def fast_path(self, blocked: Blocked) -> FastPath | None:
        if not (self._shelves and NATIVE):
            return None
        table = extension.stock_table(self.table.lock.acquire, self.table.lock.release, tuple(self._shelves.values()))
        return extension.FastPath(table, self._limits, self._clock, blocked.keys, blocked.store_mark, blocked.seen_mark)

    def execute(self, runtime: Runtime, command: Command) -> Flow[Results]:
        # Any calls under other limits come last.
        if command.operation in CHANGES or command.calls[-1].limit not in self._shelves:
            return self._store.execute(runtime, command)
        return self._decide(runtime, command)

    async def _decide(self, runtime: Runtime, command: Command) -> Results:
        """Keeping stocks takes time, so a call with a quiet cell passes them by.

        After a refusal it does not, since the cell that refused may be a busy one.
        """
        if any(call.overdraft for call in command.calls):  # Only the store can allow one.
            return await self._store.execute(runtime, command)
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
        calls, charging, table = command.calls, command.operation == HIT, self.table
        is_counted, waits_left = not charging, _MOST_WAITS
        while True:
            with table.lock:
                now = self._now()
                stocks = [self._shelves[call.limit].get(call.key) for call in calls]
                if any(stocks) and (results := answer(stocks, calls, now, charging, not is_counted)):
                    return results
                if not is_counted:
                    stocks, is_counted = [self._note_demand(call, now) for call in calls], True
                pairs = zip(stocks, calls, strict=True)
                lacking = {stock: call.cost for stock, call in pairs if stock and not covers(stock, call.cost, now)}
                refill = next((stock.refill for stock in lacking if stock.refill), None)
                # A blocking call would keep a visit of its own thread from ending.
                if not refill or not waits_left or (refill.thread == threading.get_ident() and not runtime.loop()):
                    trip = Trip(command, stocks, [] if refill else list(lacking), now)
                    break
                for stock, cost in lacking.items():
                    stock.units_awaited += cost
            try:
                await runtime.wait_for(refill, self._store.timeout)
            finally:
                with table.lock:
                    for stock, cost in lacking.items():
                        stock.units_awaited -= cost
                    refill.let_go()  # Its caller's loop may have stopped, so another must take over.
            waits_left -= 1
        return await trip.run(runtime, self._store, table)

    def _now(self) -> int:
        return self._clock.micros if self._clock else monotonic()

    def _note_demand(self, call: Call, now: int) -> Stock | None:
        """The call's stock, which is made if there is none and there is room."""
        shelf = self._shelves[call.limit]
        if stock := shelf.get(call.key) or self.table.add(shelf, call.key, now):
            stock.note_demand(call.cost, now)
        return stock


class Trip:
    """Make it under the table's lock. `to_refill` are the stocks that it alone may refill."""

    def __init__(self, command: Command, stocks: Sequence[Stock | None], to_refill: list[Stock], now: int) -> None:
        self._command = command
        self._stocks = stocks
        self._to_refill = to_refill
        self._sent_at = now
        self._changes = [stock.changes if stock else None for stock in stocks]
        self._refunds: list[Call] = []
        for stock in to_refill:
            if stock.units and (command.operation == HIT or now >= stock.until):
                self._refunds += stock.withdraw()
        self._take = self._plan_take() if to_refill and command.operation == HIT else None
        self._refill = Refill(to_refill) if self._take or self._refunds else None

    def _plan_take(self) -> Command | None:
        """Sizes each grant by the least-called cell, since a local answer needs units from all of them."""
        calls = self._command.calls
        pace = min(stock.recent_calls if stock else 0 for stock in self._stocks)
        if pace < _BUSY_FROM or any(call.limit.leased or call.limit.leaky_burst for call in calls):
            return None
        if any(stock.last_round_trip >= stock.shelf.lifetime for stock in self._to_refill):
            return None  # The units would arrive expired.
        takes = []
        for call, stock in zip(calls, self._stocks, strict=True):
            if stock and stock in self._to_refill:
                demand = int(_SHARE_OF_DEMAND * stock.recent_units * pace / stock.recent_calls)
                spare = min(max(demand, stock.units_awaited), MAX_COUNT)
                call = TakeCall(call, spare, lateness=stock.shelf.lifetime if _is_sliding(call.limit) else 0)
            takes.append(call)
        return Command(TAKE, takes, self._command.clock)

    async def run(self, runtime: Runtime, store: BaseStore, table: StockTable) -> Results:
        command = self._command
        try:
            if self._refunds:
                await store.execute(runtime, Command(SETTLE, self._refunds, command.clock))
            results = await store.execute(runtime, self._take or command)
            if command.operation == HIT:
                with table.lock:
                    self._keep(results, store, table)
        finally:
            if self._refill:
                table.end(self._refill)
        # As plain results, since the spare units are no part of this call's decision.
        return [result.before(0) for result in results] if self._take else results

    def _keep(self, results: Results, store: BaseStore, table: StockTable) -> None:
        for call, stock, before, result in zip(self._command.calls, self._stocks, self._changes, results, strict=True):
            if not stock or before is None:
                continue
            now = stock.shelf.now()
            stock.last_round_trip = now - self._sent_at
            stock.remaining = call.limit.capacity - result.used + stock.units
            stock.reset_at = min(now + result.reset, NEVER)
            if result.wait and stock.changes.refunds == before.refunds:
                self._remember_refusal(call, stock, result, now)
            elif isinstance(result, Grant) and is_admitted(results) and stock.refill is self._refill:
                stock.units, stock.stamp, stock.generation = result.taken, result.stamp, result.generation
                if stock.changes.revocations == before.revocations:
                    stock.until = self._sent_at + _lifetime(stock, result)
                if result.taken and not stock.shelf.clock:
                    table.return_later(stock, store)

    def _remember_refusal(self, call: Call, stock: Stock, result: Result, now: int) -> None:
        """Not if a release could end it at any moment, or if it came of this caller's own deadline."""
        is_certain = result.blocked_for == result.wait or not (call.limit.leased or call.max_delay < NEVER)
        # The wait is only a lower bound for a greater cost, or beside other limits, and a quiet key gets exact answers.
        is_busy = stock.recent_calls >= _BUSY_FROM
        if is_certain and (is_busy or len(self._stocks) == 1):
            stock.least_refused, stock.most_refused = call.cost, MAX_COUNT if is_busy else call.cost
            stock.retry_at = min(now + result.wait, NEVER)
            stock.blocked_until = now + result.blocked_for if result.blocked_for else 0
            stock.refused_until = self._sent_at + min(result.wait, stock.shelf.lifetime)


def _is_fixed_window(limit: Limit) -> bool:
    return limit.slots == limit.span == 1


def _is_sliding(limit: Limit) -> bool:
    return limit.shape.kernel == LEDGER and not _is_fixed_window(limit)


def _lifetime(stock: Stock, grant: Grant) -> int:
    """A fixed window's units end with the window."""
    shelf = stock.shelf
    return min(shelf.lifetime, grant.reset) if grant.taken and _is_fixed_window(shelf.limit) else shelf.lifetime
