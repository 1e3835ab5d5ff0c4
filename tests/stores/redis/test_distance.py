"""A healthy Redis that takes longer to connect to than a call may wait."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tidegate import Limiter, StoreError, open_store
from tidegate._stores.redis.wire import first_of
from tidegate.stores import Outage

from tests.support import servers
from tests.support.limiters import each_way
from tests.support.servers import Relay, eventually, sentinel_for, tls_redis

pytestmark = pytest.mark.server


def becomes_exact(store, hit):
    limiter = Limiter("1000000/hour", store=store, name="n")

    def twice_in_a_row():
        first, second = hit(limiter), hit(limiter)
        return not first.degraded and not second.degraded and second.remaining == first.remaining - 1

    eventually(twice_in_a_row)
    limiter._backend.store.close()


@each_way
def test_a_distant_server(server, hit):
    with Relay(server.port, delay=0.15) as relay:
        becomes_exact(relay.url, hit)


@each_way
@pytest.mark.parametrize(("delay", "version"), [(0.07, "TLSv1.3"), (0.15, "TLSv1.2")])
def test_a_distant_server_with_tls_and_a_password(tmp_path, hit, delay, version):
    with (
        tls_redis(tmp_path, f"tls-protocols {version}", password="secret") as server,
        Relay(server.tls_port, delay) as relay,
    ):
        becomes_exact(f"rediss://:secret@127.0.0.1:{relay.port}?ssl_ca_certs={server.certificate}", hit)


def test_a_distant_master_and_sentinel(server):
    with (
        Relay(server.port, delay=0.15) as to_master,
        sentinel_for(server, port=to_master.port) as sentinel,
        Relay(sentinel.port, delay=0.15) as relay,
    ):
        becomes_exact(f"redis+sentinel://127.0.0.1:{servers.free_port()},127.0.0.1:{relay.port}/main", Limiter.hit)


def test_a_silent_server_gets_long_only_after_the_others_have_been_asked():
    def ask(server, timeout):
        asked.append((server, timeout))
        if (server, timeout) != ("distant", 2):
            raise Outage("no answer")

    asked, addresses = [], ["silent", "distant"]
    first_of(addresses, 0.25, ask)
    assert asked == [("silent", 0.25), ("distant", 0.25), ("silent", 2), ("distant", 2)]
    assert addresses == ["distant", "silent"]


def test_a_distant_cluster():
    with servers.cluster() as nodes, contextlib.ExitStack() as stack:
        relays = {node.port: stack.enter_context(Relay(node.port)) for node in nodes}
        ports = {port: relay.port for port, relay in relays.items()}
        client = redis.asyncio.RedisCluster(
            "127.0.0.1", ports[nodes[0].port], address_remap=lambda address: ("127.0.0.1", ports[address[1]])
        )
        for relay in relays.values():
            relay.delay = 0.15
        limiter = Limiter("5/hour", store=client, name="n")

        async def main():
            return await asyncio.gather(*map(limiter.peek_async, ["a", "b", "c", "d", "e", "f"]))

        eventually(lambda: not any(decision.degraded for decision in asyncio.run(main())))
        limiter._backend.store.close()


def test_a_cold_start_with_tls_beside_busy_threads(tmp_path):
    done = threading.Event()

    def spin():
        while not done.is_set():
            pass

    with tls_redis(tmp_path) as server, ThreadPoolExecutor(8) as threads:
        store = open_store(f"rediss://127.0.0.1:{server.tls_port}?ssl_ca_certs={server.certificate}")
        limiter = Limiter("5/hour", store=store, name="n")
        try:
            for _ in range(8):
                threads.submit(spin)
            eventually(lambda: not limiter.peek().degraded)
        finally:
            done.set()


@each_way
def test_one_more_connection_may_be_slow_while_the_others_answer(server, hit):
    """The second connection never comes, so the callers have to share the first."""
    done, asked = threading.Event(), []

    class Provider(redis.CredentialProvider):
        def get_credentials(self):
            asked.append(True)
            if len(asked) > 1:
                done.wait()
            return ()

    with Relay(server.port, delay=0.02) as relay, ThreadPoolExecutor(4) as threads:
        store = open_store(redis.Redis("127.0.0.1", relay.port, credential_provider=Provider()), timeout=20)
        limiter = Limiter("10/hour", store=store, name="n")
        eventually(lambda: not limiter.peek().degraded)
        try:
            decisions = list(threads.map(hit, [limiter] * 12))
        finally:
            done.set()
        store.close()
    assert (sum(map(bool, decisions)), any(each.degraded for each in decisions)) == (10, False)


def test_a_refusal_that_comes_late_is_still_raised():
    with servers.Redis(password="right") as server, Relay(server.port, delay=0.15) as relay:
        limiter = Limiter("5/hour", store=f"redis://:wrong@127.0.0.1:{relay.port}", name="n")
        with pytest.raises(StoreError, match="cannot use"):
            eventually(lambda: not limiter.peek().degraded)
