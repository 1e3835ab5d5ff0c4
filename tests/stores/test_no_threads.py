"""A process that can start no thread still decides, meets an outage by `on_error`, and recovers."""

import asyncio
import sqlite3
import threading
import uuid
from contextlib import closing, contextmanager

import prometheus_client
import pytest

from tidegate import Limiter, open_store
from tidegate._stores import keyvalue
from tidegate._stores.postgres import PostgresConnection
from tidegate._tracking.board import overview
from tidegate.metrics import Prometheus

from tests.support import servers
from tests.support.limiters import no_threads, warmed
from tests.support.servers import CELLS, eventually
from tests.support.stores import every_store

pytestmark = pytest.mark.server


@pytest.fixture(params=["sync", "async"])
def hit(request):
    return Limiter.hit if request.param == "sync" else lambda limiter: asyncio.run(limiter.hit_async())


def on(url, **options):
    return Limiter("1000000/hour", store=open_store(url), name=uuid.uuid4().hex, on_error="allow", **options)


def check_outage(limiter, hit, outage):
    with no_threads():
        eventually(lambda: not hit(limiter).degraded)
        with outage:
            assert [(bool(each), each.degraded) for each in (hit(limiter), hit(limiter))] == [(True, True)] * 2
        eventually(lambda: not hit(limiter).degraded)


@every_store
def test_a_sound_store_gives_exact_answers(shared_url, hit):
    with no_threads():
        limiter = Limiter("2/hour", store=open_store(shared_url), name=uuid.uuid4().hex, on_error="raise")
        assert [bool(hit(limiter)) for _ in range(3)] == [True, True, False]


def test_a_call_that_got_no_thread_is_not_run_again_later(sqlite_url):
    limiter = on(f"{sqlite_url}?timeout=20")
    with no_threads():
        asyncio.run(limiter.hit_async())
    assert asyncio.run(limiter.hit_async()).remaining == 1_000_000 - 2


def test_sqlite_is_locked(sqlite_url, hit):
    @contextmanager
    def locked():
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as rival:
            rival.execute("BEGIN IMMEDIATE")
            yield

    check_outage(on(f"{sqlite_url}?timeout=50ms"), hit, locked())


def test_redis_is_frozen(server, hit):
    check_outage(on(server.url), hit, server.frozen())


def test_postgres_is_locked(postgres, hit):
    @contextmanager
    def locked():
        with postgres.connect() as rival, rival.transaction():
            rival.execute("LOCK TABLE no_threads")
            yield

    check_outage(on(f"{postgres.url}?table=no_threads"), hit, locked())


def test_a_cluster_finds_the_heir_of_a_dead_node():
    with servers.cluster("cluster-require-full-coverage no") as nodes, no_threads():
        limiter = on(f"redis+cluster://127.0.0.1:{nodes[0].port}?timeout=20")
        key = next(key for key in range(100) if limiter.hit(key) and nodes[1]("KEYS", CELLS))
        (stored,) = nodes[1]("KEYS", CELLS)
        slot, heir = nodes[0]("CLUSTER", "KEYSLOT", stored), nodes[2]("CLUSTER", "MYID")
        nodes[1].stop()
        assert limiter.hit(key).degraded
        for node in (nodes[2], nodes[0]):
            node("CLUSTER", "SETSLOT", slot, "NODE", heir)
        eventually(lambda: not limiter.hit(key).degraded)


def test_sentinel(server, hit):
    with servers.sentinel_for(server) as sentinel:
        check_outage(on(f"redis+sentinel://127.0.0.1:{sentinel.port}/main"), hit, server.frozen())


def test_sentinel_leads_to_the_next_master(server):
    with servers.Redis() as heir, servers.sentinel_for(server) as sentinel, no_threads():
        limiter = on(f"redis+sentinel://127.0.0.1:{sentinel.port}/main")
        eventually(lambda: not limiter.hit().degraded)
        server.stop()
        assert limiter.hit().degraded
        sentinel("SENTINEL", "REMOVE", "main")
        sentinel("SENTINEL", "MONITOR", "main", "127.0.0.1", heir.port, 1)
        eventually(lambda: not limiter.hit().degraded)
        assert len(heir("KEYS", CELLS)) == 1


def test_calls_go_on_sweeping(postgres_url, monkeypatch):
    sweeps = []
    monkeypatch.setattr(keyvalue, "_SWEEP_EVERY", 0)
    monkeypatch.setattr(PostgresConnection, "sweep", lambda self: sweeps.append(threading.current_thread()) or True)
    with no_threads():
        limiter = warmed(on(f"{postgres_url}?timeout=20"))
        sweeps.clear()
        assert [limiter.hit().degraded for _ in range(3)] == [False] * 3
    assert sweeps.count(threading.current_thread()) == 3  # Others are of earlier tests' stores.


def test_tracking_warns_once_and_begins_when_it_can(sqlite_url, caplog):
    limiter = Limiter("9/hour", store=(store := open_store(sqlite_url)), name="n", track=True)
    with no_threads():
        assert limiter.hit() and limiter.hit()
    assert ["no thread can be started" in message for message in caplog.messages] == [True]
    limiter.hit()
    eventually(lambda: overview(store, "n").workers == 1)


def test_decisions_are_counted_with_no_thread_for_the_gauges(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    registry = prometheus_client.CollectorRegistry()
    with no_threads():
        Limiter({"r": "1/s"}, name="n", observer=Prometheus(registry)).hit()
    labels = {"limiter": "n", "rule": "r", "outcome": "admitted"}
    assert (registry.get_sample_value("tidegate_decisions_total", labels), caplog.messages) == (1, [])
