"""Work that outlives its request: tickets, and `charge`."""

import asyncio
import contextlib
import itertools
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tidegate import Concurrent, FixedWindow, Limiter, open_store
from tidegate._core.clock import steady_now
from tidegate._limiter.admission import RENEWER
from tidegate._limiter.outages.errands import Errands
from tidegate.stores import Outage

from tests.support.limiters import each_algorithm
from tests.support.servers import eventually, run_python

JOBS = {"credits": FixedWindow("1000/month"), "jobs": Concurrent(2, lease=60)}


def used(limiter, key="ann"):
    return [status.used for status in limiter.peek(key).limits.values()]


@pytest.fixture
def pair(make):
    """An API's limiter and a worker's, which have only the store and the name in common."""
    name = uuid.uuid4().hex
    return make(JOBS, name=name), make(JOBS, name=name)


def start(api, credits=100):
    return api.detach(api.hit("ann", {"credits": credits}))


@pytest.mark.parametrize("cost", [0, 30, 100, 170])
def test_only_the_first_settlement_counts(pair, cost):
    api, worker = pair
    ticket, _ = start(api), start(api, 500)
    assert [each.settle(ticket, {"credits": cost}) for each in (worker, worker, api)] == [True, False, False]
    assert not asyncio.run(worker.settle_async(ticket, {"credits": 999}))
    assert used(api) == [500 + cost, 2]


@each_algorithm
@pytest.mark.parametrize("cost", [3, 15])
def test_a_ticket_settles_as_its_decision_would(make, clock, kind, cost):
    by_decision, by_ticket = make(kind("20/hour")), make(kind("20/hour"))
    decision, ticket = by_decision.hit("", 10), by_ticket.detach(by_ticket.hit("", 10))
    clock.advance(200)
    assert by_decision.settle(decision, cost) and by_ticket.settle(ticket, cost)
    assert by_ticket.peek() == by_decision.peek()


def test_a_repeated_release_frees_no_other_slot(pair):
    api, worker = pair
    first, second = start(api), start(api)  # At one instant, so the two leases have one stamp.
    worker.release(first)
    asyncio.run(api.release_async(first))
    assert used(api) == [200, 1]
    assert (worker.renew(first), worker.renew(second)) == (False, True)


def test_any_process_goes_on_from_the_last_renewal(pair, clock):
    api, worker = pair
    ticket = start(api)
    for each in (worker, api, worker):
        clock.advance(50)
        assert asyncio.run(each.renew_async(ticket))
        assert used(api) == [100, 1]
    api.release(ticket)
    assert used(api) == [100, 0]


def test_a_ticket_that_is_dropped_stays_charged_and_its_lease_runs_out(pair, clock):
    api, worker = pair
    ticket = start(api)
    clock.advance(60)
    assert not worker.renew(ticket)
    start(api)
    worker.release(ticket)
    assert used(api) == [200, 1]


def test_a_hold_no_longer_renews_or_ends_what_is_detached(pair, clock):
    api, worker = pair
    with api.hold("ann") as decision:
        ticket = api.detach(decision)
        clock.advance(20)
        RENEWER.renew_due(steady_now() + 20_000_000)
    assert used(api) == [1, 1] and api.peek("ann").limits["jobs"].reset_after == 40
    worker.release(ticket)
    assert used(api) == [1, 0]


def test_a_detached_decision_and_its_ticket_are_one(pair):
    api, worker = pair
    decision = api.hit("ann", {"credits": 100})
    ticket = api.detach(decision)
    assert api.detach(decision) == ticket
    assert api.settle(decision, {"credits": 7}) and not worker.settle(ticket, {"credits": 50})
    api.release(decision)
    assert used(api) == [7, 0]


def test_what_was_done_before_detaching_is_not_done_again(pair, clock):
    api, worker = pair
    decision = api.hit("ann", {"credits": 100})
    api.settle(decision, {"credits": 7})
    clock.advance(30)
    api.renew(decision)
    ticket = api.detach(decision)
    assert not worker.settle(ticket, {"credits": 50})
    worker.release(ticket)
    assert used(api) == [7, 0]


def test_a_worker_need_not_know_the_customers_plan(make, clock):
    zone = ZoneInfo("America/New_York")
    base = make({"credits": "0/month"})
    plan = base.with_limits({"credits": FixedWindow("100/month", anchor=datetime(2026, 7, 20, 13, 40, tzinfo=zone))})
    clock.set(datetime(2026, 12, 19, 13, 40, tzinfo=zone))
    ticket = plan.detach(plan.hit("ann", 10))
    assert base.settle(ticket, 150)
    assert used(plan) == [150] and plan.peek("ann").retry_after == 86_400


@pytest.mark.parametrize("key", [7, b"\xff\x00", ("a", b"b", 1), "é" * 300, ""], ids=repr)
def test_every_kind_of_key(make, key):
    limiter = make("10/day")
    ticket = limiter.detach(limiter.hit(key, 9))
    assert ticket.isascii() and ticket.isprintable() and json.dumps(ticket) == f'"{ticket}"'
    assert limiter.settle(ticket, 2) and used(limiter, key) == [2]


def test_a_ticket_expires_before_the_record_of_its_settlement(make, clock, caplog):
    limiter = make("100/day")
    settled, late, expired = (limiter.detach(limiter.hit("ann")) for _ in range(3))
    assert limiter.settle(settled, 5)
    clock.advance(8 * 86_400 - 1)
    assert not limiter.settle(settled, 50) and limiter.settle(late, 3)
    clock.advance(1)
    assert not limiter.settle(expired, 50) and "expired" in caplog.text
    assert used(limiter) == [2]
    clock.advance(400 * 86_400)
    assert not limiter.settle(settled, 50) and used(limiter) == [0]


def test_racing_workers_settle_once_renew_all_and_release_once(store):
    limiter = Limiter(JOBS, store=store, name=uuid.uuid4().hex, on_error="raise")
    ticket, _ = start(limiter), start(limiter)
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(limiter.renew, [ticket] * 12))
        assert sum(threads.map(limiter.settle, [ticket] * 12, [{"credits": 40}] * 12)) == 1
        list(threads.map(lambda use: use(ticket), [limiter.renew, limiter.release] * 6))
    assert used(limiter) == [140, 1]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def cut_off(store, moment):
    """From that moment on, this thread reaches the store no more. There is one before each visit, and one after."""
    moments, thread, deaths = itertools.count(), threading.get_ident(), []
    execute, update_blob = store.execute, store.update_blob

    def pass_a_moment():
        if threading.get_ident() == thread and next(moments) >= moment:
            deaths.append(moment)
            raise Killed

    async def dying_execute(*arguments):
        pass_a_moment()
        results = await execute(*arguments)
        pass_a_moment()
        return results

    def dying_update(*arguments, **options):
        pass_a_moment()
        update_blob(*arguments, **options)
        pass_a_moment()

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(store, "execute", dying_execute)
        patch.setattr(store, "update_blob", dying_update)
        yield deaths


def check_every_death(store, clock, begin, cost):
    """Another job's charges are beside the ticket's, so anything done twice would take from those."""

    def work(worker, ticket):
        worker.renew(ticket)
        worker.renew(ticket)
        worker.settle(ticket, {"credits": cost, "burst": cost})
        worker.release(ticket)

    limits = JOBS | {"burst": "5000/hour", "disks": Concurrent(2, lease=90)}
    for moment in itertools.count():
        name = uuid.uuid4().hex
        api, worker = (Limiter(limits, store=store, name=name, clock=clock) for _ in range(2))
        ticket, other = begin(api), start(api, 500)
        if clock:
            clock.advance(1)
        with cut_off(store, moment) as deaths:
            work(worker, ticket)
        work(api, ticket)
        assert used(api) == [500 + cost, 1, 1 + cost, 1], moment
        api.release(other)
        assert used(api) == [500 + cost, 0, 1 + cost, 0], moment
        if not deaths:
            assert moment >= 14
            return


@pytest.mark.parametrize(("cost", "is_manual"), [(30, True), (170, False)])
def test_a_worker_may_die_at_any_visit(store, clock, cost, is_manual):
    check_every_death(store, clock if is_manual else None, start, cost)


@pytest.mark.not_on("shm")  # Its hits make no visit that could fail.
def test_a_worker_may_die_at_any_visit_with_a_ticket_from_an_outage(shared_url, clock):
    store = open_store(shared_url)
    errands = store.shared_instance(Errands)

    async def fail(runtime, command):
        raise Outage("it is down")

    def begin(api):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store, "execute", fail)
            decision = api.hit("ann", {"credits": 100})
        ticket = api.detach(decision)
        assert decision.degraded
        eventually(lambda: errands.carry_back() or not errands.deferred)
        return ticket

    check_every_death(store, clock, begin, 30)
    store.close()


def test_as_many_limits_as_there_can_be(make):
    limiter = make({f"limit {number}": "100/day" for number in range(64)})
    ticket = limiter.detach(limiter.hit("ann", 10))
    assert limiter.settle(ticket, 3) and not limiter.settle(ticket, 50)
    assert used(limiter) == [3] * 64


@pytest.mark.server
@pytest.mark.xdist_group("cluster")
def test_a_cluster_keeps_each_mark_with_its_charge(cluster_url):
    limiter = Limiter(JOBS, store=cluster_url.replace("one_slot=true", "timeout=20"), name=uuid.uuid4().hex)
    for key in ("ann", "é" * 300, ("a", 1)):
        ticket = limiter.detach(limiter.hit(key, {"credits": 100}))
        assert limiter.renew(ticket) and limiter.settle(ticket, {"credits": 30})
        limiter.release(ticket)
        assert used(limiter, key) == [30, 0]


def test_units_from_prefetch(shared_url):
    name = uuid.uuid4().hex
    api = Limiter("100000/day", store=open_store(shared_url), name=name, prefetch=60)
    worker = Limiter("100000/day", store=open_store(shared_url), name=name)
    tickets = [api.detach(api.hit("ann", 10)) for _ in range(40)]
    (before,) = used(worker)
    assert before > 400 or shared_url.startswith("shm")
    assert [worker.settle(ticket, 3) for ticket in tickets * 2] == [True] * 40 + [False] * 40
    assert used(worker) == [before - 280]


@pytest.mark.process
def test_in_another_process(shared_url):
    api = Limiter(JOBS, store=shared_url, name=uuid.uuid4().hex)
    ticket = start(api)
    assert len(ticket) < 400 and "hunter2" not in ticket
    run_python(f"""
from tidegate import Limiter
worker = Limiter("1/s", store={shared_url!r}, name={api.name!r})
assert worker.renew({ticket!r}) and worker.settle({ticket!r}, {{"credits": 30}})
worker.release({ticket!r})
""")
    assert used(api) == [30, 0] and not api.settle(ticket, 0)


def test_charge_records_what_does_not_fit(pair):
    api, _ = pair
    api.block("ann", 5)
    api.charge("ann", {"credits": 900})
    asyncio.run(api.charge_async("ann", 400))
    api.charge("ann", 0)
    assert used(api) == [1300, 0]
    with pytest.raises(ValueError, match="cost"):
        api.charge("ann", -1)
