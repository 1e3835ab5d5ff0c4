"""Tells a log's prefixes and format from its first lines."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._core.numbers import quote
from .columns import LogOptions
from .formats import FORMATS, Format, pattern_records
from .lines import ENVELOPES, TEXT_PREFIXES, LogLine, Prefix, strip
from .records import ABSENT, Header, Records, json_records, plain, possible_headers, table_records, w3c_records
from .times import rough_time

_HEAD_LINES, _HEAD_CHARACTERS = 2000, 4_000_000  # A server's start-up messages may come first.
_TITLE_LINES = 50  # A table's header is among these.
_MOST_PREFIXES = 3


class Log(NamedTuple):
    format: Format
    prefixes: Sequence[Prefix]  # The outermost first.
    options: LogOptions
    header: Header | None = None  # Of a table.

    def records(self, lines: Iterable[LogLine], wanted: list[str]) -> Records:
        lines = functools.reduce(strip, self.prefixes, lines)
        if self.header:
            return table_records(self.header, plain(self.options.cost or ""), lines)
        if self.format.syntax == "pattern":
            return pattern_records(self.format, self.options.time_names(), wanted, lines)
        return json_records(lines) if self.format.syntax == "json" else w3c_records(lines)

    def read(self, lines: Iterable[LogLine]) -> list[dict[str, Any]]:
        first = itertools.islice(self.records(lines, []), _HEAD_LINES)
        found = (record for _, record in first if type(record) is not str)
        return [record if isinstance(record, dict) else record.groupdict() for record in found]

    def sample(self, head: list[LogLine]) -> dict[str, str]:
        """Each column, with the first of its values."""
        sample: dict[str, str] = {}
        for record in self.read(head):
            sample |= {name: value or "" for name, value in record.items() if sample.get(name, "") in ("", "-")}
        return {name: value.strip() for name, value in sample.items() if name != ABSENT}


_Fit: TypeAlias = tuple[tuple[int, bool, int], Log]  # With its records, whether one has a time, and its prefixes.


def take_head(lines: Iterator[LogLine]) -> list[LogLine]:
    head, size = [], 0
    for line in itertools.islice(itertools.dropwhile(lambda line: line[1].isspace(), lines), _HEAD_LINES):
        head.append(line)
        if (size := size + len(line[1])) > _HEAD_CHARACTERS:
            break
    return head


def recognise(head: list[LogLine], options: LogOptions, given: Format | None) -> Log:
    """`given` is what --format named. Prefixes are found with or without it."""
    envelope = [each for each in ENVELOPES if any(each.unwrap(text) for _, text in head)][:1]
    for outer in [envelope, []] if given and envelope else [envelope]:
        if fits := list(_fits(head, outer, options, given)):
            (count, *_), log = max(fits, key=lambda fit: fit[0])
            may_be_cells = not given and not envelope and 2 * count < len(head)  # A table may quote lines of a log.
            return (may_be_cells and _table(head, options, least=(True, 2))) or log
    if (not given or given.syntax == "table") and not envelope and (table := _table(head, options)):
        return table
    number, first = next(functools.reduce(strip, envelope, iter(head)))
    if "\0" in first or "\udcff\udcfe" in first:
        raise ValueError("it is not UTF-8 text; if it is UTF-16 or a spreadsheet, save it as UTF-8, or as CSV UTF-8")
    if given:
        raise ValueError(f"none of its first lines is in that --format; line {number} is {quote(first.strip())}")
    raise ValueError(
        f"its format is not known, and it has no header line to name its columns; line {number} is "
        f"{quote(first.strip())}. Describe a line with --format, as in --format '$remote_addr [$time_local] "
        '"$request"\', or save the log as JSON Lines (jq -c), or as CSV with a header'
    )


def _fits(head: list[LogLine], prefixes: list[Prefix], options: LogOptions, given: Format | None) -> Iterator[_Fit]:
    """The best format behind these prefixes, and behind each longer run of them, with how well it fits."""
    lines, fits = take_head(functools.reduce(strip, prefixes, iter(head))), []
    for each in [given] if given else FORMATS.values():
        has_sign = re.compile(each.sign).search
        signed = lines if given else [line for line in lines if has_sign(line[1])]
        if signed and each.syntax != "table":
            log = Log(each, [], options)
            fits.append((log.read(signed if each.syntax == "pattern" else lines), log))
            if len(fits[-1][0]) == len(lines):  # None further down can fit better.
                break
    if most := max((len(records) for records, _ in fits), default=0):
        # A stray line must not hand the log to a looser format, further down the table.
        records, log = next(fit for fit in fits if 2 * len(fit[0]) > most)
        has_time = any(rough_time(record.get("time") or "") is not None for record in records)
        yield (most, has_time, len(prefixes)), log._replace(prefixes=prefixes)
    for prefix in TEXT_PREFIXES if len(prefixes) < _MOST_PREFIXES else ():
        if any(prefix.unwrap(text) for _, text in lines):
            yield from _fits(head, [*prefixes, prefix], options, given)


def _table(head: list[LogLine], options: LogOptions, least: tuple[bool, int] = (False, 2)) -> Log | None:
    """The header may lie below a title. It is the line that names a time, or else the one with most names."""

    def likelihood(names: list[str]) -> tuple[bool, int]:
        return not options.time_names().isdisjoint(names), sum(bool(re.search(r"[^\W\d]", name)) for name in names)

    header = max(possible_headers(head[:_TITLE_LINES]), key=lambda each: likelihood(each.names), default=None)
    if not header or likelihood(header.names) < least or re.match(r"\s*\{|.*\0", head[0][1]):
        return None
    return Log(FORMATS["csv"], [], options, header)
