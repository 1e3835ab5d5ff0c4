"""The async methods on each event loop, and what else a process may do to a limiter."""

import asyncio
import itertools
import pickle
import re
import uuid

import anyio
import pytest

import tidegate
from tidegate import Concurrent, Hierarchy, LeakyBucket, Limiter, RateLimited, Share, TokenBucket, open_store, web
from tidegate.shaping import Shaper

from tests.support.limiters import on, warmed
from tests.support.servers import CELLS, calls, free_port, run_python
from tests.support.stores import every_store


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def run(request):
    backend, options = ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else (request.param, {})
    return lambda main: anyio.run(main, backend=backend, backend_options=options)


@every_store
def test_every_async_method(make, clock, run):
    limiter = make(["3/s", Concurrent(9)])

    async def main():
        decision = await limiter.hit_async("k", 2)
        await limiter.settle_async(decision, 3)
        assert await limiter.renew_async(decision) and not await limiter.peek_async("k")
        await limiter.release_async(decision)
        async with limiter.hold("k") as waited, limiter:
            assert (clock.now, waited.limits["concurrent"].remaining) == (1, 8)
        await limiter.block_async("k", 50)
        with pytest.raises(RateLimited):
            await limiter.acquire_async("k", timeout=49)
        await limiter.reset_async("k")
        assert (await limiter.acquire_async("k")).remaining == 2

    run(main)


def test_waiting_in_real_time_and_being_woken_from_a_thread(store, run):
    limiter = Limiter([LeakyBucket("200/s", 9), Concurrent(1, 3600)], store=store, name=uuid.uuid4().hex)

    async def main():
        held = await limiter.acquire_async()
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, limiter.release, held)
            assert await limiter.acquire_async(timeout=30)

    run(main)


def test_hierarchies_and_chunks(clock, run):
    shaper = Shaper(Hierarchy({"all": Share("100/s", burst=10)}, clock), key="all")

    async def source():
        yield bytes(110)

    async def main():
        return b"".join([piece async for piece in shaper.chunks_async(source())])

    assert run(main) == bytes(110) and clock.now == 1


def test_an_outage(run):
    limiter = Limiter("5/s", store=f"redis://127.0.0.1:{free_port()}", name="n")
    assert run(limiter.hit_async).degraded


def test_requests_too_large_for_one_write(server, run):
    limiter = on(server.url, {f"{number}{'x' * 190}": "9/day" for number in range(64)})

    async def main():
        async with anyio.create_task_group() as group:
            for number in range(400):
                group.start_soon(limiter.hit_async, number)

    run(main)
    assert len(server("KEYS", CELLS)) == 400 * 64


@pytest.mark.parametrize("limit", ["600/s", TokenBucket("600/s")], ids=["log", "bucket"])
def test_waiters_that_share_a_visit_go_in_order_and_each_has_its_own_charge(make, clock, run, limit):
    limiter, numbers, order, first = make(limit), itertools.count(), [], []

    async def call():
        number = next(numbers)
        decision = await limiter.acquire_async(cost=200 if number == 70 else 1 + number % 9)
        order.append(number)
        first.extend([decision] * (number < 60))

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(150):
                group.start_soon(call)

    run(main)
    assert order == list(range(150))
    spent = itertools.accumulate(1 + number % 9 for number in range(60))
    assert [decision.remaining for decision in first] == [600 - total for total in spent]


def test_a_queue_that_is_refused_nothing_takes_few_round_trips(server, run):
    limiter, decisions = warmed(on(server.url, "1000/hour")), []
    limiter.peek()
    server("CONFIG", "RESETSTAT")

    async def call():
        decisions.append(await limiter.acquire_async(cost=2))

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(200):
                group.start_soon(call)

    run(main)
    assert calls(server, "evalsha") <= 3
    limiter.settle(decisions[100], 0)
    assert limiter.peek().remaining == 1000 - 2 * 199


def test_a_group_that_no_longer_fits_goes_one_by_one(redis_url, clock):
    ours, theirs = (on(f"{redis_url}?prefix={name}", "10/s", clock=clock) for name in [uuid.uuid4().hex] * 2)

    async def call(number):
        await ours.acquire_async()
        if number == 0:
            theirs.hit(cost=7)
        return clock.now

    async def main():
        return await asyncio.gather(*map(call, range(6)))

    assert asyncio.run(main()) == [0, 0, 0, 1, 1, 1]


def test_with_no_event_loop_only_a_wait_is_an_error():
    limiter = Limiter("1/hour")
    with pytest.raises(StopIteration):
        limiter.hit_async().send(None)
    with pytest.raises(RuntimeError, match="asyncio or trio"):
        limiter.acquire_async().send(None)


SECOND_INTERPRETER = """
import _testcapi
use = '''
import tidegate
limiter = tidegate.Limiter("5/hour")
limiter.settle(limiter.hit(), 3)
assert limiter.hit(bytes(5), cost=True.real).remaining == 4 and limiter.hit(2**70).remaining == 4
print(tidegate.NATIVE, limiter.peek().remaining, flush=True)
'''
exec(use)
assert _testcapi.run_in_subinterp(use) == 0
exec(use)
"""


@pytest.mark.process
def test_a_second_interpreter_as_under_mod_wsgi():
    pytest.importorskip("_testcapi")
    assert run_python(SECOND_INTERPRETER).splitlines() == [f"{tidegate.NATIVE} 2"] * 3


@every_store
def test_public_classes_name_their_public_module(shared_url):
    for module in (tidegate, web):
        public = [getattr(module, name) for name in module.__all__]
        assert {each.__module__ for each in public if callable(each)} == {module.__name__}
    store = open_store(shared_url, timeout=19)
    limiter = Limiter(["5/s", Concurrent(2)], store=store, name=uuid.uuid4().hex, clock=tidegate.ManualClock())
    decision = limiter.hit()
    assert repr(type(decision)) == "<class 'tidegate.Decision'>"
    for value in (limiter, store, decision, RateLimited(decision), decision.limits["second"], Share("1/s")):
        assert not re.search(rb"tidegate\._", data := pickle.dumps(value))
        assert repr(pickle.loads(data)) == repr(value)
    assert pickle.loads(pickle.dumps(limiter))._backend.store.timeout == 19
