"""The Redis store on one server: ways in, keys, and the work done."""

import asyncio
import pickle
import re
import subprocess
import time

import pytest
import redis
import redis.asyncio
import uvloop

from tidegate import Limiter, SlidingLog, StoreError, TokenBucket

from tests.support.limiters import burst, each_algorithm, on, warmed
from tests.support.servers import CELLS, RIGHTS, Redis, calls, find, free_port

pytestmark = pytest.mark.server


@each_algorithm
def test_every_key_expires_when_it_is_fresh(server, kind):
    limiter = on(server.url, kind("5/week"))
    limiter.hit("used")
    limiter.settle(limiter.hit("settled", 2), 4)
    limiter.block("blocked", 90)
    limiter.hit("forgotten")
    limiter.reset("forgotten")
    limiter.peek("seen")
    lives = {key.rpartition(b":")[2].decode(): server("PTTL", key) / 1000 for key in server("KEYS", CELLS)}
    assert set(lives) == {"used", "settled", "blocked"}
    assert all(life == pytest.approx(limiter.peek(key).reset_after, abs=5) for key, life in lives.items())


def test_a_bucket_that_never_refills_never_expires(server):
    on(server.url, TokenBucket("0/s", burst=1)).hit()
    assert [server("PTTL", key) for key in server("KEYS", CELLS)] == [-1]


def test_the_clients_clock_does_not_matter(server, monkeypatch):
    limiter = on(server.url, "1/20s")
    limiter.hit()
    ahead = time.time_ns() + 30 * 10**9
    monkeypatch.setattr("tidegate._core.clock._time_ns", lambda: ahead)
    monkeypatch.setattr(time, "time", lambda: ahead / 1e9)
    assert not limiter.hit()


def test_one_round_trip_for_any_number_of_limits(server):
    limiter = warmed(on(server.url, ["5/s", TokenBucket("50/minute"), "5000/day"]))
    limiter.hit()
    server("CONFIG", "RESETSTAT")
    burst(limiter, 10)
    assert (calls(server, "evalsha"), calls(server, "eval")) == (10, 0)


def test_work_on_a_long_log_is_logarithmic(server, clock):
    limiter, tickets = on(server.url, SlidingLog("4096/s"), clock=clock), []
    for _ in range(4096):
        clock.advance(0.0002)
        tickets.append(limiter.hit())
    for ticket in tickets[::7]:
        limiter.settle(ticket, 0)

    def fields_read(action):
        server("CONFIG", "RESETSTAT")
        action()
        return calls(server, "hget")

    assert fields_read(lambda: limiter.settle(tickets[2000], 0)) < 50
    assert fields_read(lambda: limiter.hit("", 3000)) < 50
    clock.advance(0.6)
    assert fields_read(limiter.hit) < 50


def test_a_lost_script_is_reloaded_unnoticed(server):
    limiter = on(server.url)
    limiter.hit()
    server("SCRIPT", "FLUSH")
    assert limiter.hit().remaining == 3
    server("SCRIPT", "FLUSH")
    assert asyncio.run(limiter.hit_async()).remaining == 2
    server.stop()
    server.start()
    assert limiter.hit().remaining == 4


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_concurrent_tasks_share_one_connection_and_each_gets_its_own_reply(server, run):
    limiter = warmed(on(server.url, "100000/hour"))
    limiter._backend.store.close()

    async def main():
        tasks = [asyncio.ensure_future(limiter.hit_async(cost, cost)) for cost in range(3000)]
        await asyncio.sleep(0)
        for task in tasks[::3]:
            task.cancel()
        return [(await task).remaining for cost, task in enumerate(tasks) if cost % 3]

    server("CONFIG", "RESETSTAT")
    assert run(main()) == [100_000 - cost for cost in range(3000) if cost % 3]
    assert int(re.search(rb"total_connections_received:(\d+)", server("INFO", "stats"))[1]) == 2


def test_a_unix_socket_a_database_and_a_prefix():
    with Redis("unixsocket redis.sock") as server:
        on(f"redis+unix://{server.folder}/redis.sock?db=3&prefix=shop").hit("alice")
        assert on(f"{server.url}/3?prefix=shop").hit("alice").remaining == 3
        assert server("DBSIZE") == 0


@pytest.mark.parametrize("password", ["p%40ss%3Fw%2Frd", "p@ss?w/rd"])
def test_an_acl_user_with_the_documented_rights(password):
    with Redis("user default off", f"user app on >p@ss?w/rd {RIGHTS}") as server:
        limiter = on(f"redis://app:{password}@127.0.0.1:{server.port}", ["5/s", TokenBucket("9/minute")])
        limiter.settle(limiter.hit(), 0)
        assert limiter.hit().remaining == 4
        assert "rd" not in repr(limiter)


@pytest.mark.parametrize("login", ["", ":hunter2@", "nobody:hunter2@", "reader:hunter2@"])
def test_refused_credentials_raise_whatever_on_error_says(login):
    with Redis("requirepass right", "user reader on >hunter2 ~* +get") as server:
        limiter = Limiter("5/s", store=f"redis://{login}127.0.0.1:{server.port}?timeout=10", name="n")
        for call in (limiter.hit, lambda: asyncio.run(limiter.hit_async())):
            with pytest.raises(StoreError, match="cannot use") as caught:
                call()
            assert "hunter2" not in str(caught.value)


def test_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [find("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    with Redis(f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"):
        limiter = on(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}", "1000/hour")

        async def main():
            return await asyncio.gather(*(limiter.hit_async() for _ in range(1500)))

        assert limiter.hit() and sum(map(bool, asyncio.run(main()))) == 999
        assert not on(redis.Redis("127.0.0.1", port, ssl=True, ssl_ca_certs=certificate), "1000/hour").hit()
        with pytest.raises(StoreError, match=r"cannot use .*certificate verify failed"):
            on(f"rediss://127.0.0.1:{port}").hit()
        for no_certificate in (key, tmp_path, tmp_path / "missing"):
            with pytest.raises(StoreError, match="cannot use"):
                on(f"rediss://127.0.0.1:{port}?ssl_ca_certs={no_certificate}").hit()


@pytest.mark.parametrize("kind", [redis.Redis, redis.asyncio.Redis])
def test_the_users_own_client(server, kind):
    limiter = Limiter("5/minute", store=kind(host="127.0.0.1", port=server.port, db=2, decode_responses=True), name="n")
    on(f"{server.url}/2").hit()
    assert pickle.loads(pickle.dumps(on(kind(host="127.0.0.1", port=server.port, db=2)))).hit().remaining == 3
    assert f"127.0.0.1:{server.port}/2" in repr(limiter)


@pytest.mark.parametrize(
    ("limit", "command", "message"),
    [
        (TokenBucket("5/hour"), ["SET", "\x07later"], "format version 7"),
        (SlidingLog("5/hour"), ["HSET", "h", "\x07later"], "format version 7"),
        (SlidingLog("5/hour"), ["SET", "text"], "another program"),
    ],
)
def test_state_that_is_not_ours_is_an_error(server, limit, command, message):
    warmed(on(server.url, limit)).hit()
    server(command[0], *server("KEYS", CELLS), *command[1:])
    limiter = warmed(Limiter(limit, store=f"{server.url}?timeout=10", name="n"))
    with pytest.raises(StoreError, match=message):
        limiter.hit()

    async def together():
        return await asyncio.gather(*map(limiter.hit_async, ["a", "b", "", "b"]), return_exceptions=True)

    server("CONFIG", "RESETSTAT")
    *others, spoiled, last = asyncio.run(together())
    assert [each.remaining for each in (*others, last)] == [4, 4, 3] and message in str(spoiled)
    assert calls(server, "evalsha") <= 2
