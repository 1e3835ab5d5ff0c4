"""`Backend`: a limiter's limits, bound to a store and a clock. It is all that the layers above see of a limiter."""

# No postponed annotations here: a NamedTuple would compile them, which adds a tenth to the import of tidegate.
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core import arguments
from .._core.algorithms import SlidingLog
from .._core.clock import ManualClock
from .._core.decision import CHARGING, Decision, PythonDecision, limits_of
from .._core.errors import StoreError
from .._core.keys import Canonical, canonical
from .._core.limits import Limit, LimitSet
from .._core.messages import CHANGES, HIT, RENEW, SETTLE, Call, Command, Result, Results, is_admitted, refunds
from .._core.numbers import MAX_COUNT, NEVER, duration, whole
from .._core.rate import Rate
from .._runtime import fork
from .._runtime.loops import Flow, Undo
from .._runtime.runtime import BLOCKING, Runtime
from .._stores.base import BaseStore, Blocked, ReplyLost
from .observer import Observation, Observer, notify
from .outages import Executor, OnError
from .placement import Placement
from .reservation import Reservation, reservation_of

if TYPE_CHECKING:  # A limiter in memory that only decides needs none of these, so each is loaded at its first use.
    from .blocks.listing import BlockList
    from .blocks.records import Record
    from .line import SharedLine
    from .prefetch.stocks import StockTable
    from .queues import Checkpoint, WaitQueues

NOTHING = SlidingLog(Rate(0, 1))  # The limit in a refusal that is for a block alone.


class Family(NamedTuple):
    """What a limiter shares with those from its `with_limits`. They may settle each other's decisions."""

    name: str | None
    state_name: str  # What its cells are filed under.
    placement: Placement
    identity: object  # What their decisions are known by. It refers to nothing, so a decision is in no cycle.
    on_error: OnError = "local"
    max_waiters: int | None = None
    observer: Observer | None = None
    prefetch: int = 0  # In microseconds.
    track: bool = False
    show_key: Callable[[Canonical], str] | None = None  # How `top` shows a key, if not as it is.
    has_blocks: bool = True  # Whether the list of blocks under its name applies to it.
    shadow: bool = False  # Whether it is a shadow rule's.
    signature: str = ""  # The original's clock and numbers. Families share wait queues only if it is equal.
    is_private: bool = False  # Whether no other limiter can reach its state.
    period_in_scope: int | None = None  # In place of each limit's own.


class _Namesakes(Blocked):
    """What the limiters with one name and clock on one store share."""

    blocks: "BlockList | None" = None
    line: "SharedLine | None" = None
    stocks: "StockTable | None" = None  # If any of them has prefetch.


class _Names:
    """Those of one store. The latest are kept, since a limiter may live for one call."""

    def __init__(self) -> None:
        self._by_name: weakref.WeakValueDictionary[object, _Namesakes] = weakref.WeakValueDictionary()
        self._kept: deque[_Namesakes] = deque(maxlen=256)
        self._lock = fork.lock()

    def get(self, store: BaseStore, name: str, clock: ManualClock | None) -> _Namesakes:
        with self._lock:
            if not (found := self._by_name.get((name, clock))):
                found = self._by_name[name, clock] = _Namesakes(store.change_mark)
                self._kept.append(found)
            return found


class Backend:
    def __init__(self, family: Family, limits: LimitSet) -> None:
        self.family = family
        self.limits = limits
        self.store, self.clock = store, clock = family.placement.binding()
        self.has_leases = any(limit.leased for limit in limits)
        self.has_leaky_bucket = any(limit.leaky_burst for limit in limits)
        self.is_shared = store.capabilities.shared

        self._namesakes = store.shared_instance(_Names).get(store, family.state_name, clock)
        blocked = self._namesakes if family.has_blocks else Blocked()
        self.direct_path = store.fast_path(limits, clock, blocked)  # It tells no observer and no tracker.
        self.is_remote = self.direct_path is None  # Each visit to the store takes a round trip.
        self._inner: Executor = store
        if self.is_remote and family.prefetch and store.capabilities.prefetch:
            from .prefetch.wrapper import Prefetch

            self._inner = prefetch = Prefetch(store, limits, clock, family.prefetch)
            self.direct_path, self._namesakes.stocks = prefetch.fast_path(blocked), prefetch.table
        if self.is_shared:
            from .outages.wrapper import OutageHandling

            self._inner = OutageHandling(self._inner, store, family.on_error, family.state_name, self.is_remote)
        if family.has_blocks and store.change_mark is None:
            self.blocks.note_scopes(self.scopes)
        if not limits:  # A fast path would not see the key.
            self.direct_path = None

        self.summaries = None
        if family.track and self.is_shared:
            from .._tracking.tracker import summaries_for

            self.summaries = summaries_for(store, family.name or "", limits, family.show_key, family.shadow)
        self.reports = self.summaries is not None or family.observer is not None
        self.fast_path = None if self.reports else self.direct_path  # A caller may try it in place of `decide`.

    @fork.lazy
    def queues(self) -> "WaitQueues":
        """Limiters on one store share them, so that a release by one wakes the waiters of another."""
        from .queues import WaitQueues

        return self.store.shared_instance(WaitQueues)

    @fork.lazy
    def blocks(self) -> "BlockList":
        from .blocks.listing import BlockList

        shared = self._namesakes
        shared.blocks = shared.blocks or BlockList(self.store, self.family.state_name, self.clock, shared)
        return shared.blocks

    @fork.lazy
    def _executor(self) -> Executor:
        from .blocks.wrapper import Blocking

        return Blocking(self._inner, self.blocks, self.limits) if self.family.has_blocks else self._inner

    @fork.lazy
    def scopes(self) -> dict[str, Limit]:
        """Its limits, by their scopes as the list of blocks writes them."""
        return {limit.scope.partition(b":")[2].decode(): limit for limit in self.limits}

    @fork.lazy
    def line(self) -> "SharedLine | None":
        """None where there is no order to keep among processes. A leaky bucket's slots are booked in order."""
        if not self.is_shared or self.clock or all(limit.leaky_burst for limit in self.limits):
            return None
        from .line import SharedLine

        shared = self._namesakes
        shared.line = shared.line or SharedLine(self.store, self.family.state_name, self.blocks)
        return shared.line

    def report(self, decision: Decision, key: Any, cost: Any, latency: float) -> None:
        """Tells the tracker and the observer of the outcome of a `hit` or an `acquire`."""
        if self.summaries is not None:
            self.summaries.add(decision)
        if (observer := self.family.observer) is not None:
            notify(observer, Observation(self.family.name, decision, latency, self.family.shadow, key, cost))

    async def decide(self, runtime: Runtime, operation: int, key: object, cost: object) -> Decision:
        """A HIT, which is reported, or a PEEK, from a user's arguments."""
        start = perf_counter() if self.reports else 0
        decision = self.direct_path.decide(operation, key, cost) if self.direct_path else None
        if decision is None:
            calls, flags = arguments.for_decision(self.limits, key, cost)
            if self.limits.lifted:
                decision = await runtime.shield(self._refusal_under_lifted(runtime, key))
        if decision is None:
            if runtime is BLOCKING and calls:  # Nothing can cancel it.
                results = await self._executor.execute(runtime, Command(operation, calls, self.clock))
            else:
                results = await self.execute(runtime, operation, calls)
            decision = PythonDecision(self.limits, calls, results, flags | CHARGING if operation == HIT else flags)
        if self.reports and operation == HIT:
            self.report(decision, key, cost, perf_counter() - start)
        return decision

    def admit_at_once(
        self, key: Any, cost: Any, timeout: object, priority: object, extra: "Checkpoint | None" = None
    ) -> Decision | None:
        """While nobody waits, `acquire` is a `hit`, unless there is a leaky bucket's slot to wait for."""
        if not self.fast_path or self.queues.by_name or self.queues.lone or self.has_leaky_bucket:
            return None
        if timeout is not None and timeout != float("inf"):  # These two are read for their errors.
            duration(timeout, "the timeout")
        if priority != 0:
            whole(priority, "the priority", least=-MAX_COUNT)
        if (self.is_shared and (line := self.line) and line.is_in_use) or (extra and extra.enter()):
            return None
        if not (decision := self.fast_path.decide(HIT, key, cost)) and extra:
            extra.turn_back()
        return decision

    def may_skip_queue(self, key: Any, cost: Any, timeout: object, priority: object) -> bool:
        """Tasks that ask for the same, with room for all, need no order, though each waits for the store."""
        queues = self.queues
        if queues.spare_calls <= 0 or queues.by_name or queues.lone:
            return False
        if queues.spare_for != (self.limits, key, cost, timeout, priority):
            return False
        queues.spare_calls -= 1
        return not (self.line and (self.line.is_in_use or self.blocks.is_stale()))

    async def _refusal_under_lifted(self, runtime: Runtime, keys: Any) -> Decision | None:
        """A block outlasts the lifting of its limit."""
        blocks = self.blocks
        if blocks.is_stale():
            await blocks.refresh(runtime)
        for name in self.limits.lifted if blocks.copy.keys else ():
            key = keys.get(name) if isinstance(keys, Mapping) else keys
            if key is not None and blocks.copy.find(key := canonical(key), ("", name), blocks.now()):
                await blocks.refresh(runtime, max_age=0)
                if record := blocks.copy.find(key, ("", name), blocks.now()):
                    return self.refusal_by(record, Call(Limit(b"", name, NOTHING), key, 1))
        return None

    def refusal_by(self, record: "Record", call: Call) -> Decision:
        """For a block that no cell was asked about."""
        from .blocks.wrapper import blocked_result

        return PythonDecision(self.limits, [call], [blocked_result(Result(), record, self.blocks.now())])

    def execute(
        self, runtime: Runtime, operation: int, calls: Sequence[Call], undo: Undo[Results] | None = None
    ) -> Flow[Results]:
        """If the caller is cancelled, the command still runs to its end, and a HIT is then given back.

        A caller that brings its own `undo`, or that would hold a lease, waits for that unless it is cancelled again.
        """
        if operation != HIT or not calls:
            return runtime.shield(self.visit(runtime, operation, calls))
        flow = self._executor.execute(runtime, Command(HIT, calls, self.clock))
        return runtime.shield(flow, undo or partial(self.undo, runtime, calls), undo is not None or self.has_leases)

    async def visit(self, runtime: Runtime, operation: int, calls: Sequence[Call]) -> Results:
        """`execute`, for a flow that is under `shield` already."""
        if not calls:
            return ()
        results = await self._executor.execute(runtime, command := Command(operation, calls, self.clock))
        if operation in CHANGES and results[0].stamp < NEVER:  # Under a mark that was closed, nothing has changed.
            if stocks := self._namesakes.stocks:
                stocks.note_change(command)
            self.queues.wake(call.cell for call in calls)
        return results

    async def undo(self, runtime: Runtime, calls: Sequence[Call], results: Results | None) -> None:
        """Refunds the charges of a HIT that nobody will use, and ends its leases."""
        if results and is_admitted(results):
            with suppress(StoreError):
                await self.execute(runtime, SETTLE, refunds(calls, results))

    def settle(self, runtime: Runtime, decision: Decision, cost: object) -> Flow[Results]:
        reservation = self.reservation(decision)
        return runtime.shield(self._settle(runtime, reservation, reservation.settle(cost)))

    async def _settle(self, runtime: Runtime, reservation: Reservation, corrections: list[Call]) -> Results:
        try:
            return await self.visit(runtime, SETTLE, corrections)
        except StoreError as error:
            reservation.reopen([] if isinstance(error, ReplyLost) else corrections)
            raise

    def release(self, runtime: Runtime, decision: Decision, cost: object = None) -> Flow[None]:
        """With a cost, it also settles in the same visit, unless that has been done."""
        reservation = self.reservation(decision)
        corrections = [] if cost is None or reservation.is_settled else reservation.settle(cost)
        return runtime.shield(self._release(runtime, reservation, corrections))

    async def renew(self, runtime: Runtime, decision: Decision) -> bool:
        return await runtime.shield(self._renew(runtime, self.reservation(decision))) and bool(decision)

    def reservation(self, decision: object) -> Reservation:
        if not isinstance(decision, Decision):
            raise TypeError(f"expected a Decision or a ticket, not {type(decision).__name__}")
        if limits_of(decision).family is not self.limits.family:
            raise ValueError(
                "this decision is a copy, or comes from another limiter; another process needs detach()'s ticket, "
                "and in a web handler, tidegate.web.decision_of(request, limiter) gives that limiter's own"
            )
        return reservation_of(decision)

    async def _release(self, runtime: Runtime, reservation: Reservation, corrections: Sequence[Call] = ()) -> None:
        """A lease is a charge in a ledger, and a release refunds it."""
        reservation.is_released = True
        leases = reservation.take_leases()
        try:
            await self.visit(runtime, SETTLE, [*corrections, *refunds(leases, [each.receipt for each in leases])])
        except (KeyboardInterrupt, SystemExit):  # Perhaps before anything was sent, so the caller may try again.
            reservation.leases = leases
            raise

    async def _renew(self, runtime: Runtime, reservation: Reservation) -> bool:
        if not (leases := reservation.take_leases()):
            return not reservation.is_released
        try:
            receipts = await self.visit(runtime, RENEW, leases)
            pairs = zip(leases, receipts, strict=True)
            leases = [lease.replace(receipt=receipt) if receipt.generation else lease for lease, receipt in pairs]
        finally:
            reservation.leases = leases
            if reservation.is_released:  # That release found no leases to take.
                await self._release(runtime, reservation)
        return not reservation.is_released and all(receipt.generation for receipt in receipts)


backend_of: Callable[[Any], Backend] = attrgetter("_backend")  # Of a limiter. Do not keep it: a test may replace it.
