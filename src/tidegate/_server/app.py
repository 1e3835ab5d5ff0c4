"""The decision server: an ASGI application that answers gateways and other services from a policy."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import os
from typing import Any, TypeAlias

import prometheus_client
from prometheus_client.multiprocess import MultiProcessCollector

from .._core.errors import StoreError
from .._http.addresses import Clients, UndeclaredProxy
from .._http.exchange import Exchange
from .._http.headers import Headers, Refusal, as_text, binding, retry_header
from .._http.request import PlainRequest
from .._http.request_limiter import RequestLimiter
from .._http.rule_set import RuleSet
from .._limiter.limiter import Limiter
from .._limiter.observer import Observation
from .._policy import Policy
from .._policy.fields import Table, of_kind
from .._policy.policy import PolicyLimiters
from .._runtime import background
from .._runtime.log import WarnOnce
from .._runtime.runtime import ASYNC
from .._stores.shared import availability
from ..metrics._collector import collector_in
from .launch import METRICS_VARIABLE, POLICY_VARIABLE, check_servable, on_hangup

log = logging.getLogger("tidegate")

_LARGEST_BODY = 65_536
_LOOK_EVERY = 0.5  # Seconds.
_NGINX, _ENVOY = "/auth/nginx", "/auth/envoy"
_FORWARD_AUTH = {"/auth", _NGINX}
_JSON = [(b"content-type", b"application/json")]
_METRICS = [(b"content-type", prometheus_client.CONTENT_TYPE_LATEST.encode())]

_Reply: TypeAlias = tuple[int, Headers, bytes]  # The status, the headers but for the length, and the body.


def create() -> Server:
    """Each worker calls this."""
    return Server(os.environ[POLICY_VARIABLE])


class ServedPolicy(Policy):
    def read_rules(self, old: PolicyLimiters | None) -> tuple[PolicyLimiters, RuleSet]:
        limiters, rules = super().read_rules(old)
        check_servable(rules.book)
        return limiters, rules


class Server:
    def __init__(self, path: str) -> None:
        self._meter = Meter()
        self._policy = ServedPolicy.load(path, observer=self._meter.observe)
        self._limiter = RequestLimiter(self._policy, {})
        self._warn_of_address = WarnOnce()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        path = scope["path"]
        try:
            if path in _FORWARD_AUTH or path.startswith(_ENVOY):
                status, headers, body = await self._forward_auth(scope, path)
            else:
                status, headers, body = await self._route(scope, receive)
        except (NotForwarded, UndeclaredProxy) as error:  # Not a 500, for which a gateway may let the request pass.
            status, headers, body = _error(400, str(error))
        except StoreError:  # The store has logged why, or will at the next call.
            status, headers, body = _error(503, "the store is unavailable")
        length = b"content-length", b"%d" % len(body)
        await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
        await send({"type": "http.response.body", "body": body})

    def pass_at_once(self, scope: dict[str, Any]) -> Headers | None:
        """The headers with which forward-auth is granted. With None, nothing has been charged."""
        exchange = Exchange()
        try:
            if self._limiter.pass_at_once(GatewayRequest(scope, is_from_envoy=False), exchange):
                return exchange.with_headers(())
        except (NotForwarded, UndeclaredProxy):
            pass
        return None

    async def _forward_auth(self, scope: dict[str, Any], path: str) -> _Reply:
        request, exchange = GatewayRequest(scope, path not in _FORWARD_AUTH), Exchange()
        clients = self._policy.current().clients
        if not ((gateway := clients.parse(request.peer)).is_proxy and request.header(clients.header)):
            clients.warn_of_proxy(gateway)
        if not (refusal := await self._limiter.check(ASYNC, request, exchange)):
            return 200, exchange.with_headers(()), b""
        own = [(name, value) for name, value in refusal.headers if name != b"content-length"]
        is_for_nginx = refusal.status == 429 and path == _NGINX  # It turns any refusal but a 401 or 403 into a 500.
        return 403 if is_for_nginx else refusal.status, own + exchange.headers(), refusal.body

    async def _route(self, scope: dict[str, Any], receive: Any) -> _Reply:
        match scope["path"]:
            case "/check" if any(name == b"origin" for name, _ in scope["headers"]):
                return _error(403, "a call with an Origin may come from any web page; leave that header out")
            case "/check" if scope["method"] == "POST":
                return await self._check(receive)
            case "/check":
                return _error(405, "use POST", (b"allow", b"POST"))
            case "/healthz":
                return 200, _JSON, b'{"ok": true}'
            case "/readyz":
                return await self._readiness()
            case "/metrics":
                return 200, _METRICS, self._meter.exposition()
        return _error(404, "the paths are /auth, /auth/nginx, /auth/envoy, /check, /healthz, /readyz and /metrics")

    async def _check(self, receive: Any) -> _Reply:
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
            if len(body) > _LARGEST_BODY:
                return _error(413, f"the body can have at most {_LARGEST_BODY:,} bytes")
        rules = self._policy.current()
        try:
            request = _described(rules.clients, json.loads(body))
        except (ValueError, RecursionError) as error:
            return _error(400, str(error))
        if not request.peer and self._warn_of_address.is_armed and rules.uses("ip"):
            self._warn_of_address(
                'a call to /check had no "address", and all such calls share one budget; send the client\'s'
            )
        exchange = Exchange()
        refusal = await self._limiter.check(ASYNC, request, exchange, wait=False)
        return 200, _JSON, json.dumps(_verdict(exchange, refusal)).encode()

    async def _readiness(self) -> _Reply:
        """A hit that costs nothing goes through the same locks and permissions as any other."""
        self._policy.current()
        store, status = self._policy.limiters.placement.store, self._policy.status
        try:
            await Limiter({"~ready": "1/s"}, store=store, name=status.name, on_error="raise").hit_async(cost=0)
            problems = [f"{label} is unavailable" for label, is_up in availability().items() if not is_up]
        except StoreError as error:
            problems = [str(error)]
        answer = {"ok": not problems, "policy": status.name, "version": status.version}
        answer |= {"reload_failed": status.has_failed, "problems": problems}
        return 503 if problems else 200, _JSON, json.dumps(answer).encode()

    async def _live(self, receive: Any, send: Any) -> None:
        await receive()
        on_hangup(self._policy.reload)
        self._meter.collector.start_thread()
        following = asyncio.create_task(self._follow_policy())
        name, version, *_ = self._policy.status
        fields = {"event": "loaded", "policy": name, "version": version}
        log.info("serving the policy %r at version %s", name, version, extra=fields)
        await send({"type": "lifespan.startup.complete"})
        await receive()
        following.cancel()
        background.finish()
        await send({"type": "lifespan.shutdown.complete"})

    async def _follow_policy(self) -> None:
        """A policy looks at its file only when it is asked, and an idle server must report a broken one too."""
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            self._policy.current()


def _error(status: int, detail: str, *headers: tuple[bytes, bytes]) -> _Reply:
    return status, [*_JSON, *headers], json.dumps({"status": status, "detail": detail}).encode()


def _described(clients: Clients, data: object) -> PlainRequest:
    """From the JSON of `POST /check`."""
    table = Table(data, ["address", "method", "path", "host", "headers"])
    headers = table.get(
        "headers", lambda given: {name.lower(): of_kind(given[name], str) for name in of_kind(given, dict)}, {}
    )
    headers["host"] = table.of("host", str, headers.get("host", ""))
    address = table.of("address", str, "")
    if address and (len(address) > 100 or clients.parse(address).ip is None):
        raise ValueError("address: it is not an IP address")
    return PlainRequest(address, table.of("method", str, "GET"), table.of("path", str, "/"), headers)


def _verdict(exchange: Exchange, refusal: Refusal | None) -> dict[str, Any]:
    verdict: dict[str, Any] = {
        "allowed": not refusal,
        "status": 200,
        "rule": None,
        "remaining": None,
        "retry_after": 0,
        "delay": 0,
        "degraded": False,
    }
    headers = dict(as_text(exchange.headers()))
    if exchange.charges:
        decision = binding(exchange.charges).decision
        verdict |= {
            "rule": decision.limit.partition("/")[0],
            "remaining": decision.remaining,
            "retry_after": None if math.isinf(decision.retry_after) else decision.retry_after,
            "delay": max(charge.decision.delay for charge in exchange.charges),
            "degraded": decision.degraded,
        }
    if refusal:
        verdict["status"] = refusal.status
        headers.update(as_text(retry_header(refusal.decision)))
    return verdict | {"headers": headers}


class NotForwarded(Exception):
    """The request does not say what it asks about."""


class GatewayRequest(PlainRequest):
    """The client's request, as a gateway describes it."""

    def __init__(self, scope: dict[str, Any], is_from_envoy: bool) -> None:
        """Envoy repeats the request, with a prefix on its path. The others describe it in headers."""
        raw: dict[bytes, bytes] = dict(scope["headers"])  # A gateway sends many, of which few need be decoded.
        self._raw = raw
        if len(raw) < len(scope["headers"]):
            raw.update(_with_repeats_joined(scope["headers"]))
        if is_from_envoy:  # Any X-Forwarded-Uri, -Method or -Host is then the client's own claim.
            method, target = scope["method"], scope["raw_path"][len(_ENVOY) :]
            if scope["query_string"]:
                target += b"?" + scope["query_string"]
        elif b"x-forwarded-uri" in raw:
            method, target = raw.get(b"x-forwarded-method", b"GET").decode("latin-1"), raw[b"x-forwarded-uri"]
            if b"x-forwarded-host" in raw:
                raw[b"host"] = raw[b"x-forwarded-host"]
        else:
            raise NotForwarded("the gateway must send X-Forwarded-Uri, and X-Forwarded-Method, -Host and -For")
        peer = scope.get("client")
        PlainRequest.__init__(self, peer[0] if peer else "", method, target.decode(errors="replace"), {})

    def header(self, name: str) -> str | None:
        value = self._raw.get(name.lower().encode())
        return None if value is None else value.decode("latin-1")


def _with_repeats_joined(headers: Headers) -> dict[bytes, bytes]:
    values: dict[bytes, list[bytes]] = {}
    for name, value in headers:
        values.setdefault(name, []).append(value)
    return {name: (b";" if name == b"cookie" else b",").join(each) for name, each in values.items()}


class Meter:
    """The decisions of one turn of the event loop are counted together, which saves a fifth of a request's time."""

    def __init__(self) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        self.collector = collector_in(self._registry)
        self._pending: list[Observation] = []
        if METRICS_VARIABLE in os.environ:
            self._registry = prometheus_client.CollectorRegistry()
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]

    def observe(self, seen: Observation) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._count)
        self._pending.append(seen)

    def _count(self) -> None:
        batch, self._pending = self._pending, []
        self.collector.record_policy_batch(batch)

    def exposition(self) -> bytes:
        """Of all workers."""
        self._count()
        return prometheus_client.generate_latest(self._registry)
