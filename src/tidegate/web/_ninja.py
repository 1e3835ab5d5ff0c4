"""Seeing a ninja operation's response, and refusing through its API's exception handlers.

Ninja calls a throttle without awaiting it and never shows it the response, so `install` wraps four of its methods.
"""

import functools
from collections.abc import Callable
from typing import Any

from ninja.constants import NOT_SET
from ninja.errors import Throttled
from ninja.operation import AsyncOperation, Operation, PathView

from .._core.errors import RateLimited
from .._http.exchange import Exchange, exchange_of
from .._http.headers import Refusal, RequestRefused
from .._http.request_limiter import RequestLimiter
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from ._django import OPERATION, DjangoRequest, no_error, response_for, within_exchange
from ._views import is_exempt

_ASKED = "tidegate.throttles"  # In META, while an operation runs its checks: its throttles, with their limiters.


class _NinjaRefusal(RequestRefused, Throttled):
    def __init__(self, refusal: Refusal) -> None:
        Throttled.__init__(self, refusal.wait)
        RequestRefused.__init__(self, refusal)
        self.status_code = refusal.status


def error_for(api: Any, refusal: Refusal) -> RequestRefused:
    api.add_exception_handler(_NinjaRefusal, functools.partial(_answer, api))
    return _NinjaRefusal(refusal)


def _answer(api: Any, http: Any, error: _NinjaRefusal) -> Any:
    handler = api._lookup_exception_handler(Throttled(error.wait))
    if error.refusal.is_custom or getattr(handler, "func", handler).__module__ == "ninja.errors":
        return response_for(error.refusal)
    response = handler(http, error)
    for name, value in error.refusal.bodiless_headers().items():
        response.setdefault(name, value)
    return no_error(response)


def _answer_any(api: Any, http: Any, error: RateLimited) -> Any:
    return _answer(api, http, _NinjaRefusal((exchange_of(http) or Exchange()).refusal_for(error)))


def ask(http: Any, throttle: object, limiter: RequestLimiter) -> None:
    """Has the limiter decide once the operation's other checks have passed, where it can be awaited."""
    if _ASKED not in http.META or not exchange_of(http):
        raise RuntimeError(
            "this Throttle was not called by one of ninja's own operations; "
            "use tidegate.web.django.RateLimitMiddleware, with rate_limit or enforce"
        )
    http.META[_ASKED].append((throttle, limiter))


async def _check(runtime: Runtime, run_checks: Any, operation: Any, http: Any) -> Any:
    asked = http.META[_ASKED] = list[tuple[object, RequestLimiter]]()
    try:
        if response := await runtime.result_of(run_checks(operation, http)):
            return response
    finally:
        del http.META[_ASKED]
    if not (exchange := exchange_of(http)):
        return None
    http.META[OPERATION] = operation
    if RateLimited not in operation.api._exception_handlers:
        operation.api.add_exception_handler(RateLimited, functools.partial(_answer_any, operation.api))
    for throttle, limiter in asked:
        request = DjangoRequest(http, http)
        is_exempted = is_exempt(operation.view_func) and _is_inherited(throttle, operation)
        try:
            if not is_exempted and (getattr(http, "auth", None) in (None, True) or limiter.has_functions):
                await request.load_user(runtime, limiter)
            if refusal := await limiter.check(runtime, request, exchange, is_exempted, group="throttles"):
                raise error_for(operation.api, refusal)
        except Exception as error:
            return operation.api.on_exception(http, error)
    return None


def _is_inherited(throttle: object, operation: Any) -> bool:
    """From a router, or from the API, which passes its throttles to its own operations as if they were theirs."""
    of_api = operation.api.throttle
    return operation.throttle_param is NOT_SET or throttle in (of_api if isinstance(of_api, list | tuple) else [of_api])


async def _serve(runtime: Runtime, view: Any, path_view: Any, http: Any, /, *args: Any, **kwargs: Any) -> Any:
    return await within_exchange(runtime, http, lambda _: runtime.result_of(view(path_view, http, *args, **kwargs)))


def _wrap(owner: type, name: str, runtime: Runtime, flow: Callable[..., Any]) -> None:
    method = getattr(owner, name)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return run_sync(flow(runtime, method, *args, **kwargs))

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await flow(runtime, method, *args, **kwargs)

    setattr(owner, name, functools.wraps(method)(blocking if runtime is BLOCKING else awaiting))


@functools.cache
def install() -> None:
    _wrap(PathView, "_sync_view", BLOCKING, _serve)
    _wrap(PathView, "_async_view", ASYNC, _serve)
    _wrap(Operation, "_run_checks", BLOCKING, _check)
    _wrap(AsyncOperation, "_run_checks", ASYNC, _check)
