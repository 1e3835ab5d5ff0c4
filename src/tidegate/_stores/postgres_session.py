"""A connection that sends a whole transaction in one round trip, and keeps a deadline.

It uses psycopg's libpq layer, since the layer above would wait for ever for a server that has stopped.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import psycopg
from psycopg import pq

from .._core.errors import StoreError
from .base import Outage, RolledBack
from .pool import NO_ANSWER, poller

Query: TypeAlias = tuple[str, Sequence[bytes | None]]  # SQL, and its parameters in binary form.
Reply: TypeAlias = pq.abc.PGresult

SET_UP_TIMEOUT = 2  # Seconds for each step of connecting, unless the store's timeout is longer.

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED", ()
_COMMIT = "COMMIT", ()
_IDLE_TOO_LONG = "25P03"
_BINARY, _ERROR, _SYNC = pq.Format.BINARY, pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.PIPELINE_SYNC
# libpq gives no SQLSTATE for a failure to connect.
_MISTAKE = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|(role|database) \S+ does not exist"
    r"|no such (user|database)|not permitted to log in|permission denied for database|certificate"
    r"|server does not support SSL|invalid \S+ value|unsupported startup parameter"
    r"|unrecognized configuration parameter|invalid value for parameter"
    # The server's translations of "password authentication failed".
    r"|Passwort-Auth|autentificación password|par mot de passe|con password|パスワード認証|პაროლით|password 인증"
    r"|по паролю|Lösenordsaut|допомогою пароля|Password 认证"
)


class QueryFailed(Outage):
    """The server answered with an error."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(
            (reply.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or reply.error_message).decode(errors="replace")
        )
        self.code = (reply.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()


class Session:
    """`timeout` is how long the server may be silent. Time spent in this process does not count."""

    def __init__(self, parameters: dict[str, Any], table: str, timeout: float) -> None:
        self._table = table
        self.timeout = max(timeout, SET_UP_TIMEOUT)
        self._connection = _connect(parameters, self.timeout)
        self._libpq = self._connection.pgconn
        self._libpq.enter_pipeline_mode()
        self._poll = poller(self._libpq.socket)
        self._prepared: dict[str, bytes] | None = None  # The name of each statement, if the server will keep them.
        # What starts each transaction, unless the server keeps that too.
        self._preamble = [_BEGIN, _settings(self.timeout, is_local=True)]

    def settle_in(self, timeout: float) -> None:
        """A pooler such as PgBouncer makes up a process id. Behind one, nothing may outlast a transaction."""
        (reply,) = self.transact([("SELECT pg_backend_pid()", ())])
        if int.from_bytes(reply.get_value(0, 0) or b"") == self._libpq.backend_pid:
            self.transact([_settings(timeout, is_local=False)])
            self._prepared, self._preamble = {}, []
        else:
            self._preamble = [_BEGIN, _settings(timeout, is_local=True)]
        self.timeout = timeout

    def transact(self, statements: Sequence[Query]) -> list[Reply]:
        """A whole transaction."""
        if not self._preamble:
            return self._exchange(statements)
        return self._exchange([*self._preamble, *statements, _COMMIT])[len(self._preamble) : -1]

    def begin(self, statements: Sequence[Query]) -> list[Reply]:
        return self._exchange([*(self._preamble or [_BEGIN]), *statements])[-len(statements) :]

    def commit(self, statements: Sequence[Query]) -> None:
        self._exchange([*statements, _COMMIT])

    def roll_back(self) -> None:
        """After a `QueryFailed`, makes the session fit for use again."""
        if self._libpq.transaction_status != pq.TransactionStatus.IDLE:
            self._exchange([("ROLLBACK", ())])

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, statements: Sequence[Query]) -> list[Reply]:
        libpq, prepared = self._libpq, self._prepared
        try:
            for sql, _ in statements:
                if prepared is not None and sql not in prepared:
                    name = b"tidegate_%d" % len(prepared)
                    libpq.send_prepare(name, self._with_table(sql))
                    self._sync()
                    prepared[sql] = name
            for sql, parameters in statements:
                formats = [_BINARY] * len(parameters)
                if prepared is None:
                    libpq.send_query_params(self._with_table(sql), parameters, None, formats, _BINARY)
                else:
                    libpq.send_query_prepared(prepared[sql], parameters, formats, _BINARY)
            return self._sync()
        except psycopg.Error as error:
            raise Outage(str(error)) from None

    def _with_table(self, sql: str) -> bytes:
        return sql.replace("@table", self._table).encode()

    def _sync(self) -> list[Reply]:
        """The replies to all that has been sent. An error of the server's says more than the hang-up after it."""
        libpq, replies, failure = self._libpq, [], None
        libpq.pipeline_sync()
        try:
            while libpq.flush():
                self._wait(poller(libpq.socket, or_room=True))
            while (status := (reply := self._receive()).status) != _SYNC:
                replies.append(reply)
                if status == _ERROR:
                    failure = failure or QueryFailed(reply)
        except (psycopg.Error, Outage) as error:
            if failure and failure.code == _IDLE_TOO_LONG:
                raise RolledBack(str(failure)) from None
            raise Outage(str(failure or error)) from None
        if failure:
            raise failure
        return replies

    def _receive(self) -> Reply:
        for _ in range(2):  # libpq puts a None after each statement's reply.
            while self._libpq.is_busy():
                self._wait(self._poll)
            if (reply := self._libpq.get_result()) is not None:
                return reply
        raise Outage("the connection was lost")

    def _wait(self, poll: Callable[[float], object]) -> None:
        # A slow signal handler can use up the first wait, and leave no time to look.
        if not (poll(1000 * self.timeout) or poll(0)):
            raise Outage(NO_ANSWER % self.timeout)
        self._libpq.consume_input()


def _connect(parameters: dict[str, Any], timeout: float) -> psycopg.Connection[Any]:
    defaults: dict[str, Any] = {"fallback_application_name": "tidegate", "target_session_attrs": "read-write"}
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = str(math.ceil(timeout))
    parameters = defaults | parameters
    parameters["client_encoding"] = "UTF8"
    try:
        with suppress(psycopg.errors.ConnectionTimeout):  # Its deadline also counts a stall of this process.
            return psycopg.connect(**parameters)
        return psycopg.connect(**parameters)
    except psycopg.Error as error:
        raise (StoreError if _MISTAKE.search(str(error)) else Outage)(" ".join(str(error).split())) from None


def _settings(timeout: float, is_local: bool) -> Query:
    milliseconds = math.ceil(1000 * timeout)
    settings = {
        "statement_timeout": milliseconds,  # The server would not notice that a client which waits for a lock has left.
        "idle_in_transaction_session_timeout": max(milliseconds, 1000),  # It frees the locks of a stopped process.
        "default_transaction_isolation": "read committed",  # A statement must see all that came before its lock.
        "synchronous_commit": "off",
        "enable_seqscan": "off",  # A plan that was made for an empty table has to suit a large one.
        "enable_bitmapscan": "off",
        "plan_cache_mode": "force_generic_plan",
        "jit": "off",
    }
    calls = [f"set_config('{name}', '{value}', {is_local})" for name, value in settings.items()]
    return f"SELECT {', '.join(calls)}", ()
