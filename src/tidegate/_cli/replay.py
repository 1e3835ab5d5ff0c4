import json
from pathlib import Path

import click

from .._rate import Rate
from .._replay import run
from .._replay.readers import Columns, read


@click.command()
@click.argument("file", type=Path)
@click.option("--limit", required=True, metavar="RATE")
@click.option("--time", metavar="COL")
@click.option("--key", metavar="COL")
@click.option("--cost", metavar="COL")
@click.option("--json", "as_json", is_flag=True)
def replay(file: Path, limit: str, time: str | None, key: str | None, cost: str | None, as_json: bool) -> None:
    """Show what a limit would do to a log."""
    algorithms = run.six_algorithms(Rate(limit))
    traffic = read(file, Columns(time, key, cost))
    results = {name: run.replay(traffic.requests, algorithm) for name, algorithm in algorithms.items()}
    if as_json:
        print(json.dumps({"requests": len(traffic.requests), "skipped": len(traffic.skipped), "algorithms": results}))
        return
    print(f"{len(traffic.requests):,} requests at {Rate(limit)}")
    if traffic.skipped:
        print(f"{len(traffic.skipped):,} unreadable lines, the first being {', '.join(map(str, traffic.skipped[:5]))}")
    print(f"\n{'algorithm':<16}{'admitted':>12}{'refused':>12}{'peak':>14}")
    for name, figures in results.items():
        note = f"  ({figures['peak_released']:,} at departure)" if "peak_released" in figures else ""
        print(f"{name:<16}{figures['allowed']:>12,}{figures['refused']:>12,}{figures['peak']:>14,}{note}")
