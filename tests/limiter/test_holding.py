"""Whoever holds a lease renews it."""

import asyncio
import gc

import pytest

from tidegate import Concurrent, Limiter, limited
from tidegate._core.clock import steady_now
from tidegate._limiter.admission import RENEWER
from tidegate._limiter.backend import backend_of

from tests.support.servers import eventually


def outlasts_its_lease(limiter, clock):
    for third in range(1, 7):
        clock.advance(20)
        RENEWER.renew_due(steady_now() + third * 20_000_000)
    return not limiter.peek()


def in_a_block(block, look):
    with block:
        return look()


def in_an_async_block(block, look):
    async def run():
        async with block:
            return look()

    return asyncio.run(run())


def in_a_generator(limiter, look):
    generator = limited(limiter)(lambda: (yield))()
    next(generator)
    try:
        return look()
    finally:
        generator.close()


WAYS = {
    "hold": lambda limiter, look: in_a_block(limiter.hold(), look),
    "async hold": lambda limiter, look: in_an_async_block(limiter.hold(), look),
    "with": in_a_block,
    "async with": in_an_async_block,
    "limited": lambda limiter, look: limited(limiter)(look)(),
    "generator": in_a_generator,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_lease_lasts_as_long_as_its_block(make, clock, way):
    limiter = make(Concurrent(1, lease=60))
    assert WAYS[way](limiter, lambda: outlasts_its_lease(limiter, clock))
    assert limiter.peek()


def test_the_lease_of_a_hold_that_is_dropped_runs_out(make, clock):
    limiter = make(Concurrent(1, lease=60))
    limiter.hold().__enter__()
    gc.collect()
    assert not limiter.peek() and not outlasts_its_lease(limiter, clock)


def test_one_that_was_acquired_by_hand_is_renewed_by_hand(make, clock):
    limiter = make(Concurrent(1, lease=60))
    assert limiter.acquire() and not outlasts_its_lease(limiter, clock)


def test_the_thread_renews_by_itself_and_then_ends(clock):
    limiter = Limiter(Concurrent(1, lease="90ms"), clock=clock)
    with limiter:
        for _ in range(3):
            clock.advance("60ms")
            eventually(lambda: limiter.peek().retry_after == 0.09)
    assert limiter.peek()


def test_a_store_that_breaks_does_not_stop_the_renewal_of_other_leases(clock, monkeypatch, caplog):
    broken, sound = (Limiter(Concurrent(1), clock=clock) for _ in range(2))
    monkeypatch.setattr(backend_of(broken), "renew", lambda *_: 1 / 0)
    with broken.hold(), sound.hold():
        assert outlasts_its_lease(sound, clock)
    assert "could not be renewed" in caplog.text


def test_limited_warns_of_a_function_that_makes_a_limiter_for_each_call(caplog):
    each_its_own = limited(lambda chosen: chosen)(id)
    for limiter in [Limiter("1/hour") for _ in range(30)]:
        each_its_own(limiter)
    assert not caplog.records
    careless = limited(lambda: Limiter("1/hour"))(int)
    for _ in range(20):
        careless()
    assert caplog.text.count("limits nothing") == 1
