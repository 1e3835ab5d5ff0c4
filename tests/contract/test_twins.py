"""Every store gives the answers of the Python definition, whatever is done to it."""

import asyncio
import random
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate import (
    Concurrent,
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    SlidingCounter,
    SlidingLog,
    SlidingSlots,
    TokenBucket,
    open_store,
)
from tidegate._core.decision import results_of
from tidegate._core.messages import HIT, Call
from tidegate._limiter.backend import backend_of
from tidegate._runtime.runtime import BLOCKING, run_sync
from tidegate._stores.memory import _PythonStore

from tests.support import model

pytestmark = pytest.mark.not_on("python")  # That is the reference.


KEYS = st.sampled_from(["a", "a", "a", "é" * 100, 7, b"a", ("a", 1)])
ACTIONS = ["hit"] * 8 + ["settle"] * 4 + ["wait"] * 6 + ["peek", "block", "unblock", "reset", "step back", "change"]


@given(model.PERIODS, model.STARTS, st.integers(1, 3), st.data())
def test_the_same_answers_as_python(make, period, start, count, data):
    # With one clock for all examples, their idle cells would crowd out the few that a store keeps for a step back.
    draw, clock = data.draw, ManualClock()
    name, reference, unsettled = uuid.uuid4().hex, _PythonStore(), []
    clock.micros = start

    # Hypothesis would give each side of a `|` half of the draws.
    kinds = st.integers(0, 6).flatmap(
        lambda n: model.algorithms(st.just(period)) if n else model.anchored_windows(period)
    )

    def deploy():
        limits = {f"l{i}": draw(kinds) for i in range(count)}
        return limits, [make(limits, name=name, clock=clock), Limiter(limits, store=reference, name=name, clock=clock)]

    def costs():
        return {name: draw(model.costs(algorithm)) for name, algorithm in limits.items()}

    limits, pair = deploy()
    for action in draw(st.lists(st.sampled_from(ACTIONS), min_size=30, max_size=60)):
        key = draw(KEYS) if draw(st.booleans()) else {name: draw(KEYS | st.none()) for name in limits}
        if action in ("hit", "peek"):
            cost = costs()
            decisions = [getattr(limiter, action)(key, cost) for limiter in pair]
            assert repr(decisions[0].limits) == repr(decisions[1].limits)
            for own in [((), False), ([[b"X-RateLimit-Reset", b"1"]], False), ([("x-ratelimit-LIMIT", "1")], True)]:
                assert decisions[0]._add_x_ratelimit(*own) == decisions[1]._add_x_ratelimit(*own)
            assert repr(decisions[0]) == repr(decisions[1])
            if action == "hit" and decisions[0]:
                unsettled.append(list(zip(pair, decisions, strict=True)))
        elif action == "settle" and unsettled:
            cost = costs()
            for limiter, decision in unsettled.pop(draw(st.integers(0, len(unsettled) - 1))):
                limiter.settle(decision, cost)
        elif action == "wait":
            clock.micros += draw(model.gaps(limits["l0"])) // draw(st.sampled_from([1, 10]))
        elif action == "step back":
            clock.micros = max(0, clock.micros - draw(model.gaps(limits["l0"])))
        elif action == "change":
            limits, pair = deploy()
        elif action in ("block", "unblock", "reset"):
            for limiter in pair:
                limiter.block(key, period / 3) if action == "block" else getattr(limiter, action)(key)
        assert pair[0].peek(key) == pair[1].peek(key)


@pytest.mark.parametrize("kind", [TokenBucket, SlidingLog, SlidingSlots, SlidingCounter, FixedWindow])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_an_overdraft_is_judged_as_its_need_and_charged_as_its_cost(make, clock, kind, names):
    limits = {name: kind("300/s") for name in names}
    ours, theirs, dice = make(limits), Limiter(limits, store=_PythonStore(), clock=clock), random.Random(0)
    backend, admitted = backend_of(ours), 0
    for _ in range(200):
        clock.advance(dice.choice([0, 0.001, 0.004, 0.3]))
        need, overdraft = dice.choice([1, 1, 2, 150, 300, 301]), dice.choice([0, 0, 1, 40, 500])
        calls = [Call(limit, "", need + overdraft, overdraft=overdraft) for limit in backend.limits]
        results = run_sync(backend.execute(BLOCKING, HIT, calls))
        if expected := theirs.hit("", need):
            theirs.charge("", overdraft)
            admitted += 1
        assert [each.wait for each in results] == [each.wait for each in results_of(expected)]
        after = theirs.peek("", 0).limits.values()
        assert [(each.remaining, each.used) for each in results] == [(each.remaining, each.used) for each in after]
    assert 20 < admitted < 180


@given(st.randoms(use_true_random=True), st.sampled_from([20, 300]))
def test_long_logs_with_refunds_anywhere(make, clock, dice, count):
    pair = [make(f"{count}/s"), Limiter(f"{count}/s", store=_PythonStore(), clock=clock)]
    unsettled = []
    for _ in range(300):
        clock.advance(dice.choice([0, 0.001, 0.004, 0.02]) if dice.random() < 0.99 else 0.7)
        cost = dice.choice([1, 1, 1, 2, 3, count // 2])
        decisions = [limiter.hit("", cost) for limiter in pair]
        assert decisions[0] == decisions[1]
        if decisions[0]:
            unsettled.append(decisions)
        if unsettled and dice.random() < 0.4:
            real = dice.choice([0, 0, 0, 1, 4])
            for limiter, decision in zip(pair, unsettled.pop(dice.randrange(len(unsettled))), strict=True):
                limiter.settle(decision, real)


@given(st.randoms(use_true_random=True))
def test_leases_released_and_renewed_in_any_order(make, clock, dice):
    limits = [Concurrent(8, lease=1), "30/s"]
    pair, held = [make(limits), Limiter(limits, store=_PythonStore(), clock=clock)], []
    for _ in range(60):
        clock.advance(dice.choice([0, 0.001, 0.1]))
        cost = dice.choice([1, 1, 3])
        held.append([(limiter, limiter.hit("", cost)) for limiter in pair])
        action = dice.choice(["release", "renew"])
        results = [getattr(limiter, action)(decision) for limiter, decision in dice.choice(held[-10:])]
        assert (results[0], held[-1][0][1], pair[0].peek()) == (results[1], held[-1][1][1], pair[1].peek())


def test_calls_made_together_get_the_answers_of_calls_made_in_turn(redis_url, clock):
    limits = [{"a": "7/s"}, {"a": "7/s", "b": FixedWindow("9/day", tz="Europe/Berlin")}, {"c": TokenBucket("5/s")}]
    name, stores = uuid.uuid4().hex, [open_store(redis_url, timeout=20), _PythonStore()]
    remote, local = ([Limiter(each, store=store, name=name, clock=clock) for each in limits] for store in stores)
    for limiter in remote:  # A call whose script the server lacks is sent again, and so loses its place.
        limiter.peek(), limiter.hit("another key")
    dice = random.Random(0)
    calls = [
        (dice.randrange(3), dice.choice(["hit", "peek"]), dice.randrange(9), dice.randrange(3)) for _ in range(300)
    ]

    async def make_all(limiters):
        return await asyncio.gather(*(getattr(limiters[i], f"{how}_async")(*rest) for i, how, *rest in calls))

    assert asyncio.run(make_all(remote)) == asyncio.run(make_all(local))


def test_plain_hits_on_several_limits_are_all_or_nothing(make, clock):
    """Redis has a quick path for these, on which each limit takes its turn to refuse, in each place."""
    kinds = [
        TokenBucket,
        lambda rate: LeakyBucket(rate, capacity=6),
        SlidingLog,
        SlidingSlots,
        SlidingCounter,
        FixedWindow,
    ]
    dice = random.Random(0)
    for _ in range(6):
        limits = {name: dice.choice(kinds)("6/s") for name in "abc"}
        pair = [make(limits, name=uuid.uuid4().hex), Limiter(limits, store=_PythonStore(), clock=clock)]
        for _ in range(50):
            clock.advance(dice.choice([0, 0.01, 0.3]))
            keys, cost = {name: dice.randrange(2) for name in limits}, dice.randint(1, 2)
            ours, theirs = (limiter.hit(keys, cost).limits for limiter in pair)
            assert ours == theirs
