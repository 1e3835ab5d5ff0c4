"""Limits for a Flask application, a blueprint or a view."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

import flask
from werkzeug.exceptions import HTTPException, default_exceptions

from .._core.errors import RateLimited
from .._http.exchange import KEY, Exchange, SyncBody, begin_exchange, exchange_of
from .._http.headers import Refusal, RequestRefused, as_text
from .._http.request import EnvironRequest, name_of
from .._http.request_limiter import Handler, Options, RequestLimiter, Source
from .._runtime.runtime import BLOCKING, Runtime, run_sync
from ._views import is_exempt

__all__ = ["install", "rate_limit"]

_View = TypeVar("_View", bound=Callable[..., Any])
_UNENDED = "tidegate.unended"  # In the environ: an exchange that this module made, and has yet to end.

_unchecked: weakref.WeakSet[Any] = weakref.WeakSet()  # Limited views, until the next request.


class _FlaskRequest(EnvironRequest):
    async_to_sync = staticmethod(lambda function: flask.current_app.ensure_sync(function))

    @property
    def route(self) -> str:
        return str(self.native.url_rule or "")

    @property
    def user(self) -> str | None:
        has_flask_login = hasattr(flask.current_app, "login_manager") and "flask_login" in sys.modules
        logged_in = name_of(sys.modules["flask_login"].current_user) if has_flask_login else None
        return name_of(flask.g.get("user")) or logged_in or super().user

    def has_user_now(self) -> bool:
        return flask.has_app_context() and name_of(flask.g.get("user")) is not None

    def param(self, name: str) -> object:
        return (self.native.view_args or {}).get(name)


def rate_limit(limiter_or_policy: Source, **options: Unpack[Options]) -> Callable[[_View], _View]:
    """Limit a view, sync or async. It goes below the route's decorator."""
    limiter = RequestLimiter(limiter_or_policy, options)

    def decorate(view: _View) -> _View:
        if isinstance(view, flask.Blueprint):
            view.before_request(functools.partial(_refusal_by_default, limiter))
            return view

        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            if (refusal := _refusal_by(limiter)) is not None:
                return refusal
            return flask.current_app.ensure_sync(view)(*args, **kwargs)

        _unchecked.add(limited)
        flask.request_started.connect(_refuse_misplaced_decorators)
        return cast(_View, limited)

    return decorate


def install(
    app_or_blueprint: flask.Flask | flask.Blueprint, limiter_or_policy: Source, **options: Unpack[Options]
) -> None:
    """Limit every route of an application or a blueprint, but for static files and views that are `exempt`.

    It is a `before_request` function: with `key="user"`, call it after you register any that authenticate the user.
    """
    app_or_blueprint.before_request(functools.partial(_refusal_by_default, RequestLimiter(limiter_or_policy, options)))


def _refusal_by_default(limiter: RequestLimiter) -> Any:
    app, request = flask.current_app, flask.request
    blueprints = [app.blueprints[name] for name in request.blueprints]
    owner = blueprints[0] if blueprints else app
    is_static = owner.has_static_folder and (request.endpoint or "").rpartition(".")[2] == "static"
    view = app.view_functions.get(request.endpoint or "")
    method = getattr(getattr(view, "view_class", None), request.method.lower(), None)
    return _refusal_by(limiter, is_exempted=is_static or any(map(is_exempt, [view, method, *blueprints])))


def _refusal_by(limiter: RequestLimiter, is_exempted: bool = False) -> Any:
    """The response, if the request is refused. It is not raised, since a decorator above may catch errors."""
    request = _FlaskRequest(flask.request.environ, flask.request)
    refusal = run_sync(limiter.check(BLOCKING, request, _exchange(), is_exempted))
    return _response_for(refusal) if refusal else None


class _FlaskRefusal(RequestRefused, HTTPException):
    """An extension that answers errors in Flask's place, as Flask-RESTful does, sends its response as it is."""

    def __init__(self, refusal: Refusal) -> None:
        RequestRefused.__init__(self, refusal)
        self.response = flask.Response(refusal.body, refusal.status, as_text(refusal.headers))


def _response_for(refusal: Refusal) -> Any:
    """The application's handler for that status makes it. A handler for all errors does not."""
    response = _FlaskRefusal(refusal).response
    kind: Any = default_exceptions[refusal.status]
    if refusal.is_custom or not (shape := _handlers_for(refusal.status).get(kind)):
        return response
    return flask.current_app.ensure_sync(shape)(kind(response=response, retry_after=refusal.wait))


def _handlers_for(status: int | None) -> dict[type[Exception], Any]:
    """This request's handlers for the errors with that status. The innermost blueprint's come first."""
    handlers = flask.current_app.error_handler_spec
    return dict(ChainMap(*[handlers[name][status] for name in (*flask.request.blueprints, None)]))


def handler_for(runtime: Runtime, native: Any) -> Handler:
    return Handler(_FlaskRequest(native.environ, native), _exchange(), _FlaskRefusal)


def _exchange() -> Exchange:
    environ = flask.request.environ
    if not (exchange := exchange_of(environ)):
        exchange = environ[_UNENDED] = begin_exchange(environ)
        flask.after_this_request(_add_headers)
        _see_responses()
    return exchange


@functools.cache
def _see_responses() -> None:
    """Not at import, since each receiver slows every request down, and the WSGI middleware needs neither."""
    flask.request_finished.connect(_conclude)
    flask.request_tearing_down.connect(_end)


def _handle_user_exception(app: flask.Flask, *arguments: Any) -> Any:
    """Answers a view's `RateLimited`. The decorator never meets the application, so it can register no handler."""
    if isinstance(error := arguments[-1], RateLimited):
        has_handler = any(issubclass(kind, RateLimited) and isinstance(error, kind) for kind in _handlers_for(None))
        if isinstance(error, RequestRefused) or not has_handler:
            return _response_for(_exchange().refusal_for(error))
    return _ask_handlers(app, *arguments)


_ask_handlers: Any = flask.Flask.handle_user_exception
flask.Flask.handle_user_exception = _handle_user_exception  # type: ignore[method-assign, assignment]


def _add_headers(response: flask.Response) -> flask.Response:
    own = list(response.headers)
    response.headers.extend(flask.request.environ[KEY].with_headers(own, is_text=True)[len(own) :])
    return response


def _refuse_misplaced_decorators(app: flask.Flask, **_: object) -> None:
    views = list(app.view_functions.values())
    for limited in list(_unchecked):
        if limited.__wrapped__ in views and limited not in views:
            raise RuntimeError(f"@rate_limit does not limit {limited.__name__}; put it below the route's decorator")
        _unchecked.discard(limited)
    flask.request_started.disconnect(_refuse_misplaced_decorators)


def _conclude(app: flask.Flask, response: flask.Response, **_: object) -> None:
    """By now no `after_request` function can change the status."""
    environ = flask.request.environ
    if exchange := environ.get(_UNENDED):
        run_sync(exchange.settle(BLOCKING, response.status_code))
        if response.is_streamed and (exchange.leases or response.content_length is None):  # It may yet take a lease.
            response.response = SyncBody(response.response, environ.pop(_UNENDED))
        else:
            run_sync(exchange.release(BLOCKING))


def _end(app: flask.Flask, **_: object) -> None:
    """It runs even for a request that got no response, as when its error is propagated."""
    if exchange := flask.request.environ.pop(_UNENDED, None):
        run_sync(exchange.close(BLOCKING, None))
