"""`RuleSet`: a rule book at work. It turns a request into its charges."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

from .._core.decision import Decision
from .._core.keys import canonical
from .._core.limits import MAX_LIMITS, Limit
from .._core.messages import HIT
from .._limiter.admission import Charge, Terms
from .._limiter.backend import Backend, backend_of
from .._limiter.bans import BanTimes
from .._limiter.blocks.listing import BlockList
from .._limiter.blocks.records import Record
from .._limiter.limiter import Limiter, share_among_workers
from .._limiter.newness import NewLimiters
from .._shedding.shedder import HeldPlace, LoadShedder
from .._stores import Capabilities
from .addresses import Clients, Recent
from .keys import ADDRESS, Reader, StoredKey
from .matching import Index
from .paths import EVERY_PATH, PathTree, segments
from .request import BaseRequest, RouteId
from .rules import NamedLimits, Override, Rule, RuleBook, visit_of

WHOLE_POLICY = "*"  # In place of a rule's name, for a ban that is under none.


class Limiters(Protocol):
    """Where the rules that have `limits` are counted."""

    capabilities: Capabilities
    shedder: LoadShedder | None

    @property
    def on_refusal(self) -> Callable[[Charge], None]: ...
    def limiter(self, limits: NamedLimits, shadow: bool) -> Limiter: ...
    def now(self) -> int: ...
    def ban_limiter(self, name: str) -> Limiter:
        """One with a limit of that name, under which a refusal for a ban alone is reported."""


class RuleSource:
    """Rules that may change while an adapter runs. `Policy` is one."""

    def rules_with(self, options: Mapping[str, Any]) -> Callable[[], RuleSet]:
        """A function that gives the rules in force, as seen by an adapter whose options replace the source's."""
        raise NotImplementedError


class Claim(NamedTuple):
    """All that the rules make of a request, whatever the time. There is a key and a cost for each rule."""

    rules: tuple[Rule, ...] = ()
    plan: str = ""
    keys: tuple[StoredKey, ...] = ()
    costs: tuple[int, ...] = ()


class _Group(NamedTuple):
    """Rules that are charged in one visit."""

    limiter: Limiter
    terms: Terms
    places: Mapping[str, int]  # For each limit, that of its rule in the claim.


@dataclass(frozen=True, slots=True)
class Shortcut:
    """The one charge of some requests, where it needs nothing but a decision: no waiting, refund or lease."""

    limiter: Limiter
    terms: Terms
    read_key: Reader
    cost: Any
    limit_names: Sequence[str]  # If there are any, the general path gives the key and the cost by these.
    clients: Clients
    is_by_address: bool  # Whether that is all of the key.

    def arguments(self, key: Any) -> tuple[Any, Any]:
        """The key and the cost, as the general path gives them."""
        names = self.limit_names
        return (dict.fromkeys(names, key), dict.fromkeys(names, self.cost)) if names else (key, self.cost)

    def take(self, key: Any, group: object = None) -> Passed | None:
        """With None nothing has been charged. A refusal is left for the general path to decide again, and report."""
        backend = backend_of(self.limiter)
        if path := backend.fast_path:
            decision = path.decide(HIT, key, self.cost)
        elif path := backend.direct_path:
            start = perf_counter()
            if decision := path.decide(HIT, key, self.cost):
                backend.report(decision, *self.arguments(key), perf_counter() - start)
        return (decision, self, backend, key, group) if path and decision else None


# The last two are the key and the group. A NamedTuple would add about a tenth to the middleware's time.
Passed: TypeAlias = tuple[Decision, Shortcut, Backend, Any, object]
DECISION: Final = 0
BACKEND: Final = 2


class RuleSet:
    """A book whose one rule has a limiter of its own needs no `limiters`."""

    def __init__(self, book: RuleBook, limiters: Limiters | None = None, by_handler: bool = False) -> None:
        self.book = book
        self.clients, self.style, self.preflight = book.clients, book.style, book.preflight
        self.functions: list[Reader] = []  # The user's. Their answers must be in the request before `charges`.
        self.chooser: Reader | None = None
        self.has_routes = bool(limiters)  # Whether requests with other methods or paths may meet other rules.
        self.whole_policy = limiters.ban_limiter(WHOLE_POLICY) if limiters else None  # Its backend has the blocks.
        self._own = own = book.rules[0] if book.rules and book.rules[0].limiter else None
        if own:
            self._terms = _terms_of([own], lambda limit: own)._replace(by_handler=by_handler)
            self.chooser = own.limiter if callable(own.limiter) else None
            self.functions = list(filter(None, [self.chooser, *own.key.functions, own.cost.function]))
            self._new_limiters = NewLimiters()
        else:
            self._limiters: Limiters = limiters  # type: ignore[assignment]
            self._index = Index(rule.match for rule in book.rules)
            self._plans = {plan for rule in book.rules for plan in rule.limits if plan}
            self._unlimited = {rule for rule in book.rules if not all(book.all_limits(rule))}
            self._groups = functools.lru_cache(4096)(self._group)
        self.shedder = limiters.shedder if limiters else None
        if (shed := book.shed) and isinstance(shed.shedder, LoadShedder):
            self.shedder = shed.shedder
            self.functions = [*shed.key.functions, *filter(callable, (shed.priority, shed.weight))]
        self._has_priorities = any(rule.priority is not None for rule in book.rules)
        self._goes_by_route = bool(limiters) and book.goes_by_route()
        self._shortcuts: Recent[RouteId, Shortcut | None] = Recent(4096)
        self.own_shortcut: Shortcut | None = None
        if own and isinstance(own.limiter, Limiter) and not self.functions:
            self.own_shortcut = self._shortcut([own], [own.cost.fixed], _Group(own.limiter, self._terms, {}))

    def share_among_workers(self) -> None:
        if limiter := self.whole_policy or (self._own and not self.chooser and self._own.limiter):
            share_among_workers(limiter)  # type: ignore[arg-type]

    def charges(self, request: BaseRequest) -> list[Charge]:
        if not (rule := self._own):
            return self._charges_for(request.claim or self.claim_of(request)) if self.has_routes else []
        backend = self._chosen(request, rule) if self.chooser else backend_of(rule.limiter)
        return [Charge(backend, rule.key.read(request), rule.cost.read(request), self._terms)]

    def place_for(self, request: BaseRequest) -> HeldPlace | None:
        """Before the load shedder. None if the request is exempt."""
        book, shed = self.book, self.book.shed
        if not (shed and self.shedder) or ((book.exempt or book.exempt_paths) and self._exempts(request)):
            return None
        priority = request.answers[id(shed.priority)] if callable(shed.priority) else shed.priority
        if self._has_priorities:
            given = [book.rules[number].priority for number in self._index.matching(request)]
            priority = min((each for each in given if each is not None), default=priority)
        weight = request.answers[id(shed.weight)] if callable(shed.weight) else shed.weight
        return self.shedder.hold(shed.key.read(request), priority=priority, weight=weight)

    def _chosen(self, request: BaseRequest, rule: Rule) -> Backend:
        if not isinstance(limiter := request.answers[id(self.chooser)], Limiter):
            raise TypeError(f"the function must return a Limiter or None, not {type(limiter).__name__}")
        if rule.keep_if:
            rule.check_names(backend_of(limiter).limits)
        share_among_workers(limiter)
        self._new_limiters.note(backend_of(limiter))
        return backend_of(limiter)

    def shortcut_for(self, route: RouteId, request: BaseRequest | None) -> Shortcut | None:
        """Under a policy: one that holds for every request to that route, unless the client is banned.

        With no request, it gives one only if it needs none to tell.
        """
        try:
            shortcut = self._shortcuts[route]
        except KeyError:
            if not (request and self._goes_by_route):
                return None
            shortcut = self._shortcuts.keep(route, self._new_shortcut(request), len(str(route)))
        if not shortcut or (backend := backend_of(shortcut.limiter)).is_remote:  # There the bans must be polled.
            return None
        copy = backend.blocks.copy
        if copy.keys and (copy.has_ranges or self._unlimited) and (not request or self.ban_on(request, backend.blocks)):
            return None
        return shortcut

    def _new_shortcut(self, request: BaseRequest) -> Shortcut | None:
        rules = tuple(self.book.rules[number] for number in self._index.matching(request))
        groups = self._groups(rules, "", ())
        if len(groups) != 1 or self._unlimited.intersection(rules) or self._exempts(request):
            return None
        return self._shortcut(rules, [rule.cost.read(request) for rule in rules], groups[0])

    def _shortcut(self, rules: Sequence[Rule], costs: Sequence[Any], group: _Group) -> Shortcut | None:
        backend, (first, *others), (limiter, terms, places) = backend_of(group.limiter), rules, group
        if terms.final_cost or terms.shadow or backend.has_leases or backend.has_leaky_bucket:
            return None
        if self.style != "x-ratelimit" or any(rule.cost.header for rule in rules):
            return None
        is_one_key = all(rule.key.parts == first.key.parts and not rule.key.has("param") for rule in others)
        if is_one_key and costs.count(costs[0]) == len(costs):
            is_by_address = first.key.parts == (ADDRESS,)
            return Shortcut(limiter, terms, first.key.read, costs[0], tuple(places), self.clients, is_by_address)

        def read_keys(request: BaseRequest) -> dict[str, Any]:
            keys = [rule.key.read(request) for rule in rules]
            return {name: keys[place] for name, place in places.items()}

        named_costs = {name: costs[place] for name, place in places.items()}
        return Shortcut(limiter, terms, read_keys, named_costs, (), self.clients, False)

    def claim_of(self, request: BaseRequest) -> Claim:
        book = self.book
        numbers = self._index.matching(request)
        if not numbers or ((book.exempt or book.exempt_paths) and self._exempts(request)):
            return Claim()
        plan = ""
        if self._plans and book.plans:
            plan = book.plans.of(request)
            plan = plan if plan in self._plans or book.plans.names else book.plans.default
        rules, keys, costs = [], [], []
        for number in numbers:
            rules.append(rule := book.rules[number])
            keys.append(rule.key.read(request))
            costs.append(rule.cost.read(request))
        return Claim(tuple(rules), plan, tuple(keys), tuple(costs))

    def _charges_for(self, claim: Claim) -> list[Charge]:
        rules, plan, keys, costs = claim
        overrides = tuple(filter(None, map(self.override_for, rules, keys))) if self.book.overrides else ()
        charges = []
        for limiter, terms, places in self._groups(rules, plan, overrides):
            key, cost = {}, {}
            for name, place in places.items():
                key[name], cost[name] = keys[place], costs[place]
            charges.append(Charge(backend_of(limiter), key, cost, terms))
        return charges

    def ban_on(self, request: BaseRequest, blocks: BlockList) -> tuple[Charge, Decision] | None:
        """A refusal for a block that no limit would meet: on a range, or under a rule that gives the key no limit."""
        ip = request.client().ip if blocks.copy.has_ranges else None
        on_ranges = blocks.copy.for_address(ip) if ip else []
        if not (on_ranges or self._unlimited) or (on_ranges and self._exempts(request)):
            return None
        found: list[tuple[Record, StoredKey]] = [(record, request.address) for record in on_ranges if not record.target]
        if self._unlimited or len(found) < len(on_ranges):
            request.claim = claim = request.claim or self.claim_of(request)
            for rule, key in zip(claim.rules, claim.keys, strict=True):
                if rule.shadow:
                    continue
                found += [(record, request.address) for record in on_ranges if record.target == rule.name]
                if rule in self._unlimited and not self._limits_for(rule, key, claim.plan):
                    own = blocks.copy.records(canonical(key))
                    found += [(record, key) for record in own if record.target in ("", rule.name)]
        record, key = max(found, key=lambda each: each[0].until, default=(None, ""))
        if not record or record.until <= blocks.now():
            return None
        backend = backend_of(self._limiters.ban_limiter(name := record.target or WHOLE_POLICY))
        charge = Charge(backend, {name: key}, {name: 1}, Terms(on_refusal=self._limiters.on_refusal))
        return charge, backend.refusal_by(record, *charge.calls())

    def _limits_for(self, rule: Rule, key: StoredKey, plan: str) -> NamedLimits:
        return override.limits if (override := self.override_for(rule, key)) else rule.limits_of(plan)

    def override_for(self, rule: Rule, key: StoredKey) -> Override | None:
        """The one in force now."""
        if rule not in self.book.overrides or not (overrides := self.book.overrides[rule].get(key)):
            return None
        now = self._limiters.now()
        return next((each for each in overrides if now < each.ends), None)

    def _group(self, rules: Sequence[Rule], plan: str, overrides: Sequence[Override]) -> list[_Group]:
        """The enforced rules go together, as far as one visit can hold them. Each shadow rule then goes alone."""
        limits = {rule: rule.limits_of(plan) for rule in rules} | {each.rule: each.limits for each in overrides}
        visits: dict[object, list[dict[str, Rule]]] = {}
        for rule in sorted(filter(limits.get, rules), key=lambda rule: rule.shadow):
            batches = visits.setdefault(visit_of(rule, self._limiters.capabilities), [{}])
            if len(batches[-1]) + len(limits[rule]) > MAX_LIMITS:
                batches.append({})
            batches[-1].update(dict.fromkeys(limits[rule], rule))
        groups = []
        for rule_of in (batch for batches in visits.values() for batch in batches):
            members = set(rule_of.values())
            shadow = any(rule.shadow for rule in members)
            limiter = self._limiters.limiter({name: limits[rule][name] for name, rule in rule_of.items()}, shadow)
            terms = _terms_of(members, functools.partial(_rule_of, rule_of))
            terms = terms._replace(shadow=shadow, on_refusal=self._limiters.on_refusal)
            groups.append(_Group(limiter, terms, {name: rules.index(rule) for name, rule in rule_of.items()}))
        return groups

    def _exempts(self, request: BaseRequest) -> bool:
        exempt, paths = self.book.exempt, self.book.exempt_paths
        if exempt and request.client().ip in exempt:
            return True
        if not paths or not all(_is_among(paths, request, *each) for each in request.path_readings()):
            return False
        return not request.has_dot_segment()

    def uses(self, kind: str) -> bool:
        """Whether a key asks the adapter for that kind of value. A rule with paths finds its own "param"."""
        if self.book.shed and self.book.shed.key.has(kind):
            return True
        return any(rule.key.has(kind) and not (kind == "param" and rule.match.paths) for rule in self.book.rules)

    def may_limit(self, method: str, template: str) -> bool:
        """Whether any request to that route could be refused."""
        route, book = segments(template), self.book
        if self._own or (book.exempt_paths and book.exempt_paths.find(route)):
            return bool(self._own)
        return any(
            not rule.shadow and any(book.all_limits(rule)) and (not rule.match.methods or method in rule.match.methods)
            for rule in self._by_path.find(route)
        )

    @functools.cached_property
    def _by_path(self) -> PathTree[Rule]:
        return PathTree((each, rule) for rule in self.book.rules for each in rule.match.paths or [EVERY_PATH])


def _is_among(paths: PathTree[int], request: BaseRequest, whole: list[str], routed: list[str]) -> bool:
    """A pattern may be written with the application's mount or without it."""
    if paths.find(routed):
        return True
    depths = [] if whole is routed else paths.find(whole)
    return bool(depths) and (not (claimed := request.claimed_segments()) or max(depths) > claimed)


def _rule_of(by_name: Mapping[str, Rule], limit: Limit) -> Rule:
    return by_name[limit.name]


def _terms_of(rules: Collection[Rule], rule_of: Callable[[Limit], Rule]) -> Terms:
    def final_cost(limit: Limit, status: int) -> int | None:
        keep_if = rule_of(limit).keep_if_under(limit.name)
        return 0 if keep_if and not keep_if(status) else None

    def ban_times(limit: Limit) -> BanTimes:
        return rule_of(limit).ban

    def counts_failures(limit: Limit) -> bool:
        return rule_of(limit).keep_if_under(limit.name) is not None

    refunds, bans = any(rule.keep_if for rule in rules), any(rule.ban for rule in rules)
    return Terms(final_cost if refunds else None, ban_times if bans else None, counts_failures)
