"""The commands, gathered. The small ones are here, and each failure becomes one line."""

import itertools
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from rich.progress import FileSizeColumn, TransferSpeedColumn

from .._core.algorithms import ALGORITHMS, SlidingLog, strict
from .._core.errors import StoreError
from .._core.numbers import printable
from .._core.rate import Rate, period_name
from .._policy import document
from ..shaping import Shaper, limiter_for
from .actions import ban, reset, unban
from .cells import policy_argument
from .inspect import bans, inspect
from .replay import replay, suggest
from .terminal import progress, say, show_table
from .top import top

_CHUNK = 1 << 20
_STORED = {
    "sliding-log": "a time for each call",
    "sliding-slots": "up to 10 counts",
    "sliding-counter": "two counts",
    "fixed-window": "one count",
}


@click.command()
@policy_argument
def check(policy: Path) -> None:
    """Check a policy file, without touching its store."""
    read = document.read(policy)
    say(f"{policy}: ok, {len(read.book.rules)} rule{'s' * (len(read.book.rules) > 1)}", *read.fresh_counts())


@click.command()
@click.argument("policy", type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="It has no authentication: keep it private.")
@click.option("--port", default=8080, show_default=True, type=click.IntRange(1, 65535))
@click.option("--workers", default=1, show_default=True, type=click.IntRange(1, 256))
@click.option("--socket", metavar="PATH", type=click.Path(path_type=Path), help="A Unix socket, instead of a port.")
@click.option(
    "--log-level",
    default="info",
    show_default=True,
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="Refusals and reloads are logged at info.",
)
@click.option("--log-format", default="text", show_default=True, type=click.Choice(["text", "json"]))
def serve(
    policy: Path, host: str, port: int, workers: int, socket: Path | None, log_level: str, log_format: str
) -> None:
    """Answer gateways and other services from a policy. SIGHUP reloads it."""
    from .._server import launch, logs

    source_of = click.get_current_context().get_parameter_source
    if socket and ParameterSource.COMMANDLINE in (source_of("host"), source_of("port")):
        raise ValueError("give either --socket, or --host and --port")
    launch.run(policy, socket or (host, port), workers, logs.configuration(log_level, log_format == "json"))


@click.command()
@click.argument("rate")
@click.option("--lines", is_flag=True, help="Count lines, not bytes.")
@click.option("--burst", type=int, help="How many may go at once.  [default: 50 ms of the rate]")
@click.option("--peak", metavar="RATE", help="How fast a burst may go.")
def pipe(rate: str, lines: bool, burst: int | None, peak: str | None) -> None:
    """Copy standard input to standard output at RATE, such as 10MB/s."""
    if not (sys.stdin and sys.stdout):
        raise ValueError("standard input or output is closed")
    limiter, sink = limiter_for(rate, burst, peak, clock=None), sys.stdout.buffer
    source: Any = sys.stdin.buffer
    columns = ["{task.completed:,} lines"] if lines else [FileSizeColumn(), TransferSpeedColumn()]
    with progress(*columns) as shown:
        shown.disable |= sink.isatty()
        chunks = iter(partial(source.readline if lines else source.read1, _CHUNK), b"")
        starts_line = True
        for piece in chunks if lines else Shaper(limiter).chunks(chunks):
            if lines and starts_line:
                limiter.acquire()
            sink.write(piece)
            sink.flush()
            shown.advance(shown.task_ids[0], int(starts_line) if lines else len(piece))
            starts_line = piece.endswith(b"\n")


@click.command()
@click.argument("rates", metavar="RATE...", nargs=-1, required=True)
def explain(rates: tuple[str, ...]) -> None:
    """Say what each algorithm lets through at worst, and how rates differ."""
    parsed = list(dict.fromkeys(map(Rate, rates)))
    for rate in parsed:
        _describe(rate)
    for one, other in itertools.combinations(sorted(parsed, key=lambda rate: rate.period), 2):
        say(_contrast(one, other), "")


def _span(rate: Rate) -> str:
    name = period_name(rate.micros)
    return name if name[0].isdigit() else f"one {name}"


def _describe(rate: Rate) -> None:
    if not rate.count:
        say(f"{rate} admits nothing, except that a token bucket gives its burst= once.", "")
        return
    default = "sliding-log" if isinstance(strict(rate), SlidingLog) else "100 strict sliding-slots"
    say(f"{rate}, written bare, means never more than {rate.count:,} in {_span(rate)}, by way of {default}.")
    say("At worst, each algorithm admits from one key:", "")
    lengths = {"one second": 1, _span(rate): rate.period}
    table = [["algorithm", *(f"in {name}" for name in lengths), "in the long run", "stores per key"]]
    for name, algorithm in ALGORITHMS.items():
        most = [f"{algorithm(rate).worst_case(seconds):,}" for seconds in lengths.values()]
        table.append([name, *most, str(rate), _STORED.get(name, "one level")])
    show_table(table)
    say("")


def _contrast(short: Rate, long: Rate) -> str:
    gap = short.count * long.micros - long.count * short.micros
    in_the_long_run = f", {short if gap > 0 else long} allows more" if gap else " they allow the same"
    sentences = [f"{short} and {long} are different limits. In the long run{in_the_long_run}."]
    for span, seconds in {_span(rate): rate.period for rate in (short, long)}.items():
        of_short, of_long = (SlidingLog(rate).worst_case(seconds) for rate in (short, long))
        sentences.append(f"Within {span}, {short} admits at most {of_short:,}, and {long} at most {of_long:,}.")
    return " ".join(sentences)


@click.group(
    commands=[ban, bans, check, explain, inspect, pipe, replay, reset, serve, suggest, top, unban],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tidegate")
def tidegate() -> None:
    """Exact rate limiting: try a limit on a log, check and serve a policy, see who is limited, pace a pipe."""


def run(arguments: list[str] | None) -> int:
    try:
        tidegate.main(arguments, prog_name="tidegate")
    except SystemExit as end:
        return int(end.code or 0)
    except ModuleNotFoundError:
        raise
    except (OSError, ValueError, ImportError, StoreError) as error:
        click.echo(f"tidegate: {printable(str(error))}", err=True)
        return 2
