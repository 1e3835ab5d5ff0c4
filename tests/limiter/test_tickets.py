"""Tickets: bad ones, those of a request, and those that meet an outage."""

import base64
import contextlib
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Depends, FastAPI, Request, Response
from fastapi.testclient import TestClient

from tidegate import Concurrent, FixedWindow, Limiter, StoreError, open_store
from tidegate._http.request_limiter import void_decision
from tidegate._limiter.outages.errands import Errands
from tidegate.web import enforce_async
from tidegate.web.fastapi import RateLimit, install

from tests.support import servers
from tests.support.limiters import warmed
from tests.support.servers import eventually
from tests.support.stores import MEMORY

JOBS = {"credits": FixedWindow("1000/year", anchor="first"), "jobs": Concurrent(2, lease=600)}


def used(limiter, key=""):
    decision = limiter.peek(key)
    return None if decision.degraded else [status.used for status in decision.limits.values()]


def start(api, credits=100):
    return api.detach(api.hit(cost={"credits": credits}))


def rewritten(ticket, change, version="tg1"):
    fields = json.loads(base64.urlsafe_b64decode(ticket.split(".")[1] + "=="))
    text = f"{version}.{base64.urlsafe_b64encode(json.dumps(change(fields)).encode()).decode().rstrip('=')}"
    return f"{text}.{zlib.crc32(text.encode()):08x}"


def with_item(place, value):
    def change(fields):
        fields[-1][0][place] = value
        return fields

    return change


def test_a_bad_ticket_changes_nothing():
    limiter = Limiter(JOBS, name="api")
    ticket = start(limiter)
    bad = ["", "tg1", "é.\ud800", ticket + " ", rewritten(ticket, list, "tg2")]
    bad += [ticket[:end] for end in range(len(ticket))]
    bad += [f"{ticket[:place]}~{ticket[place + 1 :]}" for place in range(len(ticket))]
    changes = [len, lambda fields: fields[1:], with_item(1, ["Rate", "1/s"]), with_item(1, ["quote", 1])]
    changes += [
        with_item(0, 5),
        with_item(2, ["zz"]),
        with_item(2, None),
        with_item(3, -1),
        with_item(5, [2**64, 1, 1]),
    ]
    bad += [rewritten(ticket, change) for change in changes]
    bad += [start(Limiter(JOBS, name=name)) for name in ("api", "other", None)]
    for each in bad:
        for use in (limiter.release, limiter.renew, lambda each: limiter.settle(each, 0)):
            with pytest.raises(ValueError, match="ticket"):
                use(each)
    for cost in (5, {"typo": 1}, {"credits": -1}):
        with pytest.raises(ValueError, match="cost"):
            limiter.settle(ticket, cost)
    assert used(limiter) == [100, 1] and limiter.settle(ticket, 0)


def test_only_a_charge_can_be_detached():
    limiter = Limiter("1/day")
    for decision in (limiter.peek(), limiter.hit("", 2), Limiter("1/day").hit()):
        with pytest.raises(ValueError, match=r"charged nothing|another limiter"):
            limiter.detach(decision)


def test_a_full_table_never_settles_twice(memory):
    limiter = Limiter("1000/day", store=memory(3))
    first, second, third = (limiter.detach(limiter.hit("", 100)) for _ in range(3))
    assert limiter.settle(first, 150) and limiter.settle(second, 150) and not limiter.settle(first, 150)
    for _ in range(2):
        with pytest.raises(StoreError, match="full"):
            limiter.settle(third, 150)
    assert used(limiter) == [400]


def test_marks_in_memory_expire(clock):
    limiter = Limiter(Concurrent(1, lease=1), store=(store := MEMORY["python"]()), clock=clock)
    for _ in range(1000):
        clock.advance(10)
        limiter.release(limiter.detach(limiter.hit()))
    assert len(store._cells) < 300


def test_marks_that_find_no_room_leave_nothing():
    limiter = Limiter("1000/day", store=(store := MEMORY["python"](1)))
    for _ in range(20):
        with pytest.raises(StoreError, match="full"):
            limiter.settle(limiter.detach(limiter.hit()), 0)
    assert len(store._overflow) == 1


def test_detaching_waits_for_a_renewal(sqlite_url, monkeypatch):
    limiter, entered, go_on = (
        Limiter(JOBS, store=open_store(sqlite_url), name="n"),
        threading.Event(),
        threading.Event(),
    )
    decision, execute = limiter.hit(), limiter._backend.store.execute
    monkeypatch.setattr(
        limiter._backend.store, "execute", lambda *each: (entered.set(), go_on.wait(), execute(*each))[2]
    )
    with ThreadPoolExecutor() as threads:
        threads.submit(limiter.renew, decision)
        entered.wait()
        threading.Timer(0.02, go_on.set).start()
        limiter.release(limiter.detach(decision))
    assert used(limiter) == [1, 0]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_job_keeps_its_slot_and_credits_after_the_response(has_adapter):
    limiter, tickets = Limiter(JOBS), []
    app = FastAPI(dependencies=[Depends(RateLimit(limiter, key="global"))] * has_adapter)
    install(app)

    @app.post("/")
    async def submit(request: Request):
        options = {"key": "global", "cost": {"credits": 100}, "charge_if": lambda status: False}
        tickets.append(limiter.detach(await enforce_async(request, limiter, **options)))
        return Response(status_code=202)

    client = TestClient(app)
    assert [client.post("/").status_code for _ in range(5)] == [202, 202, 429, 429, 429]
    assert used(limiter) == [200, 2]
    limiter.settle(tickets[0], {"credits": 30})
    limiter.release(tickets[0])
    assert used(limiter) == [130, 1]


def test_a_ticket_from_while_the_adapters_are_off_changes_nothing():
    limiter = Limiter(JOBS)
    ticket = limiter.detach(void_decision(limiter))
    assert limiter.renew(ticket) and limiter.settle(ticket, {"credits": 30})
    limiter.release(ticket)
    assert used(limiter) == [0, 0]


@pytest.mark.server
def test_all_that_a_ticket_leaves_in_redis_expires(server):
    limiter = Limiter(JOBS, store=f"{server.url}?timeout=20", name="n")
    ticket = start(limiter)
    assert limiter.renew(ticket) and limiter.settle(ticket, 0)
    limiter.release(ticket)
    days = sorted(server("TTL", key) / 86_400 for key in server("KEYS", "*ticket*"))
    assert days == pytest.approx([660 / 86_400, 373], rel=0.1)


@pytest.fixture(params=["server", "postgres"], ids=["redis", "postgres"])
def weather(request, patient):
    """A way to make a process's limiter, and a context in which the server is frozen."""
    server = request.getfixturevalue(request.param)

    def process(**options):
        limiter = Limiter(JOBS, store=open_store(server.url), name=request.node.name, **options)
        eventually(lambda: used(limiter))
        limiter.release(limiter.hit("another key"))  # Redis now has the scripts.
        return limiter

    return process, server.frozen


def errands(limiter):
    return limiter._backend.store.shared_instance(Errands)


def ends_with(expected, *limiters):
    eventually(lambda: not any(errands(each).deferred or errands(each).memory.backlogs for each in limiters))
    eventually(lambda: used(limiters[0]) == expected)


@pytest.mark.server
@pytest.mark.parametrize("on_error", ["local", "allow", "deny"])
def test_a_settlement_in_an_outage_is_made_once_afterwards(weather, on_error):
    process, frozen = weather
    api, first, second = process(), process(on_error=on_error), process(on_error=on_error)
    ticket, _ = start(api), start(api, 500)
    with frozen():
        assert [first.settle(ticket, {"credits": 30}) for _ in range(2)] == [True, False]
        second.settle(ticket, {"credits": 30})
        assert not first.renew(ticket)
        first.release(ticket)
        second.release(ticket)
    ends_with([530, 1], api, first, second)


@pytest.mark.server
def test_a_worker_that_only_renews_finds_the_store_down(weather):
    process, frozen = weather
    ticket, worker = start(process()), process()
    with frozen():
        assert not worker.renew(ticket)
        assert worker._backend.store._health.problem
    ends_with([100, 1], worker)
    assert worker.renew(ticket)


@pytest.mark.server
def test_under_raise_it_can_be_repeated_anywhere(weather):
    process, frozen = weather
    api, worker = process(), process(on_error="raise")
    ticket = start(api)
    with frozen(), pytest.raises(StoreError):
        worker.settle(ticket, {"credits": 1})
    assert not errands(worker).deferred
    eventually(lambda: used(api))
    assert api.settle(ticket, {"credits": 30})
    ends_with([30, 1], api)


@pytest.mark.server
@pytest.mark.parametrize("worker_is_first", [False, True])
def test_tickets_from_an_outage(weather, worker_is_first):
    """The first hit times out, and runs when the server thaws. The second is never sent."""
    process, frozen = weather
    api, worker = process(), process()
    with contextlib.ExitStack() as held:
        held.enter_context(errands(api)._taking_steps)
        with frozen():
            tickets = [start(api.with_limits({"jobs": Concurrent(9, lease=600)}), each) for each in (100, 200)]
        if not worker_is_first:
            held.close()
            ends_with([300, 2], api)
            assert all(map(worker.renew, tickets))
        eventually(lambda: used(worker))
        for ticket, cost in zip(tickets * 2, [30, 250] * 2, strict=True):
            worker.settle(ticket, {"credits": cost})
            worker.release(ticket)
    ends_with([280, 0], api, worker)


@pytest.mark.server
@pytest.mark.parametrize("lost", range(2))
@pytest.mark.parametrize("on_error", ["local", "raise"])
def test_a_lost_reply_at_any_step_settles_once(server, on_error, lost):
    with servers.Relay(server.port) as relay:
        store = open_store(relay.url, timeout=20)
        # Its one connection is open and no chore takes it, so the reply that is lost is the visit's own.
        worker = warmed(Limiter(JOBS, store=store, name="n", on_error=on_error))
        api = Limiter(JOBS, store=f"{server.url}?timeout=20", name="n")
        api.settle(start(api), {"credits": 500})
        ticket, execute, visits = start(api), store.execute, iter(range(3))

        async def losing(runtime, command):
            relay.swallow = next(visits, None) == lost
            try:
                return await execute(runtime, command)
            finally:
                relay.swallow = False

        store.execute = losing
        with contextlib.suppress(StoreError):
            worker.settle(ticket, {"credits": 30})
        assert api.settle(ticket, {"credits": 30}) is (on_error == "raise" and lost == 0)
        ends_with([530, 2], api, worker)
        store.close()


@pytest.mark.server
def test_a_decision_whose_hit_timed_out_and_ran_can_be_settled(weather):
    process, frozen = weather
    limiter = process()
    with frozen():
        limiter.settle(limiter.hit(cost={"credits": 100}), {"credits": 30})
    ends_with([30, 1], limiter)
