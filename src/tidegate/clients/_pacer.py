"""What the client adapters share: wait, send, heed the response, and perhaps send again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypedDict, TypeVar

from .._calls import Costs, Keys
from .._decision import Decision
from .._errors import StoreError
from .._limiter import Limiter, Timeout
from .._numbers import SECOND, duration, whole
from ._hints import BUSY, wanted_pause

Request = TypeVar("Request")
Response = TypeVar("Response")


class Options(TypedDict, total=False):
    key: Keys | Callable[[Any], Keys] | None
    cost: Costs | Callable[[Any], Costs]
    timeout: Timeout
    resend: int
    max_pause: float


class Pacer(Generic[Request, Response]):
    """A subclass says how to read its library's requests and responses."""

    blocking: ClassVar[bool]

    def __init__(
        self,
        limiter: Limiter,
        key: Keys | Callable[[Any], Keys] | None = None,
        cost: Costs | Callable[[Any], Costs] = 1,
        timeout: Timeout = None,
        resend: int = 0,
        max_pause: float = 300,
    ) -> None:
        if not isinstance(limiter, Limiter):
            raise TypeError(f"expected a Limiter, not {type(limiter).__name__}")
        self.limiter = limiter
        self._key, self._cost, self._timeout = self.host if key is None else key, cost, timeout
        self._resend = whole(resend, "resend", most=100)
        self._max_pause = duration(max_pause, "max_pause") / SECOND

    def host(self, request: Request) -> str:
        raise NotImplementedError

    def can_replay(self, request: Request) -> bool:
        raise NotImplementedError

    def read(self, response: Response) -> tuple[int, Mapping[str, str]]:
        raise NotImplementedError

    async def discard(self, response: Response) -> None:
        raise NotImplementedError

    async def send(self, request: Request, send: Callable[[Request], Any]) -> tuple[Response, Decision]:
        """The caller releases the decision once the response has ended."""
        key, cost = self.charge_of(request)
        for attempt in itertools.count():
            decision = await self.acquire(key, cost)
            try:
                response = send(request) if self.blocking else await send(request)
                status, headers = self.read(response)
                pause = wanted_pause(status, headers)
                again = status in BUSY and attempt < self._resend and pause <= self._max_pause
                again = again and self.can_replay(request)
                await self.back_off(key, pause or (2**attempt if again and "retry-after" not in headers else 0))
                if not again:
                    break
                await self.discard(response)
            except BaseException:
                await self.release(decision)
                raise
            await self.release(decision)
        return response, decision

    def charge_of(self, request: Request) -> tuple[Keys, Costs]:
        key, cost = self._key, self._cost
        return key(request) if callable(key) else key, cost(request) if callable(cost) else cost

    async def acquire(self, key: Keys, cost: Costs) -> Decision:
        if self.blocking:
            return self.limiter.acquire(key, cost, timeout=self._timeout)
        return await self.limiter.acquire_async(key, cost, timeout=self._timeout)

    async def back_off(self, key: Keys, pause: float) -> None:
        if pause := min(pause, self._max_pause):
            with suppress(StoreError):  # The response must not be lost to an outage, which is logged anyway.
                self.limiter.block(key, pause) if self.blocking else await self.limiter.block_async(key, pause)

    async def release(self, decision: Decision) -> None:
        with suppress(StoreError):
            self.limiter.release(decision) if self.blocking else await self.limiter.release_async(decision)
