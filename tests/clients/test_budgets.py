"""The user's own budget, where the request sets no cap on the output or the reply does not say how much there was."""

import asyncio
import gc
import itertools
import json
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from tidegate import LeakyBucket, Limiter, ManualClock, RateLimited, SlidingLog, TokenBucket, open_store
from tidegate._runtime.runtime import ASYNC
from tidegate.clients import status
from tidegate.clients.llm import pace

from tests.support.provider import events
from tests.support.servers import eventually

CALL = {"model": "llama-3", "prompt": "x" * 40}
SENT = 10
LONGEST = 131_072  # That this model can write.


def reply(written):
    body = json.dumps({"usage": {"input_tokens": SENT, "output_tokens": written}}).encode()
    return httpx2.Response(200, stream=httpx2.ByteStream(body))


def connect(answer, limiter, kind=httpx2.Client, **options):
    return pace(kind(transport=httpx2.MockTransport(answer), base_url="http://p"), limiter, key="k", **options)


def used(limiter):
    (only,) = limiter.peek("k").limits.values()
    return only.used


class Crowd:
    """64 tasks, whose calls take ten seconds. The replies have these lengths, and then the last of them for ever."""

    def __init__(self, limits, lengths, calls=64, **options):
        self.clock, self.lengths, self.todo = ManualClock(), list(lengths), calls
        self.billed = self.served = self.in_flight = self.most_in_flight = 0
        self.bills = []  # With when each call was sent.
        self.limiter = Limiter(limits, clock=self.clock)
        self.client = connect(self.answer, self.limiter, httpx2.AsyncClient, **{"timeout": 3600} | options)
        asyncio.run(self.run())

    async def answer(self, request):
        assert json.loads(request.content) == CALL
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        written = self.lengths.pop(0) if self.lengths[1:] else self.lengths[0]
        self.bills.append((self.clock.now, SENT + written))
        await ASYNC.sleep(10, self.clock)
        self.in_flight -= 1
        self.served += 1
        self.billed += SENT + written
        return reply(written)

    async def work(self):
        while self.todo:
            self.todo -= 1
            try:
                await self.client.post("/", json=CALL)
            except RateLimited:
                return

    async def run(self):
        await asyncio.gather(*[self.work() for _ in range(64)])


@pytest.mark.parametrize("adapt", [True, False])
@pytest.mark.parametrize("name", ["tokens", "output_tokens", "spend"])
@pytest.mark.parametrize(("budget", "written"), [(20_000, 4000), (200_000, 16_000), (1_000_000, 100_000)])
def test_many_long_replies_at_once_keep_within_the_budget_and_use_it(name, budget, written, adapt):
    crowd = Crowd({name: f"{budget}/day"}, [written], adapt=adapt, price=lambda model, usage: sum(usage[:3]))
    assert budget - 2 * written < crowd.billed <= budget + written


@pytest.mark.parametrize("short_ones", [0, 10, 100, 180, 195])
def test_when_replies_turn_long_no_call_goes_after_the_one_that_spends_the_budget(short_ones):
    crowd = Crowd({"tokens": "200000/day"}, [990] * short_ones + [24_990], calls=300)
    assert crowd.served > short_ones and crowd.billed - 25_000 < 200_000


@pytest.mark.parametrize("name", ["tokens", "spend"])
@pytest.mark.parametrize("period", ["hour", "month"])
def test_no_run_of_short_replies_makes_a_long_budget_reserve_less(name, period):
    limits, lengths = {name: f"1000000/{period}"}, [90] * 60 + [127_000]
    crowd = Crowd(limits, lengths, calls=150, timeout=600, price=lambda model, usage: sum(usage[:3]))
    assert crowd.served > 60 and 800_000 < crowd.billed < 1_000_000 + 127_010


@pytest.mark.parametrize("budget", [30_000, 200_000, 2_000_000])
@pytest.mark.parametrize("kind", [str, SlidingLog, TokenBucket])
def test_each_call_finds_room_left_by_the_bills_of_all_that_went_before_it_in_the_minute(kind, budget):
    crowd = Crowd({"tokens": kind(f"{budget}/minute")}, [90] * 30 + [LONGEST], calls=70, timeout=None)
    assert crowd.served == 70
    for number, (now, _) in enumerate(crowd.bills):
        refill = budget if kind is TokenBucket else 0
        assert sum(bill for sent, bill in crowd.bills[:number] if sent > now - 60) < budget + refill


@pytest.mark.parametrize("limit", ["20000/day", "30000/minute", TokenBucket("30000/minute")], ids=str)
def test_short_replies_are_all_served_in_turn_under_a_budget_smaller_than_the_longest(limit):
    crowd = Crowd({"tokens": limit}, [90])
    assert (crowd.served, crowd.most_in_flight, crowd.clock.now) == (64, 1, 640)


@pytest.mark.parametrize(
    ("limit", "at_once"), [("200000/minute", 2), ("2000000/minute", 16), ("20000000/day", 64), (None, 64)]
)
def test_how_many_go_at_once(limit, at_once):
    crowd = Crowd({"tokens": limit} if limit else {"requests": "9999/day"}, [90], calls=128)
    assert (crowd.served, crowd.most_in_flight) == (128, at_once)


def test_calls_that_wait_for_want_of_a_cap_are_told_of_it_once(caplog):
    Crowd({"tokens": "20000000/day"}, [90])
    Crowd({"tokens": "2000/minute"}, [90], cost={"output_tokens": 1000})
    assert not caplog.messages
    Crowd({"tokens": "200000/minute"}, [90])
    (message,) = caplog.messages
    assert "wait for the limit 'tokens'" in message and "131072 tokens" in message and "set max_tokens" in message


@pytest.mark.parametrize(
    ("call", "reserved"),
    [
        ({}, LONGEST),
        ({"n": 3}, 3 * LONGEST),
        ({"max_tokens": 64_000}, 64_000),
        ({"model": "gpt-4o-mini"}, 16_384),
        ({"model": "gpt-35-turbo"}, 16_384),
        ({"model": "ft:gpt-4.1-2025-04-14:team"}, 32_768),
        ({"model": "gpt-4-1-mini"}, 32_768),
        ({"model": "gpt-4-1106-preview"}, 16_384),
        ({"max_tokens": 10**9, "n": 2}, 2 * 1_048_576),
        ({"model": "gpt-5"}, LONGEST),
        ({"model": "gemini-2.5-pro"}, 65_536),
        ({"model": "gpt-5-pro"}, 272_000),
        ({"model": "o4-mini"}, LONGEST),
        ({"model": "us.anthropic.Claude-Opus-4-6"}, LONGEST),
        ({"model": "Qwen/Qwen3-Next-80B"}, 1_048_576),
        ({"model": "our-deployment"}, 1_048_576),
        ({"model": "gemini-4-argon"}, 1_048_576),
    ],
)
def test_the_most_that_a_call_may_write_is_reserved_even_if_that_is_more_than_the_limit(clock, call, reserved):
    limiter, during = Limiter({"output_tokens": "20000/day"}, clock=clock), []
    connect(lambda request: during.append(used(limiter)) or reply(90), limiter).post("/", json=CALL | call)
    assert (during, used(limiter)) == ([reserved], 90)


@pytest.mark.parametrize(
    ("path", "reserved"),
    [
        ("/v1/rerank", 0),
        ("/api/embed", 0),
        ("/model/cohere.embed-english-v3/invoke", 0),
        ("/model/amazon.titan-embed-image-v1/invoke", 0),
        ("/v1/models/text-embedding-005:predict", 0),
        ("/v1/images/generations", 32_768),
        ("/v1/audio/speech", 32_768),
        ("/v1/models/imagen-4.0-generate-001:predict", 32_768),
        ("/openai/deployments/embedded-image-helper/chat/completions", 1_048_576),
    ],
)
def test_a_call_that_writes_no_text_reserves_no_long_reply(clock, path, reserved):
    limiter, during = Limiter({"output_tokens": "20000/day"}, clock=clock), []
    connect(lambda request: during.append(used(limiter)) or reply(0), limiter).post(path, json=CALL)
    assert during == [reserved]


def test_training_cannot_be_counted(clock):
    client = connect(lambda request: reply(0), Limiter({"tokens": "20000/day"}, clock=clock))
    with pytest.raises(ValueError, match="cannot count a call to '/v1/fine_tuning/jobs'"):
        client.post("/v1/fine_tuning/jobs", json={"model": "gpt-4o", "training_file": "f"})


def test_a_reply_of_many_choices_is_not_taken_for_one_long_one(clock):
    limiter = Limiter({"output_tokens": "100000/day"}, clock=clock)
    client = connect(lambda request: reply(10 * 1000), limiter, timeout=0)
    for _ in range(10):
        client.post("/", json=CALL | {"n": 10})
    assert used(limiter) == 100_000


def test_a_reservation_may_be_priced_above_any_limit(clock):
    limiter = Limiter({"spend": "500000000000/day"}, clock=clock)
    client = connect(lambda request: reply(90), limiter, price=lambda model, usage: 60_000 * usage.output_tokens)
    client.post("/", json=CALL | {"model": "ours", "n": 16})
    assert used(limiter) == 90 * 60_000


@pytest.mark.parametrize(("cap", "reserved"), [(None, LONGEST), (900, 900)])
def test_a_stream_from_the_background_is_settled_only_if_it_is_read_to_its_usage(clock, cap, reserved):
    def answer(request):
        events = [b'data: {"delta": "Hi"}\n\n', b"data: " + reply(90).read() + b"\n\n"]
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=iter(events))

    limiter = Limiter({"output_tokens": "9000000/day"}, clock=clock)
    client, call = connect(answer, limiter), CALL | {"background": True, "stream": True, "max_output_tokens": cap}
    client.post("/", json=call)
    assert used(limiter) == 90
    with client.stream("POST", "/", json=call) as response:
        next(response.iter_raw())
    assert used(limiter) == 90 + reserved


def test_a_model_that_wrote_more_than_was_thought_possible_reserves_that_from_then_on(clock):
    def answer(request):
        reserved.append(used(limiter))
        return reply(lengths.pop(0))

    limiter, reserved, lengths = Limiter({"output_tokens": "9000000/s"}, clock=clock), [], [5] * 30 + [200_000, 5, 5]
    client = connect(answer, limiter)
    for call in [CALL] * 32 + [CALL | {"model": "llama-3.1"}]:
        client.post("/", json=call)
        clock.advance(2)
    assert reserved == [LONGEST] * 31 + [200_000, LONGEST]


@pytest.mark.parametrize(
    ("limit", "call", "cause"),
    [(LeakyBucket("30000/minute", 10**6), {}, "LeakyBucket"), ("9000000/day", {"background": True}, "background")],
)
def test_a_call_with_no_cap_that_could_not_be_settled_is_an_error(clock, limit, call, cause):
    def queued(request):
        return httpx2.Response(200, json={"status": "queued", "usage": None})

    limiter = Limiter({"output_tokens": limit}, clock=clock)
    with pytest.raises(ValueError, match=f"'output_tokens' cannot count a call with no cap .*{cause}.*max_tokens"):
        connect(queued, limiter).post("/", json=CALL | call)
    connect(queued, limiter).post("/", json=CALL | call | {"max_output_tokens": 900})
    assert used(limiter) == 900
    assert connect(queued, Limiter({"input_tokens": limit}, clock=clock)).post("/", json=CALL | call).is_success


def test_a_cap_is_not_advised_where_the_budget_is_spent(sqlite_url, clock, caplog):
    limiter = Limiter({"tokens": "20000/day"}, store=sqlite_url, name="llm", clock=clock)
    limiter.hit("k", 20_000)
    with pytest.raises(RateLimited):
        connect(lambda request: reply(90), limiter, timeout=2).post("/", json=CALL)
    assert not caplog.messages


def test_a_spent_budget_is_refused_at_once(clock):
    client = connect(lambda request: reply(19_900), Limiter({"tokens": "20000/day"}, clock=clock), timeout=60)
    client.post("/", json=CALL)
    with pytest.raises(RateLimited) as raised:
        client.post("/", json=CALL)
    assert clock.now == 0 and raised.value.decision.retry_after > 80_000


@pytest.mark.parametrize(("limit", "call"), [("200000/day", {}), ("20000/day", {"max_tokens": 5000})])
def test_a_caller_that_holds_a_response_open_can_make_another_call(clock, limit, call):
    limiter = Limiter({"tokens": limit}, clock=clock)
    client = connect(lambda request: reply(90), limiter)
    with client.stream("POST", "/", json=CALL | call) as response:
        for _ in range(3):
            client.post("/", json=CALL)
        response.read()
    assert (clock.now, used(limiter)) == (0, 400)


@pytest.mark.parametrize("pieces_read", [0, 1])
def test_a_response_that_is_left_open_with_all_of_a_long_budget_is_an_error_and_no_hang(clock, pieces_read):
    limiter = Limiter({"tokens": "20000/day"}, clock=clock)
    client = connect(lambda request: reply(90), limiter)
    with client.stream("POST", "/", json=CALL) as response:
        pieces = response.iter_raw()
        list(itertools.islice(pieces, pieces_read))
        with pytest.raises(ValueError, match="'tokens' is reserved for a response that nobody has read"):
            client.post("/", json=CALL)
        list(pieces)
    client.post("/", json=CALL)
    assert (clock.now, used(limiter)) == (30, 200)


def leave_open(client):
    return client.send(client.build_request("POST", "/", json=CALL), stream=True)


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize("period", ["minute", "day"])
def test_a_response_that_is_dropped_does_not_hold_up_the_next_call(clock, period):
    limiter = Limiter({"tokens": f"20000/{period}"}, clock=clock)
    client = connect(lambda request: reply(90), limiter, timeout=5)
    for _ in range(3):
        leave_open(client)
    client.post("/", json=CALL)
    assert (clock.now, used(limiter)) == (0, 3 * (SENT + 500) + 100)


@pytest.mark.usefixtures("no_collections")
def test_a_response_that_is_dropped_while_a_call_waits_lets_it_go(clock):
    async def calls():
        held = [await leave_open(client)]
        waiting = asyncio.create_task(client.post("/", json=CALL))
        await ASYNC.sleep(2.5, clock)
        held.clear()
        await waiting

    client = connect(lambda request: reply(90), Limiter({"tokens": "20000/day"}, clock=clock), httpx2.AsyncClient)
    asyncio.run(calls())
    assert 2.5 <= clock.now <= 5


def test_a_response_that_is_dropped_is_settled_though_no_call_follows(clock):
    limiter = Limiter({"tokens": "20000/day"}, clock=clock)
    leave_open(connect(lambda request: reply(90), limiter))
    gc.collect()
    eventually(lambda: used(limiter) == SENT + 500)


def test_a_response_that_is_open_at_exit_is_settled(sqlite_url):
    program = f"""
import httpx2, tidegate, tidegate.clients.llm
limiter = tidegate.Limiter({{"input_tokens": "99/day", "tokens": "20000/day"}}, store={sqlite_url!r}, name="llm")
transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=iter([b""])))
client = tidegate.clients.llm.pace(httpx2.Client(transport=transport), limiter, key="k")
response = client.send(client.build_request("POST", "http://p", json={CALL!r}), stream=True)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    limits = Limiter({"input_tokens": "99/day", "tokens": "20000/day"}, store=sqlite_url, name="llm").peek("k").limits
    assert limits["input_tokens"].used == SENT and SENT + 500 <= limits["tokens"].used < 20_000


def test_a_response_that_is_left_open_holds_a_limit_of_a_minute_for_that_minute(clock):
    client = connect(lambda request: reply(90), Limiter({"tokens": SlidingLog("20000/minute")}, clock=clock))
    with client.stream("POST", "/", json=CALL):
        assert client.post("/", json=CALL).is_success and clock.now == 60


@pytest.mark.parametrize(("budget", "left_open"), [(20_000, 0), (200_000, 1)])
def test_a_call_waits_for_a_response_that_is_silent_while_it_is_read(clock, budget, left_open):
    async def thinking():
        await ASYNC.sleep(100, clock)
        yield reply(90).read()

    async def calls():
        opened = [
            await client.send(client.build_request("POST", "/", json=CALL), stream=True) for _ in range(left_open)
        ]
        await asyncio.gather(client.post("/", json=CALL), client.post("/", json=CALL))
        for response in opened:
            await response.aclose()

    limiter = Limiter({"tokens": f"{budget}/day"}, clock=clock)
    client = connect(lambda request: httpx2.Response(200, content=thinking()), limiter, httpx2.AsyncClient, adapt=False)
    asyncio.run(calls())
    assert clock.now == 200


@pytest.mark.also_on("shm", "sqlite", "postgres")
@pytest.mark.parametrize("prefetch", [0, 0.25])
def test_workers_that_share_only_a_store_keep_within_its_budget(shared_url, prefetch):
    def work(_):
        store = open_store(shared_url)
        limiter = Limiter({"tokens": "200000/day"}, store=store, name=name, on_error="raise", prefetch=prefetch)
        client = connect(answer, limiter, timeout=0.5, adapt=False)
        with suppress(RateLimited):
            while True:
                client.post("/", json=CALL)
        store.close()

    def answer(request):
        bills.append(SENT + 30_000)
        time.sleep(0.005)
        return reply(30_000)

    name, bills = uuid.uuid4().hex, []
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))
    assert 30_010 < sum(bills) < 200_000 + 30_010
    assert used(Limiter({"tokens": "200000/day"}, store=shared_url, name=name)) == sum(bills)


def test_a_busy_client_with_ample_room_still_hears_within_a_moment_that_it_has_gone(clock):
    def answer(request):
        sent.append(clock.now)
        clock.advance(0.02)
        values = {"limit": "100000", "remaining": "99999" if len(sent) < 3 else "0", "reset": "100000s"}
        return httpx2.Response(200, headers={f"x-ratelimit-{name}-requests": each for name, each in values.items()})

    sent = []
    client = connect(answer, Limiter("1000/s", clock=clock))
    while clock.now < 0.5:
        client.post("/", json=CALL)
        clock.advance(0.001)
    assert len([each for each in sent if each < 0.5]) <= 7


def test_a_call_goes_when_another_process_settles(redis_url):
    def slowly(request):
        arrived.set()
        assert may_end.wait(30)
        return reply(90)

    name, arrived, may_end = uuid.uuid4().hex, threading.Event(), threading.Event()
    stores = [open_store(f"{redis_url}?timeout={timeout}") for timeout in (20, 21)]
    limiters = [Limiter({"tokens": "3000/day"}, store=store, name=name) for store in stores]
    first, second = connect(slowly, limiters[0]), connect(lambda request: reply(90), limiters[1], timeout=30)
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(first.post, "/", json=CALL)]
        assert arrived.wait(30)
        calls.append(threads.submit(second.post, "/", json=CALL))
        eventually(lambda: any(each.waiting for each in status(second).values()))
        may_end.set()
        assert [call.result().status_code for call in calls] == [200, 200]
    assert used(limiters[0]) == 200
    for store in stores:
        store.close()


@pytest.mark.parametrize(("seconds", "charged"), [(1, 500), (10, 3000), (600, LONGEST)])
def test_a_call_with_no_cap_that_times_out_is_charged_what_it_had_time_to_write(clock, seconds, charged):
    def answer(request):
        clock.advance(seconds)
        raise httpx2.ReadTimeout("timed out")

    limiter = Limiter({"output_tokens": "9000000/day"}, clock=clock)
    with pytest.raises(httpx2.ReadTimeout):
        connect(answer, limiter).post("/", json=CALL)
    assert used(limiter) == charged


@pytest.mark.parametrize(
    ("call", "chunk", "charged"),
    [
        ({}, {}, 40),
        ({"reasoning_effort": "none"}, {}, 40),
        ({"thinking": {"type": "disabled"}}, {}, 40),
        ({"prompt": '"model": "gpt-5"'}, {}, 40),
        ({"reasoning_effort": "high"}, {}, 6040),
        ({"reasoning": {"effort": "low"}}, {}, 6040),
        ({"thinking": {"type": "adaptive"}}, {}, 6040),
        ({"model": "openai/o3"}, {}, 6040),
        ({"model": "my-deployment"}, {"model": "gpt-5-2025-08-07"}, 6040),
        ({"model": "gpt-5", "max_completion_tokens": 2000}, {}, 2000),
        ({"model": "gpt-5"}, {"usage": {"input_tokens": 1, "output_tokens": 900}}, 900),
    ],
)
def test_hidden_thinking_is_charged_by_the_time_before_the_first_text(clock, call, chunk, charged):
    def pieces():
        yield events({"choices": [{"delta": {"role": "assistant", "content": ""}}]})[0].encode()
        clock.advance(20)
        for piece in events(*[{"choices": [{"delta": {"content": "word"}}]} | chunk] * 40):
            yield piece.encode()
            clock.advance(1)

    limiter, headers = Limiter({"output_tokens": "9000000/day"}, clock=clock), {"content-type": "text/event-stream"}
    connect(lambda request: httpx2.Response(200, headers=headers, content=pieces()), limiter).post(
        "/", json=CALL | call
    )
    assert used(limiter) == charged


def test_a_model_that_writes_at_once_had_no_time_to_think(clock):
    body = "".join(events(*[{"choices": [{"delta": {"content": "word"}}]}] * 40))
    limiter, headers = Limiter({"output_tokens": "9000000/day"}, clock=clock), {"content-type": "text/event-stream"}
    client = connect(lambda request: httpx2.Response(200, headers=headers, content=body), limiter)
    client.post("/", json=CALL | {"model": "gpt-5"})
    assert used(limiter) == 40
