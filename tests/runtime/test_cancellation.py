"""However often a task is cancelled, and wherever, it leaves no lease and no charge for work that never began."""

import asyncio
import itertools
import random
import types
import uuid
from unittest.mock import Mock

import anyio
import httpx
import pytest
from django.http import HttpResponse
from django.test import RequestFactory

from tidegate import Concurrent, LeakyBucket, Limiter, ManualClock, Policy, limited, open_store
from tidegate.clients.httpx import AsyncTransport
from tidegate.web.asgi import RateLimitMiddleware
from tidegate.web.django import rate_limit

from tests.support import django_apps  # noqa: F401 (it sets Django up)
from tests.support.limiters import warmed
from tests.support.servers import CELLS, Relay, eventually
from tests.support.stores import every_store

KEY, RATE = "192.0.2.1", "1000/day"


async def hit(limiter, work):
    if decision := await limiter.hit_async(KEY):
        try:
            await work()
            await limiter.renew_async(decision)
        finally:
            await limiter.release_async(decision)


async def hold(limiter, work):
    async with limiter.hold(KEY):
        await work()


async def decorated(limiter, work):
    await limited(limiter, key=KEY)(work)()


async def middleware(limiter, work):
    async def app(scope, receive, send):
        await work()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    scope = {"type": "http", "path": "/", "headers": [], "client": (KEY, 1)}
    await RateLimitMiddleware(app, limiter)(scope, None, lambda message: anyio.lowlevel.checkpoint())


async def django_view(limiter, work):
    @rate_limit(limiter)
    async def view(request):
        await work()
        return HttpResponse()

    await view(RequestFactory().get("/", REMOTE_ADDR=KEY))


async def client(limiter, work):
    async def answer(request):
        await work()
        return httpx.Response(200)

    transport = AsyncTransport(limiter, transport=httpx.MockTransport(answer), key=KEY)
    await (await transport.handle_async_request(httpx.Request("GET", "http://test"))).aclose()


@types.coroutine
def interrupted(flow, before_await):
    """Runs the flow, and calls the function each time that it is about to be suspended."""
    resume, value = flow.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration:
            return
        before_await(awaited)
        try:
            resume, value = flow.send, (yield awaited)
        except BaseException as error:
            resume, value = flow.throw, error


def run_and_cancel(how, flows, victim, at, dice):
    """Runs the flows together, and cancels one at its await of that number. It returns whether there was one."""
    awaits = itertools.count()

    async def by_task():
        def before_await(future):
            if (number := next(awaits)) == at or (number > at and how == "repeatedly"):
                if future is not None and dice.random() < 0.5:  # Just as the awaited thing has come.
                    future.add_done_callback(lambda _: tasks[victim].cancel())
                else:
                    tasks[victim].cancel()

        async def run(number):
            await interrupted(flows[number], before_await if number == victim else id)

        tasks = [asyncio.create_task(run(number)) for number in range(len(flows))]
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert not isinstance(outcome, Exception), outcome

    async def by_scope():
        numbers = itertools.count()

        async def run():
            number = next(numbers)  # Trio starts tasks in any order, and a late one may be refused without an await.
            with anyio.CancelScope() as scope:
                await interrupted(flows[number], lambda _: number == victim and next(awaits) == at and scope.cancel())

        async with anyio.create_task_group() as group:
            for _ in flows:
                group.start_soon(run)

    anyio.run(by_scope, backend=how.removeprefix("anyio-")) if "anyio" in how else asyncio.run(by_task())
    return next(awaits) > at


@pytest.mark.also_on("sqlite")
@pytest.mark.parametrize("how", ["once", "repeatedly", "anyio-asyncio", "anyio-trio"])
@pytest.mark.parametrize("use", [hit, hold, decorated, middleware, django_view, client])
def test_cancelling_at_every_await(store, use, how):
    dice, begun, cancellations = random.Random(f"{use.__name__} {how}"), [], 0

    async def work():
        begun.append(1)
        await anyio.lowlevel.checkpoint()

    # Leases make some wait, a rate alone lets them ask the store together, and a leaky bucket delays them.
    leases = {"calls": Concurrent(3, lease=3600)}
    for others in (leases, {}, leases | {"queue": LeakyBucket("10/s", capacity=99)}):
        clock = ManualClock() if "queue" in others else None
        limiter = Limiter({"rate": RATE} | others, store=store, name=uuid.uuid4().hex, on_error="raise", clock=clock)
        begun.clear()
        for victim in (0, dice.randrange(1, 5)):
            for at in itertools.count():
                if not run_and_cancel(how, [use(limiter, work) for _ in range(5)], victim, at, dice):
                    break
                left = {name: status.remaining for name, status in limiter.peek(KEY).limits.items()}
                assert (left["rate"], left.get("calls", 3)) == (1000 - len(begun), 3)
                assert not limiter._backend.queues.by_name
                cancellations += 1
    assert cancellations >= 3


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("use", [hit, hold, middleware])
def test_a_cancellation_does_not_wait_for_the_store(server, use, backend):
    limiter = Limiter([RATE, Concurrent(5)], store=open_store(server.url, timeout=60), name="n", on_error="raise")

    async def main():
        with server.frozen():
            for _ in range(5):
                with anyio.move_on_after(0.005) as scope:
                    await use(limiter, anyio.sleep_forever)
                assert scope.cancelled_caught

    anyio.run(main, backend=backend)
    assert [status.remaining for status in limiter.peek(KEY).limits.values()] == [1000, 5]


@every_store
@pytest.mark.parametrize("options", [{}, {"use_uvloop": True}], ids=["asyncio", "uvloop"])
def test_calls_in_flight_when_the_loop_shuts_down(shared_url, options):
    limiter, tasks = Limiter([RATE, Concurrent(40)], store=shared_url, name=uuid.uuid4().hex), []

    async def main():
        tasks.extend(asyncio.ensure_future(hit(limiter, anyio.sleep_forever)) for _ in range(40))
        await asyncio.sleep(0)

    anyio.run(main, backend_options=options)
    assert limiter.peek(KEY).limits["concurrent"].remaining == 40


def test_a_request_cancelled_between_two_charges_keeps_neither(server, tmp_path):
    rules = '[[rule]]\nname = "a"\nlimit = "9/day"\n[[rule]]\nname = "b"\nlimit = "9/day"\nshadow = true'
    (tmp_path / "p.toml").write_text(f'name = "n"\nstore = "{server.url}?timeout=20"\n{rules}')
    answers = []

    async def main():
        policy = Policy.load(tmp_path / "p.toml", observer=lambda seen: (answers.append(seen), task.cancel()))
        task = asyncio.ensure_future(middleware(policy, anyio.sleep_forever))
        await asyncio.wait([task])

    asyncio.run(main())
    assert [seen.decision.remaining for seen in answers] == [8]
    assert server("KEYS", CELLS) == []


@pytest.mark.parametrize("clock", [None, ManualClock()], ids=["real", "manual"])
def test_a_release_whose_reply_was_lost_frees_no_other_lease(server, clock):
    with Relay(server.port) as relay:
        store = open_store(relay.url, timeout=20)
        limiter = warmed(Limiter(Concurrent(3, lease=3600), store=store, name="n", clock=clock))
        limiter.release(limiter.hit())  # The server learns both scripts.

        async def together():
            return await asyncio.gather(limiter.peek_async(), *(limiter.hit_async() for _ in range(3)))

        *_, held = asyncio.run(together())
        relay.swallow = True
        limiter.release(held)
        relay.swallow = False
        eventually(lambda: not limiter.peek().degraded)  # A call first sends what its key has waiting.
        assert (limiter.peek().remaining, limiter.peek().degraded) == (1, False)
        store.close()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_next_waiter_is_not_refused_for_a_cancelled_ones_charge(server, backend):
    limiter, got = Limiter("1/hour", store=open_store(server.url, timeout=60), name="n"), []

    async def first():
        with anyio.move_on_after(0):
            await limiter.acquire_async()

    async def second():
        got.append(await limiter.acquire_async(timeout=60))

    async def main():
        await first()
        await second()

    anyio.run(main, backend=backend)
    assert got[0].remaining == 0


def test_one_cancellation_of_acquire_leaves_nothing_for_the_loop_to_finish(server):
    limiter, loop = Limiter(Concurrent(5), store=open_store(server.url, timeout=60), name="n"), asyncio.new_event_loop()
    task = loop.create_task(limiter.acquire_async())
    loop.call_soon(task.cancel)
    loop.run_until_complete(asyncio.wait([task]))
    loop.close()
    assert task.cancelled() and limiter.peek().remaining == 5


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # Trio warns of the open generator.
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("how", ["hold", "limited"])
def test_a_generator_left_open_when_the_loop_ends(server, backend, how):
    limiter, kept = Limiter(Concurrent(5), store=open_store(server.url, timeout=60), name="n"), []

    async def bare():
        yield

    async def holding():
        async with limiter.hold():
            yield

    async def main():
        for is_kept in (True, False):
            generator = holding() if how == "hold" else limited(limiter)(bare)()
            await anext(generator)
            kept.extend([generator] * is_kept)

    anyio.run(main, backend=backend)
    assert limiter.peek().remaining == 5


def test_an_interrupted_release_can_be_repeated(sqlite_url, monkeypatch):
    limiter = Limiter(Concurrent(1), store=(store := open_store(sqlite_url)), name="n")
    held = limiter.hit()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "_visit", Mock(side_effect=KeyboardInterrupt))
        limiter.release(held)
    limiter.release(held)
    assert limiter.peek()
