"""Each provider's real SDK, joined in process to a provider of `provider.py`, with made-up keys and a manual clock."""

import asyncio
import io
import math
import types
from unittest import mock

import anthropic
import boto3
import botocore.config
import botocore.exceptions
import groq
import httpx
import httpx2
import openai
import urllib3
from botocore.awsrequest import AWSResponse
from google import genai
from google.oauth2.credentials import Credentials

from tidegate import ManualClock
from tidegate._runtime.runtime import ASYNC, BLOCKING, run_sync
from tidegate.clients import boto3 as for_boto3
from tidegate.clients import llm

from tests.support.provider import BYTES_A_TOKEN, OFFLINE, STYLES

START = 1_798_218_000.3
URL = "http://127.0.0.1:9"  # Nothing connects to it.
FAILURES = (openai.APIError, anthropic.APIError, groq.APIError, genai.errors.APIError, botocore.exceptions.ClientError)


class Pieces(httpx.SyncByteStream, httpx.AsyncByteStream, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, pieces):
        self.pieces = pieces

    def __iter__(self):
        return iter(self.pieces)

    def __aiter__(self):
        self.rest = iter(self.pieces)
        return self

    async def __anext__(self):
        if (piece := next(self.rest, None)) is None:
            raise StopAsyncIteration
        return piece


class World:
    """A provider, and the clock that it, tidegate and the SDKs' retries all go by. Use it inside `isolated`."""

    def __init__(self, monkeypatch, clock: ManualClock, style, limits, is_async=True, patience=math.inf, **settings):
        self.clock, self.style, self.is_async, self.patience = clock, style, is_async, patience
        self.runtime = ASYNC if is_async else BLOCKING
        clock.set(START)
        self.provider = STYLES[style](limits, now=lambda: clock.now, sleep=self.sleep, **{"latency": 2} | settings)
        self.provider.spread = 0.9, 1  # So that two runs differ little by chance.
        self.sent = []  # When each request went.
        self.sleep_blocking = lambda seconds: run_sync(BLOCKING.sleep(seconds, clock))
        for name, value in OFFLINE.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("tidegate.clients._hints.time", types.SimpleNamespace(time=lambda: clock.now))
        monkeypatch.setattr("time.sleep", self.sleep_blocking)
        monkeypatch.setattr("anyio.sleep", self.sleep)
        monkeypatch.setattr("asyncio.sleep", self.sleep)

    async def sleep(self, seconds):
        await self.runtime.sleep(seconds, self.clock)

    def http_client(self, library=httpx2):
        async def answer(request):
            self.sent.append(self.clock.now - START)
            try:
                parts = await self.provider.answer(request.url.path, request.headers, request.content, self.patience)
            except TimeoutError:
                raise library.ReadTimeout("timed out") from None
            return library.Response(parts[0], headers=parts[1], stream=Pieces(parts[2]))

        if self.is_async:
            return library.AsyncClient(transport=library.MockTransport(answer))
        return library.Client(transport=library.MockTransport(lambda request: run_sync(answer(request))))

    def sdk(self, is_paced=True, limiter=None, **options):
        kind = {"anthropic": AnthropicSdk, "gemini": GoogleSdk, "vertex": GoogleSdk, "bedrock": BotoSdk}
        module = for_boto3 if self.style == "bedrock" else llm
        pace = (lambda client: module.pace(client, limiter, **options)) if is_paced else (lambda client: client)
        return kind.get(self.style, OpenAiSdk)(self, pace)

    def run(self, *flows):
        async def together():
            return await asyncio.gather(*flows)

        return asyncio.run(together()) if self.is_async else [run_sync(flow) for flow in flows]

    async def keep_calling(self, sdk, seconds, **call):
        """How many calls were served in that time, and how many lost."""
        served = lost = 0
        while self.clock.now < START + seconds:
            try:
                assert await sdk.ask(**call) == "yes"
                served += self.clock.now < START + seconds
            except FAILURES:
                lost += 1
        return served, lost

    def job(self, sdk, seconds, callers=8, **call):
        results = self.run(*[self.keep_calling(sdk, seconds, **call) for _ in range(callers if self.is_async else 1)])
        return tuple(map(sum, zip(*results, strict=True)))


class Sdk:
    def __init__(self, world, pace):
        self.world = world
        self.client = self.connect(pace)
        # Or the first call would look it up in a thread, while the others moved the clock.
        self.client._platform = "Linux"

    async def result(self, returned):
        return await self.world.runtime.result_of(returned)

    async def all_of(self, stream):
        return [each async for each in stream] if self.world.is_async else list(stream)

    async def ask(self, size=1000, most=100, stream=False, **extra):
        return await self.send("x" * int(size * BYTES_A_TOKEN), most, stream, **extra)


class OpenAiSdk(Sdk):
    def connect(self, pace):
        style, prefix = self.world.style, "Async" * self.world.is_async
        settings = {
            "api_key": "made-up",
            "timeout": min(self.world.patience, 600),
            "http_client": pace(self.world.http_client(httpx if style == "groq" else httpx2)),
        }
        if style == "azure":
            return getattr(openai, f"{prefix}AzureOpenAI")(azure_endpoint=URL, api_version="2026-01-01", **settings)
        kind = getattr(groq, f"{prefix}Groq") if style == "groq" else getattr(openai, f"{prefix}OpenAI")
        return kind(base_url=URL, **settings)

    async def send(self, prompt, most, stream, model="m", **extra):
        call = {"model": model, "max_tokens": most, "messages": [{"role": "user", "content": prompt}]}
        if stream and self.world.style != "groq":
            extra = {"stream_options": {"include_usage": True}} | extra
        reply = await self.result(self.client.chat.completions.create(**call, stream=stream, **extra))
        if not stream:
            return reply.choices[0].message.content
        return "".join(choice.delta.content for chunk in await self.all_of(reply) for choice in chunk.choices)


class AnthropicSdk(Sdk):
    def connect(self, pace):
        kind = anthropic.AsyncAnthropic if self.world.is_async else anthropic.Anthropic
        return kind(base_url=URL, api_key="made-up", timeout=3600, http_client=pace(self.world.http_client()))

    async def send(self, prompt, most, stream, **extra):
        call = {"model": "m", "max_tokens": most, "messages": [{"role": "user", "content": prompt}]}
        reply = await self.result(self.client.messages.create(**call, stream=stream, **extra))
        if not stream:
            return reply.content[0].text
        return "".join(each.delta.text for each in await self.all_of(reply) if each.type == "content_block_delta")


class GoogleSdk(Sdk):
    def connect(self, pace):
        # With both clients given, it makes none of its own.
        clients = {"httpx_client": httpx2.Client(transport=httpx2.MockTransport(None))}
        clients["httpx_async_client"] = httpx2.AsyncClient(transport=httpx2.MockTransport(None))
        clients["httpx_async_client" if self.world.is_async else "httpx_client"] = pace(self.world.http_client())
        options = {"base_url": URL, "retry_options": {"attempts": 3}} | clients
        if self.world.style == "gemini":
            return genai.Client(api_key="made-up", vertexai=False, http_options=options)
        account = {"project": "p", "location": "us-central1", "credentials": Credentials("made-up")}
        return genai.Client(vertexai=True, **account, http_options=options)

    async def send(self, prompt, most, stream):
        models = self.client.aio.models if self.world.is_async else self.client.models
        config = {"max_output_tokens": most, "automatic_function_calling": {"disable": True}}
        method = models.generate_content_stream if stream else models.generate_content
        reply = await self.result(method(model="m", contents=prompt, config=config))
        return "".join(each.text for each in await self.all_of(reply)) if stream else reply.text


class BotoSdk(Sdk):
    def connect(self, pace):
        def answer(request, **_):
            self.world.sent.append(self.world.clock.now - START)
            path = urllib3.util.parse_url(request.url).path
            body = request.body.read() if hasattr(request.body, "read") else request.body
            status, headers, pieces = run_sync(self.world.provider.answer(path, {}, body))
            raw = urllib3.HTTPResponse(io.BytesIO(b"".join(pieces)), preload_content=False)
            return AWSResponse(request.url, status, headers, raw)

        client = bedrock_client(URL)
        client.meta.events.register("before-send", answer)
        return pace(client)

    async def send(self, prompt, most, stream, model="m"):
        call = {"modelId": model, "messages": [{"role": "user", "content": [{"text": prompt}]}]}
        call["inferenceConfig"] = {"maxTokens": most}
        if not stream:
            return self.client.converse(**call)["output"]["message"]["content"][0]["text"]
        deltas = [each.get("contentBlockDelta") for each in self.client.converse_stream(**call)["stream"]]
        return "".join(each["delta"]["text"] for each in deltas if each)


def bedrock_client(url, attempts=3):
    with mock.patch.dict("os.environ", OFFLINE):
        session = boto3.Session("made-up", "made-up", region_name="us-east-1")
        config = botocore.config.Config(retries={"mode": "standard", "total_max_attempts": attempts}, proxies={})
        return session.client("bedrock-runtime", endpoint_url=url, config=config)
