"""A client middleware that paces aiohttp 3.12 and later. A response's decision is `response.tidegate`."""

import functools
import weakref
from typing import Any, Unpack, cast

from aiohttp import BytesPayload, ClientHandlerType, ClientRequest, ClientResponse

from .._runtime.runtime import ASYNC
from ._hints import plain_headers
from ._pacer import ClientOptions, LimiterOption, PacedRequest, Pacer, Sender

__all__ = ["Middleware"]


class _AiohttpSender(Sender):
    def __init__(self, request: ClientRequest, handler: ClientHandlerType) -> None:
        super().__init__(request, request.url.raw_host or "", isinstance(request.body, bytes | BytesPayload))
        self._handler = handler

    async def send(self) -> tuple[int, dict[str, str], ClientResponse]:
        self._earlier_response = self.request.response
        response = await self._handler(self.request)
        return response.status, plain_headers(response.headers), response

    def was_sent(self, error: BaseException | None) -> bool:
        """aiohttp gives a request a new response as soon as it has written the headers."""
        return self.request.response is not self._earlier_response

    async def read(self, response: ClientResponse) -> bytes:
        return await response.read()

    async def discard(self, response: ClientResponse) -> None:
        response.release()


class Middleware:
    """Paces each request, by host unless given a `key`. List it last, so that it sees other middlewares' retries."""

    def __init__(self, limiter: LimiterOption = None, **options: Unpack[ClientOptions]) -> None:
        self._pacer = Pacer(ASYNC, limiter, options)

    async def __call__(self, request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        paced = PacedRequest(self._pacer, _AiohttpSender(request, handler))
        response: ClientResponse = await paced.send()
        backend, decision, kept = paced.backend, paced.charge.decision, weakref.ref(paced)
        vars(response)["tidegate"] = decision
        if not (response.connection and backend.has_leases):
            await paced.close()
            return response

        def release() -> None:
            if ASYNC.loop():  # The garbage collector may call this after the loop has ended.
                ASYNC.spawn(each.close() if (each := kept()) else backend.release(ASYNC, decision))

        response.connection.add_callback(release)
        # The connection keeps an unfinished response alive, so its leases would be renewed for ever if the caller
        # dropped it. The caller gets a second object with the same state, and only that keeps them renewed.
        kind: type = type(response)
        twin = object.__new__(_twin_class(kind))
        twin.__dict__, twin._paced = vars(response), paced
        return cast(ClientResponse, twin)


@functools.cache
def _twin_class(kind: type) -> Any:
    return type(kind.__name__, (kind,), {"__slots__": ("_paced",), "__del__": lambda self: None})
