"""The PostgreSQL store beside pyrate-limiter's, on a server with the default durability.

With the argument `caller`, it times only one caller.
"""

import multiprocessing
import sys
import time
from collections.abc import Iterator

import psycopg_pool
import pyrate_limiter
from harness import KEYS, Result, calling, race, servers, table

from tidegate import Limiter, TokenBucket

COUNT = 100_000
PROCESSES = 8
SHARED_LIMIT = 4000
IDLE_KEYS = 1_000_000


def one_caller(what: str, url: str, peer_url: str, target: float | None, period: str = "minute") -> Iterator[Result]:
    """The peer's bucket has a table for one key, so both count one key, under a limit that is never reached."""
    limiter = Limiter(f"{COUNT}/{period}", store=f"{url}?timeout=5", name=what)
    rates = [pyrate_limiter.Rate(COUNT, pyrate_limiter.Duration[period.upper()])]
    with (
        psycopg_pool.ConnectionPool(peer_url, open=True) as pool,
        pyrate_limiter.Limiter(pyrate_limiter.PostgresBucket(pool, f"t{time.time_ns()}", rates)) as peer,
    ):
        keys = KEYS[:1] * 100
        ours = calling("assert limiter.hit(key)", keys, passes=1, limiter=limiter)
        theirs = calling("assert peer.try_acquire(key, blocking=False)", keys, passes=1, peer=peer)
        times = race({"ours": ours, "theirs": theirs}, rounds=9)
    assert not limiter.peek().degraded
    detail = f"{times['ours'] / 1000:,.0f} µs; pyrate-limiter {times['theirs'] / 1000:,.0f} µs"
    yield Result(what, detail, times["theirs"] / times["ours"], target)


def one_busy_key(url: str) -> Iterator[Result]:
    runs = {}
    for name, prefetch, passes in [("with", 0.05, 200), ("without", 0, 1)]:
        limiter = Limiter("1000000000/day", store=f"{url}?timeout=5", name=name, prefetch=prefetch, on_error="raise")
        runs[name] = calling("limiter.hit(key)", KEYS[:1] * 500, passes, limiter=limiter)
    times = race(runs, rounds=5)
    detail = f"{times['with']:,.0f} ns with prefetch; {times['without']:,.0f} ns without"
    yield Result("One busy key", detail, times["without"] / times["with"], 300)


def many_processes(url: str) -> Iterator[Result]:
    """At the default timeout, from their first connections on."""
    context = multiprocessing.get_context("fork")
    start, counts = context.Barrier(PROCESSES), context.SimpleQueue()
    limiter = Limiter(f"{SHARED_LIMIT}/day", store=url, name="processes")

    def work() -> None:
        start.wait()
        decisions = [limiter.hit() for _ in range(2 * SHARED_LIMIT // PROCESSES)]
        counts.put((sum(map(bool, decisions)), sum(decision.degraded for decision in decisions)))

    for _ in range(PROCESSES):
        context.Process(target=work).start()
    admitted, degraded = map(sum, zip(*(counts.get() for _ in range(PROCESSES)), strict=True))
    what, detail = f"{PROCESSES} processes on one key", f"{admitted:,} admitted, under a limit of {SHARED_LIMIT:,}"
    yield Result(f"{what}, admitted above or below the limit", detail, abs(admitted - SHARED_LIMIT), 0, at_most=True)
    yield Result(f"{what}, degraded", f"of {2 * SHARED_LIMIT:,} calls", degraded, 0, at_most=True)


def idle_keys(server: servers.Postgres) -> Iterator[Result]:
    """The rows are copies of a real one, made in SQL, since a million calls would take minutes."""

    def megabytes() -> float:
        server("VACUUM idle")
        return server("SELECT pg_table_size('idle')")[0][0] / 1e6

    def longest_call_until_swept(busy: list[str], pattern: str) -> float:
        """It lasts until each row whose key matches has been swept or written again."""
        ((idle_since,),), longest = server("SELECT max(expires) FROM idle WHERE key LIKE %s", pattern), 0.0
        with server.connect() as observer:
            while observer.execute("SELECT min(expires) <= %s FROM idle", [idle_since]).fetchone()[0]:
                for key in busy:
                    called = time.perf_counter()
                    limiter.hit(key)
                    longest = max(longest, time.perf_counter() - called)
        return longest

    def size_left(when: str) -> Result:
        size = megabytes()
        detail = f"{size:.1f} of {full:.0f} MB after a vacuum, {when}"
        return Result(f"{what}, % of the table left", detail, 100 * size / full, 10, at_most=True)

    limiter = Limiter(TokenBucket("1000000/s"), store=f"{server.url}?table=idle&timeout=5", name="n", on_error="raise")
    for key in KEYS:
        limiter.hit(key)
    copies = "SELECT 'idle:' || number, value, now() FROM (TABLE idle LIMIT 1) AS one, generate_series(1, %s) AS number"
    server(f"INSERT INTO idle {copies}", IDLE_KEYS)
    what, full, began = f"{IDLE_KEYS:,} keys that go idle", megabytes(), time.perf_counter()
    longest = longest_call_until_swept(KEYS, "idle:%")
    taken = time.perf_counter() - began
    ((left,),) = server("SELECT count(*) FROM idle WHERE key LIKE 'idle:%'")
    yield Result(f"{what}, rows left", f"swept in {taken:.0f} s", left, 0, at_most=True)
    yield Result(f"{what}, ms", "the longest call during the sweep", 1000 * longest, 50, at_most=True)
    yield size_left("while the keys that came last stay busy")
    longest_call_until_swept([f"later:{key}" for key in KEYS], "%")  # The blobs too, which last a minute.
    yield size_left("once those have gone idle too")


def measure(everything: bool = True) -> Iterator[Result]:
    with servers.Postgres(fsync="on", shared_buffers="128MB") as server:
        yield from one_caller("One caller, a period of a minute", server.url, server.url, 4)
        yield from one_caller(
            "One caller, a period of a day, which waits for the disk", server.url, server.url, None, "day"
        )
        if not everything:
            return
        with servers.PgBouncer(server) as bouncer:
            yield from one_caller(
                "One caller through PgBouncer, against the peer without it", bouncer.url, server.url, None
            )
        yield from one_busy_key(server.url)
        yield from many_processes(server.url)
        yield from idle_keys(server)


if __name__ == "__main__":
    print(table(measure(sys.argv[1:] != ["caller"])))
