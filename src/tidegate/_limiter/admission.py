"""`Admission`: all that one request or `hold` has been charged, from the first charge to the last refund.

    admit or acquire -> settle and release, in either order; or close, which does both

In between, its leases are renewed. A backend finishes its work even if the caller is cancelled, so it is enough that
each step is begun.
"""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._core import arguments
from .._core.arguments import Costs, Keys
from .._core.clock import steady_now
from .._core.decision import Decision, calls_of, is_from_fallback, parts
from .._core.errors import StoreError
from .._core.limits import Limit
from .._core.messages import HIT, PEEK, SETTLE, Call, CellName
from .._core.numbers import NEVER, SECOND, Timeout
from .._runtime import fork
from .._runtime.background import Chore
from .._runtime.log import log
from .._runtime.loops import current_caller
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from .acquisition import Acquisition
from .backend import Backend, backend_of
from .bans import BanTimes, ban, note_failures
from .queues import Checkpoint
from .reservation import reservation_of

_RENEWALS_PER_LEASE = 3
_LONGEST_PAUSE = 1  # Seconds, so that the renewing thread ends soon after the last lease does.

_lock = fork.lock()


class Terms(NamedTuple):
    """How a charge is treated. It is the same for many requests."""

    final_cost: Callable[[Limit, Any], int | None] | None = None  # Given the outcome. None keeps the charge.
    ban_times: Callable[[Limit], BanTimes] | None = None
    counts_failures: Callable[[Limit], bool] = bool  # Whether only the charges that stay may earn that limit's ban.
    shadow: bool = False  # It counts, but refuses nothing.
    by_handler: bool = False  # The handler asked for it, and not an adapter.
    on_refusal: Callable[[Charge], None] | None = None


class Charge:
    decision: Decision  # Once the limiter has answered. A charge that an earlier one covers has none.
    next_call: Decision | None = None  # What the next call would be told, if that was looked up.
    joined: tuple[Charge, ...] = ()  # Later charges to any of its cells. The highest cost of them all counts.
    group: object = None  # Charges with the same one are given back if any of them is refused.

    def __init__(self, backend: Backend, key: Any, cost: Any, terms: Terms = Terms()) -> None:  # noqa: B008
        self.backend = backend
        self.key = key
        self.cost = cost
        self.terms = terms

    @property
    def is_admitted(self) -> bool:
        return bool(getattr(self, "decision", None))

    def calls(self) -> list[Call]:
        return arguments.for_decision(self.backend.limits, self.key, self.cost)[0]

    def asked(self, outcome: Any = None) -> dict[str, int]:
        """The cost under each limit. With no outcome, it is the one that was asked at first."""
        final_cost, costs = self.terms.final_cost, {}
        for call in self.calls():
            final = final_cost(call.limit, outcome) if final_cost and outcome is not None else None
            costs[call.limit.name] = call.cost if final is None else final
        return costs

    def budget_for(self, other: Charge, outcome: Any = None) -> dict[str, int]:
        """Under each of the other's limits: the highest that it, or any that have joined it, ask of that cell."""
        highest: dict[CellName, int] = {}
        for each in (self, *self.joined):
            asked = each.asked(outcome)
            for call in each.calls():
                highest[call.cell] = max(highest.get(call.cell, 0), asked[call.limit.name])
        return {call.limit.name: highest.get(call.cell, 0) for call in other.calls()}

    def shares_a_cell_with(self, other: Charge) -> bool:
        """Under two sets of numbers, a cell would drain and renew by one of them, and so cannot keep the other."""
        if self.backend.family is not other.backend.family:
            return False
        own = {call.cell: call.limit.algorithm for call in self.calls()}
        shared = [call for call in other.calls() if call.cell in own]
        for call in shared:
            if call.limit.algorithm != own[call.cell]:
                raise ValueError(
                    f"a request meets the limit {call.limit.name!r} under one key as {own[call.cell]} and as "
                    f"{call.limit.algorithm}, and with_limits keeps one count for both; apply only one of them to a "
                    "route, or make the second a Limiter of its own"
                )
        return bool(shared)


class Admission:
    charges: tuple[Charge, ...] = ()  # Those that are enforced.
    shadows: tuple[Charge, ...] = ()
    leases: tuple[Charge, ...] = ()  # Those that hold any.
    unsettled: tuple[Callable[[Runtime, Any], Awaitable[object]], ...] = ()  # What waits for the outcome.
    outer: Admission | None = None  # For a message on a connection: the connection's, which holds the leases.

    async def admit(self, runtime: Runtime, charges: Sequence[Charge], wait: bool = True) -> Charge | None:
        """Charges each in turn, and then waits out any leaky bucket's delay. It returns the one that was refused.

        If it is cancelled or fails, these charges are given back.
        """
        slowest = None
        try:
            for charge in charges:
                backend, terms, first = charge.backend, charge.terms, None
                if self.charges or self.shadows or self.outer:
                    first = self._first_of_budget(charge)
                    if (decision := await self._top_up(runtime, first, charge)) is None:
                        continue
                elif not (path := backend.fast_path) or (decision := path.decide(HIT, charge.key, charge.cost)) is None:
                    decision = await backend.decide(runtime, HIT, charge.key, charge.cost)
                charge.decision = decision
                if terms.shadow:
                    self.shadows += (charge,)
                else:
                    self.charges += (charge,)
                if not decision:
                    await self._follow_refusal(runtime, charge)
                    if terms.shadow:
                        continue
                    return charge
                if terms.final_cost or backend.has_leases:
                    self._keep(charge, first or charge)
                if backend.has_leaky_bucket and not terms.shadow:
                    slowest = charge if not slowest or decision.delay > slowest.decision.delay else slowest
            if slowest and wait:
                await runtime.sleep(slowest.decision.delay, slowest.backend.clock)
        except BaseException as error:
            await runtime.clean_up(self.give_back(runtime, charges), error)
            raise
        return None

    def refuse(self, charge: Charge, decision: Decision) -> Charge:
        """For a refusal that was decided with no visit."""
        charge.decision = decision
        self.charges += (charge,)
        charge.backend.report(decision, charge.key, charge.cost, 0)
        if charge.terms.on_refusal:
            charge.terms.on_refusal(charge)
        return charge

    async def acquire(
        self, runtime: Runtime, charge: Charge, timeout: Timeout, priority: int, extra: Checkpoint | None = None
    ) -> Decision:
        """Waits until the charge is admitted, as `Limiter.acquire` does."""
        backend, key, cost = charge.backend, charge.key, charge.cost
        at_once = backend.admit_at_once(key, cost, timeout, priority, extra)
        charge.decision = at_once or await Acquisition(backend, runtime, key, cost, timeout, priority, extra).run()
        self.charges += (charge,)
        self._keep(charge, charge)
        return charge.decision

    def _first_of_budget(self, charge: Charge) -> Charge | None:
        """An earlier charge to any of its cells. Only the first that a handler makes may share an adapter's."""
        for earlier in self.shadows if charge.terms.shadow else [each for each in self.charges if each.is_admitted]:
            is_repeat = charge.terms.by_handler and any(each.terms.by_handler for each in (earlier, *earlier.joined))
            if not is_repeat and earlier.shares_a_cell_with(charge):
                return earlier
        return None

    async def _top_up(self, runtime: Runtime, first: Charge | None, charge: Charge) -> Decision | None:
        """Charges what is asked beyond the first's budget and the leases already held. None if the first covers it."""
        paid = (first.budget_for(charge) if first else {}) | self._leases_held_for(charge)
        if not paid:
            return await charge.backend.decide(runtime, HIT, charge.key, charge.cost)
        rest = {name: max(0, cost - paid.get(name, 0)) for name, cost in charge.asked().items()}
        decision = None
        if any(rest.values()) or not first:
            decision = await charge.backend.decide(runtime, HIT, charge.key, rest)
            reservation = reservation_of(decision)
            reservation.earlier, reservation.is_cost_by_name = paid, isinstance(charge.cost, Mapping)
            cells = {call.cell for call in charge.calls() if call.limit.leased}
            lenders = [each for each in self.leases if any(call.cell in cells for call in calls_of(each.decision))]
            reservation.lenders = [reservation_of(each.decision) for each in lenders]
        if first and (decision is None or decision):
            first.joined += (charge,)
        return decision

    def _leases_held_for(self, charge: Charge) -> dict[str, int]:
        """By limit. A request or a connection is one call in progress, however often it is charged."""
        if not charge.backend.has_leases:
            return {}
        own = [each for each in (self.outer or self).leases if each.backend.family is charge.backend.family]
        held = [call for each in own for call in calls_of(each.decision) if call.limit.leased]
        totals = {call.limit.name: sum(each.cost for each in held if each.cell == call.cell) for call in charge.calls()}
        return {name: total for name, total in totals.items() if total}

    async def _follow_refusal(self, runtime: Runtime, charge: Charge) -> None:
        backend, terms = charge.backend, charge.terms
        if terms.on_refusal:
            terms.on_refusal(charge)
        if terms.ban_times:
            with suppress(StoreError):
                if await ban(backend, runtime, charge.decision, charge.key, terms.ban_times, terms.counts_failures):
                    banned = await backend.decide(runtime, PEEK, charge.key, charge.cost)
                    if not banned and not is_from_fallback(banned):
                        charge.decision = banned  # It has the wait that the client should be told.
        if charge.group and not terms.shadow:
            await self.give_back_group(runtime, charge.group)

    def _keep(self, charge: Charge, first: Charge) -> None:
        if charge.terms.final_cost:
            self.on_outcome(partial(_settle, first, charge))
        if charge.backend.has_leases and reservation_of(charge.decision).leases:
            holder = self.outer or self
            holder.leases += (charge,)
            RENEWER.watch(holder)

    def on_outcome(self, step: Callable[[Runtime, Any], Awaitable[object]]) -> None:
        self.unsettled += (step,)

    async def give_back(self, runtime: Runtime, charges: Sequence[Charge]) -> None:
        """Refunds those that were admitted, and ends their leases."""
        admitted = [charge for charge in charges if charge.is_admitted]
        holder = self.outer or self
        holder.leases = tuple(charge for charge in holder.leases if charge not in admitted)
        await _run_all([partial(step, runtime, charge) for step in (_release, _refund) for charge in admitted])

    async def give_back_group(self, runtime: Runtime, group: object) -> None:
        await self.give_back(runtime, [charge for charge in self.charges if charge.group == group])

    async def refund_limits(self, runtime: Runtime, charge: Charge, names: Container[str]) -> None:
        """Gives back what it was charged under those limits. It can still be settled."""
        with suppress(StoreError):
            await charge.backend.execute(runtime, SETTLE, reservation_of(charge.decision).refund(names))

    async def settle(self, runtime: Runtime, outcome: Any) -> None:
        """Corrects the charges that depend on the outcome, once. With None, it is not known and they stay."""
        steps, self.unsettled = self.unsettled, ()
        await _run_all([partial(step, runtime, outcome) for step in steps])

    async def release(self, runtime: Runtime) -> None:
        charges, self.leases = self.leases, ()
        if charges:
            RENEWER.forget(self)
            await _run_all([partial(_release, runtime, charge) for charge in charges])

    async def close(self, runtime: Runtime, outcome: Any) -> None:
        try:
            await self.release(runtime)
        finally:
            await self.settle(runtime, outcome)


async def _run_all(steps: Sequence[Callable[[], Awaitable[object]]]) -> None:
    """Each step runs even if an earlier one fails or is cancelled. The store logs its own errors."""
    if steps:
        try:
            with suppress(StoreError):
                await steps[0]()
        finally:
            await _run_all(steps[1:])


async def _settle(first: Charge, charge: Charge, runtime: Runtime, outcome: Any) -> None:
    """For what the whole budget still asks, unless the charge has been settled by hand."""
    asked, own, owed = charge.asked(), charge.asked(outcome), first.budget_for(charge, outcome)
    final = {name: min(max(cost, own[name]), owed[name]) for name, cost in asked.items()}
    if final != asked and not reservation_of(charge.decision).is_settled:
        await charge.backend.settle(runtime, charge.decision, final)
    if outcome is not None and (ban_times := charge.terms.ban_times):
        kept = [
            (Call(call.limit, call.key, own[call.limit.name]), result)
            for call, result in parts(charge.decision)
            if own[call.limit.name] and not call.limit.leased
            if ban_times(call.limit) and charge.terms.counts_failures(call.limit)
        ]
        if kept:
            await note_failures(charge.backend, runtime, kept)


async def _release(runtime: Runtime, charge: Charge) -> None:
    await charge.backend.release(runtime, charge.decision)


async def _refund(runtime: Runtime, charge: Charge) -> None:
    if not reservation_of(charge.decision).is_settled:
        await charge.backend.settle(runtime, charge.decision, 0)


class Renewer(fork.Forkable):
    """One thread renews all admissions' leases. It holds them weakly, so the leases of one that is dropped run out."""

    def __init__(self) -> None:
        self._schedule: weakref.WeakKeyDictionary[Admission, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._chore = Chore("renew", lambda: self.renew_due(steady_now()))
        fork.watch(self)

    def after_fork(self) -> None:
        self._schedule.clear()  # The parent renews them.

    def watch(self, holder: Admission) -> None:
        """Call it each time that the holder takes a lease."""
        periods = [limit.period for charge in holder.leases for limit in charge.backend.limits if limit.leased]
        interval = min(periods) // _RENEWALS_PER_LEASE
        with _lock:
            due, _ = self._schedule.get(holder, (NEVER, 0))
            self._schedule[holder] = min(due, steady_now() + interval), interval
        self._chore.schedule(min(interval / SECOND, _LONGEST_PAUSE))

    def forget(self, holder: Admission) -> None:
        with _lock:
            self._schedule.pop(holder, None)

    def renew_due(self, now: int) -> float | None:
        """Also renews those that are halfway there, so that the rounds stay few. It gives the seconds to the next."""
        charges: list[Charge] = []
        with _lock:
            for holder, (due, interval) in list(self._schedule.items()):
                if now >= due - interval // 2:
                    self._schedule[holder] = now + interval, interval
                    charges += holder.leases
            next_due = min([due for due, _ in self._schedule.values()], default=None)
        for charge in charges:
            try:
                with suppress(StoreError):
                    run_sync(charge.backend.renew(BLOCKING, charge.decision))
            except Exception:  # A store may be the user's own, and the other leases must not run out for it.
                log().exception("a lease could not be renewed")
        return None if next_due is None else min((next_due - steady_now()) / SECOND, _LONGEST_PAUSE)


RENEWER = Renewer()

OpenBlocks = dict[object, list[Admission]]  # By the thread or task that entered each.


class Hold:
    """What `Limiter.hold` returns. Threads and tasks may share one."""

    def __init__(
        self, limiter: object, key: Keys, cost: Costs, timeout: Timeout, priority: int, open_blocks: OpenBlocks
    ) -> None:
        self._limiter, self._key, self._cost = limiter, key, cost
        self._timeout, self._priority, self._open = timeout, priority, open_blocks

    def __enter__(self) -> Decision:
        return run_sync(self._enter(BLOCKING))

    def __exit__(self, *_: object) -> None:
        run_sync(self._leave(BLOCKING))

    async def __aenter__(self) -> Decision:
        return await self._enter(ASYNC)

    async def __aexit__(self, *_: object) -> None:
        await self._leave(ASYNC)

    async def _enter(self, runtime: Runtime) -> Decision:
        admission, charge = Admission(), Charge(backend_of(self._limiter), self._key, self._cost)
        decision = await admission.acquire(runtime, charge, self._timeout, self._priority)
        with _lock:
            self._open.setdefault(current_caller(), []).append(admission)
        return decision

    async def _leave(self, runtime: Runtime) -> None:
        with _lock:
            # A generator may leave its block in another thread or task than it entered it.
            owner = caller if (caller := current_caller()) in self._open else next(iter(self._open))
            admission = self._open[owner].pop()
            if not self._open[owner]:
                del self._open[owner]
        await admission.release(runtime)
