"""The commands that change what a key may do: `ban`, `unban` and `reset`. Each says what it really changed."""

from collections.abc import Iterable
from pathlib import Path

import click

from .._core.errors import StoreError
from .._core.messages import RESET, UNBLOCK
from .._core.numbers import SECOND, read_seconds
from .._http.addresses import Network
from .._http.rules import Rule
from .._limiter.backend import backend_of
from .._limiter.bans import forgive
from .._limiter.blocking import Subject, block
from .._limiter.blocks.copy import range_key
from .._policy.fields import at
from .._policy.values import shown_ban_key, why_not
from .._runtime.runtime import BLOCKING, run_sync
from .cells import Ban, Named, RuleKey, key_command, list_backend, warn
from .terminal import say, time_span


@key_command
@click.option("--for", "length", metavar="TIME", required=True, help='How long, such as 30s or "2 hours".')
@click.option("--reason", metavar="TEXT", default="", help="For `bans` and the log. The client is not told.")
def ban(policy: Path, values: tuple[str, ...], rule: str | None, length: str, reason: str) -> None:
    """Refuse KEY for a time: an address or a range everywhere, and any other under each rule that has such a key."""
    with at("--for"):
        seconds = read_seconds(length)
    named = Named(policy, values, rule)
    named.check_has_key()
    cells = [cell for cell in named.cells if not cell.rule.shadow]
    left_out = [*named.left_out, *(_why_no_ban(named, cell.rule) for cell in named.cells if cell.rule.shadow)]
    if named.network:
        left_out = list(filter(None, [_why_no_ban(named, named.rule)]))
        if not left_out:
            _ban_range(named, named.network, cells, seconds, reason)
        cells = [cell for cell in cells if not cell.meant.address]
    if left_out and not cells:
        raise ValueError(f"nothing was banned: {'; '.join(dict.fromkeys(left_out))}")
    if cells and not any(cell.is_in_use() for cell in named.cells):
        say("this key has no usage at present; if you expected some, check its spelling")
    for cell in cells:
        who = {None: "the key", "": "everyone"}.get(cell.shown, cell.shown)
        if cell.meant.lacks:
            who = f"{who}, in requests with no {' or '.join(map(str, cell.meant.lacks))},"
        _block(named, cell.subject, str(who), seconds, reason)
        _block_cells(cell, seconds)
    say(*(f"not banned: {why}" for why in dict.fromkeys(left_out)))


def _why_no_ban(named: Named, rule: Rule | None) -> str:
    """Under that rule, or with None the whole policy. It is empty if there is no reason."""
    if rule and rule.shadow:
        return f"the rule {rule.name!r} is a shadow rule, which refuses nobody"
    if named.network and not named.network.prefixlen and not rule:
        return f"{named.network} is every client; to close one rule to all, name it with --rule"
    return why_not(named.book, rule, named.network) or ""


def _ban_range(named: Named, network: Network, cells: list[RuleKey], seconds: float, reason: str) -> None:
    book, key = named.book, range_key(network)
    _block(named, (key, named.rule.name if named.rule else ""), shown_ban_key(key), seconds, reason)
    # A worker of an older release reads only cells, and they can stand for one whole client.
    is_one_client = any(cell.meant.key == shown_ban_key(key) for cell in cells)
    for cell in cells if is_one_client else ():
        _block_cells(cell, seconds)
    if exempt := sorted(str(each) for each in (book.exempt.networks if book.exempt else ()) if each.overlaps(network)):
        say(f"not banned, since it is exempt: {_listed(exempt)}")
    if proxies := sorted(str(each) for each in book.clients.trusted.networks if each.overlaps(network)):
        warn(f"{_listed(proxies)} is a trusted proxy: its own requests are refused, and not those that it forwards")


def _block(named: Named, subject: Subject, who: str, seconds: float, reason: str) -> None:
    (key, rule), backend = subject, list_backend(named.policy)
    run_sync(block(backend, BLOCKING, [subject], seconds, reason))
    now = backend.blocks.now()
    record = backend.blocks.copy.find(key, [rule], now)
    left = max(seconds, (record.until - now) / SECOND if record else 0)
    note = " (an earlier ban is longer; unban it first to shorten it)" if left > seconds + 1 else ""
    say(f"banned {who} under {rule or 'the whole policy'} for {time_span(left if note else seconds)}{note}")


def _block_cells(cell: RuleKey, seconds: float) -> None:
    for backend in map(backend_of, cell.limiters()):
        run_sync(block(backend, BLOCKING, [cell.subject], seconds, only_cells=True))


@key_command
def unban(policy: Path, values: tuple[str, ...], rule: str | None) -> None:
    """Lift any ban on KEY, and keep its usage."""
    named = Named(policy, values, rule)
    own, around = named.bans()
    names = [ban.rule or "the whole policy" for ban in own]
    if not own and not around:  # The bans that an older release made are not listed.
        names = [cell.rule.name for cell in named.cells if any(status.blocked_for for _, status in cell.statuses())]
    _forgive(named, UNBLOCK, own, around)
    say(f"lifted the ban under {_listed(names)}" if names else "nothing to lift: this key has no such ban of its own")


@key_command
def reset(policy: Path, values: tuple[str, ...], rule: str | None) -> None:
    """Clear KEY's usage and any ban."""
    named = Named(policy, values, rule)
    own, around = named.bans()
    cleared = [name for cell in named.cells for name, status in cell.statuses() if status.used or status.blocked_for]
    cleared += [f"the ban under {ban.rule or 'the whole policy'}" for ban in own]
    _forgive(named, RESET, own, around)
    if stuck := [name for cell in named.cells for name, status in cell.statuses() if status.degraded and status.used]:
        raise StoreError(f"the store is full, so under {_listed(stuck)} this key shares a count that cannot be reset")
    say(f"cleared {_listed(cleared)}" if cleared else "nothing to clear: this key has no usage and no ban of its own")


def _forgive(named: Named, operation: int, own: list[Ban], around: list[Ban]) -> None:
    subjects = [ban.subject for ban in own]
    if named.network:  # Even if it is not listed: the store may have lost a ban that the workers still hold.
        subjects.append((range_key(named.network), named.rule.name if named.rule else ""))
    for cell in named.cells:
        subjects.append(cell.subject)
        for backend in map(backend_of, cell.limiters()):
            run_sync(forgive(backend, BLOCKING, operation, [cell.subject]))
    run_sync(forgive(list_backend(named.policy), BLOCKING, UNBLOCK, list(dict.fromkeys(subjects))))
    for ban in around:
        warn(f"it is still refused by the ban on {ban}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
