"""Pacing by tokens and money: a call is charged the most that it may use, and settled from its response.

With no cap on its output, that is the model's longest reply. A budget seldom has so much left for long, so a call goes
if there is room for a usual reply, and the rest is an overdraft. No other call goes until that is settled or paid off.
"""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .._core.errors import StoreError
from .._core.limits import LimitSet, default_name
from .._core.messages import Call, Result
from .._core.numbers import MAX_COUNT, SECOND, check_function, whole
from .._limiter.admission import RENEWER
from .._limiter.backend import backend_of
from .._limiter.limiter import Limiter
from .._runtime.log import WarnOnce
from .._runtime.runtime import Runtime
from . import _providers as providers
from ._gate import USUAL_OUTPUT
from ._holders import HOLDERS
from ._pacer import ClientOptions, LimiterOption, PacedRequest, Pacer, Sender, value_for
from ._tokens import Estimate, Usage, UsageReader, estimate

_UNIT = re.compile(r"(requests|tokens|input_tokens|output_tokens)(?![a-z])|spend")
_AWS_SIGNER = re.compile(r"AWS4-\S+ Credential=[^/]+")
_UNREAD = 30  # Seconds, after which a response that nobody is reading is taken to have been left open.
_SET_A_CAP = (
    "calls to %r wait for the limit %r. With no cap on its output, each reserves %d tokens until it ends; "
    "set max_tokens, so that more go at once"
)


class LlmOptions(ClientOptions, total=False):
    price: Callable[[str, Usage], int] | None


class ModelPacer(Pacer):
    known_options = LlmOptions.__optional_keys__
    adapts_by_default = True
    prefetch = 0.25  # A model's pauses are not kept in the cell, so there is seldom a reason to visit it.

    def __init__(self, runtime: Runtime, limiter: LimiterOption, options: Mapping[str, Any]) -> None:
        super().__init__(runtime, limiter, options)
        check_function(options.get("price"), "price")
        self.advise = WarnOnce()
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
    _has_company = True  # Whether others may have held reservations when it last asked.
    _priced_for: float | None = None  # With no cap: the gate's `recent_output` that its reservation went by.

    def __del__(self) -> None:
        super().__del__()
        if self.is_open and self._budgets and self._process == os.getpid():  # A fork's child must not settle it too.
            RENEWER.forget(self._admission)  # `drop` keeps it alive, which must not keep its leases.
            HOLDERS.drop(self)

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
        written = self._call.choices * round(self.gate.recent_output) if self._cap is None else self._cap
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
            spend = price(self._call.model, usage) if is_billed else 0
            costs["spend"] = min(whole(spend, "what price returns", most=sys.maxsize), MAX_COUNT)
        return costs

    def _input_of(self, usage: Usage) -> int:
        return usage.input_tokens + usage.cached_tokens * self.provider.counts_cached

    def _reserve(self) -> None:
        """Sets the cost of the most that it may use, and the room that it needs."""
        if self._cap is not None or not self._budgets:
            self._cost = self._needs = self._by_limit(self._expected.output_tokens) if self._pacer.limiter else {}
            return
        self._priced_for = recent = self.gate.recent_output
        self._cost = self._by_limit(self._most_output())
        self._needs = self._by_limit(self._call.choices * max(round(recent), USUAL_OUTPUT))
        is_unseen = self._call.is_background and not self._call.is_stream
        for limit in self.backend.limits:
            counts_output = self._cost.get(limit.name) != self._needs.get(limit.name)
            if counts_output and (limit.leaky_burst or is_unseen):
                cause = "a LeakyBucket gives nothing back" if limit.leaky_burst else "it runs in the background"
                raise ValueError(
                    f"the limit {limit.name!r} cannot count a call with no cap on its output, since {cause}; "
                    'set max_tokens or the like, or give cost= with its "output_tokens"'
                )

    def _most_output(self) -> int:
        longest = max(self._call.longest_output, self.gate.longest_output)
        return self._call.choices * longest if self._cap is None else self._cap

    def _by_limit(self, written: int) -> dict[str, int]:
        sent, _, _, to_cache = self._expected
        costs = self._costs(Usage(sent, 0, written, to_cache), self.is_model) | self._own
        by_limit = {}
        for limit in self.backend.limits:
            unit = limit.name if limit.leased or limit.name in self._own else _unit(limit.name)
            if unit in costs:
                by_limit[limit.name] = min(costs[unit], MAX_COUNT)
        return by_limit

    def set_costs(self, calls: Sequence[Call]) -> None:
        """An estimate that could never fit needs all of the limit, since the real cost may."""
        if self._priced_for not in (None, self.gate.recent_output):  # Other replies have come while it waited.
            self._reserve()
        for call in calls:
            if (name := call.limit.name) in self._cost:
                call.cost = self._cost[name]
                call.overdraft = max(0, call.cost - max(1, min(self._needs[name], call.limit.capacity)))

    def enter(self) -> int:
        if not (wait := super().enter()) and self._budgets:
            HOLDERS.add(self)
            self._process, self._has_company = os.getpid(), len(HOLDERS) > 1 or self.backend.is_shared
        return wait

    def turn_back(self) -> None:
        super().turn_back()
        HOLDERS.discard(self)
        self._has_company |= bool(HOLDERS)

    def awaits_settlement(self, call: Call) -> bool:
        return call.limit.name in self._budgets and self._has_company

    async def check_wait(self, call: Call, refused: Result) -> None:
        name, pacer = call.limit.name, self._pacer
        if HOLDERS.unread_for(self, call, refused) >= _UNREAD and refused.wait > pacer.max_pause * SECOND:
            raise ValueError(
                f"what is left of the limit {name!r} is reserved for a response that nobody has read for {_UNREAD} "
                "seconds; read or close it before the next call, or set a lower max_tokens"
            )
        await HOLDERS.settle_dropped(self._runtime)
        if self._cap is None and call.overdraft and HOLDERS.stakes(self, call):
            pacer.advise(_SET_A_CAP, self._call.model, name, self._most_output())

    def feed(self, piece: bytes) -> None:
        if self.is_model and (self._budgets or not self.flight.has_ample_room):
            self._reader = self._reader or UsageReader(self.headers)
            self._reader.feed(piece, self.gate.now() - self._sent)

    async def _settle(self) -> None:
        """Unless the caller has."""
        reader, self._reader = self._reader, None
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
            HOLDERS.discard(self)

    def _usage(self, reader: UsageReader) -> Usage | None:
        """What it is to be charged. None leaves the reservation."""
        if self.status >= 300 or not self._was_sent:
            return Usage(0, 0, 0)
        usage = reader.usage(self._expected)
        if self._call.is_background and not reader.is_stated:  # The work goes on.
            return None
        if usage:
            self.flight.note_real(self._counted(self._input_of(usage), usage.output_tokens))
            if self._cap is None:
                self.gate.note_uncapped(usage.output_tokens // self._call.choices)
            if reader.is_stated or not (reader.names_a_thinker or providers.THINKING.search(self._body)):
                return usage
        elif self._cap is not None:
            return None
        # What the model did unseen is judged by the time that it had for it.
        silence = self.gate.now() - self._sent if reader.silence is None else reader.silence
        seen = usage.output_tokens if usage else 0
        most = self._most_output()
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
