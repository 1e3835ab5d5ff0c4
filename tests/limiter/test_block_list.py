"""The list of blocks and its copies, with the store's bytes in the test's hands."""

import ipaddress
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate import Limiter, ManualClock, StoreError, open_store
from tidegate._core.messages import HIT
from tidegate._limiter import blocking
from tidegate._limiter.blocks import copy, records
from tidegate._limiter.blocks.copy import Copy, range_key, range_of
from tidegate._limiter.blocks.records import Record, decode, encode, merge_all
from tidegate._runtime.background import Chore
from tidegate._runtime.runtime import BLOCKING, run_sync
from tidegate._stores.base import Blob, Blocked
from tidegate._stores.memory import _PythonStore

small = st.integers(1, 9)
blocks = st.builds(lambda until, at: Record("", until, at, keep_until=until), small, small)
liftings = st.builds(lambda at: Record("", lifted_at=at, keep_until=9), small)


@given(st.lists(blocks | liftings, min_size=1, max_size=8), st.randoms())
def test_the_longest_block_since_the_last_lifting_stands_in_any_order(made, dice):
    lifted_at = max(each.lifted_at for each in made)
    until = max([each.until for each in made if each.made_at > lifted_at], default=0)
    entries = [("k", each) for each in made + dice.choices(made, k=3)]
    dice.shuffle(entries)
    (merged,) = merge_all(decode(encode(entries))).values()
    assert (merged.until, merged.lifted_at) == (until, lifted_at)
    assert all(merged.merged(each) == merged == each.merged(merged) for each in made)


class Client(_PythonStore):
    """One process's way to a server, which has no change mark."""

    def __init__(self, server):
        super().__init__()
        self.change_mark, self.visit, self._blobs = None, server.visit, server._blobs

    def fast_path(self, *_):
        return None


@pytest.mark.parametrize("seed", range(20))
def test_copies_agree_with_a_model_whatever_the_store_loses(monkeypatch, seed):
    """Before a loss, one process has seen all. The others may have been away for any time."""
    monkeypatch.setattr(Chore, "schedule", lambda *_: False)
    monkeypatch.setattr(records, "_SLACK", 200)
    dice, clock, server, ends = random.Random(seed), ManualClock(), _PythonStore(), {}
    keys = [key for key in map(str, range(2000)) if records.page_number(key) < 2]

    def start():
        return Limiter(f"9/{dice.randint(1, 3)}s", store=Client(server), name="n", clock=clock)

    def refresh(*limiters):
        for each in limiters:
            run_sync(each._backend.blocks.refresh(BLOCKING, max_age=0))

    def in_force():
        return {key: end - clock.now for key, end in ends.items() if end > clock.now}

    fleet = [start() for _ in range(4)]
    for _ in range(150):
        limiter, key = dice.choice(fleet), dice.choice(keys)
        match dice.choices(["block", "unblock", "wait", "lose", "check"], [8, 4, 3, 1, 3])[0]:
            case "block":
                limiter.block(key, seconds := dice.choice([1, 5, 50, 500]))
                ends[key] = max(ends.get(key, 0), clock.now + seconds)
            case "unblock":
                limiter.unblock(key)
                ends.pop(key, None)
            case "wait":
                clock.advance(dice.choice([1, 4, 30]))
            case "lose":
                refresh(limiter)
                for name in list(server._blobs):
                    if dice.random() < 0.6:
                        del server._blobs[name]
                if dice.random() < 0.5:
                    server._cells.clear()
                refresh(start(), *dice.sample(fleet, 2), limiter, start(), limiter)
            case "check":
                refresh(limiter)
                assert {key: each.retry_after for key in keys if not (each := limiter.peek(key))} == in_force()
                assert {each.key: each.seconds for each in start().blocks()} == in_force()


def test_a_page_that_is_written_while_another_process_finds_it_missing_stays_marked():
    server, clock = _PythonStore(), ManualClock()
    writer, reader, newcomer = (Limiter("9/s", store=Client(server), name="n", clock=clock) for _ in range(3))
    writer.block("k", 5)
    del server._blobs[f"blocks:n:{records.page_number('k')}"]
    store = reader._backend.store
    read = store.read_blobs
    store.read_blobs = lambda names: (read(names), writer.block("k", 9))[0]
    reader.hit("other")
    assert newcomer.with_limits("9/day").hit("k").retry_after == 9


def test_a_block_after_a_lifting_holds_though_the_stores_clock_went_back(monkeypatch):
    server = _PythonStore()
    limiter = Limiter("9/s", store=Client(server), name="n", clock=ManualClock())
    limiter.unblock("k")
    server._blobs.clear()
    monkeypatch.setattr("tidegate._stores.memory.wall_now", lambda: 1000)
    limiter.block("k", 5)
    assert limiter.with_limits("9/day").hit("k").retry_after == 5


def test_past_the_bound_what_was_done_by_hand_and_what_lasts_longest_is_kept(monkeypatch, clock, caplog):
    monkeypatch.setattr(copy, "MOST_BYTES", 20_000)
    limiter = Limiter("9/s", store=open_store("memory://"), name="n", clock=clock)
    backend, by_hand = limiter._backend, [f"hand {number}" for number in range(20)]
    for key in by_hand[:10]:
        limiter.block(key, 10)
    for number in random.Random(0).sample(range(500), 500):
        run_sync(blocking.block(backend, BLOCKING, [(str(number), "")], 100 + number, by_hand=False))
        assert backend.blocks.copy._size <= 20_000
    for key in by_hand[10:]:
        limiter.block(key, 10)
    other = limiter.with_limits("9/day")
    assert not any(map(other.hit, [*by_hand, *range(450, 500)])) and other.hit(0)
    assert not any(map(limiter.hit, range(500))) and len(limiter.blocks()) == 520
    assert caplog.text.count("longer than a process keeps") == 1
    limiter.reset(0)
    assert limiter.hit(0) and len(limiter.blocks()) == 519
    before = dict(backend.store._blobs)
    limiter.reset("never blocked")
    assert backend.store._blobs == before


def test_a_key_whose_block_has_ended_goes_back_to_the_fast_path(memory, clock):
    limiter = Limiter("9/s", store=memory(), clock=clock)
    limiter.block("k", 5)
    assert not limiter.hit("k") and limiter._backend.direct_path.decide(HIT, "k", 1) is None
    clock.advance(5)
    assert limiter.hit("k") and limiter._backend.direct_path.decide(HIT, "k", 1)


def test_a_page_does_not_grow_with_blocks_that_come_and_go(clock):
    limiter = Limiter("9/s", store=(store := open_store("memory://")), name="n", clock=clock)
    for _ in range(500):
        limiter.block("k", 1)
        clock.advance(2)
    assert sum(map(len, store._blobs.values())) < 5000


@given(st.lists(st.tuples(st.ip_addresses(), st.integers(0, 32)), min_size=1, max_size=8))
def test_an_address_is_in_the_ranges_that_hold_it(cases):
    networks = {ipaddress.ip_network((ip, bits * (4 if ip.version == 6 else 1)), strict=False) for ip, bits in cases}
    held = Copy(Blocked())
    for network in networks:
        held.merge([(range_key(network), Record("", 9, 1, keep_until=9, reason=str(network)))], 0)
        assert range_of(range_key(network)) == network
        assert str(network) in [each.reason for each in held.for_address(network[-1])]
    for ip, _ in cases:
        assert {each.reason for each in held.for_address(ip)} == {str(each) for each in networks if ip in each}


@pytest.mark.parametrize(("data", "message"), [(b"[2]\n", "format version 2"), (b"junk", "is damaged")])
def test_a_list_that_cannot_be_read_is_an_error(data, message):
    server = _PythonStore()
    server.update_blob("blocks:n", lambda *_: Blob(data, None))
    with pytest.raises(StoreError, match=message):
        Limiter("9/s", store=Client(server), name="n").hit()


def test_a_new_block_is_no_longer_than_asked_however_late_the_stores_time_was_read(sqlite_url):
    limiter = Limiter("1/hour", store=f"{sqlite_url}?timeout=20", name="n")
    limiter.peek()
    limiter._backend.blocks._store_time_ahead -= 90_000  # Too little for a cell to show the copy wrong.
    limiter.block("a", 900)
    assert 800 < limiter.peek("a").retry_after <= 900
