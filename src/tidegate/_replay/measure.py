"""Feeds requests to a real `Limiter` on a manual clock, and works out what its verdicts amount to from them alone."""

import functools
import math
from array import array
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._core.algorithms import Algorithm, LeakyBucket
from .._core.clock import ManualClock
from .._core.numbers import SECOND
from .._http.keys import storable
from .._limiter.limiter import Limiter

Numbers: TypeAlias = NDArray[Any]

UNBOUNDED_MEMORY = "memory://?max_keys=1000000000"  # It grows on demand, so no key is ever degraded.
_TOP = 10


class Traffic(NamedTuple):
    """Request i came at `times[i]` from `names[keys[i]]`, in order of time. A log with no key has one name, None."""

    times: Numbers
    keys: Numbers
    costs: Numbers
    names: list[Any]  # As read for a policy, each is instead all that the policy makes of a request.


class TrailingWindows:
    """For each request, its key's requests in the period that ends with it."""

    def __init__(self, times: Numbers, keys: Numbers, period: int) -> None:
        count = len(times)
        self._order = np.argsort(keys, kind="stable").astype(np.int32)
        base = keys[self._order].astype(np.int64) * count  # Key and position, as one rising number.
        wanted = np.searchsorted(times, times - period, "right")[self._order]
        wanted += base
        base += self._order
        self._first = np.searchsorted(base, wanted).astype(np.int32)

    def totals(self, costs: Numbers) -> Numbers:
        """The cost in each request's window, its own included."""
        sums = np.zeros(len(costs) + 1, np.int64)
        np.cumsum(costs[self._order], out=sums[1:])
        sorted_totals = sums[self._first]
        np.subtract(sums[1:], sorted_totals, out=sorted_totals)
        sums[self._order] = sorted_totals  # In place, as these arrays are what a long log's memory goes on.
        return sums[:-1]


class Verdicts(NamedTuple):
    """What one limit made of its requests."""

    algorithm: Algorithm
    traffic: Traffic
    allowed: Numbers
    refused: Numbers  # By this limit. Under a policy, a request may be neither.
    delays: Numbers  # In seconds. Only a leaky bucket has any.
    kept: Numbers  # Admitted and not refunded.
    overridden: Numbers | bool = False  # It had other numbers.


class Finding(NamedTuple):
    label: str
    run: Verdicts
    figures: dict[str, Any]  # As --json prints them.


def measure(label: str, run: Verdicts, windows: TrailingWindows) -> Finding:
    times, keys, costs, names = run.traffic
    queue = _queue(run) if run.algorithm.shape.leaky_burst else {}
    rate = run.algorithm.rate
    charged = costs * run.kept
    totals = windows.totals(charged)
    fits = (totals + (costs - charged) <= rate.count) | (costs == 0)
    differs = np.where(fits, run.refused, run.allowed) & np.logical_not(run.overridden)
    refusals, sent = (np.bincount(each, minlength=len(names)) for each in (keys[run.refused], keys))
    figures = {
        "limit": str(rate),
        "requests": len(times),
        "allowed": int(np.count_nonzero(run.allowed)),
        "refused": int(refusals.sum()),
        "clients": int(np.count_nonzero(sent)),
        "clients_affected": int(np.count_nonzero(refusals)),
        "peak": int(totals.max()),
        "differing_share": np.count_nonzero(differs) / len(times),
        "top_clients": [
            {"key": _shown(names[key]), "requests": int(sent[key]), "refused": int(refusals[key])}
            for key in np.argsort(-refusals, kind="stable")[:_TOP]
            if refusals[key]
        ],
    }
    return Finding(label, run, figures | queue)


def _queue(run: Verdicts) -> dict[str, Any]:
    delays = run.delays[run.allowed]
    median, p99, longest = np.quantile(delays if len(delays) else 0, [0.5, 0.99, 1], method="inverted_cdf").tolist()
    figures = {"delayed": int(np.count_nonzero(delays)), "median": median, "p99": p99, "longest": longest}
    leaving = run.traffic.times[run.allowed] + np.rint(delays * SECOND).astype(np.int64)
    order = np.argsort(leaving, kind="stable")
    keys, costs = run.traffic.keys[run.allowed][order], run.traffic.costs[run.allowed][order]
    del delays, order
    leaving.sort()
    windows = TrailingWindows(leaving, keys, run.algorithm.rate.micros)
    return {"peak_released": int(windows.totals(costs).max(initial=0)), "delay": figures}


def _shown(name: Any) -> str:
    text = " ".join(name) if isinstance(name, tuple) else name or "(everyone)"
    return text if len(text) <= 120 else text[:117] + "..."


def compare(traffic: Traffic, algorithms: Mapping[str, Algorithm]) -> Iterator[Finding]:
    keys = np.array([storable(name or "") for name in traffic.names], object)[traffic.keys].tolist()
    windows_of = functools.lru_cache(1)(functools.partial(TrailingWindows, traffic.times, traffic.keys))
    for label, algorithm in algorithms.items():
        yield measure(label, _run(traffic, keys, algorithm), windows_of(algorithm.rate.micros))


def _run(traffic: Traffic, keys: list[Any], algorithm: Algorithm) -> Verdicts:
    clock = ManualClock()
    hit = Limiter(algorithm, clock=clock, store=UNBOUNDED_MEMORY).hit
    is_leaky, verdicts, delays = isinstance(algorithm, LeakyBucket), bytearray(), array("d")
    for time, key, cost in zip(traffic.times.data, keys, traffic.costs.data, strict=True):
        clock.micros = time
        decision = hit(key, cost)
        verdicts.append(decision.allowed)
        if is_leaky:
            delays.append(decision.delay)
    allowed = np.frombuffer(verdicts, bool)
    return Verdicts(algorithm, traffic, allowed, ~allowed, np.asarray(delays), kept=allowed)


def least_limit(traffic: Traffic, period: int, share: Fraction) -> int:
    """The smallest strict count per period that refuses nothing to that share of clients."""
    peaks = np.zeros(len(traffic.names), np.int64)
    np.maximum.at(peaks, traffic.keys, TrailingWindows(traffic.times, traffic.keys, period).totals(traffic.costs))
    return int(np.sort(peaks)[math.ceil(share * len(peaks)) - 1])
