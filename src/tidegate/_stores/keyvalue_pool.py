"""The pool of a key-value store's connections, and the sweeping done on them."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable
from contextlib import suppress

from .._core.clock import monotonic
from .._core.errors import StoreError
from .._runtime import background
from .._runtime.log import WarnOnce
from .base import Connection, Outage
from .pool import Pool, Pooled

FAILURES = (Outage, OSError)  # What a connection raises in an outage.

_SWEEP_EVERY, _SHORTEST_REST = 1.0, 0.005  # Seconds.

_inherited: list[Connection] = []  # Closing or even collecting one could end the parent's session.


def describe(error: BaseException) -> str:
    """One line, for a log."""
    return _without_passwords(" ".join(str(error).split()) or type(error).__name__)


def _without_passwords(text: str) -> str:
    """A client library may quote the URL."""
    return re.sub(r"(?<=://)\S*@|password=[^\s&]*", "", text)


def _close(connection: Connection, owner: int) -> None:
    if os.getpid() != owner:
        _inherited.append(connection)
        return
    with suppress(*FAILURES):
        connection.close()


class Loan(Pooled):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.close = weakref.finalize(self, _close, connection, os.getpid())
        self.close.atexit = False  # Prefetch gives its units back at exit.


class ConnectionPool(Pool[Loan]):
    """It also paces `Connection.sweep`. A call takes one step now and then, and leaves any backlog to a thread."""

    def __init__(self, connect: Callable[[], Connection], label: str, timeout: float, size: int) -> None:
        super().__init__(timeout, size)
        self._open_connection, self._label, self._timeout = connect, label, timeout
        self._wait_for_first = self._longest_wait  # The very first may have a table to make.
        self._has_connected = False
        self._sweep_due = 0.0
        self._swept_generation = 0  # When the backlog was found.
        self._backlog = background.Chore("sweep", background.weakly(self._work_on_backlog))
        self._warn = WarnOnce()

    def _connect(self) -> Loan:
        try:
            connection = self._open_connection()
        except (StoreError, OSError) as error:
            if isinstance(error, FAILURES) or self._has_connected:
                raise Outage(describe(error)) from None
            raise StoreError(f"cannot use {self._label}: {_without_passwords(str(error))}") from None
        self._has_connected, self._wait_for_first = True, self._timeout
        return Loan(connection)

    def _can_do_without(self, error: Exception) -> bool:
        return isinstance(error, Outage)

    def discard(self, connection: Loan) -> None:
        connection.close()
        super().discard(connection)

    def sweep_and_give_back(self, loan: Loan) -> None:
        """It sweeps only if a step is due."""
        if (now := monotonic()) < self._sweep_due or self._backlog.is_running:
            self.give_back(loan)
            return
        self._sweep_due = now + _SWEEP_EVERY
        if self._sweep(loan):
            self._swept_generation = loan.generation
            self._backlog.schedule(_SHORTEST_REST)

    def _sweep(self, loan: Loan) -> bool:
        """It raises nothing, since the call that lent its connection has been decided."""
        try:
            has_more = loan.connection.sweep()
        except Exception as error:
            self.discard(loan)
            self._warn("%s could not be swept, and will grow until it can: %s", self._label, describe(error))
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
