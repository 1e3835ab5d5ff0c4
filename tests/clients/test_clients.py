"""The HTTP clients, against a local server."""

import asyncio
import functools
import gzip
import pickle
import subprocess
import sys

import aiohttp
import httpx
import httpx2
import pytest
import requests
from urllib3 import Retry

from tidegate import Concurrent, Limiter, RateLimited
from tidegate.clients import httpx as for_httpx
from tidegate.clients import httpx2 as for_httpx2
from tidegate.clients import status as status_of
from tidegate.clients.aiohttp import Middleware
from tidegate.clients.requests import Adapter

from tests.support import ROOT, provider
from tests.support.servers import Site, free_port


async def trickle(body):
    for chunk in body:
        yield chunk


ADAPTERS = {httpx: for_httpx, httpx2: for_httpx2}


# Each posts a body, calls `during` while the response is open, and returns the status.
def with_httpx(limiter, url, body=b"", during=bool, library=httpx, **options):
    with (
        library.Client(transport=ADAPTERS[library].Transport(limiter, **options), follow_redirects=True) as client,
        client.stream("POST", url, content=body) as response,
    ):
        assert response.extensions["tidegate"]
        during()
        response.read()
        return response.status_code


def with_async_httpx(limiter, url, body=b"", during=bool, library=httpx, **options):
    transport = ADAPTERS[library].AsyncTransport(limiter, **options)

    async def main():
        async with (
            library.AsyncClient(transport=transport, follow_redirects=True) as client,
            client.stream("POST", url, content=body if isinstance(body, bytes) else trickle(body)) as response,
        ):
            during()
            await response.aread()
            return response.status_code

    return asyncio.run(main())


def with_requests(limiter, url, body=b"", during=bool, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", Adapter(limiter, **options))
        response = session.post(url, data=body, stream=True)
        assert response.tidegate
        during()
        assert response.content is not None
        return response.status_code


def with_aiohttp(limiter, url, body=b"", during=bool, **options):
    async def main():
        async with (
            aiohttp.ClientSession(middlewares=[Middleware(limiter, **options)]) as session,
            session.post(url, data=body if isinstance(body, bytes) else trickle(body)) as response,
        ):
            assert response.tidegate
            during()
            await response.read()
            return response.status

    return asyncio.run(main())


with_httpx2 = functools.partial(with_httpx, library=httpx2)
with_async_httpx2 = functools.partial(with_async_httpx, library=httpx2)


@pytest.fixture(params=[with_httpx, with_async_httpx, with_httpx2, with_async_httpx2, with_requests, with_aiohttp])
def post(request):
    return request.param


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def limiter(clock):
    return Limiter("1/s", clock=clock)


def test_requests_and_redirects_are_paced_by_host(post, limiter, site, clock):
    site.script = [(307, {"Location": "/next"}, b"")]
    assert (post(limiter, site.url), post(limiter, site.url), clock.now) == (200, 200, 2)
    assert not limiter.peek("127.0.0.1")
    assert (post(limiter, site.url, key=lambda request: request.method), clock.now) == (200, 2)
    with pytest.raises(RateLimited):
        post(limiter, site.url, timeout=0)


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"Retry-After": "30"}, 30),
        (503, {"Retry-After": "99999"}, 300),
        (429, {"Retry-After": "soon"}, 1),
        (529, {"Retry-After": "30"}, 30),
        (429, {"retry-after-ms": "2500", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "12"}, 2.5),
        (429, {"x-ms-retry-after-ms": "2500"}, 2.5),
        (200, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "12"}, 12),
    ],
)
def test_the_key_backs_off_as_told(post, limiter, site, status, headers, pause):
    site.script = [(status, headers, b"")]
    assert (post(limiter, site.url), len(site.seen)) == (status, 1)
    assert limiter.peek("127.0.0.1").retry_after == pause


def test_resending_is_bounded_and_only_for_a_body_that_can_be_replayed(post, limiter, site, clock):
    site.script = [(429, {"Retry-After": "5"}, b"no")] * 6
    assert (post(limiter, site.url, iter([b"once"]), resend=2), len(site.seen)) == (429, 1)
    assert (post(limiter, site.url, b"again", resend=2), len(site.seen)) == (429, 4)
    assert (post(limiter, site.url, b"again", resend=2), clock.now) == (200, 30)
    assert site.seen[1:] == [("/", b"again")] * 6


def test_a_lease_lasts_until_the_response_ends_or_fails(post, site):
    limiter, room = Limiter(Concurrent(2)), []
    site.script = [(200, {}, bytes(5_000_000))]
    post(limiter, site.url, during=lambda: room.append(limiter.peek("127.0.0.1").remaining))
    site.answer = None
    with pytest.raises((httpx.HTTPError, httpx2.HTTPError, requests.RequestException, aiohttp.ClientError)):
        post(limiter, site.url)
    assert (room, limiter.peek("127.0.0.1").remaining) == ([1], 2)


def test_urllib3s_own_retries_are_paced(limiter, site, clock):
    site.script = [(500, {}, b""), (503, {"Retry-After": "200"}, b"")]
    adapter = requests.adapters.HTTPAdapter(max_retries=Retry(3, status_forcelist=[500, 503], allowed_methods=None))
    assert (with_requests(limiter, site.url, adapter=adapter), clock.now) == (200, 201)


@pytest.mark.parametrize("store_is_up", [True, False])
def test_the_pauses_before_resending(post, site, clock, store_is_up):
    store = None if store_is_up else f"redis://127.0.0.1:{free_port()}"
    limiter = Limiter("100/s", store=store, name="n", clock=clock)
    site.script = [(429, {}, b""), (429, {"Retry-After": "soon"}, b""), (503, {"Retry-After": "20"}, b"")]
    assert (post(limiter, site.url, resend=3), clock.now) == (200, 1 + 2 + 20)


def test_a_body_that_cannot_be_decoded_frees_its_lease(post, site, redis_url):
    limiter = Limiter(Concurrent(2), store=f"{redis_url}?timeout=20", name=site.url)
    site.script = [(200, {"Content-Encoding": "gzip"}, b"x" * 5_000_000)]
    with pytest.raises((httpx.DecodingError, httpx2.DecodingError, requests.RequestException, aiohttp.ClientError)):
        post(limiter, site.url)
    assert limiter.peek("127.0.0.1").remaining == 2


def test_a_response_that_a_cancelled_call_never_sees_is_closed(redis_url):
    async def main():
        def answer(request):
            asyncio.current_task().cancel()  # It takes effect while the pause is written to the store.
            return refusal

        transport = for_httpx.AsyncTransport(limiter, key="k", transport=httpx.MockTransport(answer))
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(transport.handle_async_request(httpx.Request("GET", "http://server")))

    limiter = Limiter({"calls": Concurrent(1)}, store=f"{redis_url}?timeout=20", name="cancelled-call")
    refusal = httpx.Response(429, headers={"Retry-After": "1"}, content=trickle([b"no"]))
    asyncio.run(main())
    assert refusal.is_closed and limiter.peek("k").limits["calls"].used == 0


def test_being_told_to_wait_no_time_still_backs_off(post, site, clock):
    site.answer = lambda path, body: (429, {"Retry-After": "0"}, b"") if clock.now < 0.9 else (200, {}, b"")
    assert (post(Limiter("100/s", clock=clock), site.url, resend=4), len(site.seen)) == (200, 2)


def test_tokens_that_the_server_refused_come_back(post, site, clock):
    limiter = Limiter({"requests": "100/hour", "tokens": "10000/hour"}, clock=clock)
    site.answer = lambda path, body: (429, {}, b"")
    assert post(limiter, site.url, cost={"tokens": 1000}, resend=3) == 429
    assert [status.used for status in limiter.peek("127.0.0.1").limits.values()] == [4, 0]


def test_adapting_follows_a_window(post, site, clock):
    limiter = Limiter("100/s", clock=clock)
    site.script = [(200, {"X-RateLimit-Limit": 9, "X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 40}, b"")]
    assert (post(limiter, site.url, adapt=True), post(limiter, site.url, adapt=True), clock.now) == (200, 200, 40)
    assert post(None, site.url, adapt=True) == 200


def test_the_limiter_may_be_a_function_of_the_request(post, limiter, site, clock, caplog):
    for _ in range(2):
        post(lambda request: limiter.with_limits("1/s") if request.method == "POST" else None, site.url)
    assert (clock.now, caplog.text) == (1, "")


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_new_limiter_for_each_request_is_warned_of_unless_they_are_kept(caplog, is_kept):
    def choose(request):
        limiter = Limiter("1/s")
        kept.extend([limiter] * is_kept)
        return limiter

    kept, server = [], httpx.MockTransport(lambda request: httpx.Response(200))
    with httpx.Client(transport=for_httpx.Transport(choose, transport=server)) as client:
        for _ in range(50):
            client.get("http://server")
    assert caplog.text.count("each request is getting a new limiter") == (not is_kept)


@pytest.mark.parametrize("post", [with_httpx, with_async_httpx, with_httpx2, with_async_httpx2])
def test_the_environments_proxy_is_used(post, limiter, site, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", site.url)
    behind = f"http://127.0.0.1:{free_port()}/page"
    assert (post(limiter, behind), site.seen) == (200, [(behind, b"")])


@pytest.mark.parametrize("library", ADAPTERS)
def test_pace_covers_a_clients_own_proxy(library, limiter, site, clock):
    behind = f"http://127.0.0.1:{free_port()}/page"
    with ADAPTERS[library].pace(library.Client(proxy=site.url), limiter) as client:
        assert [client.get(behind).status_code for _ in range(3)] == [200] * 3
    assert (site.seen, clock.now) == ([(behind, b"")] * 3, 2)


def test_a_pickled_session_shares_the_budget(site, sqlite_url):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", Adapter(Limiter("1/hour", store=sqlite_url, name="n"), timeout=0))
        with pickle.loads(pickle.dumps(session)) as copy:
            assert copy.get(site.url).status_code == 200
        with pytest.raises(RateLimited):
            session.get(site.url)


def test_an_unknown_option_is_named(limiter):
    with pytest.raises(TypeError, match="no option 'max_retries'"):
        Adapter(limiter, max_retries=3)


NOW = 1_798_218_000


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"Retry-After": "Fri, 25 Dec 2026 17:00:40 GMT"}, 40),
        (429, {"Retry-After": "Fri, 25 Dec 2026 16:00:00 GMT"}, 0),
        (429, {"Retry-After": "3", "RateLimit": '"x";a=0;w=50'}, 3),
        (200, {"Retry-After": "3"}, 0),
        *[(429, {"Retry-After": text}, 0) for text in ["-5", "nan", "inf", "1e9", "", "٣", "9" * 5000, "0000-00-00"]],
        (200, {"RateLimit": '"second";a=7;w=1, "a=0,day";a=0;w=900;c=2'}, 900),
        (200, {"RateLimit": '"a=0;w=9";a=1;w=5'}, 0),
        (200, {"RateLimit": '"x";r=0;t=12'}, 12),
        (200, {"RateLimit": "limit=20, remaining=0, reset=12"}, 12),
        (200, {"RateLimit-Remaining": "0", "RateLimit-Reset": "12"}, 12),
        (200, {"RateLimit-Remaining": "0", "RateLimit-Reset": "12", "Age": "5"}, 0),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(NOW + 70)}, 70),
        (200, {"X-Rate-Limit-Remaining": "0", "X-Rate-Limit-Reset": f"{NOW + 2}500"}, 2.5),
        (200, {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6m0.5s"}, 360.5),
        (200, {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "12ms"}, 0.012),
        (200, {"x-ratelimit-remaining-tokens": "-1", "x-ratelimit-reset-tokens": "60"}, 0),
        (
            200,
            {"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2026-12-25T17:00:09Z"},
            9,
        ),
    ],
)
def test_what_headers_ask_for(clock, status, headers, pause):
    limiter, headers = Limiter("100/s", clock=clock), headers | {"Date": "Fri, 25 Dec 2026 17:00:00 GMT"}
    server = httpx.MockTransport(lambda _: httpx.Response(status, headers=httpx.Headers(headers, encoding="utf-8")))
    with httpx.Client(transport=for_httpx.Transport(limiter, transport=server, max_pause=1000)) as client:
        client.get("http://server")
    assert limiter.peek("server").retry_after == pause


GITHUB = {"x-github-request-id": "1", "x-ratelimit-remaining": 4000, "x-ratelimit-reset": 1000}
SECONDARY = b'{"message": "You have exceeded a secondary rate limit."}'


@pytest.mark.parametrize(
    ("status", "headers", "body", "pause"),
    [
        (403, GITHUB, SECONDARY, 60),
        (429, GITHUB, b"{}", 60),
        (403, GITHUB | {"retry-after": 7}, SECONDARY, 7),
        (403, GITHUB | {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 90}, b"{}", 90),
    ],
)
def test_githubs_refusals_are_sent_again_after_their_pause(post, site, clock, status, headers, body, pause):
    site.script = [(status, headers, body)]
    assert (post(Limiter("100/s", clock=clock), site.url, resend=2), len(site.seen), clock.now) == (200, 2, pause)


@pytest.mark.parametrize(
    ("status", "headers"),
    [(403, GITHUB), (403, {}), (429, {"x-should-retry": "false"}), (503, {"x-should-retry": "false"})],
)
def test_what_is_forbidden_or_not_to_be_retried_is_sent_once(post, site, clock, status, headers):
    limiter, site.script = Limiter("100/s", clock=clock), [(status, headers, b'{"message": "no"}')]
    assert (post(limiter, site.url, resend=2, adapt=True), len(site.seen)) == (status, 1)
    assert (post(limiter, site.url, adapt=True), clock.now) == (200, 0)


@pytest.mark.parametrize("library", ADAPTERS)
def test_a_refusal_that_was_read_reaches_the_caller_whole(library, limiter, site):
    site.script = [(403, GITHUB | {"content-encoding": "gzip"}, gzip.compress(SECONDARY))]
    with ADAPTERS[library].pace(library.Client(trust_env=False), limiter) as client:
        assert client.get(site.url).content == SECONDARY
    assert limiter.peek("127.0.0.1").retry_after == 60


def test_status_counts_the_calls_that_wait_for_the_limiter(limiter):
    async def main():
        transport = for_httpx.AsyncTransport(limiter, transport=httpx.MockTransport(lambda _: httpx.Response(200)))
        async with httpx.AsyncClient(transport=transport) as client:
            calls = asyncio.gather(*[client.get("http://server") for _ in range(3)])
            await asyncio.sleep(0)
            assert status_of(client) == status_of(transport) == {"server": ({}, {}, 0, 2, "the limiter has no room")}
            await calls

    asyncio.run(main())


def example(name, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=60, check=True
    ).stdout.splitlines()


@pytest.mark.process
def test_the_llm_example(tmp_path, monkeypatch):
    with provider.server(style="openai", limits={"requests": 20, "tokens": 100_000}, period=2) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        assert example("llm_client.py", tmp_path, "model", *["why"] * 30) == ["yes"] * 30


@pytest.mark.process
def test_the_crawler_example(site, tmp_path):
    site.script = [(429, {"Retry-After": "0"}, b"")]
    urls = [f"{site.url}/{page}" for page in range(6)]
    assert (example("crawler.py", tmp_path, *urls), len(site.seen)) == ([f"200 {url}" for url in urls], 7)


@pytest.mark.process
def test_the_bandwidth_example(site, tmp_path):
    site.answer = lambda path, body: (200, {}, bytes(4_000_000))
    lines = example("bandwidth.py", tmp_path, site.url, site.url)
    assert sorted(line.partition(" at")[0] for line in lines) == ["bulk: 4000000 bytes", "video: 4000000 bytes"]
