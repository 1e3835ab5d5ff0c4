"""The commands that only look: `inspect`, at what a key has left under each rule, and `bans`."""

import json
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import click

from .._core.decision import LimitStatus, figures
from .._http.rule_set import WHOLE_POLICY
from .cells import Ban, Named, RuleKey, bans_of, key_command, open_policy, policy_argument
from .terminal import say, show_table, time_span

Row: TypeAlias = dict[str, Any]  # As --json prints it, but for waits that never end.

_NO_LIMIT = LimitStatus(True, 0, 0, 0, 0, 0, False, 0, 0)


def _row(status: LimitStatus, ban: Ban | None) -> Row:
    row: Row = figures(status) | {"ban_reason": ban.reason if ban else None}
    if ban and status.blocked_for < ban.seconds:  # A limit knows nothing of a ban on a range.
        row |= {name: max(row[name], ban.seconds) for name in ("retry_after", "reset_after", "blocked_for")}
        row |= {"allowed": False, "remaining": 0}
    return row


def _refuses(ban: Ban, cell: RuleKey) -> bool:
    is_on_range = bool(ban.network) and ban.rule in (None, cell.rule.name)
    return not cell.rule.shadow and (is_on_range or ban.subject == cell.subject)


def _slack(row: Row) -> tuple[float, ...]:
    return row["remaining"], -row["retry_after"], -row["used"]


def _notes(cell: RuleKey, row: Row) -> Iterator[str]:
    if cell.rule.shadow:
        yield "shadow, not enforced"
    if row["blocked_for"]:
        yield f"banned for {time_span(row['blocked_for'])}"
    if row["override_until"]:
        yield f"override until {row['override_until']}"
    elif len(cell.rule.limits) > 1:
        yield f"plan {row['plan']}"
    if cell.meant.lacks:
        yield f"requests with no {' or '.join(map(str, cell.meant.lacks))}"
    if row["degraded"]:
        yield "inexact, as the store is full"


@key_command
@click.option("--plan", metavar="NAME", help="The plan to show the figures under.  [default: the key's own]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(policy: Path, values: tuple[str, ...], rule: str | None, plan: str | None, as_json: bool) -> None:
    """Show what is left for KEY: an address, a user or another value."""
    named = Named(policy, values, rule)
    bans = sorted(chain(*named.bans()), key=lambda ban: ban.seconds)
    rows: dict[str, Row] = {}
    notes, in_rows = {}, []
    for cell in named.cells:
        override, own_plan = named.policy.current().override_for(cell.rule, cell.meant.key), cell.plan(plan)
        until = override.until.isoformat() if override else None
        if not (limits := override.limits if override else cell.rule.limits_of(own_plan)):
            named.left_out.append(f"the rule {cell.rule.name!r} does not limit this key at present")
            continue
        ban = next((ban for ban in reversed(bans) if _refuses(ban, cell)), None)  # The last to end.
        in_rows.append(ban)
        about = {"key": cell.shown, "shadow": cell.rule.shadow, "plan": own_plan or None, "override_until": until}
        for name, status in cell.limiter(limits).peek(cell.meant.key).limits.items():
            row = _row(status, ban) | about
            if name not in rows or _slack(row) < _slack(rows[name]):
                rows[name] = row
                notes[name] = "; ".join(_notes(cell, row))
    if as_json:
        everything = {ban.rule or WHOLE_POLICY: _row(_NO_LIMIT, ban) for ban in bans if ban not in in_rows} | rows
        for row in everything.values():
            row.update({field: None for field, value in row.items() if value == math.inf})
        click.echo(json.dumps(everything))
    else:
        say(*(f"key: {shown}" for shown in dict.fromkeys(row["key"] for row in rows.values()) if shown))
        table = [["limit", "remaining", "retry after", "full again in", "notes"]]
        for name, row in rows.items():
            waits = [f"{row[wait]:,.1f} s" for wait in ("retry_after", "reset_after")]
            table.append([name, f"{row['remaining']:,} of {row['capacity']:,}", *waits, notes[name]])
        if rows:
            show_table(table, text_columns=(0, 4))
        elif not bans:
            say("no rule limits this key")
        say(*(f"banned: {ban}" for ban in bans))
    for reason in dict.fromkeys(named.left_out) if rule or not rows else ():
        click.echo(reason, err=True)


@click.command()
@policy_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bans(policy: Path, as_json: bool) -> None:
    """List the bans in force, automatic ones included, with the soonest to end first."""
    listed = bans_of(open_policy(policy))
    if as_json:
        fields = [
            {"key": ban.key, "rule": ban.rule, "until": ban.until.isoformat(timespec="seconds"), "reason": ban.reason}
            for ban in listed
        ]
        click.echo(json.dumps(fields))
    elif listed:
        rows = [[ban.key or "(everyone)", ban.rule or "(all)", time_span(ban.seconds), ban.reason] for ban in listed]
        show_table([["key", "rule", "ends in", "reason"], *rows], text_columns=(0, 1, 3))
    else:
        say("nobody is banned")
