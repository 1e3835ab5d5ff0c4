"""The SQLite store."""

import asyncio
import contextlib
import itertools
import random
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Limiter, SlidingLog, StoreError, open_store
from tidegate._stores import sqlite_cells

from tests.support import released, thorough
from tests.support.servers import eventually, run_python


@pytest.fixture
def database(sqlite_url):
    with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), isolation_level=None)) as connection:
        yield connection


def test_usage_survives_a_reboot(sqlite_url, monkeypatch):
    assert Limiter("1/hour", store=sqlite_url, name="cron").hit()
    monkeypatch.setattr("tidegate._core.clock.monotonic_ns", lambda: 5)
    assert 3590 < Limiter("1/hour", store=sqlite_url, name="cron").hit().retry_after <= 3600


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_new_files_are_private(tmp_path):
    limiter = Limiter("1/s", store=f"sqlite:///{tmp_path}/limits.db", name="api")
    assert limiter.hit()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 3


def test_expired_rows_go_away(sqlite_url, database, monkeypatch):
    limiter = Limiter("1/minute", store=sqlite_url, name="n")
    for number in range(500):
        limiter.hit(number)
    later = time.time_ns() + 61 * 10**9
    monkeypatch.setattr("tidegate._core.clock._time_ns", lambda: later)
    for number in range(5):
        limiter.hit(f"new{number}")
    assert database.execute("SELECT count(*) FROM cells").fetchone() == (5,)


def test_a_locked_database_is_an_outage_that_does_not_block_the_loop(sqlite_url, database):
    limiter = Limiter("5/minute", store=sqlite_url, name="n")

    async def main():
        call, turns = asyncio.ensure_future(limiter.hit_async()), 0
        while not call.done():
            turns += 1
            await asyncio.sleep(0)
        return call.result(), turns

    database.execute("BEGIN IMMEDIATE")
    decision, turns = asyncio.run(main())
    assert decision.degraded and turns > 10
    database.execute("COMMIT")
    eventually(lambda: not limiter.peek().degraded)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("CREATE TABLE orders (id)", "another program's database"),
        ("CREATE TABLE cells (id); PRAGMA application_id = 1953064037; PRAGMA user_version = 7", "format version 7"),
    ],
)
def test_a_database_that_is_not_ours_is_left_alone(sqlite_url, database, statements, message):
    database.executescript(statements)
    with pytest.raises(StoreError, match=message):
        open_store(sqlite_url)
    assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_path_that_cannot_be_a_database_is_an_error(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    for name in ("notes.txt", "no/such/folder.db"):
        with pytest.raises(StoreError, match=f"cannot open .*{name}"):
            open_store(f"sqlite:///{tmp_path}/{name}")


FULL_DISK = """
import logging, resource, sys, time, tidegate
from tidegate._stores import shared
shared._LONGEST_PAUSE = shared._FIRST_PAUSE = 0.001
logging.basicConfig(stream=sys.stdout, format="%(message)s")
store, probes = tidegate.open_store(sys.argv[1]), []
store.probe = lambda command: (probes.append(1), type(store).probe(store, command))
limiter, unlimited = tidegate.Limiter("9/hour", store=store, name="n"), resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
while len(probes) < 50:
    limiter.hit(time.time_ns())
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
while limiter.hit().degraded:
    pass
"""


@pytest.mark.process
def test_a_full_disk_is_one_outage(sqlite_url, database):
    lines = run_python(FULL_DISK, sqlite_url).splitlines()
    assert [line.partition(" is ")[2].partition(":")[0] for line in lines] == ["unavailable", "available again"]
    assert database.execute("SELECT count(*) FROM cells WHERE key = CAST('probe' AS BLOB)").fetchone() == (0,)


def test_a_signal_handler_may_call_in_at_any_line(sqlite_url, caplog):
    """A trace function runs where a handler would, and can be made to run at each line in turn."""
    for at in itertools.count():
        limiter, lines, decisions = Limiter("1/hour", store=sqlite_url, name=f"n{at}"), itertools.count(), []

        def trace(frame, event, _, at=at, limiter=limiter, lines=lines, decisions=decisions):
            if event == "line" and next(lines) == at:
                decisions.append(limiter.hit())
            return trace

        sys.settrace(trace)
        try:
            decisions.append(limiter.hit())
        finally:
            sys.settrace(None)
        assert sum(map(bool, decisions)) == 1 and not any(each.degraded for each in decisions)
        if len(decisions) == 1:
            break
    assert at > 50 and not caplog.records


FORK_DURING_A_TIMEOUT = """
import os, subprocess, sys, threading, time, warnings, tidegate
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
hold = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('BEGIN IMMEDIATE'); input('\\\\n')"
stores = [tidegate.open_store(sys.argv[1], timeout=0.1) for _ in range(8)]
import logging
logging.getLogger("tidegate").addHandler(logging.NullHandler())
with subprocess.Popen([sys.executable, "-c", hold, sys.argv[1][10:]], stdin=-1, stdout=-1) as holder:
    holder.stdout.readline()
    for store in stores:
        logging.getLogger("tidegate").setLevel(logging.WARNING)  # The next record then takes logging's own lock.
        thread = threading.Thread(target=tidegate.Limiter("5/s", store=store, name="n").hit)
        thread.start()
        time.sleep(0.02)
        if not (pid := os.fork()):
            os._exit(0)
        print(os.waitpid(pid, 0)[1], end="")
        thread.join()
        stores[stores.index(store)] = None
    holder.communicate(b"\\n")
"""


@pytest.mark.process
def test_fork_while_a_call_is_timing_out(sqlite_url):
    assert run_python(FORK_DURING_A_TIMEOUT, sqlite_url) == "0" * 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 6))])
def test_a_long_log_gives_the_answers_of_memory(sqlite_url, database, clock, monkeypatch, seed):
    if seed % 2:  # Short runs meet their edge cases often.
        for name, value in {"_LONG_ROW": 6, "_SHORTEST_RUN": 3, "_KEPT_IN_ROW": 1}.items():
            monkeypatch.setattr(sqlite_cells, name, value)
    count, dice, held = 120 if seed % 2 else 1500, random.Random(seed), []
    pair = [Limiter(SlidingLog(f"{count}/s"), store=url, name="n", clock=clock) for url in (sqlite_url, "memory://")]
    for step in range(4000):
        clock.advance(0.6 if step % 1500 == 1499 else dice.choice([0, 1, 1, 3]) / count)
        if held and dice.random() < 0.25:
            decisions, cost = held.pop(-dice.randint(1, min(len(held), count // 2))), dice.choice([0, 0, 0, 1, 4])
            for limiter, decision in zip(pair, decisions, strict=True):
                limiter.settle(decision, cost)
        elif all(decisions := [limiter.hit(cost=1 + step % 5) for limiter in pair]):
            held.append(decisions)
        cost = dice.randint(0, count + 1)
        ours, theirs = (limiter.peek(cost=cost).limits for limiter in pair)
        assert ours == theirs
    assert database.execute("SELECT count(*) FROM runs").fetchone() > (0,)


@pytest.mark.slow
def test_the_row_of_a_long_log_stays_short_and_old_runs_go_away(sqlite_url, database, clock):
    limiter = Limiter(SlidingLog("8000/8s"), store=sqlite_url, name="n", clock=clock)
    for _ in range(20_000):
        clock.advance(0.001)
        assert limiter.hit()
    assert not limiter.hit()
    assert database.execute("SELECT length(state) / 16 FROM cells").fetchone() <= (260,)
    longest, entries = database.execute("SELECT max(length(entries)), sum(length(entries)) FROM runs").fetchone()
    assert longest / 16 < 200 and entries / 16 < 8500


LONG_LOG = """
import sys, tidegate
clock = tidegate.ManualClock(int(sys.argv[2]))
limiter = tidegate.Limiter(tidegate.SlidingLog("5000/1000s"), store=sys.argv[1], name="n", clock=clock)
for _ in range(int(sys.argv[3])):
    clock.advance(1)
    decision = limiter.hit()
print(decision.remaining)
"""


@pytest.mark.process
def test_a_long_log_is_shared_with_the_last_release(sqlite_url):
    def remaining(start, hits, environment=None):
        return int(run_python(LONG_LOG, sqlite_url, start, hits, env=environment))

    assert remaining(0, 1200, released.environment(released.FIRST)) == 4000
    assert remaining(1200, 100) == 4000
    assert 4000 - 64 <= remaining(1300, 100, released.environment(released.FIRST)) <= 4000
    assert remaining(1400, 1) == 4000


def test_closing_leaves_nothing_open_of_what_an_idle_thread_used(tmp_path):
    """A fork closes the store in this way. The log is deleted only when the connection has really gone."""
    store = open_store(f"sqlite:///{tmp_path}/limits.db")
    limiter = Limiter("5/hour", store=store, name="n", on_error="raise")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(limiter.hit).result()
        store.close()
        assert [each.name for each in tmp_path.iterdir()] == ["limits.db"]


def test_a_connection_that_is_collected_before_its_store_closes_itself(sqlite_url):
    store = open_store(sqlite_url)
    store._connection.__del__()
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        store._connection.execute("SELECT 1")
    store.close()
