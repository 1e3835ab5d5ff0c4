"""`BlockList`: reads and writes the stored list, keeps the copy up with it, and puts back what the store has lost."""

from __future__ import annotations

import math
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from ..._core.clock import ManualClock, monotonic, steady_now, wall_now
from ..._core.errors import StoreError
from ..._core.numbers import SECOND
from ..._runtime import fork
from ..._runtime.background import Chore, Crew, weakly
from ..._runtime.log import WarnOnce
from ..._runtime.runtime import Runtime
from ..._stores import BaseStore, Outage
from ..._stores.base import Blob, Blocked
from .copy import Copy
from .records import NO_MARK, PAGES, BlockedKey, Entry, Head, Page, Record, Span, decode, merge_all, page_number

T = TypeVar("T")

REFRESH_AFTER = 0.5  # Seconds, after which a call has the copy refreshed in the background.
STALE_AFTER = 1.5  # After which it waits for that.
_SCOPE_LEASE = 60 * SECOND
_MOST_SCOPES = 64
_LARGEST_PAGE = 1_000_000  # Bytes, which nearly any store takes as a value. Automatic bans leave a third for others.
_PAGES_AT_ONCE = 16
_CREW = partial(Crew, "blocks", 4)
_LONGEST_QUEUE = 3600  # Seconds. Each job ahead has the store's own timeout.


class _Progress(NamedTuple):
    """How far a page has been read."""

    born: int = 0
    compactions: int = 0
    size: int = 0
    checksum: int = 0


class BlockList(fork.Forkable):
    """The methods that are not async block."""

    def __init__(self, store: BaseStore, name: str, clock: ManualClock | None, blocked: Blocked) -> None:
        self.copy = Copy(blocked)
        self.clock = clock
        self.is_polled = store.change_mark is None  # Otherwise the store tells of each change for nothing.
        self._store, self._name = weakref.proxy(store), f"blocks:{name}"
        self._crew = store.shared_instance(_CREW)
        self.head = Head()  # As the copy has it.
        self._progress: dict[int, _Progress] = {}
        self._unread: set[int] = set()  # Pages to read even if their marks are the same.
        self._lost: set[int] = set()  # Pages that may lack some of the copy.
        self._scopes: set[str] = set()  # Of this process's limiters.
        self._refreshed_at = -math.inf  # When the latest try began.
        self._doubted_at = -math.inf
        self._store_time_ahead = wall_now() - steady_now()
        self._chore = Chore("blocks", weakly(self._catch_up))
        self._warn_of_overflow = WarnOnce()
        # It is told, with the time, of the bans that this process makes, and of those since made by hand anywhere.
        self.on_block: Callable[[BlockedKey, Record, int], None] | None = None
        self._started_at = steady_now()
        self.after_fork()
        fork.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # It is held during visits, so a fork must not wait for it.

    def now(self) -> int:
        return self.clock.micros if self.clock else steady_now() + self._store_time_ahead

    def note_scopes(self, scopes: Collection[str]) -> None:
        """Before a new one's first decision, it is named in the head, and the copy is refreshed."""
        if self.is_polled and not self._scopes.issuperset(scopes):
            self._scopes = self._scopes.union(scopes)
            self._refreshed_at = -math.inf

    def is_stale(self) -> bool:
        """Whether a call must wait for `refresh`. Asking is what keeps the copy fresh, so an idle process is silent."""
        if not self.is_polled:
            return self.copy.store_mark[0] != self.copy.seen_mark[0]
        age = monotonic() - self._refreshed_at
        return age > REFRESH_AFTER and (age > STALE_AFTER or not self._chore.schedule())

    async def refresh(self, runtime: Runtime, max_age: float = STALE_AFTER) -> None:
        """Under `shield`. In an outage, the copy stays as it is."""
        if self.is_polled:
            await self.run(runtime, partial(self._refresh_and_mend, monotonic() - max_age))
        elif self.is_stale():
            self._refresh_and_mend(math.inf)

    async def run(self, runtime: Runtime, work: Callable[[], T]) -> T:
        """Under `shield`, calls a method that blocks."""
        return await runtime.in_thread(self._crew, work, _LONGEST_QUEUE) if self._store.capabilities.shared else work()

    def doubt(self, key: BlockedKey) -> None:
        """The store seems to have lost some of what it had for the key."""
        if monotonic() > self._doubted_at + REFRESH_AFTER:
            self._doubted_at = monotonic()
            self._unread.add(page_number(key))

    def _refresh_and_mend(self, instant: float) -> None:
        self._refresh_since(instant)
        if self._lost and not self._chore.schedule():
            self._catch_up()

    def _refresh_since(self, instant: float) -> None:
        with self._lock:
            if self._refreshed_at >= instant:
                return
            began, scopes, mark = monotonic(), self._scopes, self.copy.store_mark[0]
            with suppress(Outage):
                self._read_changes(scopes)
                self.copy.seen_mark[0] = mark
            if scopes is self._scopes:
                self._refreshed_at = began
        if self.copy.has_overflowed:
            self._warn_of_overflow(
                "the list %r is longer than a process keeps; the rest of it holds only while the store has the keys' "
                "cells, so ban ranges in place of single addresses, or for less long",
                self._name,
            )

    def _read_changes(self, scopes: set[str]) -> None:
        head = self._read_head(scopes)
        unread, self._unread = self._unread, set()
        numbers, corrections = sorted({*head.pages_changed_since(self.head), *unread}), {}
        try:
            for number, page in self._read_pages(numbers):
                self._absorb(number, page)
                if bool(page.born) != (head.mark(number) != NO_MARK):  # One of the two was lost. Others must hear.
                    corrections[number] = page
        except BaseException:
            self._unread |= unread
            raise
        self.head = head
        if corrections:
            self._announce(corrections, head)

    def _read_head(self, scopes: set[str]) -> Head:
        """It also sees to it that the head names these scopes, in the same step, so that no block can miss both."""
        if not self.is_polled:
            self._store_time_ahead = wall_now() - steady_now()
            return Head.read(*self._store.read_blobs([self._name]))
        heads = []

        def enrol(data: bytes | None, now: int) -> Blob | None:
            heads.append(head := Head.read(data))
            self._store_time_ahead = now - steady_now()
            listed = {scope: until for scope, until in head.scopes.items() if until > now}
            unlisted = sorted(scopes - listed.keys())[: max(0, _MOST_SCOPES - len(listed))]
            if not unlisted and all(listed[scope] > now + _SCOPE_LEASE // 2 for scope in scopes & listed.keys()):
                return None
            renewed = dict.fromkeys([*(scopes & listed.keys()), *unlisted], now + _SCOPE_LEASE)
            return self._head_blob(head._replace(scopes=listed | renewed), now)

        try:
            self._store.update_blob(self._name, enrol)
        except Outage:
            if not heads:  # Otherwise it is only the write that failed, as in a store that is full.
                raise
        return heads[-1]

    def _head_blob(self, head: Head, now: int) -> Blob:
        return head.span.blob(head.to_bytes(), None if self.clock and head.span.until else now)

    def _read_pages(self, numbers: Sequence[int]) -> Iterator[tuple[int, Page]]:
        for start in range(0, len(numbers), _PAGES_AT_ONCE):
            some = numbers[start : start + _PAGES_AT_ONCE]
            blobs = self._store.read_blobs([f"{self._name}:{each}" for each in some])
            yield from zip(some, map(Page.read, blobs), strict=True)

    def _absorb(self, number: int, page: Page) -> None:
        """Merges into the copy what is new in the page."""
        last = self._progress.get(number, _Progress())
        has_grown = zlib.crc32(page.lines[: last.size]) == last.checksum
        if not has_grown and not (page.born == last.born and page.compactions > last.compactions):
            self._lost.add(number)
        entries = list(decode(page.lines[last.size if has_grown else 0 :]))
        since, now = self._started_at + self._store_time_ahead, self.now()
        for key, record in entries:
            is_recent = record.by_hand and record.made_at > since and record.until > now
            if self.on_block and is_recent and not self.copy.has_seen(key, record):
                self.on_block(key, record, now)
        self.copy.merge(entries, now)
        self._progress[number] = _Progress(page.born, page.compactions, len(page.lines), zlib.crc32(page.lines))

    def _catch_up(self) -> None:
        """In the background. A failure is left for a caller to meet."""
        with suppress(StoreError, ReferenceError):
            self._refresh_since(monotonic() - REFRESH_AFTER)
            self._put_back()

    def _put_back(self) -> None:
        """Liftings go back too, and each outranks every block that was made before it."""
        with self._lock:
            lost, self._lost = self._lost, set()
        own: dict[int, list[Entry]] = {}
        for key in self.copy.all_keys() if lost else ():
            if (number := page_number(key)) in lost:
                own.setdefault(number, []).extend((key, record) for record in self.copy.records(key))
        try:
            if pages := {number: self._append(number, partial(_lacking, entries)) for number, entries in own.items()}:
                self._announce(pages)
        except BaseException:
            self._lost |= lost
            raise

    def write(self, key: BlockedKey, records_for: Callable[[Page, int, int], list[Record]]) -> Head:
        """Adds records, which are made from the key's page, a new stamp and the time. It gives the new head."""
        number = page_number(key)
        # A store that has lost the page may have had its clock set back too.
        latest = max((max(each.made_at, each.lifted_at) for each in self.copy.records(key)), default=0)

        def entries_for(page: Page, stamp: int, now: int) -> list[Entry]:
            return [(key, record) for record in records_for(page, max(stamp, latest + 1), now)]

        return self._announce({number: self._append(number, entries_for)})

    def _append(self, number: int, entries_for: Callable[[Page, int, int], list[Entry]]) -> Page:
        pages = []

        def append(data: bytes | None, store_now: int) -> Blob | None:
            self._store_time_ahead = store_now - steady_now()  # Or a new block could seem longer than it is.
            now = self.clock.micros if self.clock else store_now
            pages.append(page := Page.read(data))
            stamp = max(store_now, page.latest_stamp + 1)
            if not (entries := entries_for(page, stamp, now)):
                return None
            room = _LARGEST_PAGE if any(record.by_hand for _, record in entries) else _LARGEST_PAGE * 2 // 3
            page = page.with_entries(entries, stamp)
            page = page.compacted(now) if page.is_loose or len(page.lines) > room else page
            if len(page.lines) > room and any(record.until for _, record in entries):
                raise ListFull("the list of blocks is full; ban ranges in place of single addresses, or for less long")
            pages.append(page)
            return page.span.blob(page.to_bytes(), None if self.clock else now)

        self._store.update_blob(f"{self._name}:{number}", append, durable=True)
        with self._lock:
            self._absorb(number, pages[-1])
        return pages[-1]

    def _announce(self, pages: dict[int, Page], seen: Head | None = None) -> Head:
        """With `seen`, it leaves alone the marks that have changed since, for their pages may have too."""

        def marked(head: Head) -> Head:
            numbers = pages.keys() - head.pages_changed_since(seen or head)
            head = head.with_marks({number: _new_mark() if pages[number].born else NO_MARK for number in numbers})
            return head._replace(
                span=Span(*map(max, zip(head.span, *[page.span for page in pages.values()], strict=True)))
            )

        self._unread |= pages.keys()  # Should the store lose them now, their marks would look unchanged.
        return self.change_head(marked, durable=True)

    def change_head(self, change: Callable[[Head], Head], durable: bool = False) -> Head:
        heads = []

        def update(data: bytes | None, now: int) -> Blob:
            heads.append(change(Head.read(data)))
            return self._head_blob(heads[-1], now)

        self._store.update_blob(self._name, update, durable=durable)
        if not self.is_polled:
            self._store.change_mark[0] = int.from_bytes(os.urandom(7)) + 1
        return heads[-1]

    def has(self, key: BlockedKey) -> bool:
        """Whether the store has a record of it."""
        return any(each == key for _, page in self._read_pages([page_number(key)]) for each, _ in decode(page.lines))

    def stored(self) -> list[Entry]:
        """The blocks in force: the store's, however many, and any of the copy's that it has lost."""
        self._refresh_and_mend(math.inf)
        head = Head.read(*self._store.read_blobs([self._name]))
        pages = self._read_pages([number for number in range(PAGES) if head.mark(number) != NO_MARK])
        entries = [entry for _, page in pages for entry in decode(page.lines)]
        entries += [(key, record) for key in self.copy.all_keys() for record in self.copy.records(key)]
        return [(key, record) for (key, _), record in merge_all(entries).items() if record.until > self.now()]


class ListFull(StoreError):
    """A page has no room for the block."""


def _new_mark() -> bytes:
    return b"\x01" + os.urandom(len(NO_MARK) - 1)


def _lacking(entries: list[Entry], page: Page, stamp: int, now: int) -> list[Entry]:
    """Those that would add something to the page."""
    stored = list(decode(page.lines))
    before, after = merge_all(stored * 2), merge_all([*stored, *entries] * 2)  # A record's first merge may tidy it.
    return [(name[0], each) for name, each in after.items() if each != before.get(name) and each.keep_until > now]
