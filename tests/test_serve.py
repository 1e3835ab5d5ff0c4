"""The decision server, the gateways in front of it, and the operator's commands."""

import io
import json
import re
from pathlib import Path

import httpx
import pytest
from servers import Nginx, Program, Site, eventually
from test_web_frameworks import storm

from tidegate._cli import main

DOCS = (Path(__file__).parent.parent / "docs/server.md").read_text()
POLICY = """
name = "shop"
store = "STORE?timeout=20"
trusted_proxies = ["127.0.0.1"]
[[rule]]
name = "login"
path = "/login"
methods = ["POST"]
host = "shop.example"
limit = "2/hour"
ban = "2 hours"
[[rule]]
name = "api"
path = "/api/*"
key = "header:X-API-Key"
limit = "100/hour"
"""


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
    assert counted() - before == 200
    assert httpx.get(f"{served.url}/healthz").status_code == 200


def test_check_inspect_and_reset(served, policy, capsys, monkeypatch):
    login = {"address": "2001:db8::7", "method": "post", "path": "/login/", "host": "shop.example"}
    answers = [httpx.post(f"{served.url}/check", json=login).json() for _ in range(3)]
    assert [(each["allowed"], each["status"], each["remaining"]) for each in answers] == [
        (True, 200, 1),
        (True, 200, 0),
        (False, 429, 0),
    ]
    assert (answers[2]["rule"], answers[2]["headers"]["retry-after"]) == ("login", "7200")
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


@pytest.mark.parametrize("gateway", ["nginx", "caddyfile", "yaml"], ids=["nginx", "caddy", "traefik"])
def test_the_documented_gateways(served, policy, gateway, tmp_path):
    config = re.search(rf"```{gateway}\n(.*?)```", DOCS, re.DOTALL)[1]
    main(["reset", policy, "127.0.0.1"])
    with Site() as site:
        config = re.sub(
            r":(8080|8000)", lambda port: f":{served.port if port[1] == '8080' else site.server_port}", config
        )
        if gateway == "nginx":
            front = Nginx(config.replace("listen 80", "listen PORT"))
        elif gateway == "yaml":
            (tmp_path / "routes.yaml").write_text(config)
            options = ["--entrypoints.web.address=127.0.0.1:PORT", "--global.checknewversion=false"]
            front = Program("traefik", *options, f"--providers.file.filename={tmp_path}/routes.yaml")
        else:
            front = Program("caddy", "run", "--config", tmp_path / "Caddyfile", "--adapter", "caddyfile")
            front.environment |= {"XDG_CONFIG_HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
            config = config.replace(":80 {", f":{front.port} {{\nbind 127.0.0.1")
            (tmp_path / "Caddyfile").write_text("{\nadmin off\nauto_https off\n}\n" + config)
        with front, httpx.Client(base_url=front.url, headers={"Host": "shop.example"}) as client:
            eventually(lambda: client.get("/").status_code == 200)
            site.seen.clear()
            lie = {"X-Forwarded-Uri": "/other", "X-Forwarded-Method": "GET"}
            responses = [client.post("/%6cogin?a=1", content=b"body", headers=lie) for _ in range(3)]
            assert [each.status_code for each in responses] == [200, 200, 429]
            assert (responses[2].headers["retry-after"], client.get("/login").text) == ("7200", "ok")
        assert [body for _, body in site.seen] == [b"body", b"body", b""]


def test_a_memory_store_cannot_be_shared_or_inspected(tmp_path, capsys):
    (path := tmp_path / "p.toml").write_text(POLICY.replace("STORE?timeout=20", "memory://"))
    assert main(["serve", str(path), "--workers", "2"]) == main(["inspect", str(path), "k"]) == 2
    assert "shm://NAME" in capsys.readouterr().err
