"""Model providers that enforce their limits, refuse and bill as their own pages describe.

They share no code or data with tidegate. `Provider.answer` serves a simulation, and `app` a real server.
"""

import asyncio
import base64
import gzip
import json
import math
import os
import random
import struct
import time
import zlib
from collections import defaultdict, deque
from datetime import UTC, datetime
from email.utils import formatdate
from typing import NamedTuple

from tests.support.servers import Program

BYTES_A_TOKEN = 3.8  # Not what the client assumes.
# With this environment, no SDK looks anywhere for credentials, prices or tokenizers, or sends traces.
OFFLINE = {
    **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "made-up"),
    **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
    **dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"], "false"),
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}


class Bucket:
    def __init__(self, limit, period):
        self.limit, self.period, self.used, self.time = limit, period, 0, 0

    def move_to(self, now):
        self.used, self.time = max(0, self.used - (now - self.time) * self.limit / self.period), now

    def add(self, cost):
        self.used += cost

    def wait(self, cost):
        return max(0, self.used + cost - self.limit) * self.period / self.limit

    def reset(self):
        return self.used * self.period / self.limit


class Window(Bucket):
    end = 0

    def move_to(self, now):
        self.time = now
        if now >= self.end:
            self.used = 0
            self.end = self.end + self.period if now < self.end + self.period else math.ceil(now + self.period)

    def wait(self, cost):
        return self.reset() if self.used + cost > self.limit else 0

    def reset(self):
        return self.end - self.time


class Sliding(Bucket):
    def __init__(self, limit, period):
        super().__init__(limit, period)
        self.charges = deque()

    def move_to(self, now):
        self.time = now
        while self.charges and self.charges[0][0] <= now:
            self.used -= self.charges.popleft()[1]

    def add(self, cost):
        self.used += cost
        self.charges.append((self.time + self.period, cost))

    def wait(self, cost):
        excess, until = self.used + cost - self.limit, self.time
        for end, size in self.charges:
            if excess > 0:
                excess, until = excess - size, end
        return until - self.time


class Arrival(NamedTuple):
    time: float
    caller: str
    is_admitted: bool
    tokens: int  # As counted against the limit.


class Bill(NamedTuple):
    sent: int  # Not from the cache.
    cached: int
    received: int


def go_duration(time):
    minutes, seconds = divmod(math.ceil(time * 1000) / 1000, 60)
    return f"{minutes:.0f}m{seconds:.3f}s" if minutes else f"{seconds:g}s" if seconds >= 1 else f"{seconds * 1000:g}ms"


def left(quota):
    return max(0, int(quota.limit - quota.used))


def tokens_in(value):
    if isinstance(value, str):
        return math.ceil(len(value) / BYTES_A_TOKEN)
    if isinstance(value, dict):
        return sum(tokens_in(value.get(name, [])) for name in ("content", "parts", "text"))
    return sum(map(tokens_in, value))


def events(*objects):
    return [f"data: {json.dumps(each)}\n\n" for each in objects]


class Provider:
    """A bucket for each of `limits`, by unit, for each credential and tier. It tells nothing of them.

    Above `slots` calls at once, it answers 503 or, if it `queues`, serves each in turn. `trouble(call)` may give
    another answer. `sleep` and `now` are the simulation's, or the real ones.
    """

    stream_type = "text/event-stream"
    spread = 0.3, 1.6  # Of the time that calls take, as shares of `latency`.

    def __init__(
        self, limits, period=60, latency=0.0, now=time.time, sleep=asyncio.sleep, seed=0, slots=None, queues=False
    ):
        self.period, self.latency, self.now, self.sleep = period, latency, now, sleep
        self.accounts = defaultdict(lambda: {unit: self.quota(unit, limit) for unit, limit in limits.items()})
        self.arrivals, self.bills, self.cache = [], [], set()
        self.random, self.trouble = random.Random(seed), lambda call: None
        self.free_at, self.queues = slots and [0] * slots, queues

    def quota(self, unit, limit):
        return Bucket(limit, self.period)

    def count(self, sent, most_output):
        return sent + most_output

    def headers(self, quotas):
        return {}

    def refusal(self, unit, quota, cost):
        return 429, {}, {"error": {"message": "slow down"}}

    def read(self, call):
        """The tokens of the prompt that are new, those that are cached, and the most output."""
        return tokens_in(call["messages"]), 0, call.get("max_tokens", 100)

    def reply(self, path, call, bill):
        return (anthropic_reply if path.endswith("/messages") else openai_reply)(call, bill.sent, bill.received)

    def scale(self, factor):
        for quotas in self.accounts.values():
            for quota in quotas.values():
                quota.move_to(self.now())
                quota.limit = round(quota.limit * factor)
                quota.used = min(quota.used, quota.limit)

    def arrive(self, account, caller, sent, most_output):
        """The refusal, if any, and the headers. `output_tokens` are counted as they are made."""
        quotas, now = self.accounts[account], self.now()
        costs = defaultdict(lambda: 1, tokens=self.count(sent, most_output), input_tokens=sent, output_tokens=0)
        for quota in quotas.values():
            quota.move_to(now)
        wait, unit = max(((quota.wait(costs[unit]), unit) for unit, quota in quotas.items()), default=(0, ""))
        refusal = self.refusal(unit, quotas[unit], costs[unit]) if wait else None
        for unit, quota in quotas.items() if not wait else ():
            quota.add(costs[unit])
        self.arrivals.append(Arrival(now, caller, not wait, costs["tokens" if "tokens" in quotas else "input_tokens"]))
        return refusal, {"date": formatdate(now, usegmt=True)} | self.headers(quotas)

    async def answer(self, path, request_headers, body, patience=math.inf):
        """The status, the headers and the pieces of the body. The header `x-output` says how much the model writes."""
        call = json.loads(body)
        await self.sleep(self.latency * self.random.uniform(0.01, 0.1))
        work, headers = self.latency * self.random.uniform(*self.spread), {}
        sent, cached, most_output = self.read(call)
        if not (refusal := self.trouble(call)) and self.free_at:
            queued = max(0, min(self.free_at) - self.now())
            if queued and not self.queues:
                refusal = 503, {}, {"error": {"message": "overloaded"}}
            else:
                work += queued
                self.free_at[self.free_at.index(min(self.free_at))] = self.now() + work
        account = request_headers.get("x-api-key") or request_headers.get("authorization", "").split("/")[0] or None
        account = (account, "fast") if call.get("speed") == "fast" else account
        if not refusal:
            refusal, headers = self.arrive(account, request_headers.get("x-caller", ""), sent, most_output)
        if refusal:
            await self.sleep(self.latency * 0.05)
            status, extra, error = refusal
            return status, text_headers(headers | extra, "application/json"), [json.dumps(error).encode()]
        self.cache.add(json.dumps(call.get("system")))
        await self.sleep(min(work, patience))
        if work > patience:
            raise TimeoutError
        self.bills.append(bill := Bill(sent, cached, min(most_output, int(request_headers.get("x-output", 7)))))
        if quota := self.accounts[account].get("output_tokens"):
            quota.move_to(self.now())
            quota.add(bill.received)
        kind = self.stream_type if call.get("stream") or "stream" in path.lower() else "application/json"
        pieces = [each.encode() if isinstance(each, str) else each for each in self.reply(path, call, bill)]
        return 200, text_headers(headers, kind), pieces


def text_headers(headers, content_type):
    return {name: str(value) for name, value in headers.items()} | {"content-type": content_type}


class GitHub(Provider):
    def quota(self, unit, limit):
        return Window(limit, self.period)

    def headers(self, quotas):
        (quota,) = quotas.values()
        values = {"limit": quota.limit, "remaining": left(quota), "reset": quota.end, "resource": "core"}
        return {f"x-ratelimit-{name}": value for name, value in values.items()}


class OpenAI(Provider):
    """developers.openai.com/api/docs/guides/rate-limits"""

    def count(self, sent, most_output):
        return max(sent, most_output)

    def headers(self, quotas):
        return {
            f"x-ratelimit-{name}-{unit}": value
            for unit, quota in quotas.items()
            for name, value in [
                ("limit", quota.limit),
                ("remaining", left(quota)),
                ("reset", go_duration(quota.reset())),
            ]
        }

    def refusal(self, unit, quota, cost):
        figures, wait = f"for m on {unit} per min: Limit {quota.limit}, Requested {cost}.", quota.wait(cost)
        error = {"message": f"Request too large {figures}", "type": unit, "code": "rate_limit_exceeded"}
        if cost > quota.limit:
            return 429, {}, {"error": error}
        error["message"] = f"Rate limit reached {figures} Please try again in {go_duration(wait)}."
        return 429, {"retry-after": math.ceil(wait), "retry-after-ms": math.ceil(wait * 1000)}, {"error": error}


class Azure(Provider):
    """learn.microsoft.com/azure/ai-services/openai/how-to/quota: tokens by the minute, and requests by ten seconds."""

    def quota(self, unit, limit):
        quota = Window(limit, self.period) if unit == "tokens" else Window(limit // 6, self.period / 6)
        quota.end = math.ceil(self.now() + quota.period * 0.4)  # Its minute did not begin with our first call.
        return quota

    def headers(self, quotas):
        limits = {unit: quota.limit * (1 if unit == "tokens" else 6) for unit, quota in quotas.items()}
        headers = {f"x-ratelimit-limit-{unit}": limit for unit, limit in limits.items()}
        return headers | {f"x-ratelimit-remaining-{unit}": left(quota) for unit, quota in quotas.items()}

    def refusal(self, unit, quota, cost):
        wait = math.ceil(quota.wait(cost))
        return 429, {"retry-after": wait}, {"error": {"code": "429", "message": f"Please retry after {wait} seconds."}}


class Groq(OpenAI):
    """console.groq.com/docs/rate-limits: the headers for `requests` are of the day, and none shows `minute`."""

    count = Provider.count

    def quota(self, unit, limit):
        return Bucket(limit, 86_400 if unit == "requests" else self.period)

    def headers(self, quotas):
        return super().headers({unit: quota for unit, quota in quotas.items() if unit != "minute"})

    def refusal(self, unit, quota, cost):
        status, headers, error = super().refusal(unit, quota, cost)
        return (status, {"retry-after": headers["retry-after"]}, error) if headers else (413, {}, error)

    def reply(self, path, call, bill):
        *pieces, last = openai_reply(call, bill.sent, bill.received)
        usage = {"prompt_tokens": bill.sent, "completion_tokens": bill.received, "total_tokens": sum(bill)}
        return [*pieces, *events({"choices": [], "x_groq": {"usage": usage}}), last] if pieces else [last]


class Anthropic(Provider):
    """platform.claude.com/docs/en/api/rate-limits: neither cache reads nor `max_tokens` count."""

    def read(self, call):
        sent, system = tokens_in(call["messages"]), tokens_in(call.get("system", []))
        is_hit = "cache_control" in json.dumps(call.get("system")) and json.dumps(call["system"]) in self.cache
        return sent + system * (not is_hit), system * is_hit, call["max_tokens"]

    def headers(self, quotas):
        figures = {unit: (quota.limit, left(quota), quota.time + quota.reset()) for unit, quota in quotas.items()}
        if both := [each for unit, each in figures.items() if unit != "requests"]:
            limits, lefts, resets = zip(*both, strict=True)
            figures["tokens"] = sum(limits), sum(lefts), max(resets)
        headers = {}
        for unit, (limit, remaining, reset) in figures.items():
            values = {"limit": limit, "remaining": round(remaining, 0 if unit == "requests" else -3)}
            values["reset"] = datetime.fromtimestamp(math.ceil(reset), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            headers |= {f"anthropic-ratelimit-{unit.replace('_', '-')}-{name}": each for name, each in values.items()}
        return headers

    def refusal(self, unit, quota, cost):
        error = {"type": "rate_limit_error", "message": f"This request would exceed {quota.limit:,} {unit} a minute."}
        return 429, {"retry-after": math.ceil(quota.wait(cost))}, {"type": "error", "error": error}

    def reply(self, path, call, bill):
        return anthropic_reply(call, bill.sent, bill.received, bill.cached)


class Gemini(Provider):
    """ai.google.dev/gemini-api/docs/rate-limits: requests and input by the minute, with the pause only in the body."""

    def quota(self, unit, limit):
        return Window(limit, self.period)

    def read(self, call):
        return tokens_in(call["contents"]), 0, call.get("generationConfig", {}).get("maxOutputTokens", 100)

    def refusal(self, unit, quota, cost):
        details = [
            {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": f"{unit}PerMinute"}]},
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{math.ceil(quota.wait(cost))}s"},
        ]
        error = {"code": 429, "message": "You exceeded your current quota.", "status": "RESOURCE_EXHAUSTED"}
        return 429, {}, {"error": error | {"details": details}}

    def reply(self, path, call, bill):
        def part(text, **counts):
            usage = {"promptTokenCount": bill.sent, "totalTokenCount": bill.sent + sum(counts.values())} | counts
            return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}], "usageMetadata": usage}

        counts = {"candidatesTokenCount": 3, "thoughtsTokenCount": bill.received - 3}
        if "stream" in path:
            return events(part("y"), part("e"), part("s", **counts))
        return [json.dumps(part("yes", **counts), indent=2)]


class Vertex(Gemini):
    """cloud.google.com/vertex-ai/generative-ai/docs/quotas: it names no pause."""

    def refusal(self, unit, quota, cost):
        message = f"Quota exceeded for aiplatform.googleapis.com/generate_content_{unit}_per_minute_per_base_model."
        return 429, {}, {"error": {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED"}}


class Bedrock(Provider):
    """docs.aws.amazon.com/bedrock/latest/userguide/quotas-token-burndown.html: no headers, and no pause."""

    stream_type = "application/vnd.amazon.eventstream"

    def read(self, call):
        settings = call.get("inferenceConfig", {})
        return tokens_in(call["messages"]), 0, call.get("max_tokens") or settings.get("maxTokens", 4096)

    def refusal(self, unit, quota, cost):
        message = f"Too many {unit}, please wait before trying again."
        return 429, {"x-amzn-errortype": "ThrottlingException"}, {"message": message}

    def reply(self, path, call, bill):
        usage = {"inputTokens": bill.sent, "outputTokens": bill.received, "totalTokens": sum(bill)}
        if path.endswith("/converse"):
            message = {"role": "assistant", "content": [{"text": "yes"}]}
            return [json.dumps({"output": {"message": message}, "stopReason": "end_turn", "usage": usage})]
        if path.endswith("/converse-stream"):
            deltas = [frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": each}}) for each in "yes"]
            return [*deltas, frame("metadata", {"usage": usage})]
        pieces = list(anthropic_reply({"model": "m", "stream": "stream" in path}, bill.sent, bill.received))
        chunks = [base64.b64encode(each.partition("data: ")[2].strip().encode()).decode() for each in pieces]
        return [frame("chunk", {"bytes": each}) for each in chunks] if "stream" in path else pieces


def frame(kind, payload):
    """A message of AWS's event stream encoding."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = "".join(f"{len(name):c}{name}\x07\x00{len(value):c}{value}" for name, value in fields.items()).encode()
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


STYLES = {"silent": Provider, "vllm": Provider} | {
    kind.__name__.lower(): kind for kind in (GitHub, OpenAI, Azure, Groq, Anthropic, Gemini, Vertex, Bedrock)
}


def openai_reply(call, sent, received):
    usage = {"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received}
    if not call.get("stream"):
        yield json.dumps(
            {"choices": [{"index": 0, "message": {"role": "assistant", "content": "yes"}}], "usage": usage}
        )
        return
    for letter in "yes":
        yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': letter}}], 'usage': None})}\n\n"
    if call.get("stream_options", {}).get("include_usage"):
        yield f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n"
    yield "data: [DONE]\n\n"


def anthropic_reply(call, sent, received, cached=0):
    prompt = {"input_tokens": sent, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
    message = {"id": "1", "type": "message", "role": "assistant", "model": call["model"], "content": []}
    if not call.get("stream"):
        usage = prompt | {"output_tokens": received}
        yield json.dumps(
            message | {"content": [{"type": "text", "text": "yes"}], "stop_reason": "end_turn", "usage": usage}
        )
        return
    events = [
        ("message_start", {"message": message | {"usage": prompt | {"output_tokens": 1}}}),
        ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
        *[("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": letter}}) for letter in "yes"],
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": received}}),
        ("message_stop", {}),
    ]
    for kind, fields in events:
        yield f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"


def app():
    """For uvicorn's --factory. PROVIDER holds the arguments. /arrivals is the log, and /scale?0.5 halves the limits."""
    arguments = json.loads(os.environ["PROVIDER"])
    provider = STYLES[arguments.pop("style")](**arguments)

    async def respond(scope, body):
        if scope["path"] == "/arrivals":
            return 200, {}, [json.dumps(provider.arrivals).encode()]
        if scope["path"] == "/scale":
            provider.scale(float(scope["query_string"]))
            return 200, {}, []
        request_headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        status, headers, pieces = await provider.answer(scope["path"], request_headers, body)
        if len(pieces) == 1 and "gzip" in request_headers.get("accept-encoding", ""):
            return status, headers | {"content-encoding": "gzip"}, [gzip.compress(pieces[0])]
        return status, headers, pieces

    async def serve(scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        status, headers, pieces = await respond(scope, body)
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})

    return serve


def server(**arguments):
    """It runs on loopback, within a `with` block."""
    words = [
        "uvicorn",
        "--factory",
        "tests.support.provider:app",
        "--port",
        "PORT",
        "--lifespan",
        "off",
        "--no-date-header",
    ]
    return Program(*words, "--no-access-log", PROVIDER=json.dumps(arguments))
