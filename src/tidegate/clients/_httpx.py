"""The transports for httpx and httpx2, which are alike but share no classes."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar, Unpack

from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from ._pacer import ClientOptions, LimiterOption, PacedRequest, Pacer, Sender

_Inner = TypeVar("_Inner")


class _HttpxSender(Sender):
    never_sent = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol", "InvalidURL")

    def __init__(self, library: Any, runtime: Runtime, transport: Any, request: Any) -> None:
        super().__init__(request, request.url.raw_host.decode(), isinstance(request.stream, library.ByteStream))
        self._library, self._runtime, self._transport = library, runtime, transport
        self.read_timeout = request.extensions.get("timeout", {}).get("read")

    def content(self) -> tuple[str, Mapping[str, str], bytes]:
        request = self.request
        return request.url.path, _plain(request.headers), request.read() if self.can_replay else b""

    async def send(self) -> tuple[int, dict[str, str], Any]:
        if self._runtime is ASYNC:
            response = await self._transport.handle_async_request(self.request)
        else:
            response = self._transport.handle_request(self.request)
        return response.status_code, _plain(response.headers), response

    async def read(self, response: Any) -> bytes:
        if response.is_closed:
            return bytes(response.content)
        raw = self._library.Response(200, stream=response.stream)
        data = await self._runtime.pick(raw.read, raw.aread)()
        response.stream = self._library.ByteStream(data)
        return _decoded(self._library, response.headers, data)

    async def discard(self, response: Any) -> None:
        await self._runtime.pick(response.close, response.aclose)()


def _decoded(library: Any, headers: Mapping[str, str], raw: bytes) -> bytes:
    encoding = {"content-encoding": headers.get("content-encoding", "").encode()}
    try:
        return bytes(library.Response(200, headers=encoding, content=raw).content)
    except library.DecodingError:  # The caller meets it too.
        return b""


def _plain(headers: Any) -> dict[str, str]:
    """The library's own `items` takes three times as long. It is needed only to join a header that is repeated."""
    raw = headers.raw
    plain = {name.decode("latin-1").lower(): value.decode("utf-8", "replace") for name, value in raw}
    return plain if len(plain) == len(raw) else dict(headers.items())


@functools.cache
def _watched_stream(library: Any) -> Any:
    class WatchedStream(library.SyncByteStream, library.AsyncByteStream):  # type: ignore[misc]
        """Shows the body to the reader, and closes the call when the response ends."""

        def __init__(self, response: Any, paced: PacedRequest) -> None:
            self._stream, self._paced = response.stream, paced
            self._compressed: list[bytes] = []
            is_kept = paced.is_model and "content-encoding" in paced.headers
            self._feed = self._compressed.append if is_kept else paced.feed
            paced.note_reading(False)

        async def _at_end(self) -> None:
            if self._compressed:
                self._paced.feed(_decoded(library, self._paced.headers, b"".join(self._compressed)))
            await self._paced.close()

        def __iter__(self) -> Iterator[bytes]:
            return self._paced.watch(self._stream, self._feed)

        def __aiter__(self) -> AsyncIterator[bytes]:
            self._pieces: AsyncIterator[bytes] = aiter(self._stream)
            return self

        async def __anext__(self) -> bytes:
            self._paced.note_reading(True)
            self._feed(piece := await anext(self._pieces))
            self._paced.note_reading(False)
            return piece

        def close(self) -> None:
            try:
                self._stream.close()
            finally:
                run_sync(self._at_end())

        async def aclose(self) -> None:
            try:
                await self._stream.aclose()
            finally:
                await self._at_end()

    return WatchedStream


def _check_library(value: object, library: Any) -> None:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    for other in packages & {"httpx", "httpx2"} - {library.__name__}:
        for_sdks = ", or tidegate.clients.llm for the OpenAI and Anthropic SDKs" if other == "httpx2" else ""
        raise TypeError(
            f"this is for {library.__name__}, but got a {type(value).__name__} of {other}; "
            f"use tidegate.clients.{other}{for_sdks}"
        )


class _Paced(Generic[_Inner]):
    _library: Any
    _runtime: ClassVar[Runtime]
    _pacer_class: ClassVar[type[Pacer]] = Pacer
    _client_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(
        self, limiter: LimiterOption = None, *, transport: _Inner | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._pacer = self._pacer_class(self._runtime, limiter, options)
        _check_library(transport, self._library)
        self._route: Callable[[Any], Any] = lambda url: transport
        self._transports: list[Any] = [transport]
        if transport is None:
            # A client that is given a transport ignores the environment's proxies, so one that is not picks the way.
            kind = self._library.AsyncClient if self._runtime is ASYNC else self._library.Client
            client = kind(**self._client_options)
            self._route = client._transport_for_url
            self._transports = list(filter(None, [client._transport, *client._mounts.values()]))

    async def _exchange(self, request: Any) -> Any:
        if not isinstance(request, self._library.Request):
            _check_library(request, self._library)
        paced = self._pacer.begin(_HttpxSender(self._library, self._runtime, self._route(request.url), request))
        response = await paced.send()
        response.extensions["tidegate"] = paced.charge.decision
        if paced.is_final and paced.is_model:  # The SDKs would try again, some after as long a wait as they are told.
            response.headers["x-should-retry"] = "false"
        if response.is_closed:
            if paced.is_model:
                paced.feed(response.content)
            await paced.close()
        elif paced.is_model or paced.backend.has_leases:
            response.stream = _watched_stream(self._library)(response, paced)
        return response


class PacedTransport(_Paced[_Inner]):
    _runtime = BLOCKING

    def handle_request(self, request: Any) -> Any:
        return run_sync(self._exchange(request))

    def close(self) -> None:
        for transport in self._transports:
            transport.close()


class AsyncPacedTransport(_Paced[_Inner]):
    _runtime = ASYNC

    async def handle_async_request(self, request: Any) -> Any:
        return await self._exchange(request)

    async def aclose(self) -> None:
        for transport in self._transports:
            await transport.aclose()


def pace_client(client: Any, blocking: Any, asynchronous: Any, limiter: LimiterOption, options: ClientOptions) -> None:
    """Puts a transport of one of these two classes in front of whichever one the client picks for each request."""
    library = blocking._library
    _check_library(client, library)
    if not isinstance(client, library.Client | library.AsyncClient):
        raise TypeError(f"expected a Client or an AsyncClient of {library.__name__}, not {type(client).__name__}")
    kind = blocking if isinstance(client, library.Client) else asynchronous
    paced = kind(limiter, transport=client._transport, **options)
    paced._route, client._transport_for_url = client._transport_for_url, lambda url: paced
    client._pacer = paced._pacer
