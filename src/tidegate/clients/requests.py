"""An adapter that paces requests. A response's decision is `response.tidegate`."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Unpack
from urllib.parse import urlsplit

from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3.exceptions import DecodeError

from .._runtime.runtime import BLOCKING, run_sync
from ._hints import plain_headers
from ._pacer import ClientOptions, LimiterOption, PacedRequest, Pacer, Sender

__all__ = ["Adapter"]

_before_retry: ContextVar[Callable[[Any], None] | None] = ContextVar("before_retry", default=None)


class _RequestsSender(Sender):
    never_sent = ("ConnectTimeout", "InvalidSchema", "InvalidURL", "ConnectTimeoutError", "ClosedPoolError")

    def __init__(self, request: PreparedRequest, send: Callable[[], Response]) -> None:
        super().__init__(
            request, urlsplit(request.url or "").hostname or "", isinstance(request.body, bytes | str | None)
        )
        self._send = send

    async def send(self) -> tuple[int, dict[str, str], Response]:
        response = self._send()
        return response.status_code, plain_headers(response.headers), response

    async def read(self, response: Response) -> bytes:
        return response.content

    async def discard(self, response: Response) -> None:
        response.close()


def _pace_retry(paced: PacedRequest, refusal: Any) -> None:
    """With no refusal, urllib3 is handling the attempt's error."""
    if refusal:
        run_sync(paced.heed(refusal.status, plain_headers(refusal.headers), "", None))
        run_sync(paced.close())
    else:
        run_sync(paced.fail(sys.exception()))
    run_sync(paced.acquire())


@functools.cache
def _paced(kind: Any) -> Any:
    """urllib3 retries below the adapter, and sleeps before each."""

    def sleep(self: Any, response: Any = None) -> None:
        if pace := _before_retry.get():
            pace(response)
        kind.sleep(self, None if pace else response)

    return type(kind.__name__, (kind,), {"sleep": sleep, "__reduce__": lambda self: (_new_paced, (kind,), vars(self))})


def _new_paced(kind: Any) -> Any:
    return object.__new__(_paced(kind))


def _call_at_end(raw: Any, action: Callable[[], None]) -> None:
    """urllib3 gives its connection back however a response ends, unless the body cannot be decoded."""
    give_back, read = raw.release_conn, raw.stream

    def release_conn() -> None:
        give_back()
        action()

    def stream(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        try:
            yield from read(*args, **kwargs)
        except DecodeError:
            raw.close()
            release_conn()
            raise

    vars(raw).update(release_conn=release_conn, stream=stream)


class Adapter(BaseAdapter):
    """Paces each request, by host unless given a `key`, and sends it through `adapter`."""

    def __init__(
        self, limiter: LimiterOption = None, *, adapter: BaseAdapter | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        super().__init__()
        self._pacer = Pacer(BLOCKING, limiter, options)
        self._adapter = adapter or HTTPAdapter()
        if isinstance(self._adapter, HTTPAdapter):
            retry: Any = copy.copy(self._adapter.max_retries)
            retry.__class__ = _paced(retry.__class__)
            self._adapter.max_retries = retry

    def send(self, request: PreparedRequest, *args: Any, **kwargs: Any) -> Response:
        sender = _RequestsSender(request, functools.partial(self._adapter.send, request, *args, **kwargs))
        paced = PacedRequest(self._pacer, sender)
        token = _before_retry.set(functools.partial(_pace_retry, paced))
        try:
            response: Response = run_sync(paced.send())
        finally:
            _before_retry.reset(token)
        # Digest authentication sends again through `connection`.
        vars(response).update(tidegate=paced.charge.decision, connection=self)
        if paced.backend.has_leases and getattr(response.raw, "connection", None):
            _call_at_end(response.raw, lambda: run_sync(paced.close()))
        else:
            run_sync(paced.close())
        return response

    def close(self) -> None:
        self._adapter.close()
