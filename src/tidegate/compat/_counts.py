"""What a storage of `limits` has to do, in tidegate's algorithms. It is written once, for threads and tasks."""

import hashlib
import math
import re
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import NamedTuple

from limits.limits import TIME_TYPES

from .._core.algorithms import Algorithm, FixedWindow, SlidingCounter, SlidingLog, TokenBucket
from .._core.clock import ManualClock
from .._core.decision import Decision
from .._core.errors import StoreError
from .._core.keys import MAX_KEY
from .._core.limits import check_name
from .._core.messages import HIT, PEEK, RESET, Call
from .._core.numbers import MAX_COUNT, SECOND, whole
from .._core.rate import Rate
from .._limiter.backend import Backend, Family, backend_of
from .._limiter.limiter import Limiter, limiter_in
from .._limiter.placement import Placement
from .._runtime.log import WarnOnce
from .._runtime.runtime import Runtime

_ALGORITHMS: dict[str, Callable[[Rate], Algorithm]] = {
    "fixed": partial(FixedWindow, anchor="first"),
    "moving": SlidingLog,
    "sliding": SlidingCounter,
}
_RATE_IN_KEY = re.compile(rf"/([0-9]{{1,30}})/([0-9]{{1,30}})/({'|'.join(TIME_TYPES)})\Z")  # As `key_for` writes it.
_MOST_LIMITERS = 2048
_MOST_LOOKS = 3
_TRUSTED_FOR = 0.1  # Seconds for which a remote store is not asked for the count again.


class _LastCount(NamedTuple):
    resets: int
    asked_at: float
    backend: Backend  # A test's sandbox replaces it.


class Counts:
    """The methods of an async storage of `limits`, in which `expiry` is the period and `amount` the cost."""

    _runtime: Runtime

    def _open(self, url: str, name: str, clock: ManualClock | None) -> None:
        family = Family(
            name, check_name(name, "key_prefix"), Placement(url, clock), object(), on_error="raise", has_blocks=False
        )
        self._resets = limiter_in(family, {"resets": TokenBucket("0/second", burst=MAX_COUNT)})
        self._last: _LastCount | None = None
        self._limiter_for = lru_cache(_MOST_LIMITERS)(partial(_new_limiter, family))
        self._warn = WarnOnce()

    async def incr(self, key: str, expiry: float, amount: float = 1) -> int:
        """The strategy compares the count with the limit itself, so a hit that it refuses has been counted."""
        amount = self._round_up(amount)
        cost = min(amount, MAX_COUNT)
        decision = await self._decide(await self._backend("fixed", key, expiry), HIT, key, cost)
        return _used(decision) + amount - (cost if decision else 0)

    async def get(self, key: str) -> int:
        return _used(await self._decide(await self._backend("fixed", key), PEEK, key))

    async def get_expiry(self, key: str) -> float:
        decision = await self._decide(await self._backend("fixed", key), PEEK, key)
        return decision.reset_after + self._now()

    async def acquire_entry(self, key: str, limit: int, expiry: float, amount: float = 1) -> bool:
        return await self._acquire("moving", key, limit, expiry, amount)

    async def acquire_sliding_window_entry(self, key: str, limit: int, expiry: float, amount: float = 1) -> bool:
        return await self._acquire("sliding", key, limit, expiry, amount)

    async def get_moving_window(self, key: str, limit: int, expiry: float) -> tuple[float, int]:
        """The time of the oldest hit that still counts, and the usage."""
        used, falls_in = await self._usage("moving", key, expiry, limit)
        return self._now() + (falls_in - expiry if used else 0), used

    async def get_sliding_window(self, key: str, expiry: float) -> tuple[int, float, int, float]:
        """A store tells only the weighted count. It is given as that of a current window which ends when it next falls.

        From that, the strategy works out the same `remaining` and `reset_time` as from the two real windows.
        """
        used, falls_in = await self._usage("sliding", key, expiry, MAX_COUNT)
        # A count starts to fall one microsecond after its window has ended.
        return 0, 0.0, used, expiry + falls_in - 1 / SECOND if used else 0.0

    async def clear(self, key: str) -> None:
        await self._clear("fixed", key)
        await self._clear("moving", key)

    async def clear_sliding_window(self, key: str, expiry: float) -> None:
        await self._clear("sliding", key, expiry)

    async def reset(self) -> None:
        """It returns once no process can be going by the old number of resets."""
        backend = backend_of(self._resets)
        if not await self._decide(backend, HIT, "", 1):
            raise StoreError("the store is full, so the reset could not be recorded")
        if backend.is_remote:
            # Neither line needs the clock to move, since an application's tests may have frozen it.
            await self._runtime.pick(time.sleep, partial(self._runtime.sleep, clock=None))(_TRUSTED_FOR)
            self._last = None

    async def check(self) -> bool:
        try:
            await self._decide(backend_of(self._resets), HIT, "")
        except StoreError:
            return False
        return True

    def _decide(self, backend: Backend, operation: int, key: str, cost: int = 0) -> Awaitable[Decision]:
        return backend.decide(self._runtime, operation, _storable(key), cost)

    async def _acquire(self, strategy: str, key: str, limit: int, expiry: float, amount: float) -> bool:
        amount = self._round_up(amount)
        backend = await self._backend(strategy, key, expiry, limit)
        return amount <= limit and bool(await self._decide(backend, HIT, key, amount))

    async def _clear(self, strategy: str, key: str, expiry: float | None = None) -> None:
        backend = await self._backend(strategy, key, expiry)
        await backend.execute(self._runtime, RESET, [Call(limit, _storable(key)) for limit in backend.limits])

    async def _usage(self, strategy: str, key: str, expiry: float, capacity: int) -> tuple[int, float]:
        """The usage, and the seconds until it falls, which is the wait for one unit more than there is room for.

        The first look guesses that there is no room. If others keep changing the key, the wait is a near miss.
        """
        backend = await self._backend(strategy, key, expiry, capacity)
        room = 0
        for _ in range(_MOST_LOOKS):
            decision = await self._decide(backend, PEEK, key, room + 1)
            if decision.remaining in (room, capacity):
                break
            room = decision.remaining
        return capacity - decision.remaining, decision.retry_after

    async def _backend(self, strategy: str, key: str, expiry: float | None = None, limit: int = MAX_COUNT) -> Backend:
        match = _RATE_IN_KEY.search(key)
        resets = await self._count_resets()
        return backend_of(self._limiter_for(strategy, resets, match.groups() if match else (), expiry, limit))

    async def _count_resets(self) -> int:
        """Their number is kept as the usage of a limit that never refills.

        Stores cannot list their keys. So usage is filed under this number, and a reset leaves it all behind to expire.
        """
        backend, now = backend_of(self._resets), time.monotonic()
        last = self._last if self._last and self._last.backend is backend else None
        if last and backend.is_remote and now < last.asked_at + _TRUSTED_FOR:
            return last.resets
        try:
            resets = _used(await backend.decide(self._runtime, PEEK, "", 0))
        except StoreError:
            if last:  # In a cluster, the node that holds the count must not take the others' keys down with it.
                return last.resets
            raise
        if not backend.fast_path:
            self._last = _LastCount(resets, now, backend)
        return resets

    def _round_up(self, amount: float) -> int:
        """The memory storage of `limits` counts fractions, so applications have them."""
        if (cost := math.ceil(amount)) != amount:
            self._warn(
                "costs are whole numbers, so a cost of %s is counted as %d; scale up the costs and their limit",
                amount,
                cost,
            )
        return cost

    def _now(self) -> float:
        """Stores answer in waits, so an instant is right on this machine's clock even if the store's differs."""
        clock = backend_of(self._resets).clock
        return clock.now if clock else time.time()


def _new_limiter(
    family: Family, strategy: str, resets: int, in_key: tuple[str, ...], expiry: float | None, limit: int
) -> Limiter:
    """`in_key` is the count, the multiple and the unit at the end of the key, if it has them."""
    period_in_key = 0
    if in_key:
        count, multiple, unit = in_key
        whole(int(count), "a limit's count")  # A fixed window stops counting there, and would never refuse.
        period_in_key = int(multiple) * TIME_TYPES[unit].seconds
    period = (period_in_key or 1) if expiry is None else expiry
    if period != period_in_key and strategy != "sliding":
        # `get` and `clear` are given no period, so the one in the scope has to follow from the key alone.
        family = family._replace(period_in_scope=period_in_key * SECOND)
    return limiter_in(family, {f"{strategy}~{resets}": _ALGORITHMS[strategy](Rate(limit, period))})


def _used(decision: Decision) -> int:
    return MAX_COUNT - decision.remaining


def _storable(key: str) -> str:
    """`limits` takes any text, and a client may choose part of it. A key that tidegate might refuse is digested."""
    if key.isascii() and len(key) <= MAX_KEY:
        return key
    return "§" + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()  # Not ASCII, so unlike any other.
