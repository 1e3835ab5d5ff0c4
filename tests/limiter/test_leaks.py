"""Nothing grows with use: no reference count, no memory, no mapping, no descriptor."""

import ast
import contextlib
import gc
import itertools
import logging
import os
import pickle
import sys
import tracemalloc
import weakref
from pathlib import Path

import pytest

import tidegate
from tidegate import Concurrent, FixedWindow, Limiter, ManualClock, SlidingCounter, TokenBucket, open_store
from tidegate._core.messages import Call, Result
from tidegate._stores import memory as stores

from tests.support import ROOT
from tests.support.servers import run_python
from tests.support.stores import every_store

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
                pickle.dumps((decision, repr(decision), decision._add_x_ratelimit([("a", "b")], True)))
                limiter.renew(decision)
                limiter.release(decision)
                limiter.settle(decision, 0)
    limiter.block(TEXT, 0.1)
    limiter.reset(DATA)
    with pytest.raises(TypeError):
        limiter.hit(TEXT, key=TEXT)


def growth(action, watched=(), rounds=120):
    """Of traced memory in bytes a round, and of the reference counts, over all the rounds after caches are warm."""

    def reading(rounds):
        for _ in range(rounds):
            action()
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # They keep names of attributes.
        return tracemalloc.get_traced_memory()[0], list(map(sys.getrefcount, watched))

    reading(20)  # Free-threaded Python frees some of what it collects only at the next collection.
    (old_size, old_counts), (size, counts) = reading(20), reading(rounds)
    return (size - old_size) / rounds, [new - old for old, new in zip(old_counts, counts, strict=True)]


def in_new_process(function, *arguments):
    """There no other test's threads allocate, and the interpreter's own tables are traced from their start."""
    source = f"from tests.limiter import test_leaks; print(test_leaks.{function.__name__}(*{arguments!r}))"
    environment = os.environ | {"PYTHONTRACEMALLOC": "1"}
    return ast.literal_eval(run_python(source, cwd=ROOT, env=environment))


def planted_growth(every):
    """A leak of 200 bytes a round on average, which comes in one step every so many rounds."""
    kept, rounds = [], itertools.count(1)
    return growth(lambda: next(rounds) % every or kept.append((TEXT, bytes(200 * every))), [TEXT])


@pytest.mark.process
@pytest.mark.parametrize("every", [1, 100])
def test_a_leak_would_show(every):
    size, counts = in_new_process(planted_growth, every)
    assert size > 100 and counts == [120 // every]


def growth_of_calls(url):
    clock = ManualClock()
    limiter = Limiter(LIMITS, store=url, name="n", clock=clock)
    watched = [TEXT, ACCENTED, DATA, COST, clock, limiter._fast_path, type(limiter.peek()), *limiter._backend.limits]
    return growth(lambda: exercise(limiter, clock), [*watched, Call, Result])


@pytest.mark.process
@pytest.mark.native
@pytest.mark.parametrize("kind", ["memory", "shm"])
def test_calls(kind, shm_url):
    size, counts = in_new_process(growth_of_calls, f"{shm_url}?size=1MB" if kind == "shm" else None)
    assert size < 100  # A round is over a hundred calls, and the smallest object is 16 bytes.
    assert not any(counts)


def growth_of_limiters(kind):
    logging.getLogger("tidegate").addFilter(lambda record: "no room for more keys" not in record.getMessage())

    def live_and_die():
        clock = ManualClock()
        store = getattr(stores, kind)(max_keys=20)
        limiter = Limiter(LIMITS | {"e": FixedWindow("9/day", tz="Europe/Berlin")}, store=store, clock=clock)
        for number in range(40):
            clock.advance(0.01)
            limiter.hit(number % 10)

    return growth(live_and_die, [Limiter, *Limiter.__bases__[: tidegate.NATIVE]])


@pytest.mark.process
def test_limiters_and_their_stores(memory):
    size, counts = in_new_process(growth_of_limiters, memory.__name__)
    assert size < 100 and not any(counts)


def test_a_limiter_goes_with_its_last_reference_and_its_decisions_stay_whole(memory):
    limiter = Limiter("2/s", store=memory())
    decision, alive = limiter.hit(), weakref.ref(limiter)
    del limiter
    assert alive() is None
    assert decision.limits["second"].remaining == 1


@every_store
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_shared_stores_let_go_of_files_and_sockets(shared_url):
    def held():
        for _ in range(20):
            Limiter("1/s", store=open_store(shared_url), name="leaks", on_error="raise").hit()
        gc.collect()
        return len(os.listdir("/proc/self/fd")) + Path("/proc/self/maps").read_text().count("/dev/shm/")

    before = held()
    assert held() < before + 10  # A thread that is still learning a cluster's slots may hold one or two.
