"""The rows of an SQLite store, within one transaction: cells, blobs, and the runs of long ledgers.

Runs keep the row of a long ledger short, so that a visit costs about the square root of its length. A run of old
entries moves to the table `runs`, and leaves one entry in the row, with its total and its last expiry. The row alone is
thus a valid ledger that never counts too little. A visit unfolds only the runs whose insides can change its answer.
"""

import random
import sqlite3
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from .._core.algorithms import LEDGER
from .._core.clock import wall_now
from .._core.codec import decode_ledger, decode_state, encode_ledger, encode_name, encode_state
from .._core.engine import Cell, visit
from .._core.kernels.ledger import State
from .._core.limits import Limit
from .._core.messages import Call, CellName, Command, Result, Results
from .base import BlobChange
from .batches import VisitCells, limits_by_cell

_READ = (
    "SELECT key, at, expires, blocked, life, state,"
    " EXISTS (SELECT * FROM runs WHERE key = cells.key AND life = cells.life) FROM cells WHERE key IN (?{})"
)
_WRITE = (
    "INSERT INTO cells VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT (key) DO UPDATE"
    " SET at = ?2, expires = ?3, blocked = ?4, life = ?5, state = ?6, clock = ?7, idle = ?8"
)
# A visit adds at most 64 rows, so this keeps up.
_SWEEP = (
    "DELETE FROM cells WHERE rowid IN"
    " (SELECT rowid FROM cells WHERE clock = ? AND idle <= ? ORDER BY idle DESC LIMIT 128 OFFSET ?)"
)
_SWEEP_ONE_IN = 64  # Of the visits that add no row.
_KEPT_UNDER_MANUAL_CLOCK = 64  # As in a small table in memory, these are still there if the clock is set back.

_BLOB = b"%blob:"  # A blob is a row of `cells`, and so is swept with them. No limiter's name is encoded like this.
_READ_BLOB = "SELECT state FROM cells WHERE key = ? AND idle > ?"
_WRITE_BLOB = "REPLACE INTO cells VALUES (?, 0, 0, 0, 0, ?, 0, ?)"

RUNS_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS runs (key BLOB, life INTEGER, expires INTEGER, clock INTEGER, entries BLOB,"
    " PRIMARY KEY (key, life, expires))",
    "CREATE INDEX IF NOT EXISTS runs_by_expiry ON runs (clock, expires)",
)
_READ_RUN = "SELECT entries FROM runs WHERE key = ? AND life = ? AND expires = ?"
_NEWEST_RUN = "SELECT coalesce(max(expires), 0) FROM runs WHERE key = ? AND life = ?"
_WRITE_RUN = "REPLACE INTO runs VALUES (?, ?, ?, ?, ?)"
_DELETE_RUN = "DELETE FROM runs WHERE key = ? AND life = ? AND expires = ?"
_SWEEP_RUNS = "DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs WHERE clock = ? AND expires <= ? LIMIT 8)"

_LONG_ROW = 256  # In entries. A shorter row is left as it is.
_SHORTEST_RUN = 64
_KEPT_IN_ROW = 16  # The newest entries are the likeliest to be refunded.


def visit_rows(commands: Sequence[Command], connection: sqlite3.Connection) -> Sequence[Results]:
    clock = commands[0].clock
    now, clock_number = (clock.micros, clock.number) if clock else (wall_now(), 0)
    cells = _CellRows(connection, commands, now)
    results = cells.run(commands, now)
    if cells.claimed:
        connection.executemany(_WRITE, [cells.row(*each, clock_number, now) for each in cells.claimed.items()])
        if cells.lacks_rows or random.random() < 1 / _SWEEP_ONE_IN:
            connection.execute(_SWEEP, (clock_number, now, _KEPT_UNDER_MANUAL_CLOCK if clock else 0))
    return results


def read_blobs(names: Sequence[str], connection: sqlite3.Connection) -> list[bytes | None]:
    now = wall_now()
    rows = [connection.execute(_READ_BLOB, (_BLOB + name.encode(), now)).fetchone() for name in names]
    return [row[0] if row else None for row in rows]


def update_blob(name: str, change: BlobChange, connection: sqlite3.Connection) -> None:
    (data,), now = read_blobs([name], connection), wall_now()
    if blob := change(data, now):
        connection.execute(_WRITE_BLOB, (_BLOB + name.encode(), blob.data, blob.expiry(now)))
        connection.execute(_SWEEP, (0, now, 0))


class _CellRows(VisitCells):
    def __init__(self, connection: sqlite3.Connection, commands: Sequence[Command], now: int) -> None:
        super().__init__()
        self._connection = connection
        self._runs: dict[CellName, Runs] = {}
        limits = limits_by_cell(commands)
        self.loaded = {name: Cell() for name in limits}
        wanted = {encode_name(limit, name[1]): (name, limit) for name, limit in limits.items()}
        for row in connection.execute(_READ.format(", ?" * (len(wanted) - 1)), list(map(bytearray, wanted))):
            name, limit = wanted.pop(row[0])
            cell = self.loaded[name]
            key, cell.at, cell.expires, cell.blocked_until, cell.generation, state, has_runs = row
            cell.state = state and decode_state(limit, state)
            if has_runs and now < cell.expires and _may_fold(limit):
                self._runs[name] = Runs(connection, key, cell.generation, cell.state)
        self.lacks_rows = bool(wanted)

    def carry_out(self, operation: int, calls: Sequence[Call], now: int) -> list[Result]:
        for call in calls if self._runs else ():
            cell, runs = self.loaded[call.cell], self._runs.get(call.cell)
            if runs and runs.state is cell.state and now < cell.expires:
                runs.unfold_for(call, max(now, cell.at))
        return visit(self, operation, calls, now)

    def row(self, name: CellName, limit: Limit, clock: int, now: int) -> tuple[Any, ...]:
        cell, key, state = self.loaded[name], encode_name(limit, name[1]), None
        if cell.expires:
            if (runs := self._runs.get(name)) and runs.state is cell.state:
                runs.fold(cell.at, clock, now)
            elif _may_fold(limit) and len(cell.state[0]) > _LONG_ROW:
                Runs(self._connection, key, cell.generation, cell.state).fold(cell.at, clock, now)
            state = bytearray(encode_state(limit, cell.state))  # sqlite3 binds it far sooner than bytes.
        idle = max(cell.expires, cell.blocked_until)
        return bytearray(key), cell.at, cell.expires, cell.blocked_until, cell.generation, state, clock, idle


def _may_fold(limit: Limit) -> bool:
    """Leases stay in the row, where a worker that knows no runs can renew and release them."""
    return limit.shape.kernel == LEDGER and not limit.leased


class Runs:
    """The runs of one generation of one cell, during one visit. The methods change the state in place."""

    def __init__(self, connection: sqlite3.Connection, name: bytes, generation: int, state: State) -> None:
        self.state = state
        self._connection = connection
        self._owner = name, generation
        self._unfolded: list[State] = []

    def unfold_for(self, call: Call, t: int) -> None:
        """Unfolds the run that is expiring, the one that ends the call's wait, and the one with its receipt."""
        expiries, sums = self.state
        self._unfold(bisect_right(expiries, t))
        excess = sums[-1] + call.need - call.limit.capacity
        if excess > sums[bisect_right(expiries, t)]:
            self._unfold(bisect_left(sums, excess) - 1)
        if call.receipt.stamp > t:
            self._unfold(bisect_left(expiries, call.receipt.stamp))

    def fold(self, t: int, clock: int, now: int) -> None:
        """Puts back what was unfolded, and makes new runs if the row is long."""
        expiries, sums = self.state
        for run in self._unfolded:
            (first, *_, last), totals = run
            start, end = bisect_left(expiries, first), bisect_right(expiries, last)
            if end - start == len(totals) - 1 and sums[end] - sums[start] == totals[-1]:
                del expiries[start : end - 1], sums[start + 1 : end]
            else:
                self._connection.execute(_DELETE_RUN, (*self._owner, last))
                self._fold(start, end, clock)
        if len(expiries) <= _LONG_ROW:
            return
        expired = min(bisect_right(expiries, t), len(expiries) - 1)
        del expiries[:expired], sums[:expired]
        start = bisect_right(expiries, self._connection.execute(_NEWEST_RUN, self._owner).fetchone()[0])
        # Runs are as long as they are many, which keeps both to the square root.
        while (end := start + max(_SHORTEST_RUN, start)) + _KEPT_IN_ROW <= len(expiries):
            self._fold(start, end, clock)
            self._connection.execute(_SWEEP_RUNS, (clock, now))
            start += 1

    def _unfold(self, index: int) -> None:
        expiries, sums = self.state
        if index >= len(expiries) or (total := sums[index + 1] - sums[index]) < 2:
            return
        if any(times[0] <= expiries[index] <= times[-1] for times, _ in self._unfolded):
            return
        if row := self._connection.execute(_READ_RUN, (*self._owner, expiries[index])).fetchone():
            times, totals = run = decode_ledger(row[0])
            self._unfolded.append(run)
            expiries[index : index + 1] = times
            # The row's total holds: a worker that knows no runs may have refunded from it.
            base = sums[index]
            sums[index + 1 : index + 1] = [base + (each if each < total else total) for each in totals[1:-1]]

    def _fold(self, start: int, end: int, clock: int) -> None:
        expiries, sums = self.state
        if end - start > 1:
            entries = encode_ledger((expiries[start:end], sums[start : end + 1]))
            self._connection.execute(_WRITE_RUN, (*self._owner, expiries[end - 1], clock, entries))
            del expiries[start : end - 1], sums[start + 1 : end]
