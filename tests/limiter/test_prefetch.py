"""Prefetch. Each store object stands for a process, since it has its own units in hand."""

import asyncio
import contextlib
import heapq
import itertools
import math
import pickle
import random
import subprocess
import sys
import uuid
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anyio
import httpx
import pytest

from tidegate import (
    Concurrent,
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    Policy,
    SlidingCounter,
    SlidingLog,
    SlidingSlots,
    TokenBucket,
    open_store,
)
from tidegate._core.messages import HIT, PEEK, TAKE
from tidegate._limiter.blocks import listing
from tidegate._limiter.prefetch import stocks
from tidegate._runtime.runtime import BLOCKING
from tidegate._stores.memory import _PythonStore

from tests.support import frameworks, released
from tests.support.servers import Program, eventually, run_python

pytestmark = [pytest.mark.also_on("sqlite"), pytest.mark.not_on("shm")]

L = 0.05
KINDS = [SlidingLog, lambda rate: SlidingSlots(rate, 20, strict=True), SlidingSlots, FixedWindow, TokenBucket]
NAMES = ["log", "strict", "slots", "fixed", "token", "counter"]
each_kind = pytest.mark.parametrize("kind", [*KINDS, SlidingCounter], ids=NAMES)


@pytest.fixture
def url(shared_url):
    return shared_url


def counting(store):
    """The store, with a list of the operations that reach it in `visits`."""
    execute, store.visits = store.execute, []
    store.execute = lambda runtime, command: store.visits.append(command.operation) or execute(runtime, command)
    return store


@pytest.fixture
def process(url, clock, monkeypatch):
    """Makes a limiter as another process would. All have one name, and none rereads the list of blocks for its age."""
    monkeypatch.setattr(listing, "REFRESH_AFTER", 1000)
    monkeypatch.setattr(listing, "STALE_AFTER", 1000)
    name = uuid.uuid4().hex

    def make(limits="100000/hour", **options):
        options = {"store": None, "clock": clock, "prefetch": L, "on_error": "raise", "name": name} | options
        return Limiter(limits, **options | {"store": options["store"] or counting(open_store(url))})

    return make


def visits(limiter):
    return limiter._backend.store.visits


def burst(limiter, count, *arguments):
    return sum(bool(limiter.hit(*arguments)) for _ in range(count))


@pytest.mark.also_on("cluster")
@pytest.mark.also_on("postgres")
@each_kind
def test_a_busy_key_takes_few_visits_and_gets_exactly_its_limit(process, kind):
    limiter = process(kind("20000/hour"))
    assert [limiter.hit().remaining for _ in range(10_000)] == list(range(19_999, 9_999, -1))
    assert len(visits(limiter)) < 25
    assert burst(limiter, 30_000) == 10_000
    assert len(visits(limiter)) < 100


@each_kind
def test_a_quiet_key_takes_one_visit_a_call_and_gets_the_same_answers(process, clock, kind):
    ours, plain, dice = process(kind("60/10s")), Limiter(kind("60/10s"), clock=clock), random.Random(0)
    for _ in range(150):
        clock.advance(dice.choice([L, 0.1, 0.4]))
        cost = dice.randrange(5)
        assert ours.hit("k", cost) == plain.hit("k", cost)
    assert visits(ours) == [HIT] * 150


def test_units_last_for_the_prefetch_time_and_the_rest_go_back(process, clock):
    limiter, observer = process("1000/hour"), process("1000/hour", prefetch=0)
    burst(limiter, 50)
    assert 1000 - 50 - 950 // 8 <= observer.peek().remaining < 950
    clock.advance(L - 0.000001)
    before = len(visits(limiter))
    assert limiter.hit() and len(visits(limiter)) == before
    clock.advance(10)
    assert limiter.hit().remaining == observer.peek().remaining == 948


def test_the_units_of_a_key_that_goes_quiet_go_back_with_no_call(process):
    limiter, observer = process(clock=None, prefetch=0.5), process(clock=None, prefetch=0)
    burst(limiter, 500)
    assert TAKE in visits(limiter)
    eventually(lambda: observer.peek().remaining == 99_500)
    eventually(lambda: not limiter._backend.store.shared_instance(stocks.StockTable).holding)


@pytest.mark.process
@pytest.mark.parametrize("ending", ["work()", "multiprocessing.get_context('fork').Process(target=work).start()"])
def test_a_process_that_exits_gives_its_units_back(url, ending):
    name = uuid.uuid4().hex
    source = "import sys, tidegate; x = tidegate.Limiter('1000/day', store=sys.argv[1], name=sys.argv[2], prefetch=999)"
    run_python(f"{source}\nimport multiprocessing\ndef work(): [x.hit() for _ in range(50)]\n{ending}", url, name)
    assert Limiter("1000/day", store=url, name=name).peek().remaining == 950


def test_a_fixed_windows_units_end_with_the_window(process, clock):
    limiter = process(FixedWindow("1000/s"))
    clock.set(0.99)
    burst(limiter, 100)
    clock.set(1)
    assert burst(limiter, 2000) == 1000


def test_a_refusal_is_repeated_for_that_cost_or_more_and_no_longer_than_its_wait(process, clock):
    limiter = process(TokenBucket("100/s", burst=10))
    burst(limiter, 8)
    visits(limiter).clear()
    assert limiter.hit(cost=5).retry_after == 0.03
    clock.advance(0.02)
    assert (limiter.hit(cost=5).retry_after, limiter.hit(cost=11).retry_after) == (0.01, math.inf)
    assert not limiter.peek(cost=6) and len(visits(limiter)) == 1
    assert limiter.hit(cost=1)
    clock.advance(0.02)
    assert limiter.hit(cost=5)


@pytest.mark.parametrize("by", ["itself", "another limiter"])
def test_this_processs_block_reset_refund_and_debt_count_at_once(process, by):
    limiter = process("1000/hour")
    admin = limiter if by == "itself" else process("1000/hour", store=limiter._backend.store, prefetch=0)
    burst(limiter, 50)
    admin.block("", 9)
    assert (limiter.hit().retry_after, limiter.hit().retry_after, limiter.peek(cost=0).allowed) == (9, 9, False)
    admin.reset()
    ticket = admin.hit()
    assert burst(limiter, 2000) == 999
    admin.settle(ticket, 0)
    assert burst(limiter, 5) == 1
    admin.reset()
    burst(limiter, 50)
    admin.settle(admin.hit(), 5000)
    assert not limiter.hit()


def test_another_processs_block_is_seen_within_the_prefetch_time(process, clock):
    limiter, other = process(), process()
    burst(limiter, 50)
    other.block("", 9)
    assert limiter.hit()
    clock.advance(L)
    assert not limiter.hit()
    other.reset()
    assert not limiter.hit()
    clock.advance(L)
    assert limiter.hit()


def test_a_reply_that_a_block_has_overtaken_is_not_spent(process):
    limiter = process()
    store, execute = limiter._backend.store, limiter._backend.store.execute

    async def then_block(runtime, command):
        results = await execute(runtime, command)
        if command.operation == TAKE:
            store.execute = execute
            limiter.block("", 9)
        return results

    store.execute = then_block
    assert burst(limiter, 50) == 6


@each_kind
def test_a_call_from_units_in_hand_is_settled_like_any(process, clock, kind):
    limiter = process(kind("10000/hour"))
    tickets = [limiter.hit(cost=10) for _ in range(100)]
    for ticket in tickets:
        limiter.settle(ticket, 4)
    assert visits(limiter).count(TAKE) < 12
    assert burst(limiter, 10_000) == 9600


@pytest.mark.also_on("cluster")
def test_several_limits_are_all_or_nothing(process, clock):
    limits = {"user": "1000/hour", "site": "100000/hour"}
    limiter = process(limits)
    assert burst(limiter, 5000, {"user": "a", "site": ""}) == 1000
    assert burst(limiter, 300, {"user": None, "site": ""}, {"site": 2}) == 300
    assert len(visits(limiter)) < 120
    clock.advance(1)
    assert limiter.peek({"user": None, "site": ""}).remaining == 100_000 - 1600


def test_a_busy_limit_beside_quiet_ones_takes_nothing_ahead(process):
    limiter = process({"user": "1000/hour", "site": "100/hour"})
    assert sum(bool(limiter.hit({"user": number, "site": ""})) for number in range(500)) == 100
    assert set(visits(limiter)) == {HIT}
    assert len(visits(limiter)) <= 106  # Fewer if two users' hashes meet, and the site's stock is made sooner.


@pytest.mark.parametrize("limit", [Concurrent(1000), LeakyBucket("1000/s", 1000)], ids=["leases", "slots"])
def test_leases_and_leaky_slots_are_never_taken_ahead(process, limit):
    limiter = process({"own": limit, "rate": "100000/hour"})
    burst(limiter, 50)
    assert visits(limiter) == [HIT] * 50


def test_a_refusal_for_want_of_a_lease_is_not_repeated(process):
    ours, theirs = process(Concurrent(1)), process(Concurrent(1))
    held = theirs.hit()
    assert not ours.hit()
    theirs.release(held)
    assert ours.hit()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("method", ["hit_async", "acquire_async"])
def test_tasks_that_run_out_together_share_their_visits(process, backend, method):
    limiter = process()

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(200):
                group.start_soon(getattr(limiter, method))

    anyio.run(main, backend=backend)
    assert len(visits(limiter)) <= 7 and limiter.peek().remaining <= 99_800


def test_threads_that_run_out_together_make_one_visit(process, clock):
    limiter = process()
    burst(limiter, 1000)
    clock.advance(L)
    (stock,) = limiter._backend.store.shared_instance(stocks.StockTable)._sweep_order
    execute = limiter._backend.store.execute

    def once_all_wait(runtime, command):
        eventually(lambda: stock.units_awaited == 15)
        return execute(runtime, command)

    limiter._backend.store.execute = once_all_wait
    visits(limiter).clear()
    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(lambda _: limiter.hit(), range(16)))
    assert visits(limiter).count(TAKE) == 1 and HIT not in visits(limiter)


def test_threads_never_spend_a_unit_twice(process):
    limiter = process("30000/hour")
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda _: burst(limiter, 10_000), range(4))) + burst(limiter, 10_000) == 30_000


def test_a_blocking_call_does_not_wait_for_a_task_of_its_own_thread(process):
    limiter = process()

    async def main():
        tasks = [asyncio.ensure_future(limiter.hit_async()) for _ in range(9)]
        await asyncio.sleep(0)
        limiter._backend.store.timeout = 3600
        return [limiter.hit(), *await asyncio.gather(*tasks)]

    assert all(asyncio.run(main()))


def test_a_cancelled_call_leaves_no_charge(process, clock):
    limiter = process()

    async def main():
        tasks = [asyncio.ensure_future(limiter.hit_async()) for _ in range(30)]
        await asyncio.sleep(0)
        for task in tasks[::3]:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())
    clock.advance(1)
    assert limiter.peek().remaining == 100_000 - 20


def test_in_an_outage_the_units_in_hand_are_spent_and_then_on_error_applies(server, clock):
    url = f"{server.url}?timeout=20"
    limiter = Limiter("1000/hour", store=url, name="n", clock=clock, prefetch=L, on_error="deny")
    burst(limiter, 50)
    in_hand = 950 - Limiter("1000/hour", store=url, name="n", clock=clock).peek().remaining
    server.stop()
    decisions = [limiter.hit() for _ in range(200)]
    assert [(bool(each), each.degraded) for each in decisions] == [(True, False)] * in_hand + [(False, True)] * (
        200 - in_hand
    )
    assert in_hand > 0


@pytest.mark.slow
def test_a_flood_of_keys_takes_bounded_memory_and_no_thread_and_spares_a_busy_key(sqlite_url, clock, monkeypatch):
    monkeypatch.setattr(stocks, "MOST_STOCKS", 100)
    limiter = Limiter("100000/hour", store=counting(open_store(sqlite_url)), name="n", clock=clock, prefetch=L)
    table = limiter._backend.store.shared_instance(stocks.StockTable)
    for number in range(1000):
        limiter.hit("busy"), burst(limiter, 2, number)
    assert len(visits(limiter)) < 2020 and len(table._by_cell) == 100 and not table._returns.is_running
    for number in range(1000):
        clock.advance(0.01)
        burst(limiter, 2, -number)
    assert len(table._by_cell) < 30
    assert burst(limiter, 10, "x" * 5000) == 10 and visits(limiter)[-10:] == [HIT] * 10


FORK = """
import os, sys, warnings, tidegate
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
limiter = tidegate.Limiter("1000/day", store=sys.argv[1], name=sys.argv[2], prefetch=999, on_error="raise")
admitted = sum(bool(limiter.hit()) for _ in range(100))
read, write = os.pipe()
if not os.fork():
    os.write(write, b"%d" % sum(bool(limiter.hit()) for _ in range(2000)))
    os._exit(0)
print(admitted + int(os.read(read, 9)), sum(bool(limiter.hit()) for _ in range(2000)))
"""


@pytest.mark.process
def test_a_forked_child_starts_with_nothing_in_hand(url):
    before_and_child, parent = map(int, run_python(FORK, url, uuid.uuid4().hex).split())
    assert parent > 0 and before_and_child + parent == 1000


@pytest.mark.parametrize("prefetch", [-1, math.nan, math.inf, "50", True, None, 61])
def test_a_bad_prefetch_is_an_error(prefetch):
    with pytest.raises((TypeError, ValueError), match="prefetch"):
        Limiter(["9/minute", "99/day"], prefetch=prefetch)


def test_it_has_no_effect_in_memory_and_survives_a_pickle(sqlite_url):
    assert [Limiter("9/s", prefetch=L).hit().remaining] == [8]
    limiter = Limiter("9/s", store=sqlite_url, name="n", prefetch=timedelta(milliseconds=50))
    assert pickle.loads(pickle.dumps(limiter))._family.prefetch == 50_000


@pytest.mark.parametrize("kind", ["asgi", "wsgi"])
def test_in_a_policy(kind, tmp_path, url, clock):
    path, store = tmp_path / "policy.toml", counting(open_store(url))
    text = f'name = "{uuid.uuid4().hex}"\nprefetch = "50ms"\n[[rule]]\nname = "site"\nkey = "global"\nlimit = "9999/s"'
    path.write_text(text)
    get = frameworks.build(kind, Policy.load(path, store=store, clock=clock))
    assert [get().text for _ in range(60)][-1] == "9939" and len(store.visits) < 12
    for bad, message in [
        ('"2s"', "longer than the period of the limit 'site/second'"),
        ('"soon"', "the time must be like"),
    ]:
        path.write_text(text.replace('"50ms"', bad))
        with pytest.raises(ValueError, match=f"prefetch: .*{message}"):
            Policy.load(path)


@pytest.mark.server
@pytest.mark.parametrize("server_kind", ["serve", "uvicorn"])
def test_a_server_that_is_stopped_gives_its_units_back(sqlite_url, tmp_path, server_kind):
    rule = '[[rule]]\nname = "site"\nkey = "global"\nlimit = "1000/day"'
    (path := tmp_path / "p.toml").write_text(f'name = "n"\nstore = "{sqlite_url}?timeout=20"\nprefetch = 999\n{rule}')
    (tmp_path / "site_app.py").write_text(
        "import fastapi, tidegate, tidegate.web.asgi\n"
        f"app = tidegate.web.asgi.RateLimitMiddleware(fastapi.FastAPI(), tidegate.Policy.load({str(path)!r}))"
    )
    command = (
        ["tidegate", "serve", path] if server_kind == "serve" else ["uvicorn", "site_app:app", "--app-dir", tmp_path]
    )
    observer = Limiter({"site/day": "1000/day"}, store=sqlite_url, name="n")
    with Program(*command, "--port", "PORT") as server, httpx.Client(headers={"X-Forwarded-Uri": "/"}) as client:
        for _ in range(50):
            client.get(f"{server.url}/auth", timeout=30)
        assert observer.peek().remaining < 950
    assert observer.peek().remaining == 950


def test_a_quiet_keys_refusal_is_repeated_only_where_its_wait_is_exact(process, clock):
    for limits in (TokenBucket("10/minute"), {"a": "10/s", "b": TokenBucket("11/hour")}):
        ours, plain = process(limits), Limiter(limits, clock=clock)
        assert [ours.hit(cost=cost) for cost in (10, 1, 10)] == [plain.hit(cost=cost) for cost in (10, 1, 10)]


def test_a_peek_leaves_the_units_in_hand(process):
    limiter = process()
    burst(limiter, 50)
    limiter.peek(cost=5000)
    assert limiter.hit() and visits(limiter)[-1] == PEEK


def test_a_store_that_is_further_off_than_the_prefetch_time_gets_plain_hits(process, clock):
    limiter = process()
    execute = limiter._backend.store.execute
    burst(limiter, 1000)
    limiter._backend.store.execute = lambda *arguments: clock.advance(L) or execute(*arguments)
    clock.advance(L)
    limiter.hit()
    (stock,) = limiter._backend.store.shared_instance(stocks.StockTable)._sweep_order
    stock.calls_seen = stock.units_seen = 1000  # As many tasks would make it.
    assert limiter.hit() and visits(limiter)[-1] == HIT


def test_a_refill_whose_loop_has_stopped_is_taken_over(process):
    limiter, loop = process(), asyncio.new_event_loop()
    burst(limiter, 5)
    task = loop.create_task(limiter.hit_async())
    loop.call_soon(loop.stop)
    loop.run_forever()
    limiter._backend.store.timeout = 0.2
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(burst, limiter, 1000).result() == 1000
    assert len(visits(limiter)) < 20 and loop.run_until_complete(task)
    loop.close()


# The promise, in a simulation and with real processes.


def peak(admissions, length):
    """The most that any interval of that length holds."""
    admissions = sorted(admissions)
    times, totals = [time for time, _ in admissions], [0, *itertools.accumulate(cost for _, cost in admissions)]
    return max(totals[bisect_left(times, time + length)] - totals[index] for index, time in enumerate(times))


class Network(_PythonStore):
    """One process's way to a server, on which a request and its reply each take their time."""

    def __init__(self, server, clock, dice):
        super().__init__()
        self.server, self.clock, self.dice, self.judged_at = server, clock, dice, None
        self._timeout = 10

    def fast_path(self, limits, clock, blocked):
        return None

    async def execute(self, runtime, command):
        await self.travel()
        results = self.server.visit(command.operation, command.calls, self.clock)
        self.judged_at = self.clock.micros
        await self.travel()
        return results

    async def travel(self):
        await Sleep(self.dice.choice([50, 200, 200, 200, 3000]) if self.dice.random() < 0.995 else 120_000)


class Sleep:
    def __init__(self, micros):
        self.micros = micros

    def __await__(self):
        yield self.micros


def simulate(algorithm, seed, processes, load, prefetches, seconds=4, troubled=True):
    """Runs the real code in many processes on one timeline. It gives the admissions' times and costs, and the calls."""
    dice, clock, server, admissions, calls = random.Random(seed), ManualClock(), _PythonStore(), [], []
    clock.micros = start = dice.randrange(10**7)

    async def work():
        while True:  # Each round is a process, which is killed with whatever it holds.
            store = Network(server, clock, dice)
            limiter = Limiter(algorithm, store=store, name="n", clock=clock, prefetch=dice.choice(prefetches))
            backend, due = limiter._backend, clock.micros
            while not troubled or dice.random() > 0.0005:
                cost = dice.choice([1, 1, 1, 4]) if troubled else 1
                due += round(dice.expovariate(load * algorithm.rate.count / processes) * 10**6)
                await Sleep(max(0, due - clock.micros) + (90_000 if troubled and dice.random() < 0.002 else 0))
                store.judged_at = None
                if not backend.fast_path or (decision := backend.fast_path.decide(HIT, "", cost)) is None:
                    decision = await backend.decide(BLOCKING, HIT, "", cost)
                calls.append(cost)
                if decision:
                    admissions.append((store.judged_at or clock.micros, cost))

    timeline = [(start, number, work()) for number in range(processes)]
    while timeline[0][0] < start + seconds * 10**6:
        clock.micros, number, flow = timeline[0]
        heapq.heapreplace(timeline, (clock.micros + flow.send(None), number, flow))
    for _, _, flow in timeline:
        flow.close()
    return admissions, calls


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("seed", range(3))
def test_the_promise_holds_through_delays_pauses_kills_and_mixed_settings(kind, seed):
    algorithm = kind("2000/s")
    admissions, _ = simulate(algorithm, seed, [2, 5, 16][seed], [1, 3, 2][seed], [0, 0.01, L, L, 0.2])
    is_strict = algorithm.worst_case() == 2000
    assert 1900 < peak(admissions, 10**6) <= (2000 if is_strict else algorithm.worst_case(1.2))
    if isinstance(algorithm, FixedWindow):
        for _, window in itertools.groupby(sorted(admissions), lambda admission: admission[0] // 10**6):
            assert sum(cost for _, cost in window) <= 2000


def test_the_simulation_would_notice_units_that_stop_counting_too_soon(monkeypatch):
    monkeypatch.setattr("tidegate._limiter.prefetch.wrapper._is_sliding", lambda limit: False)
    assert peak(simulate(SlidingLog("2000/s"), 1, 5, 1, [L])[0], 10**6) > 2000


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SlidingLog, TokenBucket], ids=["log", "token"])
def test_little_is_refused_below_the_limit_and_little_is_lost_above_it(kind):
    admissions, calls = simulate(kind("4000/s"), 0, 4, 0.8, [L], troubled=False)
    assert len(admissions) >= 0.999 * len(calls)
    admissions, _ = simulate(kind("4000/s"), 0, 16, 3, [L], troubled=False)
    assert len(admissions) >= 0.93 * 4 * 4000


WORKER = """
import sys, time, tidegate
options = {"prefetch": float(sys.argv[2])} if sys.argv[2] != "0" else {}
limiter = tidegate.Limiter("1000/500ms", store=sys.argv[1], name="n", on_error="raise", **options)
print(flush=True), input()
end, admitted = time.monotonic() + 2.5, 0
while time.monotonic() < end or admitted <= 200:
    before = time.time_ns() // 1000
    if limiter.hit():
        admitted += 1
        print(before, time.time_ns() // 1000)
    time.sleep(0.0003)
"""


def test_real_processes_with_workers_of_the_last_release_among_them(server, tmp_path):
    settings = [("0.05", None), ("0.05", None), ("0.2", None), ("0", None), ("0", released.environment(released.FIRST))]
    with contextlib.ExitStack() as stack:
        workers = []
        for prefetch, environment in settings:
            command = [sys.executable, "-c", WORKER, f"{server.url}?timeout=20", prefetch]
            workers.append(stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, env=environment)))
            workers[-1].stdout.readline()
        with ThreadPoolExecutor(5) as threads:
            outputs = list(threads.map(lambda worker: worker.communicate(b"\n")[0], workers))
    assert [worker.returncode for worker in workers] == [0] * 5
    # Each admission lies between two readings of the clock, so a window counts those that lie wholly in it.
    spans = sorted(tuple(map(int, line.split())) for output in outputs for line in output.splitlines())
    most = max(sum(end < start + 500_000 for _, end in spans[n : n + 1500]) for n, (start, _) in enumerate(spans))
    assert most <= 1000 < len(spans)


@pytest.mark.native
def test_units_in_hand_and_remembered_refusals_are_answered_in_c(process):
    limiter, frames = process("1000/hour"), []
    burst(limiter, 50), limiter.hit("other", 1000), limiter.hit("other")
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    decisions = limiter.hit(), limiter.hit("other")
    sys.setprofile(None)
    assert (list(map(bool, decisions)), frames) == ([True, False], [])


@pytest.mark.also_on("postgres")
@each_kind
def test_each_store_and_each_fast_path_gives_the_same_answers(process, clock, kind, monkeypatch):
    limits, dice = {"a": kind("900/s"), "b": kind("2000/s")}, random.Random(0)
    ours = process(limits)
    monkeypatch.setattr("tidegate._limiter.prefetch.wrapper.NATIVE", False)
    server = _PythonStore()
    monkeypatch.setattr(server, "fast_path", lambda *_: None)
    reference = process(limits, store=server)
    for _ in range(3000):
        clock.advance(dice.choice([0, 0.0005, 0.001]) if dice.random() < 0.995 else 0.06)
        key, cost = {"a": dice.choice("xxxxy"), "b": ""}, {"a": dice.choice([0, 1, 1, 9]), "b": dice.choice([1, 2])}
        method = "peek" if dice.random() < 0.05 else "hit"
        decisions = [getattr(limiter, method)(key, cost) for limiter in (ours, reference)]
        assert repr(decisions[0].limits) == repr(decisions[1].limits)
        if method == "hit" and decisions[0] and dice.random() < 0.05:
            ours.settle(decisions[0], 0), reference.settle(decisions[1], 0)
    assert 10 < visits(ours).count(TAKE) < 1500
