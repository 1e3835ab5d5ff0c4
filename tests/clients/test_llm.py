"""The OpenAI and Anthropic SDKs, against a provider on loopback."""

import asyncio
import base64
import json
import math
import sqlite3
from contextlib import closing

import anthropic
import httpx
import httpx2
import openai
import pytest

from tidegate import Concurrent, Limiter, open_store
from tidegate.clients import httpx as old_httpx
from tidegate.clients._tokens import UsageReader, estimate
from tidegate.clients.llm import AsyncTransport, Transport, Usage, pace

from tests.support import provider
from tests.support.servers import Site

pytestmark = pytest.mark.server


PROMPT = "x" * 380
CALL = {"model": "m", "max_tokens": 900, "messages": [{"role": "user", "content": PROMPT}]}
SENT, RECEIVED = math.ceil(len(PROMPT) / provider.BYTES_A_TOKEN), 7
SECRET = "sk-very-secret"


def openai_client(url, *arguments, max_retries=2, api_key=SECRET, **options):
    http_client = openai.DefaultHttpxClient(transport=Transport(*arguments, **options))
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=max_retries, http_client=http_client)


def with_openai(url, limiter, stream, **options):
    with openai_client(url, limiter, **options) as sdk:
        if not stream:
            return sdk.chat.completions.create(**CALL).choices[0].message.content
        chunks = sdk.chat.completions.create(**CALL, stream=True, stream_options={"include_usage": True})
        return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def with_anthropic(url, limiter, stream, **options):
    http_client = anthropic.DefaultHttpxClient(transport=Transport(limiter, **options))
    with anthropic.Anthropic(base_url=url, api_key=SECRET, http_client=http_client) as sdk:
        if not stream:
            return sdk.messages.create(**CALL).content[0].text
        with sdk.messages.stream(**CALL) as events:
            return "".join(events.text_stream)


def with_async_openai(url, limiter, stream, **options):
    async def main():
        http_client = openai.DefaultAsyncHttpxClient(transport=AsyncTransport(limiter, **options))
        async with openai.AsyncOpenAI(base_url=url, api_key=SECRET, http_client=http_client) as sdk:
            if not stream:
                return (await sdk.chat.completions.create(**CALL)).choices[0].message.content
            chunks = await sdk.chat.completions.create(**CALL, stream=True, stream_options={"include_usage": True})
            return "".join([choice.delta.content async for chunk in chunks for choice in chunk.choices])

    return asyncio.run(main())


def with_async_anthropic(url, limiter, stream, **options):
    async def main():
        http_client = anthropic.DefaultAsyncHttpxClient(transport=AsyncTransport(limiter, **options))
        async with anthropic.AsyncAnthropic(base_url=url, api_key=SECRET, http_client=http_client) as sdk:
            if not stream:
                return (await sdk.messages.create(**CALL)).content[0].text
            async with sdk.messages.stream(**CALL) as events:
                return "".join([text async for text in events.text_stream])

    return asyncio.run(main())


@pytest.fixture(params=[with_openai, with_anthropic, with_async_openai, with_async_anthropic])
def ask(request):
    return request.param


@pytest.fixture(scope="module")
def url():
    with provider.server(style="openai", limits={"requests": 10_000, "tokens": 10_000_000}, latency=0.01) as server:
        yield server.url


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def limiter(clock):
    units = dict.fromkeys(["requests", "tokens", "input_tokens", "output_tokens"], "100000/day")
    return Limiter(units | {"calls": Concurrent(2)}, clock=clock)


def used(limiter):
    return {name: status.used for name, status in limiter.peek("k").limits.items()}


def usage(sent, received, requests=1):
    tokens = {"tokens": sent + received, "input_tokens": sent, "output_tokens": received}
    return {"requests": requests, "calls": 0} | tokens


@pytest.mark.parametrize("stream", [False, True])
def test_one_line_is_enough(ask, url, stream):
    assert ask(url, None, stream) == "yes"


@pytest.mark.parametrize("stream", [False, True])
def test_the_estimate_is_settled_from_the_usage(ask, url, limiter, stream):
    assert (ask(url, limiter, stream, key="k"), used(limiter)) == ("yes", usage(SENT, RECEIVED))


def test_a_stream_with_no_usage_holds_its_estimate_and_its_lease_until_it_is_closed(url, limiter):
    estimated = usage(estimate(json.dumps(CALL).encode(), "/").input_tokens, 900)
    with openai_client(url, limiter, key="k") as sdk:
        with sdk.chat.completions.create(**CALL, stream=True) as chunks:
            next(chunks)
            assert used(limiter) == estimated | {"calls": 1}
        assert used(limiter) in [usage(estimated["input_tokens"], pieces) for pieces in (1, 2, 3)]


def test_a_stream_is_passed_on_piece_by_piece():
    pieces, made = [b"data: 1\n\n", b'data: {"usa', b'ge": {}}\n\n'], []

    def answer(request):
        return httpx2.Response(200, content=(made.append(piece) or piece for piece in pieces))

    client = httpx2.Client(transport=Transport(transport=httpx2.MockTransport(answer)))
    with client, client.stream("POST", "http://provider", json=CALL) as response:
        assert [(piece, len(made)) for piece in response.iter_bytes()] == list(zip(pieces, [1, 2, 3], strict=True))


def test_the_sdks_own_retries_are_paced_and_refused_tokens_come_back(ask, site, limiter, clock):
    reply = provider.anthropic_reply if "anthropic" in ask.__name__ else provider.openai_reply
    site.script = [(429, {"retry-after-ms": "5"}, b"{}"), (529, {"retry-after-ms": "5"}, b"{}")]
    site.script.append((200, {"content-type": "application/json"}, next(reply(CALL, 30, 4)).encode()))
    assert (ask(site.url, limiter, False, key="k"), used(limiter)) == ("yes", usage(30, 4, requests=3))
    assert clock.now >= 0.01


@pytest.mark.parametrize(
    "body", [b"\xff\xfe", b"[1]", b"[" * 100_000, b'{"model": 5}', b'{"usage": {"input_tokens": "x']
)
def test_bodies_that_cannot_be_read_are_passed_on(site, limiter, body):
    site.answer = lambda path, body: (200, {}, body)
    with httpx2.Client(transport=Transport(limiter, key="k")) as client:
        assert client.post(site.url, content=body).content == body
    assert used(limiter) == usage(0, 0)


def test_each_credential_and_model_has_a_budget_and_no_credential_is_stored(url, tmp_path, clock, caplog):
    caplog.set_level("DEBUG", "tidegate")
    limiter = Limiter({"requests": "1/hour"}, store=f"sqlite:///{tmp_path}/db", name="llm", clock=clock)
    for api_key, model, hours in [(SECRET, "a", 0), (SECRET, "b", 0), ("other", "a", 0), (SECRET, "a", 1)]:
        with openai_client(url, limiter, api_key=api_key) as sdk:
            sdk.chat.completions.create(**CALL | {"model": model})
        assert clock.now // 3600 == hours
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        stored = "".join(database.iterdump())
    assert b"127.0.0.1".hex().upper() in stored
    assert SECRET not in stored + caplog.text
    assert SECRET.encode().hex().upper() not in stored


def test_an_estimate_of_ones_own(site, limiter):
    with httpx2.Client(transport=Transport(limiter, key="k", cost=lambda request: {"input_tokens": 55})) as client:
        client.post(site.url, json=CALL)
    assert used(limiter) == usage(55, 900)


def test_a_limit_with_an_unknown_name_is_an_error(site):
    with pytest.raises(ValueError, match="'tpm' would be charged 1 for each call"):
        Transport(Limiter({"tpm": "1000/minute"}))
    with pytest.raises(ValueError, match="'tpm' would be charged 1 for each call"):
        Transport(Limiter({"tpm": "1000/minute", "images": "5/minute"}), cost={"images": 2})
    transport = Transport(Limiter({"tpm": "1000/minute"}), cost=lambda request: {"input_tokens": 5})
    with httpx2.Client(transport=transport) as client, pytest.raises(ValueError, match="'tpm' would be charged 1"):
        client.post(site.url, json=CALL)


def test_requests_signed_for_aws_share_the_budget_of_their_access_key(site, clock):
    with httpx2.Client(transport=Transport(Limiter({"requests": "1/hour"}, clock=clock))) as client:
        for access_key, signature, hours in [("A", 1, 0), ("B", 2, 0), ("A", 3, 1)]:
            signed = f"AWS4-HMAC-SHA256 Credential={access_key}/20261226/us-east-1/bedrock, Signature={signature}"
            client.post(site.url, json=CALL, headers={"Authorization": signed})
            assert clock.now // 3600 == hours


@pytest.mark.parametrize("is_async", [False, True])
def test_the_usage_is_read_from_a_body_taken_in_chunks(url, limiter, is_async):
    async def read_async():
        client = httpx2.AsyncClient(transport=AsyncTransport(limiter, key="k"))
        async with client, client.stream("POST", f"{url}/chat/completions", json=CALL) as response:
            return [chunk async for chunk in response.aiter_bytes(4096)]

    def read():
        client = httpx2.Client(transport=Transport(limiter, key="k"))
        with client, client.stream("POST", f"{url}/chat/completions", json=CALL) as response:
            return list(response.iter_bytes(4096))

    (chunk,) = asyncio.run(read_async()) if is_async else read()
    assert json.loads(chunk)["usage"] and used(limiter) == usage(SENT, RECEIVED)


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/v1/projects/p/locations/l/publishers/anthropic/models/large:rawPredict", "large"),
        ("/model/large/invoke", "large"),
        (
            "/model/arn:aws:bedrock:r:1:profile/large/invoke",
            "arn:aws:bedrock:r:1:profile/large",
        ),
        ("/openai/deployments/large/chat/completions", "large"),
        ("/v1/chat/completions", ""),
    ],
)
def test_a_call_whose_body_names_no_model_is_still_estimated(path, model):
    assert estimate(json.dumps({"prompt": "x" * 40, "max_tokens": 9}).encode(), path)[:3] == (model, 10, 9)


def test_the_wrong_transport_names_the_right_one(url):
    with pytest.raises(TypeError, match=r"use tidegate\.clients\.httpx$"):
        Transport(transport=httpx.MockTransport(None))
    with pytest.raises(TypeError, match=r"tidegate\.clients\.llm for the OpenAI and Anthropic SDKs"):
        old_httpx.Transport(Limiter("1/s"), transport=httpx2.MockTransport(None))
    http_client = openai.DefaultHttpxClient(transport=old_httpx.Transport(Limiter("1/s")))
    sdk = openai.OpenAI(base_url=url, api_key=SECRET, max_retries=0, http_client=http_client)
    with sdk, pytest.raises((TypeError, openai.APIConnectionError)) as raised:
        sdk.chat.completions.create(**CALL)
    assert "tidegate.clients.llm" in str(raised.value.__cause__ or raised.value)


@pytest.mark.parametrize(
    ("path", "call", "expected"),
    [
        ("/v1/responses", {"input": "x" * 40, "instructions": "x" * 40, "max_output_tokens": 9}, (20, 9)),
        ("/v1/chat/completions", {"prompt": "字" * 40, "max_completion_tokens": 9, "n": 3}, (30, 27)),
        ("/v1/chat/completions", {"prompt": "data:image/png;base64," + "x" * 10**6}, (1500, None)),
        ("/v1/embeddings", {"input": ["x" * 40, [1, 2, 3]]}, (13, 0)),
        ("/v1/completions", {"prompt": ["x" * 40] * 2, "max_tokens": 9, "n": 2, "best_of": 5}, (20, 90)),
        ("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 9.0, "max_completion_tokens": 4}, (3, 9)),
        (
            "/models/m:generateContent",
            {"contents": "x" * 40, "generationConfig": {"maxOutputTokens": 9, "candidateCount": 2}},
            (14, 18),
        ),
        ("/model/m/invoke", {"prompt": "x" * 40, "max_gen_len": 9}, (10, 9)),
        ("/api/chat", {"messages": ["x" * 40], "options": {"num_predict": 9}}, (12, 9)),
    ],
)
def test_estimates(path, call, expected):
    assert estimate(json.dumps(call | {"model": "m"}).encode(), path)[1:3] == expected


BINARY = base64.b64encode(bytes(range(250)) * 3000).decode()


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, 1500),
        ({"type": "input_image", "image_url": "https://example.com/a.png"}, 1500),
        ({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}, 1500),
        ({"type": "document", "source": {"type": "file", "file_id": "file_1"}}, 1500),
        ({"fileData": {"fileUri": "gs://bucket/a.pdf", "mimeType": "application/pdf"}}, 1500),
        ({"type": "file", "file": {"file_data": BINARY}}, 1500),
        ({"inlineData": {"data": BINARY, "mimeType": "image/png"}}, 1500),
        ({"image": {"format": "png", "source": {"bytes": BINARY}}}, 1500),
        ({"picture": BINARY}, 1500),
        ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "x" * 400_000}}, 100_000),
        ({"document": {"format": "txt", "source": {"bytes": "x" * 400_000}}}, 100_000),
        ({"type": "text", "text": "ACGT" * 100_000}, 100_000),
    ],
    ids=lambda each: str(each)[:60],
)
def test_an_attachment_is_judged_by_its_kind_and_not_by_how_it_is_sent(part, tokens):
    call = {"model": "m", "messages": [{"content": [part]}]}
    assert tokens <= estimate(json.dumps(call).encode(), "/").input_tokens <= tokens + 20


def answering(body, limiter, content_type="application/json", library=httpx2, **options):
    def answer(request):
        return library.Response(200, headers={"content-type": content_type}, stream=library.ByteStream(body.encode()))

    return pace(
        library.Client(transport=library.MockTransport(answer), base_url="http://p"), limiter, key="k", **options
    )


COMPACTED = [{"input_tokens": 180_000, "output_tokens": 3500}, {"input_tokens": 2000, "output_tokens": 100}]
USAGES = [
    ({"prompt_tokens": 20, "completion_tokens": 198, "total_tokens": 623}, (20, 0, 603, 0)),
    ({"input_tokens": 2000, "output_tokens": 100, "iterations": COMPACTED}, (182_000, 0, 3600, 0)),
    ({"prompt_tokens": 90, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 64}}, (26, 64, 5, 0)),
    ({"input_tokens": 90, "output_tokens": 5, "input_tokens_details": {"cache_write_tokens": 64}}, (90, 0, 5, 64)),
    (
        {"input_tokens": 9, "cache_creation_input_tokens": 70, "cache_read_input_tokens": 50, "output_tokens": 5},
        (79, 50, 5, 70),
    ),
    ({"inputTokens": 9, "cacheReadInputTokens": 50, "outputTokens": 5, "totalTokens": 64}, (9, 50, 5, 0)),
    (
        {"promptTokenCount": 90, "cachedContentTokenCount": 60, "toolUsePromptTokenCount": 7, "totalTokenCount": 110},
        (37, 60, 13, 0),
    ),
    ({"total_input_tokens": 9, "total_output_tokens": 5, "total_tokens": 20}, (9, 0, 11, 0)),
]


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize(("stated", "expected"), USAGES)
def test_what_is_priced_is_the_whole_bill(library, stated, expected):
    def price(model, usage):
        return prices.append((model, usage)) or sum(usage[:3])

    prices, limiter = [], Limiter({"spend_a_day": "1000000/day", "tokens": "1000000/day"})
    made_up = {"content": [{"type": "tool_use", "input": {"usage": {"input_tokens": 999_999}}}]}
    answering(json.dumps(made_up | {"usage": stated}), limiter, library=library, price=price).post("/", json=CALL)
    assert prices[1:] == [("m", expected)]
    assert used(limiter) == dict.fromkeys(["spend_a_day", "tokens"], sum(expected[:3]))


@pytest.mark.parametrize(("pieces", "bound"), [(6000, {}), (10, {"max_tokens": 4096})])
def test_a_stream_with_no_usage_is_settled_from_its_text(limiter, pieces, bound):
    body = "".join(provider.events(*[{"choices": [{"delta": {"content": "word"}}]}] * pieces))
    answering(body, limiter, "text/event-stream").post("/", json={"model": "m", "prompt": "x" * 40} | bound)
    assert used(limiter) == usage(10, pieces)


def test_work_that_goes_on_in_the_background_keeps_its_estimate(limiter):
    body = json.dumps({"status": "queued", "usage": None, "output": [{"text": "so far"}]})
    answering(body, limiter).post("/v1/responses", json={"model": "m", "input": "x" * 40, "max_output_tokens": 900})
    assert used(limiter) == usage(10, 900)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/audio/transcriptions", {"files": {"file": b"sound"}}),
        ("/v1/batches", {"json": {"input_file_id": "1"}}),
        ("/v1/chat/completions", {"content": b"\x1f\x8b"}),
    ],
)
def test_a_call_that_cannot_be_counted_is_an_error_under_a_limit_on_tokens_or_spend(limiter, path, body):
    for each in (limiter, Limiter({"spend": "9/day"})):
        with pytest.raises(ValueError, match=f"cannot count a call to '{path}'.* give cost="):
            answering("{}", each, price=lambda model, usage: 1).post(path, **body)
    assert answering("{}", Limiter("5/s")).post(path, **body).is_success
    assert answering("{}", limiter, cost={"input_tokens": 70, "output_tokens": 30}).post(path, **body).is_success
    assert used(limiter) == usage(70, 30)


def test_what_is_not_a_call_to_a_model_costs_no_tokens(limiter):
    client = answering(json.dumps({"usage": {"input_tokens": 70}}), limiter)
    client.get("/v1/responses/1")
    client.post("/v1/messages/count_tokens", json=CALL)
    client.post("/v1/models/m:computeTokens", json={"contents": "hi"})
    client.post("/v1/files", files={"file": b"text"})
    assert used(limiter) == usage(0, 0, requests=4)


def test_money_needs_a_price_in_whole_units():
    limiter = Limiter({"spend": "9/day", "calls": Concurrent(1)})
    with pytest.raises(ValueError, match="'spend' counts money; give price="):
        Transport(limiter)
    with pytest.raises(TypeError, match="no option 'price'"):
        old_httpx.Transport(limiter, price=len)
    client = answering('{"usage": {"input_tokens": 3}}', limiter, price=lambda model, usage: 2 if usage[2] else 0.5)
    with pytest.raises(TypeError, match="what price returns must be a whole number"):
        client.post("/", json=CALL)
    assert used(limiter) == {"spend": 2, "calls": 0}
    answering('{"usage": {"input_tokens": 3}}', limiter, cost={"spend": 4}).post("/", json=CALL)
    assert used(limiter) == {"spend": 6, "calls": 0}


@pytest.mark.parametrize("cap", [900, None])
def test_a_call_makes_two_visits(sqlite_url, monkeypatch, clock, cap):
    store, visits = open_store(sqlite_url), []
    limiter = Limiter({"tokens": "99999/day", "calls": Concurrent(2)}, store=store, name="llm", clock=clock)
    client = answering(json.dumps({"usage": USAGES[0][0]}), limiter)
    client.post("/", json=CALL)
    execute, update_blob = store.execute, store.update_blob
    monkeypatch.setattr(store, "execute", lambda *arguments: visits.append("cells") or execute(*arguments))
    monkeypatch.setattr(store, "update_blob", lambda name, *rest: visits.append(name[:6]) or update_blob(name, *rest))
    for _ in range(10):
        client.post("/", json=CALL | {"max_tokens": cap})
    assert (visits.count("cells"), visits.count("client")) == (20, 0)
    assert used(limiter) == {"tokens": 11 * 623, "calls": 0}
    store.close()


@pytest.mark.parametrize("reply", [provider.openai_reply, provider.anthropic_reply])
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_the_usage_is_found_however_a_stream_is_cut(reply, size):
    data = "".join(reply(CALL | {"stream": True, "stream_options": {"include_usage": True}}, 30, 4)).encode()
    reader = UsageReader({"content-type": "text/event-stream"})
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size], 0)
    assert reader.usage(Usage(0, 0, 0)) == (30, 0, 4, 0)
