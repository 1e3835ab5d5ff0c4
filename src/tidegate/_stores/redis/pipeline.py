"""An event loop's calls to one server. They share a connection and, where they can, a run of the script."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.clock import monotonic
from ..._core.errors import StoreError
from ..._runtime import background
from ..._runtime.loops import Loop, Promise, Timer, call_from_thread
from ..base import Busy, Outage, ReplyLost
from ..pool import NO_ANSWER, Pool
from ..shared import NO_TURN, afresh
from .script import BY_DIGEST, ScriptCall, pack_requests
from .shards import Shards
from .wire import Wire

_BATCH = 32  # The server can work on one batch while the loop makes the next.
_MOST_SENT = 512  # The rest wait here, where they can still be turned away.


def _answers(reply: Any, count: int) -> list[Any]:
    """An error that is not in a list is for them all: the script did not run."""
    return reply if type(reply) is list and len(reply) == count else [reply] * count


def _late_answer(wire: Any, number: int, place: int, count: int) -> Any:
    return _answers(wire.late_reply(number), count)[place]


class Pipeline:
    """It ends when no call is left, so an idle loop holds no connection and can be closed at any time."""

    def __init__(self, pool: Pool[Wire], shards: Shards, loop: Loop, on_end: Callable[[Loop], object]) -> None:
        self._on_end = on_end
        self._pool = pool
        self._shards = shards
        self._loop = loop
        self._queued: deque[ScriptCall] = deque()
        self._sent: deque[list[ScriptCall]] = deque()  # In batches, each of which is one run of a script.
        self._silent_since = 0.0  # The last reply, or the first request after it.
        self._unanswered = 0  # The requests that have been sent.
        self._flush_is_due = self._writing = self._ended = False
        self._wire: Wire | None = None
        self._timer: Timer | None = None
        if wire := pool.take_idle():
            self._use(wire)
        elif not background.start("connect", self._wait_for_wire):
            self._wait_for_wire()

    def _use(self, wire: Wire) -> None:
        self._wire = wire
        self._loop.add_reader(wire.socket.fileno(), self._guarded, self._read)
        self._timer = self._loop.call_later(self._pool.timeout, self._guarded, self._check_deadline)
        if self._queued:
            self._flush()

    def _wait_for_wire(self) -> None:
        """It blocks."""
        try:
            call_from_thread(self._loop, self._guarded, partial(self._use, self._pool.take()))
        except Exception as error:
            call_from_thread(self._loop, self._fail, afresh(error))

    def submit(self, request: ScriptCall) -> Promise[Any]:
        request.reply = Promise(self._loop)
        request.queued_at = monotonic()
        self._queued.append(request)
        if not self._sent or len(self._queued) == _BATCH:
            self._guarded(self._flush)
        elif not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._guarded, self._flush)
        return request.reply

    def _guarded(self, step: Callable[[], object]) -> None:
        """Runs a step. If that fails, so does every call in the pipeline."""
        try:
            if not self._ended:
                step()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if wire := self._wire:
            self._pool.discard(wire)
        self._end()
        for number, batch in enumerate(self._sent):
            for place, request in enumerate(batch):
                request.late_reply = partial(_late_answer, wire, number, place, len(batch))
                request.reply.resolve(error=afresh(error))
        unsent = Outage(*error.args) if isinstance(error, ReplyLost) else error
        for request in self._queued:
            request.reply.resolve(error=afresh(unsent))

    def _take_batches(self) -> list[list[ScriptCall]]:
        """It needs a connection, since making one shows how the keys are spread."""
        batches: list[list[ScriptCall]] = []
        batch: list[ScriptCall] = []
        home = last_home = None
        while self._queued and self._unanswered < _MOST_SENT:
            request = self._queued.popleft()
            if self._shards.is_split:
                try:
                    last_home, home = home, self._shards.home_of(request)
                except StoreError as mistake:
                    request.reply.resolve(error=afresh(mistake))
                    continue
            has_room = 0 < len(batch) < _BATCH and batch[0].how == request.how == BY_DIGEST
            if has_room and request.script is batch[0].script and home == last_home:
                batch.append(request)
            else:
                batch = [request]
                batches.append(batch)
            self._unanswered += 1
        return batches

    def _flush(self) -> None:
        self._flush_is_due = False
        if not (wire := self._wire):
            return
        was_idle, batches = not self._sent, self._take_batches()
        self._sent += batches
        if batches or wire.unsent:
            wire.send(b"".join(map(pack_requests, batches)))
        if was_idle:
            self._silent_since = monotonic()
        if self._writing != bool(wire.unsent):
            self._writing = bool(wire.unsent)
            if self._writing:
                self._loop.add_writer(wire.socket.fileno(), self._guarded, self._flush)
            else:
                self._loop.remove_writer(wire.socket.fileno())
        if not self._sent:
            self._end()
            self._pool.give_back(wire)

    def _read(self) -> None:
        assert self._wire
        replies = self._wire.receive()
        if len(replies) > len(self._sent):
            raise ReplyLost("the server sent a reply to no request")
        for reply in replies:
            batch = self._sent.popleft()
            self._unanswered -= len(batch)
            for request, answer in zip(batch, _answers(reply, len(batch)), strict=True):
                request.reply.resolve(answer)
        if self._queued or not self._sent:
            self._flush()
        if replies:
            self._silent_since = monotonic()
            self._turn_away()

    def _turn_away(self) -> None:
        """Each that is past its time, and that the last reply made no room for."""
        longest = self._pool.longest_wait
        while self._queued and self._silent_since - self._queued[0].queued_at > longest:
            self._queued.popleft().reply.resolve(error=Busy(NO_TURN % longest))

    def _check_deadline(self) -> None:
        """The loop may have stalled and not the server, so it looks before it gives up."""
        timeout = self._pool.timeout
        if (left := (since := self._silent_since) + timeout - monotonic()) <= 0:
            self._read()
            if self._silent_since == since:
                raise ReplyLost(NO_ANSWER % timeout)
        if not self._ended:
            self._timer = self._loop.call_later(max(left, 0.001), self._guarded, self._check_deadline)

    def _end(self) -> None:
        self._ended = True
        if self._timer:
            self._timer.cancel()
        self._on_end(self._loop)
        if self._wire:
            self._loop.remove_reader(self._wire.socket.fileno())
            if self._writing:
                self._loop.remove_writer(self._wire.socket.fileno())
            self._wire = None
