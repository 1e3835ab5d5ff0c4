"""Blocks, on every store. In a shared one, each opening of the store stands for a process, with a copy of its own."""

import asyncio
import contextlib
import runpy
import uuid

import pytest

from tidegate import (
    Block,
    Concurrent,
    FixedWindow,
    LeakyBucket,
    Limiter,
    SlidingCounter,
    SlidingLog,
    StoreError,
    TokenBucket,
    open_store,
)
from tidegate._limiter import blocking
from tidegate._limiter.blocks import listing
from tidegate._runtime.runtime import BLOCKING, run_sync
from tidegate._stores import opening

from tests.support import ROOT
from tests.support.limiters import burst
from tests.support.servers import RIGHTS, Memcached, Redis, Twemproxy
from tests.support.stores import url_of

MONTH = 30 * 86_400
# The windows are long, since some tests count in them on the real clock.
OTHER_LIMITS = [
    "10/second",
    TokenBucket("100/minute"),
    LeakyBucket("9/hour", 9),
    FixedWindow("9/year", tz="Asia/Tokyo"),
    FixedWindow("9/month"),
    SlidingCounter("9/366d"),
    SlidingLog("9/week"),
    Concurrent(9),
]
TWO = {"user": "5/minute", "site": "50/hour"}


@pytest.fixture
def process(request, store, clock, monkeypatch):
    """Makes limiters of one name. None of them reads the list again for its age alone."""
    monkeypatch.setattr(listing, "REFRESH_AFTER", 1000)
    monkeypatch.setattr(listing, "STALE_AFTER", 1000)
    url = store.capabilities.shared and url_of(request, request.node.callspec.params["store"])
    name, stack = uuid.uuid4().hex, contextlib.ExitStack()

    def make(limits="100/minute", **options):
        own = stack.enter_context(contextlib.closing(open_store(url))) if url else store
        return Limiter(limits, **{"store": own, "name": name, "clock": clock, "on_error": "raise"} | options)

    with stack:
        yield make


def test_it_outlasts_another_period_and_algorithm(process, clock):
    process().block("k", MONTH)
    clock.advance(10)
    later = [process(limit) for limit in OTHER_LIMITS]
    assert [(each.hit("k").retry_after, each.hit("other").allowed) for each in later] == [(MONTH - 10, True)] * 8
    clock.advance(MONTH - 10)
    assert all(each.hit("k") for each in later)


def test_a_refusal_charges_nothing(process):
    process().block("k", 5)
    later = process("3/hour")
    assert not later.hit("k") and not later.hit("k")
    later.unblock("k")
    assert burst(later, 5, "k") == 3


@pytest.mark.parametrize("on_real_clock", [False, True])
def test_it_reaches_other_processes_at_once_and_so_does_its_lifting(process, on_real_clock):
    options = {"clock": None} if on_real_clock else {}
    others = [process(limit, **options) for limit in OTHER_LIMITS[1 + on_real_clock :]]
    used = [each.hit("k").remaining for each in others]
    process(**options).block("k", MONTH)
    assert [each.hit("k").retry_after for each in others] == pytest.approx([MONTH] * len(others), abs=60)
    process("1/s", **options).unblock("k")
    assert [each.hit("k").remaining for each in others] == [remaining - 1 for remaining in used]


def test_it_outlasts_with_limits(process):
    limiter = process(TWO)
    early = limiter.with_limits({"user": "9/day"})
    assert early.hit("k")
    limiter.block("k", 60)
    variants = [early, limiter.with_limits({"user": "9/week", "site": None})]
    variants.append(limiter.with_limits({"user": None, "site": None}))
    assert [(each.hit("k").retry_after, each.hit("other").allowed) for each in variants] == [(60, True)] * 3
    variants[-1].unblock("k")
    assert all(each.hit("k") for each in [limiter, *variants])


def test_with_a_dict_it_belongs_to_the_limits_so_named(process):
    process(TWO).block({"user": "a", "site": None}, 60)
    later = process({"user": "9/day", "site": "9/s"})
    assert later.blocks() == [Block("a", 60, "", "user")]
    assert later.hit({"user": "b", "site": "a"})
    assert later.hit({"user": "a", "site": ""}).limit == "user" and not later.hit("a")
    assert later.with_limits({"user": None}).hit({"user": "a", "site": ""}).retry_after == 60
    later.unblock({"user": None, "site": "a"})
    assert not later.hit("a")
    later.unblock("a")
    assert later.hit("a") and process(TWO).hit("a") and later.blocks() == []


def test_to_lift_it_under_one_limit_leaves_it_under_the_other(process):
    process(TWO).block("a", 60, reason="why")
    process(TWO).unblock({"user": "a", "site": None})
    limiter = process(TWO)
    assert limiter.hit({"user": "a", "site": ""}) and not limiter.hit({"user": "b", "site": "a"})
    assert limiter.blocks() == [Block("a", 60, "why", "site")]


def test_the_list_is_in_order_and_its_keys_can_be_unblocked(process, clock):
    keys = ['é\n"', b"\xff\x00", ("a", b"b", ""), 7, uuid.UUID(int=1), "", "x" * 60_000, ()]
    reasons = [f"<b>\n\x1b[0m\ud800 {number}" for number in range(len(keys))]
    limiter = process()
    for number, key in reversed(list(enumerate(keys))):
        limiter.block(key, 10 + number, reason=reasons[number])
    limiter.block("ended", 1)
    limiter.block("for no time", 0)
    clock.advance(1)
    other = process("9/day")
    listed = other.blocks()
    assert listed == asyncio.run(other.blocks_async())
    assert [each.key for each in listed] == [*keys[:3], "7", str(keys[4]), *keys[5:]]
    assert [each[1:] for each in listed] == [(9 + number, reason, None) for number, reason in enumerate(reasons)]
    for each in listed:
        other.unblock(each.key)
    assert limiter.blocks() == [] and all(map(limiter.hit, keys))


def test_the_longest_holds_with_its_reason_until_it_is_lifted(process):
    first, second = process(), process("9/day")
    first.block("k", 60, reason="long")
    second.block("k", 5, reason="short")
    assert first.blocks() == [Block("k", 60, "long", None)]
    second.reset("k")
    first.block("k", 5, reason="again")
    assert second.blocks() == [Block("k", 5, "again", None)]
    assert first.hit("k").retry_after == second.hit("k").retry_after == 5


def test_a_pause_is_not_listed(process):
    limiter = process()
    backend = limiter._backend
    run_sync(blocking.pause(backend, BLOCKING, [blocking.Call(*backend.limits, "k")], 9))
    assert (limiter.hit("k").retry_after, limiter.blocks(), process("9/day").hit("k").allowed) == (9, [], True)


@pytest.mark.parametrize(("reason", "error"), [(None, TypeError), (b"", TypeError), ("x" * 201, ValueError)])
def test_a_bad_reason_blocks_nothing(process, reason, error):
    limiter = process()
    with pytest.raises(error, match="the reason"):
        limiter.block("k", 5, reason=reason)
    assert limiter.hit("k")


def test_a_full_list_is_an_error_and_can_still_be_lifted_from(process, monkeypatch):
    limiter = process()
    limiter.block("k", 5)
    monkeypatch.setattr(listing, "_LARGEST_PAGE", 10)
    with pytest.raises(StoreError, match="the list of blocks is full"):
        limiter.block("other", 5)
    limiter.unblock("k")
    assert limiter.hit("k") and limiter.hit("other")


def check_blocks_at(url):
    first, second, third = (
        Limiter(limit, store=open_store(url, timeout=20), name="n", on_error="raise") for limit in OTHER_LIMITS[1:4]
    )
    assert all(map(second.hit, range(20)))
    for key in range(20):
        first.block(key, 100 + key, reason="why")
    assert not any(second.hit(key) or third.hit(key) for key in range(20))
    assert [(each.key, each.reason) for each in third.blocks()] == [(str(key), "why") for key in range(20)]
    for key in range(20):
        third.unblock(key)
    assert all(first.hit(key) and second.hit(key) for key in range(20))


@pytest.mark.server
def test_under_the_documented_acl():
    with Redis("user default off", f"user app on >secret {RIGHTS}") as server:
        check_blocks_at(f"redis://app:secret@127.0.0.1:{server.port}")


@pytest.mark.xdist_group("cluster")
def test_on_a_cluster_with_keys_in_many_slots(cluster_url):
    check_blocks_at(cluster_url.replace("one_slot=true", f"prefix={uuid.uuid4().hex}"))


@pytest.mark.server
@pytest.mark.parametrize("settings", [{}, {"hash_tag": "{}"}], ids=str)
def test_behind_a_sharding_proxy(settings):
    with Redis() as first, Redis() as second, Twemproxy([first, second], **settings) as proxy:
        check_blocks_at(proxy.url)


@pytest.mark.server
def test_on_a_users_store_of_single_keys(monkeypatch):
    monkeypatch.setattr(opening, "registered", {})
    runpy.run_path(str(ROOT / "examples/memcached_store.py"))
    with Memcached() as server:
        check_blocks_at(server.url)
