"""What the adapters for Django, DRF and ninja share: the request, and ending its exchange with the client's status."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.core.handlers import exception
from django.core.handlers.base import BaseHandler
from django.http import HttpResponse
from django.urls import Resolver404, resolve
from django.utils import translation
from django.utils.functional import LazyObject, empty

from .._core.errors import RateLimited
from .._http.exchange import AsyncBody, Exchange, SyncBody, begin_exchange, exchange_of
from .._http.headers import Refusal, as_text
from .._http.keys import USER, KeySpec, digest
from .._http.request import EnvironRequest, name_of
from .._http.request_limiter import RequestLimiter, Source
from .._http.rule_set import RuleSource
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from .._shedding.shedder import LoadShedder

OPERATION = "tidegate.operation"  # In META: the ninja operation that has authenticated the request.


class DjangoRequest(EnvironRequest):
    async_to_sync = staticmethod(async_to_sync)

    def __init__(self, native: Any, http: Any, is_in_middleware: bool = False) -> None:
        EnvironRequest.__init__(self, http.META, native)
        self.method = http.method or self.method  # Ninja's test client leaves it out of META.
        self.http = http  # Django's own, where `native` may be DRF's.
        self._match: Any = empty
        self._is_in_middleware = is_in_middleware

    @property
    def match(self) -> Any:
        """What the URL resolves to, or None. Middleware runs before Django has looked."""
        if self._match is empty:
            self._match = getattr(self.http, "resolver_match", None)
            if self._match is None and self._is_in_middleware:
                self._match = _resolved(self.http)
        return self._match

    @property
    def route(self) -> str:
        return str(getattr(self.match, "route", ""))

    @property
    def user(self) -> str | None:
        if OPERATION in self.source and (name := _name(getattr(self.http, "auth", None))):
            return name
        return _name(getattr(self.native, "user", None))

    def has_user_now(self) -> bool:
        if getattr(getattr(self.http, "session", None), "modified", False):  # It may be this request that logged in.
            return False
        user = getattr(self.http, "user", None)
        is_known = not _is_unloaded(user) and getattr(user, "is_authenticated", False)
        return bool(is_known or getattr(self.http, "auth", None))

    async def load_user(self, runtime: Runtime, limiter: RequestLimiter) -> None:
        """Django's lazy user cannot be loaded in an event loop. It costs a query, so it is done only on need."""
        is_lazy = runtime is ASYNC and _is_unloaded(getattr(self.http, "user", None))
        if is_lazy and (limiter.has_functions or limiter.uses("user")):
            await sync_to_async(bool)(self.http.user)

    def param(self, name: str) -> object:
        return getattr(self.match, "kwargs", {}).get(name)

    def raw_path(self) -> str:
        return str(self.http.path)


def _resolved(http: Any) -> Any:
    urlconf = getattr(http, "urlconf", None)
    with suppress(Resolver404):
        return resolve(http.path_info, urlconf)
    language = translation.get_language_from_request(http, check_path=True)  # LocaleMiddleware may have yet to run.
    with suppress(Resolver404), translation.override(language):
        return resolve(http.path_info, urlconf)
    return None


def _is_unloaded(user: Any) -> bool:
    return issubclass(type(user), LazyObject) and user._wrapped is empty


def _name(account: Any) -> str | None:
    """Ninja's authenticators may return just True, which names nobody."""
    if account is None or account is True or not getattr(account, "is_authenticated", True):
        return None
    pk = getattr(account, "pk", None)
    return name_of(account) if pk is None else str(pk)


class _CallerKey(KeySpec):
    """The user. What else ninja has authenticated may be a secret, or a row with a user's id, and so is a digest."""

    def __init__(self) -> None:
        super().__init__("user")
        self.read = self._read

    def _read(self, request: DjangoRequest) -> Any:
        caller = getattr(request.http, "auth", None) if OPERATION in request.source else None
        if caller is not None and not hasattr(caller, "is_authenticated") and (name := _name(caller)):
            return digest(name if isinstance(caller, str) else f"{type(caller).__qualname__}:{name}")[:32]
        user = request.user
        return USER.stored(user) if user else request.address


def keyed_by_user(source: Source, options: Mapping[str, Any]) -> RequestLimiter:
    """For a throttle. Unless `key="user"` was asked for, it is no mistake if all clients are anonymous."""
    default = {} if isinstance(source, RuleSource | LoadShedder) else {"key": _CallerKey()}
    return RequestLimiter(source, {**default, **options})


_UNSETTLED = "tidegate.unsettled"  # In META: an exchange whose view raised an error that Django has yet to answer.


def response_for(refusal: Refusal) -> Any:
    return no_error(HttpResponse(refusal.body, status=refusal.status, headers=as_text(refusal.headers)))


def no_error(refused: Any) -> Any:
    """Django would log each 503 as an error, and mail it to the admins, just when the site has no time to spare."""
    refused._has_been_logged = refused.status_code == 503
    return refused


async def within_exchange(runtime: Runtime, http: Any, respond: Callable[[Exchange], Awaitable[Any]]) -> Any:
    """Gets the response. If there is no exchange yet, it begins and ends one around that."""
    if outer := exchange_of(http):
        return await respond(outer)
    exchange = begin_exchange(http.META)
    try:
        response = await respond(exchange)
    except BaseException:
        await end_with_error(runtime, exchange, http)
        raise
    return await end(runtime, exchange, response)


def add_headers(exchange: Exchange, response: Any) -> None:
    """Those that the response lacks. They skip Django's checks, which cost more than the decision does."""
    by_lower_name = response.headers._store
    for header in exchange.with_headers((), is_text=True):
        by_lower_name.setdefault(header[0], header)


async def end(runtime: Runtime, exchange: Exchange, response: Any) -> Any:
    if not hasattr(response, "status_code"):  # A view's mistake, for Django to report.
        await exchange.close(runtime, None)
        return response
    add_headers(exchange, response)
    if response.streaming and (exchange.leases or "content-length" not in response):  # It may yet take a lease.
        body = AsyncBody if response.is_async else SyncBody
        response.streaming_content = body(response.streaming_content, exchange)
        try:
            await exchange.settle(runtime, response.status_code)
        except BaseException:  # The body will never be sent, nor closed.
            await exchange.release(runtime)
            raise
    elif exchange.leases or exchange.unsettled:
        await exchange.close(runtime, response.status_code)
    return response


async def end_with_error(runtime: Runtime, exchange: Exchange, http: Any) -> None:
    """Something further out will make a response of the error. Unless that is Django, the charges stay."""
    http.META[_UNSETTLED] = exchange
    exchange.leave_places()
    await exchange.release(runtime)


def _settled_by(response: Any, http: Any) -> Any:
    if response is not None and (exchange := http.META.pop(_UNSETTLED, None)):
        add_headers(exchange, response)
        run_sync(exchange.settle(BLOCKING, response.status_code))
    return response


def _process_exception(handler: Any, error: Exception, http: Any) -> Any:
    return _settled_by(_ask_middleware(handler, error, http), http)


def _response_for_exception(http: Any, error: Exception) -> Any:
    """It gets an error that all middleware has declined to answer."""
    if isinstance(error, RateLimited) and (exchange := exchange_of(http)):
        return _settled_by(response_for(exchange.refusal_for(error)), http)
    return _settled_by(_ask_django(http, error), http)


# Django makes a response of an error in these two places, and has no hook after either.
_ask_middleware, _ask_django = BaseHandler.process_exception_by_middleware, exception.response_for_exception
BaseHandler.process_exception_by_middleware = _process_exception
exception.response_for_exception = _response_for_exception
