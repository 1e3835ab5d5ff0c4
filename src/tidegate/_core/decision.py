"""`Decision`: the answer to a call, read from the results that the store returned."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from .._native import NATIVE, extension
from .limits import Limit, LimitSet
from .messages import Call, Result, is_admitted
from .numbers import MAX_COUNT, NEVER, SECOND, to_seconds
from .value import Value

# Flags for how a call was made. `_native/core.h` has the same ones.
CHARGING, COST_BY_NAME = 1, 2
_TEXT_NAMES = ("x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset")
_HEADER_NAMES = (tuple(map(str.encode, _TEXT_NAMES)), _TEXT_NAMES)


class LimitStatus(Value):
    """The figures of one limit. They mean what those of `Decision` do.

    `used` is the usage, which may be above the `capacity`, and `blocked_for` the seconds of a block that are left.
    """

    __slots__ = _fields = (
        "allowed", "remaining", "retry_after", "reset_after", "delay", "capacity", "degraded", "used", "blocked_for",
    )  # fmt: skip
    allowed: bool
    remaining: int
    retry_after: float
    reset_after: float
    delay: float
    capacity: int
    degraded: bool
    used: int
    blocked_for: float

    def __new__(cls, *figures: object) -> "LimitStatus":
        self = super().__new__(cls)
        self._set(**dict(zip(cls._fields, figures, strict=True)))
        return self


def _status(limit: Limit, result: Result, admitted: bool) -> LimitStatus:
    waits = map(to_seconds, (result.wait, result.reset, result.delay if admitted else 0))
    blocked_for = to_seconds(result.blocked_for)
    return LimitStatus(
        not result.wait, result.remaining, *waits, limit.capacity, result.degraded, result.used, blocked_for
    )


def figures(status: LimitStatus) -> dict[str, Any]:
    return {name: getattr(status, name) for name in status._fields}


class Decision:
    """The answer to one call: immutable, and true if the call is admitted. Waits are in seconds."""

    # The fields are supplied by a subclass: `PythonDecision` below, or its twin in C.
    __slots__ = ()
    if TYPE_CHECKING:
        _owner: LimitSet  # The limits of the limiter that made it.
        _calls: Sequence[Call]
        _results: Sequence[Result]
        _flags: int
        _reservation: Any  # See `reservation_of`.

    def __bool__(self) -> bool:
        return is_admitted(self._results)

    @property
    def allowed(self) -> bool:
        return bool(self)

    @property
    def remaining(self) -> int:
        """The largest cost that would be admitted right after this call."""
        return min([result.remaining for result in self._results], default=MAX_COUNT)

    @property
    def retry_after(self) -> float:
        """0 if admitted, else the least wait after which the same call is. It is `math.inf` if there is none."""
        return to_seconds(max([result.wait for result in self._results], default=0))

    @property
    def reset_after(self) -> float:
        """The wait until every limit is back at its most."""
        return to_seconds(max([result.reset for result in self._results], default=0))

    @property
    def delay(self) -> float:
        """How long to hold an admitted request. Only a `LeakyBucket` sets it."""
        return to_seconds(max([result.delay for result in self._results], default=0)) if self else 0.0

    @property
    def degraded(self) -> bool:
        """Whether the store could not give this key its own exact answer."""
        return any([result.degraded for result in self._results])  # noqa: C419 (a list is quicker)

    @property
    def limit(self) -> str:
        """The name of the limit that binds: the longest wait if refused, else the least remaining."""
        admitted = bool(self)
        slack = [result.remaining if admitted else -result.wait for result in self._results]
        return self._calls[slack.index(min(slack))].limit.name if slack else ""

    @property
    def limits(self) -> Mapping[str, LimitStatus]:
        """The figures of each limit that took part, by name."""
        admitted = bool(self)
        return MappingProxyType(
            {call.limit.name: _status(call.limit, result, admitted) for call, result in parts(self)}
        )

    def _add_x_ratelimit(self, own: Iterable[Any], as_text: bool) -> list[Any]:
        """A response's own headers, and those of the binding limit that it has not set.

        This is here, and not with the other headers, because every request needs it and so C has a twin.
        """
        headers = list(own)
        if not self._results:
            return headers
        call, result = min(parts(self), key=_tightest_first)
        wait = result.wait or result.reset
        numbers = [call.limit.capacity, result.remaining, *([-(-wait // SECOND)] if wait < NEVER else [])]
        own_names = [name.lower() for name, _ in headers]
        for name, number in zip(_HEADER_NAMES[as_text], numbers, strict=False):
            if name not in own_names:
                headers.append((name, str(number) if as_text else b"%d" % number))
        return headers

    def __eq__(self, other: object) -> bool:
        return self.limits == other.limits if isinstance(other, Decision) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset(self.limits.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the figures, but neither the keys nor the right to settle."""
        figures = [(call.limit.name, call.limit.algorithm, result.fields()) for call, result in parts(self)]
        return Decision._from_figures, (figures,)

    @classmethod
    def _from_figures(cls, figures: list[Any]) -> "Decision":
        calls = [Call(Limit(b"", name, algorithm), "") for name, algorithm, _ in figures]
        return PythonDecision(LimitSet(), calls, [Result(**fields) for _, _, fields in figures])

    def __repr__(self) -> str:
        names = ["allowed", "remaining", "retry_after", "reset_after", "limit"]
        names += [name for name in ("delay", "degraded") if getattr(self, name)]
        return f"Decision({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class PythonDecision(Decision):
    __slots__ = ("_calls", "_flags", "_owner", "_reservation", "_results")

    def __init__(self, owner: LimitSet, calls: Sequence[Call], results: Sequence[Result], flags: int = 0) -> None:
        self._owner = owner
        self._calls = calls
        self._results = results
        self._flags = flags
        self._reservation = None


# To users it is a Decision, as its twin in C is.
PythonDecision.__module__, PythonDecision.__name__, PythonDecision.__qualname__ = "tidegate", "Decision", "Decision"


def _tightest_first(part: tuple[Call, Result]) -> tuple[int, int]:
    _, result = part
    return -result.wait, result.remaining


# What the other layers may read of a decision.
limits_of: Callable[[Decision], LimitSet] = attrgetter("_owner")
calls_of: Callable[[Decision], Sequence[Call]] = attrgetter("_calls")
results_of: Callable[[Decision], Sequence[Result]] = attrgetter("_results")
x_ratelimit_adder: Callable[[Decision], Callable[[Iterable[Any], bool], list[Any]]] = attrgetter("_add_x_ratelimit")


def parts(decision: Decision) -> list[tuple[Call, Result]]:
    """What was asked of each limit, and what it answered."""
    return list(zip(decision._calls, decision._results, strict=True))


def attachment(decision: Decision, make: Callable[[Decision], Any]) -> Any:
    """The one thing that another layer keeps with a decision. It is made at the first need, which most never have."""
    if decision._reservation is None:
        decision._reservation = make(decision)
    return decision._reservation


def is_charged(decision: Decision) -> bool:
    return bool(decision) and bool(decision._flags & CHARGING)


def is_from_fallback(decision: Decision) -> bool:
    return any(result.from_fallback for result in decision._results)


def is_cost_by_name(decision: Decision) -> bool:
    return bool(decision._flags & COST_BY_NAME)


if NATIVE:
    extension.register(Call, Result, Decision, _HEADER_NAMES[False] + _HEADER_NAMES[True])
