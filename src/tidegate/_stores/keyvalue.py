"""A whole store from a `Connection`, which knows only keys, bytes and expiry. The engine runs in this process.

It borrows a connection for each visit, tries again after a conflict, and tells outages from mistakes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from .._core.clock import monotonic
from .._core.codec import decode_cell, decode_post, encode_cell, encode_name, encode_post, text_name
from .._core.engine import Cell
from .._core.errors import StoreError
from .._core.limits import MAX_LIMITS
from .._core.messages import DONE, HIT, PEEK, TAKE, UNBLOCK, Command, Results
from .._core.numbers import NEVER, SECOND, microseconds
from .base import (
    BaseStore,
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
    Write,
)
from .batches import BatchingStore, VisitCells, limits_by_cell
from .keyvalue_pool import FAILURES, ConnectionPool, describe
from .shared import tries
from .url import DEFAULT_TIMEOUT, StoreUrl, read_timeout, whole_reader

_MOST_CONNECTIONS = 1000
_CLOCK_SLACK = 1.0  # For a server whose expiry runs a little ahead of the clock that it reports.
_LASTING_FROM = 3600 * SECOND  # A period.
_PROBE = Write("!probe", b"\x01", 1.0)


@dataclass(frozen=True)
class KeyValueSettings:
    kind: type[Connection]
    url: StoreUrl  # Without the options below.
    timeout: float = DEFAULT_TIMEOUT
    max_connections: int = 4

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(shared=True, multi_key=self.kind.multi_key)

    def open(self) -> BaseStore:
        return KeyValueStore(self)

    def connect(self) -> Connection:
        return self.kind(self.url.in_full(), self.timeout)


def keyvalue_settings(kind: type[Connection], url: StoreUrl) -> KeyValueSettings:
    url, options = url.take(timeout=read_timeout, max_connections=whole_reader(1, _MOST_CONNECTIONS))
    kind.check_url(url.in_full())
    return KeyValueSettings(kind, url, **options)


class KeyValueStore(BatchingStore):
    def __init__(self, settings: KeyValueSettings) -> None:
        most_cells = MAX_LIMITS if settings.kind.multi_key else 1
        super().__init__(label := repr(settings.url), settings.timeout, settings.max_connections, most_cells)
        self._grace = self.timeout + _CLOCK_SLACK
        self._pool = ConnectionPool(settings.connect, label, self.timeout, settings.max_connections)

    def close(self) -> None:
        self._pool.retire()

    def _visit(self, commands: Sequence[Command]) -> Sequence[Results]:
        if len((first := commands[0]).calls) > 1 and not self.capabilities.multi_key:  # It is alone.
            if first.operation in (HIT, PEEK, TAKE):
                raise StoreError(f"{self.label} can change only one key at a time")
            parts = [first.replace(calls=[call]) for call in first.calls]  # Changes do not depend on each other.
            return [[self._visit([part])[0][0] for part in parts]]
        visit = _CellChange(commands, self._grace)
        try:
            self._update(visit.keys, visit.change)
        except ReplyLost as lost:
            pairs = zip(commands, visit.results, strict=False)
            lost.late_results = {each: partial(_lease_receipts, each, got) for each, got in pairs if not each.clock}
            raise
        return visit.results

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
            return [
                (DurableWrite if durable else Write)(_blob_key(name), encode_post(blob.expiry(now), blob.data), ttl)
            ]

        with self._errand():
            self._update([_blob_key(name)], write)

    def _update(self, keys: Sequence[str], change: Change, may_reconnect: bool = True) -> None:
        """Raises `Busy` if other callers kept it from its turn, and any other `Outage` if the store failed."""
        loan = self._pool.take()
        began, watched = monotonic(), _WatchedChange(change)
        try:
            is_done = any(watched.try_on(loan.connection, keys) for _ in tries(self.longest_wait))
        except FAILURES as failure:
            cause, is_rolled_back = describe(failure), isinstance(failure, RolledBack)
        except BaseException:
            self._pool.discard(loan)
            raise
        else:
            self._pool.sweep_and_give_back(loan)
            if not is_done:
                raise Busy(f"other writers left no turn within {self.longest_wait:g} s")
            return
        # A connection that the server dropped while it was idle fails at once, before anything is written.
        was_dropped = may_reconnect and not watched.has_writes and monotonic() - began < self.timeout / 2
        self._pool.retire(None if was_dropped or is_rolled_back else Outage(cause))
        self._pool.discard(loan)
        if not (was_dropped or is_rolled_back):
            raise (ReplyLost if watched.has_writes else Outage)(cause)
        self._update(keys, change, may_reconnect=False)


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


class _WatchedChange:
    """Notes how far an update has come."""

    has_run = has_writes = False

    def __init__(self, change: Change) -> None:
        self._change = change

    def try_on(self, connection: Connection, keys: Sequence[str]) -> bool:
        """False after a conflict."""
        self.has_run = self.has_writes = False
        is_done = connection.update(keys, self)
        if not isinstance(is_done, bool) or (is_done and not self.has_run):
            raise TypeError(f"{type(connection).__name__}.update must call change, and return True or False")
        return is_done

    def __call__(self, values: Sequence[bytes | None], now: float) -> Sequence[Write]:
        writes = self._change(values, now)
        self.has_run, self.has_writes = True, bool(writes)
        return writes


class _CellChange:
    """`change` may run many times, and `results` are those of the last. A value outlives its cell by `grace` seconds.

    With less, a key could be written and expire between another's read and write, and seem never to have changed.
    """

    def __init__(self, commands: Sequence[Command], grace: float) -> None:
        self._commands, self._grace = commands, grace
        self._limits = limits_by_cell(commands)
        self._keys = {name: text_name(encode_name(limit, name[1])) for name, limit in self._limits.items()}
        self.keys = list(self._keys.values())
        self.results: list[Results] = []

    def change(self, values: Sequence[bytes | None], seconds: float) -> list[Write]:
        clock = self._commands[0].clock
        start, cells = clock.micros if clock else _micros(seconds), VisitCells()
        for (name, limit), value in zip(self._limits.items(), values, strict=True):
            cells.loaded[name] = Cell() if value is None else decode_cell(limit, value)
        self.results = cells.run(self._commands, start)
        is_durable = UNBLOCK in [command.operation for command in self._commands]
        writes = []
        for name, limit in cells.claimed.items():
            cell = cells.loaded[name]
            idle_from = max(cell.expires, cell.blocked_until, start)
            ttl = None if clock or idle_from >= NEVER else (idle_from - start) / SECOND + self._grace
            kind = DurableWrite if is_durable else LastingWrite if limit.period >= _LASTING_FROM else Write
            writes.append(kind(self._keys[name], encode_cell(limit, cell), ttl))
        return writes
