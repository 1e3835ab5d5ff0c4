"""Importing this makes `tidegate+URL` and `async+tidegate+URL` storages of the `limits` package."""

import functools
import re
from collections import ChainMap
from collections.abc import Callable, Coroutine
from typing import Any

import limits.aio.storage
import limits.storage
from limits.errors import ConfigurationError
from limits.storage.base import TimestampedSlidingWindow

from .._core.clock import ManualClock
from .._core.errors import StoreError
from .._runtime.runtime import ASYNC, BLOCKING, run_sync
from .._stores.url import with_options
from ._counts import Counts

__all__: list[str] = []

_PREFIX = re.compile(r"(async\+)?tidegate\+", re.IGNORECASE)


class _Opened(Counts, TimestampedSlidingWindow):
    """What both storages share. The second base class tells `limits` that sliding windows start on the clock."""

    def __init__(
        self,
        uri: str,
        wrap_exceptions: bool = False,
        key_prefix: str = "limits",
        clock: ManualClock | None = None,
        **options: Any,
    ) -> None:
        super().__init__(uri, wrap_exceptions)  # type: ignore[call-arg]
        url = _PREFIX.sub("", uri, count=1)
        try:
            self._open(with_options(url, options), key_prefix, clock)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(str(error)) from None
        self.storage, _, _ = url.partition(":")  # `flask limiter config` shows it as the backend, and fails without it.

    @property
    def base_exceptions(self) -> type[Exception]:
        return StoreError


def _blocking(flow: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
    return functools.wraps(flow)(lambda *arguments, **options: run_sync(flow(*arguments, **options)))


class TidegateStorage(
    _Opened, limits.storage.Storage, limits.storage.MovingWindowSupport, limits.storage.SlidingWindowCounterSupport
):
    _runtime = BLOCKING
    incr = _blocking(Counts.incr)
    get = _blocking(Counts.get)
    get_expiry = _blocking(Counts.get_expiry)
    acquire_entry = _blocking(Counts.acquire_entry)
    get_moving_window = _blocking(Counts.get_moving_window)
    acquire_sliding_window_entry = _blocking(Counts.acquire_sliding_window_entry)
    get_sliding_window = _blocking(Counts.get_sliding_window)
    clear_sliding_window = _blocking(Counts.clear_sliding_window)
    clear = _blocking(Counts.clear)
    reset = _blocking(Counts.reset)
    check = _blocking(Counts.check)


class AsyncTidegateStorage(
    _Opened,
    limits.aio.storage.Storage,
    limits.aio.storage.MovingWindowSupport,
    limits.aio.storage.SlidingWindowCounterSupport,
):
    _runtime = ASYNC


class _Schemes(ChainMap[str, type]):
    """The registry of `limits`, which takes only whole schemes, and every scheme that starts with tidegate's prefix.

    Those cannot be listed, since a program may register a store of its own at any time.
    """

    def __contains__(self, scheme: object) -> bool:
        return super().__contains__(scheme) or bool(_PREFIX.match(str(scheme)))

    def __missing__(self, scheme: str) -> type:
        if not _PREFIX.match(scheme):
            raise KeyError(scheme)
        return AsyncTidegateStorage if "async" in scheme.split("+") else TidegateStorage


vars(limits.storage)["SCHEMES"] = _Schemes(vars(limits.storage)["SCHEMES"])
