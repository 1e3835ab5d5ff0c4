"""Feeds requests to a real `Limiter` on a manual clock, and measures what it admitted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .._algorithms import Algorithm, FixedWindow, LeakyBucket, SlidingCounter, SlidingLog, SlidingSlots, TokenBucket
from .._clock import ManualClock
from .._limiter import Limiter
from .._numbers import SECOND
from .._rate import Rate
from .readers import Request


def six_algorithms(rate: Rate) -> dict[str, Algorithm]:
    return {
        "token-bucket": TokenBucket(rate),
        "leaky-bucket": LeakyBucket(rate, capacity=rate.count),
        "fixed-window": FixedWindow(rate),
        "sliding-log": SlidingLog(rate),
        "sliding-counter": SlidingCounter(rate),
        "sliding-slots": SlidingSlots(rate),
    }


def replay(requests: Sequence[Request], algorithm: Algorithm) -> dict[str, int]:
    clock = ManualClock()
    limiter = Limiter(algorithm, clock=clock, store=f"memory://?max_keys={len(requests)}")
    arrived, released = [], []
    for request in requests:
        clock._now = request.time
        if decision := limiter.hit(request.key, request.cost):
            arrived.append(request)
            released.append(request._replace(time=request.time + round(decision.delay * SECOND)))
    period = algorithm.rate._micros
    figures = {"allowed": len(arrived), "refused": len(requests) - len(arrived), "peak": _peak(arrived, period)}
    if isinstance(algorithm, LeakyBucket):
        figures["peak_released"] = _peak(sorted(released), period)
    return figures


def _peak(requests: Iterable[Request], period: int) -> int:
    """The most cost that one key had in any interval of one period."""
    by_key = defaultdict(list)
    for request in requests:
        by_key[request.key].append(request)
    peak = 0
    for own in by_key.values():
        oldest = total = 0
        for request in own:
            total += request.cost
            while own[oldest].time <= request.time - period:
                total -= own[oldest].cost
                oldest += 1
            peak = max(peak, total)
    return peak
