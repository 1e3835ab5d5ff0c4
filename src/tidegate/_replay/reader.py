"""The one reader: the lines of any logs become `Traffic`, their requests as arrays sorted by time."""

import functools
import itertools
import operator
import re
from array import array
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from .._core.calendar import zone
from .._core.numbers import DAY, MAX_COUNT, SECOND, quote
from .._http.addresses import Client, Clients
from .._http.keys import digest
from .._policy.fields import at
from .columns import Columns, LogOptions
from .formats import named_format
from .lines import LogLine, Unreadable, read_lines
from .measure import Traffic
from .policies import PolicyRun
from .recognise import Log, recognise, take_head
from .records import ABSENT
from .times import PARTS_OF_TIME, Times

_SKIPS_KEPT = 5
_LONGEST_KEY = 500
_MOST_KNOWN, _LONGEST_KNOWN = 50_000, 1000  # Of the spellings of a client that are remembered.
_HOST_NAME = re.compile(r"localhost|(?:[\w-]+\.)+[A-Za-z][\w-]*")  # Where the server looked its clients up.
_ZONE_OR_HALF = re.compile(r"(?!UTC|GMT$|Etc/UTC|[+-]00:?00)(?:[+-]\d|[A-Z]\w+/|[A-Z]{2,5}$|[ap]m$)")
_MAY_BE_ADDRESS = re.compile(r'(?<![^\s",(\[=])[\da-fA-F.:]{7,60}+(?![^\s",)\];\\])')
_BEHIND_PRIVATE = Clients(["private"])


class LogReader:
    """It reads its files as it is made. Requests with the same time keep the files' order."""

    def __init__(self, options: LogOptions, shortest_period: int, policy: PolicyRun | None = None) -> None:
        self._options, self._shortest_period, self._policy = options, shortest_period, policy
        self._clients = policy.clients if policy else Clients(options.trusted_proxies or None)
        self._format = None if options.format is None else named_format(options.format)
        self._zone = zone(options.tz) if options.tz else None
        self._time_examples: dict[bool, str] = {}
        self._times, self._keys, self._costs = array("q"), array("i"), array("q")
        self._numbers: dict[Hashable, int] = {}  # Of the names.
        self._readings: dict[str, list[str]] = {}  # The files, by a sentence on their format and key.
        self._has_outside_client = False
        self.skipped = 0
        self.first_skips: list[dict[str, Any]] = []  # As --json prints them.
        for path in options.files:
            with at(path):
                self._read_file(path, read_lines(path))
        if not self._times:
            raise ValueError(f"{', '.join(options.files)}: there is no request; it is empty, or has only a header")
        if None in self._numbers and len(self._numbers) > 1:
            raise ValueError("only some of the files show their clients; name the column with --key")
        if policy:
            policy.check_clients(is_named=bool(options.key))
        order = np.argsort(np.asarray(self._times), kind="stable")
        times, keys = np.asarray(self._times)[order], np.asarray(self._keys)[order]
        costs = np.asarray(self._costs)[order] if self._costs else np.ones(len(order), np.int8)
        self.traffic = Traffic(times, keys, costs, list(self._numbers))
        del self._times, self._keys, self._costs  # They are a third of a long log's memory.

    def how_read(self) -> list[str]:
        """The format and the key. There are several lines if the files differ."""
        if len(self._readings) == 1:
            return list(self._readings)
        return [f"{files[0]} ({len(files):,} in all): {line}" for line, files in self._readings.items()]

    def warnings(self) -> Iterator[str]:
        if first := self.first_skips:
            places = ", ".join("{file}:{line}".format_map(skip) for skip in first)
            yield f"Unreadable lines skipped: {self.skipped:,}, from {places}. In the first, {first[0]['reason']}."

    def _read_file(self, path: str, lines: Iterator[LogLine]) -> None:
        options, policy, head = self._options, self._policy, take_head(lines)
        if all(re.match(r"\s*$|#[\w-]+:", text) for _, text in head):  # A W3C log may have only its header.
            return
        log = recognise(head, options, self._format)
        sample = log.sample(head)
        columns = options.choose(sample, log.format, bool(policy)) if sample else Columns(*[ABSENT] * 6)
        extras = [options.column_for(each, sample, log.format) for each in policy.extras] if policy and sample else []
        times = Times(self._zone, options.date_order, options.time_unit, self._time_examples)
        if not self._add(path, log, itertools.chain(head, lines), columns, extras, times):
            return
        self._check_times(times, columns.time, sample)
        is_by_peer = not policy or (policy.needs_address and not policy.clients.is_declared)
        if is_by_peer and columns.key != ABSENT and not options.key and not self._has_outside_client:
            _check_for_other_clients(head, columns.key)
        key = columns.key if options.key else f"the address in {columns.key}"
        if columns.key == ABSENT:
            key = "none, so all requests count as one client. Name a column with --key"
        behind = f", behind {' and '.join(each.name for each in log.prefixes)}" if log.prefixes else ""
        self._readings.setdefault(f"Format: {log.format.name}{behind}. Key: {key}.", []).append(path)

    def _check_times(self, times: Times, column: str, sample: dict[str, str]) -> None:
        if times.grain > self._shortest_period:
            lack = "are only dates" if times.grain == DAY else "have no seconds"
            cure = "save them whole, or name another column with --time"
            raise ValueError(f"the times in {column} {lack}, which is too coarse for the limit; {cure}")
        for name in PARTS_OF_TIME if times.took_for_utc else ():
            if _ZONE_OR_HALF.match(value := sample.get(name, "")) and value not in sample[column]:
                cure = "join the two, or name the zone of all times with --tz"
                raise ValueError(f"the times in {column} lack what the column {name} holds, {quote(value)}; {cure}")

    def _add(
        self, path: str, log: Log, lines: Iterator[LogLine], columns: Columns, extras: list[str], times: Times
    ) -> bool:
        """Whether there was a request. This loop is most of a replay's time, so it looks nothing up twice."""
        pick = operator.itemgetter(columns.date, columns.time, columns.duration, columns.cost)
        pick_client = operator.itemgetter(columns.key, columns.forwarded, *extras)
        read_time, has_costs = functools.lru_cache(4096)(times.read), columns.cost != ABSENT
        known: dict[tuple[str | None, ...], int] = {}
        before, first_skip = len(self._times), ""
        for line, record in log.records(lines, [*columns, *extras]):
            try:
                if type(record) is str:
                    raise Unreadable(record)
                date, time, duration, cost = pick(record)
                cost = has_costs and _cost(cost or "")
                instant = read_time(f"{date} {time}" if date else time or "")
                written = pick_client(record)
                if (number := known.get(written)) is None:
                    number = self._number_of(written, columns.key, log.format.decode)
                    if len(known) >= _MOST_KNOWN:
                        known.clear()
                    if sum(map(len, filter(None, written))) <= _LONGEST_KNOWN:
                        known[written] = number
            except Unreadable as why:
                first_skip = first_skip or f"line {line}: {why}"
                self.skipped += 1
                if len(self.first_skips) < _SKIPS_KEPT:
                    self.first_skips.append({"file": path, "line": line, "reason": str(why)})
                continue
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
            self._times.append(_arrival(instant, duration) if duration else instant)
            self._keys.append(number)
            if has_costs:
                self._costs.append(cost)
        if first_skip and len(self._times) == before:
            raise ValueError(f"no request could be read ({first_skip})")
        return len(self._times) > before

    def _number_of(self, written: tuple[str | None, ...], column: str, decode: Callable[[str], str]) -> int:
        """Of the name for a line's key, the addresses that were forwarded, and the values that a policy needs."""
        policy, is_named = self._policy, bool(self._options.key)
        key, forwarded, *extras = [decode(each or "") for each in written]
        needs_key = column != ABSENT and (not policy or policy.needs_address or is_named)
        client = _client_of(self._clients, _shortened(key).strip(), _shortened(forwarded), needs_key and not is_named)
        if needs_key and not client.key and not (policy and key == "unix:"):
            raise Unreadable(f"its {column} is empty")
        self._has_outside_client |= not client.is_proxy
        name = policy.describe(str(client.ip or client.key), extras) if policy else client.key or None
        return self._numbers.setdefault(name, len(self._numbers))


def _check_for_other_clients(head: list[LogLine], column: str) -> None:
    """Where every client is on a private network. One public address beside them may be the server's own."""
    found = (_BEHIND_PRIVATE.parse(word) for _, text in head for word in _MAY_BE_ADDRESS.findall(text[:10_000]))
    if len(public := {each.key for each in found if each.ip and not each.is_proxy}) > 1:
        raise ValueError(
            f"every address in {column} may be a proxy's, and the lines hold others, such as {min(public)}. Name the "
            "clients' column with --key, after describing the line with --format if it has none"
        )


def _arrival(response: int, duration: str) -> int:
    """A log in whole seconds stays so, since it does not show when in its second the response was."""
    seconds = float(duration.replace(",", ".")) if re.fullmatch(r"[0-9]{1,6}[.,][0-9]+", duration) else 0
    return max(0, response - (round(seconds * SECOND) if response % SECOND else round(seconds) * SECOND))


@functools.lru_cache(4096)
def _cost(text: str) -> int:
    """An access log writes no bytes as "-". 1.000 is refused, since it could be one or a thousand."""
    if text == "-":
        return 0
    has_thousands = re.fullmatch(r"[1-9]\d{0,2}([,\s]\d{3})+", text)
    digits = re.sub(r"\D", "", text) if has_thousands else text.replace(",", ".").removeprefix("+")
    number = re.fullmatch(r"\d{1,13}(\.\d{1,2}|\.\d{4,20})?|\d(\.\d{1,20})?[eE]\+?\d\d?", digits)
    if not number or (cost := Decimal(digits)) > MAX_COUNT or cost % 1:
        error = ValueError if re.search(r"\d", text) else Unreadable  # To skip the large ones would skew the figures.
        raise error(f"the cost {quote(text)} is not a whole number from 0 to {MAX_COUNT:,}")
    return int(cost)


def _shortened(text: str) -> str:
    """Of bounded length, still distinct, and with the end of any list of addresses."""
    return text if len(text) <= _LONGEST_KEY else text[:100] + digest(text) + text[-300:]


def _client_of(clients: Clients, key: str, forwarded: str, must_be_address: bool) -> Client:
    """As in the middleware, it walks back through the proxies, an address loses its port, and IPv6 is grouped."""
    parse = (clients if clients.is_declared else _BEHIND_PRIVATE).parse
    *earlier, last = [hop.strip(" +") for hop in key.split(",")]  # IIS writes a space as a plus sign.
    client = parse("" if last == "unix:" else last)
    if not client.ip and last != "unix:":
        if must_be_address and key not in ("", "-") and not _HOST_NAME.fullmatch(key):
            raise ValueError(
                f"the client {quote(key)} is not an address. Describe the line with --format, or name a column with "
                "--key, which takes its values as they are"
            )
        return Client("" if key == "-" else key, None, False, False)
    if client.is_proxy and forwarded and not earlier:
        earlier = [hop.strip(" +") for hop in forwarded.split(",")]
        if not clients.is_declared and re.search(r"\.\d+:\d+$", earlier[-1]) and parse(earlier[-1]).is_proxy:
            cure = "say which with --trusted-proxies private, or name the client's column with --key"
            raise ValueError(f"{quote(earlier[-1])} may be a client behind {last}, or an upstream server; {cure}")
    hops = list(map(parse, earlier))
    while client.is_proxy and hops and hops[-1].ip:
        client = hops.pop()
    others = [hop for hop in hops if hop.ip and not hop.is_proxy and hop.key != client.key]
    if others and not clients.is_declared:
        raise ValueError(
            f"the client is {client.ip}, or {others[-1].ip} if that is your proxy. Name all your proxies with "
            '--trusted-proxies, or in a policy\'s trusted_proxies; "private" stands for any on a private network'
        )
    return client if client.ip else client._replace(key="")
