"""Tickets wait in job queues across an upgrade. Their files in `fixtures/v1` must never be rewritten.

`python -m tests.release.test_stored_tickets FOLDER` writes them.
"""

import shutil
import sys
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from tidegate import FixedWindow, Limiter, ManualClock, open_store

from tests.support import FIXTURES
from tests.support.stored import KEYS, LIMITS, START

pytestmark = pytest.mark.slow

BILLED = FixedWindow("20/month", anchor=datetime(2026, 7, 31, 13, 40, tzinfo=ZoneInfo("America/New_York")))


def limiter_in(folder):
    store, clock = open_store(f"sqlite:///{folder}/tickets.db"), ManualClock(START)
    return Limiter(LIMITS | {"billed": BILLED}, store=store, name="shop", clock=clock, on_error="raise"), store, clock


def write(folder):
    """Each key has a ticket for 5. The first has been settled for 1 and released, and the second renewed."""
    limiter, store, clock = limiter_in(folder)
    tickets = [limiter.detach(limiter.hit(key, 5)) for key in KEYS]
    limiter.settle(tickets[0], 1)
    limiter.release(tickets[0])
    clock.advance(1)
    limiter.renew(tickets[1])
    store.close()
    (folder / "tickets.txt").write_text("".join(f"{ticket}\n" for ticket in tickets))


def test_stored_tickets(tmp_path):
    shutil.copy(FIXTURES / "v1" / "tickets.db", tmp_path)
    tickets = (FIXTURES / "v1" / "tickets.txt").read_text().split()
    limiter, store, clock = limiter_in(tmp_path)
    worker = limiter.with_limits(dict.fromkeys(limiter.limits, "1/s"))
    clock.advance(2)
    assert [worker.renew(ticket) for ticket in tickets] == [False, True, True, True, True]
    assert [worker.settle(ticket, 8) for ticket in tickets] == [False, True, True, True, True]
    for ticket in tickets:
        worker.release(ticket)
    usage = [[each.used for each in limiter.peek(key).limits.values()] for key in KEYS]
    assert usage == [[1, 5, 1, 1, 1, 1, 1, 0, 1]] + [[8, 8, 8, 8, 8, 8, 8, 0, 8]] * 4
    assert limiter.peek(KEYS[1]).limits["billed"].reset_after == 16 * 86_400 + 10 * 3600 + 40 * 60 - 2
    store.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
