"""`SharedLine`: order among the processes that wait under one limiter name. FORMATS.md gives the format.

Each posts the heads of its queues on one blob, and a head does not ask the store while another's is ahead of it. Nobody
reads that blob until the head of the list of blocks, which every busy process follows anyway, says that it is in use.
"""

import hashlib
import heapq
import json
import os
import threading
import weakref
from operator import itemgetter
from typing import NamedTuple

from .._core.clock import steady_now
from .._core.errors import StoreError
from .._core.numbers import NEVER, SECOND
from .._runtime import background, fork
from .._runtime.runtime import Runtime
from .._stores import BaseStore
from .._stores.base import Blob
from .blocks.listing import BlockList
from .queues import Place, QueueName, WaitQueues

_LEASE_POLL = 50_000  # How often to look whether another process has released a lease.
_POST_LASTS, _REPOST_EVERY = 900_000, 400_000
_PATIENCE = 250_000  # For so long, equals race. Taking turns at each call would cost visits, and leave room unused.
_SHORTEST_PAUSE = 10_000
_ANNOUNCE_EVERY = 30 * SECOND  # Before the head of the list can expire.
_MOST_POSTED = 200  # Of one process's heads, in order.


class Bid(NamedTuple):
    """A head, as other processes see it. Times are the store's."""

    priority: int
    since: int  # NEVER while it may still be overtaken by its equals.
    due: int  # 0 if that is soon, or not known.


class SharedLine(fork.Forkable):
    def __init__(self, store: BaseStore, name: str, blocks: BlockList) -> None:
        self._queues = store.shared_instance(WaitQueues).by_name
        self._store, self._name, self._blocks = weakref.proxy(store), f"line:{name}", blocks
        self._chore = background.Chore("line", self._sync)
        self.after_fork()
        fork.watch(self)

    def after_fork(self) -> None:
        self._id, self._lock = os.urandom(6).hex(), threading.RLock()  # It is held during visits.
        self._due: dict[QueueName, int] = {}  # For the queues that have had to wait: when there will be room.
        self._posted: dict[QueueName, Bid] = {}
        self._rivals: dict[str, Bid] = {}  # The first of the others' in each line.
        self._seen_mark, self._has_posts = 0, False
        self._fresh_until = self._announced_at = 0

    @property
    def is_in_use(self) -> bool:
        return self._has_posts or self._blocks.head.line_mark != self._seen_mark or bool(self._due)

    def is_stale(self, has_waited: bool = False) -> bool:
        """Whether a call must wait for `refresh`. One with no sign of a rival has that done in the background."""
        if self._blocks.is_stale():
            return True
        late = steady_now() - self._fresh_until
        if late < 0 or not self.is_in_use:
            return False
        has_sign = has_waited or bool(self._rivals) or self._blocks.head.line_mark != self._seen_mark
        return has_sign or late > _PATIENCE or not self._chore.schedule()

    async def refresh(self, runtime: Runtime) -> None:
        """Under `shield`."""
        if self._blocks.is_stale():
            await self._blocks.refresh(runtime)
        if self.is_in_use:
            await self._blocks.run(runtime, lambda: self._sync(only_if_stale=True))

    def pause_for(self, name: QueueName, place: Place) -> int:
        """How long to leave it to a waiter of another process that is ahead, if any is."""
        rival = self._rivals.get(_digest(name)) if self._rivals else None
        if not rival or (rival.priority, rival.since) >= (place.priority, place.since or NEVER):
            return 0
        return max(rival.due - self._blocks.now(), self.poll_for(place))

    def poll_for(self, place: Place) -> int:
        """For a change whose time is not known. Room that is left to a waiter is idle for 4% of its wait at most."""
        waited = self._blocks.now() - place.since if place.since else 0
        return min(max(waited // 25, _SHORTEST_PAUSE), _LEASE_POLL) if self._rivals else _LEASE_POLL

    def note(self, name: QueueName, place: Place, wait: int | None = None) -> None:
        """That the place must wait or, with None, has left. Any change is posted in the background."""
        if wait is not None or name in self._due:
            now = self._blocks.now()
            place.since = place.since or now
            self._due[name] = min(now, self._due.get(name, 0)) if wait is None else now + wait
            bid, posted = self._bid(name), self._posted.get(name)
            if not (bid and posted) or bid[:2] != posted[:2] or bid.due > posted.due + _LEASE_POLL:
                self._chore.schedule(max(0, self._fresh_until - steady_now()) / SECOND)
                background.at_exit(self._leave)

    def _bid(self, name: QueueName) -> Bid | None:
        """None if the queue has lately not had to wait, or its head has not come for its turn, as in a blocked loop."""
        now, due, queue = self._blocks.now(), self._due.get(name, 0), self._queues.get(name)
        if not (head := queue and next(iter(queue.front.copy()), None)) or now > due + SECOND:
            return None
        is_overdue = head.since and max(now, due) > head.since + _PATIENCE
        return Bid(head.priority, head.since if is_overdue else NEVER, due if due > now + _LEASE_POLL else 0)

    def _sync(self, only_if_stale: bool = False) -> float | None:
        """Posts and reads, and gives the seconds until it must again. In an outage, order is each process's own."""
        with self._lock:
            if (began := steady_now()) < self._fresh_until and only_if_stale:
                return None
            mark, bids = self._blocks.head.line_mark, []
            for name in list(self._due):
                if bid := self._bid(name):
                    bids.append((bid, name))
                elif name not in self._queues or self._blocks.now() > self._due[name] + SECOND:
                    del self._due[name]
            self._posted = {name: bid for bid, name in heapq.nsmallest(_MOST_POSTED, bids, itemgetter(0))}
            try:
                self._store.update_blob(self._name, self._post)
                self._seen_mark = mark
                if self._posted and began > self._announced_at + _ANNOUNCE_EVERY:
                    self._blocks.change_head(lambda head: head._replace(line_mark=int.from_bytes(os.urandom(6))))
                    self._announced_at = began
            except (StoreError, ReferenceError):
                self._rivals = {}
            # A slow or crowded store is asked less often.
            pause = max(_SHORTEST_PAUSE if self._rivals else _LEASE_POLL, 10 * (steady_now() - began))
            self._fresh_until = steady_now() + min(pause, 4 * _LEASE_POLL)
            return _REPOST_EVERY / SECOND if self._due else None

    def _leave(self) -> None:
        if self._posted:
            self._sync()

    def _post(self, data: bytes | None, now: int) -> Blob | None:
        """A post that has become empty stays for its time, so one who waits at each call announces only once."""
        posts = {author: post for author, post in json.loads(data or "{}").items() if post[0] > now}
        self._has_posts, self._announced_at = bool(posts or self._posted), self._announced_at if posts else 0
        until, old = posts.pop(self._id, (0, {}))
        rivals = [
            (Bid(priority, since, min(due, end)), line)
            for end, bids in posts.values()
            for line, (priority, since, due) in bids.items()
        ]
        self._rivals = {line: bid for bid, line in sorted(rivals, reverse=True)}
        own = {_digest(name): list(bid) for name, bid in reversed(self._posted.items())}
        if own == old and (not own or until > now + _POST_LASTS - _REPOST_EVERY * 3 // 4):
            return None
        return Blob(json.dumps(posts | {self._id: [now + _POST_LASTS, own]}).encode(), _POST_LASTS / SECOND)


def _digest(name: QueueName) -> str:
    """Of the parts that are the same in every process."""
    return hashlib.sha256(repr([part for part in name if type(part) in (str, tuple)]).encode()).hexdigest()[:16]
