"""Decides a request. Every adapter, the decision server and `replay` are thin drivers of `RequestLimiter.check`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypedDict

from .._core.arguments import for_decision
from .._core.decision import CHARGING, Decision, PythonDecision
from .._core.errors import StoreError
from .._core.limits import Limits
from .._core.messages import Call, Result
from .._core.numbers import check_function, quote
from .._limiter import placement, workers
from .._limiter.admission import Charge
from .._limiter.backend import backend_of
from .._limiter.bans import BanOption, read_ban_times
from .._limiter.limiter import Limiter
from .._limiter.reservation import reservation_of
from .._runtime.runtime import Runtime
from .._shedding.shedder import OVERLOADED, LoadShedder, check_priority, check_weight
from .addresses import Clients
from .exchange import Exchange
from .headers import IETF_STYLES, Refusal, RequestRefused, Style, check_style, refuse
from .keys import KeyOption, KeySpec, Reader
from .request import BaseRequest, Request
from .rule_set import RuleSet, RuleSource
from .rules import ChargeIf, CostOption, CostSpec, Rule, RuleBook, ShedRule

Chooser: TypeAlias = Callable[[Request], Limiter | Awaitable[Limiter | None] | None]
Source: TypeAlias = Limiter | LoadShedder | RuleSource | Limits | Chooser

NO_RULES: Any = object()  # A source for an adapter that limits nothing, and only serves those inside it.

_DEFAULT_CLIENTS = Clients()
_FOR_LIMITERS, _FOR_SHEDDERS = {"cost", "charge_if", "ban", "headers", "preflight"}, {"priority", "weight"}


class Options(TypedDict, total=False):
    key: KeyOption
    cost: CostOption
    charge_if: ChargeIf
    exempt: Callable[[Request], bool | Awaitable[bool]] | None
    refusal: Callable[[Request, Decision], tuple[str, bytes | str]] | None
    headers: Style
    preflight: bool
    trusted_proxies: Iterable[str]
    forwarded_header: str
    ipv6_prefix: int
    ban: BanOption
    priority: int | Callable[[Request], int | Awaitable[int]]
    weight: float | Callable[[Request], float | Awaitable[float]]


class RequestLimiter:
    is_enabled = True  # For all of them. Only an application's tests turn it off.

    def __init__(self, source: Source, options: Mapping[str, Any], by_handler: bool = False) -> None:
        options = dict(options)
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(
                f"there is no option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}"
            )
        check_function(options.get("refusal"), "refusal")
        self._exempt, self._refusal = options.pop("exempt", None), options.pop("refusal", None)
        if self._exempt is not None and not callable(self._exempt):
            raise TypeError(f"exempt must be a function, not {quote(self._exempt)}")
        self._roles = {id(value): name for name, value in options.items()}
        self._roles |= {id(self._exempt): "exempt", id(source): "the limiter's chooser"}
        if isinstance(source, RuleSource):
            self.rules = source.rules_with(options)
        else:
            read: Any = _book_for_shedder if isinstance(source, LoadShedder) else _book_from_keywords
            if misfits := options.keys() & (_FOR_LIMITERS if isinstance(source, LoadShedder) else _FOR_SHEDDERS):
                raise TypeError(f"{min(misfits)} is no option for {quote(source)}; give it to an adapter of its own")
            rules = RuleSet(read(source, **options), by_handler=by_handler)
            self.rules = lambda: rules
        self._functions = list(filter(None, [self._exempt, *self.rules().functions]))
        self.has_functions = bool(self._functions)
        self.rules().share_among_workers()
        self._has_charged = False
        self.own_shortcut = self.rules().own_shortcut
        self.is_plain = False  # Whether it has charged a request, and has no option that rules a shortcut out.
        self.is_idle = source is NO_RULES

    def check_blocking(self) -> None:
        """For an adapter whose requests are not async."""
        for function in self._functions:
            check_function(function, f"here, {self._roles.get(id(function), 'key')}")

    def uses(self, kind: str) -> bool:
        """Whether a key may be of that kind, such as "user" or "param"."""
        return self.rules().uses(kind)

    def pass_at_once(self, request: BaseRequest, exchange: Exchange, group: object = None) -> bool:
        """All of `check`, for a plain request that is admitted. If it is false, nothing has been charged."""
        if exchange.passed:
            exchange.unfold()
        rules = self.rules()
        if not (exchange.clients and rules.clients.is_default):  # Otherwise an outer adapter knows of the proxies.
            exchange.clients = rules.clients
        request.clients = exchange.clients
        request.exchange = exchange
        exchange.style = style = exchange.style or rules.style
        if not (self.is_plain and exchange.is_fresh and self.is_enabled and style == "x-ratelimit"):
            return self.is_idle
        exchange.is_fresh = False
        shortcut = self.own_shortcut or rules.shortcut_for(request.route_id(), request)
        if shortcut and request.method != "OPTIONS":
            exchange.passed = shortcut.take(shortcut.read_key(request), group)
        return exchange.passed is not None

    async def check(
        self,
        runtime: Runtime,
        request: BaseRequest,
        exchange: Exchange,
        is_exempt: bool = False,
        wait: bool = True,
        group: object = None,
    ) -> Refusal | None:
        """Charges the request and, with `wait`, holds it for any delay.

        One that `is_exempt` is not charged, but adapters further in still read addresses and write headers as this one
        does. Checks with one `group`, such as the throttles of one view, charge a request all or nothing.
        """
        exchange.is_fresh = exchange.is_fresh and not (is_exempt or request.claim)
        if self.pass_at_once(request, exchange, group):
            return None
        rules, exchange.is_fresh = self.rules(), False
        if self._refusal:
            exchange.custom_refusal = partial(self._refusal, request)
        if is_exempt or not self.is_enabled:
            return None
        if request.method == "OPTIONS" and not rules.preflight and request.is_preflight():
            return None
        if self._functions and not await self._ask_functions(runtime, rules, request):
            return None
        if not self._has_charged:  # The adapter may have been made before its server was.
            rules.share_among_workers()
        if rules.whole_policy:
            blocks = backend_of(rules.whole_policy).blocks
            copy = blocks.copy
            if (blocks.is_polled or copy.store_mark[0] != copy.seen_mark[0]) and blocks.is_stale():
                await runtime.shield(blocks.refresh(runtime))
            if copy.keys and (banned := rules.ban_on(request, blocks)):
                return self.refusal(request, exchange.refuse(*banned).decision)
        held_up = request.held_up() if rules.shedder else None  # Before any wait of our own.
        charges = rules.charges(request)
        if not self._has_charged and charges:
            _check_workers(charges[0], request)
            self._has_charged = workers.is_serving = True
            self.is_plain = not (self._functions or self._refusal)
        if group:
            for charge in charges:
                charge.group = group
        if charges and (refused := await exchange.admit(runtime, charges, wait)):
            return self.refusal(request, refused.decision)
        if held_up is not None and not await exchange.take_place(runtime, rules.place_for(request), held_up):
            return self.refusal(request, OVERLOADED)
        if exchange.style in IETF_STYLES:
            await exchange.look_ahead(runtime, charges)
        return None

    def refusal(self, request: BaseRequest, decision: Decision) -> Refusal:
        return refuse(decision, self._refusal and self._refusal(request, decision))

    async def _ask_functions(self, runtime: Runtime, rules: RuleSet, request: BaseRequest) -> bool:
        """Puts their answers in the request. False if it is exempt, or has been given no limiter."""
        request.answers = answers = {}
        for function in self._functions:
            if inspect.isawaitable(answer := function(request)):
                answer = await request.resolve(runtime, answer)
            answers[id(function)] = answer
            if (function is self._exempt and answer) or (function is rules.chooser and answer is None):
                return await self._ask_again_with_dots(runtime, rules, request)
        return True

    async def _ask_again_with_dots(self, runtime: Runtime, rules: RuleSet, request: BaseRequest) -> bool:
        """Frameworks give /files/../health to a route under /files, so it goes free only if it does as it came too."""
        if request.keeps_dots or not request.has_dot_segment():
            return False
        request.keeps_dots = True
        try:
            return await self._ask_functions(runtime, rules, request)
        finally:
            request.keeps_dots = False


class Handler(NamedTuple):
    """What `enforce` needs from a framework."""

    request: BaseRequest
    exchange: Exchange
    error_for: Callable[[Refusal], RequestRefused]  # Raising it ends the request with that refusal.
    missing_set_up: str | None = None  # Where nothing will see the response: what to set up, for error messages.
    is_message: bool = False  # On an open WebSocket, where each call is for a message of its own.
    prepare: Callable[[RequestLimiter], Awaitable[None]] | None = None  # Loads what that limiter may read.


def void_decision(limiter: Limiter) -> Decision:
    """For while the adapters are off: an admission under each limit, at no cost, for which settling changes nothing."""
    limits = backend_of(limiter).limits
    calls, results = [Call(limit, "") for limit in limits], [Result(remaining=limit.capacity) for limit in limits]
    decision = PythonDecision(limits, calls, results, CHARGING)
    reservation_of(decision).is_void = True
    return decision


def _book_from_keywords(
    source: Any,
    *,
    key: KeyOption | KeySpec = "ip",
    cost: CostOption = 1,
    charge_if: ChargeIf = None,
    ban: BanOption = None,
    headers: Style | None = None,
    preflight: bool = False,
    **addressing: Any,
) -> RuleBook:
    clients = Clients(**addressing) if addressing else _DEFAULT_CLIENTS
    style = None if headers is None else check_style(headers)
    if source is NO_RULES:
        return RuleBook([], clients, style)
    for function in charge_if.values() if isinstance(charge_if, Mapping) else [charge_if]:
        check_function(function, "charge_if")
    limiter: Limiter | Reader = source if callable(source) or isinstance(source, Limiter) else Limiter(source)
    rule = Rule(
        "",
        key if isinstance(key, KeySpec) else KeySpec(key),
        CostSpec.parse(cost),
        limiter=limiter,
        keep_if=charge_if,
        ban=() if ban is None else read_ban_times(ban),
    )
    if isinstance(limiter, Limiter) and any(isinstance(each, Mapping) for each in (key, cost, charge_if)):
        _check_dicts(rule, limiter)
    return RuleBook([rule], clients, style or "x-ratelimit", preflight)


def _book_for_shedder(
    shedder: LoadShedder, *, key: Any = "global", priority: Any = 0, weight: Any = 1, **addressing: Any
) -> RuleBook:
    shed = ShedRule(
        shedder,
        key if isinstance(key, KeySpec) else KeySpec(key),
        priority if callable(priority) else check_priority(priority),
        weight if callable(weight) else check_weight(weight),
    )
    if shed.key.by_limit is not None:
        raise TypeError("a load shedder has no limits, so its key cannot be a dict")
    return RuleBook([], Clients(**addressing) if addressing else _DEFAULT_CLIENTS, None, shed=shed)


def _check_dicts(rule: Rule, limiter: Limiter) -> None:
    """So that mistakes in them show now, and not at the first request."""
    limits, by_limit = backend_of(limiter).limits, rule.key.by_limit
    if by_limit is not None and by_limit.keys() - limits.lifted != limiter.limits.keys():
        raise ValueError(f"the key dict must name exactly the limits, which are {', '.join(map(repr, limiter.limits))}")
    for_decision(limits, "", rule.cost.fixed)
    rule.check_names(limits)


def _check_workers(charge: Charge, request: BaseRequest) -> None:
    """Test clients and ASGI's bridges to WSGI also claim several processes, but they name no server."""
    environ = request.source if isinstance(request.source, Mapping) else {}
    has_processes = environ.get("wsgi.multiprocess") and "SERVER_SOFTWARE" in environ
    if has_processes and charge.backend.family.placement.is_unplaced and not placement.sandbox:
        raise StoreError(f"this server's processes cannot share a limit that has no store; {workers.NAME_A_STORE}")
