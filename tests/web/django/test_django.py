"""What is particular to Django, DRF and django-ninja."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.core.exceptions import BadRequest, ImproperlyConfigured, PermissionDenied
from django.http import HttpResponse
from django.test import RequestFactory, override_settings
from django.urls import path
from django.utils import translation
from django.utils.asyncio import async_unsafe
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject
from django.views import View
from ninja.errors import AuthenticationError, Throttled
from ninja.testing import TestClient as NinjaClient
from ninja.throttling import BaseThrottle
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import action, api_view
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from tidegate import Concurrent, Limiter
from tidegate.web import enforce, enforce_async, exempt, key_for
from tidegate.web._django_settings import check_settings
from tidegate.web.django import rate_limit
from tidegate.web.drf import throttle
from tidegate.web.ninja import Throttle

from tests.support import ROOT
from tests.support.django_apps import MIDDLEWARE, django_client, django_urls, ninja_api
from tests.support.servers import run_python

AUTHENTICATION = "django.contrib.auth.middleware.AuthenticationMiddleware"
SITE = Limiter("1/hour")
both = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@pytest.fixture
def two(clock):
    return Limiter("2/minute", clock=clock)


def ok(request, **_):
    return HttpResponse()


def is_401(status):
    return status == 401


def user_in(request):
    name = request.headers.get("Authorization")
    return name and SimpleNamespace(pk=name, is_authenticated=True)


class Tokens(BaseAuthentication):
    def authenticate(self, request):
        return (user, "token") if (user := user_in(request)) else None

    def authenticate_header(self, request):
        return "Token"


class LazyUser(MiddlewareMixin):
    def process_request(self, request):
        request.user = SimpleLazyObject(async_unsafe(lambda: user_in(request)))


class AnswersErrors(MiddlewareMixin):
    def process_exception(self, request, exception):
        return HttpResponse(status=401) if isinstance(exception, KeyError) else None


def drf(method, **attributes):
    return type("View", (APIView,), {"authentication_classes": [Tokens], "get": method, **attributes}).as_view()


def ninja(operation, api=None, **options):
    api = api or ninja_api()
    api.get("/", **options)(operation)
    return api.urls


def serve(view, is_async=False, **overrides):
    django_urls(path("", view))
    get = django_client(is_async, **overrides)
    return lambda user=None: get("/", headers=user and {"Authorization": user})


def statuses(get, arguments):
    return [get(each).status_code for each in arguments]


def placed(place, limiter, body, **options):
    """A view that calls `body`, and is limited in that way."""
    limit = rate_limit(limiter, **options)

    def plain(request):
        return body()

    def enforcing(request):
        enforce(request, limiter, **options)
        return body()

    async def plain_async(request):
        return body()

    async def enforcing_async(request):
        await enforce_async(request, limiter, **options)
        return body()

    def above_ninja():
        api = ninja_api()
        limit(api.get("/", auth=user_in)(plain))
        return api.urls

    return {
        "drf-throttle": lambda: drf(staticmethod(plain), throttle_classes=[throttle(limiter, **options)]),
        "drf-method": lambda: drf(limit(lambda self, request: body())),
        "drf-enforce": lambda: drf(staticmethod(enforcing)),
        "ninja-throttle": lambda: ninja(plain, auth=user_in, throttle=Throttle(limiter, **options)),
        "ninja-throttle-async": lambda: ninja(plain_async, auth=user_in, throttle=Throttle(limiter, **options)),
        "ninja-decorator": lambda: ninja(limit(plain), auth=user_in),
        "ninja-decorator-async": lambda: ninja(limit(plain_async), auth=user_in),
        "ninja-decorator-above": above_ninja,
        "ninja-enforce": lambda: ninja(enforcing, auth=user_in),
        "ninja-enforce-async": lambda: ninja(enforcing_async, auth=user_in),
    }[place]()


PLACES = ["drf-throttle", "drf-method", "drf-enforce", "ninja-decorator-above"]
PLACES += [f"ninja-{way}{end}" for way in ("throttle", "decorator", "enforce") for end in ("", "-async")]
everywhere = pytest.mark.parametrize("place", PLACES)
with_and_without_middleware = pytest.mark.parametrize("middleware", [[], [MIDDLEWARE]], ids=["alone", "middleware"])


@everywhere
@with_and_without_middleware
def test_each_user_has_a_budget(place, middleware, two):
    get = serve(placed(place, two, HttpResponse, key="user"), "async" in place, MIDDLEWARE=middleware)
    assert statuses(get, ["ann", "ann", "ann", "bob"]) == [200, 200, 429, 200]
    assert (get("ann").headers["retry-after"], get("bob").headers["x-ratelimit-remaining"]) == ("60", "0")
    assert get("ann").json()["violated-policies"] == ["minute"]
    two.reset(key_for("user", "ann"))
    assert get("ann").status_code == 200


@everywhere
@with_and_without_middleware
def test_charge_if_sees_what_the_framework_makes_of_an_error(place, middleware):
    errors = [None, KeyError, None, *[AuthenticationFailed if "drf" in place else AuthenticationError] * 2]

    def body():
        if error := errors.pop(0):
            raise error
        return HttpResponse()

    limiter = Limiter(["2/hour", Concurrent(1)])
    get = serve(placed(place, limiter, body, charge_if=is_401), "async" in place, MIDDLEWARE=middleware)
    assert statuses(get, ["ann"] * 6) == [200, 500, 200, 401, 401, 429]


@pytest.mark.parametrize("ours", [[], [MIDDLEWARE]])
def test_charge_if_sees_what_other_middleware_makes_of_an_error(ours, two):
    middleware = [*ours, f"{__name__}.AnswersErrors"]
    for charge_if, last in [(lambda status: status != 401, 401), (is_401, 429)]:
        get = serve(rate_limit(two, charge_if=charge_if)(lambda request: {}["user"]), MIDDLEWARE=middleware)
        assert statuses(get, [None] * 3) == [401, 401, last]


@both
def test_charge_if_sees_the_400_that_django_makes_of_an_error(is_async, two):
    def view(request):
        raise BadRequest

    limited = rate_limit(two, charge_if=lambda status: status != 400)(view)
    assert statuses(serve(limited, is_async), [None] * 3) == [400] * 3


def test_charge_if_does_not_guess_the_status_of_an_error_that_the_application_catches(two):
    @rate_limit(two, charge_if=is_401)
    def log_in(request):
        raise PermissionDenied

    def view(request):
        try:
            return log_in(request)
        except PermissionDenied:
            return HttpResponse(status=401)

    assert statuses(serve(view), [None] * 3) == [401, 401, 429]


def test_djangos_own_errors_have_their_status_unless_a_handler_may_change_it(two):
    def view(request):
        raise PermissionDenied

    limited = rate_limit(two, charge_if=is_401)(view)
    assert statuses(serve(limited), [None] * 3) == [403] * 3
    django_urls(path("", limited)).handler403 = lambda request, exception: HttpResponse(status=401)
    assert statuses(django_client(), "///") == [401, 401, 429]


def test_ninja_keeps_a_token_as_a_digest_and_a_row_apart_from_a_user(two):
    for caller in ("secret", SimpleNamespace(pk=7)):
        serve(ninja(lambda request: "", auth=lambda request, caller=caller: caller, throttle=Throttle(two)))()
    keys = key_for("header:X-Token", "secret"), key_for("user", "secret"), key_for("user", 7), "192.0.2.1"
    assert [two.peek(key, 0).remaining for key in keys] == [1, 2, 2, 2]


def test_throttles_are_keyed_by_user_and_else_quietly_by_address(two, caplog):
    for place in ("drf-throttle", "ninja-throttle"):
        serve(placed(place, two, HttpResponse))("ann")
    serve(placed("drf-throttle", two, HttpResponse))()
    serve(ninja(lambda request: "", auth=lambda request: True, throttle=Throttle(two)))()
    assert not two.peek(key_for("user", "ann")) and not two.peek("192.0.2.1") and not caplog.records


@pytest.mark.parametrize("framework", ["drf", "ninja"])
def test_middleware_that_cannot_see_the_user_says_so(framework, caplog):
    view = placed(f"{framework}-throttle", Limiter("9/s"), HttpResponse)
    get = serve(view, MIDDLEWARE=[MIDDLEWARE], TIDEGATE={"limiter": "9/s", "key": "user"})
    assert statuses(get, ["ann", "bob"]) == [200, 500]
    assert caplog.text.count("authenticated only after this adapter") == 1


@pytest.mark.parametrize("way", ["middleware", "decorator", "enforce", "ninja"])
def test_a_lazy_user_is_loaded_outside_the_event_loop(way, two):
    async def view(request):
        if way == "enforce":
            await enforce_async(request, two, key="user")
        return HttpResponse()

    views = {"decorator": rate_limit(two, key="user")(view), "ninja": ninja(view, throttle=Throttle(two))}
    config = {"limiter": two, "key": "user"} if way == "middleware" else {}
    get = serve(views.get(way, view), True, MIDDLEWARE=[f"{__name__}.LazyUser", MIDDLEWARE], TIDEGATE=config)
    assert statuses(get, ["ann", "ann", "ann", "bob"]) == [200, 200, 429, 200]


def test_an_async_operation_never_makes_a_blocking_call():
    class AsyncOnly(Limiter):
        hit = settle = release = None

    limiter = AsyncOnly(["1/hour", Concurrent(1)])
    get = serve(placed("ninja-throttle-async", limiter, HttpResponse, charge_if=is_401), True)
    assert statuses(get, ["ann"] * 2) == [200, 200]


@pytest.mark.parametrize("way", ["throttle", "decorator", "enforce"])
def test_the_applications_handlers_shape_the_refusal(way, clock):
    def view(request):
        if way == "enforce":
            enforce(request, limiter)
        return HttpResponse()

    def shape(error):
        return HttpResponse(f"wait {error.wait}", status=error.status_code)

    limiter, api = Limiter("1/minute", clock=clock), ninja_api()
    api.add_exception_handler(Throttled, lambda request, error: shape(error))
    view = rate_limit(limiter)(view) if way == "decorator" else view
    in_drf = drf(
        staticmethod(view),
        throttle_classes=[throttle(limiter)] * (way == "throttle"),
        get_exception_handler=lambda self: lambda error, context: shape(error),
    )
    limiter.hit("192.0.2.1")
    for each in (in_drf, ninja(view, api, throttle=[Throttle(limiter)] * (way == "throttle"))):
        refused = serve(each)()
        assert (refused.status_code, refused.text, refused.headers["retry-after"]) == (429, "wait 60", "60")


def test_a_throttle_after_one_that_refused_is_not_charged(two):
    get = serve(drf(staticmethod(ok), throttle_classes=[throttle("1/hour"), throttle(two)]))
    assert statuses(get, [None] * 3) == [200, 429, 429] and two.peek("192.0.2.1").remaining == 1


def test_ninjas_test_client():
    api = ninja_api(throttle=Throttle("1/hour"))
    api.get("/")(lambda request: "")
    assert statuses(NinjaClient(api).get, "//") == [200, 429]


@both
def test_enforce_in_a_plain_view(is_async, two):
    def view(request):
        return HttpResponse(enforce(request, two).remaining)

    with pytest.raises(RuntimeError, match=r"enforce needs .*RateLimitMiddleware"):
        view(RequestFactory().get("/"))
    get = serve(view, is_async, MIDDLEWARE=[MIDDLEWARE], TIDEGATE={"headers": "draft-11"})
    assert [get().text, get().text] == ["1", "0"] and "ratelimit" in get().headers
    for refused in (get(), serve(rate_limit("9/s")(view), is_async)()):
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "60")


@pytest.mark.process
def test_enforce_in_ninja_with_nothing_set_up():
    program = """
import logging
logging.disable()
from tests.support.django_apps import *
from tidegate import Limiter
from tidegate.web import enforce
api, limiter = ninja_api(), Limiter("1/hour")
api.get("/")(lambda request: enforce(request, limiter).remaining)
django_urls(path("", api.urls))
get = django_client()
print(get("/").status_code, get("/").status_code, "retry-after" in get("/").headers)
"""
    assert run_python(program, cwd=ROOT).endswith("200 429 True")


def test_the_decorator_straight_on_methods():
    class Page(View):
        @rate_limit("1/hour")
        def get(self, request):
            return HttpResponse()

    class AsyncPage(View):
        @rate_limit("2/hour")
        def dispatch(self, request):
            return super().dispatch(request)

        @rate_limit("9/hour")
        async def get(self, request):
            return HttpResponse()

    assert statuses(serve(Page.as_view()), [None] * 2) == [200, 429]
    assert [asyncio.run(AsyncPage.as_view()(RequestFactory().get("/"))).status_code for _ in "abc"] == [200, 200, 429]
    with pytest.raises(TypeError, match="method_decorator"):
        rate_limit("1/s")(Page)
    with pytest.raises(TypeError, match="takes the request"):
        rate_limit("1/s")(lambda self: None)(Page())


@both
def test_the_middleware_limits_all_but_exempt_views(is_async):
    @exempt
    class Page(View):
        get = staticmethod(ok)

    class Things(ViewSet):
        def list(self, request):
            return Response()

        @exempt
        @action(detail=False)
        def free(self, request):
            return Response()

    api = ninja_api()
    api.get("/ninja")(exempt(lambda request: ""))
    api.post("/ninja")(lambda request: "")
    free = {
        "function": exempt(lambda request: HttpResponse()),
        "class": Page.as_view(),
        "method": drf(exempt(lambda self, request: Response())),
        "action": Things.as_view({"get": "free"}),
        "above": exempt(api_view()(lambda request: Response())),
        "below": api_view()(exempt(lambda request: Response())),
    }
    limited = path("things", Things.as_view({"get": "list"}))
    django_urls(*(path(*each) for each in free.items()), limited, path("", api.urls))
    get = django_client(is_async, MIDDLEWARE=[MIDDLEWARE], TIDEGATE={"LIMITER": "1/hour"})
    assert statuses(get, ["/nowhere", "/nowhere", "/things"]) == [404, 429, 429]
    assert set(statuses(get, [f"/{name}" for name in (*free, "ninja")])) == {200}
    assert get("/ninja", method="POST").status_code == 429


def test_exempt_lifts_an_apis_throttle_but_not_an_operations():
    api = ninja_api(throttle=Throttle("0/s"))
    api.get("/free")(exempt(lambda request: ""))
    api.get("/own", throttle=Throttle("0/s"))(exempt(lambda request: ""))
    api.get("/other")(lambda request: "")
    django_urls(path("", api.urls))
    assert statuses(django_client(), ["/free", "/own", "/other"]) == [200, 429, 429]


@pytest.mark.process
def test_a_default_throttle_in_drf():
    program = """
import django.conf, logging
logging.disable()
django.conf.settings.configure(REST_FRAMEWORK={
    "DEFAULT_THROTTLE_CLASSES": ["__main__.Closed"], "DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None,
})
django.setup()
from tidegate.web import drf, exempt
import sys
assert "rest_framework.views" not in sys.modules
Closed = drf.throttle("0/s")
from django.test import RequestFactory
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response
for decorate in (lambda view: view, exempt, lambda view: exempt(throttle_classes([Closed])(view))):
    print(api_view()(decorate(lambda request: Response()))(RequestFactory().get("/")).status_code)
"""
    assert run_python(program).split() == ["429", "200", "429"]


def test_each_way_to_name_the_limiter(tmp_path, sqlite_url):
    policy = tmp_path / "policy.toml"
    policy.write_text('name = "n"\n[[rule]]\nname = "all"\nlimit = "1/hour"')
    for config in (
        {"limiter": f"{__name__}.SITE"},
        {"policy": policy},
        {"limiter": "1/hour", "store": sqlite_url, "NAME": "n", "on_error": "deny"},
    ):
        assert statuses(serve(ok, MIDDLEWARE=[MIDDLEWARE], TIDEGATE=config), [None] * 2) == [200, 429]


@pytest.mark.parametrize(
    ("config", "others", "number", "message"),
    [
        ({"limitter": "1/s"}, [], "E001", "no key 'limitter'"),
        ("1/s", [], "E001", "must be a dict"),
        ({"limiter": "1/fortnite"}, [], "E001", "fortnite"),
        ({"limiter": "no.such.thing"}, [], "E001", "No module"),
        ({"limiter": "1/s", "LIMITER": "2/s"}, [], "E001", "upper and lower"),
        ({"limiter": SITE, "store": "memory://"}, [], "E001", "only for"),
        ({"limiter": SITE, "policy": "a.toml"}, [], "E001", "not both"),
        ({"policy": "missing.toml"}, [], "E001", "missing.toml"),
        ({"key": "ip"}, [], "E001", "no effect"),
        ({"limiter": "1/s", "key": ("ip", "user")}, [f"{__name__}.Authentication"], "E003", "before there is a user"),
        ({}, [MIDDLEWARE], "E004", "twice"),
    ],
)
def test_mistakes_fail_the_check_and_the_start(config, others, number, message):
    with override_settings(TIDEGATE=config, MIDDLEWARE=[MIDDLEWARE, *others], DEBUG=True):
        assert [(each.id, message in each.msg) for each in check_settings()] == [(f"tidegate.{number}", True)]
        with pytest.raises(ImproperlyConfigured, match=message):
            django_client()


# The real one cannot be imported without Django's auth application.
Authentication = type("AuthenticationMiddleware", (MiddlewareMixin,), {"__module__": AUTHENTICATION.rpartition(".")[0]})


def test_routes_are_found_before_the_language_is_set():
    middleware = [MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    django_urls(*i18n_patterns(path("a", ok), path("b", ok), path("free", exempt(lambda request: ok(request)))))
    with override_settings(TIDEGATE={"limiter": "1/hour", "key": "route"}, MIDDLEWARE=middleware):
        get = django_client()
        statuses = [get(each).status_code for each in ("/de/a", "/fr/b", "/de/a", "/it/free", "/es/free")]
    translation.deactivate()
    assert statuses == [200, 200, 429, 200, 200]


def test_warnings():
    for proxies, found in [({}, ["tidegate.W004"]), ({"trusted_proxies": []}, [])]:
        options = {"limiter": "1/s", **proxies}
        with override_settings(TIDEGATE=options, MIDDLEWARE=[MIDDLEWARE], USE_X_FORWARDED_HOST=True):
            assert [each.id for each in check_settings()] == found


@pytest.mark.process
def test_the_check_command_runs_the_checks(tmp_path):
    (tmp_path / "conf.py").write_text('INSTALLED_APPS = ["tidegate.web.django"]\nTIDEGATE = {"limiter": "1/s"}')
    command = [sys.executable, "-m", "django", "check", "--settings=conf", f"--pythonpath={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ, timeout=60)
    assert result.returncode == 1 and "tidegate.E002" in result.stderr


@pytest.mark.process
def test_a_server_without_the_middleware_says_so():
    program = """
import logging, sys
logging.basicConfig(stream=sys.stdout)
from tests.support.django_apps import *
settings.TIDEGATE = {"limiter": "1/s"}
django_urls()
get = django_client()
get(), get()
"""
    assert run_python(program, cwd=ROOT).count("nothing reads it") == 1


class AllowsOne(BaseThrottle):
    """A throttle that is not tidegate's."""

    def __init__(self):
        self._answers = iter([True])

    def allow_request(self, *_):
        return next(self._answers, False)

    def wait(self):
        return 7


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("middleware", [[], [MIDDLEWARE]])
@pytest.mark.parametrize("framework", ["drf", "ninja"])
def test_a_request_that_one_throttle_refuses_costs_nothing_under_the_others(framework, middleware, is_ours, order):
    quota, other = Limiter("1000/day"), AllowsOne()
    if framework == "drf":
        throttles = [throttle(quota, key="ip", cost=100), throttle("1/hour") if is_ours else lambda: other]
        view = drf(staticmethod(ok), throttle_classes=throttles[::order])
    else:
        throttles = [Throttle(quota, key="ip", cost=100), Throttle("1/hour") if is_ours else other]
        view = ninja(lambda request: "", throttle=throttles[::order])
    assert statuses(serve(view, MIDDLEWARE=middleware), [None] * 5) == [200] + [429] * 4
    assert quota.peek("192.0.2.1").remaining == 900
