"""`limited`: functions whose every call runs in a `hold`."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, ParamSpec, TypeVar

from .._core.arguments import Costs, Keys
from .._core.numbers import Timeout
from .admission import Hold
from .backend import backend_of
from .limiter import Limiter
from .newness import NewLimiters

P = ParamSpec("P")
R = TypeVar("R")


def limited(
    limiter: Limiter | Callable[..., Limiter],
    *,
    key: Keys | Callable[..., Keys] = "",
    cost: Costs | Callable[..., Costs] = 1,
    timeout: Timeout = None,
    priority: int | Callable[..., int] = 0,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Run each call of a function in `limiter.hold`. With `timeout=0` it raises `RateLimited` and never waits.

    `limiter`, `key`, `cost` and `priority` may be functions, which get each call's arguments.
    """
    if not callable(limiter) and not hasattr(limiter, "hold"):
        raise TypeError(f"expected a Limiter, or a function that returns one, not {type(limiter).__name__}")
    new_limiters = NewLimiters(may_be_kept=True)

    def hold(*args: Any, **kwargs: Any) -> Hold:
        def value_of(option: Any) -> Any:
            return option(*args, **kwargs) if callable(option) else option

        chosen: Limiter = value_of(limiter)
        if chosen is not limiter:
            new_limiters.note(backend_of(chosen))
        return chosen.hold(value_of(key), value_of(cost), timeout=timeout, priority=value_of(priority))

    def decorate(function: Any = None, /, *more: Any, **named: Any) -> Any:
        if more or named or not (callable(function) or isinstance(function, classmethod)):
            raise TypeError("this decorator needs a limiter: write @limited(limiter) above a function")
        return _wrap(function, hold)

    return decorate


limited.__module__ = "tidegate"


def _wrap(function: Any, hold: Callable[..., Hold]) -> Any:
    import inspect

    def plain(*args: Any, **kwargs: Any) -> Any:
        with hold(*args, **kwargs):
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        async with hold(*args, **kwargs):
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with hold(*args, **kwargs):
            return (yield from function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        async with hold(*args, **kwargs):
            inner = function(*args, **kwargs)
            step = inner.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrap(function.__func__, hold))
    kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.iscoroutinefunction: coroutine,
        inspect.isgeneratorfunction: generator,
        inspect.isasyncgenfunction: async_generator,
    }
    return functools.wraps(function)(next((kinds[is_kind] for is_kind in kinds if is_kind(function)), plain))
