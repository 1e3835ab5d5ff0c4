"""What holds in every framework."""

import asyncio
import functools
import gc

import pytest

from tidegate import Concurrent, LeakyBucket, Limiter, TokenBucket, web
from tidegate._core.clock import steady_now
from tidegate._core.numbers import SECOND
from tidegate._limiter.admission import RENEWER

from tests.support import frameworks
from tests.support.frameworks import KINDS
from tests.support.http import statuses
from tests.support.servers import free_port

BLOCKING_KINDS = ["wsgi", "django", "django-middleware", "drf"]
QUICK_KINDS = ["asgi", "wsgi", "fastapi", "flask", "django", "drf"]


@pytest.fixture(params=[pytest.param(kind, marks=[] if kind in QUICK_KINDS else pytest.mark.slow) for kind in KINDS])
def build(request):
    return functools.partial(frameworks.build, request.param)


@pytest.fixture
def two(clock):
    return Limiter("2/minute", clock=clock)


def test_admissions_and_a_refusal(build, two, clock):
    get = build(two)
    first = get()
    assert (first.text, first.headers["x-ratelimit-limit"], first.headers["x-ratelimit-remaining"]) == ("1", "2", "1")
    assert get("/users/2").text == "0"
    clock.advance(58.6)
    refused = get()
    assert (refused.status_code, refused.headers["retry-after"], refused.headers["x-ratelimit-reset"]) == (
        429,
        "2",
        "2",
    )
    assert (refused.headers["content-type"], refused.json()["violated-policies"]) == (
        "application/problem+json",
        ["minute"],
    )
    assert get(peer="192.0.2.2").text == "1"


def test_options(build, two):
    get = build(
        two,
        key=lambda request: request.header("X-Team"),
        cost=lambda request: 2,
        exempt=lambda request: request.path == "/users/admin",
        refusal=lambda request, decision: ("text/plain", f"{request.method} in {decision.retry_after:g}"),
        headers="none",
    )
    teams = [{"X-Team": "a"}, {"X-Team": "a"}, {"X-Team": "192.0.2.1"}, None, None]
    assert [get(headers=team).text for team in teams] == ["0", "GET in 60", "0", "0", "GET in 60"]
    assert get("/users/admin").text == "exempt"
    assert "x-ratelimit-limit" not in get().headers


def test_a_limiter_chosen_for_each_request(build):
    plans = {"free": Limiter("1/hour"), "pro": Limiter("9/hour")}
    get = build(lambda request: plans.get(request.header("X-Plan")))
    assert [get(headers={"X-Plan": plan}).text for plan in ("free", "pro", "staff")] == ["0", "8", "exempt"]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wsgi"])
def test_a_route_is_its_template(kind, two):
    get = frameworks.build(kind, two, key=("ip", "route"))
    assert statuses(map(get, ["/users/1", "/users/2", "/users/3", "/status/200"])) == [200, 200, 429, 200]


def test_only_failures_count(build, two):
    get = build(two, charge_if=lambda status: status == 401)
    paths = ["/status/200"] * 3 + ["/boom"] + ["/status/401"] * 2 + ["/status/200"]
    assert statuses(map(get, paths)) == [200, 200, 200, 500, 401, 401, 429]


def test_a_preflight_is_free_unless_asked(build, two):
    preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "GET"}
    assert build(two)(method="OPTIONS", headers=preflight).text == "exempt"
    assert build(two)(method="OPTIONS").text == "1"
    assert build(two, preflight=True)(method="OPTIONS", headers=preflight).text == "0"


def test_a_leaky_bucket_holds_the_request(build, clock):
    get = build(Limiter(LeakyBucket("1/s", capacity=5), clock=clock))
    assert [get().status_code and clock.now for _ in range(3)] == [0, 1, 2]


def test_a_lease_lasts_as_long_as_the_response(build):
    limiter, room = Limiter(Concurrent(1)), []
    get = build(limiter, during=lambda: room.append(limiter.peek("192.0.2.1").remaining))
    assert statuses(map(get, ["/stream", "/boom", "/users/1", "/stream"])) == [200, 500, 200, 200]
    assert room == [0] * 6
    limiter.hit("192.0.2.1")
    assert get().headers["retry-after"] == "1"


def test_a_long_stream_renews_its_lease(build, clock):
    limiter, room = Limiter(Concurrent(1, lease=30), clock=clock), []

    def during():
        clock.advance(20)
        RENEWER.renew_due(steady_now() + 20 * SECOND * (len(room) + 1))
        room.append(limiter.peek("192.0.2.1").remaining)

    build(limiter, during=during)("/stream")
    assert room == [0, 0, 0] and limiter.peek("192.0.2.1")


@pytest.mark.parametrize(("on_error", "status"), [("deny", 503), ("allow", 200), ("local", 200)])
def test_an_outage(build, on_error, status):
    limiter = Limiter("5/s", store=f"redis://127.0.0.1:{free_port()}", name="n", on_error=on_error)
    assert build(limiter)().status_code == status


def test_nothing_a_client_sends_is_an_error_or_is_echoed(build):
    limiter = Limiter({"a": "99/s", "b": "99/s", "c": "99/s"})
    keys = {"a": "header:X-Key", "b": lambda request: request.header("X-Key"), "c": ("ip", "path", "host", "user")}
    get = build(limiter, key=keys, cost="header:X-Cost", trusted_proxies=["192.0.2.1"], headers="draft-12")
    for junk in [
        b"",
        b"\xff\xfe",
        b"%s{}\"'<b>",
        b"x" * 70_000,
        b"-5",
        b"\xb2",
        b"[",
        b"[]:",
        b"," * 9999,
        b"::1%\x7f",
    ]:
        response = get("/users/%ff%00", headers=dict.fromkeys(["X-Key", "X-Cost", "X-Forwarded-For"], junk))
        assert response.status_code == 200 and "<b>" not in str(response.headers)
    huge = get(headers={"X-Cost": "9" * 5000})
    assert huge.status_code == 429 and "retry-after" not in huge.headers


@pytest.mark.parametrize(
    ("peer", "forwarded", "key"),
    [
        ("192.0.2.1", ["203.0.113.9"], "192.0.2.1"),
        ("10.0.0.1", ["198.51.100.1, 203.0.113.7:51234"], "203.0.113.7"),
        ("10.0.0.1", ["198.51.100.1", "203.0.113.7,10.0.0.2"], "203.0.113.7"),
        ("::ffff:10.0.0.1", ["[::ffff:203.0.113.7]:80"], "203.0.113.7"),
        ("10.0.0.1", ["203.0.113.7, nonsense, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("2001:db8:0:7:aaaa::1%eth0", [], "2001:db8:0:7::/64"),
        (None, ["203.0.113.7"], "unknown"),
    ],
)
@pytest.mark.parametrize("kind", ["asgi", "wsgi"])
def test_the_clients_address(kind, two, peer, forwarded, key):
    get = frameworks.build(kind, two, trusted_proxies=["10.0.0.0/8"])
    get(peer=peer, headers=[("X-Forwarded-For", line) for line in forwarded])
    assert two.peek(key).remaining == 1


def test_the_forwarded_header_behind_a_unix_socket(two):
    get = frameworks.build("asgi", two, trusted_proxies=["unix"], forwarded_header="Forwarded", ipv6_prefix=48)
    get(peer=None, headers={"Forwarded": 'for="192.0.2.9, proto=https;For="[2001:db8:1:2::9]:443"'})
    assert two.peek("2001:db8:1::/48").remaining == 1


def test_an_api_key_is_not_stored_and_repeating_its_header_gives_no_new_budget(server):
    get = frameworks.build("asgi", Limiter("2/hour", store=f"{server.url}?timeout=20", name="n"), key="header:X-Key")
    assert statuses(get(headers={"X-Key": "secret"}) for _ in range(3)) == [200, 200, 429]
    assert statuses(get(headers=[("X-Key", "secret"), ("X-Key", junk)]) for junk in "abc") == [200, 200, 429]
    assert b"secret" not in b"".join(server("KEYS", "*"))


@pytest.mark.parametrize(
    ("style", "state"),
    [
        ("draft-11", '"burst";r=0;t=1, "d%22%c3%a9";r=4998;t=1, "calls";r=3'),
        ("draft-12", '"burst";a=0;w=1;c=1, "d%22%c3%a9";a=4998;w=1;c=1, "calls";a=3;c=1'),
    ],
)
def test_the_ietf_headers(clock, style, state):
    limits = {"burst": TokenBucket("1/s", burst=2), 'd"é': "5000/day", "calls": Concurrent(3)}
    get = frameworks.build("asgi", Limiter(limits, clock=clock), headers=style)
    headers = [get() for _ in range(3)][-1].headers
    assert (
        headers["ratelimit-policy"]
        == '"burst";q=2;w=2, "d%22%c3%a9";q=5000;w=86400, "calls";q=3;qu="concurrent-requests"'
    )
    assert headers["ratelimit"] == state


def test_one_switch_turns_limiting_off_and_one_call_resets_it(build, sqlite_url):
    get = build(Limiter("1/hour", store=sqlite_url, name="n"))
    assert statuses([get(), get()]) == [200, 429]
    web.set_enabled(False)
    try:
        assert get().text == "exempt"
    finally:
        web.set_enabled(True)
    web.reset_all()
    assert statuses([get(), get()]) == [200, 429]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "address"}, "a key is"),
        ({"key": {"hour": "ip"}}, "exactly the limits"),
        ({"cost": -1}, "the cost"),
        ({"headers": "ietf"}, "draft-11"),
        ({"trusted_proxies": ["proxy.example"]}, "not an address"),
        ({"trusted_proxy": []}, "no option 'trusted_proxy'"),
    ],
)
def test_bad_options_fail_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        frameworks.build("asgi", "1/s", **options)


async def coroutine(request): ...


@pytest.mark.parametrize("option", ["charge_if", "refusal"])
def test_an_async_function_that_is_never_awaited_is_refused_at_once(build, two, option):
    with pytest.raises(TypeError, match=f"{option} must be a function that is not async"):
        build(two, **{option: coroutine})


@pytest.mark.parametrize("kind", BLOCKING_KINDS)
@pytest.mark.parametrize("option", ["exempt", "key", "cost"])
def test_an_async_function_is_refused_at_once_where_requests_are_not_async(kind, two, option):
    with pytest.raises(TypeError, match=f"{option} must be a function that is not async"):
        frameworks.build(kind, two, **{option: coroutine})


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in BLOCKING_KINDS])
def test_async_functions(kind, clock):
    base = Limiter({"a": "5/hour", "b": "99/hour"}, clock=clock)

    async def answer(value):
        return await asyncio.sleep(0, value)

    async def plan(request):
        return base.with_limits({"a": "9/hour"})

    async def cost(request):
        return 2

    keys = {"a": lambda request: answer(request.header("X-Team")), "b": "ip"}
    get = frameworks.build(kind, plan, key=keys, cost=cost, exempt=lambda request: answer("admin" in request.path))
    assert [get(headers={"X-Team": team}).text for team in "xxy"] + [get("/users/admin").text] == [*"757", "exempt"]


@pytest.mark.parametrize("option", ["exempt", "charge_if", "refusal"])
def test_what_is_no_function_is_refused_at_once(build, two, option):
    with pytest.raises(TypeError, match=f"{option} must be a function"):
        build(two, **{option: ["/health"]})


@pytest.mark.parametrize("shape", [lambda value: (value, "x"), lambda value: {"minute": value}], ids=["tuple", "dict"])
def test_a_missing_part_of_a_key_is_the_address(build, two, shape):
    get = build(two, key=lambda request: shape(request.header("x-key")))
    assert statuses([get(), get(), get(), get(peer="192.0.2.2")]) == [200, 200, 429, 200]


@pytest.mark.parametrize("kind", ["query", "cookie", "header"])
def test_keys_from_what_the_client_sends(build, two, kind):
    def ask(*values):
        headers = {"Cookie": "; ".join(["other=1", *(f"k={each}" for each in values)])} if kind == "cookie" else None
        query = "&".join(f"k={each}" for each in values) if kind == "query" else ""
        return get(f"/users/1?{query}", headers=[("K", each) for each in values] if kind == "header" else headers)

    get = build(two, key=f"{kind}:k")
    respelled = {"query": "%61bc", "cookie": '"\\141bc"', "header": "abc"}[kind]
    assert statuses([ask("abc"), ask(respelled), ask("abc"), ask("192.0.2.1")]) == [200, 200, 429, 200]
    assert statuses([ask(), ask("abc", "x"), ask("abc", "y")]) == [200, 200, 429]
    assert not two.peek(web.key_for(f"{kind}:k", "abc")) and two.peek("abc")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wsgi"])
def test_a_key_from_the_path(kind, two):
    get = frameworks.build(kind, two, key="param:id")
    assert statuses(map(get, ["/users/7", "/users/%37", "/users/7", "/users/8"])) == [200, 200, 429, 200]
    assert not two.peek(web.key_for("param:id", 7))


@pytest.mark.parametrize("key", ["header:X-Kye", "user"])
def test_a_key_that_is_never_found_is_reported_once(build, key, caplog, monkeypatch):
    monkeypatch.setattr("tidegate._http.keys._MISSES_BEFORE_WARNING", 3)
    found = build("99/hour", key="header:X-Key")
    found(headers={"X-Key": "a"}), [found() for _ in range(5)]
    assert not caplog.records
    lost = build("99/hour", key=key)
    [lost(headers={"X-Key": "a"}) for _ in range(9)]
    assert [f"key={key.lower()!r}" in record.message for record in caplog.records] == [True]


def test_bans_grow_longer_until_a_reset(build, clock):
    limiter = Limiter("1/s", clock=clock)
    get = build(limiter, ban=[60, "10 minutes", 3600])

    def breach():
        assert get().status_code == 200
        waits = {get().headers["retry-after"] for _ in range(3)}
        clock.advance(int(wait := waits.pop()))
        return waits or wait

    assert [breach() for _ in range(4)] == ["60", "600", "3600", "3600"]
    limiter.reset("192.0.2.1")
    assert [breach(), breach()] == ["60", "600"]
    clock.advance(86_400)
    assert breach() == "60"


def test_a_header_that_the_handler_sets_is_sent_once(build, two):
    response = build(two)("/headers")
    assert response.headers.get_list("x-ratelimit-remaining") == ["77"] and response.headers["x-ratelimit-limit"] == "2"


@pytest.mark.parametrize("limit", [TokenBucket("3/minute"), "3/minute"], ids=["bucket", "log"])
def test_with_none_left_the_ietf_header_has_the_wait_for_the_next(build, clock, limit):
    get = build(Limiter({"perMinute": limit}, clock=clock), headers="draft-11")
    get()
    clock.advance(10)
    assert [get().headers["ratelimit"] for _ in range(2)][
        -1
    ] == f'"perMinute";r=0;t={50 if limit == "3/minute" else 10}'
    assert get().json()["violated-policies"] == ["perMinute"]


def test_the_reset_as_an_epoch_time(build, two, clock):
    clock.set(1_800_000_000)
    assert build(two, headers="x-ratelimit-epoch")().headers["x-ratelimit-reset"] == "1800000060"


def test_a_new_limiter_in_memory_for_each_request_is_reported(build, caplog, sqlite_url):
    base, kept = Limiter("1/hour"), {}
    for chooser in (
        lambda request: base.with_limits("9/hour"),
        lambda request: kept.setdefault(request.path, Limiter("9/hour")),
        lambda request: Limiter("9/hour", store=sqlite_url, name="n"),
    ):
        build(chooser)()
    assert not caplog.records
    get = build(lambda request: Limiter("1/hour"))
    for _ in range(19):
        get()
    assert not caplog.records
    get(), get()
    assert ["with_limits" in record.message for record in caplog.records] == [True]


def test_a_reset_reaches_limiters_that_a_function_has_yet_to_pick(build, sqlite_url):
    Limiter("1/hour", store=sqlite_url, name="n").hit("192.0.2.1")  # An earlier run of the tests.
    base = Limiter("1/hour", store=sqlite_url, name="n")
    get = build(lambda request: base.with_limits("1/hour"))
    for _ in range(2):
        web.reset_all()
        assert statuses([get(), get()]) == [200, 429] and not base.peek("192.0.2.1")


@pytest.mark.slow
def test_a_reset_reaches_a_limiter_that_was_met_only_with_other_numbers(build, sqlite_url):
    base = Limiter("1/day", store=sqlite_url, name="n")
    get = build(lambda request: base.with_limits("9/day"))
    get()
    for _ in range(3):
        web.reset_all()
        gc.collect()
        base.block("192.0.2.1", 60)
        assert get().status_code == 429


def test_a_key_function_that_returns_a_dict_bans_only_the_key_that_breached(build, clock):
    limiter = Limiter({"address": "9/s", "name": "1/s"}, clock=clock)
    get = build(limiter, key=lambda request: {"address": request.address, "name": request.header("X-Name")}, ban=600)
    responses = [get(headers={"X-Name": name}) for name in ("alice", "alice", "bob")]
    assert statuses(responses) == [200, 429, 200] and responses[1].headers["retry-after"] == "600"


def test_charge_if_for_one_limit_leaves_the_others_charged(build, clock):
    limiter = Limiter({"burst": "5/minute", "credits": "100/day"}, clock=clock)
    get = build(limiter, charge_if={"credits": lambda status: status < 400})
    assert statuses([get(), *(get("/status/422") for _ in range(5))]) == [200, 422, 422, 422, 422, 429]
    assert [status.used for status in limiter.peek("192.0.2.1").limits.values()] == [5, 1]


def test_charge_if_for_a_limit_that_is_not_there_is_an_error(two):
    with pytest.raises(ValueError, match="charge_if names 'credits', but the limits are 'minute'"):
        frameworks.build("asgi", two, charge_if={"credits": bool})
    with pytest.raises(TypeError, match="charge_if must be a function"):
        frameworks.build("asgi", two, charge_if={"minute": 400})
    assert frameworks.build("asgi", lambda request: two, charge_if={"credits": bool})().status_code == 500
