"""What a fleet admits while a real server is away, and what the server is told afterwards."""

import asyncio
import contextlib
import time

import pytest

from tidegate import Concurrent, FixedWindow, Limiter, StoreError, open_store
from tidegate._limiter.outages.errands import Errands

from tests.support import servers
from tests.support.limiters import burst
from tests.support.servers import eventually, run_python

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("patient")]


@pytest.fixture
def lasting_redis():
    with servers.Redis("appendonly yes", "appendfsync always") as server:
        yield server


@pytest.fixture(params=["server", "postgres"], ids=["redis", "postgres"])
def frozen(request):
    """A URL, and a context in which its server is frozen."""
    server = request.getfixturevalue(request.param)
    return server.url, server.frozen


def fleet(limits, url, name, size=4, **options):
    """Each has a store object of its own, as a worker does. They have counted each other."""
    limiters = [Limiter(limits, store=open_store(url), name=name, **options) for _ in range(size)]

    def has_counted(limiter):
        store = limiter._backend.store
        is_up = not limiter.peek("another key").degraded
        return is_up and store.shared_instance(Errands).fleet(store, name).size == size

    eventually(lambda: all([has_counted(limiter) for limiter in limiters]))  # noqa: C419 (each must be asked)
    return limiters


def used(limiter, key=""):
    decision = limiter.peek(key)
    return None if decision.degraded else max(status.used for status in decision.limits.values())


@pytest.fixture
def name(request):
    return request.node.name


@pytest.mark.parametrize(("limit", "count"), [(FixedWindow("200/month", tz="UTC"), 200), (Concurrent(3), 3)])
def test_what_was_seen_spent_stays_spent(frozen, name, limit, count):
    url, freeze = frozen
    workers = fleet(limit, url, name)
    assert sum(workers[turn % 4].hit().allowed for turn in range(count + 4)) == count
    with freeze():
        decisions = [worker.hit() for worker in workers * 50]
    assert all(each.degraded for each in decisions) and not any(decisions)


def test_a_fleet_shares_a_limit_that_none_has_seen(frozen, name):
    url, freeze = frozen
    workers = fleet("100/minute", url, name)
    with freeze():
        assert [burst(worker, 200) for worker in workers] == [25] * 4


def test_charges_reach_the_store_with_no_further_call(frozen, name):
    url, freeze = frozen
    limit = FixedWindow("1000/month", tz="UTC")
    workers = fleet(limit, url, name)
    assert all(worker.hit("another key") for worker in workers)  # Redis now has the script.
    with freeze():
        assert sum(burst(worker, 40) for worker in workers) == 160
    witness = Limiter(limit, store=open_store(url), name=name, on_error="deny")
    eventually(lambda: used(witness) == 160)
    eventually(lambda: [used(worker) for worker in workers] == [160] * 4)


def test_a_charge_that_was_carried_back_can_be_settled_renewed_and_released(frozen, name):
    url, freeze = frozen
    (limiter,) = fleet(["1000/day", Concurrent(3)], url, name, size=1)
    with freeze():
        limiter.peek()
        first, second = (limiter.hit("", {"day": cost, "concurrent": 1}) for cost in (400, 500))
    eventually(lambda: used(limiter) == 900)
    assert limiter.renew(first)
    limiter.settle(first, {"day": 100})
    limiter.release(first)
    assert [status.used for status in limiter.peek().limits.values()] == [600, 1]
    assert second.degraded


def test_hits_that_timed_out_and_ran_later_leave_no_lease(frozen, name):
    url, freeze = frozen
    (limiter,) = fleet(Concurrent(5), url, name, size=1)

    async def work(until):
        while time.monotonic() < until:
            decision = await limiter.hit_async()
            await asyncio.sleep(0.001)
            if decision:
                await limiter.release_async(decision)

    async def main():
        tasks = asyncio.gather(*[work(time.monotonic() + 0.8) for _ in range(20)])
        await asyncio.sleep(0.1)
        with freeze():
            await asyncio.sleep(0.5)
        await tasks

    asyncio.run(main())
    eventually(lambda: used(limiter) == 0, patience=10)  # A lease lasts for a minute.


@pytest.mark.parametrize("on_error", ["local", "allow", "deny", "raise"])
def test_a_blocking_hit_that_ran_later_leaves_no_lease(server, name, on_error):
    limiter = Limiter(Concurrent(5), store=server.url, name=name, on_error=on_error)
    limiter.release(limiter.hit())
    with server.frozen(), contextlib.suppress(StoreError):
        limiter.release(limiter.hit())
    witness = Limiter(Concurrent(5), store=open_store(server.url), name=name)
    eventually(lambda: used(witness) == 0, patience=10)


@pytest.mark.parametrize("on_error", ["local", "allow", "deny"])
@pytest.mark.parametrize("cost", [100, 950])
def test_a_settlement_waits_for_the_store(lasting_redis, on_error, cost):
    limiter = Limiter("1000/day", store=lasting_redis.url, name="n", on_error=on_error)
    decision = limiter.hit("", 900)
    lasting_redis.stop()
    limiter.settle(decision, cost)
    lasting_redis.start()
    witness = Limiter("1000/day", store=open_store(lasting_redis.url), name="n")
    eventually(lambda: used(witness) == cost)


def test_a_settlement_that_raised_can_be_repeated(lasting_redis):
    limiter = Limiter("1000/day", store=lasting_redis.url, name="n", on_error="raise")
    decision = limiter.hit("", 900)
    lasting_redis.stop()
    for _ in range(2):
        with pytest.raises(StoreError, match="unavailable"):
            limiter.settle(decision, 100)
    lasting_redis.start()
    eventually(lambda: not Limiter("1/s", store=lasting_redis.url, name="other").peek().degraded)
    limiter.settle(decision, 100)
    assert used(limiter) == 100
    with pytest.raises(ValueError, match="already been settled"):
        limiter.settle(decision, 100)


def test_a_settlement_that_raised_and_ran_later_counts_once(server):
    limiter = Limiter("1000/day", store=server.url, name="n", on_error="raise")
    limiter.settle(limiter.hit("another key"), 0)  # Redis now has the script.
    decision = limiter.hit("", 900)
    with server.frozen(), pytest.raises(StoreError):
        limiter.settle(decision, 500)
    eventually(lambda: not Limiter("1/s", store=server.url, name="other").peek().degraded)
    limiter.settle(decision, 500)
    assert used(limiter) == 500


def test_a_process_that_has_ended_is_no_longer_counted(server):
    program = """if True:
        import sys, time, tidegate
        limiter = tidegate.Limiter("10/day", store=sys.argv[1], name="n")
        limiter.hit()
        while not limiter._backend.store.read_blobs(["fleet:n"])[0]:
            time.sleep(0.01)
    """
    run_python(program, f"{server.url}?timeout=20")
    assert open_store(server.url).read_blobs(["fleet:n"]) == [b"{}"]
