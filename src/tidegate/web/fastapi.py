"""A dependency that limits FastAPI routes."""

from typing import Any, Unpack, cast

from fastapi import FastAPI
from starlette.requests import HTTPConnection

from .._core.decision import Decision
from .._http.exchange import KEY, Exchange
from .._http.request_limiter import NO_RULES, Options, RequestLimiter, Source
from .._runtime.runtime import ASYNC
from ._scope import ScopeRequest, document_refusals
from ._starlette import StarletteRefusal, error_for, pass_first, respond
from ._views import Exemptions, is_exempt
from .asgi import RateLimitMiddleware

__all__ = ["RateLimit", "install"]

_GROUP = "dependencies"


class RateLimit:
    """For `Depends`, on a route, a router or the application. Its value is that of `decision_of`."""

    def __init__(self, limiter_or_policy: Source, **options: Unpack[Options]) -> None:
        self._limiter = RequestLimiter(limiter_or_policy, options)

    async def __call__(self, connection: HTTPConnection) -> Decision | None:
        scope = connection.scope
        if not (exchange := scope.get(KEY)) or StarletteRefusal not in scope["app"].exception_handlers:
            raise RuntimeError("RateLimit needs tidegate.web.fastapi.install(app)")
        if decision := pass_first(self._limiter, connection, _GROUP):
            return decision
        request = ScopeRequest(scope, scope["app"])
        request.native = connection
        if Exemptions.exist or not self._limiter.pass_at_once(request, exchange, _GROUP):
            is_exempted = Exemptions.exist and self._passes_by(scope["app"], scope.get("endpoint"))
            if refusal := await self._limiter.check(ASYNC, request, exchange, is_exempted, group=_GROUP):
                raise error_for(refusal)
        return cast(Exchange, exchange).decision(None)

    def _passes_by(self, app: FastAPI, endpoint: object) -> bool:
        """An exempt view is taken out of the application's own dependencies, but not those of a router or a route."""
        return is_exempt(endpoint) and any(each.dependency is self for each in app.router.dependencies)


def install(app: FastAPI) -> None:
    """Ready an application for `RateLimit`: its headers, its refusals, and the 429s in its OpenAPI."""
    app.add_middleware(RateLimitMiddleware, NO_RULES)  # A dependency cannot reach every response, or see it end.
    app.add_exception_handler(StarletteRefusal, respond)

    def is_limited(route: Any, method: str) -> bool:
        if any(not limit._passes_by(app, route.endpoint) for limit in _limits_in(getattr(route, "dependant", None))):
            return True
        # Middleware is made, and adds its own 429s, at the first request. The schema may be asked for before that.
        added: list[Any] = [] if app.middleware_stack else app.user_middleware
        made = [each.cls(app.router, *each.args, **each.kwargs) for each in added if each.cls is RateLimitMiddleware]
        return any(each._may_limit(route, method) for each in made)

    document_refusals(app, is_limited)


def _limits_in(dependant: Any) -> list[RateLimit]:
    if not dependant:
        return []
    own = [dependant.call] if isinstance(dependant.call, RateLimit) else []
    return own + [limit for each in dependant.dependencies for limit in _limits_in(each)]
