"""The pool that Redis and the key-value stores lend their connections from."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate._stores import Busy, Outage
from tidegate._stores.pool import Pool, Pooled, StillConnecting

from tests.support.servers import eventually


class Scripted(Pool):
    """Each attempt to connect shows up in `attempts`, as a queue on which to put its outcome."""

    def __init__(self, timeout=30, **options):
        super().__init__(timeout, **options)
        self.attempts = queue.SimpleQueue()

    def _connect(self):
        self.attempts.put(outcomes := queue.SimpleQueue())
        if isinstance(outcome := outcomes.get(timeout=30), Exception):
            raise outcome
        return outcome

    def connected(self, outcome):
        self.attempts.get(timeout=30).put(outcome)


@pytest.fixture
def queue_up():
    with ThreadPoolExecutor(3) as threads:

        def queue_up(pool):
            before, taken = len(pool._waiters), threads.submit(pool.take)
            eventually(lambda: len(pool._waiters) > before)
            return taken

        yield queue_up


def test_callers_get_a_connection_in_the_order_in_which_they_asked(queue_up):
    pool, only = Scripted(size=1), Pooled()
    first, second, third = (queue_up(pool) for _ in range(3))
    pool.connected(only)
    pool.give_back(first.result())
    assert second.result() is only and not third.done()
    pool.give_back(only)
    assert third.result() is only and pool.attempts.empty()


def test_a_connection_that_was_begun_before_a_failover_is_not_used(queue_up):
    pool, new = Scripted(), Pooled()
    taken, to_old_master = queue_up(pool), pool.attempts.get(timeout=30)
    pool.retire()
    to_old_master.put(old := Pooled())
    pool.connected(new)
    assert taken.result() is new and old not in pool._open and pool.take_idle() is None


def test_a_failure_to_connect_fails_all_who_wait(queue_up):
    pool = Scripted()
    waiting = [queue_up(pool) for _ in range(3)]
    pool.connected(Outage("refused"))
    assert [str(each.exception()) for each in waiting] == ["refused"] * 3 and pool.attempts.empty()


def test_when_the_server_takes_no_more_connections_the_open_one_is_shared(queue_up):
    pool, only = Scripted(), Pooled()
    first, second = queue_up(pool), queue_up(pool)
    pool.connected(only)
    pool.connected(Outage("too many clients"))
    eventually(lambda: pool._failure)
    pool.give_back(first.result())
    assert second.result() is only


def test_a_slow_connection_is_an_outage_and_a_full_pool_is_only_busy():
    pool, late = Scripted(timeout=0.02, size=1), Pooled()
    pool.longest_wait = 0.05
    with pytest.raises(StillConnecting):
        pool.take()
    pool.connected(late)
    assert eventually(pool.take_idle) is late
    with pytest.raises(Busy):
        pool.take()
