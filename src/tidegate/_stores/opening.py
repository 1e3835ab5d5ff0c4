"""From a URL to its store. Each kind is imported when first used. A URL may hold a password, so none is quoted."""

from collections.abc import Callable
from functools import partial

from .base import Store
from .memory import open_memory
from .options import Options, split_url

_SCHEMES = "memory://, shm://, sqlite:///, redis://, rediss://, redis+unix://, redis+sentinel:// or redis+cluster://"


def open_store(source: object, /, **options: object) -> Store:
    """The store at a URL, or behind a redis-py client, as an object that several limiters can share.

    `options` are those that the URL's query takes, such as `timeout`.
    """
    if not isinstance(source, str):
        if not any(kind.__module__.startswith("redis.") for kind in type(source).__mro__):
            raise TypeError(f"a store must be a URL, a Store or a redis-py client, not {type(source).__name__}")
        from .redis import RedisStore, from_client

        return RedisStore(from_client(source, options))
    return opener(source, options)()


def opener(url: str, options: Options) -> Callable[[], Store]:
    """Checks a URL without touching what it names."""
    scheme, rest = _split(url)
    if scheme == "memory":
        store = open_memory(*split_url(rest, options))
        return lambda: store
    if scheme == "shm":
        from .shm import shm_opener

        return shm_opener(*split_url(rest, options))
    if scheme == "sqlite":
        from .sqlite import sqlite_opener

        return sqlite_opener(*split_url(rest, options))
    if scheme.partition("+")[0] in ("redis", "rediss"):
        from .redis import RedisStore, from_url

        return partial(RedisStore, from_url(scheme, rest, options))
    raise ValueError(f"unknown store; its URL must start with {_SCHEMES}")


def remove_store(url: str) -> bool:
    """Delete an `shm://` store, and say whether there was one. Processes that have it open keep the old one."""
    scheme, rest = _split(url) if isinstance(url, str) else ("", "")
    if scheme != "shm":
        raise ValueError("remove_store takes the URL of an shm:// store")
    from .shm import remove

    return remove(split_url(rest, {})[0])


def _split(url: str) -> tuple[str, str]:
    scheme, separator, rest = url.strip().partition("://")
    return scheme.lower() if separator else "", rest
