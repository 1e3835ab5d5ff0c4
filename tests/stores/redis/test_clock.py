"""The scripts' path for the server's own clock, which a manual clock never takes.

The scripts are run with their one `TIME` replaced by a read of a list. That time is in the future, so the server
expires nothing, and the test removes each key at the instant that it was set to go.
"""

import uuid

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from tidegate import Limiter, ManualClock, open_store
from tidegate._limiter.blocks import listing
from tidegate._stores.memory import _PythonStore
from tidegate._stores.redis import script

from tests.support import model
from tests.support.servers import CELLS

START = 4_000_000_000_123_457
ACTIONS = ["hit"] * 8 + ["settle"] * 3 + ["wait"] * 6 + ["peek", "block", "unblock", "reset", "change"]


@pytest.fixture
def client(redis_url, monkeypatch):
    real, fake = b"call('TIME')", b"call('LRANGE', 'time', 0, 1)"
    files = {name: text.replace(real, fake) for name, text in script._FILES.items()}
    assert files != script._FILES
    monkeypatch.setattr(script, "_FILES", files)
    monkeypatch.setattr(listing, "REFRESH_AFTER", listing.STALE_AFTER)  # No thread reads the time while it moves.
    script._script.cache_clear()
    with redis.Redis.from_url(f"{redis_url}/9") as client:
        yield client
    script._script.cache_clear()


@given(st.sampled_from([0.000007, 0.25, 1, 60, 86_400]), st.integers(1, 2), st.data())
def test_the_same_answers_as_python_and_no_key_goes_early_or_stays(redis_url, client, monkeypatch, period, count, data):
    draw, clock, name, unsettled = data.draw, ManualClock(), uuid.uuid4().hex, []
    store, reference = open_store(f"{redis_url}/9", timeout=20), _PythonStore()
    client.flushdb()
    monkeypatch.setattr(listing, "steady_now", lambda: clock.micros)  # By which the copy follows the server's clock.

    def move(micros):
        clock.micros += micros
        client.pipeline().delete("time").rpush("time", *divmod(clock.micros, 10**6)).execute()
        for key in client.keys(CELLS):
            if client.pexpiretime(key) * 1000 <= clock.micros:
                client.delete(key)

    def deploy():
        limits = {f"l{i}": draw(model.algorithms(st.just(period))) for i in range(count)}
        ours = Limiter(limits, store=store, name=name, on_error="raise")
        return limits, [ours, Limiter(limits, store=reference, name=name, clock=clock)]

    limits, pair = deploy()
    move(START)
    for action in draw(st.lists(st.sampled_from(ACTIONS), min_size=30, max_size=50)):
        move(1 + (draw(model.gaps(limits["l0"])) // draw(st.sampled_from([1, 10])) if action == "wait" else 0))
        cost = {name: draw(model.costs(algorithm)) for name, algorithm in limits.items()}
        if action in ("hit", "peek"):
            decisions = [getattr(limiter, action)("k", cost) for limiter in pair]
            assert repr(decisions[0].limits) == repr(decisions[1].limits)
            if action == "hit" and decisions[0]:
                unsettled.append(list(zip(pair, decisions, strict=True)))
        elif action == "settle" and unsettled:
            for limiter, decision in unsettled.pop(draw(st.integers(0, len(unsettled) - 1))):
                limiter.settle(decision, cost)
        elif action == "change":
            limits, pair = deploy()
        elif action in ("block", "unblock", "reset"):
            for limiter in pair:
                limiter.block("k", period / 3) if action == "block" else getattr(limiter, action)("k")
        assert pair[0].peek("k") == pair[1].peek("k")

    needed_until = [max(cell.expires, cell.blocked_until) for cell in reference._cells.values()]
    if (last := max([clock.micros, *needed_until])) < 2**53:
        assert all(client.pexpiretime(key) * 1000 < last + 1000 for key in client.keys(CELLS))
    store.close()
