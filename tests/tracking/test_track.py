"""`track`, and `tidegate top`."""

import json
import os
import pickle
import pty
import random
import select
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Limiter, RateLimited
from tidegate._cli import main
from tidegate._stores import store_for
from tidegate._tracking import tracker
from tidegate._tracking.summary import Summaries, Summary

from tests.support.policies import ask
from tests.support.servers import RIGHTS, Redis, eventually, find, run_python
from tests.support.stores import every_store

WORKER = """if True:
    import sys, tidegate
    limiter = tidegate.Limiter({"api": "10/hour"}, store=sys.argv[1], name=sys.argv[2], track=True, on_error="raise")
    for key, cost in [("heavy", 2)] * 6 + [("light", 1)]:
        limiter.hit(key, cost)"""


@pytest.fixture
def top(capsys):
    def top(*arguments):
        assert main(["top", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return top


def post(url, later=0):
    tracker.tracker_of(store_for(url)).post(time.monotonic() + later)


def counts(ranking):
    return {each["key"]: each["count"] for each in ranking}


@every_store
def test_workers_are_summed_on_every_shared_store(shared_url, top):
    name = uuid.uuid4().hex
    for _ in range(2):
        run_python(f"import tidegate._tracking.tracker as t; t.SHOWN_FOR = 100\n{WORKER}", shared_url, name)
    seen = top("--store", shared_url, "--name", name)
    assert (seen["workers"], seen["rules"]["api"]["calls"]) == (2, {"refused": 7, "banned": 0, "admitted": 7})
    assert seen["rules"]["api"]["refused"] == [{"key": "heavy", "count": 7}]
    assert seen["rules"]["api"]["admitted"] == [{"key": "heavy", "count": 10}, {"key": "light", "count": 2}]


@pytest.mark.server
def test_the_documented_acl_is_enough(top):
    with Redis("user default off", f"user app on >secret {RIGHTS}") as server:
        run_python(WORKER, url := f"redis://app:secret@127.0.0.1:{server.port}?timeout=20", "n")
        assert top("--store", url, "--name", "n")["workers"] == 1


@pytest.mark.slow
def test_a_worker_posts_by_itself(sqlite_url, top):
    limiter = Limiter({"api": "1/hour"}, store=sqlite_url, name="n", track=True)
    limiter.acquire("a")
    with pytest.raises(RateLimited):
        limiter.acquire("a", timeout=0)
    expected = {"banned": 0, "refused": 1, "admitted": 1}
    eventually(lambda: top("--store", sqlite_url, "--name", "n")["rules"].get("api", {}).get("calls") == expected)


def test_a_misspelt_rule_of_a_limiter_is_an_error(sqlite_url, top, capsys):
    limiter = Limiter({"api": "9/hour"}, store=sqlite_url, name="n", track=True)
    limiter.hit("a")
    post(sqlite_url, 0)
    assert list(top("--store", sqlite_url, "--name", "n", "--rule", "api")["rules"]) == ["api"]
    assert main(["top", "--store", sqlite_url, "--name", "n", "--rule", "apy"]) == 2
    assert "no worker has had a call under 'apy'" in capsys.readouterr().err


def test_counts_last_five_minutes(sqlite_url, top):
    limiter, seen = Limiter({"api": "9/hour"}, store=sqlite_url, name="n", track=True), []
    limiter.hit("a")
    for minutes in (0, 3, 6):
        post(sqlite_url, 60 * minutes)
        seen.append(counts(top("--store", sqlite_url, "--name", "n")["rules"].get("api", {}).get("admitted", [])))
    assert seen == [{"a": 1}, {"a": 1}, {}]


@pytest.mark.parametrize("seed", range(20))
def test_the_summary_keeps_its_stated_error_and_its_twin_agrees(seed):
    dice, true = random.Random(seed), Counter()
    capacity = dice.choice([8, 64, 256])
    summaries, limiter = [Summary(capacity), Summary(capacity)], Limiter("1000000/s")
    for _ in range(5000):
        key, amount = str(int(dice.paretovariate(0.2))), dice.choice([0, 1, 1, 1, 50])
        true[key] += amount
        Summaries([(summaries[0], Summary())]).add(limiter.hit(key, amount))  # By way of the C core, if there is one.
        summaries[1].add(key, amount)
    found, error, calls = summaries[0].read(capacity, False)
    assert summaries[0].read(5, False) == summaries[1].read(5, False)
    assert calls == 5000 and len(found) <= capacity and error <= 2 * true.total() / capacity
    assert all(count - error <= found.get(key, 0) <= count for key, count in true.items())


def test_no_call_is_lost_while_the_summary_is_cleared():
    summary, decision, seen = Summary(8), Limiter("1/s").hit("a"), Counter()
    add = Summaries([(summary, Summary())]).add
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            work = [threads.submit(lambda: [add(decision) for _ in range(20_000)]) for _ in range(2)]
            is_last = False
            while not is_last:
                is_last = all(each.done() for each in work)
                found, _, calls = summary.read(8, True)
                seen.update(found, calls=calls)
    finally:
        sys.setswitchinterval(interval)
    assert seen == {"a": 40_000, "calls": 40_000}


def test_a_policy_is_shown_by_rule_and_never_with_an_api_key(load, path, sqlite_url, top):
    rules = ['name = "api"; key = "header:X-Key"; limit = ["2/hour", "3/day"]', 'name = "all"; limit = "9/hour"']
    policy = load(*rules, 'name = "trial"; limit = "1/day"; shadow = true', top=f'store = "{sqlite_url}"; track = true')
    for _ in range(5):
        ask(policy, x_key="test")
    post(sqlite_url)
    seen, short = top(path)["rules"], "sha256:9f86d081884c7d659a2feaa0c55ad015"
    assert {name: (counts(rule["refused"]), counts(rule["admitted"])) for name, rule in seen.items()} == {
        "api": ({short: 3}, {short: 2}),
        "all": ({}, {"192.0.2.1": 2}),
        "trial": ({"192.0.2.1": 1}, {"192.0.2.1": 1}),
    }
    assert [name for name, rule in seen.items() if rule["shadow"]] == ["trial"]


def test_an_untracked_policy_names_the_cure(load, path, sqlite_url, capsys):
    load('name = "api"; limit = "1/s"', top=f'store = "{sqlite_url}"')
    assert main(["top", str(path)]) == 2
    assert "add track = true" in capsys.readouterr().err


@pytest.mark.process
def test_the_live_view_keeps_keys_as_text(sqlite_url):
    limiter = Limiter("1/hour", store=sqlite_url, name="n", track=True)
    for key in ["\x1b]0;title\x07", "[bold]x[/bold]", "a\nb", "long" * 10_000, b"\xff", ("two", "parts")]:
        limiter.hit(key)
    post(sqlite_url)
    screen, terminal = pty.openpty()
    command, shown = [find("tidegate"), "top", "--store", sqlite_url, "--name", "n"], b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "150", "LINES": "40"}
    with subprocess.Popen(command, stdout=terminal, env=environment) as process:
        try:
            while shown.count(b"most charged") < 2:
                assert select.select([screen], [], [], 30)[0]
                shown += os.read(screen, 65_536)
        finally:
            process.send_signal(signal.SIGINT)
        eventually(
            lambda: (
                (select.select([screen], [], [], 0)[0] and not os.read(screen, 65_536)) or process.poll() is not None
            )
        )
    os.close(screen), os.close(terminal)
    assert process.returncode == 0
    assert b"[bold]x[/bold]" in shown and b"two parts" in shown
    assert b"\x1b]" not in shown and b"long" * 20 not in shown


def test_a_tracked_limiter_is_tracked_when_pickled(sqlite_url):
    assert pickle.loads(pickle.dumps(Limiter("1/s", store=sqlite_url, name="n", track=True)))._family.track


def test_it_needs_a_store_that_top_can_read():
    with pytest.raises(ValueError, match="needs a store"):
        Limiter("1/s", name="n", track=True)


@every_store
def test_calls_that_a_ban_refuses_are_counted_apart_even_under_a_lifted_limit(shared_url, top):
    limiter = Limiter({"api": "1/hour"}, store=shared_url, name=(name := uuid.uuid4().hex), track=True)
    limiter.block("mallory", 600)
    for key in ["alice", "mallory"] * 2:
        limiter.hit(key)
    assert not limiter.with_limits({"api": None}).hit("mallory")
    post(shared_url)
    seen = top("--store", shared_url, "--name", name)["rules"]["api"]
    assert (counts(seen["refused"]), counts(seen["banned"])) == ({"alice": 1}, {"mallory": 3})
