"""This process's calls that hold a reservation. One whose response is left open would keep it for the whole period."""

import gc
import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

from .._core.decision import calls_of
from .._core.messages import Call, Result
from .._runtime import fork
from .._runtime.background import Chore, at_exit
from .._runtime.runtime import BLOCKING, Runtime, run_sync
from ._gate import lock
from ._pacer import PacedRequest

_SETTLE_WITHIN = 1  # Seconds from when a response is dropped, unless a call needs its room before.


class Stake(NamedTuple):
    holder: PacedRequest
    held: int  # In one cell.


class Holders(fork.Forkable):
    def __init__(self) -> None:
        self._chore = Chore("settle", lambda: run_sync(self.settle_dropped(BLOCKING)))
        self.after_fork()
        fork.watch(self)

    def after_fork(self) -> None:
        self._calls: WeakSet[PacedRequest] = WeakSet()  # With those that are asking for a reservation.
        self._dropped: set[PacedRequest] = set()

    def __len__(self) -> int:
        return len(self._calls) + len(self._dropped)

    def add(self, holder: PacedRequest) -> None:
        with lock:
            self._calls.add(holder)
        if holder.backend.is_shared:
            at_exit(self._settle_unread)

    def discard(self, holder: PacedRequest) -> None:
        with lock:
            self._calls.discard(holder)
            self._dropped.discard(holder)

    def drop(self, holder: PacedRequest) -> None:
        """For a finalizer, which cannot visit a store: its thread may be in the middle of a visit."""
        self._dropped.add(holder)
        self._chore.schedule(_SETTLE_WITHIN)

    async def settle_dropped(self, runtime: Runtime) -> None:
        for holder in self._dropped.copy():
            await holder.close_with(runtime)

    def _settle_unread(self) -> None:
        with lock:
            self._dropped.update([each for each in self._calls if each.unread_since < math.inf])
        run_sync(self.settle_dropped(BLOCKING))

    def stakes(self, waiter: PacedRequest, call: Call) -> list[Stake]:
        """In the cell that its call waits for."""
        with lock:
            others = [each for each in self._calls if each.is_open and each.backend.store is waiter.backend.store]
        held = [(each, own) for each in others for own in calls_of(each.charge.decision)]
        return [Stake(holder, own.cost) for holder, own in held if own.cell == call.cell]

    def unread_for(self, waiter: PacedRequest, call: Call, refused: Result) -> float:
        """The seconds for which only responses that nobody is reading have kept it out.

        Some SDKs' streams are closed only by the garbage collector, so it runs that, at doubling intervals.
        """
        now = waiter.gate.now()
        blocking = _blocking(self.stakes(waiter, call), call, refused)
        seconds = now - blocking[-1].unread_since if blocking else 0
        is_due = any(each.collect_at <= now for each in blocking)
        while is_due and blocking:  # It must keep none of them alive.
            blocking.pop().collect_at = now + max(1, seconds)
        if is_due:
            gc.collect()
        return 0 if is_due else seconds


def _blocking(stakes: Sequence[Stake], call: Call, refused: Result) -> list[PacedRequest]:
    """The longest unread, as far as the one that leaves no room for the call even once all others have ended."""
    spare = call.limit.capacity - refused.used + sum(each.held for each in stakes) - call.need
    unread = []
    for holder, held in sorted(stakes, key=lambda each: each.holder.unread_since):
        if spare >= 0 and holder.unread_since < math.inf:
            unread.append(holder)
            if (spare := spare - held) < 0:
                return unread
    return []


HOLDERS = Holders()
