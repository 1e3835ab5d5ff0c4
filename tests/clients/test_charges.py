"""What becomes of a call's charges in each client: leases last as long as it does, and the unsent is refunded."""

import asyncio
import gc
import socket
import ssl
import threading
import uuid
from contextlib import ExitStack, contextmanager

import aiohttp
import httpx
import httpx2
import pytest
import requests
from urllib3 import Retry

from tidegate import Concurrent, Limiter, RateLimited
from tidegate._core.clock import steady_now
from tidegate._core.numbers import SECOND
from tidegate._limiter.admission import RENEWER
from tidegate.clients import httpx as for_httpx
from tidegate.clients import httpx2 as for_httpx2
from tidegate.clients import llm
from tidegate.clients.aiohttp import Middleware
from tidegate.clients.requests import Adapter
from tidegate.testing import isolated

from tests.support.limiters import settled
from tests.support.servers import Site, free_port, self_signed

pytestmark = pytest.mark.server

FAILURES = (httpx.HTTPError, httpx2.HTTPError, requests.RequestException, aiohttp.ClientError)
LONG_BODY = (200, {}, bytes(20_000_000))
BRIEF, AMPLE = 0.1, 20  # Seconds to wait for what will never come, and for what will.


class Client:
    """It has one connection. `open` gives a response whose body is unread."""

    def __init__(self, kind, stack, limiter, proxy=None, **options):
        self.runner, self.proxy = stack.enter_context(asyncio.Runner()), proxy
        self.kind, options = kind, {"key": "k", "cost": {"tokens": 30_000}} | options
        self.session = self.run(self.start(limiter, options))
        stack.callback(self.close, self.session)

    def run(self, result):
        return self.runner.run(result) if asyncio.iscoroutine(result) else result

    def open(self, url, to_connect=AMPLE, to_read=AMPLE):
        return self.run(self.send(url, to_connect, to_read))

    def cancel(self, url, once=lambda: True):
        async def cancel():
            call = asyncio.ensure_future(self.send(url))
            await asyncio.sleep(BRIEF)
            await settled(once)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

        self.run(cancel())

    def close(self, thing):
        self.run(thing.close())


class Httpx(Client):
    def start(self, limiter, options):
        module, library, name = self.kind
        self.is_async = name == "AsyncClient"
        settings = {"limits": library.Limits(max_connections=1), "proxy": self.proxy}
        client = getattr(library, name)(trust_env=False, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), **settings)
        return module.pace(client, limiter, **options)

    def send(self, url, to_connect=AMPLE, to_read=AMPLE, **options):
        timeout = self.kind[1].Timeout(AMPLE, connect=to_connect, pool=to_connect, read=to_read)
        return self.session.send(self.session.build_request("POST", url, timeout=timeout, **options), stream=True)

    def close(self, thing):
        self.run(thing.aclose() if self.is_async else thing.close())


class Requests(Client):
    def start(self, limiter, options):
        session = requests.Session()
        session.trust_env, session.proxies = False, {"all": self.proxy} if self.proxy else {}
        session.adapters = {"": Adapter(limiter, **options)}
        return session

    def send(self, url, to_connect=AMPLE, to_read=AMPLE):
        return self.session.post(url, stream=True, timeout=(to_connect, to_read))


class Aiohttp(Client):
    async def start(self, limiter, options):
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1, resolver=aiohttp.ThreadedResolver()),
            middlewares=[Middleware(limiter, **options)],
        )

    async def send(self, url, to_connect=AMPLE, to_read=AMPLE):
        timeout = aiohttp.ClientTimeout(connect=to_connect, sock_read=to_read)
        return await self.session.post(url, proxy=self.proxy, timeout=timeout)

    def close(self, thing):
        async def close():
            if closing := thing.close():
                await closing
            await asyncio.sleep(0)  # The lease ends in a task.

        self.run(close())


KINDS = {
    f"{module.__name__.rpartition('.')[2]}-{name}": (Httpx, (module, library, name))
    for module, library in [(for_httpx, httpx), (for_httpx2, httpx2), (llm, httpx2)]
    for name in ("Client", "AsyncClient")
} | {"requests": (Requests, None), "aiohttp": (Aiohttp, None)}
HTTPX = [name for name in KINDS if "Client" in name]
ASYNC = [name for name in KINDS if "Async" in name or name == "aiohttp"]


@pytest.fixture(params=KINDS)
def connect(request):
    driver, kind = KINDS[request.param]
    with ExitStack() as stack:
        yield lambda *arguments, **options: driver(kind, stack, *arguments, **options)


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def silent():
    """The address of a server that takes connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def dead():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def limiter(clock):
    limits = {"requests": "100/minute", "requests_a_day": "1000/day", "tokens": "100000/minute"}
    return Limiter(limits | {"calls": Concurrent(2, lease=600)}, clock=clock)


@pytest.fixture
def swept():
    """Sockets that the test leaves open are collected before the next one starts."""
    yield
    gc.collect()


def used(limiter):
    return {name: status.used for name, status in limiter.peek("k").limits.items()}


def usage(sent=0, unsent=0, calls=0):
    return {"requests": sent + unsent, "requests_a_day": sent, "tokens": 30_000 * sent, "calls": calls}


def let_leases_pass(clock):
    """Twice their time, with each renewal that falls due."""
    for step in range(1, 7):
        clock.advance(200)
        RENEWER.renew_due(steady_now() + step * 200 * SECOND)


def test_a_lease_is_renewed_while_the_response_is_open(connect, limiter, site, clock):
    site.script = [LONG_BODY]
    client = connect(limiter)
    response = client.open(site.url)
    gc.collect()
    let_leases_pass(clock)
    assert used(limiter)["calls"] == 1
    client.close(response)
    assert used(limiter)["calls"] == 0


def test_a_lease_is_renewed_while_the_server_thinks(connect, limiter, site, clock):
    site.answer = lambda path, body: let_leases_pass(clock) or (200, {"held": used(limiter)["calls"]}, b"")
    client = connect(limiter)
    client.close(response := client.open(site.url))
    assert (response.headers["held"], used(limiter)["calls"]) == ("1", 0)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_lease_of_a_response_that_is_dropped_runs_out(swept, connect, limiter, site, clock):
    site.script = [LONG_BODY]
    connect(limiter).open(site.url)
    assert used(limiter)["calls"] == 1
    gc.collect()
    let_leases_pass(clock)
    assert used(limiter)["calls"] == 0


@pytest.mark.parametrize("connect", ["aiohttp"], indirect=True)
def test_a_body_can_be_read_without_its_response(connect, limiter, site):
    site.script = [LONG_BODY]
    client = connect(limiter)
    body = client.open(site.url).content
    gc.collect()
    assert len(client.run(body.read())) == len(LONG_BODY[2])
    client.run(asyncio.sleep(0))
    assert used(limiter) == usage(sent=1)


@contextmanager
def untrusted_site(folder):
    key, certificate = self_signed(folder)
    context, site = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Site()
    context.load_cert_chain(certificate, key)
    site.socket = context.wrap_socket(site.socket, server_side=True)
    with site:
        yield site.url.replace("http:", "https:")


def fails(client, url, **timeouts):
    with pytest.raises(FAILURES):
        client.open(url, **timeouts)


def test_a_refused_connection_is_refunded(connect, limiter, dead):
    client = connect(limiter, timeout=0)
    for _ in range(4):
        fails(client, dead)
    assert used(limiter) == usage(unsent=4)


def test_a_failure_is_refunded_through_a_store(connect, dead, redis_url, clock):
    limits = {"tokens": "100000/minute", "calls": Concurrent(2)}
    limiter = Limiter(limits, store=f"{redis_url}?timeout=20", name=uuid.uuid4().hex, clock=clock, on_error="raise")
    fails(connect(limiter, adapt=True), dead)
    assert used(limiter) == {"tokens": 0, "calls": 0}


def test_an_unknown_host_is_refunded(connect, limiter, monkeypatch):
    def look_up(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    fails(connect(limiter), "http://localhost")
    assert used(limiter) == usage(unsent=1)


def test_a_failed_handshake_is_refunded(connect, limiter, silent, tmp_path):
    with untrusted_site(tmp_path) as url:
        fails(connect(limiter), url)
    fails(connect(limiter), f"https://{silent}", to_connect=BRIEF)
    assert used(limiter) == usage(unsent=2)


def test_a_proxy_that_gives_no_way_through_is_refunded(connect, limiter, site, silent, dead):
    fails(connect(limiter, proxy=dead), site.url)
    fails(connect(limiter, proxy=site.url), f"https://{silent}")  # It knows no CONNECT.
    fails(connect(limiter, proxy=f"http://{silent}"), f"https://{silent}", to_connect=BRIEF, to_read=BRIEF)
    assert used(limiter) == usage(unsent=3)


def test_an_unsupported_url_is_refunded(connect, limiter, silent):
    fails(connect(limiter), f"ftp://{silent}")
    assert used(limiter) | {"requests": 0} == usage()  # aiohttp refuses it before any middleware.


@pytest.mark.parametrize("connect", [*HTTPX, "aiohttp"], indirect=True)
def test_a_call_that_got_no_connection_from_the_pool_is_refunded(connect, limiter, site):
    site.script = [LONG_BODY]
    client = connect(limiter)
    response = client.open(site.url)
    fails(client, site.url, to_connect=BRIEF)
    assert used(limiter) == usage(sent=1, unsent=1, calls=1)
    client.close(response)


@pytest.mark.parametrize("connect", ASYNC, indirect=True)
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # httpcore leaves the socket of a cancelled handshake open.
def test_a_cancelled_call_is_refunded_until_it_is_sent(swept, connect, limiter, site, silent):
    client = connect(limiter)
    client.cancel(f"https://{silent}")
    assert used(limiter) == usage(unsent=1)
    may_answer = threading.Event()
    site.answer = lambda path, body: may_answer.wait(60) and (200, {}, b"")
    client.cancel(site.url, once=lambda: site.seen)
    may_answer.set()
    assert used(limiter) == usage(sent=1, unsent=1)
    site.script = [LONG_BODY]
    response = client.open(site.url)
    client.cancel(site.url)  # It waits for the one connection.
    assert used(limiter) == usage(sent=2, unsent=2, calls=1)
    client.close(response)


def test_a_call_that_may_have_arrived_stays_charged(connect, limiter, site, silent, dead):
    site.answer = None  # It hangs up.
    fails(connect(limiter), site.url)
    fails(connect(limiter, proxy=site.url), dead)
    fails(connect(limiter), f"http://{silent}", to_read=BRIEF)
    assert used(limiter) == usage(sent=3)


def test_an_earlier_failure_to_connect_does_not_refund_its_retry(connect, limiter, site, dead):
    client, site.answer = connect(limiter), None
    try:
        client.open(dead)
    except FAILURES:
        fails(client, site.url)
    assert used(limiter) == usage(sent=1, unsent=1)


@pytest.mark.parametrize("connect", ["requests"], indirect=True)
def test_each_of_urllib3s_own_attempts_is_judged(connect, limiter, site, dead):
    client = connect(limiter, adapter=requests.adapters.HTTPAdapter(max_retries=Retry(2, allowed_methods=None)))
    fails(client, dead)
    assert used(limiter) == usage(unsent=3)
    site.answer = None
    fails(client, site.url)
    assert used(limiter) == usage(sent=3, unsent=3)


def test_retries_at_a_dead_host_keep_to_the_pace(connect, dead, clock):
    client = connect(Limiter("1/s", clock=clock), cost=1)
    for _ in range(5):
        fails(client, dead)
    assert clock.now == 4


def test_an_estimate_that_was_never_sent_is_refunded(limiter, dead):
    with llm.pace(httpx2.Client(trust_env=False), limiter, key="k") as client:
        for _ in range(3):
            with pytest.raises(httpx2.ConnectError):
                client.post(dead, json={"model": "m", "prompt": "hi", "max_tokens": 30_000})
    assert used(limiter) == usage(unsent=3)


QUOTA = {"x-ratelimit-limit-tokens": 100_000, "x-ratelimit-remaining-tokens": 70_000, "x-ratelimit-reset-tokens": "1h"}


def test_the_copy_of_a_servers_quota_is_refunded(connect, site, dead, clock):
    client = connect(Limiter({"requests": "100/s"}, clock=clock), adapt=True, timeout=0)
    site.script = [(200, QUOTA, b"")]
    client.close(client.open(site.url))
    for _ in range(5):
        fails(client, dead)
    for _ in range(2):
        client.close(client.open(site.url))
    with pytest.raises(RateLimited):
        client.open(site.url)


@pytest.mark.parametrize("connect", HTTPX, indirect=True)
def test_the_callers_own_trace_still_runs(connect, limiter, site):
    async def trace_async(event, details):
        events.append(event)

    client, events = connect(limiter), []
    trace = trace_async if client.is_async else lambda event, details: events.append(event)
    client.close(response := client.run(client.send(site.url, extensions={"trace": trace})))
    assert events.count("http11.send_request_headers.started") == 1
    assert response.request.extensions["trace"] is trace


def test_an_isolated_test_has_its_own_knowledge_of_a_server(connect, site, clock):
    client = connect(Limiter({"requests": "100/s"}, clock=clock), adapt=True, timeout=0)
    site.script = [(200, QUOTA, b"")]
    client.close(client.open(site.url))
    with isolated():
        for _ in range(6):
            client.close(client.open(site.url))
    for _ in range(2):
        client.close(client.open(site.url))
    with pytest.raises(RateLimited):
        client.open(site.url)


def test_times_may_be_text(connect, site, clock):
    limiter = Limiter("100/s", clock=clock)
    client = connect(limiter, cost=1, max_pause="2 minutes", timeout="90s")
    site.script = [(429, {"Retry-After": 999}, b"")]
    client.close(client.open(site.url))
    assert limiter.peek("k").retry_after == 120
    with pytest.raises(RateLimited):
        client.open(site.url)
    clock.advance(30)
    client.close(client.open(site.url))
    assert clock.now == 120
