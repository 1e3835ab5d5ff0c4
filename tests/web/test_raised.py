"""A `RateLimited` in a handler: from a limiter of its own, or from `enforce` in a streamed body or on a WebSocket."""

import asyncio
import gc

import aiohttp
import fastapi
import flask
import litestar
import pytest
import quart
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from fastapi.responses import PlainTextResponse, StreamingResponse
from litestar.middleware import DefineMiddleware

from tidegate import Concurrent, Limiter, RateLimited
from tidegate._http.exchange import exchange_of
from tidegate._limiter.admission import Charge
from tidegate.web import asgi, enforce, enforce_async, wsgi
from tidegate.web import django as for_django
from tidegate.web import fastapi as for_fastapi
from tidegate.web import flask as for_flask

from tests.support.django_apps import MIDDLEWARE, django_client, django_urls, ninja_api
from tests.support.frameworks import outlast_a_lease
from tests.support.http import asgi_client, served, wsgi_client
from tests.support.limiters import settled

ADDRESS = "192.0.2.1"
OWN = 418  # What an application's own handler answers with.


def in_fastapi(way, view, handled, site, options):
    app = fastapi.FastAPI()
    limit = [fastapi.Depends(for_fastapi.RateLimit(site, **options))] if way == "dependency" else []

    @app.get("/", dependencies=limit)
    def page(request: fastapi.Request):
        return view(request, StreamingResponse)

    if handled:
        app.add_exception_handler(handled, lambda request, error: PlainTextResponse("", OWN))
    if way == "mounted":
        app, inner = fastapi.FastAPI(), app
        app.mount("/", inner)
    if way == "wrapped":
        return asgi_client(asgi.RateLimitMiddleware(app, site, **options))
    for_fastapi.install(app) if limit else app.add_middleware(asgi.RateLimitMiddleware, site, **options)
    return asgi_client(app)


def in_litestar(way, view, handled, site, options):
    @litestar.get("/")
    async def page() -> None:
        view(None, None)

    limit = [DefineMiddleware(asgi.RateLimitMiddleware, limiter_or_policy=site, **options)] if way == "listed" else []
    handlers = {handled: lambda request, error: litestar.Response("", status_code=OWN)} if handled else {}
    app = litestar.Litestar([page], middleware=limit, exception_handlers=handlers, logging_config=None)
    return asgi_client(app if limit else asgi.RateLimitMiddleware(app, site, **options))


def in_quart(way, view, handled, site, options):
    app = quart.Quart(__name__)
    app.get("/")(lambda: view(None, None))
    if handled:
        app.register_error_handler(handled, lambda error: ("", OWN))
    app.asgi_app = asgi.RateLimitMiddleware(app.asgi_app, site, **options)
    return asgi_client(app)


def in_bare(way, view, handled, site, options):
    async def asgi_app(scope, receive, send):
        view(None, None)

    def generator(environ, start_response):
        yield view(None, None)

    if way == "asgi":
        return asgi_client(asgi.RateLimitMiddleware(asgi_app, site, **options))
    return wsgi_client(wsgi.RateLimitMiddleware(view if way == "wsgi" else generator, site, **options))


def in_flask(way, view, handled, site, options):
    def page():
        return view(flask.request, lambda body: flask.Response(flask.stream_with_context(body)))

    app = flask.Flask(__name__)
    app.get("/")(for_flask.rate_limit(site, **options)(page) if way == "decorator" else page)
    if handled:
        app.register_error_handler(handled, lambda error: ("", OWN))
    if way == "install":
        for_flask.install(app, site, **options)
    return wsgi_client(wsgi.RateLimitMiddleware(app, site, **options) if way == "wrapped" else app)


class AnswersRefusals(MiddlewareMixin):
    def process_exception(self, request, exception):
        return HttpResponse(status=OWN) if isinstance(exception, RateLimited) else None


def in_django(way, view, handled, site, options):
    def page(request):
        return view(request, StreamingHttpResponse)

    django_urls(path("", for_django.rate_limit(site, **options)(page) if way == "decorator" else page))
    own = [f"{__name__}.AnswersRefusals"] if handled else []
    if way.startswith("middleware"):
        return django_client(
            way.endswith("async"), MIDDLEWARE=[*own, MIDDLEWARE], TIDEGATE={"limiter": site, **options}
        )
    with override_settings(MIDDLEWARE=own):
        if way == "asgi":
            return asgi_client(asgi.RateLimitMiddleware(get_asgi_application(), site, **options))
        app = get_wsgi_application()
    return wsgi_client(wsgi.RateLimitMiddleware(app, site, **options) if way == "wsgi" else app)


def in_drf(way, view, handled, site, options):
    from rest_framework.exceptions import Throttled
    from rest_framework.response import Response
    from rest_framework.views import APIView

    from tidegate.web.drf import throttle

    def handle(error, context):
        return Response(status=OWN) if isinstance(error, Throttled if handled == 429 else handled) else None

    class Page(APIView):
        throttle_classes = (throttle(site, key="ip", **options),)

        def get(self, request):
            return view(request, StreamingHttpResponse)

        def get_exception_handler(self):
            return handle if handled else super().get_exception_handler()

    django_urls(path("", Page.as_view()))
    return django_client()


def in_ninja(way, view, handled, site, options):
    from ninja.errors import Throttled

    from tidegate.web.ninja import Throttle

    api = ninja_api(throttle=Throttle(site, key="ip", **options)) if way == "throttle" else ninja_api()
    api.get("/")(lambda request: view(request, StreamingHttpResponse))
    if handled:
        api.add_exception_handler(Throttled if handled == 429 else handled, lambda *_: HttpResponse(status=OWN))
    django_urls(path("", api.urls))
    if way == "throttle":
        return django_client()
    return django_client(MIDDLEWARE=[MIDDLEWARE], TIDEGATE={"limiter": site, **options})


WAYS = {
    in_fastapi: ["added", "wrapped", "dependency", "mounted"],
    in_litestar: ["listed", "wrapped"],
    in_quart: ["wrapped"],
    in_bare: ["asgi", "wsgi", "generator"],
    in_flask: ["install", "decorator", "wrapped"],
    in_django: ["middleware", "middleware-async", "decorator", "asgi", "wsgi"],
    in_drf: ["throttle"],
    in_ninja: ["throttle", "middleware"],
}


def each_way(*frameworks, but=()):
    cases = [(each, way) for each in frameworks or WAYS for way in WAYS[each] if (each, way) not in but]
    return pytest.mark.parametrize(("build", "way"), cases)


@pytest.fixture
def holding(clock):
    """A view whose own limiter has nothing left for a minute."""
    limiter = Limiter({"own": "1/minute"}, clock=clock)
    limiter.hit()

    def view(request, stream):
        with limiter.hold(timeout=0):
            pytest.fail("it was admitted")

    return view


@each_way()
def test_a_handlers_rate_limited_is_the_usual_refusal(build, way, holding, caplog):
    site = Limiter(["9/hour", Concurrent(1)])
    get = build(way, holding, None, site, {"charge_if": lambda status: status != 429})
    for response in (get("/"), get("/")):
        assert (response.status_code, response.json()["violated-policies"]) == (429, ["own"])
        figures = [response.headers.get_list(name) for name in ("retry-after", "x-ratelimit-remaining")]
        assert figures == [["60"], ["0"]]
    assert [each.used for each in site.peek(ADDRESS).limits.values()] == [0, 0]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@each_way()
def test_the_refusal_option_shapes_it(build, way, holding):
    options = {"refusal": lambda request, decision: ("text/plain", f"{request.method} {decision.limit}")}
    response = build(way, holding, None, Limiter("9/hour"), options | {"headers": "draft-11"})("/")
    assert (response.status_code, response.text, response.headers["retry-after"]) == (429, "GET own", "60")
    assert '"own";r=0;t=60' in response.headers["ratelimit"]


@each_way(in_fastapi, in_litestar, in_quart, in_flask, in_drf, in_ninja)
def test_the_applications_handler_for_429_shapes_it(build, way, holding):
    response = build(way, holding, 429, Limiter("9/hour"), {})("/")
    assert (response.status_code, response.headers.get_list("retry-after")) == (OWN, ["60"])


@each_way(*(each for each in WAYS if each is not in_bare))
def test_the_applications_own_handler_for_it_comes_first(build, way, holding):
    assert build(way, holding, RateLimited, Limiter("9/hour"), {})("/").status_code == OWN


with_enforce = each_way(in_fastapi, in_flask, in_django, in_drf, in_ninja)


@with_enforce
def test_what_enforce_raises_is_a_rate_limited(build, way):
    def view(request, stream):
        with pytest.raises(RateLimited, match="refused by the limit 'none'") as caught:
            enforce(request, Limiter({"none": "0/s"}))
        raise caught.value

    assert build(way, view, None, Limiter("9/hour"), {})("/").json()["violated-policies"] == ["none"]


@with_enforce
@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
def test_a_streamed_body_holds_one_lease_and_can_catch_its_refusal(build, way, clock):
    limiter = Limiter({"words": "5/hour", "calls": Concurrent(2, lease=30)}, clock=clock)

    def view(request, stream):
        def body():
            try:
                while True:
                    enforce(request, limiter)
                    yield f"{limiter.peek(ADDRESS).limits['calls'].used}/{len(exchange_of(request).charges)} "
            except RateLimited as error:
                outlast_a_lease(clock)
                yield f"{error.decision.limit} {limiter.peek(ADDRESS).limits['calls'].used}"

        return stream(body())

    response = build(way, view, None, Limiter("9/hour"), {})("/")
    assert (response.status_code, response.text) == (200, "1/2 " * 5 + "words 1")
    assert limiter.peek(ADDRESS).limits["calls"].used == 0


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_refusal_that_a_streamed_body_lets_through_reaches_the_server_as_it_is(is_wrapped):
    from fastapi.testclient import TestClient

    app, limiter = fastapi.FastAPI(), Limiter("1/hour")

    @app.get("/")
    def page(request: fastapi.Request):
        return StreamingResponse(str(enforce(request, limiter).remaining) for _ in range(2))

    if not is_wrapped:
        for_fastapi.install(app)
    with pytest.RaisesGroup(RateLimited, allow_unwrapped=True):  # An older Starlette streams in a task group.
        TestClient(asgi.RateLimitMiddleware(app, "9/hour") if is_wrapped else app).get("/")


def test_a_websocket_holds_one_lease_and_nothing_grows_with_its_messages(clock):
    app, limiter = fastapi.FastAPI(), Limiter({"rate": "50/hour", "calls": Concurrent(3, lease=30)}, clock=clock)
    for_fastapi.install(app)

    def leases():
        return limiter.peek("127.0.0.1").limits["calls"].used

    def charges():
        gc.collect()
        return sum(type(each) is Charge for each in gc.get_objects())

    @app.websocket("/")
    async def chat(socket: fastapi.WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await enforce_async(socket, limiter)
            await socket.send_text(text)

    async def main():
        async with served(app) as session, session.ws_connect("/") as socket:

            async def say(count):
                return {(await socket.send_str("hi"), await socket.receive())[1].data for _ in range(count)}

            assert await say(2) == {"hi"}
            before = charges()
            assert await say(48) == {"hi"} and charges() <= before
            outlast_a_lease(clock)
            assert leases() == 1 and await say(1) == {1008}
            await settled(lambda: leases() == 0)

    asyncio.run(main())


def test_a_rate_limited_refuses_a_handshake_and_closes_an_open_websocket(holding):
    app = fastapi.FastAPI()
    for_fastapi.install(app)

    @app.websocket("/{when}")
    async def chat(socket: fastapi.WebSocket, when: str):
        if when == "open":
            await socket.accept()
        holding(socket, None)

    async def main():
        async with served(app) as session:
            async with session.ws_connect("/open") as socket:
                assert (await socket.receive()).data == 1008
            with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
                await session.ws_connect("/early")

    asyncio.run(main())


def test_a_flask_blueprints_handler_for_all_errors_does_not_take_a_refusal(holding):
    app, blueprint = flask.Flask(__name__), flask.Blueprint("pages", __name__)
    blueprint.register_error_handler(Exception, lambda error: ("broken", 500))
    blueprint.add_url_rule("/", "page", lambda: holding(flask.request, None))
    app.register_blueprint(blueprint)
    for_flask.install(app, "9/hour")
    assert app.test_client().get("/").status_code == 429


def test_nor_does_a_quart_blueprints(holding):
    app, blueprint = quart.Quart(__name__), quart.Blueprint("pages", __name__)
    blueprint.register_error_handler(Exception, lambda error: ("broken", 500))
    blueprint.add_url_rule("/", "page", lambda: holding(None, None))
    app.register_blueprint(blueprint)
    assert asgi_client(asgi.RateLimitMiddleware(app, "9/hour"))("/").status_code == 429
