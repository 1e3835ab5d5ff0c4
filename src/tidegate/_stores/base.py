from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from .._errors import StoreError

if TYPE_CHECKING:
    from .._clock import ManualClock
    from .._core import Gate
    from .._engine import Call, Row
    from .._limits import Limit


class Outage(StoreError):
    """A failure that may pass, and so is left to `on_error`. Any other `StoreError` is a mistake in set-up."""


class Store:
    """State that limiters can share. `open_store` makes one."""

    _shared: ClassVar[bool] = False  # Whether other processes see it.
    _stand_in: Store  # A shared store has one: it keeps the counts of `on_error="local"`.

    def close(self) -> None:
        """Close idle connections. State is kept, and the next call connects again."""

    def _visit(self, operation: int, calls: Sequence[Call], clock: ManualClock | None) -> Sequence[Row]:
        """Carry out the calls atomically, as `_engine.visit` does."""
        raise NotImplementedError

    async def _visit_async(self, operation: int, calls: Sequence[Call], clock: ManualClock | None) -> Sequence[Row]:
        """The same, without blocking the event loop."""
        return self._visit(operation, calls, clock)

    def _gate(self, limits: tuple[Limit, ...], clock: ManualClock | None) -> Gate | None:
        """The C fast path for these limits, if this store has one."""
        return None
