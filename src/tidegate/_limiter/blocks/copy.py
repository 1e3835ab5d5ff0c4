"""One process's copy of a list of blocks. It is bounded, and touches no store."""

from __future__ import annotations

import marshal
import struct
from collections.abc import Container, Iterable
from operator import itemgetter
from typing import TYPE_CHECKING

from ..._core.numbers import NEVER
from ..._runtime import fork
from ..._stores.base import Blocked
from .records import BlockedKey, Entry, Record

if TYPE_CHECKING:
    from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

MOST_BYTES = 26_500_000
_BYTES_A_KEY = 140  # Beyond the text of the key and of its records.
_SHARE_KEPT = 0.9  # Of the bound, when it has been passed.
_RANK = struct.Struct(">?q")  # `by_hand` and `keep_until`. They start a key's bytes, so that those sort by them.
_SHAPE_BITS, _IPV6 = 9, 256  # A range's number ends with its shape: that flag, and how many bits it leaves open.


def range_key(network: IPv4Network | IPv6Network) -> int:
    shape = (_IPV6 if network.version == 6 else 0) | network.max_prefixlen - network.prefixlen
    return int(network.network_address) << _SHAPE_BITS | shape


def range_of(key: int) -> IPv4Network | IPv6Network:
    from ipaddress import IPv4Network, IPv6Network

    start, open_bits = key >> _SHAPE_BITS, key % _IPV6
    return IPv6Network((start, 128 - open_bits)) if key & _IPV6 else IPv4Network((start, 32 - open_bits))


class Copy:
    """A key's records are kept marshalled, in a third of the memory that the objects take. Readers need no lock."""

    def __init__(self, blocked: Blocked) -> None:
        self.keys, self.seen_mark, self.store_mark = blocked.keys, blocked.seen_mark, blocked.store_mark
        self.has_overflowed = False
        self._lifted: dict[BlockedKey, bytes] = {}  # The others, which are kept so that no block of theirs returns.
        self._shapes: frozenset[int] = frozenset()
        self._size = self._size_when_swept = 0
        self._first_end = NEVER  # Until then nothing has ended, so a long list is read with no sweep.
        self._lock = fork.lock()

    def records(self, key: BlockedKey) -> list[Record]:
        data = self.keys.get(key) or self._lifted.get(key)
        return [Record(*fields) for fields in marshal.loads(data[_RANK.size :])] if data else []

    def has_seen(self, key: BlockedKey, record: Record) -> bool:
        own = [each for each in self.records(key) if each.target == record.target]
        return any(record.made_at <= max(each.made_at, each.lifted_at) for each in own)

    def all_keys(self) -> list[BlockedKey]:
        with self._lock:
            return [*self.keys, *self._lifted]

    def find(self, key: BlockedKey, targets: Container[str], now: int) -> Record | None:
        """The longest block in force under any of those targets."""
        if key not in self.keys:
            return None
        found = longest([record for record in self.records(key) if record.target in targets], now)
        if not found:
            with self._lock:  # If all have ended, the key goes back to the fast path.
                self._put(key, self.records(key), now)
        return found

    @property
    def has_ranges(self) -> bool:
        return bool(self._shapes)

    def for_address(self, ip: IPv4Address | IPv6Address) -> list[Record]:
        """Those of each range that holds it."""
        number, flag, found = int(ip), _IPV6 if ip.version == 6 else 0, []
        for shape in self._shapes:
            open_bits = shape % _IPV6
            key = number >> open_bits << open_bits << _SHAPE_BITS | shape
            if shape & _IPV6 == flag and key in self.keys:
                found += self.records(key)
        return found

    def merge(self, entries: Iterable[Entry], now: int) -> None:
        with self._lock:
            for key, record in entries:
                others = self.records(key)
                if earlier := next((each for each in others if each.target == record.target), None):
                    others.remove(earlier)
                    record = earlier.merged(record)
                self._put(key, [*others, record], now)
                self._first_end = min(self._first_end, record.until or record.keep_until)
            if self._size > MOST_BYTES or (self._size > 2 * self._size_when_swept + 100_000 and now >= self._first_end):
                self._sweep(now)

    def _put(self, key: BlockedKey, records: list[Record], now: int) -> None:
        data = None
        if kept := [record for record in records if record.keep_until > now]:
            rank = _RANK.pack(*max([(record.by_hand, record.keep_until) for record in kept]))
            data = rank + marshal.dumps([record[:-1] for record in kept])  # The store alone keeps the scopes.
        self._size += _weight(key, data) - _weight(key, self.keys.get(key) or self._lifted.get(key))
        home, other = (self.keys, self._lifted) if longest(records, now) else (self._lifted, self.keys)
        if data:
            home[key] = data
        else:
            home.pop(key, None)
        other.pop(key, None)
        if isinstance(key, int):
            self._shapes |= {key % (1 << _SHAPE_BITS)}

    def _sweep(self, now: int) -> None:
        """Drops what has ended and, past the bound, first what was not done by hand and then what ends soonest."""
        for key in self.all_keys() if now >= self._first_end else ():
            if not longest(records := self.records(key), now):
                self._put(key, records, now)
        if self._size > MOST_BYTES * _SHARE_KEPT:
            self.has_overflowed = True
            for key, _ in sorted([*self.keys.items(), *self._lifted.items()], key=itemgetter(1)):
                if self._size <= MOST_BYTES * _SHARE_KEPT:
                    break
                self._put(key, [], now)
        self._size_when_swept = self._size


def longest(records: Iterable[Record], now: int) -> Record | None:
    """Of those in force."""
    found = None
    for record in records:
        if record.until > (found.until if found else now):
            found = record
    return found


def _weight(key: BlockedKey, data: bytes | None) -> int:
    return _BYTES_A_KEY + len(data) + (0 if isinstance(key, int) else len(key)) if data else 0
