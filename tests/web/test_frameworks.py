"""What is particular to one framework or server."""

import asyncio
import contextlib
from types import SimpleNamespace
from typing import Annotated

import aiohttp
import fastapi
import flask
import pytest
from django.core.asgi import get_asgi_application
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils.decorators import method_decorator
from django.views import View
from fastapi.middleware.cors import CORSMiddleware
from starlette.authentication import BaseUser, UnauthenticatedUser

from tidegate import Concurrent, Decision, Limiter, StoreError
from tidegate._http.request import name_of
from tidegate.web import asgi, django, wsgi
from tidegate.web.fastapi import RateLimit, install
from tidegate.web.flask import rate_limit

from tests.support import django_apps, frameworks
from tests.support.frameworks import build, nested, outlast_a_lease
from tests.support.http import asgi_client, hello_wsgi, served, storm, wsgi_client
from tests.support.limiters import settled
from tests.support.servers import Program


def test_an_application_limit_and_a_route_limit_are_each_charged_once():
    site, route = Limiter("9/hour"), Limiter("2/hour")
    app = frameworks.fastapi_app(bool, [fastapi.Depends(RateLimit(each)) for each in (site, route)])
    app.add_middleware(asgi.RateLimitMiddleware, site)
    install(app)
    inner = frameworks.flask_app(bool, lambda view: rate_limit(site)(rate_limit(route)(view)))
    for get in (asgi_client(app), wsgi_client(wsgi.RateLimitMiddleware(inner, site))):
        site.reset("192.0.2.1"), route.reset("192.0.2.1")
        responses = [get() for _ in range(3)]
        assert [each.headers.get_list("x-ratelimit-remaining") for each in responses] == [["1"], ["0"], ["0"]]
        assert (responses[-1].status_code, site.peek("192.0.2.1").remaining) == (429, 6)


def test_handlers_of_the_same_name_have_separate_budgets():
    app = flask.Flask(__name__)
    for name in ("shop", "blog"):
        module = flask.Blueprint(name, name)

        @module.route("/index")
        @rate_limit("1/hour")
        def index():
            return ""

        app.register_blueprint(module, url_prefix=f"/{name}")
    get = wsgi_client(app)
    assert [get(f"/{name}/index").status_code for name in ("shop", "blog", "shop")] == [200, 200, 429]


def test_django_classes_and_users():
    @method_decorator(django.rate_limit("1/hour", key="user"), name="dispatch")
    class Page(View):
        def get(self, request):
            return HttpResponse()

    def status(pk):
        request = RequestFactory().get("/")
        request.user = type("User", (), {"pk": pk, "is_authenticated": pk is not None})
        return Page.as_view()(request).status_code

    assert list(map(status, [1, 2, None, 1, None])) == [200, 200, 200, 429, 429]


def test_the_fastapi_dependency_gives_the_decision_and_is_in_the_openapi():
    app, router = fastapi.FastAPI(), fastapi.APIRouter()

    @router.get("/limited")
    def limited(decision: Annotated[Decision, fastapi.Depends(RateLimit("5/hour"))]):
        return decision.remaining

    router.post("/limited")(lambda: None)
    app.include_router(router, prefix="/v1")
    install(app)
    operations = app.openapi()["paths"]["/v1/limited"]
    assert {method: "429" in each["responses"] for method, each in operations.items()} == {"get": True, "post": False}
    assert asgi_client(app)("/v1/limited").json() == 4


def test_with_cors_outside_a_page_can_read_the_429():
    app = frameworks.fastapi_app(bool)
    app.add_middleware(asgi.RateLimitMiddleware, "0/s")
    app.add_middleware(CORSMiddleware, allow_origins=["*"], expose_headers=["Retry-After"])
    response = asgi_client(app)(headers={"Origin": "https://example.com"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (429, "*")


@pytest.mark.parametrize("way", ["middleware", "dependency"])
def test_websockets_streams_and_lifespan_under_uvicorn(way, clock):
    limiter, events = Limiter(Concurrent(1, lease=30), clock=clock), []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield events.append("started")

    dependencies = [fastapi.Depends(RateLimit(limiter))] if way == "dependency" else []
    app = fastapi.FastAPI(lifespan=lifespan, dependencies=dependencies)
    install(app) if dependencies else app.add_middleware(asgi.RateLimitMiddleware, limiter)

    @app.websocket("/socket")
    async def socket(connection: fastapi.WebSocket):
        await connection.accept()
        await connection.receive()

    @app.get("/forever")
    def forever():
        async def body():
            while True:
                yield await asyncio.sleep(0.01, b"tick")

        return fastapi.responses.StreamingResponse(body())

    async def main():
        async with served(app) as session:
            async with session.ws_connect("/socket"):
                with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
                    await session.ws_connect("/socket")
                outlast_a_lease(clock)
                assert not limiter.peek("127.0.0.1")
            await settled(lambda: limiter.peek("127.0.0.1"))
            async with session.get("/forever") as response:
                assert await response.content.read(4) == b"tick" and not limiter.peek("127.0.0.1")
            await settled(lambda: limiter.peek("127.0.0.1"))

    asyncio.run(main())
    assert events == ["started"]


UVICORN = ["uvicorn", "tests.support.hello_apps:asgi_app", "--port", "PORT", "--workers", 4, "--lifespan", "off"]
GUNICORN = ["gunicorn", "tests.support.hello_apps:wsgi_app", "--bind", "127.0.0.1:PORT", "-w", 4]


@pytest.mark.server
@pytest.mark.native
@pytest.mark.parametrize(
    "command", [UVICORN, GUNICORN, [*GUNICORN, "--preload"]], ids=["uvicorn", "gunicorn", "preload"]
)
def test_four_workers_admit_exactly_the_limit(command, shm_url):
    with Program(*command, STORE=f"{shm_url}?size=1MB&timeout=20") as server:
        server.wait_for_workers(4)
        assert storm(server.url, 600) == {200: 100, 429: 500}


@pytest.mark.parametrize("framework", ["django", "django-async"])
def test_djangos_own_claim_of_several_processes_is_not_believed(framework):
    assert build(framework, "9/hour")().status_code == 200


def test_processes_of_a_server_that_cannot_share_need_a_store():
    def ask(app):
        return list(app({"SERVER_SOFTWARE": "Apache", "wsgi.multiprocess": True}, lambda *_: None))

    unplaced = wsgi.RateLimitMiddleware(hello_wsgi, "9/s")
    for _ in range(2):
        with pytest.raises(StoreError, match='store="shm://NAME"'):
            ask(unplaced)
    assert ask(wsgi.RateLimitMiddleware(hello_wsgi, Limiter("9/s", store="memory://")))


def test_an_inner_adapter_believes_the_proxies_of_the_outer():
    get = nested("99/hour", RateLimit("1/hour"), trusted_proxies=["192.0.2.1"])
    assert [get(headers={"X-Forwarded-For": f"10.0.0.{n}"}).status_code for n in (1, 2, 1)] == [200, 200, 429]


def test_one_limiter_in_two_adapters_is_charged_the_higher_cost(clock):
    limiter = Limiter("12/hour", clock=clock)
    get = nested(limiter, RateLimit(limiter, cost=5), headers="draft-11")
    assert [get().headers["ratelimit"] for _ in range(2)] == ['"hour";r=7;t=3600', '"hour";r=2;t=3600']
    assert get().status_code == 429


def test_an_async_django_class():
    @method_decorator(django.rate_limit("1/hour"), name="dispatch")
    class Page(View):
        async def get(self, request):
            return HttpResponse()

    assert [asyncio.run(Page.as_view()(RequestFactory().get("/"))).status_code for _ in range(2)] == [200, 429]


def test_a_users_name_is_stable_or_an_error():
    class Named(BaseUser):
        is_authenticated, username = True, "ann"

    users = [{"sub": "ann", "iat": 1}, Named(), "ann", SimpleNamespace(id=0), UnauthenticatedUser(), {}, ""]
    assert list(map(name_of, users)) == ["ann", "ann", "ann", "0", None, None, None]
    with pytest.raises(TypeError, match="give a key function"):
        name_of(object())


def test_the_leases_of_an_inner_adapter_in_a_thread_and_of_the_outer_one_are_renewed(clock):
    limiters, room = [Limiter(Concurrent(1, lease=30), clock=clock) for _ in range(2)], []

    def view(request, id):
        outlast_a_lease(clock)
        room.extend(each.peek("192.0.2.1").remaining for each in limiters)
        return HttpResponse()

    django_apps.django_routes(lambda _: django.rate_limit(limiters[1])(view), list)
    assert asgi_client(asgi.RateLimitMiddleware(get_asgi_application(), limiters[0]))().status_code == 200
    assert room == [0, 0] and all(each.peek("192.0.2.1") for each in limiters)
