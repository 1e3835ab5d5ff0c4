"""`Concurrent`, blocks and the decorator."""

import asyncio
import inspect
import threading
import uuid

import pytest

from tidegate import Concurrent, Limiter, RateLimited, limited, open_store

from tests.support.limiters import waiting
from tests.support.servers import eventually
from tests.support.stores import every_store


def room(limiter, key=""):
    return [status.remaining for status in limiter.peek(key).limits.values()]


def test_release_ends_the_lease_touches_no_rate_and_is_harmless_twice(make):
    limiter = make([Concurrent(2), "10/minute"])
    first, second, refused = limiter.hit(), limiter.hit(), limiter.hit()
    assert refused.limit == "concurrent"
    for decision in (first, first, refused, limiter.peek()):
        limiter.release(decision)
    assert room(limiter) == [1, 8]
    limiter.settle(second, 0)
    assert room(limiter) == [1, 9]


def test_a_lease_runs_out_unless_renewed(make, clock):
    limiter = make(Concurrent(2, lease=10))
    kept, dead = limiter.hit(), limiter.hit()
    clock.advance(9)
    assert limiter.renew(kept)
    clock.advance(9)
    assert room(limiter) == [1]
    assert not limiter.renew(dead)
    limiter.release(dead)
    assert room(limiter) == [1]
    assert asyncio.run(limiter.renew_async(kept))
    asyncio.run(limiter.release_async(kept))
    assert room(limiter) == [2] and not limiter.renew(kept)


def test_a_release_during_a_renewal_is_not_lost(redis_url):
    limiter = Limiter(Concurrent(1), store=f"{redis_url}?timeout=20", name=uuid.uuid4().hex)

    async def main():
        decision = limiter.hit()
        return await asyncio.gather(limiter.renew_async(decision), limiter.release_async(decision))

    assert asyncio.run(main()) == [False, None]
    assert room(limiter) == [1]


@every_store
def test_a_release_by_another_process_is_noticed(shared_url):
    name = uuid.uuid4().hex
    ours, theirs = (Limiter(Concurrent(1, lease=3600), store=open_store(shared_url), name=name) for _ in range(2))
    held, got = theirs.hit(), []
    thread = threading.Thread(target=lambda: got.append(ours.acquire(timeout=30)))
    thread.start()
    eventually(lambda: waiting(ours))
    theirs.release(held)
    thread.join()
    assert got[0]


def test_the_wait_for_a_lease_is_never_known(make, clock):
    limiter = make(Concurrent(1))
    limiter.hit()
    with pytest.raises(RateLimited):
        limiter.acquire(timeout=5)
    assert clock.now == 5


def test_blocks_release_however_they_end(make):
    limiter = make(Concurrent(5))

    async def main():
        async with limiter, limiter.hold("", 2) as decision:
            assert decision.remaining == 2
            raise KeyError

    with pytest.raises(KeyError), limiter, limiter.hold("other"):
        assert room(limiter) == room(limiter, "other") == [4]
        raise KeyError
    with pytest.raises(KeyError):
        asyncio.run(main())
    assert room(limiter) == room(limiter, "other") == [5]


def test_no_more_than_the_count_run_at_once(store):
    limiter, inside, most = Limiter(Concurrent(3), store=store, name=uuid.uuid4().hex, on_error="raise"), set(), []

    async def work(number):
        async with limiter:
            inside.add(number)
            await asyncio.sleep(0.001)
            most.append(len(inside))
            inside.remove(number)

    async def main():
        await asyncio.gather(*map(work, range(40)))

    asyncio.run(main())
    assert len(most) == 40 and max(most) <= 3


def test_a_decorated_function_keeps_its_kind_and_holds_until_it_ends():
    limiter = Limiter(Concurrent(9))
    decorate = limited(limiter, key=lambda user, size=1: user, cost=lambda user, size=1: size)

    @decorate
    def plain(user: str, size: int = 1) -> list:
        """Words."""
        return room(limiter, user)

    @decorate
    async def coroutine(user, size=1):
        return room(limiter, user)

    @decorate
    def generator(user, size=1):
        yield (yield room(limiter, user))

    @decorate
    async def async_generator(user, size=1):
        yield (yield room(limiter, user))

    async def talk():
        stream = async_generator("a", 4)
        said = [await anext(stream), await stream.asend("echo")]
        await stream.aclose()
        return said

    assert (plain.__doc__, str(inspect.signature(plain))) == ("Words.", "(user: str, size: int = 1) -> list")
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator) and inspect.isasyncgenfunction(async_generator)
    assert (plain("a", size=2), asyncio.run(coroutine("a", 3)), asyncio.run(talk())) == ([7], [6], [[5], "echo"])
    stream = generator("a")
    assert (next(stream), stream.send("echo")) == ([8], "echo")
    stream.close()
    assert room(limiter, "a") == [9]


def test_a_methods_limiter_and_key_are_found_at_each_call(clock):
    class Client:
        def __init__(self, user):
            self.user, self.limiter = user, Limiter("1/s", clock=clock)

        @limited(lambda self: self.limiter, key=lambda self: self.user, timeout=0)
        def hurried(self):
            return clock.now

        @limited(lambda self: self.limiter, key=lambda self: self.user)
        def patient(self):
            return clock.now

    one, other = Client("a"), Client("a")
    assert one.hurried() == other.hurried() == 0
    with pytest.raises(RateLimited):
        one.hurried()
    other.user = "b"
    assert (other.patient(), one.patient()) == (0, 1)


def test_the_decorator_needs_its_limiter():
    @limited
    def send(text=""):
        return text

    for call in (send, lambda: send("hello"), lambda: send(text="hello")):
        with pytest.raises(TypeError, match=r"@limited\(limiter\)"):
            call()


def test_a_release_during_an_outage_is_sent_afterwards(server, patient):
    limiter = Limiter(Concurrent(3, lease=3600), store=server.url, name="n")
    eventually(lambda: not limiter.peek().degraded)
    held = [limiter.hit() for _ in range(3)]
    with server.frozen():
        limiter.release(held[0])
        limiter.release(held[1])
    eventually(lambda: not (now := limiter.peek()).degraded and now.remaining == 2)


def test_a_loop_that_shuts_down_leaves_no_lease(shared_url):
    limiter = Limiter(Concurrent(40, lease=3600), store=shared_url, name=uuid.uuid4().hex)

    async def main():
        tasks = [asyncio.ensure_future(limiter.release_async(limiter.hit())) for _ in range(40)]
        await asyncio.sleep(0)
        return tasks

    asyncio.run(main())
    assert room(limiter) == [40]
