"""Rules, as data. An adapter's keywords and a policy's TOML are each parsed into a `RuleBook`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

from .._core.algorithms import Algorithm, Concurrent
from .._core.limits import LimitSet
from .._core.numbers import MAX_COUNT, SECOND, quote, whole
from .._limiter.bans import BanTimes
from .._limiter.limiter import Limiter
from .._shedding.shedder import LoadShedder
from .._stores import Capabilities
from .addresses import Clients, Ranges
from .keys import KeySpec, Reader, StoredKey, credential, digest, header_name, without_scheme
from .matching import Match
from .paths import PathTree
from .request import BaseRequest, Request

NamedLimits: TypeAlias = Mapping[str, Algorithm]
CostOption: TypeAlias = int | str | Callable[[Request], Any] | Mapping[str, int]
ChargeIf: TypeAlias = Callable[[int], bool] | Mapping[str, Callable[[int], bool]] | None


class RouteCost(NamedTuple):
    methods: frozenset[str]
    cost: int
    depth: int  # The pattern's `literal_depth`.


@dataclass(frozen=True)
class CostSpec:
    """What a request costs. Whatever a client sends, it is a cost that `Limiter` accepts."""

    fixed: int | Mapping[str, int] = 1
    header: str | None = None
    function: Reader | None = None
    by_route: PathTree[RouteCost] | None = None  # The highest that matches replaces the others.

    @classmethod
    def parse(cls, option: CostOption, by_route: PathTree[RouteCost] | None = None) -> CostSpec:
        if callable(option):
            return cls(function=option)
        if not isinstance(option, str):
            return cls(option if isinstance(option, Mapping) else whole(option, "the cost"), by_route=by_route)
        if option.isdecimal():
            return cls.parse(int(option[:20]), by_route)
        if not (header := header_name(option)):
            raise ValueError(f'a cost is a number or "header:NAME", not {quote(option)}')
        return cls(header=header, by_route=by_route)

    def read(self, request: BaseRequest) -> Any:
        if self.function:
            return _clamped(request.answers[id(self.function)])
        usual: Any = _cost_from_header(request.header(self.header)) if self.header else self.fixed
        return self._highest(request, self.by_route, usual) if self.by_route else usual

    @staticmethod
    def _highest(request: BaseRequest, by_route: PathTree[RouteCost], usual: int) -> int:
        """Under any reading of the path."""

        def matching(segments: list[str]) -> list[RouteCost]:
            return [each for each in by_route.find(segments) if not each.methods or method in each.methods]

        method, highest = request.method.upper(), 0
        for full, routed in request.path_readings():
            costs = [each.cost for each in matching(routed)]
            if full is not routed and (mounted := matching(full)):
                claimed = request.claimed_segments()
                costs += [each.cost for each in mounted if not claimed or each.depth > claimed or each.cost > usual]
            highest = max(highest, max(costs, default=usual))
        return highest


def _clamped(cost: Any) -> Any:
    if isinstance(cost, Mapping):
        return {name: _clamped(each) for name, each in cost.items()}
    return (1 if cost < 0 else min(cost, MAX_COUNT)) if type(cost) is int else cost


def _cost_from_header(text: str | None) -> int:
    """A client cannot name a cost below 1."""
    digits = (text or "").strip().lstrip("0")
    return min(int(digits[:14]), MAX_COUNT) if digits.isascii() and digits.isdigit() else 1


@dataclass(frozen=True, eq=False)
class Rule:
    """It has `limits`, which are charged together with those of the other rules that match, or a limiter of its own."""

    name: str
    key: KeySpec
    cost: CostSpec
    match: Match = Match()  # noqa: RUF009
    limits: Mapping[str, NamedLimits] = field(default_factory=dict)  # By plan. Those under "" are for any other.
    limiter: Limiter | Reader | None = None  # Or a function that picks one.
    keep_if: ChargeIf = None  # Whether a response with that status stays charged.
    ban: BanTimes = ()
    shadow: bool = False
    priority: int | None = None  # Before the load shedder.

    def keep_if_under(self, limit: str) -> Callable[[int], bool] | None:
        return self.keep_if.get(limit) if isinstance(self.keep_if, Mapping) else self.keep_if

    def check_names(self, limits: LimitSet) -> None:
        """Of the limits in a `charge_if` that is a dict."""
        names = [*(limit.name for limit in limits), *limits.lifted]
        if isinstance(self.keep_if, Mapping) and (unknown := self.keep_if.keys() - names):
            known = ", ".join(map(repr, names))
            raise ValueError(f"charge_if names {quote(unknown.pop())}, but the limits are {known}")

    def limits_of(self, plan: str) -> NamedLimits:
        return self.limits.get(plan, self.limits[""])


@dataclass(frozen=True, eq=False)
class Override:
    """Other numbers for one key of one rule, until a time."""

    rule: Rule
    values: Sequence[str]  # The key, as people write it.
    limits: NamedLimits
    until: datetime

    @property
    def ends(self) -> int:
        return round(self.until.timestamp() * SECOND)


class Plans(NamedTuple):
    """With `names`, the header holds an API key, which belongs to a plan. Without, it holds the plan's name."""

    header: str
    default: str
    names: Sequence[str] | None
    by_digest: Mapping[str, str]

    def of(self, request: BaseRequest) -> str:
        value = credential(request, self.header)
        if self.names is None:
            return value
        return self.by_digest.get(digest(without_scheme(value, self.header)), self.default)

    def of_stored(self, key: str) -> str:
        """The plan of a key as a rule stores it, which is the start of its digest."""
        return next((plan for hashed, plan in self.by_digest.items() if hashed[:32] == key), self.default)


class ShedRule(NamedTuple):
    """How requests go before a load shedder. The lowest priority of any rule that matches replaces this one."""

    shedder: LoadShedder | Mapping[str, Any]  # Or a policy's arguments for one.
    key: KeySpec
    priority: int | Reader = 0
    weight: float | Reader = 1


@dataclass(frozen=True)
class RuleBook:
    """Rules, with all that holds for each of them."""

    rules: Sequence[Rule]
    clients: Clients
    style: str | None  # Of the response's headers.
    preflight: bool = False  # Whether a CORS preflight is charged.
    exempt: Ranges | None = None
    exempt_paths: PathTree[int] | None = None  # With each pattern's `literal_depth`.
    plans: Plans | None = None
    # Each key's, with the first to end first. An address's key depends on `clients`.
    overrides: Mapping[Rule, Mapping[StoredKey, Sequence[Override]]] = field(default_factory=dict)
    shed: ShedRule | None = None

    def all_limits(self, rule: Rule) -> list[NamedLimits]:
        """Those of each plan and each override."""
        overrides = itertools.chain.from_iterable(self.overrides.get(rule, {}).values())
        return [*rule.limits.values(), *(each.limits for each in overrides)]

    def has_leases(self, rule: Rule) -> bool:
        return any(isinstance(each, Concurrent) for limits in self.all_limits(rule) for each in limits.values())

    def goes_by_route(self) -> bool:
        """Whether the method and the path alone decide what a request is charged under."""
        matches = [rule.match for rule in self.rules]
        if any(match.hosts or match.headers or match.addresses for match in matches):
            return False
        return not (self.exempt or self.plans or self.overrides or self.shed)

    def header_names(self) -> list[str]:
        """Each request header that a decision may depend on."""
        names = {self.clients.header, self.plans and self.plans.header}
        for rule in self.rules:
            names |= {*rule.match.headers, rule.cost.header}
            names |= {{"header": name, "cookie": "cookie"}.get(kind) for kind, name in rule.key.parts}
        return sorted(filter(None, names))

    def check_store(self, store: Capabilities) -> None:
        """Raises if the store cannot charge, all or nothing, the rules that one request meets."""
        if store.multi_key and store.mixed_keys:
            return
        one_key = "it can change only one key at a time, so it cannot charge {} all or nothing; use another store"
        for rule in self.rules:
            if not store.multi_key and max(map(len, self.all_limits(rule))) > 1:
                raise ValueError(one_key.format(f"the limits of the rule {rule.name!r}"))
        enforced = [rule for rule in self.rules if not rule.shadow and any(self.all_limits(rule))]
        groups: dict[object, list[Rule]] = {}
        for rule in enforced:
            groups.setdefault(visit_of(rule, store), []).append(rule)
        for some, others in itertools.combinations(groups.values(), 2):
            for one, other in itertools.product(some, others):
                if one.match.overlaps(other.match):
                    both = f"the rules {one.name!r} and {other.name!r}"
                    if not store.multi_key:
                        raise ValueError(one_key.format(both))
                    raise ValueError(f"{both} have different keys, so on a cluster or shards they need ?one_slot=true")


def visit_of(rule: Rule, store: Capabilities) -> object:
    """It is equal for rules that the store can charge in one visit."""
    if rule.shadow or not store.multi_key:
        return rule
    if store.mixed_keys:
        return None
    return rule.key.parts, rule.match.paths if rule.key.has("param") else None
