"""The stored list: records, in pages that grow at their ends, and a head that marks each page's changes.

FORMATS.md gives the format. Instants are microseconds.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from ..._core.errors import StoreError
from ..._core.numbers import SECOND
from ..._stores.base import Blob

BlockedKey: TypeAlias = str | bytes | int  # A canonical key, or the number of an address range.

PAGES = 512
_VERSION = 1
_MARK_SIZE = 4
NO_MARK = bytes(_MARK_SIZE)  # That of a page which does not exist.
_NO_MARKS = NO_MARK * PAGES
_SLACK = 2048  # Bytes by which a page may grow, beyond doubling, before it is compacted.
_GRACE = 60  # Seconds by which a blob outlasts what it holds.


class Record(NamedTuple):
    """All that is known of the blocks on one key under one target. To merge it again changes nothing."""

    target: str  # The name of a limit or a rule, or "" for all.
    until: int = 0  # On the limiter's clock. It is 0 once the block has been lifted.
    made_at: int = 0  # This and the next are stamps on the store's clock, which rise within a page.
    lifted_at: int = 0
    keep_until: int = 0  # The end of the longest block that it has had. Until then, a copy may still hold that one.
    by_hand: bool = True
    reason: str = ""
    scopes: tuple[str, ...] = ()  # Those whose cells it was written into, without the limiter's name.

    def merged(self, other: Record) -> Record:
        """The longest block that was made after the latest lifting."""
        lifted_at = max(self.lifted_at, other.lifted_at)
        standing = [each for each in (self, other) if each.made_at > lifted_at]
        return max(standing, key=lambda each: (each.until, each.made_at), default=Record(self.target))._replace(
            lifted_at=lifted_at,
            keep_until=max(self.keep_until, other.keep_until),
            scopes=tuple(sorted({*self.scopes, *other.scopes})),
        )


Entry: TypeAlias = tuple[BlockedKey, Record]


def page_number(key: BlockedKey) -> int:
    return zlib.crc32(key if isinstance(key, bytes) else str(key).encode()) % PAGES


def merge_all(entries: Iterable[Entry]) -> dict[tuple[BlockedKey, str], Record]:
    """The latest lifting goes first, or a long block from before it could displace a short one from after it."""
    merged: dict[tuple[BlockedKey, str], Record] = {}
    for key, record in sorted(entries, key=lambda entry: -entry[1].lifted_at):
        earlier = merged.get((key, record.target))
        merged[key, record.target] = earlier.merged(record) if earlier else record
    return merged


def encode(entries: Iterable[Entry]) -> bytes:
    return b"".join(_line([[key.hex()] if isinstance(key, bytes) else key, *record]) for key, record in entries)


def decode(lines: bytes) -> Iterator[Entry]:
    for key, *fields, scopes in json.loads(b"[%b]" % lines.rstrip().replace(b"\n", b",")):
        yield bytes.fromhex(key[0]) if isinstance(key, list) else key, Record._make([*fields, tuple(scopes)])


def _line(fields: list[Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _split(data: bytes) -> tuple[list[Any], bytes]:
    """The fields of a blob's first line, and the rest."""
    first, _, rest = data.partition(b"\n")
    try:
        version, *fields = json.loads(first)
    except (ValueError, TypeError):
        raise StoreError("the store's list of blocks is damaged") from None
    if version != _VERSION:
        raise StoreError(f"the list of blocks has format version {version}, and this tidegate knows only {_VERSION}")
    return fields, rest


class Span(NamedTuple):
    """Until when some records matter."""

    until: int = 0
    by_hand_until: int = 0

    def over(self, records: Iterable[Record]) -> Span:
        until, by_hand_until = self
        for record in records:
            until = max(until, record.keep_until)
            by_hand_until = max(by_hand_until, record.keep_until if record.by_hand else 0)
        return Span(until, by_hand_until)

    def blob(self, data: bytes, now: int | None) -> Blob:
        """What was done by hand has no expiry, which Redis's usual eviction spares. Nor has a manual clock's."""
        if now is None or self.by_hand_until > now:
            return Blob(data, None)
        return Blob(data, max(0, self.until - now) / SECOND + _GRACE)


class Page(NamedTuple):
    born: int = 0  # Its first stamp, which differs once the store has lost it.
    compactions: int = 0
    compacted_size: int = 0
    latest_stamp: int = 0
    span: Span = Span()
    lines: bytes = b""

    @classmethod
    def read(cls, data: bytes | None) -> Page:
        if data is None:
            return cls()
        (*numbers, span), lines = _split(data)
        return cls._make([*numbers, Span(*span), lines])

    def to_bytes(self) -> bytes:
        return _line([_VERSION, *self[:-1]]) + self.lines

    def with_entries(self, entries: list[Entry], stamp: int) -> Page:
        records = [record for _, record in entries]
        latest = max(stamp, *[max(record.made_at, record.lifted_at) for record in records])
        lines = self.lines + encode(entries)
        return self._replace(born=self.born or stamp, latest_stamp=latest, span=self.span.over(records), lines=lines)

    @property
    def is_loose(self) -> bool:
        return len(self.lines) > 2 * self.compacted_size + _SLACK

    def compacted(self, now: int) -> Page:
        merged = merge_all(decode(self.lines))
        lines = encode((key, record) for (key, _), record in merged.items() if record.keep_until > now)
        return self._replace(compactions=self.compactions + 1, compacted_size=len(lines), lines=lines)


class Head(NamedTuple):
    """Its size does not depend on the length of the list, and it is all that is read while that does not change."""

    span: Span = Span()
    scopes: Mapping[str, int] = MappingProxyType({})  # Those in use, each until a time on the store's clock.
    marks: bytes = _NO_MARKS  # For each page, random bytes that change with it.
    line_mark: int = 0  # It changes when a process begins to wait in `acquire`.

    @classmethod
    def read(cls, data: bytes | None) -> Head:
        if data is None:
            return cls()
        (span, scopes, *line_mark), marks = _split(data)
        return cls(Span(*span), scopes, marks or _NO_MARKS, *line_mark)

    def to_bytes(self) -> bytes:
        marks = b"" if self.marks == _NO_MARKS else self.marks
        return _line([_VERSION, self.span, dict(self.scopes), self.line_mark]) + marks

    def mark(self, page: int) -> bytes:
        return self.marks[page * _MARK_SIZE : (page + 1) * _MARK_SIZE]

    def with_marks(self, marks: dict[int, bytes]) -> Head:
        changed = bytearray(self.marks)
        for page, mark in marks.items():
            changed[page * _MARK_SIZE : (page + 1) * _MARK_SIZE] = mark
        return self._replace(marks=bytes(changed))

    def pages_changed_since(self, other: Head) -> list[int]:
        if self.marks == other.marks:
            return []
        return [page for page in range(PAGES) if self.mark(page) != other.mark(page)]
