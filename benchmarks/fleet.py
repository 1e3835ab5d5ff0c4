"""Prefetch beside `limits`, what a decision costs the Redis server, and our connection layer beside redis-py's."""

import asyncio
import itertools
import multiprocessing
import os
import random
import re
import statistics
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import limits
import redis
import redis.asyncio
from core import LIKE, STRATEGIES, slowdown
from harness import KEYS, Result, Run, calling, race, servers, table
from stores import COUNT, TASKS, in_tasks
from web import LIMIT, RateLimitMiddleware, requests_to, starlette

from tidegate import Limiter, TokenBucket, remove_store
from tidegate._core.messages import HIT, Call, Command
from tidegate._stores.redis.script import ScriptCall, sha1

PREFETCH = 0.05
FLEET_LIMIT, FLEET_SIZE, FLEET_SECONDS = 20_000, 4, 8
ZIPF_KEYS, ZIPF_CALLS = 100_000, 200_000

names = (f"n{number}" for number in itertools.count())


def limiter_on(server: Any, limit: Any, prefetch: float = 0) -> Limiter:
    return Limiter(limit, store=f"{server.url}?timeout=5", name=next(names), on_error="raise", prefetch=prefetch)


def peer_on(server: Any, strategy: type, count: int, keys: list[str]) -> Run:
    peer = strategy(limits.storage.RedisStorage(server.url))
    item = limits.RateLimitItemPerDay(count, namespace=next(names))
    return calling("peer.hit(item, key)", keys, passes=1, peer=peer, item=item)


def script_runs(server: Any, run: Run) -> tuple[int, int]:
    """How often the server ran a script during the run, and the microseconds that those took."""
    server("CONFIG", "RESETSTAT")
    run()
    calls, micros = re.findall(r"evalsha:calls=(\d+),usec=(\d+)", server("INFO", "commandstats").decode())[0]
    return int(calls), int(micros)


def one_busy_key(server: Any) -> Iterator[Result]:
    """A round lasts many times the prefetch time, so its visits are counted in."""
    calls = 2_000_000
    for verdict, count in [("admitted", 10**12), ("refused", 100)]:
        limiter = limiter_on(server, f"{count}/day", PREFETCH)
        runs = {"ours": calling("limiter.hit(key)", ["site"] * 1000, passes=calls // 1000, limiter=limiter)}
        for strategy in (STRATEGIES.FixedWindowRateLimiter, STRATEGIES.MovingWindowRateLimiter):
            runs[strategy.__name__] = peer_on(server, strategy, count, ["site"] * 1000)
        times = race(runs, rounds=5)
        assert limiter.hit("site").allowed == (verdict == "admitted")
        ours, theirs = times.pop("ours"), min(times.values())
        yield Result(f"one busy key, {verdict}", f"{ours:,.0f} ns; limits {theirs:,.0f} ns", theirs / ours, 300)
        visits, _ = script_runs(server, runs["ours"])
        share = 100 * visits / calls
        yield Result(f"one busy key, {verdict}: % of calls that visit", f"{visits} of {calls:,}", share, 1, True)


def paced_worker(limiter: Limiter, per_second: float, start: float) -> list[tuple[int, int]]:
    """Calls at that rate, and gives the clock's readings before and after each admission."""
    spans, total = [], round(per_second * FLEET_SECONDS)
    for number in range(total):
        if start + number / per_second > time.monotonic():
            time.sleep(max(0.001, start + number / per_second - time.monotonic()))
        before = time.monotonic_ns()
        if limiter.hit():
            spans.append((before, time.monotonic_ns()))
    return spans


def run_fleet(server: Any, load: float) -> list[tuple[int, int]]:
    arguments = limiter_on(server, f"{FLEET_LIMIT}/s", PREFETCH), load * FLEET_LIMIT / FLEET_SIZE, time.monotonic() + 1
    with multiprocessing.get_context("fork").Pool(FLEET_SIZE) as pool:
        return sorted(itertools.chain(*pool.starmap(paced_worker, [arguments] * FLEET_SIZE, chunksize=1)))


def fleet(server: Any) -> Iterator[Result]:
    what = f"{FLEET_SIZE} processes at three times {FLEET_LIMIT:,}/s"
    starts, ends = map(sorted, zip(*run_fleet(server, 3), strict=True))
    most = max(bisect_left(ends, start + 10**9) - number for number, start in enumerate(starts))
    yield Result(f"{what}: worst share of the limit", f"{most:,} in one second", most / FLEET_LIMIT, 1, at_most=True)
    # A count over the whole run would be flattered by the first second, which starts with the whole limit free.
    seconds = statistics.mean(later - start for start, later in zip(starts, starts[FLEET_LIMIT:], strict=False)) / 1e9
    yield Result(f"{what}: share admitted", f"{FLEET_LIMIT:,} in each {seconds:.3f} s", 1 / seconds, 0.93)
    calls = round(0.8 * FLEET_LIMIT * FLEET_SECONDS)
    refused = calls - len(run_fleet(server, 0.8))
    yield Result("the same at 80% of the limit: % refused", f"{refused} of {calls:,}", 100 * refused / calls, 0.1, True)


def quiet_keys(server: Any) -> Result:
    limiters = [limiter_on(server, TokenBucket(f"{COUNT}/day"), prefetch) for prefetch in (PREFETCH, 0)]
    on, off = (calling("limiter.hit(key)", passes=1, limiter=limiter) for limiter in limiters)
    return slowdown("quiet keys with prefetch, against without", on, off, 1.1)


def site_wide_limit(server: Any) -> Result:
    def requests(limiter: Limiter) -> Run:
        app = starlette()
        app.add_middleware(RateLimitMiddleware, limiter, key="global")
        run = requests_to(app)
        return lambda: statistics.mean(run() for _ in range(5))

    shm = f"shm://benchmark-{os.getpid()}"
    try:
        runs = requests(limiter_on(server, LIMIT, PREFETCH)), requests(Limiter(LIMIT, store=shm, name="site"))
        return slowdown("ASGI request under a site-wide limit with prefetch, against shm", *runs, 1.25)
    finally:
        remove_store(shm)


def server_cpu(server: Any) -> Iterator[Result]:
    def cpu(run: Run) -> Run:
        return lambda: script_runs(server, run)[1] / len(KEYS)

    for name, (make, _, _) in LIKE.items():
        is_ledger = name in ("FixedWindow", "SlidingLog", "SlidingSlots")
        strategy = STRATEGIES.MovingWindowRateLimiter if is_ledger else STRATEGIES.SlidingWindowCounterRateLimiter
        ours = calling("limiter.hit(key)", passes=1, limiter=limiter_on(server, make(f"{COUNT}/day", COUNT)))
        times = race({"ours": cpu(ours), "theirs": cpu(peer_on(server, strategy, COUNT, KEYS))}, rounds=9)
        peer = "moving window" if is_ledger else "sliding counter"
        detail = f"{times['ours']:.1f} µs; limits' {peer} {times['theirs']:.1f} µs"
        yield Result(f"Redis CPU for `{name}`", detail, times["ours"] / times["theirs"], 1.25, at_most=True)


def skewed_keys(server: Any) -> Iterator[Result]:
    """Decisions for each second of the server's whole CPU time, from one process that calls as fast as it can."""

    def cpu_seconds() -> float:
        return sum(map(float, re.findall(r"used_cpu_(?:sys|user):([\d.]+)", server("INFO", "cpu").decode())))

    def per_core(keys: list[str], prefetch: float) -> float:
        limiter, before = limiter_on(server, TokenBucket("1000000/s"), prefetch), cpu_seconds()
        loop = asyncio.new_event_loop()
        in_tasks(loop, limiter.hit_async, keys)()
        loop.close()
        return len(keys) / (cpu_seconds() - before)

    for skew in (0.8, 1.1, 1.4):
        weights = [rank**-skew for rank in range(1, ZIPF_KEYS + 1)]
        keys = random.Random(0).choices([f"user:{rank}" for rank in range(ZIPF_KEYS)], weights, k=ZIPF_CALLS)
        on, off = per_core(keys, PREFETCH), per_core(keys, 0)
        detail = f"{round(on, -3):,.0f} a second with prefetch, {round(off, -3):,.0f} without"
        yield Result(f"one Redis core, Zipf keys of skew {skew}", detail, on / off)


def without_framing(word: bytes) -> bytes:
    return word.partition(b"\r\n")[2].removesuffix(b"\r\n")


def connection_layer(server: Any) -> Iterator[Result]:
    """redis-py gets requests that are already packed, and its replies are not read."""
    limiter, loop = limiter_on(server, TokenBucket(f"{COUNT}/day")), asyncio.new_event_loop()
    limiter.hit()
    (limit,), arguments = limiter._backend.limits, {}
    for key in KEYS:
        request = ScriptCall(limiter._backend.store._settings, Command(HIT, [Call(limit, key, 1)], None))
        arguments[key] = sha1(request.script), 1, *map(without_framing, [request.keys, request.argument])
    client, async_client = redis.Redis.from_url(server.url), redis.asyncio.Redis.from_url(server.url)
    pairs: dict[str, tuple[Run, Callable[[], float]]] = {
        "one caller": (
            calling("limiter.hit(key)", passes=1, limiter=limiter),
            calling("client.evalsha(*arguments[key])", passes=1, client=client, arguments=arguments),
        ),
        f"{TASKS} tasks": (
            in_tasks(loop, limiter.hit_async),
            in_tasks(loop, lambda key: async_client.evalsha(*arguments[key])),
        ),
    }
    for what, (ours, theirs) in pairs.items():
        times = race({"ours": ours, "theirs": theirs}, rounds=7)
        detail = f"{times['ours'] / 1000:.1f} µs; the same script through redis-py {times['theirs'] / 1000:.1f} µs"
        yield Result(f"the connection layer, {what}", detail, times["theirs"] / times["ours"])


def measure() -> Iterator[Result]:
    with servers.Redis() as server:
        yield from one_busy_key(server)
        yield from fleet(server)
        yield quiet_keys(server)
        yield site_wide_limit(server)
        yield from server_cpu(server)
        yield from skewed_keys(server)
        yield from connection_layer(server)


if __name__ == "__main__":
    print(table(measure()))
