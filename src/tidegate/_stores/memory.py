"""The in-process store: a bounded table that never forgets a key which still owes time.

Each new key pays for looking at a few old ones, which reclaims the idle without a thread. In a full
table, newcomers share overflow cells. `_native/memory.c` is the twin of `_PythonStore`.
"""

import itertools
import os
from array import array
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NoReturn, TypeAlias

from .._core import arguments
from .._core.clock import ManualClock, steady_now, wall_now
from .._core.decision import CHARGING, Decision, PythonDecision
from .._core.engine import BLANK, Cell, decide, visit
from .._core.keys import Canonical, short_bytes
from .._core.limits import Limit, LimitSet
from .._core.messages import HIT, Call, Command, Result, has_key_in
from .._core.numbers import MAX_COUNT, NEVER, SECOND
from .._native import NATIVE, extension
from .._runtime import fork
from .._runtime.log import log
from .._runtime.runtime import Runtime
from .base import BaseStore, BlobChange, Blocked, Capabilities, FastPath, Settings
from .url import StoreUrl, whole_reader

_DEFAULT_MAX_KEYS = 1_000_000
_SWEEP_FROM = 256  # A table this small is not worth sweeping until it is full.
_SWEEP_STEPS = 3
_SWEEP_STEPS_WHEN_FULL = 64
_GRACE = SECOND  # A key under a quick limit is idle between any two calls, and would be made anew for each.
_OVERFLOW_CELLS = 1024  # For each limit.
_LONGEST_KEY = 128

SHORT_OF_CELLS, SHORT_OF_ENTRIES = 1, 2

_EFFECTS = {
    SHORT_OF_CELLS: "has no room for more keys, so new ones share counts and may be refused for each other's usage",
    SHORT_OF_ENTRIES: "has no room for longer logs, so their entries are merged and some count for too long",
}

shortages: set[tuple[str, int]] = set()  # Each store's label with what it has been short of, for the metrics.

_Address: TypeAlias = tuple[bytes, Canonical | int]


def memory_settings(url: StoreUrl) -> Settings:
    if url.path:
        raise ValueError("memory:// has no name or path; to share it, pass one open_store() result to each limiter")
    max_keys = url.read(max_keys=whole_reader(1, 10**9)).get("max_keys", _DEFAULT_MAX_KEYS)
    return Settings(_NativeStore if NATIVE else _PythonStore, (max_keys,), Capabilities())


class _MemoryStore(BaseStore):
    def __init__(self, max_keys: int) -> None:
        self._max_keys = max_keys
        self._warn = partial(warn_of_shortage, "memory://", f"raise ?max_keys= above {max_keys:,}")
        self.change_mark = array("q", [0])
        self._blobs: dict[str, tuple[bytes, int]] = {}  # With their expiries.
        self._sweep_blobs_at = _SWEEP_FROM
        self._blob_lock = fork.lock()

    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        now, found = wall_now(), map(self._blobs.get, names)
        return [each[0] if each and now < each[1] else None for each in found]

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        with self._blob_lock:
            if blob := change(self.read_blobs([name])[0], now := wall_now()):
                self._blobs[name] = blob.data, blob.expiry(now)
            if len(self._blobs) > self._sweep_blobs_at:
                self._blobs = {name: each for name, each in self._blobs.items() if now < each[1]}
                self._sweep_blobs_at = _SWEEP_FROM + 2 * len(self._blobs)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a limiter in memory cannot be pickled, because each copy would admit the whole limit; "
            'to share one among processes, use store="shm://NAME"'
        )

    def __repr__(self) -> str:
        return f"<Store memory://?max_keys={self._max_keys}>"


class _NativeStore(_MemoryStore):
    def __init__(self, max_keys: int = _DEFAULT_MAX_KEYS) -> None:
        super().__init__(max_keys)
        self._table = extension.memory_table(self._max_keys, array("Q", os.urandom(32)), self._warn)

    async def execute(self, runtime: Runtime, command: Command) -> Sequence[Result]:
        return self._table.visit(command.operation, command.calls, command.clock)

    def fast_path(self, limits: LimitSet, clock: ManualClock | None, blocked: Blocked) -> FastPath:
        return extension.FastPath(self._table, limits, clock, blocked.keys, blocked.store_mark, blocked.seen_mark)


class _PythonStore(_MemoryStore):
    def __init__(self, max_keys: int = _DEFAULT_MAX_KEYS) -> None:
        super().__init__(max_keys)
        self._cells: dict[_Address, Cell] = {}
        self._overflow: dict[_Address, Cell] = {}
        self._sweep_order: deque[_Address] = deque()  # Every cell's address. The sweep looks at the first.
        self._clock = 0
        self._generations = itertools.count(1)
        self._lock = fork.lock()
        self._has_overflowed = self._must_warn = False

    async def execute(self, runtime: Runtime, command: Command) -> Sequence[Result]:
        return self.visit(command.operation, command.calls, command.clock)

    def fast_path(self, limits: LimitSet, clock: ManualClock | None, blocked: Blocked) -> FastPath:
        return _PythonFastPath(self, limits, clock, blocked)

    def visit(self, operation: int, calls: Sequence[Call], clock: ManualClock | None) -> Sequence[Result]:
        with self._lock:
            if clock is None:
                self._clock = 0
                results = visit(self, operation, calls, steady_now())
            else:
                self._clock = clock.number
                results = visit(self, operation, calls, clock.micros)
            if not self._must_warn:
                return results
            self._must_warn = False
        self._warn(SHORT_OF_CELLS)  # Outside the lock, since a log handler may be slow or use a limiter.
        return results

    def new_generation(self) -> int:
        return next(self._generations)

    def find(self, limit: Limit, key: Canonical) -> Cell:
        address = (limit.scope, key if len(key) <= _LONGEST_KEY else short_bytes(key))
        return self._cells.get(address) or self._overflow.get(_overflow_address(address), BLANK)

    def claim(self, limit: Limit, key: Canonical, now: int) -> Cell:
        address = (limit.scope, key if len(key) <= _LONGEST_KEY else short_bytes(key))
        cell = self._cells.get(address) or self._add(address, now)
        cell.clock = self._clock
        return cell

    def _add(self, address: _Address, now: int) -> Cell:
        self._sweep(now)
        overflow = self._overflow.get(_overflow_address(address), BLANK)
        if len(self._cells) >= self._max_keys:
            if not self._has_overflowed:
                self._has_overflowed = self._must_warn = True
            if overflow is BLANK:
                if self._overflow and not next(reversed(self._overflow.values())).expires:
                    self._overflow.popitem()  # It was for a ticket's mark, and each of those has a scope of its own.
                overflow = self._overflow[_overflow_address(address)] = Cell()
                overflow.inexact_until = NEVER
            return overflow
        cell = self._cells[address] = Cell()
        self._sweep_order.append(address)
        if now < overflow.expires:  # The key may have been charged there.
            from copy import deepcopy

            cell.state, cell.at, cell.expires = deepcopy(overflow.state), overflow.at, overflow.expires
            cell.inexact_until, cell.generation = min(overflow.expires, NEVER - 1), self.new_generation()
        return cell

    def _sweep(self, now: int) -> None:
        cells, order = self._cells, self._sweep_order
        if len(cells) < min(_SWEEP_FROM, self._max_keys):
            return
        for step in range(min(_SWEEP_STEPS_WHEN_FULL, len(order))):
            if step >= _SWEEP_STEPS and len(cells) < self._max_keys:
                return
            cell = cells[order[0]]
            grace = _GRACE if len(cells) < self._max_keys else 0
            if now >= cell.expires + grace and now >= cell.blocked_until and cell.clock == self._clock:
                del cells[order.popleft()]
            else:
                order.rotate(-1)


class _PythonFastPath:
    """The twin of `_native/fast_path.c`."""

    __slots__ = ("_blocked", "_clock", "_limits", "_only", "_store")

    def __init__(self, store: _PythonStore, limits: LimitSet, clock: ManualClock | None, blocked: Blocked) -> None:
        self._store, self._limits, self._clock, self._blocked = store, limits, clock, blocked
        self._only = limits[0] if len(limits) == 1 and not limits.lifted and not clock else None

    def decide(self, operation: int, key: object, cost: object, /) -> Decision | None:
        store, blocked = self._store, self._blocked
        if blocked.store_mark[0] != blocked.seen_mark[0]:
            return None
        if (limit := self._only) and type(key) is str and type(cost) is int and 0 <= cost <= MAX_COUNT:
            # The usual call, in a fifth less time. A key that has a cell has been checked before.
            with store._lock:
                if (cell := store._cells.get((limit.scope, key))) and not cell.clock and key not in blocked.keys:
                    result = decide(store, call := Call(limit, key, cost), steady_now(), operation == HIT, cell)
                    return PythonDecision(self._limits, (call,), (result,), CHARGING if operation == HIT else 0)
        calls, flags = arguments.for_decision(self._limits, key, cost)
        if blocked.keys and (self._limits.lifted or has_key_in(calls, blocked.keys)):
            return None
        results = store.visit(operation, calls, self._clock)
        return PythonDecision(self._limits, calls, results, flags | CHARGING if operation == HIT else flags)


def _overflow_address(address: _Address) -> _Address:
    scope, _ = address
    return scope, hash(address) % _OVERFLOW_CELLS


def warn_of_shortage(label: str, cure: str, shortage: int) -> None:
    """A table calls it at most once for each shortage."""
    shortages.add((label, shortage))
    log().warning("%s %s; %s", label, _EFFECTS[shortage], cure)
