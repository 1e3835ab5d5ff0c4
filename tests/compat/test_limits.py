"""`tidegate+URL` as a storage of `limits`, whose own memory storage is the model."""

import asyncio
import contextlib
import inspect
import itertools
import random
import time
import uuid

import limits
import pytest
import trio
from limits import parse
from limits.errors import ConfigurationError, StorageError
from limits.storage import MemoryStorage, storage_from_string
from limits.strategies import STRATEGIES

import tidegate.compat.limits
from tidegate import ManualClock, StoreError
from tidegate._limiter.backend import backend_of
from tidegate.testing import isolated

from tests.support import servers
from tests.support.stores import every_store

START = 1_800_000_000  # A whole number of hours.
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


class Awaited:
    """An async storage or strategy, called as if it were sync."""

    def __init__(self, inner, runner):
        self.inner, self.runner = inner, runner

    def __getattr__(self, name):
        method = getattr(self.inner, name)
        return (
            (lambda *args, **kwargs: self.runner.run(method(*args, **kwargs))) if inspect.ismethod(method) else method
        )


@pytest.fixture
def clock(monkeypatch):
    """The strategies read the time too."""
    clock = ManualClock(START)
    fake = type("time", (), {"time": staticmethod(lambda: clock.now)})
    for module in (limits.strategies, limits.aio.strategies, limits.storage.memory):
        monkeypatch.setattr(module, "time", fake)
    return clock


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Gives a storage, and a strategy on it."""
    prefix, storages = uuid.uuid4().hex, []

    def connect(url, strategy="fixed-window", **options):
        scheme = "tidegate+" if request.param == "sync" else "async+tidegate+"
        storages.append(storage := storage_from_string(scheme + url, **{"key_prefix": prefix} | options))
        if request.param == "sync":
            return storage, STRATEGIES[strategy](storage)
        return Awaited(storage, runner), Awaited(limits.aio.strategies.STRATEGIES[strategy](storage), runner)

    with asyncio.Runner() as runner:
        yield connect
    for storage in storages:
        backend_of(storage._resets).store.close()


def model_of(strategy):
    storage = MemoryStorage()
    storage.timer.cancel()
    storage._MemoryStorage__schedule_expiry = lambda: None  # Its thread races with the moves of the clock.
    return STRATEGIES[strategy](storage)


def compare_with_the_model(ours, strategy, clock, steps):
    theirs, chance = model_of(strategy), random.Random(strategy)
    items, outcomes = [parse("5/second"), parse("12 per 3 seconds"), parse("0/second")], set()
    for _ in range(steps):
        clock.advance(chance.uniform(0, chance.choice([0.01, 0.1, 0.1, 1.5])))
        item, key, cost = chance.choices(items, [5, 5, 1])[0], chance.choice("aaab"), chance.choice([1, 1, 2, 3, 6])
        method = chance.choices(["hit", "test", "clear"], [30, 6, 1])[0]
        options = {} if method == "clear" else {"cost": cost}
        answer = getattr(ours, method)(item, key, **options)
        assert answer == getattr(theirs, method)(item, key, **options)
        outcomes.add((method, answer))
        stats, expected = ours.get_window_stats(item, key), theirs.get_window_stats(item, key)
        assert stats.remaining == expected.remaining
        if stats.remaining < item.amount:
            assert stats.reset_time == pytest.approx(expected.reset_time, abs=1e-5, rel=0)
    assert len(outcomes) == 5


@pytest.mark.slow
@every_strategy
def test_answers_and_statistics_are_those_of_the_memory_storage(connect, strategy, clock):
    compare_with_the_model(connect("memory://", strategy, clock=clock)[1], strategy, clock, 1500)


@every_store
@every_strategy
def test_they_are_so_on_every_shared_store(connect, shared_url, strategy, clock):
    compare_with_the_model(connect(shared_url, strategy, clock=clock)[1], strategy, clock, 120)


@every_strategy
def test_the_statistics_of_an_unused_key(connect, strategy, clock):
    _, ours = connect("memory://", strategy, clock=clock)
    assert ours.get_window_stats(parse("5/minute")) == model_of(strategy).get_window_stats(parse("5/minute"))


@every_store
@pytest.mark.parametrize("strategy", ["fixed-window", "moving-window"])
def test_on_the_stores_own_clock_the_reset_time_is_an_epoch_time(connect, shared_url, strategy):
    _, ours = connect(shared_url, strategy)
    assert ours.hit(parse("5/day"))
    assert ours.get_window_stats(parse("5/day")) == (pytest.approx(time.time() + 86_400, abs=60, rel=0), 4)


def test_a_sliding_window_is_reported_as_its_weighted_count(connect, clock):
    storage, _ = connect("memory://", clock=clock)
    clock.advance(15)
    assert storage.acquire_sliding_window_entry("k", 10, 60, 4)
    assert storage.get_sliding_window("k", 60) == (0, 0, 4, pytest.approx(105))
    clock.advance(65)
    assert storage.get_sliding_window("k", 60) == (0, 0, 2, pytest.approx(70))


@pytest.mark.parametrize("key", ["plain", "with/some/slashes", "names/another/5/1/second"])
def test_keys_that_do_not_name_their_period(connect, shared_url, clock, key):
    storage, _ = connect(shared_url, clock=clock)
    assert [storage.incr(key, 60), storage.incr(key, 600, amount=10)] == [1, 11]
    assert storage.acquire_entry(key, 1, 60) and not storage.acquire_entry(key, 1, 60)
    clock.advance(59)
    assert (storage.get(key), storage.get_expiry(key)) == (11, START + 60)
    assert storage.get_moving_window(key, 1, 60) == (START, 1)
    storage.clear(key)
    assert (storage.get(key), storage.get_moving_window(key, 1, 60)) == (0, (START + 59, 0))


@every_store
@every_strategy
def test_any_text_is_a_key_of_its_own(connect, shared_url, strategy, clock):
    _, ours = connect(shared_url, strategy, clock=clock)
    item, keys = parse("1/hour"), ["", "é", "\ud800", "\ud801", "{a}\0", "x" * 70_000, "x" * 70_001]
    assert [ours.hit(item, key) for key in keys * 2] == [True] * len(keys) + [False] * len(keys)
    ours.clear(item, "\ud800")
    assert [key for key in keys if ours.test(item, key)] == ["\ud800"]


@every_strategy
def test_costs_and_limits_at_the_edges(connect, strategy, clock):
    _, ours = connect("memory://", strategy, clock=clock)
    item = parse("1000000000000/year")
    assert [ours.hit(item, "a", cost=cost) for cost in (0, 10**12, 0, 1)] == [True, True, True, False]
    assert not ours.hit(item, "b", cost=10**30)
    for rate, cost, message in [
        ("1000000000001/day", 1, "1,000,000,000,000"),
        ("1 per 2 years", 1, "366 days"),
        ("1/day", -1, "the cost must be from 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.hit(parse(rate), cost=cost)


@every_strategy
def test_a_cost_with_a_fraction_is_rounded_up_with_one_warning(connect, strategy, clock, caplog):
    _, ours = connect("memory://", strategy, clock=clock)
    item = parse("10/hour")
    assert ours.hit(item, cost=2.0) and ours.hit(item, cost=True) and not caplog.messages
    assert ours.hit(item, cost=0.1) and ours.hit(item, cost=2.5)
    assert ours.get_window_stats(item).remaining == 3
    (warning,) = caplog.messages
    assert "a cost of 0.1 is counted as 1" in warning


@every_store
def test_a_reset_reaches_every_user_of_the_prefix_and_no_other(connect, shared_url, clock):
    item = parse("1/hour")
    users = [connect(shared_url, strategy, clock=clock)[1] for strategy in STRATEGIES]
    _, other = connect(shared_url, key_prefix=uuid.uuid4().hex, clock=clock)
    assert other.hit(item)
    for _ in range(2):
        assert [user.hit(item) for user in users * 2] == [True] * 3 + [False] * 3
        assert connect(shared_url, clock=clock)[0].reset() is None
    assert not other.hit(item)


def test_a_reset_does_not_wear_off(connect, clock):
    storage, ours = connect("memory://", clock=clock)
    storage.reset()
    for _ in range(5):
        assert ours.hit(parse("1/year"))
        clock.advance(359 * 86_400)
        assert not ours.hit(parse("1/year"))
        clock.advance(86_400)


def test_a_reset_works_while_the_time_is_frozen(sqlite_url, monkeypatch):
    storage = storage_from_string(f"tidegate+{sqlite_url}?timeout=20")
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic(): now)  # noqa: B008
    assert storage.incr("k", 3600) == 1
    storage.reset()
    assert storage.get("k") == 0


@pytest.mark.slow
@every_strategy
@pytest.mark.parametrize("kind", ["memory", pytest.param("shm", marks=pytest.mark.native)])
def test_a_full_table_gives_no_key_more_than_its_limit(kind, shm_url, strategy, clock):
    url = "memory://?max_keys=10" if kind == "memory" else f"{shm_url}?size=64kB"
    ours = STRATEGIES[strategy](storage_from_string(f"tidegate+{url}", clock=clock))
    admitted = 0
    for number in range(5000):
        ours.hit(parse("1/day"), number)
    for _ in range(5):
        for number in range(3000):
            ours.hit(parse("1/second"), number)
        admitted += sum(ours.hit(parse("2/hour"), "late") for _ in range(3))
        clock.advance(3)
    assert admitted <= 2


def test_an_isolated_test_has_its_own_counts_and_resets(connect, sqlite_url):
    storage, _ = connect(sqlite_url)
    storage.reset()
    assert storage.incr("k", 60, 5) == 5
    with isolated() as clock:
        assert (storage.incr("k", 60), storage.get_expiry("k")) == (1, clock.now + 60)
        clock.advance(60)
        assert storage.incr("k", 60) == 1
        storage.reset()
    assert storage.get("k") == 5


def test_a_busy_key_takes_one_round_trip_a_hit(server, monkeypatch):
    storage = storage_from_string(f"tidegate+{server.url}?timeout=20")
    monkeypatch.setattr("tidegate.compat._counts._TRUSTED_FOR", 3600)
    storage.incr("k", 60)
    server("CONFIG", "RESETSTAT")
    assert [storage.incr("k", 3600) for _ in range(10)] == list(range(2, 12))
    assert b"cmdstat_evalsha:calls=10," in server("INFO", "commandstats")


@pytest.mark.parametrize(("wrap", "error"), [(False, StoreError), (True, StorageError)])
def test_an_outage_raises_and_check_sees_it_end(connect, server, wrap, error):
    storage, _ = connect(server.url, wrap_exceptions=wrap, timeout=20)
    assert storage.check() and storage.incr("k", 60) == 1
    server.stop()
    calls = {
        "reset": [],
        **dict.fromkeys(["get", "get_expiry", "clear"], ("k",)),
        **dict.fromkeys(["incr", "get_sliding_window", "clear_sliding_window"], ("k", 60)),
        **dict.fromkeys(["acquire_entry", "get_moving_window", "acquire_sliding_window_entry"], ("k", 5, 60)),
    }
    for name, arguments in calls.items():
        with pytest.raises(error):
            getattr(storage, name)(*arguments)
    assert not storage.check()
    server.start()
    servers.eventually(storage.check)
    assert storage.incr("k", 60) == 1


@pytest.mark.server
def test_a_cluster_node_that_fails_takes_only_its_own_keys(monkeypatch):
    monkeypatch.setattr("tidegate.compat._counts._TRUSTED_FOR", 0)
    with servers.cluster("cluster-require-full-coverage no") as nodes:
        storage = storage_from_string(f"tidegate+redis+cluster://127.0.0.1:{nodes[0].port}?timeout=20")
        storage.reset()
        (holder,) = [node for node in nodes if node("DBSIZE")]
        for key in map(str, range(30)):
            storage.incr(key, 3600)
        elsewhere = sum(node("DBSIZE") for node in nodes if node is not holder)
        holder.stop()
        answered = 0
        for key in map(str, range(30)):
            with contextlib.suppress(StoreError):
                answered += storage.incr(key, 3600) == 2
        assert 0 < answered == elsewhere


@pytest.mark.server
def test_redis_works_under_the_documented_rights(connect):
    with servers.Redis(f"user app on >secret {servers.RIGHTS}") as server:
        for strategy in STRATEGIES:
            storage, ours = connect(f"redis://app:secret@127.0.0.1:{server.port}?timeout=20", strategy)
            assert ours.hit(parse("2/year")) and ours.get_window_stats(parse("2/year")).remaining == 1
            ours.clear(parse("2/year"))
            storage.reset()
            assert storage.check()


def test_the_async_storage_runs_on_trio(sqlite_url):
    async def main():
        storage = storage_from_string(f"async+tidegate+{sqlite_url}?timeout=20")
        first = await storage.incr("k", 3600, amount=2)
        await storage.reset()
        return first, await storage.get("k")

    assert trio.run(main) == (2, 0)


def test_every_spelling_of_a_url_leads_to_the_same_counts(server):
    counts = itertools.count(1)
    for scheme in ["tidegate+redis", "TIDEGATE+Valkey", "async+tidegate+redis", "tidegate+async+valkey"]:
        count = storage_from_string(f"{scheme}://127.0.0.1:{server.port}", timeout=20).incr("k", 3600)
        assert (asyncio.run(count) if "async" in scheme else count) == next(counts)


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg", "rediss+sentinel", "ones-own"])
def test_any_scheme_is_left_to_tidegate(scheme, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "tidegate._limiter.placement.store_for", lambda url: asked.append(url) or tidegate.open_store("memory://")
    )
    assert storage_from_string(f"tidegate+{scheme}://tidegate+user@place").check()
    assert asked == [f"{scheme}://tidegate+user@place"]


def test_other_storages_are_found_as_before():
    class Later(MemoryStorage):
        STORAGE_SCHEME = ("registered-later",)

    assert type(storage_from_string("registered-later://")) is Later
    assert type(storage_from_string("memory://")) is MemoryStorage
    with pytest.raises(ConfigurationError, match="unknown storage scheme"):
        storage_from_string("tidegate://")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("tidegate+nothing://ann:secret@place", {}, "unknown store"),
        ("tidegate+memory://", {"socket_timeout": 3}, "no option 'socket_timeout'; it takes max_keys"),
        ("tidegate+memory://", {"key_prefix": ""}, "key_prefix must be 1 to 200"),
        ("tidegate+memory://", {"clock": 5}, "ManualClock"),
    ],
)
def test_a_mistake_in_set_up_is_a_configuration_error(url, options, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        storage_from_string(url, **options)
    assert "secret" not in str(raised.value)
