"""A ban on a range, with four workers behind nginx."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tidegate._cli import main

from tests.support.gateways import documented
from tests.support.policies import POLICY
from tests.support.servers import Redis, Site, eventually, serving

pytestmark = pytest.mark.server

REACHES_ALL_IN = 2  # Seconds.


def test_a_ban_holds_through_an_edit_a_freeze_and_a_restart_until_it_is_lifted(path, capsys):
    def status(address):
        transport = httpx.HTTPTransport(local_address=address, verify=False)
        with httpx.Client(transport=transport, timeout=30) as client:
            return client.get(f"{front.url}/api/a", headers={"X-API-Key": address}).status_code

    def statuses(seconds):
        """Of clients in the range, who come together so that every worker gets some."""
        seen, end = set(), time.monotonic() + seconds
        while not seen or time.monotonic() < end:
            seen.update(pool.map(status, [f"127.0.9.{number}" for number in range(1, 17)]))
        return seen

    def logged(event):
        lines = [json.loads(line) for line in server.log.splitlines() if line.endswith("}")]
        return [line for line in lines if line.get("event") == event]

    def listed():
        capsys.readouterr()
        assert main(["bans", str(path), "--json"]) == 0
        return [ban["key"] for ban in json.loads(capsys.readouterr().out)]

    with Redis() as redis:
        text = POLICY.replace("STORE?timeout=20", f"{redis.url}?timeout=4").replace("100/hour", "100000/hour")
        path.write_text(text)
        with (
            serving(path, "--workers", "4", "--log-format", "json") as server,
            Site() as site,
            documented("nginx", server, site, patience="30s") as front,
            ThreadPoolExecutor(16) as pool,
        ):
            server.wait_for_workers(4)
            assert statuses(0) == {200}
            assert main(["ban", str(path), "127.0.9.0/24", "--for", "1h", "--reason", "scraping\n"]) == 0
            time.sleep(REACHES_ALL_IN)
            eventually(lambda: statuses(0) != {429} or len({line["pid"] for line in logged("new_ban")}) == 4)
            assert (statuses(0), status("127.0.8.1")) == ({429}, 200)
            assert len(logged("new_ban")) == 4
            assert {(line["rule"], line["reason"]) for line in logged("banned") if line["key"]} == {("*", "scraping\n")}

            path.write_text(text.replace("100000/hour", "10000/second"))
            while len(logged("reloaded")) < 4:
                assert statuses(0) == {429}
            assert {line["version"] for line in logged("reloaded")} == {
                hashlib.sha256(path.read_bytes()).hexdigest()[:12]
            }
            with redis.frozen():
                assert statuses(3) | statuses(1) == {429}  # Until the workers find it down, and after that.
            redis.stop()
            assert statuses(1) == {429}
            redis.start()
            assert eventually(lambda: statuses(0.5) != {429} or listed()) == ["127.0.9.0/24"]

            assert main(["unban", str(path), "127.0.9.0/24"]) == 0
            time.sleep(REACHES_ALL_IN)
            assert (statuses(3), listed()) == ({200}, [])
