"""Protecting an API. The adapters are in this package's modules, one for each framework."""

import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from .._core.decision import Decision
from .._core.keys import Key
from .._http.addresses import Clients
from .._http.exchange import exchange_of
from .._http.headers import RequestRefused
from .._http.keys import KeyOption, KeyPart, KeySpec
from .._http.request import Request, name_of
from .._http.request_limiter import RequestLimiter, void_decision
from .._http.rules import ChargeIf, CostOption
from .._limiter.backend import backend_of
from .._limiter.bans import BanOption
from .._limiter.limiter import Limiter
from .._limiter.newness import NewLimiters
from .._limiter.placement import start_afresh
from .._runtime.runtime import ASYNC, BLOCKING, Runtime, run_sync
from ._views import exempt

__all__ = ["Request", "decision_of", "enforce", "enforce_async", "exempt", "key_for", "reset_all", "set_enabled"]

Request.__module__ = exempt.__module__ = __name__

# By the package that a request's class comes from: the module whose `handler_for` takes it.
_FRAMEWORKS = {"starlette": "._starlette", "flask": ".flask", "django": ".django", "rest_framework": ".django"}

_named_key = functools.lru_cache(256)(KeySpec)  # It is kept, so that it can tell when a user appears too late.
_new_limiters = NewLimiters()


def enforce(
    request: Any,
    limiter: Limiter,
    *,
    key: KeyOption = "ip",
    cost: CostOption = 1,
    charge_if: ChargeIf = None,
    ban: BanOption = None,
) -> Decision:
    """Charge the framework's own request and return the limiter's decision, or raise a `RateLimited` that refuses it.

    The options are those of the adapters, so a value of your own is `key=lambda request: value`.
    """
    return run_sync(_enforce(BLOCKING, request, limiter, key, cost, charge_if, ban))


async def enforce_async(
    request: Any,
    limiter: Limiter,
    *,
    key: KeyOption = "ip",
    cost: CostOption = 1,
    charge_if: ChargeIf = None,
    ban: BanOption = None,
) -> Decision:
    return await _enforce(ASYNC, request, limiter, key, cost, charge_if, ban)


async def _enforce(
    runtime: Runtime,
    native: Any,
    limiter: Limiter,
    key: KeyOption,
    cost: CostOption,
    charge_if: ChargeIf,
    ban: BanOption,
) -> Decision:
    if not isinstance(limiter, Limiter):  # A rate would make a new limiter at each call.
        raise TypeError(f"enforce needs a Limiter, not {type(limiter).__name__}")
    if isinstance(key, str | tuple) and type(cost) is int and charge_if is None and ban is None:
        requests = _plain_limiter(limiter, key, cost)
    else:
        requests = _limiter_for(limiter, key, cost, charge_if, ban)
    backend = backend_of(limiter)
    _new_limiters.note(backend)
    adapter = _adapter_for(native.__class__)  # Not `type`: Flask's request is a proxy.
    decision: Decision | None = adapter.pass_first(requests, native) if hasattr(adapter, "pass_first") else None
    if decision:
        return decision
    handler = adapter.handler_for(runtime, native)
    exchange = handler.exchange
    if charge_if and handler.is_message:
        raise TypeError("charge_if needs a response's status, and a WebSocket message has none")
    if (charge_if or backend.has_leases) and handler.missing_set_up:
        raise RuntimeError(f"with charge_if or a Concurrent limit, enforce needs {handler.missing_set_up}")
    if handler.is_message:
        exchange = exchange.for_message()
    elif exchange.has_responded:
        exchange.forget_handlers_charges(backend)
    if handler.prepare:
        await handler.prepare(requests)
    if refusal := await requests.check(runtime, handler.request, exchange):
        if exchange.has_responded:  # The framework's own error would have it begin a second response.
            raise RequestRefused(refusal)
        if handler.missing_set_up:
            refusal = refusal._replace(headers=exchange.with_headers(refusal.headers))
        raise handler.error_for(refusal)
    return exchange.decision(limiter) or void_decision(limiter)


def _limiter_for(limiter: Limiter, key: Any, cost: Any, charge_if: Any = None, ban: Any = None) -> RequestLimiter:
    key = _named_key(key) if isinstance(key, str | tuple) else key
    options = {"key": key, "cost": cost, "charge_if": charge_if, "ban": ban, "preflight": True}
    return RequestLimiter(limiter, options, by_handler=True)


_plain_limiter = functools.lru_cache(256)(_limiter_for)


@functools.cache
def _adapter_for(request_class: type) -> Any:
    for kind in request_class.__mro__:
        if module := _FRAMEWORKS.get(kind.__module__.partition(".")[0]):
            return import_module(module, __package__)
    raise TypeError(f"enforce needs a request of {', '.join(_FRAMEWORKS)}, not {request_class.__name__}")


def decision_of(request: object, limiter: Limiter | None = None) -> Decision | None:
    """The decision that binds a framework's request, an ASGI scope or a WSGI environ. None if nothing was charged.

    With a limiter, it is that limiter's own decision, which can be settled.
    """
    if limiter and not RequestLimiter.is_enabled:
        return void_decision(limiter)
    exchange = exchange_of(request)
    return exchange.decision(limiter) if exchange else None


def key_for(kind: str | Sequence[str], *values: object, ipv6_prefix: int = 64) -> Key:
    """The key that an adapter with `key=kind` uses for these values, to `peek`, `block` or `reset`."""
    parts = list(map(KeyPart.parse, [kind] if isinstance(kind, str) else kind))
    if len(values) != (needed := sum(part.kind != "global" for part in parts)):
        raise TypeError(f"the key {kind!r} takes {needed} values, not {len(values)}")
    given, clients = iter(values), Clients(ipv6_prefix=ipv6_prefix)
    stored = tuple("" if part.kind == "global" else _stored(part, next(given), clients) for part in parts)
    return stored if len(stored) > 1 else stored[0]


def _stored(part: KeyPart, value: object, clients: Clients) -> str:
    text = name_of(value) if part.kind == "user" else None if value is None else str(value)
    if not text:
        raise ValueError(f'a request with no {part} is keyed by its address; use key_for("ip", address)')
    if part.kind != "ip":
        return part.stored(text)
    if (client := clients.parse(text.partition("/")[0])).ip is None and text != "unknown":
        raise ValueError('the value for "ip" must be an address')
    return client.key


def set_enabled(enabled: bool) -> None:
    """Turn every adapter in this process on or off, as an application's tests may want."""
    RequestLimiter.is_enabled = enabled


def reset_all() -> None:
    """Start every limiter in this process from no usage, in memory. It is for tests, as `testing.isolated` is."""
    start_afresh()
