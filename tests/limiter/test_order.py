"""Order among processes. Each has a store object of its own here, as a process would."""

import asyncio
import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Concurrent, Limiter, RateLimited, TokenBucket, open_store
from tidegate._limiter import line
from tidegate._limiter.queues import WaitQueues
from tidegate._runtime.runtime import ASYNC

from tests.support.limiters import settled, warmed
from tests.support.servers import eventually, run_python
from tests.support.stores import every_store

pytestmark = pytest.mark.slow


@pytest.fixture
def process(shared_url):
    name, stores = uuid.uuid4().hex, []

    def process(limits, **options):
        stores.append(open_store(shared_url))
        return Limiter(limits, store=stores[-1], name=name, on_error="raise", **options)

    yield process
    for store in stores:
        store.close()


@pytest.fixture
def lasting_posts(monkeypatch):
    """However slow the test machine is, no waiter is taken for dead."""
    monkeypatch.setattr(line, "_POST_LASTS", 30_000_000)
    bid = line.SharedLine._bid

    def never_late(self, name):
        if (due := self._due.get(name)) is not None:
            self._due[name] = max(due, self._blocks.now())
        return bid(self, name)

    monkeypatch.setattr(line.SharedLine, "_bid", never_late)


def priorities_posted(limiter):
    (data,) = limiter._backend.store.read_blobs([f"line:{limiter.name}"])
    return sorted(bid[0] for _, bids in json.loads(data or "{}").values() for bid in bids.values())


@every_store
def test_a_lower_number_goes_first(process, lasting_posts):
    holder, order = process(Concurrent(1)), []
    held = holder.hit()

    async def call(limiter, priority):
        async with limiter.hold(priority=priority):
            order.append(priority)

    async def main():
        limiters = {priority: process(Concurrent(1)) for priority in (2, 0, 1)}
        calls = asyncio.gather(*[call(limiters[each], each) for each in list(limiters) * 3])
        await settled(lambda: priorities_posted(holder) == [0, 1, 2])
        await settled(lambda: all(each._backend.line._rivals for each in limiters.values()))
        await asyncio.gather(*[asyncio.to_thread(each._backend.line._sync) for each in limiters.values()])
        holder.release(held)
        await calls

    asyncio.run(main())
    assert order == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.also_on("shm")
@pytest.mark.parametrize(("priority", "prefetch"), [(0, 0), (1, 0), (1, 0.05)])
def test_a_large_call_is_not_overtaken_for_ever(process, priority, prefetch):
    """The batch never leaves room for it by chance, so without order it would wait until its timeout."""
    limit, stop = TokenBucket("120000/s", burst=40_000), threading.Event()
    large = process(limit)

    def batch(limiter):
        while not stop.is_set():
            limiter.acquire(cost=2000, priority=1)

    with ThreadPoolExecutor() as threads:
        batches = [threads.submit(batch, process(limit, prefetch=prefetch)) for _ in range(2)]
        try:
            eventually(lambda: large.peek().remaining < 2000)
            assert large.acquire(cost=40_000, priority=priority, timeout=20)
        finally:
            stop.set()
    assert [each.result() for each in batches] == [None, None]


@every_store
def test_a_newcomer_that_would_fit_leaves_the_room_to_a_waiter(process, lasting_posts):
    waiter, newcomer = process("10/hour"), process("10/hour")
    waiter.hit("", 5)

    async def main():
        task = asyncio.ensure_future(waiter.acquire_async(cost=8))
        await settled(lambda: waiter._backend.line._announced_at)
        with pytest.raises(RateLimited) as refusal:
            await newcomer.acquire_async(timeout=0)
        assert not refusal.value.decision
        assert await newcomer.acquire_async("another key", timeout=0)
        assert await newcomer.acquire_async(priority=-1, timeout=0)
        task.cancel()
        await settled(lambda: not priorities_posted(waiter) and newcomer._backend.line.is_stale())
        return await newcomer.acquire_async(timeout=0)

    assert asyncio.run(main()).remaining == 3


@pytest.mark.process
@pytest.mark.also_on("shm")
def test_the_post_of_a_dead_waiter_lapses_within_a_second(process, shared_url):
    survivor = process("10/hour")
    survivor.hit("", 5)
    run_python(f"""
import os, threading, time
from tidegate import Limiter
limiter = Limiter("10/hour", store={shared_url!r}, name={survivor.name!r})
threading.Thread(target=limiter.acquire, args=["", 8]).start()
while not limiter._backend.line._announced_at:
    time.sleep(0.01)
os._exit(0)
""")
    for data in filter(None, survivor._backend.store.read_blobs([f"line:{survivor.name}"])):
        assert max(until for until, _ in json.loads(data).values()) < (time.time() + 1) * 1e6
    assert survivor.acquire(timeout=30).remaining == 4


def counted(limiter):
    """The names of the store's methods, as they are called."""
    store, visits = limiter._backend.store, []
    for name in ("execute", "update_blob", "read_blobs"):
        method = getattr(store, name)
        setattr(
            store, name, lambda *each, name=name, method=method, **more: visits.append(name) or method(*each, **more)
        )
    return visits


def test_no_visit_while_nobody_waits(process):
    visits = counted(limiter := warmed(process("1000/hour")))
    for priority in range(20):
        limiter.acquire(priority=priority)
    assert visits == ["execute"] * 20


def test_a_call_that_finds_nobody_waiting_makes_no_waiter_and_no_queue(process, monkeypatch):
    visits = counted(limiter := warmed(process("1000/hour")))
    monkeypatch.delattr(WaitQueues, "join")
    monkeypatch.setattr(type(ASYNC), "waiter", None)
    assert asyncio.run(limiter.acquire_async(timeout=5)).remaining == 999
    assert visits == ["execute"] and not limiter._backend.queues.lone


def test_a_call_whose_first_visit_is_under_way_is_not_overtaken(process):
    limiter, order = warmed(process("10/hour")), []
    limiter.hit("", 5)

    async def call(cost):
        await limiter.acquire_async(cost=cost)
        order.append(cost)

    async def main():
        calls = asyncio.gather(call(8), call(1))
        await settled(lambda: any(queue.refusal for queue in limiter._backend.queues.by_name.values()))
        await limiter.reset_async()
        await calls

    asyncio.run(main())
    assert order == [8, 1]


def test_tasks_that_ask_for_the_same_skip_the_queue_only_while_there_is_ample_room(redis_url, monkeypatch):
    limiter = warmed(Limiter("1000/hour", store=f"{redis_url}?timeout=20", name=uuid.uuid4().hex))
    join, joined = WaitQueues.join, []
    monkeypatch.setattr(WaitQueues, "join", lambda *arguments: joined.append(1) or join(*arguments))

    async def crowd(size, cost=1):
        joined.clear()
        calls = [limiter.acquire_async(cost=cost, timeout=5) for _ in range(size)]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [not isinstance(each, RateLimited) for each in answers], len(joined)

    async def main():
        assert await crowd(10) == ([True] * 10, 10)
        assert await crowd(100) == ([True] * 100, 0)
        assert await crowd(10, cost=2) == ([True] * 10, 10)
        await limiter.hit_async(cost=860)
        admitted, _ = await crowd(10, cost=2)
        assert admitted == [True] * 5 + [False] * 5
        await limiter.reset_async()
        await limiter.hit_async(cost=600)
        assert [await crowd(10) for _ in range(2)] == [([True] * 10, 10)] * 2

    asyncio.run(main())


def test_a_refund_during_a_first_visit_is_not_missed(process, monkeypatch):
    limiter = warmed(process("10/hour"))
    spent, execute = limiter.hit("", 10), limiter._backend.store.execute

    async def refund_before_the_reply(runtime, command):
        monkeypatch.undo()
        results = await execute(runtime, command)
        limiter.settle(spent, 0)
        return results

    monkeypatch.setattr(limiter._backend.store, "execute", refund_before_the_reply)
    assert asyncio.run(asyncio.wait_for(limiter.acquire_async(), 30)).remaining == 9


def test_long_waits_on_many_keys_do_not_poll(process):
    limiter, witness = process("1/hour"), process("1/hour")
    for key in range(50):
        limiter.hit(key)
    visits = counted(warmed(limiter))

    async def main():
        tasks = [asyncio.ensure_future(limiter.acquire_async(key)) for key in range(50)]
        await settled(lambda: len(priorities_posted(witness)) == 50)
        posts = visits.count("update_blob")
        await settled(lambda: visits.count("update_blob") > posts)
        return tasks

    asyncio.run(main())
    assert visits.count("execute") == 50


@pytest.mark.server
def test_in_an_outage_each_process_keeps_its_own_order(server, patient):
    waiter, other = (Limiter("10/hour", store=open_store(server.url), name="n") for _ in range(2))
    eventually(lambda: not waiter.hit("", 0).degraded and not other.hit("", 0).degraded)
    waiter.hit("", 5)

    async def main():
        task = asyncio.ensure_future(waiter.acquire_async(cost=8))
        await settled(lambda: priorities_posted(waiter))
        await asyncio.to_thread(other._backend.line._sync)
        with server.frozen():
            return task, await other.acquire_async(timeout=30)

    assert asyncio.run(main())[1].degraded


def test_calls_that_never_wait_post_nothing(process):
    limiter = warmed(process("1/hour"))
    limiter.hit("spent")
    visits = counted(limiter)
    assert limiter.acquire_any(["spent", "fresh"])[0] == "fresh"
    with pytest.raises(RateLimited):
        limiter.acquire("spent", timeout=1)
    assert visits == ["execute"] * 3 and not limiter._backend.line.is_in_use


def test_the_line_is_left_alone_once_calls_are_no_longer_refused(process):
    """These always have a queue, since each has to wait for another's visit."""
    limiter = process("1000000/s")
    limiter.block("", 3600)

    async def call():
        while True:
            await limiter.acquire_async(priority=1)
            await asyncio.sleep(0.001)

    async def main():
        tasks = [asyncio.ensure_future(call()) for _ in range(20)]
        await settled(lambda: limiter._backend.line._announced_at)
        await limiter.unblock_async("")
        await settled(lambda: not limiter._backend.line.is_in_use)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
