"""What holds on every store that processes share."""

import multiprocessing
import pickle
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest
from servers import run_python
from test_limiter import burst, each_algorithm

from tidegate import Limiter, ManualClock, open_store


@pytest.fixture(scope="module")
def workers():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(4, context) as pool, context.Manager() as manager:
        yield pool, manager.Barrier(4)


def race(limiter, start):
    start.wait()
    return burst(limiter, 400)


@each_algorithm
def test_four_processes_admit_exactly_the_limit(shared_url, workers, kind):
    pool, start = workers
    limiter = Limiter(kind("1000/366d"), store=shared_url, name=uuid.uuid4().hex, on_error="raise")
    assert sum(pool.map(race, [limiter] * 4, [start] * 4)) == 1000


def test_a_shared_store_needs_a_name(shared_url):
    with pytest.raises(ValueError, match="needs name="):
        Limiter("1/s", store=shared_url)


def test_a_pickled_limiter_reattaches(shared_url):
    limiter = Limiter("5/hour", store=shared_url, name=uuid.uuid4().hex, clock=ManualClock(), on_error="raise")
    limiter.hit("a", 3)
    limiter.block("b", 60)
    copy = pickle.loads(pickle.dumps(limiter))
    assert (copy.hit("a").remaining, copy.hit("b").retry_after) == (1, 60)


FORKS = """
import os, sys, threading, warnings, tidegate
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)  # Python 3.12 warns of just this fork.
limiter = tidegate.Limiter("1000000/day", store=sys.argv[1], name=sys.argv[2], on_error="raise")
done = threading.Event()
def hammer():
    while not done.is_set():
        limiter.hit("parent")
thread = threading.Thread(target=hammer)
thread.start()
for child in range(12):
    if not (pid := os.fork()):
        left = [limiter.hit(child).remaining for _ in range(30)]
        os._exit(left != list(range(999_999, 999_969, -1)))
    print(os.waitpid(pid, 0)[1], end="")
done.set()
"""


def test_fork_while_another_thread_is_inside_hit(shared_url):
    assert run_python(FORKS, shared_url, uuid.uuid4().hex) == "0" * 12


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("shm://", "needs a name"),
        ("shm://../etc", "needs a name"),
        ("shm://a?size=1", "64kB to 64GB"),
        ("shm://a?sise=1MB", "no option 'sise'"),
        ("sqlite://limits.db", "sqlite:///relative"),
        ("sqlite:///:memory:", "sqlite:///relative"),
        ("redis://host?timeout=0", "above 0"),
        ("redis://host?timeout=nan", "above 0"),
        ("redis://host?prefix={a}", "no brace"),
        ("redis://host?ssl_ca_certs=ca.pem", "no option"),
        ("redis://host:99999", "bad host or port"),
        ("redis://host/zero", "database number"),
        ("redis://a,b", "several hosts"),
        ("redis+sentinel://host", "SERVICE"),
        ("redis+ring://host", "scheme"),
    ],
)
def test_a_bad_url_names_its_fault(url, message):
    with pytest.raises(ValueError, match=message):
        open_store(url)
