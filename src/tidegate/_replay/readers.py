"""Reads access logs and CSV files into requests."""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._keys import canonical
from .._numbers import quote, whole
from .times import parse_time

_ACCESS_LINE = re.compile(r"(\S+) \S+ [^\[]+ \[(\d\d/\w{3}/\d{4}:[^\]]+)\]")
_TIME_COLUMNS = ("time", "timestamp", "ts", "datetime", "date")


class Columns(NamedTuple):
    time: str | None = None
    key: str | None = None
    cost: str | None = None


class Request(NamedTuple):
    time: int
    key: str
    cost: int


@dataclass
class Traffic:
    requests: list[Request] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)  # Line numbers.


def read(path: Path, columns: Columns) -> Traffic:
    """The file's requests by time, ties in file order. Raises ValueError if it holds none."""
    traffic = Traffic()
    problem = "it is empty"
    parse = functools.lru_cache(4096)(parse_time)
    with path.open(encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        head = list(itertools.islice(file, 20))
        lines = itertools.chain(head, file)
        is_log = any(map(_ACCESS_LINE.match, head))
        for number, (time, key, cost) in _log_fields(lines, columns) if is_log else _table_fields(lines, columns):
            try:
                canonical(key)
                traffic.requests.append(Request(parse(time), key, whole(int(cost), "the cost")))
            except ValueError as error:
                if not traffic.skipped:
                    problem = f"line {number}: {error}"
                traffic.skipped.append(number)
    if not traffic.requests:
        raise ValueError(f"no request could be read ({problem})")
    traffic.requests.sort(key=lambda request: request.time)
    return traffic


def _log_fields(lines: Iterable[str], columns: Columns) -> Iterator[tuple[int, list[str]]]:
    if any(columns):
        raise ValueError("this is an access log, which has no columns; leave out --time, --key and --cost")
    for number, line in enumerate(lines, 1):
        if match := _ACCESS_LINE.match(line):
            yield number, [match[2], match[1], "1"]
        elif line.strip():
            yield number, ["", "", ""]


def _table_fields(lines: Iterable[str], columns: Columns) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines)
    rows = (row for row in reader if any(map(str.strip, row)))
    header = [name.strip().lower() for name in next(rows, [])]
    if not header:
        return
    time = columns.time or next((name for name in _TIME_COLUMNS if name in header), None)
    if time is None:
        raise ValueError(f"name the time column with --time; the columns are {quote(', '.join(header))}")
    places = [None if name is None else _place(header, name) for name in (time, columns.key, columns.cost)]
    for row in rows:
        if len(row) < len(header):
            yield reader.line_num, ["", "", ""]
        else:
            pairs = zip(places, ("", "", "1"), strict=True)
            yield reader.line_num, [default if place is None else row[place].strip() for place, default in pairs]


def _place(header: list[str], name: str) -> int:
    if name.strip().lower() not in header:
        raise ValueError(f"there is no column {quote(name)}; the columns are {quote(', '.join(header))}")
    return header.index(name.strip().lower())
