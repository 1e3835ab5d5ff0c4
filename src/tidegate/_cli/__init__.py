"""The `tidegate` command."""

import argparse
import csv
import json
import sys
from pathlib import Path

from .._rate import Rate
from .._replay.readers import Columns, read
from .._replay.run import replay, six_algorithms


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tidegate")
    command = parser.add_subparsers(required=True).add_parser("replay", help="show what a limit would do to a log")
    command.add_argument("file", type=Path, help="an access log or a CSV file")
    command.add_argument("--limit", required=True, metavar="RATE", help="such as 100/minute")
    for name in Columns._fields:
        command.add_argument(f"--{name}", metavar="COL", help=f"the CSV column that holds the {name}")
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args(arguments)
    try:
        _replay(options)
    except (OSError, ValueError, csv.Error) as error:
        print(f"tidegate: {error}", file=sys.stderr)
        return 2
    return 0


def _replay(options: argparse.Namespace) -> None:
    algorithms = six_algorithms(Rate(options.limit))
    traffic = read(options.file, Columns(options.time, options.key, options.cost))
    results = {name: replay(traffic.requests, algorithm) for name, algorithm in algorithms.items()}
    if options.json:
        print(json.dumps({"requests": len(traffic.requests), "skipped": len(traffic.skipped), "algorithms": results}))
        return
    print(f"{len(traffic.requests):,} requests at {Rate(options.limit)}")
    if traffic.skipped:
        print(f"{len(traffic.skipped):,} unreadable lines, the first being {', '.join(map(str, traffic.skipped[:5]))}")
    print(f"\n{'algorithm':<16}{'admitted':>12}{'refused':>12}{'peak':>14}")
    for name, figures in results.items():
        note = f"  ({figures['peak_released']:,} at departure)" if "peak_released" in figures else ""
        print(f"{name:<16}{figures['allowed']:>12,}{figures['refused']:>12,}{figures['peak']:>14,}{note}")
    print("\nThe peak is the most that one client had admitted in any interval of one period.")
