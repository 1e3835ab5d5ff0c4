"""Waiting in turn."""

import asyncio
import itertools
import math
import os
import signal
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from tidegate import Concurrent, LeakyBucket, Limiter, RateLimited, TokenBucket
from tidegate._runtime import runtime as waiter
from tidegate._runtime.runtime import TaskWaiter

from tests.support import model
from tests.support.limiters import admissions, settled, stopped_loop, waiting
from tests.support.servers import eventually


@pytest.fixture
def real(store):
    """Makes limiters on the real clock."""
    return lambda limits, **options: Limiter(limits, store=store, name=uuid.uuid4().hex, on_error="raise", **options)


def test_the_wait_is_for_what_is_missing(make, clock):
    limiter = make(TokenBucket("1/s", burst=3))
    limiter.hit("", 2)
    assert limiter.acquire(cost=2).remaining == 0
    assert clock.now == 1


def test_small_calls_do_not_overtake_a_large_one(make, clock):
    limiter = make(TokenBucket("1000/s", burst=5000))
    limiter.hit("", 4000)
    assert admissions(limiter, clock, [5000] + [10] * 250) == pytest.approx([4 + n / 100 for n in range(251)])


def test_requests_and_tokens_are_both_kept_in_every_interval(make, clock):
    costs = [50 + 37 * number % 400 for number in range(200)]
    times = admissions(make({"requests": "60/s", "tokens": "10000/s"}), clock, [{"tokens": cost} for cost in costs])
    instants = list(map(model.micros, times))
    assert instants == sorted(instants)
    assert model.peak([(instant, 1) for instant in instants], 10**6) <= 60
    assert 9600 < model.peak(list(zip(instants, costs, strict=True)), 10**6) <= 10_000


def test_keys_do_not_hold_each_other_up(memory, clock):
    limiter = Limiter(TokenBucket("1/s", burst=9), store=memory(), clock=clock)

    async def call(key, cost):
        limiter.hit(key, 9)
        await limiter.acquire_async(key, cost)
        return clock.now

    async def main():
        return await asyncio.gather(call("slow", 9), call("quick", 1), call("middle", 4))

    assert asyncio.run(main()) == [9, 1, 4]


def test_a_wait_known_to_be_too_long_fails_at_once(make, clock):
    limiter = make("1/10s")
    limiter.acquire(timeout=0)
    with pytest.raises(RateLimited, match="retry in 10 s"):
        limiter.acquire(timeout=9.999999)
    assert clock.now == 0
    assert limiter.acquire(timeout=10) and clock.now == 10


@pytest.mark.parametrize("limit", ["1/s", TokenBucket("1/s")], ids=["log", "bucket"])
def test_the_line_ahead_counts_towards_the_known_wait(make, clock, limit):
    results = admissions(make(limit), clock, [1] * 5, timeout=2.5)
    assert results[:3] == [0, 1, 2]
    assert [result[:2] for result in results[3:]] == [("refused", 0)] * 2
    assert results[3][2] == pytest.approx(3, abs=1e-5)


def test_no_timeout_refuses_calls_that_there_is_room_for(make, clock):
    assert admissions(make("5/s", max_waiters=0), clock, [1] * 5, timeout=0) == [0] * 5


def test_max_waiters_refuses_the_rest(make, clock):
    results = admissions(make("2/s", max_waiters=3), clock, [1] * 7)
    assert results[:5] == [0, 0, 1, 1, 2]
    assert [result[:2] for result in results[5:]] == [("refused", 0)] * 2


def test_what_can_never_fit_raises_and_what_costs_nothing_goes_out_of_turn(memory, clock):
    results = admissions(Limiter("2/s", store=memory(), clock=clock), clock, [2, 2, 3, 0])
    assert results == [0, 1, ("refused", 0, math.inf), 0]


def test_a_block_is_waited_out(make, clock):
    limiter = make("5/s")
    limiter.block("", 7)
    assert limiter.acquire() and clock.now == 7


@pytest.mark.parametrize("timeout", [-1, math.nan, "5", True])
def test_a_bad_timeout_charges_nothing(timeout):
    limiter = Limiter("1/hour")
    with pytest.raises((TypeError, ValueError), match="timeout"):
        limiter.acquire(timeout=timeout)
    assert limiter.hit()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_cancelled_waiters_leave_nothing_charged(real, run):
    limiter = real("10/hour")
    limiter.hit("", 7)

    async def main():
        large = [asyncio.ensure_future(limiter.acquire_async(cost=5)) for _ in range(60)]
        small = asyncio.ensure_future(limiter.acquire_async(cost=2))
        await settled(lambda: waiting(limiter) == 61)
        assert limiter.hit(), "hit does not wait in line"
        for task in large:
            task.cancel()
        return await small

    assert run(main()).remaining == 0
    assert not limiter._backend.queues.by_name


def test_a_task_cancelled_while_the_store_answers_is_refunded(redis_url):
    limiter = Limiter("10/hour", store=f"{redis_url}?timeout=20", name=uuid.uuid4().hex)

    async def main():
        task = asyncio.ensure_future(limiter.acquire_async(cost=4))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert limiter.peek().remaining == 10


def test_the_line_moves_on_when_a_waiter_is_cancelled_as_it_is_woken(real):
    limiter = real("1/hour")
    limiter.hit()

    async def main():
        first, second = (asyncio.ensure_future(limiter.acquire_async()) for _ in range(2))
        await settled(lambda: any(queue.refusal for queue in limiter._backend.queues.by_name.values()))
        limiter.reset()
        first.cancel()
        return await second

    assert asyncio.run(main())


def test_a_refund_wakes_the_first_in_line(real):
    limiter = real("10/hour")
    ticket = limiter.hit("", 10)
    thread = threading.Thread(target=limiter.acquire, args=["", 6])
    thread.start()
    eventually(lambda: waiting(limiter))
    limiter.settle(ticket, 3)
    thread.join(30)
    assert limiter.peek().remaining == 1


def test_one_timer_for_a_line_and_one_wake_up_for_an_admission(monkeypatch):
    limiter, woken, timers = Limiter(Concurrent(1)), [], []
    wake = TaskWaiter.wake
    monkeypatch.setattr(TaskWaiter, "wake", lambda each: (woken.append(each), wake(each)))

    async def main():
        held = limiter.hit()
        tasks = [asyncio.ensure_future(limiter.acquire_async()) for _ in range(1000)]
        await asyncio.sleep(0)
        timers.extend(asyncio.get_running_loop()._scheduled)
        limiter.release(held)
        await tasks[0]
        return len(woken)

    assert asyncio.run(main()) == 2  # The one admitted, and the next, to become first.
    assert len(timers) == 1


def test_threads_and_loops_share_one_line():
    limiter, order, threads = Limiter(Concurrent(1)), [], []
    held = limiter.hit()

    def in_thread(number):
        with limiter:
            order.append(number)

    async def in_task(number):
        async with limiter:
            order.append(number)

    ways = [in_thread, lambda number: asyncio.run(in_task(number)), lambda number: uvloop.run(in_task(number))]
    for number in range(12):
        threads.append(threading.Thread(target=ways[number % 3], args=[number]))
        threads[-1].start()
        eventually(lambda: waiting(limiter) == len(threads))
    limiter.release(held)
    for thread in threads:
        thread.join(30)
    assert order == list(range(12))


def test_one_limiter_serves_loops_in_turn(make, clock):
    limiter = make("2/s")
    assert admissions(limiter, clock, [1] * 3) + admissions(limiter, clock, [1] * 2) == [0, 0, 1, 1, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_waiter_whose_loop_was_closed_holds_nobody_up():
    limiter, loop = Limiter("1/hour"), asyncio.new_event_loop()
    limiter.hit()
    loop.create_task(limiter.acquire_async())._log_destroy_pending = False
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    limiter.reset()
    assert limiter.acquire(timeout=5)


def test_blocking_behind_a_task_of_the_same_loop_is_an_error():
    limiter = Limiter("1/hour")

    async def main():
        tasks = [asyncio.ensure_future(limiter.acquire_async()) for _ in range(2)]
        await tasks[0]
        limiter.acquire()

    with pytest.raises(RuntimeError, match="acquire_async"):
        asyncio.run(main())


def test_ctrl_c_leaves_the_line_sound():
    """Python sleeps through a signal that comes just as a wait begins, so it is sent until one is heard."""
    limiter, heard = Limiter("1/hour"), []
    limiter.hit()

    def hear_once(*_):
        if not heard:
            heard.append(True)
            raise KeyboardInterrupt

    def interrupt():
        eventually(lambda: any(queue.refusal for queue in list(limiter._backend.queues.by_name.values())))
        eventually(lambda: heard or os.kill(os.getpid(), signal.SIGINT))

    usual = signal.signal(signal.SIGINT, hear_once)
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt)
            limiter.acquire(timeout=3600)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not limiter._backend.queues.by_name


def test_a_task_whose_loop_is_not_running_is_passed_over_and_keeps_a_place():
    limiter = Limiter("2/day")
    limiter.hit("", 2)
    with stopped_loop(limiter.acquire_async()) as (loop, task):
        with pytest.raises(RateLimited):
            limiter.acquire(timeout=1)
        limiter.reset()
        assert limiter.acquire().remaining == 1
        assert loop.run_until_complete(task).remaining == 0


def test_a_loop_that_stops_later_is_noticed(monkeypatch):
    monkeypatch.setattr(waiter, "_STALL_CHECK", 1000)
    limiter = Limiter("2/day")
    limiter.hit("", 2)
    with stopped_loop(limiter.acquire_async()) as (loop, _), ThreadPoolExecutor() as threads:
        behind = []
        loop.call_soon(lambda: behind.append(threads.submit(limiter.acquire)))
        loop.run_until_complete(settled(lambda: waiting(limiter) == 2))
        limiter.reset()
        assert behind[0].result(30).remaining == 1


def test_a_waiter_under_other_numbers_holds_nobody_up(sqlite_url):
    small, large = (Limiter(rate, store=sqlite_url, name="n") for rate in ("1/hour", "100/hour"))
    small.hit()

    async def main():
        task = asyncio.ensure_future(small.acquire_async())
        await settled(lambda: any(queue.refusal for queue in small._backend.queues.by_name.values()))
        return task, await large.acquire_async(timeout=1)

    assert asyncio.run(main())[1].remaining == 98


def turns_of(main):
    """Runs `main(turn)`, where `turn()` is the number of the loop's present turn."""
    turns = itertools.count()

    async def counted():
        def tick():
            nonlocal turn
            turn = next(turns)
            asyncio.get_running_loop().call_soon(tick)

        turn = 0
        tick()
        return await main(lambda: turn)

    return asyncio.run(counted())


@pytest.mark.parametrize("limit", ["50/hour", Concurrent(50)], ids=["rate", "leases"])
def test_all_that_fit_go_in_one_turn_and_in_order(memory, limit):
    limiter, went = Limiter(limit, store=memory()), []
    limiter.block("", 3600)

    async def main(turn):
        async def call(number):
            await limiter.acquire_async()
            went.append((number, turn()))

        tasks = [asyncio.ensure_future(call(number)) for number in range(64)]
        await asyncio.sleep(0)
        limiter.unblock("")
        await asyncio.gather(*tasks[:50])

    turns_of(main)
    assert [number for number, _ in went] == list(range(50))
    assert len({turn for _, turn in went[1:]}) == 1


def test_slots_that_have_come_leave_in_one_turn(clock):
    limiter, went = Limiter(LeakyBucket("10000/s", capacity=1000), clock=clock), []

    async def main(turn):
        async def call(number):
            await limiter.acquire_async()
            went.append((number, turn()))

        tasks = [asyncio.ensure_future(call(number)) for number in range(200)]
        await asyncio.sleep(0)
        clock.advance(0.01)
        await asyncio.gather(*tasks)

    turns_of(main)
    assert [number for number, _ in went] == list(range(200))
    assert len({turn for _, turn in went[2:101]}) == 1 and len({turn for _, turn in went[101:]}) == 99


def test_joining_takes_no_more_steps_in_a_longer_line():
    def steps_to_join(count):
        limiter, steps = Limiter(TokenBucket("1000000/s")), itertools.count()
        limiter.block("", 60)

        def trace(*_):
            next(steps)
            return trace

        async def main():
            tasks = [asyncio.ensure_future(limiter.acquire_async(timeout=600, priority=n)) for n in range(count)]
            await asyncio.sleep(0)
            tasks.append(asyncio.ensure_future(limiter.acquire_async(timeout=600, priority=count)))
            old = sys.gettrace()
            sys.settrace(trace)
            await asyncio.sleep(0)
            sys.settrace(old)

        asyncio.run(main())
        return next(steps)

    assert steps_to_join(3000) < 1.5 * steps_to_join(30)


def test_only_those_ahead_count_towards_the_known_wait(clock):
    limiter = Limiter(TokenBucket("1/s"), clock=clock)
    limiter.hit()

    async def main():
        calls = [limiter.acquire_async(priority=each) for each in (-(10**12), -3, 0, 5, 10**12, 10**12)]
        calls += [limiter.acquire_async(priority=4, timeout=each) for each in (3.9, 4)]
        return await asyncio.gather(*calls, return_exceptions=True)

    *_, hurried, patient = asyncio.run(main())
    assert hurried.decision.retry_after == pytest.approx(4) and patient.allowed
