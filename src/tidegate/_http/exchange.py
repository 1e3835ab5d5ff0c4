"""A request's `Admission`, as HTTP sees it: the outcome is a status, and the response gets headers.

The outermost adapter makes the exchange and ends it. Adapters inside it add their charges to it.
"""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

from .._core.decision import Decision, x_ratelimit_adder
from .._core.errors import RateLimited, StoreError
from .._core.messages import PEEK
from .._limiter.admission import RENEWER, Admission, Charge
from .._limiter.backend import Backend, backend_of
from .._limiter.limiter import Limiter
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from .._shedding.shedder import HeldPlace
from .addresses import Clients
from .headers import Headers, Raised, Refusal, RequestRefused, as_text, binding, limit_headers, refuse, retry_header
from .rule_set import BACKEND, DECISION, Passed

KEY = "tidegate.exchange"  # In a scope or an environ.
SERVER_ERROR = 500


class Exchange(Admission):
    clients: Clients | None = None  # How the adapters so far have read addresses.
    style: str | None = None  # Of the headers, as the outermost adapter asks.
    custom_refusal: Callable[[Decision], tuple[str, bytes | str]] | None = None  # The innermost `refusal` option.
    has_responded = False  # Once the response has its headers, it is too late for a refusal.
    is_fresh = True  # Whether nothing has been charged yet, so that a shortcut may be taken.
    passed: Passed | None = None  # If one was. Until `unfold`, it stands for the charge, `clients` and `style`.
    places: tuple[HeldPlace, ...] = ()  # Those that load shedders have given it.
    _charges: tuple[Charge, ...] = ()
    _ended_by: tuple[Raised, ...] = ()  # A handler's `RateLimited`.

    def unfold(self) -> None:
        """Most requests that take a shortcut need only its headers, so the rest is worked out at need."""
        if self.passed:
            decision, shortcut, backend, key, group = self.passed
            charge = Charge(backend, *shortcut.arguments(key), shortcut.terms)
            charge.decision, charge.group = decision, group
            self.charges, self.is_fresh = (charge,), False
            self.clients = self.clients or shortcut.clients
            self.style = "x-ratelimit"

    @property
    def charges(self) -> tuple[Charge, ...]:
        self.unfold()
        return self._charges

    @charges.setter
    def charges(self, charges: tuple[Charge, ...]) -> None:
        self._charges, self.passed = charges, None

    async def take_place(self, runtime: Runtime, place: HeldPlace | None, held_up: float) -> bool:
        """It is kept until the response begins. If the request is shed, all that it was charged is given back."""
        if not place or any(each.guard is place.guard for each in self.places):
            return True
        is_admitted = False
        try:
            is_admitted = place.arrive(held_up) or await place.wait(runtime)
        finally:
            if not is_admitted and (charges := (*self.charges, *self.shadows)):
                self.charges = self.shadows = self.unsettled = ()
                self.leave_places()
                await self.give_back(runtime, charges)
        if is_admitted:
            self.places += (place,)
            self.unsettled = (self._leave_at_outcome, *self.unsettled)
        return is_admitted

    async def _leave_at_outcome(self, runtime: Runtime, status: int | None) -> None:
        self.leave_places()

    def leave_places(self) -> None:
        places, self.places = self.places, ()
        for place in places:
            place.__exit__()

    def for_message(self) -> Exchange:
        """One for a message on this connection, whose own would otherwise grow with each."""
        self.unfold()
        inner = Exchange()
        inner.outer, inner.clients, inner.is_fresh = self, self.clients, False
        return inner

    def forget_handlers_charges(self, backend: Backend) -> None:
        """A streamed body may charge for each chunk. Only the last counts by then, and the leases are kept apart."""
        self.charges = tuple(each for each in self.charges if not (each.terms.by_handler and each.backend is backend))

    def refusal_for(self, error: RateLimited) -> Refusal:
        """For one that a handler has let through, whether from `enforce` or from a limiter of its own."""
        if isinstance(error, RequestRefused):
            return error.refusal
        self.unfold()
        self._ended_by = (Raised(error.decision),)
        self.style = self.style or "x-ratelimit"
        return refuse(error.decision, self.custom_refusal(error.decision) if self.custom_refusal else None)

    def headers(self) -> Headers:
        self.unfold()
        return limit_headers(self.style, (*self.charges, *self._ended_by))

    def with_headers(self, own: Iterable[Any], is_text: bool = False) -> list[Any]:
        """As the response begins: its own headers, and those of ours that it has not set."""
        self.has_responded = True
        if self.passed:
            return x_ratelimit_adder(self.passed[DECISION])(own, is_text)
        ours = self.headers()
        for last in self._ended_by or self.charges[-1:]:
            if not last.decision:  # The application may have made the refusal.
                ours += retry_header(last.decision)
        headers = list(own)
        own_names = [name.lower() for name, _ in headers]  # No set, since one may be a bytearray.
        return headers + [header for header in (as_text(ours) if is_text else ours) if header[0] not in own_names]

    def decision(self, limiter: Limiter | None) -> Decision | None:
        """The limiter's latest or, with none, the one that binds."""
        if self.passed and (limiter is None or backend_of(limiter) is self.passed[BACKEND]):
            return self.passed[DECISION]
        if limiter is None:
            return binding(self.charges).decision if self.charges else None
        own = [each for each in self.charges if each.backend.family is backend_of(limiter).family]
        return own[-1].decision if own else None

    async def look_ahead(self, runtime: Runtime, charges: Sequence[Charge]) -> None:
        """With nothing left, the IETF's headers give the wait for the next call, which an admission does not tell."""
        try:
            for charge in charges:
                if charge.is_admitted and not charge.decision.remaining:
                    with suppress(StoreError):
                        charge.next_call = await charge.backend.decide(runtime, PEEK, charge.key, 1)
        except BaseException as error:
            await runtime.clean_up(self.give_back(runtime, charges), error)
            raise


def exchange_of(request: Any) -> Exchange | None:
    """From a framework's request, an ASGI scope or a WSGI environ."""
    scope = getattr(request, "scope", None)
    if isinstance(scope, dict) and KEY in scope:
        return scope[KEY]  # type: ignore[no-any-return]
    place = getattr(request, "META", None) or getattr(request, "environ", request)
    return place.get(KEY) if isinstance(place, dict) else None


def begin_exchange(place: MutableMapping[str, Any]) -> Exchange:
    """In a scope or an environ that has none. The caller is to end it."""
    exchange = place[KEY] = Exchange()
    return exchange


class _Body:
    """A streamed body, which ends the exchange when it is closed. If it is dropped instead, the leases run out."""

    def __init__(self, body: Any, exchange: Exchange) -> None:
        self._body, self._exchange = body, exchange
        weakref.finalize(self, _stop_renewing, weakref.ref(exchange))

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            run_sync(self._exchange.close(BLOCKING, None))


def _stop_renewing(reference: weakref.ref[Exchange]) -> None:
    if exchange := reference():
        RENEWER.forget(exchange)
        exchange.leave_places()


class SyncBody(_Body):
    _body: Iterable[bytes]

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._body:  # noqa: UP028 (`yield from` would close the body a second time)
            yield chunk


class AsyncBody(_Body):
    _body: AsyncIterable[bytes]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._body:
                yield chunk
        finally:
            await self._exchange.release(ASYNC)
