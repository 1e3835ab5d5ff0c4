"""Servers that have no limit on the rate, and can only do so much at once."""

import asyncio
import contextlib
import random
import re

import openai
import pytest

from tidegate.clients import status
from tidegate.testing import isolated

from tests.support.sdks import START, World

pytestmark = pytest.mark.slow

SLOTS, LATENCY = 8, 2
CAPACITY = SLOTS / LATENCY  # Calls a second.


@pytest.fixture
def world(monkeypatch):
    random.seed(0)  # The SDK draws its pauses from it.
    with isolated() as clock:
        yield lambda **settings: World(monkeypatch, clock, "vllm", {}, **{"latency": LATENCY} | settings)


def batch(here, calls, is_paced=True):
    """The share of them that 64 tasks lose, and how many they get done in a second."""
    sdk, todo, served = here.sdk(is_paced), list(range(calls)), []

    async def work():
        while todo and todo.pop() is not None:
            with contextlib.suppress(openai.APIError):
                served.append(await sdk.ask(size=1))

    here.run(*[work() for _ in range(64)])
    return 1 - len(served) / calls, len(served) / (here.clock.now - START)


@pytest.mark.parametrize(("slots", "calls"), [(SLOTS, 200), (32, 600)])
def test_a_server_that_refuses_what_it_has_no_room_for(world, slots, calls):
    lost, rate = batch(world(slots=slots), calls)
    assert lost <= 0.02 and rate >= 0.85 * slots / LATENCY


def test_a_slow_server_whose_calls_differ_in_length(world):
    here = world(slots=SLOTS, queues=True, patience=6, seed=1)
    here.provider.spread = 0.3, 1.7
    lost, rate = batch(here, 200)
    assert lost <= 0.02 and rate >= 0.85 * CAPACITY


def test_quick_calls_that_end_first_are_not_taken_for_the_latency_with_no_queue(world):
    here = world(patience=10, seed=1)
    here.provider.spread = 0.3, 1.7
    lost, rate = batch(here, 600)
    assert not lost and 600 / rate <= 600 * LATENCY / 64 + 4 * LATENCY  # For the start and the last calls.


@pytest.mark.parametrize("calls", [200, 500])
def test_a_server_that_only_slows_down(world, calls):
    """It goes on with the calls that have timed out."""
    lost, rate = batch(world(slots=SLOTS, queues=True, patience=6), calls)
    assert lost <= 0.02 and rate >= 0.85 * CAPACITY


def test_a_timeout_that_the_request_does_not_show_is_learned(world):
    here = world(slots=SLOTS, queues=True, patience=6)
    sdk = here.sdk
    here.sdk = lambda is_paced: setattr((made := sdk(is_paced)).client, "timeout", None) or made
    lost, rate = batch(here, 500)
    assert lost <= 0.02 and rate >= 0.85 * CAPACITY


@pytest.mark.parametrize(("chance", "callers", "seconds"), [(0.1, 4, 100), (0.3, 8, 60)])
def test_refusals_that_come_by_chance_cost_no_more_than_with_no_pacing(world, chance, callers, seconds):
    def served(is_paced):
        here, dice = world(), random.Random(0)
        here.provider.trouble = lambda call: (529, {}, {}) if dice.random() < chance else None
        return here.job(here.sdk(is_paced), seconds, callers, size=1)[0]

    assert served(is_paced=True) >= 0.95 * served(is_paced=False)


def test_a_ceiling_is_dropped_once_refusals_are_seen_to_be_by_chance(world):
    here, dice = world(slots=SLOTS), random.Random(0)
    sdk = here.sdk()
    here.job(sdk, 10, callers=16, size=1)
    here.provider.free_at = None
    here.provider.trouble = lambda call: (529, {}, {}) if dice.random() < 0.2 else None
    here.job(sdk, 50, callers=16, size=1)
    began = here.clock.now - START
    served, _ = here.job(sdk, began + 20, callers=16, size=1)
    assert served >= 0.8 * 16 * 20 / LATENCY


@pytest.mark.parametrize("trouble", ["refusals", "timeouts"])
def test_trouble_that_comes_by_chance_holds_few_calls_back(world, caplog, trouble):
    caplog.set_level("DEBUG", "tidegate")
    here, dice = world(latency=10, patience=28 if trouble == "timeouts" else 99), random.Random(0)
    here.provider.spread = 0.1, 3
    here.provider.trouble = lambda call: (529, {}, {}) if trouble == "refusals" and dice.random() < 0.1 else None
    served, _ = here.job(here.sdk(), 200, callers=32, size=1)
    waited = sum(map(float, re.findall(r"waited (\S+) s", caplog.text)))
    assert len(here.sent) - len(here.provider.bills) >= 15 and served > 300
    assert 0 < waited <= 0.05 * 200 * 32


def test_rising_latency_alone_lowers_the_calls_in_flight(world):
    here, in_flight = world(slots=SLOTS, queues=True, latency=0.2), []
    sdk = here.sdk()

    async def arrive():
        """At half of what it can take, and then at half as much again as that."""
        async with asyncio.TaskGroup() as tasks:
            for number in range(700):
                await here.sleep(1 / (20 if number < 100 else 60))
                tasks.create_task(sdk.ask(size=1))
                in_flight.extend(each[2:] for each in status(sdk.client).values())

    here.run(arrive())
    calls, waiting, reason = in_flight[-1]
    assert calls <= 3 * SLOTS and waiting >= 150 and reason == "the server is overloaded"
    assert here.clock.now - START <= 5 + 600 / (0.85 * SLOTS / 0.2)


def test_a_stream_keeps_its_place_and_cannot_hold_up_its_own_caller_for_long(world):
    here = world(is_async=False, latency=0.01)
    sdk, here.provider.trouble = here.sdk(), lambda call: (503, {}, {})
    with pytest.raises(openai.InternalServerError):
        here.run(sdk.ask())
    here.provider.trouble, began = lambda call: None, here.clock.now
    with sdk.client.chat.completions.create(model="m", messages=[], stream=True):
        assert [each.in_flight for each in status(sdk.client).values()] == [1]
        assert here.run(sdk.ask()) == ["yes"]
    assert 9 < here.clock.now - began < 11
