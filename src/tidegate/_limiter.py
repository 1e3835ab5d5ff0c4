"""`Limiter`, the front door. Each method checks its arguments, visits the store once and reads the answer."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, get_args

from . import _calls
from ._accelerator import NATIVE, Front, core
from ._algorithms import Algorithm
from ._calls import Costs, Keys
from ._clock import ManualClock
from ._decision import CHARGING, Answer, Decision
from ._engine import BLOCK, HIT, PEEK, RESET, SETTLE, Row
from ._errors import StoreError
from ._limits import Limit, Limits, check_name, name_limits
from ._numbers import duration, quote
from .stores import Store, open_store

OnError: TypeAlias = Literal["local", "allow", "deny", "raise"]


class Limiter(Front):
    """Decides calls under one or more limits, charging all of them or none.

    `limits` is a rate, an algorithm, a list of them, or a dict that names them. `store` is a URL or a
    `Store`; without one the state stays in this process. Threads and event loops may share one limiter.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        store: str | Store | None = None,
        name: str | None = None,
        clock: ManualClock | None = None,
        on_error: OnError = "local",
    ) -> None:
        named = name_limits(limits)
        if clock is not None and not isinstance(clock, ManualClock):
            raise TypeError(f"clock must be a ManualClock or None, not {quote(clock)}")
        if on_error not in get_args(OnError):
            raise ValueError(f'on_error must be "local", "allow", "deny" or "raise", not {quote(on_error)}')
        self._name = None if name is None else check_name(name, "the limiter's name")
        self._store = store if isinstance(store, Store) else open_store("memory://" if store is None else store)
        self._clock = clock
        self._on_error = on_error
        scope = self._name or os.urandom(12).hex()
        self._limits = tuple(Limit(scope, *entry) for entry in named.items())
        self._gate = self._store._gate(self._limits, clock)

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def limits(self) -> Mapping[str, Algorithm]:
        """The algorithm of each limit, by name."""
        return MappingProxyType({limit.name: limit.algorithm for limit in self._limits})

    def hit(self, key: Keys = "", cost: Costs = 1) -> Decision:
        """Decide now, and charge the cost if the call is admitted."""
        calls, flags = _calls.for_decision(self._limits, key, cost)
        return Answer(self._limits, calls, self._store._visit(HIT, calls, self._clock), flags | CHARGING)

    def peek(self, key: Keys = "", cost: Costs = 1) -> Decision:
        """Say whether `hit` would be admitted, with the figures as they stand. It charges nothing."""
        calls, flags = _calls.for_decision(self._limits, key, cost)
        return Answer(self._limits, calls, self._store._visit(PEEK, calls, self._clock), flags)

    def settle(self, decision: Decision, cost: Costs) -> None:
        """Replace the cost that an admitted call was charged with the real one, once. 0 is a refund."""
        self._store._visit(SETTLE, _calls.for_settling(self._limits, decision, cost), self._clock)

    def block(self, key: Keys, seconds: float | timedelta) -> None:
        """Refuse the key for that long. It never shortens a block; `reset` lifts one."""
        calls = _calls.for_keys(self._limits, key, duration(seconds, "the block"))
        _check_blocked(self._store._visit(BLOCK, calls, self._clock))

    def reset(self, key: Keys = "") -> None:
        """Forget the key's usage, and any block on it."""
        self._store._visit(RESET, _calls.for_keys(self._limits, key), self._clock)

    async def hit_async(self, key: Keys = "", cost: Costs = 1) -> Decision:
        return self.hit(key, cost)

    async def peek_async(self, key: Keys = "", cost: Costs = 1) -> Decision:
        return self.peek(key, cost)

    async def settle_async(self, decision: Decision, cost: Costs) -> None:
        self.settle(decision, cost)

    async def block_async(self, key: Keys, seconds: float | timedelta) -> None:
        self.block(key, seconds)

    async def reset_async(self, key: Keys = "") -> None:
        self.reset(key)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy attaches to the same store. One in memory refuses to be copied."""
        options: dict[str, Any] = {
            "store": self._store,
            "name": self._name,
            "clock": self._clock,
            "on_error": self._on_error,
        }
        return functools.partial(type(self), **options), (dict(self.limits),)

    def __repr__(self) -> str:
        name = "" if self._name is None else f", name={self._name!r}"
        return f"Limiter({dict(self.limits)!r}, store={self._store!r}{name})"


def _check_blocked(rows: Sequence[Row]) -> None:
    if any(row[6] for row in rows):
        raise StoreError("the store is full, so the block could not be recorded")


if NATIVE:
    core.accelerate(Limiter, Decision)
