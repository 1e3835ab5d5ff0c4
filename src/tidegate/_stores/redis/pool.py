"""The connections to one server. A thread takes one for each call; an event loop's calls share one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from ..base import Outage
from .pipeline import Pipeline
from .wire import Wire, silence

if TYPE_CHECKING:
    import asyncio

    from .script import Request


class Pool:
    """To drop its connections, replace it: those in use come back to the old one, and are closed with it."""

    def __init__(self, connect: Callable[[], Wire], timeout: float, in_cluster: bool) -> None:
        self.timeout = timeout
        self.in_cluster = in_cluster
        self.idle: list[Wire] = []
        self.pipelines: dict[asyncio.AbstractEventLoop, Pipeline] = {}
        self._connect = connect
        self._turn = threading.RLock()
        self._failure: tuple[type[Outage], str] | None = None

    def take(self) -> Wire | None:
        try:
            while (wire := self.idle.pop()).is_stale():
                pass
        except IndexError:
            return None
        return wire

    def open(self) -> Future[Wire]:
        """Connects in a thread, since a name lookup keeps no deadline."""
        opening: Future[Wire] = Future()

        def run() -> None:
            try:
                opening.set_result(self._connect())
            except Exception as error:
                opening.set_exception(error)

        threading.Thread(target=run, name="tidegate-connect", daemon=True).start()
        return opening

    def keep(self, opening: Future[Wire]) -> None:
        """Saves a connection that came too late for its caller."""
        opening.add_done_callback(lambda _: self.idle.extend([] if opening.exception() else [opening.result()]))

    def ask(self, data: bytes) -> Any:
        wire = self.take()
        wire, deadline = (wire, time.monotonic() + self.timeout) if wire else self._wait_for_wire()
        reply = wire.ask(data, deadline, self.timeout)
        self.idle.append(wire)
        return reply

    def _wait_for_wire(self) -> tuple[Wire, float]:
        """Threads connect one at a time, or a crowd of them would make each other late and a sound server look down.

        The deadline starts with a thread's turn. If one fails, those who are queued fail with it.
        """
        last_failure = self._failure
        with self._turn:
            if (failure := self._failure) and failure is not last_failure:
                raise failure[0](failure[1])
            deadline = time.monotonic() + self.timeout
            try:
                return self.take() or self._await(self.open()), deadline
            except Outage as outage:
                self._failure = type(outage), str(outage)
                raise

    def _await(self, opening: Future[Wire]) -> Wire:
        try:
            return opening.result(self.timeout)
        except TimeoutError:
            self.keep(opening)
            raise silence(self.timeout) from None

    def ask_async(self, loop: asyncio.AbstractEventLoop, request: Request) -> asyncio.Future[Any]:
        if not (pipeline := self.pipelines.get(loop)):
            for other in list(self.pipelines):
                if other.is_closed():
                    self.pipelines.pop(other, None)
            pipeline = self.pipelines[loop] = Pipeline(self, loop)
        return pipeline.submit(request)
