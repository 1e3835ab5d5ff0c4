"""Bans: the blocks that a breach earns. What they go by is counted in hidden cells, whichever worker sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from .._core.algorithms import SlidingLog
from .._core.decision import Decision, parts
from .._core.errors import StoreError
from .._core.limits import Limit
from .._core.messages import HIT, PEEK, RESET, SETTLE, Call, Command, Result, is_admitted
from .._core.numbers import DAY, SECOND, Duration, read_seconds
from .._core.rate import MAX_PERIOD, Rate
from .._runtime.runtime import Runtime
from .._stores import store_for
from .backend import Backend
from .blocking import Subject, block, lift

BanOption: TypeAlias = Duration | Sequence[Duration] | None
BanTimes: TypeAlias = tuple[float, ...]  # Seconds for the first breach, the second and so on. The last repeats.

_MOST_TIMES = 100
_MOST_BREACHES = 1000
_LONGEST = MAX_PERIOD / SECOND
_NEW_TALLY = partial(store_for, "memory://?max_keys=100000")


def read_ban_times(value: object) -> BanTimes:
    values = value if isinstance(value, list | tuple) else [value]
    if not 0 < len(values) <= _MOST_TIMES:
        raise ValueError(f"a ban needs 1 to {_MOST_TIMES} times")
    return tuple(map(read_seconds, values))


async def forgive(backend: Backend, runtime: Runtime, operation: int, subjects: Sequence[Subject]) -> bool:
    """A RESET, which forgets usage and breaches too; or an UNBLOCK, after which the next breach is a new one.

    It says whether there was a block on the list.
    """
    calls = [
        Call(limit, key)
        for key, target in subjects
        for limit in backend.limits
        if target in ("", limit.name, limit.rule) and not isinstance(key, int)
    ]
    rule_of = {limit.name: limit.rule for limit in backend.limits if limit.rule != limit.name}
    under_rules = [(key, rule_of[target]) for key, target in subjects if target in rule_of]  # As `ban` files them.

    async def flow() -> bool:
        if operation == RESET:
            await backend.visit(runtime, RESET, calls)
        was_blocked = await lift(backend, runtime, [*subjects, *under_rules], only_if_known=operation == RESET)
        with suppress(StoreError):  # The change itself has been made.
            await backend.visit(runtime, RESET, list(map(_latest_breach, calls)))
            if operation == RESET:
                await backend.visit(runtime, RESET, list(map(breach_count, calls)))
                await backend.visit(runtime, RESET, list(map(_failures, calls)))
                await _in_own_tally(backend, runtime, RESET, [*calls, *map(_failures, calls)])
        return was_blocked

    return await runtime.shield(flow())


async def note_failures(backend: Backend, runtime: Runtime, kept: Sequence[tuple[Call, Result]]) -> None:
    """For the charges that stay once a request's outcome is known. A failure that fills its limit may earn a ban."""
    failures = [_failures(call) for call, _ in kept]
    await backend.execute(runtime, SETTLE, failures)
    await _in_own_tally(backend, runtime, SETTLE, failures)
    filled = [_punished(call) for call, result in kept if result.remaining < call.cost]
    await backend.execute(runtime, RESET, filled)
    await _in_own_tally(backend, runtime, RESET, filled)


async def ban(
    backend: Backend,
    runtime: Runtime,
    refusal: Decision,
    key: object,
    times_for: Callable[[Limit], BanTimes],
    counts_failures: Callable[[Limit], bool],
) -> bool:
    """Blocks each key that has just breached a limit with a ban, and says if any did.

    The block covers all the limits or, where those have keys of their own, the rule or limit that was breached.
    """
    first_calls: dict[Subject, Call] = {}  # Their cells count the breaches.
    breached: dict[Subject, Limit] = {}
    for call, result in parts(refusal):
        subject: Subject = call.key, call.limit.rule if isinstance(key, Mapping) else ""
        first_calls.setdefault(subject, call)
        if result.wait and not (result.blocked_for or result.from_fallback) and times_for(call.limit):
            if counts_failures(call.limit):
                is_breach = await _has_failed_too_often(backend, runtime, call)
            else:  # In a full table a key may be refused for others' usage. Then its refusals alone must be too many.
                is_breach = not _is_shared_count(result) or not await _in_own_tally(backend, runtime, HIT, [call])
            if is_breach:
                breached.setdefault(subject, call.limit)
    for subject, limit in breached.items():
        times, breaches = times_for(limit), 1
        if len(times) > 1:
            with suppress(StoreError):  # The first time is better than no ban.
                breaches = await _count_breach(backend, runtime, first_calls[subject], times)
        reason = f"over the limit {limit.name}" + (f", breach {breaches}" if breaches > 1 else "")
        await block(backend, runtime, [subject], times[min(breaches, len(times)) - 1], reason[:200], by_hand=False)
    return bool(breached)


async def _has_failed_too_often(backend: Backend, runtime: Runtime, call: Call) -> bool:
    """Whether settled failures alone fill the limit, and one has come since the last ban."""
    if call.limit.leased or call.cost > call.limit.capacity:
        return False
    (failures,) = await backend.execute(runtime, PEEK, [_failures(call)])
    if _is_shared_count(failures):
        is_full = not await _in_own_tally(backend, runtime, PEEK, [_failures(call)])
        return is_full and await _in_own_tally(backend, runtime, HIT, [_punished(call)])
    return bool(failures.wait) and is_admitted(await backend.execute(runtime, HIT, [_punished(call)]))


def _is_shared_count(result: Result) -> bool:
    return result.degraded and not result.is_merged


async def _in_own_tally(backend: Backend, runtime: Runtime, operation: int, calls: Sequence[Call]) -> bool:
    """Carries the operation out on what this process alone has seen, for a store that can be full. False if refused."""
    if backend.is_remote or not calls:
        return True
    tally = backend.store.shared_instance(_NEW_TALLY)
    results = [await tally.execute(runtime, Command(operation, [call], backend.clock)) for call in calls]
    return not any(result.wait and not result.degraded for (result,) in results)


async def _count_breach(backend: Backend, runtime: Runtime, breached: Call, times: BanTimes) -> int:
    """How often the key has lately breached the limit, this time included."""
    is_new = is_admitted(await backend.execute(runtime, HIT, [_latest_breach(breached, times)]))
    (count,) = await backend.execute(runtime, HIT if is_new else PEEK, [breach_count(breached, times)])
    return 1 if count.degraded else max(1, count.used)


def breach_count(breached: Call, times: BanTimes = ()) -> Call:
    return _hidden_log(breached, b"~breaches", Rate(_MOST_BREACHES, min(max(DAY / SECOND, 2 * sum(times)), _LONGEST)))


def _latest_breach(breached: Call, times: BanTimes = (1,)) -> Call:
    """It admits one breach in the time of the shortest ban, so requests that race count as one."""
    return _hidden_log(breached, b"~last-breach", Rate(1, min(*times, _LONGEST)))


def _punished(breached: Call) -> Call:
    """It admits one ban for the failures so far."""
    return _hidden_log(breached, b"~punished", Rate(1, min(2 * breached.limit.period / SECOND, _LONGEST)))


def _failures(charged: Call) -> Call:
    return Call(Limit(charged.limit.scope + b"~failures", "", charged.limit.algorithm), charged.key, charged.cost)


def _hidden_log(breached: Call, suffix: bytes, rate: Rate) -> Call:
    """Its scope has no period of its own, so that other ban times find the count."""
    return Call(Limit(breached.limit.scope + suffix, "", SlidingLog(rate)), breached.key, 1)
