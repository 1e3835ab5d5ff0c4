"""`Errands`: the visits that no call asked for. They count the fleet, and carry back what the store has missed."""

import json
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from ..._core.clock import ManualClock, monotonic, now_on
from ..._core.errors import StoreError
from ..._core.messages import Call, Command, Results
from ..._core.numbers import SECOND
from ..._runtime import background, fork
from ..._runtime.log import WarnOnce, log
from ..._runtime.runtime import BLOCKING, Runtime, run_sync
from ..._stores import BaseStore, Outage
from ..._stores.base import Blob, ReplyLost
from .memory import MOST_UNSENT, Backlog, LocalReceipt, Memory, store_receipt

_COUNT_EVERY, _RETRY_EVERY, _WARN_EVERY = 0.5, 0.05, 60  # Seconds, as are the next.
_COUNTED_FOR = 60  # After a process's last call, at most. It is at least half of that.
_AWAITED_FOR = 600  # A late reply.
_MOST_AWAITED = 10_000
_MOST_FAILURES = 8  # In one round. A failure may be that of one node alone.
_MOST_NAMES = 1000
_MOST_TURNS = 3  # For the debt that is on its way, and for those that were made behind it.


def is_repeatable(call: Call, clock: ManualClock | None, outage: Outage) -> bool:
    """On the real clock each lease has a stamp of its own, so a second release finds nothing to free."""
    return not isinstance(outage, ReplyLost) or (call.limit.leased and call.cost < 0 and clock is None)


class Fleet:
    """The processes that have lately used one name."""

    size = 1
    is_wanted = False  # Whether there has been a call since the last count.
    is_joined = False


class _Awaited(NamedTuple):
    """A command whose reply did not come in time."""

    command: Command
    late_results: Callable[[], Results | None]
    own_results: Results  # If it was admitted here. Then the rates that it charged there stay charged.
    until: float


class Errands(fork.Forkable):
    """Those of one store. `lock` guards `memory`."""

    def __init__(self) -> None:
        self.lock = fork.lock()
        self._fleets: dict[str, Fleet] = {}
        self._counter = background.Chore("fleet", background.weakly(self.count_fleets))
        self.carrier = background.Chore("carry", background.weakly(self.carry_back))
        self._warn_of_loss, self._warn_of_doubt = WarnOnce(_WARN_EVERY), WarnOnce(_WARN_EVERY)
        self.after_fork()
        fork.watch(self)

    def after_fork(self) -> None:
        """The parent's usage is its own, and it sends what it owes."""
        self.memory, self._id = Memory(self.lock), os.urandom(6).hex()
        self._awaited: deque[_Awaited] = deque(maxlen=_MOST_AWAITED)
        self.deferred: dict[Hashable, Callable[[], object]] = {}
        self._taking_steps = threading.RLock()  # It is held during visits, so a fork must not wait for it.
        for fleet in self._fleets.values():
            fleet.is_wanted = fleet.is_joined = False

    def fleet(self, store: BaseStore, name: str) -> Fleet:
        with self.lock:
            self._store = weakref.ref(store)
            if len(self._fleets) >= _MOST_NAMES and name not in self._fleets:
                del self._fleets[next(iter(self._fleets))]
            return self._fleets.setdefault(name, Fleet())

    def want_count(self, name: str, fleet: Fleet) -> None:
        with self.lock:
            self._fleets[name], fleet.is_wanted = fleet, True
        self._counter.schedule(_COUNT_EVERY if fleet.is_joined else 0)

    def count_fleets(self) -> None:
        for name, fleet in list(self._fleets.items()):
            if fleet.is_wanted and (store := self._store()):
                # Workers start together, so the first count is made twice.
                fleet.is_wanted, fleet.is_joined = not fleet.is_joined, True
                with self.lock:  # It may import a module, which a fork must not cut short.
                    background.at_exit(self.leave)
                with suppress(StoreError):
                    store.update_blob(f"fleet:{name}", partial(self._enrol, fleet))
                if fleet.is_wanted:
                    self._counter.schedule(_COUNT_EVERY)

    def _enrol(self, fleet: Fleet, data: bytes | None, micros: int) -> Blob | None:
        """The roll has each process, and the second until which it counts. One that has left is taken off."""
        now = micros // SECOND
        roll = {process: until for process, until in json.loads(data or "{}").items() if until > now}
        until = roll.pop(self._id, 0)
        if fleet.is_joined:
            # If the store has lost the roll, the others need a moment to put themselves back.
            fleet.size = max(len(roll) + 1, 1 if data else fleet.size)
            if until > now + _COUNTED_FOR // 2:
                return None
            roll[self._id] = now + _COUNTED_FOR
        return Blob(json.dumps(roll).encode(), _COUNTED_FOR)

    def leave(self) -> None:
        self.carry_back()
        if unsent := sum(map(len, list(self.memory.backlogs.values()))) + len(self.deferred):
            log().warning("exiting with %d charges, refunds or releases that %r has not had", unsent, self._store())
        for name, fleet in list(self._fleets.items()):
            if fleet.is_joined and (store := self._store()):
                fleet.is_wanted = fleet.is_joined = False
                with suppress(StoreError):
                    store.update_blob(f"fleet:{name}", partial(self._enrol, fleet))

    def carry_soon(self) -> None:
        """Call it without the lock, after anything may have been added to the memory's backlogs."""
        if self.memory.backlogs or self._awaited or self.deferred:
            background.at_exit(self.leave)
            self.carrier.schedule(_RETRY_EVERY)
        if any((dropped := self.memory.dropped).values()) and self._warn_of_loss.is_armed:
            self.memory.dropped = dict.fromkeys(dropped, 0)
            lost = " and ".join(f"{count:,} {what}" for what, count in dropped.items() if count)
            self._warn_of_loss("dropped %s, since %d changes already wait for %r", lost, MOST_UNSENT, self._store())

    def note_doubt(self, call: Call) -> None:
        self._warn_of_doubt(
            "the reply to a change of %+d under the limit %r was lost; it may have been made, so it is not sent again",
            call.cost,
            call.limit.name,
        )

    def await_reply(self, command: Command, outage: Outage, own_results: Results = ()) -> None:
        """If a HIT or a RENEW turns out to have run, what it took and nobody uses is given back."""
        if late_results := isinstance(outage, ReplyLost) and outage.late_results.get(command):
            self._awaited.append(_Awaited(command, late_results, own_results, monotonic() + _AWAITED_FOR))

    def _read_late_replies(self) -> None:
        for _ in range(len(self._awaited)):
            with suppress(StoreError, IndexError):  # It will never come, or an exiting thread has taken the last.
                command, late_results, own_results, until = awaited = self._awaited.popleft()
                if (results := late_results()) is None and monotonic() < until:
                    self._awaited.append(awaited)
                for call, receipt, own in zip_longest(command.calls, results, own_results) if results else ():
                    with self.lock:
                        unused = call.cost if call.limit.leased or not own else 0
                        if not unused and isinstance(own, LocalReceipt):  # It may have been settled since.
                            own.debt.receipt = receipt
                            unused = call.cost - own.debt.used(own.debt.limit, own.debt.sent_at or 0)
                        if unused and receipt.generation:
                            refund = Call(call.limit, call.key, -unused, receipt)
                            self.memory.keep(refund, command.clock, now_on(command.clock))

    def defer(self, name: Hashable, step: Callable[[], object]) -> None:
        """Has a step that blocks repeated for as long as it raises `Outage`."""
        if len(self.deferred) < MOST_UNSENT:
            self.deferred.setdefault(name, step)
        else:
            self.memory.dropped["refunds and releases"] += 1
        self.carry_soon()

    def in_store(self, charge: Call, clock: ManualClock | None) -> Call:
        """As the store has it, which may be at no cost. It raises `Outage` while it is still on its way."""
        with self.lock:
            owns = [own for each in list(self._awaited) for own in each.own_results]
            awaited = {own.debt for own in owns if isinstance(own, LocalReceipt)}
            is_due = charge.cell in self.memory.backlogs or getattr(charge.receipt, "debt", None) in awaited
            if is_due and not store_receipt(charge.receipt):
                raise Outage("a charge has yet to be carried back")
            refund = self.memory.for_store(charge.replace(cost=-charge.cost), now_on(clock))
        return refund.replace(cost=-refund.cost) if refund else Call(charge.limit, charge.key)

    def carry_back(self) -> None:
        self._read_late_replies()
        failures = 0
        for _ in range(len(backlogs := self.memory.backlogs)):
            with self.lock:
                if not backlogs or failures == _MOST_FAILURES:
                    break
                backlogs.move_to_end(cell := next(iter(backlogs)))
                backlog = backlogs[cell]
            try:
                run_sync(self.send(BLOCKING, backlog, MOST_UNSENT))
            except Outage:
                failures += 1
        with self._taking_steps:
            self._take_deferred_steps()
        if self._store():
            self.carry_soon()

    def _take_deferred_steps(self) -> None:
        failures = 0
        for name, step in self.deferred.copy().items():
            try:
                step()
            except Outage:
                self.deferred[name] = self.deferred.pop(name)  # To the back.
                if (failures := failures + 1) == _MOST_FAILURES:
                    return
                continue
            except StoreError as mistake:
                self._warn_of_loss("dropped a change to a ticket: %s", mistake)
            del self.deferred[name]

    async def still_owes(self, runtime: Runtime, backlog: Backlog) -> bool:
        """It waits for another sender. A call that was decided here instead would leave a new debt behind each one."""
        for _ in range(_MOST_TURNS):
            with self.lock:
                if not backlog.has_admissions():
                    return False
                sent = backlog.sent
            if not (sent and (store := self._store())):
                break
            await runtime.wait_for(sent, getattr(store, "timeout", 0))
            if not sent.done():
                break
            await self.send(runtime, backlog, 1)
        with self.lock:
            return backlog.has_admissions()

    async def send(self, runtime: Runtime, backlog: Backlog, most: int) -> None:
        """Raises `Outage`, and then keeps all that the store has surely not had."""
        memory = self.memory
        for _ in range(most):
            with self.lock:
                if not (store := self._store()) or not (command := memory.take(backlog, now_on(backlog.clock))):
                    return
                backlog.sent = sent = Future[None]()
            receipt, again, (call,) = None, False, command.calls
            try:
                (receipt,) = await store.execute(runtime, command)
            except Outage as outage:
                if not (again := is_repeatable(call, command.clock, outage)):
                    self.note_doubt(call)
                    if call.limit.leased:
                        self.await_reply(command, outage)
                raise
            except StoreError as mistake:
                self._warn_of_loss("dropped a change of %+d under %r: %s", call.cost, call.limit.name, mistake)
            finally:
                with self.lock:
                    memory.sent(backlog, receipt, again)
                sent.set_result(None)
