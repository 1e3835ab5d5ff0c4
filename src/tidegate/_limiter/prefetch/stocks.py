"""What this process has in hand from one store, and the answers that it gives. `_native/stocks.c` is the twin."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ..._core.clock import ManualClock, monotonic_ns
from ..._core.errors import StoreError
from ..._core.keys import Canonical
from ..._core.limits import Limit
from ..._core.messages import BLOCK, RESET, SETTLE, Call, CellName, Command, Result
from ..._core.numbers import MAX_USAGE, NEVER, SECOND
from ..._native import NATIVE, extension
from ..._runtime import background, fork
from ..._runtime.runtime import BLOCKING, run_sync
from ..._stores import BaseStore


class StockState:
    """What is known of one cell. Instants are on `monotonic`, or on the limiter's manual clock."""

    units = 0  # Charged in the store, and not yet spent.
    until = 0  # They may be spent before then.
    stamp = generation = 0  # Their receipt.
    least_refused = most_refused = 0  # The costs that are refused without a visit.
    refused_until = 0  # They are refused before then.
    retry_at = blocked_until = 0  # What that refusal said.
    remaining = reset_at = 0  # Estimates. The first includes `units`, and is negative in debt.
    calls_seen = units_seen = 0  # The demand since the last visit.


def monotonic() -> int:
    return monotonic_ns() // 1000


if NATIVE and not TYPE_CHECKING:
    StockState, monotonic = extension.StockState, extension.monotonic


def covers(stock: StockState | None, cost: int, now: int) -> bool:
    return stock is not None and now < stock.until and cost <= stock.units


def refuses(stock: StockState, cost: int, now: int) -> bool:
    is_remembered = now < stock.refused_until and stock.least_refused <= cost <= stock.most_refused
    return is_remembered and not covers(stock, cost, now)


def answer(
    stocks: Sequence[StockState | None], calls: Sequence[Call], now: int, charging: bool, counting: bool
) -> list[Result] | None:
    """A refusal if any cell remembers one, an admission if each has the units, and otherwise None.

    With `counting`, the call adds to the demand.
    """
    is_covered, is_refused = True, False
    for stock, call in zip(stocks, calls, strict=True):
        is_covered = is_covered and covers(stock, call.cost, now)
        is_refused = is_refused or (stock is not None and refuses(stock, call.cost, now))
    if not is_covered and not is_refused:
        return None

    results = []
    for stock, call in zip(stocks, calls, strict=True):
        results.append(result := Result(remaining=call.limit.capacity))
        if stock is not None:
            if is_refusing := refuses(stock, call.cost, now):
                result.wait, result.blocked_for = _time_left(stock.retry_at, now), _time_left(stock.blocked_until, now)
            elif is_covered and charging:
                stock.units -= call.cost
                stock.remaining -= call.cost
                result.stamp, result.generation = stock.stamp, stock.generation
            if counting and (is_refusing or is_covered):
                stock.calls_seen += 1
                stock.units_seen = min(stock.units_seen + call.cost, MAX_USAGE)
            result.remaining = 0 if result.blocked_for else max(stock.remaining, 0)
            result.used, result.reset = call.limit.capacity - stock.remaining, _time_left(stock.reset_at, now)
        if call.cost > call.limit.capacity:
            result.wait = NEVER
    return results


def _time_left(instant: int, now: int) -> int:
    return max(instant - now, 0) if instant < NEVER else NEVER


def _pause_until(instant: int) -> float:
    return max(instant - monotonic(), _SHORTEST_PAUSE) / SECOND


MOST_STOCKS = 10_000
_LONGEST_KEY = 1024
_SWEEP_STEPS = 3
_SHORTEST_PAUSE = 10_000


class Refill(Future[None]):
    """A visit under way that will refill or empty some stocks. Callers that need those wait for it."""

    def __init__(self, stocks: "list[Stock]") -> None:
        super().__init__()
        self.thread, self._stocks = threading.get_ident(), stocks
        for stock in stocks:
            stock.refill = self

    def let_go(self) -> None:
        for stock in self._stocks:
            if stock.refill is self:
                stock.refill = None


class Shelf(dict[Canonical, "Stock"]):
    """The stocks of one limit, by key. Limiters with the same numbers, clock and prefetch time share it."""

    def __init__(self, limit: Limit, clock: ManualClock | None, lifetime: int) -> None:
        self.limit = limit
        self.clock = clock
        self.lifetime = lifetime

    def now(self) -> int:
        return self.clock.micros if self.clock else monotonic()


class Changes(NamedTuple):
    """How often this process has changed a cell. By these a trip can tell that its reply is out of date."""

    refunds: int = 0  # Anything that may end a refusal.
    revocations: int = 0  # Anything that ends the units in hand.


class Stock(StockState):
    refill: Refill | None = None  # The one under way.
    units_awaited = 0  # By the callers that wait for it.
    last_round_trip = 0
    recent_calls = recent_units = 0.0  # The demand in the prefetch time before the last visit.
    changes = Changes()

    def __init__(self, shelf: Shelf, key: Canonical, now: int) -> None:
        self.shelf = shelf
        self.key = key
        self.visited_at = now

    def note_demand(self, cost: int, now: int) -> None:
        """Updates the recent demand at a call that needs a visit. It assumes that calls were evenly spaced."""
        elapsed, lifetime = max(0, now - self.visited_at), self.shelf.lifetime
        new_share, old_share = lifetime / max(elapsed, lifetime), max(0.0, 1 - elapsed / lifetime)
        self.recent_calls = (self.calls_seen + 1) * new_share + self.recent_calls * old_share
        self.recent_units = (self.units_seen + cost) * new_share + self.recent_units * old_share
        self.calls_seen = self.units_seen = 0
        self.visited_at = now

    def withdraw(self) -> list[Call]:
        """Empties the stock. It returns the refund that gives its units back, if there were any."""
        self.until = 0  # First, so that a signal handler cannot spend what is being returned.
        units, self.units = self.units, 0
        receipt = Result(stamp=self.stamp, generation=self.generation)
        return [Call(self.shelf.limit, self.key, -units, receipt)] if units else []

    def note_change(self, operation: int, cost: int) -> None:
        refunds, revocations = self.changes
        self.remaining = min(self.remaining - cost, self.shelf.limit.capacity)
        if cost <= 0:
            self.refused_until, refunds = 0, refunds + 1
        is_in_debt = self.remaining < self.units
        if operation in (BLOCK, RESET) or is_in_debt:
            self.until, revocations = 0, revocations + 1
        self.changes = Changes(refunds, revocations)

    @property
    def return_at(self) -> int:
        """A key that is still busy gives its own units back before then."""
        return self.until + self.shelf.lifetime

    def is_idle(self) -> bool:
        is_recent = self.shelf.now() < self.visited_at + 2 * self.shelf.lifetime
        return not (is_recent or self.units or self.refill or self.units_awaited)


class StockTable(fork.Forkable):
    """`lock` guards the shelves and the stocks too."""

    def __init__(self) -> None:
        self.lock = fork.lock()
        self.holding: dict[Stock, BaseStore] = {}  # Those that may have units to give back, on the real clock.
        self._shelves: weakref.WeakValueDictionary[object, Shelf] = weakref.WeakValueDictionary()
        self._by_cell: dict[CellName, list[Stock]] = {}
        self._sweep_order: deque[Stock] = deque()
        self._returns = background.Chore("returns", lambda: self._give_back(monotonic()))
        fork.watch(self)

    def after_fork(self) -> None:
        """The units are the parent's to spend."""
        for shelf in list(self._shelves.values()):
            shelf.clear()
        self.holding.clear()
        self._by_cell.clear()
        self._sweep_order.clear()

    def shelf(self, limit: Limit, clock: ManualClock | None, lifetime: int) -> Shelf:
        with self.lock:
            name = limit.scope, limit.algorithm, clock, lifetime
            return self._shelves.setdefault(name, Shelf(limit, clock, lifetime))

    def add(self, shelf: Shelf, key: Canonical, now: int) -> Stock | None:
        """None if there is no room, and the key then takes a visit for each call."""
        if len(key) > _LONGEST_KEY or not self._make_room():
            return None
        stock = shelf[key] = Stock(shelf, key, now)
        self._by_cell.setdefault((shelf.limit.scope, key), []).append(stock)
        self._sweep_order.append(stock)
        return stock

    def _make_room(self) -> bool:
        order = self._sweep_order
        for _ in range(min(_SWEEP_STEPS, len(order))):
            if not order[0].is_idle():
                order.rotate(-1)
                break
            stock = order.popleft()
            del stock.shelf[stock.key]
            siblings = self._by_cell[cell := (stock.shelf.limit.scope, stock.key)]
            siblings.remove(stock)
            if not siblings:
                del self._by_cell[cell]
        return len(order) < MOST_STOCKS

    def end(self, refill: Refill) -> None:
        with self.lock:
            refill.let_go()
        refill.set_result(None)

    def return_later(self, stock: Stock, store: BaseStore) -> None:
        """Has the units given back if their key goes quiet, as no later visit then would. Hold the lock."""
        self.holding[stock] = store
        if self._returns.schedule(_pause_until(stock.return_at)):
            background.at_exit(self._give_back)

    def _give_back(self, now: int = NEVER) -> float | None:
        for stock, store in self.holding.copy().items():
            with self.lock:
                if stock.refill or now < stock.return_at:
                    continue
                self.holding.pop(stock, None)
                refund, refill = stock.withdraw(), Refill([stock])
            try:
                with suppress(StoreError):
                    if refund:
                        run_sync(store.execute(BLOCKING, Command(SETTLE, refund, None)))
            finally:
                self.end(refill)
        with self.lock:
            return _pause_until(min(stock.return_at for stock in self.holding)) if self.holding else None

    def note_change(self, change: Command) -> None:
        """Makes this process's own settle, block or reset count at once."""
        with self.lock:
            for call in change.calls:
                for stock in self._by_cell.get(call.cell, ()):
                    stock.note_change(change.operation, call.cost)
