"""The list of blocks, as it was first stored. Its files in `fixtures/v1` must never be rewritten.

`python -m tests.release.test_stored_blocks FOLDER` writes them.
"""

import ipaddress
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tidegate import Block, Limiter, ManualClock, open_store, remove_store
from tidegate._limiter import blocking
from tidegate._limiter.blocks.copy import range_key
from tidegate._runtime.runtime import BLOCKING, run_sync
from tidegate._stores import shm
from tidegate._stores.postgres import definition

from tests.support import FIXTURES, servers, stored

FOLDER = FIXTURES / "v1"
RANGES = {"192.0.2.0/24": "192.0.2.7", "2001:db8::/32": "2001:db8:1::1"}


def limiter_on(url, period):
    limits = dict.fromkeys(["user", "site"], f"9/{period}")
    return Limiter(limits, store=open_store(url), name="shop", clock=ManualClock(stored.START), on_error="raise")


def fill(url):
    limiter = limiter_on(url, "minute")
    limiter.block("é", 10, reason='a "reason"\n')
    limiter.block(b"\x00bytes", 20)
    limiter.block({"user": ("a", 1), "site": None}, 30)
    run_sync(blocking.block(limiter._backend, BLOCKING, [("automatic", "")], 40, "over", by_hand=False))
    limiter.block("lifted", 50)
    limiter.unblock("lifted")
    for network in RANGES:
        run_sync(blocking.block(limiter._backend, BLOCKING, [(range_key(ipaddress.ip_network(network)), "")], 60))
    limiter._backend.store.close()


def check(url):
    limiter = limiter_on(url, "day")  # Its cells have none of the blocks.
    expected = [Block("é", 10, 'a "reason"\n', None), Block(b"\x00bytes", 20, "", None)]
    expected += [Block(("a", "1"), 30, "", "user"), Block("automatic", 40, "over", None)]
    assert [limiter.hit(each.key).retry_after for each in expected] == [10, 20, 30, 40]
    assert limiter.blocks() == expected and limiter.hit("lifted")
    for address in RANGES.values():
        (record,) = limiter._backend.blocks.copy.for_address(ipaddress.ip_address(address))
        assert record.until == (stored.START + 60) * 10**6
    for each in expected:
        limiter.unblock(each.key)
    assert limiter_on(url, "minute").blocks() == [] and limiter_on(url, "minute").hit("é")
    limiter._backend.store.close()


def blob_folder(shm_url):
    return Path(shm.path_of(shm_url.removeprefix("shm://")) + "+posts")


@pytest.mark.native
def test_shm(shm_url):
    store, folder = open_store(shm_url), blob_folder(shm_url)
    folder.mkdir(0o700)
    for name, (expiry, data) in json.loads((FOLDER / "blocks-shm.json").read_text()).items():
        (folder / name).write_bytes(bytes.fromhex(data))
        os.utime(folder / name, ns=(expiry, expiry))
    store.change_mark[0] = 1
    check(shm_url)


def test_sqlite(tmp_path, sqlite_url):
    shutil.copy(FOLDER / "blocks.db", tmp_path / "limits.db")
    check(f"{sqlite_url}?timeout=20")


def test_redis(server):
    stored.load_redis(server, FOLDER / "blocks-redis.json")
    check(f"{server.url}?timeout=20")


def test_postgres(postgres):
    postgres(f"SET ROLE app; {(FOLDER / 'blocks-postgres.sql').read_text()}")
    check(f"{postgres.url}?table=blocks&timeout=20")


def write(folder):
    fill(url := "shm://fixture-of-blocks")
    files = {each.name: [each.stat().st_mtime_ns, each.read_bytes().hex()] for each in blob_folder(url).iterdir()}
    (folder / "blocks-shm.json").write_text(json.dumps(files, indent=0, sort_keys=True) + "\n")
    remove_store(url)
    with tempfile.TemporaryDirectory() as scratch, closing(sqlite3.connect(f"{scratch}/limits.db")) as database:
        fill(f"sqlite:///{scratch}/limits.db?timeout=20")
        database.execute("VACUUM INTO ?", [str(folder / "blocks.db")])
    with servers.Redis() as server:
        fill(f"{server.url}?timeout=20")
        stored.save_redis(server, folder / "blocks-redis.json")
    with servers.Postgres() as postgres:
        fill(f"{postgres.url}?table=blocks&timeout=20")
        rows = postgres("SELECT format('INSERT INTO blocks VALUES (%L, %L, %L)', key, value, expires) FROM blocks")
    statements = [*definition("blocks"), *sorted(row for (row,) in rows), ""]
    (folder / "blocks-postgres.sql").write_text(";\n".join(statements))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
