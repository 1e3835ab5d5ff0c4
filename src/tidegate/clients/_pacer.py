"""What the clients share: price a request, wait, send it, heed the response, and perhaps send it again."""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from traceback import walk_tb
from types import FrameType
from typing import Any, TypeAlias, TypedDict
from weakref import WeakKeyDictionary

from .._core import arguments
from .._core.algorithms import TokenBucket
from .._core.arguments import Costs, Keys
from .._core.errors import StoreError
from .._core.messages import Call, Result
from .._core.numbers import MAX_COUNT, SECOND, Duration, Timeout, check_function, duration, quote, whole
from .._limiter import blocking
from .._limiter.admission import Admission, Charge
from .._limiter.backend import backend_of
from .._limiter.limiter import Limiter
from .._limiter.newness import NewLimiters
from .._runtime.log import log
from .._runtime.runtime import Runtime
from ._gate import Flight, ServerGate, gate_for, lock
from ._hints import NO_HINTS, is_github, read_hints
from ._load import SERVED, TIMED_OUT, UNTOLD
from ._providers import OPENAI

LimiterOption: TypeAlias = Limiter | Callable[[Any], Limiter] | None

TOKEN_UNITS = ("tokens", "input_tokens", "output_tokens")
NO_ROOM = "the limiter has no room"

_NO_LIMIT = {"server": TokenBucket(f"{MAX_COUNT}/s")}  # It never binds, and holds the server's pauses.
_LONGEST_PACE = 60 * SECOND  # A limit with a longer period is a budget.
_LIBRARIES = ("httpcore", "urllib3", "requests.", "botocore")
# Their functions that wait for a connection, make one, or sign a request.
_BEFORE_SENDING = re.compile(r"wait_for_connection|_(get|new)_conn|_?connect(_to_proxy)?|start_tls|cert_verify|sign")


class ClientOptions(TypedDict, total=False):
    key: Keys | Callable[[Any], Keys] | None
    cost: Costs | Callable[[Any], Costs]
    timeout: Timeout
    resend: int
    max_pause: Duration
    priority: int | Callable[[Any], int]
    adapt: bool
    store: Any


class Sender:
    """One request of an HTTP library. A subclass has the ways to send it, and to read or discard the response."""

    never_sent: tuple[str, ...] = ()  # The names of the library's errors that say so.
    read_timeout: float | None = None

    def __init__(self, request: Any, host: str, can_replay: bool) -> None:
        self.request, self.host, self.can_replay = request, host, can_replay
        self._callers_error = sys.exception()  # A caller may retry from its `except` block.

    def was_sent(self, error: BaseException | None) -> bool:
        """A cancellation, or an error of TLS or a proxy, is alike before and after sending. Where it arose tells."""
        while error is not None and error is not self._callers_error:
            frames = [frame for frame, _ in walk_tb(error.__traceback__)]
            if type(error).__name__ in self.never_sent or any(map(_is_before_sending, frames)):
                return False
            error = error.__context__
        return True


def _is_before_sending(frame: FrameType) -> bool:
    if not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        return False
    is_for_tunnel = getattr(frame.f_locals.get("request"), "method", "") == b"CONNECT"
    return is_for_tunnel or bool(_BEFORE_SENDING.fullmatch(frame.f_code.co_name))


class Pacer:
    """One client's options, and what it has learned of its servers."""

    known_options = ClientOptions.__optional_keys__
    adapts_by_default = False
    prefetch = 0.0  # Of the limiter that it makes if it is given none.

    def __init__(self, runtime: Runtime, limiter: LimiterOption, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - self.known_options:
            raise TypeError(f"there is no option {min(unknown)!r}; give it to the transport or adapter that is wrapped")
        self.runtime, self.limiter, self.options = runtime, limiter, options
        self.adapt = options.get("adapt", self.adapts_by_default)
        if not isinstance(self.adapt, bool):
            raise TypeError(f"adapt must be True or False, not {quote(self.adapt)}")
        store = options.get("store")
        if limiter is None and self.adapt:
            limiter = Limiter(_NO_LIMIT, store=store, name="tidegate-clients", prefetch=self.prefetch)
        elif limiter is None or not (isinstance(limiter, Limiter) or callable(limiter)):
            raise TypeError(f"expected a Limiter, a function that returns one, or adapt=True, not {quote(limiter)}")
        elif store is not None:
            raise TypeError("store= is for a client with no limiter; give the store to the Limiter instead")
        self.limiter_for: Any = (lambda request: limiter) if isinstance(limiter, Limiter) else limiter
        check_function(self.limiter_for, "the function that picks a limiter")
        self.priority = options.get("priority", 0)
        if not callable(self.priority):
            whole(self.priority, "the priority", least=-MAX_COUNT)
        self.resend = whole(options.get("resend", 0), "resend", most=100)
        self.max_pause = duration(options.get("max_pause", 300), "max_pause") / SECOND
        self.new_limiters = NewLimiters(may_be_kept=True)  # A crawler may keep one for each new host.
        self.keys = WeakKeyDictionary[ServerGate, Hashable]()  # Each gate used, as `status` calls it.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy shares what is in the store, and learns the rest again."""
        return type(self), (self.runtime, self.limiter, self.options)

    def begin(self, sender: Sender) -> PacedRequest:
        return PacedRequest(self, sender)


def value_for(option: Any, request: object) -> Any:
    return option(request) if callable(option) else option


class PacedRequest:
    """Each attempt has a `Flight`, and an `Admission` whose leases are renewed until `close` or until this is dropped.

    It is the `Checkpoint` of its own `acquire`.
    """

    provider = OPENAI
    is_model = is_cached = False  # Whether it is a call to a model, and asks for its prompt to be cached.
    is_final = False  # Whether it was refused, and waiting will not help.
    unread_since = math.inf  # When its caller was handed the response or a piece of it, unless it has asked for more.
    collect_at = -math.inf  # From when it is worth seeing whether its unread response has been dropped.
    is_open = False  # From an attempt's admission until `close`.

    def __init__(self, pacer: Pacer, sender: Any) -> None:
        self._pacer, self._sender, self._runtime = pacer, sender, pacer.runtime
        if not isinstance(limiter := pacer.limiter_for(sender.request), Limiter):
            raise TypeError(f"the function must return a Limiter, not {type(limiter).__name__}")
        self.backend = backend_of(limiter)
        if callable(pacer.limiter):
            pacer.new_limiters.note(self.backend)
        self._priority = value_for(pacer.priority, sender.request)
        self._price()

    def __del__(self) -> None:
        if self.is_open:
            self.flight.end()

    def _price(self) -> None:
        """`_units` is the cost in the units of a server's headers, where "" is for those that name none."""
        options, sender = self._pacer.options, self._sender
        self._key = sender.host if options.get("key") is None else value_for(options["key"], sender.request)
        self._cost = cost = value_for(options.get("cost", 1), sender.request)
        if isinstance(cost, Mapping):
            named = cost.keys() & {*TOKEN_UNITS, "requests"}
            units = {unit: whole(cost[unit], f"the cost of {unit!r}") for unit in named}
            self._units = units | {"": units.get("requests", 1)}
            if self._pacer.adapt:  # It may name units that only the server has a limit for.
                own = {limit.name for limit in self.backend.limits}
                self._cost = {name: each for name, each in cost.items() if name in own or name not in units}
        else:
            self._units = {} if whole(cost, "the cost") == 1 else dict.fromkeys(("", "tokens", "input_tokens"), cost)
        self._use_gate()

    def _use_gate(self, lane: tuple[Hashable, ...] = ()) -> None:
        """That of a model's lane, or else of the host and the key."""
        name = lane or (self._sender.host, *[call.key for call in arguments.for_keys(self.backend.limits, self._key)])
        self._adapts = self._pacer.adapt and len(name) > 1
        with lock:
            self.gate = gate_for(self.backend, name)
            self._pacer.keys[self.gate] = name if lane or isinstance(self._key, Mapping) else self._key

    async def send(self) -> Any:
        """Waits, sends, heeds the response, and perhaps sends again. Call `close` once the response has ended."""
        sender = self._sender
        for resent in itertools.count():
            await self.acquire()
            try:
                status, headers, response = await sender.send()
            except BaseException as error:
                await self._runtime.clean_up(self.fail(error), error)
                raise
            try:
                is_telling = status in (403, 429) and (self.is_model or is_github(headers))
                body = (await sender.read(response)).decode(errors="replace") if is_telling else ""
                if not await self.heed(status, headers, body, resent):
                    return response
            except BaseException as error:
                await self._runtime.clean_up(self._drop(response), error)
                raise
            await self._drop(response)

    async def acquire(self) -> None:
        backend, gate = self.backend, self.gate
        self._admission, self.charge = Admission(), Charge(backend, self._key, self._cost)
        self.flight = Flight(gate, self._units, self.is_model and self._adapts, self.is_cached, self._pacer.max_pause)
        self.status, self.headers = 0, dict[str, str]()  # Until there is a response.
        began, checkpoint = gate.now(), self if self._adapts or self.is_model else None
        gate.waiting.add(self)
        try:
            if self._adapts and backend.is_shared and began >= gate.next_exchange:
                await gate.exchange(self._runtime, backend)
            timeout = self._pacer.options.get("timeout")
            await self._admission.acquire(self._runtime, self.charge, timeout, self._priority, checkpoint)
        except BaseException:
            self.turn_back()  # It may have been waiting only for the store, or a leaky bucket.
            backend.queues.wake([gate])
            raise
        finally:
            gate.waiting.discard(self)
        self._sent = gate.now()
        self.is_open = self._was_sent = True
        if self._sent > began + 1:
            log().debug("a call to %r waited %.1f s: %s", self._sender.host, self._sent - began, gate.reason or NO_ROOM)

    def set_costs(self, calls: Sequence[Call]) -> None:
        """Only a call to a model has a cost that is not known until its end."""

    def enter(self) -> int:
        return self.flight.enter(self._sender.read_timeout) if self._adapts else 0

    def turn_back(self) -> None:
        self.flight.turn_back()

    def awaits_settlement(self, call: Call) -> bool:
        return False

    async def check_wait(self, call: Call, refused: Result) -> None:
        pass

    async def heed(self, status: int, headers: dict[str, str], body: str, resent: int | None) -> bool:
        """Takes in a response, and says whether to send again. With None for `resent`, the library is going to."""
        pacer, gate = self._pacer, self.gate
        is_routine = status < 300 and self.flight.has_ample_room
        hints = NO_HINTS if is_routine else read_hints(status, headers, body, self.provider)
        self.status, self.headers = status, headers
        pause = self.flight.heed(status, hints, self._sent)
        self.is_final, again = pause is None, False
        if hints.refusal:
            await self._refund_all_but(_counts_calls)
            if pause is not None and resent is not None and resent < pacer.resend:
                again = hints.may_resend and self._sender.can_replay and pause <= pacer.max_pause
                pause = pause or (2**resent if again else 0)
        if pause:
            await self._back_off(min(pause, pacer.max_pause), again or resent is None)
        self.backend.queues.wake([gate])
        if self._adapts and self.backend.is_shared and (gate.has_news() or (pause or 0) >= 1):
            await gate.exchange(self._runtime, self.backend)
        return again

    async def _back_off(self, pause: float, resending: bool) -> None:
        if self._adapts and self.is_model:  # The key may be that of other models too.
            return self.gate.slowdown.pause(self.gate.now() + pause)
        try:
            await blocking.pause(self.backend, self._runtime, arguments.for_keys(self.backend.limits, self._key), pause)
        except StoreError:  # The response must not be lost to an outage, nor the pause of this request.
            if resending:
                await self._runtime.sleep(pause, self.backend.clock)

    def feed(self, piece: bytes) -> None:
        """Whoever passes the body of a model's response on must show it here."""

    def note_reading(self, is_reading: bool) -> None:
        """Whoever passes a body on calls this when the caller begins to wait for a piece, and when it stops."""
        self.unread_since = math.inf if is_reading else self.gate.now()

    def watch(self, pieces: Iterable[bytes], feed: Callable[[bytes], None]) -> Iterator[bytes]:
        self.note_reading(True)
        for piece in pieces:
            feed(piece)
            self.note_reading(False)
            yield piece
            self.note_reading(True)

    async def _settle(self) -> None:
        pass

    async def close(self) -> None:
        """Harmless twice."""
        was_open, self.is_open = self.is_open, False
        self.flight.end(outcome=SERVED if 0 < self.status < 300 else UNTOLD)
        try:
            if was_open:
                await self._settle()
        finally:
            self.backend.queues.wake([self.gate])
            await self._admission.release(self._runtime)

    async def close_with(self, runtime: Runtime) -> None:
        """For one whose own thread or task has left it."""
        self._runtime = runtime
        await self.close()

    async def fail(self, error: BaseException | None) -> None:
        """Ends an attempt that got no response."""
        self._was_sent = self._sender.was_sent(error)
        self.flight.end(self._was_sent, TIMED_OUT if self._was_sent and "Timeout" in type(error).__name__ else UNTOLD)
        try:
            if not self._was_sent:
                await self._refund_all_but(_sets_the_pace)
        finally:
            await self.close()

    async def _refund_all_but(self, is_kept: Callable[[Call], bool]) -> None:
        names = {call.limit.name for call in self.charge.calls() if not is_kept(call)}
        await self._admission.refund_limits(self._runtime, self.charge, names)

    async def _drop(self, response: Any) -> None:
        """Frees the connection and the leases of a response that the caller will never see."""
        try:
            await self._sender.discard(response)
        finally:
            await self.close()


def _counts_calls(call: Call) -> bool:
    """As against their size."""
    return call.limit.name == "requests" or (call.cost <= 1 and not call.limit.name.startswith(TOKEN_UNITS))


def _sets_the_pace(call: Call) -> bool:
    """Such a limit counts even a call that was never sent, or a loop of retries would hammer a dead host."""
    return _counts_calls(call) and call.limit.period <= _LONGEST_PACE
