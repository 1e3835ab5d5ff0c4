"""`shm://` where the shared table cannot be had: on macOS and Windows, and on Linux without the C core."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tidegate import Limiter, remove_store

from tests.support import ROOT
from tests.support.servers import Program, eventually

pytestmark = pytest.mark.process


URL = "shm://shop?timeout=20"
HITS = """
import sys, tidegate
limiter = tidegate.Limiter("100/hour", store=sys.argv[1], name="n", on_error="raise")
print(sum(limiter.hit().allowed for _ in range(60)))
"""


@pytest.fixture
def foreign(tmp_path):
    """The environment of a process on such a system. On a real one, nothing has to be taken away."""
    environment = dict.fromkeys(["TMPDIR", "TEMP"], str(tmp_path))
    if sys.platform == "linux":
        folders = [str(ROOT / "tests/support/foreign"), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return environment


def python(environment, *words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def printed(environment, *words):
    result = python(environment, *words)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def test_processes_share_one_limit(foreign, tmp_path):
    with ThreadPoolExecutor() as threads:
        counts = threads.map(lambda _: int(printed(foreign, "-c", HITS, URL)), range(4))
    assert sum(counts) == 100
    assert len(list(tmp_path.glob("tidegate-*-shop-*/limits.db"))) == 1
    assert printed(foreign, "-c", HITS, URL.replace("shop", "Shop")) == "60"


def test_the_decisions_are_the_same(foreign):
    tests = [ROOT / f"tests/contract/test_{name}.py" for name in ("twins", "limiter")]
    said = printed(foreign | {"TIDEGATE_EXAMPLES": "5"}, "-m", "pytest", "-q", "-k", "shm", *tests)
    assert " passed" in said and "skipped" not in said


def test_work_in_the_background_does_not_bring_back_a_store_that_was_removed(foreign):
    program = f"""
import tidegate
from tidegate._limiter.outages.errands import Errands
store = tidegate.open_store({URL!r})
tidegate.Limiter("9/hour", store=store, name="n").hit()
print(tidegate.remove_store("shm://shop"))
store.shared_instance(Errands).count_fleets()
store.shared_instance(Errands).leave()
print(tidegate.remove_store("shm://shop"))
"""
    assert printed(foreign, "-c", program).split() == ["True", "False"]


def test_it_can_be_pickled_and_removed_and_ignores_prefetch(foreign):
    program = f"""
import pickle, tidegate
make = lambda **options: tidegate.Limiter("1000/hour", store={URL!r}, name="n", **options)
busy = make(prefetch=60)
assert all(busy.hit() for _ in range(50))
print(make().peek().remaining, pickle.loads(pickle.dumps(busy)).peek().remaining)
print(tidegate.remove_store("shm://shop"), tidegate.remove_store("shm://shop"), make().peek().remaining)
"""
    assert printed(foreign, "-c", program).split() == ["950", "950", "True", "False", "1000"]


def test_it_can_be_removed_while_a_thread_is_reading_the_list_of_blocks(foreign):
    program = f"""
import threading, tidegate
for _ in range(60):
    limiter = tidegate.Limiter("9/s", store={URL!r}, name="n")
    limiter.hit()
    (reader := threading.Thread(target=lambda: [limiter.blocks() for _ in range(5)])).start()
    assert tidegate.remove_store({URL!r})
    reader.join()
"""
    result = python(foreign, "-c", program)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


def test_serve_and_the_commands(foreign, tmp_path):
    policy = tmp_path / "shop.toml"
    policy.write_text(f'name = "shop"\nstore = "{URL}"\ntrack = true\n[[rule]]\nname = "all"\nlimit = "5/hour"')

    def command(name, *words):
        return printed(foreign, "-m", "tidegate", name, policy, *words)

    def is_allowed(address):
        return httpx.post(f"{server.url}/check", json={"address": address}, timeout=30).json()["allowed"]

    with Program("python", "-m", "tidegate", "serve", policy, "--port", "PORT", **foreign) as server:
        assert [is_allowed("192.0.2.1") for _ in range(7)] == [True] * 5 + [False] * 2
        command("ban", "192.0.2.2", "--for", "1 hour")
        # The first may meet the ban in its cell, before the server's list has it, and then counts as merely refused.
        assert [is_allowed("192.0.2.2") for _ in range(2)] == [False, False]
        rules = eventually(lambda: "*" in (found := json.loads(command("top", "--json"))["rules"]) and found)
        assert rules["all"]["refused"][0] == {"key": "192.0.2.1", "count": 2}
        assert [each["key"] for each in rules["*"]["banned"]] == ["192.0.2.2"]
        assert "tidegate_decisions_total" in httpx.get(f"{server.url}/metrics").text


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_a_folder_that_others_can_write_to_is_refused(foreign, tmp_path):
    environment = foreign | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    program = f"import tidegate._stores.shm as shm; shm.FOLDER = '/nowhere'\n{HITS}"
    assert printed(environment, "-c", program, URL) == "60"
    next(tmp_path.glob("tidegate-*")).chmod(0o777)
    assert "with the mode 0700" in python(environment, "-c", program, URL).stderr


@pytest.mark.native
@pytest.mark.skipif(sys.platform != "linux", reason="it needs the shared table")
def test_processes_with_and_without_the_c_core_never_count_apart(shm_url, caplog):
    pure = {"TIDEGATE_PURE_PYTHON": "1"}
    first = python(pure, "-c", HITS, shm_url)
    assert first.stdout == "60\n" and first.stderr.count("is kept in SQLite") == 1
    assert Limiter("100/hour", store=shm_url, name="n").peek().remaining == 40
    assert "call remove_store()" in caplog.text

    assert remove_store(shm_url)
    assert Limiter("100/hour", store=shm_url, name="n").peek().remaining == 100
    assert "cannot use without tidegate's C core" in python(pure, "-c", HITS, shm_url).stderr
