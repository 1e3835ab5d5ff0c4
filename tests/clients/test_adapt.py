"""`adapt`, in simulated time: three clients of eight callers share a store, and call a provider of each style."""

import asyncio
import itertools
import random
import uuid
from typing import NamedTuple

import httpx2
import pytest

from tidegate import FixedWindow, Limiter, ManualClock, SlidingLog, TokenBucket, open_store
from tidegate._runtime.runtime import ASYNC, BLOCKING
from tidegate.clients import httpx2 as plain
from tidegate.clients import llm
from tidegate.web.wsgi import RateLimitMiddleware

from tests.support import thorough
from tests.support.provider import BYTES_A_TOKEN, STYLES

LIMITS = {
    "openai": {"requests": 500, "tokens": 300_000},
    "anthropic": {"requests": 500, "input_tokens": 300_000, "output_tokens": 80_000},
    "github": {"requests": 150},
    "silent": {"requests": 500, "tokens": 300_000},
}
START = 1_798_218_000.3


class Outcome(NamedTuple):
    refused: float  # Of our calls.
    used: float  # Of what was ours to use, after the first minute.


class Simulation:
    def __init__(self, monkeypatch, url, style, seed=0, limits=None, skew=0):
        self.clock = clock = ManualClock(START)
        monkeypatch.setattr("tidegate.clients._hints.time", type("Time", (), {"time": lambda: clock.now + skew}))
        self.limits, self.random = limits or LIMITS[style], random.Random(seed)
        self.style = style
        self.provider = STYLES[style](self.limits, latency=2, now=lambda: clock.now, sleep=self.sleep, seed=seed)
        self.monkeypatch, self.url, self.name, self.stores = monkeypatch, url, uuid.uuid4().hex, []

    def open(self):
        """Each is as another process's. With no URL, the clients share nothing."""
        self.stores.append(store := open_store(self.url or "memory://"))
        # While a task awaited the store, the others' sleeps would move the clock on by minutes.
        execute = store.execute
        self.monkeypatch.setattr(store, "execute", lambda runtime, command: execute(BLOCKING, command))
        self.monkeypatch.setattr(ASYNC, "in_thread", BLOCKING.in_thread)
        return store

    async def sleep(self, seconds):
        await ASYNC.sleep(seconds, self.clock)

    async def handle(self, request):
        status, headers, pieces = await self.provider.answer(request.url.path, request.headers, request.content)
        return httpx2.Response(status, headers=headers, content=b"".join(pieces))

    def client(self, limits):
        limiter = Limiter(limits or "1000000/s", store=self.open(), name=self.name, clock=self.clock, on_error="raise")
        kind = plain.AsyncTransport if self.style == "github" else llm.AsyncTransport
        transport = kind(limiter, transport=httpx2.MockTransport(self.handle), adapt=True)
        return httpx2.AsyncClient(transport=transport, base_url="http://provider")

    def prompt_size(self):
        return min(7400, round(self.random.lognormvariate(7, 1.36)) + 1)

    async def call(self, client, end):
        path = "/v1/messages" if self.style == "anthropic" else "/v1/chat/completions"
        while self.clock.now < end:
            messages = [{"role": "user", "content": "x" * int(self.prompt_size() * BYTES_A_TOKEN)}]
            await client.post(path, json={"model": "m", "messages": messages, "max_tokens": 100})

    async def intrude(self, share, end):
        """It sends that share of the limit, at random moments, whatever the answers."""
        while self.clock.now < end:
            size = self.prompt_size()
            self.provider.arrive(None, "other", size, 100)
            await self.sleep(
                self.random.expovariate(1) * 60 * self.size(self.provider.count(size, 100)) / (share * self.capacity)
            )

    async def halve(self, start, stop):
        await self.sleep(start)
        self.provider.scale(0.5)
        await self.sleep(stop - start)
        self.provider.scale(2)

    @property
    def capacity(self):
        return self.limits.get("tokens") or self.limits.get("input_tokens") or self.limits["requests"]

    def size(self, tokens):
        return tokens if len(self.limits) > 1 else 1

    def run(self, minutes=6, known=None, other=0, halves=False, callers=8):
        async def main():
            async with asyncio.TaskGroup() as tasks:
                for client in [self.client(known) for _ in range(3)] * callers:
                    tasks.create_task(self.call(client, end))
                if other:
                    tasks.create_task(self.intrude(other, end))
                if halves:
                    tasks.create_task(self.halve(120, 240))

        end = START + 60 * minutes
        asyncio.run(main())
        for store in self.stores:
            store.close()
        ours = [each for each in self.provider.arrivals if not each.caller]
        counted = [each for each in self.provider.arrivals if each.is_admitted and START + 60 <= each.time < end]
        taken = {
            caller: sum(self.size(each.tokens) for each in counted if each.caller == caller) for caller in ("", "other")
        }
        room = self.capacity * (minutes - 1 - halves) - taken["other"]
        return Outcome(sum(not each.is_admitted for each in ours) / len(ours), taken[""] / room)


HEADER_STYLES = ["openai", "anthropic", "github"]


@pytest.mark.slow
def test_a_known_limit_is_used_and_never_passed(monkeypatch, shm_url):
    known = {unit: f"{count}/minute" for unit, count in LIMITS["openai"].items()}
    refused, used = Simulation(monkeypatch, shm_url, "openai").run(known=known)
    assert refused == 0
    assert used >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("skew", [thorough(0), -40, thorough(3600)])
@pytest.mark.parametrize("style", HEADER_STYLES)
def test_the_limit_is_learnt_from_headers_whatever_our_clock_says(monkeypatch, shm_url, style, skew):
    refused, used = Simulation(monkeypatch, shm_url, style, skew=skew).run()
    assert refused <= 0.01
    assert used >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("trouble", [{"other": 0.4}, {"halves": True}], ids=str)
@pytest.mark.parametrize("style", HEADER_STYLES)
def test_another_client_and_a_changed_limit_are_followed(monkeypatch, shm_url, style, trouble):
    refused, used = Simulation(monkeypatch, shm_url, style).run(**trouble)
    assert refused <= 0.03
    assert used >= 0.85


@pytest.mark.slow
def test_with_no_headers_the_limit_is_found_from_refusals(monkeypatch, shm_url):
    refused, used = Simulation(monkeypatch, shm_url, "silent").run()
    assert refused <= 0.05
    assert used >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize("style", ["openai", "github"])
def test_clients_learn_together_through_a_store(monkeypatch, shared_url, style):
    refused, used = Simulation(monkeypatch, shared_url, style).run(minutes=3, callers=3)
    assert refused <= 0.01
    assert used >= 0.9


def test_a_cluster_needs_no_single_slot(monkeypatch, cluster_url):
    url = cluster_url.replace("one_slot=true", "timeout=20")
    assert Simulation(monkeypatch, url, "openai").run(minutes=2, callers=3).refused <= 0.01


@pytest.mark.slow
def test_our_own_lower_limit_stays_the_ceiling(monkeypatch, shm_url):
    simulation = Simulation(monkeypatch, shm_url, "openai")
    simulation.run(minutes=3, known={"requests": "30/minute"})
    assert len(simulation.provider.arrivals) <= 30 * 4 + 24


def times_of_calls(clock, headers, status=200, count=6, **options):
    times = []

    def answer(request):
        times.append(clock.now)
        return httpx2.Response(status, headers=headers)

    limiter = Limiter("1/s", clock=clock)
    with httpx2.Client(transport=plain.Transport(limiter, transport=httpx2.MockTransport(answer), **options)) as client:
        for _ in range(count):
            client.get("http://provider")
    return times


@pytest.mark.parametrize("status", [200, 429])
@pytest.mark.parametrize("unit", ["", "-requests"])
@pytest.mark.parametrize(
    ("limit", "remaining", "reset"),
    [
        ("1000000000", "999999999", "0"),
        ("1", "0", "99999999"),
        ("1", "0", "9999h"),
        ("5", "900", "1"),
        ("0", "0", "0"),
        ("-1", "-1", "-1"),
        ("nan", "inf", "soon"),
        ("10", "0", "1000000001"),
        ("9" * 40, "0", "9" * 40),
    ],
)
def test_absurd_headers_neither_lift_our_limit_nor_stall_us(clock, status, unit, limit, remaining, reset):
    values = {"limit": limit, "remaining": remaining, "reset": reset}
    headers = {f"x-ratelimit-{name}{unit}": value for name, value in values.items()}
    times = times_of_calls(clock, headers, status, adapt=True, max_pause=20)
    assert all(1 <= later - earlier <= 20.01 for earlier, later in itertools.pairwise(times)), times


@pytest.mark.parametrize("adapt", [False, True])
def test_an_empty_bucket_pauses_until_one_call_fits(clock, adapt):
    values = {"limit": "60", "remaining": "0", "reset": "59s"}
    headers = {f"x-ratelimit-{name}-requests": value for name, value in values.items()}
    assert times_of_calls(clock, headers, count=2, adapt=adapt) == pytest.approx([0, 1], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [False, True])
@pytest.mark.parametrize("style", ["draft-11", "x-ratelimit"])
@pytest.mark.parametrize("limit", ["60/minute", TokenBucket("60/minute")], ids=str)
def test_a_client_gets_the_whole_rate_of_a_tidegate_server(clock, limit, style, adapt):
    def app(environ, start_response):
        start_response("200 OK", [])
        return []

    server = httpx2.WSGITransport(RateLimitMiddleware(app, Limiter(limit, clock=clock), headers=style))
    transport = plain.Transport(Limiter("100/s", clock=clock), transport=server, adapt=adapt)
    with httpx2.Client(transport=transport) as client:
        statuses = [client.get("http://server").status_code for _ in range(360)]
    assert statuses.count(429) <= 3
    assert clock.now <= 330  # 60 at once, and then 60 a minute.


@pytest.mark.slow
@pytest.mark.parametrize("style", ["draft-11", "x-ratelimit"])
@pytest.mark.parametrize("kind", [SlidingLog, FixedWindow, TokenBucket])
@pytest.mark.parametrize(("count", "seconds"), [(10, 2), (20, 10), thorough(100, 60)])
def test_many_tasks_at_once_keep_within_a_tidegate_server(count, seconds, kind, style):
    clock, dice, calls = ManualClock(START), random.Random(0), 15 * count

    def app(environ, start_response):
        start_response("200 OK", [])
        return []

    limiter = Limiter(kind(f"{count}/{seconds}s"), clock=clock)
    server = httpx2.WSGITransport(RateLimitMiddleware(app, limiter, headers=style))

    async def far_away(request):
        await ASYNC.sleep(dice.uniform(0.005, 0.05), clock)
        response = server.handle_request(request)
        await ASYNC.sleep(dice.uniform(0.005, 0.05), clock)
        return httpx2.Response(response.status_code, headers=response.headers)

    async def main():
        own = Limiter("100000/s", clock=clock)
        transport = plain.AsyncTransport(own, transport=httpx2.MockTransport(far_away), adapt=True, max_pause=3600)
        async with httpx2.AsyncClient(transport=transport) as client:
            return await asyncio.gather(*(client.get("http://server") for _ in range(calls)))

    refused = sum(response.status_code == 429 for response in asyncio.run(main()))
    used = (calls - refused - count) / (count / seconds * (clock.now - START))
    assert refused <= 0.01 * calls * (kind is TokenBucket)  # A bucket looks like a window at first.
    assert used >= 0.85
