"""A whole store from a `Connection`, which knows only keys, bytes and expiry. The engine runs in this process.

It borrows a connection for each visit, tries again after a conflict, and tells outages from mistakes.
"""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from .._core.clock import monotonic
from .._core.codec import decode_cell, decode_post, encode_cell, encode_name, encode_post, text_name
from .._core.engine import Cell
from .._core.errors import StoreError
from .._core.limits import MAX_LIMITS, Limit
from .._core.messages import DONE, HIT, PEEK, TAKE, UNBLOCK, Command, Results
from .._core.numbers import NEVER, SECOND, microseconds
from .._runtime.background import Chore, weakly
from .._runtime.log import WarnOnce
from .base import (
    BlobChange,
    Busy,
    Capabilities,
    Change,
    Connection,
    DurableWrite,
    LastingWrite,
    Outage,
    ReplyLost,
    RolledBack,
    Settings,
    Write,
)
from .batches import BatchingStore, VisitCells, limits_by_cell
from .pool import Pool, Pooled
from .shared import tries
from .url import DEFAULT_TIMEOUT, StoreUrl, read_timeout, whole_reader

_MOST_CONNECTIONS = 1000
_CLOCK_SLACK = 1.0  # For a server whose expiry runs a little ahead of the clock that it reports.
_LASTING_FROM = 3600 * SECOND  # A period.
_PROBE = Write("!probe", b"\x01", 1.0)
_FAILURES = (Outage, OSError)  # What a connection raises in an outage.
_SWEEP_EVERY, _SHORTEST_REST = 1.0, 0.005  # Seconds.

_inherited: list[Connection] = []  # Closing or even collecting one could end the parent's session.


def keyvalue_settings(kind: type[Connection], url: StoreUrl) -> Settings:
    url, options = url.take(timeout=read_timeout, max_connections=whole_reader(1, _MOST_CONNECTIONS))
    kind.check_url(url.in_full())
    arguments = kind, url, options.get("timeout", DEFAULT_TIMEOUT), options.get("max_connections", 4)
    return Settings(KeyValueStore, arguments, Capabilities(shared=True, multi_key=kind.multi_key))


class KeyValueStore(BatchingStore):
    def __init__(self, kind: type[Connection], url: StoreUrl, timeout: float, max_connections: int) -> None:
        super().__init__(repr(url), timeout, max_connections, MAX_LIMITS if kind.multi_key else 1)
        # A value outlives its cell by this. With less, a key could be written and expire between another's read and
        # write, and seem never to have changed.
        self._grace = timeout + _CLOCK_SLACK
        self._pool = _ConnectionPool(partial(kind, url.in_full(), timeout), self.label, timeout, max_connections)

    def close(self) -> None:
        self._pool.retire()

    def _visit(self, commands: Sequence[Command]) -> Sequence[Results]:
        if len((first := commands[0]).calls) > 1 and not self.capabilities.multi_key:  # It is alone.
            if first.operation in (HIT, PEEK, TAKE):
                raise StoreError(f"{self.label} can change only one key at a time")
            parts = [first.replace(calls=[call]) for call in first.calls]  # Changes do not depend on each other.
            return [[self._visit([part])[0][0] for part in parts]]
        limits = limits_by_cell(commands)
        keys = {name: text_name(encode_name(limit, name[1])) for name, limit in limits.items()}
        results: list[Results] = []  # Of the last run of `change`.

        def change(values: Sequence[bytes | None], seconds: float) -> list[Write]:
            now = first.clock.micros if first.clock else _micros(seconds)
            cells = VisitCells()
            for name, value in zip(limits, values, strict=True):
                cells.loaded[name] = Cell() if value is None else decode_cell(limits[name], value)
            results[:] = cells.run(commands, now)
            writes = []
            for name, limit in cells.claimed.items():
                cell = cells.loaded[name]
                idle_from = max(cell.expires, cell.blocked_until, now)
                ttl = None if first.clock or idle_from >= NEVER else (idle_from - now) / SECOND + self._grace
                writes.append(_kind_of_write(commands, limit)(keys[name], encode_cell(limit, cell), ttl))
            return writes

        try:
            self._update(list(keys.values()), change)
        except ReplyLost as lost:
            pairs = zip(commands, results, strict=False)
            lost.late_results = {each: partial(_lease_receipts, each, got) for each, got in pairs if not each.clock}
            raise
        return results

    def probe(self, command: Command) -> None:
        """It has to write, or a read-only server would look sound."""
        self._update([_PROBE.key], lambda values, now: [_PROBE])

    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        found: dict[str, bytes | None] = {}

        def look(keys: Sequence[str], values: Sequence[bytes | None], seconds: float) -> list[Write]:
            found.update({key: _unexpired(value, _micros(seconds)) for key, value in zip(keys, values, strict=True)})
            return []

        keys, at_once = list(map(_blob_key, names)), self._most_cells
        with self._errand():
            for start in range(0, len(keys), at_once):
                batch = keys[start : start + at_once]
                self._update(batch, partial(look, batch))
        return [found[key] for key in keys]

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        def write(values: Sequence[bytes | None], seconds: float) -> list[Write]:
            now = _micros(seconds)
            if not (blob := change(_unexpired(values[0], now), now)):
                return []
            ttl = None if blob.seconds is None else blob.seconds + self._grace
            kind = DurableWrite if durable else Write
            return [kind(_blob_key(name), encode_post(blob.expiry(now), blob.data), ttl)]

        with self._errand():
            self._update([_blob_key(name)], write)

    def _update(self, keys: Sequence[str], change: Change, may_reconnect: bool = True) -> None:
        """Raises `Busy` if other callers kept it from its turn, and any other `Outage` if the store failed."""
        loan = self._pool.take()
        began = monotonic()
        writes: Sequence[Write] | None = None  # Once the current try has come that far.

        def watched(values: Sequence[bytes | None], now: float) -> Sequence[Write]:
            nonlocal writes
            writes = change(values, now)
            return writes

        try:
            for _ in tries(self.longest_wait):
                writes = None
                is_done = loan.connection.update(keys, watched)
                if is_done is True and writes is not None:
                    break
                if is_done is not False:
                    raise TypeError("a Connection's update must call change, and return True or False")
        except _FAILURES as failure:
            cause, is_rolled_back = _describe(failure), isinstance(failure, RolledBack)
        except BaseException:
            self._pool.discard(loan)
            raise
        else:
            self._pool.sweep_and_give_back(loan)
            if not is_done:
                raise Busy(f"other writers left no turn within {self.longest_wait:g} s")
            return
        # A connection that the server dropped while it was idle fails at once, before anything is written.
        was_dropped = may_reconnect and not writes and monotonic() - began < self.timeout / 2
        self._pool.retire(None if was_dropped or is_rolled_back else Outage(cause))
        self._pool.discard(loan)
        if not (was_dropped or is_rolled_back):
            raise (ReplyLost if writes else Outage)(cause)
        self._update(keys, change, may_reconnect=False)


def _kind_of_write(commands: Sequence[Command], limit: Limit) -> type[Write]:
    if UNBLOCK in [command.operation for command in commands]:
        return DurableWrite
    return LastingWrite if limit.period >= _LASTING_FROM else Write


def _lease_receipts(command: Command, results: Results) -> Results:
    """Of a write that may have been made. A lease has a stamp of its own, so it is safe to release either way."""
    return [each if call.limit.leased else DONE for call, each in zip(command.calls, results, strict=True)]


def _micros(seconds: float) -> int:
    return microseconds(seconds, "the store's time")


def _blob_key(name: str) -> str:
    return "!blob:" + text_name(name.encode())


def _unexpired(value: bytes | None, now: int) -> bytes | None:
    """A server may keep a value beyond its time to live, so a blob carries its expiry."""
    if value is None:
        return None
    expiry, data = decode_post(value)
    return data if now < expiry else None


def _describe(error: BaseException) -> str:
    """One line, for a log."""
    return _without_passwords(" ".join(str(error).split()) or type(error).__name__)


def _without_passwords(text: str) -> str:
    """A client library may quote the URL."""
    return re.sub(r"(?<=://)\S*@|password=[^\s&]*", "", text)


def _close(connection: Connection, owner: int) -> None:
    if os.getpid() != owner:
        _inherited.append(connection)
        return
    with suppress(*_FAILURES):
        connection.close()


class _Loan(Pooled):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.close = weakref.finalize(self, _close, connection, os.getpid())
        self.close.atexit = False  # Prefetch gives its units back at exit.


class _ConnectionPool(Pool[_Loan]):
    """It also paces `Connection.sweep`. A call takes one step now and then, and leaves any backlog to a thread."""

    def __init__(self, connect: Callable[[], Connection], label: str, timeout: float, size: int) -> None:
        super().__init__(timeout, size)
        self._open_connection, self._label = connect, label
        self._wait_for_first = self.longest_wait  # The very first may have a table to make.
        self._has_connected = False
        self._sweep_due = 0.0
        self._swept_generation = 0  # When the backlog was found.
        self._backlog = Chore("sweep", weakly(self._work_on_backlog))
        self._warn = WarnOnce()

    def _connect(self) -> _Loan:
        try:
            connection = self._open_connection()
        except (StoreError, OSError) as error:
            if isinstance(error, _FAILURES) or self._has_connected:
                raise Outage(_describe(error)) from None
            raise StoreError(f"cannot use {self._label}: {_without_passwords(str(error))}") from None
        self._has_connected, self._wait_for_first = True, self.timeout
        return _Loan(connection)

    def discard(self, connection: _Loan) -> None:
        connection.close()
        super().discard(connection)

    def sweep_and_give_back(self, loan: _Loan) -> None:
        """It sweeps only if a step is due."""
        if (now := monotonic()) < self._sweep_due or self._backlog.is_running:
            self.give_back(loan)
            return
        self._sweep_due = now + _SWEEP_EVERY
        if self._sweep(loan):
            self._swept_generation = loan.generation
            self._backlog.schedule(_SHORTEST_REST)

    def _sweep(self, loan: _Loan) -> bool:
        """It raises nothing, since the call that lent its connection has been decided."""
        try:
            has_more = loan.connection.sweep()
        except Exception as error:
            self.discard(loan)
            self._warn("%s could not be swept, and will grow until it can: %s", self._label, _describe(error))
            return False
        self._warn.rearm()
        self.give_back(loan)
        return has_more

    def _work_on_backlog(self) -> float | None:
        """Rests for as long as it works. If the store fails or is closed it stops, and a later call starts it again."""
        began = monotonic()
        with suppress(Outage):
            if self.generation == self._swept_generation and self._sweep(self.take()):
                return max(monotonic() - began, _SHORTEST_REST)
        return None
