from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._clock import ManualClock
    from .._core import Gate
    from .._engine import Call, Row
    from .._limits import Limit


class Store:
    """State that limiters can share. `open_store` makes one."""

    def _visit(self, operation: int, calls: Sequence[Call], clock: ManualClock | None) -> Sequence[Row]:
        """Carry out the calls atomically, as `_engine.visit` does."""
        raise NotImplementedError

    def _gate(self, limits: tuple[Limit, ...], clock: ManualClock | None) -> Gate | None:
        """The C fast path for these limits, if this store has one."""
        return None
