"""Tickets: a reservation as text, which any process can settle, renew or release. FORMATS.md has the formats.

A ticket has each limit whole, since the limiter that reads it may have other numbers. What has been done with it is in
*marks*: one for its rates, and one for each lease. An AMEND changes a mark and its charges in one visit, so a worker
may die at any moment, and any process may repeat what it was doing.

A charge that was made in an outage has no receipt until it is carried back. Its process then writes that in a *note*
or, if a worker has already written there that it went on without one, gives the charge back.
"""

import base64
import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from .._core import algorithms
from .._core.algorithms import TokenBucket
from .._core.clock import wall_now
from .._core.errors import StoreError
from .._core.keys import Canonical, canonical, original
from .._core.limits import MAX_LIMITS, Limit, LimitSet, check_name, limiter_scope, scope_of
from .._core.messages import AMEND, CLOSED, DONE, PEEK, RENEW, SETTLE, Call, Command, Result, Results
from .._core.numbers import DAY, NEVER, SECOND, quote, whole
from .._core.rate import Rate
from .._runtime.log import log
from .._runtime.loops import Flow
from .._runtime.runtime import BLOCKING, Runtime, run_sync
from .._stores import Outage
from .._stores.base import Blob
from .._stores.shared import LONGEST_WAIT, tries
from .backend import Backend
from .outages.errands import Errands
from .reservation import Reservation, final_costs

_VERSION = "tg1"
_GOOD_FOR = 7 * DAY  # Beyond the longest period of its limits.
_MARGIN = DAY  # By which the mark of its rates outlasts it, since the machines' clocks may differ.
_LEASE_MARGIN = 60 * SECOND  # By which a mark outlasts its lease.
_RIVAL_WAIT = 0.25  # Seconds.
_MARK = TokenBucket("1/s")  # Nothing is charged to it.


class Receipt(NamedTuple):
    """Where the store has a charge, and how much of it. All are 0 for one that was made in an outage."""

    stamp: int = 0
    generation: int = 0
    cost: int = 0


class Item(NamedTuple):
    """One limit's charge."""

    name: str
    algorithm: algorithms.Algorithm
    key: Canonical
    cost: int
    earlier: int  # See `Reservation.earlier`.
    receipt: Receipt


class Ticket(NamedTuple):
    owner: str
    id: str
    until: int  # The second from which it cannot be settled.
    is_settled: bool  # Before it was detached.
    is_cost_by_name: bool
    items: list[Item]


def write(ticket: Ticket) -> str:
    data = json.dumps(ticket, separators=(",", ":"), default=_plain).encode()
    return _with_checksum(f"{_VERSION}.{base64.urlsafe_b64encode(data).decode().rstrip('=')}")


def read(text: str) -> Ticket:
    signed = text.rpartition(".")[0]
    if not text.isascii() or text != _with_checksum(signed):
        raise ValueError(f"{quote(text)} is not a whole ticket from Limiter.detach()")
    version, _, data = signed.partition(".")
    if version != _VERSION:
        raise ValueError(f"the ticket has the format {quote(version)}, and this tidegate knows only {_VERSION!r}")
    try:
        owner, id, until, is_settled, by_name, items = json.loads(base64.urlsafe_b64decode(data + "=="))
        return Ticket(owner, id + "", whole(until, "its date"), is_settled, by_name, [_item(*each) for each in items])
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"the ticket is malformed: {error}") from None


def _with_checksum(text: str) -> str:
    return f"{text}.{zlib.crc32(text.encode()):08x}"


def _plain(value: Any) -> object:
    if isinstance(value, algorithms.Algorithm):
        return [type(value).__name__, *[getattr(value, name) for name in value._fields]]
    if isinstance(value, datetime):  # zoneinfo and pytz each have their word for a zone's name.
        return [value.isoformat(), getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)]
    return str(value) if isinstance(value, Rate) else [value.hex()]


def _item(name: str, algorithm: list[Any], key: Any, cost: int, earlier: int, receipt: list[int]) -> Item:
    arguments = [_anchor(*each) if isinstance(each, list) else each for each in algorithm[1:]]
    if not issubclass(kind := getattr(algorithms, algorithm[0]), algorithms.Algorithm):
        raise TypeError("it names no algorithm")
    key = canonical(original(bytes.fromhex(*key)) if isinstance(key, list) else key)
    costs = whole(cost, "a cost"), whole(earlier, "a cost")
    receipt = [whole(each, "a receipt", most=2**63 - 1) for each in receipt]
    return Item(check_name(name, "a limit's name"), kind(*arguments), key, *costs, Receipt._make(receipt))


def _anchor(time: str, zone: str | None) -> datetime:
    fixed = datetime.fromisoformat(time)
    local = fixed.replace(tzinfo=ZoneInfo(zone) if zone else fixed.tzinfo)
    return local.replace(fold=local.utcoffset() != fixed.utcoffset())


def detach(backend: Backend, reservation: Reservation) -> str:
    """It makes no visit. It only waits for a renewal that is under way, whose receipts the ticket needs."""

    def make(charges: list[Call], is_settled: bool) -> str:
        items = []
        for each in charges:
            name, earlier = each.limit.name, reservation.earlier.get(each.limit.name, 0)
            items.append(Item(name, each.limit.algorithm, each.key, each.cost, earlier, _receipt(each)))
        until = (_now(backend) + max([each.limit.period for each in charges], default=0) + _GOOD_FOR) // SECOND
        id = os.urandom(9).hex()
        text = write(Ticket(_owner(backend), id, until, is_settled, reservation.is_cost_by_name, items))
        for number, charge in enumerate(charges):
            if charge.receipt.from_fallback:
                Detached(backend, text).note_later(number, charge)
        return text

    for _ in tries(max(backend.store.timeout, LONGEST_WAIT)):
        if text := reservation.detach(make):
            return text
    raise RuntimeError("this decision is being renewed; detach it once that has returned")


def _owner(backend: Backend) -> str:
    """One store can have many addresses, so a shared one is not named."""
    return backend.family.state_name + ("" if backend.is_shared else f" in memory {os.getpid()}-{id(backend.store):x}")


def _now(backend: Backend) -> int:
    return backend.clock.micros if backend.clock else wall_now()


def _receipt(charge: Call) -> Receipt:
    result = charge.receipt
    return Receipt() if result.from_fallback else Receipt(result.stamp, result.generation, charge.cost)


class Detached:
    """One use of a ticket. Its items go by number. The private methods block."""

    def __init__(self, backend: Backend, text: str) -> None:
        self._backend, self._errands = backend, backend.store.shared_instance(Errands)
        self._ticket = ticket = read(text)
        if ticket.owner != _owner(backend):
            raise ValueError(
                f"this ticket is from the limiter {quote(ticket.owner)}, and not {quote(_owner(backend))}; "
                "use one with the same name and store, which must be a shared one if it is in another process"
            )
        self._name = name = backend.family.state_name
        self._limits = [
            Limit(scope_of(name, each.name, each.algorithm), each.name, each.algorithm) for each in ticket.items
        ]
        self._rates = [number for number, limit in enumerate(self._limits) if not limit.leased]
        self._leases = [number for number, limit in enumerate(self._limits) if limit.leased]
        self._life = max(0, ticket.until * SECOND - _now(backend)) + _MARGIN

    def settle(self, runtime: Runtime, costs: object) -> Flow[bool]:
        limits, own, items = LimitSet(self._limits), self._backend.limits, self._ticket.items
        limits.lifted = (*[limit.name for limit in own], *own.lifted)
        cost_of = final_costs(limits, costs, self._ticket.is_cost_by_name, {item.name: item.earlier for item in items})
        return self._run(
            runtime, "settle", partial(self._settle, [cost_of.get(item.name, item.cost) for item in items])
        )

    def release(self, runtime: Runtime) -> Flow[bool]:
        return self._run(runtime, "release", self._release)

    def renew(self, runtime: Runtime) -> Flow[bool]:
        return self._run(runtime, "renew", self._renew)

    def note_later(self, number: int, charge: Call) -> None:
        """Once the store has that charge."""
        in_store = cache(lambda: self._errands.in_store(charge, self._backend.clock))

        def note() -> None:
            placed = in_store()
            if self._noted(number, _receipt(placed)) != _receipt(placed) and placed.cost:
                with suppress(Outage):  # A repeat could refund another's charge.
                    self._visit(SETTLE, [placed.replace(cost=-placed.cost)])

        self._errands.defer((self._ticket.id, number), note)

    def _run(self, runtime: Runtime, action: str, step: Callable[[], bool]) -> Flow[bool]:
        def run() -> bool:
            if action == "settle" and (self._ticket.id, action) in self._errands.deferred:
                return False
            try:
                return step()
            except Outage:
                if self._backend.family.on_error == "raise":
                    raise
                self._errands.defer((self._ticket.id, action), step)
                return action != "renew"

        return runtime.shield(self._backend.blocks.run(runtime, run))

    def _settle(self, costs: Sequence[int]) -> bool:
        if self._ticket.is_settled:
            return False
        if _now(self._backend) // SECOND >= self._ticket.until:
            log().warning("a ticket of %r has expired, so it was not settled", self._ticket.owner)
            return False
        charges = [self._charge(number, is_closing=True) for number in self._rates]
        corrections = [
            each.replace(cost=costs[number] - each.cost) for number, each in zip(self._rates, charges, strict=True)
        ]
        mark = self._mark("rates", charges[0].key if charges else "", self._life, CLOSED)
        if self._backend.family.on_error == "raise":  # Or a silent store could still make a settlement that had failed.
            self._visit(PEEK, [mark])
        if len(corrections) == MAX_LIMITS:  # The mark would be one call too many.
            last = corrections.pop()
            self._amend(self._mark("last", last.key, self._life, CLOSED), last)
        return self._amend(mark, *corrections)[0].stamp < NEVER

    def _release(self) -> bool:
        for number in self._leases:  # One at a time, since each has its own stamp.
            mark, lease = self._lease(number, CLOSED)
            self._amend(mark, lease.replace(cost=-lease.cost))
        return True

    def _renew(self) -> bool:
        receipts = [self._amend(*self._lease(number, DONE))[1] for number in self._leases]
        return all(receipt.generation for receipt in receipts)

    def _lease(self, number: int, mark_receipt: Result) -> tuple[Call, Call]:
        """Its mark, and its charge."""
        lease = self._charge(number, is_closing=mark_receipt is CLOSED)
        return self._mark(str(number), lease.key, lease.limit.period + _LEASE_MARGIN, mark_receipt), lease

    def _mark(self, part: str, key: Canonical, life: int, receipt: Result) -> Call:
        """It has the key of its charge, so that a cluster keeps the two together."""
        scope = limiter_scope(self._name) + f"~ticket:{self._ticket.id}-{part}".encode()
        return Call(Limit(scope, "", _MARK), key, receipt=receipt, duration=life)

    def _charge(self, number: int, is_closing: bool) -> Call:
        """As the store first had it."""
        item = self._ticket.items[number]
        stamp, generation, cost = item.receipt
        if cost != item.cost:
            stamp, generation, cost = self._noted(number, Receipt() if is_closing else None)
        return Call(self._limits[number], item.key, cost, Result(stamp=stamp, generation=generation))

    def _noted(self, number: int, offer: Receipt | None) -> Receipt:
        """The first offer that anyone has made. Asking keeps the note, since a lease may be renewed for ever."""
        notes = []

        def first_offer(data: bytes | None, now: int) -> Blob | None:
            notes.append(note := Receipt(*json.loads(data)) if data else offer)
            return note and Blob(json.dumps(note).encode(), (self._life + self._limits[number].period) / SECOND)

        self._backend.store.update_blob(f"ticket:{self._name}:{self._ticket.id}:{number}", first_offer, durable=True)
        return notes[-1] or Receipt()

    def _amend(self, mark: Call, *changes: Call) -> Results:
        if changes and not self._backend.store.capabilities.multi_key:
            return self._amend_in_steps(mark, *changes)
        results = self._visit(AMEND, [mark, *changes])
        if results[0].degraded:
            raise StoreError(f"{self._backend.store!r} is full, and cannot record the use of a ticket; enlarge it")
        return results

    def _amend_in_steps(self, mark: Call, change: Call) -> Results:
        """For a store that changes one key at a time. A worker that dies in between loses the change."""
        for _ in tries(_RIVAL_WAIT):  # Another worker may be between its renewal and its mark.
            (marked,) = self._amend(mark)
            call = change.replace(receipt=change.receipt.replace(stamp=marked.stamp or change.receipt.stamp))
            if marked.stamp == NEVER:
                break
            if mark.receipt is CLOSED:
                return marked, *self._visit(SETTLE, [call])
            (moved,) = run_sync(self._backend.store.execute(BLOCKING, Command(RENEW, [call], self._backend.clock)))
            if moved.generation:
                if self._amend(mark.replace(receipt=moved))[0].stamp < NEVER:
                    return marked, moved
                self._visit(SETTLE, [call.replace(cost=-call.cost, receipt=moved)])  # It was released meanwhile.
        return marked, DONE

    def _visit(self, operation: int, calls: Sequence[Call]) -> Results:
        return run_sync(self._backend.visit(BLOCKING, operation, calls))
