"""Pacing by tokens and money: a call is charged the most that it may use, and settled from its response.

A call that sets no cap on its output reserves a ceiling. Where less is left, it takes most of that and is *short*,
since to wait for more could take all day. Only so many may be short at once, which bounds what a budget is passed by.
Under a limit that only sets the pace, the ceiling falls once the model is known, or most of the limit would go unused.
"""

import functools
import hashlib
import re
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from .._core.errors import StoreError
from .._core.limits import LimitSet, default_name
from .._core.messages import Call, Results, is_admitted
from .._core.numbers import check_function, whole
from .._limiter.backend import backend_of
from .._limiter.limiter import Limiter
from .._runtime.runtime import Runtime
from . import _providers as providers
from ._gate import USUAL_OUTPUT, lock
from ._pacer import LONGEST_PACE, ClientOptions, LimiterOption, PacedRequest, Pacer, Sender, value_for
from ._tokens import Estimate, Usage, UsageReader, estimate

_UNIT = re.compile(r"(requests|tokens|input_tokens|output_tokens)(?![a-z])|spend")
_AWS_SIGNER = re.compile(r"AWS4-\S+ Credential=[^/]+")
_MOST_SHORT = 2  # With one, a caller that holds a stream open could not make another call.
_SHARE = 7 / 8  # Of what is left, that a short call takes.

_unsettled: "WeakSet[ModelCall]" = WeakSet()  # This process's calls that hold a reservation, or are asking for one.


class LlmOptions(ClientOptions, total=False):
    price: Callable[[str, Usage], int] | None


class ModelPacer(Pacer):
    known_options = LlmOptions.__optional_keys__
    adapts_by_default = True
    prefetch = 0.25  # A model's pauses are not kept in the cell, so there is seldom a reason to visit it.

    def __init__(self, runtime: Runtime, limiter: LimiterOption, options: Mapping[str, Any]) -> None:
        super().__init__(runtime, limiter, options)
        check_function(options.get("price"), "price")
        if isinstance(limiter, Limiter) and not callable(options.get("cost")):
            self.budgets(backend_of(limiter).limits, self.own_costs(None))

    def begin(self, sender: Sender) -> PacedRequest:
        return ModelCall(self, sender)

    def own_costs(self, request: object) -> dict[str, int]:
        """By unit or by limit. A plain number is the input."""
        if "cost" not in self.options:
            return {}
        costs = value_for(self.options["cost"], request)
        if not isinstance(costs, Mapping):
            costs = {"tokens": costs, "input_tokens": costs}
        return {name: whole(cost, f"the cost of {name!r}") for name, cost in costs.items()}

    def budgets(self, limits: LimitSet, own_costs: Mapping[str, int], uncountable: str = "") -> dict[str, str]:
        """The unit of each limit on tokens or spend. `uncountable` is the path of a call whose body shows no tokens."""
        units = {}
        for limit in limits if self.limiter else ():
            name, unit = limit.name, _unit(limit.name)
            if limit.leased or unit == "requests":
                continue
            if unit:
                units[name] = unit
            if name in own_costs or unit in own_costs:
                continue
            if not unit and name != default_name(limit.algorithm):
                raise ValueError(
                    f"the limit {name!r} would be charged 1 for each call; start its name with requests, tokens, "
                    "input_tokens, output_tokens or spend, or give a cost= that names it"
                )
            if unit == "spend" and not self.options.get("price"):
                raise ValueError(f"the limit {name!r} counts money; give price=, a function of the model and the usage")
            if unit and uncountable and not own_costs.keys() & {"input_tokens", "output_tokens"}:
                raise ValueError(
                    f"the limit {name!r} cannot count a call to {uncountable!r}, whose body does not show its tokens; "
                    'give cost=, with its "input_tokens" and "output_tokens", or send it through another client'
                )
        return units


class ModelCall(PacedRequest):
    """Any request of an LLM client. One that is not to a model costs no tokens."""

    _pacer: ModelPacer
    _reader: UsageReader | None = None
    _short: Sequence[Hashable] = ()  # The cells in which it is.
    _has_company = True  # Whether others may have held reservations when it last asked.

    def _price(self) -> None:
        pacer, sender = self._pacer, self._sender
        path, headers, self._body = sender.content()
        call = estimate(self._body, path) if sender.request.method == "POST" else None
        self._call, self.is_model = call or Estimate(""), call is not None
        self.is_cached = self._call.is_cached
        self.provider = providers.provider_of(sender.host, path, headers.get("user-agent", ""))
        self._find_gate(headers)
        self._own = own = pacer.own_costs(sender.request)
        self._budgets = pacer.budgets(self.backend.limits, own, "" if self._call.is_countable else path)
        self._cap = own.get("output_tokens", self._call.most_output)
        sent = own.get("input_tokens", self._call.input_tokens)
        written = round(self.gate.recent_output) if self._cap is None else self._cap
        self._expected = Usage(sent, 0, written, sent if self.is_cached else 0)
        self._units = self._counted(sent, min(written, USUAL_OUTPUT)) | own
        self._reserve()

    def _find_gate(self, headers: Mapping[str, str]) -> None:
        """A model has one for each credential and tier, whatever the key of its budget."""
        call, host, own_key = self._call, self._sender.host, self._pacer.options.get("key")
        account = _digest("\n".join([headers.get(name, "") for name in providers.CREDENTIALS]))
        self._key = (host, account, call.model) if own_key is None else value_for(own_key, self._sender.request)
        if own_key is not None and not callable(own_key):  # The credentials share their limits.
            account = repr(own_key)
        tier = call.tier or headers.get(providers.TIER_HEADER, "")
        self._use_gate((host, account, call.model, tier) if self.is_model else ())

    def _counted(self, sent: int, written: int) -> dict[str, int]:
        """By the provider's own limits, whose `tokens` go by the cap and not by the reply."""
        tokens = self.provider.tokens(sent, self._expected.output_tokens)
        return {"tokens": tokens, "input_tokens": sent, "output_tokens": written}

    def _costs(self, usage: Usage, is_billed: bool) -> dict[str, int]:
        """By the units of the user's limits."""
        sent, written = self._input_of(usage), usage.output_tokens
        costs = {"tokens": sent + written, "input_tokens": sent, "output_tokens": written}
        if price := self._pacer.options.get("price"):
            costs["spend"] = whole(price(self._call.model, usage), "what price returns") if is_billed else 0
        return costs

    def _input_of(self, usage: Usage) -> int:
        return usage.input_tokens + usage.cached_tokens * self.provider.counts_cached

    def _reserve(self) -> None:
        """Sets the cost to ask for, and the least that will do."""
        if self._cap is not None or not self._budgets:
            self._cost = self._least = self._by_limit(self._expected.output_tokens) if self._pacer.limiter else {}
            return
        self._least = self._by_limit(self._call.choices * max(round(self.gate.recent_output), USUAL_OUTPUT))
        self._cost = self._by_limit(self._call.choices * self.gate.output_ceiling)
        longest = self._by_limit(self._call.choices * max(self.gate.output_ceiling, providers.LONGEST_OUTPUT))
        for limit in self.backend.limits:
            if limit.name in self._budgets:
                most = longest[limit.name] if limit.period > LONGEST_PACE else self._cost[limit.name]
                room = 0 if limit.leaky_burst else int(_SHARE * limit.capacity)  # The next call would wait it all out.
                self._cost[limit.name] = max(self._least[limit.name], min(most, room))

    def _by_limit(self, written: int) -> dict[str, int]:
        """An estimate that could never fit takes all of the limit, since the real cost may."""
        sent, _, _, to_cache = self._expected
        costs = self._costs(Usage(sent, 0, written, to_cache), self.is_model) | self._own
        reserved = {}
        for limit in self.backend.limits:
            unit = limit.name if limit.leased or limit.name in self._own else _unit(limit.name)
            if unit in costs:
                reserved[limit.name] = min(costs[unit], max(1, limit.capacity))
        return reserved

    def enter(self) -> int:
        if not (wait := super().enter()) and self._budgets:
            with lock:
                _unsettled.add(self)
        return wait

    async def ask(self, calls: Sequence[Call], visit: Callable[..., Awaitable[Results]]) -> Results:
        """It asks again for less, for as long as that may help."""
        if self._cap is None:
            self._reserve()  # Longer replies may have come while it waited.
            for call in calls:
                call.cost = self._cost.get(call.limit.name, call.cost)
        had_company = len(_unsettled) > 1
        results = await visit(calls)
        while not is_admitted(results) and self._lower(calls, results):
            results = await visit(calls)
        self._has_company = had_company or len(_unsettled) > 1 or self.backend.is_shared
        return results

    def awaits_settlement(self, call: Call) -> bool:
        return call.limit.name in self._budgets and self._has_company

    def _lower(self, calls: Sequence[Call], refused: Results) -> bool:
        """Whether there was a cost that it could lower."""
        short_before = self._short
        with lock:
            others = [each for each in _unsettled if each is not self and each.backend.store is self.backend.store]
            for call, result in zip(calls, refused, strict=True):
                least = self._least.get(call.limit.name, call.cost)
                already = sum(call.cell in each._short for each in others)
                if call.cost > max(least, result.remaining) and already < _MOST_SHORT:
                    call.cost = max(least, int(_SHARE * result.remaining))
                    self._short = (*self._short, call.cell)
        return self._short != short_before

    def turn_back(self) -> None:
        super().turn_back()
        self._forget()

    def _forget(self) -> None:
        with lock:
            _unsettled.discard(self)
            self._short = ()

    def feed(self, piece: bytes) -> None:
        if self.is_model and (self._budgets or not self.flight.has_ample_room):
            self._reader = self._reader or UsageReader(self.headers)
            self._reader.feed(piece, self.gate.now() - self._sent)

    async def _settle(self) -> None:
        """Unless the caller has."""
        reader, self._reader, short = self._reader, None, self._short
        if not self._budgets:
            if reader:
                self._usage(reader)  # The gate learns from it.
            return
        try:
            if self.is_model and (usage := self._usage(reader or UsageReader(self.headers))):
                costs = self._costs(usage, is_billed=any(usage))
                final = {name: costs[unit] for name, unit in self._budgets.items() if unit in costs}
                with suppress(StoreError):
                    await self.backend.release(self._runtime, self.charge.decision, final)
        finally:
            self._forget()
            self.backend.queues.wake(short)

    def _usage(self, reader: UsageReader) -> Usage | None:
        """What it is to be charged. None leaves the reservation."""
        if self.status >= 300 or not self._was_sent:
            return Usage(0, 0, 0)
        usage = reader.usage(self._expected)
        if usage:
            self.flight.note_real(self._counted(self._input_of(usage), usage.output_tokens))
            if self._cap is None:
                self.gate.note_uncapped(usage.output_tokens)
            if reader.is_stated or not (reader.names_a_thinker or providers.THINKING.search(self._body)):
                return usage
        elif self._cap is not None:
            return None
        # What the model did unseen is judged by the time that it had for it.
        silence = self.gate.now() - self._sent if reader.silence is None else reader.silence
        seen = usage.output_tokens if usage else 0
        most = self._cap or self.gate.output_ceiling
        written = min(seen + round(silence * providers.TOKENS_A_SECOND), max(seen, most))
        if usage:
            return usage._replace(output_tokens=written)
        return self._expected._replace(output_tokens=max(written, self._expected.output_tokens))


@functools.lru_cache(256)
def _unit(limit_name: str) -> str:
    return found[0] if (found := _UNIT.match(limit_name)) else ""


def _digest(credential: str) -> str:
    if signer := _AWS_SIGNER.match(credential):  # The signature differs in each request.
        credential = signer[0]
    return hashlib.sha256(credential.encode()).hexdigest()[:32]
