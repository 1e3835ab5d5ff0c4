"""`Limiter`, the front door. Each method checks its arguments, visits the store once and reads the answer."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from .._core.algorithms import Algorithm
from .._core.arguments import Costs, Keys, for_decision
from .._core.clock import ManualClock
from .._core.decision import Decision
from .._core.limits import (
    Changes,
    Limit,
    Limits,
    LimitSet,
    changed_limits,
    check_name,
    check_prefetch,
    name_limits,
    scope_of,
)
from .._core.messages import HIT, PEEK, RESET, SETTLE, UNBLOCK
from .._core.numbers import SECOND, Duration, Timeout, check_function, duration, quote, whole
from .._native import NATIVE, LimiterBase, extension
from .._runtime.loops import Flow
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from .._stores import Store
from .._stores.base import FastPath
from .._stores.opening import portable
from .backend import Backend, Family
from .observer import Observation, Observer, notify
from .outages import OnError
from .placement import Placement, follow_sandboxes
from .workers import origin_of

if TYPE_CHECKING:  # Waiting, blocks and tickets are loaded at their first use.
    from .acquisition import Acquisition
    from .admission import Hold, OpenBlocks
    from .blocking import Block
    from .tickets import Detached

K = TypeVar("K", bound=Keys)

_MOST_VARIANTS = 2048
_ARGUMENTS = frozenset({"store", "clock", "on_error", "max_waiters", "observer", "prefetch", "track"})


class Limiter(LimiterBase):
    """Decides calls under one or more limits, charging all of them or none.

    - `limits` is a rate, an algorithm, a list of them, or a dict that names them.
    - `store` is a URL, a `Store` or a redis-py client. Without one, the state is this process's or, in a web adapter,
      this server's.
    - `name` is what other processes find the state by. A shared store needs it.
    - `clock` is a `ManualClock`, for tests.
    - `on_error` says what happens while the store is unavailable: "local", "allow", "deny" or "raise".
    - `max_waiters` bounds each key's queue in `acquire`.
    - `observer` gets an `Observation` of each `hit` and `acquire`.
    - `prefetch` is the time for which a busy key's units may be taken ahead from a store that is a round trip away.
    - `track` lets `tidegate top` show the keys that are refused and charged most. It needs a shared store.

    The limiter is also a context manager, which does what `hold()` does.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        store: str | Store | Any = None,
        name: str | None = None,
        clock: ManualClock | None = None,
        on_error: OnError = "local",
        max_waiters: int | None = None,
        observer: Observer | None = None,
        prefetch: Duration = 0,
        track: bool = False,
    ) -> None:
        named = name_limits(limits)
        if on_error not in get_args(OnError):
            raise ValueError(f'on_error must be "local", "allow", "deny" or "raise", not {quote(on_error)}')
        if not isinstance(track, bool):
            raise TypeError(f"track must be True or False, not {quote(track)}")
        check_function(observer, "observer")
        name = None if name is None else check_name(name, "the limiter's name")
        placement = Placement(store, clock)
        is_shared = placement.capabilities.shared
        if is_shared and name is None:
            raise ValueError("a limiter on a shared store needs name=, by which other processes find its state")
        if track and not is_shared:
            raise ValueError('track=True needs a store that `tidegate top` can read, such as store="shm://NAME"')
        if len(named) > 1 and not placement.capabilities.multi_key:
            raise ValueError(
                f"this store can change only one key at a time, so it cannot charge the limits "
                f"{', '.join(map(repr, named))} all or nothing; give each a limiter of its own, or use another store"
            )
        signature = repr([clock and clock.number, *[algorithm.shape for algorithm in named.values()]])
        placement.origin = origin = origin_of(f"{name} {signature}") if placement.is_unplaced else None
        family = Family(
            name,
            origin.state_name if origin else name or os.urandom(12).hex(),
            placement,
            object(),
            on_error,
            None if max_waiters is None else whole(max_waiters, "max_waiters"),
            observer,
            duration(prefetch, "prefetch"),
            track,
            signature=signature,
            is_private=not is_shared and (name is None or not isinstance(store, Store)),
        )
        self._set_up(family, named)

    def _set_up(self, family: Family, named: Mapping[str, Algorithm | None]) -> None:
        """A limit of None is lifted."""
        check_prefetch(family.prefetch, named)
        self._family, self._named = family, named
        self._name, self._observer = family.name, family.observer  # The C core reads these.
        self._variants: Callable[..., Self] | None = None
        self._open_blocks: OpenBlocks = {}
        self._backend = self._bind()
        follow_sandboxes(self)

    def _bind(self) -> Backend:
        family = self._family
        limits = LimitSet(
            Limit(scope_of(family.state_name, name, algorithm, family.period_in_scope), name, algorithm)
            for name, algorithm in self.limits.items()
        )
        limits.family, limits.lifted = family.identity, self._lifted()
        backend = Backend(family, limits)
        # With the C core, these answer `hit`, and the first `peek` too, before the methods below are reached.
        self._fast_path: FastPath | None = backend.fast_path
        self._reporting_path = backend.direct_path if backend.reports else None
        self._summaries = backend.summaries
        return backend

    _backend = functools.cached_property(_bind)

    def _unbind(self) -> None:
        vars(self).pop("_backend", None)
        self._fast_path = self._reporting_path = None

    def _lifted(self) -> tuple[str, ...]:
        return tuple(name for name, algorithm in self._named.items() if not algorithm)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _ARGUMENTS and type(self) is Limiter:
            raise AttributeError(
                f"a limiter's {name} is fixed when it is made; in a test, use tidegate.testing.isolated()"
            )
        super().__setattr__(name, value)

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def limits(self) -> Mapping[str, Algorithm]:
        """The algorithm of each limit, by name."""
        return MappingProxyType({name: algorithm for name, algorithm in self._named.items() if algorithm})

    def with_limits(self, limits: Changes) -> Self:
        """This limiter with other numbers: the same name, store, usage and options. Call it as often as you like.

        A dict may name only some of the limits, and None lifts one.
        """
        if not (variants := self._variants):
            variants = self._variants = functools.lru_cache(_MOST_VARIANTS)(self._variant)
        try:
            if type(limits) is str:
                return variants(limits)
            if isinstance(limits, dict | Mapping):
                return variants(tuple(limits.items()), True)
            return variants(tuple(limits) if isinstance(limits, list) else limits)
        except TypeError:  # If it could not be hashed, this names what is wrong.
            return self._variant(limits)

    def _variant(self, changes: Any, is_dict: bool = False) -> Self:
        variant = type(self).__new__(type(self))
        vars(variant).update(vars(self))
        variant._set_up(self._family, changed_limits(self._named, dict(changes) if is_dict else changes))
        return variant

    def hit(self, key: Keys = "", cost: Costs = 1) -> Decision:
        """Decide now, and charge the cost if the call is admitted."""
        if (path := self._fast_path) and (decision := path.decide(HIT, key, cost)) is not None:
            return decision
        return run_sync(self._backend.decide(BLOCKING, HIT, key, cost))

    def peek(self, key: Keys = "", cost: Costs = 1) -> Decision:
        """Say whether `hit` would be admitted. It charges nothing."""
        return run_sync(self._backend.decide(BLOCKING, PEEK, key, cost))

    def acquire(self, key: Keys = "", cost: Costs = 1, *, timeout: Timeout = None, priority: int = 0) -> Decision:
        """Wait in turn until the call is admitted, or raise `RateLimited` as soon as it cannot be in time.

        A lower `priority` goes first, among all who wait on the key in the processes that share the store.
        """
        if self._fast_path and (decision := self._backend.admit_at_once(key, cost, timeout, priority)):
            return decision
        return run_sync(_acquisition()(self._backend, BLOCKING, key, cost, timeout, priority).run())

    def acquire_any(self, keys: Iterable[K], cost: Costs = 1, *, timeout: Timeout = None) -> tuple[K, Decision]:
        """Wait for whichever key has room first, charge that one alone, and return it with the decision.

        Of several that have room, the earliest in `keys` is taken.
        """
        return run_sync(self._acquire_any(BLOCKING, keys, cost, timeout))

    def hold(self, key: Keys = "", cost: Costs = 1, *, timeout: Timeout = None, priority: int = 0) -> Hold:
        """A `with` or `async with` block: `acquire` on entering, `release` on leaving, and `renew` in between."""
        return _holding()(self, key, cost, timeout, priority, {})

    def charge(self, key: Keys = "", cost: Costs = 1) -> None:
        """Record usage, whether or not it fits. It takes no lease."""
        run_sync(self._charge(BLOCKING, key, cost))

    def detach(self, decision: Decision) -> str:
        """A ticket, by which any process can settle, release or renew the decision. It makes no visit to the store.

        The request or `hold` that took the decision no longer renews, ends or refunds it.
        """
        from .tickets import detach

        return detach(self._backend, self._backend.reservation(decision))

    def settle(self, decision: Decision | str, cost: Costs) -> bool:
        """Replace the cost that an admitted call was charged with the real one, once. 0 is a refund.

        Given a ticket, it returns False for a repeat, which changes nothing.
        """
        return run_sync(self._settle(BLOCKING, decision, cost))

    def release(self, decision: Decision | str) -> None:
        """End the `Concurrent` leases of a decision or a ticket. It touches no rate, and is harmless twice."""
        run_sync(self._release(BLOCKING, decision))

    def renew(self, decision: Decision | str) -> bool:
        """Start those leases afresh. False means that one has ended, or that the store could not say."""
        return run_sync(self._renew(BLOCKING, decision))

    def block(self, key: Keys, seconds: Duration, *, reason: str = "") -> None:
        """Refuse the key for that long, under any limits that this name has or gets. It never shortens a block."""
        run_sync(self._block(BLOCKING, key, seconds, reason))

    def blocks(self) -> list[Block]:
        """The blocks in force, automatic bans included, with the soonest to end first."""
        return run_sync(self._listed(BLOCKING))

    def unblock(self, key: Keys) -> None:
        """Lift any block on the key, and keep its usage."""
        run_sync(self._forgive(BLOCKING, UNBLOCK, key))

    def reset(self, key: Keys = "") -> None:
        """Forget the key's usage, any block on it, and the breaches that make its bans escalate."""
        run_sync(self._forgive(BLOCKING, RESET, key))

    async def hit_async(self, key: Keys = "", cost: Costs = 1) -> Decision:
        if (path := self._fast_path) and (decision := path.decide(HIT, key, cost)) is not None:
            return decision
        return await self._backend.decide(ASYNC, HIT, key, cost)

    async def peek_async(self, key: Keys = "", cost: Costs = 1) -> Decision:
        return await self._backend.decide(ASYNC, PEEK, key, cost)

    async def acquire_async(
        self, key: Keys = "", cost: Costs = 1, *, timeout: Timeout = None, priority: int = 0
    ) -> Decision:
        if self._fast_path and (decision := self._backend.admit_at_once(key, cost, timeout, priority)):
            return decision
        backend = self._backend
        if backend.may_skip_queue(key, cost, timeout, priority):
            if decision := await backend.decide(ASYNC, HIT, key, cost):
                return decision
            backend.queues.spare_calls = 0
        return await _acquisition()(backend, ASYNC, key, cost, timeout, priority).run()

    async def acquire_any_async(
        self, keys: Iterable[K], cost: Costs = 1, *, timeout: Timeout = None
    ) -> tuple[K, Decision]:
        return await self._acquire_any(ASYNC, keys, cost, timeout)

    hold_async = hold

    async def charge_async(self, key: Keys = "", cost: Costs = 1) -> None:
        await self._charge(ASYNC, key, cost)

    async def settle_async(self, decision: Decision | str, cost: Costs) -> bool:
        return await self._settle(ASYNC, decision, cost)

    async def release_async(self, decision: Decision | str) -> None:
        await self._release(ASYNC, decision)

    async def renew_async(self, decision: Decision | str) -> bool:
        return await self._renew(ASYNC, decision)

    async def block_async(self, key: Keys, seconds: Duration, *, reason: str = "") -> None:
        await self._block(ASYNC, key, seconds, reason)

    async def blocks_async(self) -> list[Block]:
        return await self._listed(ASYNC)

    async def unblock_async(self, key: Keys) -> None:
        await self._forgive(ASYNC, UNBLOCK, key)

    async def reset_async(self, key: Keys = "") -> None:
        await self._forgive(ASYNC, RESET, key)

    def __enter__(self) -> Decision:
        return self._own_hold().__enter__() if self._backend.has_leases else self.acquire()

    def __exit__(self, *_: object) -> None:
        if self._backend.has_leases:
            self._own_hold().__exit__()

    async def __aenter__(self) -> Decision:
        return await (self._own_hold().__aenter__() if self._backend.has_leases else self.acquire_async())

    async def __aexit__(self, *_: object) -> None:
        if self._backend.has_leases:
            await self._own_hold().__aexit__()

    def _own_hold(self) -> Hold:
        return _holding()(self, "", 1, None, 0, self._open_blocks)

    async def _acquire_any(
        self, runtime: Runtime, keys: Iterable[K], cost: Costs, timeout: Timeout
    ) -> tuple[K, Decision]:
        from .acquisition import PoolAcquisition

        acquisition = PoolAcquisition(self._backend, runtime, keys, cost, timeout)
        decision = await acquisition.run()
        return acquisition.key, decision

    def _charge(self, runtime: Runtime, key: Keys, cost: Costs) -> Flow[object]:
        calls, _ = for_decision(self._backend.limits, key, cost)
        return self._backend.execute(runtime, SETTLE, [call for call in calls if call.cost and not call.limit.leased])

    def _detached(self, held: Any) -> Detached | None:
        """A decision that has been detached stands for its ticket."""
        if not isinstance(held, str) and not (held := self._backend.reservation(held).ticket):
            return None
        from .tickets import Detached

        return Detached(self._backend, held)

    async def _settle(self, runtime: Runtime, held: Any, cost: Costs) -> bool:
        if ticket := self._detached(held):
            return await ticket.settle(runtime, cost)
        await self._backend.settle(runtime, held, cost)
        return True

    def _release(self, runtime: Runtime, held: Any) -> Flow[object]:
        return ticket.release(runtime) if (ticket := self._detached(held)) else self._backend.release(runtime, held)

    def _renew(self, runtime: Runtime, held: Any) -> Flow[bool]:
        return ticket.renew(runtime) if (ticket := self._detached(held)) else self._backend.renew(runtime, held)

    def _block(self, runtime: Runtime, key: Keys, seconds: Duration, reason: str) -> Flow[None]:
        from .blocking import block, subjects_of

        return block(self._backend, runtime, subjects_of(self._backend, key), seconds, reason)

    def _listed(self, runtime: Runtime) -> Flow[list[Block]]:
        from .blocking import listed

        return listed(self._backend, runtime)

    def _forgive(self, runtime: Runtime, operation: int, key: Keys) -> Flow[bool]:
        from .bans import forgive
        from .blocking import subjects_of

        return forgive(self._backend, runtime, operation, subjects_of(self._backend, key))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy attaches to the same store. One in memory refuses to be copied."""
        if lifted := self._lifted():
            unlifted = self.with_limits(dict.fromkeys(lifted, "1/year"))
            return operator.methodcaller("with_limits", dict.fromkeys(lifted)), (unlifted,)
        family = self._family
        options: dict[str, Any] = {
            "store": portable(family.placement.store),
            "name": family.name,
            "clock": family.placement.clock,
            "on_error": family.on_error,
            "max_waiters": family.max_waiters,
            "observer": family.observer,
            "prefetch": family.prefetch / SECOND,
            "track": family.track,
        }
        return functools.partial(type(self), **options), (dict(self.limits),)

    def __repr__(self) -> str:
        name = "" if self._name is None else f", name={self._name!r}"
        return f"Limiter({dict(self.limits)!r}, store={self._backend.store!r}{name})"


@functools.cache  # An import statement in each call would cost more.
def _acquisition() -> type[Acquisition]:
    from .acquisition import Acquisition

    return Acquisition


@functools.cache
def _holding() -> type[Hold]:
    from .admission import Hold

    return Hold


def limiter_in(family: Family, named: Mapping[str, Algorithm]) -> Limiter:
    """For a layer that has checked the options itself."""
    limiter = Limiter.__new__(Limiter)
    limiter._set_up(family, named)
    return limiter


def share_among_workers(limiter: Limiter) -> None:
    """For one that a web adapter uses. Blocks that were made before that go with it."""
    if (before := limiter._backend).family.placement.share_among_workers():
        from .blocking import listed

        for each in run_sync(listed(before, BLOCKING)):
            limiter.block({each.limit: each.key} if each.limit else each.key, each.seconds, reason=each.reason)


if NATIVE:
    extension.accelerate(Limiter, Observation, Observation._fields, notify)
