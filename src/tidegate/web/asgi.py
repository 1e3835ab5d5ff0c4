"""Middleware for any ASGI application."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from typing import Any, TypeAlias, Unpack, cast

from .._core.errors import RateLimited
from .._http.addresses import Recent
from .._http.exchange import KEY, SERVER_ERROR, Exchange, exchange_of
from .._http.headers import Refusal, as_text
from .._http.request_limiter import Options, RequestLimiter, Source
from .._runtime import background
from .._runtime.loops import Timer, current_loop
from .._runtime.runtime import ASYNC
from ._scope import (
    POLICY_VIOLATION,
    ScopeRequest,
    application,
    document_refusals,
    each_route,
    is_starlette,
    pass_by_address,
)
from ._views import Exemptions, hook_frameworks, is_exempt

__all__ = ["RateLimitMiddleware"]


_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[_Message]]
_Send: TypeAlias = Callable[[_Message], Awaitable[None]]
_App: TypeAlias = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_SLOW_UPLOAD = 0.02  # Seconds.
_RESPONSE_STARTS = {"http.response.start", "websocket.accept", "websocket.http.response.start"}


class RateLimitMiddleware:
    """Limits HTTP requests and WebSocket handshakes, by client address unless told otherwise."""

    def __init__(self, app: _App, limiter_or_policy: Source, **options: Unpack[Options]) -> None:
        self.app = app
        self._limiter = RequestLimiter(limiter_or_policy, options)
        self._has_had_request = False
        self._must_check = True
        self._views: Recent[object, object] = Recent(4096)
        document_refusals(application(app), self._may_limit)

    def _at_first_request(self, request: ScopeRequest) -> None:
        """Under `add_middleware`, the application is not known before."""
        if (app := request.native.get("app")) is not application(self.app):
            document_refusals(app, self._may_limit)
        _answer_errors_in(application(self.app), request.native)
        if (self._limiter.uses("route") or self._limiter.uses("param")) and not request.knows_routes():
            raise RuntimeError(
                'the middleware cannot see this application\'s routes, so a "route" or "param" key would be the same '
                'for all; in Litestar, list it under middleware=, and elsewhere use "path" or a key function'
            )
        self._has_had_request = True
        self._must_check = not self._limiter.is_idle

    def _is_exempt(self, request: ScopeRequest) -> bool:
        """Finding the view is as slow as the framework's own routing, so it is done once for each path."""
        route = request.route_id(), request.source["type"], request.header("host")
        view = self._views.get(route)
        if view is None and (view := request.match().endpoint):
            self._views.keep(route, view, len(str(route)))
        return is_exempt(view)

    def _may_limit(self, route: Any, method: str) -> bool:
        return self._limiter.rules().may_limit(method, route.path_format) and not is_exempt(route.endpoint)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in {"http", "websocket"}:
            return await self.app(scope, receive, partial(_send_lifespan, send))
        if is_outermost := KEY not in scope:
            exchange = scope[KEY] = _AsgiExchange()
            exchange.receive = receive
            exchange.send = send
            receive = exchange.receive_until_gone
            send = exchange.send_with_headers
        else:
            exchange = scope[KEY]
        outcome = None
        try:
            if is_outermost and (passed := pass_by_address(self._limiter, scope, self.app)):
                exchange.passed = passed
            elif self._must_check:
                request = ScopeRequest(scope, self.app)
                if not self._has_had_request:
                    self._at_first_request(request)
                is_exempted = Exemptions.exist and self._is_exempt(request)
                if is_exempted or not self._limiter.pass_at_once(request, exchange):
                    if refusal := await self._limiter.check(ASYNC, request, exchange, is_exempted):
                        return await _refuse(self.app, refusal, scope, receive, send)
                    if exchange.places:
                        receive = _Upload(exchange, receive)
            await self.app(scope, receive, send)
        except RateLimited as error:
            await _answer(self.app, error, scope, receive, send)
        except Exception:
            # The client gets a 500, unless the application has a handler of last resort, which is outside this.
            outcome = None if _exception_handlers(self.app, scope).keys() & {Exception, SERVER_ERROR} else SERVER_ERROR
            raise
        finally:
            if is_outermost:
                scope.pop(KEY, None)
                if exchange.leases or exchange.unsettled:
                    await exchange.close(ASYNC, outcome)


class _AsgiExchange(Exchange):
    receive: _Receive
    send: _Send

    def send_with_headers(self, message: _Message) -> Awaitable[None]:
        """Not a coroutine, since most messages need none."""
        if message["type"] in _RESPONSE_STARTS:
            message = {**message}  # The application may send its own again.
            message["headers"] = self.with_headers(message.get("headers", ()))
            if self.unsettled:
                return self._send_after(self.settle(ASYNC, message.get("status", 101)), message)
        elif self.leases and message["type"] == "http.response.body" and not message.get("more_body"):
            # First, so that the client's next request finds the lease free.
            return self._send_after(self.release(ASYNC), message)
        return self.send(message)

    async def _send_after(self, step: Awaitable[None], message: _Message) -> None:
        await step
        await self.send(message)

    async def receive_until_gone(self) -> _Message:
        message = await self.receive()
        if self.leases and message["type"].endswith(".disconnect"):
            await self.release(ASYNC)
        return message


class _Upload:
    """A `receive` under which a request gives up its places for as long as a slow client is sending the body."""

    def __init__(self, exchange: Exchange, receive: _Receive) -> None:
        self._exchange, self._receive = exchange, receive
        self._timer: Timer | None = None
        self._is_out = self._is_complete = False

    async def __call__(self) -> _Message:
        if self._is_complete:
            return await self._receive()
        self._timer = self._timer or current_loop().call_later(_SLOW_UPLOAD, self._step_out)
        message = await self._receive()
        if not message.get("more_body"):
            self._is_complete = True
            self._timer.cancel()
            for place in self._exchange.places if self._is_out else ():
                if place in self._exchange.places:  # The response may begin during the wait for an earlier one.
                    await place.step_in(ASYNC)
        return message

    def _step_out(self) -> None:
        self._is_out = True
        for place in self._exchange.places:
            place.step_out()


async def _send_lifespan(send: _Send, message: _Message) -> None:
    if message["type"].startswith("lifespan.shutdown."):  # A server may end its process with no `atexit`.
        background.finish()
    await send(message)


def _exception_handlers(app: _App, scope: _Message) -> dict[object, Any]:
    """Those of a Starlette or FastAPI application."""
    inner = application(scope.get("app", app))
    return inner.exception_handlers if hasattr(inner, "user_middleware") else {}


async def _refuse(app: _App, refusal: Refusal, scope: _Message, receive: _Receive, send: _Send) -> None:
    shape = _exception_handlers(app, scope).get(refusal.status)
    if shape and scope["type"] == "http" and not refusal.is_custom:
        from ._starlette import shaped

        response = await shaped(shape, {"app": application(app), **scope}, refusal)
        await response(scope, receive, send)
    elif scope["type"] == "websocket" and "websocket.http.response" not in (scope.get("extensions") or ()):
        await send({"type": "websocket.close", "code": POLICY_VIOLATION})
    else:
        kind = "websocket.http.response" if scope["type"] == "websocket" else "http.response"
        await send({"type": f"{kind}.start", "status": refusal.status, "headers": refusal.headers})
        await send({"type": f"{kind}.body", "body": refusal.body})


async def _answer(app: _App, error: RateLimited, scope: _Message, receive: _Receive, send: _Send) -> None:
    """Ends a request whose handler has raised that. A body that has begun can only be broken off."""
    exchange: Exchange | None = scope.get(KEY)
    if exchange and not exchange.has_responded:
        await _refuse(app, exchange.refusal_for(error), scope, receive, send)
    elif exchange and scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": POLICY_VIOLATION})
    else:
        raise error


class _Answering:
    """It goes just inside the middleware with which a Starlette application makes a 500 of any error."""

    def __init__(self, app: _App) -> None:
        self.app = app

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        try:
            await self.app(scope, receive, send)
        except RateLimited as error:
            await _answer(self.app, error, scope, receive, send)


def _answer_errors_in(app: Any, scope: _Message) -> None:
    """A framework would make a 500 of a handler's `RateLimited` before the middleware saw it."""
    hook_frameworks()
    if hasattr(app, "build_middleware_stack"):
        outermost = app.middleware_stack = app.middleware_stack or app.build_middleware_stack()
        if hasattr(outermost, "app"):
            outermost.app = _Answering(outermost.app)
    elif hasattr(app, "error_handler_spec"):
        answer = app.error_handler_spec[None][None].setdefault(RateLimited, _answer_in_quart)
        for of_blueprint in app.error_handler_spec.values():  # Its handler for all errors would come first.
            of_blueprint[None].setdefault(RateLimited, answer)
    elif "route_handler" in scope:  # Litestar has already gathered this request's exception handlers.
        from litestar.utils.scope.state import ScopeState

        state: Any = ScopeState.from_scope(cast(Any, scope))
        for owner in (scope["app"], state):
            owner.exception_handlers.setdefault(RateLimited, _answer_in_litestar)
    elif hasattr(app, "asgi_router"):
        app.exception_handlers.setdefault(RateLimited, _answer_in_litestar)
    for route in each_route(app.routes if is_starlette(app) else ()):
        if getattr(route, "routes", None):
            _answer_errors_in(application(route.app), {})


async def _answer_in_quart(error: RateLimited) -> Any:
    import quart
    from werkzeug.exceptions import default_exceptions

    connection = quart.request if quart.has_request_context() else quart.websocket
    refusal = (exchange_of(connection) or Exchange()).refusal_for(error)
    response = quart.Response(refusal.body, refusal.status, dict(as_text(refusal.headers)))
    kind: Any = default_exceptions[refusal.status]
    for blueprint in () if refusal.is_custom else (*connection.blueprints, None):
        if shape := quart.current_app.error_handler_spec[blueprint][refusal.status].get(kind):
            return await quart.current_app.ensure_async(shape)(kind(response=response))
    return response


def _answer_in_litestar(request: Any, error: RateLimited) -> Any:
    from litestar import Response
    from litestar.exceptions import HTTPException

    refusal = (exchange_of(request) or Exchange()).refusal_for(error)
    shape = request.route_handler.resolve_exception_handlers().get(refusal.status)
    if shape and not refusal.is_custom:
        return shape(request, HTTPException(status_code=refusal.status, headers=refusal.bodiless_headers()))
    return Response(refusal.body, status_code=refusal.status, headers=dict(as_text(refusal.headers)))
