"""The decision server."""

import http.client
import io
import json
import re
import signal
import socket
import subprocess
import time

import httpx
import pytest

from tidegate._cli import main

from tests.support.http import storm
from tests.support.policies import POLICY
from tests.support.servers import Program, Redis, eventually, find, run_python, serving


@pytest.fixture(scope="module")
def policy(tmp_path_factory, redis_url):
    path = tmp_path_factory.mktemp("serve") / "shop.toml"
    path.write_text(POLICY.replace("STORE", redis_url))
    return str(path)


@pytest.fixture(scope="module")
def served(policy):
    with Program("tidegate", "serve", policy, "--port", "PORT", "--workers", 2) as server:
        server.wait_for_workers(2)
        yield server


def test_workers_share_one_limit_and_one_set_of_metrics(served):
    def counted():
        text = httpx.get(f"{served.url}/metrics").text
        return sum(map(float, re.findall(r'outcome="refused",rule="api"} (\S+)', text)))

    before = counted()
    assert storm(f"{served.url}/auth", 300, headers={"X-Forwarded-Uri": "/api/a", "X-API-Key": "k"}) == {
        200: 100,
        429: 200,
    }
    eventually(lambda: counted() - before >= 200)  # A worker counts a decision just after it has answered.
    assert counted() - before == 200
    assert httpx.get(f"{served.url}/healthz").status_code == 200


def test_a_web_page_cannot_call_check(served):
    answer = httpx.post(f"{served.url}/check", content="{}", headers={"Origin": "https://elsewhere.example"})
    assert answer.status_code == 403


@pytest.mark.parametrize(("size", "status"), [(130_000, b"200"), (131_073, b"431")])
def test_the_size_of_a_head(served, size, status):
    head = b"GET /healthz HTTP/1.1\r\nx: ".ljust(size - 4, b"a") + b"\r\n\r\n"
    with socket.create_connection(("127.0.0.1", served.port), timeout=30) as connection:
        connection.sendall(head)
        assert connection.recv(100).split()[1] == status


def test_any_method_and_a_websockets_handshake_are_decided(served):
    key = {"X-API-Key": "odd", "X-Forwarded-For": "203.0.113.9"}
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "X-Forwarded-Uri": "/api/a"}
    answers = [
        httpx.request("BAN", f"{served.url}/auth/envoy/api/a", headers=key),
        httpx.get(f"{served.url}/auth", headers=key | upgrade),
    ]
    assert [each.headers["x-ratelimit-remaining"] for each in answers] == ["99", "98"]
    assert "WebSocket" not in served.log


def test_check_inspect_and_reset(served, policy, capsys, monkeypatch):
    login = {"address": "2001:db8::7", "method": "post", "path": "/login/", "host": "shop.example"}
    began = time.monotonic()
    answers = [httpx.post(f"{served.url}/check", json=login).json() for _ in range(3)]
    assert [(each["allowed"], each["status"], each["remaining"]) for each in answers] == [
        (True, 200, 1),
        (True, 200, 0),
        (False, 429, 0),
    ]
    assert answers[2]["rule"] == "login"
    assert 0 <= 7200 - int(answers[2]["headers"]["retry-after"]) <= time.monotonic() - began
    assert main(["inspect", policy, "2001:db8::99"]) == 0
    assert re.search(r"login/hour +0 of 2 +7,[12]\d\d", capsys.readouterr().out)
    assert main(["reset", policy, "2001:db8::/64", "--rule", "login"]) == 0
    assert httpx.post(f"{served.url}/check", json=login).json()["remaining"] == 1

    httpx.post(f"{served.url}/check", json={"path": "/api", "headers": {"X-Api-Key": "secret"}})
    monkeypatch.setattr("sys.stdin", io.StringIO("secret\n"))
    capsys.readouterr()
    assert main(["inspect", policy, "-", "--json"]) == 0
    assert {name: each["remaining"] for name, each in json.loads(capsys.readouterr().out).items()} == {"api/hour": 99}
    assert main(["reset", policy]) == 2


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *[
            (body, 400)
            for body in (
                b"",
                b"[]",
                b"\xff",
                b"[" * 9000,
                b'{"pth": "/"}',
                b'{"address": "x"}',
                b'{"headers": {"a": 1}}',
                b'{"path": null}',
            )
        ],
        (b" " * 70_000, 413),
        (b'{"path": "/api/\\ud800", "headers": {"x-api-key": "\\ud800"}}', 200),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_bodies(served, body, status):
    assert httpx.post(f"{served.url}/check", content=body).status_code == status


def test_a_memory_store_cannot_be_shared_or_inspected(tmp_path, capsys):
    (path := tmp_path / "p.toml").write_text(POLICY.replace("STORE?timeout=20", "memory://"))
    assert main(["serve", str(path), "--workers", "2"]) == main(["inspect", str(path), "k"]) == 2
    assert "shm://NAME" in capsys.readouterr().err


@pytest.mark.server
def test_a_connections_later_requests_get_the_answers_of_its_first(path):
    path.write_text('name = "p"\ntrusted_proxies = "127.0.0.1"\n[[rule]]\nname = "all"\nlimit = "6/hour"')
    head = b"POST /auth HTTP/1.1\r\nx-forwarded-for: 203.0.113.7\r\ncontent-length: 3\r\n"
    asking, unforwarded = head + b"x-forwarded-uri: /\r\n\r\nabc", head + b"\r\nabc"

    def answer():
        status, headers = int(replies.readline().split()[1]), http.client.parse_headers(replies)
        replies.read(int(headers["content-length"]))
        return status, headers["x-ratelimit-remaining"], "date" in headers

    with serving(path) as server, socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        answers = []
        with connection.makefile("rb") as replies:
            for together in [[asking], [asking], [asking, unforwarded, asking], [asking] * 3]:
                connection.sendall(b"".join(together))
                answers += [answer() for _ in together]
        assert gauge(server, "tidegate_decisions_total") == [6, 1]
    admitted = [(200, str(remaining), True) for remaining in (5, 4, 3, 2, 1, 0)]
    assert answers == [*admitted[:3], (400, None, True), *admitted[3:], (429, "0", True)]


def gauge(server, name):
    return [
        float(value) for value in re.findall(rf"^{name}{{.*}} (\S+)", httpx.get(f"{server.url}/metrics").text, re.M)
    ]


@pytest.mark.server
@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_reloads_every_worker_and_restarts_none(path, workers):
    with serving(path, "--workers", workers) as server:
        eventually(lambda: server.log.count("serving the policy") == workers)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.log.count("reloaded the policy") == workers)
        assert server.log.count("Started server process") == workers
        path.write_text("broken")
        eventually(lambda: gauge(server, "tidegate_policy_reload_failed") == [1])
        assert httpx.post(f"{server.url}/check", json={"path": "/api/a"}).json()["remaining"] == 99
    assert server.process.returncode == 0


@pytest.mark.server
def test_readiness_and_the_metrics_follow_the_store(tmp_path):
    def readiness():
        return httpx.get(f"{server.url}/readyz")

    with Redis() as redis:
        (path := tmp_path / "shop.toml").write_text(POLICY.replace("STORE", redis.url))
        with serving(path) as server:
            version = subprocess.check_output(["sha256sum", path], text=True)[:12]
            assert (readiness().status_code, readiness().json()["version"]) == (200, version)
            assert f'policy="shop",version="{version}"}} 1' in httpx.get(f"{server.url}/metrics").text
            redis.stop()
            assert (readiness().status_code, gauge(server, "tidegate_store_down")) == (503, [1])
            assert httpx.get(f"{server.url}/healthz").status_code == 200
            redis.start()
            eventually(lambda: readiness().status_code == 200)
            assert gauge(server, "tidegate_store_down") == [0]


@pytest.mark.server
@pytest.mark.parametrize("level", ["info", "warning"])
def test_the_log_as_json_lines(path, level):
    path.write_text(
        path.read_text() + '[[rule]]\nname = "trial"\nkey = "header:X-API-Key"\nlimit = "1/hour"\nshadow = true'
    )
    with serving(path, "--log-format", "json", "--log-level", level) as server:
        for _ in range(4):
            httpx.post(f"{server.url}/check", json={"headers": {"X-API-Key": "test"}})
        server.stop()
        records = [json.loads(line) for line in server.log.splitlines()]
    refusals = [(each["event"], each["rule"], each["key"], each["count"]) for each in records if "rule" in each]
    expected = [("shadowed", "trial", "sha256:9f86d081884c7d659a2feaa0c55ad015", count) for count in (1, 2)]
    assert refusals == (expected if level == "info" else [])
    assert all(each["time"].endswith("Z") for each in records)


@pytest.mark.server
def test_checks_with_no_address_are_reported_once(path):
    with serving(path) as server:
        for _ in range(2):
            httpx.post(f"{server.url}/check", json={})
        server.stop()
        assert server.log.count('had no "address"') == 1


@pytest.mark.process
@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_unix_socket(path, tmp_path, workers):
    def is_listening():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(file)) == 0

    path.write_text(path.read_text().replace('"127.0.0.1"', '"unix"'))
    command = [find("tidegate"), "serve", path, "--socket", file := tmp_path / "s", "--workers", workers]
    with subprocess.Popen(command) as server, httpx.Client(transport=httpx.HTTPTransport(uds=str(file))) as client:
        try:
            eventually(is_listening)
            asked = [{"X-Forwarded-Uri": "/api/a", "X-Forwarded-For": f"192.0.2.{number}"} for number in (1, 1, 2)]
            answers = [client.get("http://tidegate/auth", headers=headers, timeout=30) for headers in asked]
            assert file.stat().st_mode & 0o777 == 0o660
        finally:
            server.terminate()
    assert [each.headers["x-ratelimit-remaining"] for each in answers] == ["99", "98", "99"]
    assert not file.exists()


@pytest.mark.process
def test_the_server_needs_none_of_replays_libraries(path):
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["numpy", "jinja2"]))
        import tidegate._server.launch, tidegate._server.app
        from tidegate._cli import main
        assert main(["check", sys.argv[1]]) == 0"""
    assert "ok, 2 rules" in run_python(program, path)
