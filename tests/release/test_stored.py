"""What a release has stored opens whole in every later one. The files in `fixtures/v*` must never be rewritten.

A new format version gets a folder of its own, from `python -m tests.release.test_stored FOLDER`.
"""

import gzip
import shutil
import sys
from pathlib import Path

import pytest

from tidegate import (
    Limiter,
    ManualClock,
    Policy,
    open_store,
    remove_store,
)
from tidegate._stores import shm

from tests.support import FIXTURES, servers
from tests.support.policies import described
from tests.support.stored import START, check, fill, load_redis, save_redis

FOLDERS = sorted(FIXTURES.glob("v*"))
CROWD = range(3400)  # Enough keys to split some of a new table's sets, and not others.


def each_version(file):
    """A folder has only the formats that changed."""
    folders = [folder for folder in FOLDERS if folder.name == "v1" or (folder / file).exists()]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def crowd(store):
    return Limiter("9/day", store=store, name="crowd", clock=ManualClock(START))


def test_there_are_fixtures():
    assert [path.parent.name for path in sorted(FIXTURES.glob("v*/shm.gz"))] == ["v1", "v2"]


@each_version("shm.gz")
@pytest.mark.native
def test_shm(folder, shm_url):
    data = gzip.decompress((folder / "shm.gz").read_bytes())
    if shm.extension.SHM_LAYOUT not in data[:48]:
        pytest.skip("the file's locks are those of glibc on x86-64")
    path = Path(shm.path_of(shm_url.removeprefix("shm://")))
    path.touch(0o600)
    path.write_bytes(data)
    check(open_store(shm_url))
    if folder.name != "v1":
        limiter = crowd(shm_url)
        assert all(limiter.hit(key) for key in range(len(CROWD), 10_000))
        assert {limiter.peek(key).remaining for key in range(10_000)} == {8}


@each_version("limits.db")
def test_sqlite(folder, tmp_path, sqlite_url):
    shutil.copy(folder / "limits.db", tmp_path)
    check(open_store(sqlite_url))


@each_version("redis.json")
def test_redis(folder, server):
    load_redis(server, folder / "redis.json")
    check(open_store(server.url, timeout=20))


@each_version("policy.toml")
def test_policy(folder):
    """A policy's state is found only under the same names and keys."""
    rules = Policy.load(folder / "policy.toml").current()
    headers = {"host": "api.example.com", "x-key": "test", "x-client": "batch", "x-real-ip": "2001:db8:1:2::3"}
    enforced, shadow = rules.charges(described(rules.clients, "10.0.0.1", "POST", "/users/7/videos", headers))
    limits = enforced.backend.limits
    hashed = "9f86d081884c7d659a2feaa0c55ad015"
    assert [(each.scope, each.capacity, enforced.key[each.name], enforced.cost[each.name]) for each in limits] == [
        (b"shop:all/second:b1000000", 20, "2001:db8:1::/48", 1),
        (b"shop:all/concurrent:l30000000", 5, "2001:db8:1::/48", 1),
        (b"shop:quota/day:l86400000000", 100_000, (hashed, "api.example.com"), 1600),
    ]
    assert [(each.scope, shadow.key[each.name]) for each in shadow.backend.limits] == [
        (b"shop~shadow:trial/minute:l60000000", ("", "POST", "/users/7/videos")),
        (b"shop~shadow:trial/hour:w3600000000", ("", "POST", "/users/7/videos")),
    ]


def write(folder):
    folder.mkdir()
    fill(url := "shm://fixture?size=8MB")
    assert all(map(crowd(url).hit, CROWD))
    (folder / "shm.gz").write_bytes(gzip.compress(Path(shm.path_of("fixture")).read_bytes(), mtime=0))
    remove_store(url)
    fill(store := open_store(f"sqlite:///{folder}/limits.db"))
    store.close()
    with servers.Redis() as server:
        fill(server.url)
        save_redis(server, folder / "redis.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
