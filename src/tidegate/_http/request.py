"""One view of a request, whatever it came by."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from http.cookies import SimpleCookie
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, unquote
from uuid import UUID

from .._limiter.admission import Admission
from .._runtime.runtime import ASYNC, BLOCKING, Runtime
from . import backlog
from .addresses import Client, Clients
from .paths import PathReading, barest, normal, readings, segments, target_readings

RouteId: TypeAlias = tuple[Any, ...]

_ID_FIELDS = ("id", "pk", "sub", "user_id", "username", "identity")


def name_of(user: Any) -> str | None:
    """A name that is the same at each request, as `str(user)` need not be. None for an anonymous user."""
    if user is None or user is False or not getattr(user, "is_authenticated", user or user == 0):
        return None
    if isinstance(user, str | int | UUID) and user is not True:
        return str(user)
    for field in _ID_FIELDS:
        with suppress(NotImplementedError):  # Starlette's base class.
            if (name := user.get(field) if isinstance(user, Mapping) else getattr(user, field, None)) is not None:
                return str(name)
    raise TypeError(f'key="user" needs a user with one of {", ".join(_ID_FIELDS)}; for others, give a key function')


def plain_host(header: str) -> str:
    return re.sub(r"\.?(:\d*)?$", "", header[:300].strip().lower(), count=1)


def _field_values(query: str, name: str) -> list[str]:
    return [value for field, value in parse_qsl(query, keep_blank_values=True) if field == name]


class Request:
    """What a key, cost or exemption function gets. It also has `method`, and the framework's own object as `native`."""

    method: str
    native: Any

    def header(self, name: str) -> str | None:
        """The header's value, with repeats joined by commas."""
        raise NotImplementedError

    @property
    def address(self) -> str:
        """The client's address or, for IPv6, its network. With no peer it is "unknown"."""
        raise NotImplementedError

    @property
    def host(self) -> str:
        """In lower case, with no port."""
        return plain_host(self.header("host") or "")

    @property
    def path(self) -> str:
        """Decoded, with no dot segments and no doubled or trailing slash, and no newline at its end."""
        raise NotImplementedError

    @property
    def route(self) -> str:
        """The template of the route, such as /users/{id}, or "" if none is known."""
        return ""

    @property
    def user(self) -> str | None:
        """Whom the framework has authenticated."""
        return None


class BaseRequest(Request):
    """What the rest of tidegate uses of a request. A subclass sets `method`, `native`, `source` and `peer`."""

    source: Any  # The scope, the environ or the target.
    peer: str  # "" if there is none.
    clients: Clients  # `RequestLimiter.check` sets this and the exchange.
    exchange: Admission | None = None
    known_client: Client | None = None
    answers: dict[int, Any]  # Of the user's functions, by the id of each.
    claim: Any = None  # What the rules make of it, if that has been worked out ahead.
    async_to_sync: Any = None  # How its framework runs an async view for a request that is not async, if it can.
    keeps_dots = False  # Whether `path` is to leave dot segments as they came.

    @property
    def address(self) -> str:
        if not (client := self.known_client):
            client = self.clients.parse(self.peer)
            if client.may_forward and self.may_be_forwarded():
                client = self.clients.of(self.peer, self.header, self.exchange is not None)
            self.known_client = client
        return client.key

    def held_up(self) -> float | None:
        """The seconds that it waited before the application. None if it is not being served here."""
        scope, peer = getattr(self.native, "scope", None), self.clients.parse(self.peer).ip
        connection = backlog.socket_in(scope if isinstance(scope, dict) else self.source)
        is_local = not self.peer or (peer is not None and peer.is_loopback)
        return backlog.held_up(connection, self.header("x-request-start") if is_local else None)

    def may_be_forwarded(self) -> bool:
        """False only where that is quick to tell."""
        return True

    @property
    def path(self) -> str:
        return "/" + "/".join(segments(self.raw_path())) if self.keeps_dots else normal(self.raw_path())

    def has_dot_segment(self) -> bool:
        """With one, a path may mean something else again to the application."""
        return bool(re.search(r"/\.\.?([/;\\]|$)", self.raw_path()))

    def has_user_now(self) -> bool:
        """At the response. It may look in more places than `user`, but must not load one."""
        return self.user is not None

    def param(self, name: str) -> object:
        """A parameter of the route, or None."""
        return None

    def query(self) -> str:
        """As it came."""
        raise NotImplementedError

    def query_values(self, name: str) -> list[str]:
        return _field_values(self.query(), name)

    def cookie_values(self, name: str) -> list[str]:
        pairs = [pair.partition("=") for pair in (self.header("cookie") or "").split(";")]
        quoted = [value.strip() for field, _, value in pairs if field.strip() == name]
        return [value for value, _ in map(SimpleCookie().value_decode, quoted)]

    async def resolve(self, runtime: Runtime, awaitable: Awaitable[Any]) -> Any:
        """The result of an async function of the user's."""
        if runtime is not BLOCKING:
            return await awaitable
        if self.async_to_sync:
            return self.async_to_sync(self.resolve)(ASYNC, awaitable)
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        raise TypeError("this request is not async, so the functions for its key, cost or limiter cannot be")

    def client(self) -> Client:
        self.known_client = self.known_client or self.clients.of(self.peer, self.header, self.exchange is not None)
        return self.known_client

    def raw_path(self) -> str:
        """Decoded once, and otherwise as it came."""
        raise NotImplementedError

    def mount(self) -> str:
        """The part of the path under which the application is mounted."""
        return ""

    def claimed_segments(self) -> int:
        """How many of the path's first segments are a mount that the client may have chosen."""
        return 0

    def path_key(self) -> str:
        """The same for all spellings that reach one handler."""
        return self.path

    def place(self) -> tuple[str, str | None]:
        """The path and the mount. Requests that have the same have the same `path_readings`."""
        return self.raw_path(), self.mount()

    def route_id(self) -> RouteId:
        """Requests that have the same meet the same rules, as far as those go by method and path."""
        return self.method, *self.place()

    def path_readings(self) -> list[PathReading]:
        """Each path that the application might take this one for."""
        return readings(self.raw_path(), self.mount().rstrip("/"))

    def is_preflight(self) -> bool:
        return self.method == "OPTIONS" and bool(self.header("origin") and self.header("access-control-request-method"))


class PlainRequest(BaseRequest):
    """A request that is only described: by a gateway, or in a log. `target` may hold escapes and a query."""

    def __init__(
        self, peer: str, method: str, target: str, headers: Mapping[str, str], user: str | None = None
    ) -> None:
        self.peer, self.method, self.source, self.native = peer, method.upper(), target, None
        self._headers, self._user = headers, user

    def header(self, name: str) -> str | None:
        return self._headers.get(name.lower())

    def held_up(self) -> None:
        return None

    @property
    def user(self) -> str | None:
        return self._user

    def query(self) -> str:
        target: str = self.source
        return target.partition("?")[2]

    def query_values(self, name: str) -> list[str]:
        """Some servers drop a fragment, and others take it for more of the query."""
        values = super().query_values(name)
        if "#" not in self.source:
            return values
        cut = _field_values(self.source.partition("#")[0].partition("?")[2], name)
        return values if cut == values else []

    def _escaped_path(self) -> str:
        target: str = self.source
        if not target.startswith("/"):
            target = re.sub(r"^[A-Za-z][\w+.-]{0,20}://[^/?#]*", "", target)
        return target.partition("?")[0]

    def raw_path(self) -> str:
        return unquote(self._escaped_path().partition("#")[0])

    def path_key(self) -> str:
        return normal(barest(self._escaped_path()))

    def place(self) -> tuple[str, str | None]:
        return self._escaped_path(), None

    def path_readings(self) -> list[PathReading]:
        return target_readings(self._escaped_path())


class EnvironRequest(BaseRequest):
    def __init__(self, environ: Mapping[str, Any], native: object) -> None:
        self.source = environ
        self.native = native
        self.method = environ.get("REQUEST_METHOD", "GET").upper()
        self.peer = (environ.get("REMOTE_ADDR") or "").removeprefix("<local>")  # Werkzeug's word for a Unix socket.

    def header(self, name: str) -> str | None:
        name = name.upper().replace("-", "_")
        value: str | None = self.source.get(name if name in ("CONTENT_LENGTH", "CONTENT_TYPE") else "HTTP_" + name)
        return value

    @property
    def user(self) -> str | None:
        return self.source.get("REMOTE_USER") or None

    def query(self) -> str:
        return str(self.source.get("QUERY_STRING", ""))

    def raw_path(self) -> str:
        return self.mount() + self._text("PATH_INFO")

    def mount(self) -> str:
        return self._text("SCRIPT_NAME")

    def claimed_segments(self) -> int:
        """gunicorn takes SCRIPT_NAME from a header, and so does middleware for proxies. Only the process's is sure."""
        mount = self.mount()
        return len(segments(mount)) if mount and mount != os.environ.get("SCRIPT_NAME") else 0

    def path_key(self) -> str:
        if "HTTP_SCRIPT_NAME" in self.source:
            return normal("/" + self.raw_path().removeprefix(self.mount().rstrip("/")))
        return self.path

    def _text(self, name: str) -> str:
        value: str = self.source.get(name, "")
        return value.encode("latin-1", "replace").decode(errors="replace")
