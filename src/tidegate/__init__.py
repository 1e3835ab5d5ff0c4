"""Exact rate limiting, from one process to a fleet."""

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
from ._pacing.hierarchy import Hierarchy, Share
from ._pacing.holding import limited
from ._rate import Rate
from ._stores import Store, open_store, remove_store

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
