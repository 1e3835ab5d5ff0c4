"""Nothing grows with use: no reference count, no memory, no mapping, no descriptor."""

import contextlib
import gc
import itertools
import os
import pickle
import statistics
import sys
import tracemalloc
import weakref
from pathlib import Path

import pytest

from tidegate import Concurrent, FixedWindow, Limiter, ManualClock, SlidingCounter, TokenBucket, open_store

LIMITS = {"a": TokenBucket("9/s"), "b": "9/s", "c": SlidingCounter("9/s"), "d": Concurrent(9, 1)}
TEXT, ACCENTED, DATA, COST = "".join(["k", "ey"]), "".join(["k", "é"]), bytes(5), int("1000")
GOOD_KEYS = [TEXT, ACCENTED, DATA, COST, 2**70, (TEXT, DATA, COST), ("x" * 2000,), dict.fromkeys(LIMITS, TEXT)]
BAD_KEYS = [None, 1.5, "\ud800", (TEXT, None), {"a": TEXT}, dict.fromkeys(LIMITS, TEXT) | {"d": 1.5}]
COSTS = [1, COST, {"a": COST}, {"a": 1}, -1, 1.5, {"e": COST}, {"a": None}]


def exercise(limiter, clock):
    """Every way through the C core, its refusals of bad input included."""
    for key in GOOD_KEYS + BAD_KEYS:
        for cost in COSTS:
            clock.advance(0.05)
            with contextlib.suppress(TypeError, ValueError):
                limiter.peek(key=key, cost=cost)
                decision = limiter.hit(key, cost)
                pickle.dumps((decision, repr(decision), decision._figures))
                limiter.renew(decision)
                limiter.release(decision)
                limiter.settle(decision, 0)
    limiter.block(TEXT, 0.1)
    limiter.reset(DATA)
    with pytest.raises(TypeError):
        limiter.hit(TEXT, key=TEXT)


def growth(action, watched=(), rounds=30):
    """Of traced memory in bytes a round, and of the reference counts, once caches are warm.

    A leak shows between any two readings. The median leaves out the interpreter's own tables, which grow now and then.
    """

    def reading():
        for _ in range(rounds):
            action()
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # They keep names of attributes.
        return tracemalloc.get_traced_memory()[0], list(map(sys.getrefcount, watched))

    tracemalloc.start()
    try:
        sizes, counts = zip(*[reading() for _ in range(7)][1:], strict=True)
    finally:
        tracemalloc.stop()
    size = statistics.median(new - old for old, new in itertools.pairwise(sizes))
    return size / rounds, [new - old for old, new in zip(*counts[-2:], strict=True)]


def test_a_leak_would_show():
    kept = []
    size, counts = growth(lambda: kept.append((TEXT, bytes(100))), [TEXT])
    assert size > 100 and counts == [30]


@pytest.mark.native
@pytest.mark.parametrize("kind", ["memory", "shm"])
def test_calls(kind, shm_url, clock):
    limiter = Limiter(LIMITS, store=f"{shm_url}?size=1MB" if kind == "shm" else None, name="n", clock=clock)
    watched = [TEXT, ACCENTED, DATA, COST, clock, limiter._gate, type(limiter.peek()), *limiter._limits]
    size, counts = growth(lambda: exercise(limiter, clock), watched)
    assert size < 100  # A round is over a hundred calls, and the smallest object is 16 bytes.
    assert not any(counts)


def test_limiters_and_their_stores(memory):
    def live_and_die():
        clock = ManualClock()
        limiter = Limiter(LIMITS | {"e": FixedWindow("9/day", tz="UTC")}, store=memory(max_keys=20), clock=clock)
        for number in range(40):
            clock.advance(0.01)
            limiter.hit(number % 10)

    assert growth(live_and_die)[0] < 100


def test_a_limiter_goes_with_its_last_reference_and_its_decisions_stay_whole(memory):
    limiter = Limiter("2/s", store=memory())
    decision, alive = limiter.hit(), weakref.ref(limiter)
    del limiter
    assert alive() is None
    assert decision.limits["second"].remaining == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_shared_stores_let_go_of_files_and_sockets(shared_url):
    def held():
        for _ in range(20):
            Limiter("1/s", store=open_store(shared_url), name="leaks", on_error="raise").hit()
        gc.collect()
        return len(os.listdir("/proc/self/fd")) + Path("/proc/self/maps").read_text().count("/dev/shm/")

    before = held()
    assert held() < before + 10  # A thread that is still learning a cluster's slots may hold one or two.
