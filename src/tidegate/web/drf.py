"""A throttle for Django REST framework.

DRF makes a view object for each request, so the hooks that see the response are set on that. It imports the default
throttles while it imports `rest_framework.views`, which must therefore not be imported here.
"""

import json
from functools import partial
from typing import Any, Unpack

from rest_framework.exceptions import Throttled
from rest_framework.settings import api_settings
from rest_framework.throttling import BaseThrottle

from .._core.errors import RateLimited
from .._http.exchange import Exchange, begin_exchange, exchange_of
from .._http.headers import Refusal, RequestRefused
from .._http.request_limiter import Options, RequestLimiter, Source
from .._runtime.runtime import BLOCKING, run_sync
from ._django import DjangoRequest, end, end_with_error, keyed_by_user, no_error, response_for
from ._views import Exemptions, is_exempt, is_exempt_handler

__all__ = ["throttle"]

_GROUP = "throttles"


class _Throttle(BaseThrottle):  # type: ignore[misc]
    _limiter: RequestLimiter
    _wait: int | None = None

    def allow_request(self, request: Any, view: Any) -> bool:
        limiter, http = self._limiter, request._request
        exchange = exchange_for(view, http)
        ours = DjangoRequest(request, http)
        is_exempted = Exemptions.exist and _is_exempt_from_defaults(view, ours)
        if not is_exempted and limiter.pass_at_once(ours, exchange, _GROUP):
            return True
        if exchange.charges and not exchange.charges[-1].decision:  # DRF asks every throttle, even after a refusal.
            return True
        if not (refusal := run_sync(limiter.check(BLOCKING, ours, exchange, is_exempted, group=_GROUP))):
            return True
        error = error_for(view, refusal)
        if refusal.status != 429:
            raise error
        self._wait = refusal.wait
        return False

    def wait(self) -> int | None:
        return self._wait


def throttle(limiter: Source, **options: Unpack[Options]) -> type[Any]:
    """A class for `throttle_classes`. By default it is keyed by DRF's user, else by the address."""
    requests = keyed_by_user(limiter, options)
    requests.check_blocking()
    return type("Throttle", (_Throttle,), {"_limiter": requests})


def _is_exempt_from_defaults(view: Any, request: DjangoRequest) -> bool:
    if view.throttle_classes is not api_settings.DEFAULT_THROTTLE_CLASSES:
        return False
    handler = getattr(view, request.method.lower(), None)
    return is_exempt(view) or is_exempt_handler(handler) or is_exempt(getattr(request.match, "func", None))


def exchange_for(view: Any, http: Any) -> Exchange:
    """If there is none yet, it begins one that the view will end."""
    hooks: _Hooks = getattr(view, "_tidegate_hooks", None) or _Hooks(view, http)
    return hooks.exchange


class _Hooks:
    """They take the place of three methods of one view object."""

    def __init__(self, view: Any, http: Any) -> None:
        self._view = view
        self._http = http
        outer = exchange_of(http)
        self.exchange = outer or begin_exchange(http.META)
        self._ends_exchange = outer is None
        view._tidegate_hooks = self
        self._own_throttled, view.throttled = view.throttled, self._throttled
        self._own_handle, view.handle_exception = view.handle_exception, self._handle_exception
        if self._ends_exchange:
            self._own_finalize, view.finalize_response = view.finalize_response, self._finalize_response

    def _throttled(self, *args: Any, **kwargs: Any) -> None:
        """DRF calls it if any throttle has refused, which may not be one of ours."""
        try:
            self._own_throttled(*args, **kwargs)
        except Exception:
            run_sync(self.exchange.give_back_group(BLOCKING, _GROUP))
            raise

    def _finalize_response(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            response = self._own_finalize(*args, **kwargs)
        except BaseException:
            run_sync(self.exchange.close(BLOCKING, None))
            raise
        return run_sync(end(BLOCKING, self.exchange, response))

    def _handle_exception(self, error: Exception) -> Any:
        """A `RateLimited` for which the application's handler has no answer goes to it again, as `Throttled`."""
        try:
            try:
                return self._own_handle(error)
            except RateLimited as unhandled:
                refusal = self.exchange.refusal_for(unhandled)
                return _answer(self._view, self._own_handle, refusal, _DRFRefusal(refusal))
        except BaseException:
            if self._ends_exchange:
                run_sync(end_with_error(BLOCKING, self.exchange, self._http))
            raise


class _DRFRefusal(RequestRefused, Throttled):  # type: ignore[misc]
    def __init__(self, refusal: Refusal) -> None:
        Throttled.__init__(self, refusal.wait)
        RequestRefused.__init__(self, refusal)
        self.status_code = refusal.status


def error_for(view: Any, refusal: Refusal) -> RequestRefused:
    """It also has the view answer that error with the refusal, unless the application has its own way."""
    view.handle_exception = partial(_answer, view, view.handle_exception, refusal)
    return _DRFRefusal(refusal)


def _answer(view: Any, handle: Any, refusal: Refusal, error: Any) -> Any:
    response = handle(error)  # Which also rolls back the request's transaction.
    if refusal.is_custom:
        return response_for(refusal)
    # Another throttle may have asked for a longer wait.
    if type(error) in (Throttled, _DRFRefusal) and error.wait == refusal.wait and _has_default_handling(view):
        response.data = json.loads(refusal.body)
        if getattr(getattr(view.request, "accepted_renderer", None), "format", None) == "json":
            response.content_type = "application/problem+json"
    return no_error(response)


def _has_default_handling(view: Any) -> bool:
    steps = view.get_exception_handler(), type(view).handle_exception, type(view).throttled
    return all(getattr(step, "__module__", None) == "rest_framework.views" for step in steps)
