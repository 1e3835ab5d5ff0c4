"""A shared-memory store starts small, and grows under the processes that use it."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tidegate import Limiter, SlidingLog, StoreError, TokenBucket, open_store
from tidegate._stores import shm

from tests.support import released
from tests.support.servers import run_python

pytestmark = pytest.mark.native


@pytest.fixture
def path(shm_url):
    return Path(shm.path_of(shm_url.removeprefix("shm://")))


def is_exact(decision):
    return decision.allowed and not decision.degraded


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "clients", "left"), [("5/day", 400_000, 4), ("100/minute", 1_000_000, 99)])
def test_no_client_of_a_crowd_is_refused_or_forgotten(shm_url, path, clock, rate, clients, left):
    limiter = Limiter(rate, store=shm_url, name="n", clock=clock)
    assert path.stat().st_size < 4 * 10**6
    assert all(is_exact(limiter.hit(key)) for key in range(clients))
    assert {limiter.peek(key).remaining for key in range(clients)} == {left}
    assert not open_store(shm_url).is_replaced()


def test_a_call_of_many_limits_finds_room_for_all(shm_url, clock):
    limiter = Limiter({f"l{n}": TokenBucket("2/day") for n in range(64)}, store=shm_url, name="n", clock=clock)
    assert all(is_exact(limiter.hit(key)) for key in range(500))
    assert {each.remaining for key in range(500) for each in limiter.peek(key).limits.values()} == {1}


@pytest.mark.parametrize(("keys", "length"), [(2000, 100), (2, 100_000)])
def test_logs_get_the_room_to_stay_exact(shm_url, clock, keys, length):
    limiter = Limiter(SlidingLog(f"{length}/day"), store=shm_url, name="n", clock=clock)
    for _ in range(length):
        clock.advance(0.001)
        assert all(is_exact(limiter.hit(key)) for key in range(keys))
    assert not any(limiter.hit(key) for key in range(keys))


def test_the_room_of_idle_keys_is_used_before_more_is_taken(shm_url, path, clock):
    limiter = Limiter("20/minute", store=shm_url, name="n", clock=clock)
    for wave in range(30):
        for _ in range(10):
            clock.advance(1)
            assert all(is_exact(limiter.hit(1000 * wave + key)) for key in range(1000))
        clock.advance(60)
    assert path.stat().st_size < 6 * 10**6  # To keep them all would take over 15 MB.


@pytest.mark.parametrize("first", ["keys", "logs"])
def test_a_size_is_a_ceiling_and_neither_keys_nor_logs_take_all_of_it(shm_url, path, clock, caplog, first):
    options = {"store": f"{shm_url}?size=5MB", "clock": clock}
    buckets, logs = Limiter(TokenBucket("1/day"), name="b", **options), Limiter("1000/day", name="l", **options)
    assert path.stat().st_size < 10**6

    def add_keys(count):
        return min(is_exact(buckets.hit(key)) for key in range(count))

    def add_logs(count):
        return min(clock.advance(0.001) or is_exact(logs.hit(n % count)) for n in range(250 * count))

    assert logs.hit(0)
    if first == "keys":
        assert not add_keys(40_000) and add_logs(1)
    else:
        assert not add_logs(900) and add_keys(4000)
    assert 3 * 10**6 < path.stat().st_size <= 5 * 10**6
    assert "size= above its 5,000,000 bytes" in caplog.text


def test_a_grown_file_that_was_cut_short_is_refused(shm_url, path, clock):
    assert all(map(Limiter("1/day", store=shm_url, name="n", clock=clock).hit, range(10_000)))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(StoreError, match="truncated"):
        open_store(shm_url)


@pytest.mark.process
@pytest.mark.parametrize("commit", released.COMMITS)
def test_a_release_that_cannot_follow_growth_says_so_and_changes_nothing(shm_url, path, commit):
    source = """
import sys, tidegate
try:
    tidegate.Limiter("1/day", store=sys.argv[1], name="n").hit()
except tidegate.StoreError as error:
    print(error)
"""
    open_store(shm_url)
    before = path.read_bytes()
    assert "has format version 2" in run_python(source, shm_url, env=released.environment(commit))
    assert path.read_bytes() == before


@pytest.mark.process
def test_a_file_that_took_over_its_descriptor_is_left_alone(shm_url, tmp_path):
    source = """
import logging, os, sys, tidegate
logging.disable()
limiter = tidegate.Limiter("1/day", store=sys.argv[1], name="n")
other = os.open(sys.argv[2], os.O_RDWR | os.O_CREAT)
for number in range(3, 50):
    os.dup2(other, number)
print(all(map(limiter.hit, range(10_000))), os.fstat(other).st_size)
"""
    assert run_python(source, shm_url, str(tmp_path / "other")) == "False 0"


RACE = """
import os, sys, tidegate
limits = {"a": "3/day", "b": tidegate.TokenBucket("3/day")}
options = dict(store=sys.argv[1], on_error="raise")
both, alone = tidegate.Limiter(limits, name="both", **options), tidegate.Limiter("3/day", name="alone", **options)
for _ in range(4):
    if not os.fork():
        os.write(1, b"%d " % sum(both.hit(key).allowed + alone.hit(key).allowed for key in range(50_000)))
        os._exit(0)
assert not any(os.wait()[1] for _ in range(4))
"""


@pytest.mark.process
def test_processes_that_grow_it_together_admit_exactly_the_limit(shm_url):
    assert sum(map(int, run_python(RACE, f"{shm_url}?timeout=20").split())) == 2 * 3 * 50_000


STORM = """
import mmap, os, random, signal, sys, time, tidegate
options = dict(store=sys.argv[1], on_error="raise")
both = tidegate.Limiter({"a": "9/day", "b": tidegate.TokenBucket("0/day", 9)}, name="both", **options)
alone = tidegate.Limiter("9/day", name="alone", **options)
reached = memoryview(mmap.mmap(-1, 16)).cast("q")
def start(number):
    if pid := os.fork():
        return pid
    signal.alarm(60)
    while True:
        reached[number] += 1
        key = 2 * reached[number] + number
        both.hit(key), both.hit(key), alone.hit(key)
cut_short = set()
for round in range(100):
    children = [start(number) for number in range(2)]
    time.sleep(random.uniform(0.001, 0.003))
    for number, pid in enumerate(children):
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        cut_short.add(2 * reached[number] + number)
for number in range(2):
    for key in range(2 + number, 2 * reached[number] + 2, 2):
        first, second = both.peek(key), alone.peek(key)
        left = [each.remaining for each in first.limits.values()] + [second.remaining]
        assert left == [7, 7, 8] or (key in cut_short and left in ([9, 9, 9], [8, 8, 9], [7, 7, 9])), left
        assert key in cut_short or not (first.degraded or second.degraded)
assert all(alone.hit(f"later{key}") for key in range(20_000))
"""


def ids_in(data):
    """Those of all cells in use, in a file with 64 journals and a directory of 65,536."""
    for units in filter(None, struct.unpack_from("65536I", data, 4096 + 64 * 6720)):
        tags, cells = 64 * units + 64, 64 * units + 256
        yield from (data[cells + 96 * way :][:16].tobytes() for way in range(56) if data[tags + way])


@pytest.mark.process
def test_kills_while_it_grows_lose_no_charge_and_leave_no_key_in_two_places(shm_url, path):
    run_python(STORM, f"{shm_url}?timeout=20&size=256MB")
    ids = list(ids_in(memoryview(path.read_bytes())))
    assert len(ids) == len(set(ids)) > 20_000


SMALL = """
import logging, os, sys, tidegate
from tidegate._stores import shm
logging.disable()
shm.FOLDER, clock = sys.argv[1], tidegate.ManualClock()
limiter = tidegate.Limiter("3/day", store="shm://small", name="n", clock=clock, on_error="raise")
def flood(keys):
    admitted = [sum(clock.advance(0.001) or limiter.hit(key).allowed for _ in range(4)) for key in keys]
    assert max(admitted) <= 3
    return limiter.peek(keys[-1]).degraded
with open(f"{shm.FOLDER}/other", "wb", buffering=0) as other:
    other.write(bytes(16 * 2**20))
    assert os.statvfs(shm.FOLDER).f_bavail == 0
    assert flood(range(6000))
    other.truncate(0)
flood(range(6000, 12_000))
assert not any(limiter.hit(key) for key in range(6000))
clock.advance(2 * 86_400)
assert flood(range(70_000))
limiter.block("someone", 10)
print(os.path.getsize(shm.path_of("small")))
"""


@pytest.mark.process
def test_a_small_dev_shm_that_fills_gives_no_sigbus_and_keeps_room_for_blocks(tmp_path):
    mount = 'mount -t tmpfs -o size=16m none "$0" && exec "$@"'
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("this user may not mount a file system of its own")
    size = int(subprocess.check_output([*private, sys.executable, "-c", SMALL, tmp_path]))
    assert 10 * 10**6 < size <= 14 * 2**20
