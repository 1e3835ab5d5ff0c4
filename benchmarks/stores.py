"""The shared stores beside pyrate-limiter, `limits` and `throttled-py`. With the argument `redis`, only that one."""

import asyncio
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import limits
import limits.aio
import pyrate_limiter
import throttled
import throttled.asyncio
from core import LIKE, hitting, slowdown
from harness import KEYS, Result, Run, calling, race, servers, table

from tidegate import Limiter, TokenBucket, open_store, remove_store
from tidegate._core import messages
from tidegate._runtime import loops

COUNT = 100_000
TASKS = 64


def in_processes(limiter: Limiter, count: int) -> Run:
    """Each process has keys of its own. Together they are timed from the first start to the last end."""
    context = multiprocessing.get_context("fork")
    start, spans = context.Barrier(count), context.SimpleQueue()

    def work(number: int) -> None:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[number]])
        run = calling("limiter.hit(key)", [f"{number}{key}" for key in KEYS], passes=1000, limiter=limiter)
        start.wait()
        began = time.perf_counter_ns()
        run()
        spans.put((began, time.perf_counter_ns()))

    def run() -> float:
        for number in range(count):
            context.Process(target=work, args=[number]).start()
        starts, ends = zip(*(spans.get() for _ in range(count)), strict=True)
        return (max(ends) - min(starts)) / (count * 1000 * len(KEYS))

    return run


def shared_memory(url: str) -> Iterator[Result]:
    for name, (make, _, _) in LIKE.items():
        limit = make(f"{COUNT}/day", COUNT) if name != "SlidingLog" else make("100/day", 100)
        shared = hitting(Limiter(limit, store=url, name=name))
        yield slowdown(f"shm `{name}`, against in-process", shared, hitting(Limiter(limit)), 2)
    limiter = Limiter(TokenBucket("1000000000/day"), store=url, name="n")
    apart = Limiter(TokenBucket("1000000000/day"))  # What the machine gives two processes that share nothing.
    for what, each, target in [("shm", limiter, 1.6), ("separate memory", apart, None)]:
        times = race({"one": in_processes(each, 1), "two": in_processes(each, 2)}, rounds=7)
        detail = f"{1e3 / times['two']:.1f} against {1e3 / times['one']:.1f} million a second"
        yield Result(f"{what}, two processes against one", detail, times["one"] / times["two"], target)
    bucket = pyrate_limiter.MultiprocessBucket.init([pyrate_limiter.Rate(COUNT, pyrate_limiter.Duration.DAY)])
    with pyrate_limiter.Limiter(bucket) as peer:
        theirs = calling("assert peer.try_acquire(key)", KEYS[:100], passes=1, peer=peer)
        times = race({"ours": hitting(limiter), "theirs": theirs})
    detail = f"{times['ours']:,.0f} ns; pyrate-limiter {times['theirs']:,.0f} ns"
    yield Result("shm, against a multiprocess bucket", detail, times["theirs"] / times["ours"], 500)


def in_tasks(
    loop: asyncio.AbstractEventLoop, hit: Callable[[str], Awaitable[object]], keys: list[str] = KEYS * 3
) -> Run:
    async def task(left: Iterator[str]) -> None:
        for key in left:
            await hit(key)

    async def main() -> float:
        left, start = iter(keys), time.perf_counter_ns()
        await asyncio.gather(*(task(left) for _ in range(TASKS)))
        return (time.perf_counter_ns() - start) / len(keys)

    return lambda: loop.run_until_complete(main())


def redis(url: str, name: str, floor: Run) -> Iterator[Result]:
    make, strategies, kinds = LIKE[name]
    limiter = Limiter(make(f"{COUNT}/day", COUNT), store=f"{url}?timeout=5", name=name)
    item, loop = limits.parse(f"{COUNT}/day"), asyncio.new_event_loop()
    alone = {"tidegate": calling("limiter.hit(key)", passes=1, limiter=limiter), "floor": floor}
    together = {"tidegate": in_tasks(loop, limiter.hit_async)}
    # `limits` has no bucket. Its fixed window, the quickest that it has, stands in.
    for strategy in strategies or [limits.strategies.FixedWindowRateLimiter]:
        label, keyed = f"limits {strategy.__name__}", type(item)(COUNT, namespace=name + strategy.__name__)
        peer = strategy(limits.storage.RedisStorage(url))
        alone[label] = calling("peer.hit(item, key)", passes=1, peer=peer, item=keyed)
        storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy")
        peer = getattr(limits.aio.strategies, strategy.__name__)(storage)
        together[label] = in_tasks(loop, lambda key, peer=peer, keyed=keyed: peer.hit(keyed, key))
    for kind in kinds:
        store = throttled.asyncio.RedisStore(server=url)
        peer = throttled.asyncio.Throttled(using=kind, quota=throttled.per_day(COUNT), store=store)
        together[f"throttled-py {kind}"] = in_tasks(loop, peer.limit)
    for what, runs, target in [("one caller", alone, 1.5), (f"{TASKS} tasks", together, 10)]:
        times = race(runs, rounds=7)
        ours, least, best = times.pop("tidegate"), times.pop("floor", None), min(times, key=times.__getitem__)
        detail = f"{ours / 1000:.1f} µs; {best.split()[0]} {times[best] / 1000:.1f} µs"
        yield Result(f"Redis `{name}`, {what}", detail, times[best] / ours, target)
        if least:
            detail = f"{ours / 1000:.1f} µs against {least / 1000:.1f} µs"
            yield Result(f"Redis `{name}`, times a bare socket's `EVALSHA` of an empty script", detail, ours / least)
    assert not limiter.peek().degraded


def without_a_store(url: str) -> Iterator[Result]:
    """The most that any store could give: this one answers on the loop's next turn, and does no work."""
    loop, waiting = asyncio.new_event_loop(), []
    admitted = [messages.Result(remaining=1, reset=1, stamp=time.time_ns() // 1000, generation=1, used=1)]

    def answer_all() -> None:
        while waiting:
            waiting.pop().resolve(admitted)

    def execute(runtime: object, command: object) -> object:
        if not waiting:
            loop.call_soon(answer_all)
        waiting.append(promise := loops.Promise(loop))
        return promise

    (store := open_store(url)).execute = execute
    limiter, item = Limiter(f"{COUNT}/day", store=store, name="floor"), limits.parse(f"{COUNT}/day")
    storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy")
    theirs = in_tasks(loop, partial(limits.aio.strategies.FixedWindowRateLimiter(storage).hit, item))
    times = race({"ours": in_tasks(loop, limiter.hit_async), "theirs": theirs}, rounds=7)
    detail = f"{times['ours'] / 1000:.1f} µs; limits on Redis {times['theirs'] / 1000:.1f} µs"
    yield Result(f"{TASKS} tasks on a store that takes no time", detail, times["theirs"] / times["ours"])


def server_cpu(server: servers.Redis) -> Iterator[Result]:
    def used() -> float:
        return sum(map(float, re.findall(rb"used_cpu_(?:sys|user):([\d.]+)", server("INFO", "cpu"))))

    def run_with(limit: object, count: int) -> Run:
        limits = dict.fromkeys("abc"[:count], limit)
        limiter = Limiter(limits, store=f"{server.url}?timeout=5", name=f"cpu{count}")
        calls = in_tasks(asyncio.new_event_loop(), limiter.hit_async, KEYS * 3)

        def run() -> float:
            before = used()
            calls()
            return 1e9 * (used() - before) / (3 * len(KEYS))

        return run

    for name, limit in [("`TokenBucket`", TokenBucket(f"{COUNT}/day")), ("bare rate", f"{COUNT}/day")]:
        what = f"Redis {name}, server CPU for three limits against one, {TASKS} tasks"
        yield slowdown(what, run_with(limit, 3), run_with(limit, 1), 3)


def waiting_on_redis(url: str) -> Iterator[Result]:
    loop = asyncio.new_event_loop()
    for limit in ("1000000000/day", TokenBucket("1000000000/day")):
        limiter = Limiter(limit, store=f"{url}?timeout=5", name="waiting", on_error="raise")
        methods = limiter.acquire_async, limiter.hit_async
        runs = [in_tasks(loop, lambda _, method=method: method("one key")) for method in methods]
        kind = type(limiter.limits["day"]).__name__
        yield slowdown(f"Redis `{kind}`, `acquire_async` against `hit_async`, {TASKS} tasks on one key", *runs, 1.15)


def on_redis() -> Iterator[Result]:
    with servers.Redis() as server, socket.create_connection(("127.0.0.1", server.port)) as bare:
        request = b"*3\r\n$7\r\nEVALSHA\r\n$40\r\n%b\r\n$1\r\n0\r\n" % server("SCRIPT", "LOAD", "")
        floor = calling("bare.send(request); bare.recv(9)", passes=1, bare=bare, request=request)
        for name in LIKE:
            yield from redis(server.url, name, floor)
        yield from without_a_store(server.url)
        yield from server_cpu(server)
        yield from waiting_on_redis(server.url)


def measure() -> Iterator[Result]:
    url = f"shm://benchmark-{os.getpid()}"
    try:
        yield from shared_memory(url)
    finally:
        remove_store(url)
    with tempfile.TemporaryDirectory() as folder:
        limiter = Limiter(TokenBucket(f"{COUNT}/day"), store=f"sqlite:///{folder}/limits.db", name="n")
        taken = race({"": calling("limiter.hit(key)", passes=1, limiter=limiter)}, rounds=5)[""]
        yield Result("SQLite, µs a decision", "`TokenBucket`, admitted", taken / 1000)
    yield from on_redis()


if __name__ == "__main__":
    print(table(on_redis() if sys.argv[1:] == ["redis"] else measure()))
