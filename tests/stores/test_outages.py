"""Deadlines, `on_error`, and coming back."""

import asyncio
import contextvars
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Limiter, StoreError
from tidegate._stores.redis import nodes

from tests.support.limiters import burst, each_way
from tests.support.servers import Relay, eventually, free_port


@pytest.fixture
def nowhere():
    return f"redis://:hunter2@127.0.0.1:{free_port()}"


def connected(url, **options):
    limiter = Limiter("5/hour", store=url, name="n", **options)
    eventually(lambda: not limiter.hit("another key").degraded)  # The server now has the script of a hit.
    return limiter


@pytest.mark.parametrize(("on_error", "admitted"), [("local", 5), ("allow", 9), ("deny", 0)])
def test_on_error(nowhere, on_error, admitted, caplog):
    limiter = Limiter("5/hour", store=nowhere, name="n", on_error=on_error)
    assert burst(limiter, 9) == admitted
    assert limiter.hit().degraded and asyncio.run(limiter.peek_async()).degraded
    for change in (lambda: limiter.block("", 5), limiter.reset, lambda: asyncio.run(limiter.reset_async())):
        with pytest.raises(StoreError, match="unavailable"):
            change()
    assert len(caplog.records) == 1
    assert "hunter2" not in caplog.text + repr(limiter)


@each_way
def test_on_error_raise(nowhere, hit):
    with pytest.raises(StoreError, match="unavailable") as caught:
        hit(Limiter("5/hour", store=nowhere, name="n", on_error="raise"))
    assert "hunter2" not in str(caught.value)


@each_way
@pytest.mark.parametrize("url", ["nowhere", "sqlite_url"])
def test_the_threads_of_a_store_keep_nothing_of_the_call_that_started_them(request, url, hit):
    def handle():
        contextvars.ContextVar("request").set(limiter := Limiter("5/s", store=request.getfixturevalue(url), name="n"))
        hit(limiter)
        return weakref.ref(limiter)

    alive = contextvars.Context().run(handle)
    eventually(lambda: (gc.collect(), alive())[1] is None)


def test_a_local_charge_is_settled_locally(nowhere):
    limiter = Limiter("5/hour", store=nowhere, name="n")
    limiter.settle(limiter.hit("", 4), 1)
    assert limiter.peek().remaining == 4


@each_way
@pytest.mark.parametrize("was_connected", [True, False])
def test_a_frozen_server_is_asked_once_and_taken_back(server, patient, hit, was_connected, caplog):
    limiter = connected(server.url) if was_connected else Limiter("5/hour", store=server.url, name="n")
    caplog.clear()
    with server.frozen():
        assert all(hit(limiter).degraded for _ in range(20))
    eventually(lambda: not limiter.peek().degraded)
    assert limiter.peek().limits["hour"].used == 5
    assert [record.message.partition(" is ")[2] for record in caplog.records] == [
        "unavailable: no answer within 0.25 s",
        "available again",
    ]


@each_way
def test_a_request_whose_reply_was_lost_is_not_sent_again(server, hit):
    with Relay(server.port) as relay:
        limiter = connected(f"{relay.url}?timeout=20")
        relay.swallow = True
        assert hit(limiter).degraded
        relay.swallow = False
        eventually(lambda: not limiter.peek().degraded)
        assert limiter.peek().remaining == 4
        limiter._backend.store.close()


@pytest.mark.parametrize("was_connected", [True, False])
def test_a_stalled_event_loop_is_not_an_outage(server, was_connected):
    limiter = connected(server.url) if was_connected else Limiter("5/hour", store=server.url, name="n")

    async def main():
        calls = asyncio.gather(*(limiter.hit_async() for _ in range(4)))
        await asyncio.sleep(0)
        time.sleep(0.6)
        return await calls

    assert not any(decision.degraded for decision in asyncio.run(main()))


@pytest.mark.parametrize(
    ("cause", "cure"),
    [
        (["CONFIG", "SET", "maxmemory", 1], ["CONFIG", "SET", "maxmemory", 0]),
        (["REPLICAOF", "127.0.0.1", free_port()], ["REPLICAOF", "NO", "ONE"]),
        (["ACL", "SETUSER", "default", "-evalsha", "-eval"], ["ACL", "SETUSER", "default", "+@all"]),
    ],
    ids=["full", "replica", "revoked"],
)
def test_a_server_that_stops_taking_writes_is_an_outage(server, cause, cure):
    limiter = connected(f"{server.url}?timeout=20")
    server(*cause)
    assert limiter.hit().degraded
    server(*cure)
    eventually(lambda: not limiter.peek().degraded)
    assert limiter.hit().remaining == 3


def test_a_crowd_of_threads_is_not_an_outage(server, monkeypatch):
    """Connecting takes the processor, which the threads have to share. Here a lock stands for it."""
    processor, connect = threading.Lock(), nodes.connect

    def slowly(*arguments, **options):
        with processor:
            time.sleep(0.02)
        return connect(*arguments, **options)

    monkeypatch.setattr(nodes, "connect", slowly)
    limiter, gate = Limiter("10/hour", store=f"{server.url}?timeout=2", name="n"), threading.Barrier(200)
    with ThreadPoolExecutor(200) as threads:
        decisions = list(threads.map(lambda _: (gate.wait(), limiter.hit())[1], range(200)))
    assert (sum(map(bool, decisions)), any(each.degraded for each in decisions)) == (10, False)


def test_a_busy_default_executor_holds_up_no_call(sqlite_url):
    limiter, done = Limiter("5/hour", store=sqlite_url, name="n"), threading.Event()

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, done.wait)
        try:
            return await asyncio.wait_for(limiter.hit_async(), 30)
        finally:
            done.set()

    assert asyncio.run(main()).remaining == 4
