"""What one process has seen of each rule in the last minutes, and the thread that posts it in one write a second."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from functools import cache

from .._core.clock import monotonic
from .._core.errors import StoreError
from .._core.keys import Canonical
from .._core.limits import LimitSet
from .._runtime import fork
from .._runtime.background import Chore, at_exit
from .._runtime.log import WarnOnce
from .._stores import BaseStore
from .._stores.board import Author
from .board import BOARD, ListName, Ranking, add_up, encode
from .summary import Summaries, Summary, show

MINUTES = 5  # This one, and those before it.
_RATE_OVER = 10  # Reports, which are a second apart.
POST_EVERY = 1.0  # Seconds.
SHOWN_FOR = 10.0  # A worker that has not posted for this long is taken for dead.
_ALL_KEYS = 32_768  # The summaries in use share this much room, as far as the next two allow.
_MOST_KEYS, _FEWEST_KEYS = 4096, 64
_POSTED_SHARE, _FEWEST_POSTED = 32, 16  # Of each so many keys that a summary has room for, one is posted.


class RecentKeys(Summary):
    """A summary of this minute, and the heaviest keys of those before it. `on_begin` gets it at each first call."""

    def __init__(self, name: ListName, show_key: Callable[[Canonical], str], on_begin: Callable[[RecentKeys], None]):
        super().__init__(_FEWEST_KEYS)
        self.name = name
        self._show_key = show_key
        self._on_begin = on_begin
        self.forget()

    def forget(self) -> None:
        self.read(0, True)
        self._minutes: dict[int, Ranking] = {}  # Those that have ended, by their number.
        self._minute: int | None = None  # The one that is being counted.
        self._earlier_calls = 0  # Of all the minutes that have ended.
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_OVER + 1)  # A time, and the calls until then.

    def _begin(self) -> None:
        if not self._samples:
            self._samples.append((monotonic(), 0))
        self._on_begin(self)

    @property
    def is_empty(self) -> bool:
        return not self.calls and not self._minutes

    def ranking(self, now: float, most: int) -> Ranking:
        """For the reporting thread alone, since it also moves on to the next minute."""
        minute = int(now // 60)
        counted = minute if self._minute is None else self._minute
        counts, error, calls = self.read(most, counted != minute)
        shown: Counter[str] = Counter()
        for key, count in counts.items():
            shown[self._show_key(key)] += count
        latest = {counted: Ranking(shown, error, calls)} if calls else {}
        minutes = {number: each for number, each in (self._minutes | latest).items() if number > minute - MINUTES}
        self._samples.append((now, self._earlier_calls + calls))
        self._earlier_calls += calls if counted != minute else 0
        self._minutes = {number: each for number, each in minutes.items() if number != minute}
        self._minute = minute
        (start, before), (end, after) = self._samples[0], self._samples[-1]
        if self.is_empty:  # It may be long until the next report.
            self._samples.clear()
            self._minute, self._earlier_calls = None, 0
        return add_up(minutes.values(), most)._replace(per_second=(after - before) / max(end - start, 1))


class Tracker(fork.Forkable):
    """The thread runs only while there is something to report, so a parent that just forks workers has none."""

    store: weakref.ref[BaseStore]

    def __init__(self) -> None:
        self._lock = fork.lock()
        self._lists: weakref.WeakValueDictionary[ListName, RecentKeys] = weakref.WeakValueDictionary()
        self._poster = Chore("track", self._post_and_tidy)
        self.after_fork()
        fork.watch(self)

    def after_fork(self) -> None:
        """The parent reports what the parent counted."""
        self._author = Author(BOARD, os.urandom(12).hex())
        self._in_use: set[RecentKeys] = set()  # These outlive their limiters, which may last for one call.
        self._posting = threading.Lock()
        self._warn_once = WarnOnce()
        for recent in list(self._lists.values()):
            recent.forget()

    def list_for(self, name: ListName, show_key: Callable[[Canonical], str]) -> RecentKeys:
        with self._lock:
            return self._lists.get(name) or self._lists.setdefault(name, RecentKeys(name, show_key, self._note_use))

    def _note_use(self, recent: RecentKeys) -> None:
        with self._lock:
            self._in_use.add(recent)
            recent.capacity = self._room_for_each()
        at_exit(self._post_and_tidy)  # A script may end before its first post is due.
        if not self._poster.schedule(POST_EVERY):
            self._warn("no thread can be started")
            recent.forget()  # With nothing counted, the next call tries again.

    def _room_for_each(self) -> int:
        return max(_FEWEST_KEYS, min(_ALL_KEYS // max(len(self._in_use), 1), _MOST_KEYS))

    def _post_and_tidy(self) -> float | None:
        self.post(monotonic())
        with self._lock:
            self._in_use -= {recent for recent in list(self._in_use) if recent.is_empty or not self.store()}
            for recent in list(self._in_use):
                recent.capacity = self._room_for_each()
            return POST_EVERY if self._in_use else None

    def post(self, now: float) -> None:
        """A failure costs nothing but this post, since the next has all the counts again."""
        with self._posting:
            with self._lock:
                lists, most = list(self._in_use), max(self._room_for_each() // _POSTED_SHARE, _FEWEST_POSTED)
            post = {recent.name: recent.ranking(now, most) for recent in lists}
            if not post or not (store := self.store()):
                return
            try:
                self._author.post(store, encode(post), SHOWN_FOR)
            except Exception as error:  # A store may be the user's own.
                self._warn(str(error) if isinstance(error, StoreError) else repr(error))
            else:
                self._warn_once.rearm()

    def _warn(self, cause: str) -> None:
        self._warn_once("`tidegate top` will miss this process until it can post its counts again: %s", cause)


def tracker_of(store: BaseStore) -> Tracker:
    tracker = store.shared_instance(Tracker)
    tracker.store = weakref.ref(store)
    return tracker


def summaries_for(
    store: BaseStore, limiter: str, limits: LimitSet, show_key: Callable[[Canonical], str] | None, shadow: bool
) -> Summaries:
    tracker = tracker_of(store)

    @cache
    def list_for(rule: str, side: str) -> RecentKeys:
        return tracker.list_for(ListName(limiter, rule, side, shadow), show_key or show)

    summaries = Summaries((list_for(limit.rule, "admitted"), list_for(limit.rule, "refused")) for limit in limits)
    summaries.banned = lambda rule: list_for(rule, "banned")
    return summaries
