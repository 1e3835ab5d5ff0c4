"""Shares, a busy store, and the bounds on what a process keeps."""

import asyncio

import pytest

from tidegate import Concurrent, Limiter, ManualClock, SlidingLog, StoreError, TokenBucket, open_store
from tidegate._core.messages import HIT, Call, is_admitted
from tidegate._limiter.backend import backend_of
from tidegate._limiter.outages import memory
from tidegate._limiter.outages.errands import Errands
from tidegate._runtime.runtime import BLOCKING, run_sync
from tidegate._stores.base import BaseStore, Busy, Capabilities, Outage
from tidegate.web.wsgi import RateLimitMiddleware

from tests.support.limiters import burst, each_algorithm
from tests.support.servers import eventually


class Faulty(BaseStore):
    capabilities = Capabilities(shared=True)
    fault = None

    def __init__(self, store=None):
        self.store = store or open_store("memory://")
        self.change_mark, self.read_blobs = self.store.change_mark, self.store.read_blobs

    async def execute(self, runtime, command):
        if self.fault:
            raise self.fault("it failed")
        return await self.store.execute(runtime, command)

    def update_blob(self, name, change, durable=False):
        raise Outage("the test says how large the fleet is")


def one_of(size, limits, **options):
    store = Faulty()
    store.shared_instance(Errands).fleet(store, "n").size = size
    return Limiter(limits, store=store, name="n", **options), store


def recover(store):
    """A call does not wait for a refund that is on its way, so this does."""
    store.fault = None
    eventually(lambda: not store.shared_instance(Errands).memory.backlogs)


@each_algorithm
def test_a_lone_process_stays_exact(kind, clock):
    limiter, store = one_of(1, kind("20/10s"), clock=clock)
    twin = Limiter(kind("20/10s"), clock=clock)
    for step in range(600):
        store.fault = Outage if step > 70 else None
        clock.advance(step % 7 / 20)
        ours, exact = limiter.hit("", 1 + step % 3), twin.hit("", 1 + step % 3)
        assert (ours.allowed, ours.remaining, ours.retry_after) == (exact.allowed, exact.remaining, exact.retry_after)


@pytest.mark.parametrize("on_error", ["local", "allow"])
@pytest.mark.parametrize("kind", [SlidingLog, TokenBucket])
def test_an_overdraft_is_allowed_in_an_outage_too(kind, on_error, clock):
    limiter, store = one_of(1, kind("20/minute"), clock=clock, on_error=on_error)
    backend, store.fault = backend_of(limiter), Outage
    call = Call(*backend.limits, "", 100, overdraft=95)
    answers = [is_admitted(run_sync(backend.execute(BLOCKING, HIT, [call]))) for _ in range(2)]
    assert answers == [True, on_error == "allow"]
    recover(store)
    assert [each.used for each in limiter.peek().limits.values()] == [100 if on_error == "local" else 0]


def test_a_share_is_own_usage_and_a_part_of_what_was_left(clock):
    limiter, store = one_of(4, "100/minute", clock=clock)
    burst(Limiter("100/minute", store=store.store, name="n", clock=clock), 30)
    burst(limiter, 20)
    store.fault = Outage
    assert burst(limiter, 100) == 13
    assert limiter.hit().retry_after == 1  # The store would admit it.
    clock.advance(60)
    assert burst(limiter, 100) == 40


@each_algorithm
def test_a_client_that_keeps_to_one_worker_goes_on_as_before(kind, clock):
    limiter, store = one_of(8, kind("100/10s"), clock=clock)
    for step in range(600):
        store.fault = Outage if step > 245 else None
        clock.advance(0.2)
        assert limiter.hit()


def test_a_fleet_shares_a_buckets_rate(clock):
    limiter, store = one_of(4, TokenBucket("100/10s"), clock=clock)
    store.fault = Outage
    assert burst(limiter, 100) == 25
    clock.advance(4)
    assert burst(limiter, 100) == 10


def test_a_buckets_debt_drains_after_what_the_store_already_held(clock):
    limiter, store = one_of(1, TokenBucket("10/10s"), clock=clock)
    limiter.hit("", 10)
    store.fault = Outage
    clock.advance(4)
    limiter.settle(limiter.hit("", 4), 3)
    clock.advance(2)
    recover(store)
    assert (limiter.peek().remaining, limiter.peek().degraded) == (3, False)


def test_a_lease_that_is_renewed_in_an_outage_is_held_afterwards(clock):
    limiter, store = one_of(1, Concurrent(1, lease=10), clock=clock)
    held = limiter.hit()
    store.fault = Outage
    for _ in range(3):
        clock.advance(6)
        assert limiter.renew(held) and not limiter.hit()
    store.fault = None
    eventually(lambda: not limiter.peek().degraded)
    assert not limiter.hit()
    limiter.release(held)
    assert limiter.hit()


@pytest.mark.parametrize(
    ("at_hit", "at_renewal", "is_decided_here"), [(None, Outage, True), (Outage, Outage, True), (None, Busy, False)]
)
def test_a_call_is_refused_while_a_renewed_lease_is_on_its_way(clock, at_hit, at_renewal, is_decided_here):
    """After an outage the old lease has run out. A store that was merely busy still has it, and decides."""
    limiter, store = one_of(1, Concurrent(1, lease=10), clock=clock)
    errands, execute, meanwhile = store.shared_instance(Errands), store.execute, []
    errands.carrier.schedule = lambda seconds: True
    store.fault = at_hit
    held = limiter.hit()
    store.fault = at_renewal
    clock.advance(6)
    assert limiter.renew(held)
    clock.advance(6 if at_renewal is Outage else 0)

    async def after_a_call(runtime, command):
        store.execute = execute
        meanwhile.append(limiter.hit())
        return await execute(runtime, command)

    store.fault, store.execute = None, after_a_call
    errands.carry_back()
    assert [(each.allowed, each.degraded) for each in meanwhile] == [(False, is_decided_here)]
    assert limiter.peek().limits["concurrent"].used == 1


@pytest.mark.parametrize("on_error", ["local", "allow", "deny"])
def test_a_busy_store_admits_nothing(on_error):
    limiter, store = one_of(1, "5/hour", on_error=on_error)
    store.fault, statuses = Busy, []
    for decision in (limiter.hit(), asyncio.run(limiter.hit_async())):
        assert (decision.allowed, decision.degraded, decision.retry_after) == (False, True, 1)
    request = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": "192.0.2.1"}
    RateLimitMiddleware(None, limiter)(request, lambda status, headers: statuses.append(status[:3]))
    assert statuses == ["503"]


def test_a_busy_store_raises_if_asked_to():
    limiter, store = one_of(1, "5/hour", on_error="raise")
    store.fault = Busy
    with pytest.raises(StoreError):
        limiter.hit()


@pytest.mark.parametrize("on_error", ["local", "allow", "deny"])
def test_what_a_busy_store_missed_is_sent_soon(on_error):
    limits = ["1000/day", Concurrent(5)]
    limiter, store = one_of(1, limits, on_error=on_error)
    decision = limiter.hit("", {"day": 900, "concurrent": 1})
    store.fault = Busy
    limiter.settle(decision, {"day": 100})
    limiter.release(decision)
    store.fault = None
    witness = Limiter(limits, store=store.store, name="n")
    eventually(lambda: [status.used for status in witness.peek().limits.values()] == [100, 0])


def test_spent_and_busy_keys_outlast_a_flood_of_others(monkeypatch):
    monkeypatch.setattr(memory, "MOST_CELLS", 20)
    limiter, store = one_of(1, "5/hour")
    limiter.hit("spent", 5), limiter.hit("quiet"), burst(limiter, 2, "busy")
    for key in range(1000):
        limiter.hit(key)
    assert len(store.shared_instance(Errands).memory._cells) == 22
    store.fault = Outage
    assert [burst(limiter, 9, key) for key in ("spent", "busy", "quiet")] == [0, 3, 5]


def test_long_logs_are_merged_and_keep_their_usage(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_ENTRIES", 40)
    limiter, store = one_of(1, "1000/hour", clock=(clock := ManualClock()))
    for _ in range(900):
        clock.advance(1)
        limiter.hit()
    (known,) = store.shared_instance(Errands).memory._cells.values()
    store.fault = Outage
    assert known.log_length() <= 100
    assert burst(limiter, 200) == 100


def test_the_log_says_what_there_was_no_room_for(monkeypatch, caplog):
    monkeypatch.setattr(memory, "MOST_UNSENT", 10)
    limiter, store = one_of(1, "5/hour")
    store.fault = Outage
    assert all(limiter.hit(key) for key in range(30))
    assert "dropped 1 charges" in caplog.text
    recover(store)
    witness = Limiter("5/hour", store=store.store, name="n")
    assert sum(5 - witness.peek(key).remaining for key in range(30)) == 10


def test_calls_that_were_charged_together_in_an_outage_are_each_settled(clock):
    limiter, store = one_of(1, "1000/hour", clock=clock)
    limiter.hit("", 1000)
    store.fault = Outage

    async def main():
        return await asyncio.gather(*[limiter.acquire_async("", 100) for _ in range(5)])

    for decision in asyncio.run(main()):
        limiter.settle(decision, 30)
    recover(store)
    assert (limiter.peek().remaining, limiter.peek().degraded) == (850, False)
