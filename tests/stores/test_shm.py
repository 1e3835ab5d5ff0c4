"""The shared-memory store: its file, its bounds, and processes that die or stop."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tidegate import Limiter, SlidingCounter, SlidingLog, StoreError, TokenBucket, open_store, remove_store
from tidegate._stores import shm

from tests.support import released
from tests.support.limiters import each_algorithm
from tests.support.servers import eventually, run_python

pytestmark = pytest.mark.native


@pytest.fixture
def path(shm_url):
    return Path(shm.path_of(shm_url.removeprefix("shm://")))


@contextlib.contextmanager
def worker(source, *arguments):
    """A process that has printed its first line."""
    with subprocess.Popen([sys.executable, "-c", source, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


STORM = """
import logging, os, random, signal, sys, time
from tidegate import *
logging.getLogger("tidegate").addFilter(lambda record: "no room for longer logs" not in record.getMessage())
day, year = Rate(10**12, 86_400), Rate(10**12, 366 * 86_400)
limits = {"a": TokenBucket("0/day", 10**12), "b": SlidingLog(day), "c": SlidingCounter(year)}
limiter = Limiter(limits, store=sys.argv[1], name="storm", on_error="raise")
single = Limiter({"a": limits["a"]}, store=sys.argv[1], name="storm", on_error="raise")
def start(key):
    if pid := os.fork():
        return pid
    while True:
        limiter.hit(key, 3)
        single.hit("single", 7)
for round in range(400):
    children = [start(round % 20) for _ in range(3)]
    time.sleep(random.uniform(0.001, 0.003))
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
"""


@pytest.mark.process
def test_a_storm_of_kills_leaves_no_lock_held_and_no_half_charge(shm_url):
    run_python(STORM, f"{shm_url}?timeout=20&size=8MB")
    limits = {
        "a": TokenBucket("0/day", 10**12),
        "b": SlidingLog("1000000000000/day"),
        "c": SlidingCounter("1000000000000/366d"),
    }
    limiter = Limiter(limits, store=shm_url, name="storm", on_error="raise")
    used = [{10**12 - status.remaining for status in limiter.peek(key).limits.values()} for key in range(20)]
    assert all(len(figures) == 1 and min(figures) % 3 == 0 for figures in used)
    assert max(map(min, used)) > 0
    assert (10**12 - limiter.peek("single").limits["a"].remaining) % 7 == 0


HAMMER = """
import sys, tidegate
limiter = tidegate.Limiter("1000000000/s", store=sys.argv[1], name="busy")
print(flush=True)
while True:
    limiter.hit()
"""


@pytest.mark.process
def test_a_stopped_lock_holder_costs_the_deadline_and_the_store_comes_back(shm_url, caplog):
    limiter = Limiter("1000000000/s", store=f"{shm_url}?timeout=0.05&size=1MB", name="busy")
    with worker(HAMMER, shm_url) as other:

        def stopped_inside():
            other.send_signal(signal.SIGCONT)
            other.send_signal(signal.SIGSTOP)
            os.waitpid(other.pid, os.WUNTRACED)
            return limiter.hit().degraded or other.send_signal(signal.SIGCONT)

        eventually(stopped_inside)
        assert limiter.hit().degraded
    eventually(lambda: not limiter.hit().degraded)
    assert "a lock was held for over 0.05 s" in caplog.text


@pytest.mark.process
def test_simultaneous_first_opens_get_one_store(shm_url, path):
    source = """
import os, sys, tidegate
read, write = os.pipe()
for _ in range(8):
    if not os.fork():
        os.close(write), os.read(read, 1)
        os._exit(tidegate.Limiter("3/day", store=sys.argv[1], name="n").hit().allowed + 10)
os.close(write)
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(8)))
"""
    assert run_python(source, f"{shm_url}?timeout=20&size=4MB") == str([10] * 5 + [11] * 3)
    assert list(path.parent.glob(f"{path.name}*")) == [path]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.process
def test_too_little_space_is_an_error_at_opening(shm_url, path):
    source = """
import resource, sys, tidegate
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
try:
    tidegate.open_store(sys.argv[1])
except tidegate.StoreError as error:
    print(error)
"""
    assert "/dev/shm has no room for it" in run_python(source, shm_url)
    assert not list(path.parent.glob(f"{path.name}*"))


def overwrite(offset, data):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 50_000), "truncated"),
        (lambda path: os.truncate(path, 0), "not a tidegate store"),
        (overwrite(0, b"other"), "not a tidegate store"),
        (overwrite(12, b"\x09"), "format version 9"),
        (overwrite(50, b"\x09"), "damaged header"),
        (lambda path: path.chmod(0o644), "open to other users"),
        (lambda path: (path.unlink(), path.symlink_to(os.devnull)), "symbolic link"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
def test_a_file_that_is_not_right_is_refused(shm_url, path, damage, message):
    open_store(shm_url, size="100kB")
    damage(path)
    with pytest.raises(StoreError, match=message):
        open_store(shm_url)


def test_another_users_file_is_refused(shm_url, path, monkeypatch):
    open_store(shm_url, size="100kB")
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="another user"):
        patch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
        shm.open_private(str(path))


def test_keys_are_not_stored(shm_url, path):
    Limiter("1/s", store=f"{shm_url}?size=100kB", name="n").hit("secret")
    assert b"secret" not in path.read_bytes()


@pytest.mark.process
def test_keys_of_every_length_are_filed_as_the_last_release_files_them(shm_url):
    source = """
import string, sys, tidegate
limiter = tidegate.Limiter("9/day", store=sys.argv[1], name="n")
print({limiter.hit(string.ascii_letters[:length]).remaining for length in range(42)})
"""
    assert run_python(source, f"{shm_url}?size=1MB", env=released.environment(released.FIRST)) == "{8}"
    assert run_python(source, shm_url) == "{7}"


def test_removal(shm_url):
    assert Limiter("1/day", store=shm_url, name="n").hit()
    assert (remove_store(shm_url), remove_store(shm_url)) == (True, False)
    assert Limiter("1/day", store=shm_url, name="n").hit()


@each_algorithm
def test_a_flood_gives_no_key_more_than_its_limit(shm_url, clock, kind):
    limiter = Limiter(kind("2/minute"), store=f"{shm_url}?size=64kB", name="n", clock=clock)
    limiter.hit("victim", 2)
    admitted = [sum(limiter.hit(number).allowed for _ in range(3)) for number in range(3000)]
    assert max(admitted) == 2
    assert limiter.peek(2999).degraded
    assert not limiter.hit("victim")
    clock.advance(121)
    assert not any(limiter.hit(f"later{number}").degraded for number in range(50))


def test_a_log_with_no_room_to_grow_errs_on_the_safe_side(shm_url, clock):
    limiter = Limiter(SlidingLog("5000/s"), store=f"{shm_url}?size=64kB", name="n", clock=clock)
    dice, times, degraded = random.Random(1), [], False
    for _ in range(20_000):
        clock.advance(dice.choice([0.00005, 0.0001, 0.0002]))
        if decision := limiter.hit():
            times.append(clock.micros)
        degraded |= decision.degraded
    assert degraded
    assert all(later - earlier >= 10**6 for earlier, later in zip(times, times[5000:], strict=False))


@pytest.mark.process
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_inside_the_visit_of_a_ticket_changes_all_or_nothing(shm_url, clock):
    """In so long a log, a refund takes much of a worker's time. Each ticket is of 3, and is settled for 2."""
    limiter, decisions = Limiter(SlidingLog("1000000/day"), store=shm_url, name="n", clock=clock), []
    for _ in range(30_000):
        clock.micros += 1
        decisions.append(limiter.hit("", 3))
    tickets = [limiter.detach(each) for each in decisions[15_000:15_400]]
    for start in range(0, len(tickets), 10):
        began, tell = os.pipe()
        if not (pid := os.fork()):
            try:
                for ticket in tickets[start : start + 10]:
                    limiter.settle(ticket, 2)
                    os.write(tell, b".")
            finally:
                os._exit(0)
        os.read(began, 1)
        time.sleep(start / 1e6)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(began), os.close(tell)
    for ticket in tickets:
        limiter.settle(ticket, 2)
    assert limiter.peek().limits["day"].used == 90_000 - 400
    clock.advance(86_400 - 0.0146)  # All up to the last ticket has expired, and each later charge has its own 3.
    assert limiter.peek().limits["day"].used == 3 * 14_600
