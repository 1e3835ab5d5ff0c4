"""`adapt`: what this process knows of one of a server's budgets, and so when a call may go. Times are seconds.

A `ServerGate` holds that knowledge, and compares it with other processes'. A `Flight` is one attempt's way through it.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

from .._core.clock import ManualClock, steady_now
from .._core.errors import StoreError
from .._core.numbers import SECOND
from .._limiter.backend import Backend
from .._runtime import fork
from .._runtime.runtime import Runtime
from .._stores.base import Blob
from ._hints import FINAL, OVERLOAD, RATE, Hints, QuotaReport, StatedWait
from ._load import OVERLOADED, SERVED, UNTOLD, Attempt, Load
from ._quota import RoundTrip, ServerQuota
from ._slowdown import Slowdown

_MEMORY = 60  # In this time, a call's weight in its process's share falls to 1/e.
_BLOB_LASTS = 3600
_EXCHANGES = 10  # A second, by all processes together. Each makes at most one, unless it has news.
_NEWS = 0.75  # A quota that has fallen to this share of what the others know is news.

_LOOK_AGAIN = 0.25  # While a reply may end the wait sooner than it seems.
_FRESH, _AMPLE = 0.1, 1000  # Seconds, and calls.
USUAL_OUTPUT = 500  # Tokens, until replies have been seen.

lock = fork.lock()  # It guards every gate.


class ServerGate:
    def __init__(self, limiter_name: str, name: Hashable, clock: ManualClock | None, pid: int) -> None:
        self._blob = f"client:{limiter_name}:{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}"
        self._clock, self._process = clock, f"{pid}-{os.urandom(4).hex()}"
        self.quotas: dict[str, ServerQuota] = {}
        self.heard = RoundTrip(-math.inf, -math.inf)  # The call whose reply told of them.
        self.slowdown, self.load = Slowdown(), Load(self.now())
        self.calls = 0
        self.peers = 0.0  # The calls of other processes, for each of ours.
        self.unanswered: set[Flight] = set()
        self.unreported: deque[Flight] = deque(maxlen=10_000)  # Those that have gone since `heard`.
        self.waiting: set[object] = set()
        self.reason = ""  # Why it last held a call back, unless the limiter has since.
        # By whether the prompt is cached, and by unit: the sums of recent calls' real costs and of their estimates.
        self.outcomes: dict[tuple[bool, str], tuple[float, float]] = {}
        self.recent_output = float(USUAL_OUTPUT)  # The longest of a model's recent replies that had no cap.
        self.longest_output = 0  # And of all of them.
        self.next_exchange, self._told_calls = -math.inf, 0
        self._told: dict[str, int] = {}  # What remained, at the last exchange.

    def now(self) -> float:
        return (self._clock.micros if self._clock else steady_now()) / SECOND

    def learn(self, reports: list[QuotaReport], trip: RoundTrip, flight: Flight | None = None) -> bool:
        """False if they tell nothing, as when the reply to a later call has come first."""
        if not reports or trip.sent < self.heard.sent:
            return False
        later = [each for each in self.unreported if each.sent >= trip.sent]
        known, self.quotas, self.heard = self.quotas, {}, trip
        for report in reports:
            quota = self.quotas[report.name] = known.get(report.name) or ServerQuota(report)
            since = [(each.sent, each.cost(report.unit)) for each in later]
            ahead = flight.cost_ahead(quota) if flight else 0
            quota.correct(report, trip, since, ahead, self.peers)
        return True

    def note_uncapped(self, written: int) -> None:
        self.recent_output = max(0.95 * self.recent_output, written)
        self.longest_output = max(self.longest_output, written)

    def has_news(self) -> bool:
        return any(each.report.remaining < _NEWS * self._told.get(name, math.inf) for name, each in self.quotas.items())

    async def exchange(self, runtime: Runtime, backend: Backend) -> None:
        """In an outage, the process goes on alone."""
        self._told = {name: quota.report.remaining for name, quota in self.quotas.items()}
        calls, self._told_calls, self.next_exchange = self.calls - self._told_calls, self.calls, self.now() + 1
        work = functools.partial(backend.store.update_blob, self._blob, functools.partial(self._merge, calls))
        with suppress(StoreError, TimeoutError):
            await runtime.shield(backend.blocks.run(runtime, work))

    def _merge(self, calls: int, data: bytes | None, micros: int) -> Blob:
        """Each side takes what is newer in the other. The blob's instants are on the store's clock."""
        known: Any = json.loads(data) if data else {"at": 0, "calls": {}, "paused_until": 0, "reports": [], "pace": 0}
        with lock:
            now, slowdown = self.now(), self.slowdown
            skew = 0 if self._clock else micros / SECOND - now
            fading = math.exp(min(0, known["at"] - skew - now) / _MEMORY)
            weights = {name: weight * fading for name, weight in known["calls"].items() if weight * fading > 0.01}
            weights[self._process] = weights.get(self._process, 1) + calls
            self.peers = min(len(weights), sum(weights.values()) / weights[self._process]) - 1
            self.next_exchange = now + max(1, len(weights) / _EXCHANGES)
            if known["reports"] and known["trip"][0] - skew > self.heard.sent + 0.1:
                reports = [QuotaReport(*each) for each in known["reports"]]
                reports = [each._replace(reset=each.reset and StatedWait(*each.reset)) for each in reports]
                self.learn(reports, RoundTrip(*[instant - skew for instant in known["trip"]]))
            elif self.quotas:
                known["reports"] = [quota.report._replace(refills=quota.refills) for quota in self.quotas.values()]
                known["trip"] = [instant + skew for instant in self.heard]
            if self.calls:
                known["pace"] = slowdown.interval and (1 + self.peers) / slowdown.interval
            elif known["pace"] and self.peers:
                slowdown.start((1 + self.peers) / known["pace"], now)
            slowdown.pause(known["paused_until"] - skew)
            known |= {"at": now + skew, "calls": weights, "paused_until": slowdown.paused_until + skew}
        return Blob(json.dumps(known).encode(), _BLOB_LASTS)


def _gates() -> Callable[..., ServerGate]:
    return functools.lru_cache(10_000)(ServerGate)


def gate_for(backend: Backend, name: Hashable) -> ServerGate:
    """The clients of one process and store have the same one. A fork's child has its own. Hold `lock`."""
    return backend.store.shared_instance(_gates)(backend.family.state_name, name, backend.clock, os.getpid())


class Flight:
    """A model works for as long as its response lasts. Cached prompts have their own error of estimate."""

    number = 0  # Among the gate's calls, once it has gone.
    ahead = 0  # The earlier calls that were unanswered when it went.
    sent = 0.0
    is_flying = False
    has_ample_room = False  # Whether the quotas were only just heard of, and so far from spent that it need not look.
    _held_since = math.inf
    _attempt: Attempt

    def __init__(
        self, gate: ServerGate, costs: Mapping[str, int], is_model: bool, is_cached: bool, max_pause: float
    ) -> None:
        self.gate, self._estimates, self._max_pause = gate, costs, max_pause
        self._is_model, self._is_cached = is_model, is_cached

    def cost(self, unit: str) -> float:
        real, estimated = self.gate.outcomes.get((self._is_cached, unit), (1, 1))
        return self._estimates.get(unit, 1) * real / estimated

    def cost_ahead(self, quota: ServerQuota) -> float:
        """Of the earlier calls that may have arrived later. A model's stay unanswered long after they have arrived."""
        return 0 if self._is_model and quota.refills else self.ahead * self.cost(quota.report.unit)

    def note_real(self, costs: Mapping[str, int]) -> None:
        for unit, cost in costs.items():
            if estimate := self._estimates[unit]:
                real, estimated = self.gate.outcomes.get((self._is_cached, unit), (0, 0))
                self.gate.outcomes[self._is_cached, unit] = 0.7 * real + cost, 0.7 * estimated + estimate

    def enter(self, read_timeout: float | None) -> int:
        """The microseconds to wait. With 0, it has gone."""
        with lock:
            gate, now = self.gate, self.gate.now()
            costs = [(quota, self.cost(quota.report.unit)) for quota in gate.quotas.values()]
            wait, reason = max(gate.slowdown.wait(now), gate.load.wait(now, bool(costs)))
            is_fresh = self._is_model and 0 < now - gate.heard.received < _FRESH
            self.has_ample_room = is_fresh and all(quota.has_room_for(_AMPLE * cost) for quota, cost in costs)
            for quota, cost in costs:
                if (needed := quota.wait(cost, now, gate.peers)) > wait:
                    wait, reason = needed, f"too little is left of {quota.report.name}"
            if wait > 1e-6:
                self._held_since = min(self._held_since, now)
                patience = self._held_since + self._max_pause - now
                is_hopeless = self._is_model and wait > self._max_pause and not gate.unanswered  # Let it be refused.
                if patience > 1e-6 and not is_hopeless:
                    gate.reason = reason
                    return math.ceil(min(wait, patience, _LOOK_AGAIN if gate.load.law.in_flight else wait) * SECOND)
            self.number = gate.calls = gate.calls + 1
            self.sent, self.ahead, self._read_timeout = now, len(gate.unanswered), read_timeout
            self._attempt, self.is_flying = gate.load.start(now), True
            gate.unanswered.add(self)
            gate.unreported.append(self)
            gate.slowdown.charge(now)
            for quota, cost in costs:
                quota.charge(cost, now)
            return 0

    def turn_back(self) -> None:
        self._held_since, self.gate.reason = math.inf, ""
        self.end(is_counted=False)

    def end(self, is_counted: bool = True, outcome: int = UNTOLD) -> None:
        """Harmless if it has ended."""
        gate = self.gate
        with lock:
            if self.is_flying:
                self.is_flying, gate.load.law.waiting = False, len(gate.waiting)
                gate.load.finish(self._attempt, gate.now(), outcome)
            if not is_counted and self in gate.unanswered:
                gate.slowdown.take_back()
                if self in gate.unreported:
                    gate.unreported.remove(self)
                    for quota in gate.quotas.values():
                        quota.charge(-self.cost(quota.report.unit), gate.now())
            gate.unanswered.discard(self)

    def heed(self, status: int, hints: Hints, sent: float) -> float | None:
        """Takes in the response. It returns the pause that this calls for, or None if no pause will help."""
        gate, trip = self.gate, RoundTrip(sent, self.gate.now())
        with lock:
            is_overtaken = self.number and self not in gate.unreported  # By the reply to a later call.
            if hints.refusal:
                self.end(is_counted=False, outcome=OVERLOADED if hints.refusal == OVERLOAD else UNTOLD)
            elif not self._is_model:
                self.end(outcome=SERVED if status < 400 else UNTOLD)
            gate.unanswered.discard(self)
            is_first = gate.slowdown.note_answer(sent) and self.number
            if is_first and status < 400 and gate.waiting and self._read_timeout and not hints.reports:
                gate.load.open(trip.received - sent, self._read_timeout)
            while (status < 400 or hints.reports) and gate.unreported and gate.unreported[0].number <= self.number:
                gate.unreported.popleft()
            is_news = not is_overtaken and gate.learn(hints.reports, trip, self)
            if status < 400 and sent > gate.heard.received + self._max_pause:  # It has stopped telling of them.
                gate.quotas = {}
            return 0 if self._is_model and not hints.refusal else self._pause(hints, trip, is_news)

    def _pause(self, hints: Hints, trip: RoundTrip, is_news: bool) -> float | None:
        gate, stated = self.gate, hints.retry_after
        costs = {quota: max(1, self.cost(quota.report.unit)) for quota in gate.quotas.values()}
        # The server may put a call's cost higher than we do.
        short = [quota for quota, cost in costs.items() if quota.report.remaining < 2 * cost - 1]
        is_too_large = short and all(quota.is_too_large(costs[quota]) for quota in short)
        if hints.refusal == FINAL or (self._is_model and (is_too_large or (stated or 0) > self._max_pause)):
            return None
        if hints.refusal == RATE and self.number and hints.may_resend:
            for quota in short:
                quota.allow_for(quota.limit)
            if not short:
                gate.slowdown.refuse(trip.sent, trip.received, stated and min(stated, self._max_pause))
        if stated is not None or self._is_model or not is_news:
            return stated or 0
        spent = [quota for quota in short if not quota.report.remaining]
        return max([quota.wait(costs[quota], trip.received, 0) for quota in spent], default=0)
