"""Redis Cluster and Sentinel."""

import asyncio
import contextlib
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
import trio
import uvloop

from tidegate import Limiter, StoreError, TokenBucket

from tests.support import servers
from tests.support.limiters import gather, on
from tests.support.servers import CELLS, RIGHTS, Redis, eventually, free_port, sentinel_for

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def three():
    with servers.cluster("cluster-require-full-coverage no") as nodes:
        yield nodes


@pytest.fixture
def nodes(three):
    for node in three:
        node("FLUSHALL")
    return three


@pytest.fixture
def url(nodes):
    return f"redis+cluster://127.0.0.1:{free_port()},127.0.0.1:{nodes[0].port}"  # The first is down.


def test_keys_with_braces_spread_over_the_nodes(nodes, url):
    limiter = on(url, ["2/minute", TokenBucket("9/hour")])
    keys = [f"{{same}}{number}}}{{" for number in range(150)]

    async def main():
        return await asyncio.gather(*map(limiter.hit_async, keys))

    assert all(asyncio.run(main()))
    assert {limiter.hit(key).remaining for key in keys} == {0}
    assert all(node("DBSIZE") > 40 for node in nodes)


def test_different_keys_in_one_call_need_one_slot(nodes, url):
    limits, keys = {"user": "5/minute", "site": "50/minute"}, {"user": "alice", "site": ""}
    with pytest.raises(StoreError, match="one_slot=true"):
        Limiter(limits, store=url, name="n").hit(keys)
    assert not any(node("DBSIZE") for node in nodes)
    assert on(f"{url}?one_slot=true", limits).hit(keys).remaining == 4


def test_a_cluster_behind_a_plain_url_is_an_error(nodes):
    limiter = Limiter("5/s", store=f"{nodes[0].url}?timeout=10", name="n")
    with pytest.raises(StoreError, match=r"use redis\+cluster://"):
        list(map(limiter.hit, range(50)))


@pytest.mark.parametrize("kind", [redis.RedisCluster, redis.asyncio.RedisCluster])
def test_the_users_own_cluster_client(nodes, url, kind):
    on(url).hit("alice")
    client = kind(host="127.0.0.1", port=nodes[1].port)
    assert on(client).hit("alice").remaining == 3
    if kind is redis.RedisCluster:
        client.disconnect_connection_pools()


def test_a_key_is_followed_while_its_slot_moves(nodes, url):
    limiter = on(url)
    limiter.hit("alice")
    source = next(node for node in nodes if node("KEYS", CELLS))
    target = next(node for node in nodes if node is not source)
    (key,) = source("KEYS", CELLS)
    slot = source("CLUSTER", "KEYSLOT", key)
    target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
    source("CLUSTER", "SETSLOT", slot, "MIGRATING", target("CLUSTER", "MYID"))
    source("MIGRATE", "127.0.0.1", target.port, key, 0, 5000)
    assert limiter.hit("alice").remaining == 3
    assert asyncio.run(limiter.hit_async("alice")).remaining == 2
    for node in (target, source):
        node("CLUSTER", "SETSLOT", slot, "NODE", target("CLUSTER", "MYID"))
    assert limiter.hit("alice").remaining == 1


@contextlib.contextmanager
def migration(nodes):
    """Holds the only slot in use in mid-migration, with no key moved yet. It ends with the block."""
    source = next(node for node in nodes if node("KEYS", CELLS))
    target = next(node for node in nodes if node is not source)
    slot = source("CLUSTER", "KEYSLOT", source("KEYS", CELLS)[0])
    target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
    source("CLUSTER", "SETSLOT", slot, "MIGRATING", target("CLUSTER", "MYID"))
    try:
        yield source
    finally:
        source("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *source("KEYS", CELLS))
        for node in (target, source):
            node("CLUSTER", "SETSLOT", slot, "NODE", target("CLUSTER", "MYID"))


def test_a_batch_is_split_while_its_slot_moves(nodes, caplog):
    for node in nodes:
        node("ACL", "SETUSER", "app", "on", ">secret", *RIGHTS.split(), "+cluster|slots", "+asking")
    limiter = on(f"redis+cluster://app:secret@127.0.0.1:{nodes[0].port}?one_slot=true", "1/hour")
    assert all(map(limiter.hit, range(20)))
    with migration(nodes):
        assert list(map(bool, gather(limiter, [*range(20), "new"]))) == [False] * 20 + [True]
    assert not limiter.hit("new") and not caplog.records


@pytest.mark.parametrize(
    "hit",
    [
        lambda limiter: limiter.hit("new"),
        lambda limiter: asyncio.run(limiter.hit_async("new")),
        lambda limiter: uvloop.run(limiter.hit_async("new")),
        lambda limiter: trio.run(limiter.hit_async, "new"),
    ],
    ids=["sync", "asyncio", "uvloop", "trio"],
)
def test_a_call_with_several_keys_waits_for_its_slot(nodes, url, hit):
    limiter = on(f"{url}?one_slot=true", ["5/hour", "9/day"])
    limiter.hit("old")
    for node in nodes:
        node("CONFIG", "RESETSTAT")
    with ThreadPoolExecutor(1) as thread:
        with migration(nodes):
            decision = thread.submit(hit, limiter)
            eventually(lambda: any(b"TRYAGAIN" in node("INFO", "errorstats") for node in nodes))
        assert decision.result().remaining == 4
    assert limiter.peek("new").remaining == 4


def test_calls_that_a_migration_holds_up_for_too_long_are_logged_once(nodes, url, caplog):
    limiter = Limiter(["5/hour", "9/day"], store=f"{url}?one_slot=true&timeout=0.5", name="n")
    eventually(lambda: not limiter.hit("old").degraded)
    with migration(nodes):
        assert all(decision.degraded for decision in gather(limiter, range(5)))
        assert limiter.hit("new").degraded
        eventually(lambda: not limiter.peek("old").degraded)
    assert caplog.text.count("is migrating") == 1


def test_a_cluster_of_one_shard_behind_a_plain_url():
    with servers.cluster(masters=1) as (node,):
        limiter = on(node.url)
        for remaining in (4, 3):
            assert [decision.remaining for decision in gather(limiter, range(20))] == [remaining] * 20
        limits, keys = {"user": "5/minute", "site": "50/minute"}, {"user": "alice", "site": ""}
        with pytest.raises(StoreError, match="one_slot=true"):
            on(node.url, limits).hit(keys)
        with pytest.raises(StoreError, match="one_slot=true"):
            gather(on(node.url, limits), [keys])


def test_one_frozen_node_degrades_only_its_keys(nodes, url):
    limiter = Limiter("500/minute", store=f"{url}?timeout=1", name="n")
    eventually(lambda: not any(limiter.hit(key).degraded for key in range(90)))
    with nodes[2].frozen():
        assert 15 < sum(limiter.hit(key).degraded for key in range(90)) < 45
    eventually(lambda: not any(limiter.peek(key).degraded for key in range(90)))


def fail_over(sentinel):
    """On request, since a sentinel that is quick to decide for itself takes any stall for a death."""

    def has_begun():
        with contextlib.suppress(redis.ResponseError):  # It has not heard enough from the replica yet.
            return sentinel("SENTINEL", "FAILOVER", "main")

    eventually(has_begun)


def test_a_sentinel_failover():
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(Redis("repl-diskless-sync-delay 0"))
        replica = stack.enter_context(Redis(f"replicaof 127.0.0.1 {master.port}"))
        eventually(lambda: b"master_link_status:up" in replica("INFO", "replication"))
        sentinel = stack.enter_context(sentinel_for(master))
        eventually(lambda: any(b"ok" in fields for fields in sentinel("SENTINEL", "REPLICAS", "main")))

        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
        limiter = Limiter("5/hour", store=f"{url}/main?timeout=20", name="n")
        own = on(redis.Sentinel([("127.0.0.1", sentinel.port)]).master_for("main"), "5/hour")
        assert own.hit("", 2).remaining == 3
        eventually(lambda: replica("KEYS", CELLS))
        with pytest.raises(StoreError, match="no service 'other'"):
            on(f"{url}/other").hit()

        master.stop()
        assert limiter.hit().degraded
        fail_over(sentinel)
        eventually(lambda: not limiter.peek().degraded)
        assert (limiter.hit().remaining, own.hit().remaining) == (1, 0)


def test_a_planned_failover_is_followed_while_the_old_master_takes_writes(caplog):
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(Redis("repl-diskless-sync-delay 0"))
        replica = stack.enter_context(Redis(f"replicaof 127.0.0.1 {master.port}"))
        eventually(lambda: b"master_link_status:up" in replica("INFO", "replication"))
        sentinel = stack.enter_context(sentinel_for(master))
        eventually(lambda: any(b"slave" in fields for fields in sentinel("SENTINEL", "REPLICAS", "main")))
        master("ACL", "SETUSER", "default", "-replicaof", "-slaveof")  # Sentinel cannot demote it.

        url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
        limiters = [on(url, "5/hour"), on(redis.asyncio.Sentinel([("127.0.0.1", sentinel.port)]).master_for("main"))]
        assert all(limiter.peek() for limiter in limiters)

        fail_over(sentinel)
        eventually(lambda: caplog.text.count(f"from 127.0.0.1:{master.port} to 127.0.0.1:{replica.port}") == 2)
        assert limiters[0].hit() and all(gather(limiters[1], ["a", "b"]))
        assert (master("KEYS", CELLS), len(replica("KEYS", CELLS)), master("ROLE")[0]) == ([], 3, b"master")


def watchers():
    return {thread for thread in threading.enumerate() if thread.name == "tidegate-sentinel"}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_thread_that_asks_sentinel_lasts_as_long_as_the_connections(server):
    with sentinel_for(server) as sentinel:
        limiter, others = on(f"redis+sentinel://127.0.0.1:{sentinel.port}/main"), watchers()
        limiter.hit()
        if not (child := os.fork()):
            try:
                os._exit(0 if limiter.hit().remaining == 3 and watchers() else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        limiter._backend.store.close()
        eventually(lambda: watchers() <= others)
        assert limiter.hit().remaining == 2 and len(watchers() - others) == 1
        del limiter
        eventually(lambda: (gc.collect(), watchers())[1] <= others)
