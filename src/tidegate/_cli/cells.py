"""Finds what a policy's store holds for the values on a command line: their cells, and the bans on them."""

import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import click

from .._core.decision import LimitStatus
from .._core.keys import canonical
from .._core.numbers import SECOND, printable
from .._http.addresses import Network
from .._http.keys import DIGESTED_KINDS, KeyPart
from .._http.rule_set import WHOLE_POLICY
from .._http.rules import NamedLimits, Override, Rule
from .._limiter.backend import Backend, backend_of
from .._limiter.blocking import Subject, in_force
from .._limiter.blocks.copy import range_of
from .._limiter.limiter import Limiter, limiter_in
from .._policy import Policy, document
from .._policy.fields import known
from .._policy.values import MeantKey, keys_for, network_for, shown_ban_key, shown_key, why_not
from .._runtime.runtime import BLOCKING, run_sync
from .._stores import BaseStore, StoreUrl, open_store
from .._stores.opening import read_settings
from .._tracking.summary import join
from .terminal import time_span

_TIMEOUT = 5  # Seconds. A person can wait longer than a request, and may be further from the store.


def warn(text: str) -> None:
    click.echo(f"tidegate: warning: {printable(text)}", err=True)


def open_shared(url: str | None) -> BaseStore:
    """The store that the workers use."""
    if not url or not read_settings(url, {}).capabilities.shared:
        raise ValueError("this store keeps its counts inside each server process, where no other can reach them")
    store = open_store(url, **({} if "timeout" in StoreUrl.parse(url).options else {"timeout": _TIMEOUT}))
    assert isinstance(store, BaseStore)
    if store.is_new_file:
        warn(f"no worker has used {store!r}; run this on their machine, as their user and in their folder")
    return store


def open_policy(path: Path) -> Policy:
    return Policy.load(path, store=open_shared(document.read(path).store), watch=False)


def list_backend(policy: Policy) -> Backend:
    """One that reaches the policy's list of bans, with no rule's limits."""
    return backend_of(policy.limiters.ban_limiter(WHOLE_POLICY))


class RuleKey(NamedTuple):
    """One key under one rule."""

    policy: Policy
    rule: Rule
    meant: MeantKey

    @property
    def subject(self) -> Subject:
        return canonical(self.meant.key), self.rule.name

    @property
    def has_secret(self) -> bool:
        return any(map(self.rule.key.has, DIGESTED_KINDS))

    @property
    def shown(self) -> str | None:
        """Only a key of addresses and digests. Any other value may be an API key that was meant for another rule."""
        kinds = {part.kind for part in self.rule.key.parts if part not in self.meant.lacks}
        return shown_key(self.meant.key) if kinds <= {"ip", "global", *DIGESTED_KINDS} else None

    @property
    def override(self) -> Override | None:
        return self.policy.current().override_for(self.rule, self.meant.key)

    def limiter(self, limits: NamedLimits) -> Limiter:
        return limiter_in(
            self.policy.limiters.family(self.rule.shadow)._replace(on_error="raise", prefetch=0, track=False), limits
        )

    def limiters(self) -> list[Limiter]:
        """Those of every plan, and of the key's overrides even if they have ended."""
        overrides = self.policy.current().book.overrides.get(self.rule, {}).get(self.meant.key, ())
        return [
            self.limiter(each) for each in (*self.rule.limits.values(), *(each.limits for each in overrides)) if each
        ]

    def plan(self, chosen: str | None = None) -> str:
        """The key tells its plan only if it is the one that the plans list."""
        if not (plans := self.policy.current().book.plans):
            return ""
        if chosen is not None:
            return known(chosen, plans.names or [chosen], "plan")
        key = self.meant.key
        parts = dict(zip(self.rule.key.parts, [key] if isinstance(key, str) else key, strict=True))
        stored = parts.get(KeyPart("header", plans.header))
        return plans.of_stored(stored) if stored else plans.default

    def limits(self, plan: str) -> NamedLimits:
        """Those that apply now."""
        return override.limits if (override := self.override) else self.rule.limits_of(plan)

    def statuses(self) -> Iterator[tuple[str, LimitStatus]]:
        for limiter in self.limiters():
            yield from limiter.peek(self.meant.key).limits.items()

    def is_in_use(self) -> bool:
        return any(status.used or status.blocked_for for _, status in self.statuses())


class Found(NamedTuple):
    policy: Policy
    rule: Rule | None  # The one that was named.
    text: str | None  # The values, as a list of bans would show them.
    network: Network | None  # If they are one address or range.
    cells: list[RuleKey]
    left_out: list[str]  # For each rule that has such a key and cannot apply to it, a sentence that says why.

    @property
    def subjects(self) -> list[Subject]:
        return [cell.subject for cell in self.cells]

    def check_has_key(self) -> None:
        if not (self.cells or self.left_out or self.network):
            rules = self.policy.current().book.rules
            keys = "; ".join(f"{rule.name}: {' '.join(map(str, rule.key.parts))}" for rule in rules)
            raise ValueError(f"no rule has such a key; give a value for each part of one ({keys})")


def find_cells(path: Path, values: Sequence[str], only: str | None) -> Found:
    """A value of - is read from standard input, which keeps a secret out of the shell's history."""
    may_be_secret = "-" in values
    values = [sys.stdin.readline().rstrip("\r\n") if value == "-" else value for value in values]
    policy = open_policy(path)
    book = policy.current().book
    rules = {rule.name: rule for rule in book.rules}
    named = None if only is None else rules[known(only, rules, "rule")]
    network = network_for(values[0], book.clients) if len(values) == 1 else None
    found = Found(policy, named, join(values) if values or named else None, network, [], [])
    for rule in [named] if named else rules.values():
        own = keys_for(rule, values, book.clients, named is not None) if values or named else []
        cells = [RuleKey(policy, rule, meant) for meant in own]
        if own and (reason := why_not(book, rule, own[0].address)):
            # A user may have chosen such an address as a name.
            cells = [cell for cell in cells if not cell.meant.address and cell.is_in_use()]
            found.left_out.extend([] if cells else [f"the rule {rule.name!r} does not apply: {reason}"])
        found.cells.extend(cells)
    return found._replace(cells=_keeping_secret(found.cells)) if may_be_secret else found


def _keeping_secret(cells: list[RuleKey]) -> list[RuleKey]:
    """If a rule takes the value for a secret, those that would send it to the store as it is are left out."""
    if not any(cell.has_secret for cell in cells):
        return cells
    kept = [cell for cell in cells if cell.shown is not None or cell.has_secret]
    for name in dict.fromkeys(cell.rule.name for cell in cells if cell not in kept):
        warn(f"the rule {name!r} is left out, since it would store the value undigested; name it with --rule")
    return kept


class Ban(NamedTuple):
    subject: Subject
    key: str  # As the commands take it.
    rule: str | None  # None for the whole policy.
    network: Network | None  # If it is on a range.
    until: datetime
    seconds: float
    reason: str

    def __str__(self) -> str:
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.key or 'everyone'} under {self.rule or 'the whole policy'} for {time_span(self.seconds)}{reason}"

    def holds(self, network: Network | None) -> bool:
        own = self.network
        return bool(own and network and network[0] in own and network[-1] in own)


def bans_of(policy: Policy) -> list[Ban]:
    """The soonest to end first."""
    backend = list_backend(policy)
    entries, now = run_sync(in_force(backend, BLOCKING)), backend.blocks.now()
    return [
        Ban(
            (key, record.target),
            shown_ban_key(key),
            record.target or None,
            range_of(key) if isinstance(key, int) else None,
            datetime.fromtimestamp(record.until / SECOND, UTC),
            (record.until - now) / SECOND,
            record.reason,
        )
        for key, record in entries
    ]


def is_named(ban: Ban, found: Found) -> bool:
    """Whether the command line names that very ban, even if the policy has changed since it was made."""
    if found.rule and ban.rule != found.rule.name:
        return False
    return ban.network == found.network if ban.network else ban.key == found.text or ban.subject in found.subjects


def bans_on(found: Found) -> list[Ban]:
    """Those that the command line names, and those on the ranges around it."""
    return [
        ban
        for ban in bans_of(found.policy)
        if is_named(ban, found)
        or (ban.holds(found.network) and (not found.rule or ban.rule in (None, found.rule.name)))
    ]


policy_argument = click.argument("policy", type=click.Path(path_type=Path))
key_argument = click.argument("values", metavar="[KEY]...", nargs=-1)
rule_option = click.option("--rule", metavar="NAME", help="Only this rule. A global rule needs this, and no KEY.")
