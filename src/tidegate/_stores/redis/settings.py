"""Where the servers are and how to reach them, from a URL or from a redis-py client.

A client lends its ways to connect, but not its connections or its retries. No error here quotes a piece of a URL.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote

import redis

from ..url import (
    DEFAULT_TIMEOUT,
    OptionReader,
    StoreOptions,
    StoreUrl,
    read_options,
    read_switch,
    read_timeout,
    whole_reader,
)

Address: TypeAlias = tuple[str, int]

_PORT, _SENTINEL_PORT = 6379, 26379
_TLS_TEXTS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_cert_reqs")


@dataclass(frozen=True, repr=False)
class Endpoint:
    """How to connect to one server: the arguments of a redis-py connection."""

    arguments: dict[str, Any]
    tls: bool = False
    connection_class: type | None = None  # A lent client's own.
    after_login: Callable[[Any], object] | None = None  # The `redis_connect_func` of a lent RedisCluster.
    unusable: tuple[str, ...] = ()  # The settings of a lent client that had to be left out.

    def hooks(self) -> list[str]:
        """The settings that run the user's code on a connection."""
        function = self.after_login or self.arguments.get("redis_connect_func")
        return ["connection_class"] * bool(self.connection_class) + ["redis_connect_func"] * bool(function)

    def at(self, address: Address) -> Endpoint:
        return replace(self, arguments=self.arguments | {"host": address[0], "port": address[1]})

    @property
    def address(self) -> Address:
        return self.arguments.get("host", "localhost"), int(self.arguments.get("port", _PORT))

    def __repr__(self) -> str:
        host, port = self.address
        return self.arguments.get("path") or (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


@dataclass(frozen=True, repr=False)
class RedisConfig:
    mode: Literal["", "sentinel", "cluster"]
    server: Endpoint  # Under Sentinel or Cluster, its address is found out later.
    seeds: list[Endpoint] = field(default_factory=list)  # The sentinels, or the nodes to ask first.
    service: str = ""
    remap: Callable[[Address], Address] | None = None
    timeout: float = DEFAULT_TIMEOUT
    prefix: str = "tidegate"
    one_slot: bool = False
    sharded: bool = False
    master_host: str | None = None  # In place of the one that Sentinel names.
    shares_login: bool = False  # Whether a sentinel that asks for credentials is given the master's.

    def unusable(self) -> list[str]:
        return sorted({name for server in (self.server, *self.seeds) for name in server.unusable})

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        kind = self.mode or ("unix" if "path" in self.server.arguments else "")
        places = ",".join(map(repr, self.seeds or [self.server]))
        path = "".join(f"/{part}" for part in (self.service, self.server.arguments.get("db")) if part)
        return f"{'rediss' if self.server.tls else 'redis'}{kind and '+'}{kind}://{places}{path}"


def _read_prefix(text: str) -> str:
    if not re.fullmatch(r"[^{}\s]{1,100}", text):
        raise ValueError("it must be 1 to 100 characters, with no brace or space")
    return text


_Readers: TypeAlias = dict[str, OptionReader]
_OWN_OPTIONS: _Readers = {
    "timeout": read_timeout,
    "prefix": _read_prefix,
    "one_slot": read_switch,
    "sharded": read_switch,
}
_LOGIN: _Readers = {"db": whole_reader(0, 2**31 - 1), "username": str, "password": str}
_TLS: _Readers = {**dict.fromkeys(_TLS_TEXTS, str), "ssl_check_hostname": read_switch}
_SENTINEL: _Readers = {"sentinel_username": str, "sentinel_password": str}


def from_url(url: StoreUrl) -> RedisConfig:
    base, _, kind = url.scheme.partition("+")
    tls = base == "rediss"
    if kind not in ("", "sentinel", "cluster") and url.scheme != "redis+unix":
        raise ValueError("a Redis URL's scheme is redis, rediss, redis+unix, redis+sentinel or redis+cluster")
    readers = _OWN_OPTIONS | _LOGIN | (_TLS if tls else {}) | (_SENTINEL if kind == "sentinel" else {})
    options = url.read(**readers)
    own = {name: options.pop(name) for name in _OWN_OPTIONS if name in options}
    sentinel_login = {name.removeprefix("sentinel_"): options.pop(name) for name in _SENTINEL if name in options}
    secure = {"ssl_check_hostname": options.get("ssl_cert_reqs") != "none"} if tls else {}
    secure |= {name: value for name, value in options.items() if name in _TLS}
    if url.login:
        username, _, password = url.login.removesuffix("@").partition(":")
        options = {"username": unquote(username) or None, "password": unquote(password) or None} | options
    options |= secure
    if kind == "unix":
        if not url.place:
            raise ValueError("write redis+unix:///path/to/redis.sock")
        return RedisConfig("", Endpoint(options | {"path": unquote(url.place)}), **own)

    hosts, _, path = url.place.partition("/")
    addresses = [_address(host, _SENTINEL_PORT if kind == "sentinel" else _PORT) for host in hosts.split(",")]
    service, _, db = path.partition("/") if kind == "sentinel" else ("", "", path)
    if not re.fullmatch(r"\d{0,9}/?", db):
        raise ValueError("the path of a Redis URL must be a database number")
    server = Endpoint({"db": int(db.rstrip("/") or 0)} | options, tls)
    if kind == "sentinel":
        if not service:
            raise ValueError("write redis+sentinel://HOST[:PORT],HOST[:PORT]/SERVICE[/DB]")
        sentinels = [Endpoint(sentinel_login | secure, tls).at(address) for address in addresses]
        shares_login = bool(options.get("password")) and not sentinel_login
        return RedisConfig("sentinel", server, sentinels, unquote(service), shares_login=shares_login, **own)
    if kind == "cluster":
        return RedisConfig("cluster", server, [server.at(address) for address in addresses], **own)
    if len(addresses) > 1:
        raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
    return RedisConfig("", server.at(addresses[0]), **own)


def _address(text: str, default_port: int) -> Address:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{0,253}))(?::(\d{1,5}))?", text)
    if not match or not 0 < int(match[3] or default_port) < 2**16:
        raise ValueError("the Redis URL has a bad host or port; write redis://[USER:PASSWORD@]HOST[:PORT][/DB]")
    return match[1] or match[2] or "localhost", int(match[3] or default_port)


_BORROWED = {"host", "port", "path", "db", "username", "password", "credential_provider", "client_name"}
_TCP = {"socket_keepalive", "socket_keepalive_options", "socket_type"}
_FOR_HOOKS = {"redis_connect_func", "decode_responses", "encoding", "encoding_errors"}


def from_client(client: Any, keywords: StoreOptions) -> RedisConfig:
    own = read_options(keywords, _OWN_OPTIONS)
    if nodes := getattr(client, "nodes_manager", None):
        arguments = dict(client.get_connection_kwargs())
        arguments.pop("redis_connect_func", None)  # That is the client's own, which calls the user's after logging in.
        server = _server(arguments, arguments.get("connection_class", redis.Connection))
        if after_login := getattr(client, "user_on_connect_func", None):
            hooked = server.arguments | {name: arguments[name] for name in _FOR_HOOKS if name in arguments}
            server = replace(server, arguments=hooked, after_login=after_login)
        seeds = [server.at((node.host, node.port)) for node in nodes.startup_nodes.values()]
        return RedisConfig("cluster", server, seeds, remap=nodes.address_remap, **own)
    if not (pool := getattr(client, "connection_pool", None)):
        raise TypeError(f"a redis-py client must be a Redis, a RedisCluster or from master_for(), not a {type(client)}")
    server = _server(pool.connection_kwargs, pool.connection_class)
    if manager := getattr(pool, "sentinel_manager", None):
        pools = [sentinel.connection_pool for sentinel in manager.sentinels]
        seeds = [_server(each.connection_kwargs, each.connection_class) for each in pools]
        for owner, method in [(manager, "discover_master"), (pool, "get_master_address")]:
            if any(method in vars(kind) for kind in _users_classes(type(owner))):
                server = replace(server, unusable=(*server.unusable, method))
        master_host = getattr(manager, "_force_master_ip", None)
        return RedisConfig("sentinel", server, seeds, pool.service_name, master_host=master_host, **own)
    return RedisConfig("", server, **own)


def _server(arguments: dict[str, Any], connection: type) -> Endpoint:
    ancestors = {kind.__name__ for kind in connection.__mro__}
    tls = bool(arguments.get("ssl")) or "SSLConnection" in ancestors
    wanted = _BORROWED | {name for name in arguments if tls and name.startswith("ssl_")}
    wanted |= set() if "path" in arguments else _TCP
    subclasses, has_function = _users_classes(connection), bool(arguments.get("redis_connect_func"))
    # Code that is written for an async connection, or for one that finds its own master, cannot run on ours.
    is_blocking = issubclass(connection, redis.connection.AbstractConnection)
    uses_class = bool(subclasses) and is_blocking and "SentinelManagedConnection" not in ancestors
    unusable = ["connection_class"] if subclasses and not uses_class else []
    if has_function and not is_blocking:
        unusable.append("redis_connect_func")
    elif has_function or uses_class:
        wanted |= _FOR_HOOKS
    if uses_class:
        wanted |= _added_parameters(connection)
    borrowed = {name: value for name, value in arguments.items() if name in wanted and _is_set(name, value)}
    return Endpoint(borrowed, tls, connection if uses_class else None, unusable=tuple(unusable))


def _is_set(name: str, value: object) -> bool:
    """A bare object stands for a default. So does None, except that it turns the certificate check off."""
    return type(value) is not object and (value is not None or name == "ssl_cert_reqs")


def _users_classes(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in ("redis", "builtins", "abc")]


@functools.lru_cache(16)
def _added_parameters(connection: type) -> set[str]:
    """Those that the user's classes take, and redis-py's do not."""
    theirs: set[str] = set()
    stock: set[str] = set()
    for kind in connection.__mro__:
        if inspect.isfunction(init := vars(kind).get("__init__")):
            (theirs if kind in _users_classes(connection) else stock).update(inspect.signature(init).parameters)
    return theirs - stock
