"""Behind twemproxy, which sends a script to the shard of its first key."""

import asyncio
import contextlib

import pytest

from tidegate import Limiter, StoreError, TokenBucket
from tidegate._stores.redis.shards import _WHO

from tests.support.limiters import gather, on, warmed
from tests.support.servers import CELLS, RIGHTS, Redis, Twemproxy, calls, eventually

pytestmark = pytest.mark.server


KEYS = [f"user{number}" for number in range(30)]


@pytest.fixture
def shards():
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Redis(f"user default on nopass {RIGHTS} +@admin +@keyspace +script +info"))
            for _ in "abc"
        ]


def admitted(limiter):
    """For each key, after calls in batches that start with different keys, and one by one."""
    counts = dict.fromkeys(KEYS, 0)
    for start in range(12):
        keys = KEYS[start:] + KEYS[:start]
        for key, decision in zip(keys, gather(limiter, keys) if start % 4 < 3 else map(limiter.hit, keys), strict=True):
            counts[key] += bool(decision)
    return set(counts.values())


@pytest.mark.parametrize("settings", [{}, {"hash_tag": "{}"}, {"hash_tag": "::"}, {"redis_auth": "any"}], ids=str)
def test_one_limit_is_exact_however_the_proxy_is_set(shards, settings):
    with Twemproxy(shards, **settings) as proxy:
        limiter = on(proxy.url + "?password=any" * ("redis_auth" in settings), "5/hour")
        assert admitted(limiter) == {5}
        for shard in shards:
            shard("SCRIPT", "FLUSH")
        assert admitted(limiter) == {0}
    sizes = [len(shard("KEYS", CELLS)) for shard in shards]
    assert sum(sizes) == len(KEYS) > max(sizes)


def test_shards_that_all_know_every_script_are_still_told_apart(shards):
    """As behind a proxy that copies scripts."""
    with Twemproxy(shards, hash_tag="{}") as proxy:
        for shard in shards:
            shard("SCRIPT", "LOAD", _WHO)
        assert admitted(on(proxy.url, "5/hour")) == {5}


def test_several_limits_need_the_proxys_hash_tag(shards):
    with Twemproxy(shards) as proxy:
        limiter = on(proxy.url, ["5/hour", TokenBucket("9/day")])
        for call in (limiter.hit, lambda: asyncio.run(limiter.hit_async())):
            with pytest.raises(StoreError, match="hash_tag"):
                call()
        assert not any(shard("DBSIZE") for shard in shards)
        proxy.stop()
        proxy.configure(shards, hash_tag="{}")
        proxy.start()
        assert admitted(limiter) == {5}


def test_different_keys_in_one_call_need_one_slot(shards):
    limits = {"user": "5/hour", "site": "12/hour"}
    keys = [{"user": key, "site": ""} for key in KEYS]
    with Twemproxy(shards, hash_tag="{}") as proxy:
        with pytest.raises(StoreError, match="one_slot=true"):
            gather(on(proxy.url, limits), keys)
        assert not any(shard("DBSIZE") for shard in shards)
        assert sum(map(bool, gather(on(f"{proxy.url}?one_slot=true", limits), keys))) == 12


def test_a_proxy_for_one_server_takes_any_keys(server):
    with Twemproxy([server]) as proxy:
        assert on(proxy.url, {"user": "5/hour", "site": "12/hour"}).hit({"user": "alice", "site": ""}).remaining == 4


def test_the_option_for_a_proxy_that_cannot_be_told_from_a_server(server):
    limiter = warmed(on(f"{server.url}?sharded=true"))
    limiter.hit()
    server("CONFIG", "RESETSTAT")
    assert all(gather(limiter, KEYS)) and calls(server, "evalsha") == len(KEYS)


def test_a_shard_that_is_down_is_an_outage(shards):
    with Twemproxy(shards, hash_tag="{}") as proxy:
        shards[1].stop()
        limiter = Limiter("5/hour", store=f"{proxy.url}?timeout=10", name="n")
        assert any(limiter.peek(key).degraded for key in KEYS)
        shards[1].start()
        eventually(lambda: not any(limiter.peek(key).degraded for key in KEYS))
        assert admitted(limiter) == {5}
