"""Redis Cluster and Sentinel."""

import asyncio
import contextlib

import pytest
import redis
import redis.asyncio
import servers
from servers import Redis, eventually, free_port
from test_redis import on

from tidegate import Limiter, StoreError, TokenBucket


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
    source = next(node for node in nodes if node("DBSIZE"))
    target = next(node for node in nodes if node is not source)
    (key,) = source("KEYS", "*")
    slot = source("CLUSTER", "KEYSLOT", key)
    target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
    source("CLUSTER", "SETSLOT", slot, "MIGRATING", target("CLUSTER", "MYID"))
    source("MIGRATE", "127.0.0.1", target.port, key, 0, 5000)
    assert limiter.hit("alice").remaining == 3
    assert asyncio.run(limiter.hit_async("alice")).remaining == 2
    for node in (target, source):
        node("CLUSTER", "SETSLOT", slot, "NODE", target("CLUSTER", "MYID"))
    assert limiter.hit("alice").remaining == 1


def test_one_frozen_node_degrades_only_its_keys(nodes, url):
    limiter = Limiter("500/minute", store=f"{url}?timeout=1", name="n")
    eventually(lambda: not any(limiter.hit(key).degraded for key in range(90)))
    with nodes[2].frozen():
        assert 15 < sum(limiter.hit(key).degraded for key in range(90)) < 45
    eventually(lambda: not any(limiter.peek(key).degraded for key in range(90)))


def test_a_sentinel_failover():
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(Redis("repl-diskless-sync-delay 0"))
        replica = stack.enter_context(Redis(f"replicaof 127.0.0.1 {master.port}"))
        eventually(lambda: b"master_link_status:up" in replica("INFO", "replication"))
        watch = [f"sentinel monitor main 127.0.0.1 {master.port} 1", "sentinel down-after-milliseconds main 500"]
        sentinel = stack.enter_context(Redis(*watch, flags=["--sentinel"]))
        eventually(lambda: any(b"ok" in fields for fields in sentinel("SENTINEL", "REPLICAS", "main")))

        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"
        limiter = Limiter("5/hour", store=f"{url}/main", name="n")
        own = on(redis.Sentinel([("127.0.0.1", sentinel.port)]).master_for("main"), "5/hour")
        assert own.hit("", 2).remaining == 3
        eventually(lambda: replica("DBSIZE"))
        with pytest.raises(StoreError, match="no service 'other'"):
            on(f"{url}/other").hit()

        master.stop()
        assert limiter.hit().degraded
        eventually(lambda: not limiter.peek().degraded)
        assert (limiter.hit().remaining, own.hit().remaining) == (2, 1)
