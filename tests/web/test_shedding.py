"""A load shedder in each adapter, and in a policy."""

import asyncio
import contextlib
import http.client
import socket
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Limiter, LoadShedder, ManualClock, Policy
from tidegate._http import backlog
from tidegate._server.app import ServedPolicy
from tidegate.web import asgi
from tidegate.web.fastapi import RateLimit

from tests.support import servers
from tests.support.frameworks import KINDS, build, nested
from tests.support.http import asgi_client, hello_asgi, statuses
from tests.support.limiters import settled

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_a_request_that_gets_no_place_is_answered_503(kind):
    ask = build(kind, shedder := LoadShedder(1, max_wait=0))
    with shedder.hold():
        response = ask()
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "x-ratelimit-limit" not in response.headers
    assert ask().status_code == 200


@each_kind
def test_a_shed_request_is_no_error_for_the_framework_to_report(kind, caplog):
    ask = build(kind, shedder := LoadShedder(1, max_wait=0))
    with shedder.hold():
        assert ask().status_code == 503
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


@each_kind
def test_a_place_ends_with_any_outcome_and_before_a_stream(kind):
    shedder, seen = LoadShedder(1, max_wait=0), []
    ask = build(kind, shedder, lambda: seen.append(shedder.in_flight))
    for path in ["/users/1", "/status/404", "/boom", "/stream"]:
        with contextlib.suppress(KeyError):
            assert ask(path).status_code != 503
        assert shedder.in_flight == 0
    assert seen == [0, 0, 0]


@each_kind
def test_the_tenant_the_priority_and_the_weight_come_from_the_request(kind):
    class Noting(LoadShedder):
        def hold(self, *key, **options):
            asked.append((*key, options))
            return super().hold(*key, **options)

    asked = []
    ask = build(
        kind,
        Noting(),
        key=lambda request: request.header("tenant"),
        priority=lambda request: int(request.header("level")),
        weight=3,
        exempt=lambda request: request.path == "/headers",
    )
    assert statuses([ask(headers={"tenant": "a", "level": "2"}), ask("/headers")]) == [200, 200]
    assert asked == [("a", {"priority": 2, "weight": 3})]


def test_with_nothing_set_it_needs_no_address():
    assert build("asgi", LoadShedder())(peer="127.0.0.1", headers={"x-forwarded-for": "192.0.2.9"}).status_code == 200


def test_a_shed_request_is_refunded_by_the_adapters_outside():
    limiter, shedder = Limiter("2/hour"), LoadShedder(1, max_wait=0)
    ask = nested(limiter, RateLimit(shedder))
    with shedder.hold():
        assert statuses(ask() for _ in range(3)) == [503] * 3
    assert statuses(ask() for _ in range(3)) == [200, 200, 429]


def test_one_shedder_in_two_adapters_gives_a_request_one_place():
    shedder = LoadShedder(1, max_wait=0)
    assert nested(shedder, RateLimit(shedder))().status_code == 200


def test_a_handlers_own_overloaded_is_a_503():
    shedder = LoadShedder(1, max_wait=0)

    async def app(scope, receive, send):
        async with shedder.hold():
            await hello_asgi(scope, receive, send)

    with shedder.hold():
        response = asgi_client(asgi.RateLimitMiddleware(app, "10/s"))()
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize(
    ("source", "options"),
    [(LoadShedder(), {"cost": 2}), (LoadShedder(), {"ban": 60}), ("1/s", {"priority": 1}), ("1/s", {"weight": 2})],
)
def test_an_option_of_the_other_kind_is_an_error(source, options):
    with pytest.raises(TypeError, match=f"{min(options)} is no option for"):
        asgi.RateLimitMiddleware(hello_asgi, source, **options)


def scope(kind="http"):
    return {"type": kind, "method": "POST", "path": "/", "headers": [], "client": ("192.0.2.1", 1)}


async def discard(message):
    pass


def test_a_slow_upload_keeps_no_place_and_takes_one_again_for_the_work():
    shedder, working = LoadShedder(1, max_wait=60), []

    async def app(scope, receive, send):
        while (await receive())["more_body"]:
            pass
        working.append(shedder.in_flight)
        await hello_asgi(scope, receive, send)

    async def main():
        chunks = asyncio.Queue()
        chunks.put_nowait({"type": "http.request", "more_body": True})
        upload = asyncio.create_task(asgi.RateLimitMiddleware(app, shedder)(scope(), chunks.get, discard))
        await settled(chunks.empty)
        async with shedder.hold():
            chunks.put_nowait({"type": "http.request", "more_body": False})
            await settled(lambda: shedder.waiting)
            assert not working
        await upload

    asyncio.run(main())
    assert (working, shedder.in_flight) == ([1], 0)


def test_a_response_that_begins_while_an_upload_waits_for_its_places_ends_the_wait():
    outer, inner, chunks = LoadShedder(1, max_wait=60), LoadShedder(1), asyncio.Queue()

    async def app(scope, receive, send):
        reading = asyncio.create_task(receive())
        await settled(lambda: not outer.in_flight and not inner.in_flight)
        async with outer.hold():
            chunks.put_nowait({"type": "http.request"})
            await settled(lambda: outer.waiting)
            await hello_asgi(scope, receive, send)
            await settled(reading.done)

    asyncio.run(asgi.RateLimitMiddleware(asgi.RateLimitMiddleware(app, inner), outer)(scope(), chunks.get, discard))
    assert (outer.in_flight, outer.waiting, inner.in_flight) == (0, 0, 0)


def test_an_open_websocket_keeps_no_place():
    shedder, seen = LoadShedder(1), []

    async def app(scope, receive, send):
        seen.append(shedder.in_flight)
        await send({"type": "websocket.accept"})
        seen.append(shedder.in_flight)

    asyncio.run(asgi.RateLimitMiddleware(app, shedder)(scope("websocket"), None, discard))
    assert seen == [1, 0]


def test_a_request_that_is_cancelled_while_it_waits_leaves_nothing():
    limiter, shedder = Limiter("1/hour"), LoadShedder(1, max_wait=60)
    app = asgi.RateLimitMiddleware(asgi.RateLimitMiddleware(hello_asgi, shedder), limiter)

    async def main():
        async with shedder.hold():
            request = asyncio.create_task(app(scope(), None, discard))
            await settled(lambda: shedder.waiting)
            request.cancel()
            await asyncio.wait([request])

    asyncio.run(main())
    assert (shedder.in_flight, shedder.waiting) == (0, 0) and limiter.hit("192.0.2.1")


@pytest.mark.parametrize("kind", ["asgi", "wsgi", "django-middleware"])
@pytest.mark.parametrize("stamp", ["t={:.3f}".format, lambda at: str(int(at * 1e3)), lambda at: f"t={at * 1e6:.0f}"])
def test_a_proxy_on_this_machine_may_say_when_the_request_came(kind, stamp):
    ask = build(kind, LoadShedder(max_wait=30))
    old, new = ({"x-request-start": stamp(time.time() - age)} for age in (60, 0))
    assert statuses([ask(peer="127.0.0.1", headers=old), ask(peer="127.0.0.1", headers=new)]) == [503, 200]
    assert statuses([ask(headers=old), ask(peer="127.0.0.1", headers={"x-request-start": "soon"})]) == [200, 200]


def test_with_nothing_set_only_a_queue_that_stands_is_cut(monkeypatch):
    monkeypatch.setattr(backlog, "time", types.SimpleNamespace(time=lambda: 1_800_000_000))
    ask = build("wsgi", LoadShedder(clock=(clock := ManualClock(1))))

    def after(seconds, age):
        clock.advance(seconds)
        return ask(peer="127.0.0.1", headers={"x-request-start": f"{backlog.time.time() - age:.3f}"}).status_code

    assert [after(0, 3), after(0.1, 3), after(1, 3), after(0, -1)] == [200, 200, 503, 200]


def test_requests_that_are_late_with_nobody_ahead_of_them_are_no_queue():
    """As after slow middleware, or after pauses that are far apart."""
    ask = build("wsgi", LoadShedder(clock=(clock := ManualClock(1))))
    for _ in range(20):
        clock.advance(5)
        assert ask(peer="127.0.0.1", headers={"x-request-start": f"{time.time() - 0.3:.3f}"}).status_code == 200


def test_a_client_that_has_gone_has_no_wait():
    async def main():
        with socket.create_server(("127.0.0.1", 0)) as server:
            _, writer = await asyncio.open_connection(*server.getsockname())
            connection = writer.get_extra_info("socket")
            writer.close()
            await writer.wait_closed()
            await settled(lambda: connection.fileno() < 0)
        return backlog.held_up(connection, None)

    assert asyncio.run(main()) == pytest.importorskip("uvloop").run(main()) == 0


BUSY = """
import asyncio, pathlib, time
import django.conf, django.core.asgi, django.http, django.urls, fastapi, flask
from tidegate import LoadShedder
from tidegate.web import asgi, flask as for_flask

def work(wait):
    pathlib.Path("began").touch()
    while wait and not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "done"

on_fastapi, on_flask = fastapi.FastAPI(), flask.Flask(__name__)
on_fastapi.add_middleware(asgi.RateLimitMiddleware, LoadShedder(max_wait=1))
for_flask.install(on_flask, LoadShedder(max_wait=1))
on_flask.get("/<int:wait>")(work)

@on_fastapi.get("/{wait}")
async def blocking_the_loop(wait: int):
    return work(wait)

behind_middleware = fastapi.FastAPI()
behind_middleware.mount("/", on_fastapi)

@behind_middleware.middleware("http")
async def slow_on_request(request, call_next):
    await asyncio.sleep(float(request.query_params.get("sleep", 0)))
    return await call_next(request)

async def view(request, wait):
    return django.http.HttpResponse(work(wait))

urlpatterns = [django.urls.path("<int:wait>", view)]
django.conf.settings.configure(
    ROOT_URLCONF=__name__,
    MIDDLEWARE=["tidegate.web.django.RateLimitMiddleware"],
    TIDEGATE={"limiter": LoadShedder(max_wait=1)},
)
on_django = django.core.asgi.get_asgi_application()
"""


@pytest.mark.server
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says when a socket last had data")
@pytest.mark.parametrize(
    "command",
    [
        "gunicorn --bind 127.0.0.1:PORT busy:on_flask",
        "uvicorn --port PORT --http httptools --loop uvloop busy:on_fastapi",
        "uvicorn --port PORT --http h11 --loop asyncio busy:behind_middleware",
        "uvicorn --port PORT busy:on_django",
    ],
)
def test_a_request_that_grew_old_before_the_application_is_refused(command):
    def send(path):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
        connection.request("GET", path)
        return connection

    def status(connection):
        with contextlib.closing(connection):
            return connection.getresponse().status

    def unless_stalled(path):
        """Its status, or None if a pause of the machine's may have made it old."""
        began, answer = time.monotonic(), status(send(path))
        return answer if answer == 200 or time.monotonic() - began < 1 else None

    def status_when_fresh(path):
        return servers.eventually(lambda: unless_stalled(path))

    server = servers.Program(*command.split())
    (server.folder / "busy.py").write_text(BUSY)
    with server, ThreadPoolExecutor(1) as thread:
        servers.eventually(lambda: status(send("/0")) == 200)
        (server.folder / "began").unlink()
        first = thread.submit(status_when_fresh, "/1")
        servers.eventually((server.folder / "began").exists)
        second = send("/0")
        time.sleep(1.1)  # The kernel's clock cannot be moved.
        (server.folder / "go").touch()
        assert (first.result(), status(second), status_when_fresh("/0")) == (200, 503, 200)
        if "behind_middleware" in command:  # Its own time is no queue, for a request that begins within 20 ms.
            assert status_when_fresh("/0?sleep=1.1") == 200


POLICY = """
name = "shop"
exempt_paths = ["/headers"]
[shed]
limit = 1
max_wait = "60s"
key = "header:X-Tenant"
[[rule]]
name = "users"
path = "/users/*"
limit = "2/hour"
priority = 1
[[rule]]
name = "first"
path = "/users/1"
priority = -1
"""


@pytest.fixture
def load(tmp_path):
    def load(text, kind=Policy):
        (tmp_path / "shop.toml").write_text(text)
        return kind.load(tmp_path / "shop.toml", watch=False)

    return load


@pytest.mark.parametrize("kind", ["asgi", "flask", "django-middleware"])
def test_a_policys_rules_are_refunded_and_its_exemptions_hold(load, kind):
    ask = build(kind, policy := load(POLICY.replace('"60s"', "0")))
    with policy.limiters.shedder.hold():
        assert statuses([ask(), ask(), ask(), ask("/status/200"), ask("/headers")]) == [503, 503, 503, 503, 200]
    assert statuses(ask() for _ in range(3)) == [200, 200, 429]


def test_the_lowest_priority_of_the_rules_that_match_counts(load):
    policy, served = load(POLICY), []
    shedder = policy.limiters.shedder

    async def app(scope, receive, send):
        served.append(scope["path"])

    async def main():
        middleware = asgi.RateLimitMiddleware(app, policy)
        async with shedder.hold():
            paths = ["/users/2", "/other", "/users/1"]
            requests = asyncio.gather(*[middleware(scope() | {"path": path}, None, discard) for path in paths])
            await settled(lambda: shedder.waiting == 3)
        await requests

    asyncio.run(main())
    assert served == ["/users/1", "/other", "/users/2"]


def test_a_reload_keeps_the_shedder_unless_its_settings_change(load, tmp_path):
    policy = load(POLICY)
    shedder = policy.limiters.shedder
    (tmp_path / "shop.toml").write_text(POLICY.replace("2/hour", "3/hour"))
    assert policy.reload() and policy.limiters.shedder is shedder
    (tmp_path / "shop.toml").write_text(POLICY.replace("limit = 1", "limit = 5"))
    assert policy.reload() and policy.limiters.shedder.limit == 5


def test_a_policy_may_have_nothing_but_the_shedder(load):
    assert build("asgi", load('name = "shop"\n[shed]'))().status_code == 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[shed]\nlimit = 0", "shed: the limit must be from 1"),
        ("[shed]\nmaxwait = 1", "shed: unknown field 'maxwait'; did you mean 'max_wait'"),
        ('[shed]\nkey = "param:id"', "shed: key: "),
        ('[[rule]]\nname = "a"\npriority = 1', r"no effect without a \[shed\]"),
        ('[shed]\n[[rule]]\nname = "a"\npriority = "high"', "priority: the priority must be a whole number"),
    ],
)
def test_mistakes_in_a_policy(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(f'name = "shop"\n{text}')


@pytest.mark.parametrize(
    "text",
    [
        POLICY,
        'name = "shop"\n[[rule]]\nname = "a"\nlimit = { algorithm = "concurrent", count = 2 }',
        'name = "shop"\n[[rule]]\nname = "a"\nlimit = "1/s"\ncount_statuses = [401]',
    ],
)
def test_the_decision_server_refuses_a_policy_that_needs_responses(load, tmp_path, text):
    with pytest.raises(ValueError, match="needs to see each response"):
        load(text, ServedPolicy)
    policy = load('name = "shop"\n[[rule]]\nname = "a"\nlimit = "1/s"', ServedPolicy)
    (tmp_path / "shop.toml").write_text(text)
    assert not policy.reload()
