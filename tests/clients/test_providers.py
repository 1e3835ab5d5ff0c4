"""Two laws, for each provider and through its own SDK: pacing never loses, and a budget is never undercounted."""

import io
import itertools
import json
import logging
import math
import pickle

import anthropic
import botocore.exceptions
import httpx2
import pytest

from tidegate import Concurrent, Limiter, RateLimited, open_store
from tidegate._runtime.runtime import ASYNC, BLOCKING
from tidegate.clients import boto3 as for_boto3
from tidegate.clients import llm, status
from tidegate.testing import isolated

from tests.support import provider
from tests.support.sdks import FAILURES, START, URL, World, bedrock_client
from tests.support.servers import free_port

pytestmark = pytest.mark.slow

LIMITS = {
    "openai": {"requests": 500, "tokens": 30_000},
    "azure": {"requests": 180, "tokens": 33_000},
    "anthropic": {"requests": 500, "input_tokens": 30_000, "output_tokens": 8000},
    "gemini": {"requests": 500, "input_tokens": 30_000},
    "vertex": {"requests": 30},
    "bedrock": {"requests": 500, "tokens": 33_000},
    "groq": {"requests": 14_400, "minute": 30, "tokens": 300_000},
    "vllm": {},
}
WAYS = [
    pytest.param(
        style, is_async, stream, marks=[pytest.mark.thorough] * (stream and not is_async and style != "bedrock")
    )
    for style, is_async, stream in itertools.product(LIMITS, [False, True], [False, True])
    if (style, is_async) != ("bedrock", True)
]


@pytest.fixture
def clock():
    with isolated() as clock:
        yield clock


@pytest.fixture
def world(monkeypatch, clock):
    return lambda style, limits=None, **settings: World(
        monkeypatch, clock, style, LIMITS[style] if limits is None else limits, **settings
    )


def both_ways(make, seconds, **call):
    """The calls served and lost by the SDK alone, and then the same with pacing."""
    return [(here := make()).job(here.sdk(is_paced), seconds, **call) for is_paced in (False, True)]


def used(limiter):
    return {name: each.used for name, each in limiter.peek("k").limits.items()}


def price(model, usage):
    return 10 * usage.input_tokens + usage.cached_tokens + 50 * usage.output_tokens


@pytest.mark.parametrize(("style", "is_async", "stream"), WAYS)
def test_pacing_serves_as_many_calls_as_the_sdk_alone(world, style, is_async, stream):
    latency = 20 if style == "vllm" else 2 if is_async else 0.5
    alone, paced = both_ways(lambda: world(style, is_async=is_async, latency=latency), 175, callers=4, stream=stream)
    assert paced[0] >= 0.95 * alone[0] > 0
    assert paced[1] <= alone[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("style", "is_async"), {each.values[:2]: None for each in WAYS})
def test_a_budget_holds_the_most_that_a_call_may_use_and_then_its_bill(world, style, is_async, stream):
    limiter = Limiter(dict.fromkeys(["tokens", "output_tokens", "spend"], "10000000/day") | {"calls": Concurrent(1)})
    here, during = world(style, is_async=is_async), []
    here.provider.trouble = lambda call: during.append(used(limiter))
    assert here.run(here.sdk(limiter=limiter, key="k", price=price).ask(most=900, stream=stream)) == ["yes"]
    assert here.provider.bills == [(1000, 0, 7)]
    assert used(limiter) == {"tokens": 1007, "output_tokens": 7, "spend": 10_350, "calls": 0}
    (reserved,) = during
    assert reserved["output_tokens"] == 900 and 1850 <= reserved["tokens"] <= 1900 and reserved["calls"] == 1
    assert reserved["spend"] == 10 * (reserved["tokens"] - 900) + 45_000


@pytest.mark.parametrize("style", ["gemini", "vertex"])
@pytest.mark.parametrize("kind", [provider.Bucket, provider.Window, provider.Sliding])
def test_a_limit_that_is_never_stated_is_used_however_it_comes_back(world, style, kind):
    """Gemini names each pause, and Vertex none."""
    here = world(style, {"requests": 40})
    here.provider.quota = lambda unit, limit: kind(limit, 60)
    served, lost = here.job(here.sdk(), 295)
    assert served >= 0.95 * 40 * (1 + 295 / 60 if kind is provider.Bucket else 5) and lost <= 0.03 * served


def test_azures_window_is_followed_where_it_states_its_end(world):
    here = world("azure", {"tokens": 33_000})
    stated = here.provider.headers
    here.provider.headers = lambda quotas: (
        stated(quotas) | {"x-ratelimit-reset-tokens": math.ceil(quotas["tokens"].reset())}
    )
    served, _ = here.job(here.sdk(), 200)
    assert served >= 0.95 * 4 * 30 and all(each.is_admitted for each in here.provider.arrivals)


def test_a_refusal_after_a_quiet_hour_does_not_set_the_pace_to_that_of_the_hour(world, clock):
    here = world("vllm", is_async=False, latency=1)
    sdk, refusals = here.sdk(), [(429, {}, {})]
    here.run(sdk.ask(), here.sleep(3600))
    here.provider.trouble = lambda call: refusals and refusals.pop()
    here.run(*[sdk.ask() for _ in range(30)])
    assert not refusals and clock.now - START < 3600 + 35


def cached(size):
    return [{"type": "text", "text": "x" * int(size * provider.BYTES_A_TOKEN), "cache_control": {"type": "ephemeral"}}]


def test_a_cached_prompt_is_as_quick_as_with_no_pacing(world):
    limits = {"requests": 1000, "input_tokens": 45_000, "output_tokens": 90_000}
    alone, paced = both_ways(lambda: world("anthropic", limits), 90, callers=4, size=10, system=cached(10_000))
    assert paced[0] >= 0.95 * alone[0] > 100 and paced[1] == 0


def test_cache_reads_are_priced_but_are_not_tokens_at_anthropic(world):
    here, limiter = world("anthropic", is_async=False), Limiter({"tokens": "99999/day", "spend": "9999999/day"})
    sdk = here.sdk(limiter=limiter, key="k", price=price)
    here.run(*[sdk.ask(size=10, system=cached(5000)) for _ in range(2)])
    assert used(limiter) == {"tokens": 5017 + 17, "spend": 50_450 + 5450}


def test_anthropic_does_not_count_max_tokens(world):
    limits = {"requests": 1000, "input_tokens": 450_000, "output_tokens": 90_000}
    alone, paced = both_ways(lambda: world("anthropic", limits), 60, callers=6, most=64_000)
    assert paced[0] >= 0.95 * alone[0] > 100


@pytest.mark.parametrize(("style", "most", "each"), [("openai", 900, 1000), ("azure", 500, 1500)])
def test_all_of_a_limit_on_tokens_is_used(world, style, most, each):
    here = world(style, {"requests": 6000, "tokens": 60_000})
    here.job(here.sdk(), 205, most=most)
    served = sum(each.is_admitted and each.time < START + 205 for each in here.provider.arrivals)
    minutes = 1 + 205 / 60 if style == "openai" else 4  # A full bucket and its refill, or the windows that have begun.
    assert served * each >= 0.95 * 60_000 * minutes
    assert sum(not each.is_admitted for each in here.provider.arrivals) <= 0.1 * served


def error(code="", message="", **fields):
    return {"error": {"code": code, "message": message} | fields}


PER_DAY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}, {"retryDelay": "45s"}]
INCURABLE = [
    ("openai", {}, error("insufficient_quota")),
    ("openai", {}, error("project_spend_limit_exceeded")),
    ("openai", {}, error("resource_unavailable", "Resource Unavailable")),
    ("openai", {"retry-after": 86_400}, error("rate_limit_exceeded")),
    ("vllm", {}, error(message="Your team has used all available credits.")),
    ("azure", {"retry-after": 86_400}, error("429")),
    ("anthropic", {}, error(details={"error_code": "enforced_spend_limit_reached"})),
    ("anthropic", {"retry-after": 86_400}, error()),
    ("groq", {}, error(message="Rate limit reached on tokens per day (TPD). Please try again in 7h12m3.5s.")),
    ("gemini", {}, error(429, details=PER_DAY)),
    ("gemini", {}, error(429, "Quota exceeded for metric: requests, limit: 0, model: m. Please retry in 45.5s.")),
    ("bedrock", {"x-amzn-errortype": "ThrottlingException"}, {"message": "Too many tokens per day, please wait."}),
]


@pytest.mark.parametrize(("style", "headers", "body"), INCURABLE)
def test_a_refusal_that_waiting_cannot_cure_is_raised_at_once_and_slows_nothing(world, clock, style, headers, body):
    here = world(style, {}, is_async=False, latency=0.1)
    sdk, here.provider.trouble = here.sdk(), lambda call: (429, headers, body)
    for _ in range(5):
        with pytest.raises(FAILURES):
            here.run(sdk.ask())
    # Google's SDK has no way to be told, so it makes the retries that it was asked to.
    assert len(here.sent) == (15 if style == "gemini" else 5)
    assert clock.now < START + (30 if style == "gemini" else 1)
    here.provider.trouble, topped_up = lambda call: None, clock.now
    here.run(*[sdk.ask() for _ in range(20)])
    assert clock.now - topped_up < 20 * 0.17


@pytest.mark.parametrize("style", ["openai", "anthropic", "groq"])
def test_a_call_that_is_larger_than_the_whole_limit_fails_at_once(world, clock, style):
    here = world(style, LIMITS[style] | ({"tokens": 30_000} if style == "groq" else {}), is_async=False, latency=0.1)
    sdk = here.sdk()
    here.run(sdk.ask(size=20_000))
    with pytest.raises(FAILURES):
        here.run(sdk.ask(size=50_000))
    here.run(sdk.ask())
    assert len(here.sent) == 3 and clock.now < START + 1


@pytest.mark.parametrize(
    ("style", "extra"), [("anthropic", {"extra_body": {"speed": "fast"}}), ("openai", {"service_tier": "flex"})]
)
@pytest.mark.parametrize("key", [None, "k"])
def test_a_tier_that_is_refused_holds_up_only_its_like(world, style, extra, key):
    here = world(style, {})
    refusal = 429, {"retry-after": 19}, error()
    here.provider.trouble = lambda call: refusal if call.keys() & {"speed", "service_tier"} else None
    sdk = here.sdk(key=key)
    (standard, _), *_ = here.run(here.keep_calling(sdk, 60), *[here.keep_calling(sdk, 60, **extra) for _ in range(3)])
    assert standard >= 27 and len(here.sent) - standard <= 12


def test_vertexs_flex_tier_is_named_in_a_header(clock):
    def answer(request):
        is_flex = "x-vertex-ai-llm-shared-request-type" in request.headers
        return httpx2.Response(429, headers={"retry-after": "19"}) if is_flex else httpx2.Response(200)

    with llm.pace(httpx2.Client(transport=httpx2.MockTransport(answer), base_url=URL)) as client:
        began, flex = clock.now, {"X-Vertex-AI-LLM-Shared-Request-Type": "flex"}
        for headers, waited in [(flex, 0), ({}, 0), (flex, 19)]:
            client.post("/models/m:generateContent", json={"contents": "hi"}, headers=headers)
            assert clock.now - began == pytest.approx(waited, abs=0.01)


@pytest.mark.parametrize(
    "message", ["Resource exhausted, please try again later.", "Resource exhausted. Please try again later."]
)
def test_a_refusal_by_vertexs_shared_pool_sets_no_pace(world, clock, message):
    here, refusals = world("vertex", {}, is_async=False, latency=0.1), [(429, {}, error(429, message))]
    sdk, here.provider.trouble = here.sdk(), lambda call: refusals and refusals.pop()
    here.run(sdk.ask())
    began = clock.now
    here.run(*[sdk.ask(size=1) for _ in range(10)])
    assert clock.now - began < 10 * 0.11


def test_models_under_one_budget_do_not_hold_each_other_up(world):
    here = world("openai", {})
    here.provider.trouble = lambda call: (429, {"retry-after": 30}, error()) if call["model"] == "busy" else None
    sdk = here.sdk(limiter=Limiter({"tokens": "9999999/day"}), key="team")
    (served, _), *_ = here.run(
        here.keep_calling(sdk, 60), *[here.keep_calling(sdk, 60, model="busy") for _ in range(2)]
    )
    assert served >= 27


def test_groqs_headers_of_the_day_do_not_explain_a_refusal_for_the_minute(world):
    def make():
        here = world("groq", {"requests": 1000, "minute": 30, "tokens": 300_000})
        quota = here.provider.accounts["Bearer made-up"]["requests"]
        quota.move_to(START)
        quota.add(905)
        return here

    alone, paced = both_ways(make, 70)
    assert paced[0] >= 0.95 * alone[0] > 50


def test_gemini_keeps_within_a_limit_on_tokens(world):
    here = world("gemini", {})
    here.job(here.sdk(limiter=Limiter({"tokens": "20000/minute"})), 55)
    assert (
        18_000
        <= sum(sum(bill) for bill, sent in zip(here.provider.bills, here.sent, strict=True) if sent < 60)
        <= 20_000
    )


def test_a_pause_that_is_only_in_the_body_is_kept(world):
    here = world("gemini", {"requests": 1}, is_async=False, latency=0.1)
    sdk = here.sdk()
    assert here.run(sdk.ask(), sdk.ask()) == ["yes", "yes"]
    assert len(here.sent) == 3 and 60 < here.sent[2] < 62


def process(here, monkeypatch, url):
    """A client with a connection of its own, as in another process."""
    monkeypatch.setattr("tidegate._limiter.placement.sandbox", None)
    monkeypatch.setattr(ASYNC, "in_thread", BLOCKING.in_thread)
    limiter = Limiter("1000/s", store=open_store(url), name=f"llm-{id(here)}", clock=here.clock, on_error="raise")
    return here.sdk(limiter=limiter)


@pytest.mark.also_on("shm", "sqlite")
@pytest.mark.parametrize("style", ["openai", "anthropic", "gemini"])
def test_a_new_process_starts_from_what_the_others_know(world, monkeypatch, shared_url, style):
    here = world(style, is_async=False, latency=0.01)
    first = process(here, monkeypatch, shared_url)
    here.run(*[first.ask() for _ in range(29)])
    if style == "gemini":  # It learns only from a refusal.
        monkeypatch.setattr("time.sleep", lambda seconds: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            here.run(first.ask(size=5000))
    here.provider.arrivals.clear()
    here.run(process(here, monkeypatch, shared_url).ask(size=5000))
    assert [each.is_admitted for each in here.provider.arrivals] == [True]


@pytest.mark.parametrize("style", ["anthropic", "openai", "gemini", "bedrock"])
def test_the_timeout_comes_out_of_the_sdk_as_it_is(world, clock, style):
    here = world(style, is_async=False, latency=0)
    sdk = here.sdk(limiter=Limiter({"requests": "1/hour"}), timeout=1)
    here.run(sdk.ask())
    with pytest.raises(RateLimited) as raised:
        here.run(sdk.ask())
    assert clock.now == START and raised.value.decision.retry_after > 3000
    assert type(pickle.loads(pickle.dumps(raised.value))) is RateLimited


def test_a_batch_cannot_be_counted_and_is_an_error_under_a_limit_on_tokens(world):
    here = world("anthropic", is_async=False)
    with pytest.raises(ValueError, match="'tokens' cannot count a call to '/v1/messages/batches'"):
        here.sdk(limiter=Limiter({"tokens": "9/day"})).client.messages.batches.create(requests=[])
    assert not here.sent


def test_the_form_that_the_docs_show_keeps_the_sdks_socket_options():
    with anthropic.DefaultHttpxClient(trust_env=False) as client:
        options = client._transport._pool._socket_options
        paced = llm.pace(client)._transport_for_url(httpx2.URL(URL))
        assert options and paced._route(httpx2.URL(URL))._pool._socket_options == options


def test_status_tells_what_is_learned_and_why_calls_wait(world, caplog):
    caplog.set_level(logging.DEBUG, "tidegate")
    here, seen = world("openai", {"tokens": 3000}, latency=0.1), []
    sdk = here.sdk()

    async def look():
        await here.sleep(5)
        seen.append(status(sdk.client))

    here.run(sdk.ask())
    here.run(look(), *[sdk.ask() for _ in range(5)])
    ((key, found),), name = seen[0].items(), "x-ratelimit-remaining-tokens"
    assert key[::2] == ("127.0.0.1", "m") and "made-up" not in str(key) + caplog.text
    assert (found.limits, found.in_flight, found.waiting) == ({name: 3000}, 0, 3)
    assert 200 <= found.remaining[name] <= 300 and found.reason == f"too little is left of {name}"
    assert caplog.text.count(f"s: too little is left of {name}") == 3
    assert status(sdk.client)[key][3:] == (0, None)
    with pytest.raises(TypeError, match="expected a client that is paced"):
        status(here.sdk(is_paced=False).client)


ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/"


def test_each_arn_is_a_model_of_its_own(world, clock):
    here, models = world("bedrock", is_async=False, latency=0), set()
    sdk = here.sdk(limiter=Limiter({"requests": "1/hour"}), price=lambda model, usage: models.add(model) or 0)
    here.run(sdk.ask(model=f"{ARN}a"), sdk.ask(model=f"{ARN}b"))
    assert (clock.now, models) == (START, {f"{ARN}a", f"{ARN}b"})
    assert {key[2] for key in status(sdk.client)} == models


@pytest.mark.parametrize("kind", [bytes, io.BytesIO])
@pytest.mark.parametrize("stream", [False, True])
def test_a_models_own_format_on_bedrock_is_counted(world, stream, kind):
    here, limiter = world("bedrock", is_async=False), Limiter({"tokens": "9999/day", "calls": Concurrent(1)})
    client = here.sdk(limiter=limiter, key="k").client
    call = {
        "modelId": "m",
        "body": kind(json.dumps({"max_tokens": 900, "messages": [{"content": "x" * 380}]}).encode()),
    }
    if stream:
        assert len(list(client.invoke_model_with_response_stream(**call)["body"])) == 8
    else:
        assert json.load(client.invoke_model(**call)["body"])["content"][0]["text"] == "yes"
    assert used(limiter) == {"tokens": 107, "calls": 0}


def test_boto3_frees_the_lease_of_a_stream_that_is_closed_and_refunds_what_was_never_sent(world):
    here, limiter = world("bedrock", is_async=False), Limiter({"output_tokens": "9999/day", "calls": Concurrent(1)})
    call = {"modelId": "m", "messages": [], "inferenceConfig": {"maxTokens": 900}}
    stream = here.sdk(limiter=limiter, key="k").client.converse_stream(**call)["stream"]
    assert used(limiter) == {"output_tokens": 900, "calls": 1}
    stream.close()
    dead = for_boto3.pace(bedrock_client(f"http://127.0.0.1:{free_port()}", attempts=2), limiter, key="k")
    with pytest.raises(botocore.exceptions.EndpointConnectionError):
        dead.converse(**call)
    assert used(limiter) == {"output_tokens": 900, "calls": 0}
    with pytest.raises(TypeError, match="bedrock-runtime"):
        for_boto3.pace(object())


def test_a_stream_of_boto3_that_is_left_open_with_all_of_a_budget_is_an_error_and_no_hang(world, clock):
    here, limiter = world("bedrock", is_async=False, latency=0), Limiter({"output_tokens": "9999/day"})
    client, call = here.sdk(limiter=limiter, key="k").client, {"modelId": "m", "messages": []}
    stream = client.converse_stream(**call)["stream"]
    with pytest.raises(ValueError, match="nobody has read"):
        client.converse(**call)
    list(stream)
    client.converse(**call)
    assert used(limiter) == {"output_tokens": 14} and clock.now < START + 41


def test_boto3_refunds_a_call_that_could_not_be_signed(world):
    def fail(**_):
        raise botocore.exceptions.NoCredentialsError

    here, limiter = world("bedrock", is_async=False), Limiter({"tokens": "999999/day", "calls": Concurrent(1)})
    client = here.sdk(limiter=limiter, key="k").client
    client.meta.events.register("before-sign", fail)
    with pytest.raises(botocore.exceptions.NoCredentialsError):
        client.converse(modelId="m", messages=[])
    assert used(limiter) == {"tokens": 0, "calls": 0} and not here.sent
