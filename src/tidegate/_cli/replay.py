"""The commands that read logs. Their libraries are slow to load, so each is imported when it runs."""

import json
from fractions import Fraction
from pathlib import Path
from typing import Any

import click
from click import Argument, Option

from .._core.algorithms import ALGORITHMS, SlidingLog, strict
from .._core.numbers import printable
from .._core.rate import Rate
from .terminal import progress, say, show_table

_LOG_OPTIONS = (
    Argument(["files"], metavar="FILE...", nargs=-1, required=True),
    Option(["--format"], metavar="NAME_OR_PATTERN", help="A known one, or an nginx log_format.  [default: detect]"),
    Option(["--time"], metavar="COL", help="The column of times, if it is not obvious."),
    Option(["--key"], metavar="COL", help="The column that tells clients apart."),
    Option(["--cost"], metavar="COL", help="The column of costs.  [default: 1 each]"),
    Option(["--tz"], metavar="ZONE", help="The zone of times that name none.  [default: UTC]"),
    Option(["--date-order"], type=click.Choice(["dmy", "mdy", "ymd"]), help="How to read 03/04/26."),
    Option(["--time-unit"], type=click.Choice(["s", "ms", "us", "ns"]), help="Of times that count from some start."),
    Option(["--trusted-proxies"], metavar="RANGE", multiple=True, help="As in a policy. Repeat it for several."),
    Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
)


def _print_json(result: dict[str, Any], asides: list[str], indent: int | None = None) -> None:
    """The result depends on the requests alone, so how they were read goes to standard error."""
    for line in asides:
        click.echo(printable(line), err=True)
    click.echo(json.dumps(result, indent=indent))


@click.command(params=[*_LOG_OPTIONS])
@click.option("--limit", "limits", metavar="RATE", multiple=True, help="Once, to compare the algorithms; or several.")
@click.option("--algorithm", type=click.Choice(list(ALGORITHMS)), help="Use only this one.")
@click.option("--policy", type=click.Path(path_type=Path), help="A policy file. Its store is not touched.")
@click.option("--html", metavar="OUT", type=click.Path(path_type=Path, dir_okay=False), help="Also write a page.")
@click.option("--method", metavar="COL", help="The column of methods, for a policy.")
@click.option("--path", metavar="COL", help="The column of paths or URLs, for a policy.")
@click.option("--host", metavar="COL", help="The column of hosts, for a policy.")
@click.option("--status", metavar="COL", help="The column of statuses, for a policy.")
def replay(
    limits: tuple[str, ...], algorithm: str | None, policy: Path | None, html: Path | None, as_json: bool, **log: Any
) -> None:
    """Show what a limit would have done to the requests in logs.

    FILE is the access log of a web server, proxy or CDN, or JSON Lines, CSV or TSV. It may be compressed, and - is
    standard input.
    """
    from .._replay import columns, measure, policies, reader, report

    named = {option: column for option in ("method", "path", "host", "status") if (column := log.pop(option))}
    options = columns.LogOptions(**log, named=named)
    if bool(limits) == bool(policy) or (policy and (algorithm or options.cost or options.trusted_proxies)):
        raise click.UsageError("give either --limit or --policy; a policy has its own algorithms, costs and proxies")
    if named and not policy:
        raise click.UsageError(f"--{next(iter(named))} is of use only to a policy; --limit replays every request")
    if html and html.exists() and any(file != "-" and html.samefile(file) for file in (*options.files, policy or "-")):
        raise ValueError(f"--html would overwrite {html}, which is an input")
    if html and not html.parent.is_dir():
        raise ValueError(f"--html: there is no folder {html.parent}")
    with progress("replaying"):
        if policy:
            run = policies.PolicyRun(policy)
            read = reader.LogReader(options, run.shortest_period, run)
            findings = list(run.outcomes(read.traffic))
            result = report.Report("rules", f"the policy {run.name}", read, findings, list(run.notes()), run.allowed)
        else:
            rates = list(dict.fromkeys(map(Rate, limits)))
            tried = {str(rate): ALGORITHMS[algorithm](rate) if algorithm else strict(rate) for rate in rates}
            if len(rates) == 1:
                tried = {name: make(rates[0]) for name, make in ALGORITHMS.items() if algorithm in (None, name)}
            read = reader.LogReader(options, min(rate.micros for rate in rates))
            findings, subject = list(measure.compare(read.traffic, tried)), " or ".join(map(str, rates))
            result = report.Report("algorithms" if len(rates) == 1 else "limits", subject, read, findings)
    if html:
        html.write_text(result.as_page(), encoding="utf-8")
    if as_json:
        _print_json(result.as_json(), read.how_read(), indent=2)
        return
    say(*result.scope(), *result.conclusion(), *result.warnings(), "")
    if findings:
        show_table(result.comparison())
        say("", *result.legend())
    for title, rows in result.top_clients():
        say("", f"{title}:")
        show_table(rows[:6])


@click.command(params=[*_LOG_OPTIONS])
@click.option("--period", default="minute", show_default=True, help="Such as second, 10s or day.")
@click.option("--share", "percent", default="99", show_default=True, metavar="PERCENT", help="Of clients to spare.")
def suggest(period: str, percent: str, as_json: bool, **log: Any) -> None:
    """Find the smallest strict limit that would have left most clients untouched."""
    from .._replay import columns, measure, reader, report

    length, share = Rate(f"1/{period}").micros, _percentage(percent)
    with progress("replaying"):
        read = reader.LogReader(columns.LogOptions(**log), length)
        rate = Rate(max(1, measure.least_limit(read.traffic, length, share)), period)
        figures = next(measure.compare(read.traffic, {"": SlidingLog(rate)})).figures
    clients, spared = figures["clients"], figures["clients"] - figures["clients_affected"]
    rule = _rule(rate, log["key"], log["cost"], has_keys=read.traffic.names != [None])
    asides = [*read.how_read(), *read.warnings()]
    if as_json:
        result = {"limit": str(rate), "clients": clients, "untouched": spared, "rule": "\n".join(rule)}
        result |= {"requests": figures["requests"], "refused": figures["refused"], "skipped": read.skipped}
        _print_json(result, asides)
        return
    comments = [
        f"{rate} leaves {spared:,} of {clients:,} clients untouched ({report.share(spared, clients)}).",
        f"Replayed, it refuses {figures['refused']:,} of {figures['requests']:,} requests.",
        *asides,
    ]
    say(*(f"# {line}" for line in comments), *rule, wrap=False)


def _rule(rate: Rate, key_column: str | None, cost_column: str | None, has_keys: bool) -> list[str]:
    """The lines to paste into a policy."""
    limit = f'"{rate}"' if strict(rate) == SlidingLog(rate) else f'{{ algorithm = "sliding-log", rate = "{rate}" }}'
    key = '"ip"  # or "header:NAME", to match --key' if key_column else '"ip"'
    if not has_keys:
        key = '"global"'
    lines = ["[[rule]]", 'name = "suggested"', f"key = {key}", f"limit = {limit}"]
    if cost_column:
        lines.append('# Give it the cost that --cost stands for, such as cost = "header:NAME".')
    return lines


def _percentage(text: str) -> Fraction:
    digits = text.strip().removesuffix("%")
    value = Fraction(digits) if digits.replace(".", "", 1).isdecimal() else 0
    if not 0 < value <= 100 or (value <= 1 and "%" not in text):  # 0.99 is likely meant as 99%.
        raise ValueError("--share must be a percentage up to 100, such as 99 or 99.9%")
    return Fraction(value) / 100
