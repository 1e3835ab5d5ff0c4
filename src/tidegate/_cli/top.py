"""`tidegate top`: each rule's rates and heaviest keys, summed over the workers."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.live import Live

from .._core.errors import StoreError
from .._policy import document
from .._policy.fields import known
from .._stores import BaseStore
from .._tracking.board import SIDES, Overview, Ranking, overview
from .._tracking.tracker import MINUTES
from .cells import open_shared, warn
from .terminal import console, line, table

_LISTS = {"refused": ("most refused", "calls"), "banned": ("banned", "calls"), "admitted": ("most charged", "cost")}
_REFRESH_EVERY = 0.5  # Seconds.
_KEYS_SHOWN, _KEYS_IN_JSON = 10, 100
_LINES_AROUND_ROWS = 14  # The heading, any problem, and the titles and gaps of four tables.


@click.command()
@click.argument("policy", required=False, type=click.Path(path_type=Path))
@click.option("--store", "url", metavar="URL", help="A limiter's store, with --name; or one in place of the policy's.")
@click.option("--name", metavar="NAME", help="The limiter's name.")
@click.option("--rule", metavar="NAME", help="Only this rule.")
@click.option("--keys", metavar="N", type=click.IntRange(1), help="Keys in each list.  [default: 10, or 100 in JSON]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, once.")
def top(
    policy: Path | None, url: str | None, name: str | None, rule: str | None, keys: int | None, as_json: bool
) -> None:
    """Show who is refused and charged most, for a POLICY or a limiter that has `track` on. Ctrl-C ends it."""
    if bool(policy) == bool(name) or not (policy or url):
        raise ValueError("give either a policy, or --store and --name")
    is_tracked = True
    is_shadow: dict[str, bool] = {}  # For each rule that is wanted, even if it has had no call.
    if policy:
        read = document.read(policy)
        url, name, is_tracked = url or read.store, read.name, read.track
        if rule:
            known(rule, [each.name for each in read.book.rules], "rule")
        is_shadow = {each.name: each.shadow for each in read.book.rules if rule in (None, each.name)}
    assert name
    look = partial(_look, open_shared(url), name, rule)
    seen = look()
    if not seen.workers and not is_tracked:
        raise ValueError("this policy is not tracked; add track = true above its first table")
    if rule and seen.workers and not (policy or seen.rules):
        raise ValueError(f"no worker has had a call under {rule!r} in {MINUTES} minutes; leave --rule out to see all")
    if as_json:
        click.echo(json.dumps(_as_json(seen, is_shadow, keys or _KEYS_IN_JSON)))
        if not seen.workers:
            warn(_why_empty(name, seen))
    elif console().is_interactive:
        with suppress(KeyboardInterrupt):
            _follow(look, name, seen, keys)
    else:
        console().print(_view(name, seen, keys or _KEYS_SHOWN))


def _look(store: BaseStore, name: str, only: str | None) -> Overview:
    """With the rule that refuses most first."""
    seen = overview(store, name)
    rules = sorted(seen.rules.items(), key=lambda each: (-each[1]["refused"].calls, -each[1]["admitted"].calls))
    return seen._replace(rules={rule: sides for rule, sides in rules if only in (None, rule)})


def _why_empty(name: str, seen: Overview) -> str:
    others = f"; the store has reports for {', '.join(map(repr, seen.names[:10]))}" if seen.names else ""
    return f"no worker reports on {name!r}: none has had a call in {MINUTES} minutes, or `track` is off{others}"


def _as_json(seen: Overview, is_shadow: dict[str, bool], keys: int) -> dict[str, Any]:
    rules: dict[str, Any] = {}
    for rule in [*seen.rules, *is_shadow]:
        sides = seen.rules.get(rule) or dict.fromkeys(SIDES, Ranking({}))
        rules[rule] = {"per_second": {}, "calls": {}, "error": {}, "shadow": is_shadow.get(rule, rule in seen.shadows)}
        for side, ranking in sides.items():
            rules[rule][side] = [{"key": key, "count": count} for key, count in islice(ranking.counts.items(), keys)]
            rules[rule]["per_second"][side] = round(ranking.per_second, 2)
            rules[rule]["calls"][side] = ranking.calls
            rules[rule]["error"][side] = ranking.error
    return {"rules": rules, "workers": seen.workers}


def _follow(look: Callable[[], Overview], name: str, seen: Overview, keys: int | None) -> None:
    """It outlasts an outage of the store, and shows meanwhile how old its figures are."""
    screen, seen_at, problem = console(), time.monotonic(), ""
    with Live(console=screen, screen=True, auto_refresh=False) as live:
        while True:
            lists = sum(bool(each.counts) for sides in seen.rules.values() for each in sides.values()) or 1
            shown = keys or max(1, min(_KEYS_SHOWN, (screen.height - _LINES_AROUND_ROWS - len(seen.rules)) // lists))
            live.update(Group(*([line(problem)] if problem else []), _view(name, seen, shown)), refresh=True)
            time.sleep(_REFRESH_EVERY)
            try:
                seen, seen_at, problem = look(), time.monotonic(), ""
            except StoreError as error:
                problem = f"These figures are {time.monotonic() - seen_at:.0f} s old: {error}"


def _view(name: str, seen: Overview, keys: int) -> RenderableType:
    if not seen.workers:
        return line(_why_empty(name, seen))
    rules = {rule + " (shadow)" * (rule in seen.shadows): sides for rule, sides in seen.rules.items()}
    rates = [["rule", "admitted/s", "refused/s", *SIDES]]
    for label, sides in rules.items():
        per_second = [f"{sides[side].per_second:,.1f}" for side in ("admitted", "refused")]
        rates.append([label, *per_second, *(f"{sides[side].calls:,}" for side in SIDES)])
    heading = f"{name}: {seen.workers} worker{'s' * (seen.workers > 1)}, the last {MINUTES} minutes"
    parts: list[RenderableType] = [line(heading), table(rates)]
    for side, (title, unit) in _LISTS.items():
        rows = [row for label, sides in rules.items() for row in _rows(label, sides[side], keys)]
        if rows:
            parts += [line(""), table([[title, "rule", unit], *rows], text_columns=(0, 1))]
    return Group(*parts)


def _rows(rule: str, ranking: Ranking, keys: int) -> Iterator[list[str]]:
    for key, count in islice(ranking.counts.items(), keys):
        yield [key or "(everyone)", rule, f"{count:,}" + (f" to {count + ranking.error:,}" if ranking.error else "")]
