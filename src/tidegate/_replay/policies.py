"""Replays a policy, through the code that the middleware runs and on a store of its own."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._core.algorithms import Algorithm, Concurrent
from .._core.clock import ManualClock
from .._core.decision import parts
from .._core.numbers import DAY, SECOND
from .._http.exchange import Exchange
from .._http.keys import header_name
from .._http.request import PlainRequest
from .._http.request_limiter import RequestLimiter
from .._http.rule_set import Claim
from .._policy import Policy
from .._runtime.runtime import BLOCKING, run_sync
from .measure import UNBOUNDED_MEMORY, Finding, Traffic, TrailingWindows, Verdicts, measure

_ADMITTED, _REFUSED, _KEPT, _OVERRIDDEN = 1, 2, 4, 8  # Flags. What another limit refuses has neither of the first two.
_URL_HOST = re.compile(r"[A-Za-z]{1,20}://([^/?#]*)")


class PolicyRun:
    def __init__(self, path: Path) -> None:
        self._clock = ManualClock()
        policy = Policy.load(path, store=UNBOUNDED_MEMORY, clock=self._clock, watch=False)
        self._limiter, self._rules = RequestLimiter(policy, {}), policy.current()
        self._book = book = self._rules.book
        self.name, self.clients = policy.name, book.clients
        self._matches_addresses = any(rule.match.addresses for rule in book.rules)
        self.needs_address = self._matches_addresses or any(rule.key.has("ip") for rule in book.rules)
        self.extras = ["method", "path", "query", "host", "status", *["user"] * self._rules.uses("user")]
        self.extras += [f"header:{name}" for name in book.header_names()]
        limits = [each for rule in book.rules for named in book.all_limits(rule) for each in named.values()]
        self.shortest_period = min((each.rate.micros for each in limits), default=DAY)
        self.allowed = bytearray()  # For each request, once it is replayed.
        self._claimed = PlainRequest("", "GET", "/", {})  # It stands for each request, whose claim is known by then.
        self._present: set[str] = set()  # What a request had: an extra, "address", "proxy", "override" or "rule:NAME".
        # For each limit: the time, key's number, cost, flags and delay of each request in a row, and the keys' numbers.
        self._seen: dict[tuple[str, Algorithm], tuple[array[int], dict[Any, int]]] = defaultdict(
            lambda: (array("q"), {})
        )

    def describe(self, address: str, extras: Sequence[str]) -> tuple[Claim, int | None]:
        """All that the policy makes of a request. Many requests come to the same, which saves memory."""
        given = {name: value for name, value in zip(self.extras, extras, strict=True) if value and value != "-"}
        target = given.get("path", "")
        if not target.startswith("/") and " " in target:  # nginx's $request.
            given["method"], target, *_protocol = target.split(" ")
        if url := _URL_HOST.match(target):
            given.setdefault("host", url[1])
        if "query" in given and "?" not in target:
            target += "?" + given["query"].removeprefix("?")
        headers = {header: value for name, value in given.items() if (header := header_name(name))}
        headers["host"] = given.get("host", "")
        request = PlainRequest(address, given.get("method", "GET"), target, headers, given.get("user"))
        request.clients, peer = self.clients, self.clients.parse(address)
        is_proxy = peer.is_proxy
        if peer.may_forward and not self.clients.is_declared:
            is_proxy = bool(self.clients.unapplied_header(request.header, peer))
        claim = self._rules.claim_of(request) if self._rules.preflight or not request.is_preflight() else Claim()
        is_proxy &= self._matches_addresses or any(rule.key.has("ip") for rule in claim.rules)
        self._present.update(given, ["address"] * bool(address), ["proxy"] * is_proxy)
        status = given.get("status", "")
        needs_status = len(status) == 3 and status.isdecimal() and any(rule.keep_if for rule in claim.rules)
        return claim, int(status) if needs_status else None

    def check_clients(self, is_named: bool) -> None:
        """Raises if rules by address would count many clients as one. A column that `is_named` is taken for theirs."""
        header, is_declared = self.clients.header, self.clients.is_declared
        if self.needs_address and "address" not in self._present:
            raise ValueError("the log has no address, which the policy's rules need; name its column with --key")
        is_unknown = "proxy" in self._present and not (is_declared and f"header:{header}" in self._present)
        if is_unknown and not is_named:
            why = f"the log has no header {header}" if is_declared else "the policy has no trusted_proxies"
            cure = "mend that, or name the column of the clients' addresses with --key"
            raise ValueError(f"requests came through a proxy and {why}, so their clients are unknown; {cure}")

    def outcomes(self, traffic: Traffic) -> Iterator[Finding]:
        for time, kind in zip(traffic.times.data, traffic.keys.data, strict=True):
            self._clock.micros = time
            self.allowed.append(self._send(time, *traffic.names[kind]))
        unshown = dict(self._seen)
        for rule in self._book.rules:
            overrides = [("override", limits) for limits in self._book.all_limits(rule)[len(rule.limits) :]]
            for plan, limits in (*rule.limits.items(), *overrides):
                marks = ", ".join(filter(None, [plan, "shadow" * rule.shadow]))
                for name, algorithm in limits.items():
                    if seen := unshown.pop((name, algorithm), None):
                        label = (rule.name if len(limits) == 1 else name) + (marks and f" ({marks})")
                        yield _measure(label, algorithm, *seen)

    def _send(self, time: int, claim: Claim, status: int | None) -> bool:
        """Whether the policy admits it."""
        self._claimed.claim, exchange = claim, Exchange()
        exchange.style = "none"
        refusal = run_sync(self._limiter.check(BLOCKING, self._claimed, exchange, wait=False))
        answers, delays = {}, {}
        for charge in (*exchange.charges, *exchange.shadows):
            for call, result in parts(charge.decision):
                answers[call.limit.name] = _ADMITTED if charge.decision else _REFUSED * bool(result.wait)
                delays[call.limit.name] = result.delay
        for rule, key, cost in zip(claim.rules, claim.keys, claim.costs, strict=True):
            limits, own = rule.limits_of(claim.plan), answers
            if override := self._rules.override_for(rule, key):
                # Its answers go in the rule's own rows. A refusal by a limit that has no row goes in the first.
                limits = limits or override.limits
                given = {name: answers[name] for name in override.limits if name in answers}
                own = dict.fromkeys(limits, _ADMITTED * (_ADMITTED in given.values() if given else not refusal)) | given
                if any(answer == _REFUSED and name not in limits for name, answer in given.items()):
                    own[next(iter(limits))] = _REFUSED
            for name, algorithm in limits.items():
                if name in own and not isinstance(algorithm, Concurrent):
                    rows, keys = self._seen[name, algorithm]
                    keep_if = rule.keep_if_under(name)
                    marks = _KEPT * (not (status and keep_if) or keep_if(status)) | _OVERRIDDEN * bool(override)
                    rows.extend((time, keys.setdefault(key, len(keys)), cost, own[name] | marks, delays.get(name, 0)))
                    self._present.update((f"rule:{rule.name}", "override" * bool(override)))
        if exchange.unsettled or exchange.leases:
            run_sync(exchange.close(BLOCKING, status))
        return not refusal

    def notes(self) -> Iterator[str]:
        """Where the log cannot show what the policy would do."""
        rules = self._book.rules
        needed = {
            "method": any(rule.match.methods or rule.key.has("method") for rule in rules),
            "path": any(rule.match.paths or rule.key.has("path") or rule.key.has("query") for rule in rules),
            "query": False,  # It is mostly part of the path.
            "host": any(rule.match.hosts or rule.key.has("host") for rule in rules),
            "status": any(rule.keep_if for rule in rules),
            f"header:{self.clients.header}": self.clients.is_declared and "proxy" in self._present,
        }
        for name in self.extras:
            if needed.get(name, True) and name not in self._present:
                cure = f" Name its column with --{name}." if name in ("method", "path", "host", "status") else ""
                yield f"The log has no {name.replace(':', ' ')}, so rules that use it saw none.{cure}"
        if "override" in self._present:
            yield "Requests under an override are in their rule's row, whose peak may therefore be above its limit."
        for rule in rules:
            if self._book.has_leases(rule):
                yield f"A log does not show calls in progress, so the concurrent limit of {rule.name!r} is left out."
            elif f"rule:{rule.name}" not in self._present:
                yield f"The rule {rule.name!r} limited no request."


def _measure(label: str, algorithm: Algorithm, rows: "array[int]", names: dict[Any, int]) -> Finding:
    times, keys, costs, flags, delays = np.asarray(rows).reshape(-1, 5).T
    allowed, refused, kept, overridden = (flags & flag > 0 for flag in (_ADMITTED, _REFUSED, _KEPT, _OVERRIDDEN))
    traffic = Traffic(times, keys, costs, list(names))
    run = Verdicts(algorithm, traffic, allowed, refused, delays / SECOND, allowed & kept, overridden)
    return measure(label, run, TrailingWindows(times, keys, algorithm.rate.micros))
