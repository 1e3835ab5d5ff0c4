"""Limits that a handler or its application has a part in: `enforce`, users, exemptions, nesting and own refusals."""

import asyncio
import functools
import gc
import ipaddress
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import aiohttp
import fastapi
import flask
import litestar
import pytest
from fastapi import Depends, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from flask.views import MethodView
from litestar.middleware import DefineMiddleware
from starlette.endpoints import HTTPEndpoint

from tidegate import Concurrent, Limiter, Policy, RateLimited, web
from tidegate._limiter.newness import NewLimiters
from tidegate.testing import isolated
from tidegate.web import asgi, enforce, enforce_async, exempt, key_for, wsgi
from tidegate.web import flask as for_flask
from tidegate.web.fastapi import RateLimit, install

from tests.support.frameworks import build, fastapi_app, flask_app, nested
from tests.support.http import asgi_client, hello_asgi, served, statuses, wsgi_client


def login_app(kind, limiter, **options):
    """`/login/NAME/CODE` enforces by the name, and answers with that status and what remains."""
    if kind.startswith("flask"):
        app = flask.Flask(__name__)

        def login(name, code):
            return str(enforce(flask.request, limiter, key=lambda request: name, **options).remaining), code

        async def login_async(name, code):
            decision = await enforce_async(flask.request, limiter, key=lambda request: name, **options)
            return str(decision.remaining), code

        app.route("/login/<name>/<int:code>")(login if kind == "flask" else login_async)
        return wsgi_client(app)
    app = fastapi.FastAPI()

    def in_thread(request: Request, name: str, code: int):
        return PlainTextResponse(str(enforce(request, limiter, key=lambda request: name, **options).remaining), code)

    async def in_task(request: Request, name: str, code: int):
        decision = await enforce_async(request, limiter, key=lambda request: name, **options)
        return PlainTextResponse(str(decision.remaining), code)

    app.get("/login/{name}/{code}")(in_thread if kind == "fastapi" else in_task)
    if kind != "bare":
        install(app)
    return asgi_client(app)


each_framework = pytest.mark.parametrize("kind", ["flask", "flask-async", "fastapi", "fastapi-async"])


@pytest.mark.parametrize("kind", ["flask", "flask-async", "fastapi", "fastapi-async", "bare"])
def test_enforce_returns_the_decision_or_ends_the_request(kind, clock):
    get = login_app(kind, limiter := Limiter("2/minute", clock=clock))
    assert [get(f"/login/{name}/200").text for name in ("ann", "ann", "bob")] == ["1", "0", "1"]
    refused = get("/login/ann/200")
    assert (refused.status_code, refused.json()["violated-policies"]) == (429, ["minute"])
    assert [refused.headers.get_list(name) for name in ("retry-after", "x-ratelimit-remaining")] == [["60"], ["0"]]
    limiter.reset("ann")
    assert get("/login/ann/200").text == "1"


@each_framework
def test_enforce_counts_only_failures_holds_leases_and_bans(kind, clock):
    limiter = Limiter(["2/minute", Concurrent(1)], clock=clock)
    get = login_app(kind, limiter, charge_if=lambda status: status == 401, ban="1 hour")
    responses = [get(f"/login/ann/{code}") for code in (200, 200, 200, 401, 401, 200)]
    assert statuses(responses) == [200, 200, 200, 401, 401, 429] and responses[-1].headers["retry-after"] == "3600"


def test_enforce_names_what_it_lacks():
    request = Request({"type": "http", "headers": [], "path": "/"})
    with pytest.raises(RuntimeError, match=r"install\(app\)"):
        enforce(request, Limiter("1/s"), charge_if=bool)
    with pytest.raises(TypeError, match="needs a Limiter"):
        enforce(request, "1/s")
    with pytest.raises(TypeError, match="needs a request of"):
        enforce({}, Limiter("1/s"))
    with pytest.raises(TypeError, match="not async"):
        enforce(request, Limiter("1/s"), key=lambda request: asyncio.sleep(0))


def test_with_limiting_off_enforce_gives_a_decision_that_can_be_settled(monkeypatch):
    monkeypatch.setattr("tidegate._http.request_limiter.RequestLimiter.is_enabled", False)
    limiter = Limiter("0/s")
    request = Request({"type": "http", "headers": [], "path": "/"})
    for decision in (enforce(request, limiter), web.decision_of(request, limiter)):
        assert decision and list(decision.limits) == ["second"]
        limiter.settle(decision, 5)
    assert limiter.peek().limits["second"].used == 0


def test_each_enforce_counts_but_the_first_shares_the_middlewares_charge_and_its_proxies():
    app, limiter = fastapi.FastAPI(), Limiter("9/hour")
    app.add_middleware(asgi.RateLimitMiddleware, limiter, trusted_proxies=["192.0.2.1"])

    @app.get("/")
    def batch(request: Request):
        return [enforce(request, limiter).remaining for _ in range(3)]

    assert asgi_client(app)("/", headers={"X-Forwarded-For": "10.0.0.1"}).json() == [8, 7, 6]
    assert limiter.peek("10.0.0.1").remaining == 6


def test_websocket_messages():
    app, limiter = fastapi.FastAPI(), Limiter("3/hour")
    install(app)

    @app.websocket("/")
    async def chat(socket: fastapi.WebSocket):
        await enforce_async(socket, limiter)
        await socket.accept()
        async for _ in socket.iter_text():
            await socket.send_json((await enforce_async(socket, limiter)).remaining)

    async def main():
        async with served(app) as session:
            async with session.ws_connect("/") as socket:
                replies = [(await socket.send_str(""), await socket.receive())[1].data for _ in range(3)]
            with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
                await session.ws_connect("/")
        return replies

    assert asyncio.run(main()) == ["1", "0", 1008]


def user_app(*dependencies):
    def authenticate(request: Request):
        request.state.user = request.headers.get("x-user", False)

    app = fastapi_app(bool, [Depends(authenticate), *dependencies])
    install(app)
    return app


def as_users(get, *names, header="X-User"):
    return statuses(get(headers={header: name} if name else None) for name in names)


def test_a_user_that_a_dependency_has_set(caplog):
    limiter = Limiter("1/hour")
    get = asgi_client(user_app(Depends(RateLimit(limiter, key="user"))))
    assert as_users(get, None, "alice", "alice", "bob", None) == [200, 200, 429, 200, 429]
    assert get(peer="192.0.2.2").status_code == 200 and not caplog.records
    limiter.block(key_for("user", 7), 3600)
    assert as_users(get, "7") == [429]


def late_user_in_flask():
    app = flask_app(bool)
    for_flask.install(app, "9/hour", key="user")
    app.before_request(lambda: setattr(flask.g, "user", "ann"))
    return wsgi_client(app)


@pytest.mark.parametrize(
    "make", [lambda: asgi_client(asgi.RateLimitMiddleware(user_app(), "9/hour", key="user")), late_user_in_flask]
)
def test_a_user_who_appears_too_late_is_an_error(caplog, make):
    ask = make()
    assert [ask(headers={"X-User": name}).status_code for name in ("alice", "bob")] == [200, 500]
    assert caplog.text.count("authenticated only after this adapter") == 1


def test_a_late_user_is_an_error_however_many_anonymous_requests_came_first():
    ask = asgi_client(asgi.RateLimitMiddleware(user_app(), "999/hour", key="user"))
    assert as_users(ask, *[None] * 101, "alice", "bob") == [200] * 102 + [500]


@pytest.mark.parametrize(
    ("kind", "values", "request_options"),
    [
        ("ip", ["2001:db8::1:2"], {"peer": "2001:db8::9"}),
        ("ip", [ipaddress.ip_address("::ffff:192.0.2.1")], {}),
        ("header:Authorization", ["token"], {"headers": {"Authorization": "bearer  token"}}),
        ("header:X-Key", ["10.0.0.1"], {"headers": {"X-Key": "10.0.0.1"}}),
        (("ip", "route", "global", "method", "host"), ["192.0.2.1", "/users/{id}", "get", "TEST"], {}),
        ("global", [], {}),
    ],
)
def test_key_for(kind, values, request_options):
    limiter = Limiter("9/hour")
    build("asgi", limiter, key=kind)(**request_options)
    assert limiter.peek(key_for(kind, *values)).remaining == 8


@pytest.mark.parametrize("arguments", [("ip", "shop.example"), ("ip",), ("user", None), ("users", 1), ("user", 1, 2)])
def test_key_for_refuses_what_no_request_has(arguments):
    with pytest.raises((TypeError, ValueError)):
        key_for(*arguments)


@pytest.mark.parametrize("outer_cost", [None, 1])
def test_a_limiters_own_decision_can_be_settled(outer_cost):
    app, site, tokens = fastapi.FastAPI(), Limiter("5/hour"), Limiter("9000/hour")
    app.add_middleware(asgi.RateLimitMiddleware, site)
    if outer_cost:
        app.add_middleware(asgi.RateLimitMiddleware, tokens)
    install(app)

    @app.get("/")
    def chat(request: Request, binding: Annotated[object, Depends(RateLimit(tokens, cost=500))]):
        with pytest.raises(ValueError, match=r"decision_of\(request, limiter\)"):
            tokens.settle(binding, 20)
        assert web.decision_of(request, Limiter("1/s")) is None
        tokens.settle(web.decision_of(request, tokens), 20)

    assert asgi_client(app)("/").status_code == 200 and tokens.peek("192.0.2.1").remaining == 8980


@pytest.mark.parametrize(
    ("outer", "inner", "used"),
    [
        ({"charge_if": lambda status: False}, {}, 1),
        ({}, {"charge_if": lambda status: False}, 1),
        ({"charge_if": lambda status: False, "cost": 5}, {"cost": 2}, 2),
        ({"cost": 2}, {"charge_if": lambda status: False, "cost": 5}, 2),
        ({"charge_if": lambda status: False, "cost": 2}, {"cost": 5}, 5),
        ({"charge_if": lambda status: False, "cost": 2}, {"charge_if": lambda status: False, "cost": 5}, 0),
    ],
)
def test_nested_adapters_keep_the_highest_cost_that_either_still_asks(outer, inner, used):
    limiter = Limiter("9/hour")
    assert nested(limiter, RateLimit(limiter, **inner), **outer)().status_code == 200
    assert limiter.peek("192.0.2.1").limits["hour"].used == used


def test_a_quota_can_be_charged_only_for_what_is_served():
    quota = Limiter("9/day")
    get = nested(quota, RateLimit("1/hour"), charge_if=lambda status: status != 429)
    assert statuses([get(), get(), get()]) == [200, 429, 429] and quota.peek("192.0.2.1").remaining == 8


def test_one_policy_in_two_adapters_with_their_own_options_is_charged_once(tmp_path):
    (tmp_path / "p.toml").write_text('name = "n"\n[[rule]]\nname = "a"\nlimit = "10/hour"')
    policy = Policy.load(tmp_path / "p.toml")
    get = nested(policy, RateLimit(policy, trusted_proxies=["10.0.0.0/8"]))
    assert statuses(get() for _ in range(11)) == [200] * 10 + [429]


def test_a_shadow_rule_in_two_adapters_counts_a_request_once(tmp_path):
    (tmp_path / "p.toml").write_text('name = "n"\n[[rule]]\nname = "a"\nlimit = "2/hour"\nshadow = true')
    seen = []
    policy = Policy.load(tmp_path / "p.toml", observer=seen.append)
    get = nested(policy, RateLimit(policy))
    assert statuses([get(), get(), get()]) == [200] * 3
    assert [bool(each.decision) for each in seen] == [True, True, False]


def test_a_refusal_that_was_caught_does_not_pay_for_an_adapter_further_in():
    limiter = Limiter("2/hour")

    async def try_for_more(request: Request):
        with pytest.raises(RateLimited):
            await enforce_async(request, limiter, cost=5)

    app = fastapi_app(bool, [Depends(try_for_more), Depends(RateLimit(limiter))])
    install(app)
    get = asgi_client(app)
    assert statuses([get(), get(), get()]) == [200, 200, 429]


@pytest.mark.parametrize("by_chooser", [False, True])
@pytest.mark.parametrize(
    ("is_free", "path", "second"),
    [
        (lambda request: request.path == "/health", "/files/../health", 429),
        (lambda request: not request.path.startswith("/files/"), "/files/../a", 429),
        (lambda request: request.path.startswith("/free/"), "/free/../files/a", 429),
        (lambda request: request.method == "GET", "/files/../a", 200),
    ],
)
def test_a_path_with_dots_goes_free_only_if_it_does_both_ways(is_free, path, second, by_chooser):
    app, limiter = flask.Flask(__name__), Limiter("1/hour")
    app.add_url_rule("/<path:rest>", "any", lambda rest: rest)
    if by_chooser:
        for_flask.install(app, lambda request: None if is_free(request) else limiter)
    else:
        for_flask.install(app, limiter, exempt=is_free)
    assert statuses(app.test_client().get(path) for _ in range(2)) == [200, second]


def test_a_limit_that_a_request_meets_with_two_numbers_is_an_error():
    base, app = Limiter("9/hour"), flask.Flask(__name__)
    app.testing = True
    for_flask.install(app, base)
    app.get("/")(for_flask.rate_limit(base.with_limits("8/hour"))(lambda: ""))
    with pytest.raises(ValueError, match=r"'hour' under one key as .*9/hour.* and as .*8/hour.*a Limiter of its own"):
        app.test_client().get("/")


@pytest.mark.parametrize(
    ("outer", "inner", "used"),
    [
        ({"quota": None}, {"quota": "50/day"}, {"burst": 2, "quota": 2}),
        ({"quota": "9/minute"}, {"quota": "50/day"}, {"burst": 2, "quota": 2}),
        ({"quota": "50/day"}, {"quota": "50/day", "burst": None}, {"burst": 1, "quota": 2}),
    ],
)
def test_a_limit_that_two_variants_have_alike_is_charged_once(outer, inner, used, clock):
    base = Limiter({"burst": "9/hour", "quota": "5/day"}, clock=clock)
    assert nested(base.with_limits(outer), RateLimit(base.with_limits(inner), cost=2))().status_code == 200
    found = base.with_limits({"quota": "50/day"}).peek("192.0.2.1").limits
    assert {name: status.used for name, status in found.items()} == used


def test_a_limit_that_has_one_key_in_two_adapters_is_charged_once(clock):
    limiter = Limiter({"address": "2/hour", "team": "9/hour"}, clock=clock)
    get = nested(limiter, RateLimit(limiter, key={"address": "ip", "team": "header:X-Team"}))
    assert as_users(get, "a", "a", "a", header="X-Team") == [200, 200, 429]


def test_where_the_status_cannot_be_known_the_charge_stays():
    app, limiter = fastapi_app(bool), Limiter("2/hour")
    app.add_exception_handler(Exception, lambda request, error: PlainTextResponse("", 401))
    app.add_middleware(asgi.RateLimitMiddleware, limiter, charge_if=lambda status: status == 401)
    assert statuses(map(asgi_client(app), ["/boom"] * 3)) == [401, 401, 429]


def test_breaches_that_race_count_as_one(redis_url, clock):
    limiter = Limiter("0/s", store=f"{redis_url}?timeout=20", name="racing bans", clock=clock)
    get = build("wsgi", limiter, ban=[60, 600])
    with ThreadPoolExecutor(8) as threads:
        assert set(statuses(threads.map(lambda _: get(), range(8)))) == {429}
    assert limiter.peek("192.0.2.1").limits["second"].blocked_for == 60


def test_with_a_key_for_each_limit_only_the_one_that_breached_is_banned(clock):
    limiter = Limiter({"address": "9/s", "team": "1/s"}, clock=clock)
    get = build("asgi", limiter, key={"address": "ip", "team": "header:X-Team"}, ban=60)
    assert as_users(get, "a", "a", "b", header="X-Team") == [200, 429, 200]


@pytest.mark.parametrize("way", ["added", "wrapped", "dependency"])
def test_fastapis_own_handler_shapes_the_refusal(way):
    app = fastapi_app(bool, [Depends(RateLimit("1/hour"))] * (way == "dependency"))
    app.add_exception_handler(429, lambda request, error: JSONResponse({"error": request.url.path}, error.status_code))
    app.add_middleware(asgi.RateLimitMiddleware, "1/hour") if way == "added" else install(app)
    get = asgi_client(asgi.RateLimitMiddleware(app, "1/hour") if way == "wrapped" else app)
    with isolated():
        _, refused = get(), get()
    assert (refused.json(), refused.headers.get_list("retry-after")) == ({"error": "/users/1"}, ["3600"])


@pytest.mark.parametrize("way", ["install", "decorator"])
@pytest.mark.parametrize(("handled", "body"), [(429, "slow down"), (Exception, "violated-policies")])
def test_flasks_own_handler_and_after_request_shape_the_refusal(way, handled, body):
    app = flask_app(bool, for_flask.rate_limit("1/hour")) if way == "decorator" else flask_app(bool)
    if way == "install":
        for_flask.install(app, "1/hour")
    app.errorhandler(handled)(lambda error: ("slow down", 429))
    app.after_request(lambda response: response.headers.set("Access-Control-Allow-Origin", "*") or response)
    get = wsgi_client(app)
    with isolated():
        _, refused = get(), get()
    assert refused.status_code == 429 and body in refused.text
    assert (refused.headers["access-control-allow-origin"], refused.headers["retry-after"]) == ("*", "3600")


def test_a_default_for_a_flask_application_or_blueprint():
    app, shop = flask.Flask(__name__), flask.Blueprint("shop", __name__)
    for_flask.install(app, "3/minute", key=("ip", "route"))
    for_flask.install(shop, "1/minute")
    app.route("/items/<id>", endpoint="items")(lambda id: "")
    app.route("/health", endpoint="health")(exempt(lambda: ""))
    app.route("/own", endpoint="own")(exempt(for_flask.rate_limit("4/minute")(lambda: "")))
    shop.route("/cart")(lambda: "")
    app.register_blueprint(shop)
    get = wsgi_client(app)
    admitted = {
        path: sum(get(path.format(number)).status_code != 429 for number in range(6))
        for path in ("/items/{}", "/health", "/own", "/cart", "/static/{}")
    }
    assert list(admitted.values()) == [3, 6, 4, 1, 6]


def test_flask_releases_a_lease_when_an_error_is_propagated():
    limiter = Limiter(Concurrent(1))
    app = flask_app(bool, for_flask.rate_limit(limiter))
    app.testing = True
    with pytest.raises(KeyError):
        app.test_client().get("/boom")
    assert limiter.peek("127.0.0.1")


@pytest.mark.parametrize("key", [("ip", "route"), "param:id"])
def test_the_wsgi_middleware_says_that_it_knows_no_routes(key):
    with pytest.raises(ValueError, match=r"flask\.install"):
        wsgi.RateLimitMiddleware(flask_app(bool), "3/minute", key=key)


def test_so_does_asgi_middleware_that_cannot_see_them():
    ask = asgi_client(asgi.RateLimitMiddleware(hello_asgi, "3/minute", key="route"))
    assert [ask().status_code for _ in range(2)] == [500, 500]


@pytest.mark.parametrize("way", ["added", "added, not installed", "wrapped", "dependency"])
def test_exempt_views_and_the_openapi_in_fastapi(way, monkeypatch):
    monkeypatch.setattr("tidegate.web._views.Exemptions.exist", False)
    app = fastapi.FastAPI(dependencies=[Depends(RateLimit("2/hour"))] * (way == "dependency"))
    app.get("/items/{id}")(lambda id: "")
    app.get("/health")(exempt(lambda: ""))
    if way.startswith("added"):
        app.add_middleware(asgi.RateLimitMiddleware, "2/hour")
    if way in ("added", "dependency"):
        install(app)
    get = asgi_client(asgi.RateLimitMiddleware(app, "2/hour") if way == "wrapped" else app)
    schema = get("/openapi.json", peer="192.0.2.2").json() if way == "added, not installed" else app.openapi()
    assert ["429" in each["get"]["responses"] for each in schema["paths"].values()] == [True, False]
    assert statuses(map(get, ["/health"] * 3 + ["/items/1"] * 3)) == [200] * 5 + [429]


def test_the_openapi_has_the_429s_of_a_policys_rules(tmp_path):
    rule = '[[rule]]\nname = "a"\npath = "/users/*"\nmethods = "GET"\nlimit = "1/s"'
    (tmp_path / "p.toml").write_text(f'name = "n"\n{rule}')
    app = fastapi.FastAPI()
    app.get("/users/{id}")(lambda id: ""), app.put("/users/{id}")(lambda id: ""), app.get("/other")(lambda: "")
    asgi.RateLimitMiddleware(app, Policy.load(tmp_path / "p.toml"))
    operations = [each for path in app.openapi()["paths"].values() for each in path.values()]
    assert ["429" in each["responses"] for each in operations] == [True, False, False]


def test_in_flask_charge_if_sees_the_status_that_after_request_sets():
    app = flask_app(bool, for_flask.rate_limit("2/hour", charge_if=lambda status: status == 401))
    app.after_request(lambda response: flask.Response(status=401) if response.status_code == 200 else response)
    assert statuses(map(wsgi_client(app), ["/users/1"] * 3)) == [401, 401, 429]


def test_flasks_decorator_returns_its_refusal_to_the_decorators_above_it():
    def catching(view):
        limited = for_flask.rate_limit("0/s")(view)
        return functools.wraps(view)(lambda **arguments: (limited(**arguments), {"X-Seen": "1"}))

    response = wsgi_client(flask_app(bool, catching))()
    assert (response.status_code, response.headers["x-seen"]) == (429, "1")


def test_flasks_blueprints_classes_and_names():
    app, free, own = flask.Flask(__name__), flask.Blueprint("free", __name__), flask.Blueprint("own", __name__)

    class Page(MethodView):
        get, post = exempt(lambda self: ""), lambda self: ""

    for_flask.install(app, "1/hour", key=("route", "method"))
    app.add_url_rule("/page", view_func=Page.as_view("page"))
    exempt(free).route("/free")(lambda: "")
    for_flask.rate_limit("0/hour")(own).route("/own", endpoint="static")(lambda: "")
    app.register_blueprint(free), app.register_blueprint(own)
    get, requests = wsgi_client(app), [("/page", "GET"), ("/page", "POST"), ("/free", "GET"), ("/own", "GET")]
    assert [statuses(get(path, method=method) for _ in range(2)) for path, method in requests] == [
        [200, 200], [200, 429], [200, 200], [429, 429],
    ]  # fmt: skip


def test_a_decorator_above_flasks_route_is_an_error(caplog):
    app = flask.Flask(__name__)

    @for_flask.rate_limit("1/hour")
    @app.route("/")
    def misplaced():
        return ""

    assert [wsgi_client(app)("/").status_code for _ in range(2)] == [500, 500]
    assert "below the route's" in caplog.text


def test_new_limiters_that_are_harder_to_tell_are_reported_too(caplog, monkeypatch):
    monkeypatch.setattr("tidegate.web._new_limiters", NewLimiters())
    get = build("asgi", lambda request: Limiter("1/hour").with_limits("2/hour"))
    for _ in range(30):
        get(), enforce(Request({"type": "http", "headers": [], "path": "/"}), Limiter("1/hour"))
    assert ["with_limits" in record.message for record in caplog.records] == [True, True]


def test_a_breach_right_after_an_unblock_is_the_next_one(clock):
    get = build("asgi", limiter := Limiter("0/s", clock=clock), ban=[60, 600])
    get(), limiter.unblock("192.0.2.1"), get()
    assert limiter.peek("192.0.2.1").limits["second"].blocked_for == 600


def test_a_late_user_with_no_id_gets_a_warning_and_its_response(caplog):
    app = fastapi.FastAPI()

    @app.get("/")
    def view(request: Request):
        request.state.user = object()

    assert asgi_client(asgi.RateLimitMiddleware(app, "9/hour", key="user"))("/").status_code == 200
    assert "only after this adapter has run" in caplog.text


def test_enforce_in_an_applications_own_middleware():
    app, limiter = fastapi.FastAPI(), Limiter("1/hour")
    app.get("/")(lambda: "")

    @app.middleware("http")
    async def limit(request, call_next):
        await enforce_async(request, limiter)
        return await call_next(request)

    install(app)
    assert statuses(map(asgi_client(app), "//")) == [200, 429]


def test_exempt_on_a_method_of_starlette_and_on_what_is_no_view():
    class Page(HTTPEndpoint):
        get, post = exempt(lambda self, request: PlainTextResponse("")), lambda self, request: PlainTextResponse("")

    app = fastapi.FastAPI()
    app.add_route("/", Page)
    get = asgi_client(asgi.RateLimitMiddleware(app, "0/hour"))
    assert statuses([get("/"), get("/", method="POST")]) == [200, 429]
    with pytest.raises(TypeError, match="exempt= option"):
        exempt(fastapi.APIRouter())


@pytest.mark.parametrize("is_above", [True, False])
def test_exempt_in_litestar(is_above):
    def view() -> str:
        return ""

    route = litestar.get("/", sync_to_thread=True)
    handlers = [exempt(route(view)) if is_above else route(exempt(view))]
    limit = DefineMiddleware(asgi.RateLimitMiddleware, limiter_or_policy="0/hour")
    app = litestar.Litestar(handlers, middleware=[limit], logging_config=None)
    assert asgi_client(app)("/").status_code == 200


@pytest.mark.parametrize("order", [1, -1])
def test_a_request_that_one_dependency_refuses_costs_nothing_under_the_others(order):
    site, quota = Limiter("9/day"), Limiter("1000/day")
    app = fastapi_app(bool, [Depends(RateLimit(quota, cost=100)), Depends(RateLimit("1/hour"))][::order])
    install(app)
    get = asgi_client(asgi.RateLimitMiddleware(app, site))
    assert statuses(get() for _ in range(5)) == [200] + [429] * 4
    assert [each.peek("192.0.2.1").remaining for each in (quota, site)] == [900, 4]


@each_framework
def test_enforce_again_and_again_holds_one_lease(kind):
    limiter, app = Limiter(Concurrent(2)), flask.Flask(__name__) if kind.startswith("flask") else fastapi.FastAPI()

    def view(request: Request = flask.request):
        return [enforce(request, limiter) and limiter.peek("192.0.2.1").remaining for _ in range(4)]

    async def view_async(request: Request = flask.request):
        return [await enforce_async(request, limiter) and limiter.peek("192.0.2.1").remaining for _ in range(4)]

    app.get("/")(view_async if kind.endswith("async") else view)
    get = wsgi_client(app) if kind.startswith("flask") else asgi_client(asgi.RateLimitMiddleware(app, "9/hour"))
    assert get("/").json() == [1] * 4 and limiter.peek("192.0.2.1").remaining == 2


@pytest.mark.native
def test_a_warm_request_under_one_rule_crosses_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr("tidegate._policy.policy._CHECK_EVERY", 3600)
    (tmp_path / "p.toml").write_text('name = "n"\n[[rule]]\nname = "a"\nlimit = "10/hour"')
    files, sent = set(), []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})

    async def send(message):
        sent.append(message)

    async def main(middleware):
        for profile in (None, None, lambda frame, event, _: files.add(frame.f_code.co_filename)):
            scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "client": ("192.0.2.1", 1)}
            sys.setprofile(profile)
            try:
                await middleware(scope, None, send)
            finally:
                sys.setprofile(None)

    gc.collect()  # Or the finalizers of what earlier tests left could run in the request.
    asyncio.run(main(asgi.RateLimitMiddleware(app, Policy.load(tmp_path / "p.toml"))))
    ours = [name for name in files if Path(name).is_relative_to(Path(web.__file__).parent.parent)]
    assert dict(sent[-1]["headers"])[b"x-ratelimit-remaining"] == b"7" and 0 < len(ours) <= 12, sorted(ours)
