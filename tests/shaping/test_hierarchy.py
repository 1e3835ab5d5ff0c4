import asyncio
import math
import threading
from collections import Counter
from datetime import timedelta

import pytest

from tidegate import Hierarchy, RateLimited, Share
from tidegate.testing import isolated

from tests.support.limiters import stopped_loop


def link(ceil="1000/s", **priorities):
    rates = {"a": "600/s", "b": "300/s", "c": "100/s"}
    leaves = {name: Share(rate, ceil, "root", priority=priorities.get(name, 0)) for name, rate in rates.items()}
    return {"root": Share("1000/s"), **leaves}


def rates(shares, clock, costs):
    """What each busy leaf gets a second, once the bursts are spent."""
    tree, sent = Hierarchy(shares, clock), Counter()

    async def send(leaf, cost):
        while await tree.acquire_async(leaf, cost) and clock.now < 6:
            sent[leaf] += cost * (clock.now >= 1)

    async def main():
        await asyncio.gather(*(send(*each) for each in costs.items()))

    asyncio.run(main())
    return {leaf: count / 5 for leaf, count in sent.items()}


TWO_LEVELS = {
    "root": Share("1000/s"),
    "web": Share("400/s", "600/s", "root"),
    "mail": Share("600/s", "1000/s", "root"),
    "a": Share("300/s", "600/s", "web"),
    "b": Share("100/s", "600/s", "web"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shares", "costs", "expected"),
    [
        (link(), {"a": 5, "b": 5, "c": 5}, {"a": 600, "b": 300, "c": 100}),
        (link(), {"c": 5}, {"c": 1000}),
        (link(), {"b": 5, "c": 5}, {"b": 750, "c": 250}),
        (link(), {"b": 2, "c": 25}, {"b": 750, "c": 250}),
        (link(b=1), {"b": 5, "c": 5}, {"b": 300, "c": 700}),
        (link("650/s"), {"b": 5, "c": 5}, {"b": 650, "c": 350}),
        (TWO_LEVELS, {"a": 5, "b": 5}, {"a": 450, "b": 150}),
        (TWO_LEVELS, {"b": 5, "mail": 5}, {"b": 400, "mail": 600}),
    ],
    ids=["all", "one", "two", "sizes", "priority", "ceiling", "inner-ceiling", "nearest-lender"],
)
def test_how_the_rate_is_split(clock, shares, costs, expected):
    assert rates(shares, clock, costs) == pytest.approx(expected, rel=0.03)


def test_the_root_is_passed_by_no_more_than_the_bursts(clock):
    tree, sent = Hierarchy(link(), clock), 0
    for step in range(2000):
        clock.advance(0.001)
        for leaf in "cba"[: 1 + step // 100 % 3]:
            while tree.hit(leaf, 3):
                sent += 3
        assert sent <= 1000 * clock.now + 4 * 50
    assert sent >= 1950


def test_the_figures_of_a_decision(clock):
    tree = Hierarchy(link(), clock)
    assert (tree.hit("c", 30).remaining, tree.hit("c", 30).retry_after) == (20, 0.01)
    assert (tree.hit("c", 51).retry_after, tree.hit("c", 0).limit) == (math.inf, "c")
    for cost, timeout in [(51, None), (30, 0.009)]:
        with pytest.raises(RateLimited):
            tree.acquire("c", cost, timeout=timeout)
    assert tree.acquire("c", 30) and clock.now == 0.01


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("short", "enough"), [(0.009, 0.01), (timedelta(milliseconds=9), timedelta(milliseconds=10)), ("9ms", "10 ms")]
)
def test_a_timeout_is_seconds_a_timedelta_or_text(clock, short, enough, is_async):
    tree = Hierarchy({"api": Share("1000/s")}, clock)

    def acquire(timeout):
        if is_async:
            return asyncio.run(tree.acquire_async("api", 10, timeout=timeout))
        return tree.acquire("api", 10, timeout=timeout)

    assert tree.hit("api", 50)
    with pytest.raises(RateLimited):
        acquire(short)
    with pytest.raises(ValueError, match=r"the timeout must be like .* not 'soon'"):
        acquire("soon")
    assert acquire(enough) and clock.now == 0.01


def test_isolation_gives_fresh_state_and_its_clock_and_then_puts_both_back(clock):
    tree = Hierarchy({"api": Share("1/minute", burst=2)}, clock)
    assert tree.hit("api")
    with isolated() as outer:
        start = outer.now
        assert tree.hit("api", 2) and not tree.hit("api")
        with isolated():
            assert tree.hit("api", 2)
        assert tree.acquire("api") and outer.now == start + 60
        assert asyncio.run(tree.acquire_async("api")) and outer.now == start + 120
        made_inside = Hierarchy({"api": Share("1/hour")})
        assert made_inside.acquire("api") and made_inside.acquire("api", timeout="1h") and outer.now == start + 3720
    assert (tree.hit("api").allowed, tree.hit("api").retry_after, clock.now) == (True, 60, 0)
    assert made_inside.hit("api")


def test_a_cost_above_the_burst_names_the_cure(clock, caplog):
    tree = Hierarchy({"api": Share("60000/minute")}, clock)
    with pytest.raises(RateLimited, match="raise burst="):
        tree.acquire("api", 500)
    assert not tree.hit("api", 500) and not tree.hit("api", 500)
    assert caplog.text.count("raise burst=") == 1
    assert Hierarchy({"api": Share("60000/minute", burst=500)}, clock).hit("api", 500)


def test_threads_and_cancelled_tasks_leave_nobody_waiting():
    tree, done = Hierarchy({"root": Share("20000/s"), **{name: Share("1/s", "20000/s", "root") for name in "ab"}}), []
    threads = [threading.Thread(target=lambda leaf=leaf: done.append(tree.acquire(leaf, 900))) for leaf in "abab"]

    async def main():
        tasks = [asyncio.ensure_future(tree.acquire_async("a", 1000)) for _ in range(500)]
        await tasks[1]
        for thread in threads:
            thread.start()

    asyncio.run(main())
    for thread in threads:
        thread.join(30)
    assert len(done) == 4 and not tree._queues.by_name


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Share("5/s", ceil="1/s"), "below the rate"),
        (lambda: Hierarchy({}), "at least one"),
        (lambda: Hierarchy({"a": Share("1/s", parent="b")}), "not in the hierarchy"),
        (lambda: Hierarchy({"a": Share("1/s", parent="b"), "b": Share("1/s", parent="a")}), "own ancestor"),
        (lambda: Hierarchy(link() | {"d": Share("1/day", parent="root")}), "add up to more"),
        (lambda: Hierarchy(link("1001/s")), "above that of its parent"),
        (lambda: Hierarchy(link()).hit("root"), "not a leaf"),
    ],
)
def test_an_impossible_tree_is_an_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_task_whose_loop_is_not_running_holds_up_no_leaf(clock):
    tree = Hierarchy(link(), clock)
    tree.hit("a", 50)
    with stopped_loop(tree.acquire_async("a", 50)):
        assert all(tree.acquire(leaf, 50) for leaf in "bcbca")


def test_blocking_while_a_task_of_the_same_loop_waits_is_an_error(clock):
    tree = Hierarchy(link(), clock)
    tree.hit("a", 50)

    async def main():
        task = asyncio.ensure_future(tree.acquire_async("a", 50))
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="acquire_async"):
            tree.acquire("b", 50)
        await task

    asyncio.run(main())
