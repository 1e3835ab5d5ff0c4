"""Seeded fuzzing of what tidegate parses. TIDEGATE_FUZZ multiplies the number of rounds."""

import contextlib
import json
import os
import random
import re
import struct
import tomllib
from pathlib import Path

import pytest

from tidegate import Limiter, Policy, Rate, StoreError, open_store
from tidegate._cli import main
from tidegate._core.messages import HIT
from tidegate._http.addresses import Clients
from tidegate._http.rule_set import RuleSet
from tidegate._limiter.placement import Placement
from tidegate._policy.document import Document
from tidegate._policy.policy import PolicyLimiters
from tidegate._runtime.runtime import BLOCKING, run_sync
from tidegate._stores import shm
from tidegate._stores.opening import read_settings
from tidegate.clients._gate import Flight, ServerGate
from tidegate.clients._hints import plain_headers, read_hints
from tidegate.clients._tokens import Usage, UsageReader, estimate

from tests.support import FIXTURES
from tests.support.logs import CADDY, CSV, FORMATS, LOG, NGINX, WRAPPERS
from tests.support.policies import described

pytestmark = pytest.mark.slow


SCALE = int(os.environ.get("TIDEGATE_FUZZ", "1"))
POLICY = (FIXTURES / "v1/policy.toml").read_text()
FEATURES = (FIXTURES / "v1/features.toml").read_text()
COOKIE_RULE = '[[rule]]\nname = "other"\nkey = "cookie:key"\nlimit = "1/s"'
LOGS = [LOG, CSV, CSV.replace(",", ";"), CADDY, NGINX, *FORMATS.values()]
LOGS += ["".join(f"{wrap(line)}\n" for line in LOG.splitlines()) for wrap in WRAPPERS.values()]
PIECES = [
    *"0179.,;:/\\|-+_ \t\r\n\0\"'[]{}=%*?@#$",
    *["", "e99", "9" * 30, "9" * 5000, "00", "nan", "inf", "true", "null", "..", "%2e", "%ff", "::", "[" * 2000],
    *["é", "\u0663", "\u00b2", "\u0130", "\u212a", "\u2028", "\ufeff", "\udcff", "\x1b[2J", "\x85"],
]
VALUES = [0, -1, 10**13, 2**63 - 1, 1.5, 1e308, float("nan"), float("inf"), True, "", "x", [], [[]], [1], {}, {"": {}}]


def mutate(dice, text):
    for _ in range(dice.choice([1, 1, 2, 4])):
        words = re.findall(r"\w+|\W", text) if dice.random() < 0.5 else list(text)
        start = dice.randint(0, len(words))
        words[start : start + dice.choice([0, 1, 1, 3])] = [
            dice.choice(words if words and dice.random() < 0.3 else PIECES)
        ]
        text = "".join(words)
    return text


def mutants(seeds, rounds):
    dice = random.Random(0)
    return (mutate(dice, dice.choice(seeds)) for _ in range(rounds * SCALE))


def accepted(read, inputs):
    """The results for the inputs that are read. A ValueError is the only other outcome, and both must occur."""
    outcomes = set()
    for each in inputs:
        try:
            result = read(each)
        except ValueError:
            outcomes.add(False)
        else:
            outcomes.add(True)
            yield result
    assert outcomes == {True, False}


def test_rates():
    seeds = ["10/s", "1,000 per 10 seconds", "0.5/250ms", "8MiB/s", "8mbit/min", "1000000000000/366d"]
    for rate in accepted(Rate, mutants(seeds, 20_000)):
        assert Rate(str(rate)) == rate
        assert Limiter(rate).hit().allowed == (rate.count > 0)


def test_store_urls():
    """They are only read: nothing is opened."""
    seeds = ["shm://a?size=32MB", "sqlite:///a.db?timeout=1", "memory://?max_keys=5", "redis://u:p@[::1]:1/2?prefix=a"]
    seeds += ["rediss+sentinel://a:1,b/main/0?sentinel_password=x", "redis+unix:///a.sock?db=1"]
    seeds += ["postgresql://u:p@a:1,[::1]:2/db?sslmode=require&table=s.t&max_connections=2", "redis://a?sharded=true"]
    assert all(map(callable, accepted(lambda url: read_settings(url, {}).kind, mutants(seeds, 3000))))


def use(rules):
    headers = {"host": "api.example.com", "x-key": "test", "x-client": "batch", "x-real-ip": "2001:db8::3"}
    for target in ("/users/7/videos", "/slow"):
        for charge in rules.charges(described(rules.clients, "10.0.0.1", "POST", target, headers)):
            assert run_sync(charge.backend.decide(BLOCKING, HIT, charge.key, charge.cost)).remaining >= 0


def test_policy_text(tmp_path):
    def load(text):
        (tmp_path / "policy.toml").write_bytes(text.encode(errors="surrogateescape"))
        return Policy.load(tmp_path / "policy.toml", store="memory://")

    for policy in accepted(load, mutants([POLICY, FEATURES], 2000)):
        use(policy.current())


@pytest.mark.parametrize("text", [POLICY, FEATURES], ids=range(2))
def test_policy_values(text):
    dice = random.Random(0)

    def places(node):
        for name in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, name
            yield from places(node[name])

    def changed():
        node, name = dice.choice(list(places(data := tomllib.loads(text))))
        old = node.pop(name)
        new = mutate(dice, old) if isinstance(old, str) and dice.random() < 0.5 else dice.choice([*VALUES, [old]])
        if dice.random() < 0.95:
            node.insert(name, new) if isinstance(node, list) else node.update({name: new})
        return data

    for read in accepted(lambda data: Document(data, None), (changed() for _ in range(600 * SCALE))):
        use(RuleSet(read.book, PolicyLimiters(read, Placement(None, None), None)))


@pytest.mark.parametrize(("header", "form"), [("x-forwarded-for", "{}"), ("forwarded", 'for="{}";proto=https')])
def test_forwarded_headers(header, form):
    clients, limiter = Clients(["10.0.0.0/8"], header), Limiter("1/s")

    def address(value):
        return described(clients, "10.0.0.1", "GET", "/", {header: value}).address

    hops = ["192.0.2.1:80", "[2001:db8::1%eth0]:443", "::ffff:10.0.0.2", "unknown"]
    for written in mutants([", ".join(map(form.format, hops[:count])) for count in (1, 2, 3, 4)], 4000):
        assert address(f"{written}, {form.format('203.0.113.7')}, {form.format('10.0.0.2')}") == "203.0.113.7"
        assert re.fullmatch(r"[\d.]+|[\da-f:]+/64", key := address(written)) and limiter.peek(key)


def test_response_headers():
    seeds = ["120", "Fri, 15 Jan 2027 08:00:00 GMT", "2027-01-15T08:00:00Z", "6m0.5s", '"a";r=0;t=5', "1800000000"]
    gate = ServerGate("fuzz", "key", None, 0)
    for value in mutants(seeds, 5000):
        for name in ("Retry-After", "Retry-After-Ms", "RateLimit", "X-RateLimit-Reset", "X-RateLimit-Limit", "Date"):
            hints = read_hints(429, plain_headers({"X-RateLimit-Remaining": "0", name: value}), f"try again in {value}")
            assert 0 <= Flight(gate, {}, False, False, 300).heed(429, hints, gate.now()) < float("inf")


def test_queries_and_cookies(tmp_path):
    (path := tmp_path / "policy.toml").write_text(FEATURES.replace('"cookie:key"', '"query:key"') + COOKIE_RULE)
    rules = Policy.load(path, watch=False).current()
    for text in mutants(["key=a%20b&x=1", 'x=1; key="a b"'], 5000):
        (charge,) = rules.charges(described(rules.clients, "10.0.0.1", "GET", f"/?{text}", {"cookie": text}))
        assert len(run_sync(charge.backend.decide(BLOCKING, HIT, charge.key, 0)).limits) == 2


def test_llm_requests():
    call = {
        "model": "m",
        "max_tokens": 50,
        "n": 2,
        "messages": [{"content": [{"data": "AAAA", "format": "wav"}, "hi"]}],
    }
    guesses = [estimate(text.encode(errors="surrogateescape"), "/") for text in mutants([json.dumps(call)], 5000)]
    guesses = list(filter(None, guesses))
    assert all(0 <= guess.input_tokens < 10**6 and 0 <= (guess.most_output or 0) <= 10**12 for guess in guesses)
    assert {guess.model for guess in guesses} > {"", "m"}


def test_llm_responses():
    """However a body is cut into pieces, the same counts are found."""
    whole = '{"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 9, "total_tokens": 16}}'
    events = 'data: {"message": {"usage": {"input_tokens": 7}}}\n\ndata: {"usage": {"output_tokens": 9}}\n\n'
    found = set()
    for number, text in enumerate(mutants([whole, events], 3000)):
        body, size = text.encode(errors="surrogateescape"), 7 + number % 50
        at_once, in_pieces = (UsageReader({"content-type": "text/event-stream"}) for _ in range(2))
        at_once.feed(body, 0)
        for start in range(0, len(body), size):
            in_pieces.feed(body[start : start + size], 0)
        usage = at_once.usage(Usage(1, 0, 1))
        assert usage == in_pieces.usage(Usage(1, 0, 1))
        assert all(0 <= count <= 10**12 for count in usage or ())
        found.add(usage)
    assert found > {(7, 0, 9, 0), None}


def test_log_format_strings(tmp_path, capsys):
    (path := tmp_path / "log").write_text(LOG)
    seed = '$remote_addr - $remote_user [$time_local] "$request" ${status} $bytes "$http_referer" "$http_user_agent"'
    codes = set()
    for pattern in mutants([seed], 400):
        codes.add(code := main(["replay", str(path), "--json", "--limit", "2/minute", f"--format={pattern}"]))
        assert capsys.readouterr().err.count("\n") == 1 or not code
    assert codes == {0, 2}


@pytest.mark.parametrize("log", LOGS, ids=range(len(LOGS)))
def test_logs(log, tmp_path, capsys):
    path, codes = tmp_path / "log", set()
    (tmp_path / "policy.toml").write_text('name = "n"\n[[rule]]\nname = "r"\npath = "/login"\nlimit = "2/minute"')
    ways = [["--limit", "2/minute"], ["--limit", "999/s", "--cost", "status"], ["--policy", f"{tmp_path}/policy.toml"]]
    for number, text in enumerate(mutants([log], 45)):
        path.write_bytes(text.encode(errors="surrogateescape"))
        codes.add(code := main(["replay", str(path), "--json", *ways[number % 3]]))
        output = capsys.readouterr()
        assert code in (0, 2) and "\x1b" not in output.out + output.err
        assert output.err.count("\n") == 1 if code else 0 < json.loads(output.out)["requests"] <= 10
    assert 0 in codes


@pytest.mark.native
def test_the_shm_opener(shm_url):
    open_store(shm_url, size="64kB")
    dice, path = random.Random(0), Path(shm.path_of(shm_url.removeprefix("shm://")))
    whole, size, opened = path.read_bytes(), shm._HEADER.size, 0
    for _ in range(2000 * SCALE):
        header = bytearray(whole[:size])
        number = dice.choice([0, -1, 2**62, -(2**63), 64_001, dice.getrandbits(63)])
        struct.pack_into("<q", header, dice.randrange(0, size - 7, 4), number)
        data = shm._with_checksum(header) if dice.random() < 0.8 else header + whole[size : size + 4]
        length = dice.choice([len(whole)] * 4 + [dice.randrange(100), dice.randrange(2 * len(whole))])
        path.write_bytes((data + whole[size + 4 :]).ljust(length, b"\0")[:length])
        with contextlib.suppress(StoreError):
            limiter = Limiter("1/hour", store=shm_url, name="n")
            opened += 1
            assert limiter.hit() and 3000 < limiter.hit().retry_after <= 3600
    assert opened
