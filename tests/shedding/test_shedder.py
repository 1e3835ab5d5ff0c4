import asyncio
import contextlib
import gc
import logging
import pickle
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from prometheus_client import CollectorRegistry

from tidegate import LoadShedder, ManualClock, Overloaded, RateLimited
from tidegate._shedding.gate import INSIDE, REFUSED, Gate
from tidegate._shedding.room import Room
from tidegate.metrics import Prometheus
from tidegate.testing import isolated

from tests.support.limiters import settled
from tests.support.servers import eventually


class Crowd:
    """Tasks that wait behind one that has the only place. Each leaves as soon as it is admitted."""

    def __init__(self, **options):
        self.clock = ManualClock()
        self.shedder = LoadShedder(1, **{"max_wait": 60, "clock": self.clock} | options)
        self.served, self.refused, self.tasks = [], [], []
        self.blocker = self.shedder.hold()
        self.blocker.__enter__()

    async def add(self, name, key="", **options):
        async def call():
            try:
                async with self.shedder.hold(key, **options):
                    self.served.append(name)
            except Overloaded:
                self.refused.append(name)

        self.tasks.append(asyncio.create_task(call()))
        await asyncio.sleep(0)

    async def let_through(self):
        self.blocker.__exit__()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        assert (self.shedder.in_flight, self.shedder.waiting) == (0, 0)
        return self.served


def run(scenario):
    asyncio.run(scenario(Crowd()))


def test_it_has_no_limit_until_it_needs_one():
    shedder = LoadShedder(name="api")
    with contextlib.ExitStack() as stack:
        for _ in range(500):
            stack.enter_context(shedder.hold())
        assert repr(shedder) == "<LoadShedder 'api': limit=None, in_flight=500, waiting=0>"
    assert shedder.in_flight == 0


def test_a_short_queue_is_served_in_order_and_by_priority():
    async def scenario(crowd):
        for name, priority in [("a", 1), ("b", 0), ("c", 1), ("d", -1), ("e", 0)]:
            await crowd.add(name, name, priority=priority)
        assert crowd.shedder.waiting == 5
        assert await crowd.let_through() == list("dbeac")

    run(scenario)


def test_keys_take_turns_by_weight():
    async def scenario(crowd):
        for key, weight in [("heavy", 2), ("light", 1)]:
            for _ in range(12):
                await crowd.add(key, key, weight=weight)
        await crowd.add("late", ("late", 7))
        first = (await crowd.let_through())[:13]
        assert (first.count("heavy"), first.count("light"), first.count("late")) == (8, 4, 1)

    run(scenario)


def test_once_a_queue_stands_the_newest_go_first():
    async def scenario(crowd):
        for number in range(10):
            await crowd.add(number)
        crowd.clock.advance(61)
        for number in range(10, 20):
            await crowd.add(number)
        assert await crowd.let_through() == list(range(19, 9, -1))
        assert crowd.refused == list(range(10))

    run(scenario)


def test_a_refusal_is_a_rate_limited_that_says_when_to_retry():
    shedder = LoadShedder(1, max_wait=0)
    with shedder.hold(), pytest.raises(RateLimited, match="overloaded; retry in 1 s") as caught, shedder.hold():
        pytest.fail("it was admitted")
    assert type(caught.value) is Overloaded and caught.value.decision.retry_after == 1
    assert not pickle.loads(pickle.dumps(caught.value)).decision
    assert (shedder.in_flight, shedder.waiting) == (0, 0)


@pytest.mark.parametrize("clock", [None, ManualClock(5)])
def test_a_wait_runs_out_by_itself_and_moves_no_clock(clock):
    shedder = LoadShedder(1, max_wait="10ms", clock=clock)
    with shedder.hold(), pytest.raises(Overloaded), shedder.hold():
        pytest.fail("it was admitted")
    assert shedder.waiting == 0 and (not clock or clock.now == 5)


def test_a_task_that_is_cancelled_just_as_it_is_admitted_passes_its_place_on():
    async def scenario(crowd):
        for name in "abc":
            await crowd.add(name)
        crowd.tasks[1].cancel()
        crowd.blocker.__exit__()
        crowd.tasks[0].cancel()
        assert await crowd.let_through() == ["c"]

    run(scenario)


def test_cancellations_at_random_leak_nothing():
    shedder, rng, most = LoadShedder(3, max_wait=60), random.Random(1), [0]

    async def call():
        async with shedder.hold(rng.choice("abc"), priority=rng.randrange(2)):
            most[0] = max(most[0], shedder.in_flight)
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)

    async def main():
        tasks = []
        for _ in range(2000):
            tasks += [asyncio.create_task(call()) for _ in range(2)]
            rng.choice(tasks[-20:]).cancel()
            await asyncio.sleep(0)
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    assert (most[0], shedder.in_flight, shedder.waiting) == (3, 0, 0)


def test_threads_asyncio_and_trio_share_one():
    shedder, inside, most = LoadShedder(2, max_wait=60), [], []

    def blocking():
        for _ in range(200):
            with shedder.hold():
                inside.append(None)
                most.append(len(inside))
                inside.pop()

    async def awaiting(sleep):
        for _ in range(200):
            async with shedder.hold():
                inside.append(None)
                await sleep(0)
                most.append(len(inside))
                inside.pop()

    jobs = [blocking, lambda: asyncio.run(awaiting(asyncio.sleep)), lambda: trio.run(awaiting, trio.sleep)] * 2
    with ThreadPoolExecutor(6) as threads:
        for job in [threads.submit(job) for job in jobs]:
            job.result()
    assert len(most) == 1200 and max(most) <= 2 and shedder.in_flight == 0


def test_a_cancelled_trio_task_stops_waiting():
    shedder = LoadShedder(1, max_wait=60)

    async def main():
        async with shedder.hold():
            with trio.move_on_after(0.001) as scope:
                async with shedder.hold():
                    pytest.fail("it was admitted")
            assert scope.cancelled_caught and shedder.waiting == 0

    trio.run(main)
    assert shedder.in_flight == 0


def test_a_thread_is_woken_by_a_task():
    shedder, admitted = LoadShedder(1, max_wait=60), threading.Event()

    def call():
        with shedder.hold():
            admitted.set()

    async def main():
        async with shedder.hold():
            threading.Thread(target=call).start()
            await settled(lambda: shedder.waiting)
            assert not admitted.is_set()

    asyncio.run(main())
    assert admitted.wait(30)


def test_the_real_class_finds_a_pools_limit_on_a_manual_clock():
    """Four places of 20 ms each, under three times their capacity."""
    clock = ManualClock(1000)
    shedder, pool, ends, answers = LoadShedder(clock=clock), asyncio.Semaphore(4), {}, []

    async def call(began):
        with contextlib.suppress(Overloaded):
            async with shedder.hold(), pool:
                ends.setdefault(round(clock.now + 0.02, 3), []).append(done := asyncio.Event())
                await done.wait()
            answers.append((began, clock.now - began))

    async def main():
        tasks = set()
        for _ in range(1200):
            clock.advance(0.005)
            for done in ends.pop(round(clock.now, 3), []):
                done.set()
            tasks |= {asyncio.create_task(call(clock.now)) for _ in range(3)}
            for _ in range(4):
                await asyncio.sleep(0)
        assert 3 <= shedder.limit <= 12

    asyncio.run(main())
    times = [time for began, time in answers if 1003 <= began < 1005]
    assert len(times) >= 380 and max(times) <= 0.1


@pytest.mark.parametrize("start", [0, 1000])
def test_a_queue_before_the_application_stands_from_when_it_began(start):
    gate, states = Gate(start, None, None), []
    for now in (start, start + 1):
        gate.arrive(place := LoadShedder().hold(), now, held_up=5)
        states.append(place.state)
        gate.leave(place, now)
    assert states == [INSIDE, REFUSED]


def test_memory_is_bounded_under_many_tenants():
    shedder = LoadShedder(1, max_wait=0, clock=ManualClock())

    def memory_after(keys):
        for key in keys:
            with contextlib.suppress(Overloaded), shedder.hold(str(key)):
                pytest.fail("it was admitted")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with shedder.hold():
            assert memory_after(range(20_000)) < 500_000
    finally:
        tracemalloc.stop()


def test_memory_is_bounded_under_many_priorities():
    room, shedder = Room(), LoadShedder()
    room.add(last := shedder.hold(), newest_first=False)
    for priority in range(-1000, 0):
        room.add(shedder.hold(priority=priority), newest_first=False)
        room.remove(room.take_turn(newest_first=False))
    assert len(room._virtual_time) < 100 and room.take_turn(newest_first=False) is last


def test_one_line_is_logged_when_shedding_starts_and_one_when_it_ends(caplog):
    clock = ManualClock()
    shedder = LoadShedder(1, max_wait=0, name="api", clock=clock)
    with caplog.at_level(logging.WARNING, "tidegate"), shedder.hold():
        for _ in range(3):
            clock.advance(1)
            with pytest.raises(Overloaded), shedder.hold():
                pass
        clock.advance(5)
        eventually(lambda: "'api' has stopped" in caplog.text)
    assert [line for line in caplog.messages if "'api'" in line] == [
        "the load shedder 'api' has started to refuse calls, with 1 in progress and 0 waiting",
        "the load shedder 'api' has stopped refusing calls, after 3 in 2 s",
    ]


def test_metrics():
    registry = CollectorRegistry()
    shedder = LoadShedder(1, max_wait=0, name="measured", observer=Prometheus(registry))

    def sample(name, **labels):
        return registry.get_sample_value(name, {"limiter": "measured", **labels})

    with shedder.hold():
        for _ in range(2):
            with pytest.raises(Overloaded), shedder.hold():
                pass
        assert [sample("tidegate_shedder", part=part) for part in ("limit", "in_flight", "waiting")] == [1, 1, 0]
    assert [sample("tidegate_decisions_total", rule="shed", outcome=each) for each in ("admitted", "shed")] == [1, 2]


def test_a_test_gets_fresh_state_and_the_old_comes_back():
    shedder = LoadShedder(1, max_wait=0)
    with shedder.hold():
        with isolated(), shedder.hold():
            assert shedder.in_flight == 1
        assert shedder.in_flight == 1
    assert shedder.in_flight == 0


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: LoadShedder(0), ValueError, "the limit must be from 1"),
        (lambda: LoadShedder("10/s"), TypeError, "the limit must be a whole number"),
        (lambda: LoadShedder(max_wait=-1), ValueError, "max_wait"),
        (lambda: LoadShedder(latency=0), ValueError, "above 0"),
        (lambda: LoadShedder(clock=0), TypeError, "ManualClock"),
        (lambda: LoadShedder().hold([]), TypeError, "key"),
        (lambda: LoadShedder().hold(priority=0.5), TypeError, "priority"),
        (lambda: LoadShedder().hold(weight=0), ValueError, "weight"),
        (lambda: LoadShedder().hold(weight=float("nan")), ValueError, "weight"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_place_serves_one_block_at_a_time():
    shedder = LoadShedder()
    place = shedder.hold()
    with place, pytest.raises(RuntimeError, match="call hold"), place:
        pass
    with place:
        assert shedder.in_flight == 1
    assert shedder.in_flight == 0
