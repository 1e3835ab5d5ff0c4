"""Exact rate limiting, from one process to a fleet."""

from typing import TYPE_CHECKING

from ._accelerator import NATIVE
from ._algorithms import (
    Algorithm,
    Concurrent,
    FixedWindow,
    LeakyBucket,
    SlidingCounter,
    SlidingLog,
    SlidingSlots,
    TokenBucket,
)
from ._clock import ManualClock
from ._decision import Decision, LimitStatus
from ._errors import RateLimited, StoreError
from ._limiter import Limiter
from ._observer import Observation
from ._pacing.holding import limited
from ._rate import Rate
from ._stores import Store, open_store, remove_store

if TYPE_CHECKING:
    from ._pacing.hierarchy import Hierarchy, Share
    from ._policy import Policy
else:
    _LATE = {"Hierarchy": "._pacing.hierarchy", "Share": "._pacing.hierarchy", "Policy": "._policy"}

    def __getattr__(name: str) -> type:
        """Most programs have no use for these, and should not wait for them to load."""
        if name not in _LATE:
            raise AttributeError(f"module 'tidegate' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(_LATE[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LATE]


__all__ = [
    "NATIVE",
    "Algorithm",
    "Concurrent",
    "Decision",
    "FixedWindow",
    "Hierarchy",
    "LeakyBucket",
    "LimitStatus",
    "Limiter",
    "ManualClock",
    "Observation",
    "Policy",
    "Rate",
    "RateLimited",
    "Share",
    "SlidingCounter",
    "SlidingLog",
    "SlidingSlots",
    "Store",
    "StoreError",
    "TokenBucket",
    "limited",
    "open_store",
    "remove_store",
]
