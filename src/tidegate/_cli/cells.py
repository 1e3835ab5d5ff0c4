"""Finds what a policy's store holds for the values on a command line: their cells, and the bans on them."""

import sys
from collections.abc import Callable, Iterator, Sequence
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
from .._http.rules import NamedLimits, Rule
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

    def limiter(self, limits: NamedLimits) -> Limiter:
        family = self.policy.limiters.family(self.rule.shadow)
        return limiter_in(family._replace(on_error="raise", prefetch=0, track=False), limits)

    def limiters(self) -> list[Limiter]:
        """Those of every plan, and of the key's overrides even if they have ended."""
        overrides = self.policy.current().book.overrides.get(self.rule, {}).get(self.meant.key, ())
        limits = [*self.rule.limits.values(), *(each.limits for each in overrides)]
        return [self.limiter(each) for each in limits if each]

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

    def statuses(self) -> Iterator[tuple[str, LimitStatus]]:
        for limiter in self.limiters():
            yield from limiter.peek(self.meant.key).limits.items()

    def is_in_use(self) -> bool:
        return any(status.used or status.blocked_for for _, status in self.statuses())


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


class Named:
    """What the values on a command line stand for.

    A value of - is read from standard input, which keeps a secret out of the shell's history.
    """

    def __init__(self, path: Path, values: Sequence[str], only: str | None) -> None:
        may_be_secret = "-" in values
        values = [sys.stdin.readline().rstrip("\r\n") if value == "-" else value for value in values]
        self.policy = open_policy(path)
        self.book = book = self.policy.current().book
        rules = {rule.name: rule for rule in book.rules}
        self.rule = None if only is None else rules[known(only, rules, "rule")]
        self.network = network_for(values[0], book.clients) if len(values) == 1 else None
        self._text = join(values) if values or self.rule else None  # As a list of bans would show them.
        self.cells: list[RuleKey] = []
        self.left_out: list[str] = []  # Why a rule that has such a key cannot apply to it.
        for rule in [self.rule] if self.rule else rules.values():
            for meant in keys_for(rule, values, book.clients, bool(self.rule)) if values or self.rule else ():
                cell = RuleKey(self.policy, rule, meant)
                if reason := why_not(book, rule, meant.address):
                    self.left_out.append(f"the rule {rule.name!r} does not apply: {reason}")
                elif meant.address or not self.network or cell.is_in_use():  # A name may look like an address.
                    self.cells.append(cell)
        if may_be_secret and any(cell.has_secret for cell in self.cells):
            for cell in [cell for cell in self.cells if cell.shown is None and not cell.has_secret]:
                warn(f"the rule {cell.rule.name!r} is left out: it would store the value undigested; give --rule")
                self.cells.remove(cell)

    def check_has_key(self) -> None:
        if not (self.cells or self.left_out or self.network):
            keys = "; ".join(f"{rule.name}: {' '.join(map(str, rule.key.parts))}" for rule in self.book.rules)
            raise ValueError(f"no rule has such a key; give a value for each part of one ({keys})")

    def bans(self) -> tuple[list[Ban], list[Ban]]:
        """Its own, even if the policy has changed since they were made, and those on the ranges around it."""
        own, around = [], []
        subjects = [cell.subject for cell in self.cells]
        for ban in bans_of(self.policy):
            is_same = ban.network == self.network if ban.network else ban.key == self._text or ban.subject in subjects
            if is_same and (not self.rule or ban.rule == self.rule.name):
                own.append(ban)
            elif ban.holds(self.network) and (not self.rule or ban.rule in (None, self.rule.name)):
                around.append(ban)
        if not own and not around:
            self.check_has_key()
        return own, around


policy_argument = click.argument("policy", type=click.Path(path_type=Path))


def key_command(function: Callable[..., None]) -> click.Command:
    """One that takes a policy, the values of a key, and a rule."""
    values = click.argument("values", metavar="[KEY]...", nargs=-1)
    rule = click.option("--rule", metavar="NAME", help="Only this rule. A global rule needs this, and no KEY.")
    return click.command(epilog="A KEY of - is read from standard input.")(policy_argument(values(rule(function))))
