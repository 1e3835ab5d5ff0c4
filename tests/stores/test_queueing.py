"""Slow is not down: calls wait their turn, and those that wait together share a visit."""

import asyncio
import contextlib
import ctypes
import random
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Concurrent, Limiter, SlidingLog, StoreError, open_store
from tidegate._core.messages import HIT, PEEK, RESET, SETTLE, Call, Command
from tidegate._runtime.runtime import ASYNC, BLOCKING, run_sync
from tidegate._stores import Busy, Outage, batches, sqlite_cells

from tests.support.limiters import each_algorithm, each_way, gather, warmed
from tests.support.servers import eventually
from tests.support.stores import cases

pytestmark = pytest.mark.server


@pytest.fixture(params=cases(["sqlite", "postgres"]))
def url(request):
    """With the default timeout."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def limiter_on():
    with contextlib.ExitStack() as stack:

        def limiter_on(url, limits="5/hour", timeout=0.25, **options):
            stack.callback((store := open_store(url, timeout=timeout)).close)
            return Limiter(limits, store=store, **{"name": uuid.uuid4().hex} | options)

        yield limiter_on


def outcome(decisions):
    """How many were admitted, and how many degraded."""
    return sum(map(bool, decisions)), sum(each.degraded for each in decisions)


def visits_of(limiter, before=lambda: None):
    """A list that gets the number of commands in each visit."""
    store, sizes = limiter._backend.store, []
    visit = store._visit
    store._visit = lambda commands: (before(), sizes.append(len(commands)), visit(commands))[2]
    return sizes


def hold_the_gil(seconds=0.35):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@pytest.mark.parametrize("keys", [1, 1000])
def test_a_flood_is_decided_exactly_and_in_order(url, patient_for_replies, limiter_on, keys):
    limiter = limiter_on(url, f"{3000 // keys}/minute")
    limiter._backend.store.longest_wait = 60  # However slow the test machine is.
    decisions = gather(limiter, [number % keys for number in range(5000)])
    assert outcome(decisions) == (3000, 0) and all(decisions[:3000])


def test_a_flood_gets_past_no_ban(url, patient_for_replies, limiter_on):
    limiter_on(url, "100/minute", name=(name := uuid.uuid4().hex), timeout=20).block("eve", 600)
    (limiter := limiter_on(url, "100/minute", name=name))._backend.store.longest_wait = 60
    assert outcome(gather(limiter, ["eve"] * 1000)) == (0, 0)


def test_floods_from_three_workers_share_the_limit(url, patient_for_replies, limiter_on):
    name = uuid.uuid4().hex
    limiters = [limiter_on(url, "600/minute", name=name) for _ in range(3)]
    for limiter in limiters:
        limiter._backend.store.longest_wait = 60
    with ThreadPoolExecutor(3) as threads:
        floods = list(threads.map(lambda limiter: gather(limiter, [""] * 400), limiters))
    assert outcome([each for flood in floods for each in flood]) == (600, 0)


def test_leases_that_are_released_in_a_flood_are_free(url, patient_for_replies, limiter_on):
    limiter = limiter_on(url, Concurrent(5))
    limiter._backend.store.longest_wait = 60
    held = gather(limiter, [""] * 5)

    async def main():
        await asyncio.gather(*map(limiter.hit_async, range(3000)), *map(limiter.release_async, held))

    asyncio.run(main())
    assert outcome(held) == (5, 0) and limiter.peek().remaining == 5


@pytest.mark.parametrize("prefetch", [0, 0.05])
def test_calls_that_wait_together_make_one_visit(url, limiter_on, prefetch):
    limiter, queued = warmed(limiter_on(url, "300/minute", timeout=20, prefetch=prefetch)), threading.Event()
    sizes = visits_of(limiter, queued.wait)

    async def main():
        calls = asyncio.gather(*(limiter.hit_async() for _ in range(400)))
        await asyncio.sleep(0)
        queued.set()
        return await calls

    admitted, degraded = outcome(asyncio.run(main()))
    assert not degraded and 250 < admitted <= 300 if prefetch else (admitted, degraded) == (300, 0)
    assert len(sizes) <= (20 if prefetch else 2)


def test_threads_share_visits_too(url, limiter_on):
    limiter = warmed(limiter_on(url, timeout=20))
    store = limiter._backend.store
    sizes = visits_of(limiter, lambda: sizes or eventually(lambda: len(store._waiting) == 19))
    with ThreadPoolExecutor(20) as threads:
        assert outcome(list(threads.map(lambda _: limiter.hit(), range(20)))) == (5, 0)
    assert sizes == [1, 19]


def test_leases_of_one_visit_have_stamps_of_their_own(url, limiter_on):
    limiter = limiter_on(url, Concurrent(5), timeout=20)
    store, (limit,) = limiter._backend.store, limiter._backend.limits
    results = store._visit([Command(HIT, [Call(limit, "", 1)], None)] * 5)
    assert len({result.stamp for (result,) in results}) == 5


@each_algorithm
def test_a_shared_visit_gives_the_answers_of_memory(url, limiter_on, clock, kind, monkeypatch):
    for name, value in {"_LONG_ROW": 6, "_SHORTEST_RUN": 3, "_KEPT_IN_ROW": 1}.items():
        monkeypatch.setattr(sqlite_cells, name, value)
    backend = limiter_on(url, kind("120/s"), timeout=20, clock=clock)._backend
    (limit,), memory, dice, held = backend.limits, open_store("memory://"), random.Random(0), []

    def step():
        if held and dice.random() < 0.25:
            key, cost, *receipts = held.pop(-dice.randint(1, min(len(held), 60)))
            return [Command(SETTLE, [Call(limit, key, -cost, receipt)], clock) for receipt in receipts]
        operation = dice.choices([HIT, PEEK, RESET], [300, 200, 1])[0]
        cost = dice.randint(0, 121) if operation == PEEK else dice.randint(1, 3)
        return [Command(operation, [Call(limit, dice.choice("aaab"), cost)], clock)] * 2

    for _ in range(300):
        clock.advance(dice.choice([0, 0.01, 0.03]))
        ours, theirs = zip(*(step() for _ in range(dice.randint(1, 6))), strict=True)
        for command, (got,) in zip(theirs, backend.store._visit(ours), strict=True):
            (wanted,) = run_sync(memory.execute(BLOCKING, command))
            assert got.fields() | {"generation": 0} == wanted.fields() | {"generation": 0}
            if command.operation == HIT and not got.wait:
                held.append((command.calls[0].key, command.calls[0].cost, got, wanted))


def test_a_damaged_value_fails_only_its_own_calls(postgres, limiter_on):
    limiter = warmed(limiter_on(postgres.url, SlidingLog("5/hour"), timeout=20))
    limiter.hit("bad")
    postgres("UPDATE tidegate SET value = '\\x07' WHERE key LIKE %s", f"{limiter.name}:%bad")

    async def main():
        return await asyncio.gather(*map(limiter.hit_async, ["a", "a", "bad", "a"]), return_exceptions=True)

    *before, error, after = asyncio.run(main())
    assert isinstance(error, StoreError) and [each.remaining for each in (*before, after)] == [4, 3, 2]


def hits(limiter, count):
    """Straight from the store: the results or the error of each."""
    store, (limit,) = limiter._backend.store, limiter._backend.limits

    async def main():
        flows = [ASYNC.shield(store.execute(ASYNC, Command(HIT, [Call(limit, "", 1)], None))) for _ in range(count)]
        return await asyncio.gather(*flows, return_exceptions=True)

    return asyncio.run(main())


def test_a_call_that_queues_for_too_long_is_never_sent_and_is_no_outage(url, limiter_on, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_COMMANDS", 1)
    limiter = warmed(limiter_on(url, "1000/minute", timeout=20))
    limiter._backend.store.longest_wait = 0.5
    visits_of(limiter, lambda: time.sleep(0.02))
    errors = [each for each in hits(limiter, 500) if isinstance(each, Exception)]
    assert {type(error) for error in errors} == {Busy}
    assert not (after := limiter.peek()).degraded and after.remaining == 500 + len(errors)


def test_calls_behind_a_visit_that_hangs_meet_an_outage(sqlite_url, limiter_on):
    limiter = warmed(limiter_on(sqlite_url))
    store, entered = limiter._backend.store, threading.Event()
    store.longest_wait = 0.1
    visits_of(limiter, entered.set)
    with ThreadPoolExecutor(1) as thread:
        with store._lock:  # As a call on a disk that hangs would.
            first = thread.submit(limiter.hit)
            entered.wait()
            assert {type(each) for each in hits(limiter, 50)} == {Outage}
        assert first.result().remaining == 4
    eventually(lambda: not limiter.peek().degraded)
    assert limiter.peek().remaining == 4


def test_other_writers_to_a_file_are_no_outage(sqlite_url, limiter_on, monkeypatch):
    """The rival gets the lock back before each of our tries."""
    limiter = warmed(limiter_on(sqlite_url, timeout=0.05))
    store = limiter._backend.store
    store.longest_wait, transact = 0.3, store._transact
    path = sqlite_url.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as rival:

        def behind_the_rival(*arguments):
            rival.executescript("REPLACE INTO runs VALUES ('', 0, 0, 0, randomblob(8)); BEGIN IMMEDIATE")
            return transact(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(store, "_transact", behind_the_rival)
            assert [type(each) for each in hits(limiter, 1)] == [Busy]
    assert outcome([limiter.hit()]) == (1, 0)


@pytest.mark.parametrize("stall", [0.35, 1.3], ids=["briefly", "until the server frees its locks"])
def test_a_worker_that_stalls_with_a_key_locked_is_no_outage(postgres_url, limiter_on, monkeypatch, stall):
    name, change, runs, waiting = uuid.uuid4().hex, batches.VisitCells.run, [], []
    limiter, other = (warmed(limiter_on(postgres_url, name=name)) for _ in range(2))

    def stalling(self, commands, now):
        if threading.current_thread() is threading.main_thread():
            runs.append(self)
            if len(runs) == 1:  # After this conflict, it locks first.
                thread.submit(other.hit).result()
            elif len(runs) == 2:
                waiting.append(thread.submit(other.hit))
                time.sleep(stall)
        return change(self, commands, now)

    monkeypatch.setattr(batches.VisitCells, "run", stalling)
    with ThreadPoolExecutor(1) as thread:
        assert outcome([limiter.hit(), waiting[0].result()]) == (2, 0)
    assert limiter.peek().remaining == 2


@each_way
@pytest.mark.parametrize("name", cases(["sqlite", "postgres", "redis"]))
def test_a_held_gil_is_no_outage(request, name, limiter_on, hit):
    """It is held again and again, from before the first connection."""
    limiter, done = limiter_on(request.getfixturevalue(f"{name}_url")), threading.Event()

    def stall():
        for _ in range(4):
            if not done.wait(0.001):
                hold_the_gil()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(stall)
        decisions = [hit(limiter) for _ in range(20)]
        done.set()
    assert outcome(decisions) == (5, 0)
