"""The connections to one server. A thread takes one for each call; an event loop's calls share one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from .pipeline import Pipeline
from .wire import Wire, silence

if TYPE_CHECKING:
    import asyncio


class Pool:
    """To drop its connections, replace it: those in use come back to the old one, and are closed with it."""

    def __init__(self, connect: Callable[[], Wire], timeout: float) -> None:
        self.timeout = timeout
        self.idle: list[Wire] = []
        self.pipelines: dict[asyncio.AbstractEventLoop, Pipeline] = {}
        self._connect = connect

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

    def ask(self, data: bytes, deadline: float) -> Any:
        if not (wire := self.take()):
            opening = self.open()
            try:
                wire = opening.result(deadline - time.monotonic())
            except TimeoutError:
                self.keep(opening)
                raise silence(self.timeout) from None
        reply = wire.ask(data, deadline, self.timeout)
        self.idle.append(wire)
        return reply

    def ask_async(self, loop: asyncio.AbstractEventLoop, data: bytes) -> asyncio.Future[Any]:
        if not (pipeline := self.pipelines.get(loop)):
            for other in list(self.pipelines):
                if other.is_closed():
                    self.pipelines.pop(other, None)
            pipeline = self.pipelines[loop] = Pipeline(self, loop)
        return pipeline.submit(data)
