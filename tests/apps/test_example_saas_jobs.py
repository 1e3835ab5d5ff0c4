"""The jobs of examples/saas/, with the default `on_error`, while things go wrong."""

import contextlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest

import tidegate
from tidegate.web import key_for

from tests.support import ROOT
from tests.support.servers import KILL, Program, Redis, eventually

pytestmark = pytest.mark.server

PATH = os.pathsep.join(map(str, [ROOT / "examples" / "saas", Path(tidegate.__file__).parent.parent]))
BILLED_FROM = (datetime.now(UTC) - timedelta(days=10)).isoformat()
PLAN = {"per_minute": 1000, "requests": 1000, "tokens": 0, "credits": 1000, "billed_from": BILLED_FROM}

# The example's worker. A job stops at its next pause while there is a file named after its number of words.
GATED = """
import pathlib, sys, time, types
import worker
from worker import celery

def pause(seconds):
    gate = pathlib.Path(f"hold-{len(sys._getframe(1).f_locals['words'])}")
    while gate.exists():
        worker.log.info("waiting at %s", gate)
        time.sleep(0.05)

worker.time = types.SimpleNamespace(sleep=pause)
"""


class Worker(Program):
    def __init__(self, **environment):
        options = "--concurrency 2 --loglevel INFO --without-mingle --without-gossip --without-heartbeat"
        super().__init__("celery", "-A", "gated", "worker", *options.split(), "--", "worker.lost_wait=1", **environment)
        (self.folder / "gated.py").write_text(GATED)

    def hold(self, words):
        (self.folder / f"hold-{words}").touch()

    def let_go(self, words):
        (self.folder / f"hold-{words}").unlink()

    def is_listening(self):
        assert self.process.poll() is None, self.log
        return " ready." in self.log

    def ended(self, words):
        return self.log.count(f"ended a job of {words} words")

    def process_of(self, words):
        """Of a job that is held."""
        eventually(lambda: f"waiting at hold-{words}" in self.log)
        return int(eventually(lambda: re.search(rf"process (\d+) began a job of {words} words", self.log))[1])


def test_usage_ends_at_the_true_total_with_every_slot_free():
    def submit(words):
        return client.post("/jobs", json={"prompt": "word " * words, "max_credits": 200}).status_code

    def usage():
        return client.get("/usage").json()

    def comes_to(credits, slots):
        eventually(lambda: [usage()[name]["used"] for name in ("credits", "slots")] == [credits, slots])

    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis())
        store = f"{redis.url}?timeout=4"  # The freeze is to be the only outage.
        environment = {"LIMITS_STORE": store, "BROKER": redis.url, "ADMIN_TOKEN": "admin", "PYTHONPATH": PATH}
        api = stack.enter_context(Program("uvicorn", "app:app", "--port", "PORT", **environment))
        headers = {"Connection": "close", "X-Admin-Token": "admin"}
        client = stack.enter_context(httpx.Client(base_url=api.url, headers=headers, timeout=60, trust_env=False))
        account = {"name": "ann", "password": "right"}
        client.post("/admin/customers", json=account | {"plan": PLAN}).raise_for_status()
        client.headers["X-API-Key"] = client.post("/login", json=account).json()["api_key"]

        # Slots and credits outlast the requests, and the API.
        assert [submit(words) for words in (7, 150, 1, 1, 1)] == [202, 202, 429, 429, 429]
        api.stop(KILL)
        api.start()
        assert submit(1) == 429
        comes_to(400, 2)

        # The first task is delivered twice, and the worker of the second is killed after a renewal.
        redis("LPUSH", "celery", redis("LINDEX", "celery", -1))
        worker, queued_by = Worker(**environment), time.monotonic()
        worker.hold(150)
        stack.enter_context(worker)
        eventually(lambda: worker.ended(7))
        comes_to(207, 1)
        victim = worker.process_of(150)
        assert usage()["slots"]["resets_in"] > 600 - (time.monotonic() - queued_by)
        os.kill(victim, KILL)
        worker.let_go(150)
        eventually(lambda: worker.ended(150) and worker.ended(7) == 2, 60)
        assert "WorkerLostError" in worker.log
        comes_to(157, 0)

        # One job ends while Redis is frozen, and another is admitted.
        worker.hold(50)
        assert submit(50) == 202
        worker.process_of(50)
        with ThreadPoolExecutor() as threads, redis.frozen():
            worker.let_go(50)
            late = threads.submit(submit, 11)  # It is answered once the broker is.
            eventually(lambda: worker.ended(50) and "is unavailable" in api.log)
        assert late.result() == 202 and "is unavailable" in worker.log
        eventually(lambda: worker.ended(11))
        comes_to(218, 0)
        witness = tidegate.Limiter({"credits": "0/month"}, store=f"{redis.url}?timeout=20", name="api")
        eventually(lambda: witness.peek(key_for("user", "ann")).limits["credits"].used == 218)
        assert "Traceback" not in api.log
