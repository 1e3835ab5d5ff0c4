"""A policy file, parsed into a `RuleBook` and checked whole. Reading one touches no store."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from .._core.algorithms import ALGORITHMS, Algorithm, Concurrent, LeakyBucket
from .._core.clock import wall_now
from .._core.limits import check_name, check_prefetch, name_limits, scope_of
from .._core.numbers import duration, quote, whole
from .._http.addresses import Clients
from .._http.headers import Style, check_style
from .._http.keys import KeySpec, StoredKey, digest, without_scheme
from .._http.matching import Match
from .._http.paths import PathTree, literal_depth
from .._http.rules import CostSpec, NamedLimits, Override, Plans, Rule, RuleBook, ShedRule
from .._limiter.bans import read_ban_times
from .._limiter.outages import OnError
from .._shedding.shedder import LoadShedder, check_priority
from .._stores import Capabilities, read_settings
from . import fields
from .fields import Table, at, known, of_kind, one_or_more
from .values import keys_for, why_not

_LARGEST_FILE = 10**7
_DEEP_KEY = re.compile(rb"""(?m)(?:^|[{,\[])(?:[ \t]*+(?:[\w-]++|"[^"\n]{0,999}+"|'[^'\n]{0,999}+')[ \t]*+\.){100}""")
_FIELDS = (
    "name store on_error prefetch trusted_proxies forwarded_header ipv6_prefix headers preflight exempt exempt_paths"
    " track plans rule override shed"
)
_RULE_FIELDS = "name path methods host headers addresses key limit plans cost costs count_statuses ban shadow priority"
_ALGORITHMS: dict[str, Any] = {**ALGORITHMS, "leaky-bucket": LeakyBucket, "concurrent": Concurrent}


def read(path: Path, other_store: Capabilities | None = None) -> Document:
    """Raises ValueError or OSError. With another store, the file's is not read, so its variables need not be set."""
    with at(str(path)), path.open("rb") as file:
        if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
            raise ValueError(f"a policy can have at most {_LARGEST_FILE:,} bytes")
        if _DEEP_KEY.search(data):  # tomllib's time and memory grow with the square of the parts.
            raise ValueError("it is nested too deeply")
        try:
            return Document(tomllib.loads(data.decode("utf-8-sig")), other_store, hashlib.sha256(data).hexdigest())
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


class Document:
    def __init__(self, data: dict[str, Any], other_store: Capabilities | None, sha256: str = "") -> None:
        self.version = sha256[:12]
        table = Table(data, _FIELDS.split())
        self.name = table.get("name", lambda value: check_name(value, "the name"))
        self.store: str | None = None if other_store else table.get("store", _store, None)
        self.on_error: Any = table.choice("on_error", get_args(OnError), "choice", "local")
        style = table.choice("headers", get_args(Style), "style", "x-ratelimit")
        forwarded_header = table.get("forwarded_header", fields.header, "X-Forwarded-For")
        prefix = table.get("ipv6_prefix", lambda value: whole(value, "it", least=1, most=128), 64)
        proxies = table.get("trusted_proxies", lambda value: one_or_more(value, str), None)
        with at("trusted_proxies"):
            clients = Clients(proxies, forwarded_header, prefix)
        exempt = table.get("exempt", lambda value: fields.ranges(one_or_more(value, str)), [])
        paths = table.get("exempt_paths", lambda value: list(map(fields.path, one_or_more(value, str))), [])
        exempt_paths = PathTree((each, literal_depth(each)) for each in paths)
        plans = table.get("plans", _plans, None)
        shed = table.get("shed", _shed, None)
        rules = _rules(data.get("rule"), plans) if "rule" in data or not shed else {}
        self.overrides = _overrides(data.get("override", []), rules)
        book = RuleBook(
            [*rules.values()], clients, style, table.of("preflight", bool, False), exempt, exempt_paths, plans
        )
        self.book = _with_overrides(replace(book, shed=shed), self.overrides)
        for rule in rules.values():
            if rule.priority is not None and not shed:
                raise ValueError(f"rule {rule.name!r}: priority: it has no effect without a [shed] table")
        self.prefetch = table.get("prefetch", self._read_prefetch, 0)
        self.track = table.of("track", bool, False)
        with at("store"):
            capabilities = other_store or read_settings(self.store or "memory://", {}).capabilities
            self.book.check_store(capabilities)
        if self.track and not (other_store or capabilities.shared):
            raise ValueError('track: it needs a store that `tidegate top` can read, such as store = "shm://NAME"')

    def _read_prefetch(self, value: object) -> int:
        length = duration(value, "the time")
        for rule in self.book.rules:
            for limits in self.book.all_limits(rule):
                check_prefetch(length, limits)
        return length

    def fresh_counts(self) -> Iterator[str]:
        """A sentence for each plan, and each live override, to which a key's usage does not carry over."""
        plans, now = self.book.plans, wall_now()
        others: list[tuple[Rule, str, NamedLimits]] = [
            (rule, f"the plan {plan!r}", rule.limits_of(plan))
            for rule in self.book.rules
            for plan in (plans and plans.names) or filter(None, rule.limits)
        ]
        for number, override in enumerate(self.overrides, 1):
            if override.ends > now:
                others.append((override.rule, f"override {number}", override.limits))
        for rule, what, limits in others:
            usual = rule.limits_of(plans.default if plans else "") or next(filter(None, rule.limits.values()), limits)
            scopes = {scope_of("", *each) for each in usual.items()}
            if apart := [name for name, algorithm in limits.items() if scope_of("", name, algorithm) not in scopes]:
                yield (
                    f"rule {rule.name!r}: a key that moves to or from {what} gets a fresh budget, since "
                    f"{' and '.join(apart)} differs from the rule's usual limits in its period or kind of algorithm"
                )

    def book_with(self, options: Mapping[str, Any]) -> RuleBook:
        """As an adapter sees it, whose options replace the file's."""
        book = self.book
        clients = Clients(**{name: options.get(name, value) for name, value in book.clients.options.items()})
        style, preflight = check_style(options.get("headers", book.style)), options.get("preflight", book.preflight)
        return _with_overrides(replace(book, clients=clients, style=style, preflight=preflight), self.overrides)


def _store(value: Any) -> str:
    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ValueError(f"the environment variable {match[1]} is not set")
        return os.environ[match[1]]

    url = re.sub(r"\$\{(\w+)\}", look_up, of_kind(value, str))
    read_settings(url, {})
    return url


def _plans(data: object) -> Plans:
    table = Table(data, ["header", "default", "keys"])
    header, default = table.get("header", fields.header), table.of("default", str)
    if (keys := table.of("keys", dict, None)) is None:
        return Plans(header, default, None, {})
    by_digest: dict[str, str] = {}
    for plan, listed in keys.items():
        with at("keys"), at(plan):
            for key in one_or_more(listed, str):
                if not key.strip():
                    raise ValueError("an empty key would give the plan to every request that has none; take it out")
                hashed = fields.written_digest(key) or digest(without_scheme(key, header))
                if (other := by_digest.setdefault(hashed, plan)) != plan:
                    raise ValueError(f"one of its keys is also in the plan {other!r}")
    return Plans(header, default, [default, *keys], by_digest)


def _shed(data: object) -> ShedRule:
    table = Table(data, ["key", "limit", "max_wait", "latency"])
    arguments = {name: table.get(name, lambda value: value, None) for name in ("limit", "max_wait", "latency")}
    LoadShedder(**arguments)
    parts = table.each("key", fields.key_part) or ["global"]
    if any(part.startswith("param:") for part in parts):
        raise ValueError("key: a parameter belongs to a rule's path, so it cannot name the tenant")
    return ShedRule(arguments, KeySpec(parts))


def _rules(tables: object, plans: Plans | None) -> dict[str, Rule]:
    if not tables or not isinstance(tables, list):
        raise ValueError("a policy needs at least one [[rule]], in double brackets")
    rules: dict[str, Rule] = {}
    for number, data in enumerate(tables, 1):
        name = data.get("name") if isinstance(data, dict) else None
        with at(f"rule {quote(name) if name else number}"):
            rule = _rule(Table(data, _RULE_FIELDS.split()), plans)
            if rules.setdefault(rule.name, rule) is not rule:
                raise ValueError("name: an earlier rule has it too")
    return rules


def _rule(table: Table, plans: Plans | None) -> Rule:
    name = table.get("name", fields.rule_name)
    match = Match(
        frozenset(table.each("path", fields.path)),
        frozenset(table.each("host", fields.host)),
        table.get("headers", fields.headers, {}),
        frozenset().union(*table.each("addresses", lambda text: fields.ranges([text]).networks)),
        frozenset().union(*table.each("methods", fields.methods)),
    )
    priority = table.get("priority", check_priority, None)
    limits = {"": table.get("limit", lambda value: _limits(name, value), ... if priority is None else "unlimited")}
    limits |= table.get("plans", lambda value: _limits_by_plan(name, value, plans), {})
    usual_key = "ip" if priority is None or any(limits.values()) else "global"
    parts = table.each("key", fields.key_part) or [usual_key]
    with at("key"):
        key = KeySpec(parts, table.each("path", str))
    costs = table.get("costs", lambda value: fields.costs(value, match.methods), {})
    cost = table.get(
        "cost", lambda value: CostSpec.parse(value if type(value) is str else of_kind(value, int), costs), 1
    )
    with at("cost"):
        _check_cost(cost, limits[""])
    statuses = table.get("count_statuses", fields.statuses, None)
    return Rule(
        name,
        key,
        cost,
        match,
        limits,
        keep_if=None if statuses is None else statuses.__contains__,
        ban=table.get("ban", read_ban_times, None) or (),
        shadow=table.of("shadow", bool, False),
        priority=priority,
    )


def _limits(rule: str, value: Any) -> NamedLimits:
    """Named RULE/PERIOD, so that adding a limit or changing plans keeps the usage under the others."""
    if value == "unlimited":
        return {}
    values = value if isinstance(value, list) else [value]
    limits = [each if isinstance(each, str) else _algorithm(each) for each in values]
    try:
        return {f"{rule}/{name}": algorithm for name, algorithm in name_limits(limits).items()}
    except ValueError as error:
        raise ValueError(str(error).replace("name them in a dict", "give one a rule of its own")) from None


def _limits_by_plan(rule: str, value: Any, plans: Plans | None) -> dict[str, NamedLimits]:
    by_plan = {}
    for name, limits in of_kind(value, dict).items():
        if not plans:
            raise ValueError("the policy has no [plans] table, to say how a plan is chosen")
        with at(known(name, plans.names or [name], "plan")):
            by_plan[name] = _limits(rule, limits)
    return by_plan


def _algorithm(value: Any) -> Algorithm:
    if not isinstance(value, dict) or "algorithm" not in value:
        raise ValueError(
            'write a rate such as "10/s", or a table such as { algorithm = "token-bucket", rate = "10/s" }'
        )
    kind = _ALGORITHMS[known(of_kind(value["algorithm"], str), _ALGORITHMS, "algorithm")]
    parameters = inspect.signature(kind).parameters
    table = Table(value, ["algorithm", *parameters])
    given = [name for name, each in parameters.items() if name in value or each.default is each.empty]
    algorithm: Algorithm = kind(**{name: table.get(name, lambda each: each) for name in given})
    return algorithm


def _check_cost(cost: CostSpec, limits: NamedLimits) -> None:
    for name, algorithm in limits.items():
        if isinstance(cost.fixed, int) and 0 < algorithm.shape.capacity < cost.fixed:
            raise ValueError(f"a cost of {cost.fixed} is more than {name} can hold, so every request would be refused")


def _overrides(tables: object, rules: Mapping[str, Rule]) -> list[Override]:
    if not isinstance(tables, list):
        raise ValueError("write [[override]] in double brackets")
    overrides = []
    for number, data in enumerate(tables, 1):
        with at(f"override {number}"):
            overrides.append(_override(Table(data, ["rule", "key", "limit", "until"]), rules))
    return overrides


def _override(table: Table, rules: Mapping[str, Rule]) -> Override:
    rule = rules[table.choice("rule", rules, "rule")]
    values = table.get("key", fields.key_values, [])
    limits = table.get("limit", lambda value: _limits(rule.name, value))
    with at("limit"):
        _check_cost(rule.cost, limits)
    return Override(rule, values, limits, table.get("until", fields.instant))


def _with_overrides(book: RuleBook, overrides: Sequence[Override]) -> RuleBook:
    """A key may have any number that have ended, and one that has not."""
    index: dict[Rule, dict[StoredKey, list[Override]]] = {}
    now = wall_now()
    for number, override in enumerate(overrides, 1):
        with at(f"override {number}"), at("key"):
            for key in _overridden_keys(override, book):
                own = index.setdefault(override.rule, {}).setdefault(key, [])
                if own and min(own[-1].ends, override.ends) > now:
                    raise ValueError("an earlier override has the same rule and key; change or remove that one")
                own.append(override)
                own.sort(key=lambda each: each.ends)
    return replace(book, overrides=index)


def _overridden_keys(override: Override, book: RuleBook) -> set[StoredKey]:
    rule = override.rule
    if not (found := keys_for(rule, override.values, book.clients, is_named=True)):
        parts = " and ".join(str(part) for part in rule.key.parts if part.kind != "global")
        cure = "; to limit a range, write a rule with `addresses`" if rule.key.has("ip") else ""
        raise ValueError(f"give a value for the rule's {parts}{cure}" if parts else "a global rule has none")
    if reason := why_not(book, rule, found[0].address):
        raise ValueError(f"the rule never applies to it, because {reason}")
    return {each.key for each in found}
