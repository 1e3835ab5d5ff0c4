"""A rule's keys, secrets and growing bans, in the adapters, the server and the commands."""

import hashlib
import json

import pytest

from tidegate import web
from tidegate._cli import main
from tidegate._http.request_limiter import RequestLimiter
from tidegate._server.app import Server
from tidegate._server.launch import check_servable
from tidegate.web import wsgi

from tests.support import frameworks
from tests.support.http import asgi_client
from tests.support.policies import ask

DIGEST = "sha256:" + hashlib.sha256(b"secret").hexdigest().upper()


@pytest.mark.parametrize("condition", ["", 'path = "/*"; '])
def test_a_header_matches_its_digest(load, condition):
    policy = load(f'name = "r"; {condition}headers = {{ Authorization = ["{DIGEST}", "plain"] }}; limit = "9/s"')
    assert all(ask(policy, authorization=each) for each in ("secret", "bearer  secret", "x, secret", "plain"))
    assert {ask(policy, authorization=each) for each in ("other", DIGEST, DIGEST[7:].lower())} == {None}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ('headers = { X-Key = "sha256:abc" }', "headers: X-Key: sha256: must be followed by 64"),
        ('key = "param:id"', "key: 'param:id' needs the rule to have a path"),
        ('key = "param:id"; path = ["/a/{id}", "/b/*"]', "'/b/.' has not"),
        ('key = "query:"', "key: a key is one of"),
        ('key = "route"', "unknown key 'route'"),
    ],
)
def test_mistakes(load, field, message):
    with pytest.raises(ValueError, match=message):
        load(f'name = "r"; limit = "9/s"; {field}')


@pytest.mark.parametrize("value", ["7", "192.0.2.77"])
@pytest.mark.parametrize("kind", ["asgi", "wsgi", "serve"])
@pytest.mark.parametrize("key", ["query:k", "cookie:k", "param:k"])
def test_named_keys_and_the_tools_that_reach_them(load, path, sqlite_url, capsys, key, kind, value):
    load(f'name = "r"; path = "/users/{{k}}"; key = "{key}"; limit = "9/day"', top=f'store = "{sqlite_url}?timeout=20"')
    server = Server(str(path))
    get = asgi_client(server) if kind == "serve" else frameworks.build(kind, server._policy)

    def remaining(value):
        target = f"/users/{value}?k={value}"
        headers = {"Cookie": f"a=b; k={value}", "X-Forwarded-Uri": target}
        return int(get("/auth" if kind == "serve" else target, headers=headers).headers["x-ratelimit-remaining"])

    assert [remaining(each) for each in (value, value, "8")] == [8, 7, 8]
    bound = server._policy.limiters
    assert bound.limiter(bound.document.book.rules[0].limits[""], False).peek(web.key_for(key, value)).remaining == 7
    assert main(["inspect", str(path), value, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["r/day"]["remaining"] == 7
    assert main(["reset", str(path), value]) == 0 and remaining(value) == 8


def test_spellings_of_a_value_give_no_new_budget(load):
    policy = load('name = "r"; path = "/u/{id}/*"; key = "param:id"; limit = "9/day"')
    targets = ["/u/7", "/u/007", "/u/+7", "/u/7.0", "/u/7%0A", "/u/7#x", "/u/7;x/a"]
    assert [ask(policy, each).remaining for each in targets] == [8, 7, 6, 5, 4, 3, 2]
    assert [ask(policy, f"/u/7/../{each}").remaining for each in "ab"] == [8, 7]
    assert [ask(policy, f"/u/{each}").remaining for each in ("AB" * 16, "abababab-abab-abab-abab-" + "ab" * 6)] == [
        8,
        7,
    ]
    policy = load('name = "r"; key = "query:k"; limit = "9/day"')
    assert [ask(policy, each).remaining for each in ("/?k=a#1", "/?k=a#2", "/?k=b#&k=a")] == [8, 7, 6]


def replay(path, capsys, *rows):
    (log := path.with_name("log")).write_text("\n".join(rows))
    capsys.readouterr()
    assert main(["replay", str(log), "--policy", str(path), "--json"]) == 0
    return capsys.readouterr().out


def test_the_user(load, path, sqlite_url, capsys):
    policy = load('name = "r"; key = "user"; limit = "1/day"', top=f'store = "{sqlite_url}?timeout=20"')
    assert RequestLimiter(policy, {}).uses("user")
    with pytest.raises(ValueError, match="whom this server does not know"):
        check_servable(policy.current().book)
    app = wsgi.RateLimitMiddleware(lambda *_: [b"ok"], policy)

    def passes(user):
        return app({"REMOTE_USER": user}, lambda *_: None) == [b"ok"]

    assert [passes(user) for user in ("alice", "alice", "bob")] == [True, False, True]
    assert main(["reset", str(path), "alice"]) == 0 and passes("alice")
    line = '192.0.2.1 - {} [15/Jan/2027:08:00:00 +0000] "GET / HTTP/1.1" 200 1'
    known, unknown = (replay(path, capsys, *map(line.format, users)) for users in ("aab", "---"))
    assert (json.loads(known)["refused"], json.loads(unknown)["refused"]) == (1, 2)
    assert "has no user" in unknown and "has no user" not in known


@pytest.mark.parametrize("key", ["query:k", "cookie:k", "param:k"])
def test_replay_reads_named_keys(load, path, capsys, key):
    load(f'name = "r"; path = "/u/{{k}}"; key = "{key}"; limit = "1/day"')
    rows = [f"1800000000,192.0.2.1,/u/{each}?k={each},k={each}" for each in "aabc"]
    assert json.loads(replay(path, capsys, "time,ip,path,cookie", *rows))["refused"] == 1


@pytest.mark.parametrize("kind", ["asgi", "serve"])
def test_a_ban_grows_until_it_is_reset(load, path, sqlite_url, clock, monkeypatch, kind):
    rule = 'name = "r"; limit = "1/minute"; ban = ["2 minutes", "1 hour"]'
    policy = load(rule, top=f'store = "{sqlite_url}?timeout=20"')
    monkeypatch.setattr("tidegate.Policy.load", lambda *_, **__: policy)  # So that all are on the test's clock.
    get = asgi_client(Server(str(path))) if kind == "serve" else frameworks.build(kind, policy)

    def breach():
        first, second = (get("/auth", headers={"X-Forwarded-Uri": "/"}) for _ in range(2))
        assert first.status_code != 429
        clock.advance(wait := int(second.headers["retry-after"]))
        return wait

    assert [breach(), breach(), breach()] == [120, 3600, 3600]
    assert main(["reset", str(path), "192.0.2.1"]) == 0
    assert [breach(), breach()] == [120, 3600]


def test_a_ban_grows_in_a_replay(load, path, capsys):
    load('name = "r"; limit = "1/minute"; ban = ["2 minutes", "1 hour"]')
    rows = [f"{1_800_000_000 + second},192.0.2.1" for second in (0, 1, 100, 130, 131, 1000, 3000, 4000)]
    assert json.loads(replay(path, capsys, "time,ip", *rows))["refused"] == 5
