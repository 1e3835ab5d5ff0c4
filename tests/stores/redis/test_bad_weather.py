"""A server that loses its data, is frozen, or has too much to do."""

import asyncio
import ctypes
import os
import threading

import prometheus_client
import pytest

from tidegate import Limiter, StoreError, open_store
from tidegate._runtime import fork
from tidegate._stores.redis import nodes, pipeline
from tidegate.metrics import Prometheus

from tests.support.limiters import each_way, on, warmed
from tests.support.servers import Redis, Relay, eventually

pytestmark = pytest.mark.server


def evict(server):
    server("CONFIG", "SET", "maxmemory-policy", "allkeys-lru", "maxmemory", 1)
    eventually(lambda: not server("DBSIZE"))
    server("CONFIG", "SET", "maxmemory", 0)


def restart(server):
    server.stop()
    server.start()


@pytest.mark.parametrize(("lose", "cause", "words"), [(evict, "eviction", "evicting"), (restart, "restart", "empty")])
def test_a_loss_is_logged_and_measured_by_its_cause(server, monkeypatch, caplog, lose, cause, words):
    monkeypatch.setattr(nodes, "_LOOK_EVERY", 0)
    registry = prometheus_client.CollectorRegistry()
    limiter = on(server.url, observer=Prometheus(registry))
    limiter.hit()
    lose(server)
    labels = {"store": server.url, "cause": cause}
    eventually(lambda: limiter.peek() and registry.get_sample_value("tidegate_store_losses", labels))
    eventually(lambda: words in caplog.text)
    assert list(limiter._backend.store.losses) == [cause]


def test_a_restart_from_disk_is_no_loss(server, monkeypatch):
    monkeypatch.setattr(nodes, "_LOOK_EVERY", 0)
    (limiter := on(server.url)).hit()
    server("SAVE")
    restart(server)
    assert limiter.blocks() == [] and limiter.peek().remaining == 4
    assert not limiter._backend.store.losses


@each_way
def test_a_gil_that_is_held_while_connecting_is_no_outage(server, monkeypatch, hit):
    connect = nodes.connect

    def after_a_stall(*arguments):
        ctypes.PyDLL(None).usleep(1_100_000)
        threading.Event().wait(0.02)  # The caller gets to look before the connection is there.
        return connect(*arguments)

    monkeypatch.setattr(nodes, "connect", after_a_stall)
    assert not hit(Limiter("5/hour", store=f"{server.url}?timeout=1", name="n")).degraded


def test_a_call_that_queues_for_too_long_is_never_sent_and_is_no_outage(server, monkeypatch):
    monkeypatch.setattr(pipeline, "_MOST_SENT", 1)
    with Relay(server.port) as relay:
        limiter = warmed(Limiter("9000/hour", store=open_store(relay.url, timeout=4), name="n", on_error="raise"))
        limiter.hit()
        relay.delay = 0.1

        async def main():
            return await asyncio.gather(*(limiter.hit_async() for _ in range(1000)), return_exceptions=True)

        errors = [str(each) for each in asyncio.run(main()) if isinstance(each, StoreError)]
        assert errors and all("is busy" in error for error in errors)
        assert limiter.peek().remaining == 7999 + len(errors)
        limiter._backend.store.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_does_not_wait_for_a_frozen_server():
    with Redis(password="hunter2") as server:
        limiter = on(f"{server.url}?password=hunter2")
        with server.frozen():
            (caller := threading.Thread(target=limiter.hit)).start()
            eventually(lambda: fork._working)
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            assert fork._working
        caller.join()
        assert limiter.peek().remaining == 4
