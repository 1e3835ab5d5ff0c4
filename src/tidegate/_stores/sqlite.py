"""The SQLite store: each visit runs the Python engine inside one transaction. It also stands in for `shm://`."""

from __future__ import annotations

import logging
import os
import shutil
import sqlite3
import sys
import sysconfig
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from operator import methodcaller
from typing import ClassVar, TypeVar
from urllib.parse import quote, unquote

from .._core.errors import StoreError
from .._core.limits import MAX_LIMITS
from .._core.messages import PEEK, UNBLOCK, Command, Results
from .._runtime import fork
from .._runtime.log import log
from .._runtime.patience import Patience
from . import sqlite_cells
from .base import BlobChange, Busy, Capabilities, Outage, Settings
from .batches import BatchingStore
from .shared import tries
from .shm_files import make_private_folder
from .url import DEFAULT_TIMEOUT, StoreUrl, read_timeout

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"tide")
_VERSION = 1
_SCHEMA = (
    "CREATE TABLE cells (key BLOB PRIMARY KEY, at INTEGER, expires INTEGER, blocked INTEGER, life INTEGER,"
    " state BLOB, clock INTEGER, idle INTEGER)",
    "CREATE INDEX cells_by_idle ON cells (clock, idle)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
_HAS_RUNS = "SELECT 1 FROM sqlite_master WHERE name = 'runs'"
_SET_UP_TIMEOUT = 10
# With no GIL, a cached statement is freed only when the thread that made it next runs. Until then it keeps a closed
# connection open, even across a fork.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 128
# It is larger than a visit's write. No cell has its name, and it is idle, so a sweep would remove it.
_WRITE_PROBE = "REPLACE INTO cells VALUES (CAST('probe' AS BLOB), 0, 0, 0, 0, randomblob(65536), 0, 0)"
_DELETE_PROBE = "DELETE FROM cells WHERE key = CAST('probe' AS BLOB)"


def sqlite_settings(url: StoreUrl) -> Settings:
    if not url.path.startswith("/") or url.path in ("/", "/:memory:"):
        raise ValueError("write sqlite:///relative/path.db or sqlite:////absolute/path.db")
    path = os.path.abspath(os.path.expanduser(unquote(url.path[1:])))
    timeout = url.read(timeout=read_timeout).get("timeout", DEFAULT_TIMEOUT)
    return Settings(SqliteStore, (path, timeout), Capabilities(shared=True))


class _Preempted(Exception):
    """A call from a signal handler or a finalizer has rolled the transaction back."""


class _SelfClosing(sqlite3.Connection):
    def __del__(self) -> None:
        """The collector may come to it before its store, and Python would then warn that it was left open."""
        with suppress(sqlite3.ProgrammingError):  # It never opened.
            self.close()


class SqliteStore(BatchingStore):
    _connection: sqlite3.Connection | None = None

    def __init__(self, path: str, timeout: float, label: str | None = None) -> None:
        self._lock = fork.lock()
        super().__init__(label or f"sqlite:///{path}", timeout, most_visits=1, most_cells=MAX_LIMITS)
        self._path = path
        self.is_new_file = not os.path.exists(path)
        self.source = f"sqlite:///{quote(path)}?timeout={timeout}"  # Another process may be in another folder.
        try:
            self._retry(self._connect, _SET_UP_TIMEOUT)
        except Outage as problem:
            raise StoreError(f"cannot open {self.label}: {problem}") from None
        self._identity = _identity(path)

    def close(self) -> None:
        with self._lock:
            if connection := self._connection:
                self._connection = None
                connection.close()

    # A connection that crosses a fork can corrupt the file, even by being closed.
    before_fork = __del__ = close

    def is_replaced(self) -> bool:
        return _identity(self._path) != self._identity

    def _visit(self, commands: Sequence[Command]) -> Sequence[Results]:
        operations = {command.operation for command in commands}
        begin = "BEGIN" if operations == {PEEK} else "BEGIN IMMEDIATE"
        return self._run(begin, partial(sqlite_cells.visit_rows, commands), UNBLOCK in operations)

    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        with self._errand():
            return self._run("BEGIN", partial(sqlite_cells.read_blobs, names))

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        with self._errand():
            self._run("BEGIN IMMEDIATE", partial(sqlite_cells.update_blob, name, change), durable)

    def probe(self, command: Command) -> None:
        """It has to write, or a full disk would look sound."""
        for statement in (_WRITE_PROBE, _DELETE_PROBE):
            self._run("BEGIN IMMEDIATE", methodcaller("execute", statement))

    def _run(self, begin: str, body: Callable[[sqlite3.Connection], T], durable: bool = False) -> T:
        return self._retry(partial(self._transact, begin, body, durable), self.timeout)

    def _retry(self, action: Callable[[], T], timeout: float) -> T:
        """SQLite's own busy handler sleeps ever longer, which starves whoever has waited longest."""
        versions: set[object] = set()
        for _ in tries(max(timeout, self.longest_wait)):
            with self._lock:
                try:
                    return action()
                except _Preempted:
                    continue
                except sqlite3.Error as error:
                    code = getattr(error, "sqlite_errorcode", 0)
                    if code & 0xFF != sqlite3.SQLITE_BUSY:
                        # On a full disk, closing would free the log's space, and only until it had refilled.
                        if code not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
                            self.close()
                        raise Outage(str(error)) from None
                version = self._data_version()
            if version not in versions:
                versions.add(version)
                patience = Patience()
            if patience.is_over(timeout):
                break
        else:
            if len(versions) > 1:
                raise Busy(f"other writers left no turn within {self.longest_wait:g} s")
        raise Outage(f"the database was locked for over {self.timeout:g} s")

    def _data_version(self) -> object:
        """It changes when another connection commits, which shows that the file is not stuck."""
        with suppress(sqlite3.Error):
            return self._connection and self._connection.execute("PRAGMA data_version").fetchone()
        return None

    def _transact(self, begin: str, body: Callable[[sqlite3.Connection], T], durable: bool) -> T:
        if (interrupted := self._connection) and interrupted.in_transaction:
            # This call comes from a signal handler or a finalizer, and cannot wait for the one that it interrupted.
            # That one is made to fail at its next write, and starts again.
            self._connection = None
            interrupted.rollback()
            interrupted.execute("PRAGMA query_only = ON")
        connection = self._connection or self._connect()
        try:
            if durable:
                connection.execute("PRAGMA synchronous = FULL")
            connection.execute(begin)
            result = body(connection)
            connection.execute("COMMIT")
        except sqlite3.Error:
            if connection is not self._connection:
                raise _Preempted from None
            raise
        finally:
            if connection is self._connection:
                connection.rollback()  # It does nothing after a commit.
                if durable:
                    connection.execute("PRAGMA synchronous = NORMAL")
            else:
                connection.close()
        return result

    def _connect(self) -> sqlite3.Connection:
        with suppress(OSError):  # SQLite would let everyone read a new file. It reports any other fault itself.
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(
            self._path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            factory=_SelfClosing,
            cached_statements=_CACHED_STATEMENTS,
        )
        try:
            new = self._is_new(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            if new or not connection.execute(_HAS_RUNS).fetchone():
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    for statement in _SCHEMA if self._is_new(connection) else ():
                        connection.execute(statement)
                    for statement in sqlite_cells.RUNS_SCHEMA:
                        connection.execute(statement)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != _APPLICATION_ID and (application or version or tables):
            raise StoreError(f"{self._path} is another program's database; give tidegate a file of its own")
        if tables and version != _VERSION:
            raise StoreError(f"{self._path} has format version {version}, and this tidegate knows only {_VERSION}")
        return not tables


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class PortableShmStore(SqliteStore):
    """`shm://` without the shared table, which needs Linux and the C core: a file in a folder of this user's."""

    _all: ClassVar[weakref.WeakSet[PortableShmStore]] = weakref.WeakSet()

    def __init__(self, name: str, folder: str, timeout: float) -> None:
        self._folder = folder
        super().__init__(os.path.join(folder, "limits.db"), timeout, f"shm://{name}")
        self.source = f"shm://{name}?timeout={timeout}"
        self._all.add(self)
        log().log(
            logging.WARNING if sys.platform == "linux" else logging.INFO,  # Elsewhere there is no cure.
            "%s is kept in SQLite, in %s, which is slower. The shared table needs Linux, /dev/shm and the C core"
            " in the process that makes the store; once those are there, call remove_store() on it",
            self.label,
            folder,
        )

    def _connect(self) -> sqlite3.Connection:
        if os.path.isfile(self._folder):
            raise StoreError(
                f"{self._folder} is a shared table, which this process cannot use without tidegate's C core; install"
                " tidegate where there is a compiler, or call remove_store() once nothing uses the table"
            )
        try:
            make_private_folder(self._folder)  # Each time, since a system may clear its temporary files.
        except OSError as error:
            raise StoreError(f"cannot make {self._folder}: {error.strerror}") from None
        return super()._connect()

    def _is_removed(self) -> bool:
        """Only a decision makes the file again, or work in the background would bring it back. Hold the lock."""
        return not (self._connection or os.path.exists(self._path))

    def read_blobs(self, names: Sequence[str]) -> list[bytes | None]:
        with self._lock:
            return [None] * len(names) if self._is_removed() else super().read_blobs(names)

    def update_blob(self, name: str, change: BlobChange, durable: bool = False) -> None:
        with self._lock:
            if self._is_removed():
                raise Outage(f"{self.label} has been removed")
            super().update_blob(name, change, durable)

    @classmethod
    def remove(cls, folder: str) -> None:
        with ExitStack() as locks:
            for store in list(cls._all):
                if store._folder == folder:
                    locks.enter_context(store._lock)  # Or background work could open the file again meanwhile.
                    store.close()  # Windows deletes no file that is open.
            shutil.rmtree(folder)
