"""From a URL to its store. Each kind is imported when first used. A URL may hold a password, so none is quoted."""

from __future__ import annotations

import re
import weakref
from collections import OrderedDict

from .._core.numbers import quote
from .._runtime import fork
from .base import BaseStore, Connection, Settings, Store
from .memory import memory_settings
from .url import StoreOptions, StoreUrl, with_options

_SCHEMES = (
    "memory://, shm://, sqlite:///, postgresql://, redis://, rediss://, redis+unix://, redis+sentinel://"
    " or redis+cluster://"
)
_BUILT_IN = ("memory", "shm", "sqlite", "redis", "rediss", "postgres", "postgresql", "async")
_ENTRY_POINTS = "tidegate.stores"
_MOST_KEPT = 16

registered: dict[str, type[Connection]] = {}  # Users' own stores, by scheme.

_lock = fork.lock()
_in_use: weakref.WeakValueDictionary[Settings, BaseStore] = weakref.WeakValueDictionary()
_kept: OrderedDict[Settings, BaseStore] = OrderedDict()  # The last asked for, since a limiter may live for one call.


def open_store(source: object, /, **options: object) -> Store:
    """The store at a URL, or behind a redis-py client, as an object that several limiters can share.

    `options` are those that the URL's query takes, such as `timeout`.
    """
    return _open(read_settings(source, options), source, options)


def store_for(source: object) -> BaseStore:
    """What `store=` means. Limiters given one shared store's URL get one object, and so share its connections."""
    if isinstance(source, BaseStore):
        return source
    settings = read_settings(source, {})
    if not settings.capabilities.shared:
        return _open(settings, source, {})
    known = _in_use.get(settings)
    store = known if known and not known.is_replaced() else _open(settings, source, {})
    with _lock:
        if (other := _in_use.get(settings)) and other is not known:  # Another thread has just opened it.
            store = other
        _in_use[settings] = _kept[settings] = store
        _kept.move_to_end(settings)
        oldest = _kept.popitem(last=False) if len(_kept) > _MOST_KEPT else None
    del oldest  # Not under the lock: closing a store takes its own.
    return store


def portable(store: BaseStore) -> object:
    """What to give as `store=` in another process."""
    return store.source or store


def read_settings(source: object, options: StoreOptions) -> Settings:
    """It does not touch the store."""
    if isinstance(source, Settings):  # A client cannot be pickled, so its settings travel in its place.
        return source
    if not isinstance(source, str):
        if not any(kind.__module__.startswith("redis.") for kind in type(source).__mro__):
            raise TypeError(f"a store must be a URL, a Store or a redis-py client, not {type(source).__name__}")
        from .redis import from_client, redis_settings

        return redis_settings(from_client(source, options))
    url = StoreUrl.parse(with_options(source, options))
    family, _, _ = url.scheme.partition("+")
    if url.scheme == "memory":
        return memory_settings(url)
    if url.scheme == "shm":
        from .shm import shm_settings

        return shm_settings(url)
    if url.scheme == "sqlite":
        from .sqlite import sqlite_settings

        return sqlite_settings(url)
    if family in ("redis", "rediss"):
        from .redis import from_url, redis_settings

        return redis_settings(from_url(url))
    from .keyvalue import keyvalue_settings

    if family in ("postgres", "postgresql"):  # SQLAlchemy's URLs add a driver.
        from .postgres import PostgresConnection

        return keyvalue_settings(PostgresConnection, url._replace(scheme="postgresql"))
    if kind := _find_scheme(url.scheme):
        return keyvalue_settings(kind, url)
    raise ValueError(
        f"unknown store; its URL must start with {_SCHEMES}, or with a scheme given to tidegate.stores.register"
    )


def _open(settings: Settings, source: object, options: StoreOptions) -> BaseStore:
    store = settings.kind(*settings.arguments)
    store.settings, store.capabilities = settings, settings.capabilities
    if store.capabilities.shared:
        store.reopen = open_store
        store.source = store.source or (with_options(source, options) if isinstance(source, str) else settings)
    return store


def remove_store(url: str) -> bool:
    """Delete an `shm://` store, and say whether there was one. Other processes go on with the old one."""
    if not isinstance(url, str) or (parsed := StoreUrl.parse(url)).scheme != "shm":
        raise ValueError("remove_store takes the URL of an shm:// store")
    from .shm import remove

    existed = remove(parsed.path)
    with _lock:
        kept = list(_kept.items())
    for settings, store in kept:
        if store.is_replaced():
            _kept.pop(settings, None)
    return existed


def register(scheme: str, connection: type[Connection]) -> None:
    """Make URLs that start with `scheme://` lead to a store of your own, in this process."""
    if not isinstance(scheme, str) or not re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme):
        raise ValueError(f'a scheme is a lower-case word, such as "memcached", not {quote(scheme)}')
    if scheme.partition("+")[0] in _BUILT_IN or scheme.startswith("valkey"):
        raise ValueError(f"the scheme {scheme!r} is tidegate's own")
    if not (isinstance(connection, type) and issubclass(connection, Connection)):
        raise TypeError(f"a store must be a subclass of tidegate.stores.Connection, not {quote(connection)}")
    if missing := sorted(connection.__abstractmethods__):
        raise TypeError(f"{connection.__name__} must define {' and '.join(missing)}")
    # A module that is reloaded makes its class anew.
    if _full_name(other := registered.get(scheme, connection)) != _full_name(connection):
        raise ValueError(f"the scheme {scheme!r} already belongs to {_full_name(other)}")
    registered[scheme] = connection


def _find_scheme(scheme: str) -> type[Connection] | None:
    """That which is registered, or else that of an installed package's entry point."""
    if scheme and scheme not in registered:
        from importlib.metadata import entry_points

        for entry in entry_points(group=_ENTRY_POINTS, name=scheme):
            register(scheme, entry.load())
    return registered.get(scheme)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
