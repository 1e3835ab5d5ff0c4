"""A plain request takes a shortcut, which must give the answers of the general path."""

import asyncio
import random

import pytest

from tidegate import Concurrent, Limiter, Policy
from tidegate._http.rule_set import Shortcut
from tidegate.testing import isolated
from tidegate.web import decision_of, wsgi
from tidegate.web.asgi import RateLimitMiddleware

POLICY = """
name = "shop"
exempt_paths = ["/health"]

[[rule]]
name = "site"
limit = "9/minute"
ban = "20s"

[[rule]]
name = "orders"
path = "/orders"
methods = ["POST"]
key = "path"
limit = "5/minute"
cost = 2
"""
PATHS = ["/", "/orders", "/orders/", "/health", "/own-header", "/asks", "/raises", "/inner"]


def with_limiter(app, tmp_path):
    limiter = Limiter("6/minute", name="site")
    return RateLimitMiddleware(app, limiter), limiter


def with_two_limits_and_a_cost(app, tmp_path):
    limiter = Limiter({"burst": "6/10s", "steady": "12/minute"}, name="site")
    return RateLimitMiddleware(app, limiter, cost=2, key=("ip", "path"), ban="15s"), limiter


def behind_a_proxy(app, tmp_path):
    limiter = Limiter("6/minute", name="site")
    return RateLimitMiddleware(app, limiter, trusted_proxies="10.0.0.1"), limiter


def with_policy(app, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    policy = Policy.load(tmp_path / "policy.toml")
    return RateLimitMiddleware(app, policy), policy


def with_observer(app, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    policy = Policy.load(tmp_path / "policy.toml", observer=lambda seen: app.said.append((seen.key, seen.decision)))
    return RateLimitMiddleware(app, policy), policy


async def transcript(make, tmp_path, clock):
    own, said = Limiter("1/minute"), []

    async def respond(scope, receive, send):
        headers = [(b"X-RateLimit-Limit", b"77")] if scope["path"] == "/own-header" else []
        if scope["path"] == "/asks":
            said.append(decision_of(scope))
        if scope["path"] == "/raises":
            async with own.hold(timeout=0):
                pass
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body"})

    inner = RateLimitMiddleware(respond, Limiter({"now": Concurrent(1), "rate": "2/minute"}))

    async def route(scope, receive, send):
        await (inner if scope["path"] == "/inner" else respond)(scope, receive, send)

    async def send(message):
        said.append(message)

    route.said = said
    (app, source), chance = make(route, tmp_path), random.Random(1)
    for step in range(400):
        clock.advance(chance.choice([0, 0, 1, 5]))
        if step == 200 and isinstance(source, Limiter):
            source.block("192.0.2.1", 30)
        method, path = chance.choice(["GET", "POST", "OPTIONS"]), chance.choice(PATHS)
        peer = chance.choice(["192.0.2.1", "192.0.2.2", "10.0.0.1"])
        headers = [(b"origin", b"o"), (b"access-control-request-method", b"GET")] * chance.randint(0, 1)
        if make is behind_a_proxy and chance.randint(0, 1):
            headers.append((b"x-forwarded-for", b"192.0.2.2"))
        await app({"type": "http", "method": method, "path": path, "headers": headers, "client": (peer, 1)}, None, send)
    return said


async def wsgi_transcript(options, clock):
    def respond(environ, start_response):
        start_response("200 OK", [("X-RateLimit-Limit", "77")] if environ["PATH_INFO"] == "/own-header" else [])
        return [b"%d" % decision_of(environ).remaining] if environ["PATH_INFO"] == "/asks" else []

    def route(environ, start_response):
        return (inner if environ["PATH_INFO"] == "/inner" else respond)(environ, start_response)

    said, chance, inner = [], random.Random(1), wsgi.RateLimitMiddleware(respond, "2/minute", headers="draft-11")
    app = wsgi.RateLimitMiddleware(route, "6/minute", **options)
    for _ in range(400):
        clock.advance(chance.choice([0, 0, 1, 5]))
        environ = {"PATH_INFO": chance.choice(PATHS), "REMOTE_ADDR": chance.choice(["192.0.2.1", "10.0.0.1", ""])}
        environ |= {"HTTP_X_FORWARDED_FOR": "192.0.2.1"} if options and chance.randint(0, 1) else {}
        said.append(app(environ, lambda status, headers: said.append({"status": int(status[:3]), "headers": headers})))
    return said


def check_same_answers(make_transcript, monkeypatch):
    take, passed = Shortcut.take, []

    def noting(*arguments):
        passed.append(take(*arguments))
        return passed[-1]

    def run(replacement):
        monkeypatch.setattr(Shortcut, "take", replacement)
        with isolated() as clock:
            return asyncio.run(make_transcript(clock))

    general = run(lambda *_: None)
    assert run(noting) == general
    assert sum(map(bool, passed)) > 50
    assert {message.get("status") for message in general if isinstance(message, dict)} >= {200, 429}


@pytest.mark.parametrize("make", [with_limiter, with_two_limits_and_a_cost, behind_a_proxy, with_policy, with_observer])
def test_the_shortcut_changes_no_answer(make, tmp_path, monkeypatch):
    check_same_answers(lambda clock: transcript(make, tmp_path, clock), monkeypatch)


@pytest.mark.parametrize("options", [{}, {"trusted_proxies": "private"}])
def test_nor_under_wsgi(options, monkeypatch):
    check_same_answers(lambda clock: wsgi_transcript(options, clock), monkeypatch)


@pytest.mark.parametrize("kind", [list, tuple, iter])
def test_a_wsgi_application_keeps_its_headers_in_any_iterable(kind):
    def respond(environ, start_response):
        start_response("200 OK", kind([("Set-Cookie", "a=1"), ("X-RateLimit-Limit", "77")]))
        return []

    app, said = wsgi.RateLimitMiddleware(respond, "6/minute"), []
    for _ in range(2):
        app({"REMOTE_ADDR": "8.8.8.8"}, lambda status, headers: said.append(headers[:3]))
    own = [("Set-Cookie", "a=1"), ("X-RateLimit-Limit", "77")]
    assert said == [[*own, ("x-ratelimit-remaining", left)] for left in "54"]


def test_the_name_of_an_asgi_header_may_be_a_bytearray():
    said = []

    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "headers": [(bytearray(b"X-RateLimit-Limit"), b"77")]})

    async def send(message):
        said.append(message["headers"][:2])

    app = RateLimitMiddleware(respond, "6/minute")
    for _ in range(2):
        asyncio.run(app({"type": "http", "path": "/", "headers": [], "client": ("8.8.8.8", 1)}, None, send))
    assert said == [[(b"X-RateLimit-Limit", b"77"), (b"x-ratelimit-remaining", left)] for left in (b"5", b"4")]
