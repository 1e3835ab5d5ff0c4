"""One connection, and how it can fail. redis-py opens it and logs in, and a `Wire` takes its socket over."""

from __future__ import annotations

import copy
import inspect
import socket
import ssl
import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import hiredis
import redis
from redis.exceptions import ClusterDownError, TryAgainError

from ..._runtime import fork
from ..base import Outage, ReplyLost
from ..pool import NO_ANSWER, Pooled, poller
from ..shared import LONGEST_WAIT
from .settings import Endpoint

_TEMPORARY_CODES = {"BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "OOM", "TRYAGAIN"}
# A full server, and a proxy that cannot reach a shard, have no code of their own.
_TEMPORARY_WORDS = (
    "max number of clients",
    "ERR Connection ",
    "ERR Broken pipe",
    "No route to host",
    "upstream failure",
    "no upstream host",
)


class Rejected(Outage):
    """The server turned down the credentials or the command. If it has never answered, that is a mistake in set-up."""


def is_temporary(reply: object) -> bool:
    text = str(reply)
    return text.partition(" ")[0] in _TEMPORARY_CODES or any(words in text for words in _TEMPORARY_WORDS)


def error_for(reply: object, server: Endpoint) -> Outage:
    return (Outage if is_temporary(reply) else Rejected)(redact(reply, server))


def redact(message: object, server: Endpoint) -> str:
    """A server's or a library's message, with no password in it."""
    text = str(message).partition(", with args")[0]
    if password := server.arguments.get("password"):
        text = text.replace(password.decode("latin-1") if isinstance(password, bytes) else password, "***")
    return text if text.isprintable() else repr(text)


_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire(Pooled):
    """After an `Outage` it is good only for `late_reply`."""

    def __init__(self, connected: socket.socket, server: Endpoint) -> None:
        self.socket = connected
        self.server = server
        self.unsent = b""
        self._late_replies: list[Any] = []
        connected.setblocking(False)
        self._reader = hiredis.Reader()
        self._poll = poller(connected.fileno())
        weakref.finalize(self, connected.close).atexit = False

    def is_stale(self) -> bool:
        """Once a request is sent, it is too late to tell."""
        return bool(self._poll(0))

    def send(self, data: bytes = b"") -> None:
        """What does not fit stays in `unsent`."""
        self.unsent += data
        try:
            self.unsent = self.unsent[self.socket.send(self.unsent) :]
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            raise ReplyLost(f"the connection was lost: {error}") from None

    def receive(self) -> list[Any]:
        """The replies that have arrived."""
        replies = []
        try:
            if not (data := self.socket.recv(65536)):
                raise ReplyLost("the server closed the connection")
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                if reply != b"OK":  # That one answers ASKING.
                    replies.append(reply)
        except _WOULD_BLOCK:
            pass
        except (OSError, hiredis.ProtocolError) as error:
            raise ReplyLost(f"the connection was lost: {error}") from None
        return replies

    def ask(self, data: bytes, timeout: float, count: int = 1) -> list[Any]:
        """The timeout is for the server's silence. What is there counts, however late this thread comes to look."""
        self.send(data)
        replies: list[Any] = []
        while len(replies) < count:
            poll = poller(self.socket.fileno(), or_room=True) if self.unsent else self._poll
            if not (poll(1000 * timeout) or poll(0)):
                raise ReplyLost(NO_ANSWER % timeout)
            if self.unsent:
                self.send()
            replies += self.receive()
        return replies

    def late_reply(self, number: int) -> Any:
        """Of those that were due when it was given up, counting from 0. None if that one has not come."""
        if number >= len(self._late_replies):
            self._late_replies += self.receive()
        return self._late_replies[number] if number < len(self._late_replies) else None


T = TypeVar("T")

_TLS_MISTAKES = (ssl.SSLError, ssl.SSLCertVerificationError, FileNotFoundError, PermissionError, IsADirectoryError)
_PASSING = (OSError, redis.ConnectionError, ClusterDownError, TryAgainError)
# With these, redis-py sends no CLIENT SETINFO, which costs round trips and makes twemproxy hang up.
_NO_SETINFO: dict[str, None] = dict.fromkeys(
    ["driver_info"]
    if "driver_info" in inspect.signature(redis.connection.AbstractConnection).parameters
    else ["lib_name", "lib_version"]
)


def connect(server: Endpoint, timeout: float) -> Wire:
    """Blocks, for as long as the timeout at each step. Any failure is an `Outage`, and never a `ReplyLost`."""
    try:
        with fork.lock():  # The user's code may import, or take locks of its own.
            server = _with_credentials(server)
        with fork.unless_asleep():  # Connecting takes locks in the importer, the resolver and OpenSSL.
            return Wire(_open_socket(server, timeout), server)
    except Outage:
        raise
    except redis.TimeoutError:
        raise Outage(NO_ANSWER % timeout) from None
    except (redis.RedisError, OSError, UnicodeError) as error:
        bad_tls = server.tls and type(error.__cause__ or error.__context__) in _TLS_MISTAKES
        refused = isinstance(error, redis.AuthenticationError)
        passing = is_temporary(error) or (isinstance(error, _PASSING) and not refused and not bad_tls)
        raise (Outage if passing else Rejected)(redact(error, server)) from None
    except Exception as error:  # The user's code may put a secret in its message.
        hooks = " or ".join(server.hooks()) or "redis-py"
        raise (Outage if server.hooks() else Rejected)(f"{hooks} raised {type(error).__name__}") from None


def _with_credentials(server: Endpoint) -> Endpoint:
    arguments = dict(server.arguments)
    if (provider := arguments.pop("credential_provider", None)) is None:
        return server
    try:
        *username, password = provider.get_credentials() or [None]
    except NotImplementedError:
        raise Rejected("the credential_provider needs a get_credentials() that is not async") from None
    except Exception as error:  # Its message may hold a secret.
        raise Outage(f"the credential_provider raised {type(error).__name__}") from None
    return replace(server, arguments=arguments | {"username": username[0] if username else None, "password": password})


def _open_socket(server: Endpoint, timeout: float) -> socket.socket:
    kind: Any = redis.SSLConnection if server.tls else redis.Connection
    kind = server.connection_class or (redis.UnixDomainSocketConnection if "path" in server.arguments else kind)
    ours = {"protocol": 2, "socket_timeout": timeout, "socket_connect_timeout": timeout, **_NO_SETINFO}
    try:
        connection = kind(**server.arguments | ours)
    except (TypeError, KeyError) as error:
        raise Rejected(f"the connection_class {kind.__name__} refused a setting: {redact(error, server)}") from None
    try:
        connection.connect()
        if server.after_login:
            server.after_login(connection)
        # redis-py has no public way to the socket. `scripts/redis-py` tests this on its oldest and newest versions.
        if not isinstance(taken := getattr(connection, "_sock", None), socket.socket):
            raise Rejected(f"the connection_class {kind.__name__} of redis-py {redis.__version__} gives no socket")
        connection._sock = None
        return taken
    finally:
        connection.disconnect()


def query(wire: Wire, timeout: float, *commands: Any) -> list[Any]:
    """The replies to commands that change nothing, so that losing them is no `ReplyLost`."""
    try:
        return wire.ask(b"".join(map(hiredis.pack_command, commands)), timeout, len(commands))
    except ReplyLost as lost:
        raise Outage(*lost.args) from None


def first_of(servers: list[Endpoint], timeout: float, action: Callable[[Endpoint, float], T]) -> T:
    """The result from the first server that gives one. It is asked first next time.

    The action is given a timeout. A slow server gets the longest only after the others have had their turn.
    """
    longest = max(timeout, LONGEST_WAIT)
    for allowed, server in product([timeout, longest] if len(servers) > 1 else [longest], servers):
        try:
            result = action(server, allowed)
        except Outage as outage:
            problem = copy.copy(outage)  # With no traceback, which would lead back to this frame.
        else:
            servers[:] = [server, *(other for other in servers[:] if other is not server)]
            return result
    raise copy.copy(problem)
