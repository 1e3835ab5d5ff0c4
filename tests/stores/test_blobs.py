"""Blobs, and the board that is made of them."""

import os
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tidegate import Limiter, open_store
from tidegate._core.clock import wall_now
from tidegate._stores import Outage, opening, shm, shm_files
from tidegate._stores.base import Blob
from tidegate._stores.board import Author, posts
from tidegate._stores.postgres import PostgresConnection
from tidegate.stores import register

from tests.support.servers import RIGHTS, Redis, Twemproxy, eventually, run_python
from tests.support.stores import every_store

pytestmark = [pytest.mark.server, every_store]

COUNT = """if True:
    import sys, tidegate
    from tidegate._stores.base import Blob
    store = tidegate.open_store(sys.argv[1])
    for _ in range(50):
        store.update_blob(sys.argv[2], lambda data, now: Blob(b"%d" % (int(data or 0) + 1), 100))"""


@pytest.fixture
def shared(shared_url):
    with closing(open_store(shared_url)) as store:
        yield store


@pytest.fixture
def name():
    return uuid.uuid4().hex


def put(store, name, data, seconds=100):
    store.update_blob(name, lambda *_: Blob(data, seconds))


def check_many_blobs(store, name):
    values = {f"{name} {{é}}/{number}": os.urandom(number) for number in range(70)}
    values |= {name * 20: b"OK", name: os.urandom(200_000)}
    for each, data in values.items():
        put(store, each, data)
    assert store.read_blobs([*values, "missing"]) == [*values.values(), None]


def test_blobs_come_back_as_they_were_written(shared, name):
    check_many_blobs(shared, name)


def test_a_change_sees_the_data_and_the_time_and_may_leave_them(shared, name):
    seen = []
    put(shared, name, b"")
    shared.update_blob(name, lambda data, now: seen.append((data, abs(now - wall_now()) < 60 * 10**6)))
    assert (seen, shared.read_blobs([name])) == ([(b"", True)], [b""])


def test_a_blob_lasts_as_long_as_its_last_write_says(shared, name):
    for suffix, first, last in [("kept", 0.05, None), ("gone", None, 0.05)]:
        put(shared, name + suffix, b"old", first)
        put(shared, name + suffix, b"new", last)
    eventually(lambda: shared.read_blobs([name + "kept", name + "gone"]) == [b"new", None])
    shared.update_blob(name + "gone", lambda data, now: Blob(repr(data).encode(), 100))
    assert shared.read_blobs([name + "gone"]) == [b"None"]


def test_no_update_is_lost_between_processes(shared, shared_url, name):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: run_python(COUNT, shared_url, name), range(4)))
    assert shared.read_blobs([name]) == [b"200"]


def test_a_change_that_raises_leaves_the_blob_usable(shared, name):
    put(shared, name, b"1")
    with pytest.raises(ZeroDivisionError):
        shared.update_blob(name, lambda *_: 1 / 0)
    shared.update_blob(name, lambda data, now: Blob(data + b"2", 100))
    assert shared.read_blobs([name]) == [b"12"]


def test_a_store_that_changes_one_key_at_a_time(postgres_url, name, monkeypatch):
    class OneKey(PostgresConnection):
        multi_key = False
        check_url = classmethod(lambda cls, url: None)

        def __init__(self, url, timeout):
            super().__init__(postgres_url, timeout)

        def update(self, keys, change):
            assert len(keys) == 1
            return super().update(keys, change)

    monkeypatch.setattr(opening, "registered", {})
    register("onekey", OneKey)
    with closing(open_store("onekey://", timeout=20)) as store:
        check_many_blobs(store, name)


def test_the_documented_acl_is_enough(name):
    with Redis("user default off", f"user app on >secret {RIGHTS}") as server:
        check_many_blobs(open_store(f"redis://app:secret@127.0.0.1:{server.port}?timeout=20"), name)


@pytest.mark.parametrize("settings", [{}, {"hash_tag": "{}"}])
def test_behind_a_sharding_proxy(name, settings):
    with ExitStack() as stack:
        proxy = stack.enter_context(Twemproxy([stack.enter_context(Redis()) for _ in range(3)], **settings))
        check_many_blobs(open_store(url := f"redis://127.0.0.1:{proxy.port}?timeout=20"), name)
        assert None not in open_store(url).read_blobs([f"{name} {{é}}/{number}" for number in range(70)])


def test_a_failed_update_does_not_mark_the_store_as_down(sqlite_url):
    store = open_store(sqlite_url, timeout="20ms")
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(Outage, match="is unavailable: the database was locked"):
            put(store, "name", b"")
    assert not Limiter("1/s", store=store, name="n").hit().degraded


@pytest.mark.native
def test_on_shm_a_stopped_writer_holds_up_one_blob_and_the_expired_are_swept(shm_url, monkeypatch):
    store, folder = open_store(shm_url, timeout="20ms"), Path(shm.path_of(shm_url.removeprefix("shm://")) + "+posts")
    put(store, "held", b"1", 30)
    (held,) = folder.iterdir()
    with shm_files.draft_of(str(held), 0):
        put(store, "other", b"2", None)
        with pytest.raises(Outage, match="another process has been writing"):
            put(store, "held", b"3")
        assert store.read_blobs(["held", "other"]) == [b"1", b"2"]
    (folder / "of a killed writer~").touch(0o600)
    monkeypatch.setattr(shm_files, "wall_now", lambda: wall_now() + 100 * 10**6)
    put(store, "new", b"4")
    assert (len(list(folder.iterdir())), store.read_blobs(["other", "new"])) == (2, [b"2", b"4"])


def test_a_post_is_replaced_by_its_author_and_expires(shared, name):
    authors = [Author(name, str(number)) for number in range(40)]
    for data in (b"old", b"new"):
        for number, author in enumerate(authors):
            author.post(shared, data, 100 if number % 2 else 0.05)
    eventually(lambda: posts(shared, name) == [b"new"] * 20)
    assert posts(shared, "another") == []


def test_the_next_post_mends_a_board_that_the_store_has_lost(server):
    store, author = open_store(server.url, timeout=20), Author("board", "worker")
    author.post(store, b"1", 100)
    server("FLUSHALL")
    author.post(store, b"2", 100)
    assert posts(store, "board") == [b"2"]
