"""`tidegate.stores`: the Memcached example, and stores with planted faults, which `check` must find."""

import asyncio
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidegate import Concurrent, Limiter, Policy, StoreError
from tidegate._stores import opening
from tidegate.stores import Connection, Outage, _checks, check, register

from tests.support import ROOT
from tests.support.servers import Memcached, eventually, free_port


@pytest.fixture(autouse=True)
def no_schemes(monkeypatch):
    monkeypatch.setattr(opening, "registered", {})


@pytest.fixture
def memcached():
    runpy.run_path(str(ROOT / "examples/memcached_store.py"))
    with Memcached() as server:
        yield server


@pytest.mark.server
def test_the_example_passes_the_checks(memcached):
    assert check(memcached.url, unreachable=f"memcached://127.0.0.1:{free_port()}") is None


@pytest.mark.server
def test_several_limits_on_a_store_of_single_keys_are_an_error(memcached):
    with pytest.raises(ValueError, match="only one key at a time"):
        Limiter(["5/s", Concurrent(2)], store=memcached.url, name="n")


@pytest.mark.server
def test_it_gets_outages_prefetch_and_async(memcached):
    limiter = Limiter("900/hour", store=f"{memcached.url}?timeout=5", name="n", prefetch=5)
    assert sum(bool(limiter.hit()) for _ in range(1000)) == 900
    memcached.stop()
    assert asyncio.run(limiter.hit_async("other")).degraded
    memcached.start()
    eventually(lambda: not limiter.hit("other").degraded)


@pytest.mark.server
def test_tickets_count_once_on_a_store_of_single_keys(memcached):
    credits, jobs = (
        Limiter(each, store=f"{memcached.url}?timeout=20", name="n") for each in ("900/day", Concurrent(2))
    )
    ticket, _ = (credits.detach(credits.hit("", 100)) for _ in range(2))
    lease, _ = (jobs.detach(jobs.hit()) for _ in range(2))
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(credits.settle, [ticket] * 8, [30] * 8)) == 1
        assert all(threads.map(jobs.renew, [lease] * 8))
        list(threads.map(lambda use: use(lease), [jobs.renew, jobs.release] * 4))
    assert (credits.peek().remaining, jobs.peek().remaining, jobs.renew(lease)) == (770, 1, False)


def in_a_dict():
    class InDict(Connection):
        multi_key = True
        values, lock = {}, threading.Lock()

        def __init__(self, url, timeout):
            pass

        def now(self):
            return time.time()

        def write(self, write):
            self.values[write.key] = write.value

        def update(self, keys, change):
            with self.lock:
                return self.unlocked(keys, change)

        def unlocked(self, keys, change):
            for write in change([self.values.get(key) for key in keys], self.now()):
                self.write(write)
            return True

    return InDict


FAULTS = {
    "no update is lost": {"update": lambda self, keys, change: self.unlocked(keys, change)},
    "the clock gives seconds since the epoch": {"now": lambda self: int(time.time())},
    "values come back as they were written": {
        "write": lambda self, write: self.values.update({write.key: write.value.rstrip(b"\0")})
    },
    "different keys never meet": {"write": lambda self, write: self.values.update({write.key.lower(): write.value})},
    "no value expires early": {"sweep": lambda self: self.values.clear()},
    "several values come in the order of their keys": {
        "update": lambda self, keys, change: self.unlocked(sorted(keys), change)
    },
    "a server that is down is an outage": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_check_finds_a_planted_fault(monkeypatch, name):
    monkeypatch.setattr(_checks.time, "sleep", lambda seconds: None)
    register("faulty", type("Faulty", (in_a_dict(),), FAULTS[name]))
    with pytest.raises(ExceptionGroup) as raised:
        check("faulty://", unreachable="faulty://elsewhere")
    assert f"in the check that {name}" in [each.__notes__[0] for each in raised.value.exceptions]


@pytest.mark.parametrize(
    ("scheme", "kind", "message"),
    [
        ("redis", in_a_dict(), "tidegate's own"),
        ("My Store", in_a_dict(), "lower-case word"),
        ("mine", dict, "must be a subclass"),
        ("mine", type("Empty", (Connection,), {}), "must define __init__ and update"),
    ],
)
def test_bad_registrations(scheme, kind, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(scheme, kind)


def test_an_entry_point_registers_a_scheme(tmp_path, monkeypatch):
    (folder := tmp_path / "mine-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[tidegate.stores]\nmine = my_store:Store\n")
    (tmp_path / "my_store.py").write_text("from tests.stores.test_own_store import in_a_dict\nStore = in_a_dict()\n")
    (tmp_path / "policy.toml").write_text('name = "n"\nstore = "mine://"\n[[rule]]\nname = "r"\nlimit = "1/s"\n')
    monkeypatch.syspath_prepend(tmp_path)
    assert Policy.load(tmp_path / "policy.toml").name == "n"
    assert Limiter("1/s", store="mine://", name="n", on_error="raise").hit()


def test_an_update_that_returns_nothing_is_an_error():
    register("mine", type("Mine", (in_a_dict(),), {"update": lambda self, keys, change: None}))
    with pytest.raises(TypeError, match="return True or False"):
        Limiter("1/s", store="mine://", name="n").hit()


@pytest.mark.parametrize("kind", [Outage, StoreError])
def test_no_message_shows_a_password(kind, caplog):
    def connect(self, url, timeout):
        raise kind(f"cannot reach {url}")

    register("mine", type("Mine", (in_a_dict(),), {"__init__": connect}))
    limiter = Limiter("1/s", store="mine://app:hunter2@host?password=hunter2", name="n", on_error="raise")
    with pytest.raises(StoreError, match="cannot reach") as raised:
        limiter.hit()
    assert "hunter2" not in f"{raised.value} {caplog.text} {limiter!r}"
