"""Middleware for any WSGI application."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from .._core.errors import RateLimited
from .._http.exchange import KEY, SERVER_ERROR, Exchange, SyncBody
from .._http.headers import Refusal, as_text
from .._http.request import EnvironRequest
from .._http.request_limiter import Options, RequestLimiter, Source
from .._http.rule_set import Passed
from .._runtime.runtime import BLOCKING, run_sync
from ._views import hook_frameworks

__all__ = ["RateLimitMiddleware"]


class RateLimitMiddleware:
    """Limits requests, by client address unless told otherwise."""

    def __init__(self, app: WSGIApplication, limiter_or_policy: Source, **options: Unpack[Options]) -> None:
        self.app = app
        self._limiter = RequestLimiter(limiter_or_policy, options)
        self._limiter.check_blocking()
        hook_frameworks()
        if self._limiter.uses("param") or self._limiter.uses("route"):
            raise ValueError(
                'the WSGI middleware knows no "param" or "route" key: it runs before routing; '
                "use tidegate.web.flask.install, or Django's own RateLimitMiddleware"
            )

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if KEY in environ:
            environ[KEY].unfold()
            return self._answer(environ, start_response, environ[KEY])
        exchange = environ[KEY] = _WsgiExchange()
        exchange.start_response = start_response
        exchange.passed = self._pass_by_address(environ)
        try:
            body = self._answer(environ, exchange.start_with_headers, exchange)
        except BaseException as error:
            run_sync(exchange.close(BLOCKING, SERVER_ERROR if isinstance(error, Exception) else None))
            raise
        is_whole = exchange.has_length or isinstance(body, list)  # A stream may yet take a lease.
        return body if is_whole and not (exchange.leases or exchange.unsettled) else SyncBody(body, exchange)

    def _answer(self, environ: WSGIEnvironment, start_response: Any, exchange: Exchange) -> Iterable[bytes]:
        if not exchange.passed:
            request = EnvironRequest(environ, environ)
            is_passed = self._limiter.pass_at_once(request, exchange)
            if not is_passed and (refusal := run_sync(self._limiter.check(BLOCKING, request, exchange))):
                return _refuse(refusal, environ, start_response)
        try:
            body = self.app(environ, start_response)
        except RateLimited as error:
            return _answer_error(error, exchange, environ, start_response)
        if not exchange.has_responded and inspect.isgenerator(body):  # The application has yet to run.
            return _answering(body, exchange, environ, start_response)
        return body

    def _pass_by_address(self, environ: WSGIEnvironment) -> Passed | None:
        """`pass_at_once` for a request's first adapter, where the key is its peer. It saves making a request."""
        limiter = self._limiter
        shortcut = limiter.own_shortcut
        if not (shortcut and shortcut.is_by_address and limiter.is_plain and limiter.is_enabled):
            return None
        client = shortcut.clients.parse(environ.get("REMOTE_ADDR") or "")
        if client.may_forward or not client.ip or environ.get("REQUEST_METHOD") == "OPTIONS":
            return None
        return shortcut.take(client.key)


class _WsgiExchange(Exchange):
    start_response: StartResponse
    has_length = False

    def start_with_headers(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
        if self.unsettled:
            run_sync(self.settle(BLOCKING, int(status[:3])))
        headers = self.with_headers(headers, True)
        self.has_length = "content-length" in map(str.lower, dict(headers))
        return self.start_response(status, headers, exc_info) if exc_info else self.start_response(status, headers)


def _refuse(refusal: Refusal, environ: WSGIEnvironment, start_response: Any, *error: Any) -> list[bytes]:
    start_response(f"{refusal.status} {HTTPStatus(refusal.status).phrase}", as_text(refusal.headers), *error)
    return [] if environ.get("REQUEST_METHOD") == "HEAD" else [refusal.body]


def _answer_error(error: RateLimited, exchange: Exchange, environ: WSGIEnvironment, start_response: Any) -> list[bytes]:
    """Given the error, the server replaces a response that has begun or, if part of it is sent, raises the error."""
    details = [(type(error), error, error.__traceback__)] if exchange.has_responded else []
    return _refuse(exchange.refusal_for(error), environ, start_response, *details)


def _answering(body: Any, exchange: Exchange, environ: WSGIEnvironment, start_response: Any) -> Iterator[bytes]:
    try:
        yield from body
    except RateLimited as error:
        yield from _answer_error(error, exchange, environ, start_response)
