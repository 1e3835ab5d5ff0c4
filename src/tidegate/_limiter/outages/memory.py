"""`Memory`: the cells that a process knows on one store, and what it has yet to tell that store."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

from ..._core.clock import ManualClock
from ..._core.limits import Limit
from ..._core.messages import DONE, HIT, SETTLE, Call, CellName, Command, Result, Results, is_admitted
from .shares import Known, LoneCell

MOST_CELLS = 10_000  # Of each kind: new, busy and spent.
MOST_UNSENT = 100_000
_MOST_NOTES = 32  # Charges to one cell, before they are worked out.
_MOST_ENTRIES = 500_000  # In all the logs of own charges.


class Debt(LoneCell):
    """Charges that were made here, and go to the store as one. A lease is a debt of its own."""

    receipt: Result | None = None  # The store's, once it has been paid.
    sent_at: int | None = None
    has_admissions = False  # Otherwise it has only settlements or a renewal, which a busy store can miss too.

    def __init__(self, limit: Limit, drains_from: int) -> None:
        self.limit = limit  # By which it wears off.
        self.at = self._drains_from = drains_from

    def refund(self, call: Call, t: int) -> int:
        """How much of that refund the store is owed, if it was told of the charge."""
        t = t if self.sent_at is None else self.sent_at
        before = self.used(self.limit, t)
        self.change(self.limit, call.cost, t, max(call.receipt.stamp, self._drains_from))
        return before - self.used(self.limit, t)


class LocalReceipt(Result):
    """For a charge that was made here."""

    debt: Debt

    def before(self, later_cost: int) -> Result:
        part = LocalReceipt(**super().before(later_cost).fields())
        part.debt = self.debt
        return part


def store_receipt(receipt: Result) -> Result | None:
    """None for a charge that the store has not confirmed."""
    return receipt.debt.receipt if isinstance(receipt, LocalReceipt) else receipt


class Backlog(deque[Debt | Call]):
    """One cell's debts and refunds, in order. One sender at a time takes from it."""

    in_flight: Debt | Call | None = None
    sent: Future[None] | None = None  # Done once the latest that was in flight no longer is.

    def __init__(self, known: Known, clock: ManualClock | None) -> None:
        self.known, self.clock = known, clock
        self.open_debt: Debt | None = None  # The one that further charges join.

    def has_admissions(self) -> bool:
        return any(isinstance(item, Debt) and item.has_admissions for item in (self.in_flight, *self))


class Memory:
    """It is bounded, and the caller holds `lock` for all but `see`."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self.lock = lock
        self.backlogs: OrderedDict[CellName, Backlog] = OrderedDict()
        self.dropped = {"charges": 0, "refunds and releases": 0}  # For want of room. The caller reports and clears it.
        self._cells: dict[CellName, Known] = {}
        self._new: deque[Known] = deque()
        self._busy: deque[Known] = deque()
        self._spent: deque[Known] = deque()
        self._unsent = 0
        self._charges_to_trim = _MOST_ENTRIES

    def see(self, calls: Sequence[Call], answers: Results, now: int) -> None:
        """Every decision pays for this, so it takes the lock only at need. A race loses no more than one answer."""
        place = 0
        for call in calls:  # `zip` would be slower.
            if known := self._cells.get((call.limit.scope, call.key)):
                known.is_busy = True
            else:
                with self.lock:
                    known = self._know(call)
            answer = answers[place]
            place += 1
            known.limit = call.limit
            known.latest = answer, call.need, now
            if not answer.generation:
                continue
            known.latest_charge = known.latest
            known.charges.append((answer.stamp, call.cost))
            if len(known.charges) >= _MOST_NOTES:
                with self.lock:
                    known.time(now)
                    self._trim_logs()

    def _know(self, call: Call) -> Known:
        if known := self._cells.get(cell := (call.limit.scope, call.key)):
            return known
        backlog = self.backlogs.get(cell)
        known = self._cells[cell] = Known(call.limit, call.key) if backlog is None else backlog.known
        self._new.append(known)
        line = self._new
        while len(line) > MOST_CELLS:  # Its oldest goes on to a line that it has earned, or is forgotten.
            oldest = line.popleft()
            if oldest.is_busy or (oldest.is_spent and line is self._new):
                line, oldest.is_busy = self._spent if oldest.is_spent else self._busy, False
                line.append(oldest)
            else:
                del self._cells[oldest.limit.scope, oldest.key]
        return known

    def _trim_logs(self) -> None:
        self._charges_to_trim -= _MOST_NOTES
        if self._charges_to_trim > 0:
            return
        self._charges_to_trim = _MOST_ENTRIES // 4
        logs = [known for known in self._cells.values() if known.log_length() > 1]
        if (entries := sum(map(Known.log_length, logs))) > _MOST_ENTRIES:
            for known in logs:
                if known.log_length() >= entries // len(logs):
                    known.halve_log()

    def decide(self, command: Command, processes: int, now: int, may_have_run: bool = False) -> Results:
        """A HIT or a PEEK. If it may have run in the store too, only its leases are carried back."""
        cells = [self._know(call) for call in command.calls]
        results = [known.decide(call, processes, now) for known, call in zip(cells, command.calls, strict=True)]
        if command.operation != HIT or not is_admitted(results):
            return results
        for place, (known, call, result) in enumerate(zip(cells, command.calls, results, strict=True)):
            if call.cost:
                stamp, known.is_busy = known.count(call.limit, call.cost, now), True
                after = known.decide(Call(call.limit, call.key), processes, now)
                results[place] = receipt = LocalReceipt(**after.fields())
                receipt.delay, receipt.stamp, receipt.generation = result.delay, stamp, 1
                if call.limit.leased or not may_have_run:
                    receipt.debt = self._owe(call, command.clock, now, stamp)
                    receipt.debt.has_admissions = True
                else:  # It counts as sent. A late reply may yet bring its receipt.
                    receipt.debt = debt = Debt(known.counted_by(call.limit), 0)
                    debt.sent_at = known.time(now)
                    debt.change(debt.limit, call.cost, debt.sent_at, stamp)
        return results

    def renew(self, call: Call, clock: ManualClock | None, now: int, is_down: bool) -> Result:
        """A new lease takes the place of the old one, if that is still held."""
        known = self._know(call)
        if call.receipt.stamp <= known.time(now):
            return DONE
        receipt = LocalReceipt(stamp=known.count(call.limit, call.cost, now), generation=1, from_fallback=True)
        receipt.debt = self._owe(call, clock, now, receipt.stamp)
        # Where the store may not count the old lease, no call may go there ahead of the new one.
        old = call.receipt
        is_unpaid = isinstance(old, LocalReceipt) and old.debt.has_admissions and not old.debt.receipt
        receipt.debt.has_admissions = is_down or is_unpaid
        release = call.replace(cost=-call.cost)
        self.count(release, now)
        if for_store := self.for_store(release, now):
            self.keep(for_store, clock, now)
        return receipt

    def count(self, call: Call, now: int) -> None:
        """A settlement, as the process's own."""
        if call.cost > 0 or call.receipt.generation:
            self._know(call).count(call.limit, call.cost, now, call.receipt.stamp if call.cost < 0 else 0)

    def move_lease(self, call: Call, receipt: Result, now: int) -> None:
        known = self._know(call)
        known.count(call.limit, call.cost, now, receipt.stamp)
        known.count(call.limit, -call.cost, now, call.receipt.stamp)

    def set_block(self, call: Call, now: int) -> None:
        """A call with no duration lifts it."""
        known = self._know(call)
        until = known.time(now) + call.duration
        known.blocked_until = max(known.blocked_until, until) if call.duration else 0

    def reset(self, call: Call, now: int) -> None:
        if known := self._cells.get(call.cell):
            known.charges, known.expires = [], 0
            self.see([call], [DONE], now)
        if (backlog := self.backlogs.get(call.cell)) is not None:
            self._unsent -= len(backlog)
            backlog.clear()
            backlog.open_debt = None

    def for_store(self, call: Call, now: int) -> Call | None:
        """A settlement as the store must get it. None if there is no need, or it must wait for its debt to be paid."""
        if call.cost > 0 or not call.receipt.from_fallback:
            return call
        if not (debt := getattr(call.receipt, "debt", None)):
            return None
        if (backlog := self.backlogs.get(call.cell)) is not None and backlog.in_flight is debt:
            self._append(backlog, call)
            return None
        amount = debt.refund(call, self._know(call).time(now))
        if call.limit.leased and backlog and debt.sent_at is None and debt in backlog:
            self._unsent -= 1  # Most leases end before the outage does.
            backlog.remove(debt)
        return Call(call.limit, call.key, -amount, debt.receipt) if amount and debt.receipt else None

    def keep(self, call: Call, clock: ManualClock | None, now: int) -> None:
        """A settlement from `for_store` that did not reach it."""
        if call.cost > 0:
            self._owe(call, clock, now)
        else:
            self._append(self._backlog(call, clock), call)

    def _backlog(self, call: Call, clock: ManualClock | None) -> Backlog:
        if call.cell not in self.backlogs:
            self.backlogs[call.cell] = Backlog(self._know(call), clock)
        return self.backlogs[call.cell]

    def _owe(self, call: Call, clock: ManualClock | None, now: int, stamp: int = 0) -> Debt:
        backlog = self._backlog(call, clock)
        if not (debt := backlog.open_debt):
            debt = Debt(backlog.known.counted_by(call.limit), backlog.known.drains_from)
            if self._append(backlog, debt) and not call.limit.leased:
                backlog.open_debt = debt
        debt.change(debt.limit, call.cost, backlog.known.time(now), stamp)
        return debt

    def _append(self, backlog: Backlog, item: Debt | Call) -> bool:
        if self._unsent >= MOST_UNSENT:
            self.dropped["charges" if isinstance(item, Debt) else "refunds and releases"] += 1
            self._tidy(backlog)
            return False
        self._unsent += 1
        backlog.append(item)
        return True

    def _tidy(self, backlog: Backlog) -> None:
        if not backlog and backlog.in_flight is None:
            self.backlogs.pop((backlog.known.limit.scope, backlog.known.key), None)

    def take(self, backlog: Backlog, now: int) -> Command | None:
        """The next to send, after which `sent` must be called. None if there is none, or another is on its way."""
        known = backlog.known
        while backlog and backlog.in_flight is None:
            self._unsent -= 1
            if isinstance(item := backlog.popleft(), Debt):
                item.sent_at = known.time(now)
                backlog.open_debt = None
                call: Call | None = Call(known.limit, known.key, item.used(item.limit, item.sent_at))
            else:
                call = self.for_store(item, now)
            if call and call.cost:
                backlog.in_flight = item if call.cost > 0 else call
                return Command(SETTLE, [call], backlog.clock)
        self._tidy(backlog)
        return None

    def sent(self, backlog: Backlog, receipt: Result | None, again: bool = False) -> None:
        item, backlog.in_flight = backlog.in_flight, None
        if isinstance(item, Debt):
            item.receipt = receipt
            if again:
                item.sent_at, backlog.open_debt = None, None if item.limit.leased else item
        if again and item is not None:
            self._unsent += 1
            backlog.appendleft(item)
        self._tidy(backlog)
