"""Refusing from inside a Starlette or FastAPI application, where its own handler for 429 may shape the response."""

import inspect
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException, WebSocketException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.websockets import WebSocketState

from .._core.decision import Decision
from .._http.exchange import KEY, Exchange, exchange_of
from .._http.headers import Refusal, RequestRefused, as_text
from .._http.request_limiter import Handler, RequestLimiter
from .._http.rule_set import DECISION
from .._runtime.runtime import Runtime
from ._scope import POLICY_VIOLATION, Scope, ScopeRequest, pass_by_address


class StarletteRefusal(RequestRefused):
    """With this class, the response is the refusal as it stands."""


class _RefusalForHandlers(StarletteRefusal, HTTPException):
    def __init__(self, refusal: Refusal) -> None:
        HTTPException.__init__(self, refusal.status, headers=refusal.bodiless_headers())
        StarletteRefusal.__init__(self, refusal)


class _MessageRefusal(RequestRefused, WebSocketException):
    def __init__(self, refusal: Refusal) -> None:
        WebSocketException.__init__(self, POLICY_VIOLATION, "Too Many Requests")
        RequestRefused.__init__(self, refusal)


def error_for(refusal: Refusal) -> StarletteRefusal:
    return StarletteRefusal(refusal) if refusal.is_custom else _RefusalForHandlers(refusal)


async def respond(connection: HTTPConnection, error: Any) -> Response:
    return Response(error.refusal.body, error.refusal.status, dict(as_text(error.refusal.headers)))


async def shaped(shape: Any, scope: Scope, refusal: Refusal) -> Any:
    """What the application's own exception handler makes of a refusal by middleware."""
    response = await run_in_threadpool(shape, Request(scope), error_for(refusal))
    return await response if inspect.isawaitable(response) else response


def pass_first(limiter: RequestLimiter, connection: Any, group: object = None) -> Decision | None:
    """`pass_by_address`, inside middleware that has charged nothing and has no options."""
    scope = connection.scope
    exchange = scope.get(KEY)
    if not exchange or exchange.passed or exchange.clients or exchange.has_responded:
        return None
    exchange.passed = passed = pass_by_address(limiter, scope, scope.get("app"), group)
    return passed[DECISION] if passed else None


def handler_for(runtime: Runtime, connection: Any) -> Handler:
    scope, exchange = connection.scope, exchange_of(connection)
    request = ScopeRequest(scope, scope.get("app"))
    request.native = connection
    by_class, _ = scope.get("starlette.exception_handlers", ({}, {}))
    by_class.setdefault(StarletteRefusal, respond)  # As `install` does.
    is_message = getattr(connection, "application_state", None) is WebSocketState.CONNECTED
    cure = None if exchange else "tidegate.web.fastapi.install(app), or RateLimitMiddleware"
    return Handler(request, exchange or Exchange(), _MessageRefusal if is_message else error_for, cure, is_message)
