"""The calls that one event loop has under way to one server, sent together on one connection."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..base import Outage
from .script import Request, command
from .wire import Wire, silence

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from .pool import Pool

_BATCH = 32  # The server can work on one batch while the loop makes the next.
_MOST_SENT = 512  # The deadline runs from sending, so a long backlog of our own is no outage.


class Pipeline:
    """It ends when no call is left, so an idle loop holds no connection and can be closed at any time."""

    def __init__(self, pool: Pool, loop: asyncio.AbstractEventLoop) -> None:
        self._pool = pool
        self._loop = loop
        self._queued: deque[tuple[Request, asyncio.Future[Any]]] = deque()
        self._sent: deque[tuple[float, asyncio.Future[Any]]] = deque()
        self._sizes: deque[int] = deque()  # How many of those each command holds.
        self._flush_is_due = self._writing = self._ended = False
        self._opening: Future[Wire] | None = None
        self._timer = loop.call_later(pool.timeout, self._guarded, self._check)
        self._wire = pool.take()
        if self._wire:
            loop.add_reader(self._wire.socket.fileno(), self._guarded, self._read)
        else:
            self._opening = pool.open()
            self._opening.add_done_callback(self._announce)

    def submit(self, request: Request) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._queued.append((request, future))
        if not self._sent or len(self._queued) >= _BATCH:
            self._guarded(self._flush)
        elif not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._guarded, self._flush)
        return future

    def _guarded(self, step: Callable[[], object]) -> None:
        try:
            if not self._ended:
                step()
        except Exception as error:
            self._end()
            for _, future in (*self._sent, *self._queued):
                if not future.done():
                    future.set_exception(type(error)(*error.args) if isinstance(error, Outage) else error)

    def _announce(self, _: object) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self._guarded, self._connected)

    def _connected(self) -> None:
        if self._opening:
            self._wire, self._opening = self._opening.result(), None
            self._loop.add_reader(self._wire.socket.fileno(), self._guarded, self._read)
            self._flush()

    def _flush(self) -> None:
        self._flush_is_due = False
        if not (wire := self._wire):
            return
        batches: list[list[Request]] = []
        now, in_cluster = time.monotonic(), self._pool.in_cluster
        while self._queued and len(self._sent) < _MOST_SENT:
            request, future = self._queued.popleft()
            if future.cancelled():
                continue
            if batches and len(batches[-1]) < _BATCH and request.goes_with(batches[-1][0], in_cluster):
                batches[-1].append(request)
            else:
                batches.append([request])
            self._sent.append((now, future))
        if batches or wire.unsent:
            self._sizes += map(len, batches)
            wire.send(b"".join(map(command, batches)))
        if self._writing != bool(wire.unsent):
            self._writing = bool(wire.unsent)
            if self._writing:
                self._loop.add_writer(wire.socket.fileno(), self._guarded, self._flush)
            else:
                self._loop.remove_writer(wire.socket.fileno())
        if not self._sent:
            self._end()
            self._pool.idle.append(wire)

    def _read(self) -> bool:
        assert self._wire
        replies = self._wire.receive()
        if len(replies) > len(self._sizes):
            raise Outage("the server sent a reply to no request")
        for reply in replies:
            size = self._sizes.popleft()
            # An error that is not in a list is for them all: the script did not run.
            for answer in reply if type(reply) is list and len(reply) == size else [reply] * size:
                future = self._sent.popleft()[1]
                if not future.done():
                    future.set_result(answer)
        if self._queued or not self._sent:
            self._flush()
        return bool(replies)

    def _check(self) -> None:
        """The loop may have stalled and not the server, so it looks before it gives up."""
        left = timeout = self._pool.timeout
        if self._opening:
            if not self._opening.done():
                self._pool.keep(self._opening)
                raise silence(timeout)
            self._connected()
        elif (left := self._sent[0][0] + timeout - time.monotonic()) <= 0 and not self._read():
            raise silence(timeout)
        if not self._ended:
            self._timer = self._loop.call_later(max(left, 0.001), self._guarded, self._check)

    def _end(self) -> None:
        self._ended = True
        self._timer.cancel()
        del self._pool.pipelines[self._loop]
        if self._wire:
            self._loop.remove_reader(self._wire.socket.fileno())
            if self._writing:
                self._loop.remove_writer(self._wire.socket.fileno())
            self._wire = None
