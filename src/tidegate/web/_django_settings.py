"""Reading `settings.TIDEGATE`, and the system checks of it and of the middleware's place in `MIDDLEWARE`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
from django.utils.module_loading import import_string

from .._core.errors import StoreError
from .._http.request_limiter import NO_RULES, Options, RequestLimiter
from .._http.rule_set import RuleSource
from .._limiter.limiter import Limiter
from .._policy.policy import Policy
from .._runtime.log import log
from .._runtime.runtime import ASYNC, BLOCKING, Runtime
from .._shedding.shedder import LoadShedder

_FOR_A_RATE = ("store", "name", "on_error", "prefetch")
_FOR_INNER_ADAPTERS = {"headers", "trusted_proxies", "forwarded_header", "ipv6_prefix"}
_IMPORTABLE = ("limiter", "key", "cost", "charge_if", "exempt", "refusal", "priority", "weight")
_KEYS = ("limiter", "policy", *_FOR_A_RATE, *Options.__annotations__)


def read_limiter(runtime: Runtime) -> RequestLimiter:
    try:
        limiter = _read(getattr(settings, "TIDEGATE", {}))
        if runtime is BLOCKING:
            limiter.check_blocking()
        return limiter
    except (TypeError, ValueError, ImportError, OSError, StoreError) as error:
        raise ImproperlyConfigured(f"settings.TIDEGATE: {error}") from error


def _read(given: Any) -> RequestLimiter:
    if not isinstance(given, Mapping):
        raise TypeError(f"it must be a dict, not {type(given).__name__}")
    options = {str(name).lower(): value for name, value in given.items()}
    if len(options) < len(given):
        raise ValueError("a key is given in both upper and lower case")
    if unknown := options.keys() - _KEYS:
        raise TypeError(f"there is no key {min(unknown)!r}; the keys are {', '.join(_KEYS)}")
    for name in _IMPORTABLE:
        if isinstance(value := options.get(name), str) and _is_dotted_path(value):
            options[name] = import_string(value)
    source = _take_source(options)
    if source is None and (idle := options.keys() - _FOR_INNER_ADAPTERS):
        raise TypeError(f'{min(idle)!r} has no effect without a "limiter"')
    return RequestLimiter(NO_RULES if source is None else source, options)


def _is_dotted_path(text: str) -> bool:
    return "." in text and all(part.isidentifier() for part in text.split("."))


def _take_source(options: dict[str, Any]) -> Any:
    source, path = options.pop("limiter", None), options.pop("policy", None)
    if path is not None:
        if source is not None:
            raise TypeError('give "limiter" or "policy", not both')
        source = path if isinstance(path, Policy) else Policy.load(path, store=options.pop("store", None))
    extras = {name: options.pop(name) for name in _FOR_A_RATE if name in options}
    if not (source is None or callable(source) or isinstance(source, Limiter | LoadShedder | RuleSource)):
        return Limiter(source, **extras)
    if extras:
        raise TypeError(f'{min(extras)!r} is only for a "limiter" that is a rate')
    return source


_OURS = "tidegate.web.django.RateLimitMiddleware"
_AUTHENTICATION = "django.contrib.auth.middleware.AuthenticationMiddleware"
_CORS = "corsheaders.middleware.CorsMiddleware"


def check_settings(app_configs: Any = None, **_: object) -> list[Any]:
    if getattr(settings, "TIDEGATE", None) and not _places(_OURS):
        hint = f'Add "{_OURS}" to MIDDLEWARE.'
        return [checks.Error("TIDEGATE is set, but nothing reads it.", hint, id="tidegate.E002")]
    try:
        return list(_mistakes(read_limiter(ASYNC)))
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="tidegate.E001")]


def report_missing_middleware(**_: object) -> None:
    """For the first request, since a production server runs no checks."""
    if request_started.disconnect(report_missing_middleware) and not _places(_OURS):
        for mistake in check_settings():
            log().warning("%s %s", mistake.msg, mistake.hint)


def report_mistakes(limiter: RequestLimiter) -> None:
    """For a production server, which runs no checks."""
    for mistake in _mistakes(limiter):
        if mistake.is_silenced():
            continue
        if mistake.is_serious():
            raise ImproperlyConfigured(f"{mistake.msg} {mistake.hint}")
        log().warning("%s %s", mistake.msg, mistake.hint)


def _mistakes(limiter: RequestLimiter) -> Iterator[Any]:
    ours = _places(_OURS)

    def is_before(path: str) -> bool:
        return bool(ours) and any(place > ours[0] for place in _places(path))

    if limiter.uses("user") and is_before(_AUTHENTICATION):
        hint = "Move RateLimitMiddleware after AuthenticationMiddleware."
        yield checks.Error('The key "user" is read before there is a user.', hint, id="tidegate.E003")
    if len(ours) > 1:
        yield checks.Error("RateLimitMiddleware is in MIDDLEWARE twice.", "Remove one.", id="tidegate.E004")
    has_proxy = settings.SECURE_PROXY_SSL_HEADER or settings.USE_X_FORWARDED_HOST
    if has_proxy and limiter.uses("ip") and not limiter.rules().clients.is_declared:
        hint = 'Add "trusted_proxies" to TIDEGATE: its address, or ["private"].'
        yield checks.Warning("The site is behind a proxy, whose requests will fail.", hint, id="tidegate.W004")
    if not limiter.is_idle and is_before(_CORS):
        hint = "Move RateLimitMiddleware after CorsMiddleware."
        yield checks.Warning("A browser's script cannot read the refusals.", hint, id="tidegate.W003")


def _places(path: str) -> list[int]:
    """Where that class and its subclasses are. It goes by name, since the class may not be installed."""
    places = []
    for place, entry in enumerate(settings.MIDDLEWARE or ()):
        with suppress(ImportError):  # Django reports it.
            if any(
                f"{each.__module__}.{each.__name__}" == path for each in getattr(import_string(entry), "__mro__", ())
            ):
                places.append(place)
    return places
