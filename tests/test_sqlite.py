"""The SQLite store."""

import asyncio
import contextlib
import sqlite3
import time

import pytest
from servers import eventually

from tidegate import Limiter, StoreError, open_store


@pytest.fixture
def database(sqlite_url):
    with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), isolation_level=None)) as connection:
        yield connection


def test_usage_survives_a_reboot(sqlite_url, monkeypatch):
    assert Limiter("1/hour", store=sqlite_url, name="cron").hit()
    monkeypatch.setattr(time, "monotonic_ns", lambda: 5)
    assert 3590 < Limiter("1/hour", store=sqlite_url, name="cron").hit().retry_after <= 3600


def test_expired_rows_go_away(sqlite_url, database, monkeypatch):
    limiter = Limiter("1/minute", store=sqlite_url, name="n")
    for number in range(500):
        limiter.hit(number)
    later = time.time_ns() + 61 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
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
